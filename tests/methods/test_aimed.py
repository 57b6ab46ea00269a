"""The aimed sketch: its tables against the oracle, its bases under other rounding, and runs that use it."""

import copy
import dataclasses

import pytest
import torch
from torch import nn

from fedsketch import Clipper, FedsketchError
from fedsketch.clipping.model import trainable
from fedsketch.clipping.moments import measure
from fedsketch.clipping.strict import StrictClipper
from fedsketch.config.preparation import prepare
from fedsketch.engines.local import LocalLink
from fedsketch.federation import wire
from fedsketch.federation.hub import Hub
from fedsketch.kernels import derive
from fedsketch.problem.recipe import Recipe
from fedsketch.queries.local_training import LocalTraining
from fedsketch.settings import parse
from fedsketch.sketch.aim import Aim
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.layout import Folding
from fedsketch.sketch.sizing import aimed_layout, best_sides
from fedsketch.sketch.spectrum import Spectrum, seeded
from fedsketch.tasks import language
from fedsketch.tasks.generated import GeneratedText
from tests import oracle, small_runs
from tests.clipping.test_layers import USES
from tests.oracle import Wired, squared_output
from tests.wiring import federation_on, node_for, play, toy_task, wide_task

pytestmark = pytest.mark.filterwarnings("error:.*pass of its own")
RUN = {"method": "aimed", "compression": 2, "rounds": 4, "repeatable_noise": True}


def wired(use):
    parts = {"a": nn.Linear(6, 6), "words": nn.Embedding(60, 6), "v": torch.randn(6), "s": torch.ones(())}
    return Wired(USES[use], **parts), (3, 6)


MODELS = {
    "linear": lambda: (nn.Sequential(nn.Linear(9, 12), nn.Tanh(), nn.LayerNorm(12), nn.Linear(12, 4)), (9,)),
    "convolutions": lambda: (
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 2, groups=2), nn.ConvTranspose2d(6, 4, 2)),
        (3, 6, 6),
    ),
    "grouped transpose": lambda: (nn.ConvTranspose1d(4, 6, 3, groups=2), (4, 5)),
    "recurrent": lambda: (nn.GRU(5, 6, batch_first=True), (3, 5)),
    **{use: lambda use=use: wired(use) for use in ("tied embedding", "positions", "flattened rows", "scalar")},
}


def layout_for(model, batch, share=0.4):
    shapes = {name: p.shape for name, p in trainable(model).items()}
    aims = measure(model, squared_output, batch, 4, 0)
    return aimed_layout(shapes, aims, best_sides(shapes, aims, int(share * sum(x.numel() for x in shapes.values()))))


def explicit(sketch, tensors):
    pieces = []
    for name, (part,) in sketch.parts.items():
        x = torch.atleast_1d(tensors[name])
        for axis, basis in enumerate(part.bases):
            x = torch.tensordot(x, basis.double(), ([axis], [0])).movedim(-1, axis)
        pieces.append(x.flatten())
    return torch.cat(pieces)


def assert_clipped(result, tables, bound):
    norms = tables.norm(dim=1)
    torch.testing.assert_close(result.norms.double(), norms, rtol=1e-4, atol=0)
    assert (result.table - (bound / norms).clamp(max=1) @ tables).norm() < 1e-4 * bound * len(norms)


@pytest.mark.parametrize("name", MODELS)
def test_tables_match_the_oracle_on_the_fast_path(name):
    model, shape = MODELS[name]()
    layout, batch = layout_for(model, (torch.randn(8, *shape),)), (torch.randn(6, *shape),)
    sketch, units = FactoredSketch(layout, 11), torch.tensor([0, 1, 1, 2, 0, 1])
    tables = torch.stack([explicit(sketch, each) for each in oracle.gradients(model, squared_output, batch)])
    sums = tables.new_zeros(3, layout.cells).index_add_(0, units, tables)
    bound = float(tables.norm(dim=1).median())
    clippers = [Clipper(model, squared_output, bound, x)._with_folding(Folding(aimed=layout)) for x in oracle.MODES]
    if name in ("linear", "convolutions"):
        clippers.append(StrictClipper(model, squared_output, bound, 8, aimed=layout))
    for clipper in clippers:
        assert_clipped(clipper(batch, 11), tables, bound)
        assert_clipped(clipper.by_unit(batch, units, 11), sums, bound)
    (local,) = next(LocalTraining(model, squared_output, 1, None).tables([(0, batch)], 0.1, sketch))
    assert (local - tables.mean(0)).norm() < 1e-4 * bound
    table, gradient = torch.randn(layout.cells), next(oracle.gradients(model, squared_output, batch))
    decoded = sum((x * gradient[name]).sum() for name, x in sketch.unsketch(table).items())
    assert float(decoded) == pytest.approx(float(table.double() @ tables[0]), abs=1e-3 * float(tables[0].norm()))


def test_the_strict_clipper_is_vetted_on_bases_that_no_server_chose():
    model, shape = MODELS["linear"]()
    one, other = (layout_for(model, (scale * torch.randn(8, *shape),), share=1) for scale in (1, 9))
    gradient = {name: torch.randn_like(p) for name, p in trainable(model).items()}
    assert not FactoredSketch(one, 0).sketch(gradient).equal(FactoredSketch(other, 0).sketch(gradient))
    assert FactoredSketch(one.made_up(), 0).sketch(gradient).equal(FactoredSketch(other.made_up(), 0).sketch(gradient))


def spectrum_of(matrix):
    return Spectrum.from_products(torch.eye(len(matrix)), matrix, float(matrix.trace()), 1e-6)


def moment(values):
    turn = torch.linalg.qr(torch.randn(len(values), len(values), dtype=torch.float64)).Q
    return turn * values @ turn.T, turn


def test_a_basis_is_whitened_favours_large_directions_and_in_time_reaches_all():
    matrix, turn = moment(1 / torch.arange(1, 41).double())
    bases = [spectrum_of(matrix).basis(6, key).double() for key in range(30)]
    assert all((x.T @ matrix @ x - torch.eye(6)).abs().max() < 0.2 for x in bases)
    shares = sum(torch.linalg.qr(turn.T @ x).Q.square().sum(1) for x in bases) / len(bases)
    assert shares[:3].min() > 0.75 and shares[20:].max() < 0.05
    assert torch.linalg.matrix_rank(torch.cat(bases, 1), rtol=1e-4) == 40


def test_rounding_that_turns_eigenvectors_leaves_a_basis_where_it_was():
    matrix, _ = moment(torch.tensor([1.0] * 10 + [0.01] * 30).double())
    error = 1e-7 * torch.randn_like(matrix)
    one, other = spectrum_of(matrix), spectrum_of(matrix + error + error.T)
    assert (one.vectors[:, :6].abs() - other.vectors[:, :6].abs()).norm() > 0.5
    assert (one.basis(6, 3) - other.basis(6, 3)).norm() < 1e-4 * one.basis(6, 3).norm()


def test_seeded_values_are_part_of_the_format():
    assert seeded(7, 3).tolist() == pytest.approx([3**0.5 * (derive(7, n) / 2**63 - 1) for n in range(3)], abs=1e-6)


def test_cells_go_where_the_curvature_is():
    flat, steep = (spectrum_of(moment(x / x.sum())[0]) for x in (torch.ones(20).double(), 0.3 ** torch.arange(20.0)))
    aims = {"busy": Aim((steep, flat), 100.0), "idle": Aim((flat, flat), 1e-9)}
    sides = best_sides(dict.fromkeys(aims, (20, 20)), aims, 41)
    assert sides == {"busy": (2, 20), "idle": (1, 1)}


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def text_task(request):
    hf = pytest.importorskip("transformers")
    sizes = {"vocab_size": 200, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    if request.param == "gpt2":
        model = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, n_positions=32, bos_token_id=0, eos_token_id=0))
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, intermediate_size=24))
    tokens = torch.randint(20, (3, 10, 9))
    return dataclasses.replace(
        toy_task(),
        build_model=lambda: copy.deepcopy(model),
        loss=language.loss,
        score=language.score,
        client_data=lambda client: (tokens[client, :, :-1], tokens[client, :, 1:]),
        test_data=None,
        recipe=Recipe(name="text", probe=GeneratedText(), outputs=("loss",)),
    )


def test_a_node_with_other_arithmetic_finds_the_servers_bases(text_task):
    server, _ = federation_on(text_task, rounds=2, holdout=0)
    assert server.setup.aimer, "generated text makes it the default"
    assert sum(x.nbytes for x in server.replica.aim_notes.values()) < 4400

    def build_model():
        model = text_task.build_model()
        for layer in (x for x in model.modules() if hasattr(x, "weight") and not isinstance(x, nn.Embedding)):
            layer.register_forward_hook(lambda _, __, out: out * (1 + 1e-6 * torch.randn_like(out)))
        return model

    node = node_for(0, 1, {}, dataclasses.replace(text_task, build_model=build_model))
    list(node.handle(server.start()))
    table = torch.randn(server.replica.method.cells)
    ours, theirs = (x.replica.method.unsketch(table, 1) for x in (server, node.clients))
    assert 0 < (ours - theirs).norm() < 1e-4 * ours.norm()


def test_a_language_model_keeps_the_strict_fast_path(text_task):
    replica, batch = (
        federation_on(text_task, holdout=0, compression=9, method="aimed")[0].replica,
        text_task.client_data(0),
    )
    model, layout = replica.model.eval(), replica.method.layout
    sketch = FactoredSketch(layout, 5)
    tables = torch.stack([explicit(sketch, each) for each in oracle.gradients(model, language.loss, batch)])
    assert_clipped(StrictClipper(model, language.loss, 1.0, 32, aimed=layout)(batch, 5), tables, 1.0)


def test_other_flags_keep_the_method_that_they_had(text_task):
    for given in ({"compression": 4}, {"compression": "auto"}, {"top_k": 9}, {"method": "fresh"}):
        assert prepare(parse({"holdout": 0, **given}), "local", text_task).settings.method == "fresh"


def test_the_tables_pay_for_the_notes():
    def cells(rounds):
        values = {"method": "aimed", "rounds": rounds, "compression": 20, "privacy": False}
        return prepare(parse(values), "local", wide_task(3)).server.replica.method.cells

    assert 300 / 2 < cells(1000) - cells(2) < 600 / 2


def test_the_bases_do_not_depend_on_any_example():
    tasks = [dataclasses.replace(toy_task(seed), test_data=None) for seed in (0, 1)]
    one, other = (federation_on(task, **RUN)[0].replica.method for task in tasks)
    table = torch.randn(one.cells)
    assert one.unsketch(table, 0).equal(other.unsketch(table, 0))
    assert not one.unsketch(table, 0).equal(one.unsketch(table, 1))


@pytest.mark.parametrize("held", [{}, {"hash_rounds": 2, "table_bits": 8, "momentum": 0}])
def test_a_node_that_joins_late_keeps_in_step(held):
    server, clients = federation_on(toy_task(), **RUN, **held)
    hub = Hub(server, LocalLink([clients]))
    hub.wait_for_quorum(everyone=True)
    hub.play_round()
    node = node_for(0, 1, {}, toy_task(), trusting=True, simulated=True)
    assert all(play(server, LocalLink([node])))
    assert server.replica.applied == 4 and node.clients.replica.weights.equal(server.replica.weights)


def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path):
    values = {"method": "aimed", "compression": 4, "privacy": False, "clip_norm": 0.1}
    whole, _ = small_runs.trained(tmp_path / "a", **values)
    small_runs.trained(tmp_path / "b", stop_after=1, **values)
    torch.testing.assert_close(small_runs.trained(tmp_path / "b", resume=True, **values)[0], whole)


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("sides", lambda x: x + 100, "does not fit"),
        ("sides", lambda x: x * 0, "does not fit"),
        ("sides", lambda x: x[1:], "does not fit"),
        ("check", lambda x: x * torch.nan, "same first model"),
        ("probe.shape.place.000", lambda x: x + 1, "made-up examples"),
        ("probe.shape.place.000", lambda x: x * 2**20, "made-up examples"),
    ],
)
def test_a_node_refuses_notes_that_do_not_fit(name, change, words):
    start = wire.decode(federation_on(toy_task(), **RUN)[0].start())
    start.tensors[f"replica.aim.{name}"] = change(start.tensors[f"replica.aim.{name}"])
    with pytest.raises(FedsketchError, match=words):
        list(node_for(0, 1, {}, toy_task()).handle(start.encode()))


def test_a_node_with_other_first_weights_refuses():
    def build_model():
        torch.manual_seed(99)
        return toy_task().build_model()

    node = node_for(0, 1, {}, dataclasses.replace(toy_task(), build_model=build_model))
    with pytest.raises(FedsketchError, match="same first model"):
        list(node.handle(federation_on(toy_task(), **RUN)[0].start()))


def test_first_weights_that_may_be_private_have_no_say_in_a_nodes_bases():
    def build_model():
        torch.manual_seed(99)
        return toy_task().build_model()

    own = dataclasses.replace(toy_task(), recipe=Recipe())
    server, _ = federation_on(own, **RUN)
    node = node_for(0, 1, {}, dataclasses.replace(own, build_model=build_model), trusting=True, simulated=True)
    start = wire.decode(server.start())
    assert all(play(server, LocalLink([node]))) and node.clients.replica.weights.equal(server.replica.weights)
    del start.tensors["replica.aim.first"]
    with pytest.raises(FedsketchError, match="has sent none"):
        list(node_for(0, 1, {}, own).handle(start.encode()))


def test_automatic_compression_is_refused():
    with pytest.raises(FedsketchError, match="needs a number"):
        federation_on(toy_task(), method="aimed", compression="auto")


def test_the_bases_that_a_strict_node_vets_are_dense():
    """A product with a diagonal one is the same in any order of adding, which would hide that a place matters."""
    empty = Spectrum(torch.zeros(8, 0), torch.zeros(0, dtype=torch.float64), 1.0)
    assert Aim((empty,), 1.0).made_up().bases((8,), 0)[0].count_nonzero() == 64


class Drawing(nn.Linear):
    def forward(self, x):
        return super().forward(x + torch.randn_like(x)).tanh()


def test_the_bases_of_a_model_that_draws_do_not_depend_on_how_many_rows_were_read():
    def start(rows):
        torch.manual_seed(0)
        data = lambda _: (torch.randn(rows, 12), torch.zeros(rows, dtype=torch.long))  # noqa: E731
        task = dataclasses.replace(toy_task(), build_model=lambda: Drawing(12, 3), client_data=data, test_data=None)
        return {name: x.tolist() for name, x in prepare(parse(RUN), "local", task).server.replica.export().items()}

    assert start(10) == start(11) and any("check" in name for name in start(10))
