"""Guesses what hashed categories are called. Only public texts are tried, so a name reveals no more than its code."""

import functools
import string
from collections import defaultdict
from collections.abc import Iterable, Sequence

import scipy  # its parts load at their first use

from fedsketch.tasks.tables import raw
from fedsketch.tasks.tables.additive import grid

NOTE = (
    "Categories leave a site only as short hashes. A name in quotation marks is a guess: a public text with the same "
    "hash, which may match by chance. The unnamed ones are numbered, the most frequent first."
)
_WORDS = """
yes, no, true, false, none, other, others, unknown, not known, not available, not applicable, missing, declined, male,
female, man, woman, men, women, positive, negative, pos, neg, normal, norm, abnormal, low, medium, high, mild, moderate,
severe, present, absent, left, right, both, up, down, flat, steady, stable, good, fair, poor, bad, small, large, never,
former, current, always, sometimes, often, daily, weekly, monthly, smoker, non-smoker, alive, dead, active, inactive,
single, married, never-married, divorced, separated, widowed, husband, wife, child, adult, unmarried, white, black,
asian, hispanic, caucasian, african american, africanamerican, mixed, urban, rural, north, south, east, west, private,
public, medicare, medicaid, emergency, urgent, elective, inpatient, outpatient, home, icu, surgery, cardiology,
oncology, placebo, control, treatment, employed, unemployed, retired, student, primary, secondary, bachelors, masters,
doctorate, ii, iii, iv, ab, a+, a-, b+, b-, ab+, ab-, o+, o-, ja, nein, oui, non, si
"""
_CODES = 1000  # whole numbers that are tried, in a column that was declared categorical
_CHANCE = 0.03  # the most with which a column gets names although none of them is right

Guesses = dict[int, list[str]]


def _by_code(texts: Sequence[str]) -> Guesses:
    found = defaultdict[int, dict[int, str]](dict)
    for text, hash in zip(texts, raw.hashes_of(texts), strict=True):
        if hash:
            found[hash % grid.CODES].setdefault(hash, text)  # one spelling of each
    return {code: list(spellings.values()) for code, spellings in found.items()}


@functools.cache
def _usual(with_numbers: bool) -> list[Guesses]:
    ages = [f"[{low}-{low + 10})" for low in range(0, 100, 10)]
    ages += [f"{low}-{low + step - 1}" for step in (5, 10) for low in range(0, 100, step)]
    words = [*(word.strip() for word in _WORDS.split(",")), *string.ascii_lowercase, *ages]
    return [*([_by_code(list(map(str, range(-1, _CODES))))] if with_numbers else []), _by_code(words)]


def names_of(codes: Sequence[int], declared: bool, public: Iterable[str] = ()) -> list[str]:
    """For one column's codes, the most frequent first. `public` are texts that it is known to hold.

    A list of texts is used only if more of them match than chance would explain.
    """
    texts, named = sorted(public), dict[int, list[str]]()
    for guesses in (*([_by_code(texts)] if texts else []), *_usual(declared)):
        left = [code for code in codes if code not in named]
        matches = {code: guesses[code] for code in left if code in guesses}
        if matches and scipy.special.bdtrc(len(matches) - 1, len(left), len(guesses) / grid.CODES) < _CHANCE:
            named |= matches
    return [
        " or ".join(f"\u201c{text}\u201d" for text in named[code]) if code in named else f"unnamed #{rank}"
        for rank, code in enumerate(codes, 1)
    ]
