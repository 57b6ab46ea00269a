"""Follows each example's rows through a forward pass, for models that move them about, as a mixture of experts does.

Every tensor that comes from the batch is labelled with `Rows`, or as `Mixed`. A tensor with no label is a constant.
A layer's gradient goes to the examples that its input's label names, and a pass in which a mixed tensor reaches a
layer or the loss is given up. `moves.py` has what each function does to a label.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsketch.clipping.moves import Call, Label, Mixed, labels_of
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.places import Places
from fedsketch.clipping.rows import Rows
from fedsketch.clipping.weights import tensors_among


class _Entry(NamedTuple):
    tensor: weakref.ref
    label: Label


class Owners(TorchFunctionMode):
    """For one pass over the tensors of a batch."""

    def __init__(self, batch: list[Tensor]) -> None:
        super().__init__()
        self.size = len(batch[0])
        self.places = Places()
        self._writes: dict[int, Tensor] = {}
        self._doubts: list[str] = []
        self._labels: dict[int, _Entry] = {}
        for x in batch:
            self._set(x, Rows(self.size))

    def of(self, x: Any) -> Label:
        entry = self._labels.get(id(x))
        return entry.label if entry is not None and entry.tensor() is x else None

    def _set(self, x: Tensor, label: Label) -> None:
        self._labels[id(x)] = _Entry(weakref.ref(x), label if x.numel() else None)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        outputs = [args[0]] if func is Tensor.__setitem__ else list(tensors_among([result]))
        if outputs and any(map(self.of, tensors_among((*args, *kwargs.values())))):
            call = Call(func, args, kwargs, outputs, self.of, self.size, self._writes)
            labels = labels_of(call)
            self.places.watch(call, labels)
            for out, label in zip(outputs, labels, strict=True):
                if out._base is not None and any(out is x for x in (*args[:1], kwargs.get("out"))):
                    self._note_write(out, label)
                self._set(out, label)
        return result

    def _note_write(self, view: Tensor, label: Label) -> None:
        """What is written to a view is in its base too."""
        base, before = view._base, self.of(view)
        assert base is not None
        if label is None or label is before:
            return
        if isinstance(label, Rows) and isinstance(before, Rows) and label.agrees(before, view):
            return
        fills = self.of(base) is None and isinstance(label, Rows) and label.in_order and label.axis == 0
        same_rows = base.shape[:1] == view.shape[:1] and base.stride()[:1] == view.stride()[:1]
        whole = base.numel() == view.numel() and base.is_contiguous() and view.is_contiguous()
        in_order = fills and (same_rows or (whole and len(base) % self.size == 0))
        self._set(base, label if in_order else label if isinstance(label, Mixed) else Mixed("a write to a view"))

    def at_layer(self, x: Any, name: str) -> Rows | None:
        return self._unmixed(x, repr(name))

    def _unmixed(self, x: Any, place: str) -> Rows | None:
        label = self.of(x)
        if isinstance(label, Mixed):
            self._doubts.append(f"what reaches {place} may depend on the rest of the batch, through {label.by}")
            return None
        return label

    def expect_in_order(self, x: Any, place: str, axis: int = 0) -> None:
        rows = self._unmixed(x, place)
        if rows is not None and not (rows.in_order and rows.axis == axis):
            self._doubts.append(f"the rows at {place} are not the examples of the batch")

    def require_followed(self, losses: Tensor) -> None:
        """After the pass, which runs to its end so that its constants can be told from its inputs."""
        self.expect_in_order(losses, "the loss")
        if self._doubts:
            raise Unbatchable(self._doubts[0])

    def tapped(self, out: Tensor, x: Tensor | None, axis: int, name: str) -> Callable[[Tensor], Tensor] | None:
        """Labels a layer's output. Returns what puts its rows in order, if they are not."""
        rows = self.at_layer(x, name)
        if rows is None or rows.axis not in (axis, None):
            for each in (x, out):
                self.expect_in_order(each, repr(name), axis)
            rows = Rows(self.size, axis)
        if self.at_layer(out, name) is None:
            self._set(out, rows)
        return None if rows.in_order else rows.by_example

    def written_evenly(self) -> bool:
        """Whether no row was written back more often than another."""
        return all(bool((counts == counts[0]).all()) for counts in self._writes.values())

    def writes_by_example(self) -> Tensor:
        each: Iterable[Tensor] = (counts.view(self.size, -1).sum(1).cpu() for counts in self._writes.values())
        return sum(each, torch.zeros(self.size, dtype=torch.int64, device="cpu"))
