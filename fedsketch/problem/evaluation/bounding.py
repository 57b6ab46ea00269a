"""Sums rows by unit, so that one unit moves the sum by at most 1. This is all that the sensitivity rests on."""

import numpy as np
import scipy  # its parts load at their first use

_CELLS_AT_ONCE = 2**22  # so that memory does not grow with the product of the units and the cells
_COUNT, _SQUARES = 0.1, 0.2  # the weights of a unit's count, and of its squared number of rows with each label


class UnitBound:
    """A unit counts in full until its rows' vectors add up to the norm `bound`, and is scaled down beyond that.

    With a bound above 1, three more cells tell how many units there are and how the rows cluster in them.
    """

    def __init__(self, bound: float) -> None:
        self.bound, self.extra_cells = bound, 3 if bound > 1 else 0
        rest = 1 - _COUNT**2 - 2 * _SQUARES**2 if self.extra_cells else 1
        self.row_weight = rest**0.5 / bound * (1 - 1e-9)  # with room for rounding

    def sum(
        self, counts: "scipy.sparse.csr_array", encoder: "scipy.sparse.csr_array", labels: np.ndarray, units: np.ndarray
    ) -> np.ndarray:
        """`counts`, `labels` and `units` are by row."""
        ids, unit = np.unique(units, return_inverse=True)
        members = scipy.sparse.csr_array(
            (np.ones(len(unit)), (unit, np.arange(len(unit)))), shape=(len(ids), len(unit))
        )
        total, scales = np.zeros(encoder.shape[1]), np.ones(len(ids))
        at_once = max(1, _CELLS_AT_ONCE // len(total))
        for start in range(0, len(ids), at_once):
            some = slice(start, start + at_once)
            vectors = (members[some] @ counts @ encoder).toarray()
            scales[some] = self.bound / np.linalg.norm(vectors, axis=1).clip(self.bound)
            total += scales[some] @ vectors
        if not self.extra_cells:
            return total * self.row_weight
        sizes = members @ np.stack([1.0 - labels, 1.0 * labels], 1) * scales[:, None]
        squares = ((sizes / self.bound).clip(0, 1) ** 2).sum(0)
        return np.concatenate([total * self.row_weight, [_COUNT * len(ids)], _SQUARES * squares])

    def clustering(self, extra: np.ndarray, rows: np.ndarray) -> tuple[float, np.ndarray]:
        """The number of units, and for each label the design effect: by how much clustering multiplies a variance.

        `rows` counts each label. A unit's rows with the same label are taken to be alike, which errs towards caution.
        """
        if not self.extra_cells:
            return float(rows.sum()), np.ones(2)
        squares = extra[1:] / _SQUARES * self.bound**2
        return float(extra[0] / _COUNT), (squares / rows.clip(1)).clip(1, self.bound)
