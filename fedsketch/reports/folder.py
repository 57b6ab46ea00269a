"""The folder that holds a run's results. One that holds a run already is never written to."""

import itertools
import json
import secrets
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.federation.checkpoints import JOURNAL, write_whole

SETTINGS, MODEL, SUMMARY = "settings.toml", "model.safetensors", "summary.json"
PAGE, PRETRAINED = "report.html", "pretrained"


def holds_a_run(out: Path) -> bool:
    stored = any((out / name).exists() for name in (JOURNAL, SETTINGS, MODEL, SUMMARY, PRETRAINED))
    return stored or any(out.glob("events.out.tfevents.*"))


def require_finished(run: Path) -> None:
    if not run.is_dir():
        raise FedsketchError(f"{run} is not a finished run: there is no such folder")
    for name in (SETTINGS, MODEL):
        if not (run / name).is_file():
            advice = ". Finish it with --resume" * (run / JOURNAL).exists()
            raise FedsketchError(f"{run} is not a finished run: it has no {name}{advice}")


def _frozen(model: nn.Module) -> dict[str, nn.Parameter]:
    state = model.state_dict(keep_vars=True)
    return {name: x for name, x in state.items() if isinstance(x, nn.Parameter) and not x.requires_grad}


def load_weights(run: Path, model: nn.Module, reloads_frozen: bool = False) -> None:
    """With `reloads_frozen`, the model has its frozen parameters already, and the file may lack them."""
    try:
        model.load_state_dict((_frozen(model) if reloads_frozen else {}) | safetensors.torch.load_file(run / MODEL))
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        reason = " ".join(str(error).split())[:300]
        raise FedsketchError(f"cannot load {run / MODEL} into the task's model: {reason}") from None


def beside(out: Path) -> Path:
    """The first of OUT-2, OUT-3 and so on that does not exist."""
    out = out.resolve() if out.name in ("", "..") else out
    return next(path for n in itertools.count(2) if not (path := out.with_name(f"{out.name}-{n}")).exists())


def require_free(out: Path | None) -> None:
    if out is None:
        return
    if out.exists() and not out.is_dir():
        raise FedsketchError(f"{out} is a file, and --out needs a folder")
    if holds_a_run(out):
        raise FedsketchError(
            f"{out} already holds a run, which is never overwritten: choose another --out, or --resume"
        )


def fresh_folder() -> Path:
    """A name under runs/ that sorts by time. Its suffix keeps runs of one second apart."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def describe(out: Path, settings: str, files: Mapping[str, bytes]) -> None:
    for name, data in {SETTINGS: settings.encode(), **files}.items():
        write_whole(out / name, data)


def save_model(out: Path, model: nn.Module, reloads_frozen: bool = False) -> None:
    state, left_out = model.state_dict(), _frozen(model) if reloads_frozen else {}
    weights = {name: x.detach().cpu().clone().contiguous() for name, x in state.items() if name not in left_out}
    write_whole(out / MODEL, safetensors.torch.save(weights))


def save_pretrained(out: Path, write: Callable[[Path], None]) -> None:
    """The folder appears whole or not at all. One that a run wrote before it crashed is set aside."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=out) as scratch:
        (partial := Path(scratch) / PRETRAINED).mkdir()
        write(partial)
        if (out / PRETRAINED).exists():
            (out / PRETRAINED).rename(beside(out / PRETRAINED))
        partial.rename(out / PRETRAINED)


def save_summary(out: Path, summary: dict[str, Any]) -> None:
    """It is written last, so a folder that has one is complete."""
    write_whole(out / SUMMARY, (json.dumps(summary, indent=2, allow_nan=False) + "\n").encode())
