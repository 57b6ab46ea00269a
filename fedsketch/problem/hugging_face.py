"""The conventions of Hugging Face's models. They are told by their attributes, so transformers is never imported."""

import functools
import inspect
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fedsketch.clipping.batches import Batch

IGNORED = -100  # a label that adds nothing
_RANKS = {"input_ids": 2, "input_values": 2, "input_features": 3, "pixel_values": 4}  # of a batch


def is_hugging_face(model: Any) -> bool:
    return hasattr(getattr(model, "config", None), "model_type")


def _generates(model: Any) -> bool:
    return is_hugging_face(model) and hasattr(model, "can_generate") and model.can_generate()


def _has_encoder(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def is_causal(model: Any) -> bool:
    """Whether each position's logits are for the next token."""
    return _generates(model) and not _has_encoder(model)


@functools.cache
def _arguments(kind: type) -> frozenset[str]:
    forward = getattr(kind, "forward", None)
    if forward is None or not forward.__module__.startswith("transformers."):
        return frozenset()
    return frozenset(inspect.signature(forward).parameters) - {"self", "args", "kwargs"}


def arguments_of(model: Any) -> frozenset[str]:
    """The names that one of the library's own models takes, with or without adapters. Empty for any other."""
    kind: type = type(model.get_base_model() if hasattr(model, "get_base_model") else model)
    return _arguments(kind)


def decoder_inputs(model: Any, given: Collection[str], labels: Tensor) -> dict[str, Tensor]:
    """What an encoder-decoder would make of its labels, unless it is `given` its decoder's inputs."""
    if labels.dim() != 2 or labels.is_floating_point() or not (_generates(model) and _has_encoder(model)):
        return {}
    if "decoder_input_ids" in given or "decoder_inputs_embeds" in given:
        return {}
    if hasattr(model, "prepare_decoder_input_ids_from_labels"):
        return {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
    shifted = F.pad(labels, (1, -1), value=model.config.decoder_start_token_id)
    return {"decoder_input_ids": shifted.masked_fill(shifted == IGNORED, model.config.pad_token_id or 0)}


def next_tokens(batch: Batch, targets: Tensor, ignore_index: int) -> Tensor:
    """The targets of a causal model's logits.

    A column `labels` is aligned with the inputs, by the library's convention. Any other targets may be shifted already,
    so an example's are shifted only if they repeat its inputs.
    """
    shifted = F.pad(targets, (-1, 1), value=ignore_index)
    if isinstance(batch, Mapping) and "labels" in batch:
        return shifted
    tokens = batch.get("input_ids", next(iter(batch.values()))) if isinstance(batch, Mapping) else batch[0]
    if tokens.shape != targets.shape:
        return targets
    return torch.where(((targets == tokens) | (targets == ignore_index)).all(1, keepdim=True), shifted, targets)


class Columns(NamedTuple):
    """How a model takes the columns of a data set. By default it takes them all, as they are."""

    names: frozenset[str] = frozenset()
    is_causal: bool = False

    @classmethod
    def of(cls, model: Any) -> "Columns":
        return cls(arguments_of(model), is_causal(model))

    def used(self, keys: Collection[str], targets: Collection[str]) -> list[str]:
        """Leaves out what the model has no argument for, such as the raw text."""
        if not any(key in self.names and key not in targets for key in keys):
            return list(keys)
        return [key for key in keys if key in self.names or key in targets]

    def completed(self, batch: dict[str, Tensor], targets: Collection[str]) -> dict[str, Tensor]:
        """Drops the axis that `return_tensors` gives each example. A causal model's tokens serve as its labels."""
        if any(batch[key].dim() == _RANKS[key] + 1 and batch[key].shape[1] == 1 for key in self.main_inputs(batch)):
            batch = {key: x.squeeze(1) if x.dim() > 2 else x for key, x in batch.items()}
        if self.is_causal and "input_ids" in batch and not any(key in batch for key in targets):
            tokens, mask = batch["input_ids"], batch.get("attention_mask")
            batch = batch | {"labels": tokens if mask is None else tokens.masked_fill(mask == 0, IGNORED)}
        return batch

    def main_inputs(self, keys: Collection[str]) -> list[str]:
        return [key for key in _RANKS if key in keys and key in self.names]
