"""Adding Gaussian noise to a float32 table: ChaCha20 in float64, beside torch's generator and Opacus's samplers.

Every contender returns a new noisy table. Opacus's secure mode sums four draws from torchcsprng. Where that is not
installed the four draws come from torch's own generator, which is not cryptographic, and the row says so.
"""

import importlib.util
from collections.abc import Callable

import torch
from opacus.optimizers.optimizer import _generate_noise
from torch import Tensor

from experiments.common import machine, parser_for, plot_bars, race, write_csv
from fedsketch.privacy.randomness import Source, add_noise


def contenders(table: Tensor) -> dict[str, Callable[[], object]]:
    generator, secure = None, "Opacus secure, on torch's generator"
    if importlib.util.find_spec("torchcsprng"):
        generator = importlib.import_module("torchcsprng").create_random_device_generator("/dev/urandom")
        secure = "Opacus secure"
    return {
        "fedsketch": lambda: add_noise(table, 2.0, Source()),
        "torch.randn": lambda: torch.randn_like(table).mul_(2.0).add_(table),
        "torch.randn, float64": lambda: torch.randn_like(table, dtype=torch.float64).mul_(2.0).add_(table).float(),
        "Opacus": lambda: table + _generate_noise(2.0, table),
        secure: lambda: table + _generate_noise(2.0, table, generator, secure_mode=True),
    }


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[10_000, 1_000_000, 82_000_000])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(machine(args.device))
    rows = []
    for cells in args.cells:
        times = race(contenders(torch.ones(cells, device=args.device)), args.device, args.repeats)
        for name, ms in times.items():
            speed = {"nanoseconds_a_cell": 1e6 * ms / cells, "ratio": ms / times["fedsketch"]}
            rows.append({"cells": f"{cells:,}", "sampler": name, "milliseconds": ms, **speed, **machine(args.device)})
            print(f"{cells:>11,} {name:<36} {ms:9.4g} ms {speed['ratio']:6.2f}x")
    write_csv(args.out / "noise_speed.csv", rows)
    plot_bars(args.out / "noise_speed.png", rows, "cells", "sampler", ["nanoseconds_a_cell"])


if __name__ == "__main__":
    main()
