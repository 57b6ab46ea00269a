"""Checks of what users hand to the public sketches."""

from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsketch.errors import FedsketchError


def _plain(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor | np.ndarray | np.generic) and value.ndim == 0 else value


def whole(name: str, value: Any, least: int, most: int | None = None) -> int:
    value = _plain(value)
    if not isinstance(value, int | float) or value % 1 != 0 or value < least or (most is not None and most < value):
        span = f"of at least {least}" if most is None else f"from {least} to {most}"
        raise FedsketchError(f"{name} must be a whole number {span}, not {_shown(value)}")
    return int(value)


def finite(name: str, value: Any) -> float:
    value = _plain(value)
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise FedsketchError(f"{name} must be a finite number, not {_shown(value)}")
    return float(value)


def _shown(value: object) -> str:
    return repr(value) if value is None or isinstance(value, Real | str) else type(value).__name__


def usable_device(device: Any) -> torch.device:
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        raise FedsketchError(f"{device!r} is not a device: use 'cpu', 'cuda' or 'cuda:N'") from None
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise FedsketchError(f"cannot use {parsed}: torch sees {torch.cuda.device_count()} CUDA devices")
    return parsed


def tensor(name: str, value: Any) -> Tensor:
    """Arrays are accepted where MPI code assigns what it has received. They are not copied."""
    if not isinstance(value, Tensor | np.ndarray):
        raise FedsketchError(f"{name} must be a tensor or an array, not {type(value).__name__}")
    return torch.as_tensor(value).detach()


def require_format(state: dict[str, Any], known: int, what: str) -> None:
    if state.get("format") != known:
        raise FedsketchError(f"this {what} was stored in format {state.get('format')}, but this release reads {known}")
