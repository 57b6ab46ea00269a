"""The CUDA kernels: CuPy launches them on torch's own memory, device and current stream."""

import functools

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels import reference
from fedsketch.kernels.cuda_launch import THREADS, start
from fedsketch.kernels.cuda_source import BUCKETS, SOURCE
from fedsketch.kernels.hashing import RotatedHash

NAME = "cuda"
kth_largest = reference.kth_largest
_GRID_LIMITS = (2**31 - 1, 65_535)
_BUSY = 2**17  # about as many threads of `accumulate` as a large card runs at once
_STORED = {torch.float32: "float", torch.float64: "double", torch.float16: "Half", torch.bfloat16: "BFloat16"}


def options(dtype: torch.dtype, rows: int) -> tuple[str, ...]:
    real = "double" if dtype == torch.float64 else "float"
    return f"-DREAL={real}", f"-DINPUT={_STORED[dtype]}", f"-DROWS={rows}"


_start = functools.partial(start, SOURCE)


def _launch(name: str, threads: int, lines: int, hash: RotatedHash, first: Tensor, *rest: Tensor | float) -> None:
    def scalar(arg: Tensor | float) -> np.generic:
        if isinstance(arg, Tensor):
            return np.uint64(arg.data_ptr())
        return np.int64(arg) if isinstance(arg, int) else np.float64(arg)

    if threads == 0:
        return
    args = (
        *map(scalar, (first, *rest, hash.size, hash.columns, hash.chunks, hash.rows)),
        np.uint64(hash.key),
    )
    grid = min(-(-threads // THREADS), _GRID_LIMITS[0]), min(lines, _GRID_LIMITS[1])
    rows = hash.rows if name in ("accumulate", "medians", "mark", "above") else 1
    _start(name, options(first.dtype, rows), grid, args, first.device)


def accumulate(table: Tensor, vector: Tensor, hash: RotatedHash) -> None:
    """Few columns would leave the card idle, so the vector is then cut into pieces, whose tables are summed."""
    threads = -(-hash.columns // BUCKETS)
    span = 32 * -(-hash.chunks // (32 * max(1, _BUSY // threads)))
    pieces = -(-hash.chunks // span)
    tables = table if pieces == 1 else table.new_zeros(pieces, *table.shape)
    _launch("accumulate", threads, pieces, hash, vector, tables, span)
    if pieces > 1:
        table += tables.sum(0)


def unsketch(table: Tensor, hash: RotatedHash) -> Tensor:
    out = table.new_empty(hash.size)
    _launch("unsketch", hash.columns, hash.chunks, hash, table, out)
    return out


def fold(x: Tensor, hash: RotatedHash) -> Tensor:
    outer, _, inner = x.shape
    y = x.new_empty(outer, hash.columns, inner, dtype=torch.promote_types(x.dtype, torch.float32))
    _launch("fold", y.numel(), 1, hash, x, y, outer, inner)
    return y


def unfold(y: Tensor, hash: RotatedHash) -> Tensor:
    outer, _, inner = y.shape
    x = y.new_empty(outer, hash.size, inner)
    _launch("unfold", x.numel(), 1, hash, y, x, outer, inner)
    return x


def medians(table: Tensor, hash: RotatedHash, index: Tensor) -> Tensor:
    out = table.new_empty(len(index))
    _launch("medians", len(index), 1, hash, table, index, out, len(index))
    return out


def above(table: Tensor, hash: RotatedHash, bar: float, room: int) -> tuple[Tensor, Tensor]:
    groups = -(-hash.columns // 32)
    marks = table.new_empty(hash.rows, groups + 1, dtype=torch.int32)
    _launch("mark", groups + 1, hash.rows, hash, table, marks, groups + 1, float(bar))
    while True:
        index, value = table.new_empty(room, dtype=torch.int64), table.new_empty(room)
        counter = table.new_zeros(1, dtype=torch.int64)
        _launch("above", groups, hash.chunks, hash, table, marks, groups + 1, index, value, counter, room, float(bar))
        found = int(counter)
        if found <= room:
            index, order = index[:found].sort()
            return index, value[order]
        room = found
