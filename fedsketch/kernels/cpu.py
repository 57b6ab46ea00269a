"""The CPU kernels: tensors go to the Numba loops as views, on as many threads as torch uses."""

import numba
import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels import cpu_loops
from fedsketch.kernels.hashing import RotatedHash
from fedsketch.kernels.reference import wide

NAME = "cpu"


def use_torch_threads() -> int:
    wanted = torch.get_num_threads()
    threads = min(wanted, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(threads)
    if torch.get_num_threads() != wanted:  # starting Numba's pool resets the OpenMP count that torch shares
        torch.set_num_threads(wanted)
    return threads


def accumulate(table: Tensor, vector: Tensor, hash: RotatedHash) -> None:
    use_torch_threads()
    cpu_loops.accumulate(table.numpy(), vector.to(table.dtype).numpy(), np.uint64(hash.key))


def unsketch(table: Tensor, hash: RotatedHash) -> Tensor:
    use_torch_threads()
    out = table.new_empty(hash.size)
    cpu_loops.unsketch(table.numpy(), out.numpy(), np.uint64(hash.key))
    return out


def fold(x: Tensor, hash: RotatedHash) -> Tensor:
    x = wide(x)
    y = x.new_empty(len(x), hash.columns, x.shape[2])
    cpu_loops.fold(x.numpy(), y.numpy(), np.uint64(hash.key), use_torch_threads())
    return y


def unfold(y: Tensor, hash: RotatedHash) -> Tensor:
    x = y.new_empty(len(y), hash.size, y.shape[2])
    cpu_loops.unfold(y.numpy(), x.numpy(), np.uint64(hash.key), use_torch_threads())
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
