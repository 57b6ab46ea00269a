"""Notices when a row's place in a list of routed rows may decide what becomes of it.

The other examples decide that place. Each row keeps its true owner, so `moves` sees nothing wrong, as when an expert
takes the first rows of its list and leaves the rest to another. A list may also be cut harmlessly, between two experts'
runs, so this only calls for a check. So does a total over the batch that serves as an index.
"""

import contextlib
from collections.abc import Iterator

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fedsketch.clipping.moves import Call, Label
from fedsketch.clipping.rows import Rows


class Places:
    """For one pass."""

    def __init__(self) -> None:
        self._in_doubt = False
        self._routed = False  # whether the data have picked or sorted any rows
        self._ranks = WeakIdKeyDictionary()  # the order of a sorted list, and the integers that come from it
        self._lists: dict[Tensor, set[int]] = {}  # such as of the experts in use, with the entries that were read

    @property
    def may_matter(self) -> bool:
        """A loop reads all of a list. An entry that is picked from it, such as the last, is like a total."""
        return self._in_doubt or any(0 < len(read) < x.numel() for x, read in self._lists.items())

    def watch(self, call: Call, labels: list[Label]) -> None:
        if (call.lists_rows or call.name in ("unique", "unique_consecutive")) and call.tensors[0].numel() > 1:
            self._lists[_base_of(call.outputs[-1 if call.sorts else 0])] = set()
        for x in call.numbers:
            if (read := self._lists.get(_base_of(x))) is None:
                self._in_doubt = True
            else:
                read.add(int(x.storage_offset()))
        if self._in_doubt or not any(isinstance(label, Rows) for label in labels):
            return
        indexed = call.picks and any(map(call.of, call.tensors[1:]))
        self._routed = self._routed or indexed or call.lists_rows
        if self._routed:
            cuts = (call.picks or call.rearranges) and not indexed and _leaves_rows_out(call, labels)
            self._in_doubt = cuts or self._uses_ranks(call)

    @contextlib.contextmanager
    def between_runs(self) -> Iterator[None]:
        """For a cut that is known to part one expert's rows from the next one's."""
        before = self._in_doubt
        yield
        self._in_doubt = before

    def _uses_ranks(self, call: Call) -> bool:
        """Other than to move rows."""
        if call.sorts:
            self._ranks[call.outputs[-1]] = True
        read = call.tensors
        if call.picks and call.of(read[0]):
            read = read[:1]
        elif call.writes_rows and call.of(read[-1]):
            read = [read[0], read[-1]]
        if not any(x in self._ranks for x in read):
            return False
        for out in call.outputs:
            self._ranks[out] = True
        return not all(map(_is_integer, call.outputs))


def _base_of(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _is_integer(x: Tensor) -> bool:
    return x.dtype.is_signed and not (x.is_floating_point() or x.is_complex())


def _leaves_rows_out(call: Call, labels: list[Label]) -> bool:
    x, rows = call.tensors[0], call.rows(call.tensors[0])
    if rows is None or rows.axis is None:
        return False
    if rows.in_order and call.outputs[0].dim() < x.dim():  # a row of the batch by its number, as to learn its shape
        return False
    kept = ((out, label) for out, label in zip(call.outputs, labels, strict=True) if isinstance(label, Rows))
    return any(label.axis is None or out.shape[label.axis] < x.shape[rows.axis] for out, label in kept)
