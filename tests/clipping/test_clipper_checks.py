"""Models that a batched pass cannot follow, or that mix their examples: each is refused or takes the general path."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fedsketch import Clipper, FedsketchError, register_rule
from tests.oracle import Wired, assert_matches, squared_output, tables


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient * weight, (gradient * x).sum((0, 1))


def scaled_after_use(m, x):
    shift = m.a.bias.sigmoid().clone()
    out = m.a(x) + shift
    shift *= 0.5
    return out


HIDDEN_USES = {
    "complex": lambda m, x: torch.fft.irfft(torch.fft.rfft(m.a(x)) * torch.view_as_complex(m.a.weight[:4, :2].clone())),
    "changed after use": scaled_after_use,
    "writes to its batch": lambda m, x: Scale.apply(m.a(x.div_(2)), m.a.bias),
    "no rule": lambda m, x: torch.cdist(m.a(x), m.a.weight),
    "vmap": lambda m, x: torch.vmap(m.a)(x),
    "a function of its own": lambda m, x: Scale.apply(m.a(x), m.a.bias),
}


@pytest.mark.parametrize("name", HIDDEN_USES)
@pytest.mark.parametrize("compression", [1, 2])
def test_what_the_rules_cannot_follow_takes_the_general_path(name, compression):
    model = Wired(HIDDEN_USES[name], a=nn.Linear(6, 6))
    assert_matches(model, squared_output, (torch.randn(5, 3, 6),), compression=compression, slow=True)


@pytest.mark.filterwarnings("error:.*pass of its own")
def test_an_order_that_was_harmless_in_the_first_batch_is_still_followed():
    model = Wired(lambda m, x: m.a(m.a(x)[(order := x.sum((1, 2)).argsort())])[order.argsort()], a=nn.Linear(6, 6))
    x = torch.randn(4, 3, 6)
    x, clipper = x[x.sum((1, 2)).argsort()], Clipper(model, squared_output, 1.0)
    in_order = clipper((x,)).norms
    torch.testing.assert_close(clipper((x.flip(0),)).norms, in_order.flip(0))


@pytest.mark.parametrize(
    "layer",
    [
        nn.BatchNorm1d(4),
        nn.BatchNorm1d(4, track_running_stats=False).eval(),
        nn.InstanceNorm1d(4, track_running_stats=True),
    ],
)
def test_layers_that_keep_or_share_statistics_are_refused_by_name(layer):
    with pytest.raises(FedsketchError, match=rf"'1' \({type(layer).__name__}\)"):
        Clipper(nn.Sequential(nn.Linear(4, 4), layer), squared_output, 1.0)


MIXING = {
    "centred over the batch": lambda m, b: squared_output(m, (b[0] - b[0].mean(0),)),
    "divided by the batch size": lambda m, b: squared_output(m, b) / len(b[0]),
    "random, and divided": lambda m, b: (m(b[0])[:, 0] + 1e-3 * torch.randn(len(b[0]))) / len(b[0]),
    "tiny, and divided": lambda m, b: 1e-6 * squared_output(m, b) / len(b[0]),
    "softmax over the batch": lambda m, b: m(b[0]).softmax(0)[:, 0],
}


@pytest.mark.parametrize("name", MIXING)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_a_loss_that_mixes_examples_is_refused(name, dropout):
    with pytest.raises(FedsketchError, match="examples mix"):
        Clipper(nn.Sequential(nn.Linear(4, 4), nn.Dropout(dropout)), MIXING[name], 1.0)((5 * torch.randn(6, 4),))


@pytest.mark.parametrize("detached", [False, True])
def test_mixing_too_faint_to_refuse_still_cannot_break_the_bound(detached):
    def forward(m, x):
        h = m.a(x)
        return m.b(h + 1e-3 * (h.detach() if detached else h).mean(0))

    model = Wired(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    assert_matches(model, squared_output, (torch.randn(6, 4),), slow=True)


def test_a_registered_rule_takes_a_module_off_the_general_path():
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6))

        def forward(self, x, power):
            return Scale.apply(x**power, self.weight)

    model, batch = Wired(lambda m, x: m.b(m.a(x), 2), a=nn.Linear(6, 6), b=Scaled()), (torch.randn(5, 3, 6),)
    weight = model.b.weight
    assert_matches(model, squared_output, batch, slow=True)
    register_rule(Scaled)(lambda module, inputs, gradient: {"weight": (inputs[0] ** inputs[1] * gradient).sum(1)})
    assert_matches(model, squared_output, batch, compression=2)
    register_rule(Scaled)(lambda module, inputs, gradient: {"weight": gradient.sum((0, 1))})
    with pytest.raises(FedsketchError, match="the rule for Scaled must give 'weight'"):
        Clipper(model, squared_output, 1.0)(batch)
    assert model.b.weight is weight
    assert not model.b._forward_hooks


def test_the_module_that_mixes_examples_is_named():
    model = nn.Sequential(nn.Linear(4, 4), Wired(lambda m, x: x - x.mean(0)), nn.Linear(4, 4))
    with pytest.raises(FedsketchError, match=r"mix in layer '1' \(Wired\)"):
        Clipper(model, squared_output, 1.0)((9 * torch.randn(6, 4),))


def test_mixing_that_only_a_late_example_shows_is_refused():
    def loss(model, batch):
        weights = 1 + 9 * batch[1]
        return squared_output(model, batch[:1]) * weights / weights.mean()

    with pytest.raises(FedsketchError, match="mix in loss_fn"):
        Clipper(nn.Linear(4, 4), loss, 1.0)((torch.randn(20, 4), (torch.arange(20) == 13).float()))


@pytest.mark.filterwarnings("ignore:.*pass of its own")
@pytest.mark.parametrize("size", [1, 6])
def test_state_that_a_forward_pass_updates_is_refused_and_put_back(size):
    model = Wired(lambda m, x: m.a(x - m.centre.lerp_(x.mean(0), 0.1)), a=nn.Linear(4, 4))
    model.register_buffer("centre", torch.zeros(4))
    with pytest.raises(FedsketchError, match="changes 'centre'"):
        Clipper(model, squared_output, 1.0)((torch.randn(size, 4),))
    assert not model.centre.any()


def test_a_zero_layer_cannot_hide_a_wrong_batch_axis():
    model = Wired(lambda m, x: m.b(m.a(x.transpose(0, 1).flatten(0, 1)).view(12, -1, 5).transpose(0, 1)))
    model.a, model.b = nn.Linear(5, 5), nn.Linear(5, 2)
    batch, clipper = (torch.randn(6, 12, 5),), Clipper(model, squared_output, 1.0)
    nn.init.zeros_(model.b.weight)
    clipper(batch)
    nn.init.normal_(model.b.weight)
    torch.testing.assert_close(clipper(batch).norms, tables(model, squared_output, batch).norm(dim=1).float())


def test_a_loss_whose_randomness_cannot_be_held_still_takes_the_general_path():
    def loss(model, batch):
        return (model(batch[0])[:, 0] + torch.empty(len(batch[0])).exponential_()) / len(batch[0])

    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    with pytest.warns(UserWarning, match="cannot be checked"):
        torch.testing.assert_close(Clipper(model, loss, 1.0)((x,)).norms, (x.square().sum(1) + 1).sqrt())


@pytest.mark.filterwarnings("ignore:.*pass of its own")
def test_rows_that_the_data_pick_are_not_dealt_out_evenly():
    def loss(model, batch):
        x, mask = batch
        return torch.stack([rows.square().sum() for rows in model(x[mask]).split(mask.sum(1).tolist())])

    model, x = nn.Linear(5, 5), torch.randn(4, 6, 5)
    clipper, ragged = Clipper(model, loss, 1.0), torch.arange(6) < torch.tensor([5, 1, 1, 1])[:, None]
    clipper((x, torch.ones_like(ragged)))
    torch.testing.assert_close(clipper((x, ragged)).norms, tables(model, loss, (x, ragged)).norm(dim=1).float())


def test_a_hook_on_a_gradient_is_applied():
    model, batch = nn.Linear(4, 4), (torch.randn(6, 4),)
    model.weight.register_hook(lambda gradient: 0 * gradient)
    with pytest.warns(UserWarning, match="hook"):
        assert not Clipper(model, squared_output, 1.0)(batch).grads()["weight"].any()


def test_what_would_silently_lose_gradients_is_refused():
    model = Wired(lambda m, x: checkpoint(m.a, x.requires_grad_(), use_reentrant=True), a=nn.Linear(4, 4))
    batch = (torch.randn(6, 4),)
    with pytest.raises(FedsketchError, match="reentrant"):
        Clipper(model, squared_output, 1.0)(batch)
    clipper = Clipper(model.a, squared_output, 1.0)
    with torch.inference_mode(), pytest.raises(FedsketchError, match="inference_mode"):
        clipper(batch)
    model.load_state_dict(model.state_dict(), assign=True)
    with pytest.raises(FedsketchError, match="make a new Clipper"):
        clipper(batch)
