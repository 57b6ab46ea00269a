"""CSV files and ledgers for runs whose nodes hold their own data."""

import random

from fedsketch.cli import main
from fedsketch.privacy.ledger import Ledger

ROWS = 400


def write_table(path, seed):
    draw = random.Random(seed)
    rows = [(draw.gauss(50, 10), draw.gauss(75, 15)) for _ in range(ROWS)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("age,weight,ill\n" + "".join(f"{a:.1f},{w:.1f},{'yes' if a > 50 else 'no'}\n" for a, w in rows))
    return path


def new_ledger(path):
    assert main(["ledger", str(path), "--epsilon", "4"]) == 0
    return Ledger(path)


def steps_paid(ledger):
    return sum(release.steps for release in ledger.statement()[1])
