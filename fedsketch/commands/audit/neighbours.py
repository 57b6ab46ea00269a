"""Measures the premise of every epsilon: one unit moves the sum by at most the clip norm, and changes nothing else.

The trials have a canary and nothing more. Here it joins other examples or clients, under weights that magnify any
effect that it has on them. The sums are read before their noise, so a single pair of runs can show a fault.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fedsketch.clipping.batches import Batch, take
from fedsketch.commands.audit import sites
from fedsketch.commands.audit.sites import CLASSES, HIDDEN, INPUTS, Record
from fedsketch.privacy.rules import LEAST_CLIP_NORM
from fedsketch.settings import Settings

_ROUNDING = 1e-3  # of the clip norm, which float32 sums may add where the server is trusted
_BACKGROUNDS = {0: None, 1: None, 2: 2, 7: None, 32: 4, 288: None}  # sizes at which passes change, and a microbatch
_ROUNDS = 4
_MEMBERS = 4
_UNSTABLE = {"local_steps": 50, "local_lr": 8.0, "local_batch_size": 16}


@dataclass(frozen=True)
class Probe:
    name: str
    moved: float  # the most by which one unit moved the sum, in clip norms
    differed: bool = False  # whether a refusal, a message's size or a ledger told the neighbours apart
    unpaid: bool = False  # whether a round was answered that a ledger does not show

    @property
    def failed(self) -> bool:
        return not self.moved <= 1 + _ROUNDING or self.differed or self.unpaid


def _compared(name: str, pairs: list[tuple[Record, Record]]) -> Probe:
    moves = [(a - b).norm() for one, other in pairs for a, b in zip(one.sums, other.sums, strict=True)]
    differed = any(one.seen != other.seen for one, other in pairs)
    return Probe(name, float(torch.stack(moves).max()), differed, any(x.unpaid for pair in pairs for x in pair))


def _examples(count: int, random: torch.Generator) -> Batch:
    return torch.randn(count, INPUTS, generator=random), torch.randint(CLASSES, (count,), generator=random)


@torch.no_grad()
def _ordinary_weights(random: torch.Generator) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        model = sites.network()
    for p in model.parameters():
        p.normal_(0, 0.3, generator=random)
    return model


@torch.no_grad()
def _cancelling_weights(random: torch.Generator) -> nn.Sequential:
    """Pairs of equal hidden units, with huge opposite weights. They leave rounding as large as a logit."""
    model = _ordinary_weights(random)
    weight, bias, head, _ = model.parameters()
    for first, second in torch.randperm(HIDDEN, generator=random)[:8].view(-1, 2):
        weight[second], bias[second] = weight[first], bias[first]
        head[:, first] *= 2.0**26
        head[:, second] = -head[:, first]
    return model


@torch.no_grad()
def _huge_weights(random: torch.Generator) -> nn.Sequential:
    """The gradient is so large that the factor which clips it is a denormal in float32."""
    model = _ordinary_weights(random)
    weight, bias, head, _ = model.parameters()
    weight.zero_(), bias.zero_(), head.mul_(10 ** (37.5 + 0.5 * float(torch.rand((), generator=random))))
    return model


def _among_examples(values: dict[str, Any], hostile: bool, random: torch.Generator) -> Iterator[Probe]:
    """The first client gains a unit: one more example, or as a client all of its data."""
    clients, by_example = _MEMBERS if values["noise"] == "shared" else 1, values["unit"] == "example"
    values = values | {"rounds": _ROUNDS} | ({"batch_size": sites.DECLARED} if by_example else {})
    kinds = [_cancelling_weights] * (_ROUNDS - 1) + [_huge_weights] if hostile else [_ordinary_weights] * _ROUNDS

    def neighbours(data: Batch, microbatch: int | None) -> tuple[Record, Record]:
        weights, nothing = [draw(random) for draw in kinds], take(data, slice(0))

        def run(own: Batch) -> Record:
            everyone = [own, *[nothing] * (clients - 1)]
            return sites.play(values | {"microbatch": microbatch}, everyone, weights, clients, ledgers=hostile)

        return run(take(data, slice(1, None)) if by_example else nothing), run(data)

    pairs = [neighbours(_examples(size + 1, random), microbatch) for size, microbatch in _BACKGROUNDS.items()]
    yield _compared("weights that cancel" if hostile else "ordinary weights", pairs)
    if hostile:
        inputs, labels = _examples(8, random)
        labels[0] = CLASSES
        yield _compared("an example that fails", [neighbours((inputs, labels), None)])


def _among_clients(values: dict[str, Any], random: torch.Generator) -> Probe:
    data, weights = [_examples(48, random) for _ in range(_MEMBERS)], [_ordinary_weights(random)]
    values, emptied = values | _UNSTABLE | {"rounds": 1}, [take(data[0], slice(0)), *data[1:]]
    one, other = (sites.play(values, each, weights, 1, ledgers=False) for each in (emptied, data))
    return _compared("clients that share a node", [(one, other)])


def probes(settings: Settings, has_ledger: bool) -> Iterator[Probe]:
    """For a run's unit, noise and device. Its server chooses the weights unless it is trusted and no ledger is kept."""
    random = torch.Generator().manual_seed(settings.seed)
    values = {name: getattr(settings, name) for name in ("unit", "noise", "clip_quantile", "device")}
    values |= {"noise_multiplier": 20, "clip_norm": LEAST_CLIP_NORM, "compression": 2, "bits": 32, "lr": 1e-9}
    yield from _among_examples(values, has_ledger or settings.noise != "server", random)
    if settings.unit == "client":
        yield _among_clients(values, random)
