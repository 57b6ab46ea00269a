"""The planned steps, and the count of those taken. The count is saved and loaded with the optimizer's state."""

import math

from torch.optim import Optimizer

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting

_KEY, _VERSION = "fedsketch", 1


class Spending:
    def __init__(self, rate: float, planned: int, delta: float, target: float | None, multiplier: float | None) -> None:
        if (target is None) == (multiplier is None):
            raise FedsketchError("give either target_epsilon or noise_multiplier")
        if not accounting.LEAST_DELTA <= delta < 1:
            raise FedsketchError(f"target_delta must be at least {accounting.LEAST_DELTA:g} and below 1, not {delta}")
        if target is not None:
            if not 0 < target < accounting.MOST_EPSILON:
                raise FedsketchError(f"target_epsilon must lie between 0 and {accounting.MOST_EPSILON:g}, not {target}")
            multiplier = accounting.calibrate(target, rate, planned, delta)
        assert multiplier is not None
        if not accounting.LEAST_MULTIPLIER <= multiplier <= accounting.MOST_MULTIPLIER:
            raise FedsketchError(
                f"noise_multiplier must lie between {accounting.LEAST_MULTIPLIER:g} and "
                f"{accounting.MOST_MULTIPLIER:g}, not {multiplier}"
            )
        if accounting.epsilon(multiplier, rate, planned, delta) == math.inf:
            raise FedsketchError(f"noise_multiplier {multiplier:g} protects nobody over {planned} steps: raise it")
        self.rate, self.planned, self.delta, self.multiplier = rate, planned, delta, float(multiplier)
        self.run = self.steps = 0  # `run` names this run, and keys its hashes

    def epsilon(self) -> float:
        return accounting.epsilon(self.multiplier, self.rate, self.steps, self.delta)

    def steps_left(self) -> int:
        """Raises if there is none."""
        if self.steps >= self.planned:
            raise FedsketchError(f"all {self.planned} planned steps are taken, and another would exceed the budget")
        return self.planned - self.steps

    def charge(self, optimizer: Optimizer) -> None:
        self.steps_left()
        self.steps += 1
        self._record(optimizer)

    def follow(self, optimizer: Optimizer) -> None:
        """Takes up the count in the optimizer's state, now and whenever one is loaded. It never goes down."""
        self._take_up(optimizer.state_dict())
        optimizer.register_load_state_dict_pre_hook(lambda _, state: self._take_up(state))
        optimizer.register_load_state_dict_post_hook(self._record)
        self._record(optimizer)

    def _record(self, optimizer: Optimizer) -> None:
        # A parameter group keeps unknown keys, so the count survives a load that comes before make_private.
        facts = {"run": self.run, "steps": self.steps, "sample_rate": self.rate, "noise_multiplier": self.multiplier}
        optimizer.param_groups[0][_KEY] = {"version": _VERSION, **facts}

    def _take_up(self, state: dict) -> None:
        saved = state["param_groups"][0].get(_KEY)
        if saved is None:
            return
        if saved["version"] != _VERSION:
            raise FedsketchError(f"the optimizer's state has privacy record {saved['version']}: upgrade fedsketch")
        if saved["steps"] == 0:
            return
        # Steps with more noise are charged as if they had this much.
        if saved["sample_rate"] != self.rate or saved["noise_multiplier"] < self.multiplier:
            raise FedsketchError(
                f"the saved steps had sample rate {saved['sample_rate']!r} and noise_multiplier "
                f"{saved['noise_multiplier']!r}, not {self.rate!r} and {self.multiplier!r}: resume with their settings"
            )
        if self.steps and saved["run"] != self.run:
            raise FedsketchError("this state is from another run: load it before the first step")
        self.run, self.steps = saved["run"], max(self.steps, saved["steps"])
