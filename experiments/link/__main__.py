"""Time to an accuracy over MPI, dense against sketched, when each client has a link of limited rate to the server.

It takes the folders of two finished runs. Each one's settings run again for a few rounds at each rate, a rank in each
network namespace, and the seconds a round are multiplied by the rounds that the finished run took to the target.
That needs Linux, root and iproute2. Without them the link is modelled, and the output says so.
"""

import argparse
import contextlib
import json
import math
import signal
import sys
from pathlib import Path

import torch

from experiments.common import Row, machine, plot_bars, write_csv
from experiments.events import scalars
from experiments.link import paper
from experiments.link.network import Refused, Star, star
from experiments.link.timing import running
from fedsketch.reports import folder

Curve = list[tuple[int, float]]  # rounds, and the test accuracy after them


def read(run: Path) -> tuple[Row, Curve]:
    if not (run / folder.SUMMARY).is_file() or not (scores := scalars(run).get("test/accuracy")):
        raise SystemExit(f"{run} holds no finished run with a test accuracy")
    summary = json.loads((run / folder.SUMMARY).read_text(encoding="utf-8"))
    if summary["unit"] != "example":
        raise SystemExit(f"{run} protects clients, and this experiment needs every client in every round")
    return summary, [(event.step, round(event.value, 6)) for event in scores]


def rounds_to(target: float, curve: Curve) -> int:
    if not (reached := [done for done, accuracy in curve if accuracy >= target]):
        raise SystemExit(f"a run never reaches {target:.2%}: its best is {max(score for _, score in curve):.2%}")
    return min(reached)


def require_link_was_used(pace: Row, summary: Row) -> None:
    """The counters are read a moment into a round, so they are not exact. Shared memory would leave them near zero."""
    for way in ("upload", "download"):
        if (carried := pace[f"{way}_bytes_on_link"]) < 0.5 * (sent := summary[f"{way}_bytes"]):
            raise SystemExit(f"MPI went round the link, which carried {carried:.0f} of each {way}'s {sent:.0f} bytes")


def paces(run: Path, summary: Row, rates: list[float], seconds: float, network: Star | None) -> list[Row]:
    with running(run / folder.SETTINGS, summary["clients"], network) as job:
        if network is None:
            compute = job.pace(seconds, None)["seconds_a_round"]
            bits = 8 * (summary["upload_bytes"] + summary["download_bytes"])
            return [
                {"mbit": mbit, "link": "modelled", "seconds_a_round": compute + bits / mbit / 1e6} for mbit in rates
            ]
        rows = []
        for mbit in rates:
            network.limit(mbit)
            rows.append({"mbit": mbit, "link": "measured"} | job.pace(seconds, network))
            require_link_was_used(rows[-1], summary)
        return rows


def describe(row: Row) -> str:
    line = (
        f"  {row['run']:9}{row['mbit']:6g} Mbit/s, {row['link']}: {row['seconds_a_round']:6.3f} s a round x "
        f"{row['rounds_to_target']} rounds = {row['seconds_to_target']:5.0f} s"
    )
    if row["link"] == "modelled":
        return line
    return f"{line}; a link carried {row['upload_bytes_on_link']:,.0f} B up, {row['download_bytes_on_link']:,.0f} down"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dense", type=Path, help="the folder of a run with --method none")
    parser.add_argument("sketched", type=Path, help="the folder of a run with --compression 256")
    parser.add_argument("--target", type=float, help="as in 0.85; by default the highest whole percent that both reach")
    parser.add_argument("--mbit", type=float, nargs="+", default=[1000, 100, 10])
    parser.add_argument("--seconds", type=float, default=8, help="the least for which each rate is timed")
    parser.add_argument("--out", type=Path, default=Path("results"))
    arguments = parser.parse_args()
    if min(arguments.mbit) <= 0:
        parser.error("a rate must be positive")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # so that the clean-up runs
    torch.set_num_threads(1)  # as in each rank

    runs = {name: read(getattr(arguments, name)) for name in ("dense", "sketched")}
    if (
        len(
            {
                (summary["clients"], summary["parameters"], round(summary["epsilon"] or 0, 2))
                for summary, _ in runs.values()
            }
        )
        > 1
    ):
        parser.error("the two runs must have the same clients, model and epsilon")
    best = min(max(accuracy for _, accuracy in curve) for _, curve in runs.values())
    target = arguments.target or math.floor(round(100 * best, 4)) / 100
    needed = {name: rounds_to(target, curve) for name, (_, curve) in runs.items()}

    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        try:
            network = stack.enter_context(star(runs["dense"][0]["clients"]))
        except Refused as reason:
            network = None
            print(f"The link is MODELLED, as a round's time without a limit plus its bytes over the rate: {reason}")
        print(f"Time to {target:.1%}: seconds a round over a few rounds, times the rounds that the finished run took.")
        for name, (summary, _) in runs.items():
            for pace in paces(getattr(arguments, name), summary, arguments.mbit, arguments.seconds, network):
                row = {"run": name, "target": target, "rounds_to_target": needed[name]} | pace
                row["seconds_to_target"] = needed[name] * pace["seconds_a_round"]
                rows.append(row | machine(torch.device("cpu")))
                print(describe(row), flush=True)
    for dense, sketched in zip(rows, rows[len(arguments.mbit) :], strict=False):
        ratio = dense["seconds_to_target"] / sketched["seconds_to_target"]
        print(f"At {dense['mbit']:g} Mbit/s the dense run takes {ratio:.1f}x as long.")

    extended = [row for name, (summary, _) in runs.items() for row in paper.extension(name, summary)]
    print(f"\n{paper.describe(extended)}")
    write_csv(arguments.out / "link.csv", rows)
    write_csv(arguments.out / "link_on_paper.csv", extended)
    shown = [row | {"rate": f"{row['mbit']:g} Mbit/s, {row['link']}"} for row in rows]
    plot_bars(arguments.out / "link.png", shown, "rate", "run", ["seconds_a_round", "seconds_to_target"])


if __name__ == "__main__":
    main()
