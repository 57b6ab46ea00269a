"""The comparison as a table: short for reading, or whole as CSV."""

import csv
import io
import textwrap
from collections.abc import Iterator, Sequence

from tqdm import tqdm

from fedsketch.commands.compare.columns import (
    UNSET,
    differing,
    epsilon_cell,
    heading,
    setting_cell,
    shown_and_following,
)
from fedsketch.commands.compare.groups import Group

_NO_GUARANTEE = {
    "void": "void: the noise came from the seed, so there is no guarantee.",
    "none": "none: no noise was added, so there is no guarantee.",
}


def printable(text: str) -> str:
    """Escapes what would break a line, steer a terminal or fail to encode."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def metric_names(groups: Sequence[Group]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group.metrics))


def _score_cell(group: Group, metric: str) -> str:
    if metric not in group.metrics:
        return UNSET
    mean, deviation = group.score(metric)
    return f"{mean:#.4g}".rstrip(".") + ("" if deviation is None else f" +/- {float(f'{deviation:.2g}'):g}")


def _terms(groups: Sequence[Group]) -> str:
    """What the epsilons mean, as far as the groups agree. Where they differ, the table has a column."""
    phrases = {"unit": ", for each {}", "delta": ", at delta {}", "noise": ", with {} noise"}
    values = {name: {setting_cell(group, name) for group in groups} for name in phrases}
    return "".join(phrase.format(*values[name]) for name, phrase in phrases.items() if len(values[name]) == 1)


def _notes(groups: Sequence[Group], following: Sequence[str]) -> Iterator[str]:
    if any(len(group.runs) > 1 for group in groups):
        yield "Results are means over a row's runs, +/- their standard deviation."
    yield "Bytes are for one client: up and down in a round, and the total if it joins every round."
    if private := [group for group in groups if group.guarantee == "holds"]:
        yield f"Epsilon is the largest of a row's runs{_terms(private)}."
        yield "It is for one run alone: several on the same data spend more."
    yield from (note for kind, note in _NO_GUARANTEE.items() if any(group.guarantee == kind for group in groups))
    if following:
        yield f"Changing along with the columns shown, and listed by --csv: {', '.join(following)}."


def as_text(groups: Sequence[Group]) -> str:
    (shown, following), metrics = shown_and_following(groups), metric_names(groups)
    rows = [[*map(heading, shown), "epsilon", "runs", *(f"test {name}" for name in metrics), "up", "down", "total"]]
    for group in groups:
        settings = [setting_cell(group, name) for name in shown]
        scores = [_score_cell(group, name) for name in metrics]
        sizes = [tqdm.format_sizeof(count, "B") for count in group.traffic().values()]
        rows.append([*settings, epsilon_cell(group), str(len(group.runs)), *scores, *sizes])
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    notes = [textwrap.fill(printable(note), 120, break_on_hyphens=False) for note in _notes(groups, following)]
    return "\n".join([*lines, "", *notes, ""])


def _as_plain_text(cell: str | float | None) -> str | float | None:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def as_csv(groups: Sequence[Group]) -> str:
    """Has every setting that differs, and always those that say what an epsilon means."""
    metrics = metric_names(groups)
    names = list(dict.fromkeys([*differing(groups), "unit", "noise", "delta"]))
    rows: list[Sequence[str | float | None]] = [
        [
            *map(heading, names),
            *("guarantee", "epsilon", "runs"),
            *(f"{name}_{statistic}" for name in metrics for statistic in ("mean", "std")),
            *(f"{way}_bytes" for way in groups[0].traffic()),
            *("seeds", "folders"),
        ]
    ]
    for group in groups:
        rows.append(
            [
                *(setting_cell(group, name) if name in group.settings else None for name in names),
                *(group.guarantee, None if group.epsilon is None else epsilon_cell(group), len(group.runs)),
                *(x for name in metrics for x in (group.score(name) if name in group.metrics else (None, None))),
                *group.traffic().values(),
                " ".join(str(run.settings["seed"]) for run in group.runs),
                " | ".join(str(run.folder) for run in group.runs),
            ]
        )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_as_plain_text, row) for row in rows)
    return text.getvalue()
