"""LoRA (Hu et al., 2021), by way of peft."""

import warnings
from pathlib import Path
from typing import Any

from torch import nn

from fedsketch.tasks.request import optional


def adapted(network: nn.Module, rank: int, layers: list[str] | str = "all-linear", **options: Any) -> Any:
    """A PeftModel around `network`, which gets the adapters in place. Its own weights are then frozen."""
    peft = optional("peft", "text")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
        return peft.get_peft_model(network, peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=layers, **options))


def layers_of(network: nn.Module) -> list[str]:
    """Those of an encoder that get adapters: the linear ones, or if it has none, the convolutions without groups."""
    modules = list(network.named_modules())
    linear = [name for name, x in modules if isinstance(x, nn.Linear) or type(x).__name__ == "Conv1D"]
    return linear or [name for name, x in modules if isinstance(x, nn.Conv2d) and x.groups == 1]


def save(model: Any, base: str, folder: Path) -> None:
    """The adapters alone, with the name of their `base` model."""
    model.peft_config["default"].base_model_name_or_path = base
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)  # a blank form
