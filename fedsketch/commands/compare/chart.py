"""The plot of a metric against bytes. matplotlib is optional, and loads only when a plot is drawn."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsketch.commands.compare.columns import epsilon_cell, heading, setting_cell, shown_and_following
from fedsketch.commands.compare.groups import Group
from fedsketch.commands.compare.table import metric_names, printable
from fedsketch.errors import FedsketchError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_FORMATS = ("png", "pdf", "svg")
_PANELS = {"upload": "bytes that a client uploads in a round", "total": "bytes up and down for a client, in all rounds"}
_ALONG_A_LINE = ("compression", "top-k")  # the settings that trade quality for bytes
_MAY_FOLLOW = ("bits", "rows", "unsketched", "lr")  # their defaults change along a line
_NO_GUARANTEE = {"void": "guarantee void", "none": "no privacy"}
_MARKERS, _COLOURS = "osD^vPX", 10
# Users' text is drawn as it is, whatever their matplotlibrc says.
_PLAIN_TEXT: dict[Any, bool] = {"text.parse_math": False, "text.usetex": False, "axes.formatter.use_mathtext": False}


def _choose_metric(groups: Sequence[Group], asked: str | None) -> str:
    names = metric_names(groups)
    if not names:
        raise FedsketchError("no run has a test set, so there is no metric to plot")
    if asked is None:
        return min(names, key=lambda name: {"perplexity": 0, "accuracy": 1, "loss": 3}.get(name, 2))
    if asked not in names:
        raise FedsketchError(f"no run has the metric {asked!r}: choose from {', '.join(map(repr, names))}")
    return asked


def _label(group: Group, names: Sequence[str]) -> str:
    words = [f"{heading(name)} {setting_cell(group, name)}" for name in names if name in group.settings]
    return printable(", ".join([*words, _NO_GUARANTEE.get(group.guarantee, f"epsilon {epsilon_cell(group)}")]))


def _lines(groups: Sequence[Group], names: Sequence[str]) -> dict[str, list[Group]]:
    """By their label: the groups that agree on epsilon and on `names`, but for those that follow the compression."""
    families, lines = defaultdict(list), defaultdict(list)
    for group in groups:
        families[_label(group, [name for name in names if name not in _MAY_FOLLOW])].append(group)
    for family in families.values():
        following = shown_and_following(family)[1]
        for group in family:
            lines[_label(group, [name for name in names if name not in following])].append(group)
    return lines


def _draw_panel(axes: "Axes", way: str, lines: dict[str, list[Group]], metric: str, along: Sequence[str]) -> None:
    from matplotlib import ticker

    for index, (label, line) in enumerate(lines.items()):
        line, colour = sorted(line, key=lambda group: group.traffic()[way]), f"C{index % _COLOURS}"
        sizes = [group.traffic()[way] for group in line]
        means, deviations = zip(*(group.score(metric) for group in line), strict=True)
        axes.errorbar(
            sizes,
            means,
            [math.nan if deviation is None else deviation for deviation in deviations],
            label=textwrap.fill(label, 130, break_on_hyphens=False),
            color=colour,
            marker=_MARKERS[index % len(_MARKERS)],
            linestyle="-" if line[0].guarantee == "holds" else "--",
            capsize=3,
        )
        for group, point in zip(line, zip(sizes, means, strict=True), strict=True):
            if any(name in group.settings for name in along):
                text = printable(", ".join(setting_cell(group, name) for name in along))
                axes.annotate(text, point, (6, -10), textcoords="offset points", color=colour, fontsize="x-small")
    axes.set(xscale="log", xlabel=_PANELS[way])
    axes.margins(0.1)
    low, high = axes.get_xlim()
    if high < 5 * low:  # a logarithmic axis this short may hold no round number
        axes.xaxis.set_major_locator(ticker.MaxNLocator(5))
    elif high < 200 * low:
        axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.grid(alpha=0.3)


def _draw(groups: Sequence[Group], metric: str, shown: Sequence[str]) -> "Figure":
    from matplotlib.figure import Figure

    along = [name for name in shown if name in _ALONG_A_LINE]
    lines = _lines(groups, [name for name in shown if name not in along])
    legend_rows = sum(1 + len(label) // 120 for label in lines)
    figure = Figure(figsize=(11, 4.5 + 0.22 * legend_rows), layout="constrained")
    panels = figure.subplots(1, len(_PANELS), sharey=True)
    for axes, way in zip(panels, _PANELS, strict=True):
        _draw_panel(axes, way, lines, metric, along)
    panels[0].set_ylabel(printable(f"test {metric}"))
    key = [f"Beside a point: {', '.join(along)}."] * bool(along)
    key += ["Bars: one standard deviation over runs."] * any(len(group.runs) > 1 for group in groups)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", title=" ".join(key), frameon=False, alignment="left")
    return figure


def save(groups: Sequence[Group], metric: str | None, path: Path, warn: Callable[[str], None]) -> None:
    """`warn` is told of the groups that have no point."""
    if (kind := path.suffix.lower().lstrip(".")) not in _FORMATS:
        raise FedsketchError(f"--plot needs a file that ends in .{', .'.join(_FORMATS)}, not {path}")
    metric, drawn = _choose_metric(groups, metric), []
    try:
        import matplotlib
    except ImportError:
        raise FedsketchError("--plot needs matplotlib: pip install matplotlib") from None
    for group in groups:
        if metric in group.metrics and math.isfinite(group.score(metric)[0]) and group.traffic()["upload"]:
            drawn.append(group)
        else:
            warn(f"the plot leaves out the row of {group.runs[0].folder}, which has no {metric} against bytes")
    if not drawn:
        raise FedsketchError(f"no row has a finite {metric} to plot")
    picture = io.BytesIO()
    with matplotlib.rc_context(_PLAIN_TEXT):
        _draw(drawn, metric, shown_and_following(drawn)[0]).savefig(picture, format=kind, dpi=150)
    try:
        path.write_bytes(picture.getvalue())
    except OSError as error:
        raise FedsketchError(f"cannot write the plot to {path}: {error.strerror}") from None
