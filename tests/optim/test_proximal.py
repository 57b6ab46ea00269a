"""FedProx's term through whole runs, against its definition in float64."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsketch import FedsketchError
from tests.small_runs import LOSS, USUAL, datasets, flat, network, trained

STEPS, LR = 4, 0.2
BY_EXAMPLE = {"method": "fedavg", "lr": LR}
# A client sends the mean of its gradients, so this server's step leads to the mean of the clients' weights.
BY_CLIENT = {"method": "none", "unit": "client", "batch_size": None, "local_lr": LR, "lr": LR * STEPS}


def by_definition(proximal):
    model = network().double()
    start = flat(model)
    for _ in range(USUAL["rounds"]):
        ends = []
        for x, y in (data.tensors for data in datasets()):
            vector_to_parameters(start.clone(), model.parameters())
            optimizer = torch.optim.SGD(model.parameters(), LR)
            for _ in range(STEPS):
                optimizer.zero_grad()
                distance = (parameters_to_vector(model.parameters()) - start).square().sum()
                (LOSS(model(x.double()), y) + proximal / 2 * distance).backward()
                optimizer.step()
            ends.append(flat(model))
        start = torch.stack(ends).mean(0)
    return start


@pytest.mark.parametrize("settings", [BY_EXAMPLE, BY_CLIENT], ids=["fedavg", "unit client"])
def test_local_steps_descend_the_proximal_objective(tmp_path, settings):
    weights, _ = trained(tmp_path, privacy=False, momentum=0, local_steps=STEPS, proximal=1.5, **settings)
    torch.testing.assert_close(weights.double(), by_definition(1.5), rtol=0, atol=1e-6)
    assert (weights - by_definition(0)).abs().max() > 1e-2


@pytest.mark.parametrize("settings", [BY_EXAMPLE, BY_CLIENT], ids=["fedavg", "unit client"])
def test_a_pull_that_overshoots_is_refused(tmp_path, settings):
    with pytest.raises(FedsketchError, match="proximal must be below 10"):
        trained(tmp_path, privacy=False, local_steps=STEPS, proximal=10, **settings)


def test_a_single_step_has_nothing_to_pull_back(tmp_path):
    with pytest.raises(FedsketchError, match="proximal needs local-steps of 2 or more"):
        trained(tmp_path, proximal=0.1)
