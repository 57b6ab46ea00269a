"""Pooling has no weights. Its rule only lets the pass choose the kernel."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.recorder import Recorder, rule


@rule(F.max_pool2d)
def max_pool(recorder: Recorder, func: Callable, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    return NotImplemented if recorder.parts(input) else recorder.functional.max_pool2d(input, *args, **kwargs)
