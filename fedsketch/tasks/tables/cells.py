"""The cells of a column, and what each says as a number or a category, whatever the other cells say."""

import functools
import re
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedsketch.tasks.folders import key

MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "?", "-"])
LARGEST = 1e30
DOUBTFUL = r"^[+-]?[1-9]\d{0,2}[.,]\d{3}$"  # its mark may also separate thousands
_WITH_EXPONENT = r"^[+-]?(?:\d+\.?\d*|\.\d+)[eE][+-]?\d+$"
_GAPS = "'\u2019 \u00a0\u202f\u2009"
_MADE_OF_DIGITS = f"^[-+\u2212]?[0-9.,{_GAPS}]+(?:[eE][-+\u2212]?[0-9]+)?$"


def _pattern(mark: str, other: str) -> re.Pattern[str]:
    thousands = rf"[1-9]\d{{0,2}}(?P<gap>[{other}{_GAPS}])\d{{3}}(?:(?P=gap)\d{{3}})*"
    return re.compile(rf"[+-]?(?:(?:{thousands}|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?", re.ASCII)


_PATTERNS = {".": _pattern(".", ","), ",": _pattern(",", ".")}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that makes it a number."""
    cell, values = cell.replace("\u2212", "-"), {}
    for mark, pattern in _PATTERNS.items():
        if match := pattern.fullmatch(cell):
            values[mark] = float((cell.replace(match["gap"], "") if match["gap"] else cell).replace(mark, "."))
    return values


@functools.lru_cache(maxsize=2**14)
def category(cell: str) -> str:
    """Programs write the category 1 as 1.0 in a column that has gaps."""
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", key(cell))


def as_numpy(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return as_numpy(pc.match_substring_regex(texts, pattern))


def as_text(array: pa.Array) -> pa.Array:
    """Each value as text without surrounding space. A null is empty."""
    if not pa.types.is_string(array.type):
        try:
            array = array.cast(pa.string())
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):  # lists, and bytes that are no text
            values = (x.decode(errors="replace") if isinstance(x, bytes) else x for x in array.to_pylist())
            array = pa.array([None if x is None else str(x) for x in values], pa.string())
    return pc.utf8_trim_whitespace(array.fill_null("") if array.null_count else array)


class Cells:
    """Some rows of one column. Each distinct value is read once, and `[cells.codes]` spreads a result over the rows."""

    def __init__(self, array: pa.Array) -> None:
        self._stored_as_numbers = pa.types.is_integer(array.type) or pa.types.is_float64(array.type)
        if not (self._stored_as_numbers or pa.types.is_string(array.type)):
            array = as_text(array)
        encoded = array.dictionary_encode(null_encoding="encode")
        self._values, self.codes = encoded.dictionary, as_numpy(encoded.indices)

    @cached_property
    def texts(self) -> pa.Array:
        return as_text(self._values)

    def texts_at(self, chosen: np.ndarray) -> list[str]:
        """The distinct values that a mask chooses, as text."""
        return as_text(self._values.filter(chosen)).to_pylist() if chosen.any() else []

    def first(self, chosen: np.ndarray) -> tuple[int, str]:
        """The first row that has one of the chosen values, and its text."""
        row = int(chosen[self.codes].argmax())
        return row, as_text(self._values.slice(self.codes[row], 1))[0].as_py()

    def missing(self, among: np.ndarray) -> np.ndarray:
        """Which of the distinct values in a mask stand for no value."""
        found = among.copy()
        found[among] = [text.lower() in MISSING for text in self.texts_at(among)]
        return found

    @cached_property
    def numbers(self) -> dict[str, np.ndarray]:
        """`readings` for all the distinct values at once, with NaN where a mark gives none."""
        if self._stored_as_numbers:
            return dict.fromkeys(".,", as_numpy(self._values.cast(pa.float64(), safe=False)))
        plain, *values = _plain_numbers(self.texts)
        found = dict(zip(".,", values, strict=True))
        if len(others := np.flatnonzero(~plain)):
            others = others[matches(self.texts.take(others), _MADE_OF_DIGITS)]
            for place, text in zip(others, self.texts.take(others).to_pylist(), strict=True):
                for mark, value in readings(text).items():
                    found[mark][place] = value
        return found


def _plain_numbers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which texts are numbers with at most one mark, and their values under a decimal point and a decimal comma.

    Counting a text's digits settles most, and is several times faster than a regular expression.
    """
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int32)[texts.offset :][: len(texts) + 1].astype(np.intp)
    characters = np.append(np.frombuffer(data or b"", np.uint8)[: offsets[-1]], np.zeros(2, np.uint8))
    commas = None
    if (characters == ord(",")).any():
        commas, texts = as_numpy(pc.match_substring(texts, ",")), pc.replace_substring(texts, ",", ".")
    starts, lengths, place = offsets[:-1], np.diff(offsets), as_numpy(pc.find_substring(texts, "."))
    digits = np.add.reduceat(characters - ord("0") < 10, offsets, dtype=np.int32)[:-1] * (lengths > 0)
    signed = (characters[starts] == ord("-")) | (characters[starts] == ord("+"))
    plain = (digits > 0) & (digits == lengths - signed - (place >= 0))
    whole_digits = place - signed
    doubtful = plain & (place == lengths - 4) & (whole_digits >= 1) & (whole_digits <= 3)
    doubtful &= characters[starts + signed] != ord("0")
    if (rest := ~plain & (digits > 0)).any():
        plain[rest] = matches(texts.filter(rest), _WITH_EXPONENT)
    values = np.full(len(texts), np.nan)
    values[plain] = as_numpy((texts if plain.all() else texts.filter(plain)).cast(pa.float64()))
    otherwise = np.where(place < 0, values, np.nan)
    otherwise[doubtful] = np.rint(1000 * values[doubtful])
    if commas is None:
        return plain, values, otherwise
    return plain, np.where(commas, otherwise, values), np.where(commas, values, otherwise)
