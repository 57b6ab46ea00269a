"""The loops behind the CPU kernels, compiled by Numba and cached on disk.

Inner loops index flat arrays with unsigned integers. A signed index needs a check for negative
values, which stops LLVM from vectorising. All loops share one file because Numba's cache does not
notice a change to a function that is inlined from another file.
"""

from typing import Any

import numpy as np
from numba import njit, prange
from numba.cpython.unsafe.numbers import trailing_zeros

from fedsketch.kernels.hashing import GOLDEN, MIX32, MIX64

Array = Any  # Numba's types are not NumPy's
U: Any = np.uint32
L: Any = np.uint64
BUCKETS = 16384  # buckets summed together
TILE = 4096  # coordinates estimated together
BATCH = 256  # medians sorted together
NARROW = 32  # below this many trailing values, a fold runs along whole chunks

_inline = njit(inline="always", cache=True)
_serial = njit(cache=True, nogil=True, error_model="numpy")
_threaded = njit(cache=True, nogil=True, error_model="numpy", parallel=True)


@_inline
def _mix(x: int) -> int:
    x = U(x)
    x = U(U(x ^ (x >> U(16))) * U(MIX32[0]))
    x = U(U(x ^ (x >> U(15))) * U(MIX32[1]))
    return U(x ^ (x >> U(16)))


@_inline
def _row_key(key: int, row: int) -> int:
    z = L(key) + L(row + 1) * L(GOLDEN)
    z = (z ^ (z >> L(30))) * L(MIX64[0])
    z = (z ^ (z >> L(27))) * L(MIX64[1])
    return z ^ (z >> L(31))


@_inline
def _offset(row_key: int, chunk: int, columns: int) -> Any:
    return np.int64((L(_mix(L(chunk) + row_key)) * L(columns)) >> L(32))


@_inline
def _sign_key(row_key: int, chunk: int) -> int:
    return _mix(L(chunk >> 5) + (row_key >> L(32)))


@_inline
def _signed(x: float, word: int, chunk: int) -> float:
    return -x if U(word & U(U(1) << U(chunk & 31))) != U(0) else x


@_inline
def _run(x: Array, zeros: Array, chunk: int, bucket: int, columns: int, key: int) -> Array:
    """The consecutive values of a chunk that land on `bucket` and those after it."""
    place = bucket - _offset(key, chunk, columns)
    place += columns if place < 0 else 0
    start = chunk * columns + place
    return x[start : (chunk + 1) * columns] if start < len(x) else zeros[: columns - place]


@_serial
def _sketch_tile(x: Array, out: Array, first: int, columns: int, key: int, zeros: Array) -> None:
    """Adds to one row from bucket `first` on. Eight chunks stream past at once, which keeps memory busy."""
    words = np.empty(len(out), np.uint32)
    for t in range(0, -(-len(x) // columns), 8):
        if t & 31 == 0:
            sign_key = _sign_key(key, t)
            for i in range(len(out)):
                words[i] = _mix(U(first + i) ^ sign_key)
        done = 0
        while done < len(out):
            at = first + done
            a, b = _run(x, zeros, t, at, columns, key), _run(x, zeros, t + 1, at, columns, key)
            c, d = _run(x, zeros, t + 2, at, columns, key), _run(x, zeros, t + 3, at, columns, key)
            e, f = _run(x, zeros, t + 4, at, columns, key), _run(x, zeros, t + 5, at, columns, key)
            g, h = _run(x, zeros, t + 6, at, columns, key), _run(x, zeros, t + 7, at, columns, key)
            count = min(len(out) - done, len(a), len(b), len(c), len(d), len(e), len(f), len(g), len(h))
            for i in range(L(count)):
                w = words[L(done) + i]
                out[L(done) + i] += (
                    (_signed(a[i], w, t) + _signed(b[i], w, t + 1))
                    + (_signed(c[i], w, t + 2) + _signed(d[i], w, t + 3))
                    + (_signed(e[i], w, t + 4) + _signed(f[i], w, t + 5))
                    + (_signed(g[i], w, t + 6) + _signed(h[i], w, t + 7))
                )
            done += count


@_threaded
def accumulate(table: Array, x: Array, key: int, zeros: Array) -> None:
    """`zeros`, of BUCKETS values, stands in for what lies past the end of the vector."""
    rows, columns = table.shape
    for task in prange(rows * -(-columns // BUCKETS)):
        row, first = np.int64(task) % rows, np.int64(task) // rows * BUCKETS
        _sketch_tile(x, table[row, first : first + BUCKETS], first, columns, _row_key(key, row), zeros)


@_inline
def _add_cells(out: Array, to: int, cells: Array, bucket: int, sign_key: int, chunk: int, count: int) -> None:
    for i in range(L(max(count, 0))):
        out[L(to) + i] += _signed(cells[L(bucket) + i], _mix(U(L(bucket) + i) ^ sign_key), chunk)


@_serial
def _unsketch_tile(table: Array, out: Array, first: int, key: int) -> None:
    rows, columns = table.shape
    out[:] = 0
    done = 0
    while done < len(out):
        chunk, place = divmod(first + done, columns)
        width = min(len(out) - done, columns - place)
        for row in range(rows):
            row_key = _row_key(key, row)
            bucket, sign_key = (place + _offset(row_key, chunk, columns)) % columns, _sign_key(row_key, chunk)
            head = min(width, columns - bucket)
            _add_cells(out, done, table[row], bucket, sign_key, chunk, head)
            _add_cells(out, done + head, table[row], 0, sign_key, chunk, width - head)
        done += width
    for i in range(len(out)):
        out[i] /= np.float32(rows)


@_threaded
def unsketch(table: Array, out: Array, key: int) -> None:
    for task in prange(-(-len(out) // TILE)):
        first = np.int64(task) * TILE
        _unsketch_tile(table, out[first : first + TILE], first, key)


@_serial
def _medians(table: Array, key: int, chunks: Array, places: Array, out: Array, work: Array) -> None:
    """Up to BATCH medians. A sorting network runs down the rows, vectorised across the coordinates."""
    rows, columns = table.shape
    count = len(out)
    buckets, signs = np.empty(count, np.uint32), np.empty(count, np.float32)
    for row in range(rows):
        row_key, cells, values = _row_key(key, row), table[row], work[row]
        for i in range(count):
            bucket = places[i] + _offset(row_key, chunks[i], columns)
            buckets[i] = bucket - columns if bucket >= columns else bucket
            signs[i] = _signed(1.0, _mix(buckets[i] ^ _sign_key(row_key, chunks[i])), chunks[i])
        for i in range(count):  # a loop of loads alone, so that their cache misses overlap
            values[i] = signs[i] * cells[buckets[i]]
    for low in range(rows // 2 + 1):
        for high in range(low + 1, rows):
            a, b = work[low], work[high]
            for i in range(count):
                a[i], b[i] = min(a[i], b[i]), max(a[i], b[i])
    half = np.float32(0.5)
    for i in range(count):
        out[i] = work[rows // 2, i] if rows % 2 else half * work[rows // 2 - 1, i] + half * work[rows // 2, i]


@_threaded
def medians(table: Array, chunks: Array, places: Array, out: Array, key: int) -> None:
    for task in prange(-(-len(out) // BATCH)):
        start = np.int64(task) * BATCH
        stop, work = start + BATCH, np.empty((len(table), BATCH), table.dtype)
        _medians(table, key, chunks[start:stop], places[start:stop], out[start:stop], work)


@_inline
def _add_votes(votes: Array, to: int, large: Array, start: int, count: int) -> None:
    for i in range(L(count)):
        votes[L(to) + i] += large[L(start) + i]


@_serial
def _above_range(
    table: Array, large: Array, key: int, bar: float, start: int, stop: int, index: Array, value: Array
) -> int:
    """A median clears the bar only if half its cells do. Votes are bytes, so most coordinates cost little."""
    rows, columns = table.shape
    votes, passed = np.empty(TILE, large.dtype), np.empty(TILE, np.uint8)
    packed = passed.view(np.uint64)
    chunks, places = np.empty(TILE + BATCH, np.int64), np.empty(TILE + BATCH, np.int64)
    estimates, work = np.empty(BATCH, table.dtype), np.empty((rows, BATCH), table.dtype)
    needed = large.dtype.type((rows + 1) // 2)
    found = waiting = 0
    while start < stop:
        chunk, place = divmod(start, columns)
        width = min(TILE, stop - start, columns - place)
        padded = -(-width // 64) * 64
        for i in range(L(padded)):
            votes[i] = 0
        for row in range(rows):
            bucket = (place + _offset(_row_key(key, row), chunk, columns)) % columns
            head = min(width, columns - bucket)
            _add_votes(votes, 0, large, row * columns + bucket, head)
            _add_votes(votes, head, large, row * columns, width - head)
        for i in range(L(padded)):
            passed[i] = votes[i] >= needed
        for group in range(padded // 64):
            mask = L(0)
            for i in range(8):  # the product gathers eight 0/1 bytes into the top byte
                mask |= (packed[L(8 * group + i)] * L(0x0102040810204080)) >> L(56) << L(8 * i)
            while mask:
                chunks[L(waiting)], places[L(waiting)] = (
                    chunk,
                    place + 64 * group + np.int64(trailing_zeros(mask)),
                )
                waiting += 1
                mask &= mask - L(1)
        start += width
        if waiting >= BATCH or start == stop:
            for first in range(0, waiting, BATCH):
                count = min(BATCH, waiting - first)
                _medians(table, key, chunks[first:], places[first:], estimates[:count], work)
                for i in range(count):  # always write, and move on only past a keeper: no branch to miss
                    slot = L(min(found, len(index) - 1))
                    index[slot], value[slot] = chunks[first + i] * columns + places[first + i], estimates[i]
                    found += abs(estimates[i]) > bar
            waiting = 0
    return found


@_serial
def _mark_large(cells: Array, large: Array, bar: float) -> None:
    for i in range(len(cells)):
        large[i] = abs(cells[i]) > bar


@_threaded
def above(
    table: Array, large: Array, size: int, key: int, bar: float, index: Array, value: Array, found: Array
) -> None:
    """Each task scans its share of the coordinates into its row of `index` and `value`, and counts."""
    tasks, cells = len(found), table.ravel()
    for task in prange(tasks):
        start, stop = np.int64(task) * len(cells) // tasks, (np.int64(task) + 1) * len(cells) // tasks
        _mark_large(cells[start:stop], large[start:stop], bar)
    for task in prange(tasks):
        start, stop = np.int64(task) * size // tasks, (np.int64(task) + 1) * size // tasks
        found[task] = _above_range(table, large, key, bar, start, stop, index[task], value[task])


@_serial
def _axis_hash(size: int, columns: int, inner: int, key: int) -> tuple[Array, Array]:
    """Each chunk's offset, and each channel's sign repeated `inner` times."""
    row_key = _row_key(key, 0)
    offsets, signs = np.empty(-(-size // columns), np.int64), np.empty(size * inner, np.float32)
    for chunk in range(len(offsets)):
        offsets[chunk] = _offset(row_key, chunk, columns)
        for channel in range(chunk * columns, min(size, (chunk + 1) * columns)):
            word = _mix(U((channel + offsets[chunk]) % columns) ^ _sign_key(row_key, chunk))
            for i in range(inner):
                signs[channel * inner + i] = _signed(1.0, word, chunk)
    return offsets, signs


@_serial
def _fold_slabs(x: Array, y: Array, size: int, columns: int, inner: int, key: int) -> None:
    narrow = inner < NARROW
    offsets, signs = _axis_hash(size, columns, inner if narrow else 1, key)
    run, slab = columns * inner, size * inner
    twice = np.empty(2 * run if narrow else 0, y.dtype)  # rotated chunks land here without wrapping
    for outer in range(len(y) // run):
        source, target = L(outer * slab), L(outer * run)
        if narrow:
            for i in range(len(twice)):
                twice[i] = 0
            for chunk in range(len(offsets)):
                to, start = L(offsets[chunk] * inner), L(chunk * run)
                for i in range(L(min(run, slab - chunk * run))):
                    twice[to + i] += signs[start + i] * x[source + start + i]
            for i in range(L(run)):
                y[target + i] = twice[i] + twice[L(run) + i]
            continue
        for i in range(L(run)):
            y[target + i] = 0
        for channel in range(size):
            to = target + L((channel + offsets[channel // columns]) % columns * inner)
            start, sign = source + L(channel * inner), signs[channel]
            for i in range(L(inner)):
                y[to + i] += sign * x[start + i]


@_threaded
def fold(x: Array, y: Array, key: int, tasks: int) -> None:
    outer, size, inner = x.shape
    for task in prange(tasks):
        start, stop = np.int64(task) * outer // tasks, (np.int64(task) + 1) * outer // tasks
        _fold_slabs(x[start:stop].ravel(), y[start:stop].ravel(), size, y.shape[1], inner, key)


@_serial
def _unfold_lines(y: Array, x: Array, key: int, start: int, stop: int) -> None:
    size, columns = x.shape[1], y.shape[1]
    offsets, signs = _axis_hash(size, columns, 1, key)
    buckets = np.empty(size, np.uint64)
    for channel in range(size):
        buckets[channel] = (channel + offsets[channel // columns]) % columns
    outer, channel = divmod(start, size)
    for _ in range(stop - start):
        bucket, sign = buckets[channel], signs[channel]
        if x.shape[2] == 1:
            x[L(outer), L(channel), 0] = sign * y[L(outer), bucket, 0]
        else:
            for i in range(x.shape[2]):
                x[L(outer), L(channel), i] = sign * y[L(outer), bucket, i]
        outer, channel = (outer + 1, 0) if channel + 1 == size else (outer, channel + 1)


@_threaded
def unfold(y: Array, x: Array, key: int, tasks: int) -> None:
    lines = x.shape[0] * x.shape[1]
    for task in prange(tasks):
        _unfold_lines(y, x, key, np.int64(task) * lines // tasks, (np.int64(task) + 1) * lines // tasks)
