"""Keeps `torch.compile` out of the clipper, whose rules must see each function that a model calls."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def never_compiled(function: Callable[P, R]) -> Callable[P, R]:
    """A compiled caller does not trace `function`, and a compiled model inside it runs as it is written.

    Torch's own decorator imports the compiler, which takes seconds. Nothing can be compiled until that has happened.
    """

    @torch._disable_dynamo
    def eagerly(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch.compiler.set_stance("force_eager"):
            return function(*args, **kwargs)

    @functools.wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return eagerly(*args, **kwargs)
        return function(*args, **kwargs)

    return guarded
