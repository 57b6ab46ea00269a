"""`aimed`: each weight is folded by bases that lie where the model's gradients do, and are whitened (docs/aimed.md).

The bases come from the first model and a probe's public inputs. They are drawn anew with each hash. Privacy does not
rest on them, since each unit's table is clipped by its own norm.
"""

import logging
import math
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedsketch.clipping import moments
from fedsketch.clipping.batches import mapped
from fedsketch.clipping.isolation import restored
from fedsketch.clipping.model import trainable
from fedsketch.errors import FedsketchError
from fedsketch.kernels import derive
from fedsketch.methods.base import Method, Tensors
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source
from fedsketch.problem.probe import Probe
from fedsketch.sketch.factored import AimedPart, FactoredSketch
from fedsketch.sketch.layout import Folding, Layout
from fedsketch.sketch.sizing import Sides, aimed_layout, best_sides
from fedsketch.sketch.spectrum import seeded

_DIRECTIONS = 128  # that are measured along each axis
_GAIN = 56  # on a whitened table of norm 1; it makes the best learning rate that of plain DP-SGD on a pretrained model
_CHECKS, _TOLERANCE = 16, 0.05
_HEADERS, _MOST_FOR_NOTES = 300, 0.125  # bytes, and a share of the cells
_PROBE = "probe."


class Aimed(Method):
    """Until it is given a layout, it has that of a random fold."""

    takes = MappingProxyType({"compression": None})

    @classmethod
    def is_linear_in_tables(cls, top_k: int | None) -> bool:
        return True

    def lay_out(self, layout: Layout) -> None:
        self.folding, self.layout, self.cells = Folding(aimed=layout), layout, layout.cells


class Aiming(NamedTuple):
    layout: Layout
    notes: Tensors  # all that a node needs to find the same layout: the probe's bytes, the sides and a check


class Aimer:
    """Finds a run's layout. Replicas in one process share it, and so do the work once."""

    def __init__(self, cells_for_a_byte: float) -> None:
        """The notes are sent once, and every round's table gives up so many cells for each of their bytes."""
        self._price = cells_for_a_byte
        self._latest: dict[torch.device, Aiming] = {}

    def aim(self, method: Method, model: nn.Module, probe: Probe, notes: Tensors | None) -> Tensors:
        """Aims `method`, by the first weights. The server passes no `notes`, and a node those that this returned."""
        assert isinstance(method, Aimed)
        device = next(iter(trainable(model).values())).device
        found = self._latest.get(device)
        if not (found and notes and same_notes(found.notes, notes)):
            found = self._latest[device] = _aiming(method, model, probe, notes, self._price)
        method.lay_out(found.layout)
        return found.notes


def same_notes(a: Tensors, b: Tensors) -> bool:
    return a.keys() == b.keys() and all(x.cpu().equal(b[name].cpu()) for name, x in a.items())


def _aiming(method: Aimed, model: nn.Module, probe: Probe, notes: Tensors | None, price: float) -> Aiming:
    device = next(iter(trainable(model).values())).device
    seed, shapes = derive(method.options.seed, 2**32), {name: p.shape for name, p in trainable(model).items()}
    cells = int(method.parameters / method.options.compression)
    if notes is None:
        with secret_draws(Source(), device):  # it may read a data set, which must leave the generators as they were
            drawn = probe.draw(model, seed)
    else:
        drawn = {name.removeprefix(_PROBE): x.cpu() for name, x in notes.items() if name.startswith(_PROBE)}
        sides = _read_sides(notes.get("sides", torch.zeros(0)), shapes, cells)
    examples = mapped(probe.examples(model, drawn, seed), lambda x: x.to(device))
    try:
        # A model may draw even in eval mode, and the generators' own state may depend on how many rows were read.
        with secret_draws(Source(f"aim {seed}"), device), restored(model):
            aims = moments.measure(model, probe.loss, examples, _DIRECTIONS, seed)
    except (RuntimeError, LookupError, TypeError) as error:
        words = "method aimed cannot run the model on its generated or made-up examples, so use fresh"
        if notes is None:
            raise FedsketchError(f"{words}: {error}") from error
        logging.getLogger(__name__).error("%s: %s", words, error)  # it may say how much memory the node's rows take
        raise FedsketchError(words) from None
    if notes is None:
        sent = sum(x.nbytes for x in drawn.values()) + 4 * (len(shapes) + _CHECKS) + _HEADERS
        sides = best_sides(shapes, aims, cells - min(math.ceil(sent * price), int(cells * _MOST_FOR_NOTES)))
    # A table's norm, and the harm that a step's noise does, are then the same whatever the table's size.
    scaled = {name: replace(aim, energy=aim.energy * cells / _GAIN**2) for name, aim in aims.items()}
    layout = aimed_layout(shapes, scaled, sides)
    check = _check(layout)
    if notes is None:
        listed = torch.tensor([side for each in sides.values() for side in each], dtype=torch.int32)
        listed = listed.short() if (listed < 2**15).all() else listed
        return Aiming(layout, {"sides": listed, "check": check, **{_PROBE + name: x for name, x in drawn.items()}})
    theirs = notes.get("check", torch.zeros(0)).cpu()
    if theirs.shape != check.shape or not (check - theirs).norm() <= _TOLERANCE * check.norm():
        raise FedsketchError(
            "this process aims the sketch otherwise than the run does: method aimed needs every process to build the "
            "same first model, from the same files or the same seed"
        )
    return Aiming(layout, {name: x.cpu() for name, x in notes.items()})


def _read_sides(listed: Tensor, shapes: dict[str, torch.Size], cells: int) -> dict[str, Sides]:
    full = [size for shape in shapes.values() for size in shape[:2]]
    if listed.shape == (len(full),) and not listed.is_floating_point():
        values = iter(listed.tolist())
        sides = {name: tuple(next(values) for _ in shape[:2]) for name, shape in shapes.items()}
        in_range = all(min(size, 1) <= side <= size for side, size in zip(listed.tolist(), full, strict=True))
        if in_range and sum(math.prod((*sides[name], *shape[2:])) for name, shape in shapes.items()) <= cells:
            return sides
    raise FedsketchError("the run's aimed sketch does not fit this model and compression")


def _check(layout: Layout) -> Tensor:
    """A few random projections of one draw of all the bases."""
    parts = [part for (part,) in FactoredSketch(layout, 0).parts.values() if isinstance(part, AimedPart)]
    sums = [basis.sum(1).cpu() / basis.norm().cpu() for part in parts for basis in part.bases]
    return sum((seeded(number, _CHECKS, len(x)) @ x for number, x in enumerate(sums)), torch.zeros(_CHECKS))
