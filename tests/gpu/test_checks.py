"""The check at a kernel's first use: right kernels pass it, and nothing of a real call has a say in it."""

import getpass
import random
import shutil
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from fedsketch.cli import main
from fedsketch.commands import doctor
from fedsketch.kernels import RotatedHash, cases, checked, cuda, noise_copied, noise_cuda, on_gpu, reference
from fedsketch.kernels.checked import Checked
from tests import cuda_on_host
from tests.kernels.test_fused_kernels import interpreted

CPU, HASH = torch.device("cpu"), RotatedHash(20, 4, 1, 5)


@pytest.fixture(autouse=True)
def _not_yet_warned(monkeypatch):
    monkeypatch.setattr(checked, "_warned", set())


def like(kernels, module):
    return Checked(kernels.library, lambda: module, kernels.reference, kernels.cases)


def with_fold(fold):
    return like(on_gpu.sketch, SimpleNamespace(fold=fold))


@pytest.mark.skipif(shutil.which("g++") is None, reason="needs g++")
def test_the_cuda_source_passes_every_check(monkeypatch):
    for kernels, module in ((on_gpu.sketch, cuda), (on_gpu.noise, noise_cuda)):
        monkeypatch.setattr(module, "_start", cuda_on_host.start)
        kernels = like(kernels, module)
        variants = [kernels.typical(name, CPU) for name in kernels.cases]
        variants.append(variants[0]._replace(dtypes=(torch.float64,) * 2, rows=1))
        assert [kernels.fault(variant) for variant in variants] == [None] * len(variants)


def test_the_triton_source_passes_every_check():
    kernels = like(on_gpu.clipper, interpreted())
    variants = [kernels.typical(name, CPU) for name in kernels.cases]
    variants.append(kernels.typical("scatter_rows", CPU)._replace(dtypes=(torch.int32, torch.float16), rows=0))
    assert [kernels.fault(variant) for variant in variants] == [None] * len(variants)


def test_every_kernel_has_a_check():
    for kernels, module in ((on_gpu.sketch, cuda), (on_gpu.clipper, interpreted())):
        own = {name for name, x in vars(module).items() if getattr(x, "__module__", "") == module.__name__}
        assert own & set(vars(kernels.reference)) == set(kernels.cases)


@pytest.mark.parametrize("rows", [1, 2, 5, 9, 10, 257])
def test_the_check_of_a_threshold_has_estimates_on_both_sides(rows):
    table, hash, bar, room = cases.SKETCH["above"].arguments(rows, 1)
    assert room < len(reference.above(table, hash, bar, room)[0]) < hash.size


@pytest.mark.parametrize(
    "spoil",
    [
        lambda y: y * 1.0001,
        lambda y: y.double(),
        lambda y: y[:1],
        lambda y: y.index_fill(2, torch.tensor(18), torch.nan),
    ],
)
def test_a_kernel_that_is_slightly_wrong_is_replaced_with_one_warning(spoil):
    kernels, x = with_fold(lambda *args: spoil(reference.fold(*args))), torch.randn(2, 20, 3)
    with pytest.warns(UserWarning, match="fold disagrees with its reference") as caught:
        for each in (x, x, x.half()):
            assert torch.equal(kernels.fold(each, HASH), reference.fold(each, HASH))
    assert len(caught) == 1


def test_a_check_sees_no_real_value_or_key_draws_nothing_and_is_hidden_from_modes():
    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def generators():
        return repr((torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()))

    def add(*args):
        calls.append([x.tolist() if isinstance(x, torch.Tensor) else x for x in args])
        noise_copied.add(*args)

    calls, seen, before = [], [], generators()
    for secret in (1, 2):
        table = torch.full((5,), float(secret))
        with Watch(), torch.autocast("cpu"):
            like(on_gpu.noise, SimpleNamespace(add=add)).add(table, table, float(secret), bytes([secret] * 32), 0)
    assert calls[0] == calls[2] and calls[1] != calls[3] and len(calls) == 4
    assert generators() == before and torch.from_numpy not in seen and torch.Tensor.abs not in seen


def test_a_shape_that_fails_to_build_changes_nothing_for_other_shapes():
    def fold(x, hash):
        served.append(len(x))
        if len(x) == 7:
            raise RuntimeError("out of shared memory, with secret arguments")
        return reference.fold(x, hash)

    kernels, served = with_fold(fold), []
    with pytest.warns(UserWarning, match="fold fails on some shapes with RuntimeError$") as caught:
        for x in map(torch.randn, [(7, 20, 1), (2, 20, 1), (7, 20, 1)]):
            assert torch.equal(kernels.fold(x, HASH), reference.fold(x, HASH))
    assert (served[1:], len(caught)) == ([7, 2], 1)


def test_a_full_memory_is_no_verdict():
    def fold(*args):
        if errors:
            raise errors.pop()
        return reference.fold(*args)

    kernels, errors = with_fold(fold), [torch.OutOfMemoryError()]
    with pytest.raises(torch.OutOfMemoryError):
        kernels.fold(torch.ones(1, 20, 1), HASH)
    assert kernels.fault(kernels.typical("fold", CPU)) is None


@pytest.mark.parametrize(
    ("source", "state"), [(None, "is not installed"), ("raise OSError('libcudart.so.12')", "does not load .*libcudart")]
)
def test_without_a_working_cupy_one_warning_names_the_package_for_this_torch(monkeypatch, tmp_path, source, state):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setitem(sys.modules, "cupy", None)
    if source:
        del sys.modules["cupy"]
        (tmp_path / "cupy.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    sketch, noise = (Checked(x.library, x._load, x.reference, x.cases) for x in (on_gpu.sketch, on_gpu.noise))
    x, out = torch.randn(1, 20, 1), torch.zeros(2, 9)
    with pytest.warns(UserWarning, match=f"CuPy {state}.*pip install cupy-cuda13x") as caught:
        assert torch.equal(sketch.fold(x, HASH), reference.fold(x, HASH))
        noise.add(out[0], out[0], 1.0, bytes(32), 0)
    noise_copied.add(out[1], out[1], 1.0, bytes(32), 0)
    assert len(caught) == 1 and torch.equal(*out) and out.all()
    sys.modules["cupy"] = None  # for monkeypatch to remove


def test_the_switch_turns_the_kernels_off_in_silence(monkeypatch):
    monkeypatch.setenv(checked.SWITCH, "0")
    x = torch.randn(1, 20, 1)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(with_fold(pytest.fail).fold(x, HASH), reference.fold(x, HASH))


def test_the_doctor_checks_and_times_the_kernels_in_use(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "_SCALE", {"cpu": 1, "cuda": 1})
    assert main(["doctor"]) == 0
    report = capsys.readouterr().out
    rows = {row[0]: row[2:] for row in map(str.split, report.splitlines()) if row[2:3] == ["agrees"]}
    assert set(rows) >= {*on_gpu.sketch.cases, *on_gpu.clipper.cases}
    assert all(float(time) > 0 for row in rows.values() for time in row[1:])
    assert f"torch=={torch.__version__.partition('+')[0]}" in report and "/" not in report


def test_the_doctor_reports_a_torch_that_does_not_load(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "fedsketch.config.devices", raising=False)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert doctor.main() == 1
    assert "ModuleNotFoundError: import of torch" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("cc: /home/Ann Lee/x/Python.h: not found", "cc: <path>/Python.h: not found"),
        ("cannot open '/data/St Mary/cache'", "cannot open <path>"),
        (r"no C:\Users\ann\nvrtc64.dll for ann", "no <path>/nvrtc64.dll for <name>"),
        ("libnvrtc.so.13: cannot open", "libnvrtc.so.13: cannot open"),
    ],
)
def test_the_doctor_shows_no_folder_and_no_user(monkeypatch, text, shown):
    monkeypatch.setattr(getpass, "getuser", lambda: "Ann")
    monkeypatch.setattr(Path, "home", lambda: Path("/home/Ann Lee"))
    assert doctor.anonymous(text) == shown
