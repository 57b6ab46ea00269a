"""Measures each stage's noise on real messages, with a long sum of zeros in the place of its statistic."""

from dataclasses import dataclass, replace

import torch
from scipy.special import chdtri
from torch import Tensor, nn

from fedsketch.clipping.batches import Batch
from fedsketch.commands.audit.trials import WatchedLink
from fedsketch.config.preparation import Job
from fedsketch.errors import FedsketchError
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.federation.hub import Hub
from fedsketch.federation.server import Server
from fedsketch.privacy.plan import Plan
from fedsketch.problem.statistic import Statistic, Tensors

_CELLS = 100_000
_RISK = 1e-9  # of a false alarm, for each stage
_HOLDER = 0  # the client whose units the observer is after


class _Zeros(Statistic):
    name = "zeros"

    def cells(self, model: nn.Module) -> int:
        return _CELLS

    def bounded_sum(self, model: nn.Module, batch: Batch, units: Tensor) -> Tensor:
        return torch.zeros(_CELLS, dtype=torch.float64)

    def finish(self, model: nn.Module, total: Tensor, deviation: float) -> Tensors:
        return {"deviation": torch.tensor([deviation])}


@dataclass(frozen=True)
class StageNoise:
    name: str
    accounted: float
    measured: float  # the deviation of what the noise of the earlier stages does not explain

    @property
    def failed(self) -> bool:
        return not (self.measured / self.accounted) ** 2 >= chdtri(_CELLS, 1 - _RISK) / _CELLS


def _unknown_noise(server: Server, link: WatchedLink, stage: int) -> Tensor:
    """What the strongest observer whom the guarantee covers is left with: a sum, or the holder's upload."""
    plan, hub = server.setup.plan, Hub(server, link)
    hub.wait_for_quorum()
    link.begin(plan, 0, [_HOLDER])
    outcome = hub.play_round(stage)
    if outcome is None or outcome.total is None or server.dropped:
        raise FedsketchError(f"a stage of the audit failed: {(outcome and outcome.abandoned) or dict(server.dropped)}")
    if plan.mechanism.is_whole_on_client:
        return wire.decode(link.uploads[_HOLDER]).tensors["table"]
    known = link.known_to_colluders(plan, [_HOLDER]) if plan.mechanism.counts_colluders else 0
    return outcome.total.parts["table"] - known


def stage_noise(asked: Plan, audited: Job) -> list[StageNoise]:
    """The stages have the multipliers of the run that was `asked` for, and the clients of the `audited` one."""
    if not asked.stages:
        return []
    setup, task, device = audited.server.setup, audited.task, audited.server.replica.device
    plan = replace(setup.plan, stages=asked.stages, held_out=asked.held_out)
    setup = replace(setup, plan=plan, build_statistics=lambda _: [_Zeros()] * len(plan.stages))
    server, link = Server(setup, task, device), WatchedLink(Clients(setup, task, range(plan.clients), device))
    server.run = audited.server.run
    noise = torch.stack([_unknown_noise(server, link, index).double().cpu() for index in range(len(plan.stages))], 1)
    fresh = torch.linalg.qr(noise, mode="r").R.diagonal().abs() / _CELLS**0.5
    return [StageNoise(x.name, x.noise_multiplier, float(y)) for x, y in zip(plan.stages, fresh, strict=True)]
