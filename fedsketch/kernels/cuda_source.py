"""The CUDA kernels' source. It is a Python string because Flower drops .cu files from its bundles.

Compile-time options: REAL, the type of tables; INPUT, the stored type of what is folded (REAL,
Half or BFloat16); ROWS, the number of rows whose median is taken. No header is needed.
"""

from fedsketch.kernels.hashing import GOLDEN, MIX32, MIX64

SOURCE = (
    f"""
#define GOLDEN {GOLDEN:#x}ull
#define MIX64_A {MIX64[0]:#x}ull
#define MIX64_B {MIX64[1]:#x}ull
#define MIX32_A {MIX32[0]:#x}u
#define MIX32_B {MIX32[1]:#x}u
"""
    + r"""
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void
// Grid-stride loops: no size depends on the limits of the grid.
#define EACH_X(i, n) \
  for (i64 i = (i64)blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += (i64)gridDim.x * blockDim.x)
#define EACH_Y(i, n) for (i64 i = blockIdx.y; i < (n); i += gridDim.y)

INLINE REAL widen(REAL x) { return x; }
INLINE REAL widen(BFloat16 x) { return __uint_as_float((u32)x.bits << 16); }
INLINE REAL widen(Half x) {
#ifdef __CUDA_ARCH__
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
  return y;
#else
  return host_half_to_float(x.bits);
#endif
}

INLINE u32 mix(u32 x) {
  x = (x ^ x >> 16) * MIX32_A;
  x = (x ^ x >> 15) * MIX32_B;
  return x ^ x >> 16;
}

struct Row {
  u64 key;
  u32 columns;
  INLINE Row(u64 seed, i64 row, i64 width) : columns((u32)width) {
    u64 z = seed + (u64)(row + 1) * GOLDEN;
    z = (z ^ z >> 30) * MIX64_A;
    z = (z ^ z >> 27) * MIX64_B;
    key = z ^ z >> 31;
  }
  INLINE u32 offset(u32 chunk) const { return __umulhi(mix(chunk + (u32)key), columns); }
  INLINE u32 bucket(u32 chunk, u32 place) const {
    u32 b = place + offset(chunk);
    return b >= columns ? b - columns : b;
  }
  INLINE u32 place(u32 chunk, u32 bucket) const {
    u32 turn = offset(chunk);
    return bucket >= turn ? bucket - turn : bucket + columns - turn;
  }
  INLINE u32 signs(u32 chunk, u32 bucket) const { return mix(bucket ^ mix((chunk >> 5) + (u32)(key >> 32))); }
};

INLINE REAL flip(REAL x, u32 signs, u32 chunk) { return signs >> (chunk & 31) & 1 ? -x : x; }

// One thread gathers one bucket, in a fixed order: no atomics, and neighbours read neighbours.
INLINE REAL gather(const INPUT* __restrict__ x, i64 size, i64 chunks, i64 stride, Row row, u32 bucket) {
  REAL sum = 0;
  for (i64 first = 0; first < chunks; first += 32) {
    u32 signs = row.signs((u32)first, bucket);
    int count = chunks - first < 32 ? (int)(chunks - first) : 32;
#pragma unroll 4
    for (int step = 0; step < count; ++step) {
      u32 chunk = (u32)first + step;
      i64 i = (i64)chunk * row.columns + row.place(chunk, bucket);
      sum += flip(i < size ? widen(x[i * stride]) : (REAL)0, signs, chunk);
    }
  }
  return sum;
}

KERNEL accumulate(const INPUT* __restrict__ x, REAL* __restrict__ table,
                  i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_Y(j, rows) EACH_X(b, columns)
    table[j * columns + b] += gather(x, size, chunks, 1, Row(key, j, columns), (u32)b);
}

KERNEL unsketch(const REAL* __restrict__ table, REAL* __restrict__ out,
                i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_Y(chunk, chunks) EACH_X(place, columns) {
    if (chunk * columns + place >= size) break;
    REAL sum = 0;
    for (i64 j = 0; j < rows; ++j) {
      Row row(key, j, columns);
      u32 b = row.bucket((u32)chunk, (u32)place);
      sum += flip(table[j * columns + b], row.signs((u32)chunk, b), (u32)chunk);
    }
    out[chunk * columns + place] = sum / (REAL)rows;
  }
}

// (outer, size, inner) -> (outer, columns, inner)
KERNEL fold(const INPUT* __restrict__ x, REAL* __restrict__ y, i64 outer, i64 inner,
            i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  Row row(key, 0, columns);
  EACH_X(e, outer * columns * inner) {
    i64 line = e / inner, slab = line / columns;
    const INPUT* first = x + slab * size * inner + (e - line * inner);
    y[e] = gather(first, size, chunks, inner, row, (u32)(line - slab * columns));
  }
}

// (outer, columns, inner) -> (outer, size, inner)
KERNEL unfold(const REAL* __restrict__ y, REAL* __restrict__ x, i64 outer, i64 inner,
              i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  Row row(key, 0, columns);
  EACH_X(e, outer * size * inner) {
    i64 line = e / inner, slab = line / size, channel = line - slab * size;
    u32 chunk = (u32)(channel / columns), b = row.bucket(chunk, (u32)(channel - chunk * columns));
    x[e] = flip(y[(slab * columns + b) * inner + (e - line * inner)], row.signs(chunk, b), chunk);
  }
}

// Short networks are unrolled so that the values stay in registers.
#if ROWS <= 16
#define OVER_ROWS _Pragma("unroll")
#else
#define OVER_ROWS _Pragma("unroll 1")
#endif

INLINE REAL median(const REAL* __restrict__ table, i64 columns, u64 key, u32 chunk, u32 place) {
  REAL x[ROWS];
  OVER_ROWS for (int j = 0; j < ROWS; ++j) {
    Row row(key, j, columns);
    u32 b = row.bucket(chunk, place);
    x[j] = flip(table[j * columns + b], row.signs(chunk, b), chunk);
  }
  OVER_ROWS for (int low = 0; low <= ROWS / 2; ++low) {
    OVER_ROWS for (int high = low + 1; high < ROWS; ++high) {
      REAL a = x[low], b = x[high];
      x[low] = a < b ? a : b;
      x[high] = a < b ? b : a;
    }
  }
  return ROWS % 2 ? x[ROWS / 2] : (REAL)0.5 * x[(ROWS - 1) / 2] + (REAL)0.5 * x[ROWS / 2];
}

KERNEL medians(const REAL* __restrict__ table, const i64* __restrict__ index, REAL* __restrict__ out,
               i64 count, i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_X(i, count) out[i] = median(table, columns, key, (u32)(index[i] / columns), (u32)(index[i] % columns));
}

// Bit b of a row's `words` says whether cell b mod columns clears the bar. The bits run on past the row's
// end, so that any 32 consecutive buckets lie in two consecutive words.
KERNEL mark(const REAL* __restrict__ table, u32* __restrict__ marks, i64 words, double bar,
            i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  REAL least = (REAL)bar;
  EACH_Y(j, rows) EACH_X(w, words) {
    u32 bits = 0, b = (u32)(32 * w % columns);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      REAL x = table[j * columns + b];
      bits |= (u32)(x > least || -x > least) << i;
      b = b + 1 == columns ? 0 : b + 1;
    }
    marks[j * words + w] = bits;
  }
}

// A median clears the bar only if half its cells do. This counts for 32 places at once, one in each bit.
INLINE u32 vote(const u32* __restrict__ marks, i64 words, i64 columns, u64 key, u32 chunk, u32 place) {
  const int needed = (ROWS + 1) / 2;
  u32 over[needed];  // over[n]: the places with more than n votes
  OVER_ROWS for (int n = 0; n < needed; ++n) over[n] = 0;
  OVER_ROWS for (int j = 0; j < ROWS; ++j) {
    u32 b = Row(key, j, columns).bucket(chunk, place);
    const u32* pair = marks + j * words + (b >> 5);
    u32 bits = __funnelshift_r(pair[0], pair[1], b);
    OVER_ROWS for (int n = needed - 1; n > 0; --n) over[n] |= over[n - 1] & bits;
    over[0] |= bits;
  }
  return over[needed - 1];
}

// Appends, in no order, what clears the bar. `found` counts on past `room`, so the caller can retry.
KERNEL above(const REAL* __restrict__ table, const u32* __restrict__ marks, i64 words,
             i64* __restrict__ index, REAL* __restrict__ value, u64* found,
             i64 room, double bar, i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  REAL least = (REAL)bar;
  EACH_Y(chunk, chunks) EACH_X(group, (columns + 31) / 32) {
    for (u32 left = vote(marks, words, columns, key, (u32)chunk, (u32)(32 * group)); left; left &= left - 1) {
      i64 place = 32 * group + __ffs(left) - 1;
      if (place >= columns || chunk * columns + place >= size) break;
      REAL x = median(table, columns, key, (u32)chunk, (u32)place);
      if (x > least || -x > least) {
        u64 slot = atomicAdd(found, 1ull);
        if (slot < (u64)room) {
          index[slot] = chunk * columns + place;
          value[slot] = x;
        }
      }
    }
  }
}
"""
)
