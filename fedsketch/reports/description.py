"""The result of `fedsketch describe`, as a table for the terminal."""

from fedsketch.problem.description import Column
from fedsketch.reports.page import Facts, columns, wording

_MOST_CATEGORIES = 4
_WIDEST_NAME = 32


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else "\ufffd" for each in text)


def _values(column: Column) -> str:
    largest = sorted(column.categories, key=lambda each: -each[1])
    listed = [f"{name} {wording.rough_percent(share)}" for name, share in largest[:_MOST_CATEGORIES]]
    more = [f"{len(largest) - _MOST_CATEGORIES} more"] * (len(largest) > _MOST_CATEGORIES)
    return " ".join(filter(None, (columns.quartiles(column), ", ".join(listed + more)))) or column.note


def table(facts: Facts) -> str:
    rows = [("Column", "Kind", "Missing", "Values")]
    for column in filter(None, (facts.outcome, *facts.columns)):
        share = column.missing_share
        missing = "" if share is None else wording.rough_percent(share) if share else "none seen"
        rows.append((_printable(column.name), column.kind, missing, _printable(_values(column))))
    name, kind, gaps = (min(max(len(row[place]) for row in rows), _WIDEST_NAME) for place in range(3))
    return "\n".join(f"{row[0]:{name}}  {row[1]:{kind}}  {row[2]:>{gaps}}  {row[3]}" for row in rows)


def basis(facts: Facts) -> str:
    noise = ", with noise in every figure" * (facts.summary["noise"] is not None)
    return f"Counted on {wording.counted(facts.units or 0)} {wording.unit_names(facts.summary)}{noise}."
