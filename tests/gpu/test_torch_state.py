"""What torch does only on CUDA, or keeps for it, and the CPU can stand in for."""

import itertools

import pytest
import torch
from torch import nn

import fedsketch
from fedsketch.clipping.windows import as_precise_as_matmul
from tests.small_runs import LOSS, USUAL, datasets, flat

LEVELS = (torch.backends, torch.backends.cudnn, torch.backends.cudnn.conv, torch.backends.cuda.matmul)


def set_precisions(values):
    for level, value in zip(LEVELS, values, strict=True):
        level.fp32_precision = value


def response_to_parents():
    """What every level reads while the upper two change, which shows which of them inherit."""
    seen = [[level.fp32_precision for level in LEVELS]]
    for parent, value in itertools.product(LEVELS[:2], ("tf32", "ieee")):
        parent.fp32_precision = value
        seen.append([level.fp32_precision for level in LEVELS])
    return seen


def test_every_state_of_the_precision_is_put_back():
    before = [level.fp32_precision for level in LEVELS]
    try:
        for state in itertools.product(("none", "ieee", "tf32"), repeat=len(LEVELS)):
            set_precisions(state)
            expected = response_to_parents()
            set_precisions(state)
            products_in_tf32 = LEVELS[3].fp32_precision == "tf32"
            with as_precise_as_matmul():
                assert (LEVELS[3].fp32_precision == "tf32") == products_in_tf32
                assert products_in_tf32 or LEVELS[2].fp32_precision != "tf32"
            assert response_to_parents() == expected, state
    finally:
        set_precisions(before)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(5, 2, batch_first=True)

    def forward(self, x):
        self.layer.flatten_parameters()
        return self.layer(x.view(-1, 4, 5))[0][:, -1]


@pytest.mark.parametrize("settings", [{"privacy": False}, {"privacy": False, "method": "fedavg", "local_steps": 2}])
def test_a_recurrent_layer_trains_although_cudnn_would_move_its_weights(monkeypatch, tmp_path, settings):
    def trained(out):
        torch.manual_seed(0)
        model = Recurrent()
        fedsketch.train(model, datasets(), LOSS, quiet=True, out=out, **USUAL | settings)
        return flat(model)

    def as_on_cuda(layer):
        for weight in layer._flat_weights:
            weight.data = weight.data.clone()

    expected = trained(tmp_path / "cpu")
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", as_on_cuda)
    assert torch.equal(trained(tmp_path / "cuda"), expected)
