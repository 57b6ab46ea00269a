"""TensorBoard charts of how compressible the gradient is. NOT PRIVATE: they read examples, and add no noise.

They go to a folder of their own, so that the rest of a run can be shared without them.
"""

import math
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from fedsketch.clipping.batches import mapped, size_of, take
from fedsketch.clipping.writes import buffers_kept
from fedsketch.federation.server import Server
from fedsketch.methods.base import flatten
from fedsketch.problem.evaluation.outputs import evaluating
from fedsketch.problem.task import Task
from fedsketch.queries.gradients import summed_gradient

FOLDER = "not-private"
WARNING = (
    f"NOT PRIVATE: the charts in the folder {FOLDER} come from training examples, with no clipping and no noise. "
    "No guarantee covers them, so delete that folder before you share the run."
)


def concentration(gradient: Tensor) -> dict[str, float]:
    """How much of the squared norm the largest coordinates hold, and how many it takes to hold most of it."""
    held = gradient.double().square().sort(descending=True).values.cumsum(0)
    held, size = held / held[-1], len(held)
    scalars = {f"energy_in_top/{p:g}_percent": float(held[math.ceil(size * p / 100) - 1]) for p in (0.1, 1, 10)}
    return scalars | {f"share_that_holds/{p}_percent": (int((held < p / 100).sum()) + 1) / size for p in (50, 90, 99)}


class Dashboard:
    def __init__(self, server: Server, task: Task, out: Path) -> None:
        self._replica, self._loss = server.replica, task.loss
        self._batches = []  # together a batch of the usual size, and the same one in every round
        for data in map(task.client_data, range(task.clients)):
            if size := math.ceil(size_of(data) * server.setup.plan.sample_rate):
                self._batches.append(mapped(take(data, slice(size)), lambda x: x.to(server.replica.device, copy=True)))
        self._events = SummaryWriter(str(out / FOLDER))
        self._events.add_text("not_private", WARNING)

    def record(self) -> None:
        replica = self._replica
        with evaluating(replica.model), buffers_kept(replica.model):
            gradients = summed_gradient(replica.model, self._loss, self._batches)
        gradient = flatten(gradients)
        energy = float(gradient.double().square().sum())
        if not 0 < energy < math.inf:
            return
        scalars = concentration(gradient)
        scalars |= {f"energy_in/{name}": float(x.double().square().sum()) / energy for name, x in gradients.items()}
        for tag, value in scalars.items():
            self._events.add_scalar(f"not_private_{tag}", value, replica.round)
        self._events.add_histogram(
            "not_private_log10_magnitude", torch.log10(gradient[gradient != 0].abs()), replica.round
        )

    def close(self) -> None:
        self._events.close()
