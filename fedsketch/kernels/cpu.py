"""The CPU kernels: tensors go to the Numba loops as views, on as many threads as torch uses.

Small work stays on one thread. Its loops then also compile in a fraction of the time.
"""

from collections.abc import Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels import cpu_loops
from fedsketch.kernels.hashing import RotatedHash, derive
from fedsketch.kernels.reference import wide

NAME = "cpu"
_LEAST_FOR_THREADS = 1 << 19  # values that are read or written


def use_torch_threads() -> int:
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the OpenMP count that torch shares
        torch.set_num_threads(wanted)
    return threads


def _tasks(values: int) -> int:
    return 1 if values < _LEAST_FOR_THREADS or torch.get_num_threads() == 1 else use_torch_threads()


def accumulate(table: Tensor, vector: Tensor, hash: RotatedHash) -> None:
    cells, values = table.numpy(), vector.to(table.dtype).numpy()
    if hash.rows == 1 and hash.columns <= cpu_loops.BUCKETS:
        cpu_loops.sketch_tile(values, cells[0], 0, hash.columns, np.uint64(derive(hash.key, 0)))
    else:
        use_torch_threads()
        cpu_loops.accumulate(cells, values, np.uint64(hash.key))


def unsketch(table: Tensor, hash: RotatedHash) -> Tensor:
    use_torch_threads()
    out = table.new_empty(hash.size)
    cpu_loops.unsketch(table.numpy(), out.numpy(), np.uint64(hash.key))
    return out


def fold(x: Tensor, hash: RotatedHash) -> Tensor:
    x = wide(x)
    y = x.new_empty(len(x), hash.columns, x.shape[2])
    if (tasks := _tasks(x.numel())) > 1:
        cpu_loops.fold(x.numpy(), y.numpy(), np.uint64(hash.key), tasks)
    elif y.numel():
        cpu_loops.fold_slabs(x.numpy().ravel(), y.numpy().ravel(), hash.size, *y.shape[1:], np.uint64(hash.key))
    return y


def unfold(y: Tensor, hash: RotatedHash) -> Tensor:
    x = y.new_empty(len(y), hash.size, y.shape[2])
    if (tasks := _tasks(x.numel())) > 1:
        cpu_loops.unfold(y.numpy(), x.numpy(), np.uint64(hash.key), tasks)
    else:
        cpu_loops.unfold_lines(y.numpy(), x.numpy(), np.uint64(hash.key), 0, len(y) * hash.size)
    return x


def _keys(hashes: Sequence[RotatedHash]) -> np.ndarray:
    return np.array([hash.key for hash in hashes], np.uint64)


def fold_rows(x: Tensor, hashes: Sequence[RotatedHash]) -> Tensor:
    """(lines, channels) -> (hashes, lines, buckets)"""
    values, hash, lanes = wide(x).numpy(), hashes[0], cpu_loops.LANES
    groups, tasks = -(-hash.columns // lanes), _tasks(values.size)
    most = len(hashes) * hash.chunks * (groups + 1)
    pieces = (
        np.zeros(len(hashes) * groups + 1, np.int64),
        np.empty(most, np.int64),
        np.zeros((most, lanes), values.dtype),
    )
    cpu_loops.find_pieces(hash.size, hash.columns, _keys(hashes), *pieces)
    lines = np.zeros((tasks, cpu_loops.LINES * hash.size + 2 * lanes), values.dtype)
    sums = np.empty((tasks, cpu_loops.LINES, groups * lanes), values.dtype)
    y = wide(x[:0]).new_empty(len(hashes), len(x), hash.columns)
    if tasks > 1:
        cpu_loops.fold_rows_on_threads(values, y.numpy(), *pieces, lines, sums)
    else:
        cpu_loops.fold_rows(values, y.numpy(), *pieces, lines[0], sums[0], 0, len(x))
    return y


def _located(hashes: Sequence[RotatedHash], rows: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """With no hashes, each channel is its own bucket."""
    buckets, signs = np.empty((rows, size), np.uint32), np.ones((rows, size), np.float32)
    if hashes:
        cpu_loops.locate(_keys(hashes), hashes[0].columns, buckets, signs)
    else:
        buckets[:] = np.arange(size)
    return buckets, signs


def unfold_rows(y: Tensor, down: Sequence[RotatedHash], across: Sequence[RotatedHash]) -> Tensor:
    """(rows, buckets, buckets) -> the sum of the rows, each with both axes unfolded by its own hashes, if any."""
    rows, lines, places = y.shape
    x = y.new_empty(down[0].size if down else lines, across[0].size if across else places)
    axes = *_located(down, rows, x.shape[0]), *_located(across, rows, x.shape[1])
    cpu_loops.unfold_rows(y.numpy(), *axes, y.new_empty(rows, lines, x.shape[1]).numpy(), x.numpy())
    return x


def medians(table: Tensor, hash: RotatedHash, index: Tensor) -> Tensor:
    use_torch_threads()
    out = table.new_empty(len(index))
    cpu_loops.medians(table.numpy(), *np.divmod(index.numpy(), hash.columns), out.numpy(), np.uint64(hash.key))
    return out


def above(table: Tensor, hash: RotatedHash, bar: float, room: int) -> tuple[Tensor, Tensor]:
    tasks, cells = use_torch_threads(), table.numpy()
    large, found = np.empty(cells.size, np.min_scalar_type(hash.rows)), np.empty(tasks, np.int64)
    while True:
        index, value = np.empty((tasks, room + 1), np.int64), np.empty((tasks, room + 1), cells.dtype)
        cpu_loops.above(cells, large, hash.size, np.uint64(hash.key), cells.dtype.type(bar), index, value, found)
        if found.max() <= room:
            break
        room = int(found.max())

    def joined(shares: np.ndarray) -> Tensor:
        return torch.from_numpy(np.concatenate([share[:n] for share, n in zip(shares, found, strict=True)]))

    return joined(index), joined(value)


def kth_largest(values: Tensor, k: int) -> float:
    return float(np.partition(values.numpy(), -k)[-k])
