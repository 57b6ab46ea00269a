"""Runs the CUDA source on the CPU, one thread after another, behind the real launch code.

This checks indexing, hashing, grids and argument order without a GPU. It says nothing of CuPy,
streams or races, which the tests marked `gpu` cover.
"""

import ctypes
import functools
import subprocess
import tempfile

import numpy as np

from fedsketch.kernels import cuda_source, noise_cuda

PRELUDE = r"""
#include <cmath>
#include <cstring>
#define __device__
#define __global__
#define __forceinline__ inline
struct Dim { unsigned x, y; };
static Dim gridDim, blockDim, blockIdx, threadIdx;
static float __uint_as_float(unsigned x) { float y; std::memcpy(&y, &x, 4); return y; }
static unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
static unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return ((unsigned long long)high << 32 | low) >> (by & 31);
}
#define __ffs __builtin_ffs
static void host_sincospi(long double x, double* s, double* c) { *s = sinl(x * M_PIl), *c = cosl(x * M_PIl); }
#define sincospi host_sincospi
template <class T> T atomicAdd(T* at, T more) { T old = *at; *at += more; return old; }
static float host_half_to_float(unsigned short x) {
  int exponent = x >> 10 & 31, fraction = x & 1023;
  float size = exponent ? std::ldexp(1024.f + fraction, exponent - 25) : std::ldexp((float)fraction, -24);
  return x >> 15 ? -size : size;
}
"""
LAUNCHER = r"""
#include <utility>
template <class T> T argument(const u64* slot) { T x; std::memcpy(&x, slot, sizeof x); return x; }
template <class... A, std::size_t... I> void call(void (*f)(A...), const u64* args, std::index_sequence<I...>) {
  f(argument<A>(args + I)...);
}
template <class... A> int run(void (*f)(A...), unsigned x, unsigned y, unsigned block, const u64* args, int n) {
  if (n != sizeof...(A) || ((sizeof(A) != 8) || ...)) return 1;
  gridDim = {x, y}, blockDim = {block, 1};
  for (blockIdx.y = y; blockIdx.y-- > 0;) for (blockIdx.x = x; blockIdx.x-- > 0;)
    for (threadIdx.x = 0; threadIdx.x < block; ++threadIdx.x) call(f, args, std::index_sequence_for<A...>());
  return 0;
}
#define EXPORT(f) extern "C" int run_##f(unsigned x, unsigned y, unsigned b, const u64* a, int n) { \
  return run(f, x, y, b, a, n); }
"""
KERNELS = {
    cuda_source.SOURCE: ("accumulate", "unsketch", "fold", "unfold", "medians", "mark", "above"),
    noise_cuda.SOURCE: ("blocks", "add_noise"),
}


@functools.cache
def _library(source, options):
    exports = "".join(f"EXPORT({name})" for name in KERNELS[source])
    with tempfile.TemporaryDirectory() as folder:
        command = [
            "g++",
            "-std=c++17",
            "-shared",
            "-fPIC",
            *options,
            "-x",
            "c++",
            "-",
            "-o",
            f"{folder}/k.so",
        ]
        subprocess.run(command, input=PRELUDE + source + LAUNCHER + exports, text=True, check=True)
        return ctypes.CDLL(f"{folder}/k.so")


def start(name, options, grid, args, device):
    """Stands in for `_start` in `fedsketch.kernels.cuda` and `noise_cuda`."""
    source = next(source for source, names in KERNELS.items() if name in names)
    packed = b"".join(np.asarray(arg).tobytes() for arg in args)
    assert getattr(_library(source, options), f"run_{name}")(*grid, 256, packed, len(args)) == 0, "wrong arguments"
