"""The search for a noise multiplier, and the accountant in another process."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsketch import FedsketchError
from fedsketch.privacy import accounting, pld

SHAPES = {
    "power": lambda ratio: ratio**-1.3,
    "steep": lambda ratio: ratio**-40,
    "flat": lambda ratio: ratio**-0.001,
    "step": lambda ratio: math.inf if ratio < 1 else 0.0,
    "cubic": lambda ratio: math.exp(-(math.log(ratio) ** 3) / 2) + 1e-12 * (1 - ratio),
}


@pytest.mark.parametrize("shape", SHAPES)
@given(least=st.floats(0.11, 990))
def test_the_search_ends_on_a_tried_multiplier_just_above_the_least_whatever_the_curve(shape, least):
    tried = {}
    found = accounting.least_multiplier(3, lambda x: tried.setdefault(x, 3 * SHAPES[shape](x / least)), 1)
    assert tried[found] <= 3 and least * (1 - 1e-4) <= found <= least * 1.0005 and len(tried) < 45


@pytest.mark.parametrize(("least", "words"), [(0.05, "too large"), (2000, "out of reach")])
def test_the_search_refuses_a_target_beyond_either_end(least, words):
    with pytest.raises(FedsketchError, match=words):
        accounting.least_multiplier(3, lambda x: 3 * least / x, 1)


def test_the_other_process_gives_the_same_bits_and_this_one_takes_over_when_it_is_out_of_step(monkeypatch):
    questions = [((1.1, 0.03, 50), None, 0.01, 1e-5), ((0.9, 1 / 3, 7), 2.3, 0.01, 1e-6)]
    here, other = [pld.epsilon(*question) for question in questions], pld._Accountant()
    monkeypatch.setattr(pld, "_accountant", other)
    try:
        with monkeypatch.context() as patch:
            patch.delattr(pld, "_computed")
            assert [pld.epsilon(*question) for question in questions] == here
        print("[[9, 0.01, 1], null, 0.01, 0.1]", file=other._process.stdin, flush=True)  # as Ctrl-C may leave one
        assert [pld.epsilon(*question) for question in questions] == here
        assert other._process.poll() is not None
    finally:
        other.stop()
