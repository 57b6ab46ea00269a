"""The optimizer that holds k, and applies the update that `SketchedSum` leaves in `.grad`."""

from collections.abc import Callable
from typing import Any

import torch

from fedsketch.errors import FedsketchError

_WRAPPER = "_sketched_sgd"


class SketchedSGD(torch.optim.Optimizer):
    """Wraps a `torch.optim.SGD` and shares its parameter groups, so a scheduler may drive either.

    Args:
        opt: gives the learning rates, momentum and weight decay. Its own `step` must not be called.
        k: how many coordinates an update has, beside the parameters that are not sketched.
        accumulateError: whether workers keep what an update leaves out.
        p1: if not 0, workers sketch only their top `p1 * k`.
        p2: if not 0, a second exchange collects exact values for `p2 * k` candidates.
        transferHalf: whether workers send 16-bit values.
    """

    def __init__(
        self,
        opt: torch.optim.SGD,
        k: int,
        accumulateError: bool = True,
        p1: int | None = 0,
        p2: int | None = 0,
        transferHalf: bool = False,
    ) -> None:
        if not isinstance(opt, torch.optim.SGD):
            raise FedsketchError(f"SketchedSGD wraps torch.optim.SGD, not {type(opt).__name__}")
        for option in ("nesterov", "dampening", "maximize"):
            if any(group[option] for group in opt.param_groups):
                raise FedsketchError(f"SketchedSGD does not support SGD's {option}")
        super().__init__(opt.param_groups, opt.defaults)
        self.opt, self.k, self.p1, self.p2 = opt, k, p1, p2
        self.doAccumulateError, self.doTransferHalf = accumulateError, transferHalf
        self._share()

    def _share(self) -> None:
        self.opt.param_groups = self.param_groups
        setattr(self.opt, _WRAPPER, self)

    def __getstate__(self) -> dict[str, Any]:
        own = ("opt", "k", "p1", "p2", "doAccumulateError", "doTransferHalf")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # `load_state_dict` comes through here too, with new groups
        self._share()

    def _common(self, name: str) -> float:
        values = {group[name] for group in self.param_groups}
        if len(values) > 1:
            raise FedsketchError(f"the parameter groups must have one {name}, and have {sorted(values)}")
        return float(values.pop())

    @property
    def momentum(self) -> float:
        return self._common("momentum")

    @momentum.setter
    def momentum(self, value: float) -> None:
        for group in self.param_groups:
            group["momentum"] = value

    @property
    def weight_decay(self) -> float:
        return self._common("weight_decay")

    @weight_decay.setter
    def weight_decay(self, value: float) -> None:
        for group in self.param_groups:
            group["weight_decay"] = value

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Subtracts each `.grad`, which already holds the learning rate, momentum and weight decay."""
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.sub_(parameter.grad)
        return loss

    def step_and_update_lr(self) -> None:
        self.step()


def wrapper_of(opt: torch.optim.Optimizer) -> SketchedSGD:
    """A `SketchedSum` may be given the plain optimizer, even before that is wrapped."""
    wrapper = getattr(opt, _WRAPPER, opt)
    if not isinstance(wrapper, SketchedSGD):
        raise FedsketchError("SketchedSum needs its optimizer wrapped, as in SketchedSGD(opt, k), before backward")
    return wrapper
