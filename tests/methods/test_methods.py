"""Each method's real rounds, messages and all, against the same steps in dense float64 arithmetic.

A rule takes the workers' errors `v` (a row each) and returns the update and the entries of `v` that it used.
"""

import dataclasses

import pytest
import torch
from torch import nn

from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.hub import Hub
from fedsketch.methods.base import Options, bind
from fedsketch.sketch.factored import FactoredSketch
from tests.oracle import matrix_of
from tests.wiring import METHODS, ask, federation_on, toy_task

TASK, ROUNDS, LR, K = toy_task(), 5, 0.3, 6
SHAPES = {name: p.shape for name, p in TASK.build_model().named_parameters()}
BIASES = torch.tensor([False] * 120 + [True] * 10 + [False] * 30 + [True] * 3)


def top(x, k):
    """True at the k largest magnitudes of each row."""
    return x.abs().argsort(dim=-1, descending=True, stable=True).argsort(-1) < k


def through_sketch(x, hash):
    estimates = []
    for row in range(hash.rows):
        bucket, sign = hash.locate_all(row, torch.device("cpu"))
        matrix = nn.functional.one_hot(bucket, hash.columns).double() * sign[:, None]
        estimates.append(matrix @ (x @ matrix))
    return torch.stack(estimates).median(0).values


def true_top_k(v, method, round):
    used = top(v.sum(0), K)
    return v.sum(0) * used, used


def local_top_k(v, method, round):
    return (v * top(v, K)).sum(0), top(v, K)


def pkk(v, method, round):
    used = top((v * top(v, 2 * K)).sum(0), K)
    return v.sum(0) * used, used


def random_k(v, method, round):
    used = torch.zeros(v.shape[1], dtype=torch.bool).index_fill(0, method.chosen(round, "cpu"), True)
    assert used.sum() == K
    return v.sum(0) * used, used


def sketched_sgd(v, method, round):
    used = top(v.sum(0) * top(through_sketch(v.sum(0), method.hash(round)), 2 * K), K)
    return v.sum(0) * used, used


def sketched_sgd_in_one_exchange(v, method, round):
    estimates = through_sketch(v.sum(0), method.hash(round))
    return estimates * top(estimates, K), top(estimates, K)


def tophcs(v, method, round):
    estimates = (v * top(v, 4)).sum(0) + through_sketch((v * ~top(v, 4)).sum(0), method.hash(round))
    return estimates * top(estimates, K), top(estimates, K)


def gradient(weights, client):
    model = TASK.build_model().double()
    nn.utils.vector_to_parameters(weights.clone(), model.parameters())
    x, y = TASK.client_data(client)
    return torch.cat(
        [g.flatten() for g in torch.autograd.grad(TASK.loss(model, (x.double(), y)).sum(), model.parameters())]
    )


def gradients(weights):
    return torch.stack([gradient(weights, client) for client in range(3)]) / 30


def start(device="cpu", task=TASK, **values):
    """The method, the first weights, and a check that runs one real round."""
    server, clients = federation_on(task, device, privacy=False, rounds=ROUNDS, lr=LR, lr_schedule="constant", **values)
    hub = Hub(server, LocalLink([clients]))
    hub.wait_for_quorum()

    def next_round_gives(weights):
        hub.play_round()
        hub.share_model()
        torch.testing.assert_close(server.replica.weights.cpu(), weights.float(), atol=2e-5, rtol=1e-4)
        assert torch.equal(server.replica.weights, clients.replica.weights)

    return server.replica.method, server.replica.weights.cpu().double(), next_round_gives


@pytest.mark.parametrize(("feedback", "masked"), [(True, False), (False, False), (True, True)])
@pytest.mark.parametrize(
    ("name", "rule", "values"),
    [
        ("true-topk", true_top_k, {}),
        ("local-topk", local_top_k, {}),
        ("pkk", pkk, {}),
        ("random-k", random_k, {}),
        ("sketched-sgd", sketched_sgd, {}),
        ("sketched-sgd", sketched_sgd_in_one_exchange, {"candidates": 0}),
        ("tophcs", tophcs, {"top_h": 4}),
    ],
)
def test_sparse_methods(device, name, rule, values, feedback, masked):
    values = values | {"error_feedback": feedback, "unsketched": "*.bias" if masked else None}
    method, weights, next_round_gives = start(device, method=name, top_k=K, compression=1.5, **values)
    rest, u, v = ~(BIASES & masked), 0, 0
    for round in range(ROUNDS):
        u = 0.9 * u + gradients(weights)
        v = feedback * v + u
        update = v.sum(0)
        update[rest], used = rule(v[:, rest], method, round)
        u[:, rest] *= ~used
        v[:, rest] *= ~used
        v[:, ~rest] = 0
        weights -= LR * update
        next_round_gives(weights)


def test_local_top_k_broadcasts_a_crowded_update_without_indices():
    _, weights, next_round_gives = start(method="local-topk", top_k=100)
    v = gradients(weights)
    next_round_gives(weights - LR * (v * top(v, 100)).sum(0))


def test_signum(device):
    _, weights, next_round_gives = start(device, method="signum")
    u = 0
    for _ in range(ROUNDS):
        u = 0.9 * u + gradients(weights)
        weights -= LR * u.sign().sum(0).sign()
        next_round_gives(weights)


def through_table(x, method, round):
    """What a linear reading of x's factored table gives."""
    matrix = matrix_of(FactoredSketch(method.layout, method.hash_seed(round)).sketch, SHAPES).double()
    return x @ matrix @ matrix.T


@pytest.mark.parametrize(("feedback", "masked"), [(True, False), (False, False), (True, True)])
def test_fresh_with_top_k(device, feedback, masked):
    values = {"error_feedback": feedback, "unsketched": "*.bias" if masked else None}
    method, weights, next_round_gives = start(device, compression=2, top_k=K, **values)
    whole, u, v = BIASES & masked, 0, 0
    assert method.layout.whole_cells == whole.sum()
    for round in range(ROUNDS):
        u = 0.9 * u + through_table(gradients(weights).sum(0), method, round)
        v = feedback * v + u
        used = top(v * ~whole, K) | whole
        weights, v = weights - LR * v * used, v * ~used
        next_round_gives(weights)


@pytest.mark.parametrize("compression", [1, 2])
def test_fedavg(device, compression):
    method, weights, next_round_gives = start(device, method="fedavg", compression=compression, local_steps=2)
    u = 0
    for round in range(ROUNDS):
        ends = weights.repeat(3, 1)
        for _ in range(2):
            ends -= LR * through_table(torch.stack([gradient(w, c) for c, w in enumerate(ends)]) / 10, method, round)
        u = 0.9 * u + (weights - ends.mean(0))
        weights -= u
        next_round_gives(weights)


@pytest.mark.parametrize("clip_norm", [None, 1e6])
def test_fetchsgd_applies_unsketched_parameters_exactly_and_sketches_the_rest(device, clip_norm):
    values = {"compression": 1, "rows": 3, "top_k": K, "unsketched": "*.bias", "clip_norm": clip_norm}
    method, weights, next_round_gives = start(device, method="fetchsgd", **values)
    matrix = matrix_of(
        FactoredSketch(method.layout, method.hash_seed(0)).sketch if clip_norm else lambda x: method.sketch(x, 0),
        SHAPES,
    ).double()
    assert torch.equal(matrix[:, :13], torch.eye(163).double()[:, BIASES])
    rows, u, v = matrix[~BIASES, 13:], 0, 0
    for _ in range(ROUNDS):
        u = 0.9 * u + gradients(weights).sum(0) @ matrix
        v = v + u
        estimates = (rows.sign() / rows.max() * v[13:]).view(150, 3, -1).sum(2).median(1).values
        used = top(estimates, K)
        weights[~BIASES] -= LR * estimates * used
        weights[BIASES] -= LR * u[:13]
        kept = matrix[~BIASES][used].abs().sum(0) == 0
        u, v = u * kept, v * kept
        next_round_gives(weights)


def test_signum_has_no_drift_where_the_votes_are_zero_or_tied():
    method = bind(METHODS["signum"](), nn.Linear(100, 50), Options())
    steps = [method.direction(method.select({"signs": torch.zeros(5050)}, t), t, {}) for t in range(100)]
    assert torch.stack(steps).abs().eq(1).all()
    assert abs(sum(steps).mean()) < 0.7
    assert sum(steps).std() == pytest.approx(10, rel=0.1)  # one coin for all rounds would give 100


def test_random_k_gives_every_coordinate_the_same_chance():
    method = bind(METHODS["random-k"](), nn.Linear(11, 5), Options(top_k=15))
    draws = [method.chosen(round, "cpu") for round in range(2000)]
    assert all(len(draw.unique()) == 15 for draw in draws)
    assert torch.cat(draws).bincount().tolist() == pytest.approx([500] * 60, abs=90)


def marked_model():
    model = TASK.build_model()
    model[0].bias.do_sketching = model[2].bias.do_sketching = False
    return model


def test_the_mask_reads_names_sizes_and_do_sketching_alike():
    def upload(task=TASK, **values):
        server, clients = federation_on(task, method="pkk", compression=2, privacy=False, **values)
        return ask(server, clients)[0]

    by_name = upload(unsketched="0.bias,2.b*")
    assert wire.decode(by_name).tensors["whole"].shape == (13,)
    assert by_name == upload(unsketched_below=30) == upload(dataclasses.replace(TASK, build_model=marked_model))
    assert by_name != upload(unsketched_below=31)
