"""Timing, and the files that every experiment writes."""

import argparse
import csv
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--out", type=Path, default=Path("results"))
    return parser


def machine(device: torch.device) -> Row:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU"
    return {"device": name, "threads": torch.get_num_threads(), "torch": torch.__version__}


def clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def race(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, repeats: int, warm: bool = False
) -> dict[str, float]:
    """Median milliseconds of each, after a warm-up. They take turns, so a slow spell of the machine hits all."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(repeats + (not warm)):
        for name, work in contenders.items():
            began = clock(device)
            work()
            times[name].append(1e3 * (clock(device) - began))
    return {name: statistics.median(values[-repeats:]) for name, values in times.items()}


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)


def plot_bars(path: Path, rows: Sequence[Row], case: str, series: str, measures: Sequence[str]) -> None:
    """A panel for each measure, with a group of bars for each case, on a logarithmic axis."""
    from matplotlib.figure import Figure

    cases, names = (list(dict.fromkeys(row[key] for row in rows)) for key in (case, series))
    figure = Figure(figsize=(6 * len(measures), 1.5 + 0.2 * len(cases) * (len(names) + 1)), layout="constrained")
    for axes, measure in zip(figure.subplots(1, len(measures), squeeze=False, sharey=True)[0], measures, strict=True):
        for offset, name in enumerate(names):
            shown = [row for row in rows if row[series] == name and row.get(measure)]
            places = [cases.index(row[case]) * (len(names) + 1) + offset for row in shown]
            bars = axes.barh(places, [row[measure] for row in shown], 1, label=name, color=f"C{offset}", log=True)
            axes.bar_label(bars, fmt="%.3g", padding=2, fontsize=8)
        axes.set_yticks([i * (len(names) + 1) + (len(names) - 1) / 2 for i in range(len(cases))], cases)
        axes.yaxis.set_inverted(True)
        axes.set_xlabel(measure.replace("_", " "))
        axes.margins(x=0.1)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=min(len(names), 4))
    figure.savefig(path, dpi=120)
