"""The clients of one process share passes where the server is trusted."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fedsketch import FedsketchError
from fedsketch.queries.base import Step
from fedsketch.queries.gradients import Gradients, SharedGradients
from tests.wiring import federation_on, toy_task

SIZES = (9, 0, 14, 1, 6)


def examples():
    random = torch.Generator().manual_seed(0)
    return [(torch.randn(n, 12, generator=random), torch.randint(3, (n,), generator=random)) for n in SIZES]


def queries(data, middle=nn.Tanh, loss=None, **values):
    """The run's own query, one that takes client after client, a step, and the sizes of the passes that follow."""
    task = dataclasses.replace(
        toy_task(clients=len(data)),
        client_data=data.__getitem__,
        train_size=sum(SIZES),
        test_data=None,
        build_model=lambda: nn.Sequential(nn.Linear(12, 40), middle(), nn.Linear(40, 3)),
    )
    task = dataclasses.replace(task, loss=loss or task.loss)
    settings = {"compression": 2, "rows": 2, "batch_size": 20, "noise_multiplier": 1, "repeatable_noise": True}
    _, clients = federation_on(task, **settings | values)
    replica, shared, passes = clients.replica, clients.worker.query, []
    replica.model.register_forward_pre_hook(lambda _, inputs: passes.append(len(inputs[0])))
    return shared, Gradients(replica.model, task.loss, shared.data, None), Step(0, 0, replica.method.folding, 7), passes


def sums(query, step):
    return torch.stack([x.values for x in query.bounded_sums(range(len(SIZES)), step)])


@pytest.mark.parametrize("values", [{}, {"microbatch": 4}, {"microbatch": 1}, {"clip_quantile": 0.5}])
def test_each_client_gets_the_table_of_its_own_passes_and_a_bad_row_reaches_no_other(values):
    data = examples()
    data[2][0][::2] = torch.nan
    shared, alone, step, passes = queries(data, **values)
    expected = sums(alone, step)
    assert expected[0].any() and expected[2].any() and not expected[1].any()
    torch.testing.assert_close(sums(shared, step), expected)
    passes.clear()
    sums(shared, step)
    assert len(passes) == 1 or max(passes) <= values["microbatch"]


def test_clients_whose_examples_differ_in_form_keep_apart():
    data = examples()
    data[2] = data[2][0].double(), data[2][1]
    shared, alone, step, _ = queries(data, loss=lambda m, b: F.cross_entropy(m(b[0].float()), b[1], reduction="none"))
    assert list(shared.data.can_share(range(5))) == [[0, 1], [2], [3, 4]]
    torch.testing.assert_close(sums(shared, step), sums(alone, step))


def test_a_repeatable_runs_dropout_does_not_depend_on_who_shares_a_process():
    shared, alone, step, _ = queries(examples(), nn.Dropout)
    torch.testing.assert_close(sums(shared, step), sums(alone, step))


def test_a_failure_names_its_client():
    data = examples()
    data[2][1][:] = 5
    shared, _, step, _ = queries(data)
    with pytest.raises(FedsketchError, match="client 2 failed"):
        sums(shared, step)


def test_a_model_that_mixes_examples_is_refused():
    shared, _, step, _ = queries(examples(), loss=lambda m, b: m(b[0] - b[0].mean(0)).square().sum(1))
    with pytest.raises(FedsketchError, match="failed") as error:
        sums(shared, step)
    assert "mix" in str(error.value.__context__)


@pytest.mark.parametrize("noise", ["worker", "shared"])
def test_clients_that_do_not_trust_the_server_share_no_pass(noise):
    query = federation_on(toy_task(), noise=noise, noise_multiplier=1)[1].worker.query
    assert isinstance(query, Gradients) and not isinstance(query, SharedGradients)
