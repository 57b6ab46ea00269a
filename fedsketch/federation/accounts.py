"""Which ledger pays for which of a process's clients. The operator names them, and the server has no say.

The errors here are for the operator: they hold names, paths and limits, and must not reach a server elsewhere.
"""

import contextlib
import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fedsketch.errors import FedsketchError
from fedsketch.federation.notes import Notes
from fedsketch.privacy.answered import Answered
from fedsketch.privacy.filters import Release
from fedsketch.privacy.ledger import Entry, Ledger, Receipt
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT

_RECEIPTS = "receipts"


def ledgers_in(folder: Path) -> dict[str, Path]:
    """By the name of their client."""
    return {file.stem: file for file in folder.glob("*.ledger")}


def has_paid(path: Path, run: str, rounds: int) -> bool:
    """Whether the ledger at `path`, or one in that folder, has paid for so many rounds of a run."""
    files = ledgers_in(path).values() if path.is_dir() else [path]
    return any(Ledger(file).receipt(run).rounds >= rounds for file in files)


def another_ledger(path: Path) -> FedsketchError:
    return FedsketchError(
        f"{path} does not show the rounds that this run has spent, so it is another ledger or an older copy: "
        "give the one that paid for them"
    )


def require_unpaid(run: str, held: Sequence[int]) -> None:
    """For a process that has no ledger."""
    if Notes(_RECEIPTS).read(run, held):
        raise FedsketchError("a ledger has paid for this run so far: give it again")


class Accounts:
    """`path` is one ledger for all that the process holds, or a folder with NAME.ledger for each client.

    A copy of each client's latest receipt is kept apart from the ledgers, in the operator's state folder, so that it is
    still there when a ledger is replaced.
    """

    def __init__(
        self, path: Path, plan: Plan, held: Sequence[int], name_of: Callable[[int], str], split: str = ""
    ) -> None:
        """`split` names all that decides which units are held out, if any are."""
        self._plan, self._receipts, self._split = plan, Notes(_RECEIPTS), split
        self._open = functools.cache(Ledger)  # a node may be built for one round, which needs few of a folder's
        if path.is_dir():
            files = ledgers_in(path)
            if missing := [name for name in map(name_of, held) if name not in files]:
                raise FedsketchError(f"{path} holds no {missing[0]}.ledger: make it with fedsketch ledger")
            self._paths = {client: files[name_of(client)] for client in held}
        else:
            self._paths = dict.fromkeys(held, self._open(path).path)
        for file in (file for file, clients in Counter(self._paths.values()).items() if clients > 1):
            self._open(file).require_shareable()

    def _remaining(
        self, ledger: Ledger, round: int = 0, stages_begun: Collection[int] = ()
    ) -> tuple[list[Release], list[Release]]:
        """What the rest of the run costs, in its order: on the units that are trained on, and on the held-out ones."""
        plan, members = self._plan, self._plan.cohorts.largest
        rounds = int(round == 0) if plan.cohorts.partial else plan.rounds - round
        stages = {when: list[Release]() for when in (BEFORE, AFTER, HELD_OUT)}
        for index in (index for index in range(len(plan.stages)) if index not in stages_begun):
            stages[plan.stages[index].when].append(ledger.release_of(plan.for_stage(index), members))
        training = ledger.release_of(plan, members, rounds)
        return [*stages[BEFORE], *[training] * (rounds > 0), *stages[AFTER]], stages[HELD_OUT]

    def require_room(self, round: int, stages_begun: Collection[int] = ()) -> float:
        """Refuses a run whose remaining rounds do not fit. Returns the most epsilon that a ledger would then show.

        A sampled client needs room for one turn when the run begins. It then takes its turns while they fit. So does
        one in a cycle, but a new run is refused if none of these ledgers would last to its end.
        """
        plan = self._plan
        members = plan.cohorts.largest
        ledgers = list(map(self._open, dict.fromkeys(self._paths.values())))
        epsilon = 0.0
        for ledger in ledgers:
            releases, evaluations = self._remaining(ledger, round, stages_begun)
            if releases:
                # A resumed run has credit that is not counted here, so its evaluation waits for its turn.
                held_out = next(iter(evaluations), None) if not (round or stages_begun) else None
                epsilon = max(epsilon, ledger.require_room(*releases, held_out=held_out))
        if plan.cycle and round == 0 and (turns := plan.rounds // plan.cycle):
            for ledger in ledgers[:-1]:
                with contextlib.suppress(FedsketchError):
                    return ledger.require_room(ledger.release_of(plan, members, turns))
            return ledgers[-1].require_room(ledgers[-1].release_of(plan, members, turns))
        return epsilon

    def after_all_turns(self) -> float:
        """The most epsilon that a ledger may show, if its client is in every cohort that the plan allows."""
        plan, epsilons = self._plan, []
        for ledger in map(self._open, set(self._paths.values())):
            turns = ledger.release_of(plan, plan.cohorts.largest, plan.cohorts.most_turns(plan.rounds))
            epsilons.append(min(ledger.epsilon_of([*ledger.statement()[1], turns]), ledger.terms.epsilon))
        return max(epsilons)

    def require_same_ledgers(self, run: str) -> None:
        """Refuses to go on with a run if a client's ledger lacks a round that it has paid for."""
        receipt_of = functools.cache(lambda file: self._open(file).receipt(run))
        for client, note in self._receipts.read(run, self._paths).items():
            token, rounds = note.split()
            if not receipt_of(self._paths[client]).follows(Receipt(token, int(rounds))):
                raise another_ledger(self._paths[client])

    def charge(
        self, clients: Sequence[int], members: int, run: str = "", stage: int | None = None, entry: Entry | None = None
    ) -> list[int]:
        """Returns the clients that could pay for a round, or a stage.

        Clients hold different examples, so a ledger that they share pays once.
        """
        plan = self._plan if stage is None else self._plan.for_stage(stage)
        receipts, held_out = {}, stage is not None and self._plan.stages[stage].when == HELD_OUT
        for ledger in map(self._open, {self._paths[client] for client in clients}):
            release, planned = ledger.release_of(plan, members), self._remaining(ledger)[0]
            if receipt := ledger.charge(release, run, self._split, held_out, entry or Entry(), planned):
                receipts[ledger.path] = "{} {}".format(*receipt)
        paid = {client: receipts[self._paths[client]] for client in clients if self._paths[client] in receipts}
        self._receipts.write(run, paid)
        return list(paid)

    def answered(self, run: str) -> Answered:
        """What the ledgers show of a run, which outlasts this process."""
        entries = [x.entry for file in set(self._paths.values()) for x in self._open(file).trail(run)]
        stages = functools.reduce(operator.or_, (entry.stages for entry in entries), 0)
        return Answered(max((entry.round for entry in entries), default=-1), stages)

    def forget(self, run: str) -> None:
        """Drops the copies of a finished run's receipts."""
        self._receipts.forget(run)
