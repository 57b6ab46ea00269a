"""Sparse vectors as they travel: ascending `index`, and `value`."""

import torch
from torch import Tensor

from fedsketch import kernels
from fedsketch.methods.base import Tensors


def narrow(index: Tensor, size: int) -> Tensor:
    return index.int() if size < 2**31 else index


def is_index(index: Tensor, size: int) -> bool:
    if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
        return False
    return not len(index) or bool(index[0] >= 0 and index[-1] < size and (index[1:] > index[:-1]).all())


def pairs(index: Tensor, value: Tensor, size: int) -> Tensors:
    return {"index": narrow(index, size), "value": value}


def top(vector: Tensor, k: int) -> Tensors:
    index = kernels.largest(vector, k) if k else vector.new_empty(0).long()
    return pairs(index, vector[index], len(vector))


def dense(message: Tensors, size: int) -> Tensor:
    value = message["value"]
    return value.new_zeros(size).index_copy_(0, message["index"].long(), value)
