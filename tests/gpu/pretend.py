"""A pretend GPU: `pytest -p tests.gpu.pretend -m gpu` runs the tests that need CUDA, on the CPU.

Every tensor really is on the CPU. One whose storage is marked says that it is on cuda:0, and what CUDA would refuse,
such as mixing it with an unmarked one, fails the test even if the error is caught. The CUDA source runs on the host
behind the real launch code. Triton's launchers run, and the reference then gives their results.

This shows nothing of CUDA's own kernels, rounding, memory or streams, and tests of autocast or of pickles fail on it.
It patches torch for good, and must load first.
"""

import contextlib
import functools
import sys
import threading
import traceback
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten, Base, RealGenerator = torch.ops.aten, torch._C.TensorBase, torch.Generator
GPU = torch.device("cuda", 0)
MEMORY = 16 * 2**30
_FACTORIES = "zeros ones empty full arange rand randn randint randperm eye linspace logspace tensor empty_strided"
_LIKE = "zeros_like ones_like empty_like full_like rand_like randn_like randint_like triu_indices tril_indices normal"
_INDEXED = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.mv, aten.dot}
_ANY_DEVICES = {aten.set_, aten._pack_padded_sequence, aten.is_same_size, aten._has_compatible_shallow_copy_type}
faults: list[str] = []
_state = threading.local()


def _storage(x):
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    with torch._C.DisableTorchFunction():
        return x.untyped_storage() if x.layout == torch.strided else x


def place_of(x):
    """The type of its device. It is "any" for what torch's C++ has made from nothing, on an input's device."""
    return getattr(_storage(x), "place", "cpu")


def _put(x, place):
    _storage(x).place = place
    return x


def _refuse(what):
    faults.append(f"{what}\n{''.join(line for line in traceback.format_stack() if '/site-packages/' not in line)}")
    raise RuntimeError(f"pretend GPU: {what}")


def _check(func, args, kwargs, tensors, on_gpu):
    op, generator = func.overloadpacket, kwargs.get("generator")
    if generator is not None and (generator._cdata in Generator.on_gpu) != on_gpu:
        _refuse(f"{func} has a generator of another device")
    if not on_gpu or op in _ANY_DEVICES or getattr(_state, "target", None):
        return
    if op in _INDEXED:  # indices may be on the CPU
        tensors = [args[0], *args[2:3]]
    written = [args[0]] if func._schema.is_mutable and "out" not in kwargs else tree_leaves(kwargs.get("out", []))
    needed = tensors if op in (aten.cat, aten.stack) else [x for x in tensors if x.dim()] + tree_leaves(written)
    if any(place_of(x) == "cpu" for x in needed):
        _refuse(f"{func} mixes devices")
    if op in _PRODUCTS and not args[0].is_floating_point():
        _refuse(f"{func} is not implemented for integers")


class Devices(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is aten.copy_.default:
            return func(*args, **kwargs)
        if func.is_view:  # some, such as `contiguous`, may copy
            result = func(*args, **kwargs)
            return _put(result, place_of(args[0])) if isinstance(result, Tensor) else result
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        places = set(map(place_of, tensors))
        place = getattr(_state, "target", None) or next((x for x in ("cuda", "cpu") if x in places), "any")
        _check(func, args, kwargs, tensors, place == "cuda")
        result = func(*args, **kwargs)
        if func.overloadpacket is aten._pack_padded_sequence:
            return _put(result[0], place), _put(result[1], "cpu")
        if func.overloadpacket is not aten.set_:
            for x in tree_leaves(result):
                if isinstance(x, Tensor):
                    _put(x, place)
        return result


def _made_on(device, make):
    before, _state.target = getattr(_state, "target", None), device.type
    try:
        return _put(make(), device.type)
    finally:
        _state.target = before


def _as_device(device):
    return GPU if isinstance(device, int) else torch.device(device)


def _with_device(real, default):
    def make(*args, device=None, **kwargs):
        if device is None and (default is None or "out" in kwargs):
            return real(*args, **kwargs)
        if device is None:
            return _made_on(default, lambda: real(*args, **kwargs))
        device = _as_device(device)
        return _made_on(device, lambda: real(*args, device="cpu" if device.type == "cuda" else device, **kwargs))

    return make


class _Factory:
    """Equals the function that it wraps, which is what a mode is handed."""

    def __init__(self, real, default):
        functools.update_wrapper(self, real)
        self._make = _with_device(real, default)

    def __call__(self, *args, **kwargs):
        return self._make(*args, **kwargs)

    def __eq__(self, other):
        return other is self or other is self.__wrapped__

    def __hash__(self):
        return hash(self.__wrapped__)


def to(x, *args, copy=False, **kwargs):
    if torch.overrides.has_torch_function_unary(x):
        return torch.overrides.handle_torch_function(to, (x,), x, *args, **kwargs, **({"copy": True} if copy else {}))
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype)
    device, dtype, _, form = torch._C._nn._parse_to(*args, **kwargs)
    options = {"dtype": dtype or x.dtype, "memory_format": form or torch.preserve_format}
    if device is None or device.type == place_of(x):
        return Base.to(x, copy=copy, **options)
    real = "cpu" if device.type == "cuda" else device
    return _made_on(device, lambda: Base.to(x, device=real, copy=True, **options))


def numpy(x, *, force=False):
    if place_of(x) == "cuda" and not force:
        _refuse("a CUDA tensor cannot become a NumPy array")
    return Base.numpy(x, force=force)


class _Generators(type):
    def __instancecheck__(cls, value):
        return isinstance(value, RealGenerator)


class Generator(metaclass=_Generators):
    on_gpu: dict[int, RealGenerator] = {}  # noqa: RUF012

    def __new__(cls, device="cpu"):
        generator = RealGenerator()
        if _as_device(device).type == "cuda":
            cls.on_gpu[generator._cdata] = generator
        return generator


def _patch_tensors():
    for name in _FACTORIES.split() + _LIKE.split():
        default = torch.device("cpu") if name in _FACTORIES.split() or name.endswith("indices") else None
        setattr(torch, name, _Factory(getattr(torch, name), default))
    for name in ("new_zeros", "new_ones", "new_empty", "new_full"):
        setattr(Tensor, name, functools.wraps(getattr(Base, name))(_with_device(getattr(Base, name), None)))
    as_tensor, deep_copy = torch.as_tensor, Tensor.__deepcopy__
    torch.as_tensor = lambda data, dtype=None, device=None: as_tensor(data, dtype=dtype).to(device)
    torch.Generator = Generator
    Tensor.device = property(lambda x: GPU if place_of(x) == "cuda" else _real_device(x))
    Tensor.is_cuda = property(lambda x: place_of(x) == "cuda")
    Tensor.is_cpu = property(lambda x: x.device.type == "cpu")
    Tensor.to, Tensor.numpy = to, numpy
    Tensor.cpu, Tensor.cuda = lambda x: x.to("cpu"), lambda x, device=None: x.to(GPU)
    Tensor.new_tensor = lambda x, data, **given: torch.tensor(data, **{"dtype": x.dtype, "device": x.device} | given)
    Tensor.__deepcopy__ = lambda x, memo: _made_on(x.device, lambda: deep_copy(x, memo))


def _real_device(x):
    with torch._C.DisableTorchFunction():
        return Base.device.__get__(x)


class _Current(contextlib.nullcontext):
    """Stands in for every context that chooses a device or a stream."""

    def __init__(self, *_):
        super().__init__()


def _patch_cuda():
    generator = Generator(GPU)
    card = SimpleNamespace(name="Pretend", major=9, minor=0, total_memory=MEMORY)
    answers = {
        "is_available": True, "device_count": 1, "current_device": 0, "is_current_stream_capturing": False,
        "get_device_capability": (9, 0), "get_device_properties": card, "get_device_name": card.name,
        "mem_get_info": (MEMORY, MEMORY), "memory_reserved": 0, "memory_allocated": 0, "is_bf16_supported": True,
        "get_per_process_memory_fraction": 1.0, "current_stream": "stream", "set_device": None, "synchronize": None,
    }  # fmt: skip
    for name, answer in answers.items():
        setattr(torch.cuda, name, functools.partial(lambda answer, *_, **__: answer, answer))
    torch.cuda.device = torch.cuda.device_of = _Current
    torch.cuda.default_generators = (generator,)
    torch.cuda.get_rng_state = lambda device=None: generator.get_state()
    torch.cuda.set_rng_state = lambda state, device=None: generator.set_state(state)
    torch.backends.cudnn.m.is_acceptable = lambda _: False


def _only_on_gpu(launch):
    def checked(*args, **constants):
        if any(isinstance(x, Tensor) and place_of(x) == "cpu" for x in args):
            _refuse("a kernel is given a pointer to the CPU's memory")
        return launch(*args, **constants)

    return checked


def _patch_kernels():
    from fedsketch.kernels import cuda, noise_cuda, on_gpu
    from tests import cuda_on_host

    def raw_kernel(source, name, options):
        return lambda grid, block, args: cuda_on_host.start(name, options, grid, args, GPU)

    def triton_kernels(load=on_gpu.clipper._load):
        def kernel(name, *args):
            getattr(launchers, name)(*args)
            return getattr(on_gpu.clipper.reference, name)(*args)

        launchers = load()
        launchers._launch = _only_on_gpu(lambda *_, **__: None)
        return SimpleNamespace(**{name: functools.partial(kernel, name) for name in on_gpu.clipper.cases})

    driver = SimpleNamespace(Device=_Current, Stream=SimpleNamespace(from_external=_Current))
    sys.modules["cupy"] = SimpleNamespace(RawKernel=raw_kernel, cuda=driver, __spec__=None)
    cuda._launch, noise_cuda.add = _only_on_gpu(cuda._launch), _only_on_gpu(noise_cuda.add)
    on_gpu.clipper._load = triton_kernels


def _in_every_thread(run=threading.Thread.run):
    def watched(thread):
        with Devices():
            run(thread)

    threading.Thread.run = watched


assert "fedsketch.clipping" not in sys.modules, "its tables would hold torch's functions from before the patches"
_patch_tensors()
_patch_cuda()
_patch_kernels()
_in_every_thread()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    with Devices():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    faults.clear()
    try:
        return (yield)
    finally:
        assert not faults, faults[0]
