"""What is needed to watch or replace torch's kernels, below autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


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
