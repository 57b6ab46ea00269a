"""The job on pfl: federated averaging with its central Gaussian mechanism, in one process or under torchrun."""

# mypy: disable-error-code="import-not-found"
import os
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics, Weighted
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

from experiments.scale import job


def main(folder: Path, rounds: int) -> None:
    np.random.seed(0)  # all of pfl's processes must draw the same cohorts
    data, log, first = job.Data(folder), job.Log(), os.environ.get("RANK", "0") == "0"
    network: Any = job.network()
    network.loss = lambda images, labels: job.loss(network, images, labels)
    network.metrics = lambda images, labels: {"loss": Weighted.from_unweighted(network.loss(images, labels).item())}

    class Follow(TrainingProcessCallback):
        def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
            if first:
                log.round_done(network, data)
            return False, Metrics()

    def local_optimizer(parameters: Any, lr: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(parameters, lr)

    sampler = get_user_sampler("minimize_reuse", list(range(job.CLIENTS)))
    clients = FederatedDataset(lambda client: Dataset(data.of(client)), sampler)
    privacy = CentrallyAppliedPrivacyMechanism(GaussianMechanism(job.CLIP_NORM, job.NOISE_MULTIPLIER))
    FederatedAveraging().run(
        # Clients score themselves in the first round only, which counts as start-up.
        algorithm_params=NNAlgorithmParams(rounds, rounds, job.COHORT, None),
        backend=SimulatedBackend(clients, None, [privacy]),
        model=PyTorchModel(network, local_optimizer, torch.optim.SGD(network.parameters(), 1.0)),
        model_train_params=NNTrainHyperParams(job.BATCH, local_num_epochs=1, local_learning_rate=job.LOCAL_LR),
        model_eval_params=NNEvalHyperParams(None),
        callbacks=[Follow()],
        send_metrics_to_platform=False,
    )
    if first:
        log.save(folder, version=version("pfl"))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
