"""The pretend GPU does refuse what CUDA refuses. Only `test_pretend.py` runs this."""

import pytest
import torch

from fedsketch.kernels import RotatedHash, cuda
from tests.gpu import pretend


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.arange(3)[x.long()],
        lambda x: x.exp().numpy(),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: cuda.accumulate(torch.zeros(1, 2), x, RotatedHash(3, 2, 1, 0)),
    ],
)
def test_a_mix_is_noticed(mix):
    with pytest.raises(RuntimeError, match="pretend GPU"):
        mix(torch.ones(3, device="cuda"))
    assert pretend.faults.pop()
