import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.sketch.factored import FactoredSketch
from fedsketch.sketch.layout import plan_layout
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
