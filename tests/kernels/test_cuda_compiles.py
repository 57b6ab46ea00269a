"""NVRTC, the compiler that CuPy uses, builds every kernel to machine code. No GPU is needed."""

import ctypes
import re
from importlib import metadata

import pytest
import torch

from fedsketch.kernels import cuda, noise_cuda
from fedsketch.kernels.cuda_source import SOURCE

IN_REGISTERS = [f"--ptxas-options=--{x}" for x in ("warn-on-local-memory-usage", "warn-on-spills", "warning-as-error")]


@pytest.fixture(scope="module")
def nvrtc():
    try:
        files = {file.name: file.locate() for file in metadata.files("nvidia-cuda-nvrtc")}
    except metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-cuda-nvrtc, which requirements-dev.txt installs on Linux")
    ctypes.CDLL(next(str(path) for name, path in files.items() if name.startswith("libnvrtc-builtins.so")))
    return ctypes.CDLL(str(files["libnvrtc.so.13"]))


def machine_code(nvrtc, source, options, kind="CUBIN"):
    options = [*options, "-ftz=true"]  # as CuPy adds
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernels.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(
        program, len(options), (ctypes.c_char_p * len(options))(*map(str.encode, options))
    )
    kind = "ProgramLog" if status else kind
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if status:
        raise SyntaxError(buffer.value.decode())
    return buffer.raw


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "rows"),
    [(torch.float32, 5), (torch.float64, 4), (torch.float16, 1), (torch.bfloat16, 1), (torch.float32, 40)],
)
def test_every_kernel_compiles(nvrtc, architecture, dtype, rows):
    code = machine_code(
        nvrtc, SOURCE, [f"-arch={architecture}", *cuda.options(dtype, rows), *IN_REGISTERS * (rows < 9)]
    )
    for name in ("accumulate", "unsketch", "fold", "unfold", "medians", "mark", "above"):
        assert f".text.{name}\0".encode() in code


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_noise_kernels_compile_and_stay_in_registers(nvrtc, architecture, dtype):
    code = machine_code(nvrtc, noise_cuda.SOURCE, [f"-arch={architecture}", *IN_REGISTERS, *noise_cuda.options(dtype)])
    for name in ("blocks", "add_noise"):
        assert f".text.{name}\0".encode() in code


def test_no_float_is_flushed_to_zero_so_the_host_computes_what_a_gpu_does(nvrtc):
    def flushing(source, options):
        return set(re.findall(r"\S*\.ftz\S*\.f32\S*", machine_code(nvrtc, source, options, "PTX").decode()))

    assert not flushing(SOURCE, cuda.options(torch.float32, 4))
    # The double logarithm tests the high word of its argument for zero, as a float.
    assert flushing(noise_cuda.SOURCE, noise_cuda.options(torch.float32)) <= {"setp.eq.ftz.f32"}
    assert flushing(SOURCE.replace("plus(*cell, sums[j][w])", "*cell + sums[j][w]"), cuda.options(torch.float32, 1))


def test_the_compiler_does_reject_a_fault(nvrtc):
    with pytest.raises(SyntaxError, match="undefined"):
        machine_code(nvrtc, SOURCE.replace("__umulhi", "__no_such"), cuda.options(torch.float32, 1))
