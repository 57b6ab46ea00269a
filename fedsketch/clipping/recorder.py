"""Watches a forward pass, function by function, and taps each use of a trainable parameter.

A rule runs its function on detached parameters, so autograd never forms their gradients, and turns
the function's input and output gradient into terms. A use that no rule takes keeps its edge to the
real parameter. `backward` finds that edge and gives up, so no use can be missed in silence.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsketch.clipping.terms import Formed, Term
from fedsketch.sketch.factored import FactoredSketch, Part

Rule = Callable[..., Any]
Terms = Iterable[tuple[Part, Term]]
RULES: dict[Callable[..., Any], Rule] = {}


def rule(*functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """Registers `rule(recorder, *args, **kwargs)` for torch functions. It may return NotImplemented."""

    def register(handler: Rule) -> Rule:
        RULES.update(dict.fromkeys(functions, handler))
        return handler

    return register


class Unbatchable(Exception):
    """The examples cannot be told apart in one pass, so each needs a pass of its own."""


class Site(NamedTuple):
    name: str
    terms: Callable[..., Terms]  # called with the output gradient, then the saved tensors


class _Tap(torch.autograd.Function):
    """The identity, with no copy. Unlike a tensor hook it survives an in-place change to a view."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, anchor: Tensor, recorder: "Recorder", site: Site, *saved: Tensor) -> Tensor:
        ctx.recorder, ctx.site = recorder, site
        ctx.save_for_backward(*saved)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.recorder.receive is None:
            raise Unbatchable("the loss takes gradients itself")
        ctx.recorder.receive(ctx.site, gradient, ctx.saved_tensors)
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class Recorder(TorchFunctionMode):
    def __init__(self, parameters: Mapping[str, Tensor], sketch: FactoredSketch, size: int) -> None:
        super().__init__()
        self.size = size
        self.uses: Counter[Part] = Counter()
        self.trace: list[tuple[str, int, bool]] = []  # equal traces share one check of the batch axis
        self.inputs: list[tuple[str, Tensor]] | None = None  # filled only for that check
        self.receive: Callable[[Site, Tensor, Sequence[Tensor]], None] | None = None
        self._parameters = parameters
        self._parts = {id(parameter): sketch.parts[name] for name, parameter in parameters.items()}
        self._anchor = torch.zeros(0, requires_grad=True, device=next(iter(parameters.values())).device)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        handler = RULES.get(func)
        if handler is not None and torch.is_grad_enabled():
            result = handler(self, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)

    def parts(self, tensor: Any) -> list[Part]:
        """A trainable parameter's place in each row of the table; empty for anything else."""
        return self._parts.get(id(tensor), [])

    def constant(self, tensor: Any) -> Any:
        return tensor.detach() if id(tensor) in self._parts else tensor

    def batched(self, x: Tensor, least_rank: int) -> Tensor:
        """A layer's input, whose first axis must run over the examples, with any number of rows for each."""
        if self.size == 1:
            return x
        if x.dim() < least_rank or len(x) % self.size or len(x) == 0:
            raise Unbatchable(f"a layer's input of shape {tuple(x.shape)} does not begin with the batch")
        return x

    def tap(self, out: Tensor, x: Tensor, parts: list[Part], terms: Callable[..., Terms], *saved: Tensor) -> Tensor:
        """Returns `out`. Its gradient and `saved` go to `terms`, which yields one term for each of `parts`."""
        name = parts[0].block.name
        self.uses.update(parts)
        self.trace.append((name, out.dim(), out.shape[:1] == (self.size,)))
        if self.inputs is not None:
            self.inputs.append((name, x.detach().reshape(self.size, -1).clone()))
        return _Tap.apply(out, self._anchor, self, Site(name, terms), *(x.detach() for x in saved))

    def backward(
        self,
        losses: Tensor,
        weights: Tensor,
        receive: Callable[[Site, Tensor, Sequence[Tensor]], None],
        again: bool,
    ) -> None:
        """Sends each site's output gradient to `receive`. With `again`, the graph is kept."""
        if not losses.requires_grad:
            return
        self.receive = receive
        try:
            inputs = [self._anchor, *self._parameters.values()]
            _, *loose = torch.autograd.grad(losses, inputs, weights, retain_graph=again, allow_unused=True)
        finally:
            self.receive = None
        for name, gradient in zip(self._parameters, loose, strict=True):
            if gradient is not None:
                raise Unbatchable(f"no rule covers a use of {name!r}")


def formed_terms(parts: list[Part], gradients: Tensor) -> Terms:
    """Terms from a parameter's per-example gradients."""
    for part in parts:
        yield part, Formed(part.sketch(gradients.reshape(len(gradients), *part.block.shape)))
