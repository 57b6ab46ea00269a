"""Notices a run that is wasting its budget: one that has blown up, or one that learns nothing from the data.

Every decision rests on the weights, the noisy sums and the public test set, so it costs no privacy.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

from torch import Tensor

from fedsketch.clipping.batches import mapped, size_of
from fedsketch.errors import Diverged, FedsketchError
from fedsketch.federation.evidence import Evidence, Tally
from fedsketch.federation.replica import Replica
from fedsketch.federation.server import Server
from fedsketch.methods.base import Tensors
from fedsketch.problem.scoring import mean_scores
from fedsketch.problem.task import Task

_TEST_ROWS = 256
_MOST_LR = 1e30  # torch refuses a factor near the end of float32's range
# Growth is the weights' norm over the first weights', with 1 added to both for models that start at zero.
_GROWN = 10  # the growth from which the test loss is consulted
_WORSE = 10  # times the first test loss, in a run that has blown up
_STEP = 1.25  # the further growth after which it is consulted again
_DOUBTFUL = 30  # the growth that is worth a warning if there is no test loss
# Growth for each update that is taken for a blow-up unless the test loss has fallen. The weights of a single layer
# may need any size, since they follow the units of the targets.
_FASTEST_DEEP, _FASTEST_SHALLOW = 100, 1e8
_KEEP_EVERY, _STEADY = 10, 0.05  # rounds between copies of good weights, and the most growth for each update in those
_FALLEN = 0.01  # the share by which the test loss falls in a run that learns
_HINT = 0.01  # sums that pure noise would give more seldom than this draw no warning
_EARLY = (10, 50)  # the fewest and the most rounds before the first look for a signal


def _plain_state(server: Server) -> Tensors:
    """A copy of what `Server.restore` needs, less all momentum and error: they may be what blew up."""
    wanted = ("replica.weights", "replica.progress", "replica.tables", "steering.")
    return {name: x.to("cpu", copy=True) for name, x in server.export().items() if name.startswith(wanted)}


class Baseline:
    """The first weights, and the loss of any weights on a sample of the test set. Make it before a run is restored."""

    def __init__(self, server: Server, task: Task) -> None:
        self._replica, self._task, self.state = server.replica, task, _plain_state(server)
        self.weights, self._norm = self.state["replica.weights"], float(server.replica.weights.norm())

    def growth(self) -> float:
        return (float(self._replica.weights.norm()) + 1) / (self._norm + 1)

    @functools.cached_property
    def first_loss(self) -> float | None:
        """None if there is no test loss to go by."""
        loss = self.loss_of(self.weights)
        return loss if math.isfinite(loss) else None

    def loss(self) -> float:
        """Of the present weights. Infinite if it is not a number, or if the task has none."""
        rows = self._task.test_data
        if rows is None:
            return math.inf
        stride = math.ceil(size_of(rows) / _TEST_ROWS)
        sample = dataclasses.replace(self._task, test_data=mapped(rows, lambda x: x[::stride].contiguous()))
        loss = mean_scores(sample, self._replica.model).get("loss", math.inf)
        return math.inf if math.isnan(loss) else loss

    def loss_of(self, weights: Tensor) -> float:
        present = self._replica.weights.clone()
        try:
            self._replica.set_weights(weights)
            return self.loss()
        finally:
            self._replica.set_weights(present)


class DivergenceGuard:
    """Raises `Diverged` when a run has blown up, and keeps good weights to go back to."""

    def __init__(self, server: Server, baseline: Baseline, warn: Callable[[str], None]) -> None:
        self._server, self._replica, self._baseline, self._warn = server, server.replica, baseline, warn
        deep = sum(p.dim() > 1 for p in self._replica.parameters.values()) > 1
        self._fastest = _FASTEST_DEEP if deep else _FASTEST_SHALLOW
        self._good = baseline.state
        self._next_look, self._least_loss, self._earlier_growth = float(_GROWN), math.inf, math.inf
        self._warned = False

    def begin(self) -> None:
        """Takes note of a resumed run's weights, and spends no round on a step that is sure to blow up."""
        setup, growth = self._replica.setup, self._baseline.growth()
        if self._replica.applied:
            self._keep_if_steady(growth)
            if growth > _GROWN and self._baseline.first_loss is not None:
                self._keep_if_best(self._baseline.loss(), self._baseline.first_loss)
        lr = setup.learning_rate(self._replica.round)
        remedy = "lower the learning rate, and go on with --resume --lr. No round was spent on it"
        if lr > _MOST_LR:
            raise FedsketchError(f"a learning rate of {lr:g} would overflow the weights: {remedy}")
        if (decay := lr * setup.weight_decay) > 2:
            raise FedsketchError(f"lr times weight-decay is {decay:.3g}, and above 2 the weights grow: {remedy}")

    def check(self) -> None:
        """After each update."""
        growth = self._baseline.growth()
        if growth > self._next_look:
            self._judge(growth)
            self._next_look = _STEP * growth
        if self._replica.applied % _KEEP_EVERY == 0:
            self._keep_if_steady(growth)

    def roll_back(self) -> int:
        """Returns the server to good weights, without momentum or memories. Gives the round that they are from."""
        state, baseline = self._good, self._baseline
        if baseline.first_loss is not None and baseline.loss_of(state["replica.weights"]) > baseline.first_loss:
            state = baseline.state
        results = {name: x for name, x in self._server.export().items() if name.startswith("replica.stage.")}
        self._server.restore(state | results)
        return self._replica.round

    def _judge(self, growth: float) -> None:
        replica, first = self._replica, self._baseline.first_loss
        grown = f"by round {replica.round} the weights have grown {growth:.3g}-fold"
        if growth == math.inf:
            raise Diverged(f"training diverged in round {replica.round}")
        if first is not None:
            loss = self._baseline.loss()
            if loss > first + (_WORSE - 1) * abs(first):
                raise Diverged(f"training blew up: {grown}, and the test loss from {first:.3g} to {loss:.3g}")
            if loss < first:
                self._keep_if_best(loss, first)
                return
        if growth > self._fastest * replica.applied:
            raise Diverged(f"training blew up: {grown}")
        if first is None and growth > _DOUBTFUL and not self._warned:
            self._warned = True
            self._warn(
                f"{grown}, and there is no test loss to show whether that is right. If it is not, stop the run, "
                "delete its checkpoint, and go on with --resume and a lower --lr"
            )

    def _keep_if_steady(self, growth: float) -> None:
        if growth <= min(_GROWN, 1 + _STEADY * self._replica.applied, _STEP * self._earlier_growth):
            self._good = _plain_state(self._server)
        self._earlier_growth = growth

    def _keep_if_best(self, loss: float, first: float) -> None:
        if loss < min(first, self._least_loss):
            self._least_loss, self._good = loss, _plain_state(self._server)


class LearningCheck:
    """Warns, once early and once at the end, if neither the noisy sums nor the test loss show any learning."""

    def __init__(self, replica: Replica, baseline: Baseline, tally: Tally, warn: Callable[[str], None]) -> None:
        self.evidence = Evidence(replica, baseline.weights, tally)
        self._replica, self._baseline, self._warn = replica, baseline, warn
        self._early = min(max(replica.setup.plan.rounds // 5, _EARLY[0]), _EARLY[1])

    def check(self) -> None:
        """After each update."""
        replica = self._replica
        if replica.applied == self._early and replica.round < replica.setup.plan.rounds:
            self._look("so far", ". The run goes on; Ctrl-C stops it, ready to resume")

    def finish(self) -> None:
        self._look("in this run", "")

    def _look(self, when: str, ending: str) -> None:
        tally, noisy = self.evidence.tally, self._replica.setup.plan.noise is not None
        if tally.found or tally.chance < _HINT:
            return
        signs = []
        if tally.rounds:
            signs.append(f"the sums of {tally.rounds} rounds {'look like pure noise' if noisy else 'are zero'}")
        if (first := self._baseline.first_loss) is not None:
            if self._baseline.loss() < first - _FALLEN * abs(first):
                return
            signs.append("the test loss has not fallen")
        causes = "clients without data, rows that are dropped or that make the model fail, a loss with no gradient"
        causes += ", or too much noise for this much data" if noisy else ""
        if noisy and first is None:
            ending = (
                f". A faint signal can also hide in the noise and still train the model: a test set would tell{ending}"
            )
        if signs:
            self._warn(
                f"there is no sign of learning from the data {when}: {', and '.join(signs)}. "
                f"Likely causes: {causes}. The clients' own logs may say more{ending}"
            )
