"""A plan's stages: what they cost, the noise that they get, and what happens when a run breaks off in one."""

import dataclasses
import json
import math

import dp_accounting
import pytest
import torch
from scipy import optimize, stats

from fedsketch import FedsketchError, train
from fedsketch.engines import driver, local
from fedsketch.engines.local import LocalLink
from fedsketch.federation import checkpoints, wire
from fedsketch.federation.hub import Done, Hub
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.stages import AFTER, BEFORE, HELD_OUT, Stage
from fedsketch.settings import parse
from tests.gaussians import assert_deviation
from tests.staged import Marks, clients_for, job_for, marked_task, moves_of, play, sums_of, values_with
from tests.wiring import Recording, around_local_noise, replies

NOISES, DELTA = ("server", "worker", "shared"), 1e-5
STAGES = (Stage("a", BEFORE, 6.0), Stage("b", AFTER, 8.0))


def closed_form(squared_mu):
    mu, normal = math.sqrt(squared_mu), stats.norm.cdf
    return optimize.brentq(lambda e: normal(mu / 2 - e / mu) - math.exp(e) * normal(-mu / 2 - e / mu) - DELTA, 0, 99)


def composed(multiplier, rate, rounds, *stages):
    accountant, noise = (
        dp_accounting.pld.PLDAccountant(value_discretization_interval=2e-3),
        dp_accounting.GaussianDpEvent,
    )
    accountant.compose(dp_accounting.PoissonSampledDpEvent(rate, noise(multiplier)), rounds)
    for each in stages:
        accountant.compose(noise(each))
    return accountant.get_epsilon(DELTA)


def plan_with(noise="server", rate=1.0, stages=STAGES, **fields):
    return Plan(rate, 10, 1.0, noise, 5.0, DELTA, clients=4, stages=stages, **fields)


def held_out(multiplier):
    return {"stages": (*STAGES, Stage("e", HELD_OUT, multiplier)), "held_out": 0.2}


TRAINED = 10 / 25 + 1 / 36 + 1 / 64


def test_unsampled_stages_compose_in_closed_form():
    plan = plan_with()
    assert plan.epsilon() == pytest.approx(closed_form(TRAINED), abs=1e-5)
    assert plan.epsilon() > closed_form(TRAINED - 1 / 64) + 0.04
    assert plan.epsilon(0) == pytest.approx(closed_form(1 / 36), abs=1e-5)
    assert plan.epsilon(9) == pytest.approx(closed_form(9 / 25 + 1 / 36), abs=1e-5)


def test_sampled_training_composes_with_stages_as_dp_accounting_has_it():
    epsilon = plan_with(rate=0.3).epsilon()
    assert epsilon == pytest.approx(composed(5, 0.3, 10, 6, 8), rel=2e-3)
    assert epsilon > 1.1 * composed(5, 0.3, 10, 6)


def test_a_run_with_held_out_units_costs_the_larger_side():
    assert plan_with(**held_out(2.0)).epsilon() == pytest.approx(closed_form(TRAINED), abs=1e-5)
    assert plan_with(**held_out(1.0)).epsilon() == pytest.approx(closed_form(1), abs=1e-5)
    assert plan_with(**held_out(1.0)).epsilon(9) < closed_form(TRAINED)


@pytest.mark.parametrize(("noise", "squared_reach"), [("server", 9), ("worker", 3), ("shared", 9)])
def test_a_person_at_three_sites_moves_a_shared_draw_three_times_as_far(noise, squared_reach):
    people = {"unit": "person", "sites_per_unit": 3}
    assert plan_with(noise, **people).epsilon() == pytest.approx(closed_form(squared_reach * TRAINED), abs=1e-5)
    assert plan_with(noise, **people, **held_out(1.0)).epsilon() == pytest.approx(closed_form(squared_reach), abs=1e-5)
    reach = math.sqrt(squared_reach)
    expected = composed(5 / reach, 1 - 0.9**3, 10, 6 / reach, 8 / reach)
    assert plan_with(noise, 0.1, **people).epsilon() == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(("noise", "squared_reach"), [("server", 4), ("worker", 2), ("shared", 4)])
def test_calibration_spends_an_epsilon_by_the_shares(noise, squared_reach):
    plan = job_for(marked_task(rows_of_person=2), noise=noise, epsilon=2, sites_per_person=2).server.setup.plan
    *own, evaluation = (stage.noise_multiplier**-2 for stage in plan.stages)
    total = sum(own) + 3 / plan.noise_multiplier**2
    assert 1.995 < closed_form(squared_reach * total) <= plan.epsilon() <= 2
    assert 1.995 < closed_form(squared_reach * evaluation) <= 2
    assert [x / total for x in own] == pytest.approx([0.2, 0.1, 0.05], rel=2e-3)


def test_calibration_of_sampled_training_leaves_the_evaluation_a_whole_epsilon():
    plan = job_for(marked_task(stages=False), epsilon=1, batch_size=16, holdout=0.2).server.setup.plan
    assert composed(plan.noise_multiplier, 0.1, 3) == pytest.approx(1, abs=5e-3)
    assert 0.999 < closed_form(plan.stages[0].noise_multiplier ** -2) <= plan.epsilon() <= 1


def test_a_noise_multiplier_is_the_trainings_and_the_stages_come_on_top():
    plan = job_for(marked_task(), noise_multiplier=4).server.setup.plan
    assert plan.noise_multiplier == 4
    assert plan.epsilon() == pytest.approx(closed_form(3 / 16 / 0.65), rel=2e-3)
    alone = job_for(marked_task(), noise_multiplier=4, rounds=0).server.setup.plan
    assert alone.epsilon() == pytest.approx(closed_form(1 / 16), rel=1e-3)


@pytest.mark.parametrize("multiplier", [0.1, 1000])
def test_no_multiplier_that_training_allows_is_refused_for_its_stages(multiplier):
    plan = job_for(marked_task(), noise_multiplier=multiplier).server.setup.plan
    assert all(0.1 <= stage.noise_multiplier <= 1000 for stage in plan.stages) and 0 < plan.epsilon() < math.inf


@pytest.mark.parametrize(("noise", "times"), [("server", 1), ("worker", 2), ("shared", math.sqrt(4 / 2))])
def test_each_stage_has_its_own_noise_in_real_messages(noise, times):
    job = job_for(marked_task(cells=30_000, empty=range(4)), noise=noise, clip_norm=0.01)
    link, stages = Recording([clients_for(job)]), job.server.setup.plan.stages
    totals = [outcome.total.parts["table"] for outcome in play(job.server, link, [0, 1, 2])]
    for stage, total in zip(stages, totals, strict=False):
        step = stage.noise_multiplier / 2**0.5 / 4 * (noise == "shared")  # of the secure sum's grid, which is filled in
        assert_deviation(total + step * (torch.rand_like(total) - 0.5), times * stage.noise_multiplier)
    assert torch.stack(totals).corrcoef().triu(1).abs().max() < 0.04
    for upload in (wire.decode(x) for x in link.received if noise == "worker" and wire.kind_of(x) == wire.Kind.UPLOAD):
        assert_deviation(upload.tensors["table"], stages[upload.round - 3].noise_multiplier)


@pytest.mark.parametrize("noise", NOISES)
def test_only_the_noisy_sums_depend_on_the_rows(noise, monkeypatch):
    def transcript(**task):
        job = job_for(marked_task(rows_of_person=2, **task), noise=noise, repeatable_noise=True, rounds=1)
        job.server.run = dataclasses.replace(job.server.run, id="")
        play(job.server, link := Recording([clients_for(job)]))
        return [(wire.kind_of(x), len(x)) if wire.kind_of(x) == wire.Kind.SECURE else x for x in link.messages]

    assert transcript() != transcript(empty=[1])
    around_local_noise(monkeypatch, lambda add_noise, table, *_: add_noise(torch.zeros_like(table)))
    assert transcript() == transcript(empty=[1])


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_client_answers_no_stage_twice_even_after_a_restore(noise, stage):
    job = job_for(marked_task(), noise=noise)
    server, clients, other = job.server, clients_for(job), clients_for(job)
    replies(clients, server.start())
    server.open_stage(stage)
    assert len(replies(clients, *server.calls(clients.held))) == 4
    other.restore(clients.export())
    for each in (clients, other):
        replies(each, server.start())
        with pytest.raises(FedsketchError, match="no stage twice"):
            replies(each, *server.calls(clients.held))


class Restarting(LocalLink):
    """Builds the clients anew for each letter, as Flower may."""

    def __init__(self, job):
        super().__init__([clients_for(job)])
        self._job = job

    def poll(self):
        for node, reply in super().poll():
            if isinstance(reply, Done):
                state, self.clients = self.clients[0].export(), [clients_for(self._job)]
                self.clients[0].restore(state)
            yield node, reply


def test_clients_that_are_rebuilt_for_each_message_give_the_same_results():
    first, second = (job_for(marked_task(), noise="shared", repeatable_noise=True, rounds=1) for _ in range(2))
    play(first.server, LocalLink([clients_for(first)]))
    play(second.server, Restarting(second))
    assert len(second.server.replica.results) == 4 and not second.server.dropped
    torch.testing.assert_close(first.server.replica.export(), second.server.replica.export(), rtol=0, atol=0)


class Away(LocalLink):
    absent = frozenset()

    def nodes(self):
        return [node for node in super().nodes() if node not in self.absent]


@pytest.mark.parametrize("noise", NOISES)
def test_a_node_that_misses_a_stage_gets_its_result_and_goes_on(noise):
    job = job_for(marked_task(), noise=noise)
    link = Away([clients_for(job, held=range(node, 4, 4)) for node in range(4)])
    hub, present = Hub(job.server, link), []
    for number, move in enumerate(moves_of(job.server.setup.plan)):
        link.absent = {3} if number in (0, 5) else set()
        hub.wait_for_quorum()
        present.append(len(hub.play_round(move).total.present))
    hub.share_model()
    assert present == [3, 4, 4, 4, 4, 3, 4]
    torch.testing.assert_close(link.clients[3].replica.export(), job.server.replica.export())


def test_a_late_answer_to_one_stage_does_not_enter_the_next():
    job = job_for(marked_task(), noise="worker")
    server, clients = job.server, clients_for(job)
    replies(clients, server.start())
    server.open_stage(0)
    *early, late = replies(clients, *server.calls(clients.held))
    for upload in early:
        server.receive(upload, clients.held)
    assert server.close_exchange(3).total.present == [0, 1, 2]
    server.open_stage(1)
    server.receive(late, clients.held)
    assert server.dropped == {"stale": 1}


def test_a_stopped_run_resumes_to_the_same_end(tmp_path):
    values = values_with(repeatable_noise=True, quiet=True)
    whole = train(marked_task(), out=tmp_path / "whole", **values)
    train(marked_task(), out=tmp_path / "parts", stop_after=1, **values)
    assert checkpoints.stages_begun(tmp_path / "parts") == 2
    parts = train(marked_task(), out=tmp_path / "parts", resume=True, **values)
    assert [parts[key] for key in ("held_out", "stages", "epsilon")] == [
        whole[x] for x in ("held_out", "stages", "epsilon")
    ]
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("whole", "parts")}) == 1


def crashed_and_resumed(out, monkeypatch, stage, **values):
    """Returns the summary, and the squared mu of all the sums that the first client made of its training rows."""

    def finish(self, *arguments, real=Marks.finish):
        return real(self, *arguments) if self.name != stage else 1 / 0

    made = []
    around_local_noise(monkeypatch, lambda add, table, client, step: made.append((client, step)) or add(table))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Marks, "finish", finish)
        local.run(parse(values_with(out=out, **values)), marked_task(), quiet=True)
    plan = local.run(parse({"out": out, "resume": True}), marked_task(), quiet=True).server.setup.plan
    steps = [step for client, step in made if client == 0 and step != -4]
    spent = sum((plan if step >= 0 else plan.stages[-1 - step]).noise_multiplier ** -2 for step in steps)
    return json.loads((out / "summary.json").read_text()), spent


@pytest.mark.parametrize(("stage", "updates"), [("first", 2), ("second", 2), ("last", 3)])
def test_a_crash_in_a_stage_never_spends_more_than_the_plan(tmp_path, monkeypatch, stage, updates):
    summary, spent = crashed_and_resumed(tmp_path / "run", monkeypatch, stage)
    assert summary["updates"] == updates and summary["held_out"]
    assert 2.7 < closed_form(spent) <= summary["epsilon"] <= 3


def test_a_lost_first_stage_that_no_round_can_pay_for_ends_the_run(tmp_path, monkeypatch):
    with pytest.raises(FedsketchError, match="start a new run"):
        crashed_and_resumed(tmp_path / "run", monkeypatch, "first", rounds=1)


def test_an_empty_client_adds_zero_to_every_sum(tmp_path):
    job = job_for(marked_task(empty=[0]), out=tmp_path / "run", noise="worker")
    sums = sums_of(clients := clients_for(job))
    driver.drive(job, LocalLink([clients]), quiet=True)
    assert [bool(x.any()) for x in sums] == [False, True, True, True] * 7
