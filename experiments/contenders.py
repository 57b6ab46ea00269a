"""One step, as plain PyTorch, Opacus and fedsketch take it: forward, backward and the clipped sum.

No contender adds noise or updates the weights, and each frees its gradients before it returns.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch import Clipper

Step = Callable[[], object]


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    inputs: tuple[Tensor, ...]
    labels: Tensor
    criterion: Callable[[Any, Tensor], Tensor]  # one loss for each example

    def to(self, device: torch.device) -> "Workload":
        inputs = tuple(x.to(device) for x in self.inputs)
        return replace(self, model=self.model.to(device), inputs=inputs, labels=self.labels.to(device))


def plain(work: Workload, backward: bool = True) -> Step:
    def step() -> None:
        losses = work.criterion(work.model(*work.inputs), work.labels)
        if backward:
            losses.sum().backward()
            work.model.zero_grad()

    return step


def fedsketch(work: Workload, mode: str, compression: float, backward: bool = True) -> Step:
    def loss_fn(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
        losses = work.criterion(model(*batch[:-1]), batch[-1])
        return losses if backward else losses.detach()

    clipper, seeds = Clipper(work.model, loss_fn, 1.0, mode, compression), iter(range(2**32))
    return lambda: clipper((*work.inputs, work.labels), seed=next(seeds))  # a new hash each step, as in training


def _as_opacus_needs(model: nn.Module, untie: bool) -> nn.Module:
    """The same network in the layers that Opacus has fast rules for. Its ghost mode refuses tied weights."""
    from opacus.layers import DPRNN
    from opacus.validators import ModuleValidator

    model, seen = ModuleValidator.fix(copy.deepcopy(model)), set()
    for module in list(model.modules()):
        if isinstance(module, nn.ReLU):
            module.inplace = False
        for name, child in module.named_children():
            if type(child).__name__ == "Conv1D":
                setattr(module, name, nn.Linear(*child.get_parameter("weight").shape))
            elif isinstance(child, nn.RNN):
                setattr(module, name, DPRNN(child.input_size, child.hidden_size, batch_first=child.batch_first))
        for name, parameter in module.named_parameters(recurse=False):
            if untie and parameter in seen:
                setattr(module, name, copy.deepcopy(parameter))
            seen.add(parameter)
    return model


def opacus(work: Workload, mode: str, backward: bool = True) -> Step:
    """`mode` is `hooks` or `ghost`."""
    from opacus import PrivacyEngine

    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")

    class Criterion(nn.Module):
        reduction = "sum"

        def forward(self, out: Any, labels: Tensor) -> Tensor:
            losses = work.criterion(out, labels)
            return losses if self.reduction == "none" else losses.sum()

    model = _as_opacus_needs(work.model, untie=mode == "ghost").to(work.labels.device)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(work.labels), len(work.labels))
    module, optimizer, *rest = PrivacyEngine().make_private(
        module=model, optimizer=torch.optim.SGD(model.parameters()), data_loader=loader, criterion=Criterion(),
        noise_multiplier=1, max_grad_norm=1, loss_reduction="sum", poisson_sampling=False, grad_sample_mode=mode,
    )  # fmt: skip
    criterion = rest[0] if mode == "ghost" else Criterion()

    def step() -> None:
        loss = criterion(module(*work.inputs), work.labels)
        if not backward:
            for layer in model.modules():  # the backward pass would have consumed these
                getattr(layer, "activations", []).clear()
            for parameter in model.parameters():
                vars(parameter)["_forward_counter"] = 0
            return
        loss.backward()
        if mode == "hooks":
            optimizer.clip_and_accumulate()
        optimizer.zero_grad(set_to_none=True)

    return step
