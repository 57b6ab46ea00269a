"""The time of `fedsketch run --stop-after 1`, as a ratio to that of `python -c "import torch"`.

Both are whole processes, from their start to their exit, and they take turns. A warm start finds the caches of the one
before it. A first start has empty ones, as after an install: Numba's, and fedsketch's own.
"""

import os
import shlex
import statistics
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from experiments.common import Row, machine, parser_for, write_csv
from experiments.processes import RUN, fedsketch_run, timed


def measure(flags: Sequence[str], threads: int, repeats: int, firsts: int, folder: Path) -> list[Row]:
    times: dict[str, list[tuple[float, float]]] = {"import torch": [], "warm start": [], "first start": []}

    def start(name: str, caches: int) -> None:
        cache = folder / f"cache-{caches}"
        places = {"NUMBA_CACHE_DIR": str(cache / "numba"), "XDG_CACHE_HOME": str(cache), "XDG_STATE_HOME": str(cache)}
        command = fedsketch_run([*flags, "--stop-after", "1"], folder / f"{name}-{len(times[name])}")
        times[name].append(timed(command, threads, os.environ | places))

    for caches in range(firsts):
        start("first start", caches)
    for _ in range(repeats):
        times["import torch"].append(timed([sys.executable, "-c", "import torch"], threads))
        start("warm start", 0)
    medians = {name: [statistics.median(x) for x in zip(*pairs, strict=True)] for name, pairs in times.items()}
    return [
        {"case": name, "seconds": wall, "cpu_seconds": cpu, "ratio": wall / medians["import torch"][0]}
        for name, (wall, cpu) in medians.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--flags", default=RUN, help=f"those of the run (default: {RUN})")
    parser.add_argument("--repeats", type=int, default=7, help="warm starts, and imports of torch")
    parser.add_argument("--firsts", type=int, default=3, choices=range(1, 10), help="first starts")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    with tempfile.TemporaryDirectory() as folder:
        flags = [*shlex.split(args.flags), "--device", str(args.device)]
        rows = measure(flags, args.threads, args.repeats, args.firsts, Path(folder))
    for row in rows:
        print("{case:<13} {seconds:6.2f} s {ratio:5.2f} x import torch; {cpu_seconds:.2f} s of CPU".format(**row))
    print(f"The first start takes {rows[2]['seconds'] - rows[1]['seconds']:.1f} s more than a warm one.")
    write_csv(args.out / "start_up.csv", [row | machine(args.device) for row in rows])


if __name__ == "__main__":
    main()
