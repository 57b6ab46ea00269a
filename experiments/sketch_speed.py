"""Sketching and top-k unsketching of a heavy-tailed vector, beside csvec where that is installed.

Both run through the same calls, `accumulateVec` and `unSketch(k=...)`, on the same threads.
"""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch

from experiments.common import machine, parser_for, plot_bars, race, write_csv
from fedsketch.sketch import CSVec


def main() -> None:
    parser = parser_for(__doc__)
    for name, default in {"d": 6_568_640, "c": 500_000, "r": 5, "k": 50_000, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    vector = (torch.randn(args.d) * torch.randn(args.d).mul_(2).exp_()).to(args.device)
    truth = vector.abs().topk(args.k).indices

    sketches = {"fedsketch": CSVec(args.d, args.c, args.r, device=args.device)}
    if importlib.util.find_spec("csvec"):
        sketches["csvec"] = importlib.import_module("csvec").CSVec(args.d, args.c, args.r, device=args.device)
    else:
        print("csvec (github.com/nikitaivkin/csh) is not installed, so there is no peer to compare with")

    operations: dict[str, dict[str, Callable[[], object]]] = {
        "sketch": {name: partial(sketch.accumulateVec, vector) for name, sketch in sketches.items()},
        "top-k": {name: partial(sketch.unSketch, k=args.k) for name, sketch in sketches.items()},
    }
    setting = {"d": args.d, "c": args.c, "r": args.r, "k": args.k, **machine(args.device)}
    print(setting)
    rows = []
    for operation, contenders in operations.items():
        times = race({**contenders, "one read": vector.sum}, args.device, args.repeats)
        rows += [{"operation": operation, "library": name, "milliseconds": ms, **setting} for name, ms in times.items()]
        gain = f"; {times['csvec'] / times['fedsketch']:.0f}x faster than csvec" if "csvec" in times else ""
        print(f"{operation}: " + ", ".join(f"{name} {ms:.3g} ms" for name, ms in times.items()) + gain)
    for name, sketch in sketches.items():
        recall = float(sketch.unSketch(k=args.k)[truth].ne(0).float().mean())
        rows.append({"operation": "top-k", "library": name, "recall": recall, **setting})
        print(f"recall of the true top k: {name} {recall:.3f}")
    write_csv(args.out / f"sketch_speed_{args.d}.csv", rows)
    plot_bars(args.out / f"sketch_speed_{args.d}.png", rows, "operation", "library", ["milliseconds"])


if __name__ == "__main__":
    main()
