"""Indexing into a weight, and indexing that may move examples about.

An order can depend on the data, so no earlier check vouches for it. It is noted here, unless `Owners` follows the rows.
"""

import traceback
import weakref
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from fedsketch.clipping.layers.embedding import look_up
from fedsketch.clipping.recorder import Recorder, rule


def _any_activation(recorder: Recorder, values: Sequence[Any]) -> bool:
    return recorder.size > 1 and any(
        isinstance(x, Tensor) and x.requires_grad and not recorder.parts(x) for x in values
    )


def note_selection(recorder: Recorder, moved: Sequence[Any]) -> None:
    """The data decide how many rows an example has."""
    if recorder.owners:
        return
    recorder.guesses.ragged = recorder.size > 1
    if _any_activation(recorder, moved):
        recorder.reorderings.append((torch.empty(0), torch.tensor(True)))


def _note_index(recorder: Recorder, moved: Sequence[Any], x: Tensor, axis: int, index: Any) -> None:
    """Notes whether `index` takes any row from its place along what may be the batch axis."""
    if recorder.owners or axis >= x.dim():
        return
    if isinstance(index, slice):
        index = None if index.start is None else int(index.start)
    is_number = isinstance(index, int | np.integer) or (isinstance(index, Tensor) and not index.dim())
    if is_number and x.shape[axis] == recorder.size and _any_activation(recorder, moved):
        recorder.singled_out.append(int(index))
    if not isinstance(index, Tensor | list | np.ndarray):
        return
    length, index = x.shape[axis], torch.as_tensor(index)
    if index.dim() == 0 or (axis > 0 and (length != recorder.size or index.shape != (length,))):
        return
    if index.dtype == torch.bool or (len(index) != length and _any_activation(recorder, moved)):
        note_selection(recorder, moved)
    elif _any_activation(recorder, moved):
        rows = torch.arange(length, device=index.device).view(-1, *[1] * (index.dim() - 1))
        recorder.reorderings.append((index, (index != rows).any()))
    elif length and not axis and _is_list(index) and recorder.guesses.follows_size(f"index at {_call_site()}", length):
        recorder.shares.append(partial(_picked_from_each, index.clone(), length, recorder.size))


def _is_list(x: Any) -> TypeGuard[Tensor]:
    """Of integers, which can be read after the pass: one inside `vmap` cannot."""
    integers = isinstance(x, Tensor) and x.dim() == 1 and len(x) > 1 and not x.is_floating_point()
    return integers and torch._C._functorch.maybe_current_level() is None


def _picked_from_each(index: Tensor, length: int, size: int) -> list[int]:
    return (index.long() % length // (length // size)).bincount(minlength=size).tolist()


def _note_slice(recorder: Recorder, x: Tensor, rows: slice) -> None:
    """Of what may have several rows for each example: whether it is just one example's share."""
    if recorder.owners or not x.dim() or len(x) <= recorder.size or len(x) % recorder.size:
        return
    (start, stop, _), share = rows.indices(len(x)), len(x) // recorder.size
    if stop - start == share and start % share == 0:
        recorder.singled_out.append(start // share)
    elif stop - start < len(x):
        recorder.unequal += [Fraction(start, len(x)), Fraction(stop, len(x))]


def _is_ids(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dim() > 0 and index.dtype in (torch.int32, torch.int64)


def _read(recorder: Recorder, weight: Tensor, axis: int, indices: Sequence[Tensor]) -> Any:
    """`weight`, with `indices` for neighbouring axes from `axis` on."""
    if not weight.numel():
        return NotImplemented
    axes, ids = range(axis, axis + len(indices)), None
    for length, index in zip(weight.shape[axis:], indices, strict=False):
        index = index.to(weight.device).long()
        index = torch.where(index < 0, index + length, index)
        # An index out of range must still fail, and not read a neighbour's line.
        index = index.masked_fill((index < 0) | (index >= length), weight.numel())
        ids = index if ids is None else ids * length + index
    assert ids is not None
    with recorder:
        table = weight.movedim(tuple(axes), tuple(range(len(axes)))) if axis else weight
        table = table.flatten(0, len(axes) - 1)
    out = look_up(recorder, table, ids)
    if out is NotImplemented or not axis:
        return out
    with recorder:
        return out.movedim(tuple(range(ids.dim())), tuple(range(axis, axis + ids.dim())))


def _subscripted(recorder: Recorder, weight: Tensor, indices: Any) -> Any:
    entries = list(indices) if isinstance(indices, tuple) else [indices]
    places = [i for i, entry in enumerate(entries) if _is_ids(entry)]
    others = [entry for entry in entries if not _is_ids(entry)]
    plain = all(entry is None or entry is ... or isinstance(entry, slice) for entry in others)
    if not places or not plain or places[-1] - places[0] >= len(places):
        return NotImplemented
    if any(entry not in (..., slice(None)) for entry in others):
        with recorder:
            weight = weight[tuple(slice(None) if i in places else entry for i, entry in enumerate(entries))]
    if sum(entry is not ... for entry in entries) > weight.dim():
        return NotImplemented
    from_the_end = any(entry is ... for entry in entries[: places[0]])
    axis = places[0] + (weight.dim() - len(entries) if from_the_end else 0)
    return _read(recorder, weight, axis, [entries[i] for i in places])


@rule(Tensor.__getitem__, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, torch.index_put)
def subscript(
    recorder: Recorder, func: Callable, input: Tensor, indices: Any, values: Any = None, accumulate: bool = False
) -> Any:
    if values is None and recorder.parts(input):
        return _subscripted(recorder, input, indices)
    first, second = (*indices, None, None)[:2] if isinstance(indices, tuple) else (indices, None)
    moved = [input if values is None else values]
    _note_index(recorder, moved, input, 0, first)
    if isinstance(first, slice):
        _note_index(recorder, moved, input, 1, second)
        if first != slice(None) and _any_activation(recorder, moved):
            _note_slice(recorder, input, first)
    return NotImplemented


def _functions(*names: str) -> list[Callable]:
    forms = [getattr(owner, name + suffix, None) for name in names for owner in (torch, Tensor) for suffix in ("", "_")]
    return [form for form in forms if form is not None]


@rule(*_functions("index_select", "gather", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce"))
def along_a_dim(
    recorder: Recorder,
    func: Callable,
    input: Tensor,
    dim: int | None = None,
    index: Any = None,
    *rest: Any,
    **named: Any,
) -> Any:
    axis = (named.get("axis", 0) if dim is None else dim) % max(input.dim(), 1)
    if func in (torch.index_select, Tensor.index_select) and recorder.parts(input) and input.dim() and _is_ids(index):
        return _read(recorder, input, axis, [index])
    if axis < 2:
        _note_index(recorder, [input, *rest, *named.values()], input, axis, index)
    return NotImplemented


@rule(*_functions("take_along_dim"))
def take_along_dim(
    recorder: Recorder, func: Callable, input: Tensor, indices: Tensor, dim: int | None = None, **named: Any
) -> Any:
    return along_a_dim(recorder, func, input, dim, indices, **named)


@rule(*_functions("select", "narrow"))
def by_number(recorder: Recorder, func: Callable, input: Tensor, *rest: Any, **named: Any) -> Any:
    dim, index = (*rest, *(named[name] for name in ("dim", "index", "start") if name in named), None, None)[:2]
    if isinstance(dim, int):
        _note_index(recorder, [input], input, dim % max(input.dim(), 1), index)
    return NotImplemented


@rule(*_functions("unbind", "split", "split_with_sizes", "chunk", "tensor_split"))
def taken_apart(recorder: Recorder, func: Callable, *args: Any, **named: Any) -> Any:
    """If there is a piece for each example, the recorder notes the order in which they are used."""
    if recorder.owners or not _any_activation(recorder, args[:1]):
        return NotImplemented
    pieces = func(*args, **named)
    if len(pieces) == recorder.size:
        recorder.pieces |= {id(x): (weakref.ref(x), number) for number, x in enumerate(pieces)}
        shapes = [x.shape for x in pieces]
        recorder.unequal += shapes if len(set(shapes)) > 1 else []
    return pieces


@rule(torch.cat, torch.concat, torch.concatenate, torch.vstack, without_grad=True)
def joined(recorder: Recorder, func: Callable, tensors: Sequence[Tensor], dim: Any = 0, **named: Any) -> Any:
    plain = len(tensors) > 1 and all(x.dim() and not (x.is_nested or recorder.parts(x)) for x in tensors)
    if plain and named.get("axis", dim) in (0, -tensors[0].dim()):
        recorder.shares.append([len(x) for x in tensors].copy)
    return NotImplemented


@rule(*_functions("repeat_interleave", "segment_reduce"), without_grad=True)
def by_counts(recorder: Recorder, func: Callable, *args: Any, **named: Any) -> Any:
    counts = named.get("repeats", named.get("lengths", args[min(1, len(args) - 1)] if args else None))
    if _is_list(offsets := named.get("offsets")):
        recorder.shares.append(torch.diff(offsets).tolist)
    elif _is_list(counts):
        recorder.shares.append(counts.clone().tolist)
    return NotImplemented


def _call_site() -> str:
    """The place in the model's code. Its turn among the calls would not do, as an earlier call may be left out."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    frame = next(x for x in frames if not x.f_globals.get("__name__", "").startswith(("torch.", "fedsketch.clipping.")))
    return f"{frame.f_code.co_filename}:{frame.f_lineno}:{frame.f_lasti}"


@rule(*_functions("cumsum"), without_grad=True)
def running_count(recorder: Recorder, func: Callable, input: Tensor, dim: Any = None, **named: Any) -> Any:
    """One along the batch's rows may be an expert's capacity, which shows only when full. Following the rows tells.

    A list with one number for each example is let pass: it gives the offsets of their bags.
    """
    axis = named.get("axis", dim)
    if recorder.owners or axis not in range(-input.dim(), input.dim()):
        return NotImplemented
    if recorder.guesses.follows_size(f"cumsum at {_call_site()}", input.shape[axis]) and input.numel() > recorder.size:
        recorder.reorderings.append((torch.empty(0), torch.tensor(True)))
    return NotImplemented


@rule(*_functions("masked_select", "masked_scatter", "nonzero"))
def by_mask(recorder: Recorder, func: Callable, *args: Any, **named: Any) -> Any:
    note_selection(recorder, [*args, *named.values()])
    return NotImplemented
