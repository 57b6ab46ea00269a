import dataclasses
import math
import random

import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from fedsketch.cli import main
from fedsketch.clipping import Clipper
from fedsketch.clipping.clipper import Clipped
from fedsketch.commands.audit import bounds, measure
from fedsketch.commands.audit.scaling import scaled_down
from fedsketch.commands.audit.trials import Trials
from fedsketch.commands.dry_run import dry_run
from fedsketch.methods.base import flatten
from fedsketch.privacy import accounting, correlated, gaussian, randomness
from fedsketch.privacy.mechanisms import base as mechanisms
from fedsketch.queries.local_training import training
from fedsketch.queries.updates import Updates
from fedsketch.settings import parse
from fedsketch.sketch.factored import FactoredSketch
from tests.wiring import METHODS, remove_norm_limits, roomy, toy_task

UNITS, NOISES = ("example", "client"), ("server", "worker", "shared")


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    """Secret keys come from a seeded stream, so that these tests repeat."""
    stream, real = random.Random(0), randomness.Source.key
    monkeypatch.setattr(randomness.Source, "key", lambda self: real(self) if self._label else stream.randbytes(32))
    return stream


def game_for(unit="example", clients=2, **values):
    """By default one full-batch round."""
    full = {"batch_size": 10 * clients} if unit == "example" else {}
    values = {"device": "cpu", "rounds": 1, "unit": unit, **roomy(values.get("method", "fresh")), **full, **values}
    job, canary = scaled_down(dry_run(parse(values), toy_task(clients=clients)), 4)
    return Trials(job.server, canary, job.task.train_size), job.server.setup.plan


def paired(game, keys):
    """How far the canary moves each observer's projection, under one and the same noise."""
    state, without = keys.getstate(), game.play(False)
    keys.setstate(state)
    return {key: scores[0] - without[key][0] for key, scores in game.play(True).items()}


def exposed(trials, **values):
    findings = measure(*game_for(**values), trials, 0.95)
    return [finding for finding in findings if finding.bound > finding.observer.claim]


def gaussian_scores(rng, trials, mu, attacks=1):
    return rng.normal(size=(trials, attacks)), rng.normal(mu, size=(trials, attacks))


def test_the_arithmetic_matches_its_oracles():
    for errors in (0, 7, 50):
        high = binomtest(errors, 50, alternative="less").proportion_ci(0.99).high
        assert bounds.most_rate(np.array(errors), 50, 0.01) == pytest.approx(high)
    for multiplier in (0.5, 2.0):
        expected = accounting.epsilon(multiplier, 1.0, 1, 1e-5)
        assert gaussian.gaussian_epsilon(1 / multiplier, 1e-5) == pytest.approx(expected, rel=1e-3)


def test_the_bounds_keep_their_confidence_however_many_attacks_are_tried():
    """Where there is nothing to find. The control counts the errors on the trials that chose the attack."""
    rng, wrong = np.random.default_rng(0), np.zeros(3)
    for _ in range(40):
        scores = gaussian_scores(rng, 100, 0, attacks=20)
        reused = tuple(np.tile(x[:20], (5, 1)) for x in scores)
        found = [
            bounds.assumption_free(scores, 1e-5, 0.1),
            *(bounds.if_gaussian(x, 1e-5, 0.1, 1, 1) for x in (scores, reused)),
        ]
        wrong += [epsilon > 0 for epsilon, _ in found]
    assert max(wrong[:2]) <= 4 and wrong[2] > 20


def test_the_bound_for_a_sampled_mechanism_is_close_below_its_epsilon():
    rng, trials = np.random.default_rng(0), 100_000
    scores = gaussian_scores(rng, trials, rng.binomial(1, 0.25, (trials, 1)) / 0.8)
    epsilon = accounting.epsilon(0.8, 0.25, 1, 1e-5)
    assert 0.8 * epsilon < bounds.if_gaussian(scores, 1e-5, 0.01, 0.25, 1)[0] < epsilon


def test_a_full_batch_round_at_epsilon_2_is_bounded_by_at_least_1():
    (finding,) = measure(*game_for(clients=1, epsilon=2), 1800, 0.95)
    assert finding.assumption_free < 1 <= finding.if_gaussian <= finding.observer.claim <= 2


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("unit", UNITS)
def test_every_unit_and_noise_stays_under_its_claim_and_the_attack_is_as_strong(unit, noise, keys):
    """The strongest observer sees the whole clip norm over no more than the accounted noise, as in the test above."""
    game, audited = game_for(unit, 4 if noise == "shared" else 2, noise=noise, epsilon=2, clip_quantile=0.5)
    key = {"server": "broadcasts", "worker": "upload", "shared": "colluders"}[noise]
    shift, scores, play = paired(game, keys)[key], [], game.play

    def recorded(with_canary):
        seen = play(with_canary)
        scores.append(seen[key][0] - shift * with_canary)
        return seen

    game.play = recorded
    assert all(finding.bound <= finding.observer.claim for finding in measure(game, audited, 100, 0.999))
    assert shift / np.std(scores) == pytest.approx(1 / audited.noise_multiplier, rel=0.25)


@pytest.mark.parametrize(
    "values",
    [
        *({"method": method} for method in METHODS),
        {"compression": "auto"},
        {"unit": "client", "clients": 12, "clients_per_round": 6},
        {"unit": "client", "clients": 12, "clients_per_round": 6, "noise": "shared", "colluders": 2},
    ],
    ids=lambda values: "-".join(map(str, values.values())),
)
def test_the_canary_reaches_an_observer_under_any_settings(values, keys):
    game, audited = game_for(rounds=3, noise_multiplier=1, **values)
    shifts = [paired(game, keys) for _ in range(3)]
    watched = [key for key, observer in game.observers.items() if observer.gaussian]
    assert max(shift[key] for shift in shifts for key in watched) > 0.9 * audited.clip_norm / 20
    for key in set(watched) - {"broadcasts"}:
        assert max(shift[key] for shift in shifts) <= 1.02 * audited.steps * audited.clip_norm


@pytest.mark.parametrize(("unit", "noise"), [("example", "server"), ("client", "worker"), ("example", "shared")])
def test_halved_noise_is_exposed(unit, noise, monkeypatch):
    monkeypatch.setattr(
        mechanisms, "add_noise", lambda table, size, source: randomness.add_noise(table, size / 2, source)
    )
    assert exposed(150, unit=unit, noise=noise, noise_multiplier=0.6)


@pytest.mark.parametrize(("unit", "noise"), [("example", "worker"), ("client", "server")])
def test_noise_that_is_reused_between_rounds_is_exposed(unit, noise, monkeypatch, keys):
    real, run = mechanisms.Mechanism._with_noise, {}

    def noised(self, table, multiplier, *purpose):
        """New in each run, and the same in all its rounds."""
        if purpose[-1] == 0:
            run[purpose[:-1]] = dataclasses.replace(self.plan, repeatable_seed=keys.getrandbits(32)).mechanism
        return real(run[purpose[:-1]], table, multiplier, *purpose[:-1])

    monkeypatch.setattr(mechanisms.Mechanism, "_with_noise", noised)
    findings = exposed(80, unit=unit, noise=noise, rounds=2, noise_multiplier=5)
    assert findings
    assert all(x.attack == "differences" and x.assumption_free > x.observer.claim for x in findings)


def test_correlated_noise_passes_and_the_same_noise_for_a_whole_cycle_is_exposed(monkeypatch, keys):
    values = {"unit": "client", "clients": 16, "clients_per_round": 4, "cohorts": "cyclic", "rounds": 4}
    assert not exposed(60, **values, noise_multiplier=5)
    monkeypatch.setattr(correlated, "band", lambda _: [1.0, -1.0, 0.0, 0.0])
    draw = correlated.CorrelatedNoise.__init__
    monkeypatch.setattr(
        correlated.CorrelatedNoise,
        "__init__",
        lambda self, cycle, bands, row: draw(self, cycle, bands, lambda t, zeros: zeros if t else row(t, zeros)),
    )
    assert [finding.attack for finding in exposed(60, **values, noise_multiplier=5)] == ["differences"]


def test_a_count_without_noise_is_exposed_by_the_next_clip_norm(monkeypatch):
    def all_but_the_count(table, size, source):
        return torch.cat([randomness.add_noise(table[:-1], size, source), table[-1:]])

    monkeypatch.setattr(mechanisms, "add_noise", all_but_the_count)
    (finding,) = exposed(60, clients=1, rounds=2, noise_multiplier=5, clip_quantile=0.5)
    assert finding.attack == "clip norm"


def clip_the_gradient(monkeypatch, bound):
    def clipped(gradients):
        return {name: x * min(1, bound / flatten(gradients).norm()) for name, x in gradients.items()}

    def clipper(self, batch, seed=0):
        sketch, gradients = FactoredSketch(self._sketch.layout, seed), self.per_example_grads(batch)
        tables = [sketch.sketch(clipped({name: x[i] for name, x in gradients.items()})) for i in range(len(batch[0]))]
        return Clipped(torch.zeros(len(tables)), sum(tables, torch.zeros(sketch.layout.cells)), sketch)

    def by_client(self, batch, sizes, seed):
        return [clipper(self, own, seed) for own in zip(*(x.split(sizes) for x in batch), strict=True)]

    alone = training.train_alone
    monkeypatch.setattr(Clipper, "__call__", clipper)
    monkeypatch.setattr(Clipper, "_by_client", by_client)
    monkeypatch.setattr(training, "train_alone", lambda *arguments: clipped(alone(*arguments)))
    monkeypatch.setattr(Updates, "_clipped", lambda self, tables, scale: tables)
    remove_norm_limits(monkeypatch)  # they would clip a client again


@pytest.mark.parametrize("unit", UNITS)
def test_clipping_the_gradient_in_place_of_the_table_is_exposed(unit, monkeypatch, keys):
    clip_the_gradient(monkeypatch, 0.1)
    values = {"unit": unit, "noise_multiplier": 2, "clip_norm": 0.1, "bits": 32}
    assert exposed(100, compression=10, **values)
    game, _ = game_for(compression=1, noise="worker", **values)  # the control: with no hash the two are one
    assert math.isclose(paired(game, keys)["upload"], 0.1, rel_tol=1e-3)


def test_the_command_says_what_it_cut_and_fails_on_a_fault(monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    command = "audit --trials 50 --most-rounds 1 --unit client --noise-multiplier 3 --rounds 9 --ledger absent"
    assert main(command.split()) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "rounds 9 to 1, clients 8 to 4" in said and "95% confidence" in said and "Passed" in said
    monkeypatch.setattr(mechanisms, "add_noise", lambda table, *_: table)
    assert main(command.split()) == 1
    assert "FAILED" in capsys.readouterr().out and not list(tmp_path.iterdir())
