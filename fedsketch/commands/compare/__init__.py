"""`fedsketch compare`: finished runs side by side, with means over seeds. Private.

Nothing here imports torch, so that the table appears at once.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from fedsketch.commands.compare import chart, table
from fedsketch.commands.compare.groups import group_runs
from fedsketch.commands.compare.runs import read_runs
from fedsketch.errors import FedsketchError


def _warn(text: str) -> None:
    print(f"fedsketch: warning: {table.printable(text)}", file=sys.stderr)


def main(runs: Sequence[Path], csv: bool = False, plot: Path | None = None, metric: str | None = None) -> None:
    if metric is not None and plot is None:
        raise FedsketchError("--metric goes only with --plot: the table has every metric")
    finished = read_runs([path.expanduser() for path in runs], _warn)
    if not finished:
        raise FedsketchError("there is no finished run to compare")
    groups = group_runs(finished)
    for group in groups:
        for caveat in group.caveats():
            _warn(caveat)
    if plot:
        chart.save(groups, metric, plot.expanduser(), _warn)
    sys.stdout.write(table.as_csv(groups) if csv else table.as_text(groups))
