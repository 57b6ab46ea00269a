"""Each rule against the oracle, over the layer's options and shapes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tests.oracle import assert_matches, squared_output

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
small = st.integers(1, 3)
ways = st.fixed_dictionaries(
    {
        "mode": st.sampled_from(["auto", "naive"]),
        "compression": st.sampled_from([1, 2]),
        "rows": st.sampled_from([1, 1, 2]),
    }
)


def check(layer, x, way, device):
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.5)
    assert_matches(layer.to(device), squared_output, (x.to(device),), **way)


@given(
    inputs=st.integers(4, 40), outputs=st.integers(4, 40), middle=st.lists(small, max_size=2), bias=st.booleans(),
    size=st.integers(1, 5), way=ways,
)  # fmt: skip
def test_linear(device, inputs, outputs, middle, bias, size, way):
    check(nn.Linear(inputs, outputs, bias), torch.randn(size, *middle, inputs), way, device)


@given(
    groups=small, kernel=st.tuples(small, small), stride=st.tuples(small, small), dilation=st.tuples(small, small),
    padding=st.sampled_from([0, (1, 2), "same", "valid"]), bias=st.booleans(), channels_last=st.booleans(),
    padding_mode=st.sampled_from(["zeros", "reflect", "circular"]), way=ways,
)  # fmt: skip
def test_conv2d(device, groups, kernel, stride, dilation, padding, bias, channels_last, padding_mode, way):
    stride = 1 if padding == "same" else stride
    layer = nn.Conv2d(3 * groups, 5 * groups, kernel, stride, padding, dilation, groups, bias, padding_mode)
    x = torch.randn(4, 3 * groups, 7, 8)
    check(layer, x.contiguous(memory_format=torch.channels_last) if channels_last else x, way, device)


@given(groups=small, each=st.integers(4, 6), rest=st.lists(small, max_size=3), way=ways)
def test_group_norm(device, groups, each, rest, way):
    check(nn.GroupNorm(groups, groups * each), torch.randn(4, groups * each, *rest), way, device)


@given(
    shape=st.lists(st.integers(4, 6), min_size=1, max_size=2),
    middle=st.lists(small, max_size=2),
    bias=st.booleans(),
    way=ways,
)
def test_layer_norm(device, shape, middle, bias, way):
    check(nn.LayerNorm(shape, bias=bias), torch.randn(4, *middle, *shape), way, device)
