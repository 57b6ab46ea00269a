"""The audit of people and stages passes on the product, and exposes each fault that is planted here."""

import dataclasses
import random

import pytest
import torch

from fedsketch.cli import main
from fedsketch.commands.audit import measure, neighbours
from fedsketch.commands.audit.scaling import scaled_down
from fedsketch.commands.audit.stage_noise import stage_noise
from fedsketch.commands.audit.stage_probes import stage_probes
from fedsketch.commands.audit.trials import Trials
from fedsketch.commands.dry_run import dry_run
from fedsketch.privacy import randomness
from fedsketch.privacy.mechanisms import Mechanism
from fedsketch.privacy.plan import Plan
from fedsketch.privacy.units import Rows
from fedsketch.problem.evaluation.bounding import UnitBound
from fedsketch.queries.data import ClientData
from fedsketch.settings import parse
from fedsketch.tasks.tables.additive import SecondMoment, histograms
from tests.staged import job_for, marked_task

TABLE = {"task": "csv", "label": "y", "classes": "no,yes", "person_column": "id", "columns": "a,b", "clients": 4}


@pytest.fixture(autouse=True)
def _keys(monkeypatch):
    """Secret keys come from a seeded stream, so that these tests repeat."""
    stream = random.Random(0)
    monkeypatch.setattr(randomness.Source, "key", lambda self: stream.randbytes(32))


def people(**values):
    return job_for(marked_task(rows_of_person=2, stages=False), rounds=1, batch_size=80, **values)


def failed(probes):
    return {probe.name for probe in probes if probe.failed}


def clip_rows_apart(monkeypatch):
    monkeypatch.setattr(Rows, "grouped", classmethod(lambda cls, batch, ids: cls(batch, None)))


def test_the_command_passes_on_a_table_of_people(capsys):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in TABLE.items()]
    assert main(["audit", *flags, "--device=cpu", "--trials=20", "--most-rounds=1"]) == 0
    lines = capsys.readouterr().out.splitlines()
    moved = {line[:30].strip(): float(line[30:40]) for line in lines if line.endswith("equal")}
    assert moved.pop("across the hold-out") == 0
    assert all(0.7 < moved[f"stage {name}"] <= 1 for name in ("columns", "quantiles", "correlations", "evaluation"))


def exposed(job):
    job, canary = scaled_down(job, 1)
    findings = measure(Trials(job.server, canary, job.task.train_size), job.server.setup.plan, 60, 0.95)
    return any(finding.bound > finding.observer.claim for finding in findings)


def test_a_canary_person_exposes_rows_that_are_clipped_apart(monkeypatch):
    assert not exposed(people(epsilon=4))
    clip_rows_apart(monkeypatch)
    assert exposed(people(epsilon=4))
    assert failed(neighbours.probes(people().settings, False)) == {"ordinary weights"}


def test_a_canary_person_exposes_sites_that_are_not_counted(monkeypatch):
    assert not exposed(people(epsilon=4, sites_per_person=4))
    monkeypatch.setattr(Mechanism, "reach", lambda self, sites: 1)
    assert exposed(people(epsilon=4, sites_per_person=4))


def test_faults_in_the_statistics_are_exposed(monkeypatch):
    def trusting(self, model, batch, units, real=SecondMoment.bounded_sum):
        """Its bound holds only for the scales that an honest server finds."""
        return real(self, model, batch, units) * (1 if (model.scale >= 0).all() else 3)

    monkeypatch.setattr(SecondMoment, "bounded_sum", trusting)
    monkeypatch.setattr(histograms, "rows_of_unit", lambda units: torch.ones(len(units), dtype=torch.float64))
    probes = stage_probes(dry_run(parse(TABLE | {"device": "cpu", "holdout": 0})), False)
    assert failed(probes) == {"stage columns", "stage quantiles", "stage correlations"}


def test_an_evaluation_that_bounds_rows_and_reads_the_trained_is_exposed(monkeypatch):
    def by_row(self, counts, encoder, labels, units, real=UnitBound.sum):
        return real(self, counts, encoder, labels, torch.arange(len(units)).numpy())

    monkeypatch.setattr(UnitBound, "sum", by_row)
    monkeypatch.setattr(ClientData, "held_out", ClientData.of)
    assert failed(stage_probes(people(holdout=0.2), False)) == {"stage evaluation", "across the hold-out"}


def short_of_noise(**values):
    job = job_for(marked_task(), **values)
    found = stage_noise(job.server.setup.plan, scaled_down(job, 1)[0])
    assert all(stage.measured < 1.02 * stage.accounted for stage in found)
    return [stage.name for stage in found if stage.failed]


@pytest.mark.parametrize(
    "values", [{}, {"noise": "worker"}, *({"noise": "shared", "secure_sum": x} for x in ("signed", "bonawitz"))]
)
def test_a_stage_with_too_little_noise_is_exposed(monkeypatch, values):
    def for_stage(self, index, real=Plan.for_stage):
        plan = real(self, index)
        return dataclasses.replace(plan, noise_multiplier=plan.noise_multiplier * (0.97 if index == 1 else 1))

    monkeypatch.setattr(Plan, "for_stage", for_stage)
    assert short_of_noise(**values) == ["second"]


def test_noise_that_repeats_between_stages_is_exposed(monkeypatch):
    monkeypatch.setattr(randomness.Source, "key", lambda self: bytes(32))
    assert short_of_noise() == ["second", "last", "evaluation"]
