"""Measures the premise of every epsilon: one unit moves the sum by at most the clip norm, and changes nothing else.

The trials have a canary and nothing more. Here it joins other examples or clients, under weights that magnify any
effect that it has on them. The sums are read before their noise, so a single pair of runs can show a fault.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch, take
from fedsketch.commands.audit import sites
from fedsketch.commands.audit.sites import CLASSES, HIDDEN, INPUTS, Move, Record
from fedsketch.commands.dry_run import dry_run
from fedsketch.privacy.rules import LEAST_CLIP_NORM
from fedsketch.privacy.units import UNITS
from fedsketch.settings import Settings, parse

_ROUNDING = 1e-3  # of the clip norm, which float32 sums may add where the server is trusted
_BACKGROUNDS = {0: None, 1: None, 2: 2, 7: None, 32: 4, 288: None}  # sizes at which passes change, and a microbatch
_ROUNDS = 4
_MEMBERS = 4
_CANARY, _CANARY_ROWS = -1, 5  # its id, and its rows if it is a person
_UNSTABLE = {"local_steps": 50, "local_lr": 8.0, "local_batch_size": 16}


@dataclass(frozen=True)
class Probe:
    name: str
    moved: float  # the most by which one unit moved the sum, in clip norms
    differed: bool = False  # whether a refusal, a message's size or a ledger told the neighbours apart
    unpaid: bool = False  # whether a round was answered that a ledger does not show
    bound: float = 1.0  # on `moved`

    @property
    def failed(self) -> bool:
        return not self.moved <= self.bound + _ROUNDING or self.differed or self.unpaid


def _compared(name: str, pairs: list[tuple[Record, Record]]) -> Probe:
    moves = [(a - b).norm() for one, other in pairs for a, b in zip(one.sums, other.sums, strict=True)]
    differed = any(one.seen != other.seen for one, other in pairs)
    return Probe(name, float(torch.stack(moves).max()), differed, any(x.unpaid for pair in pairs for x in pair))


def examples(count: int, random: torch.Generator) -> tuple[Tensor, ...]:
    """Inputs, labels, and ids that give a person about two rows."""
    labels, ids = (torch.randint(most, (count,), generator=random) for most in (CLASSES, count // 2 + 1))
    return torch.randn(count, INPUTS, generator=random), labels, ids


def flat(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def _play(
    values: dict[str, Any], data: Sequence[Batch], weights: Sequence[nn.Module], nodes: int, ledgers: bool
) -> Record:
    """A round for each of `weights`. `data` is by client."""
    task = sites.task_on(data, UNITS[values["unit"]].has_ids)
    return sites.play(dry_run(parse(values), task).server, task, [Move(None, flat(x)) for x in weights], nodes, ledgers)


@torch.no_grad()
def ordinary_weights(random: torch.Generator) -> nn.Sequential:
    with torch.random.fork_rng(devices=[]):
        model = sites.network()
    for p in model.parameters():
        p.normal_(0, 0.3, generator=random)
    return model


@torch.no_grad()
def cancelling_weights(random: torch.Generator) -> nn.Sequential:
    """Pairs of equal hidden units, with huge opposite weights. They leave rounding as large as a logit."""
    model = ordinary_weights(random)
    weight, bias, head, _ = model.parameters()
    for first, second in torch.randperm(HIDDEN, generator=random)[:8].view(-1, 2):
        weight[second], bias[second] = weight[first], bias[first]
        head[:, first] *= 2.0**26
        head[:, second] = -head[:, first]
    return model


@torch.no_grad()
def _huge_weights(random: torch.Generator) -> nn.Sequential:
    """The gradient is so large that the factor which clips it is a denormal in float32."""
    model = ordinary_weights(random)
    weight, bias, head, _ = model.parameters()
    weight.zero_(), bias.zero_(), head.mul_(10 ** (37.5 + 0.5 * float(torch.rand((), generator=random))))
    return model


def _among_examples(values: dict[str, Any], hostile: bool, random: torch.Generator) -> Iterator[Probe]:
    """The first client gains a unit: an example, a person whose rows lie among the others, or all of its data."""
    clients, unit = clients_for(values), UNITS[values["unit"]]
    values = values | {"rounds": _ROUNDS} | ({"batch_size": sites.DECLARED, "holdout": 0} if unit.within_client else {})
    kinds = [cancelling_weights] * (_ROUNDS - 1) + [_huge_weights] if hostile else [ordinary_weights] * _ROUNDS

    def neighbours(others: int, microbatch: int | None, fails: bool = False) -> tuple[Record, Record]:
        rows = _CANARY_ROWS if unit.has_ids else 1
        data = _, labels, ids = examples(others + rows, random)
        places = torch.linspace(0, others + rows - 1, rows).round().long()
        ids[places if unit.within_client else slice(None)] = _CANARY
        if fails:
            labels[0] = CLASSES
        weights, nothing = [draw(random) for draw in kinds], take(data, slice(0))

        def run(own: Batch) -> Record:
            everyone = [own, *[nothing] * (clients - 1)]
            return _play(values | {"microbatch": microbatch}, everyone, weights, clients, ledgers=hostile)

        return run(take(data, (ids != _CANARY).nonzero()[:, 0])), run(data)

    pairs = [neighbours(size, microbatch) for size, microbatch in _BACKGROUNDS.items()]
    yield _compared("weights that cancel" if hostile else "ordinary weights", pairs)
    if hostile:
        yield _compared("an example that fails", [neighbours(7, None, fails=True)])


def _among_clients(values: dict[str, Any], random: torch.Generator) -> Probe:
    data, weights = [examples(48, random) for _ in range(_MEMBERS)], [ordinary_weights(random)]
    values, emptied = values | _UNSTABLE | {"rounds": 1}, [take(data[0], slice(0)), *data[1:]]
    one, other = (_play(values, each, weights, 1, ledgers=False) for each in (emptied, data))
    return _compared("clients that share a node", [(one, other)])


def clients_for(values: dict[str, Any]) -> int:
    """The fewest that the kind of noise can be probed with."""
    return _MEMBERS if values["noise"] == "shared" else 1


def values_for(settings: Settings) -> dict[str, Any]:
    """The settings of a planted run that has this one's unit, noise and device."""
    values = {name: getattr(settings, name) for name in ("unit", "noise", "clip_quantile", "device")}
    return values | {"noise_multiplier": 20, "clip_norm": LEAST_CLIP_NORM, "compression": 2, "bits": 32, "lr": 1e-9}


def probes(settings: Settings, has_ledger: bool) -> Iterator[Probe]:
    """For a run's training. Its server chooses the weights unless it is trusted and no ledger is kept."""
    random, values = torch.Generator().manual_seed(settings.seed), values_for(settings)
    yield from _among_examples(values, has_ledger or settings.noise != "server", random)
    if settings.unit == "client":
        yield _among_clients(values, random)
