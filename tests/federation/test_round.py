import copy
import dataclasses
import math

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedsketch import FedsketchError, kernels
from fedsketch.engines import local
from fedsketch.federation import wire
from fedsketch.federation.clients import Clients
from fedsketch.methods.base import Options, bind
from fedsketch.settings import parse
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.quantising import dequantise, quantise
from fedsketch.tasks import load_task
from tests.oracle import matrix_of
from tests.wiring import METHODS, ask, federation, federation_on, replies, roomy, step, toy_task, train, transcript


@pytest.mark.parametrize(
    ("method", "privacy", "least"),
    [
        ("fresh", {}, 0.92),
        ("fresh", {"noise": "worker"}, 0.8),
        ("fresh", {"privacy": False}, 0.95),
        ("fresh", {"privacy": False, "clip-norm": 1}, 0.95),
        ("none", {}, 0.92),
        ("none", {"privacy": False}, 0.95),
        ("fetchsgd", {}, 0.8),
        ("fetchsgd", {"noise": "worker"}, 0.6),
        ("fetchsgd", {"privacy": False}, 0.9),
        ("fresh", {"top-k": 900}, 0.92),
        ("fresh", {"bits": 8}, 0.92),
        ("true-topk", {}, 0.91),
        ("tophcs", {}, 0.65),
        *((method, {}, 0.76) for method in ("sketched-sgd", "pkk")),
        *((method, {}, 0.82) for method in ("local-topk", "random-k", "signum", "fedavg")),
        *((method, {"privacy": False}, 0.92) for method in list(METHODS)[3:] if method != "aimed"),
        ("aimed", {"privacy": False}, 0.88),  # made-up inputs say little about a model that starts at random
    ],
)
def test_each_method_learns_on_its_defaults_and_the_replicas_agree(method, privacy, least):
    # A client's own noise makes their number matter. Elsewhere it would only cost time.
    has_worker_noise = privacy.get("privacy", True) and (privacy.get("noise") or method in list(METHODS)[4:])
    server, clients = federation(method=method, clients=8 if has_worker_noise else 2, repeatable_noise=True, **privacy)
    assert train(server, clients) >= least
    assert torch.equal(server.replica.weights, clients.replica.weights)


def test_without_privacy_or_compression_a_run_is_torchs_sgd():
    values = {"batch-size": 1437, "rounds": 4, "lr": 0.1, "weight-decay": 0.05, "lr-schedule": "cosine"}
    server, clients = federation(method="none", privacy=False, clients=3, microbatch=200, **values)
    model, task = copy.deepcopy(server.replica.model).double(), load_task(parse({"clients": 1}))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule, (x, y) = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4), task.client_data(0)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x.double()), y).backward()
        for parameter in model.parameters():
            parameter.data *= 1 - 0.05 * schedule.get_last_lr()[0]
        optimizer.step()
        schedule.step()
    train(server, clients)
    torch.testing.assert_close(server.replica.weights, nn.utils.parameters_to_vector(model.parameters()).float())


@pytest.mark.parametrize(("schedule", "rates"), [("linear", [2, 1.5, 1, 0.5]), ("constant", [2, 2, 2, 2])])
def test_schedules(schedule, rates):
    server, _ = federation_on(toy_task(), method="none", privacy=False, lr=2, rounds=4, lr_schedule=schedule)
    assert [server.setup.learning_rate(t) for t in range(4)] == rates


def test_fresh_follows_its_dense_arithmetic_with_a_new_hash_each_round():
    method = bind(METHODS["fresh"](), nn.Linear(20, 12, bias=False), Options(compression=3, momentum=0.9, clipped=True))
    state, velocity, matrices = {}, 0, []
    for round in range(3):
        matrices.append(matrix_of(lambda x, round=round: method.sketch(x, round), {"weight": (12, 20)}))
        table = torch.randn(method.cells)
        velocity = 0.9 * velocity + matrices[-1] @ table
        torch.testing.assert_close(
            method.direction(method.broadcast({"table": table}, round, {}), round, state), velocity
        )
    assert not torch.equal(matrices[0], matrices[1])


@pytest.mark.parametrize(("clipped", "feedback"), [(True, True), (False, True), (True, False)])
def test_fetchsgd_follows_its_dense_arithmetic(clipped, feedback):
    options = Options(rows=3, top_k=6, momentum=0.9, clipped=clipped, error_feedback=feedback)
    method = bind(METHODS["fetchsgd"](), nn.Linear(20, 12, bias=False), options)
    factored = FactoredSketch(method.layout, method.hash_seed(0))
    matrix = matrix_of(factored.sketch if clipped else lambda x: method.sketch(x, 0), {"weight": (12, 20)})
    inverse = (matrix.sign() / matrix.abs().max()).view(240, 3, -1)
    state, velocity, error = {}, 0, 0
    for round in range(4):
        table = torch.randn(method.cells)
        velocity = 0.9 * velocity + table
        error = feedback * error + velocity
        estimates = (inverse * error.view(3, -1)).sum(2).median(1).values
        top = kernels.largest(estimates.round(decimals=4), 6)
        kept = matrix[top].abs().sum(0) == 0
        velocity, error = velocity * kept, error * kept
        expected = torch.zeros(240).index_copy(0, top, estimates[top])
        torch.testing.assert_close(
            method.direction(method.broadcast({"table": table}, round, state), round, {}), expected
        )


def test_a_client_answers_no_round_twice_and_none_beyond_the_plan():
    server, clients = federation(rounds=2)
    for _ in range(2):
        uploads = ask(server, clients)
        (call,) = server.calls(clients.held)
        with pytest.raises(FedsketchError, match="no round twice"):
            replies(clients, server.start(), call)
        step(server, uploads)
    with pytest.raises(FedsketchError, match="none beyond the plan"):
        replies(clients, dataclasses.replace(wire.decode(call), round=2).encode())
    with pytest.raises(FedsketchError, match="they are over"):
        server.open_round()


def altered(**change):
    return lambda uploads: [dataclasses.replace(wire.decode(uploads[0]), **change).encode(), *uploads[1:]]


@pytest.mark.parametrize(
    ("spoil", "fault"),
    [
        (lambda uploads: [uploads[1], uploads[1]], "duplicate"),
        (lambda uploads: [uploads[0][:-3], uploads[1]], "malformed"),
        (lambda uploads: [b"\x80\x04pickle" * 4, uploads[1]], "malformed"),
        (lambda uploads: [b"", uploads[1]], "malformed"),
        (lambda uploads: [b"FSKM\x02" + uploads[0][5:], uploads[1]], "malformed"),
        (lambda uploads: [uploads[0] + bytes(2000), uploads[1]], "oversized"),
        (altered(round=1), "stale"),
        (altered(kind=wire.Kind.ANSWER), "stale"),
        (altered(tag=5), "wrong_hash"),
        (altered(client=2), "unasked"),
        (altered(tensors={"table": torch.ones(1)}), "malformed"),
        (altered(tensors={"table": torch.ones(19210, dtype=torch.int32)}), "malformed"),
        (altered(tensors={"table": torch.zeros(19210).index_fill(0, torch.tensor(7), torch.nan)}), "non_finite"),
        (altered(tensors={"table": torch.full((19210,), torch.inf)}), "non_finite"),
    ],
)
def test_a_bad_upload_is_dropped_and_counted_and_never_reaches_the_sum(spoil, fault):
    weights = []
    for change in (spoil, lambda uploads: uploads[1:]):
        server, clients = federation(clients=2, method="none", repeatable_noise=True)
        assert step(server, change(ask(server, clients))).abandoned is None
        assert server.dropped == ({fault: 1} if change is spoil else {})
        weights.append(server.replica.weights)
    assert torch.equal(*weights)


def test_a_node_speaks_only_for_its_own_clients():
    server, clients = federation(clients=2)
    server.receive(ask(server, clients)[0], range(1, 2, 2))
    assert server.dropped == {"unasked": 1}


@given(
    st.sampled_from(["fresh", "tophcs", "signum"]),
    st.lists(st.tuples(st.integers(0, 400), st.integers(0, 255)), max_size=4),
)
def test_damaged_bytes_never_crash_the_server(method, damage):
    server, clients = federation_on(toy_task(), method=method, bits=4, noise_multiplier=2, rounds=1, **roomy(method))
    upload = bytearray(ask(server, clients)[0])
    for place, value in damage:
        upload[place % len(upload)] = value
    server.receive(bytes(upload), clients.held)
    assert server.dropped.total() <= bool(damage)


@given(
    forms=st.dictionaries(
        st.text("ab.é", min_size=1, max_size=3),
        st.tuples(
            st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float32, torch.float64]),
            st.lists(st.integers(0, 3), max_size=2),
        ),
        min_size=1,
    )
)
def test_a_body_is_what_safetensors_writes(forms):
    tensors = {name: (3 * torch.rand(shape[::-1])).to(dtype).t() for name, (dtype, shape) in forms.items()}
    body = safetensors.torch.save({name: x.contiguous() for name, x in tensors.items()})
    assert wire.Message(wire.Kind.UPDATE, 0, tensors).encode()[24:] == body


def test_the_wire_format_is_fixed():
    data = wire.Message(wire.Kind.UPLOAD, 7, {"table": torch.tensor([1.0])}, client=3, tag=9, phase=2).encode()
    assert data[:24].hex() == "46534b4d0102020007000000030000000900000000000000"
    assert wire.decode(data).tensors["table"].tolist() == [1.0]


@pytest.mark.parametrize("values", [{}, {"bits": 8}, {"method": "local-topk"}, {"method": "sketched-sgd"}])
def test_divergence_stops_with_advice(values, tmp_path):
    with pytest.raises(FedsketchError, match="lower the learning rate"):
        local.run(parse({"privacy": False, "lr": 1e38, "rounds": 20, "out": tmp_path, **values}))


def test_a_second_exchange_takes_only_what_belongs_to_it():
    server, clients = federation_on(toy_task(), method="pkk", privacy=False)
    uploads = ask(server, clients)
    tensors = wire.decode(uploads[0]).tensors
    for index in (tensors["index"] + 163, tensors["index"] - 163, tensors["index"] * 0):
        server.receive(altered(tensors=tensors | {"index": index})(uploads)[0], clients.held)
    assert step(server, uploads) is None
    with pytest.raises(FedsketchError, match="ascending coordinates below 163"):
        replies(clients, wire.Message(wire.Kind.REQUEST, 0, {"index": torch.tensor([163])}).encode())
    answers = replies(clients, *server.calls(clients.held))
    assert replies(clients, *server.calls(clients.held)) == []
    assert not step(server, [*uploads, altered(tensors={"exact": torch.ones(99)})(answers)[0], *answers]).abandoned
    assert server.dropped == {"malformed": 4, "stale": 3}


@pytest.mark.parametrize("method", METHODS)
def test_zero_gradients_make_a_round_like_any_other(method):
    task = dataclasses.replace(toy_task(), loss=lambda model, batch: 0 * model(batch[0]).sum(1))
    server, clients = federation_on(task, method=method, privacy=False, rounds=2, bits=8, **roomy(method))
    before = server.replica.weights.clone()
    transcript(server, clients)
    assert torch.equal(server.replica.weights, before) == (method != "signum")


@pytest.mark.parametrize("method", METHODS)
def test_clients_that_live_for_one_message_send_the_same_bytes(method):
    task, values = toy_task(), {"method": method, "rounds": 4, "privacy": False, **roomy(method)}
    expected = transcript(*federation_on(task, **values))
    server, _ = federation_on(task, **values)

    class Forgetful:
        saved = None

        def handle(self, message):
            clients = Clients(server.setup, task, range(3), torch.device("cpu"))
            clients.restore(self.saved and safetensors.torch.load(self.saved))
            uploads = replies(clients, message)
            self.saved = safetensors.torch.save(clients.export())
            return uploads

    assert transcript(server, Forgetful()) == expected


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_quantising_errs_by_half_a_step_of_its_block(device, bits):
    x = torch.cat([1e4 * torch.randn(256), torch.zeros(256), 1e-4 * torch.randn(102)]).to(device)
    packed = quantise({"table": x.view(2, -1), "index": torch.arange(3)}, bits)
    assert (packed["table"].nbytes, packed["table.scale"].shape) == (2 * math.ceil(307 * bits / 8), (3,))
    back = dequantise(packed)
    assert back["index"].tolist() == [0, 1, 2]
    for ours, block in zip(back["table"].flatten().split(256), x.split(256), strict=True):
        assert (ours - block).abs().max() <= 0.505 * block.abs().max() / (2 ** (bits - 1) - 1)
    for bad in (torch.nan, torch.inf):
        assert not dequantise(quantise({"x": torch.tensor([1, bad], device=device)}, bits))["x"].isfinite().all()
