"""SketchedDPOptimizer in one process."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedsketch import FedsketchError
from fedsketch.distributed import SketchedDPOptimizer
from tests.on_ranks import examples, flat, losses, made_private, small_model, trained

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def sketched(params, **settings):
    settings = {"noise_multiplier": 0, "max_grad_norm": 1, "expected_batch_size": 1, **settings}
    return SketchedDPOptimizer(torch.optim.SGD(params, 0), **settings)


def table_of(optimizer, samples):
    """The table of a step that is still open."""
    for p, sample in zip(optimizer.params, samples, strict=True):
        p.grad_sample = sample
    optimizer.signal_skip_step()
    optimizer.step()
    return optimizer._table.clone()


def step_on(optimizer, samples):
    for p, sample in zip(optimizer.params, samples, strict=True):
        p.grad_sample = sample
    optimizer.step()
    return flat(p.grad for p in optimizer.params)


@pytest.mark.parametrize("bound", [2.5, [0.5, 0.25, 2.0, 1.0, 0.125]])
def test_with_no_group_it_matches_opacus_flat_and_per_layer(bound):
    batches = [examples(7), None, examples(3, 1), examples(0), examples(4, 2)]
    theirs = trained(DPOptimizer if bound == 2.5 else DPPerLayerOptimizer, batches, max_grad_norm=bound)
    torch.testing.assert_close(trained(SketchedDPOptimizer, batches, max_grad_norm=bound), theirs, rtol=0, atol=1e-13)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(1, 40), max_size=3), max_size=3), st.floats(1, 6), st.booleans())
def test_each_examples_own_table_is_clipped(device, shapes, compression, per_layer):
    shapes = [(200, 150), *shapes]
    limits = [1.0 + number for number in range(len(shapes))]
    params = [nn.Parameter(torch.zeros(shape, device=device)) for shape in shapes]
    optimizer = sketched(params, compression=compression, max_grad_norm=limits if per_layer else 3)
    samples = [torch.randn(3, *shape) for shape in shapes]
    for sample in samples:
        sample[0] *= 1e-3  # not clipped
    found, expected = table_of(optimizer, [x.to(device) for x in samples]), 0
    for example in zip(*samples, strict=True):
        table = optimizer._sketch.sketch({str(i): x.double() for i, x in enumerate(example)})
        cells = [part.cells for (part,) in optimizer._sketch.parts.values()]
        for where, limit in zip(cells, limits, strict=True) if per_layer else [(slice(None), 3)]:
            table[where] *= min(1, limit / (table[where].norm() + 1e-6))
        expected = expected + table
    torch.testing.assert_close(found.cpu(), expected.float())
    assert len(found) <= sum(p.numel() for p in params) / compression


def test_a_gradient_aligned_with_the_hash_moves_the_table_by_the_bound_and_no_more():
    optimizer = sketched([nn.Parameter(torch.zeros(128, 128))], compression=16)
    empty = table_of(optimizer, [torch.zeros(0, 128, 128)])
    aligned = optimizer._sketch.unsketch(torch.ones_like(empty))["0"] / 128
    assert aligned.norm() == pytest.approx(1)
    assert optimizer._sketch.sketch({"0": aligned}).norm() > 3.9  # so clipping the gradient would fail
    assert 0.999 < table_of(optimizer, [aligned[None]]).norm() <= 1


def test_the_norm_of_a_long_gradient_is_exact():
    table = table_of(sketched([nn.Parameter(torch.zeros(2**22))]), [torch.full((1, 2**22), 0.1)])
    assert table.double().norm() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_no_size_of_gradient_or_bound_breaks_the_bound(dtype):
    kind, direction = torch.finfo(dtype), torch.nn.functional.normalize(torch.rand(1, 64, dtype=torch.float64))
    least = kind.tiny * kind.eps
    cases = [(1, size) for size in (1.1, 3.3, 1e19, 1e25, 1e38)] + [(1e-30, 1e-25), (5.5 * least, 1)]
    cases += [(1e18 * least * steps, 1e18) for steps in (0.51, 1.51, 2.51)]  # the scale is denormal
    for bound, size in cases:
        optimizer = sketched([nn.Parameter(torch.zeros(64, dtype=dtype))], max_grad_norm=bound)
        moved = (table_of(optimizer, [(size * direction).to(dtype)]).double() / bound).norm()
        assert (0.99999 if bound == 1 else 0) <= moved <= 1, (bound, size)


def test_noise_from_a_generator_is_added_in_float64_and_opacus_order_gives_the_same_step():
    gradient = torch.rand(1, 1000) / 100
    noise = torch.empty(1000, dtype=torch.float64).normal_(0, 2, generator=torch.Generator().manual_seed(3))
    for calls in (["step"], ["pre_step", "reduce_gradients"], ["clip_and_accumulate", "add_noise", "reduce_gradients"]):
        weight = nn.Parameter(torch.zeros(1000))
        optimizer = sketched([weight], noise_multiplier=2, generator=torch.Generator().manual_seed(3))
        weight.grad_sample = gradient.clone()
        for call in calls:
            getattr(optimizer, call)()
        assert torch.equal(weight.grad, (gradient[0] + noise).float())
    assert not torch.equal(weight.grad, gradient[0] + noise.float())


def test_hashes_are_fresh_so_their_errors_average_out():
    gradient = torch.randn(1, 32, 32)
    optimizer = sketched([nn.Parameter(torch.zeros(32, 32))], compression=4, max_grad_norm=1e6)
    errors = torch.stack([step_on(optimizer, [gradient.clone()]) - gradient.flatten() for _ in range(100)])
    assert errors.mean(0).norm() == pytest.approx(float(errors.norm(dim=1).mean()) / 10, rel=0.2)


@pytest.mark.parametrize("bound", [1, [1, 1]])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_example_adds_zero(bound, bad):
    optimizer = sketched([nn.Parameter(torch.zeros(2)), nn.Parameter(torch.zeros(()))], max_grad_norm=bound)
    samples = [torch.tensor([[0.25, 0], [bad, 1]]), torch.tensor([0.5, 1])]
    assert step_on(optimizer, samples).tolist() == [0.25, 0, 0.5]


def test_batch_memory_manager_gives_the_same_steps_and_one_charge_for_each():
    def run(physical):
        model, accountant = GradSampleModule(small_model()), RDPAccountant()
        optimizer = SketchedDPOptimizer(
            torch.optim.Adam(model.parameters(), 0.01),
            noise_multiplier=0.7,
            max_grad_norm=1,
            expected_batch_size=10,
            generator=torch.Generator().manual_seed(1),
            compression=4,
        )
        optimizer.attach_step_hook(accountant.get_optimizer_hook_fn(sample_rate=0.25))
        loader = DataLoader(TensorDataset(*examples(30)), 10)
        with BatchMemoryManager(data_loader=loader, max_physical_batch_size=physical, optimizer=optimizer) as pieces:
            for batch in pieces:
                losses(model, batch).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        assert accountant.history == [(0.7, 0.25, 3)]
        return flat(model.parameters())

    torch.testing.assert_close(run(3), run(10))


def test_accumulated_passes_are_averaged_as_in_opacus():
    def run(kind):
        model = GradSampleModule(small_model())
        optimizer = kind(
            torch.optim.SGD(model.parameters()), noise_multiplier=0, max_grad_norm=1, expected_batch_size=4
        )
        for seed in range(2):
            losses(model, examples(4, seed)).mean().backward()
        optimizer.step()
        return flat(p.grad for p in optimizer.params)

    torch.testing.assert_close(run(SketchedDPOptimizer), run(DPOptimizer))


def test_the_noise_covers_the_largest_bound_of_a_step_and_layers_follow_a_scheduler():
    params = [nn.Parameter(torch.zeros(50_000)), nn.Parameter(torch.zeros(1))]
    optimizer = sketched(params, max_grad_norm=[3, 4], noise_multiplier=2)
    table_of(optimizer, [torch.zeros(0, 50_000), torch.zeros(0, 1)])
    optimizer.max_grad_norm /= 10
    assert step_on(optimizer, [torch.zeros(1, 50_000), torch.zeros(1, 1)]).std() == pytest.approx(10, rel=0.02)
    assert table_of(optimizer, [torch.zeros(1, 50_000), torch.ones(1, 1)])[-1] == pytest.approx(0.4, rel=1e-5)


@pytest.mark.parametrize("secure", [False, True])
def test_only_secure_noise_ignores_the_seed(secure):
    def draw():
        torch.manual_seed(0)
        optimizer = sketched([nn.Parameter(torch.zeros(9))], noise_multiplier=1, secure_mode=secure)
        return step_on(optimizer, [torch.zeros(1, 9)])

    assert torch.equal(draw(), draw()) != secure


def test_parameters_may_be_frozen_between_steps_and_gradients_are_used_once():
    params = [nn.Parameter(torch.zeros(2, dtype=torch.bfloat16)) for _ in range(2)]
    optimizer = sketched(params, max_grad_norm=9)
    step_on(optimizer, [torch.ones(1, 2), torch.ones(1, 2)])
    with pytest.raises(FedsketchError, match="zero_grad"):
        optimizer.step()
    params[0].requires_grad_(False)
    assert step_on(optimizer, [torch.ones(3, 2)]).tolist() == [3, 3]
    table_of(optimizer, [torch.ones(1, 2)])
    params[0].requires_grad_(True)
    with pytest.raises(FedsketchError, match="between the passes"):
        step_on(optimizer, [torch.ones(1, 2), torch.ones(1, 2)])


@pytest.mark.parametrize(
    "change",
    [
        {"compression": 0.5},
        {"compression": 100},
        {"max_grad_norm": math.inf},
        {"max_grad_norm": [1, 1]},
        {"noise_multiplier": -1},
        {"expected_batch_size": 0},
        {"secure_mode": True, "generator": torch.Generator()},
    ],
)
def test_the_optimizer_refuses_bad_settings(change):
    with pytest.raises(FedsketchError, match=next(iter(change))):
        sketched([nn.Parameter(torch.zeros(4))], **change)


def test_one_of_several_processes_needs_its_group(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(FedsketchError, match="init_process_group"):
        made_private(small_model(), TensorDataset(*examples(12)), 4)
