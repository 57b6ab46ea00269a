"""Hugging Face causal language models. Neither pickled weights nor a model's own code is loaded."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.tasks.request import optional


def _load(kind: str, name: str, **options: Any) -> Any:
    transformers = optional("transformers", "text")
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    if source.startswith((".", "/")) and not Path(source).is_dir():
        raise FedsketchError(f"the model's folder {name} does not exist")
    try:
        return getattr(transformers, kind).from_pretrained(source, trust_remote_code=False, **options)
    except (OSError, ValueError) as error:
        raise FedsketchError(f"cannot load the model {name}: {str(error).splitlines()[0]}") from None


def tokeniser(name: str) -> Callable[[str], list[int]]:
    loaded = _load("AutoTokenizer", name)
    if not loaded.encode("a", add_special_tokens=False):
        raise FedsketchError(f"the model {name} comes without a tokenizer")
    return lambda text: loaded.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def model(name: str, lora_rank: int | None) -> nn.Module:
    network = _load("AutoModelForCausalLM", name, dtype=torch.float32, use_safetensors=True)
    if hasattr(network.config, "is_decoder") and not network.config.is_decoder and _is_masked(network.config):
        raise FedsketchError(f"{name} is not a causal language model: it would see the tokens that it predicts")
    network.config.use_cache = False
    for module in network.modules():
        if isinstance(module, nn.Dropout):  # the privacy noise regularises already
            module.p = 0.0
    if lora_rank:
        peft = optional("peft", "text")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
            config = peft.LoraConfig(r=lora_rank, lora_alpha=lora_rank, target_modules="all-linear")
            network = peft.get_peft_model(network, config)
    return network.train()


def _is_masked(config: Any) -> bool:
    return type(config) in optional("transformers", "text").MODEL_FOR_MASKED_LM_MAPPING
