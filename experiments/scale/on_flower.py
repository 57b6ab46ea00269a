"""The job on Flower's simulation: FedAvg in its DP wrapper, which clips on the clients so that all cores share that."""

import functools
import logging
import sys
from pathlib import Path

import flwr
import tomli_w
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

from experiments.scale import job

server = ServerApp()
client = ClientApp(mods=[fixedclipping_mod])
_network = functools.cache(job.network)  # one for each worker process


@client.train()
def train(message: Message, context: Context) -> Message:
    logging.getLogger("flwr").setLevel(logging.WARNING)  # or each clipping is announced
    model = _network()
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    images, labels = job.data_in(Path(str(context.run_config["folder"]))).of(int(context.node_config["partition-id"]))
    optimizer = torch.optim.SGD(model.parameters(), job.LOCAL_LR)
    for batch in torch.randperm(job.EXAMPLES).split(job.BATCH):
        optimizer.zero_grad()
        job.loss(model, images[batch], labels[batch]).backward()
        optimizer.step()
    weight = MetricRecord({"num-examples": job.EXAMPLES})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": weight}), reply_to=message)


@server.main()
def serve(grid: Grid, context: Context) -> None:
    folder, model, log = Path(str(context.run_config["folder"])), job.network(), job.Log()

    def follow(round: int, arrays: ArrayRecord) -> None:
        if round:
            model.load_state_dict(arrays.to_torch_state_dict())
            log.round_done(model, job.data_in(folder))

    averaging = FedAvg(job.COHORT / job.CLIENTS, 0.0, min_train_nodes=job.COHORT, min_available_nodes=job.CLIENTS)
    strategy = DifferentialPrivacyClientSideFixedClipping(averaging, job.NOISE_MULTIPLIER, job.CLIP_NORM, job.COHORT)
    strategy.start(grid, ArrayRecord(model.state_dict()), int(context.run_config["rounds"]), evaluate_fn=follow)
    log.save(folder, version=flwr.__version__)


def main(folder: Path, rounds: int, cores: int) -> None:
    """A worker process for each core, on a SuperLink that listens on loopback and calls nobody."""
    from fedsketch.engines.flower import launcher

    module = "experiments.scale.on_flower"
    app = {
        "publisher": "fedsketch",
        "components": {"serverapp": f"{module}:server", "clientapp": f"{module}:client"},
        "config": {"folder": str(folder), "rounds": rounds},
    }
    project = {"name": "scale", "version": "1.0.0", "description": "a benchmark", "license": "MIT"}
    (folder / "app").mkdir()
    (folder / "app" / "pyproject.toml").write_text(tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}))
    federation = f"num-supernodes={job.CLIENTS} init-args-num-cpus={cores} client-resources-num-cpus=1"
    with launcher.superlink() as env:
        launcher.simulate(folder / "app", federation, env)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
