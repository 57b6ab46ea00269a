"""The CUDA noise kernel. A thread makes one ChaCha20 block and adds its eight Gaussians, all in registers."""

import functools

import numpy as np
import torch
from torch import Tensor

from fedsketch.kernels.cuda_launch import THREADS, start
from fedsketch.kernels.cuda_source import ARITHMETIC
from fedsketch.kernels.noise_stream import BLOCK

_GRID_LIMIT = 2**31 - 1

# The compile-time option REAL is the table's type. `blocks` gives the bare stream, for test vectors.
_KERNELS = r"""
#define EACH_BLOCK(i, count) \
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; 8 * i < (count); i += (i64)gridDim.x * blockDim.x)

INLINE void stir(u32& a, u32 b, u32& d, int by) { a += b; d ^= a; d = d << by | d >> (32 - by); }
INLINE void quarter(u32& a, u32& b, u32& c, u32& d) {
  stir(a, b, d, 16); stir(c, d, b, 12); stir(a, b, d, 8); stir(c, d, b, 7);
}

// `block` is RFC 8439's counter and the first word of its nonce, so the counter carries into the nonce.
INLINE void chacha20(u64 (&words)[8], u64 k0, u64 k1, u64 k2, u64 k3, u64 block, u64 nonce) {
  const u64 start[8] = {0x3320646e61707865ull, 0x6b20657479622d32ull, k0, k1, k2, k3, block, nonce};
  u32 x[16];
#pragma unroll
  for (int i = 0; i < 8; ++i) x[2 * i] = (u32)start[i], x[2 * i + 1] = (u32)(start[i] >> 32);
#pragma unroll
  for (int twice = 0; twice < 10; ++twice) {
    quarter(x[0], x[4], x[8], x[12]); quarter(x[1], x[5], x[9], x[13]);
    quarter(x[2], x[6], x[10], x[14]); quarter(x[3], x[7], x[11], x[15]);
    quarter(x[0], x[5], x[10], x[15]); quarter(x[1], x[6], x[11], x[12]);
    quarter(x[2], x[7], x[8], x[13]); quarter(x[3], x[4], x[9], x[14]);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i)
    words[i] = (u64)(x[2 * i + 1] + (u32)(start[i] >> 32)) << 32 | (x[2 * i] + (u32)start[i]);
}

KERNEL blocks(u64* out, u64 nonce, i64 count, u64 first, u64 k0, u64 k1, u64 k2, u64 k3) {
  EACH_BLOCK(b, count) {
    u64 words[8];
    chacha20(words, k0, k1, k2, k3, first + b, nonce);
#pragma unroll
    for (int i = 0; i < 8; ++i) if (8 * b + i < count) out[8 * b + i] = words[i];
  }
}

KERNEL add_noise(REAL* out, const REAL* table, double deviation, i64 count, u64 first, u64 k0, u64 k1, u64 k2, u64 k3) {
  EACH_BLOCK(b, count) {
    u64 words[8];
    chacha20(words, k0, k1, k2, k3, first + b, 0);
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      double uniform = ((double)words[i] + ((double)(words[i + 1] & 2047) + 0.5) / 2048) / 18446744073709551616.0;
      double radius = sqrt(-2 * log(uniform)), sine, cosine;
      sincospi(((double)((i64)words[i + 1] >> 11) + 0.5) / 4503599627370496.0, &sine, &cosine);
      i64 at = 8 * b + i;
      if (at < count) store(out[at], fma(deviation, radius * cosine, as_double(table[at])));
      if (at + 1 < count) store(out[at + 1], fma(deviation, radius * sine, as_double(table[at + 1])));
    }
  }
}
"""
SOURCE = ARITHMETIC + _KERNELS


def options(dtype: torch.dtype) -> tuple[str, ...]:
    return (f"-DREAL={'float' if dtype == torch.float32 else 'double'}",)


_start = functools.partial(start, SOURCE)


def _launch(name: str, out: Tensor, args: tuple, key: bytes, first: int) -> None:
    if len(out):
        place = np.int64(len(out)), np.uint64(first // BLOCK), *np.frombuffer(key, "<u8")
        grid = min(-(-len(out) // (BLOCK * THREADS)), _GRID_LIMIT), 1
        _start(name, options(out.dtype), grid, (np.uint64(out.data_ptr()), *args, *place), out.device)


def add(out: Tensor, table: Tensor, deviation: float, key: bytes, first: int) -> None:
    """`out = table + deviation * gaussians[first:]`, where `first` starts a block."""
    _launch("add_noise", out, (np.uint64(table.data_ptr()), np.float64(deviation)), key, first)


def blocks(out: Tensor, key: bytes, first: int, nonce: int = 0) -> None:
    """Fills a tensor of 64-bit integers with the stream from word `first`. `nonce` is the last 8 of its 12 bytes."""
    _launch("blocks", out, (np.uint64(nonce),), key, first)
