"""Shared noise in a real round, with dropouts."""

import math

import pytest
import torch

from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Done
from fedsketch.federation.wire import Kind
from tests.gaussians import assert_deviation
from tests.wiring import CPU, around_local_noise, federation_on, observed_totals, play, wide_task


class Dropping(LocalLink):
    """Some nodes fall silent from a phase of the secure sum on."""

    def __init__(self, nodes, silent, phase):
        super().__init__(nodes)
        self.silent, self.phase, self.phases = silent, phase, set()

    def poll(self):
        for node, reply in super().poll():
            secure = not isinstance(reply, Done) and wire.kind_of(reply) == Kind.SECURE
            self.phases |= {wire.decode(reply).phase} if secure else set()
            if not (secure and node in self.silent and wire.decode(reply).phase >= self.phase):
                yield node, reply


def secure_round(monkeypatch, silent, phase, **values):
    """The server, the link, each client's noisy table, and the total that the server used."""
    task, tables = wide_task(8), {}
    server, _ = federation_on(task, noise="shared", method="none", rounds=1, noise_multiplier=2, **values)

    def watched(add_noise, table, client, step):
        tables[client] = table, add_noise(table)
        return tables[client][1]

    around_local_noise(monkeypatch, watched)
    totals = observed_totals(server)
    link = Dropping([Clients(server.setup, task, range(p, 8, 8), CPU) for p in range(8)], silent, phase)
    (outcome,) = play(server, link)
    return server, link, outcome, tables, [total["table"] for total, _ in totals]


@pytest.mark.parametrize("phase", range(4))
def test_with_two_of_eight_gone_the_secure_sum_is_the_plain_sum_and_has_all_its_noise(phase, monkeypatch):
    server, _, outcome, tables, (total,) = secure_round(monkeypatch, {2, 5}, phase, unit="client")
    grid = server.setup.plan.mechanism.grid(server.setup.units, 8)
    summed = [client for client in range(8) if phase == 3 or client not in (2, 5)]
    assert outcome.abandoned is None
    assert torch.equal(total, grid.decode(sum(grid.encode(tables[client][1]) for client in summed) % 2**grid.bits))
    # What is left when the colluder takes its own share away.
    others = total - sum(tables[client][0] for client in summed[1:]) - tables[summed[0]][1]
    assert_deviation(others, 2 * 0.1 * math.sqrt((len(summed) - 1) / 5))


@pytest.mark.parametrize("phase", range(3))
def test_with_three_gone_the_round_is_abandoned_before_unmasking(phase, monkeypatch):
    server, link, outcome, _, totals = secure_round(monkeypatch, {0, 2, 5}, phase, batch_size=40)
    assert "below the quorum of 6" in outcome.abandoned
    assert (totals, max(link.phases), server.replica.applied, server.replica.round) == ([], phase, 0, 1)
