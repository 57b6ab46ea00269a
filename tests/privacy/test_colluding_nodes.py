"""Shared noise where a node holds several clients, and so knows several shares."""

import dataclasses
import itertools
import json
import math

import pytest
import torch
from safetensors.torch import load_file

from fedsketch import FedsketchError
from fedsketch.config.preparation import prepare
from fedsketch.engines import local
from fedsketch.engines.driver import drive
from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Done
from fedsketch.privacy import accounting
from fedsketch.privacy.ledger import Ledger, LedgerTerms
from fedsketch.privacy.plan import Plan
from fedsketch.settings import parse
from tests.gaussians import assert_deviation
from tests.wiring import (
    CPU,
    around_local_noise,
    federation_on,
    node_for,
    observed_totals,
    play,
    setup_for,
    start_with,
    toy_task,
    wide_task,
)

RUN = {"noise": "shared", "unit": "client", "method": "none", "rounds": 2, "noise_multiplier": 2, "device": "cpu"}


class Sites(LocalLink):
    """Nodes, whose `silent` clients send nothing in a secure sum."""

    def __init__(self, nodes, silent=()):
        super().__init__(nodes)
        self.silent = silent

    def poll(self):
        for node in list(self._letters):
            for reply in self.clients[node].answer(self._letters.pop(node)):
                if wire.kind_of(reply) != wire.Kind.SECURE or wire.decode(reply).client not in self.silent:
                    yield node, reply
            yield node, Done()


def sites(task, count, silent=(), own=lambda index: {}, **options):
    return Sites([node_for(index, count, own(index), task, **options) for index in range(count)], silent)


@pytest.mark.parametrize(("simulated", "shares"), [(False, 1), (True, 2 / 5)])
def test_a_real_node_that_takes_its_own_shares_away_is_left_with_all_the_noise(simulated, shares, monkeypatch):
    task, known = wide_task(8), []
    server, _ = federation_on(task, **RUN | {"rounds": 1, "repeatable_noise": True})

    def watched(add_noise, table, client, step):
        noisy = add_noise(table)
        known.append(table if client % 2 else noisy)
        return noisy

    around_local_noise(monkeypatch, watched)
    totals = observed_totals(server)
    play(server, sites(task, 2, silent={1, 3}, simulated=simulated))
    assert_deviation(totals[0][0]["table"] - sum(known), 2 * 0.1 * math.sqrt(shares))


@pytest.mark.parametrize("cohorts", [{}, {"sample_rate": 0.6}, {"cycle": 2}, {"cycle": 3}], ids=str)
@pytest.mark.parametrize(("nodes", "colluders"), [(2, 1), (3, 1), (4, 2), (3, 3), (9, 2), (20, 2)])
def test_whichever_nodes_collude_and_whoever_drops_out_the_secret_shares_add_up(cohorts, nodes, colluders):
    plan = Plan(1, 12, 1.0, "shared", 2.0, 1e-5, unit="client", clients=20, quorum=0.75, colluders=colluders)
    plan, left = dataclasses.replace(plan, nodes=nodes, **cohorts), []
    for cohort in map(plan.cohorts.members, range(plan.rounds)):
        for group in itertools.combinations(range(nodes), min(colluders, nodes - 1)):
            if (known := sum(client % nodes in group for client in cohort)) < len(cohort):
                left.append(
                    plan.mechanism.own_multiplier(len(cohort)) ** 2 * max(1, plan.min_clients(len(cohort)) - known)
                )
    assert min(left) >= 4 - 1e-9
    if math.gcd(nodes, plan.cycle or 1) == 1:  # else a cohort may lie on one node, and keeps a simulation's noise
        assert min(left) == pytest.approx(4)


def finish(out, link_for, **values):
    job = prepare(parse({**values, "out": out}), "local", toy_task(clients=8))
    drive(job, link_for(job))
    return json.loads((out / "summary.json").read_text())


def epsilon_with(shares):
    return pytest.approx(accounting.epsilon(2 * math.sqrt(shares), 1.0, 2, 1e-5))


@pytest.mark.parametrize(("trust", "charged"), [("secure-sum", 2), ("nobody", 2 / math.sqrt(2))])
def test_a_deployment_keeps_its_epsilon_and_its_ledgers_pay_for_the_noise_that_is_secret(tmp_path, trust, charged):
    ledgers = [Ledger.create(tmp_path / f"{i}.ledger", LedgerTerms(50, 1e-5, "example", trust)) for i in range(2)]
    link = sites(toy_task(clients=8), 2, own=lambda index: {"ledger": ledgers[index].path})
    summary = finish(tmp_path / "out", lambda _: link, **RUN | {"unit": "example"})
    assert summary["updates"] == 2 and "1 of the 2 nodes. A colluder is a node" in summary["privacy_statement"]
    assert summary["epsilon"] == accounting.epsilon(2, summary["sample_rate"], 2, 1e-5)
    assert [release.multiplier for x in ledgers for release in x.statement()[1]] == [pytest.approx(charged)] * 2


def test_a_simulation_gives_the_local_result_and_says_what_a_colluder_is(tmp_path):
    values = RUN | {"repeatable_noise": True}
    finish(tmp_path / "a", local.link_for, **values)
    finish(tmp_path / "b", lambda job: sites(job.task, 2, simulated=True), **values)
    summary = finish(tmp_path / "c", lambda job: sites(job.task, 2, simulated=True), **RUN)
    assert "A colluder is one client" in summary["privacy_statement"] and summary["epsilon"] == epsilon_with(1)
    torch.testing.assert_close(*(load_file(tmp_path / x / "model.safetensors") for x in "ab"), atol=1e-4, rtol=0)


def test_nodes_that_do_not_size_their_shares_raise_the_reported_epsilon(tmp_path):
    def link_for(job):
        return LocalLink([Clients(job.server.setup, job.task, range(p, 8, 2), CPU) for p in range(2)])

    assert finish(tmp_path / "a", link_for, **RUN)["epsilon"] == epsilon_with(2 / 5)
    with pytest.raises(FedsketchError, match="no guarantee against one of 2 nodes"):
        finish(tmp_path / "b", link_for, **RUN | {"noise_multiplier": 0.12})
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize(("counted_nodes", "shares"), [(True, 1), (False, 2 / 5)])
def test_a_run_that_began_with_shares_for_clients_resumes_on_real_nodes_with_a_true_figure(
    tmp_path, counted_nodes, shares
):
    job = prepare(parse({**RUN, "out": tmp_path, "stop_after": 1}), "local", toy_task(clients=8))
    job.server.adopt(setup_for(job.settings, dataclasses.replace(job.server.setup.plan, counts_nodes=counted_nodes)))
    drive(job, sites(job.task, 2, simulated=not counted_nodes))
    assert (b"counts_nodes" in (tmp_path / "journal").read_bytes()) == counted_nodes
    summary = finish(tmp_path, lambda job: sites(job.task, 2), resume=True)
    assert (summary["updates"], summary["epsilon"]) == (2, epsilon_with(shares))


def test_a_node_counts_the_nodes_itself_and_sums_with_none_that_count_otherwise(tmp_path):
    task = toy_task(clients=8)
    server, _ = federation_on(task, **RUN)
    claimed = json.loads(server.setup.text)
    claimed["plan"]["nodes"] = 8
    start = start_with(server, json.dumps(claimed))

    def mixed():
        return [node_for(p, 2, {}, task, simulated=bool(p)) for p in range(2)]

    nodes = mixed()
    assert [node.join(start).setup.plan.mechanism.own_multiplier(8) for node in nodes] == [
        2 / math.sqrt(2),
        2 / math.sqrt(5),
    ]
    real, simulated = (node.clients.setup.plan.mechanism.terms(node.clients.replica.spec()) for node in nodes)
    assert real.context != simulated.context
    with pytest.raises(FedsketchError, match="real and simulated nodes cannot share"):
        finish(tmp_path / "out", lambda _: Sites(mixed()), **RUN)
    assert not (tmp_path / "out").exists()


def test_a_resumed_run_remembers_shares_that_were_sized_for_clients(tmp_path):
    task, values, epsilons = toy_task(clients=8), RUN | {"rounds": 3, "out": tmp_path}, []
    for round, count, simulated in ((1, 2, True), (2, 2, False), (3, 8, False)):
        job = prepare(parse(values | {"stop_after": round, "resume": True}), "local", task)
        drive(job, sites(task, count, simulated=simulated))
        epsilons.append(job.server.setup.plan.epsilon())
    sized, short = (accounting.epsilon(2 * share**0.5, 1.0, 3, 1e-5) for share in (1, 2 / 5))
    assert epsilons == pytest.approx([sized, short, short])
