"""Comparing two printed texts line by line, and naming what differs beyond their noise."""

import itertools
import math
import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from more_itertools import ilen, longest_common_prefix, roundrobin

from repromatrix.compare.arrays import PRECISION, WOBBLE_FACTOR
from repromatrix.compare.printed.noise import PrintedRuns, TextNoise, printed_text
from repromatrix.compare.printed.pairing import Rewording, pair, shuffled_lines
from repromatrix.compare.printed.parse import (
    SLOT,
    WARNING,
    WORD,
    Text,
    is_marked,
    is_name,
    is_whole,
    last_digit,
    unmarked,
)
from repromatrix.disk.files import digest
from repromatrix.model import STREAMS, Extent, LineDifference
from repromatrix.store.records import Records
from repromatrix.store.series import Header, Numbers, group_positions

# The type behind a printed number is not known, and float32 is the usual one.
PRINTED = PRECISION["float32"]

_MOST_LINES = 3
_MOST_NAMES = 20
_MOST_INSPECTED = 2000  # numbers, for whether their difference may be chance
_SHOWN = 160  # characters of a line
_NAN_RESULT = re.compile(
    r"(?i:loss|(?<![a-z])(?:acc(?:uracy)?|r?mse|mae|nll|elbo|ppl|perplexity))(?:[_/]\w{1,20})?"
    r"""['"]?(?:[ :=]{1,20}(?:tensor\()?-?nan|[:=] ?NaN)\b"""
)

_Lines = tuple[int | None, int | None]  # ours and theirs; a line that one side lacks is None


@dataclass
class TextError:
    """Says how far a text is from the reference's. What has no size makes the error infinite."""

    rel_l2: float = 0
    max_abs: float = 0
    differs: bool = False
    lines: list[LineDifference] = field(default_factory=list)  # the first that are past tolerance
    past: dict[str, Extent] = field(default_factory=dict)  # by the words before each value
    ignored: Counter[str] = field(default_factory=Counter)
    wobble: float = 0  # the largest relative one, of the numbers that it excused
    is_close: bool = False  # a difference is so small, or of such a kind, that it may be chance
    nan_line: str | None = None  # has a NaN where the reference has a number


def compare_printed(
    cell: Records,
    reference: Records,
    header: Header,
    tolerance: float,
    tolerates_whole_numbers: bool,
    ignore: Sequence[str],
) -> TextError:
    """Compare the cell's and the reference's text of this name. One that is missing is empty."""
    if printed_text(cell, header) == printed_text(reference, header):
        return TextError()
    # In a table or in JSON, `ignore` matches the column or the key, and not the lines.
    if key := header.name.removeprefix(header.root).removeprefix(":"):
        if any(re.search(pattern, key) for pattern in ignore):
            return TextError(ignored=Counter(["what `ignore` matches"]))
        ignore = ()
    ours, theirs = PrintedRuns(cell, header, ignore), PrintedRuns(reference, header, ignore)
    keys = ours.racing_lines() | theirs.racing_lines()
    if header.is_numbers_only:
        keys = shuffled_lines(ours.text, theirs.text) | keys
    comparison = _Comparison(ours.noise(keys), theirs.noise(keys), header)
    excuse_wobble = cell.controls.excuse_wobble and reference.controls.excuse_wobble
    error = comparison.run(tolerance, tolerates_whole_numbers, excuse_wobble)
    error.ignored.update(ours.dropped or theirs.dropped)
    return error


def compare_exactly(ours: str, theirs: str) -> TextError:
    error = TextError(differs=ours != theirs)
    lines = itertools.zip_longest(ours.split("\n"), theirs.split("\n"))
    for number, (mine, other) in enumerate(lines, start=1):
        if mine != other and len(error.lines) < _MOST_LINES:
            error.rel_l2 = error.max_abs = math.inf
            error.lines.append(_excerpt(number, mine, other))
    return error


def logged_nan(records: Records, ignore: Sequence[str]) -> str | None:
    """Quote a line that gives NaN for a loss or a score. In a table, NaN may only mean `none`."""
    for label in STREAMS:
        if label not in records.series:
            continue
        header = records.series[label].header()
        printed = printed_text(records, header)
        if "nan" in printed.lower() and _NAN_RESULT.search(printed):  # reading it all is slow
            for line in PrintedRuns(records, header, ignore).text.lines:
                shown = unmarked(line)
                if found := _NAN_RESULT.search(shown):
                    return shown[max(found.end() - _SHOWN, 0) : found.end() + 60].strip()
    return None


class _Comparison:
    """Compares two texts once. What is noise on either side is noise."""

    def __init__(self, ours: TextNoise, theirs: TextNoise, header: Header) -> None:
        self._noises, self._ours, self._theirs = (ours, theirs), ours.text, theirs.text
        self._compares_words = not header.is_numbers_only
        # Libraries write here too, and add or drop notices between releases.
        self._is_log = header.is_numbers_only and header.name == "stderr"
        self._varying = ours.varying | theirs.varying
        self._pairing = pair(ours.text, theirs.text, ours.periodic | theirs.periodic, self._varying)
        our_slots, their_slots = self._pairing.slots
        self._left_out = ours.left_out.copy()  # our slots that either side knows to be noise
        self._left_out[our_slots] |= theirs.left_out[their_slots]
        self._unrelated: set[int] = set()  # our lines that only stand where another one does
        self._found: dict[_Lines, int | None] = {}  # what differs, with our slot if that is it
        self._error = TextError()

    def run(self, tolerance: float, tolerates_whole: bool, excuse_wobble: bool) -> TextError:
        self._compare_lines()
        self._compare_wordings()
        slots = self._unequal_slots()
        is_code = self._ours.is_code[slots[0]] | self._theirs.is_code[slots[1]]
        for a, b in slots[:, is_code].T.tolist():
            self._compare_codes(a, b)
        self._compare_numbers(slots[:, ~is_code], tolerance, tolerates_whole, excuse_wobble)

        for lines in sorted(self._found, key=_place)[:_MOST_LINES]:
            self._error.lines.append(self._shown(lines))
        return self._error

    def _compare_lines(self) -> None:
        only_ours, only_theirs = map(list, self._pairing.unpaired)
        if self._is_log:
            for (a, b), _ in self._pairing.rewordings:
                words = set(WORD.findall(self._ours.wordings[a]))
                is_unrelated = words.isdisjoint(WORD.findall(self._theirs.wordings[b]))
                if is_unrelated and a not in self._unrelated:
                    self._unrelated.add(a)
                    only_ours.append(a)
                    only_theirs.append(b)
        self._compare_lone_lines(only_ours, *self._noises)
        self._compare_lone_lines(only_theirs, *reversed(self._noises))
        if self._compares_words and not self._varying:
            for (_, before), (a, b) in itertools.pairwise(self._pairing.lines):
                if b < before:  # the lines are in another order
                    self._add_unsized((a, min(a, len(self._theirs.lines) - 1)))
                    self._error.is_close = True
                    break

    def _compare_lone_lines(self, lines: list[int], side: TextNoise, other: TextNoise) -> None:
        if not lines:
            return
        their_wordings, their_lines = set(other.text.wordings), set(other.text.lines)
        for line in lines:
            if side.text.wordings[line] in self._varying:
                self._error.ignored["lines whose number varies from run to run"] += 1
            elif self._is_notice(side, line, their_wordings, their_lines):
                self._error.ignored["notices that only one cell gives"] += 1
            else:
                self._add_unsized((line, None) if side is self._noises[0] else (None, line))

    def _is_notice(
        self, side: TextNoise, line: int, their_wordings: set[str], their_lines: set[str]
    ) -> bool:
        """Whether a line that only one side prints is a library's notice, and not a result.

        One more step of a series is a result, and so is a figure that the cell fails to log.
        """
        text = side.text
        if self._compares_words:
            return False
        if WARNING.search(text.lines[line]) or not text.has_number(line):
            return True
        if not self._is_log:
            return False
        if text.wordings[line] in their_wordings:
            return text.lines[line] in their_lines
        if side is self._noises[0]:
            return True
        for slot in text.slots_of(line):
            if not (text.is_code[slot] or side.left_out[slot] or is_whole(text.slots[slot])):
                return False
        return True

    def _compare_wordings(self) -> None:
        for rewording in self._pairing.rewordings:
            a, b = rewording.lines
            same_count = len(self._ours.slots_of(a)) == len(self._theirs.slots_of(b))
            if a in self._unrelated or (same_count and not self._compares_words):
                continue
            if self._is_noise(rewording, 0, 1) or self._is_noise(rewording, 1, 0):
                self._error.ignored["words that vary from run to run"] += 1
            elif self._compares_words or self._has_numbers(rewording):
                self._add_unsized(rewording.lines)

    def _is_noise(self, rewording: Rewording, side: int, other: int) -> bool:
        """Whether this side has only noise there. A timing may also grow, from `3s` to `1m 3s`."""
        noisy = self._noises[side].noisy_tokens(rewording.lines[side])
        if words := self._words_and_values(rewording, side):
            return noisy.issuperset(words)
        span = rewording.tokens[side]
        is_beside_noise = not noisy.isdisjoint(range(span.start - 2, span.stop + 2))
        return is_beside_noise and len(self._words_and_values(rewording, other)) <= 4

    def _words_and_values(self, rewording: Rewording, side: int) -> list[int]:
        tokens = self._noises[side].text.tokens(rewording.lines[side])
        return [n for n in rewording.tokens[side] if tokens[n] == SLOT or tokens[n][0].isalnum()]

    def _has_numbers(self, rewording: Rewording) -> bool:
        for text, line, span in zip((self._ours, self._theirs), *rewording, strict=True):
            for position, slot in text.slots_by_token(line).items():
                if position in span and not text.is_code[slot]:
                    return True
        return False

    def _unequal_slots(self) -> Numbers:
        """Return the pairs of slots that are written differently, but for those that are noise."""
        ours, theirs = self._pairing.slots
        unequal = self._ours.slots[ours] != self._theirs.slots[theirs]
        unequal &= ~np.isin(self._ours.lines_of(ours), list(self._unrelated))
        self._note_ignored(ours[unequal & self._left_out[ours]])
        return self._pairing.slots[:, unequal & ~self._left_out[ours]]

    def _note_ignored(self, slots: Numbers) -> None:
        for group in group_positions(self._ours.series[slots])[:_MOST_NAMES]:
            slot = slots[group[0]]
            kind = "times and ids" if self._ours.is_code[slot] else "timings"
            label = self._label_of(slot).rstrip("# ").rpartition("#")[2].strip()
            self._error.ignored[f"{kind} after '{label}'" if label else kind] += len(group)

    def _compare_codes(self, a: int, b: int) -> None:
        mine, other = self._ours.slots[a], self._theirs.slots[b]
        if is_marked(mine) and is_marked(other):
            self._error.ignored["the cell's own versions, paths and process ids"] += 1
        elif unmarked(mine) != unmarked(other):
            are_codes = self._ours.is_code[a] and self._theirs.is_code[b]
            if self._compares_words or not (are_codes and (is_name(mine) or is_name(other))):
                self._error.is_close = True  # a clock in native code may not have ticked yet
                self._add_unsized((self._ours.line_of(a), self._theirs.line_of(b)), a)

    def _compare_numbers(
        self, slots: Numbers, tolerance: float, tolerates_whole: bool, excuse_wobble: bool
    ) -> None:
        error = self._error
        gaps, relative, past = _judge_numbers(
            self._ours, self._theirs, slots, tolerance, tolerates_whole
        )
        if not gaps.any():
            return
        error.differs = True
        error.rel_l2 = max(error.rel_l2, float(relative.max()))
        error.max_abs = max(error.max_abs, float(gaps.max()))
        wobble = np.maximum(self._noises[0].wobble[slots[0]], self._noises[1].wobble[slots[1]])
        wobbles = excuse_wobble and wobble.any()
        if wobbles:
            excused = past & (gaps <= WOBBLE_FACTOR * wobble)
            in_proportion = relative[excused] * wobble[excused] / gaps[excused]
            error.wobble = float(in_proportion.max(initial=0))
            past &= ~excused
        if past.any():
            self._note_lines(slots[:, past], gaps[past])
            self._note_sizes(slots[0, past], relative[past], not (wobbles or tolerates_whole))

    def _note_lines(self, slots: Numbers, gaps: Numbers) -> None:
        """Note where numbers are past tolerance, and whether that may be chance or is a NaN."""
        error, (ours, theirs) = self._error, slots
        lines = self._ours.lines_of(ours)
        for n in np.unique(lines, return_index=True)[1][:_MOST_LINES]:
            self._found.setdefault((lines[n], self._theirs.line_of(theirs[n])), ours[n])
        turned_nan = np.isnan(self._ours.values[ours]) & np.isfinite(self._theirs.values[theirs])
        if turned_nan.any():
            error.nan_line = self._ours.shown(lines[turned_nan][0]).strip()[:_SHOWN]
        our_numbers = self._ours.slots[ours[:_MOST_INSPECTED]]
        their_numbers = self._theirs.slots[theirs[:_MOST_INSPECTED]]
        # The same numbers in another order may come from workers that race.
        error.is_close |= sorted(our_numbers) == sorted(their_numbers)
        for mine, other, gap in zip(our_numbers, their_numbers, gaps, strict=False):
            error.is_close |= bool(gap <= 3.5 * max(last_digit(mine), last_digit(other)))

    def _note_sizes(self, slots: Numbers, errors: Numbers, whole_numbers_are_ids: bool) -> None:
        text = self._ours
        series, lines = text.series[slots], text.lines_of(slots)
        # Finding a name is slow, so a long series has one name.
        is_long = np.bincount(series)[series] > _MOST_NAMES
        for group in group_positions(np.where(is_long, series, slots)):
            slot, line, size = slots[group[0]], lines[group[0]], float(errors[group].max())
            place = f"line {text.numbers[line]}" if line == lines[group[-1]] else "many lines"
            name = self._label_of(slot) or f"{place}, number {slot - text.starts[line] + 1}"
            # Another id or label is another divergence, however near it is.
            if size == math.inf or (whole_numbers_are_ids and is_whole(text.slots[slot])):
                self._note_extent(name, f"text: {' '.join(text.slots[slots[group]])}")
            else:
                self._note_extent(name, size)

    def _label_of(self, slot: int) -> str:
        """The reference's line gives the name, since it is usually the one with known noise."""
        ours, theirs = self._pairing.slots
        return self._noises[1].label_of(theirs[np.searchsorted(ours, slot)])

    def _add_unsized(self, lines: _Lines, slot: int | None = None) -> None:
        """Note a difference that has no size: in the words, in a code, or a line on one side."""
        if lines in self._found:
            return
        self._found[lines] = slot
        error, (a, b) = self._error, lines
        error.differs, error.rel_l2, error.max_abs = True, math.inf, math.inf
        if a is None:
            self._note_extent(f"line {self._theirs.numbers[b or 0]} of the reference", "missing")
        else:
            self._note_extent(f"line {self._ours.numbers[a]}", self._without_noise(a, b is None))

    def _without_noise(self, line: int, is_lone: bool) -> str:
        """Spell our line as the next run will. Of a line that only we have, no noise is known."""
        values = []
        for slot in self._ours.slots_of(line):
            is_noise = is_lone or self._left_out[slot] or is_marked(self._ours.slots[slot])
            values.append("#" if is_noise else self._ours.slots[slot])
        pieces = roundrobin(self._ours.wordings[line].split(SLOT), values)
        return f"text: {' '.join(' '.join(pieces).split())}"

    def _note_extent(self, name: str, extent: Extent) -> None:
        past = self._error.past
        # Differences that are too many to list share a name.
        if name not in past and len(past) >= _MOST_NAMES and name.startswith("line "):
            name = "line *"
        elif name not in past and len(past) >= 10 * _MOST_NAMES:
            name = "*"
        earlier = past.get(name)
        if isinstance(extent, float):
            if not isinstance(earlier, str):
                past[name] = max(earlier or 0.0, extent)
        elif isinstance(earlier, str) or len(extent) > _SHOWN:
            past[name] = f"hash {digest([earlier, extent], 12)}"
        else:
            past[name] = extent

    def _shown(self, lines: _Lines) -> LineDifference:
        (a, b), slot = lines, self._found[lines]
        other = None if b is None else self._theirs.shown(b)
        if a is None:
            return _excerpt(self._theirs.numbers[b or 0], None, other)
        column = None if slot is None else self._ours.column_of(slot)
        return _excerpt(self._ours.numbers[a], self._ours.shown(a), other, column)


def _place(lines: _Lines) -> int:
    """Return our line, or theirs if we lack it."""
    return (lines[1] or 0) if lines[0] is None else lines[0]


def _excerpt(
    number: int, ours: str | None, theirs: str | None, column: int | None = None
) -> LineDifference:
    """Of a long line, show the part around the difference."""
    start = 0
    if ours and theirs and max(len(ours), len(theirs)) > _SHOWN:
        if column is None:
            column = ilen(longest_common_prefix([ours, theirs]))
        start = max(column - _SHOWN // 2, 0)

    def part(line: str | None) -> str | None:
        if not line:
            return line
        return ("..." if start else "") + line[start : start + _SHOWN]

    return LineDifference(line=number, reference=part(theirs), cell=part(ours))


def _judge_numbers(
    ours: Text, theirs: Text, slots: Numbers, tolerance: float, tolerates_whole_numbers: bool
) -> tuple[Numbers, Numbers, Numbers]:
    """Return, for each pair of slots, the gap, the relative error, and whether it is too large.

    What rounding explains has no relative error. Here and in the helpers below, `values` and
    `written` have two rows: our numbers, and the reference's.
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
    """Mark what rounding leaves of a zero. Tinier numbers, and settings like 1e-8, count."""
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
