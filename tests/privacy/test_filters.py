"""The ledger's filters, against exact arithmetic and against a server that chooses after seeing results."""

import contextlib
import math
import sqlite3

import mpmath
import numpy as np
import pytest
from scipy.stats import norm

from fedsketch import FedsketchError
from fedsketch.privacy import ledger as ledgers
from fedsketch.privacy.filters import GaussianFilter, Release, RenyiFilter
from fedsketch.privacy.gaussian import gaussian_delta, gaussian_epsilon, largest_mu
from fedsketch.privacy.ledger import Ledger, LedgerTerms

DELTA = 1e-5


def exact_delta(mu, epsilon):
    with mpmath.workdps(60):
        mu, epsilon = mpmath.mpf(mu), mpmath.mpf(epsilon)
        return mpmath.ncdf(mu / 2 - epsilon / mu) - mpmath.exp(epsilon) * mpmath.ncdf(-mu / 2 - epsilon / mu)


def fits(ledger, release):
    try:
        ledger.require_room(release)
    except FedsketchError:
        return False
    return True


def room(ledger, multiplier, rate):
    steps = 0
    for power in reversed(range(22)):
        steps += 2**power * fits(ledger, Release(multiplier, rate, steps + 2**power))
    return steps


def renyi_room(terms, multiplier, rate, order=None, history=()):
    """The steps that a Renyi filter with all of delta has left, at its order or at the best one."""

    def left(a):
        budget = terms.epsilon - math.log(1 - 1 / a) + math.log(terms.delta * a) / (a - 1)
        return (budget - sum(each.cost(a) for each in history)) / Release(multiplier, rate, 1).cost(a)

    return math.floor(max(map(left, [order] if order else ledgers._ORDERS)))


def in_format_1(path, terms, order, releases):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        db.executescript(
            f"PRAGMA application_id={int.from_bytes(b'FSKL')}; PRAGMA user_version=1;"
            "CREATE TABLE terms (epsilon REAL, delta REAL, unit TEXT, trust TEXT, renyi_order INTEGER);"
            "CREATE TABLE releases (multiplier REAL, rate REAL, steps INTEGER, last TEXT,"
            " PRIMARY KEY (multiplier, rate));"
        )
        db.execute("INSERT INTO terms VALUES (?, ?, ?, ?, ?)", (*vars(terms).values(), order))
        db.executemany("INSERT INTO releases VALUES (?, ?, ?, '2001')", [tuple(vars(x).values()) for x in releases])
    return Ledger(path)


@pytest.mark.parametrize("epsilon", [1e-4, 0.1, 1, 8, 500])
@pytest.mark.parametrize("delta", [1e-10, 1e-5, 0.3])
def test_the_closed_form_errs_only_on_the_safe_side(epsilon, delta):
    mu = largest_mu(epsilon, delta)
    assert exact_delta(mu, epsilon) <= delta < exact_delta(mu * (1 + 1e-6), epsilon)
    assert exact_delta(mu, epsilon) <= gaussian_delta(np.array([mu]), epsilon)[0]
    assert gaussian_epsilon(mu, delta) == pytest.approx(epsilon, rel=1e-6)


def test_gaussians_too_close_to_tell_apart_have_epsilon_zero():
    assert gaussian_epsilon(0, DELTA) == gaussian_epsilon(-1, DELTA) == gaussian_epsilon(1e-5, DELTA) == 0


@pytest.mark.parametrize(
    ("unit", "share", "epsilon", "gain"),
    [("client", 1, 1, 1.176), ("client", 1, 8, 1.13), ("example", 0.8, 1, 1.145), ("example", 0.8, 8, 1.11)],
)
def test_unsampled_rounds_fit_to_the_last_one(tmp_path, unit, share, epsilon, gain):
    ledger = Ledger.create(tmp_path / "a", LedgerTerms(epsilon, DELTA, unit, "nobody"))
    assert ledger.charge(Release(200, 1.0, 1))
    steps = 1 + room(ledger, 200, 1.0)
    assert exact_delta(steps**0.5 / 200, epsilon) <= share * DELTA < exact_delta((steps + 1) ** 0.5 / 200, epsilon)
    assert steps / renyi_room(ledger.terms, 200, 1.0) == pytest.approx(gain, abs=0.002)
    assert ledger.charge(Release(200, 1.0, steps - 5)) and ledger.charge(Release(100, 1.0, 1))
    assert not ledger.charge(Release(200, 1.0, 1)) and not ledger.charge(Release(1000, 0.01, 1))
    assert 0.999 < ledger.statement()[0] <= 1


def test_a_first_run_that_needs_all_of_delta_gets_it_and_leaves_none_for_sampled_runs(tmp_path):
    ledger = Ledger.create(tmp_path / "a", LedgerTerms(1, DELTA, "example", "nobody"))
    steps = room(ledger, 200, 1.0)
    assert exact_delta(steps**0.5 / 200, 1) <= DELTA < exact_delta((steps + 1) ** 0.5 / 200, 1)
    assert ledger.charge(Release(200, 1.0, 1), planned=[Release(200, 1.0, steps)])
    assert not ledger.charge(Release(1000, 0.01, 1))
    assert ledger.charge(Release(200, 1.0, steps - 1)) and not ledger.charge(Release(200, 1.0, 1))


def test_the_first_release_fixes_the_filters(tmp_path):
    terms = LedgerTerms(3, DELTA, "example", "nobody")
    sampled, unsampled = (Ledger.create(tmp_path / name, terms) for name in "ab")
    assert not sampled.charge(Release(0.1, 1.0, 1)) and sampled.filters() == []
    assert sampled.charge(Release(2, 0.01, 1)) and sampled.charge(Release(1000, 1.0, 1))
    assert unsampled.charge(Release(1000, 1.0, 1)) and unsampled.charge(Release(2, 0.01, 1))
    (only,), both = sampled.filters(), unsampled.filters()
    assert isinstance(only, RenyiFilter) and only.delta == DELTA
    assert [type(each) for each in both] == [GaussianFilter, RenyiFilter]
    assert sum(each.delta for each in both) == pytest.approx(DELTA, rel=1e-15)
    assert 0.85 < room(unsampled, 2, 0.01) / room(sampled, 2, 0.01) < 0.9


def delta_of_the_best_server(ledger):
    """It spends most of a Renyi budget unsampled, sees the privacy loss, and then asks for its best last release."""
    epsilon = ledger.terms.epsilon
    mu = 0.83 * largest_mu(epsilon, DELTA)
    assert ledger.charge(Release(1 / mu, 1.0, 1))
    z = np.linspace(-12, 12, 4001)
    left, deltas = epsilon - (mu**2 / 2 + mu * z), []
    for rate in (1.0, 0.1, 0.01, 1e-3, 1e-4, 1e-5):
        low, high = 0.05, 1000
        if not fits(ledger, Release(high, rate, 1)):
            continue
        for _ in range(32):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if fits(ledger, Release(middle, rate, 1)) else (middle, high)
        ratio = 1 + np.expm1(left) / rate  # that the unsampled release must pass
        cut = np.log(np.maximum(ratio, 1e-300)) * high + 0.5 / high
        deltas.append(np.where(ratio > 0, rate * (norm.sf(cut - 1 / high) - ratio * norm.sf(cut)), -np.expm1(left)))
    return np.max(deltas, 0) @ norm.pdf(z) * (z[1] - z[0]), len(deltas)


def test_a_server_that_chooses_its_filter_late_stays_within_delta(tmp_path, monkeypatch):
    terms = LedgerTerms(8, DELTA, "example", "nobody")
    delta, options = delta_of_the_best_server(Ledger.create(tmp_path / "a", terms))
    assert 0.8 * DELTA < delta <= DELTA and options == 6

    def all_of_delta_to_each(choice, terms):
        return [GaussianFilter(terms.epsilon, DELTA), RenyiFilter(terms.epsilon, DELTA, choice.order)]

    monkeypatch.setattr(ledgers._Choice, "filters", all_of_delta_to_each)
    assert delta_of_the_best_server(Ledger.create(tmp_path / "b", terms))[0] > 1.0003 * DELTA


@pytest.mark.parametrize(
    ("unit", "order", "history"),
    [
        ("example", None, []),
        ("example", 8, [Release(20, 1.0, 30)]),
        ("example", 7, [Release(2, 0.01, 500)]),
        ("client", 8, [Release(20, 1.0, 30)]),
        ("client", 16, [Release(20, 1.0, 1)]),
    ],
)
def test_a_ledger_in_format_1_keeps_its_history_and_its_room(tmp_path, unit, order, history):
    terms = LedgerTerms(3, DELTA, unit, "nobody")
    ledger = in_format_1(tmp_path / "a", terms, order, history)
    before = ledger.path.read_bytes()
    assert ledger.terms == terms and ledger.statement()[1] == history and ledger.receipt("run").rounds == 0
    assert not ledger.charge(Release(0.1, 1.0, 1)) and fits(ledger, Release(50, 1.0, 1))
    assert ledger.path.read_bytes() == before
    assert ledger.charge(Release(50, 1.0, 1), "run")
    ledger, history = Ledger(ledger.path), [*history, Release(50, 1.0, 1)]
    assert ledger.statement()[1] == history and ledger.receipt("run").rounds == 1
    if unit == "client":
        assert room(ledger, 50, 1.0) > 1.15 * renyi_room(terms, 50, 1.0, order, history) > 0
        return
    for multiplier, rate in ((50, 1.0), (2, 0.01)):
        assert room(ledger, multiplier, rate) == renyi_room(terms, multiplier, rate, order or 8, history) > 0


@pytest.mark.parametrize("epsilon", [0.01, 1, 500])
@pytest.mark.parametrize("delta", [1e-10, 1e-5, 0.9])
def test_the_gaussian_filter_passes_whatever_a_renyi_filter_did(epsilon, delta):
    terms = LedgerTerms(epsilon, delta, "client", "nobody")
    assert max((epsilon - terms.conversion(a)) / a for a in ledgers._ORDERS) < largest_mu(epsilon, delta) ** 2 / 2
