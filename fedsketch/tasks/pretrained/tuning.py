"""The ways to make a classifier of a backbone: a head alone on its features, or a head with adapters or all weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.problem.description import Description
from fedsketch.problem.recipe import Recipe
from fedsketch.settings import Settings
from fedsketch.tasks.pretrained import adapters, export, head, whitening
from fedsketch.tasks.pretrained.backbones import Backbone
from fedsketch.tasks.pretrained.encoders import Encoder
from fedsketch.tasks.pretrained.head import Classifier, Head


def tune_of(settings: Settings) -> str:
    return settings.tune or ("lora" if settings.lora_rank else "head")


class Tuning(ABC):
    counts_units = False  # whether a private stage does that

    def __init__(self, backbone: Backbone, encoder: Encoder, classes: Sequence[str], settings: Settings) -> None:
        self.backbone, self.classes, self._settings = backbone, classes, settings
        try:
            with torch.no_grad():
                features = encoder(*backbone.inputs(backbone.made_up()))
        except (RuntimeError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise FedsketchError(f"the model {backbone.name} fails on a made-up input: {error}") from None
        self._new_head = partial(Head, features.shape[1], len(classes), float(features.norm()) or 1.0)

    @abstractmethod
    def inputs(self, item: Any) -> tuple[Tensor, ...]:
        """The trained model's inputs for one text or picture, as a batch of one."""

    @abstractmethod
    def build_model(self) -> nn.Module: ...

    @abstractmethod
    def _export(self, model: Any, folder: Path) -> None: ...

    @abstractmethod
    def _recipe(self, **fields: Any) -> Recipe: ...

    def fields(self, label: str, row_ids: Callable[[int], Tensor]) -> dict[str, Any]:
        """The part of a Task that concerns its model."""
        about = Description(label=label, classes=self.classes, public=[f"The classes: {', '.join(self.classes)}"])
        recipe = self._recipe(outputs=len(self.classes), row_ids=row_ids, describe=lambda _: about, export=self._export)
        own = {"model": self.backbone.name, "build_model": self.build_model, "recipe": recipe}
        return own | {"loss": head.loss, "score": head.score}


class HeadAlone(Tuning):
    """The encoder is no part of the trained model. It stays in each process, where no server can change it."""

    counts_units = True

    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Settings, device: torch.device) -> None:
        encoder = backbone.encoder()
        super().__init__(backbone, encoder, classes, settings)
        self._encoder, self._device = encoder.to(device), device

    @torch.no_grad()
    def inputs(self, item: Any) -> tuple[Tensor, ...]:
        return (self._encoder(*(x.to(self._device) for x in self.backbone.inputs(item))).cpu(),)

    def build_model(self) -> nn.Module:
        return self._new_head()

    def _export(self, model: Head, folder: Path) -> None:
        export.classifier(self.backbone, self._encoder, model, self.classes, None, folder)

    def _recipe(self, **fields: Any) -> Recipe:
        defaults = {**whitening.training(len(self.classes)), **self.backbone.defaults, "tune": "head"}
        stages = whitening.stages(self._settings.rounds or defaults["rounds"])
        return Recipe(before=stages, defaults=defaults, **fields)


class FineTuning(Tuning):
    def __init__(self, backbone: Backbone, classes: Sequence[str], settings: Settings) -> None:
        super().__init__(backbone, backbone.encoder(), classes, settings)

    def inputs(self, item: Any) -> tuple[Tensor, ...]:
        return self.backbone.inputs(item)

    def build_model(self) -> nn.Module:
        encoder = self.backbone.encoder()
        if rank := self._settings.lora_rank:
            adapters.adapted(encoder.network, rank, adapters.layers_of(encoder.network))
        return Classifier(encoder, self._new_head(head.GAIN_OVER_ADAPTERS if rank else head.GAIN))

    def _export(self, model: Classifier, folder: Path) -> None:
        export.classifier(self.backbone, model.encoder, model.head, self.classes, self._settings.lora_rank, folder)

    def _recipe(self, **fields: Any) -> Recipe:
        defaults = {**self.backbone.defaults, "tune": tune_of(self._settings)}
        return Recipe(defaults=defaults, reloads_frozen=True, **fields)


def tuning_for(backbone: Backbone, classes: Sequence[str], settings: Settings, device: torch.device) -> Tuning:
    if tune_of(settings) != "head":
        return FineTuning(backbone, classes, settings)
    if settings.batch_size or settings.unit == "client":
        raise FedsketchError(
            "a head takes every example or person in every round: leave out batch-size and --unit client, or give "
            "--tune lora"
        )
    return HeadAlone(backbone, classes, settings, device)
