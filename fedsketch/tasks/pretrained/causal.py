"""Causal language models, trained in full or by adapters, and their export."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fedsketch.errors import FedsketchError
from fedsketch.settings import Settings
from fedsketch.tasks.pretrained import adapters, hub


def tokeniser(name: str) -> Callable[[str], list[int]]:
    loaded = hub.tokenizer(name)
    return lambda text: loaded.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def require_tunable(settings: Settings) -> None:
    if settings.tune == "head":
        raise FedsketchError("a language model has no new head to tune: give --tune lora or --tune full")
    if settings.frozen_dtype and not settings.lora_rank:
        raise FedsketchError("frozen-dtype is for frozen weights, which a language model has only with --tune lora")


def require_causal(config: Any, name: str, advice: str = "") -> None:
    is_masked = type(config) in hub.transformers().MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and hasattr(config, "is_decoder") and not config.is_decoder:
        raise FedsketchError(f"{name} is not a causal language model: it would see the tokens that it predicts{advice}")


def model(name: str, lora_rank: int | None, frozen_dtype: str | None = None) -> nn.Module:
    network = hub.weights("AutoModelForCausalLM", name, frozen_dtype)
    require_causal(network.config, name)
    network.config.use_cache = False
    for module in network.modules():
        if isinstance(module, nn.Dropout):  # the privacy noise regularises already
            module.p = 0.0
    return (adapters.adapted(network, lora_rank, task_type="CAUSAL_LM") if lora_rank else network).train()


def export(name: str, network: Any, folder: Path) -> None:
    """The whole model, or only its adapters if it has any, and the tokenizer."""
    with hub.quietly():
        if hasattr(network, "peft_config"):
            adapters.save(network, name, folder)
        else:
            network.save_pretrained(folder)
        hub.tokenizer(name).save_pretrained(folder)
