"""Notes, inside a site's process, every mask and every draw of noise, so that its ledger can be checked afterwards."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from fedsketch.federation.worker import Worker
from fedsketch.privacy.ledger import Ledger
from fedsketch.privacy.mechanisms import SignedNoise
from fedsketch.privacy.secure_sum.signed import Session
from fedsketch.privacy.stages import HELD_OUT

FILE = "witness.jsonl"


def watch(site: Path) -> None:
    """A note is written before the value can be sent, so a process that is killed leaves none out."""
    add_noise, mask, of_stage = SignedNoise.add_local_noise, Session.mask, Worker.releases_of_stage
    reads_held_out = set[int]()  # the steps that do

    def note(**fields: object) -> None:
        with (site / FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(fields) + "\n")

    def stage(self: Worker, index: int, *args: Any, **named: Any) -> Any:
        reads_held_out.clear()
        reads_held_out.update([-1 - index] * (self._replica.setup.plan.stages[index].when == HELD_OUT))
        return of_stage(self, index, *args, **named)

    def noised(self: SignedNoise, bounded: Any, client: int, step: int, members: int = 1) -> Any:
        clean, multiplier = bounded.values.double().clone(), self.plan.noise_multiplier
        released = add_noise(self, bounded, client, step, members)
        draws = (released - clean)[:8] / (self.own_multiplier(members) * (self.plan.clip_norm or 1))
        note(noise=[f"{x:.4f}" for x in draws.tolist()], cost=multiplier**-2, held_out=step in reads_held_out)
        return released

    def masked(self: Session, *args: Any) -> Any:
        result = mask(self, *args)
        note(mask=hashlib.sha256(result[:8].tobytes()).hexdigest())
        return result

    for owner, name, replacement in (
        (SignedNoise, "add_local_noise", noised),
        (Session, "mask", masked),
        (Worker, "releases_of_stage", stage),
    ):
        setattr(owner, name, replacement)


class Verdict(NamedTuple):
    releases: int
    repeated: int  # masks and draws of noise that were used before
    unpaid: int  # sites whose ledgers show fewer releases, or a smaller cost, than they made


def verdict(sites: list[Path]) -> Verdict:
    used, releases, unpaid = Counter[str](), 0, 0
    for site in sites:
        notes = [json.loads(line) for line in (site / FILE).read_text(encoding="utf-8").splitlines()]
        used.update(str(note.get("mask") or note["noise"]) for note in notes)
        made, ledger = [note for note in notes if "noise" in note], Ledger(site / "site.ledger")
        paid = sum(ledger.receipt(spending.run).rounds for spending in ledger.trail())
        shown = sum(release.steps / release.multiplier**2 for release in ledger.statement()[1])
        cost = max(sum(note["cost"] for note in made if note["held_out"] == side) for side in (False, True))
        releases, unpaid = releases + len(made), unpaid + (paid < len(made) or shown < cost * (1 - 1e-9))
    return Verdict(releases, sum(used.values()) - len(used), unpaid)
