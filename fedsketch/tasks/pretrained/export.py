"""Writes a trained classifier as a folder that transformers or peft loads, with no code of ours."""

import copy
from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from fedsketch.tasks.pretrained import adapters, hub, stock
from fedsketch.tasks.pretrained.backbones import EXPORTED, Backbone
from fedsketch.tasks.pretrained.encoders import Encoder, PictureEncoder, TextEncoder
from fedsketch.tasks.pretrained.head import Head

_BASE = "base"  # the folder of the config that an adapter's base model is loaded with
_HEAD = "head.safetensors"


def _bare(encoder: TextEncoder, weight: Tensor, bias: Tensor, folder: Path) -> stock.Stock:
    """The encoder alone, with the linear layer in a file beside it."""
    layer = {"weight": weight.float().contiguous(), "bias": bias.float()}
    safetensors.torch.save_file(layer, folder / _HEAD, {"version": "1", "pooling": encoder.pooling})
    config = copy.deepcopy(encoder.network.config)
    config.update({EXPORTED: {"format": 1, "pooling": encoder.pooling, "layers": config.num_hidden_layers}})
    model = hub.transformers().AutoModel.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return stock.Stock(model, "", [])


def classifier(
    backbone: Backbone, encoder: Encoder, head: Head, classes: Sequence[str], rank: int | None, folder: Path
) -> None:
    """With a `rank`, the encoder has adapters, and its own weights are not written."""
    linear = head.as_linear()
    with hub.quietly(), torch.random.fork_rng(devices=[]):
        if isinstance(encoder, PictureEncoder):
            model, prefix, new = stock.for_pictures(encoder, *linear, list(classes))
        else:
            assert isinstance(encoder, TextEncoder)
            model, prefix, new = stock.for_texts(encoder, *linear, list(classes)) or _bare(encoder, *linear, folder)
        state, saved = {prefix + name: x for name, x in encoder.network.state_dict().items()}, model
        if rank:
            model.config.save_pretrained(folder / _BASE)
            layers = [name.partition(".lora_A.")[0] for name in state if ".lora_A." in name]
            saved = adapters.adapted(model, rank, layers, modules_to_save=new or None)
        unused = model.load_state_dict(state, strict=False).unexpected_keys
        assert not unused, unused
        if rank:
            adapters.save(saved, backbone.name, folder)
        else:
            model.save_pretrained(folder)
        backbone.save_preprocessing(folder)
