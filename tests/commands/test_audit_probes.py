"""The audit's probes pass on the product, and each fails when the fault that it is for is planted."""

import pytest
import torch

from fedsketch.clipping import checks
from fedsketch.commands.audit.neighbours import probes
from fedsketch.commands.audit.own_loop import padding_probe
from fedsketch.distributed.collation import Collated, Collator
from fedsketch.privacy.ledger import Ledger
from fedsketch.queries import updates
from fedsketch.queries.local_training import groups, training
from fedsketch.settings import parse
from tests.wiring import use_the_ordinary_clipper


def probed(has_ledger=False, **values):
    return {probe.name: probe for probe in probes(parse({"device": "cpu", **values}), has_ledger)}


@pytest.mark.parametrize("noise", ["server", "worker", "shared"])
@pytest.mark.parametrize("unit", ["example", "client"])
def test_the_product_passes_and_a_unit_uses_its_whole_bound(unit, noise):
    found = probed(unit=unit, noise=noise)
    assert not any(probe.failed for probe in found.values())
    assert found["ordinary weights" if noise == "server" else "weights that cancel"].moved == pytest.approx(1, abs=1e-3)


@pytest.fixture
def passes_by_the_data(monkeypatch):
    use_the_ordinary_clipper(monkeypatch)


@pytest.mark.filterwarnings("ignore")
def test_a_check_on_private_rows_is_exposed(passes_by_the_data):
    found = probed(has_ledger=True, noise="server")
    assert found["weights that cancel"].differed and found["an example that fails"].differed


@pytest.mark.filterwarnings("ignore")
def test_passes_whose_size_follows_the_data_are_exposed(passes_by_the_data, monkeypatch):
    monkeypatch.setattr(checks, "refuse_mixed_losses", lambda *_: None)
    probe = probed(noise="worker")["weights that cancel"]
    assert probe.moved > 1.1 and probe.failed and not probe.differed


def test_a_denormal_scale_is_exposed(monkeypatch):
    monkeypatch.setattr(updates, "as_scale", lambda exact, dtype: exact.to(torch.float32))
    assert probed(unit="client", noise="worker")["weights that cancel"].failed


def test_clients_whose_passes_follow_each_other_are_exposed(monkeypatch):
    class RoundingBySize(groups.FreeGroups):
        """Some processors happen to round these small groups alike, so the last bits are made to differ."""

        def train(self, key, clients, lr):
            return super().train(key, clients, lr * (1 + len(clients) * 2**-23))

    monkeypatch.setattr(training, "FixedGroups", lambda *arguments: RoundingBySize(*arguments[:-1]))
    assert probed(unit="client", noise="server")["clients that share a node"].moved > 1.1


def test_a_round_that_is_not_charged_is_exposed(monkeypatch):
    monkeypatch.setattr(Ledger, "charge", lambda *_: ("token", 1))
    assert probed(unit="client", noise="worker")["weights that cancel"].unpaid


def test_padding_to_the_longest_is_exposed(monkeypatch):
    assert not padding_probe().failed
    monkeypatch.setattr(Collator, "_one_by_one", lambda self, indices: Collated(self._collate(self._load(indices))))
    assert padding_probe().moved > 20
