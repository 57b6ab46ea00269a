"""`fedsketch doctor`: what is installed, which kernels run, whether they are right and how fast they are.

The report is meant for pasting, so it names no user, machine or folder. It must work where little else does, so torch
is imported late, and `python -m fedsketch.commands.doctor` runs it without the command's own dependencies.
"""

import contextlib
import getpass
import importlib
import os
import platform
import re
import shutil
import sys
import sysconfig
import textwrap
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING

from fedsketch import __version__

if TYPE_CHECKING:
    import torch

    from fedsketch.kernels.checked import Checked

_NEEDED = "torch numpy numba scipy cryptography pydantic safetensors dp-accounting opacus flwr ray grpcio mpi4py"
_OPTIONAL = "triton transformers peft accelerate flwr-datasets kymatio matplotlib mpich"
_SCALE = {"cpu": 8, "cuda": 256}  # of the timed input over the checked one
_ROW = "{:<17} {:<8} {:<9} {:>9} {:>9}"


def anonymous(text: str) -> str:
    """An error's text without its paths, and without the names of the user and the machine."""
    names = [platform.node()]
    with contextlib.suppress(Exception):  # a container's user may have no name or home
        names.append(getpass.getuser())
    with contextlib.suppress(RuntimeError):
        text = text.replace(str(Path.home()), "/home") if len(Path.home().parts) > 1 else text

    def file_alone(path: re.Match) -> str:
        file = re.search(r"[/\\]([\w.+-]+\.(?:h|c|py|so[.\d]*|dll)\b[^/\\]*)$", path[0])
        return f"<path>/{file[1]}" if file else "<path>"

    text = re.sub(r"""'[^']*[/\\][^']*'|"[^"]*[/\\][^"]*"|\S*[/\\]\S*""", file_alone, text)
    for name in filter(None, names):
        text = re.sub(rf"\b{re.escape(name)}\b", "<name>", text, flags=re.IGNORECASE)
    return text


def _say(label: str, text: str) -> None:
    """At once, since the next kernel may end the process."""
    print(textwrap.fill(f"{label:<10} {text}", 100, subsequent_indent=" " * 11, break_on_hyphens=False), flush=True)


def _versions() -> None:
    """From the packages' records, without importing them."""
    installed = {(each.metadata["Name"] or "").lower().replace("_", "-"): each for each in metadata.distributions()}
    cupy = sorted(name for name in installed if re.fullmatch(r"cupy(-.*)?", name))
    _say("fedsketch", __version__)
    _say("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for label, names in (("Needed", _NEEDED.split()), ("Optional", [*(cupy or ["cupy"]), *_OPTIONAL.split()])):
        found = [f"{name}=={metadata.version(name)}" for name in names if name in installed]
        absent = ", ".join(name for name in names if name not in installed)
        _say(label, "; ".join(filter(None, [", ".join(found), absent and f"not installed: {absent}"])))


def _hardware(device: "torch.device") -> None:
    import torch

    _say("CPU", f"{os.cpu_count()} cores, {torch.get_num_threads()} in use, {torch.backends.cpu.get_cpu_capability()}")
    _say("CUDA", f"torch is built for {torch.version.cuda or 'none'}, and sees {torch.cuda.device_count()} GPU(s)")
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        _say("GPU", f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.0f} GiB")
        needs = {
            "a C compiler": os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang"),
            "Python.h": Path(sysconfig.get_path("include"), "Python.h").exists(),
        }
        _say("Triton", "needs " + " and ".join(f"{x} ({'found' if has else 'MISSING'})" for x, has in needs.items()))


def _kernel_sets(device: "torch.device") -> Iterator["Checked"]:
    """A run does not check the CPU's kernels, which the tests cover. Here they take the GPU's checks."""
    from fedsketch.kernels import on_gpu
    from fedsketch.kernels.checked import Checked

    if device.type == "cuda":
        yield from (on_gpu.sketch, on_gpu.noise)
        if on_gpu.suits_triton(device):
            yield on_gpu.clipper
        else:
            _say("Clipper", "runs its torch reference: Triton needs Linux, and Ampere or later")
        return
    for like, module in ((on_gpu.sketch, "cpu"), (on_gpu.clipper, "fused.cpu")):
        name = f"fedsketch.kernels.{module}"
        yield Checked("Numba", lambda: importlib.import_module(name), like.reference, like.cases)  # noqa: B023


def _milliseconds(kernel: Callable, args: tuple) -> float:
    """The best of three, after a call that may compile."""
    import torch

    times = []
    for _ in range(4):
        start = time.perf_counter()
        kernel(*args)
        if args[0].is_cuda:
            torch.cuda.synchronize(args[0].device)
        times.append(time.perf_counter() - start)
    return 1e3 * min(times[1:])


def _kernel(kernels: "Checked", name: str, device: "torch.device") -> str | None:
    """Prints the kernel's row, and returns its fault."""
    from fedsketch.kernels.checked import cause_of

    label = "noise" if name == "add" else name
    try:
        variant = kernels.typical(name, device)
        fault, args = kernels.fault(variant), kernels.cases[name].call_for(variant, _SCALE[device.type])
        own = "-" if fault else f"{_milliseconds(getattr(kernels.kernels, name), args):.3f}"
        reference = f"{_milliseconds(getattr(kernels.reference, name), args):.3f}"
    except Exception as error:
        print(_ROW.format(label, kernels.library, "ERROR", "-", "-"), flush=True)
        return f"{label}: {cause_of(error)}"
    verdict = "agrees" if not fault else "REPLACED" if device.type == "cuda" else "FAILS"
    print(_ROW.format(label, kernels.library, verdict, own, reference), flush=True)
    return fault


def _kernels() -> list[str]:
    from fedsketch.config.devices import pick_device

    device = pick_device("auto")
    _hardware(device)
    print("\n" + _ROW.format(f"Kernel on {device}", "Library", "Check", "ms", "Reference"), flush=True)
    faults = [_kernel(kernels, name, device) for kernels in _kernel_sets(device) for name in kernels.cases]
    return list(dict.fromkeys(filter(None, faults)))


def main() -> int:
    """1 if anything is at fault."""
    _versions()
    with warnings.catch_warnings(action="ignore"):  # the table says the same, and a warning shows a path
        try:
            faults = _kernels()
        except Exception as error:
            faults = [f"{type(error).__name__}: {error}"]
    print()
    for fault in faults:
        _say("Fault", anonymous(fault))
    if not faults:
        _say("Faults", "none")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
