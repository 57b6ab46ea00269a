"""The three sets of GPU kernels, each behind its checks. A process with no CUDA tensor never imports this."""

import importlib
import sys
from importlib.util import find_spec
from types import ModuleType

import torch

from fedsketch.errors import FedsketchError
from fedsketch.kernels import cases, noise_copied, reference
from fedsketch.kernels.checked import Checked, cause_of
from fedsketch.kernels.fused import reference as fused_reference
from fedsketch.kernels.fused.cases import CLIPPER


def cupy_package() -> str:
    """CuPy has a package for each major version of CUDA, which must be the one that torch was built for."""
    return f"cupy-cuda{(torch.version.cuda or '13').partition('.')[0]}x"


def _with_cupy(module: str) -> ModuleType:
    try:
        importlib.import_module("cupy")
    except Exception as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        state = "is not installed" if missing else f"does not load ({cause_of(error)})"
        raise FedsketchError(f"CuPy {state}. For this torch: pip install {cupy_package()}, and no other CuPy") from None
    return importlib.import_module(f"fedsketch.kernels.{module}")


def suits_triton(device: torch.device) -> bool:
    """Triton comes with torch's CUDA builds on Linux, and needs Ampere's tensor cores for float32."""
    return torch.cuda.get_device_capability(device)[0] >= 8 and (sys.platform == "linux" or bool(find_spec("triton")))


class _Sketch(Checked):
    @property
    def NAME(self) -> str:
        """For a run's summary."""
        device = torch.device("cuda", torch.cuda.current_device())
        return reference.NAME if self.fault(self.typical("fold", device)) else self.kernels.NAME


sketch = _Sketch("CuPy", lambda: _with_cupy("cuda"), reference, cases.SKETCH)
noise = Checked("CuPy", lambda: _with_cupy("noise_cuda"), noise_copied, cases.NOISE)
clipper = Checked("Triton", lambda: importlib.import_module("fedsketch.kernels.fused.gpu"), fused_reference, CLIPPER)
