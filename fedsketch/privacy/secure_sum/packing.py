"""Cells at exactly `bits` bits each: all their low 16 bits, then a plane for each higher bit."""

import numpy as np


def packed_size(cells: int, bits: int) -> int:
    return (cells * bits + 7) // 8


def pack(words: np.ndarray, bits: int) -> bytes:
    """The low `bits` bits of each uint32."""
    high = (words >> 16).astype(np.uint8)
    planes = high & (1 << np.arange(bits - 16, dtype=np.uint8))[:, None]
    return words.astype("<u2").tobytes() + np.packbits(planes, bitorder="little").tobytes()


def unpack(data: bytes, cells: int, bits: int) -> np.ndarray:
    planes = np.unpackbits(np.frombuffer(data, np.uint8)[2 * cells :], count=(bits - 16) * cells, bitorder="little")
    high = np.zeros(cells, np.uint8)
    for bit, plane in enumerate(planes.reshape(bits - 16, cells)):
        high |= plane * np.uint8(1 << bit)
    return high.astype(np.uint32) << 16 | np.frombuffer(data, "<u2", cells)
