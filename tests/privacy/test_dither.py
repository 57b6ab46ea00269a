"""Rounding before the server's noise."""

import math

import pytest
import torch
from scipy import stats

from fedsketch import FedsketchError
from fedsketch.federation import wire
from fedsketch.privacy.dither import Dither
from tests.wiring import ask, encoding_of, federation_on, tables_in, toy_task, wide_task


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
