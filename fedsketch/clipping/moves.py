"""What each of torch's functions does to the examples' rows.

A function that moves values about is run again on their owners, which is exact whatever the data. So is the test that a
write lands on rows of the same example. One that works along the examples' axis mixes them. A function that is not
named here is taken to keep its first axes, as most do, and the checks put that to the test.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsketch.clipping import equations
from fedsketch.clipping.equations import Equation
from fedsketch.clipping.rows import Rows, rows_of
from fedsketch.clipping.weights import tensors_among
from fedsketch.kernels.device_faults import is_out_of_memory


class Mixed(NamedTuple):
    """The label of a tensor in which a value may depend on several examples."""

    by: str


Label = Rows | Mixed | None
_SUBSCRIPTS = ("__getitem__", "select", "narrow", "index_select")


@dataclass(frozen=True)
class Call:
    func: Any
    args: tuple
    kwargs: dict[str, Any]
    outputs: list[Tensor]
    label_of: Callable[[Any], Label]
    size: int
    writes: dict[int, Tensor]  # for tensors in order, by their number of rows: how many values each row has been given

    @functools.cached_property
    def name(self) -> str:
        name = getattr(self.func, "__name__", "")
        return str(getattr(getattr(self.func, "__self__", None), "__name__", "") if name == "__get__" else name)

    @property
    def mixed(self) -> Mixed:
        return Mixed(self.name.strip("_"))

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        return list(tensors_among((*self.args, *(x for name, x in self.kwargs.items() if name != "out"))))

    @property
    def picks(self) -> bool:
        return _handler(self.name) is _pick

    @property
    def rearranges(self) -> bool:
        return _handler(self.name) is _rearrange

    @property
    def writes_rows(self) -> bool:
        return _handler(self.name) in (_put, _put_along, _scatter)

    @property
    def sorts(self) -> bool:
        """Sorting a list keeps every entry, and only says where each goes."""
        return self.name in ("sort", "argsort") and self.tensors[0].dim() == 1

    @property
    def lists_rows(self) -> bool:
        """Whether the result says which rows the data pick, or in what order."""
        alone = len(self.args) + len(self.kwargs) == 1
        return self.sorts or self.name in ("nonzero", "argwhere") or (self.name == "where" and alone)

    @property
    def numbers(self) -> list[Tensor]:
        """The mixed tensors that `of` lets pass."""
        return [x for x in self.tensors if x.numel() == 1 and self.of(x) is not self.label_of(x)]

    def of(self, x: Any) -> Label:
        """An expert's number, from the list of those that the batch uses, serves as a number in Python would."""
        label = self.label_of(x)
        if isinstance(label, Mixed) and x.numel() == 1 and not x.is_floating_point():
            compared = self.name in ("eq", "__eq__") and any(isinstance(self.label_of(y), Rows) for y in self.tensors)
            names = compared or (self.name in _SUBSCRIPTS and x is not self.tensors[0])
            return None if names else label
        return label

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        given = [*self.args[place : place + 1], *(self.kwargs[name] for name in names if name in self.kwargs)]
        return given[0] if given else default

    def rows(self, x: Any) -> Rows | None:
        label = self.of(x)
        return label if isinstance(label, Rows) else None

    def label(self, grid: Tensor) -> Label:
        return (rows_of(grid, self.size) or self.mixed) if grid.numel() else None

    def on(self, first: Any) -> Any:
        """The function again, with another first argument."""
        return self.func(first, *self.args[1:], **self.kwargs)

    def count_write(self, x: Tensor, rows: Rows, targets: Callable[[Tensor], Tensor]) -> None:
        """Adds to `writes`."""
        if rows.in_order and x.is_floating_point():
            length = x.shape[rows.axis or 0]
            counts = torch.bincount(targets(Rows(length, rows.axis).grid(x)).flatten(), minlength=length)
            self.writes[length] = counts + self.writes.get(length, 0)


Handler = Callable[[Call], Label | list[Label]]
_HANDLERS: dict[str, Handler] = {}
_READS_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as", "expand_as", "_grouped_mm", "grouped_mm"}
_OPERATORS = ("add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "eq", "ne", "lt")
_POINTWISE = {
    *(f"__{kind}{name}__" for name in (*_OPERATORS, "le", "gt", "ge") for kind in ("", "r", "i")),
    *("where", "masked_fill", "copy", "floor_divide", "greater", "less", "multiply", "divide", "subtract"),
}


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(names.split(), handler))
        return handler

    return register


@functools.cache
def _handler(name: str) -> Handler:
    plain = name if name.endswith("__") else name.removesuffix("_")
    if name in _HANDLERS or plain in _HANDLERS:
        return _HANDLERS.get(name) or _HANDLERS[plain]
    kernel = getattr(torch.ops.aten, plain, None) if plain.isidentifier() and not plain.startswith("_") else None
    tags = [getattr(kernel, form).tags for form in getattr(kernel, "overloads", list)()]
    return _pointwise if plain in _POINTWISE or any(torch.Tag.pointwise in each for each in tags) else _keeps_first_axes


def labels_of(call: Call) -> list[Label]:
    """For each of the call's outputs."""
    if call.name.startswith("new_") or (call.name.endswith("_like") and not call.name.startswith("rand")):
        return [None] * len(call.outputs)
    read = call.tensors[:1] if call.name in _READS_FIRST_ONLY else call.tensors
    labels = list(map(call.of, read))
    found: Label | list[Label] = next((label for label in labels if isinstance(label, Mixed)), None)
    if found is None and any(labels) and any(out.numel() for out in call.outputs):
        try:
            found = _handler(call.name)(call)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:  # a form of the function that is not known
            if is_out_of_memory(error):
                raise
            found = call.mixed
    return found if isinstance(found, list) else [found] * len(call.outputs)


def _common(call: Call, out: Tensor, claims: Sequence[Rows]) -> Label:
    """The label of a result to which each input has brought one."""
    return (claims[0] if claims else None) if all(claims[0].agrees(x, out) for x in claims[1:]) else call.mixed


def _broadcast(call: Call, out: Tensor, inputs: Sequence[Tensor], claims: Sequence[Rows] = ()) -> Label:
    labelled = [(x, rows) for x in inputs if (rows := call.rows(x))]
    claims = [*claims, *(rows.along((rows.axis or 0) + out.dim() - x.dim()) for x, rows in labelled)]
    label = _common(call, out, claims)
    if isinstance(label, Rows) and label.axis is not None and not label.in_order:
        # A constant that differs from place to place would let the other examples, who decide the place, have a say.
        axis = label.axis - out.dim()
        constants = (x for x in inputs if not call.of(x) and x.dim() >= -axis and x.shape[axis] > 1)
        if any(x.stride(axis) and not torch.equal(x, x.narrow(axis, 0, 1).expand_as(x)) for x in constants):
            return call.mixed
    return label


def _pointwise(call: Call) -> Label | list[Label]:
    if call.lists_rows:
        return _nonzero(call)
    return _broadcast(call, call.outputs[0], call.tensors)


def _kept(call: Call, out: Tensor, inputs: Sequence[Tensor]) -> Label:
    labelled = [(x, rows) for x in inputs if (rows := call.rows(x))]
    for x, rows in labelled:
        if rows.axis is not None and out.shape[rows.axis : rows.axis + 1] != (x.shape[rows.axis],):
            return call.mixed
    return _common(call, out, [rows for _, rows in labelled])


def _keeps_first_axes(call: Call) -> list[Label]:
    return [_kept(call, out, call.tensors) for out in call.outputs]


@_handles("to type_as _grouped_mm grouped_mm")
def _as_the_first(call: Call) -> Label:
    return _kept(call, call.outputs[0], call.tensors[:1])


@_handles("as_strided squeeze_ unsqueeze_ transpose_ t_ resize_ set_ put take unique unique_consecutive bincount histc")
def _not_followed(call: Call) -> Label:
    return call.mixed


def _uses_last(axes: Callable[[Call], int]) -> Handler:
    def handler(call: Call) -> Label | list[Label]:
        x, rows = call.tensors[0], call.rows(call.tensors[0])
        mixes = rows is not None and rows.axis is not None and rows.axis >= x.dim() - axes(call)
        return call.mixed if mixes else _keeps_first_axes(call)

    return handler


_handles("linear _linear_pointwise")(_uses_last(lambda call: 1))
_handles("scaled_dot_product_attention")(_uses_last(lambda call: 2))
_handles("layer_norm native_layer_norm rms_norm")(_uses_last(lambda call: len(call.argument(1, "normalized_shape"))))


@_handles("multi_head_attention_forward")
def _attention(call: Call) -> Label | list[Label]:
    rows = _kept(call, call.outputs[0], call.tensors[:1])
    if not isinstance(rows, Rows) or rows.axis == 0:
        return call.mixed
    return [rows, rows.along(0)] if len(call.outputs) > 1 else rows


@_handles("view reshape flatten unflatten squeeze unsqueeze ravel view_as reshape_as")
def _reshape(call: Call) -> Label:
    x, out = call.tensors[0], call.outputs[0]
    rows = call.rows(x)
    return (rows.reshaped(x, out.shape) if rows and x.numel() == out.numel() else None) or call.mixed


@_handles(
    "transpose t T mT permute movedim moveaxis swapaxes swapdims expand expand_as broadcast_to narrow select split "
    "split_with_sizes tensor_split chunk unbind flip flipud roll rot90 repeat tile unfold diagonal"
)
def _rearrange(call: Call) -> Label | list[Label]:
    rows = call.rows(call.args[0]) if call.args else None
    if rows is None:
        return call.mixed
    return [call.label(grid) for grid in tensors_among([call.on(rows.grid(call.args[0]))])]


@_handles("cat concat concatenate stack vstack hstack")
def _join(call: Call) -> Label:
    pieces, out = [x for x in call.argument(0, "tensors") if x.numel()], call.outputs[0]
    labelled = [(x, rows) for x in pieces if (rows := call.rows(x))]
    if call.name not in ("vstack", "hstack"):
        dim, added = call.argument(1, "dim", "axis", default=0) % out.dim(), call.name == "stack"
        axes = [rows.axis or 0 for _, rows in labelled]
        moved = [rows.along(axis + (added and axis >= dim)) for (_, rows), axis in zip(labelled, axes, strict=True)]
        if all(rows.axis != dim for rows in moved) and isinstance(label := _common(call, out, moved), Rows):
            return label
    if len(labelled) < len(pieces) or not call.args:
        return call.mixed
    return call.label(call.on([rows.grid(x) for x, rows in labelled]))


@_handles("__getitem__ index_select gather take_along_dim masked_select repeat_interleave")
def _pick(call: Call) -> Label:
    if not call.args:
        return call.mixed
    x, out, rows = call.args[0], call.outputs[0], call.rows(call.args[0])
    if rows is not None:
        return call.label(call.on(rows.grid(x)))
    # Of a constant, such as a table. The result belongs to whoever the index does.
    index = next(index for index in call.tensors if call.of(index))
    if index.dtype == torch.bool:
        return _nonzero_of(call, index) if index is call.tensors[1] and index.dim() <= x.dim() else call.mixed
    return _kept(call, out, call.tensors[1:])


def _nonzero_of(call: Call, mask: Tensor) -> Label:
    rows = call.rows(mask)
    return call.label(rows.grid(mask)[mask != 0]) if rows else call.mixed


@_handles("nonzero argwhere")
def _nonzero(call: Call) -> Label:
    return _nonzero_of(call, call.tensors[0])


def _write(call: Call, source: Any, targets: Callable[[Tensor], Tensor], lands: Callable[[Tensor], Tensor]) -> Label:
    """`targets` picks the places that are written, and `lands` the values of `source` that go there."""
    x, own, rows = call.tensors[0], call.rows(call.tensors[0]), call.rows(source)
    guesses = [Rows(call.size, axis) for axis, length in enumerate(x.shape) if length % call.size == 0]
    for guess in [own] if own else guesses:
        if rows is None or bool((targets(guess.grid(x)) == lands(rows.grid(source))).all()):
            if rows is not None:
                call.count_write(x, guess, targets)
            return guess
    return call.mixed


@_handles("__setitem__ index_put")
def _put(call: Call) -> Label:
    index = call.argument(1, "indices")
    index = index if call.name == "__setitem__" else tuple(index)
    return _write(call, call.argument(2, "values"), lambda grid: grid[index], lambda grid: grid)


@_handles("index_add index_copy index_reduce index_fill")
def _put_along(call: Call) -> Label:
    dim, index, source = call.argument(1, "dim"), call.argument(2, "index"), call.argument(3, "source", "value")
    return _write(call, source, lambda grid: grid.index_select(dim, index), lambda grid: grid)


@_handles("scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Label:
    dim, index, source = call.argument(1, "dim"), call.argument(2, "index"), call.argument(3, "src", "value")
    return _write(call, source, lambda grid: grid.gather(dim, index), lambda grid: grid[tuple(map(slice, index.shape))])


@_handles("masked_scatter")
def _masked_scatter(call: Call) -> Label:
    mask, source = call.argument(1, "mask"), call.argument(2, "source", "tensor")
    count = int(mask.expand_as(call.outputs[0]).sum())
    return _write(call, source, lambda grid: grid.masked_select(mask), lambda grid: grid.flatten()[:count])


def _along(place: int, default: int | None) -> Handler:
    """For a function that works along the axes that its argument `dim` names. None names all."""

    def handler(call: Call) -> Label | list[Label]:
        x, out, dim = call.tensors[0], call.outputs[0], call.argument(place, "dim", "axis", default=default)
        if isinstance(dim, Tensor):  # the larger of two
            return _pointwise(call)
        rows = call.rows(x)
        if rows is None or rows.axis is None:
            return _keeps_first_axes(call)
        named = range(x.dim()) if dim is None or isinstance(dim, bool) else [dim] if isinstance(dim, int) else dim
        dims = [axis % x.dim() for axis in named or range(x.dim())]
        if rows.axis not in dims:
            return rows.along(rows.axis - (sum(axis < rows.axis for axis in dims) if out.dim() < x.dim() else 0))
        return call.label(rows.grid(x)[call.outputs[-1]]) if call.sorts else call.mixed

    return handler


_handles(
    "sum nansum mean nanmean prod max min amax amin aminmax argmax argmin all any var std var_mean std_mean median "
    "logsumexp count_nonzero cumsum cumprod cummax cummin logcumsumexp softmax log_softmax softmin"
)(_along(1, None))
_handles("sort argsort mode glu")(_along(1, -1))
_handles("topk kthvalue diff")(_along(2, -1))
_handles("norm linalg_norm linalg_vector_norm quantile")(_along(2, None))
_handles("normalize")(_along(2, 1))


def _multiplied(call: Call, equation: Equation, operands: Sequence[Tensor]) -> Label:
    claims = []
    for letters, x in zip(equation.inputs, operands, strict=True):
        if rows := call.rows(x):
            if rows.axis is not None and letters[rows.axis] not in equation.output:
                return call.mixed
            claims.append(rows if rows.axis is None else rows.along(equation.output.index(letters[rows.axis])))
    return _common(call, call.outputs[0], claims)


@_handles("matmul __matmul__ mm bmm mv dot addmm baddbmm")
def _matrix_product(call: Call) -> Label:
    *shift, left, right = call.tensors
    label = _multiplied(call, equations.of_matmul(left.dim(), right.dim()), [left, right])
    return label if isinstance(label, Mixed) else _broadcast(call, call.outputs[0], shift, [label] if label else [])


@_handles("einsum")
def _einsum(call: Call) -> Label:
    parsed = equations.of_einsum(call.args)
    return _multiplied(call, *parsed) if parsed else call.mixed


@_handles("tensordot")
def _tensordot(call: Call) -> Label:
    left, right = call.tensors[:2]
    equation = equations.of_tensordot(left.dim(), right.dim(), call.argument(2, "dims", default=2))
    return _multiplied(call, equation, [left, right])
