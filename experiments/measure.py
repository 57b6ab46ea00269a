"""Times contenders side by side, and finds each one's phases and peak memory."""

import contextlib
import gc
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from experiments.common import Row, clock, race
from experiments.contenders import Step


def peak_bytes(step: Step, device: torch.device) -> int:
    """The most that torch's allocator held during the step, beyond what it held before."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    results: Any = trace.profiler
    changes = sorted((e.start_ns(), e.nbytes()) for e in results.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate((change for _, change in changes), initial=0))


@contextlib.contextmanager
def _phases(device: torch.device) -> Iterator[dict[str, float]]:
    """Milliseconds inside the model, inside autograd, and elsewhere: the loss, norms and the clipped sum."""
    spent, busy = {"forward_ms": 0.0, "backward_ms": 0.0}, False

    def timed(phase: str, function: Callable) -> Callable:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            nonlocal busy
            if busy:
                return function(*args, **kwargs)
            busy, began = True, clock(device)
            try:
                return function(*args, **kwargs)
            finally:
                busy, spent[phase] = False, spent[phase] + 1e3 * (clock(device) - began)

        return wrapper

    with (
        mock.patch.object(torch.nn.Module, "__call__", timed("forward_ms", torch.nn.Module.__call__)),
        mock.patch.object(torch.autograd, "backward", timed("backward_ms", torch.autograd.backward)),
        mock.patch.object(torch.autograd, "grad", timed("backward_ms", torch.autograd.grad)),
    ):
        began = clock(device)
        yield spent
        spent["other_ms"] = 1e3 * (clock(device) - began) - sum(spent.values())


def compare(builders: Mapping[str, Callable[[], Step]], device: torch.device, repeats: int) -> list[Row]:
    """A row for each contender, with its ratios to `plain` and to the faster of Opacus's modes."""
    steps, rows = {}, {name: Row(contender=name) for name in builders}
    for name, build in builders.items():
        try:
            step = build()
            step()
            steps[name] = step
        except Exception as error:  # Opacus's ghost mode fails on recurrent layers, and either may run out of memory
            if not name.startswith("opacus"):
                raise
            rows[name]["failed"] = str(error).strip().splitlines()[0]
    for name, milliseconds in race(steps, device, repeats, warm=True).items():

        def in_phases(name: str = name) -> None:
            with _phases(device) as spent:
                steps[name]()
            rows[name] |= spent

        rows[name] |= {"milliseconds": milliseconds}
        peak = peak_bytes(in_phases, device)
        rows[name]["peak_mib"] = peak / 2**20
    peers = {"plain": rows["plain"]}
    if usable := [rows[name] for name in steps if name.startswith("opacus")]:
        peers["opacus"] = min(usable, key=lambda row: row["milliseconds"])
    for name, (label, peer) in itertools.product(steps, peers.items()):
        rows[name][f"time_over_{label}"] = rows[name]["milliseconds"] / peer["milliseconds"]
        rows[name][f"memory_over_{label}"] = rows[name]["peak_mib"] / peer["peak_mib"]
    return list(rows.values())


def describe(row: Row) -> str:
    if "failed" in row:
        return f"  {row['contender']:16} failed: {row['failed']}"
    ratios = "".join(
        f"  {row[f'time_over_{peer}']:5.2f}x time and {row[f'memory_over_{peer}']:5.2f}x memory of {peer}"
        for peer in ("plain", "opacus")
        if f"time_over_{peer}" in row
    )
    phases = " + ".join(f"{row[f'{phase}_ms']:.0f}" for phase in ("forward", "backward", "other"))
    return f"  {row['contender']:16} {row['milliseconds']:9.1f} ms {row['peak_mib']:7.1f} MiB{ratios}  ({phases} ms)"
