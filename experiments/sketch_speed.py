"""Sketching and top-k unsketching of a heavy-tailed vector, beside csvec where that is installed.

Both run through the same calls, `accumulateVec` and `unSketch(k=...)`, on the same threads.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch

from experiments.common import clock, machine, parser_for, plot_bars, race, write_csv
from experiments.sketch_vectors import heavy_tailed
from fedsketch.sketch import CSVec


def main() -> None:
    parser = parser_for(__doc__)
    for name, default in {"d": 6_568_640, "c": 500_000, "r": 5, "k": 50_000, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    vector = heavy_tailed(args.d).to(args.device)
    truth = vector.abs().topk(args.k).indices

    libraries = {"fedsketch": CSVec}
    if importlib.util.find_spec("csvec"):
        libraries["csvec"] = importlib.import_module("csvec").CSVec
    else:
        print("csvec (github.com/nikitaivkin/csh) is not installed, so there is no peer to compare with")

    setting = {"d": args.d, "c": args.c, "r": args.r, "k": args.k, **machine(args.device)}
    print(setting)
    rows, sketches, recovered = [], {}, {}
    for name, library in libraries.items():  # timed once, because csvec keeps its hash tables for the next sketch
        began = clock(args.device)
        sketches[name] = library(args.d, args.c, args.r, device=args.device)
        ms = 1e3 * (clock(args.device) - began)
        rows.append({"operation": "set-up", "library": name, "milliseconds": ms, **setting})
        print(f"set-up: {name} {ms:.3g} ms")

    def top_k(name: str) -> None:
        recovered[name] = sketches[name].unSketch(k=args.k)[truth]

    operations: dict[str, dict[str, Callable[[], object]]] = {
        "sketch": {name: partial(sketch.accumulateVec, vector) for name, sketch in sketches.items()},
        "top-k": {name: partial(top_k, name) for name in sketches},
    }
    for operation, contenders in operations.items():
        times = race({**contenders, "one read": vector.sum}, args.device, args.repeats)
        rows += [{"operation": operation, "library": name, "milliseconds": ms, **setting} for name, ms in times.items()]
        gain = f"; {times['csvec'] / times['fedsketch']:.0f}x faster than csvec" if "csvec" in times else ""
        print(f"{operation}: " + ", ".join(f"{name} {ms:.5g} ms" for name, ms in times.items()) + gain)
    for name, values in recovered.items():
        recall = float(values.ne(0).float().mean())
        rows.append({"operation": "top-k", "library": name, "recall": recall, **setting})
        print(f"recall of the true top k: {name} {recall:.3f}")
    write_csv(args.out / f"sketch_speed_{args.d}.csv", rows)
    plot_bars(args.out / f"sketch_speed_{args.d}.png", rows, "operation", "library", ["milliseconds"])


if __name__ == "__main__":
    main()
