"""Models that draw random numbers or keep state, and still keep their examples apart."""

import contextlib
import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.data import DataLoader, TensorDataset

import fedsketch
from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.generators import own_generators
from fedsketch.clipping.model import layout_of
from fedsketch.clipping.state import SteppedState
from fedsketch.distributed import make_private
from fedsketch.privacy.draws import secret_draws
from fedsketch.privacy.randomness import Source
from fedsketch.queries.local_training import LocalTraining
from fedsketch.sketch.factored import FactoredSketch
from tests.oracle import Wired, squared_output, tables

pytestmark = pytest.mark.filterwarnings("ignore:.*pass of its own", "ignore:.*sign of learning")


def wired(forward, **buffers):
    model = Wired(forward, a=nn.Linear(4, 4), b=nn.Linear(4, 2))
    for name, value in buffers.items():
        model.register_buffer(name, value)
    return model


def with_statistics(norm, trains):
    norm(3 * torch.randn(9, 3, 4) + 1)
    return nn.Sequential(nn.Linear(4, 4), norm.eval().requires_grad_(trains), nn.Linear(4, 2))


def warming_up(m, x):
    return m.b(m.a(x) * m.calls.add_(1).sqrt())


def rotary(m, x):
    if x.shape[1] > getattr(m, "length", 0):
        m.length = x.shape[1]
        m.register_buffer("angles", torch.arange(m.length, dtype=x.dtype)[:, None].cos())
    return m.b(m.a(x) * m.angles[: x.shape[1]])


def own_power_iteration(m, x):
    with torch.no_grad():
        m.u.data = F.normalize(m.a.weight @ (m.a.weight.T @ m.u), dim=0)
    return m.b(m.a(x) * m.u)


def frozen_vector():
    model = wired(own_power_iteration)
    model.u = nn.Parameter(torch.ones(4), requires_grad=False)
    return model


STATES = {
    "frozen batch norm": lambda: with_statistics(nn.BatchNorm1d(3), False),
    "batch norm with a trainable scale": lambda: with_statistics(nn.BatchNorm1d(3), True),
    "instance norm": lambda: with_statistics(nn.InstanceNorm1d(3, affine=True, track_running_stats=True), True),
    "spectral norm": lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 2)),
    "older spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4)), nn.Linear(4, 2)),
    "power iteration in a frozen parameter": frozen_vector,
    "counter": lambda: wired(warming_up, calls=torch.zeros(())),
    "cache": lambda: wired(rotary),
}


def state_of(model):
    return {name: x.clone() for name, x in model.state_dict(keep_vars=True).items() if not x.requires_grad}


@pytest.mark.parametrize("name", STATES)
@pytest.mark.parametrize("mode", ["auto", "reweight"])
def test_every_example_meets_the_same_state_which_is_then_put_back(name, mode):
    model, x = STATES[name](), torch.randn(6, 3, 4)
    before, expected = state_of(model), torch.cat([tables(model, squared_output, (row,)) for row in x.split(1)])
    clipper = Clipper(model, squared_output, 1.0, mode, microbatch=2)
    for _ in range(2):
        torch.testing.assert_close(clipper((x,)).norms.double(), expected.norm(dim=1), rtol=1e-3, atol=0)
        torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("name", STATES)
def test_state_moves_once_for_each_step_whatever_was_sampled(name):
    model, x = STATES[name](), torch.randn(8, 3, 4)
    plain, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0)
    private = make_private(
        module=model, optimizer=optimizer, data_loader=DataLoader(TensorDataset(x), 1), loss_fn=squared_output,
        max_grad_norm=1.0, epochs=1, target_delta=1e-5, noise_multiplier=2,
    )  # fmt: skip
    for batch in private.data_loader:
        private.backward(batch)
        optimizer.step()
        plain(x)
    torch.testing.assert_close(state_of(model), {} if name == "cache" else state_of(plain))


def test_a_length_is_not_kept():
    def forward(m, x):
        m.longest.clamp_(min=x.shape[1])
        return warming_up(m, x)

    model = wired(forward, longest=torch.tensor(0), calls=torch.zeros(()))
    SteppedState(model, squared_output).step_to(3, (torch.randn(0, 7, 4),))
    assert (model.longest, model.calls) == (0, 3)


def first_batch_sets_the_bias(m, x):
    if not m.kept.any():
        m.a.bias.data.copy_(-x.mean(0))
        m.kept.fill_(1)


CARRYING = {
    "running mean": lambda m, x: m.kept.lerp_(F.dropout(x).mean(0), 0.1),
    "through data": lambda m, x: m.kept.data.copy_(x[0] + np.random.rand()),
    "queue": lambda m, x: setattr(m, "kept", torch.cat([m.kept, x[:, 0]])),
    "only a late example": lambda m, x: m.kept.add_((x[:, 0] > 50).sum()) if (x > 50).any() else None,
    "initialised from data": first_batch_sets_the_bias,
}


@pytest.mark.parametrize("name", CARRYING)
def test_state_that_follows_the_examples_is_refused_and_put_back(name):
    model, x = wired(lambda m, x: (CARRYING[name](m, x), m.b(m.a(x)))[1], kept=torch.zeros(4)), torch.randn(7, 4)
    x[4, 0], before = 99, copy.deepcopy(model.state_dict())
    with pytest.raises(FedsketchError, match="by the examples"):
        Clipper(model, squared_output, 1.0)((x,))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("is_read", [True, False])
def test_an_attribute_may_hold_an_example_unless_a_later_pass_reads_it(is_read):
    def forward(m, x):
        out = m.b(m.a(x + is_read * m.memory[-1]))
        m.memory.append(0.9 * m.memory[-1] + 0.1 * x.mean(0))
        return out

    model = wired(forward)
    model.memory = [torch.zeros(4)]
    with pytest.raises(FedsketchError, match="attribute") if is_read else contextlib.nullcontext():
        assert Clipper(model, squared_output, 1.0)((torch.randn(6, 4),)).norms.all()
    assert not is_read or len(model.memory) == 1


@pytest.mark.parametrize("is_buffer", [True, False])
@pytest.mark.parametrize("row", [0, 70])
def test_an_outlier_reaches_no_state_in_a_call_that_has_no_trials(is_buffer, row):
    def forward(m, x):
        m.largest.data.clamp_(min=x.max())  # which torch does not count as a write
        return m.b(m.a(x / m.largest))

    model, x = wired(forward), torch.randn(80, 4)
    model.largest = (nn.Buffer if is_buffer else nn.Parameter)(torch.tensor(9.0)).requires_grad_(False)
    clipper = Clipper(model, squared_output, 1.0)
    clipper((x,))
    x[row, 0] = 99
    with pytest.raises(FedsketchError, match="by the examples"):
        clipper((x,))
    assert model.largest == 9


def test_a_write_to_a_parameter_that_is_too_large_to_copy_is_refused():
    model = wired(lambda m, x: (m.codes.data[0].lerp_(x.mean(0), 0.1), m.b(m.a(x)))[1])
    model.codes = nn.Parameter(torch.zeros(2**22 + 1, 4), requires_grad=False)
    with pytest.raises(FedsketchError, match=r"'codes'.*do not release"):
        Clipper(model, squared_output, 1.0)((torch.randn(6, 4),))


def test_an_attribute_that_counts_passes_is_refused_if_the_loss_reads_it():
    def forward(m, x):
        m.calls += 1
        return m.b(m.a(x) * min(1, m.calls / 1000))

    model = wired(forward)
    model.calls = 0
    with pytest.raises(FedsketchError, match="make it a buffer"):
        Clipper(model, squared_output, 1.0)((torch.randn(6, 4),))


def centred_by_the_first_batch(m, x):
    m.centre = getattr(m, "centre", x.mean(0))
    return m.b(m.a(x - m.centre))


def test_a_model_that_fails_on_made_up_examples_does_not_hide_its_memory():
    def forward(m, x):
        assert x.max() > 1
        return centred_by_the_first_batch(m, x)

    with pytest.raises(FedsketchError, match="attribute"):
        Clipper(wired(forward), squared_output, 1.0, microbatch=1)((torch.randn(6, 4) + 9,))


def test_a_client_leaves_nothing_in_an_attribute_for_the_next():
    def table_after(first):
        training = LocalTraining(copy.deepcopy(model), squared_output, 1, None, microbatch=1)
        return torch.cat(list(training.tables([(0, (first,)), (1, (x,))], 0.1, sketch)))[1]

    model, x = wired(centred_by_the_first_batch), torch.randn(3, 4)
    sketch = FactoredSketch(layout_of(model, 1, 1), 0)
    assert torch.equal(table_after(x + 9), table_after(x))


@pytest.mark.parametrize("kind", [nn.Buffer, torch.clone])
@pytest.mark.parametrize("counts", [False, True])
def test_a_loss_that_remembers_examples_or_counts_them_is_refused(kind, counts, tmp_path):
    def balanced(m, outputs, targets):
        m.scale = 0.9 * m.scale + (1 if counts else targets.abs().mean())
        return F.mse_loss(outputs, targets) / m.scale

    loss_fn, data = Wired(balanced), TensorDataset(torch.randn(6, 4), torch.randn(6, 2))
    loss_fn.scale = kind(torch.ones(()))
    with pytest.raises(FedsketchError, match=r"examples|passes"):
        fedsketch.train(nn.Linear(4, 2), [data], loss_fn, rounds=1, noise_multiplier=2, quiet=True, out=tmp_path)


def test_a_model_that_mixes_only_in_training_mode_is_checked_again_in_it():
    model, batch = wired(lambda m, x: m.b(m.a(x - m.training * x.mean(0)))).eval(), (9 * torch.randn(6, 4),)
    clipper = Clipper(model, squared_output, 1.0)
    clipper(batch)
    model.train()
    with pytest.raises(FedsketchError, match="examples mix"):
        clipper(batch)


@pytest.mark.parametrize("microbatch", [None, 1])
def test_a_batch_norm_that_is_switched_back_on_is_refused_before_it_runs(microbatch):
    model, batch = STATES["frozen batch norm"](), (torch.randn(6, 3, 4),)
    clipper, before = Clipper(model, squared_output, 1.0, microbatch=microbatch), state_of(model)
    clipper(batch)
    model.train()
    with pytest.raises(FedsketchError, match="eval mode"):
        clipper(batch)
    torch.testing.assert_close(state_of(model), before, rtol=0, atol=0)


@pytest.mark.parametrize("settings", [{}, {"noise": "worker"}, {"unit": "client"}], ids=str)
def test_a_run_keeps_fixed_statistics_and_steps_the_rest(settings, tmp_path):
    parts = [STATES[name]()[:2] for name in ("frozen batch norm", "older spectral norm")]
    model = nn.Sequential(
        parts[0], parts[1][0], wired(lambda m, x: warming_up(m, x) + rotary(m, x), calls=torch.zeros(()))
    )
    data = TensorDataset(torch.randn(6, 3, 4), torch.randn(6, 3, 2))
    parts[1](data.tensors[0])  # which leaves a tensor that torch cannot copy
    before = state_of(model)
    options = {"rounds": 3, "noise_multiplier": 2, "quiet": True, "out": tmp_path, **settings}
    fedsketch.train(model, [data, data], nn.MSELoss(), test_dataset=data, **options)
    after = state_of(model)
    assert after.pop("2.calls") == 3 and not torch.equal(after["1.weight_u"], before["1.weight_u"])
    assert torch.equal(after["0.1.running_mean"], before["0.1.running_mean"]) and "2.angles" not in after


def rejection(m, x):
    while (noise := torch.rand(len(x), 1)).eq(0.5).any():
        pass
    return x * noise


def training_only(m, x):
    assert m.training
    return x * torch.empty_like(x).exponential_()


HIDDEN = np.random.default_rng(0)
# How an input is changed, and whether the examples may share a pass.
DRAWS = {
    "own torch generator": (lambda m, x: x + torch.randn(x.shape, generator=m.own[0]), True),
    "own torch generator, shared": (lambda m, x: x + torch.randn(4, generator=m.own[0]), False),
    "own numpy generator": (lambda m, x: x * (m.own[1].random() < 0.9), False),
    "own python generator": (lambda m, x: x * (m.own[2].random() < 0.9), False),
    "numpy masks": (lambda m, x: x * torch.from_numpy(np.random.rand(*x.shape) < 0.95), False),
    "python layer drop": (lambda m, x: x if random.random() < 0.2 else x.tanh(), False),
    "torch layer drop": (lambda m, x: x if torch.rand([]) < 0.2 else x.tanh(), False),
    "layer drop at rate zero": (lambda m, x: x if torch.rand([]) < 0.0 else x.tanh(), True),
    "stochastic depth": (lambda m, x: x + x.tanh() * x.new_empty(len(x), 1).bernoulli_(0.8), True),
    "variational noise": (lambda m, x: torch.distributions.Normal(x, 1.0).rsample(), True),
    "rejection sampling": (rejection, None),
    "fails in eval mode": (training_only, False),
    "a generator out of sight": (lambda m, x: x * (HIDDEN.random() < 0.7), None),
}


def random_model(change):
    model = wired(lambda m, x: m.b(change(m, m.a(x))))
    model.own = torch.Generator().manual_seed(0), np.random.default_rng(0), random.Random(0), np.random.RandomState(0)
    return model


@pytest.mark.parametrize("name", DRAWS)
def test_no_source_of_randomness_is_refused_and_a_shared_draw_takes_the_general_path(name, recwarn):
    (change, is_fast), batch = DRAWS[name], (torch.randn(6, 4),)
    model = random_model(change)
    for _ in range(1 if is_fast else 4):  # a rare draw may be taken for mixing only now and then
        assert Clipper(model, squared_output, 1.0)(batch).norms.gt(0).all()
    assert is_fast in (None, not any("pass of its own" in str(warning.message) for warning in recwarn))


@pytest.mark.parametrize("name", ["own torch generator", "variational noise"])
def test_randomness_does_not_hide_mixing(name):
    with pytest.raises(FedsketchError, match="examples mix"):
        Clipper(random_model(lambda m, x: DRAWS[name][0](m, x - x.mean(0))), squared_output, 1.0)(
            (9 * torch.randn(6, 4),)
        )


def test_a_models_own_generators_get_secret_seeds_and_are_put_back():
    def draws(model):
        return [float(torch.rand((), generator=model.own[0])), *(own.random() for own in model.own[1:])]

    seen, model = [draws(random_model(None))], random_model(None)
    for _ in range(2):
        with secret_draws(Source(), own=own_generators(model)):
            seen.append(draws(model))
    assert all(len(set(column)) == 3 for column in zip(*seen, strict=True)) and draws(model) == seen[0]


def test_a_failure_of_the_checks_own_single_example_is_named():
    def loss(model, batch):
        return model(batch[0]).squeeze().square().sum(1)

    with pytest.raises(FedsketchError, match=r"one example alone.*squeeze"):
        Clipper(nn.Linear(4, 2), loss, 1.0)((torch.randn(6, 4),))
    with pytest.raises(RuntimeError, match="shapes"):  # the user's own pass would raise this one
        Clipper(nn.Linear(5, 2), loss, 1.0)((torch.randn(6, 4),))


@pytest.mark.parametrize("fault", ["mixes", "remembers"])
@pytest.mark.parametrize("sound_calls", [0, 15])
def test_a_refusal_stands_when_the_call_is_made_again(fault, sound_calls):
    def forward(m, x):
        if is_faulty and fault == "remembers":
            x, m.last = x + getattr(m, "last", 0), x.mean(0)
        return m.b(m.a(x - x.mean(0) if is_faulty and fault == "mixes" else x))

    clipper, batch, is_faulty = Clipper(wired(forward), squared_output, 1.0), (9 * torch.randn(6, 4),), False
    for _ in range(sound_calls):
        clipper(batch)
    is_faulty = True
    for _ in range(2):
        with pytest.raises(FedsketchError, match=r"examples mix|keeps something"):
            clipper(batch)


def test_a_check_in_eval_mode_does_not_clear_a_doubt_about_training_mode():
    def forward(m, x):
        sizes.append(len(x))
        return m.b(m.a(x * torch.rand(4) if m.training else x))  # one draw for all the examples

    model, sizes = wired(forward), []
    clipper = Clipper(model, squared_output, 1.0)
    for call in range(1, 18):
        model.train(call != 16)
        clipper((torch.randn(6, 4),))
        assert sizes[-1] == (1 if model.training else 6)


def test_a_check_in_eval_mode_does_not_clear_a_doubt_that_a_real_pass_raised():
    def forward(m, x):
        sizes.append(len(x))
        hidden = m.a(x)
        return m.b(hidden + (hidden - hidden.detach()).mean(0) * m.training)  # only the gradients mix

    model, sizes = wired(forward), []
    clipper = Clipper(model, squared_output, 1.0)
    for call in range(1, 18):
        model.train(call != 16)
        clipper((torch.randn(6, 4),))
        assert (sizes[-1] == 1) == model.training
