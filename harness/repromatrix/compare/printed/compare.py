"""Comparing two texts line by line, and naming what differs beyond their noise."""

import itertools
import math
import re
from collections import Counter
from dataclasses import dataclass, field

import more_itertools
import numpy as np

from repromatrix.compare.arrays import WOBBLE_FACTOR
from repromatrix.compare.printed.noise import TextNoise
from repromatrix.compare.printed.numbers import Side, judge_numbers
from repromatrix.compare.printed.pairing import Pairing, Rewording, pair
from repromatrix.compare.printed.text import (
    SLOT,
    is_marked,
    is_name,
    is_whole,
    last_digit,
    unmarked,
)
from repromatrix.disk.files import digest
from repromatrix.model import Extent, LineDifference
from repromatrix.store.records import Numbers, group_positions

MOST_LINES = 3
_ANY_LINE, _ANY_NAME = "line *", "*"  # for differences that are too many to list
_MOST_NAMES = 20
_MOST_NAMED = 2000
_SHOWN = 160  # characters of a line
# How loggers mark a warning.
WARNING = re.compile(r"\bWARN(?:ING)?\b(?!:root:)|Warning[:\]]|^\[W[ \d]|^W\d{4} |^\S+ ?\S*: W ")
_WORD = re.compile(r"[^\W\d]+")


@dataclass(frozen=True)
class TextRules:
    """Says how strictly a text is compared."""

    tolerance: float
    tolerates_whole_numbers: bool = False
    compares_words: bool = True
    tolerates_wobble: bool = True
    is_log: bool = False  # libraries write here too, and add or drop notices between releases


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


def compare_exactly(ours: str, theirs: str) -> TextError:
    error = TextError(differs=ours != theirs)
    lines = enumerate(itertools.zip_longest(ours.split("\n"), theirs.split("\n")), start=1)
    for number, (mine, other) in lines:
        if mine != other and len(error.lines) < MOST_LINES:
            error.rel_l2 = error.max_abs = math.inf
            error.lines.append(_excerpt(number, mine, other))
    return error


def compare_printed(ours: TextNoise, theirs: TextNoise, rules: TextRules) -> TextError:
    """Each side is a text with its noise. What is noise on either side is noise."""
    return _Comparison(ours, theirs, rules).run()


@dataclass(frozen=True)
class _Difference:
    """Locates something that is past tolerance. A line that one side lacks is None."""

    lines: tuple[int | None, int | None]
    slot: int | None = None  # of our text


class _Comparison:
    """Compares two texts once."""

    def __init__(self, ours: TextNoise, theirs: TextNoise, rules: TextRules) -> None:
        self._noises, self._rules = (ours, theirs), rules
        self._texts = self._ours, self._theirs = ours.text, theirs.text
        self._varying = ours.varying | theirs.varying
        self._pairing: Pairing = pair(*self._texts, ours.periodic | theirs.periodic, self._varying)
        self._error, self._found = TextError(), list[_Difference]()
        # Our slots that either side knows to be noise.
        self._left_out = ours.left_out.copy()
        self._left_out[self._pairing.slots[0]] |= theirs.left_out[self._pairing.slots[1]]
        self._unsized: set[tuple[int | None, int | None]] = set()
        self._unrelated: set[int] = set()  # our lines that only stand where another one does

    def run(self) -> TextError:
        self._compare_lines()
        self._compare_wordings()
        self._compare_values()
        self._found.sort(key=lambda d: d.lines[0] if d.lines[0] is not None else d.lines[1] or 0)
        for lines, differences in itertools.groupby(self._found, lambda d: d.lines):
            if len(self._error.lines) < MOST_LINES:
                self._error.lines.append(self._shown(lines, next(differences).slot))
        return self._error

    def _compare_lines(self) -> None:
        alone = [list(lines) for lines in self._pairing.unpaired]
        if self._rules.is_log:
            for a, b in dict.fromkeys(r.lines for r in self._pairing.rewordings):
                words = set(_WORD.findall(self._ours.wordings[a]))
                if words.isdisjoint(_WORD.findall(self._theirs.wordings[b])):
                    self._unrelated.add(a)
                    alone[0].append(a)
                    alone[1].append(b)
        for side, lines in enumerate(alone):
            text, other = self._texts[side], self._texts[1 - side]
            known = (set(other.wordings), set(other.lines)) if lines else (set(), set())
            for line in lines:
                if text.wordings[line] in self._varying:
                    self._error.ignored["lines whose number varies from run to run"] += 1
                elif self._is_notice(side, line, *known):
                    self._error.ignored["notices that only one cell gives"] += 1
                else:
                    self._add_unsized((None, line) if side else (line, None))
        if self._rules.compares_words and self._ours.wordings != self._theirs.wordings:
            for before, (a, b) in itertools.pairwise(self._pairing.lines):
                if b < before[1] and not self._varying:
                    self._add_unsized((a, min(a, len(self._theirs.lines) - 1)))
                    self._error.is_close = True
                    break

    def _is_notice(self, side: int, line: int, wordings: set[str], lines: set[str]) -> bool:
        """One more step of a series is a result, and so is a figure that the cell fails to log."""
        text, noise = self._texts[side], self._noises[side]
        if self._rules.compares_words:
            return False
        if WARNING.search(text.lines[line]) or not text.has_number(line):
            return True
        if not self._rules.is_log:
            return False
        if text.wordings[line] in wordings:
            return text.lines[line] in lines
        if side == 0:
            return True
        for slot in text.slots_of(line):
            if not (text.is_code[slot] or noise.left_out[slot] or is_whole(text.slots[slot])):
                return False
        return True

    def _compare_wordings(self) -> None:
        for rewording in self._pairing.rewordings:
            a, b = rewording.lines
            same_count = len(self._ours.slots_of(a)) == len(self._theirs.slots_of(b))
            if a in self._unrelated or (same_count and not self._rules.compares_words):
                continue
            if self._is_noise(rewording, 0) or self._is_noise(rewording, 1):
                self._error.ignored["words that vary from run to run"] += 1
            elif self._rules.compares_words or self._has_numbers(rewording):
                self._add_unsized(rewording.lines)

    def _is_noise(self, rewording: Rewording, side: int) -> bool:
        """Whether this side has only noise there. A timing may also grow, from `3s` to `1m 3s`."""
        line, span = rewording.lines[side], rewording.tokens[side]
        tokens, noisy = self._texts[side].tokens(line), self._noises[side].noisy_tokens(line)
        if telling := [n for n in span if _is_telling(tokens[n])]:
            return noisy.issuperset(telling)
        others = self._texts[1 - side].tokens(rewording.lines[1 - side])
        added = sum(_is_telling(others[n]) for n in rewording.tokens[1 - side])
        return added <= 4 and not noisy.isdisjoint(range(span.start - 2, span.stop + 2))

    def _has_numbers(self, rewording: Rewording) -> bool:
        for text, line, span in zip(self._texts, rewording.lines, rewording.tokens, strict=True):
            tokens = text.tokens(line)
            first = text.starts[line] + tokens[: span.start].count(SLOT)
            if not text.is_code[first : first + tokens[span.start : span.stop].count(SLOT)].all():
                return True
        return False

    def _compare_values(self) -> None:
        ours, theirs = self._pairing.slots
        unequal = self._ours.slots[ours] != self._theirs.slots[theirs]
        for line in self._unrelated:
            first, end = np.searchsorted(ours, self._ours.starts[line : line + 2])
            unequal[first:end] = False
        ours, theirs = ours[unequal], theirs[unequal]
        left_out = self._left_out[ours]
        self._note_ignored(ours[left_out])
        is_code = self._ours.is_code[ours] | self._theirs.is_code[theirs]
        for a, b in zip(ours[is_code & ~left_out], theirs[is_code & ~left_out], strict=True):
            self._compare_codes(int(a), int(b))
        self._compare_numbers(ours[~is_code & ~left_out], theirs[~is_code & ~left_out])

    def _note_ignored(self, slots: Numbers) -> None:
        if not len(slots):
            return
        _, firsts, counts = np.unique(
            self._ours.series[slots], return_index=True, return_counts=True
        )
        for slot, count in zip(slots[firsts][:_MOST_NAMES], counts.tolist(), strict=False):
            kind = "times and ids" if self._ours.is_code[slot] else "timings"
            label = self._label_of(slot).rstrip("# ").rpartition("#")[2].strip()
            self._error.ignored[f"{kind} after '{label}'" if label else kind] += count

    def _compare_codes(self, a: int, b: int) -> None:
        mine, other = self._ours.slots[a], self._theirs.slots[b]
        if is_marked(mine) and is_marked(other):
            self._error.ignored["the cell's own versions, paths and process ids"] += 1
        elif unmarked(mine) != unmarked(other):
            are_codes = self._ours.is_code[a] and self._theirs.is_code[b]
            if self._rules.compares_words or not (are_codes and (is_name(mine) or is_name(other))):
                self._error.is_close = True  # a clock in native code may not have ticked yet
                self._add_unsized((self._ours.line_of(a), self._theirs.line_of(b)), a)

    def _compare_numbers(self, ours: Numbers, theirs: Numbers) -> None:
        error, rules = self._error, self._rules
        gaps, relative, past = judge_numbers(
            Side.of(self._ours, ours),
            self._theirs,
            theirs,
            rules.tolerance,
            rules.tolerates_whole_numbers,
        )
        if not gaps.any():
            return
        error.differs = True
        wobble = np.maximum(self._noises[0].wobble[ours], self._noises[1].wobble[theirs])
        excused = past & (gaps <= WOBBLE_FACTOR * wobble)
        if excused.any():
            error.wobble = float((relative * wobble / np.where(gaps, gaps, 1))[excused].max())
        error.rel_l2 = max(error.rel_l2, float(relative.max()))
        error.max_abs = max(error.max_abs, float(gaps.max()))
        past &= ~excused
        self._note_past(ours[past], theirs[past], relative[past], gaps[past], bool(wobble.any()))

    def _note_past(
        self, ours: Numbers, theirs: Numbers, errors: Numbers, gaps: Numbers, wobbles: bool
    ) -> None:
        if not len(ours):
            return
        error = self._error
        turned_nan = np.isnan(self._ours.values[ours]) & np.isfinite(self._theirs.values[theirs])
        for slot in ours[turned_nan][:1]:
            error.nan_line = self._ours.shown(self._ours.line_of(slot)).strip()[:_SHOWN]
        # The same numbers in another order may come from workers that race.
        written = self._ours.slots[ours[:_MOST_NAMED]], self._theirs.slots[theirs[:_MOST_NAMED]]
        error.is_close |= sorted(written[0]) == sorted(written[1])
        lines = self._ours.lines_of(ours)
        for n in np.unique(lines, return_index=True)[1][:MOST_LINES]:
            self._found.append(_Difference((lines[n], self._theirs.line_of(theirs[n])), ours[n]))
        for mine, other, gap in zip(*written, gaps, strict=False):
            error.is_close |= bool(gap <= 3.5 * max(last_digit(mine), last_digit(other)))

        # Finding a name is slow, so a long series has one name.
        series = self._ours.series[ours]
        is_long = np.bincount(series)[series] > _MOST_NAMES
        for group in group_positions(np.where(is_long, series, ours)):
            first, size = group[0], float(errors[group].max())
            slot = ours[first]
            name = self._label_of(slot)
            if not name:
                place = f"line {self._ours.numbers[lines[first]]}"
                column = slot - self._ours.starts[lines[first]]
                is_one_line = lines[first] == lines[group[-1]]
                name = f"{place if is_one_line else 'many lines'}, number {column + 1}"
            # Another id or label is another divergence, however near it is.
            is_label = is_whole(self._ours.slots[slot]) and not wobbles
            if size == math.inf or (is_label and not self._rules.tolerates_whole_numbers):
                self._note_extent(name, f"text: {' '.join(self._ours.slots[ours[group]])}")
            else:
                self._note_extent(name, size)

    def _label_of(self, slot: int) -> str:
        """The reference's line gives the name, since it is usually the one with known noise."""
        ours, theirs = self._pairing.slots
        return self._noises[1].label_of(theirs[np.searchsorted(ours, slot)])

    def _add_unsized(self, lines: tuple[int | None, int | None], slot: int | None = None) -> None:
        if lines in self._unsized:
            return
        self._unsized.add(lines)
        error = self._error
        error.differs, error.rel_l2, error.max_abs = True, math.inf, math.inf
        self._found.append(_Difference(lines, slot))
        if lines[0] is None:
            assert lines[1] is not None
            self._note_extent(f"line {self._theirs.numbers[lines[1]]} of the reference", "missing")
        else:
            spelled = self._without_noise(lines[0], is_paired=lines[1] is not None)
            self._note_extent(f"line {self._ours.numbers[lines[0]]}", spelled)

    def _without_noise(self, line: int, is_paired: bool) -> str:
        """Spell our line as the next run will. Of a line that only we have, no noise is known."""
        values = []
        for slot in self._ours.slots_of(line):
            is_noise = self._left_out[slot] or is_marked(self._ours.slots[slot])
            values.append("#" if is_noise or not is_paired else self._ours.slots[slot])
        pieces = more_itertools.roundrobin(self._ours.wordings[line].split(SLOT), values)
        return f"text: {' '.join(' '.join(pieces).split())}"

    def _note_extent(self, name: str, extent: Extent) -> None:
        past = self._error.past
        if name not in past and len(past) >= _MOST_NAMES and name.startswith("line "):
            name = _ANY_LINE
        elif name not in past and len(past) >= 10 * _MOST_NAMES:
            name = _ANY_NAME
        earlier = past.get(name)
        if isinstance(extent, float):
            if not isinstance(earlier, str):
                past[name] = max(earlier or 0.0, extent)
        elif isinstance(earlier, str) or len(extent) > _SHOWN:
            past[name] = f"hash {digest([earlier, extent], 12)}"
        else:
            past[name] = extent

    def _shown(self, lines: tuple[int | None, int | None], slot: int | None) -> LineDifference:
        a, b = lines
        number = self._ours.numbers[a] if a is not None else self._theirs.numbers[b or 0]
        mine = None if a is None else self._ours.shown(a)
        other = None if b is None else self._theirs.shown(b)
        return _excerpt(number, mine, other, None if slot is None else self._ours.column_of(slot))


def _is_telling(token: str) -> bool:
    return token == SLOT or token[0].isalnum()


def _excerpt(
    number: int, ours: str | None, theirs: str | None, at: int | None = None
) -> LineDifference:
    """Of a long line, show the part around the difference."""
    if at is None:
        pairs = enumerate(zip(ours or "", theirs or "", strict=False))
        at = next((n for n, (a, b) in pairs if a != b), 0)
    is_long = max(len(ours or ""), len(theirs or "")) > _SHOWN
    start = max(at - _SHOWN // 2, 0) if is_long else 0
    lead = "..." if start else ""
    cell, reference = (text and lead + text[start : start + _SHOWN] for text in (ours, theirs))
    return LineDifference(line=number, reference=reference, cell=cell)
