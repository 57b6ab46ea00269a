"""The public grid of the histograms. Every value of a table falls into exactly one of its cells.

The cells are, in order: intervals of the number line, buckets of the texts' hashes, and one for missing values. A
value also has a position from 0 to 1 inside its cell, by which the second histogram splits the cells that are in use.
"""

import torch
from torch import Tensor

# Whole octaves, so that a few hundred units fill them above the noise. The edge at 3 gives 0 to 4 a cell each.
_USUAL = sorted([3.0, *(2.0**power for power in range(-8, 32))])
_SIZES = [*(2.0**power for power in range(-64, -8, 2)), *_USUAL, *(2.0**power for power in range(32, 65, 2))]
EDGES = torch.tensor([*(-size for size in reversed(_SIZES)), 0, *_SIZES], dtype=torch.float64)

INTERVALS, ZERO = len(EDGES) - 1, len(_SIZES)
BUCKETS, SUB_BUCKETS = 512, 128
MISSING = INTERVALS + BUCKETS
CELLS = MISSING + 1

CODES = BUCKETS * SUB_BUCKETS  # a category's code is the last 16 bits of its hash
IS_MISSING, IS_NUMBER, NEVER = -1, -2, -3  # the codes of values that are not categories, and one that no value has


def codes_of(numbers: Tensor, hashes: Tensor, categorical: Tensor) -> Tensor:
    """A value that is not a finite number, or whose column is declared categorical, is known by its hash."""
    is_number = (numbers.abs() < torch.inf) & ~categorical
    return torch.where(is_number, IS_NUMBER, torch.where(hashes == 0, IS_MISSING, hashes & (CODES - 1)))


def locate(numbers: Tensor, codes: Tensor) -> tuple[Tensor, Tensor]:
    """Each value's cell, and its position in that cell."""
    edges = EDGES.to(numbers.device)
    values = numbers.double().nan_to_num().contiguous()
    interval = (torch.bucketize(values, edges, right=True) - 1).clamp_(0, INTERVALS - 1)
    along = ((values - edges[interval]) / edges.diff()[interval]).clamp_(0, 1)
    bucket = torch.where(codes == IS_MISSING, MISSING, INTERVALS + codes // SUB_BUCKETS)
    is_number = codes == IS_NUMBER
    return interval.where(is_number, bucket), along.where(is_number, (codes % SUB_BUCKETS + 0.5) / SUB_BUCKETS)
