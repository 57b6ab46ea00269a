"""`python -m tests.on_ranks FOLDER` runs each case on 4, 2 and 1 ranks, and saves what every rank saw.

The ranks are forked, so that the imports are paid for once. They meet through a file, and talk by gloo.
"""

import datetime
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from opacus import GradSampleModule
from opacus.optimizers import DistributedDPOptimizer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from fedsketch import FedsketchError
from fedsketch.distributed import SketchedDPOptimizer, make_private

SIZES = (4, 2, 1)


def small_model():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv1d(2, 24, 3), nn.Tanh(), nn.Flatten(), nn.Linear(96, 20), nn.Tanh(), nn.Linear(20, 3))
    model[0].bias.requires_grad_(False)
    return model.double()


def examples(count, seed=0):
    draws = torch.Generator().manual_seed(seed)
    return torch.randn(count, 2, 6, generator=draws).double(), torch.randint(3, (count,), generator=draws)


def losses(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="none")


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def trained(kind, batches, reduction="mean", **settings):
    """The weights after a step on each batch. A step on a `None` batch is skipped, with the batch that follows it."""
    model = GradSampleModule(small_model(), loss_reduction=reduction)
    settings = {"noise_multiplier": 0, "max_grad_norm": 2.5, "expected_batch_size": 5, **settings}
    optimizer = kind(torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), loss_reduction=reduction, **settings)
    for batch in batches:
        if batch is None:
            optimizer.signal_skip_step()
            continue
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: getattr(losses(model, batch), reduction)().backward())
    return flat(model.parameters())


def beside_opacus(rank, size):
    own = [examples(3 * rank, rank), *([None, examples(4, 9)] if rank == 0 else []), examples(5 + rank, 20 + rank)]
    kinds = SketchedDPOptimizer, DistributedDPOptimizer
    return [[trained(kind, own, reduction) for kind in kinds] for reduction in ("mean", "sum")]


def shared_out(rank, size):
    batches = [[x[rank::size] for x in examples(12, step)] for step in range(3)]
    with mock.patch.object(dist, "reduce", wraps=dist.reduce) as spy:
        weights = trained(SketchedDPOptimizer, batches, expected_batch_size=12 / size, compression=4)
    return weights, [call.args[0].numel() for call in spy.call_args_list]


def noise(rank, size):
    """Gradients of a loss of zero, at a deviation of 1.5 * 2 and a batch of 8, from ranks with different seeds."""
    found, inputs = {}, torch.ones(8, 400)
    for compression in (1, 4):
        torch.manual_seed(rank)
        for secure in (False, True):
            layer = nn.Linear(400, 400, bias=False)
            optimizer = SketchedDPOptimizer(
                torch.optim.SGD(layer.parameters()),
                noise_multiplier=1.5,
                max_grad_norm=2,
                expected_batch_size=8 / size,
                secure_mode=secure,
                compression=compression,
            )
            GradSampleModule(layer)(inputs[:2]).mul(0).mean().backward()
            optimizer.step()
            found["secure" if secure else "plain", compression] = layer.weight.grad
        layer = nn.Linear(400, 400, bias=False)
        optimizer = torch.optim.SGD(layer.parameters())
        private = make_private(
            module=layer,
            optimizer=optimizer,
            data_loader=DataLoader(TensorDataset(inputs), 8),
            loss_fn=lambda model, batch: 0 * model(*batch).sum(1),
            max_grad_norm=2,
            epochs=1,
            target_delta=1e-5,
            noise_multiplier=1.5,
            compression=compression,
        )
        private.backward(next(iter(private.data_loader)))
        optimizer.step()
        found["make_private", compression] = layer.weight.grad
    return found


def made_private(model, dataset, batch_size, **settings):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    settings = {"loss_fn": losses, "max_grad_norm": 1, "epochs": 2, "target_delta": 1e-5, **settings}
    if "target_epsilon" not in settings:
        settings.setdefault("noise_multiplier", 1)
    settings.setdefault("data_loader", DataLoader(dataset, batch_size))
    return optimizer, make_private(module=model, **{"optimizer": optimizer, **settings})


def full_batches(rank, size):
    """Two steps of make_private with the noise taken out, from weights that differ by rank."""
    model, seen = small_model(), []
    model[0].bias.add_(rank)
    with (
        mock.patch("fedsketch.distributed.private.add_noise", lambda table, *_: table),
        mock.patch("secrets.randbits", lambda _: 7 + rank),
        mock.patch.object(dist, "reduce", wraps=dist.reduce) as spy,
    ):
        optimizer, private = made_private(model, TensorDataset(*examples(3), torch.arange(3)), 3, compression=4)
        for _ in range(2):
            for batch in private.data_loader:
                private.backward(batch)
                optimizer.step()
                seen += batch[2].tolist()
    return flat(model.parameters()), seen, spy.call_count


def low_bits(rank, size):
    """The noisy sum, when the last rank holds an example that is far smaller than the noise."""
    found, inputs = {}, torch.zeros(size, 40_000)
    inputs[-1] = (torch.rand(40_000, generator=torch.Generator().manual_seed(0)) + 1) / 64
    for kind in ("plain", "secure", "make_private"):
        layer = nn.Linear(40_000, 1, bias=False)
        if kind == "make_private":
            settings = {"loss_fn": lambda model, batch: model(*batch), "max_grad_norm": 5}
            optimizer, private = made_private(layer, TensorDataset(inputs), size, **settings)
            private.backward(next(iter(private.data_loader)))
            optimizer.step()
        else:
            optimizer = SketchedDPOptimizer(
                torch.optim.SGD(layer.parameters()),
                noise_multiplier=1,
                max_grad_norm=5,
                expected_batch_size=1,
                secure_mode=kind == "secure",
            )
            layer.weight.grad_sample = inputs[rank][None, None]
            optimizer.clip_and_accumulate()  # in Opacus's order
            optimizer.add_noise()
            optimizer.reduce_gradients()
        found[kind] = layer.weight.grad[0] * size
    return found


def disagreements(rank, size):
    def refusal(attempt):
        try:
            attempt()
        except FedsketchError as error:
            return str(error)

    data = TensorDataset(*examples(20))
    split = random_split(data, [10, 10], torch.Generator().manual_seed(rank))[0]
    return [
        refusal(lambda: trained(SketchedDPOptimizer, [], max_grad_norm=1 + rank)),
        refusal(lambda: made_private(small_model(), split, 10)),
        refusal(lambda: made_private(small_model(), TensorDataset(*examples(20, rank)), 20)),
    ]


def main(rank, folder):
    for size in SIZES:
        if rank < size:
            meeting, patience = (folder / f"meeting{size}").as_uri(), datetime.timedelta(seconds=120)
            dist.init_process_group("gloo", meeting, patience, size, rank)
            cases = beside_opacus, shared_out, noise, low_bits, full_batches, disagreements
            torch.save({case.__name__: case(rank, size) for case in cases}, folder / f"{rank}of{size}.pt")
            dist.barrier()
            dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), max(SIZES), start_method="fork")
