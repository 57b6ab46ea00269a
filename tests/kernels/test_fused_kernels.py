"""The clipper's kernels against their reference in float64. Without a GPU, Triton's interpreter runs them."""

import importlib
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsketch.kernels import RotatedHash, fused
from fedsketch.kernels.fused import Geometry, reference
from tests.clipping import test_clipper
from tests.oracle import MODES, assert_matches

keys, few = st.integers(0, 2**64 - 1), settings(max_examples=12)


def interpreted():
    if torch.cuda.is_available():
        pytest.skip("the kernels run for real")
    pytest.importorskip("triton", minversion="3.7")  # the interpreter of 3.6 cannot loop under NumPy 2.4
    return importlib.import_module("fedsketch.kernels.fused.gpu")


@pytest.fixture(scope="module", params=["cpu", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def run(request):
    """Runs a kernel and its reference, and compares all that the kernel returns."""
    device = "cuda" if request.param == "cuda" else "cpu"
    backend = interpreted() if request.param == "interpreter" else fused.backend(torch.ones(1, device=device))
    assert backend is not reference
    backend = backend.kernels if device == "cuda" else backend  # with no check, which would replace a wrong kernel

    def compare(name, *args):
        exact = [x.double() if isinstance(x, torch.Tensor) and x.is_floating_point() else x for x in args]
        args = [x.to(device) if isinstance(x, torch.Tensor) else x for x in args]
        found, expected = getattr(backend, name)(*args), getattr(reference, name)(*exact)
        if name.endswith("products"):
            expected = expected[0], None if found[1] is None else expected[0].square().sum(1)
        if name == "add_scaled":
            found, expected = args[0], exact[0]
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-3, check_dtype=False, check_device=False)

    return compare


def hashes(size):
    return st.none() | st.builds(RotatedHash, st.just(size), st.integers(1, size), st.just(1), keys)


@few
@given(st.sampled_from([1, 40]), st.sampled_from([5, 70]), st.sampled_from([3, 130]), st.booleans(), st.data())
def test_outer_products(run, positions, height, width, half, data):
    left, right = torch.randn(2, height, positions).mT, torch.randn(2, positions, width)
    run("outer_products", left.half() if half else left, data.draw(hashes(height)), right)


@few
@given(st.sampled_from([(2100,), (16, 17), (2, 3), (7, 6, 7)]), st.integers(1, 2), st.booleans(), st.data())
def test_window_products(run, positions, groups, channels_last, data):
    rank = len(positions)
    kernel, stride, dilation = (data.draw(st.tuples(*[st.integers(1, 3)] * rank)) for _ in range(3))
    geometry = Geometry(kernel, stride, dilation, (data.draw(st.integers(0, 1)),) * rank, positions, groups)
    left, image = torch.randn(2, 7 * groups, *positions), torch.randn(2, 2 * groups, *geometry.extents)
    if channels_last:
        left, image = (x.movedim(1, -1).contiguous().movedim(-1, 1) for x in (left, image))
    run("unfolded", image, geometry)
    run("window_products", left, data.draw(hashes(7)), image, geometry)


@few
@given(st.sampled_from([1, 5, 300]), st.sampled_from([6, 150]), st.sampled_from([None, 1, 3]), st.booleans())
def test_affine_gradients(run, positions, channels, groups, channels_last):
    x, gradient = torch.randn(2, 2, positions, channels) if channels_last else torch.randn(2, 2, channels, positions).mT
    statistics = torch.randn(2, 2, 1, groups) if groups else torch.randn(2, 2, positions, 1)
    run("affine_gradients", x, gradient, *statistics)


@few
@given(st.sampled_from([1, 21]), st.sampled_from([3, 130]), hashes(200))
def test_scatter_rows(run, positions, width, hash):
    height = 200 if hash is None else hash.columns
    run("scatter_rows", torch.randint(200, (3, positions)), hash, torch.randn(3, positions, width), height)


@pytest.mark.parametrize(("rows", "cells"), [(2, 1), (37, 300)])
def test_add_scaled_leaves_out_rows_of_zero_scale(run, rows, cells):
    values, scale = torch.randn(rows, cells), torch.rand(rows)
    values[1], scale[1] = torch.nan, 0
    run("add_scaled", torch.randn(cells), values, scale)


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_clipper_matches_the_oracle_on_the_triton_kernels(monkeypatch, mode):
    backend = interpreted()
    monkeypatch.setattr(fused, "_for_device", lambda _: backend)
    assert_matches(test_clipper.network(), test_clipper.cross_entropy, test_clipper.examples(3), mode, compression=4)


def test_the_triton_kernels_compile_for_tensor_cores():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run([sys.executable, "-m", "tests.compile_triton"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    compiled = [line.split() for line in done.stdout.splitlines()]
    assert {name for name, _ in compiled} == {"products", "affine_gradients", "scatter_rows", "add_scaled"}
    assert {cores for name, cores in compiled if name == "products"} == {"tensor-cores"}
