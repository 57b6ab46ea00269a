"""Secret seeds for users' own randomness."""

import random

import numpy as np
import pytest
import torch
from torch import nn

from fedsketch import Task
from fedsketch.distributed import make_private
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source, keystream
from tests.wiring import ask, federation_on, tables_in


class Jittered(torch.utils.data.Dataset):
    def __init__(self, jitter):
        self.jitter = jitter

    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(12.0) + float(self.jitter()), index % 3


@pytest.mark.parametrize("through", ["example", "client", "make_private"])
@pytest.mark.parametrize("draw", ["none", "dropout", "torch", "numpy", "python"])
def test_dropout_and_augmentation_do_not_follow_the_processes_seeds(draw, through):
    data = Jittered({"torch": lambda: torch.rand(()), "numpy": np.random.rand, "python": random.random}.get(draw, int))
    tables = []
    for _ in range(2):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        model = nn.Sequential(nn.Dropout(0.5 * (draw == "dropout")), nn.Linear(12, 3))
        task = Task.from_datasets(model, [data], nn.CrossEntropyLoss())
        if through == "make_private":
            optimizer, loader = torch.optim.SGD(model.parameters(), 1), torch.utils.data.DataLoader(data, 20)
            private = make_private(
                module=model,
                optimizer=optimizer,
                data_loader=loader,
                loss_fn=task.loss,
                max_grad_norm=1,
                epochs=1,
                target_delta=1e-5,
                noise_multiplier=1,
            )
            private.backward(next(iter(private.data_loader)))
            tables.append(private._clipped.table)
            assert optimizer.step(lambda: torch.tensor(2.0)) is None
        else:
            batch = {"batch_size": 20} if through == "example" else {}
            tables.append(tables_in(ask(*federation_on(task, method="none", unit=through, **batch))))
        assert (np.random.rand(), random.random()) == (np.random.RandomState(0).rand(), random.Random(0).random())
    # Within one client a known mask hides nothing.
    assert torch.equal(*tables) == (draw == "none" or (draw, through) == ("dropout", "client"))


def test_torchs_generator_takes_its_whole_state_from_the_secret():
    twister = np.random.MT19937()
    words = keystream(Source("a").key(), 312).view(np.uint32)
    twister.state = {"bit_generator": "MT19937", "state": {"key": words, "pos": 624}}
    with secret_draws(Source("a")):
        assert (torch.rand(5) * 2**24).tolist() == (twister.random_raw(5) % 2**24).tolist()
