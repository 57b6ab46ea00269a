"""Writes an encoder and a linear layer as the config and weights of one of the library's own classifiers.

Its text classifiers read the first token, through a dense layer and an activation. So one more Transformer layer does
the pooling: with no queries or keys, its attention is the mean over the tokens, which is scaled to drown the residual,
and its LayerNorm standardises that as `TextEncoder` does. The dense layer keeps to a straight part of the activation.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.pretrained.backbones import EXPORTED
from fedsketch.tasks.pretrained.encoders import PictureEncoder, TextEncoder

_LOUD, _FAINT = 2.0**24, 2.0**-13


class Stock(NamedTuple):
    model: Any  # in float32, with random weights in the encoder's place
    prefix: str  # of the encoder's names in it
    new: list[str]  # the modules that the pretrained model lacks


class _Family(NamedTuple):
    layers: str
    value: str  # in a layer
    output: str
    dense: str
    last: str
    has_tanh: bool = True  # or else a ReLU


_BERT = _Family("encoder.layer", "attention.self.value", "attention.output.dense", "bert.pooler.dense", "classifier")
_ROBERTA = _BERT._replace(dense="classifier.dense", last="classifier.out_proj")
FAMILIES = {
    "bert": _BERT,
    **dict.fromkeys(("roberta", "xlm-roberta", "camembert"), _ROBERTA),
    "distilbert": _Family(
        "transformer.layer", "attention.v_lin", "attention.out_lin", "pre_classifier", "classifier", has_tanh=False
    ),
}


def _built(kind: str, config: Any, classes: list[str]) -> Any:
    config.id2label, config.label2id = dict(enumerate(classes)), {name: i for i, name in enumerate(classes)}
    config.problem_type = "single_label_classification"
    return getattr(hub.transformers(), kind).from_config(config, dtype=torch.float32, trust_remote_code=False)


def _set(model: nn.Module, name: str, weight: Tensor, bias: Tensor) -> None:
    model.get_submodule(name).load_state_dict({"weight": weight, "bias": bias})


def for_pictures(encoder: PictureEncoder, weight: Tensor, bias: Tensor, classes: list[str]) -> Stock:
    model = _built("AutoModelForImageClassification", copy.deepcopy(encoder.network.config), classes)
    _set(model, encoder.last, weight, bias)
    return Stock(model, "", [encoder.last])


def for_texts(encoder: TextEncoder, weight: Tensor, bias: Tensor, classes: list[str]) -> Stock | None:
    """None if the library's classifier for this architecture cannot be made to pool as the encoder does."""
    config = copy.deepcopy(encoder.network.config)
    family, layers = FAMILIES.get(config.model_type), config.num_hidden_layers
    if family is None or encoder.pooling == "lasttoken" or getattr(config, "is_decoder", False):
        return None
    config.update(
        {"num_hidden_layers": layers + 1, EXPORTED: {"format": 1, "pooling": encoder.pooling, "layers": layers}}
    )
    model = _built("AutoModelForSequenceClassification", config, classes)
    prefix, width = f"{model.base_model_prefix}.", weight.shape[1]
    layer, same, zero = f"{prefix}{family.layers}.{layers}", torch.eye(width), torch.zeros(width)
    added = {name: x for name, x in model.get_submodule(layer).named_modules(prefix=layer) if hasattr(x, "weight")}
    for module in added.values():
        nn.init.constant_(module.weight, isinstance(module, nn.LayerNorm))
        nn.init.zeros_(module.bias)
    if encoder.pooling == "mean":
        _set(model, f"{layer}.{family.value}", same, zero)
        _set(model, f"{layer}.{family.output}", same * _LOUD, zero)
    if family.has_tanh:
        _set(model, family.dense, same * _FAINT, zero)
        _set(model, family.last, weight / _FAINT, bias)
    else:  # no standardised value lies below minus the root of the width
        _set(model, family.dense, same, zero + width**0.5)
        _set(model, family.last, weight, bias - weight.sum(1) * width**0.5)
    return Stock(model, prefix, [*added, family.dense, family.last])
