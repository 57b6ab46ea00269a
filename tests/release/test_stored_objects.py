"""The release's ledgers, sketches and optimizer state open with all that they held."""

import pickle

import pytest
import torch

from fedsketch import FedsketchError
from fedsketch.sketch import CSVec, TopHCS
from tests.release import RECORDED, programs, runs
from tests.release.commands import attempt, output_of
from tests.release.comparing import differences

OBJECTS = RECORDED / "objects"


@pytest.mark.parametrize("name", runs.LEDGERS)
def test_a_ledger_keeps_its_terms_and_what_it_has_spent(name, copy_of, expected):
    ledger, released = f"ledgers/{name}.ledger", expected["ledgers"][name]
    copy_of(ledger)
    today = runs.statement_of(ledger)
    assert (today["terms"], today["releases"]) == (released["terms"], released["releases"])
    # Unsampled releases have an exact account, which is up to a fifth tighter than the release's.
    least = 0.8 if all(rate == 1 for *_, rate in released["releases"]) else 1
    assert least * released["spent"] <= today["spent"] <= released["spent"]


@pytest.mark.parametrize("name", runs.LEDGERS)
def test_a_ledger_pays_for_two_runs_in_all_and_refuses_a_third(name, copy_of):
    ledger, (_, settings) = f"ledgers/{name}.ledger", runs.LEDGERS[name]
    copy_of(ledger)
    for number in range(2 if name == "unused" else 1):
        output_of("run", ledger=ledger, out=f"run{number}", **settings)
    paid = runs.statement_of(ledger)
    assert [steps for steps, *_ in paid["releases"]] == [2 * runs.ROUNDS]
    refused = attempt("run", ledger=ledger, out="third", **settings)
    assert refused.status == 2 and "ledger" in refused.errors
    assert runs.statement_of(ledger) == paid


def test_saved_sketches_keep_their_cells_and_their_hash(expected):
    with torch.serialization.safe_globals([CSVec, TopHCS]):
        stored = torch.load(OBJECTS / "sketches.pt", weights_only=True)
    assert differences(programs.use_sketches(stored), expected["objects"]["sketches"]) == []


def test_pickled_sketches_do_too(expected):
    stored = pickle.loads((OBJECTS / "sketches.pickle").read_bytes())
    assert differences(programs.use_sketches(stored), expected["objects"]["sketches"]) == []


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_private_optimizer_goes_on_from_its_count_and_stops_at_its_plan(when, expected):
    (halfway, end), released = expected["objects"]["epochs"], torch.load(OBJECTS / "optimizer.pt")
    private, optimizer = programs.private_training(**{when: torch.load(OBJECTS / "optimizer.pt")})
    assert (private.steps, private.epsilon()) == (3, pytest.approx(halfway["epsilon"], rel=1e-3))
    torch.testing.assert_close(optimizer.state_dict()["state"], released["state"])
    assert differences(programs.one_epoch(private, optimizer), end, 1e-3) == []
    with pytest.raises(FedsketchError, match="planned steps"):
        programs.one_epoch(private, optimizer)
