"""Perplexity against bytes for a pretrained language model on Shakespeare: the aimed sketch and its rivals.

Every point starts from its default learning rate, which doubles or halves until both neighbours are no better on a
validation split. Tuning is not charged to epsilon. Each run is stored when it ends, so the command resumes where it
stopped, and the table and the plot are written after each point.
"""

import dataclasses
import json
import math
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from experiments.common import Row, machine, parser_for, write_csv
from experiments.frontier import best_power
from fedsketch import Task, load_task
from fedsketch.config.preparation import Job, prepare
from fedsketch.engines.local import link_for
from fedsketch.errors import Diverged
from fedsketch.federation.hub import Hub
from fedsketch.problem.scoring import mean_scores
from fedsketch.settings import parse

Settings = dict[str, Any]
_HELD_OUT, _MOST_VALIDATION = 12, 128  # one training window in this many is for validation, and so many are scored
_ADAPTERS = {"method": "none", "bits": 4}
_LORA = {f"rank {rank}": _ADAPTERS | {"lora_rank": rank} for rank in (8, 1)}
SERIES: dict[str, dict[str, Settings]] = {
    "aimed": {f"{x}x": {"method": "aimed", "compression": x} for x in (100_000, 10_000, 500_000)},
    "fresh": {f"{x}x": {"method": "fresh", "compression": x} for x in (100, 10_000, 100_000)},
    "lora": _LORA,
    "lora-adam": {name: x | {"optimizer": "adam"} for name, x in _LORA.items()},
    "lora-frozen-factor": {name: x | {"trained": "one factor"} for name, x in _LORA.items()},
    "head": {"4 bits": _ADAPTERS | {"trained": "head"}},
    "dp-sgd": {"float32": {"method": "none"}},
    "dp-adam": {"float32": {"method": "none", "optimizer": "adam"}},
}


def _split(task: Task) -> tuple[Task, Task]:
    """The task on fewer windows and scored on full ones among the rest, and the same scored on the test set."""
    data = [task.client_data(client) for client in range(task.clients)]
    marks = [torch.arange(len(tokens)) % _HELD_OUT == 0 for tokens, _ in data]
    kept = [(tokens[~out], targets[~out]) for (tokens, targets), out in zip(data, marks, strict=True)]
    tokens, targets = (torch.cat(part) for part in zip(*data, strict=True))
    (rows,) = torch.where(torch.cat(marks) & (targets[:, -1] >= 0))
    count = min(len(rows), _MOST_VALIDATION)
    rows = rows[torch.arange(count) * len(rows) // count]
    tested = dataclasses.replace(task, client_data=kept.__getitem__, train_size=sum(len(x) for x, _ in kept))
    return dataclasses.replace(tested, test_data=(tokens[rows], targets[rows])), tested


def _one_factor(model: nn.Module) -> nn.Module:
    """FFA-LoRA (Sun et al. 2024): each adapter's random factor stays as it is."""
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.requires_grad and "lora_A" not in name)
    return model


def _head_alone(model: Any) -> nn.Module:
    """Only the output layer is trained, on a copy of its weight if the embedding shares that."""
    head = model.requires_grad_(False).get_output_embeddings()
    head.weight = nn.Parameter(head.weight.clone())
    return model


_TRAINED: dict[str, Callable[[nn.Module], nn.Module]] = {
    "all": lambda model: model,
    "one factor": _one_factor,
    "head": _head_alone,
}


class Runs:
    """Results by their settings, kept in a file of JSON lines."""

    def __init__(self, path: Path, local: Settings) -> None:
        self._path, self._local = path, local
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        self._done = {json.dumps(row["settings"], sort_keys=True): row for row in map(json.loads, lines)}

    def result(self, settings: Settings) -> Row:
        """`settings` have a `power`: the learning rate is the default one times two to that."""
        key = json.dumps(settings, sort_keys=True)
        if key not in self._done:
            self._done[key] = {"settings": settings, **self._train(dict(settings))}
            print(json.dumps(self._done[key]), flush=True)
            with self._path.open("a") as file:
                file.write(json.dumps(self._done[key]) + "\n")
        return self._done[key]

    def _prepare(self, settings: Settings) -> tuple[Job, Task]:
        freeze, values = _TRAINED[settings.pop("trained", "all")], self._local | settings
        named = {name: values[name] for name in ("model", "lora_rank", "data_dir", "clients") if values.get(name)}
        task = load_task("shakespeare", **named)
        validated, tested = _split(dataclasses.replace(task, build_model=lambda: freeze(task.build_model())))
        return prepare(parse({"task": "shakespeare", **values}), "local", validated), tested

    def _train(self, settings: Settings) -> Row:
        factor = 2.0 ** settings.pop("power")
        job, tested = self._prepare(settings)
        server, default = job.server, job.server.setup.learning_rate
        # The clients are built from the server's setup, and so follow.
        server.adopt(dataclasses.replace(server.setup, learning_rate=lambda round: factor * default(round)))
        hub, rounds = Hub(server, link_for(job)), server.setup.plan.rounds
        hub.wait_for_quorum(everyone=True)
        # No method's count has a node's first copy of the weights.
        sent = float(sum(x.nbytes for name, x in server.replica.aim_notes.items() if name != "first"))
        try:
            for _ in range(rounds):
                outcome = hub.play_round()
                assert outcome is not None
                sent += outcome.upload + outcome.download
            validation, test = (mean_scores(x, server.replica.model)["loss"] for x in (job.task, tested))
        except Diverged:
            validation = test = math.inf
        scores = {name: math.exp(x) if x < 99 else math.inf for name, x in (("validation", validation), ("test", test))}
        return {"lr": factor * default(0), **scores, "bytes": sent / rounds}


def _point(runs: Runs, settings: Settings, seeds: int) -> Row:
    power = best_power(lambda power: -runs.result(settings | {"power": power, "seed": 0})["validation"], 0)
    results = [runs.result(settings | {"power": power, "seed": seed}) for seed in range(seeds)]
    return {key: statistics.mean(result[key] for result in results) for key in ("lr", "validation", "test", "bytes")}


_LABELS = {
    "aimed": "fedsketch: aimed sketch",
    "fresh": "fedsketch: random sketch",
    "lora": "LoRA",
    "lora-adam": "LoRA, Adam",
    "lora-frozen-factor": "LoRA, one factor frozen",
    "head": "Head alone",
    "dp-sgd": "Uncompressed DP-SGD",
    "dp-adam": "Uncompressed DP-Adam",
}


def plot(path: Path, rows: Sequence[Row], title: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for series in dict.fromkeys(row["series"] for row in rows):
        x, y = zip(*sorted((row["bytes"] / 1e3, row["test"]) for row in rows if row["series"] == series), strict=True)
        axes.semilogx(x, y, "o-", label=_LABELS[series])
    axes.set(title=title, xlabel="kB a client and round, up and down", ylabel="test perplexity (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def main(argv: Sequence[str] | None = None) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--series", nargs="+", choices=SERIES, default=list(SERIES))
    parser.add_argument("--points", type=int, default=3, help="the most in each series")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--epsilon", type=float, default=8.0)
    parser.add_argument("--clients", type=int, default=1, help="under server noise the sum is the same for any number")
    parser.add_argument("--data-dir")
    args = parser.parse_args(argv)
    torch.set_num_threads(args.threads)
    args.out.mkdir(parents=True, exist_ok=True)
    stem, rows = args.out / "fine_tuning", list[Row]()
    local = {"device": str(args.device)} | ({"data_dir": args.data_dir} if args.data_dir else {})
    runs = Runs(stem.with_suffix(".jsonl"), local)
    common = {name: getattr(args, name) for name in ("model", "rounds", "epsilon", "clients")}
    for series in args.series:
        for name, settings in list(SERIES[series].items())[: args.points]:
            point = _point(runs, common | settings, args.seeds)
            rows.append({"series": series, "point": name, **common, **point, **machine(args.device)})
            write_csv(stem.with_suffix(".csv"), rows)
            plot(stem.with_suffix(".png"), rows, f"{args.model}, {args.rounds} rounds at epsilon {args.epsilon:g}")


if __name__ == "__main__":
    main()
