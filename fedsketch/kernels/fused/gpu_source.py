"""The clipper's Triton kernels. `gpu.py` launches them, and `reference.py` says what they compute."""

# Triton reads annotations itself: an argument is a pointer or an integer unless it is marked constexpr.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN201, ANN202

import triton
import triton.language as tl

from fedsketch.kernels.hashing import MIX32

_MIX_A, _MIX_B = tl.constexpr(MIX32[0]), tl.constexpr(MIX32[1])
_KEYS = ["low", "high"]  # the halves of a row's key; they change every round and must not cause a compilation


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full((), _MIX_A, tl.uint32)
    x = (x ^ (x >> 15)) * tl.full((), _MIX_B, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _offset(chunk, columns, low):
    return ((_mix(chunk.to(tl.uint32) + low.to(tl.uint32)).to(tl.int64) * columns) >> 32).to(tl.int32)


@triton.jit
def _sign(chunk, bucket, high):
    word = _mix(bucket.to(tl.uint32) ^ _mix((chunk >> 5).to(tl.uint32) + high.to(tl.uint32)))
    return 1.0 - 2.0 * ((word >> (chunk & 31).to(tl.uint32)) & 1).to(tl.float32)


@triton.jit(do_not_specialize=_KEYS)
def products(
    left, right, position_offsets, column_offsets, out, squares,
    positions, channels, height, width, groups,
    left_row, left_channel, left_position, right_row, right_group, right_position, right_column, low, high,
    CHUNKS: tl.constexpr, WINDOWS: tl.constexpr, PRECISION: tl.constexpr,
    P: tl.constexpr, Q: tl.constexpr, T: tl.constexpr,
):  # fmt: skip
    """One P x Q tile of one row's table: fold `left`, multiply on tensor cores, and square.

    CHUNKS is 0 where nothing is folded. With WINDOWS, `right` is a padded image that is read through
    two small tables of offsets, so no unfolded copy exists.
    """
    across = tl.cdiv(width, Q)
    tiles = tl.cdiv(height, P) * across
    line, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    row, group = line // groups, line % groups
    p, q = tile // across * P + tl.arange(0, P), tile % across * Q + tl.arange(0, Q)
    left += row * left_row + group * channels * left_channel
    right += row * right_row + group * right_group
    columns = tl.load(column_offsets + q, q < width, 0) if WINDOWS else q.to(tl.int64) * right_column
    table = tl.zeros((P, Q), tl.float32)
    for first in range(0, positions, T):
        t = first + tl.arange(0, T)
        inside = (p < height)[:, None] & (t < positions)[None, :]
        along = t.to(tl.int64)[None, :] * left_position
        if CHUNKS == 0:
            g = tl.load(left + p.to(tl.int64)[:, None] * left_channel + along, inside, 0.0).to(tl.float32)
        else:
            g = tl.zeros((P, T), tl.float32)
            for index in range(CHUNKS):
                chunk = tl.zeros((), tl.int32) + index
                place = p - _offset(chunk, height, low)
                channel = (chunk * height + tl.where(place < 0, place + height, place)).to(tl.int64)[:, None]
                values = tl.load(left + channel * left_channel + along, inside & (channel < channels), 0.0)
                g += values.to(tl.float32) * _sign(chunk, p, high)[:, None]
        starts = tl.load(position_offsets + t, t < positions, 0) if WINDOWS else t.to(tl.int64) * right_position
        a = tl.load(right + starts[:, None] + columns[None, :], (t < positions)[:, None] & (q < width)[None, :], 0.0)
        table = tl.dot(g, a.to(tl.float32), table, input_precision=PRECISION)
    inside = (p < height)[:, None] & (q < width)[None, :]
    tl.store(out + (line * height + p[:, None]) * width + q[None, :], table, inside)
    tl.store(squares + tl.program_id(0), tl.sum(table * table))


@triton.jit
def affine_gradients(
    x, gradient, mean, rstd, scale, shift, positions, channels, group_size,
    x_row, x_position, x_channel, g_row, g_position, g_channel,
    BY_POSITION: tl.constexpr, T: tl.constexpr, C: tl.constexpr,
):  # fmt: skip
    """C channels of one row, in one pass over the input and its gradient."""
    tiles = tl.cdiv(channels, C)
    row, c = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * C + tl.arange(0, C)
    weighted, plain = tl.zeros((T, C), tl.float32), tl.zeros((T, C), tl.float32)
    for first in range(0, positions, T):
        t = first + tl.arange(0, T)
        inside = (t < positions)[:, None] & (c < channels)[None, :]
        if BY_POSITION:
            at, known = row * positions + t[:, None], (t < positions)[:, None]
        else:
            at, known = (row * channels + c[None, :]) // group_size, (c < channels)[None, :]
        down, along = t.to(tl.int64)[:, None], c.to(tl.int64)[None, :]
        values = tl.load(x + row * x_row + down * x_position + along * x_channel, inside, 0.0).to(tl.float32)
        g = tl.load(gradient + row * g_row + down * g_position + along * g_channel, inside, 0.0).to(tl.float32)
        centre, spread = tl.load(mean + at, known, 0.0).to(tl.float32), tl.load(rstd + at, known, 0.0).to(tl.float32)
        weighted += (values - centre) * spread * g
        plain += g
    tl.store(scale + row * channels + c, tl.sum(weighted, 0), c < channels)
    tl.store(shift + row * channels + c, tl.sum(plain, 0), c < channels)


@triton.jit(do_not_specialize=_KEYS)
def scatter_rows(ids, rows, out, tokens, positions, height, width, low, high,
                 HASHED: tl.constexpr, T: tl.constexpr, Q: tl.constexpr):  # fmt: skip
    """T tokens' rows, hashed and added to their examples' tables."""
    token = tl.program_id(0).to(tl.int64) * T + tl.arange(0, T)
    q = tl.program_id(1) * Q + tl.arange(0, Q)
    inside = (token < tokens)[:, None] & (q < width)[None, :]
    line = tl.load(ids + token, token < tokens, 0)
    values = tl.load(rows + token[:, None] * width + q[None, :], inside, 0.0).to(tl.float32)
    if HASHED:
        chunk = line // height
        line = (line + _offset(chunk, height, low)) % height
        values *= _sign(chunk, line, high)[:, None]
    tl.atomic_add(
        out + (token // positions * height + line)[:, None] * width + q[None, :], values, inside, sem="relaxed"
    )


@triton.jit
def add_scaled(total, values, scale, rows, cells, row_stride, N: tl.constexpr, C: tl.constexpr):
    """C cells of the total. A row whose scale is zero is never read, so its NaNs stay out."""
    c = tl.program_id(0).to(tl.int64) * C + tl.arange(0, C)
    sums = tl.zeros((N, C), tl.float32)
    for first in range(0, rows, N):
        n = (first + tl.arange(0, N)).to(tl.int64)
        weight = tl.load(scale + n, n < rows, 0.0)[:, None]
        sums += weight * tl.load(
            values + n[:, None] * row_stride + c[None, :], (weight != 0) & (c < cells)[None, :], 0.0
        )
    tl.store(total + c, tl.load(total + c, c < cells, 0.0) + tl.sum(sums, 0), c < cells)
