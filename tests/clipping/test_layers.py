"""Each rule against the oracle, over the layer's options and shapes, in every mode, dense and sketched."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.model import layout_of
from tests.oracle import MODES, Wired, assert_matches, squared_output, tables

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")
small, flag = st.integers(1, 3), st.booleans()
sketches = st.sampled_from([(1, 1), (1, 1), (2, 1), (1.5, 2)])


def drawn(**strategies):
    return st.fixed_dictionaries(strategies)


def check(model, inputs, sketch, device, loss=squared_output):
    try:
        layout_of(model, *sketch)
    except FedsketchError:
        assume(False)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    for mode in MODES:
        assert_matches(model.to(device), loss, tuple(x.to(device) for x in inputs), mode, *sketch)


@given(st.integers(1, 40), st.integers(1, 40), st.lists(small, max_size=2), flag, st.integers(1, 5), sketches)
def test_linear(device, inputs, outputs, middle, bias, size, sketch):
    check(nn.Linear(inputs, outputs, bias), [torch.randn(size, *middle, inputs)], sketch, device)


def test_linear_on_long_sequences(device):
    check(nn.Linear(600, 650), [torch.randn(2, 200, 600) / 20], (1, 1), device)


RECURRENT = [("RNN", {}), ("RNN", {"nonlinearity": "relu"}), ("GRU", {}), ("LSTM", {}), ("LSTM", {"proj_size": 3})]
CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


@given(
    small, st.data(), small, st.sampled_from([(1, 1), (3, 5), (12, 20)]), st.sampled_from([0, 1, 2, "same", "valid"]),
    drawn(bias=flag, padding_mode=st.sampled_from(["zeros", "zeros", "reflect", "circular"])), flag, sketches,
)  # fmt: skip
def test_conv(device, rank, data, groups, channels, padding, options, channels_last, sketch):
    kernel, stride, dilation = (data.draw(st.tuples(*[small] * rank)) for _ in range(3))
    stride = 1 if padding == "same" else stride
    layer = getattr(nn, f"Conv{rank}d")(
        *(n * groups for n in channels), kernel, stride, padding, dilation, groups, **options
    )
    x = torch.randn(3, channels[0] * groups, *[7, 8, 7][:rank])
    x = x.contiguous(memory_format=CHANNELS_LAST[rank]) if channels_last and rank > 1 else x
    check(layer, [x], sketch, device)


@pytest.mark.parametrize("side", [1, 3, 6])
def test_wide_conv_on_few_positions(device, side):
    check(nn.Conv2d(40, 60, 3, padding=1), [torch.randn(3, 40, side, side)], (1, 1), device)


@given(small, st.data(), small, st.integers(0, 1), flag, sketches)
def test_transposed_conv(device, rank, data, groups, padding, bias, sketch):
    kernel, stride, dilation = (data.draw(st.tuples(*[small] * rank)) for _ in range(3))
    extra = [data.draw(st.integers(0, max(pair) - 1)) for pair in zip(stride, dilation, strict=True)]
    layer = getattr(nn, f"ConvTranspose{rank}d")(
        4 * groups, 3 * groups, kernel, stride, padding, extra, groups, bias, dilation
    )
    check(layer, [torch.randn(3, 4 * groups, *[4, 3, 3][:rank])], sketch, device)


@given(small, st.integers(4, 6), st.lists(small, max_size=3), flag, sketches)
def test_group_norm(device, groups, each, rest, channels_last, sketch):
    x = torch.randn(4, groups * each, *rest)
    x = x.contiguous(memory_format=CHANNELS_LAST[len(rest)]) if channels_last and len(rest) > 1 else x
    check(nn.GroupNorm(groups, groups * each), [x], sketch, device)


@given(small, st.integers(1, 6), sketches)
def test_instance_norm(device, rank, channels, sketch):
    check(
        getattr(nn, f"InstanceNorm{rank}d")(channels, affine=True),
        [torch.randn(4, channels, *[5] * rank)],
        sketch,
        device,
    )


@given(st.lists(st.integers(4, 6), min_size=1, max_size=2), st.lists(small, max_size=2), st.integers(0, 2), sketches)
def test_layer_norm_and_rms_norm(device, shape, middle, kind, sketch):
    layer = nn.RMSNorm(shape) if kind == 2 else nn.LayerNorm(shape, bias=bool(kind))
    check(layer, [torch.randn(4, *middle, *shape)], sketch, device)


@given(
    st.sampled_from([3, 50]), st.lists(st.integers(1, 6), max_size=2), st.sampled_from([None, 0, -1]), flag, sketches
)
def test_embedding(device, words, middle, padding, sparse, sketch):
    check(nn.Embedding(words, 8, padding, sparse=sparse), [torch.randint(words, (4, *middle))], sketch, device)


@given(st.sampled_from(["sum", "mean", "max"]), st.sampled_from([None, 1]), flag, flag, flag, sketches)
def test_embedding_bag(device, mode, padding, ragged, last_offset, weighted, sketch):
    def forward(m, ids, lengths, weights):
        weights = weights if weighted and mode == "sum" else None
        if not ragged:
            return m.bag(ids, per_sample_weights=weights)
        kept, offsets = torch.arange(5, device=ids.device) < lengths[:, None], F.pad(lengths.cumsum(0), (1, 0))
        return m.bag(ids[kept], offsets if last_offset else offsets[:-1], None if weights is None else weights[kept])

    model = Wired(forward, bag=nn.EmbeddingBag(9, 6, mode=mode, padding_idx=padding, include_last_offset=last_offset))
    check(model, [torch.randint(9, (4, 5)), torch.tensor([2, 0, 5, 3]), torch.randn(4, 5)], sketch, device)


@given(
    drawn(bias=flag, add_bias_kv=flag, add_zero_attn=flag, batch_first=flag),
    st.sampled_from(["self", "cross", "apart", "widths"]),
    st.sampled_from([None, "causal", "float", "each"]), flag, flag, flag, sketches,
)  # fmt: skip
def test_attention(device, options, kind, mask, padded, need_weights, average, sketch):
    def forward(m, q, k, v, padding, each):
        q, k, v = (x if options["batch_first"] else x.transpose(0, 1) for x in (q, k, v))
        k, v = {"self": (q, q), "cross": (k, k), "apart": (k, v), "widths": (k[..., :5], v[..., :3])}[kind]
        masks = {
            "causal": q.new_ones(6, 6).triu(1).bool(),
            "float": q.new_ones(6, 6).tril(),
            "each": each.flatten(0, 1),
        }
        padding = (padding if mask in (None, "causal") else padding.to(q.dtype) * -9) if padded else None
        out, weights = m.layer(q, k, v, padding, need_weights, masks.get(mask), average, is_causal=mask == "causal")
        out = (out if options["batch_first"] else out.transpose(0, 1)).flatten(1)
        return torch.cat([out, weights.flatten(1)], 1) if need_weights else out

    model = Wired(
        forward, layer=nn.MultiheadAttention(8, 2, **options, **({"kdim": 5, "vdim": 3} if kind == "widths" else {}))
    )
    padding = torch.arange(6) >= torch.tensor([6, 2, 4, 1])[:, None]
    check(model, [*torch.randn(3, 4, 6, 8), padding, torch.randn(4, 2, 6, 6)], sketch, device)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("steps", [3, 4])  # 4 is also the batch size
def test_transformer(device, batch_first, steps):
    def forward(m, x):
        x = x if batch_first else x.transpose(0, 1)
        out = m.layer(x, x.cos())
        return out if batch_first else out.transpose(0, 1)

    model = Wired(forward, layer=nn.Transformer(8, 2, 1, 1, 12, 0.0, batch_first=batch_first))
    check(model, [torch.randn(4, steps, 8)], (2, 1), device)


@given(
    st.sampled_from(RECURRENT),
    drawn(num_layers=st.integers(1, 2), bias=flag, batch_first=flag, bidirectional=flag),
    st.sampled_from([None, "sorted", "unsorted"]), flag, sketches,
)  # fmt: skip
def test_recurrent(device, kind, options, packed, started, sketch):
    def forward(m, x, lengths, start):
        first, state = options["batch_first"], start.transpose(0, 1).contiguous()
        state = (state[..., : m.layer.proj_size or 5].contiguous(), state) if kind[0] == "LSTM" else state
        x = m.before(x if first else x.transpose(0, 1))
        x = rnn.pack_padded_sequence(x, lengths.cpu(), first, enforce_sorted=False) if packed else x
        out, final = m.layer(x, state if started else None)
        out = rnn.pad_packed_sequence(out, first, total_length=4)[0] if packed else out
        finals = [state.transpose(0, 1) for state in (final if kind[0] == "LSTM" else [final])]
        return torch.cat([x.flatten(1) for x in (out if first else out.transpose(0, 1), *finals)], 1)

    model = Wired(forward, before=nn.Linear(6, 6), layer=getattr(nn, kind[0])(6, 5, **options, **kind[1]))
    lengths = torch.tensor([4, 3, 1] if packed == "sorted" else [2, 4, 3])
    start = torch.randn(3, options["num_layers"] * (1 + options["bidirectional"]), 5)
    check(model, [torch.randn(3, 4, 6), lengths, start], sketch, device)


@given(st.sampled_from([nn.RNNCell, nn.GRUCell, nn.LSTMCell]), flag, sketches)
def test_cells(device, kind, bias, sketch):
    def forward(m, x):
        state = None
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state

    check(Wired(forward, cell=kind(6, 9, bias)), [torch.randn(4, 3, 6)], sketch, device)


USES = {
    "scale and shift": lambda m, x: m.v * m.a(x) / (2 + m.v.tanh()) - m.v,
    "scalar": lambda m, x: m.a(x) * m.s.exp() + x**2 * m.s,
    "in place": lambda m, x: m.a(x).add_(m.table).relu_(),
    "slice of a table": lambda m, x: m.a(x[:, :2] + m.table[None, :2]),
    "class token": lambda m, x: m.a(torch.cat([m.v.expand(len(x), 1, -1), m.v[None, None].repeat(len(x), 2, 1), x], 1)),
    "weight outside its module": lambda m, x: (m.a(x) @ m.a.weight).tanh() @ m.a.weight.T + F.linear(x, m.a.weight.t()),
    "function of a weight": lambda m, x: F.linear(m.a(x), m.table.softmax(1) @ m.a.weight),
    "flattened rows": lambda m, x: torch.addmm(m.v, m.a(x).view(-1, 6), m.a.weight).view(x.shape),
    "positions": lambda m, x: m.a(x + m.words(torch.arange(3, device=x.device)) + m.words(x.new_ones(1, 3).long())),
    "tied embedding": lambda m, x: F.linear(
        m.words(x[..., 0].gt(0).long()) + m.words(x[..., 1].gt(0) * 7).tanh(), m.words.weight
    ),
    "last token": lambda m, x: m.a(m.a(x)[torch.arange(len(x), device=x.device), x[..., 0].argmax(1)]),
    "vector": lambda m, x: m.a(x) @ m.v.type_as(m.a(x)),
    "subscripted table": lambda m, x: m.a(m.words.weight[x[..., 0].gt(0) * -3]),
    "first state": lambda m, x: m.a(x[:, :2] + m.v.repeat(2, len(x), 1).transpose(0, 1)),
    "prelu": lambda m, x: F.prelu(m.a(x), m.table[:, 0]),
    "frames as rows": lambda m, x: F.group_norm(m.conv(x.reshape(-1, 2, 3)), 2, m.v, m.v).view(len(x), -1),
    "penalty on a weight": lambda m, x: m.a(x).flatten(1).sum(1) + m.a.weight.square().sum(),
    "normalised weight": lambda m, x: m.normed(m.a(x)),
}


@pytest.mark.parametrize("name", USES)
@pytest.mark.parametrize("sketch", [(1, 1), (1.5, 2)])
def test_bare_and_shared_parameters(device, name, sketch):
    model = Wired(
        USES[name], a=nn.Linear(6, 6), words=nn.Embedding(60, 6), conv=nn.Conv1d(2, 6, 2), v=torch.ones(6),
        s=torch.ones(()), table=torch.ones(3, 6), normed=parametrizations.weight_norm(nn.Linear(6, 4)),
    )  # fmt: skip
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    for mode in MODES:
        assert_matches(model.to(device), squared_output, (torch.randn(5, 3, 6, device=device),), mode, *sketch)


@pytest.mark.filterwarnings("error:.*pass of its own")
@pytest.mark.parametrize("name", ["positions", "first state", "class token"])
def test_a_batch_size_that_equals_another_length_keeps_the_fast_path(name):
    model = Wired(USES[name], a=nn.Linear(6, 6), words=nn.Embedding(60, 6), v=torch.randn(6))
    clipper = Clipper(model, squared_output, 1.0)
    for size in (5, 3, 2, 1, 6):
        batch = (torch.randn(size, 3, 6),)
        torch.testing.assert_close(clipper(batch).norms, tables(model, squared_output, batch).norm(dim=1).float())


def test_an_in_place_residual_under_autocast(device):
    model = Wired(lambda m, x: (h := m.norm(x).to(x.dtype)).add_(m.a(h)), a=nn.Linear(6, 6), norm=nn.LayerNorm(6))
    with torch.autocast(device.type, torch.bfloat16):
        norms = Clipper(model.to(device), squared_output, 1.0)((torch.randn(5, 6, device=device),)).norms
    assert norms.gt(0).all()
