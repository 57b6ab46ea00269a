"""The adaptive clip norm and automatic compression reach their targets."""

import dataclasses

import pytest
import torch
from torch import nn

from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.wire import Kind
from fedsketch.privacy import accounting
from tests.wiring import (
    Recording,
    ask,
    federation,
    federation_on,
    play,
    tables_in,
    toy_task,
    wide_task,
)


@pytest.mark.parametrize("unit", ["example", "client"])
def test_the_clip_norm_settles_at_its_quantile(unit):
    """Unit i of 400 has a gradient of norm i, wherever the weights are."""
    sizes = torch.arange(1.0, 401).view(-1, 100 if unit == "example" else 1, 1)
    task = dataclasses.replace(
        toy_task(),
        build_model=lambda: nn.Linear(1, 1, bias=False),
        loss=lambda model, batch: model(batch[0])[:, 0],
        client_data=lambda client: (sizes[client],),
        test_data=None,
        train_size=400,
        clients=len(sizes),
    )
    cohort = {"batch_size" if unit == "example" else "clients_per_round": 100}
    values = {"method": "none", "rounds": 70, "clip_norm": 20, "clip_quantile": 0.7, "noise_multiplier": 1.5}
    server, clients = federation_on(task, unit=unit, repeatable_noise=True, **cohort, **values)
    norms = [outcome.figures["clipping/norm"] for outcome in play(server, LocalLink([clients]))]
    assert norms[0] < 20
    assert sum(norms[-20:]) / 20 == pytest.approx(280, rel=0.1)
    assert server.setup.plan.epsilon() == accounting.epsilon(1.5, 0.25, 70, 1e-5)


def test_auto_holds_the_real_sketch_error_near_its_share_of_the_noise():
    """The weights hardly move, so the exact clipped sum, and the error of its sketches, can be measured beside it."""
    ratios = {}
    for share in (0.02, 0.2):
        values = {
            "compression": "auto",
            "least_bytes": 0,
            "sketch_error": share,
            "bits": 32,
            "lr": 1e-9,
            "batch_size": 30,
        }
        task = wide_task(3)
        server, clients = federation_on(
            task, rounds=60, noise_multiplier=0.4, delta=0.5, repeatable_noise=True, **values
        )
        link = Recording([clients])
        ratios[share] = [outcome.figures["compression/ratio"] for outcome in play(server, link)][-20:]
        sent = [message for message in link.received if wire.kind_of(message) == Kind.UPLOAD][-60:]
        exact = tables_in(ask(*federation_on(task, method="none", batch_size=30))).sum(0)
        errors = []
        for number, ratio in enumerate(ratios[share]):
            table = tables_in(sent[3 * number : 3 * number + 3]).sum(0).float()
            errors.append((server.replica.method_at(ratio).unsketch(table, 40 + number) - exact).square().mean())
        assert 0.4 * share < sum(errors) / 20 / (0.4 * 0.1) ** 2 < 1.5 * share
    assert min(ratios[0.2]) > max(ratios[0.02])


def test_an_empty_public_cohort_does_not_steer():
    values = {"unit": "client", "noise": "worker", "cohorts": "sampled", "clients_per_round": 1, "rounds": 6}
    server, clients = federation(clients=6, compression="auto", least_bytes=0, **values)
    assert not all(map(server.setup.plan.cohorts.members, range(6)))
    assert len(play(server, LocalLink([clients]))) == server.replica.applied == 6
