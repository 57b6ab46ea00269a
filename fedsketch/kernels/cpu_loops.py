"""The loops behind the CPU kernels, compiled by Numba and cached on disk.

Inner loops index flat arrays with unsigned integers. A signed index needs a check for negative
values, which stops LLVM from vectorising. All loops share one file because Numba's cache does not
notice a change to a function that is inlined from another file.
"""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, prange, types
from numba.core import cgutils
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from fedsketch.kernels.compiling import compiled
from fedsketch.kernels.hashing import GOLDEN, MIX32, MIX64

Array = Any  # Numba's types are not NumPy's
U: Any = np.uint32
L: Any = np.uint64
BUCKETS = 32768  # buckets summed together
STREAMS = 16  # chunks read together; it divides 32, so they share their sign words
AHEAD = 512  # bytes by which prefetching leads each stream
TILE = 4096  # coordinates estimated together
BATCH = 256  # medians sorted together
NARROW = 32  # below this many trailing values, a fold runs along whole chunks
LANES, LINES = 16, 4  # the buckets and the lines of a matrix that a fold by several rows sums together

# LLVM inlines far sooner than Numba does, and each wrapper that is left out need not be compiled.
_inline = njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_pasted = njit(inline="always")  # for those that take arrays, whose references a call would count
_serial, _threaded = compiled(), compiled(parallel=True)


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


@intrinsic(prefer_literal=True)
def _add_lanes(typing: Any, lanes: Any, out: Any, x: Any, runs: Any, count: Any, step: Any, at: Any, key: Any) -> Any:
    """Adds x[start + step], signed by its `bit`, to out[at] for the first `count` (start, bit) pairs in `runs`.

    It does so for `lanes` consecutive buckets at once, whose sums and sign words stay in registers. This is
    LLVM code because Numba neither vectorises an outer loop nor prefetches.
    """
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    n, width, i32, byte = lanes.literal_value, x.dtype.bitwidth, ir.IntType(32), ir.IntType(8).as_pointer()

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        out, x, runs = (context.make_array(signature.args[i])(context, b, args[i]).data for i in (1, 2, 3))
        count, step, at, key = args[4:]
        reals = ir.VectorType(context.get_value_type(signature.args[2].dtype), n)
        words, bits = ir.VectorType(i32, n), ir.VectorType(ir.IntType(width), n)
        hint = cgutils.get_or_insert_function(
            b.module, ir.FunctionType(ir.VoidType(), [byte, i32, i32, i32]), "llvm.prefetch.p0"
        )

        def prefetch(pointer: Any) -> None:  # a hint, so it is harmless past the end of an array
            for line in range(0, n * width // 8, 64):
                b.call(hint, [b.gep(b.bitcast(pointer, byte), [i32(AHEAD + line)]), i32(0), i32(3), i32(1)])

        def spread(value: Any, kind: Any) -> Any:
            one = b.insert_element(kind(None), b.trunc(value, kind.element), i32(0))
            return b.shuffle_vector(one, one, words(None))

        word = b.xor(b.add(spread(at, words), words(list(range(n)))), spread(key, words))
        for shift, factor in zip((16, 15), MIX32, strict=True):
            word = b.mul(b.xor(word, b.lshr(word, words(shift))), words(factor))
        word = b.xor(word, b.lshr(word, words(16)))
        word = b.zext(word, bits) if width > 32 else word
        total = cgutils.alloca_once_value(b, reals(None))
        with cgutils.for_range(b, count) as loop:
            start, bit = (b.load(b.gep(runs, [b.add(b.add(loop.index, loop.index), at.type(i))])) for i in (0, 1))
            source = b.gep(x, [b.add(start, step)])
            prefetch(source)
            value = b.load(b.bitcast(source, bits.as_pointer()), align=1)
            sign = b.and_(b.shl(word, spread(b.sub(bit.type(width - 1), bit), bits)), bits(1 << width - 1))
            b.store(b.fadd(b.load(total), b.bitcast(b.xor(value, sign), reals)), total)
        target = b.bitcast(b.gep(out, [at]), reals.as_pointer())
        prefetch(target)
        b.store(b.fadd(b.load(target, align=1), b.load(total)), target, align=1)

    return types.void(lanes, out, x, runs, types.int64, types.int64, types.int64, types.int64), generate


@_serial
def sketch_tile(x: Array, row: Array, first: int, last: int, key: int) -> None:
    """Adds to buckets `first` to `last` of one row. Several chunks stream past at once, which keeps memory busy."""
    columns, runs = len(row), np.empty((STREAMS, 2), np.int64)
    chunks = -(-len(x) // columns)
    for group in range(0, chunks, STREAMS):
        at, sign_key = first, _sign_key(key, group)
        while at < last:
            count, width = 0, last - at  # up to where a chunk wraps around or the vector ends
            for chunk in range(group, min(group + STREAMS, chunks)):
                place = at - _offset(key, chunk, columns)
                place += columns if place < 0 else 0
                start, width = chunk * columns + place, min(width, columns - place)
                if start < len(x):
                    runs[count, 0], runs[count, 1] = start, chunk & 31
                    count, width = count + 1, min(width, len(x) - start)
            for step in range(0, width - 15, 16):
                _add_lanes(16, row, x, runs, count, step, at + step, sign_key)
            for step in range(width & -16, width - 3, 4):
                _add_lanes(4, row, x, runs, count, step, at + step, sign_key)
            for step in range(width & -4, width):
                _add_lanes(1, row, x, runs, count, step, at + step, sign_key)
            at += width


@_threaded
def accumulate(table: Array, x: Array, key: int) -> None:
    rows, columns = table.shape
    for task in prange(rows * -(-columns // BUCKETS)):
        row, first = np.int64(task) % rows, np.int64(task) // rows * BUCKETS
        sketch_tile(x, table[row], first, min(first + BUCKETS, columns), _row_key(key, row))


@_pasted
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


@_pasted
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
def fold_slabs(x: Array, y: Array, size: int, columns: int, inner: int, key: int) -> None:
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
        fold_slabs(x[start:stop].ravel(), y[start:stop].ravel(), size, y.shape[1], inner, key)


@_serial
def unfold_lines(y: Array, x: Array, key: int, start: int, stop: int) -> None:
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
        unfold_lines(y, x, key, np.int64(task) * lines // tasks, (np.int64(task) + 1) * lines // tasks)


@intrinsic
def _sum_pieces(
    typing: Any, out: Any, to: Any, x: Any, size: Any, starts: Any, signs: Any, first: Any, last: Any
) -> Any:
    """out[line, to + i] = the sum over pieces p from `first` to `last` of signs[p, i] * x[line * size + starts[p] + i].

    It does so for LINES lines and LANES buckets i, whose sums stay in registers. A sign of zero adds zero, even to NaN.
    """

    def generate(context: Any, b: Any, signature: Any, args: Any) -> None:
        out, x, starts, signs = (context.make_array(signature.args[i])(context, b, args[i]) for i in (0, 2, 4, 5))
        to, size, first, last = (args[i] for i in (1, 3, 6, 7))
        reals, index = ir.VectorType(context.get_value_type(signature.args[2].dtype), LANES), to.type

        def lanes_at(array: Any, at: Any) -> Any:
            return b.bitcast(b.gep(array.data, [at]), reals.as_pointer())

        totals = [cgutils.alloca_once_value(b, reals(None)) for _ in range(LINES)]
        with cgutils.for_range(b, last, start=first) as loop:
            start = b.load(b.gep(starts.data, [loop.index]))
            sign = b.load(lanes_at(signs, b.mul(loop.index, index(LANES))), align=1)
            counts = b.fcmp_ordered("!=", sign, reals(None))
            for line, total in enumerate(totals):
                value = b.load(lanes_at(x, b.add(start, b.mul(size, index(line)))), align=1)
                b.store(b.select(counts, b.fadd(b.load(total), b.fmul(value, sign)), b.load(total)), total)
        width = b.extract_value(out.shape, 1)
        for line, total in enumerate(totals):
            b.store(b.load(total), lanes_at(out, b.add(to, b.mul(width, index(line)))), align=1)

    return types.void(out, types.int64, x, types.int64, starts, signs, types.int64, types.int64), generate


@_serial
def find_pieces(size: int, columns: int, keys: Array, ends: Array, starts: Array, signs: Array) -> None:
    """Lists the runs of channels that land on each LANES buckets of each row: one for a chunk, or two if it wraps.

    `signs` comes filled with zeros. Starts count from LANES before a line, as a run may begin in any lane.
    """
    count = group = 0
    for row in range(len(keys)):
        row_key = _row_key(keys[row], 0)
        for bucket in range(0, columns, LANES):
            for chunk in range(-(-size // columns)):
                place, length = bucket - _offset(row_key, chunk, columns), min(columns, size - chunk * columns)
                for first in range(place, length, columns):
                    low, high = max(0, -first), min(min(LANES, columns - bucket), length - first)
                    for lane in range(low, high):
                        signs[count, lane] = _signed(1.0, _mix(U(bucket + lane) ^ _sign_key(row_key, chunk)), chunk)
                    if low < high:
                        starts[count] = LANES + chunk * columns + first
                        count += 1
            group += 1
            ends[group] = count


@_serial
def fold_rows(
    x: Array, y: Array, ends: Array, starts: Array, signs: Array, lines: Array, sums: Array, first: int, last: int
) -> None:
    """Folds lines `first` to `last` of x into each y[row], and reads them once. `lines` and `sums` are scratch."""
    size, columns, groups = x.shape[1], y.shape[2], sums.shape[1] // LANES
    for at in range(first, last, LINES):
        count = min(LINES, last - at)
        for line in range(count):
            for i in range(L(size)):
                lines[L(LANES + line * size) + i] = x[L(at + line), i]
        for row in range(len(y)):
            for group in range(row * groups, (row + 1) * groups):
                _sum_pieces(sums, group % groups * LANES, lines, size, starts, signs, ends[group], ends[group + 1])
            for line in range(count):
                for i in range(L(columns)):
                    y[L(row), L(at + line), i] = sums[L(line), i]


@_threaded
def fold_rows_on_threads(
    x: Array, y: Array, ends: Array, starts: Array, signs: Array, lines: Array, sums: Array
) -> None:
    tasks = len(lines)
    for task in prange(tasks):
        first, last = np.int64(task) * len(x) // tasks, (np.int64(task) + 1) * len(x) // tasks
        fold_rows(x, y, ends, starts, signs, lines[task], sums[task], first, last)


@_serial
def locate(keys: Array, columns: int, buckets: Array, signs: Array) -> None:
    """Each channel's bucket and sign, in the row of each key."""
    for row in range(len(keys)):
        row_key = _row_key(keys[row], 0)
        for channel in range(buckets.shape[1]):
            chunk = channel // columns
            buckets[row, channel] = (channel + _offset(row_key, chunk, columns)) % columns
            signs[row, channel] = _signed(1.0, _mix(buckets[row, channel] ^ _sign_key(row_key, chunk)), chunk)


@_serial
def unfold_rows(
    y: Array, lines: Array, line_signs: Array, places: Array, place_signs: Array, wide: Array, x: Array
) -> None:
    """x[i, j] = the sum over the rows of y[row, lines[row, i], places[row, j]], with both signs. `wide` is scratch."""
    height, width = x.shape
    for row in range(len(y)):
        for line in range(y.shape[1]):
            for j in range(width):
                wide[row, line, j] = place_signs[row, j] * y[row, line, places[row, j]]
    for i in range(height):
        for j in range(width):
            x[i, j] = 0
        for row in range(len(y)):
            source, sign = lines[row, i], line_signs[row, i]
            for j in range(width):
                x[i, j] += sign * wide[row, source, j]
