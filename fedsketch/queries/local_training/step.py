"""One step of many clients at once.

The model runs under `vmap`, where it sees one client's minibatch and cannot reach another's, even if it mixes the
examples that it sees. Whatever `vmap` cannot do, such as a branch on the data, raises.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from fedsketch.clipping.batches import Batch, losses_of, with_tensors
from fedsketch.clipping.parts import Unbatchable
from fedsketch.queries.local_training.local_steps import LocalSteps
from fedsketch.queries.local_training.rules import RULES, AcrossClients
from fedsketch.queries.local_training.weights import Dense, Factors, LowRank

Weights = dict[str, Dense | LowRank]
_DESCRIPTIONS = [getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim")]


class NeedsDense(Exception):
    """The weight that it names cannot stay in low rank."""


class Step(TorchFunctionMode):
    """Gives each client its own weights wherever the model uses a parameter."""

    def __init__(self, parameters: dict[str, nn.Parameter], weights: Weights, recurring: Sequence[Tensor]) -> None:
        super().__init__()
        self._parameters, self._weights = parameters, weights
        self._names = {id(p): name for name, p in parameters.items()}
        self._recurring = {x.untyped_storage().data_ptr() for x in recurring}
        self._taps: list[tuple[Tensor, Dense | Factors]] = []

    def run(self, local_steps: LocalSteps, like: Batch, tensors: Sequence[Tensor], lr: float) -> None:
        """Adds each client's gradient to the weights. `tensors` are those of a batch `like`, stacked."""

        def loss(local: dict[str, Tensor], *minibatch: Tensor) -> Tensor:
            self._local, self._anchor = local, minibatch[0]
            with self:
                return losses_of(local_steps.model, local_steps.loss_fn, with_tensors(like, minibatch)).mean()

        dense = {name: weight for name, weight in self._weights.items() if isinstance(weight, Dense)}
        current = {name: weight.current() for name, weight in dense.items()}
        self._taps += zip(current.values(), dense.values(), strict=True)
        versions = [(x, x._version) for x in (*tensors, *current.values())]
        total = torch.vmap(loss, randomness="error")(current, *tensors).sum()
        if any(x._version != version for x, version in versions):
            raise Unbatchable("the model writes to its batch or its weights")
        found = torch.autograd.grad(total, [*(x for x, _ in self._taps), *self._parameters.values()], allow_unused=True)
        if any(gradient is not None for gradient in found[len(self._taps) :]):
            raise Unbatchable("a parameter is used out of sight, as in TorchScript")
        for weight in self._weights.values() if local_steps.proximal else ():
            weight.scale(local_steps.decay(lr))
        for (_, receiver), gradient in zip(self._taps, found, strict=False):
            if gradient is not None:
                receiver.add(gradient)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        if func in _DESCRIPTIONS:
            return func(*args)
        if func is F.linear and len(args) > 1 and (name := self._names.get(id(args[1]))) and name not in self._local:
            return self._linear(name, *self._own((args[0], args[2] if len(args) > 2 else kwargs.get("bias"))))
        args, kwargs = self._own((args, kwargs))
        return RULES[func](self._anchor, *args, **kwargs) if func in RULES else func(*args, **kwargs)

    def _own(self, arguments: Any) -> Any:
        def own(parameter: nn.Parameter) -> Tensor:
            name = self._names.get(id(parameter))
            if name is not None and name not in self._local:
                raise NeedsDense(name)
            return parameter if name is None else self._local[name]

        return tree_map_only(nn.Parameter, own, arguments)

    def _linear(self, name: str, x: Tensor, bias: Tensor | None) -> Tensor:
        weight = self._weights[name]
        assert isinstance(weight, LowRank)

        def linear(x: Tensor) -> Tensor:
            rows = x.reshape(len(x), -1, x.shape[-1])
            recurs = rows.untyped_storage().data_ptr() in self._recurring
            if not weight.holding(rows) and not weight.pays(rows.shape[1]):
                raise NeedsDense(name)
            y, factors = weight.linear(rows, recurs)
            self._taps.append((y, factors))
            return y.view(*x.shape[:-1], -1)

        y = AcrossClients.apply(linear, self._anchor, x)
        return y.clone() if bias is None else y + bias  # a copy, which the model may write to
