"""Next-token prediction on windows of text, by a small character model or a pretrained one."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.errors import FedsketchError
from fedsketch.problem.recipe import Recipe
from fedsketch.tasks import networks
from fedsketch.tasks.generated import GeneratedText
from fedsketch.tasks.passages import CONTEXT, passages
from fedsketch.tasks.pretrained import causal, hub
from fedsketch.tasks.request import Request

WINDOW = 32
_LONGEST_PASSAGE = 8 * WINDOW  # in characters, so that a passage's last window pads little of it
_CHARACTERS_IN_A_TOKEN = 4  # of a pretrained model, roughly
PADDING = -100
_SCORED_AT_ONCE = 512  # tokens, whose logits take 100 MB with GPT-2's vocabulary
_RECIPE = Recipe(outputs=("accuracy", "loss", "log_perplexity"))
Windows = tuple[Tensor, Tensor]  # tokens, and the token after each


def _predictions(model: nn.Module, batch: Windows) -> tuple[Tensor, Tensor]:
    """The logits, and each window's mean loss."""
    tokens, targets = batch
    outputs = model(tokens)
    logits = outputs if isinstance(outputs, Tensor) else outputs.logits.float()
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none", ignore_index=PADDING)
    return logits, losses.view_as(targets).sum(1) / (targets != PADDING).sum(1)


def loss(model: nn.Module, batch: Windows) -> Tensor:
    return _predictions(model, batch)[1]


def score(model: nn.Module, batch: Windows) -> dict[str, Tensor]:
    hits, losses = [], []
    for tokens, targets in zip(*(x.split(max(_SCORED_AT_ONCE // x.shape[1], 1)) for x in batch), strict=True):
        logits, mean = _predictions(model, (tokens, targets))
        hits.append((logits.argmax(2) == targets).sum(1) / (targets != PADDING).sum(1))
        losses.append(mean)
    return {"accuracy": torch.cat(hits), "loss": torch.cat(losses), "log_perplexity": torch.cat(losses)}


@dataclass(frozen=True)
class Language:
    model: str
    build_model: Callable[[], nn.Module]
    tokenise: Callable[[str], Sequence[int]]  # fixed in advance, never fitted on the clients' text
    most_test_windows: int
    longest_passage: int | None = _LONGEST_PASSAGE  # None: windows are counted from the start of each text
    recipe: Recipe = _RECIPE

    def windows(self, texts: Iterable[str]) -> Windows:
        """The training examples. Each passage is cut by itself, so an edit does not shift the others' windows."""
        if longest := self.longest_passage:
            texts = (passage for text in texts for passage in passages(text, longest))
        return self._cut(texts)

    @property
    def example(self) -> str:
        """What one is, for the privacy statement."""
        if self.longest_passage is None:
            return (
                f"a window of up to {WINDOW} tokens, counted from the start of its text; an edit may shift all the "
                "later windows, so it is not protected as one example is"
            )
        return (
            f"a window of up to {WINDOW} tokens of one paragraph; an edit changes the windows of its own paragraph "
            f"within {2 * self.longest_passage + CONTEXT} characters of it, usually a few, and so is protected less"
        )

    def _cut(self, texts: Iterable[str]) -> Windows:
        """No token is in two windows, and no window spans two texts. A text's last window is padded."""
        parts = [np.zeros(0, np.int64)]
        for text in texts:
            tokens = self.tokenise(text)
            parts += [np.fromiter(tokens, np.int64), np.full(-len(tokens) % WINDOW, PADDING)]
        rows = torch.from_numpy(np.concatenate(parts)).view(-1, WINDOW)
        rows = rows[rows[:, 1] != PADDING]
        return rows[:, :-1].clamp(min=0), rows[:, 1:].contiguous()

    def test_windows(self, texts: Iterable[str]) -> Windows:
        """Full windows only, so that their mean is a mean over tokens, and evenly spaced if they are many."""
        tokens, targets = self._cut(texts)
        (full,) = torch.where(targets[:, -1] != PADDING)
        if not len(full):
            raise FedsketchError(f"the test set has no text of {WINDOW} tokens or more")
        count = min(len(full), self.most_test_windows)
        chosen = full[torch.arange(count) * len(full) // count]
        return tokens[chosen], targets[chosen]

    def fields(self) -> dict[str, Any]:
        """The part of a Task that concerns its model and its windows."""
        return {
            "model": self.model,
            "build_model": self.build_model,
            "loss": loss,
            "score": score,
            "example": self.example,
            "recipe": self.recipe,
        }


def choose(request: Request, encoding: str) -> Language:
    """A character model reads the bytes of `encoding`."""
    name, rank = request.settings.model or "", request.settings.lora_rank
    longest = None if request.settings.windows == "fixed" else _LONGEST_PASSAGE
    if hub.is_named(name):
        causal.require_tunable(request.settings)
        longest = longest and longest * _CHARACTERS_IN_A_TOKEN
        build = partial(causal.model, name, rank, request.settings.frozen_dtype)
        recipe = replace(_RECIPE, export=partial(causal.export, name), reloads_frozen=True, probe=GeneratedText())
        return Language(name, build, causal.tokeniser(name), 256, longest, recipe)
    name = request.model([*networks.FOR_CHARACTERS, hub.CHOICE])
    build = partial(networks.FOR_CHARACTERS[name], 128 if encoding == "ascii" else 256)
    return Language(name, build, lambda text: text.encode(encoding, errors="replace"), 4096, longest)
