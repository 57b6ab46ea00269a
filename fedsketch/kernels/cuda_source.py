"""The CUDA kernels' source. It is a Python string because Flower drops .cu files from its bundles.

Compile-time options: REAL, the type of tables; INPUT, the stored type of what is folded (REAL,
Half or BFloat16); ROWS, the number of rows that are summed into, or whose median is taken. No header is needed.
"""

from fedsketch.kernels.hashing import GOLDEN, MIX32, MIX64

BUCKETS = 4  # of each row, that a thread of `accumulate` holds

# CuPy always compiles with -ftz=true, which makes zero of a denormal float, where torch and the CPU keep it. The option
# leaves doubles and inline PTX alone, so all arithmetic on floats goes through these functions.
ARITHMETIC = r"""
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define INLINE __device__ __forceinline__
#define KERNEL extern "C" __global__ void

template <class T> INLINE T plus(T a, T b) { return a + b; }
template <class T> INLINE T times(T a, T b) { return a * b; }
template <class T> INLINE T divided(T a, T b) { return a / b; }
template <class T> INLINE T lower(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T higher(T a, T b) { return a < b ? b : a; }
template <class T> INLINE double as_double(T x) { return x; }
template <class T> INLINE void store(T& at, double x) { at = (T)x; }

#ifdef __CUDA_ARCH__
#define ON_FLOATS(name, instruction) INLINE float name(float a, float b) { \
  float c; asm(instruction " %0, %1, %2;" : "=f"(c) : "f"(a), "f"(b)); return c; }
ON_FLOATS(plus, "add.rn.f32")
ON_FLOATS(times, "mul.rn.f32")
ON_FLOATS(divided, "div.rn.f32")
ON_FLOATS(lower, "min.f32")
ON_FLOATS(higher, "max.f32")
INLINE double as_double(float x) { double y; asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); return y; }
INLINE void store(float& at, double x) { float y; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x)); at = y; }
#endif
"""

SOURCE = (
    ARITHMETIC
    + f"""
#define BUCKETS {BUCKETS}
#define GOLDEN {GOLDEN:#x}ull
#define MIX64_A {MIX64[0]:#x}ull
#define MIX64_B {MIX64[1]:#x}ull
#define MIX32_A {MIX32[0]:#x}u
#define MIX32_B {MIX32[1]:#x}u
"""
    + r"""
struct Half { unsigned short bits; };
struct BFloat16 { unsigned short bits; };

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

INLINE REAL flip(REAL x, u32 signs, u32 chunk) { return times(x, (REAL)(signs >> (chunk & 31) & 1 ? -1 : 1)); }
INLINE bool clears(REAL x, double bar) { return as_double(x) > bar || -as_double(x) > bar; }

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
      sum = plus(sum, flip(i < size ? widen(x[i * stride]) : (REAL)0, signs, chunk));
    }
  }
  return sum;
}

#define HELD (ROWS < 8 ? ROWS : 8)  // rows whose sums fit in a thread's registers
#define EACH_HELD(j, w) \
  _Pragma("unroll") for (int j = 0; j < HELD; ++j) _Pragma("unroll") for (int w = 0; w < BUCKETS; ++w)

// One pass over the vector serves all rows. A thread holds the same buckets of every row, so the grid as a whole wants
// a chunk at one time, and all but its first read come from the cache. The order is fixed, and there are no atomics.
// Each piece of `span` chunks, a multiple of 32, has a table of its own.
KERNEL accumulate(const INPUT* __restrict__ x, REAL* __restrict__ tables, i64 span,
                  i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  const u32 threads = (u32)((columns + BUCKETS - 1) / BUCKETS);
  EACH_Y(piece, (chunks + span - 1) / span) EACH_X(t, threads) for (i64 top = 0; top < rows; top += HELD) {
    REAL sums[HELD][BUCKETS];
    u32 signs[HELD][BUCKETS];
    EACH_HELD(j, w) sums[j][w] = 0;
    for (i64 first = piece * span, end = lower(first + span, chunks); first < end; first += 32) {
      EACH_HELD(j, w) signs[j][w] = Row(key, top + j, columns).signs((u32)first, (u32)t + w * threads);
#pragma unroll 1
      for (u32 chunk = (u32)first, last = (u32)lower(first + 32, end); chunk < last; ++chunk) {
        const INPUT* values = x + chunk * columns;
        const u32 count = (u32)lower(columns, size - chunk * columns);
        EACH_HELD(j, w) {
          u32 place = Row(key, top + j, columns).place(chunk, (u32)t + w * threads);
          sums[j][w] = plus(sums[j][w], flip(place < count ? widen(values[place]) : (REAL)0, signs[j][w], chunk));
        }
      }
    }
    EACH_HELD(j, w) if (top + j < rows && t + w * threads < columns) {
      REAL* cell = tables + (piece * rows + top + j) * columns + t + w * threads;
      *cell = plus(*cell, sums[j][w]);
    }
  }
}

KERNEL unsketch(const REAL* __restrict__ table, REAL* __restrict__ out,
                i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_Y(chunk, chunks) EACH_X(place, columns) {
    if (chunk * columns + place >= size) break;
    REAL sum = 0;
    for (i64 j = 0; j < rows; ++j) {
      Row row(key, j, columns);
      u32 b = row.bucket((u32)chunk, (u32)place);
      sum = plus(sum, flip(table[j * columns + b], row.signs((u32)chunk, b), (u32)chunk));
    }
    out[chunk * columns + place] = divided(sum, (REAL)rows);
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
      x[low] = lower(a, b);
      x[high] = higher(a, b);
    }
  }
  return ROWS % 2 ? x[ROWS / 2] : plus(times((REAL)0.5, x[(ROWS - 1) / 2]), times((REAL)0.5, x[ROWS / 2]));
}

KERNEL medians(const REAL* __restrict__ table, const i64* __restrict__ index, REAL* __restrict__ out,
               i64 count, i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_X(i, count) out[i] = median(table, columns, key, (u32)(index[i] / columns), (u32)(index[i] % columns));
}

// Bit b of a row's `words` says whether cell b mod columns clears the bar. The bits run on past the row's
// end, so that any 32 consecutive buckets lie in two consecutive words.
KERNEL mark(const REAL* __restrict__ table, u32* __restrict__ marks, i64 words, double bar,
            i64 size, i64 columns, i64 chunks, i64 rows, u64 key) {
  EACH_Y(j, rows) EACH_X(w, words) {
    u32 bits = 0, b = (u32)(32 * w % columns);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      bits |= (u32)clears(table[j * columns + b], bar) << i;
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
  EACH_Y(chunk, chunks) EACH_X(group, (columns + 31) / 32) {
    for (u32 left = vote(marks, words, columns, key, (u32)chunk, (u32)(32 * group)); left; left &= left - 1) {
      i64 place = 32 * group + __ffs(left) - 1;
      if (place >= columns || chunk * columns + place >= size) break;
      REAL x = median(table, columns, key, (u32)chunk, (u32)place);
      if (clears(x, bar)) {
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
