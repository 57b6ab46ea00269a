import copy
import math
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant, RDPAccountant
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from opacus.utils.batch_memory_manager import BatchMemoryManager
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from fedsketch import FedsketchError
from fedsketch.distributed import SketchedDPOptimizer
from tests.on_ranks import SIZES, examples, flat, losses, made_private, small_model, trained

ROOT = Path(__file__).parents[1]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "MASTER_ADDR": "127.0.0.1"}
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def python(*args):
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [sys.executable, *map(str, args)], cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.engine
def test_on_one_two_and_four_ranks(tmp_path, subtests):
    python("-m", "tests.on_ranks", tmp_path)
    seen = {size: [torch.load(tmp_path / f"{rank}of{size}.pt") for rank in range(size)] for size in SIZES}
    alone, trainable = seen[1][0], sum(p.numel() for p in small_model().parameters() if p.requires_grad)
    for size, ranks in seen.items():
        with subtests.test("without compression or noise it is DistributedDPOptimizer", size=size):
            for ours, theirs in (pair for rank in ranks for pair in rank["beside_opacus"]):
                torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-13)
                assert (ours - flat(small_model().parameters())).norm() > 0.05
        with subtests.test("the ranks share a hash, and all-reduce one table a step", size=size):
            for weights, sent in (rank["shared_out"] for rank in ranks):
                torch.testing.assert_close(weights, alone["shared_out"][0], rtol=0, atol=1e-13)
                assert len(sent) == (3 if size > 1 else 0)
                assert all(cells <= trainable / 4 for cells in sent)
        with subtests.test("the noise is added once", size=size):
            assert len(alone["noise"]) == 6
            for case, gradient in ranks[0]["noise"].items():
                # 40,000 cells or more make 5% seven standard errors. A second rank's noise would add 100%.
                assert gradient.var() == pytest.approx((1.5 * 2 / 8) ** 2, rel=0.05), case
                assert all(torch.equal(rank["noise"][case], gradient) for rank in ranks)
        with subtests.test("make_private gives each example to one rank, and all ranks one model", size=size):
            assert sorted(example for rank in ranks for example in rank["full_batches"][1]) == [0, 0, 1, 1, 2, 2]
            for weights, _, reductions in (rank["full_batches"] for rank in ranks):
                torch.testing.assert_close(weights, alone["full_batches"][0], rtol=0, atol=1e-9)
                assert reductions == (2 if size > 1 else 0)
        with subtests.test("every rank refuses settings that differ", size=size):
            for rank in ranks:
                for refusal, words in zip(rank["disagreements"], ["max_grad_norm", "order", "order"], strict=True):
                    assert words in refusal if size > 1 else refusal is None


@pytest.mark.engine
@pytest.mark.parametrize("launcher", ["python", "torchrun", "lightning"])
def test_the_examples_learn(launcher):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc_per_node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    script = f"examples/several_devices{'_lightning' if launcher == 'lightning' else ''}.py"
    printed = python(*(torchrun if launcher == "torchrun" else []), script, "--epochs=10")
    ((ranks, accuracy, epsilon),) = re.findall(r"(\d) process\(es\): accuracy (\S+) at epsilon ([\d.]+)", printed)
    assert int(ranks) == (1 if launcher == "python" else 2)
    assert float(accuracy) > 0.7
    assert 2.99 < float(epsilon) <= 3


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
        made_private(small_model(), DATA, 4)


DATA = TensorDataset(*examples(12))


def train(optimizer, private, steps):
    for _, batch in zip(range(steps), private.data_loader, strict=False):
        private.backward(batch)
        optimizer.step()


@pytest.mark.parametrize("bound", [2.5, [0.5, 0.25, 2.0, 1.0, 0.125]])
def test_make_private_takes_opacus_step_with_noise_for_the_whole_bound(device, bound, monkeypatch):
    deviations = []
    monkeypatch.setattr("fedsketch.distributed.private.add_noise", lambda x, size, _: (deviations.append(size), x)[1])
    model = small_model().to(device)
    optimizer, private = made_private(model, DATA, 12, max_grad_norm=bound, noise_multiplier=3)

    def closure():
        private.backward(next(iter(private.data_loader)))
        losses(model, [x.to(device) for x in DATA.tensors]).sum().backward()  # must not reach the weights
        return "loss"

    assert optimizer.step(closure) is None
    kind = DPOptimizer if bound == 2.5 else DPPerLayerOptimizer
    theirs = trained(kind, [DATA.tensors], max_grad_norm=bound, expected_batch_size=12)
    torch.testing.assert_close(flat(model.parameters()).cpu(), theirs, rtol=0, atol=1e-6)
    assert deviations == [pytest.approx(3 * float(torch.tensor(bound).norm()))]


def test_the_plan_spends_its_target_and_no_more():
    optimizer, private = made_private(small_model(), DATA, 5, target_epsilon=2)
    assert (private.epsilon(), private.planned_steps, len(private.data_loader)) == (0, 6, 3)
    train(optimizer, private, 3)
    halfway = private.epsilon()
    train(optimizer, private, 3)
    assert 1 < halfway < 1.99 < private.epsilon() <= 2
    peer = PRVAccountant()
    peer.history = [(private.noise_multiplier, 5 / 12, 6)]
    assert peer.get_epsilon(1e-5) == pytest.approx(private.epsilon(), rel=0.01)
    for attempt in (lambda: next(iter(private.data_loader)), lambda: private.backward(DATA[:5])):
        with pytest.raises(FedsketchError, match="all 6 planned steps"):
            attempt()


def test_batches_are_poisson_and_secret():
    _, private = made_private(small_model(), TensorDataset(torch.arange(40)), 10)
    joined = torch.zeros(1500, 40)
    for row in joined:
        torch.manual_seed(0)
        row[next(iter(private.data_loader))[0]] = 1
    assert joined.mean(0).tolist() == pytest.approx([0.25] * 40, abs=0.07)
    assert joined.mean() == pytest.approx(0.25, abs=0.011)
    assert joined.sum(1).var() == pytest.approx(40 * 0.25 * 0.75, rel=0.25)  # a fixed size would give 0


@pytest.mark.parametrize("workers", [0, 1])
def test_an_empty_batch_is_served_noised_and_charged(workers):
    rows = [{"x": x, "y": y} for x, y in zip(*examples(60), strict=True)]
    model, sizes = small_model(), []
    optimizer, private = made_private(
        model,
        rows,
        1,
        data_loader=DataLoader(rows, 1, shuffle=True, num_workers=workers),
        loss_fn=lambda model, batch: losses(model, (batch["x"], batch["y"])),
    )
    for batch in private.data_loader:
        private.backward(batch)
        optimizer.step()
        sizes.append(len(batch["y"]))
        if sizes[-1] == 0:
            break
    assert (sizes[-1], private.steps, batch["x"].shape) == (0, len(sizes), (0, 2, 6))
    assert model[3].weight.grad.std() == pytest.approx(1, rel=0.1)


def test_a_loop_that_cannot_be_accounted_is_refused():
    model = small_model()
    optimizer, private = made_private(model, DATA, 12, epochs=5)
    batch = next(iter(private.data_loader))
    losses(model, batch).mean().backward()
    with pytest.raises(FedsketchError, match=r"in place of loss\.backward"):
        optimizer.step()
    with pytest.raises(FedsketchError, match="whole and once"):
        private.backward([x[:6] for x in batch])
    private.backward(batch)
    with pytest.raises(FedsketchError, match="second backward"):
        private.backward(next(iter(private.data_loader)))
    assert torch.equal(flat(model.parameters()), flat(small_model().parameters()))
    optimizer.step()
    train(optimizer, private, 1)
    with pytest.raises(FedsketchError, match="whole and once"):
        private.backward(batch)
    with pytest.raises(FedsketchError, match="passed over"):
        list(private.data_loader)
    with pytest.raises(AttributeError):
        private.noise_multiplier = 0.5
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))]})
    with pytest.raises(FedsketchError, match="not among"):
        train(optimizer, private, 1)
    assert private.steps == 2


@pytest.mark.parametrize("loaded_first", [False, True])
def test_the_count_travels_with_the_optimizers_state_and_never_goes_down(loaded_first, tmp_path):
    optimizer, private = made_private(small_model(), DATA, 4)
    train(optimizer, private, 2)
    torch.save(optimizer.state_dict(), tmp_path / "state")
    saved, model = torch.load(tmp_path / "state"), small_model()
    again = torch.optim.SGD(model.parameters(), 0.1)
    if loaded_first:
        again.load_state_dict(saved)
    _, resumed = made_private(model, DATA, 4, optimizer=again)
    if not loaded_first:
        again.load_state_dict(saved)
    assert (resumed.steps, resumed.epsilon()) == (2, private.epsilon())
    train(again, resumed, 3)
    again.load_state_dict(saved)
    assert resumed.steps == again.state_dict()["param_groups"][0]["fedsketch"]["steps"] == 5
    train(again, resumed, 3)  # the epoch ends with the plan
    assert resumed.steps == 6

    with pytest.raises(FedsketchError, match="resume with their settings"):
        made_private(small_model(), DATA, 4, noise_multiplier=2)[0].load_state_dict(saved)
    for change, words in [({"run": 1}, "another run"), ({"version": 2}, "upgrade"), ({"sample_rate": 1}, "resume")]:
        other = copy.deepcopy(saved)
        other["param_groups"][0]["fedsketch"] |= change
        with pytest.raises(FedsketchError, match=words):
            again.load_state_dict(other)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target_epsilon": 1, "noise_multiplier": 1}, "either"),
        ({"target_epsilon": math.nan}, "target_epsilon"),
        ({"noise_multiplier": 0}, "noise_multiplier"),
        ({"target_delta": 0}, "target_delta"),
        ({"epochs": 0}, "epochs"),
        ({"max_grad_norm": math.inf}, "finite"),
        ({"data_loader": DATA}, "needs a DataLoader"),
        ({"data_loader": DataLoader(DATA, 13)}, "only 12 examples"),
        ({"data_loader": DataLoader(DATA, batch_sampler=[[0, 1]])}, "batch_size"),
        ({"data_loader": DataLoader(DATA, 2, sampler=SubsetRandomSampler(range(6)))}, "SubsetRandomSampler"),
        ({"optimizer": torch.optim.SGD([nn.Parameter(torch.zeros(1))])}, "not among"),
    ],
)
def test_make_private_refuses_bad_settings(change, words):
    with pytest.raises(FedsketchError, match=words):
        made_private(small_model(), DATA, 4, **change)


def test_make_private_refuses_what_is_wrapped_or_mixes_examples():
    for model, words in [(GradSampleModule(small_model()), "without"), (nn.BatchNorm1d(2), "mixes")]:
        with pytest.raises(FedsketchError, match=words):
            made_private(model, DATA, 4)
    model = small_model()
    with pytest.raises(FedsketchError, match="private already"):
        made_private(model, DATA, 4, optimizer=made_private(model, DATA, 4)[0])
