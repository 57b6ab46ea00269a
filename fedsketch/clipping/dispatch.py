"""What is needed to watch or replace torch's kernels, below autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_DRAWS = {aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.uniform_, aten.normal_}
_MASKS = {aten.bernoulli, aten.bernoulli_}


class KernelMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first kernel would import torch's compiler, which takes seconds."""
        return False


def tensors_in(*values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def is_random(func: Any, args: tuple, kwargs: dict[str, Any]) -> bool:
    """Whether a kernel draws random numbers. Torch marks attention so even without dropout."""
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return False
    names = [argument.name for argument in func._schema.arguments]
    return "dropout_p" not in names or bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def without_chance(func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Runs a kernel with constants for its usual draws. Draws would hide what else depends on a row's place."""
    names = [argument.name for argument in func._schema.arguments]
    if func.overloadpacket is aten.native_dropout or "dropout_p" in names:
        place = names.index("dropout_p" if "dropout_p" in names else "p")
        args = tuple(0.0 if at == place else value for at, value in enumerate(args))
        kwargs = {name: 0.0 if name == names[place] else value for name, value in kwargs.items()}
    result = func(*args, **kwargs)
    if func.overloadpacket in _DRAWS | _MASKS:
        result.fill_(1 if func.overloadpacket in _MASKS else 0.5)
    return result


class WithoutChance(KernelMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return without_chance(func, args, kwargs or {})
