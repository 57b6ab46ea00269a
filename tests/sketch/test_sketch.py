import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.kernels import cpu, reference
from fedsketch.sketch.factored import FactoredSketch, Part, fold_each
from fedsketch.sketch.layout import Block, plan_layout
from tests.oracle import matrix_of

SHAPES = {"conv": (12, 5, 3, 3), "bias": (12,), "linear": (31, 50), "scalar": ()}
GROUPS = {"conv": 2}


@pytest.mark.parametrize("rows", [1, 2, 3])
def test_the_factored_sketch_is_a_count_sketch_and_its_decoders_agree_with_its_matrix(rows):
    sketch = FactoredSketch(plan_layout(SHAPES, GROUPS, 3, rows), seed=5)
    matrix = matrix_of(sketch.sketch, SHAPES)
    by_row = matrix.view(len(matrix), rows, -1)
    assert (by_row.count_nonzero(2) == 1).all()
    torch.testing.assert_close(matrix.norm(dim=1), torch.ones(len(matrix)))
    table = torch.randn(matrix.shape[1])
    torch.testing.assert_close(torch.cat([x.flatten() for x in sketch.unsketch(table).values()]), matrix @ table)
    estimates = rows * (by_row * table.view(rows, -1)).sum(2)
    torch.testing.assert_close(sketch.medians(table), estimates.quantile(0.5, dim=1))
    index = torch.tensor([0, 300, 539, 540, 552, 1500, len(matrix) - 1])
    assert set(sketch.touched(index).tolist()) == set(matrix[index].nonzero()[:, 1].tolist())


@given(
    shapes=st.lists(st.lists(st.integers(20, 300), min_size=1, max_size=2), min_size=1, max_size=6),
    compression=st.floats(1, 4),
    rows=st.integers(1, 5),
)
def test_a_layout_is_at_least_as_small_as_asked_and_wastes_little(shapes, compression, rows):
    shapes = {str(i): shape for i, shape in enumerate([*shapes, (400, 400)])}
    layout = plan_layout(shapes, {}, compression, rows)
    assert compression <= layout.parameters / layout.cells <= 1.05 * compression


def folded_alone(x, part):
    return reference.fold(x.double()[..., None], part.hashes[1])[..., 0]


@given(size=st.integers(2, 150), share=st.floats(0, 1), lines=st.integers(0, 9), key=st.integers(0, 2**64 - 4))
def test_a_fold_by_several_rows_is_each_rows_own_and_a_nan_stays_in_its_line_and_bucket(size, share, lines, key):
    block = Block("w", (1, size), (1, 1 + int(share * (size - 2))), 1, 0)
    parts, x = [Part(block, key + row, 0) for row in range(3)], torch.randn(lines, size)
    x[1::3, 0], x[2::3, -1] = torch.nan, torch.inf
    for part, folded in zip(parts, fold_each(parts, x, 1), strict=True):
        torch.testing.assert_close(folded, folded_alone(x, part).float(), equal_nan=True, atol=1e-4, rtol=1e-5)


def test_a_fold_by_several_rows_gives_a_line_the_same_bits_in_any_place_and_any_task(monkeypatch):
    parts, x = [Part(Block("w", (1, 70), (1, 18), 1, 0), row, 0) for row in range(2)], torch.randn(11, 70)
    alone = torch.stack([torch.stack(fold_each(parts, line, 1)) for line in x], 1)
    monkeypatch.setattr(cpu, "_tasks", lambda values: 3)
    assert torch.equal(torch.stack(fold_each(parts, x, 1)), alone)


@pytest.mark.parametrize("shape", [(3, 200), (200, 3)])
def test_a_matrix_with_one_folded_axis_is_sketched_and_estimated_as_by_each_row_alone(shape):
    sketch, x = FactoredSketch(plan_layout({"w": shape}, {}, 3, 2), seed=1), torch.randn(shape)
    table, parts = sketch.sketch({"w": x}), sketch.parts["w"]
    assert [sum(map(bool, part.hashes)) for part in parts] == [1, 1]
    torch.testing.assert_close(table, torch.cat([part.sketch(x[None])[0] * part.scale for part in parts]))
    torch.testing.assert_close(sketch.unsketch(table)["w"], sum(part.unsketch(table) * part.scale for part in parts))


def test_the_layout_and_hashes_are_those_of_the_wire_format():
    shapes = {"w1": (512, 784), "b1": (512,), "w2": (10, 512), "b2": (10,)}
    layout = plan_layout(shapes, {}, 64, 1)
    assert [block.folded for block in layout.blocks] == [(72, 72), (512,), (10, 59), (10,)]
    assert FactoredSketch(layout, 3).touched(torch.tensor([0, 1000, 401_407, 402_000])).tolist() == [
        1080,
        1152,
        3044,
        5724,
    ]


def test_a_compression_out_of_reach_names_the_most_that_works():
    with pytest.raises(FedsketchError, match="allows 100"):
        plan_layout({"w": (10, 10, 3)}, {}, 101, 1)
    assert plan_layout({"w": (10, 10, 3)}, {}, 100, 1).cells == 3
