"""The secure sum's arithmetic: packing, the grid, and the proof about its rounding."""

import math

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedsketch.errors import FedsketchError
from fedsketch.privacy import accounting
from fedsketch.privacy.secure_sum import (
    MOST_MEMBERS,
    Grid,
    packing,
)
from fedsketch.privacy.secure_sum.grid import STEPS_PER_DEVIATION, TAIL
from fedsketch.privacy.secure_sum.terms import MOST_CELLS

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)

# Packing and the grid


@quick
@given(st.lists(st.integers(0, 2**32 - 1), min_size=1, max_size=40), st.integers(16, 24))
def test_packing_keeps_exactly_the_low_bits(words, bits):
    data = packing.pack(np.array(words, np.uint32), bits)
    assert len(data) == math.ceil(len(words) * bits / 8) == packing.packed_size(len(words), bits)
    assert packing.unpack(data, len(words), bits).tolist() == [word % 2**bits for word in words]


def test_the_packed_format_is_fixed():
    assert packing.pack(np.array([0x11234, 0x2ABCD, 0x70001], np.uint32), 19).hex() == "3412cdab01003501"


@quick
@given(st.lists(st.floats(-1e300, 1e300) | st.floats(-1e8, 1e8), min_size=1, max_size=9), st.integers(16, 24))
def test_encoding_wraps_as_integers_do(values, bits):
    encoded = Grid(0.3, bits).encode(torch.tensor(values, dtype=torch.float64))
    assert encoded.tolist() == [round(value / 0.3) % 2**bits for value in values]


@pytest.mark.parametrize("members", [2, 8, MOST_MEMBERS])
@pytest.mark.parametrize("largest", [0.0, 300.0, 2e4, 1.4e6])
def test_the_largest_values_do_not_overflow(members, largest):
    grid = Grid.fitting(0.7, largest, members)
    assert grid.step <= 0.7 / 4
    reach = largest + members * 0.7 * math.sqrt(-2 * math.log(2.0**-76))
    assert grid.bits == 16 or 1.001 * reach / (0.7 / 4) + members / 2 > 2 ** (grid.bits - 2) - 1

    # All but one member round outwards by half a step. Equal shares, and one member with the whole total.
    for part in (reach / members, 0.7 * 10.26):
        others = (math.floor(part / grid.step) + 0.501) * grid.step
        shares = torch.tensor([[others]] * (members - 1) + [[reach - (members - 1) * others]], dtype=torch.float64)
        shares = shares * torch.tensor([1, -1])

        def error(grid, shares=shares):
            sent = [packing.pack(row.astype(np.uint32), grid.bits) for row in grid.encode(shares).numpy()]
            total = sum(packing.unpack(data, 2, grid.bits) for data in sent).astype(np.int64) % 2**grid.bits
            return (grid.decode(torch.from_numpy(total)) - shares.sum(0)).abs().max()

        assert error(grid) <= members * grid.step / 2
        assert error(Grid(grid.step * 0.95, grid.bits)) > reach  # the control: a slightly finer grid wraps


def test_the_grid_refuses_what_it_cannot_hold():
    for arguments in [(1, 2**21, 8), (0, 1, 8), (math.nan, 1, 8), (1, math.inf, 8), (1, -1, 8), (1, 1, 1)]:
        with pytest.raises(FedsketchError):
            Grid.fitting(*arguments)
    for value in (math.nan, math.inf, -math.inf):
        with pytest.raises(FedsketchError, match="finite"):
            Grid(1, 16).encode(torch.tensor([0, value], dtype=torch.float64))


# The proof in docs/secure-sum.md


def eta(deviation):
    return 2 * sum(mpmath.exp(-((mpmath.pi * deviation * k) ** 2)) for k in range(1, 40))


def worst_ratio(inputs, deviation):
    """The largest |P/Q - 1| over totals near the mean. P: the sum of the rounded shares; Q: the proof's simulator."""
    members, deviation, inputs = len(inputs), mpmath.mpf(deviation), [mpmath.mpf(x) for x in inputs]
    width, half = int(22 * deviation) + 8, mpmath.mpf(1) / 2
    real = np.array([mpmath.mpf(1)])
    for x in inputs:
        edges = np.array([mpmath.ncdf(k - half, x, deviation) for k in range(-width, width + 2)])
        real = np.convolve(real, np.diff(edges))

    spread = deviation * mpmath.sqrt(members)

    def integrated(t):  # the normal distribution function, integrated members - 1 times
        z = t / spread
        cdf, pdf = mpmath.ncdf(z), mpmath.npdf(z)
        return {2: spread * (z * cdf + pdf), 3: spread**2 * ((z**2 + 1) * cdf + z * pdf) / 2}[members]

    def simulated(total):  # the Gaussian's density, averaged over members - 1 uniform shifts and the last rounding
        start = total - sum(inputs) + members * half
        return sum((-1) ** k * math.comb(members, k) * integrated(start - k) for k in range(members + 1))

    near = range(-int(3 * spread) - 1, int(3 * spread) + 2)
    return max(abs(real[total + members * width] / simulated(total) - 1) for total in near)


@pytest.mark.parametrize("inputs", [(0.25, 0.25), (0.5, -0.5), (0.1, 0.4, -0.3)])
def test_rounded_shares_match_the_simulator_to_the_proved_bound(inputs):
    with mpmath.workdps(100):
        for deviation in (0.5, 1, STEPS_PER_DEVIATION):
            assert worst_ratio(inputs, deviation) <= (1 + eta(deviation)) ** (len(inputs) - 1) - 1
        assert worst_ratio(inputs, 0.25) > 0.01  # the control: a coarse grid


def test_the_encoded_total_tells_only_the_sum_unless_the_grid_is_coarse():
    def agreement(step):
        grid, generator = Grid(step, 16), torch.Generator().manual_seed(0)
        noise = torch.randn(3, 4, 100_000, dtype=torch.float64, generator=generator)
        inputs = step * torch.tensor([[0, 0, 0, 0], [0.4, 0.4, 0.4, -1.2]])[:, :, None]
        totals = list(grid.decode(grid.encode(inputs + noise[:2]).sum(1)))
        shifts = torch.rand(3, 100_000, dtype=torch.float64, generator=generator).sub(0.5).sum(0)
        simulated = grid.decode(grid.encode(noise[2].sum(0) - step * shifts))
        return [stats.ks_2samp(total, simulated).pvalue for total in totals]

    assert min(agreement(1 / STEPS_PER_DEVIATION)) > 0.01
    assert max(agreement(5)) < 1e-9


def test_the_rounding_term_fits_in_the_delta_set_aside():
    per_round = 3 * MOST_MEMBERS * MOST_CELLS * eta(STEPS_PER_DEVIATION)
    assert per_round < 2.0**-183 < accounting._ROUNDING * 2.0**-100
    assert 3 * MOST_MEMBERS * MOST_CELLS * eta(2) > accounting._ROUNDING
    assert math.sqrt(-2 * math.log(2.0**-76)) < TAIL
