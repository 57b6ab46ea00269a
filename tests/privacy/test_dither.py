"""Rounding before the server's noise."""

import hashlib
import math

import numpy as np
import pytest
import torch
from scipy import linalg, stats

from fedsketch import FedsketchError
from fedsketch.federation import wire
from fedsketch.kernels import butterflies
from fedsketch.privacy.dither import Dither, RotatedDither
from fedsketch.privacy.mechanisms.central import Dithered
from fedsketch.privacy.randomness import keystream
from tests.wiring import ask, encoding_of, federation_on, settings_of, tables_in, toy_task, wide_task


def test_secret_cohorts_are_not_dithered():
    with pytest.raises(FedsketchError, match="size of a secret cohort"):
        federation_on(toy_task(), unit="client", clients_per_round=2, bits=4)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_dither_errs_uniformly_whatever_the_table(bits):
    dither, key = Dither(0.25, bits), bytes(range(32))
    for value in (0.0, 0.01, 0.125, -1.87):
        table = torch.full((20_001,), value)
        error = (dither.decode(dither.encode(table, key), key) - table) / 0.25
        assert stats.kstest(error.numpy() + 0.5, "uniform").pvalue > 1e-4
        without_key = (dither.encode(table, key) - (2**bits - 1) / 2) - table / 0.25
        assert stats.kstest(without_key.numpy() + 0.5, "uniform").pvalue < 1e-9
    levels = dither.encode(torch.tensor([-1e9, 1e9]).repeat(1000), key)
    assert (levels.min(), levels.max()) == (0, 2**bits - 1)


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_dithered_upload_is_the_table_plus_a_little_noise_under_a_new_key(bits):
    values = {"method": "none", "batch_size": 30, "noise_multiplier": 2}
    exact = tables_in(ask(*federation_on(wide_task(3), **values)))
    server, clients = federation_on(wide_task(3), bits=bits, **values)
    sent = [wire.decode(message).tensors for message in ask(server, clients)]
    assert len({wire.unpack_bytes(tensors["key"]) for tensors in sent}) == 3
    assert sent[0]["table"].nbytes == math.ceil(26003 * bits / 8)
    errors = torch.stack([encoding_of(server).decode(tensors)["table"] for tensors in sent]) - exact
    assert errors.sum(0).var() <= 0.025 * (2 * 0.1) ** 2
    assert errors.var() == pytest.approx(encoding_of(server).dither.step ** 2 / 12, rel=0.05)


def test_a_rotation_keeps_the_few_large_cells_that_the_range_would_cut_off():
    table, key = torch.zeros(4001).double(), bytes(range(32))
    table[:10] = 3.0
    plain, rotated = (x.decode(x.encode(table, key), key) - table for x in (Dither(0.1, 4), RotatedDither(0.1, 4)))
    assert plain.abs().max() > 2 and rotated.abs().max() < 0.15
    assert rotated.var() == pytest.approx(0.1**2 / 12, rel=0.1) and abs(rotated[:10].mean()) < 0.04


@pytest.mark.parametrize("size", [0.0, 0.1, 10.0])
def test_a_rotated_table_is_clamped_without_widening_a_distance_and_its_error_is_uniform(size):
    """The reference is the rotation as a matrix, read off the decoder."""
    random, dither, key, cells = torch.Generator().manual_seed(0), RotatedDither(0.25, 4), bytes(range(32)), 601
    zero = dither.decode(torch.zeros(cells), key)
    back = torch.stack([dither.decode(row, key) - zero for row in torch.eye(cells)], 1) / 0.25
    torch.testing.assert_close(back.T @ back, torch.eye(cells).double(), atol=1e-12, rtol=0)
    table = size * torch.randn(cells, generator=random).double()
    clamped = (back.T @ table).clamp(-7.5 * 0.25, 7.5 * 0.25)
    error = (back.T @ dither.decode(dither.encode(table, key), key) - clamped) / 0.25
    assert error.abs().max() <= 0.5 + 1e-9 and stats.kstest(error.numpy() + 0.5, "uniform").pvalue > 1e-4
    unrotated = (dither.decode(dither.encode(table, key), key) - back @ clamped) / 0.25
    assert unrotated.abs().max() > 0.6


def in_stages(cells):
    """As docs/formats.md has it."""
    half = len(cells) // 2
    for _ in range(int(math.log2(len(cells)))):
        pairs = [(cells[i] + sign * cells[i + half]) / math.sqrt(2) for i in range(half) for sign in (1, -1)]
        cells = [*cells[2 * half :], *pairs]
    return np.array(cells)


def matrix_of_butterflies(size, back=False):
    columns = np.eye(size)
    for column in columns:
        butterflies.spread(column, back)
    return columns.T


@pytest.mark.parametrize("size", [*range(1, 20), 255, 256, 257, 601, 1022])
def test_the_butterflies_are_orthonormal_and_leave_no_cell_large(size):
    matrix = matrix_of_butterflies(size)
    np.testing.assert_allclose(matrix, in_stages(np.eye(size)), atol=1e-14, rtol=0)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-14, rtol=0)
    np.testing.assert_allclose(matrix_of_butterflies(size, back=True), matrix.T, atol=1e-14, rtol=0)
    assert np.abs(matrix).max() <= 2 / math.sqrt(size)


def test_for_a_power_of_two_the_butterflies_are_hadamards_matrix():
    np.testing.assert_allclose(matrix_of_butterflies(64), linalg.hadamard(64) / 8, atol=1e-14, rtol=0)


def test_a_rotated_upload_is_that_of_the_wire_format():
    key, dither = bytes(range(32)), RotatedDither(0.1, 4)
    table = 0.2 * np.random.default_rng(0).standard_normal(2 * 1031)
    bits = np.unpackbits(keystream(hashlib.sha256(b"signs" + key).digest(), 33).view(np.uint8), bitorder="little")
    steps = in_stages(np.where(bits[: len(table)], -table, table)) / 0.1 + 7.5
    levels = np.floor(steps.clip(0, 15) + keystream(key, 1031).view("<u4") / 2**32)
    assert dither.encode(torch.from_numpy(table), key).tolist() == levels.tolist()


@pytest.mark.parametrize("rotates", [False, True])
def test_uploads_that_are_summed_a_few_at_a_time_are_each_decoded_and_projected_alone(rotates):
    cells, clients, limit = 2 * 1031, range(19), 9.0
    encoding = Dithered((RotatedDither if rotates else Dither)(0.1, 4), cells, lambda client: bytes([client % 7]) * 32)
    tables = list(torch.randn(len(clients), cells) * torch.linspace(0.1, 0.3, len(clients))[:, None])
    uploads = [x | {"count": torch.ones(1)} for x in encoding.encode_each(tables, clients)]
    assert all(uploads[i]["table"].equal(encoding.encode(tables[i], i)["table"]) for i in clients)
    exchange = encoding.summing(clients, uploads[0], lambda _: {"table": limit}, encoding.decode(uploads[0]))
    assert exchange.add(0, uploads[0] | {"count": torch.tensor([math.nan])}) == "non_finite"
    assert not any(map(exchange.add, clients, uploads)) and 0 < len(exchange.excess) < len(clients)
    decoded = torch.stack([encoding.decode(upload)["table"] for upload in uploads])
    expected = (decoded * (limit / decoded.norm(dim=1, keepdim=True)).clamp(max=1)).sum(0)
    torch.testing.assert_close(exchange.total["table"], expected, atol=1e-12, rtol=0)
    assert exchange.total["count"] == len(clients)


def test_uploads_are_rotated_where_4_bits_are_the_default_or_where_that_is_asked_for():
    def rotates(**values):
        server, _ = federation_on(wide_task(3), compression=128, noise_multiplier=2, **values)
        assert settings_of(server).bits == 4
        return isinstance(encoding_of(server).dither, RotatedDither)

    assert rotates() and rotates(bits=4, rotate_uploads=True)
    assert not rotates(bits=4) and not rotates(rotate_uploads=False)
    with pytest.raises(FedsketchError, match="only with server noise"):
        rotates(noise="worker", rotate_uploads=True)
