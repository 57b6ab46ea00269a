"""GPU kernels that are trusted only after they have agreed with their reference.

A kernel is compiled anew for each device, type and number of rows, so each such variant is checked at its first use.
The check reads nothing of the call but that variant: its input is made up, and it draws no secret. Which code serves a
call is therefore a function of the call's shapes and types, and never of an earlier call's values.
"""

import functools
import os
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.kernels.device_faults import is_capturing, is_device_fault
from fedsketch.kernels.hashing import RotatedHash

SWITCH = "FEDSKETCH_GPU_KERNELS"  # 0 turns them off, for a kernel that crashes the process
_ROUNDINGS = 64  # a result may be off by this many steps of its type, at the size of its largest value
_warned: set[str] = set()


class Variant(NamedTuple):
    kernel: str
    device: torch.device
    dtypes: tuple[torch.dtype, ...]  # of the arguments that are tensors
    rows: int  # of the hash, or 0 if there is none

    @classmethod
    def of(cls, kernel: str, args: tuple) -> "Variant":
        dtypes = tuple(x.dtype for x in args if isinstance(x, Tensor))
        return cls(kernel, args[0].device, dtypes, next((x.rows for x in args if isinstance(x, RotatedHash)), 0))


@dataclass(frozen=True)
class Case:
    """`arguments(rows, scale)` makes up a call, about `scale` times the smallest. `outcome` is what must agree."""

    arguments: Callable[[int, int], tuple]
    outcome: Callable[[tuple, Any], tuple[Tensor, ...]] = lambda _, found: (
        found if isinstance(found, tuple) else (found,)
    )
    rows: int = 1  # in a typical call

    def call_for(self, variant: Variant, scale: int = 1) -> tuple:
        dtypes, args = iter(variant.dtypes), self.arguments(variant.rows, scale)
        return tuple(x.to(variant.device, next(dtypes)) if isinstance(x, Tensor) else x for x in args)


class Checked:
    """Has the functions of `reference`. Those with a case go to the module that `load` returns, if they pass it."""

    def __init__(self, library: str, load: Callable[[], Any], reference: Any, cases: Mapping[str, Case]) -> None:
        self.library, self.reference, self.cases = library, reference, cases
        self._load = load
        self._faults: dict[Variant, str | None] = {}
        self._failed_calls: set[tuple] = set()

    def __getattr__(self, name: str) -> Callable:
        return functools.partial(self._run, name) if name in self.cases else getattr(self.reference, name)

    @functools.cached_property
    def kernels(self) -> Any:
        """The module, or a text that says why there is none."""
        if os.environ.get(SWITCH) == "0":
            _warned.add(self.library)
            return f"{SWITCH} is 0"
        try:
            return self._load()
        except Exception as error:
            return cause_of(error)

    def typical(self, kernel: str, device: torch.device) -> Variant:
        case = self.cases[kernel]
        return Variant.of(kernel, case.arguments(case.rows, 1))._replace(device=device)

    def fault(self, variant: Variant) -> str | None:
        """Why the kernel is not used, or None if it is."""
        if variant not in self._faults:
            if is_capturing(variant.device):
                raise FedsketchError("a kernel is checked at its first use, so run it once before capturing a graph")
            # Torch keeps autocast and the modes that watch a pass for each thread, so a new one has none of them.
            with ThreadPoolExecutor(1) as thread:
                self._faults[variant] = thread.submit(self._check, variant).result()
        return self._faults[variant]

    def _check(self, variant: Variant) -> str | None:
        if isinstance(self.kernels, str):
            return self.kernels
        case = self.cases[variant.kernel]

        def outcome(module: Any) -> list[Tensor]:
            args = case.call_for(variant)
            return [x.cpu() for x in case.outcome(args, getattr(module, variant.kernel)(*args))]

        expected = outcome(self.reference)
        try:
            found = outcome(self.kernels)
        except Exception as error:
            if is_device_fault(error):  # the reference would fare no better, and free memory depends on the data
                raise
            return f"{variant.kernel} fails with {cause_of(error)}"
        agrees = len(found) == len(expected) and all(map(_agree, found, expected))
        return None if agrees else f"{variant.kernel} disagrees with its reference"

    def _run(self, name: str, *args: Any) -> Any:
        """A kernel that has passed may still fail to build for other shapes. Only calls of those shapes fall back."""
        fault = self.fault(Variant.of(name, args))
        if fault is None and not (self._failed_calls and _form(name, args) in self._failed_calls):
            try:
                return getattr(self.kernels, name)(*args)
            except Exception as error:
                if is_device_fault(error):
                    raise
                self._failed_calls.add(_form(name, args))
                fault = f"{name} fails on some shapes with {type(error).__name__}"  # its text might quote a secret key
        if fault and self.library not in _warned:
            _warned.add(self.library)
            warnings.warn(
                f"slower code with the same results stands in for {self.library} kernels that do not work here, which "
                f"`fedsketch doctor` lists: {fault}",
                stacklevel=2,
            )
        return getattr(self.reference, name)(*args)


def cause_of(error: BaseException) -> str:
    """On one short line."""
    text = " ".join(str(error).split())
    if isinstance(error, FedsketchError):
        return text
    return f"{type(error).__name__}: {text if len(text) <= 300 else f'{text[:150]} ... {text[-150:]}'}"


def _form(name: str, args: tuple) -> tuple:
    hashes = (x.describe() for x in args if isinstance(x, RotatedHash))
    return name, *hashes, *((x.device, x.dtype, x.shape, x.stride()) for x in args if isinstance(x, Tensor))


def _agree(found: Tensor, expected: Tensor) -> bool:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(found, expected)
    return bool(((found - expected).abs() <= _ROUNDINGS * torch.finfo(expected.dtype).eps * expected.abs().max()).all())
