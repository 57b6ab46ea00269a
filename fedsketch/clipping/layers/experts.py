"""The grouped product of a mixture of experts: each run of rows meets one matrix of a stack."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedsketch.clipping.layers.indexing import note_selection
from fedsketch.clipping.recorder import Recorder, rule


@rule(torch._grouped_mm)
def grouped_product(
    recorder: Recorder, func: Callable, input: Tensor, mat2: Tensor, offs: Tensor | None = None, bias: Any = None,
    out_dtype: torch.dtype | None = None,
) -> Any:  # fmt: skip
    """As a product for each expert. Rows after the last offset give zeros."""
    if not recorder.parts(mat2) or offs is None or (input.dim(), mat2.dim()) != (2, 3) or bias is not None:
        return NotImplemented
    note_selection(recorder, [input])
    ends, swapped = [0, *offs.tolist(), len(input)], recorder.weights.transpose_of(mat2)
    with recorder.owners.places.between_runs() if recorder.owners else contextlib.nullcontext():
        *runs, rest = input.split([stop - start for start, stop in itertools.pairwise(ends)])
    with recorder, torch.autocast(input.device.type, enabled=False):
        pieces = [rows @ (mat2[i] if swapped is None else swapped[i].T) for i, rows in enumerate(runs) if len(rows)]
    return torch.cat([*pieces, rest.new_zeros(len(rest), mat2.shape[2])]).to(out_dtype or input.dtype)
