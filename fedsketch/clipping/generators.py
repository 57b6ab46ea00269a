"""Where a model's random draws come from, and ways for a check to hold them still."""

import contextlib
import pickle
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

Generator = torch.Generator | np.random.Generator | np.random.RandomState | random.Random

_DRAWS = ("rand", "randn", "rand_like", "randn_like", "normal", "normal_", "uniform_", "bernoulli", "bernoulli_")
_MOST_CONSTANT = 500  # draws in a pass. A loop that draws until it likes the result must end
_OF_TORCH = frozenset(vars(nn.Module()))


def own_generators(model: nn.Module) -> list[Generator]:
    """Those among the modules' attributes, or directly inside one. The system's cannot be seeded, nor foreseen."""

    def inside(value: Any) -> Sequence[Any]:
        if isinstance(value, list | tuple):
            return value
        own = value if isinstance(value, dict) else getattr(value, "__dict__", None)
        return list(own.values()) if isinstance(own, dict) else ()

    attributes = [x for module in model.modules() for name, x in vars(module).items() if name not in _OF_TORCH]
    found = (x for value in attributes for x in (value, *inside(value)) if isinstance(x, Generator))
    return list({id(x): x for x in found if not isinstance(x, random.SystemRandom)}.values())


def states_outside_torch(own: Sequence[Generator]) -> bytes:
    """It changes with each draw from NumPy or Python."""
    others = [x for x in own if not isinstance(x, torch.Generator)]
    return b"".join(map(pickle.dumps, (random.getstate(), np.random.get_state(), *others)))


@contextlib.contextmanager
def same_draws_outside_torch() -> Iterator[None]:
    of_numpy, of_python = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)


class GlobalDraws(TorchFunctionMode):
    """Sends the draws from other torch generators to the global one, which a check can put back."""

    has_own_generator = False

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if kwargs and isinstance(kwargs.get("generator"), torch.Generator):
            self.has_own_generator, kwargs = True, kwargs | {"generator": None}
        return func(*args, **(kwargs or {}))


class ConstantDraws(GlobalDraws):
    """Makes the usual random tensors constant, so that a random loss can be compared across batch sizes."""

    def __enter__(self) -> "ConstantDraws":
        self._left = _MOST_CONSTANT
        return super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result, name = super().__torch_function__(func, types, args, kwargs), getattr(func, "__name__", "")
        if self._left and name == "randint":
            result.fill_((kwargs or {}).get("low", args[0] if len(args) > 1 and isinstance(args[1], int) else 0))
        elif self._left and name in _DRAWS:
            result.detach().fill_(1 if name.startswith("bernoulli") else 0.5)
        else:
            return result
        self._left -= 1
        return result
