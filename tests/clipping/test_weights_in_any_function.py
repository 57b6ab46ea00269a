"""Weights in products, lookups and attention masks, and under checkpoints and the compiler, against the oracle."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from fedsketch import Clipper, register_rule
from tests.oracle import MODES, Wired, assert_matches, squared_output

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
STEPS = 6  # a multiple of the sizes of the batch and of the clipper's trial, so a constant can be taken for an input


def wired(function, device="cpu"):
    model = Wired(
        function, a=nn.Linear(8, 8), steps=torch.ones(STEPS, STEPS), cube=torch.ones(10, 12, 8), v=torch.ones(20),
        heads=torch.ones(2, 4, 9), table=torch.ones(11, 2), bias=torch.ones(2, STEPS, STEPS), norm=nn.LayerNorm(8),
        attention=nn.MultiheadAttention(8, 2, batch_first=True), conv=nn.Conv1d(STEPS, STEPS, 3, 1, 1, groups=STEPS),
    )  # fmt: skip
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model.to(device)


def ids(x, count):
    return (x[..., 0].abs() * 1000).long() % count


def distances(x):
    places = torch.arange(STEPS, device=x.device)
    return places[:, None] - places + STEPS - 1


def heads(x):
    return x.unflatten(-1, (2, 4)).transpose(-2, -3)


def attend(m, x, mask):
    return F.scaled_dot_product_attention(heads(m.a(x)), heads(x), heads(x), attn_mask=mask)


def relative(m, x):
    return F.embedding(distances(x), m.table).permute(2, 0, 1)[None]


def in_windows(m, x):
    """Swin's way: a constant mask for each window is laid out along the batch axis, and the bias is added to it."""
    mask = torch.eye(3, device=x.device).to(x.dtype) * torch.arange(2, device=x.device)[:, None, None]
    bias = m.table[distances(x)[:3, :3].flatten()].view(3, 3, 2).permute(2, 0, 1)
    return attend(m, x.view(-1, 3, 8), bias + mask.repeat(len(x), 1, 1)[:, None]).reshape(len(x), -1)


PRODUCTS = {
    "linear": lambda m, x: torch.einsum("bti,oi->bto", m.a(x), m.a.weight),
    "across steps": lambda m, x: torch.einsum("st,btc->bsc", m.steps, m.a(x)),
    "implicit output": lambda m, x: torch.einsum("...i, oi", [x, m.a.weight]),
    "batch last": lambda m, x: torch.einsum("oi,itb->otb", m.a.weight, x.permute(2, 1, 0)).permute(2, 0, 1),
    "batch moves": lambda m, x: torch.einsum("bti,hoi->hobt", x, m.cube).movedim(2, 0),
    "inputs first": lambda m, x: torch.einsum("bho,hoi->bi", m.v[:12] * x[:, :5, :2].reshape(-1, 10, 1), m.cube),
    "for each head": lambda m, x: torch.einsum("bhti,hio->bhto", heads(x), m.heads),
    "summed alone": lambda m, x: torch.einsum("bti,oi->bo", x, m.a.weight),
    "two weights": lambda m, x: torch.einsum("bti,oi,st->bso", x, m.a.weight, m.steps),
    "two inputs": lambda m, x: torch.einsum("bti,ij,bsj->bts", x, m.a.weight, m.a(x)),
    "flattened rows": lambda m, x: torch.einsum("ni,hoi->nho", x.flatten(0, 1), m.cube),
    "on the left": lambda m, x: m.steps @ m.a(x),
    "vector on the left": lambda m, x: m.v[:STEPS] @ x,
    "stacked": lambda m, x: heads(x) @ m.heads,
    "broadcast": lambda m, x: x[:, None] @ m.cube.mT[None],
    "bmm": lambda m, x: torch.bmm(m.steps.expand(len(x), -1, -1), x),
    "tensordot": lambda m, x: torch.tensordot(x, m.cube, ([2], [2])),
    "bilinear": lambda m, x: F.bilinear(x.repeat(1, 1, 2)[..., :12], m.a(x), m.cube, m.v[:10]),
    "slabs": lambda m, x: F.linear(x, m.cube[3]) + x.cos() @ m.cube[-1].T + F.linear(m.a(x), m.cube.unbind()[3]),
    "slabs and their stack": lambda m, x: F.linear(x, m.cube[3] + m.cube[4]) + F.linear(x, m.cube[1] * m.cube.mean(0)),
}
LOOKUPS = {
    "vector by the data": lambda m, x: m.a(x) * m.v[ids(x, 20) - 20, None].tanh() + m.v[ids(x, 20).int()][..., None],
    "matrices by the data": lambda m, x: m.cube[ids(x, 10)[:, 0]] @ x.mT,
    "second axis": lambda m, x: m.a.weight[:, ids(x, 8)].movedim(0, 2) * x,
    "last axis": lambda m, x: m.cube[..., ids(x, 8)[:, 0]].movedim(2, 0),
    "two axes": lambda m, x: m.cube[ids(x, 10), ids(x.flip(2), 12)] * x,
    "index_select": lambda m, x: m.a.weight.index_select(0, ids(x, 8).flatten()).view_as(x) * x,
    "positions": lambda m, x: m.a(x + m.a.weight[torch.arange(STEPS, device=x.device)]),
    "a table and its lookup": lambda m, x: x * (m.a.weight[distances(x)[0] % 8] + m.a.weight[:STEPS]),
    "a layer on a constant": lambda m, x: x + m.a(torch.eye(8, dtype=x.dtype, device=x.device)[:STEPS]),
}
MASKS = {
    "relative": lambda m, x: attend(m, x, relative(m, x)),
    "with padding": lambda m, x: attend(m, x, torch.where(x[:, None, None, :, 0] > 0, relative(m, x), -9.0)),
    "filled": lambda m, x: attend(m, x, relative(m, x).masked_fill(x[:, None, None, :, 0] > 0, -9.0)),
    "causal": lambda m, x: attend(m, x, m.bias + torch.ones_like(m.steps).triu(1) * -9),
    "from a small network": lambda m, x: attend(m, x, m.a(torch.eye(8).to(x)[:STEPS]).relu_()[:, :STEPS]),
    "changed in place": lambda m, x: attend(m, x, m.table[distances(x)].mul_(m.v[:2]).permute(2, 0, 1)),
    "added to scores": lambda m, x: (heads(x) @ heads(m.a(x)).mT + relative(m, x)).softmax(-1),
    "by the data": lambda m, x: attend(m, x, m.table[ids(x, 6)[:, None] + ids(x, 5)[..., None]].movedim(3, 1)),
    "windows": in_windows,
    "torch's attention": lambda m, x: m.attention(x, x, x, attn_mask=m.steps)[0],
    "for each of its heads": lambda m, x: m.attention(
        x, x, x, attn_mask=m.bias.repeat(len(x), 1, 1), need_weights=False
    )[0],
}


def again(function, *args):
    return checkpoint(function, *args, use_reentrant=False)


CHECKPOINTS = {
    "layers": lambda m, x: again(lambda h: m.a(m.norm(m.conv(h)).tanh()), again(m.a, x)),
    "nested": lambda m, x: again(lambda h: m.norm(again(m.a, h.sin()) * m.v[:8]).tanh(), m.a(x)),
    "a bias made inside": lambda m, x: again(lambda h: attend(m, h, relative(m, h).exp()), x),
    "a bias handed in": lambda m, x: again(lambda h, bias, v: attend(m, h * v[:8], bias), x, relative(m, x), m.v),
    "windows": lambda m, x: again(in_windows, m, x),
    "attention": lambda m, x: again(lambda h: m.attention(h, h, h)[0], x),
    "einsum": lambda m, x: again(PRODUCTS["two inputs"], m, x),
}
KINDS = {"product": PRODUCTS, "lookup": LOOKUPS, "mask": MASKS, "checkpoint": CHECKPOINTS}


@pytest.mark.parametrize(("kind", "name"), [(kind, name) for kind, cases in KINDS.items() for name in cases])
def test_the_use_matches_the_oracle_on_the_fast_path(device, kind, name):
    model, batch = wired(KINDS[kind][name], device), (torch.randn(6, STEPS, 8, device=device),)
    assert_matches(model, squared_output, batch, "reweight" if kind == "checkpoint" else "auto", 1.5, 2)


@pytest.mark.parametrize("mode", MODES)
def test_a_stack_of_wide_matrices_stays_in_factors(device, mode):
    model = Wired(
        lambda m, x: sum(F.linear(x * i, m.stack[i]).tanh() for i in (1, 4, 9, 11)), stack=torch.randn(12, 30, 20)
    )
    assert_matches(model.to(device), squared_output, (torch.randn(4, 2, 20, device=device) / 20,), mode, 3)


def test_an_index_out_of_range_does_not_read_a_neighbour():
    model = Wired(lambda m, i, j: m.table[i, j], table=torch.randn(3, 4))
    with pytest.raises(IndexError):
        Clipper(model, squared_output, 1.0, microbatch=1)((torch.tensor([0]), torch.tensor([4])))


def test_a_checkpoint_runs_its_region_again_with_the_same_dropout():
    runs = []

    def region(m, x):
        runs.append(None)
        return m.a(F.dropout(m.norm(m.a(x)), 0.5, m.training)).tanh()

    model, batch, found = wired(None), (torch.randn(5, STEPS, 8),), []
    for model.function in (region, lambda m, x: again(region, m, x)):
        clipper = Clipper(model, squared_output, 1.0, compression=2)
        clipper(batch)
        torch.manual_seed(0)
        runs.clear()
        found.append((clipper(batch).table, len(runs)))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert [count for _, count in found] == [1, 2]


def test_a_registered_rule_applies_inside_a_checkpoint():
    class Scaled(nn.Linear):
        def forward(self, x):
            return x * self.weight[0]

    register_rule(Scaled)(lambda module, inputs, gradient: {"weight": (inputs[0] * gradient)[:, None]})
    model = Wired(lambda m, x: again(lambda h: m.b(m.a(h)).tanh(), x), a=nn.Linear(4, 4), b=Scaled(4, 1, False))
    assert_matches(model, squared_output, (torch.randn(5, 4),))


def test_a_selective_checkpoint_takes_the_general_path():
    def forward(m, x):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

        return checkpoint(lambda h: m.a(m.a(h).tanh()), x, use_reentrant=False, context_fn=contexts)

    assert_matches(wired(forward), squared_output, (torch.randn(5, STEPS, 8),), slow=True)


@pytest.mark.parametrize(
    ("rank", "options"),
    [(1, (4, 1, "same")), (2, (7, 1, 3)), (2, ((3, 2), (2, 3), (0, 2), (2, 1))), (3, (2, 2, 1))],
)
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_depthwise_convolutions(device, rank, options, kind):
    options = options if kind == "Conv" else options[:2]
    layer = getattr(nn, f"{kind}{rank}d")(19, 19, *options, groups=19).to(device)
    x = torch.randn(3, *[7, 5, 3][:rank], 19, device=device).movedim(-1, 1)
    for each in (x, x.contiguous()):
        assert_matches(layer, squared_output, (each,), "naive")


@pytest.mark.parametrize("kind", ["BatchNorm2d", "InstanceNorm2d", "spectral"])
def test_fixed_statistics_and_spectral_norm_are_fast(device, kind):
    if kind == "spectral":
        layer = parametrizations.spectral_norm(nn.Conv2d(3, 6, 2))
    else:
        layer = getattr(nn, kind)(3, affine=True, track_running_stats=True)
        for x in (*layer.parameters(), layer.running_mean, layer.running_var):
            nn.init.uniform_(x, 0.5, 2)
    assert_matches(layer.eval().to(device), squared_output, (torch.randn(5, 3, 4, 4, device=device),))


def test_the_compiler_traces_neither_the_clipper_nor_a_model_inside_it():
    graphs, model, batch = [], wired(PRODUCTS["linear"]), (torch.randn(5, STEPS, 8),)

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend)
    clipper, expected = Clipper(compiled, squared_output, 1.0), Clipper(model, squared_output, 1.0)(batch).table
    torch.testing.assert_close(torch.compile(lambda: clipper(batch), backend=backend)().table, expected)
    torch.testing.assert_close(clipper(batch, seed=1).table, expected)
    assert not graphs
    compiled(*batch)
    assert graphs
