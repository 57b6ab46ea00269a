"""Cuts a text into passages at places that its content chooses, so that an edit moves only the cuts near it."""

import itertools
import re

import numpy as np
from scipy.ndimage import maximum_filter1d, minimum_filter1d

CONTEXT = 16  # characters before a place that decide its rank
_PARAGRAPH_END = re.compile(r"\n(?:[ \t]*\n)+")
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_HASH_BITS = 48


def passages(text: str, longest: int) -> list[str]:
    """The paragraphs, with any of more than `longest` characters in pieces. Joined, they give the text again."""
    ends = [match.end() for match in _PARAGRAPH_END.finditer(text)]
    paragraphs = _cut(text, ends)
    return [piece for x in paragraphs for piece in (_cut(x, _places(x, longest)) if len(x) > longest else [x])]


def _cut(text: str, places: list[int]) -> list[str]:
    return [text[start:end] for start, end in itertools.pairwise([0, *places, len(text)]) if start < end]


def _ranks(text: str) -> np.ndarray:
    """For the place after each character but the last: line ends rank above spaces, and those above the rest.

    Among places of one kind, a hash of the characters before them decides.
    """
    codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4").astype(np.uint64)
    hashes = np.zeros_like(codes)
    for back in range(min(CONTEXT, len(codes))):
        hashes[back:] = (hashes[back:] + codes[: len(codes) - back]) * _MIXER
    kinds = np.where(codes[:-1] == ord("\n"), 2, codes[1:] == ord(" "))
    return (kinds << _HASH_BITS) + (hashes[:-1] >> np.uint64(64 - _HASH_BITS)).astype(np.int64)


def _places(text: str, longest: int) -> list[int]:
    """Of each run of `longest` places, that of the highest rank (winnowing: Schleimer, Wilkerson and Aiken, 2003)."""
    ranks, beyond = _ranks(text), 4 << _HASH_BITS  # a run that reaches past the text chooses none
    best = maximum_filter1d(ranks, longest, mode="constant", cval=beyond)
    chosen = minimum_filter1d(best, longest, mode="constant", cval=beyond, origin=longest % 2 - 1) == ranks
    return (np.flatnonzero(chosen) + 1).tolist()
