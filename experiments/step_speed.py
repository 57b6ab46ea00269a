"""Forward, backward and clipped sum on whole models, beside plain PyTorch and Opacus.

With no --architecture it runs the whole grid. Phases come from one more step, which also gives the memory.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch

from experiments import contenders
from experiments.architectures import ARCHITECTURES
from experiments.common import machine, parser_for, plot_bars, write_csv
from experiments.contenders import Step
from experiments.measure import compare, describe


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--architecture", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    parser.add_argument("--input-size", nargs="+", type=int, help="pixels, tokens or frames")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument(
        "--mode", nargs="+", choices=["auto", "fused", "elegant", "reweight", "naive"], default=["auto"]
    )
    parser.add_argument("--compression", nargs="+", type=float, default=[1, 64])
    parser.add_argument("--opacus", nargs="*", choices=["hooks", "ghost"], default=["hooks", "ghost"])
    parser.add_argument("--precision", choices=["float32", "tf32", "bfloat16"], help="default: tf32 on a GPU")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument(
        "--same-kernels", action="store_true", help="keep the clipper to the CPU kernels that a plain step gets"
    )
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    on_gpu = args.device.type == "cuda"
    precision = args.precision or ("tf32" if on_gpu else "float32")
    if on_gpu:
        backends: Any = torch.backends
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            backend.fp32_precision = "ieee" if precision == "float32" else "tf32"

    rows = []
    for name in args.architecture:
        batches = ARCHITECTURES[name].batches
        for size in args.input_size or batches:
            batch = args.batch_size or batches[min(batches, key=lambda usual: abs(usual - size))][on_gpu]
            torch.manual_seed(0)
            work = ARCHITECTURES[name].build(size, batch).to(args.device)
            builders: dict[str, Callable[[], Step]] = {"plain": partial(contenders.plain, work)}
            builders |= {f"opacus {mode}": partial(contenders.opacus, work, mode) for mode in args.opacus}
            for mode, ratio in itertools.product(args.mode, args.compression):
                builders[f"{mode} {ratio:g}x"] = partial(contenders.fedsketch, work, mode, ratio)
            case = f"{name}, size {size}, batch {batch}"
            print(case, flush=True)
            same_kernels = mock.patch("fedsketch.clipping.runner.Runner.functional", torch.nn.functional)
            with (
                same_kernels if args.same_kernels else contextlib.nullcontext(),
                torch.autocast(args.device.type, torch.bfloat16, precision == "bfloat16", cache_enabled=False),
            ):
                found = compare(builders, args.device, args.repeats)
            for row in found:
                print(describe(row), flush=True)
                speed = {"examples_per_second": 1e3 * batch / row["milliseconds"]} if "milliseconds" in row else {}
                rows.append({"case": case, **row, **speed, "precision": precision, **machine(args.device)})
            write_csv(args.out / "step_speed.csv", rows)
    plot_bars(args.out / "step_speed.png", rows, "case", "contender", ["time_over_plain", "memory_over_plain"])


if __name__ == "__main__":
    main()
