"""The time of `fedsketch run --task fashion-mnist --compression 256`, as a ratio to ordinary training's.

The baseline is `plain_run.py`: the same network, steps, batch size and evaluations, on the pooled data and without
privacy. Both are whole processes, from their start to their exit, with warm caches, and they take turns.
"""

import json
import statistics
import sys
import tempfile
import tomllib
from collections.abc import Sequence
from pathlib import Path

import torch

from experiments import plain_run
from experiments.common import Row, machine, parser_for, write_csv
from experiments.processes import RUN, fedsketch_run, timed
from fedsketch.tasks import fashion_mnist


def measure(flags: Sequence[str], data: Path, device: torch.device, threads: int, repeats: int, out: Path) -> list[Row]:
    timed(fedsketch_run([*flags, "--stop-after", "1"], out / "warm-up"), threads)
    settings = tomllib.loads((out / "warm-up" / "settings.toml").read_text(encoding="utf-8"))
    like = [str(settings[name]) for name in ("rounds", "batch-size", "eval-every")]
    runs: dict[str, list[tuple[float, float, float]]] = {"plain PyTorch": [], "fedsketch": []}
    for repeat in range(repeats):
        history, folder = out / f"{repeat}.json", out / str(repeat)
        times = timed([sys.executable, plain_run.__file__, str(data), *like, str(device), str(history)], threads)
        runs["plain PyTorch"].append((*times, json.loads(history.read_bytes())[-1]["accuracy"]))
        times = timed(fedsketch_run(flags, folder), threads)
        runs["fedsketch"].append((*times, json.loads((folder / "summary.json").read_bytes())["metrics"]["accuracy"]))
    medians = {name: [statistics.median(x) for x in zip(*each, strict=True)] for name, each in runs.items()}
    plain, steps = medians["plain PyTorch"][0], settings["rounds"]
    return [
        {"case": name, "steps": steps, "seconds": wall, "cpu_seconds": cpu, "ratio": wall / plain, "accuracy": accuracy}
        for name, (wall, cpu, accuracy) in medians.items()
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, help="for a shorter run than the default")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    flags = [*RUN.split(), "--device", str(args.device), *(["--rounds", str(args.rounds)] if args.rounds else [])]
    data = fashion_mnist.usual_folder()
    with tempfile.TemporaryDirectory() as folder:
        rows = measure(flags, data, args.device, args.threads, args.repeats, Path(folder))
    for row in rows:
        print(
            "{case:<14} {seconds:6.1f} s {ratio:5.2f} x plain; {cpu_seconds:.1f} s of CPU; {accuracy:.1%}".format(**row)
        )
    write_csv(args.out / "whole_run.csv", [row | machine(args.device) for row in rows])


if __name__ == "__main__":
    main()
