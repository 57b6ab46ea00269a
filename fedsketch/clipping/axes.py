"""Guesses which axis of a layer's input runs over the examples. `checks` puts the guesses to the test."""

from collections import Counter
from collections.abc import Sequence

from torch import Tensor

Use = tuple[str, bool, int]  # a parameter's name, whether the input has a gradient, and the number of such a use
Axes = dict[Use, int | None]


class AxisGuesses:
    """For one pass of `size` examples. `known` holds what earlier passes chose, and is added to."""

    def __init__(self, size: int, known: Axes) -> None:
        self._size, self._known, self._asked = size, known, Counter[tuple[str, bool]]()
        self.ragged = False  # whether rows have been picked by the data
        self.without_gradient: set[tuple[str, tuple[int, ...]]] = set()  # the shapes of such inputs, by parameter
        self.doubtful: dict[Use, tuple[str, tuple[int, ...]]] = {}  # those of them that may well be constants

    def choose(self, name: str, x: Tensor, exact: Sequence[int], grouped: Sequence[int]) -> int | None:
        """One of the axes `exact` with a row for each example, or else of `grouped` with several rows for each.

        The first that fits is chosen, unless an earlier pass knew better: a batch size can equal any other length.
        """
        fits = [axis for axis in exact if x.shape[axis] == self._size]
        fits += [axis for axis in grouped if x.shape[axis] % self._size == 0 and not self.ragged]
        axis = next(iter(fits), None)
        if self._size == 1:
            return axis
        self._asked[name, x.requires_grad] += 1
        use = name, x.requires_grad, self._asked[name, x.requires_grad]
        known = self._known.setdefault(use, axis)
        axis = known if known is None or known in fits else axis
        if not x.requires_grad:
            self.without_gradient.add((name, tuple(x.shape)))
            if axis is not None and x.shape[axis] != self._size:
                self.doubtful[use] = name, tuple(x.shape)
        return axis

    def follows_size(self, name: str, length: int) -> bool:
        """Whether an axis of this length, at the next use of `name`, may have equally many rows for each example."""
        if self._size == 1:
            return False
        self._asked[name, False] += 1
        use, fits = (name, False, self._asked[name, False]), length % self._size == 0
        self.without_gradient.add(form := (name, (use[2], length)))
        if self._known.setdefault(use, 0 if fits else None) is None or not fits:
            return False
        self.doubtful[use] = form
        return True

    def constants(self, other: "AxisGuesses") -> Axes:
        """The uses whose input had the same shape in a pass of another size, and so has no batch axis."""
        return {use: None for use, form in self.doubtful.items() if form in other.without_gradient}
