"""Tries a plug-in on made-up values before a run begins, so that a mistake in it costs no round and no epsilon.

These checks find slips. The guarantee does not rest on them.
"""

import copy
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.federation.replica import Replica
from fedsketch.federation.server import MOST_MEMORY
from fedsketch.methods import Method, WorkerMethod, sparse
from fedsketch.methods.base import Tensors
from fedsketch.optim import Optimizer
from fedsketch.sketch.quantising import dequantise, quantise

_ROUNDS = 2  # the second meets the state that the first has left
_SAME_EVERYWHERE = "every process must get the same from the same arguments: draw nothing, and keep nothing on self"


def check_plugins(replica: Replica) -> None:
    """Leaves the replica as it was. Built-in classes are not tried."""
    for plugin, check in ((replica.method, _check_method), (replica.setup.optimizer, _check_optimizer)):
        if not type(plugin).__module__.startswith("fedsketch."):
            with torch.random.fork_rng(devices=[]):
                check(_Trial(copy.deepcopy(plugin), replica.weights), replica)


class _Trial:
    def __init__(self, plugin: Method | Optimizer, like: Tensor) -> None:
        self.plugin: Any = plugin
        self._like, self._random = like, torch.Generator().manual_seed(0)

    def made_up(self, length: int) -> Tensor:
        return torch.randn(length, generator=self._random).to(self._like)

    def require(self, holds: object, hook: str, fault: str) -> None:
        if not holds:
            raise FedsketchError(f"{type(self.plugin).__name__}.{hook} {fault}")

    def call(self, hook: str, *arguments: object) -> Any:
        try:
            return getattr(self.plugin, hook)(*arguments)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)[1:]
            place = f" at {Path(frames[0].filename).name}:{frames[0].lineno}" if frames else ""
            raise FedsketchError(
                f"{type(self.plugin).__name__}.{hook} failed on made-up values{place}: "
                f"{type(error).__name__}: {' '.join(str(error).split())}"
            ) from error

    def message(self, hook: str, *arguments: object) -> Tensors:
        found = self.call(hook, *arguments)
        self.require(_are_tensors(found), hook, f"must return a dict of tensors by name, not {_described(found)}")
        for name, x in found.items():
            self.require(name != "count" and not name.endswith(".scale"), hook, f"uses the reserved name {name!r}")
            self.require(x.dim(), hook, f"returns {name!r} without a dimension: give it the shape (1,)")
        return found

    def vector(self, length: int, hook: str, *arguments: object) -> Tensor:
        found = self.call(hook, *arguments)
        fits = isinstance(found, Tensor) and found.shape == (length,) and found.is_floating_point()
        self.require(fits, hook, f"must return a float tensor of shape ({length},), not {_described(found)}")
        return found

    def require_state(self, hook: str, state: Tensors, *lent: Tensor) -> None:
        """`lent` are tensors that the run goes on to overwrite."""
        self.require(_are_tensors(state), hook, f"must keep only tensors in its state, not {_described(state)}")
        taken = {x.untyped_storage().data_ptr() for x in lent}
        for name, x in state.items():
            self.require(
                not x.numel() or x.untyped_storage().data_ptr() not in taken,
                hook,
                f"keeps {name!r} in memory that an argument or another entry also uses: keep a clone",
            )
            taken.add(x.untyped_storage().data_ptr())

    def require_repeatable(self, hook: str, result: Callable[[], Tensor]) -> None:
        self.require(
            torch.allclose(result(), result(), rtol=1e-4, atol=1e-6, equal_nan=True),
            hook,
            f"gives another result when it is called again, but {_SAME_EVERYWHERE}",
        )


def _are_tensors(found: object) -> bool:
    return isinstance(found, dict) and all(isinstance(k, str) and isinstance(x, Tensor) for k, x in found.items())


def _described(found: object) -> str:
    if isinstance(found, dict):
        return "{" + ", ".join(f"{name!r}: {_described(found[name])}" for name in sorted(found, key=str)) + "}"
    if isinstance(found, Tensor):
        return f"{str(found.dtype).removeprefix('torch.')} {tuple(found.shape)}"
    return type(found).__name__


def _as_received(message: Tensors, bits: int) -> Tensors:
    return dequantise(quantise({name: x.clone() for name, x in message.items()}, bits))


def _mean_of_uploads(trial: _Trial, replica: Replica, round: int, memory: Tensors) -> Tensors:
    """What `broadcast` gets from a cohort of one client."""
    method, bits = trial.plugin, replica.setup.upload_bits
    usual = trial.message("upload", torch.zeros_like(trial.made_up(method.cells)), 0, {})
    upload = trial.message("upload", trial.made_up(method.cells), round, memory)
    trial.require_state("upload", memory)
    size = sum(x.nbytes for x in memory.values())
    trial.require(size <= MOST_MEMORY * replica.weights.nbytes, "upload", f"keeps over {MOST_MEMORY} models' bytes")
    forms = _described(usual), _described(upload)
    trial.require(forms[0] == forms[1], "upload", f"must always have one form, but had {forms[0]} and then {forms[1]}")
    decoded = [trial.message("decode", _as_received(each, bits)) for each in (usual, upload)]
    trial.require(_described(decoded[0]) == _described(decoded[1]), "decode", "must always return one form")
    mean = {name: x.to(replica.weights.dtype) for name, x in decoded[1].items()}
    if (index := trial.call("request", mean, round)) is None:
        return mean
    fits = isinstance(index, Tensor) and sparse.is_index(index, method.size)
    trial.require(fits, "request", f"must return None, or a tensor of ascending integers below {method.size}")
    exact = trial.vector(len(index), "answer", sparse.narrow(index, method.size), memory)
    return mean | {"requested": index, "exact": exact.clone()}


def _check_method(trial: _Trial, replica: Replica) -> None:
    method, on_server, on_client = trial.plugin, Tensors(), Tensors()
    on_workers, length = isinstance(method, WorkerMethod), len(replica.weights)
    for round in range(_ROUNDS):
        seed = trial.call("hash_seed", round)
        trial.require(isinstance(seed, int), "hash_seed", f"must return an int, not {_described(seed)}")
        if on_workers:
            mean = _mean_of_uploads(trial, replica, round, on_client)
        else:
            mean = {"table": trial.made_up(method.cells)}
        broadcast = _as_received(trial.message("broadcast", mean, round, on_server), replica.setup.broadcast_bits)
        trial.require_state("broadcast", on_server)
        if on_workers:
            trial.call("reset_error", _as_received(broadcast, 32), round, on_client)

        def gradient(broadcast: Tensors = broadcast, round: int = round) -> Tensor:
            if type(method).direction is Method.direction:
                return trial.vector(length, "estimate", _as_received(broadcast, 32), round)
            return trial.vector(length, "direction", _as_received(broadcast, 32), round, {})

        trial.require_repeatable("estimate", gradient)


def _check_optimizer(trial: _Trial, replica: Replica) -> None:
    state, first, lr = Tensors(), trial.made_up(len(replica.weights)), replica.setup.learning_rate(0)

    def step(gradient: Tensor, state: Tensors) -> Tensor:
        weights, lent = first.clone(), gradient.clone()
        returned = trial.call("step", weights, lent, lr, state)
        lost = isinstance(returned, Tensor) and returned is not weights
        trial.require(not lost, "step", "returns a tensor, but must change the weights in place")
        trial.require(lent.equal(gradient), "step", "changes the gradient, which holds the run's momentum")
        trial.require_state("step", state, weights, lent)
        return weights

    for _ in range(_ROUNDS):
        gradient = trial.made_up(len(first))
        trial.require_repeatable("step", lambda: step(gradient, copy.deepcopy(state)))  # noqa: B023
        step(gradient, state)
