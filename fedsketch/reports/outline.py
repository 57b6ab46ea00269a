"""What the reports are told about a run, besides what its server knows."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Outline:
    settings: dict[str, Any]  # to be shown as they are: with `_` for `-`, and without paths
    toml: str  # all the settings, as a file that repeats the run
    engine: str
    eval_every: int  # rounds
    charts_gradients: bool  # whether the compressibility dashboard is drawn, which is not private
    sites: tuple[str, ...] = ()  # their names, where a roster makes them public
    not_private: tuple[str, ...] = ()  # further files in its folder that the guarantee does not cover
