"""make_private in one process."""

import copy
import math

import pytest
import torch
from opacus import GradSampleModule
from opacus.accountants import PRVAccountant
from opacus.optimizers import DPOptimizer, DPPerLayerOptimizer
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from fedsketch import FedsketchError
from tests.on_ranks import examples, flat, losses, made_private, small_model, trained

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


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
