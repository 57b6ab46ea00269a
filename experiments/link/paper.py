"""The extension to a million clients: arithmetic on measured message sizes, and no more."""

import math

from experiments.common import Row
from fedsketch.privacy.secure_sum.terms import LEAST_BITS, MOST_BITS, MOST_MEMBERS
from fedsketch.reports.summary import size

CLIENTS, SERVER_GBIT = 1_000_000, 100


def extension(name: str, summary: Row) -> list[Row]:
    """Ingress and egress take turns. A client that was not in the last round must fetch the weights."""
    cases = {"all": (CLIENTS, summary["download_bytes"]), "sampled": (MOST_MEMBERS, 4 * summary["parameters"])}
    rows = []
    for case, (cohort, download) in cases.items():
        ingress, egress = cohort * summary["upload_bytes"], cohort * download
        row = {"run": name, "case": case, "cohort": cohort, "ingress_bytes": ingress, "egress_bytes": egress}
        rows.append(row | {"seconds_a_round": 8 * (ingress + egress) / (SERVER_GBIT * 1e9)})
    return rows


def describe(rows: list[Row]) -> str:
    lines = [f"On paper, not run: {CLIENTS:,} clients, a server link of {SERVER_GBIT} Gbit/s, and no compute."]
    lines += [
        f"  {row['run']:9}{row['cohort']:10,} a round: {size(row['ingress_bytes']):>7} in, "
        f"{size(row['egress_bytes']):>7} out, {row['seconds_a_round']:.3g} s a round"
        for row in rows
    ]
    lines += [
        "Sampled clients keep no copy of the model and fetch the weights, so only their uploads shrink.",
        f"A secure sum takes at most {MOST_MEMBERS:,} clients a round, at {LEAST_BITS} to {MOST_BITS} bits a cell. "
        f"With shared noise the clients\nmust therefore be sampled, and each takes part about once in "
        f"{math.ceil(CLIENTS / MOST_MEMBERS)} rounds, or less often.",
    ]
    return "\n".join(lines)
