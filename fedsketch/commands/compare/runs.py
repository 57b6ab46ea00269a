"""Finds the runs under some folders, and reads each one's settings.toml and summary.json."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings, flag_name, read_file

SETTINGS, SUMMARY, JOURNAL = "settings.toml", "summary.json", "journal"
SUMMARY_FORMAT = 1
_Amount = Annotated[float, Field(ge=0, le=1e30)]
_Count = Annotated[int, Field(ge=0, le=2**63)]


class Summary(pydantic.BaseModel):
    """The keys of summary.json that a comparison uses (docs/formats.md). Any others are ignored."""

    model_config = pydantic.ConfigDict(frozen=True, strict=True, allow_inf_nan=False)

    metrics: dict[str, float | None]  # None stands for a value that was not finite
    guarantee: Literal["holds", "void", "none"]
    epsilon: _Amount | None
    planned_epsilon: _Amount | None = None  # the one that holds if the run's results decided when it ended
    delta: _Amount | None
    unit: str
    noise_multiplier: _Amount
    sample_rate: Annotated[float, Field(ge=1e-30, le=1)]
    rounds: _Count
    updates: _Count
    parameters: _Count
    upload_bytes: _Amount
    download_bytes: _Amount
    seconds: _Amount
    not_private: list[str]

    @pydantic.model_validator(mode="after")
    def _states_its_guarantee(self) -> Self:
        if self.guarantee == "holds" and None in (self.epsilon, self.delta):
            raise ValueError("the guarantee has no epsilon or no delta")
        return self


@dataclass(frozen=True)
class Run:
    folder: Path
    settings: dict[str, Any]  # by the names of their flags
    summary: Summary

    @property
    def ended_early(self) -> bool:
        return self.summary.rounds < self.settings["rounds"]


def _read_summary(path: Path) -> Summary:
    try:
        stored = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise FedsketchError(f"cannot read {SUMMARY}: {error}") from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if version != SUMMARY_FORMAT:
        raise FedsketchError(f"{SUMMARY} is in format {version!r}, and this release reads format {SUMMARY_FORMAT}")
    try:
        return Summary.model_validate(stored)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        reason = first["msg"].removeprefix("Value error, ").lower()
        raise FedsketchError(": ".join([f"{SUMMARY} is damaged", *map(str, first["loc"]), reason])) from None


def _read_settings(path: Path) -> dict[str, Any]:
    """A setting that is newer than the run gets its default. One that this release does not know is kept as it is."""
    stored = read_file(path)
    kinds = {"task": str, "method": str, "rounds": int, "seed": int, "lr": float}
    for name, kind in kinds.items():
        if not isinstance(stored.get(name), int | float if kind is float else kind):
            raise FedsketchError(f"{SETTINGS} is damaged: it has no valid {name}")
    defaults = {flag_name(name): field.default for name, field in Settings.model_fields.items()}
    return {
        name: value if isinstance(value, str | int | float) else str(value)  # so that it can be hashed
        for name, value in (defaults | stored).items()
        if value is not None
    }


def _read(folder: Path) -> Run:
    if not (folder / SUMMARY).exists():
        raise FedsketchError(f"it is unfinished, with no {SUMMARY}")
    return Run(folder, _read_settings(folder / SETTINGS), _read_summary(folder / SUMMARY))


def _run_folders(folder: Path, visited: dict[Path, bool], warn: Callable[[str], None]) -> Iterator[Path]:
    """At any depth, and each once. `visited` keeps, for every folder that was searched, whether it holds a run."""
    if (real := folder.resolve()) in visited:
        return
    visited[real] = False
    try:
        names = {path.name for path in folder.iterdir()}
        inner = [folder / name for name in sorted(names) if not name.startswith(".") and (folder / name).is_dir()]
    except OSError as error:
        warn(f"{folder} is left out: {error.strerror}")
        return
    for each in inner:
        yield from _run_folders(each, visited, warn)
    holds_runs = any(visited[each.resolve()] for each in inner)
    # A settings.toml alone, above other runs, is the user's own file for --config.
    is_run = bool(names & {SUMMARY, JOURNAL}) or (SETTINGS in names and not holds_runs)
    visited[real] = is_run or holds_runs
    if is_run:
        yield folder


def read_runs(paths: Sequence[Path], warn: Callable[[str], None]) -> list[Run]:
    """The finished runs in or under `paths`. `warn` is told of each thing that is left out, and why."""
    visited: dict[Path, bool] = {}
    runs: dict[str, Run] = {}
    for path in paths:
        try:
            path.stat()
        except OSError as error:
            raise FedsketchError(f"cannot read {path}: {error.strerror}") from None
        if not path.is_dir():
            warn(f"{path} is left out: it is a file, not a run's folder")
            continue
        for folder in _run_folders(path, visited, warn):
            try:
                run = _read(folder)
            except (FedsketchError, OSError) as reason:
                warn(f"{folder} is left out: {reason}")
                continue
            # Only a copy took the same seconds to the last digit. An id would not do: a copy that is resumed keeps it.
            first = runs.setdefault(repr((run.settings, run.summary)), run)
            if first is not run:
                warn(f"{folder} is left out: it is a copy of {first.folder}")
        if not visited[path.resolve()]:
            warn(f"{path} holds no run")
    return list(runs.values())
