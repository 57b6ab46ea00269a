"""What the clipper reads off a model before it runs it."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd

from fedsketch.errors import FedsketchError
from fedsketch.sketch.layout import Layout, plan_layout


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


def layout_of(model: nn.Module, compression: float, rows: int) -> Layout:
    parameters = trainable(model)
    convolutions = (module for module in model.modules() if isinstance(module, _ConvNd))
    grouped = {id(module._parameters.get("weight")): module.groups for module in convolutions}
    groups = {name: grouped.get(id(parameter), 1) for name, parameter in parameters.items()}
    return plan_layout({name: p.shape for name, p in parameters.items()}, groups, compression, rows)


def refuse_mixing_modules(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, _BatchNorm):
            problem = "mixes the examples of a batch: use GroupNorm or LayerNorm"
        elif isinstance(module, _NormBase) and module.track_running_stats:
            problem = "keeps statistics of the examples that no noise covers: set track_running_stats=False"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            problem = "rewrites the rows that examples look up: set max_norm=None"
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.scale_grad_by_freq:
            problem = "scales gradients by counts over the batch: set scale_grad_by_freq=False"
        else:
            continue
        raise FedsketchError(f"layer {name or 'model'!r} ({type(module).__name__}) {problem}")
