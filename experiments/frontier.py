"""Accuracy against bytes on Fashion-MNIST's MLP, for methods x compression x epsilon, IID and not.

Every point gets its own learning rate: powers of two are tried on a validation split until the best has a worse one on
each side. The rival that needs no sketch is a smaller model, sent whole at 4 bits, and its shape is chosen there too.
Tuning is not charged to epsilon. Each run is stored when it ends, so the command resumes where it stopped, and several
copies with different --epsilon can share one file.
"""

import argparse
import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experiments.common import Row, machine, parser_for, write_csv
from experiments.frontier_plot import plot
from fedsketch import Task, load_task
from fedsketch.config.preparation import prepare
from fedsketch.engines.local import link_for
from fedsketch.errors import Diverged
from fedsketch.federation.hub import Hub
from fedsketch.problem.scoring import mean_scores
from fedsketch.settings import parse
from fedsketch.tasks import models

Settings = dict[str, Any]
PARTITIONS = {"IID": "iid", "2 classes a client": "classes"}
_HELD_OUT = 12  # one training example in this many is for validation
_WORKER = {"noise": "worker"}
_WHOLE = {"method": "none", "bits": 4, "rotate_uploads": True}
_SIDE, _CLASSES, _MLP_BYTES = 28, 10, 4 * 407_050
_POOLS = (1, 2)  # a smaller MLP may average squares of pixels, and so afford more hidden units
SERIES: dict[str, Settings] = {
    "fresh": {},
    "smaller MLP, 4 bits": _WHOLE,
    "small CNN, 4 bits": {**_WHOLE, "network": "cnn"},
    "fetchsgd": {"method": "fetchsgd"},
    "true-topk": {"method": "true-topk"},
    "fresh, shared noise": {"noise": "shared"},
    "fresh, worker noise": _WORKER,
    "local-topk": {"method": "local-topk", **_WORKER},
    "random-k": {"method": "random-k", **_WORKER},
    "sketched-sgd": {"method": "sketched-sgd", **_WORKER},
    "signum": {"method": "signum", **_WORKER},
}


@dataclass(frozen=True)
class Preset:
    rounds: int
    batch_size: int
    epsilons: Sequence[float]
    ratios: dict[str, Sequence[int | None]]  # by series; `fresh` at 1 is uncompressed DP-SGD


_ALL = (4, 16, 64, 256, 1000)
_OF_ONE_SIZE = {"signum": (None,), "small CNN, 4 bits": (None,)}
PRESETS = {
    "quick": Preset(20, 512, [3], {"fresh": (1, 256), "fetchsgd": (64,)}),
    "small": Preset(
        100,
        1024,
        [3],
        {
            "fresh": (1, 64, 256, 1000),
            "smaller MLP, 4 bits": (64, 256, 1000),
            "small CNN, 4 bits": (None,),
            "fetchsgd": (64,),
            "fresh, worker noise": (256,),
        },
    ),
    "full": Preset(1172, 2048, [1, 3, 8], {**dict.fromkeys(SERIES, _ALL), "fresh": (1, *_ALL), **_OF_ONE_SIZE}),
}
HEADLINES = {("fresh", 1), ("fresh", 256), ("fetchsgd", 64)}  # at epsilon 3 these get three seeds


def smaller_mlp(pool: int, ratio: int) -> nn.Module:
    """The widest whose weights, at 4 bits, take `ratio` times fewer bytes than the usual MLP's do as float32."""
    inputs = (_SIDE // pool) ** 2
    hidden = int((2 * _MLP_BYTES / ratio - _CLASSES) / (inputs + 1 + _CLASSES))
    return nn.Sequential(nn.AvgPool2d(pool) if pool > 1 else nn.Identity(), *models.mlp(inputs, hidden))


def _variants(series: str, ratio: int | None) -> list[Settings]:
    """The ways to make a point. A `network` is no setting of fedsketch's, but replaces the task's model."""
    if series.startswith("smaller MLP"):
        return [SERIES[series] | {"network": [pool, ratio]} for pool in _POOLS]
    return [SERIES[series] | ({"compression": ratio} if ratio else {})]


def _split(task: Task) -> tuple[Task, Task]:
    """The task on fewer examples and scored on the rest of them, and the same scored on the test set."""
    data = [task.client_data(client) for client in range(task.clients)]
    kept = [tuple(x[len(x) // _HELD_OUT :] for x in examples) for examples in data]
    held_out = tuple(torch.cat([x[: len(x) // _HELD_OUT] for x in part]) for part in zip(*data, strict=True))
    tested = dataclasses.replace(task, client_data=kept.__getitem__, train_size=sum(len(x) for x, _ in kept))
    return dataclasses.replace(tested, test_data=held_out), tested


class Runs:
    """Results by their settings, kept in a file of JSON lines."""

    def __init__(self, path: Path, common: Settings) -> None:
        self._path, self._common = path, common
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        self._done = {json.dumps(row["settings"], sort_keys=True): row for row in map(json.loads, lines)}
        self._tasks: dict[tuple[str, int], tuple[Task, Task]] = {}

    def _prepare(self, settings: Settings) -> tuple[Any, Task]:
        key = settings["partition"], settings["seed"]
        if key not in self._tasks:
            data = {name: self._common[name] for name in ("data_dir",) if name in self._common}
            self._tasks = {key: _split(load_task("fashion-mnist", partition=key[0], seed=key[1], **data))}
        (validated, tested), settings = self._tasks[key], dict(settings)
        if network := settings.pop("network", None):
            build = models.cnn if network == "cnn" else partial(smaller_mlp, *network)
            validated = dataclasses.replace(validated, build_model=build)
        return prepare(parse({"task": "fashion-mnist", **self._common, **settings}), "local", validated), tested

    def default_lr(self, settings: Settings) -> float:
        return float(self._prepare(settings)[0].settings.lr)

    def result(self, settings: Settings) -> Row:
        key = json.dumps(settings, sort_keys=True)
        if key not in self._done:
            self._done[key] = {"settings": settings, **self._train(settings)}
            print(key, f"{self._done[key]['validation']:.1%}", flush=True)
            with self._path.open("a") as file:
                file.write(json.dumps(self._done[key]) + "\n")
        return self._done[key]

    def _train(self, settings: Settings) -> Row:
        job, tested = self._prepare(settings)
        hub, sent, model = Hub(job.server, link_for(job)), 0.0, job.server.replica.model
        hub.wait_for_quorum(everyone=True)
        try:
            for _ in range(settings["rounds"]):
                outcome = hub.play_round()
                assert outcome is not None
                sent += outcome.upload + outcome.download
        except Diverged:
            return {"validation": 0.0, "test": 0.0, "bytes": sent}
        validation, test = (mean_scores(task, model)["accuracy"] for task in (job.task, tested))
        return {"validation": validation, "test": test, "bytes": sent}


def best_power(score: Callable[[int], float], first: int) -> int:
    """Climbs from `first` to a power whose neighbours have both been tried, and are no better."""
    best = first
    while (better := max((best, best + 1, best - 1), key=score)) != best:
        best = better
    return best


def _tuned(runs: Runs, settings: Settings, powers: dict[str, int]) -> tuple[float, float]:
    """The best validation accuracy, and its learning rate. `powers` remembers where each variant's climb ended."""
    key = json.dumps({name: x for name, x in settings.items() if name not in ("epsilon", "partition")}, sort_keys=True)

    def score(power: int) -> float:
        return runs.result(settings | {"lr": 2.0**power})["validation"]

    power = powers[key] = best_power(
        score, powers[key] if key in powers else round(math.log2(runs.default_lr(settings)))
    )
    return score(power), 2.0**power


def _points(runs: Runs, preset: Preset, epsilons: Sequence[float]) -> Iterator[Row]:
    cases = [(series, ratio) for series, ratios in preset.ratios.items() for ratio in ratios]
    powers: dict[str, int] = {}
    for epsilon, (name, partition), (series, ratio) in itertools.product(epsilons, PARTITIONS.items(), cases):
        common = {"rounds": preset.rounds, "batch_size": preset.batch_size, "epsilon": float(epsilon), "seed": 0}
        # Sums of linear sketches do not depend on who holds the examples, unless 4 bits cut into a client's table.
        linear = (
            series in ("fetchsgd", "true-topk")
            or series.startswith("fresh,")
            or (series == "fresh" and (ratio or 1) < 100)
        )
        tuned_on = {"partition": "iid" if linear else partition}
        tried = [(*_tuned(runs, common | each | tuned_on, powers), each) for each in _variants(series, ratio)]
        _, lr, variant = max(tried, key=lambda each: each[0])
        seeds = range(3 if epsilon == 3 and partition == "iid" and (series, ratio) in HEADLINES else 1)
        results = [runs.result(common | variant | {"partition": partition, "lr": lr, "seed": seed}) for seed in seeds]
        yield {
            "epsilon": epsilon,
            "partition": name,
            "series": series,
            "compression": ratio,
            "network": variant.get("network", "mlp"),
            "lr": lr,
            "seeds": len(results),
            **{key: statistics.mean(result[key] for result in results) for key in ("validation", "test", "bytes")},
        }


def main(argv: Sequence[str] | None = None) -> None:
    parser: argparse.ArgumentParser = parser_for(__doc__)
    parser.add_argument("--preset", choices=PRESETS, default="small")
    parser.add_argument("--epsilon", type=float, nargs="+", help="in place of the preset's")
    parser.add_argument("--data-dir")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    preset, stem = PRESETS[args.preset], args.out / f"frontier_{args.preset}"
    args.out.mkdir(parents=True, exist_ok=True)
    common = {"device": str(args.device)} | ({"data_dir": args.data_dir} if args.data_dir else {})
    runs = Runs(stem.with_suffix(".jsonl"), common)
    rows = [row | machine(args.device) for row in _points(runs, preset, args.epsilon or preset.epsilons)]
    write_csv(stem.with_suffix(".csv"), rows)
    plot(stem.with_suffix(".png"), rows, f"Fashion-MNIST MLP, 8 clients, {preset.rounds} rounds, delta 1e-5")


if __name__ == "__main__":
    main()
