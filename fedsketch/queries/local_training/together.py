"""The steps of a group of clients whose minibatches are alike in shape."""

import itertools
import math
import warnings
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from fedsketch.clipping.batches import losses_of, size_of, take, tensors_of
from fedsketch.clipping.isolation import isolated
from fedsketch.clipping.memory import SavedBytes
from fedsketch.clipping.model import trainable
from fedsketch.clipping.parts import Unbatchable
from fedsketch.queries.local_training.local_steps import Client, LocalSteps
from fedsketch.queries.local_training.step import NeedsDense, Step, Weights
from fedsketch.queries.local_training.weights import Dense, LowRank


class Together:
    """For examples of one shape. It starts with a trial on one example of `client`, which raises as `train` does."""

    def __init__(self, local_steps: LocalSteps, client: Client) -> None:
        self._local_steps, self._parameters = local_steps, trainable(local_steps.model)
        linear = {
            id(each._parameters.get("weight")) for each in local_steps.model.modules() if isinstance(each, nn.Linear)
        }
        # The narrowest minibatch with which each weight is known to be no use in low rank.
        self._dense_from = {name: math.inf if id(p) in linear else 0 for name, p in self._parameters.items()}
        with isolated(local_steps.model, 0):
            saved = SavedBytes(local_steps.model)
            with torch.autograd.graph.saved_tensors_hooks(saved, lambda x: x):
                losses = losses_of(local_steps.model, local_steps.loss_fn, take(client[1], [0]))
        self._saved = saved.total + losses.nbytes
        self.train([(0, take(client[1], [0]))], 0.0)

    def bytes_each(self, width: int) -> int:
        """Roughly what a client needs: a pass, its factors until they are no smaller than their sum, and the sums."""
        dense = sum(p.nbytes for name, p in self._parameters.items() if width >= self._dense_from[name])
        low_rank = sum(p.nbytes for p in self._parameters.values()) - dense
        return self._saved * width + min(self._saved * width * self._local_steps.steps, 3 * low_rank) + 3 * dense

    def train(self, clients: Sequence[Client], lr: float) -> Weights:
        """Raises for a model that cannot run this way."""
        local_steps, weights = self._local_steps, Weights()
        width = local_steps.width(size_of(clients[0][1]))
        for name, p in self._parameters.items():
            weight = LowRank(p.detach(), lr, len(clients))
            weights[name] = weight.dense() if width >= self._dense_from[name] else weight
        with isolated(local_steps.model, 0) as keeps_state, warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would loop over the clients
            for step, (tensors, recur) in enumerate(self._minibatches(clients)):
                while True:
                    try:
                        Step(self._parameters, weights, tensors if recur else ()).run(
                            local_steps, clients[0][1], tensors, lr
                        )
                        break
                    except NeedsDense as need:
                        name, unfit = need.args[0], weights[need.args[0]]
                        assert isinstance(unfit, LowRank)
                        weights[name] = unfit.dense()
                        if step == 0:
                            self._dense_from[name] = width
                if keeps_state():
                    raise Unbatchable("the model keeps state")
                for each in weights.values():
                    if isinstance(each, LowRank):
                        each.end_step()
        return weights

    def _minibatches(self, clients: Sequence[Client]) -> Iterator[tuple[list[Tensor], bool]]:
        """Each step's stacked tensors, and whether they are those of every step."""
        local_steps, sizes = self._local_steps, [size_of(data) for _, data in clients]
        columns = list(zip(*(tensors_of(data) for _, data in clients), strict=True))
        if max(sizes) == local_steps.width(sizes[0]):
            yield from itertools.repeat(
                ([torch.stack(column).detach() for column in columns], local_steps.steps > 1), local_steps.steps
            )
            return
        chosen = torch.stack([local_steps.minibatches(seed, n) for (seed, _), n in zip(clients, sizes, strict=True)], 1)
        chosen = chosen.to(columns[0][0].device)  # (steps, clients, width)
        if sum(sizes) <= 2 * chosen.numel():  # most examples are used, so one copy of all pays for a gather a step
            pools = [torch.cat(column).detach() for column in columns]
            chosen += chosen.new_tensor([0, *itertools.accumulate(sizes[:-1])])[:, None]
            for indices in chosen:
                yield [pool.index_select(0, indices.flatten()).unflatten(0, indices.shape) for pool in pools], False
            return
        for indices in chosen:
            stacks = [column[0].new_empty(*indices.shape, *column[0].shape[1:]) for column in columns]
            for stack, column in zip(stacks, columns, strict=True):
                for out, x, index in zip(stack, column, indices, strict=True):
                    torch.index_select(x.detach(), 0, index, out=out)
            yield stacks, False


def all_finite(weights: Weights) -> bool:
    """A grouped convolution may pad one client's channels with the next one's times zero, which a NaN survives."""
    return all(weight.is_finite() for weight in weights.values() if isinstance(weight, Dense))
