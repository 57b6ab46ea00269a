"""Checks for passes in which the rows are followed. Which layers run, and on how many rows, may depend on the data.

`Owners` sees where each row goes, but not all that decides it. A router that lets an expert take only so many rows of
the whole batch mixes examples, and shows that only in a batch that fills an expert. It then writes some rows back less
often than others, or goes by their places in its list. Every such pass is compared with its two halves.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch, mapped, size_of, take
from fedsketch.clipping.dispatch import WithoutChance
from fedsketch.clipping.parts import Unbatchable
from fedsketch.clipping.recorder import Recorder, Site

Record = Callable[[Batch], tuple[Recorder, Tensor]]


def site_keys(recorder: Recorder) -> list[Hashable]:
    """A name for each site that does not depend on which others have run."""
    seen = Counter[object]()
    keys: list[Hashable] = []
    for site in recorder.trace:
        seen[site[:2]] += 1
        keys.append((site[:2], seen[site[:2]]))
    return keys


def proven_sites(record: Record, batch: Batch) -> set[Hashable]:
    """The loss of some examples must send exactly no gradient to the rows of the others. Returns the sites shown so."""
    recorder, losses = record(mapped(batch, torch.clone))
    keys, proven, size = site_keys(recorder), set[Hashable](), size_of(batch)
    some = torch.randperm(size, generator=torch.Generator(), device="cpu").to(losses.device) < size // 2
    for again, silent in ((True, some), (False, ~some)):

        def expect_zeros(site: Site, gradient: Tensor, _: Sequence[Tensor], silent: Tensor = silent) -> None:
            active = (gradient.abs() > 0).reshape(size, -1).any(1)
            if active[silent].any():
                raise Unbatchable(f"the rows at {site.name!r} are not the examples of the batch")
            if active.any():
                proven.add(keys[site.number])

        recorder.backward(losses, (~silent).to(losses.dtype), expect_zeros, again)
    return proven


def require_same_in_halves(record: Record, batch: Batch, coarse: bool) -> None:
    """Each example must have its rows written back as often, and get the same loss, without half of the others."""

    def outcome(rows: list[int]) -> tuple[Tensor, Tensor]:
        with WithoutChance():
            recorder, losses = record(take(batch, rows if len(rows) > 1 else 2 * rows))
        assert recorder.owners
        return recorder.owners.writes_by_example()[: len(rows)], losses.detach()[: len(rows)]

    every = list(range(size_of(batch)))
    writes, losses = outcome(every)
    for half in (every[::2], every[1::2]):
        own_writes, own_losses = outcome(half)
        if not torch.equal(own_writes, writes[half]) or checks.differ(
            own_losses, losses[half], 3e-2 if coarse else 1e-4
        ):
            raise Unbatchable("which rows of an example are picked depends on the rest of the batch")
