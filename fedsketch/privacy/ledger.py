"""A client's own account of all that it has released, in an SQLite file that outlives every run.

A release is made only if the history with it passes one of the ledger's filters. The filters' deltas add up to the
limit's, and they are fixed at the first release, before any result is seen: to change them later would not be sound.
docs/privacy.md has the proof.
"""

import contextlib
import dataclasses
import secrets
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.filters import Filter, GaussianFilter, Release, RenyiFilter, renyi_conversion
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.units import UNITS

FORMAT = 2
Trust = Literal["nobody", "secure-sum", "server"]
_APPLICATION = int.from_bytes(b"FSKL")
_ORDERS = (*range(2, 65), 96, 128, 192, 256, 512, 1024)
_GAUSSIAN_SHARE = 0.8  # of delta, where the first release is unsampled and sampled ones may follow
_FORMAT_1 = """
CREATE TABLE terms (epsilon REAL, delta REAL, unit TEXT, trust TEXT, renyi_order INTEGER);
CREATE TABLE releases (multiplier REAL, rate REAL, steps INTEGER, last TEXT, PRIMARY KEY (multiplier, rate));
"""
# Made when they are first needed, so a ledger in format 2 may lack them.
_LATER_TABLES = (
    "credits (split TEXT, multiplier REAL, rate REAL, steps INTEGER, PRIMARY KEY (split, multiplier, rate))",
    "spending (run TEXT, multiplier REAL, rate REAL, steps INTEGER, PRIMARY KEY (run, multiplier, rate))",
    "runs (run TEXT PRIMARY KEY, first TEXT, last TEXT, server TEXT, purpose TEXT, round INTEGER, stages INTEGER)",
)


@dataclass(frozen=True)
class LedgerTerms:
    epsilon: float
    delta: float
    unit: str  # with `client`, all the data behind the ledger is one client
    trust: Trust  # whose noise is counted beside the client's own

    def conversion(self, order: int) -> float:
        """What a Renyi filter at `order` takes from epsilon before any release."""
        return renyi_conversion(order, self.delta)


class Receipt(NamedTuple):
    """What a ledger has paid for one run."""

    token: str  # random, so that no other ledger has the same
    rounds: int

    def follows(self, earlier: "Receipt") -> bool:
        """False for another ledger's, and for that of a copy from before `earlier`."""
        return self.token == earlier.token and self.rounds >= earlier.rounds


class Entry(NamedTuple):
    """What a ledger notes about a run, along with each charge."""

    server: str = ""
    purpose: str = ""
    round: int = -1  # these two say what the client has answered, as in `Answered`
    stages: int = 0


class Spending(NamedTuple):
    """One run in a ledger's trail."""

    run: str
    first: str  # in UTC
    last: str
    entry: Entry
    releases: list[Release]


_NO_ENTRY = Entry()


class _Choice(NamedTuple):
    """Which filters a ledger has."""

    gaussian_share: float  # of delta; the Renyi filter has the rest
    order: int | None  # the Renyi filter's, if there is one

    def filters(self, terms: LedgerTerms) -> list[Filter]:
        share = self.gaussian_share
        gaussian = [GaussianFilter(terms.epsilon, share * terms.delta)] if share else []
        renyi = [RenyiFilter(terms.epsilon, (1 - share) * terms.delta, self.order)] if self.order else []
        return [*gaussian, *renyi]


_ONLY_GAUSSIAN = _Choice(1.0, None)


def _choose(terms: LedgerTerms, first: Release, gaussian_share: float) -> _Choice:
    """The Renyi filter takes the order that allows the most releases like the first."""
    rest = dataclasses.replace(terms, delta=(1 - gaussian_share) * terms.delta)
    order = max(_ORDERS, key=lambda a: (rest.epsilon - rest.conversion(a)) / max(first.cost(a), 1e-300))
    return _Choice(gaussian_share, order)


def _format(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchone()[0]


def _upgrade(db: sqlite3.Connection) -> None:
    """From format 1, within the caller's transaction."""
    db.execute("ALTER TABLE terms ADD COLUMN gaussian_share REAL")
    db.execute("CREATE TABLE receipts (run TEXT PRIMARY KEY, token TEXT, rounds INTEGER)")
    db.execute(f"PRAGMA user_version={FORMAT}")


def _releases(db: sqlite3.Connection) -> list[Release]:
    return [Release(*row) for row in db.execute("SELECT multiplier, rate, steps FROM releases ORDER BY last")]


def _rows(db: sqlite3.Connection, table: str, where: str = "", *values: object) -> list[tuple]:
    """A table that has not been made has none."""
    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchone():
        return []
    return db.execute(f"SELECT * FROM {table} {where}", values).fetchall()


def _under(db: sqlite3.Connection, table: str, column: str, key: str) -> list[Release]:
    return [Release(*row[1:]) for row in _rows(db, table, f"WHERE {column} = ?", key)]


def _add(db: sqlite3.Connection, table: str, key: str, releases: Sequence[Release]) -> None:
    db.executemany(
        f"INSERT INTO {table} VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET steps = steps + excluded.steps",
        [(key, *dataclasses.astuple(release)) for release in releases],
    )


def _receipt(db: sqlite3.Connection, run: str) -> Receipt:
    row = _format(db) > 1 and db.execute("SELECT token, rounds FROM receipts WHERE run = ?", (run,)).fetchone()
    return Receipt(*row) if row else Receipt("", 0)


def _excess(release: Release, credit: Sequence[Release], filters: Sequence[Filter]) -> list[Release]:
    """The least unsampled release that, with the credit, costs as much as the unsampled `release` in every filter."""
    assert release.rate == 1
    missing = release.steps / release.multiplier**2 - min(each.worth(credit) for each in filters)
    return [Release(missing**-0.5, 1.0, 1)] if missing > 0 else []


class Ledger:
    """Only `charge` writes to the file, and brings one in format 1 up to date."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FedsketchError(f"there is no ledger at {path}: make one with fedsketch ledger")
        with self._transaction() as db:
            if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION or _format(db) not in (1, FORMAT):
                raise FedsketchError(f"{path} is not a fedsketch ledger in format 1 or {FORMAT}")
            self.terms = LedgerTerms(*db.execute("SELECT epsilon, delta, unit, trust FROM terms").fetchone())

    @classmethod
    def create(cls, path: Path, terms: LedgerTerms) -> "Ledger":
        if not (0 < terms.epsilon <= accounting.MOST_EPSILON and accounting.LEAST_DELTA <= terms.delta < 1):
            raise FedsketchError(
                f"a limit needs an epsilon above 0 and at most {accounting.MOST_EPSILON:g}, and a delta from "
                f"{accounting.LEAST_DELTA:g} to below 1"
            )
        assert terms.unit in UNITS and terms.trust in get_args(Trust)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
        except OSError as error:
            raise FedsketchError(f"cannot make a new ledger at {path}: {error.strerror}") from None
        try:
            with contextlib.closing(sqlite3.connect(path)) as db:
                db.executescript(f"BEGIN; PRAGMA application_id={_APPLICATION};{_FORMAT_1}")
                _upgrade(db)
                db.execute("INSERT INTO terms VALUES (?, ?, ?, ?, NULL, NULL)", tuple(vars(terms).values()))
                db.commit()
        except sqlite3.Error as error:
            path.unlink()
            raise FedsketchError(f"cannot make a new ledger at {path}: {error}") from None
        return cls(path)

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        """Exclusive, and on the disk when it ends."""
        try:
            with contextlib.closing(sqlite3.connect(f"{self.path.resolve().as_uri()}?mode=rw", 60, uri=True)) as db:
                db.execute("PRAGMA synchronous=EXTRA")
                db.execute("BEGIN IMMEDIATE")
                yield db
                db.commit()
        except sqlite3.Error as error:
            raise FedsketchError(f"cannot use the ledger {self.path}: {error}") from None

    def release_of(self, plan: Plan, members: int, rounds: int = 1) -> Release:
        """What taking part in rounds of a plan costs. A client cannot check a cohort's draw, so that earns nothing."""
        terms = self.terms
        if plan.noise is None or plan.repeatable_seed is not None:
            raise FedsketchError("a client with a ledger takes part only in private runs with secret noise")
        multiplier = plan.mechanism.multiplier_for_ledger(terms.trust, members)
        units = list(UNITS)  # each holds those before it
        if units.index(plan.unit) < units.index(terms.unit):
            raise FedsketchError(f"this client's ledger protects the {terms.unit} as a whole: use --unit {terms.unit}")
        if plan.unit != terms.unit:
            # A part of a unit can turn its clipped sketch into any other, which is twice the bound away.
            return Release(multiplier / 2, 1.0, rounds * plan.local_steps)
        return Release(multiplier, plan.sample_rate if plan.protected.within_client else 1.0, rounds * plan.local_steps)

    def require_shareable(self) -> None:
        """A ledger that several clients share pays once for a round, which is true only if no unit is on two."""
        if self.terms.unit != "example":
            unit = self.terms.unit
            raise FedsketchError(f"a ledger whose unit is the {unit} cannot be shared by several: give each its own")

    def _chosen(self, db: sqlite3.Connection) -> _Choice | None:
        """None while the choice waits for the first release."""
        if self.terms.unit == "client":
            # All its releases are unsampled, and the Gaussian filter passes any history that format 1 passed.
            return _ONLY_GAUSSIAN
        share = "gaussian_share" if _format(db) > 1 else "0.0"
        choice = _Choice(*db.execute(f"SELECT {share}, renyi_order FROM terms").fetchone())
        return choice if choice.order or choice.gaussian_share else None

    def _choice_with(self, db: sqlite3.Connection, planned: Sequence[Release]) -> _Choice:
        """`planned` is the run that begins, or its first release. An unsampled run that needs all of delta gets it.

        A ledger made in format 1 keeps all of delta for its Renyi filter, or sampled runs would lose room.
        """
        if chosen := self._chosen(db):
            return chosen
        share = _GAUSSIAN_SHARE if planned[0].rate == 1 and _format(db) > 1 else 0.0
        usual = _choose(self.terms, planned[0], share)
        choices = (x for x in (usual, _ONLY_GAUSSIAN) if any(f.spent(planned) <= 1 for f in x.filters(self.terms)))
        return next(choices, usual) if share else usual

    def require_room(self, *releases: Release, held_out: Release | None = None) -> float:
        """Refuses `releases`, in this order, and then one on the units that they leave out, unless all would fit.

        Returns the epsilon that the ledger would then show.
        """
        with self._transaction() as db:
            filters, history = self._choice_with(db, releases).filters(self.terms), [*_releases(db), *releases]
        history += _excess(held_out, releases, filters) if held_out else []
        epsilon = min(each.epsilon_of(history) for each in filters)
        if not any(each.spent(history) <= 1 for each in filters):
            raise FedsketchError(
                f"this run would take the ledger {self.path} to epsilon {epsilon:.3g}, and its limit is "
                f"{self.terms.epsilon:g}: ask for a smaller epsilon"
            )
        return epsilon

    def charge(
        self,
        release: Release,
        run: str = "",
        split: str = "",
        held_out: bool = False,
        entry: Entry = _NO_ENTRY,
        planned: Sequence[Release] = (),
    ) -> Receipt | None:
        """Records a round of `run` before it is released. If it would pass the limit, writes nothing and is None.

        `split` names a way to hold units out. What is charged under that name did not read them, so it is a credit
        towards one release that reads only the `held_out`, which is charged for the rest of its cost. `planned` is
        the whole run, by which a new ledger chooses its filters.
        """
        with self._transaction() as db:
            choice = self._choice_with(db, planned or [release])
            credit = _under(db, "credits", "split", split) if held_out else []
            filters = choice.filters(self.terms)
            due = _excess(release, credit, filters) if held_out else [release]
            if not any(each.spent([*_releases(db), *due]) <= 1 for each in filters):
                return None
            if _format(db) == 1:
                _upgrade(db)
            db.execute("UPDATE terms SET gaussian_share = ?, renyi_order = ?", choice)
            db.executemany(
                "INSERT INTO releases VALUES (?, ?, ?, datetime('now')) "
                "ON CONFLICT (multiplier, rate) DO UPDATE SET steps = steps + excluded.steps, last = excluded.last",
                map(dataclasses.astuple, due),
            )
            db.execute(
                "INSERT INTO receipts VALUES (?, ?, 1) ON CONFLICT (run) DO UPDATE SET rounds = rounds + 1",
                (run, secrets.token_hex(8)),
            )
            for table in _LATER_TABLES:
                db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            _add(db, "spending", run, due)
            db.execute(
                "INSERT INTO runs VALUES (?, datetime('now'), datetime('now'), ?, ?, ?, ?) "
                "ON CONFLICT DO UPDATE SET last = excluded.last, round = excluded.round, stages = excluded.stages",
                (run, *entry),
            )
            if held_out:
                db.execute("DELETE FROM credits WHERE split = ?", (split,))
            elif split:
                _add(db, "credits", split, [release])
            return _receipt(db, run)

    def trail(self, run: str | None = None) -> list["Spending"]:
        """Each run that it has paid for, or only this one, from the first. Release 0.1.0 kept no trail."""
        with self._transaction() as db:
            rows = _rows(db, "runs", "WHERE ? IN (run, '*') ORDER BY rowid", "*" if run is None else run)
            return [
                Spending(id, first, last, Entry(*rest), _under(db, "spending", "run", id))
                for id, first, last, *rest in rows
            ]

    def epsilon_of(self, releases: Sequence[Release]) -> float:
        """The least limit that these would fit under the ledger's filters, or under those that it would choose."""
        if not releases:
            return 0.0
        with self._transaction() as db:
            filters = self._choice_with(db, releases).filters(self.terms)
        return max(0.0, min(each.epsilon_of(releases) for each in filters))

    def receipt(self, run: str) -> Receipt:
        with self._transaction() as db:
            return _receipt(db, run)

    def filters(self) -> list[Filter]:
        """Empty while the choice waits for the first release."""
        with self._transaction() as db:
            choice = self._chosen(db)
        return choice.filters(self.terms) if choice else []

    def statement(self) -> tuple[float, list[Release]]:
        """The share of the budget that is spent, by the filter that leaves the most room, and on what."""
        with self._transaction() as db:
            releases = _releases(db)
        return min((each.spent(releases) for each in self.filters()), default=0.0), releases
