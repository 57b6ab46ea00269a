"""Time and memory of clipping one layer, as ratios to the plain layer and to Opacus."""

import sys
import tomllib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from experiments import contenders
from experiments.common import Row, machine, parser_for, plot_bars, write_csv
from experiments.contenders import Step, Workload
from experiments.measure import compare, describe

THRESHOLDS = Path(__file__).with_name("layer_thresholds.toml")


class _SelfAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layer = nn.MultiheadAttention(width, 4, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x, x, x, need_weights=False)[0]


# Each builds a layer and one example's input, from a width w and a number of steps t.
LAYERS: dict[str, Callable[[int, int], tuple[nn.Module, Tensor]]] = {
    "linear": lambda w, t: (nn.Linear(2 * w, 2 * w), torch.empty(t, 2 * w)),
    "conv": lambda w, t: (nn.Conv2d(w // 4, w // 4, 3, padding=1), torch.empty(w // 4, t, t)),
    "embedding": lambda w, t: (nn.Embedding(32 * w, w), torch.full((4 * t,), 32 * w)),
    "groupnorm": lambda w, t: (nn.GroupNorm(8, w // 4), torch.empty(w // 4, t, t)),
    "layernorm": lambda w, t: (nn.LayerNorm(2 * w), torch.empty(4 * t, 2 * w)),
    "instancenorm": lambda w, t: (nn.InstanceNorm2d(w // 4, affine=True), torch.empty(w // 4, t, t)),
    "mha": lambda w, t: (_SelfAttention(w), torch.empty(2 * t, w)),
    "rnn": lambda w, t: (nn.RNN(w, w, batch_first=True), torch.empty(t, w)),
    "gru": lambda w, t: (nn.GRU(w, w, batch_first=True), torch.empty(t, w)),
    "lstm": lambda w, t: (nn.LSTM(w, w, batch_first=True), torch.empty(t, w)),
}


def _criterion(out: Any, labels: Tensor) -> Tensor:
    return (out[0] if isinstance(out, tuple) else out).flatten(1).square().sum(1)


def _workload(name: str, small: bool, batch: int) -> Workload:
    layer, one = LAYERS[name](*((128, 16) if small else (256, 32)))
    x = torch.randn(batch, *one.shape) if one.is_floating_point() else torch.randint(int(one[0]), (batch, *one.shape))
    return Workload(nn.Sequential(layer), (x,), torch.zeros(batch), _criterion)


def excesses(rows: Sequence[Row], limits: dict[str, dict[str, float]], kinds: Sequence[str]) -> list[str]:
    """The limits on `time_...` or `memory_...` that fedsketch's rows exceed, or give no figure for."""
    return [
        f"{row['layer']}: {measure} is {row.get(measure, float('nan')):.2f}, and its limit is {limit}"
        for row in rows
        if row["contender"] == "fedsketch"
        for measure, limit in (limits.get("all", {}) | limits.get(row["layer"], {})).items()
        if measure.partition("_")[0] in kinds and not row.get(measure, float("nan")) <= limit
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--layer", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--compression", type=float, default=1)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--small", action="store_true", help="halve the widths and the steps")
    parser.add_argument("--forward-only", action="store_true")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument(
        "--check", nargs="*", choices=["time", "memory"], help="exit non-zero beyond these limits; default: both"
    )
    parser.add_argument("--thresholds", type=Path, default=THRESHOLDS)
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    limits, backward, rows = tomllib.loads(args.thresholds.read_text(encoding="utf-8-sig")), not args.forward_only, []
    for name in args.layer:
        torch.manual_seed(0)
        work = _workload(name, args.small, args.batch_size).to(args.device)
        builders: dict[str, Callable[[], Step]] = {
            "plain": partial(contenders.plain, work, backward),
            **{f"opacus {mode}": partial(contenders.opacus, work, mode, backward) for mode in ("hooks", "ghost")},
            "fedsketch": partial(contenders.fedsketch, work, args.mode, args.compression, backward),
        }
        print(name)
        for row in compare(builders, args.device, args.repeats):
            print(describe(row), flush=True)
            rows.append({"layer": name, **row, **machine(args.device)})
    write_csv(args.out / "layer_speed.csv", rows)
    plot_bars(args.out / "layer_speed.png", rows, "layer", "contender", ["time_over_plain", "memory_over_plain"])
    if args.check is not None and (found := excesses(rows, limits, args.check or ["time", "memory"])):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main()
