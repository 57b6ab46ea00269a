"""Text that a causal language model writes itself. It is public, and its gradients show the model's curvature."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fedsketch.clipping import checks
from fedsketch.clipping.batches import Batch
from fedsketch.errors import FedsketchError
from fedsketch.problem.probe import Probe

_TEXTS, _TOKENS = 64, 32
_SHORT = 2**15  # a token travels less this, so that two bytes hold a vocabulary of twice as many
_PLAIN_SAMPLING = {
    "do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0, "num_beams": 1,
    "min_length": _TOKENS, "max_length": _TOKENS, "max_new_tokens": None, "use_cache": True, "pad_token_id": 0,
}  # fmt: skip


def _vocabulary(model: Any) -> int:
    return int(model.get_input_embeddings().weight.shape[0])


class GeneratedText(Probe):
    """The tokens are sent, since one that another device's rounding changed would change all that follow it."""

    @torch.no_grad()
    def draw(self, model: Any, seed: int) -> dict[str, Tensor]:
        """Each text goes on from a random token, which varies them more than a start of text would."""
        first = torch.randint(_vocabulary(model), (_TEXTS, 1), generator=torch.Generator().manual_seed(seed))
        first = first.to(model.device)
        with checks.same_draws(model.device), checks.evaluating(model):
            torch.manual_seed(seed)
            tokens = model.generate(input_ids=first, attention_mask=torch.ones_like(first), **_PLAIN_SAMPLING)
        return {"tokens": (tokens.cpu() - _SHORT).to(torch.int16 if _vocabulary(model) <= 2 * _SHORT else torch.int32)}

    def examples(self, model: nn.Module, drawn: dict[str, Tensor], seed: int) -> Batch:
        tokens = drawn.get("tokens", torch.zeros(0)).long() + _SHORT
        if tokens.shape != (_TEXTS, _TOKENS) or tokens.min() < 0 or tokens.max() >= _vocabulary(model):
            raise FedsketchError("the text that the sketch is aimed by does not fit this model")
        return tokens[:, :-1], tokens[:, 1:]

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The tokens' gradients are uncorrelated, so their sum over a root has the curvature of their mean loss."""
        tokens, targets = batch
        losses = F.cross_entropy(model(tokens).logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(targets).sum(1) / targets.shape[1] ** 0.5
