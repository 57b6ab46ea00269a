"""A pretrained network under a classifier, with its own preprocessing: for texts, and for pictures."""

import copy
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fedsketch.errors import FedsketchError
from fedsketch.tasks.pretrained import hub
from fedsketch.tasks.pretrained.encoders import POOLINGS, Encoder, PictureEncoder, TextEncoder

EXPORTED = "fedsketch"  # a key in an exported model's config: its `pooling`, and how many `layers` come before that
_OLDER_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls"}
_PADDED_CONTEXT, _LONGEST_CONTEXT = 128, 512  # unless one is asked for


class Backbone(ABC):
    def __init__(self, name: str, dtype: str | None) -> None:
        self.name, self._dtype = name, dtype
        self.defaults: dict[str, Any] = {}  # the settings that it has chosen
        self._config = hub.load("AutoConfig", name)
        if getattr(self._config, "quantization_config", None):
            raise FedsketchError(f"the model {name} is quantised: name one with plain weights")

    @abstractmethod
    def encoder(self) -> Encoder:
        """A new one at each call."""

    @abstractmethod
    def inputs(self, item: Any) -> tuple[Tensor, ...]:
        """The encoder's inputs for one text or picture, as a batch of one."""

    @abstractmethod
    def made_up(self) -> Any:
        """A public item, as large as any."""

    @abstractmethod
    def save_preprocessing(self, folder: Path) -> None: ...

    def _network(self, kind: str) -> Any:
        options = {"config": copy.deepcopy(self._config), "attn_implementation": "eager", "output_loading_info": True}
        with hub.quietly():
            network, found = hub.weights(kind, self.name, self._dtype, **options)
        if lacking := sorted(x for x in found["missing_keys"] if "pooler" not in x and "classifier" not in x):
            raise FedsketchError(f"the model {self.name} has no weights for {lacking[0]}")
        return network


class ForTexts(Backbone):
    """A text is cut after `context` tokens. If `padded` it is also filled up to that many, whatever the other texts."""

    def __init__(self, name: str, dtype: str | None, context: int | None, padded: bool) -> None:
        super().__init__(name, dtype)
        if self._config.is_encoder_decoder:
            raise FedsketchError(f"{name} is an encoder with a decoder: name a model such as BERT, which has one part")
        self._tokenizer, self._padded = hub.tokenizer(name), padded
        if exported := getattr(self._config, EXPORTED, None):
            if exported.get("format") != 1:
                raise FedsketchError(f"{name} is in format {exported.get('format')!r}, and this release reads format 1")
            self._config.num_hidden_layers = exported["layers"]
        self._pooling = exported["pooling"] if exported else _pooling(name)
        if self._pooling not in POOLINGS:
            raise FedsketchError(f"{name} pools its tokens by {self._pooling}: only {', '.join(POOLINGS)} will do")
        usual = (hub.json_file(name, "sentence_bert_config.json") or {}).get("max_seq_length") or _LONGEST_CONTEXT
        usual = min(usual, _PADDED_CONTEXT) if padded else usual
        self.context = hub.context(context, usual, hub.most_tokens(self._config, self._tokenizer), name)
        self.defaults = {"context": self.context}

    def encoder(self) -> Encoder:
        return TextEncoder(self._network("AutoModel"), self._pooling)

    def inputs(self, item: str) -> tuple[Tensor, ...]:
        filler = self._tokenizer.pad_token_id or 0
        tokens = self._tokenizer.encode(item, truncation=True, max_length=self.context) or [filler]
        if max(tokens) >= getattr(self._config, "vocab_size", math.inf):  # on a GPU, all later texts would fail too
            raise FedsketchError(f"the tokenizer of {self.name} gives a token for which the model has no embedding")
        gap = (self.context - len(tokens)) * self._padded
        return torch.tensor([tokens + [filler] * gap]), torch.tensor([[1] * len(tokens) + [0] * gap])

    def made_up(self) -> str:
        return "What is the usual size of a thing like this? " * self.context

    def save_preprocessing(self, folder: Path) -> None:
        tokenizer = hub.tokenizer(self.name)
        tokenizer.model_max_length, tokenizer.padding_side = self.context, "right"
        tokenizer.save_pretrained(folder)


def _pooling(name: str) -> str:
    """That of a sentence-transformers model. Any other model gets the mean."""
    modules = [each for each in hub.json_file(name, "modules.json") or () if each["type"].endswith("Pooling")]
    if not modules:
        return "mean"
    config = hub.json_file(name, f"{modules[0]['path']}/config.json") or {}
    older = [key.removeprefix("pooling_mode_") for key in config if key.startswith("pooling_mode_") and config[key]]
    modes = config.get("pooling_mode") or [_OLDER_POOLINGS.get(mode, mode) for mode in older]
    return modes if isinstance(modes, str) else " and ".join(modes) or "nothing"


class ForPictures(Backbone):
    def __init__(self, name: str, dtype: str | None) -> None:
        super().__init__(name, dtype)
        self._processor = hub.load("AutoImageProcessor", name)
        wide, tall = (self.inputs(Image.new("RGB", size))[0].shape for size in ((64, 48), (40, 72)))
        if wide != tall:
            raise FedsketchError(f"the preprocessing of {name} does not bring all pictures to one size")

    def encoder(self) -> Encoder:
        return PictureEncoder(self._network("AutoModelForImageClassification"))

    def inputs(self, item: Image.Image) -> tuple[Tensor, ...]:
        return (self._processor(images=item.convert("RGB"), return_tensors="pt")["pixel_values"].float(),)

    def made_up(self) -> Image.Image:
        """Patches of colour, whose features are more like a photograph's than those of noise are."""
        return Image.fromarray((np.arange(8 * 8 * 3) ** 2 * 37 % 251).astype(np.uint8).reshape(8, 8, 3))

    def save_preprocessing(self, folder: Path) -> None:
        self._processor.save_pretrained(folder)
