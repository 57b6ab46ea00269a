"""The runs whose every message is recorded, and how one is played and compared."""

import tempfile

from torch.nn.utils import parameters_to_vector

import fedsketch
from tests.release import adapter, toy
from tests.release.comparing import TOLERANCE, differences, plain
from tests.release.messages import meaning, message_differences

# Each method's own settings, at sizes that suit the toy model.
METHODS = {
    "fresh": {"compression": 2},
    "fetchsgd": {"compression": 1.5, "rows": 3, "top_k": 6},
    "none": {},
    "true-topk": {"top_k": 6},
    "fedavg": {"compression": 2, "local_steps": 2},
    "sketched-sgd": {"compression": 1.5, "rows": 3, "top_k": 4},
    "tophcs": {"compression": 1.5, "rows": 3, "top_k": 6, "top_h": 4},
    "local-topk": {"top_k": 6},
    "pkk": {"top_k": 4},
    "random-k": {"top_k": 12},
    "signum": {},
}
# The clip norms leave some units whole, and clip the others.
UNITS = {
    "example": {"unit": "example", "batch_size": 20, "clip_norm": 2.0, "lr": 0.2},
    "client": {"unit": "client", "local_lr": 0.5, "clip_norm": 0.6, "lr": 0.1},
}
NOISES = ("server", "worker", "shared", "off")


def settings_of(method, unit, noise, **more):
    """`clients` among them is the toy task's."""
    settings = {"method": method, **METHODS[method], **UNITS[unit], "rounds": 3, "momentum": 0.5, "device": "cpu"}
    privacy = {"privacy": False, "clip_norm": None} if noise == "off" else {"noise": noise, "noise_multiplier": 1.0}
    settings |= {"clients": 4, "repeatable_noise": True, **privacy, **more}
    return {name: value for name, value in settings.items() if value is not None}


def is_sound(method, unit, noise):
    """The table in docs/privacy.md."""
    sends_its_table = method in ("fresh", "fetchsgd", "none", "true-topk") or (method, unit) == ("fedavg", "client")
    return sends_its_table or noise in ("worker", "off")


def _cohorts(kind, **more):
    return {"clients": 8, "clients_per_round": 4, "cohorts": kind, "rounds": 4, **more}


_VARIANTS = {
    "fresh example server 8 bits": {"bits": 8},
    "fresh example server 4 bits": {"bits": 4, "compression": 4},
    "fresh example worker 8 bits": {"bits": 8},
    "fresh example worker 4 bits": {"bits": 4, "compression": 4},
    "fresh client shared 8 bits": {"bits": 8},
    "sketched-sgd example worker 8 bits": {"bits": 8},
    "fresh example server auto": {"compression": "auto", "bits": 32, "rounds": 4},
    "fresh client worker auto": {"compression": "auto", "rounds": 4},
    "fresh example server clip-quantile": {"clip_quantile": 0.5},
    "fresh example shared clip-quantile": {"clip_quantile": 0.5},
    "fresh client worker clip-quantile": {"clip_quantile": 0.5},
    "fresh client server secret cohorts": _cohorts("sampled"),
    "fresh client worker sampled cohorts": _cohorts("sampled"),
    "fresh client shared sampled cohorts": _cohorts("sampled", clients_per_round=6),
    "fresh client server cyclic cohorts": _cohorts("cyclic", bands=2),
    "fresh client worker cyclic cohorts": _cohorts("cyclic"),
    "fresh client shared cyclic cohorts": _cohorts("cyclic"),
    "fresh client worker local batches": {"local_steps": 3, "local_batch_size": 4},
    "fresh example server top-k": {"top_k": 6},
    "fresh example worker rows and whole biases": {"compression": 1.5, "rows": 2, "unsketched": "*.bias"},
    "fresh example worker microbatch": {"microbatch": 2},
    "fresh example server decay and cosine": {"weight_decay": 0.1, "lr_schedule": "cosine"},
    "fresh example off clipped": {"clip_norm": 2.0},
    "local-topk example worker no error feedback": {"error_feedback": False, "unsketched_below": 4},
    "sketched-sgd example worker one exchange": {"candidates": 0},
}
_GRID = [f"{m} {u} {n}" for m in METHODS for u in UNITS for n in NOISES if is_sound(m, u, n)]
CASES = {name: settings_of(*name.split()[:3], **more) for name, more in (dict.fromkeys(_GRID, {}) | _VARIANTS).items()}  # noqa: RUF024


def tolerance_of(settings):
    """Where values are rounded to a grid, one that falls on the other side of a tie moves all that follows it."""
    if settings.get("bits", 32) < 32:
        return 2e-2
    return 3e-3 if settings.get("noise") == "shared" else TOLERANCE


def jitter_of(settings):
    """How far the inputs may move without a recorded run failing: hundreds of times float32's rounding."""
    return 5e-4 if settings.get("noise") == "shared" else 5e-5


def play(settings, jitter=0.0):
    """A run's messages, and how far it moved the weights."""
    model, clients = toy.model(), toy.datasets(settings["clients"], jitter)
    with tempfile.TemporaryDirectory() as out, adapter.listening() as heard:
        fedsketch.train(model, clients, toy.LOSS, out=out, **settings)
    moved = parameters_to_vector(model.parameters()) - parameters_to_vector(toy.model().parameters())
    return {"messages": [meaning(data) for data in heard], "moved": plain(moved)}


def transcript_differences(today, released, tolerance):
    found = message_differences(today["messages"], released["messages"], tolerance)
    return found + differences(today["moved"], released["moved"], tolerance, where="the weights' move")
