"""How well CSVec and TopHCS recover the top k of a sum over workers, beside csvec where that is installed.

Each of k, c, r, h and the number of workers is swept in turn, while the others keep the first value of
their lists. k, c and h are given as shares of d. Recall is the share of the true top k that is found. The
errors are against the true top k: the medians over its coordinates, and the total over the whole vector.
"""

import importlib.util
import statistics
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from experiments import sketch_vectors
from experiments.common import Row, machine, parser_for, write_csv
from fedsketch import FedsketchError
from fedsketch.sketch import CSVec, TopHCS

MEASURES = ("recall", "median_l1_error", "median_l2_error", "total_l2_error")
SWEEPS: dict[str, list[Any]] = {
    "k": [0.01, 0.001, 0.003, 0.03],
    "c": [0.05, 0.01, 0.02, 0.1],
    "r": [5, 1, 3, 7],
    "h": [0.005, 0.0, 0.001, 0.02],
    "workers": [4, 1, 2, 16],
}


class Setting(NamedTuple):
    k: int
    c: int
    r: int
    h: int
    workers: int


def score(recovered: Tensor, truth: Tensor, k: int) -> dict[str, float]:
    """The median L1 error is that of the absolute errors, and the median L2 error that of their squares."""
    top = truth.abs().topk(k).indices
    error = recovered.double().index_add(0, top, -truth[top].double())
    values = recovered[top].ne(0).double().mean(), error[top].abs().median(), error[top].square().median(), error.norm()
    return dict(zip(MEASURES, map(float, values), strict=True))


def recoveries(vectors: Sequence[Tensor], at: Setting, seeds: int) -> Iterator[tuple[str, int, Tensor]]:
    """The sketch's name, the numbers that a worker sends, and the recovered vector."""
    total, cells = torch.stack(list(vectors)).sum(0), at.c * at.r
    d, device = len(total), total.device
    for seed in range(seeds):
        sketch = CSVec(d, at.c, at.r, device=device, seed=seed)
        sketch.accumulateVec(total)  # a sum of sketches is the sketch of the sum
        yield "CSVec", cells, sketch.unSketch(k=at.k)
        workers = [TopHCS(d, at.c, at.r, at.h, device=device, seed=seed) for _ in vectors]
        for worker, vector in zip(workers, vectors, strict=True):
            worker.accumulateVec(vector)
        yield "TopHCS", cells + 2 * at.h, TopHCS.topKSum(workers, at.k)
    if importlib.util.find_spec("csvec"):
        peer = importlib.import_module("csvec").CSVec(d, at.c, at.r, device=device)  # it has one hash only
        peer.accumulateVec(total)
        yield "csvec (peer)", cells, peer.unSketch(k=at.k)


def sweep(vectors: Sequence[Tensor], sweeps: dict[str, list[Any]], seeds: int) -> Iterator[Row]:
    d = len(vectors[0])

    def count(name: str, value: float) -> int:
        return int(value) if name in ("r", "workers") else max(round(value * d), int(name != "h"))

    @cache
    def measured(at: Setting) -> list[Row]:
        truth = torch.stack(list(vectors[: at.workers])).sum(0)
        scores: dict[tuple[str, int], list[dict[str, float]]] = {}
        for name, sent, recovered in recoveries(vectors[: at.workers], at, seeds):
            scores.setdefault((name, sent), []).append(score(recovered, truth, at.k))
        return [
            {"sketch": name, "d": d, **at._asdict(), "numbers_sent": sent, "hashes": len(each)}
            | {measure: statistics.fmean(one[measure] for one in each) for measure in MEASURES}
            for (name, sent), each in scores.items()
        ]

    base = Setting(**{name: count(name, values[0]) for name, values in sweeps.items()})
    for name, values in sweeps.items():
        for value in sorted({count(name, value) for value in values}):
            yield from ({"swept": name, **row} for row in measured(base._replace(**{name: value})))


def plot(path: Path, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(3.2 * len(SWEEPS), 2.6 * len(MEASURES)), layout="constrained")
    grid = figure.subplots(len(MEASURES), len(SWEEPS), sharex="col")
    for panels, measure in zip(grid, MEASURES, strict=True):
        panels[0].set_ylabel(measure.replace("_", " "))
        for axes, swept in zip(panels, SWEEPS, strict=True):
            for name in dict.fromkeys(row["sketch"] for row in rows):
                line = [row for row in rows if (row["sketch"], row["swept"]) == (name, swept)]
                axes.plot([row[swept] for row in line], [row[measure] for row in line], "o-", label=name)
    for axes, swept in zip(grid[-1], SWEEPS, strict=True):
        axes.set_xlabel(swept)
    handles = grid[0, 0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=3, title=f"{rows[0]['source']}, d = {rows[0]['d']:,}")
    figure.savefig(path, dpi=100)


def log(folder: Path, rows: Sequence[Row]) -> None:
    """A TensorBoard run for each sketch. The step is the swept value."""
    for name in dict.fromkeys(row["sketch"] for row in rows):
        with SummaryWriter(str(folder / name), purge_step=0) as events:
            for row in (row for row in rows if row["sketch"] == name):
                for measure in MEASURES:
                    events.add_scalar(f"{measure}/{row['swept']}", row[measure], row[row["swept"]])


def main() -> None:
    parser = parser_for(__doc__)
    sources = [sketch_vectors.SYNTHETIC, "digits/mlp", "fashion-mnist/mlp"]
    parser.add_argument("--sources", nargs="+", choices=sketch_vectors.SOURCES, default=sources)
    for name, values in SWEEPS.items():
        parser.add_argument(f"--{name}", nargs="+", type=type(values[0]), default=values, help="default: %(default)s")
    parser.add_argument("--d", type=int, default=400_000, help="the length of synthetic vectors")
    parser.add_argument("--steps", type=int, default=100, help="steps of training before gradients are taken")
    parser.add_argument("--seeds", type=int, default=5, help="hashes to average over")
    parser.add_argument("--data-dir", type=Path, help="where Fashion-MNIST is")
    args = parser.parse_args()
    if not all(0 <= share <= 1 for share in (*args.k, *args.c, *args.h)):
        parser.error("--k, --c and --h are shares of d, from 0 to 1")
    if min(*args.r, *args.workers, args.d, args.seeds) < 1:
        parser.error("--r, --workers, --d and --seeds must be at least 1")
    torch.set_num_threads(args.threads)
    table: list[Row] = []
    for source in args.sources:
        torch.manual_seed(0)
        if source == sketch_vectors.SYNTHETIC:
            vectors = sketch_vectors.synthetic_workers(args.d, max(args.workers))
        else:
            try:
                vectors = sketch_vectors.gradients(source, max(args.workers), args.steps, args.data_dir)
            except FedsketchError as error:
                parser.exit(1, f"{error}\n")
        found = sweep([x.to(args.device) for x in vectors], {name: vars(args)[name] for name in SWEEPS}, args.seeds)
        rows = [{"source": source, **row, **machine(args.device)} for row in found]
        table += rows
        label = source.replace("/", "_")
        write_csv(args.out / "sketch_accuracy.csv", table)
        plot(args.out / f"sketch_accuracy_{label}.png", rows)
        log(args.out / "sketch_accuracy" / label, rows)
        for name in dict.fromkeys(row["sketch"] for row in rows):
            recalls = {tuple(row[key] for key in SWEEPS): row["recall"] for row in rows if row["sketch"] == name}
            print(f"{source}, {name}: mean recall {statistics.fmean(recalls.values()):.3f} in {len(recalls)} settings")


if __name__ == "__main__":
    main()
