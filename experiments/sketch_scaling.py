"""How set-up, sketching and top-k unsketching grow with d, in time and in memory. c and k grow in step with d.

Memory is the peak, beyond the input vector, of making a sketch, filling it and unsketching it once. It
includes the dense result. On the CPU it is resident memory, and is measured on Linux only.
"""

import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from experiments.common import Row, machine, parser_for, plot_bars, race, write_csv
from experiments.sketch_vectors import heavy_tailed
from fedsketch.sketch import CSVec

_STATUS = Path("/proc/self/status")


def peak_bytes(device: torch.device) -> int:
    """The peak since the last call."""
    if device.type == "cuda":
        peak = torch.cuda.max_memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    if not _STATUS.exists():
        return 0
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", _STATUS.read_text())[0])
    _STATUS.with_name("clear_refs").write_text("5")
    return peak


def measure(d: int, c: int, r: int, k: int, device: torch.device, threads: int, repeats: int) -> Row:
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    (CSVec(10_000, 100, r, device=device) + heavy_tailed(10_000).to(device)).unSketch(k=10)  # loads the kernels
    vector = heavy_tailed(d).to(device)
    peak_bytes(device)
    before = peak_bytes(device)
    sketch = CSVec(d, c, r, device=device)
    sketch.accumulateVec(vector)
    sketch.unSketch(k=k)
    memory = peak_bytes(device) - before
    work: dict[str, Callable[[], object]] = {
        "set_up_ms": partial(CSVec, d, c, r, device=device),
        "sketch_ms": partial(sketch.accumulateVec, vector),
        "top_k_ms": partial(sketch.unSketch, k=k),
        "one_read_ms": vector.sum,
    }
    times = race(work, device, repeats)
    return {"library": "fedsketch", "d": d, "c": c, "r": r, "k": k, **times, "peak_mb": memory / 1e6, **machine(device)}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--d", type=int, nargs="+", default=[1_244_398, 12_443_980, 124_439_808])
    for name, default in {"d-over-c": 50, "d-over-k": 2500, "r": 5, "repeats": 7}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    measures, rows = ["set_up_ms", "sketch_ms", "top_k_ms", "one_read_ms", "peak_mb"], []
    # A process for each size, so that none reuses memory that another has freed.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for d in args.d:
            shape = d, max(1, d // args.d_over_c), args.r, max(1, d // args.d_over_k)
            rows.append(pool.submit(measure, *shape, args.device, args.threads, args.repeats).result())
            print(f"d = {d:,}: " + ", ".join(f"{name} {rows[-1][name]:.3g}" for name in measures))
    write_csv(args.out / "sketch_scaling.csv", rows)
    plot_bars(args.out / "sketch_scaling.png", rows, "d", "library", measures)


if __name__ == "__main__":
    main()
