"""The draws of a data set and its collate_fn under make_private's loader, in this process and in workers."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from fedsketch.distributed.loader import PoissonLoader
from fedsketch.distributed.ranks import Ranks


def seed_all(seed):
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)


def draws():
    return torch.tensor([float(torch.rand((), dtype=torch.float64)), np.random.rand(), random.random()], dtype=float)


class Drawn(torch.utils.data.Dataset):
    """Each example is a draw from each generator. Those in `seeding` then seed them all."""

    def __init__(self, seeding=()):
        self.seeding, self.from_init = seeding, torch.zeros(4, dtype=float)

    def __len__(self):
        return 6

    def __getitem__(self, index):
        row = draws(), torch.initial_seed(), self.from_init
        if index in self.seeding:
            seed_all(7)
        return row


def start_worker(worker):
    info = get_worker_info()
    info.dataset.from_init = torch.cat([draws(), torch.tensor([info.seed], dtype=float)])
    seed_all(42 + worker)


def drawing_collate(rows):
    return [torch.stack([draws() for _ in rows]), *default_collate(rows)[1:]]


def first_batches(loader, count):
    batches = []
    for _ in range(count):
        seed_all(0)
        batches.append(next(iter(loader)))
    return batches


def private(loader):
    return PoissonLoader(loader, Ranks(), lambda: 1, lambda: torch.device("cpu"))


@pytest.mark.parametrize(
    ("start", "collate"), [("fork", default_collate), ("fork", drawing_collate), ("spawn", default_collate)]
)
def test_no_seed_of_the_users_decides_a_workers_draws(start, collate):
    loader = functools.partial(DataLoader, Drawn(), 6, num_workers=1, worker_init_fn=start_worker, collate_fn=collate)
    known, again = first_batches(loader(multiprocessing_context="fork"), 2)
    assert all(map(torch.equal, known, again))  # as torch's own loader has it
    (one,) = first_batches(private(loader(multiprocessing_context=start)), 1)
    (two,) = first_batches(private(loader(multiprocessing_context="fork")), 1)
    for field in zip(known, one, two, strict=True):
        assert len(torch.stack(field)[:, 0].unique()) == 3 * field[0][0].numel()
    assert one[2].all()  # worker_init_fn found the user's data set

    def follows_from_its_seed(batch):
        seeded = torch.rand(32, dtype=float, generator=torch.Generator().manual_seed(int(batch[1][0]) % 2**32))
        return bool(torch.isin(batch[0][0, 0], seeded))

    assert follows_from_its_seed(known) and not follows_from_its_seed(one)


@pytest.mark.parametrize("seeding", [range(6), [0], [3]])
@pytest.mark.parametrize("collate", [default_collate, lambda rows: default_collate(rows)])
def test_an_example_that_seeds_the_generators_does_not_decide_the_next_ones_draws(seeding, collate):
    loader = DataLoader(Drawn(seeding), 6, collate_fn=collate)
    seed_all(7)
    known = draws()
    assert torch.isin(known, next(iter(loader))[0]).all()  # as torch's own loader has it
    found = torch.cat([batch[0] for batch in first_batches(private(loader), 2)])
    after = draws()
    assert len(found.unique()) == found.numel() and not torch.isin(known, found).any()
    seed_all(0)
    assert torch.equal(after, draws())
