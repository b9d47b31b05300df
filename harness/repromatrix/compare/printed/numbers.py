"""Judging printed numbers, each on its own and to the digits that it has.

`values` and `written` have two rows: our numbers, and the reference's.
"""

import math
import re
import statistics

import numpy as np

from repromatrix.compare.arrays import Precision
from repromatrix.compare.printed.text import Text, is_whole, last_digit
from repromatrix.store.series import Numbers

# The type behind a printed number is not known, and float32 is the usual one.
PRINTED = Precision(5e-6, 2.5e-7, 1e-21)


def judge_numbers(
    ours: Text, theirs: Text, slots: Numbers, tolerance: float, tolerates_whole_numbers: bool
) -> tuple[Numbers, Numbers, Numbers]:
    """Return, for each pair of slots, the gap, the relative error, and whether it is too large.

    What rounding explains has no relative error.
    """
    values = np.array([ours.values[slots[0]], theirs.values[slots[1]]])
    written = np.array([ours.slots[slots[0]], theirs.slots[slots[1]]])
    gaps, relative, are_other_ids = _errors(values, written)
    if not tolerance:
        return gaps, relative, gaps > 0
    relative[_is_around_zero(values, written)] = 0
    suspects = np.flatnonzero((relative > tolerance) & ~are_other_ids)
    is_rounding = _is_rounding(values[:, suspects], written[:, suspects], gaps[suspects])
    rest = suspects[~is_rounding]
    relative[suspects[is_rounding]] = 0
    relative[rest[_is_cancellation(theirs, slots[1, rest], gaps[rest])]] = 0
    past = relative > tolerance
    return gaps, relative, past if tolerates_whole_numbers else past | are_other_ids


def _errors(values: Numbers, written: Numbers) -> tuple[Numbers, Numbers, Numbers]:
    """Return the absolute and the relative errors, and where two whole numbers differ."""
    a, b = values
    with np.errstate(all="ignore"):
        is_same = (a == b) | (np.isnan(a) & np.isnan(b))
        gaps = np.where(is_same, 0, np.nan_to_num(np.abs(a - b), nan=math.inf, posinf=math.inf))
        are_whole = np.zeros(len(a), bool)
        for n in np.flatnonzero((values == np.floor(values)).all(axis=0)):
            # A float cannot tell long ids apart, but their digits are known to differ.
            differ = gaps[n] or abs(a[n]) > 2**53
            if differ and is_whole(written[0, n]) and is_whole(written[1, n]):
                are_whole[n], gaps[n] = True, max(gaps[n], 1)
        relative = gaps / np.where(b == 0, 1, np.abs(b))
    relative = np.nan_to_num(relative, nan=math.inf, posinf=math.inf)
    return gaps, np.where(gaps > 0, relative, 0), are_whole


def _is_around_zero(values: Numbers, written: Numbers) -> Numbers:
    """Mark what rounding leaves of a zero. Smaller numbers, and settings like 1e-8, are meant."""
    low, high = np.sort(np.abs(values), axis=0)
    is_alike = low >= np.maximum(PRINTED.noise_above, 1e-4 * high)
    found: Numbers = (high < PRINTED.noise_below) & ((low == 0) | is_alike)
    for n in np.flatnonzero(found):
        found[n] = not _are_settings(*written[:, n])
    return found


def _is_rounding(values: Numbers, written: Numbers, gaps: Numbers) -> Numbers:
    """Whether one value could have been printed as both. 0.5 and 0.6 say too little for that."""
    found = np.zeros(len(gaps), bool)
    with np.errstate(all="ignore"):
        # Reading digits is slow, so first see whether either value is round enough for its gap.
        in_units = values / 10 ** np.ceil(np.log10(0.999 * gaps))
        is_round = (np.abs(in_units - np.round(in_units)) < 1e-3).any(axis=0)
    for n in np.flatnonzero(is_round):
        mine, other = written[:, n]
        units = last_digit(mine), last_digit(other)
        is_count = is_whole(mine.rstrip(".")) or is_whole(other.rstrip("."))
        if 2 * gaps[n] <= sum(units) * 1.001 and not is_count:
            is_precise = abs(values[0, n]) >= 99.5 * max(units) or max(units) < 1.1e-4
            found[n] = is_precise and not _are_settings(mine, other)
    return found


def _is_cancellation(text: Text, slots: Numbers, gaps: Numbers) -> Numbers:
    """A small element of a computed array carries the rounding error of its usual ones."""
    found = np.zeros(len(slots), bool)
    if not any("[" in wording for wording in set(text.wordings)):
        return found
    # However large the others are, they excuse no more than this.
    is_small = gaps <= np.maximum(1e-3 * np.abs(text.values[slots]), 5e-5)
    medians: dict[int, float] = {}  # by line
    for position in np.flatnonzero(is_small):
        line = text.line_of(slots[position])
        if line not in medians:
            row = text.slots_of(line) if "[" in text.wordings[line] else range(0)
            sizes = [abs(text.values[slot]) for slot in row if "." in text.slots[slot]]
            medians[line] = statistics.median_low(sizes or [0])
        found[position] = gaps[position] <= PRINTED.tolerance * medians[line]
    return found


def _are_settings(*numbers: str) -> bool:
    """Whether each has one significant digit, as 1e-8 and 0.002 do."""
    for number in numbers:
        mantissa = number.lower().partition("e")[0]
        if len(re.sub(r"\D", "", mantissa).strip("0")) != 1:
            return False
    return True
