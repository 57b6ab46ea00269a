"""The runs and ledgers that are stored, as their commands. Paths are relative to a copy of the recorded folder."""

import json
import re
from pathlib import Path

from safetensors.torch import load_file

import fedsketch
from tests.release import toy
from tests.release.commands import output_of
from tests.release.transcripts import settings_of

ROUNDS, STOP = 5, 2


def _toy(*kind, **more):
    return settings_of(*kind, **{"task": toy.NAME, "rounds": ROUNDS, **more})


def _own_files(task, data, test, **more):
    files = {"task": task, "data_dir": f"files/{data}", "test_data": f"files/{test}", "model": "linear"}
    return settings_of("none", "example", "server", rounds=ROUNDS, clients=None, batch_size=6) | files | more


_TABLES = _own_files("csv", "tables", "public.csv", label="diagnosis")
_PICTURES = _own_files("images", "pictures", "public")
_HALF = {"clients": 8, "clients_per_round": 4}

FINISHED = {
    "toy": _toy("fresh", "example", "server", noise_multiplier=None, epsilon=3),
    "no-privacy": _toy("fetchsgd", "client", "off"),
    "tables": _TABLES,
    "regression": _own_files("csv", "all.csv", "public.csv", label="cost", client_column="clinic", model="mlp"),
    "pictures": _PICTURES,
}
STOPPED = {
    "client-memories": _toy("sketched-sgd", "example", "worker"),
    "server-memory": _toy("fetchsgd", "example", "server"),
    "auto-and-clip-quantile": _toy("fresh", "example", "server", compression="auto", bits=32, clip_quantile=0.5),
    "shared-noise": _toy("fresh", "example", "shared"),
    # These three name no `cohorts`, which in the release meant sampled ones.
    "default-cohorts-worker": _toy("fresh", "client", "worker", **_HALF),
    "default-cohorts-shared": _toy("fresh", "client", "shared", clients=8, clients_per_round=6),
    "default-cohorts-server": _toy("fresh", "client", "server", **_HALF),
    "cyclic-cohorts": _toy("fresh", "client", "server", **_HALF, cohorts="cyclic"),
    "tables": _TABLES,
    "tables-by-client": _TABLES | {"unit": "client", "batch_size": None, "noise": "worker"},
    "pictures": _PICTURES,
    "lost-round": _toy("fresh", "example", "worker"),  # its journal is a round ahead of its checkpoint
}
STOPPED = {name: {key: x for key, x in settings.items() if x is not None} for name, settings in STOPPED.items()}


def _secret(*kind, **more):
    return _toy("fresh", *kind, repeatable_noise=False, **more)


WITH_LEDGER = _secret("example", "worker", noise_multiplier=2.0)
_LIMIT = {"epsilon": 8, "delta": 1e-6}
# Each ledger's terms, and a run that takes about 45% of its budget. All but the first have paid for that run once.
LEDGERS = {
    "unused": (_LIMIT, _secret("example", "worker", noise_multiplier=1.38)),
    "sampled": (_LIMIT, _secret("example", "worker", noise_multiplier=1.38)),
    "unsampled": (_LIMIT, _secret("example", "worker", noise_multiplier=2.3, batch_size=42)),
    "secure-sum": (_LIMIT | {"trust": "secure-sum"}, _secret("example", "shared", noise_multiplier=1.38)),
    "client-rounds": (_LIMIT | {"trust": "server"}, _secret("client", "server", noise_multiplier=4.6)),
    "client-unit": (_LIMIT | {"unit": "client"}, _secret("client", "worker", noise_multiplier=2.3, clients=1)),
}

PLANS = {
    "defaults": {"device": "cpu"},
    "auto": _toy("fresh", "example", "shared", compression="auto"),
    "secret-cohorts": STOPPED["default-cohorts-server"] | {"examples": 84},  # the true number, made public
    "no-privacy": FINISHED["no-privacy"],
    "ledger": LEDGERS["sampled"][1] | {"ledger": "ledgers/sampled.ledger"},
}


def train_from_python(**how):
    model, settings = toy.model(), settings_of("local-topk", "client", "worker", rounds=ROUNDS)
    fedsketch.train(model, toy.datasets(), toy.LOSS, out="stopped/python", **settings, **how)
    return model


def result_in(out):
    """A finished run's summary and weights."""
    summary = json.loads(Path(out, "summary.json").read_text())
    return {"summary": summary, "weights": load_file(Path(out, "model.safetensors"))}


def scores_of(run, **settings):
    return {name: float(x) for name, x in map(str.split, output_of("evaluate", run, **settings).splitlines())}


def statement_of(ledger):
    """The figures that `fedsketch ledger` prints."""
    text = output_of("ledger", ledger)
    lines = {name: re.search(rf"^{name} +(.*)", text, re.MULTILINE)[1] for name in ("Limit", "Unit", "Trust", "Spent")}
    releases = re.findall(r"(\d+) at noise multiplier ([\d.]+) and sample rate ([\d.]+)", text)
    return {
        "terms": [lines["Limit"], lines["Unit"], lines["Trust"]],
        "spent": float(re.search(r"([\d.]+)%", lines["Spent"])[1]),
        "releases": [[int(steps), float(multiplier), float(rate)] for steps, multiplier, rate in releases],
    }
