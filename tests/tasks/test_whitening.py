"""The stages before a head: their bound, what they find, and their audit."""

import pytest
import torch
import torch.nn.functional as F

from fedsketch.commands.audit.stage_probes import stage_probes
from fedsketch.commands.dry_run import dry_run
from fedsketch.problem.recipe import Recipe
from fedsketch.problem.task import Task
from fedsketch.settings import parse
from fedsketch.tasks.pretrained import head, whitening

WIDTH = 12


def features(count):
    return torch.randn(count, WIDTH) * torch.tensor([9.0, 5, 3, *[1] * (WIDTH - 3)]) + 7


@pytest.mark.parametrize("stage", whitening.stages(10), ids=lambda stage: stage.name)
@pytest.mark.parametrize("value", [0.0, 1.0, -1.0, 1e-38, 3e38, torch.inf, torch.nan])
def test_a_unit_moves_a_sum_by_at_most_one_whatever_the_rows_and_the_buffers(stage, value):
    model, others, moves = head.Head(WIDTH, 3, value), features(20), []
    model.centre[::2] = value
    without = stage.bounded_sum(model, (others,), torch.arange(20))
    for rows in (features(1) * 1e6, features(1).repeat(9, 1), features(5) * value, model.centre[None]):
        units = torch.cat([torch.arange(20), torch.full((len(rows),), 20)])
        moves.append(float((stage.bounded_sum(model, (torch.cat([others, rows]),), units) - without).norm()))
    assert all(move <= 1 + 1e-9 for move in moves) and max(moves) > 0.9


def test_the_stages_centre_and_whiten_and_the_head_stays_one_linear_layer():
    x, model = features(4000), head.Head(WIDTH, WIDTH, 60.0)
    for stage in whitening.stages(10):
        stage.apply(model, stage.finish(model, stage.bounded_sum(model, (x,), torch.arange(len(x))), 0.0))
    model.linear.weight.data = torch.eye(WIDTH, WIDTH + 1) / model.gain
    whitened = model(x).detach()
    before, after = (torch.linalg.eigvalsh(each.T @ each) for each in (x - x.mean(0), whitened))
    assert before[-1] / before[0] > 60 and after[-1] / after[0] < 20 and whitened.mean(0).norm() < 0.1
    assert float(model.units) == pytest.approx(4000) and 0.7 < whitened.norm(dim=1).mean() < 1.3
    model.linear.weight.data.normal_()
    torch.testing.assert_close(F.linear(x.double(), *model.as_linear()).float(), model(x), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("is_sound", [True, False])
def test_the_audit_probes_these_stages(monkeypatch, is_sound):
    rows = features(8), torch.arange(8) % 3
    task = Task(
        build_model=lambda: head.Head(WIDTH, 3, 20.0),
        loss=head.loss,
        score=head.score,
        client_data=lambda _: rows,
        person_ids=lambda _: torch.arange(8),
        train_size=0,
        clients=2,
        recipe=Recipe(before=whitening.stages(10), defaults=whitening.TRAINING, outputs=3),
    )
    if not is_sound:  # each of a person's rows then counts in full
        polar = whitening._polar
        monkeypatch.setattr(whitening, "_polar", lambda *x: ((a, b, c**0) for a, b, c in polar(*x)))
    probes = stage_probes(dry_run(parse({"device": "cpu", "holdout": 0}), task), False)
    assert {x.name for x in probes if x.failed} == (set() if is_sound else {"stage mean", "stage second moment"})
