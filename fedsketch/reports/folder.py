"""The folder that holds a run's results. One that holds a run already is never written to."""

import json
import secrets
import time
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.protocol.settings import Settings

SETTINGS, MODEL, SUMMARY = "settings.toml", "model.safetensors", "summary.json"


def require_free(out: Path | None) -> None:
    if out is None:
        return
    if out.exists() and not out.is_dir():
        raise FedsketchError(f"{out} is a file, and --out needs a folder")
    if any((out / name).exists() for name in (SETTINGS, MODEL, SUMMARY)) or any(out.glob("events.out.tfevents.*")):
        raise FedsketchError(f"{out} already holds a run, which is never overwritten: choose another --out")


def fresh_folder() -> Path:
    """A name under runs/ that sorts by time. Its suffix keeps runs of one second apart."""
    return Path("runs") / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def claim(settings: Settings) -> Path:
    """Makes the folder and writes the settings. Of two runs that race for a folder, one fails."""
    out = settings.out or fresh_folder()
    require_free(out)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with (out / SETTINGS).open("x", encoding="utf-8") as file:
            file.write(settings.as_toml())
    except OSError as error:
        require_free(out)
        raise FedsketchError(f"cannot write results to {out}: {error.strerror}") from None
    return out.resolve()


def save(out: Path, model: nn.Module, summary: dict[str, Any]) -> None:
    """The summary is written last, so a folder that has one is complete."""
    weights = {name: x.detach().cpu().clone().contiguous() for name, x in model.state_dict().items()}
    (out / MODEL).write_bytes(safetensors.torch.save(weights))
    partial = out / f"{SUMMARY}.partial"
    partial.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    partial.replace(out / SUMMARY)
