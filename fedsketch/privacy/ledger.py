"""A client's own account of all that it has released, in an SQLite file that outlives every run.

Servers choose each run's noise after seeing the earlier ones, which privacy loss distributions do not allow. So the
ledger is a Renyi filter (Feldman and Zrnic 2021): at one order, fixed before the first release, the costs of the
releases add up, and none is made that would pass the budget which converts to the operator's (epsilon, delta).
"""

import contextlib
import functools
import math
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import dp_accounting

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.traits import Unit

FORMAT = 1
Trust = Literal["nobody", "secure-sum", "server"]
_APPLICATION = int.from_bytes(b"FSKL")
_ORDERS = (*range(2, 65), 96, 128, 192, 256, 512, 1024)
_TABLES = """
CREATE TABLE terms (epsilon REAL, delta REAL, unit TEXT, trust TEXT, renyi_order INTEGER);
CREATE TABLE releases (multiplier REAL, rate REAL, steps INTEGER, last TEXT, PRIMARY KEY (multiplier, rate));
"""


@dataclass(frozen=True)
class Terms:
    epsilon: float
    delta: float
    unit: Unit  # with `client`, all the data behind the ledger is one client
    trust: Trust  # whose noise is counted beside the client's own

    def conversion(self, order: int) -> float:
        """What turns a Renyi divergence into an epsilon (Canonne, Kamath and Steinke 2020, Proposition 12)."""
        return math.log1p(-1 / order) - math.log(self.delta * order) / (order - 1)


@dataclass(frozen=True)
class Release:
    """Steps of the Poisson-sampled Gaussian mechanism."""

    multiplier: float
    rate: float
    steps: int

    def cost(self, order: int) -> float:
        return self.steps * _divergence(self.multiplier, self.rate, order)


@functools.lru_cache(maxsize=1024)
def _divergence(multiplier: float, rate: float, order: int) -> float:
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(multiplier))
    return float(dp_accounting.rdp.RdpAccountant([order]).compose(event).rdp[0])


class Ledger:
    def __init__(self, path: Path) -> None:
        self.path = path
        if not path.is_file():
            raise FedsketchError(f"there is no ledger at {path}: make one with fedsketch ledger")
        with self._transaction() as db:
            marks = [db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")]
            if marks != [_APPLICATION, FORMAT]:
                raise FedsketchError(f"{path} is not a fedsketch ledger in format {FORMAT}")
            self.terms = Terms(*db.execute("SELECT epsilon, delta, unit, trust FROM terms").fetchone())

    @classmethod
    def create(cls, path: Path, terms: Terms) -> "Ledger":
        if not (0 < terms.epsilon <= accounting.MOST_EPSILON and accounting.LEAST_DELTA <= terms.delta < 1):
            raise FedsketchError(
                f"a limit needs an epsilon above 0 and at most {accounting.MOST_EPSILON:g}, and a delta from "
                f"{accounting.LEAST_DELTA:g} to below 1"
            )
        assert terms.unit in get_args(Unit) and terms.trust in get_args(Trust)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(exist_ok=False)
        except OSError as error:
            raise FedsketchError(f"cannot make a new ledger at {path}: {error.strerror}") from None
        try:
            with contextlib.closing(sqlite3.connect(path)) as db:
                db.executescript(f"BEGIN; PRAGMA application_id={_APPLICATION}; PRAGMA user_version={FORMAT};{_TABLES}")
                db.execute("INSERT INTO terms VALUES (?, ?, ?, ?, NULL)", tuple(vars(terms).values()))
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
        if plan.noise == "server" and terms.trust != "server":
            raise FedsketchError("this client's ledger does not trust the server: use --noise worker or shared")
        if (plan.unit, terms.unit) == ("example", "client"):
            raise FedsketchError("this client's ledger protects the client as a whole: use --unit client")
        alone = plan.noise == "shared" and terms.trust == "nobody"
        multiplier = plan.own_multiplier(members) if alone else plan.noise_multiplier
        if plan.unit == "example":
            return Release(multiplier, plan.sample_rate, rounds * plan.local_steps)
        # One example can turn a client's clipped table into any other, which is twice the bound away.
        return Release(multiplier / 2 if terms.unit == "example" else multiplier, 1.0, rounds)

    def _state(self, db: sqlite3.Connection) -> tuple[int | None, list[Release]]:
        releases = [Release(*row) for row in db.execute("SELECT multiplier, rate, steps FROM releases ORDER BY last")]
        return db.execute("SELECT renyi_order FROM terms").fetchone()[0], releases

    def _after(self, db: sqlite3.Connection, new: Release) -> tuple[int, float]:
        """The order, and the epsilon with a new release. The first takes the order that allows the most like it."""
        (order, releases), terms = self._state(db), self.terms
        order = order or max(_ORDERS, key=lambda a: (terms.epsilon - terms.conversion(a)) / max(new.cost(a), 1e-300))
        return order, terms.conversion(order) + math.fsum(release.cost(order) for release in (*releases, new))

    def require_room(self, release: Release) -> None:
        with self._transaction() as db:
            _, epsilon = self._after(db, release)
        if not epsilon <= self.terms.epsilon:
            raise FedsketchError(
                f"this run would take a client's ledger to epsilon {epsilon:.3g}, and its limit is "
                f"{self.terms.epsilon:g}: ask for a smaller epsilon"
            )

    def charge(self, release: Release) -> bool:
        """Records a release before it is made. If it would pass the limit, records nothing and returns False."""
        with self._transaction() as db:
            order, epsilon = self._after(db, release)
            if not epsilon <= self.terms.epsilon:
                return False
            db.execute("UPDATE terms SET renyi_order = ?", (order,))
            db.execute(
                "INSERT INTO releases VALUES (?, ?, ?, datetime('now')) "
                "ON CONFLICT (multiplier, rate) DO UPDATE SET steps = steps + excluded.steps, last = excluded.last",
                (release.multiplier, release.rate, release.steps),
            )
        return True

    def statement(self) -> tuple[float, list[Release]]:
        """The share of the budget that is spent, and on what."""
        with self._transaction() as db:
            order, releases = self._state(db)
        if order is None:
            return 0.0, []
        budget = self.terms.epsilon - self.terms.conversion(order)
        return math.fsum(release.cost(order) for release in releases) / budget, releases
