"""A sum of losses whose backward pass runs one round of a compression method over simulated workers."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.federation.round import finish_at_once
from fedsketch.methods.base import Options, Tensors, bind
from fedsketch.methods.error_feedback import ErrorFeedback, WorkerErrorFeedback
from fedsketch.methods.mask import whole_names
from fedsketch.sketch.quantising import dequantise, quantise
from fedsketch.sketchedsgd.choice import choose, count, method_name
from fedsketch.sketchedsgd.optimizer import wrapper_of


class SketchedSum:
    """`summer(losses).backward()` deals the batch to `numWorkers`, and adds their compressed update to `.grad`.

    Args:
        opt: a `SketchedSGD`, or the optimizer that one wraps. Its trainable parameters are fixed here.
        c, r: the sketch's columns and rows, for method `sketch`.
        numBlocks: has no effect, as there are no hash tables to shrink.
        method: `sketch`, `trueTopk`, `localTopk`, `randomK`, `signum` or `Pkk`.
        doTrueTopk, doLocalTopk, doRandomK: the older way to give `method`.
    """

    def __init__(
        self,
        opt: torch.optim.Optimizer,
        c: int,
        r: int,
        numWorkers: int,
        numBlocks: int = 1,
        method: str = "sketch",
        *,
        doTrueTopk: bool = False,
        doLocalTopk: bool = False,
        doRandomK: bool = False,
    ) -> None:
        self.opt, self.c, self.r, self.numWorkers = opt, c, r, count("numWorkers", numWorkers, 1)
        self.method = method_name(method, trueTopk=doTrueTopk, localTopk=doLocalTopk, randomK=doRandomK)
        self._parameters = [p for group in opt.param_groups for p in group["params"] if p.requires_grad]
        named = dict(nn.ParameterList(self._parameters).named_parameters())
        # Methods read only shapes, from stand-ins that stay trainable if a parameter is frozen later.
        self._model = nn.ParameterList(torch.empty_like(p, device="meta") for p in self._parameters)
        whole = whole_names(named, [], 0)
        self._size = sum(p.numel() for name, p in named.items() if name not in whole)
        self._options = Options(whole=whole)
        if self.method == "sketch":
            self._options = Options(whole=whole, columns=count("c", c, 1), rows=count("r", r, 1))
        self._built: tuple[tuple[type[ErrorFeedback], Options], ErrorFeedback] | None = None
        self._memories: list[Tensors] = []
        self._round = 0
        self.loss: Tensor | None = None

    def __call__(self, loss: Tensor) -> Self:
        """`loss` is not reduced: its first axis runs over the batch."""
        if not isinstance(loss, Tensor) or loss.dim() == 0:
            raise FedsketchError("SketchedSum needs a loss for each example: use reduction='none'")
        self.loss = loss
        return self

    def _losses(self) -> Tensor:
        if self.loss is None:
            raise FedsketchError("SketchedSum has no loss yet: call it on one first")
        return self.loss

    def item(self) -> float:
        return float(self._losses().detach().sum())

    def mul(self, factor: float | Tensor) -> Self:
        self.loss = self._losses() * factor
        return self

    def div(self, factor: float | Tensor) -> Self:
        self.loss = self._losses() / factor
        return self

    __mul__ = __rmul__ = mul
    __truediv__ = div

    def backward(self, doAggregate: bool = True, flushVs: bool = False) -> int:
        """Returns how many coordinates the update has.

        Without `doAggregate` the workers only add to their momentum and error. With `flushVs` the update is all
        of their error, uncompressed, and they start afresh.
        """
        if flushVs and not doAggregate:
            raise FedsketchError("flushVs makes an update, so it needs doAggregate")
        method = self._method()
        gradients = zip(self._gradients(), self._memories, strict=True)
        if doAggregate and not flushVs:
            return self._store(self._exchange(method, gradients))
        for gradient, memory in gradients:
            method.accumulate(gradient, memory)
        if not flushVs:
            return 0
        error = torch.stack([memory["error"] for memory in self._memories]).sum(0)
        for memory in self._memories:
            memory.clear()
        return self._store(method.mask.join(error[: method.size], error[method.size :]))

    def _method(self) -> ErrorFeedback:
        """Scripts change k and the momentum as they train, so the choice is made again at each step."""
        opt = wrapper_of(self.opt)
        choice = kind, options = choose(self.method, opt, self._options, self._size)
        if self._built is None or self._built[0] != choice:
            self._built = choice, bind(kind(), self._model, options)
        method = self._built[1]
        if not self._memories:
            # Linear workers add up to one that has the whole batch, and that takes a single backward pass.
            nonlinear = isinstance(method, WorkerErrorFeedback) and not method.is_linear
            apart = nonlinear or (self.method == "sketch" and options.truncate)
            self._memories = [{} for _ in range(self.numWorkers if apart else 1)]
        elif len(self._memories) < self.numWorkers and self.method == "sketch" and options.truncate:
            raise FedsketchError("p1 cannot be switched on once training has begun")
        return method

    def _groups(self) -> list[dict]:
        """The group of each parameter."""
        groups = {id(p): group for group in self.opt.param_groups for p in group["params"]}
        return [groups[id(p)] for p in self._parameters]

    def _gradients(self) -> Iterator[Tensor]:
        """Each worker's flat gradient, with its share of the weight decay."""
        losses, workers, groups = self._losses(), len(self._memories), self._groups()
        live = [p for p in self._parameters if p.requires_grad]
        for worker in range(workers):
            loss = losses[worker * len(losses) // workers : (worker + 1) * len(losses) // workers].sum()
            found = torch.autograd.grad(loss, live, retain_graph=worker < workers - 1, allow_unused=True)
            gradients, pieces = dict(zip(live, found, strict=True)), []
            for p, group in zip(self._parameters, groups, strict=True):
                piece = torch.zeros_like(p) if (gradient := gradients.get(p)) is None else gradient.to_dense()
                piece = piece.to(torch.promote_types(p.dtype, torch.float32))
                if group["weight_decay"] and p.requires_grad:
                    piece = piece.add(p.detach(), alpha=group["weight_decay"] / workers)
                pieces.append(piece.flatten())
            yield torch.cat(pieces)

    def _sent(self, tensors: Tensors) -> Tensors:
        if not wrapper_of(self.opt).doTransferHalf:
            return tensors
        return {name: x.to(tensors[name].dtype) for name, x in dequantise(quantise(tensors, 16)).items()}

    def _exchange(self, method: ErrorFeedback, gradients: Iterator[tuple[Tensor, Tensors]]) -> Tensor:
        round, memories, total = self._round, self._memories, dict[str, Tensor]()
        worker = method if isinstance(method, WorkerErrorFeedback) else None  # trueTopk works on the server alone
        for gradient, memory in gradients:
            sent = self._sent(worker.upload(gradient, round, memory) if worker else {"table": gradient})
            total = {name: total.get(name, 0) + x for name, x in (worker.decode(sent) if worker else sent).items()}

        def exact_sum(index: Tensor) -> Tensor:
            assert worker
            return torch.stack([self._sent({"exact": worker.answer(index, x)})["exact"] for x in memories]).sum(0)

        broadcast = finish_at_once(method, total, round, memories[0], exact_sum)
        if worker:
            for memory in memories:
                worker.reset_error(broadcast, round, memory)
        self._round += 1
        return method.direction(broadcast, round, {})

    def _store(self, update: Tensor) -> int:
        pieces = update.split([p.numel() for p in self._parameters])
        for p, piece, group in zip(self._parameters, pieces, self._groups(), strict=True):
            if p.requires_grad:
                step = (piece.view(p.shape) * group["lr"]).to(p.dtype)
                p.grad = step if p.grad is None else step + p.grad
        return int(update.count_nonzero())
