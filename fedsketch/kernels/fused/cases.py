"""The made-up calls on which the Triton kernels are checked. `kernels/cases.py` says how they are chosen."""

import torch
from torch import Tensor

from fedsketch.kernels.cases import first_argument, whole_numbers
from fedsketch.kernels.checked import Case
from fedsketch.kernels.fused.geometry import Geometry
from fedsketch.kernels.fused.reference import Tables
from fedsketch.kernels.hashing import GOLDEN, RotatedHash

_CHANNELS, _COLUMNS = 150, 67


def _hash(rows: int) -> RotatedHash | None:
    return RotatedHash(_CHANNELS, _COLUMNS, 1, GOLDEN) if rows else None


def _with_squares(_: tuple, found: Tables) -> tuple[Tensor, Tensor]:
    """The squares decide the clipping, so they are checked too."""
    tables, squares = found
    return tables, tables.square().sum(1) if squares is None else squares


def _outer_products(rows: int, scale: int) -> tuple:
    return whole_numbers(2 * scale, 37, _CHANNELS), _hash(rows), whole_numbers(2 * scale, 37, 131, seed=1)


def _window_products(rows: int, scale: int) -> tuple:
    geometry = Geometry(kernel=(3, 3), stride=(2, 1), dilation=(1, 2), margin=(1, 0), positions=(5, 7), groups=1)
    left, image = whole_numbers(2 * scale, _CHANNELS, 5, 7), whole_numbers(2 * scale, 15, 9, 11, seed=1)
    return left, _hash(rows), image, geometry


def _affine_gradients(_: int, scale: int) -> tuple:
    shapes = [(2 * scale, 37, 70)] * 2 + [(2 * scale, 37, 1)] * 2
    return tuple(whole_numbers(*shape, seed=seed) for seed, shape in enumerate(shapes))


def _scatter_rows(rows: int, scale: int) -> tuple:
    ids = (whole_numbers(2 * scale, 21).long() * 37) % _CHANNELS
    return ids, _hash(rows), whole_numbers(2 * scale, 21, 131, seed=1), _COLUMNS if rows else _CHANNELS


def _add_scaled(_: int, scale: int) -> tuple:
    values, weights = whole_numbers(19, 301 * scale, seed=1), whole_numbers(19, seed=2)
    values[3], weights[3] = torch.nan, 0
    return whole_numbers(301 * scale), values, weights


CLIPPER = {
    "outer_products": Case(_outer_products, _with_squares),
    "window_products": Case(_window_products, _with_squares),
    "affine_gradients": Case(_affine_gradients),
    "scatter_rows": Case(_scatter_rows),
    "add_scaled": Case(_add_scaled, first_argument),
}
