"""The same premise for `make_private`, from outside: a long text joins short ones that are padded to the longest."""

import math
import warnings

import torch
import torch.nn.functional as F
from scipy.stats import chi2
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from fedsketch.clipping.batches import Batch
from fedsketch.commands.audit.neighbours import Probe
from fedsketch.distributed import make_private

_WORDS, _BACKGROUND = 6, 128
_CLIP_NORM, _MULTIPLIER = 1e-3, 0.1
_RISK = 1e-12  # that the noise is longer than is allowed for

Texts = list[tuple[Tensor, int]]


def _padded(texts: Texts) -> Batch:
    return pad_sequence([words for words, _ in texts], batch_first=True), torch.tensor([label for _, label in texts])


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    """It has no mask, so padding would count as words."""
    return F.cross_entropy(model(batch[0]).mean(1), batch[1], reduction="none")


def _noisy_sum(texts: Texts) -> Tensor:
    """Of one step on all the texts, in clip norms."""
    model = nn.Embedding.from_pretrained(torch.zeros(_WORDS, 2), freeze=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=len(texts) / _CLIP_NORM)
    private = make_private(
        module=model,
        optimizer=optimizer,
        data_loader=DataLoader(texts, batch_size=len(texts), collate_fn=_padded),  # type: ignore[arg-type]
        loss_fn=_loss,
        max_grad_norm=_CLIP_NORM,
        epochs=1,
        target_delta=1e-5,
        noise_multiplier=_MULTIPLIER,
    )
    for batch in private.data_loader:
        private.backward(batch)
        optimizer.step()
    return model.weight.detach().flatten()


def padding_probe() -> Probe:
    """The sums have their noise, so the figure is their distance less the most that the noise can explain."""
    random = torch.Generator().manual_seed(0)
    *texts, long = [(torch.randint(1, _WORDS, (n,), generator=random), 0) for n in (*[3, 4] * (_BACKGROUND // 2), 100)]
    with warnings.catch_warnings(action="ignore"):
        difference = _noisy_sum([*texts, long]) - _noisy_sum(texts)
    noise = _MULTIPLIER * math.sqrt(2 * chi2.isf(_RISK, len(difference)))
    return Probe("make_private, with padding", max(0.0, float(difference.norm()) - noise))
