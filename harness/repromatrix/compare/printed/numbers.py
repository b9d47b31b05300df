"""Judging printed numbers, each on its own and to the digits that it has."""

import math
import re
from typing import NamedTuple

import numpy as np

from repromatrix.compare.arrays import Precision
from repromatrix.compare.printed.text import Text, is_whole, last_digit
from repromatrix.store.records import Numbers

# The type behind a printed number is not known, and float32 is the usual one.
PRINTED = Precision(5e-6, 2.5e-7, 1e-21)


class Side(NamedTuple):
    """Holds some of a text's numbers."""

    written: Numbers
    values: Numbers

    @classmethod
    def of(cls, text: Text, slots: Numbers) -> "Side":
        return cls(text.slots[slots], text.values[slots])

    def only(self, positions: Numbers) -> "Side":
        return Side(self.written[positions], self.values[positions])


class Errors(NamedTuple):
    """Holds an entry for each pair of numbers. What rounding explains has no relative error."""

    gaps: Numbers
    relative: Numbers
    past: Numbers


def judge_numbers(
    ours: Side, reference: Text, slots: Numbers, tolerance: float, tolerates_whole_numbers: bool
) -> Errors:
    """Compare our numbers with those in these slots of the reference."""
    theirs = Side.of(reference, slots)
    gaps, relative, are_other_ids = _errors(ours, theirs)
    if not tolerance:
        return Errors(gaps, relative, gaps > 0)
    must_be_equal = are_other_ids & (not tolerates_whole_numbers)
    relative[_is_around_zero(ours, theirs)] = 0
    suspects = np.flatnonzero((relative > tolerance) & ~are_other_ids)
    relative[suspects[_is_rounding(ours.only(suspects), theirs.only(suspects))]] = 0
    suspects = np.flatnonzero((relative > tolerance) & ~are_other_ids)
    relative[suspects[_is_cancellation(reference, slots[suspects], gaps[suspects])]] = 0
    return Errors(gaps, relative, (relative > tolerance) | must_be_equal)


def _errors(ours: Side, theirs: Side) -> tuple[Numbers, Numbers, Numbers]:
    """Return the absolute and the relative errors, and where two whole numbers differ."""
    a, b = ours.values, theirs.values
    with np.errstate(all="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = np.where(is_same, 0, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf))
        are_whole = np.zeros(len(a), bool)
        for n in np.flatnonzero((a == np.floor(a)) & (b == np.floor(b))):
            # A float cannot tell long ids apart, but their digits are known to differ.
            differ = gaps[n] or abs(a[n]) > 2**53
            if differ and is_whole(ours.written[n]) and is_whole(theirs.written[n]):
                are_whole[n], gaps[n] = True, max(gaps[n], 1)
        relative = gaps / np.where(b == 0, 1, np.abs(b))
    relative = np.nan_to_num(relative, nan=math.inf, posinf=math.inf)
    return gaps, np.where(gaps > 0, relative, 0), are_whole


def _is_around_zero(ours: Side, theirs: Side) -> Numbers:
    """Mark what rounding leaves of a zero. Smaller numbers, and settings like 1e-8, are meant."""
    low, high = np.sort(np.abs([ours.values, theirs.values]), axis=0)
    is_alike = low >= np.maximum(PRINTED.noise_above, 1e-4 * high)
    found: Numbers = (high < PRINTED.noise_below) & ((low == 0) | is_alike)
    for n in np.flatnonzero(found):
        found[n] = not (_digits(ours.written[n]) == _digits(theirs.written[n]) == 1)
    return found


def _is_rounding(ours: Side, theirs: Side) -> Numbers:
    """Whether one value could have been printed as both. 0.5 and 0.6 say too little for that."""
    found = np.zeros(len(ours.values), bool)
    with np.errstate(all="ignore"):
        # Reading digits is slow, so first see whether either value is round enough for its gap.
        gaps = np.abs(ours.values - theirs.values)
        in_units = np.array([ours.values, theirs.values]) / 10 ** np.ceil(np.log10(0.999 * gaps))
        is_round = (np.abs(in_units - np.round(in_units)) < 1e-3).any(axis=0)
    for n in np.flatnonzero(is_round).tolist():
        mine, other = ours.written[n], theirs.written[n]
        units = last_digit(mine), last_digit(other)
        is_count = is_whole(mine.rstrip(".")) or is_whole(other.rstrip("."))
        if 2 * gaps[n] <= sum(units) * 1.001 and not is_count:
            is_setting = _digits(mine) == _digits(other) == 1
            is_precise = abs(ours.values[n]) >= 99.5 * max(units) or max(units) < 1.1e-4
            found[n] = is_precise and not is_setting
    return found


def _is_cancellation(text: Text, slots: Numbers, gaps: Numbers) -> Numbers:
    """A small element of a computed array carries the rounding error of its usual ones."""
    found = np.zeros(len(slots), bool)
    if not any("[" in wording for wording in set(text.wordings)):
        return found
    # However large the others are, they excuse no more than this.
    is_small = gaps <= np.maximum(1e-3 * np.abs(text.values[slots]), 5e-5)
    usual: dict[int, float] = {}
    for position in np.flatnonzero(is_small):
        line = text.line_of(slots[position])
        if line not in usual:
            row = text.slots_of(line) if "[" in text.wordings[line] else range(0)
            sizes = sorted(abs(text.values[n]) for n in row if "." in text.slots[n])
            usual[line] = sizes[(len(sizes) - 1) // 2] if sizes else 0
        found[position] = gaps[position] <= PRINTED.tolerance * usual[line]
    return found


def _digits(number: str) -> int:
    """Count the digits between the first and the last that are not zero."""
    return len(re.sub(r"\D", "", number.lower().partition("e")[0]).strip("0"))
