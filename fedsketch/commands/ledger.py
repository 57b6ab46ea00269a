"""`fedsketch ledger`."""

from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.privacy.accounting import rounded_up
from fedsketch.privacy.ledger import Ledger, LedgerTerms, Trust


def main(
    file: Path, epsilon: float | None = None, delta: float = 1e-5, unit: str = "example", trust: Trust = "nobody"
) -> None:
    file = file.expanduser()
    if epsilon is not None and file.exists():
        raise FedsketchError(f"{file} exists, and a ledger's terms never change: leave out --epsilon to see them")
    ledger = Ledger(file) if epsilon is None else Ledger.create(file, LedgerTerms(epsilon, delta, unit, trust))
    terms, (spent, releases) = ledger.terms, ledger.statement()
    print(f"Ledger    {file}{'' if epsilon is None else ' (new)'}")
    print(f"Limit     epsilon {terms.epsilon:g}, delta {terms.delta:g}")
    print(f"Unit      {terms.unit}")
    print(f"Trust     {terms.trust}")
    print(f"Spent     {spent:.1%} of the budget: epsilon {rounded_up(ledger.epsilon_of(releases))}")
    for each in ledger.filters():
        share = each.spent(releases)
        print(f"Filter    {each}, at delta {each.delta:g}: {f'{share:.1%} spent' if share <= 1 else 'closed'}")
    print(f"Releases  {sum(release.steps for release in releases)}")
    for release in releases:
        print(f"  {release.steps} at noise multiplier {release.multiplier:.4g} and sample rate {release.rate:.4g}")
    for run, first, last, entry, own in ledger.trail():
        print(
            f"Run       {run or 'with no id'}, {first} to {last} UTC"
            + f", for server {entry.server}" * bool(entry.server)
        )
        print(f"  {entry.purpose}: epsilon {rounded_up(ledger.epsilon_of(own))} on its own")
