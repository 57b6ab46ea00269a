"""What the clipper reads off a model before it runs it."""

import copy
from collections.abc import Collection

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.modules.instancenorm import _InstanceNorm

from fedsketch.errors import FedsketchError
from fedsketch.sketch.layout import Layout, plan_layout


def require_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise FedsketchError(f"model must be a torch module, not a {type(model).__name__}")


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise FedsketchError("the model has no trainable parameters")
    for name, parameter in parameters.items():
        if nn.parameter.is_lazy(parameter):
            raise FedsketchError(f"parameter {name!r} is lazy: run the model once first")
        if parameter.is_complex():
            raise FedsketchError(f"parameter {name!r} is complex, and only real parameters can be clipped")
    return parameters


def layout_of(
    model: nn.Module, compression: float, rows: int, whole: Collection[str] = (), aimed: Layout | None = None
) -> Layout:
    if aimed:
        return aimed
    parameters = trainable(model)
    convolutions = (module for module in model.modules() if isinstance(module, _ConvNd))
    grouped = {id(module._parameters.get("weight")): module.groups for module in convolutions}
    groups = {name: grouped.get(id(parameter), 1) for name, parameter in parameters.items()}
    return plan_layout({name: p.shape for name, p in parameters.items()}, groups, compression, rows, whole)


def _has_fixed_statistics(module: nn.Module) -> bool:
    """A normalisation in eval mode that has running statistics is a fixed map of each example."""
    return isinstance(module, _NormBase) and not module.training and module.running_mean is not None


def for_training(model: nn.Module) -> nn.Module:
    """As `model.train()`, but normalisations that are in eval mode keep their fixed statistics."""
    fixed = list(filter(_has_fixed_statistics, model.modules()))
    model.train()
    for module in fixed:
        module.training = False
    return model


def copy_of(model: nn.Module) -> nn.Module:
    """A deep copy. Torch's own fails on a tensor that was computed from weights, as its older weight norm keeps."""
    held = (x for module in model.modules() for x in (*vars(module).values(), *module.buffers(recurse=False)))
    computed = {id(x): x.detach().clone() for x in held if isinstance(x, Tensor) and not x.is_leaf}
    try:
        return copy.deepcopy(model, computed)
    except (RuntimeError, TypeError) as error:
        raise FedsketchError(f"the model cannot be copied, so pass a function that builds it: {error}") from error


def refuse_mixing_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if _has_fixed_statistics(module):
            continue
        # A subclass with a forward pass of its own may be a frozen one. It is judged by what it does.
        if isinstance(module, _BatchNorm) and type(module).forward.__module__.startswith("torch."):
            problem = (
                "mixes the examples of a batch: use GroupNorm, as fedsketch.replace_batch_norm does, or put the layer "
                "in eval mode to keep its running statistics as they are"
            )
        elif isinstance(module, _InstanceNorm) and module.track_running_stats:
            problem = "keeps statistics of the examples that no noise covers: set track_running_stats=False"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            problem = "rewrites the rows that examples look up: set max_norm=None"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq:
            problem = "scales gradients by counts over the batch: set scale_grad_by_freq=False"
        else:
            continue
        raise FedsketchError(f"layer {name or 'model'!r} ({type(module).__name__}) {problem}")


def replace_batch_norm(model: nn.Module, groups: int = 32) -> nn.Module:
    """A copy of `model` with GroupNorm for each BatchNorm, and no running statistics in any InstanceNorm.

    A layer gets the largest number of groups, up to `groups`, that divides its channels and leaves two or
    more in each. It keeps its scale and shift. The running statistics are lost, so a trained model needs
    more training. To keep them, leave the model as it is and put those layers in eval mode.
    """

    def converted(module: nn.Module) -> nn.Module:
        if isinstance(module, _BatchNorm):
            channels = module.num_features
            count = max(n for n in range(1, max(1, min(groups, channels // 2)) + 1) if channels % n == 0)
            norm = nn.GroupNorm(count, channels, module.eps, module.affine).train(module.training)
            norm.weight, norm.bias = module.weight, module.bias
            return norm
        if isinstance(module, _NormBase):
            module.track_running_stats = False
            module.running_mean = module.running_var = module.num_batches_tracked = None
        for name, child in module._modules.items():
            if child is not None:
                module._modules[name] = converted(child)
        return module

    return converted(copy_of(model))
