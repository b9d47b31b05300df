"""What varies in a text when nothing has changed, as control runs show it.

A run with a fast clock shows what follows the clock, which is left out. Plain runs show what
wobbles, and by how much.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from repromatrix.compare.arrays import largest_so_far
from repromatrix.compare.printed.pairing import Pairing, SortKeys, in_order, pair, racing_lines
from repromatrix.compare.printed.parse import (
    SLOT,
    WARNING,
    Text,
    is_name,
    is_whole,
    last_digit,
    read_text,
)
from repromatrix.model import CLOCK_SHIFT
from repromatrix.store.records import Records
from repromatrix.store.series import Header, Numbers, group_positions

_LEAST_SERIES = 8  # a few lines of one wording may be about quite different things
# A timing's unit goes with it, though the control run may not have changed that.
_UNIT = re.compile(
    r"[nuµμm]?s|(?:milli|micro|nano|m)?sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|[kKMGT]"
)
_CLOCK_FACE = re.compile("\0(?:h|m|min|:)\0")  # as in `2m 13s`, where the seconds wrap around
_DEPRECATION = re.compile("[Dd]eprecat")
_FIGURE = re.compile(r"-*\d+\.\d\d+(?!\.?\d)")


def printed_text(records: Records, header: Header) -> str:
    series = records.series.get(header.label)
    return series.text(0) if series and series.header().is_printed else ""


class PrintedRuns:
    """Reads the lines that count in one text of a cell, and in that text of its control runs."""

    def __init__(self, records: Records, header: Header, ignore: Sequence[str]) -> None:
        controls = records.controls
        self._header, self._ignore, self._known = header, ignore, controls.known_noise
        self._own = printed_text(records, header)
        self._first = printed_text(controls.first or records, header)  # has the controls' seed
        self._fast = [(speed, printed_text(run, header)) for speed, run in controls.fast]
        self._plain = [printed_text(run, header) for run in controls.plain]
        self._moved = {text for _, text in self._fast}.union(self._plain) - {self._first}
        self._texts: dict[str, Text] = {}  # runs often print the same, and reading is slow
        self.dropped: Counter[str] = Counter()  # the cell's own lines, by reason
        self.text = self._read(self._own)

    def racing_lines(self) -> SortKeys:
        keys: SortKeys = {}
        for printed in sorted(self._moved):
            keys |= racing_lines(self._read(self._first), self._read(printed))
        return keys

    def noise(self, keys: SortKeys) -> "TextNoise":
        def ordered(printed: str) -> Text:
            return in_order(self._read(printed), keys)

        if not self._moved:
            return TextNoise(ordered(self._own))
        key = (self._header.label, *sorted(keys.items()))
        if key not in self._known:
            fast = [(speed, ordered(printed)) for speed, printed in self._fast]
            plain = [ordered(printed) for printed in self._plain]
            self._known[key] = _measure_noise(ordered(self._first), fast, plain)
        noise: TextNoise = self._known[key]
        return noise if self._own == self._first else noise.carried_to(ordered(self._own))

    def _read(self, printed: str) -> Text:
        if printed not in self._texts:
            text = read_text(printed)
            if self._ignore or self._header.is_numbers_only:
                dropped = self.dropped if printed == self._own else Counter()
                lines = range(len(text.lines))
                text = text.keeping([n for n in lines if self._counts(text, n, dropped)])
            self._texts[printed] = text
        return self._texts[printed]

    def _counts(self, text: Text, line: int, dropped: Counter[str]) -> bool:
        if any(re.search(pattern, text.shown(line)) for pattern in self._ignore):
            dropped["what `ignore` matches"] += 1
            return False
        if not self._header.is_numbers_only:
            return True
        values = text.slots[text.starts[line] : text.starts[line + 1]]
        if not text.has_number(line) and all(is_name(value) for value in values):
            return False
        # Some scripts log their results as warnings, since that level is shown by default.
        shown, has_figure = text.lines[line], any(_FIGURE.match(value) for value in values)
        if _DEPRECATION.search(shown) or (WARNING.search(shown) and not has_figure):
            dropped["warnings"] += 1
            return False
        return True


class TextNoise:
    """The noise of one text, which is none at first. Each array has an entry for each slot."""

    def __init__(self, text: Text) -> None:
        self.text = text
        self.left_out = np.zeros(len(text.slots), bool)
        self.wobble: Numbers = np.zeros(len(text.slots))  # the range that it took in plain runs
        self.words: dict[int, set[int]] = {}  # by line: the tokens that moved
        self.varying: set[str] = set()  # the wordings of lines whose number varies
        self.periodic: set[str] = set()  # and of those that come by the clock

    def pair_with(self, other: Text) -> Pairing:
        return pair(self.text, other, self.periodic, self.varying)

    def carried_to(self, text: Text) -> "TextNoise":
        """Return the noise for another repeat's text, which has the same lines."""
        found, pairing = TextNoise(text), pair(text, self.text, self.periodic, self.varying)
        ours, theirs = pairing.slots
        found.left_out[ours], found.wobble[ours] = self.left_out[theirs], self.wobble[theirs]
        found.words = {a: self.words[b] for a, b in pairing.lines if b in self.words}
        found.varying, found.periodic = self.varying, self.periodic
        return found

    def label_of(self, slot: int) -> str:
        """Name a value by all that is steady before it in its line, as in `epoch # val loss`."""
        line = self.text.line_of(slot)
        noisy, slot_at = self.noisy_tokens(line), self.text.slots_by_token(line)
        words: list[str] = []
        for position, token in enumerate(self.text.tokens(line)):
            if position not in slot_at:
                if token[0].isalnum() and position not in noisy:
                    words.append(token)
                continue
            if slot_at[position] == slot:
                break
            value = self.text.slots[slot_at[position]]
            if value[0].isalpha():  # such as r2
                words.append("#" if position in noisy else value)
            elif words:
                words.append("#")
        return " ".join(words)[-80:].strip()

    def noisy_tokens(self, line: int) -> set[int]:
        """Return the positions in a line's tokens of all that is left out."""
        noisy, slots = set(self.words.get(line, ())), iter(self.text.slots_of(line))
        for position, token in enumerate(self.text.tokens(line)):
            if token == SLOT:
                if self.left_out[next(slots)]:
                    noisy.add(position)
            elif position - 1 in noisy and _UNIT.fullmatch(token):
                noisy.add(position)
        return noisy


@np.errstate(all="ignore")  # codes, and printed NaNs and infinities, are among the values
def _measure_noise(text: Text, fast: list[tuple[int, Text]], plain: list[Text]) -> TextNoise:
    """`fast` has the runs with a disturbed clock, each with its speed."""
    noise, counts = TextNoise(text), Counter(text.wordings)
    # A script may log every few seconds, or stop when its time is up.
    for other in plain:
        noise.varying |= _lone_wordings(text, other)
    for _, other in fast:
        lone = _lone_wordings(text, other)
        noise.varying |= lone
        noise.periodic |= lone.intersection(Counter(other.wordings) - counts)

    samples = [text.values]
    for other in plain:
        pairing = noise.pair_with(other)
        samples.append(_values_of(other, pairing, text))
        _note_moved_words(noise, other, pairing, with_numbers=False)
    low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
    for speed, other in fast:
        pairing = noise.pair_with(other)
        values = _values_of(other, pairing, text)
        noise.left_out |= _is_timing(text, samples, values, speed) | _is_epoch(text.values, values)
        _extend_to_clock_faces(noise)
        _note_chance_last_lines(noise, values)
        _note_moved_words(noise, other, pairing, with_numbers=True)
        _extend_to_series(noise, values, pairing)
        # Where it lies near the plain runs, this one is a sample of the wobble too.
        is_near = np.abs(values - text.values) <= 10 * (high - low)
        low = np.where(is_near, np.fmin(low, values), low)
        high = np.where(is_near, np.fmax(high, values), high)
    wobble = np.nan_to_num(high - low, posinf=0)
    noise.wobble = _pooled(text, np.where(noise.left_out, 0, wobble))

    # Lines that only the fast run lacked have a deadline that is far off, so they count.
    cut_short = noise.varying - noise.periodic
    for other in plain:
        theirs = Counter(other.wordings)
        cut_short = {wording for wording in cut_short if theirs[wording] == counts[wording]}
    noise.varying -= cut_short
    return noise


def _lone_wordings(text: Text, other: Text) -> set[str]:
    """Return the wordings of the lines that only one of the two has."""
    ours, theirs = pair(text, other).unpaired
    return {text.wordings[n] for n in ours} | {other.wordings[n] for n in theirs}


def _values_of(other: Text, pairing: Pairing, text: Text) -> Numbers:
    """Return what the other text has in each slot of this one, or NaN."""
    values = np.full_like(text.values, np.nan)
    values[pairing.slots[0]] = other.values[pairing.slots[1]]
    return values


def _is_timing(text: Text, samples: Sequence[Numbers], fast: Numbers, speed: int) -> Numbers:
    """Mark the numbers that grew or shrank with the clock's speed. `samples` are the plain runs.

    A loss may do so too, if the fast run stopped at a deadline. Unlike a timing, it then comes out
    the same in each plain run. So without that sign, the factor must be close to the speed.
    """
    factor = speed**0.6  # far above any wobble, and far below the speed, for a busy machine
    usual, sizes = np.abs(samples), np.abs(fast)
    is_scaled = (sizes > factor * usual) | (usual > factor * sizes)
    # On a busy machine one run may have stalled, so most of them decide.
    found: Numbers = (is_scaled.mean(axis=0) >= 0.5) & (text.values * fast >= 0)
    found &= np.isfinite(text.values) & np.isfinite(fast)
    is_steady = np.fmin.reduce(samples) == np.fmax.reduce(samples)
    for slot in np.flatnonzero(found & (is_steady | (text.values == 0) | (fast == 0))):
        small, large = sorted([usual[0, slot], sizes[slot]])
        unit = last_digit(text.slots[slot])
        is_coarse = len(samples) > 1 and usual[0, slot] < 1000 * unit
        slack = 3 if is_coarse else 1.25
        least, most = (small - unit / 2) * speed / slack, (small + unit / 2) * speed * slack
        # A zero may be a rounded timing, but a count that goes from 0 to 1 is none.
        found[slot] = max(least, (2 if is_coarse else 10) * unit) <= large <= most
    return found


def _is_epoch(usual: Numbers, fast: Numbers) -> Numbers:
    """Mark each time since 1970, in seconds or their fractions."""
    found = np.zeros(len(usual), bool)
    for unit in (1, 1e3, 1e6, 1e9):
        is_set_back = np.abs((usual - fast) / unit / CLOCK_SHIFT - 1) < 0.1
        found |= is_set_back & (np.abs(usual / unit - 2.5e9) < 1e9)
    return found


def _extend_to_clock_faces(noise: TextNoise) -> None:
    text = noise.text
    for line, wording in enumerate(text.wordings):
        if _CLOCK_FACE.search(wording):
            betweens = wording.split(SLOT)[1:-1]
            for slot, between in zip(text.slots_of(line), betweens, strict=False):
                if noise.left_out[slot] and _CLOCK_FACE.match(f"{SLOT}{between}{SLOT}"):
                    noise.left_out[slot + 1] = True


def _note_chance_last_lines(noise: TextNoise, fast: Numbers) -> None:
    """The last of some periodic lines is a result if the fast run ended on it too."""
    text = noise.text
    for line, wording in enumerate(text.wordings):
        if wording in noise.periodic and text.step_of(line) is None:
            for slot in text.slots_of(line):
                if not math.isclose(fast[slot], text.values[slot], rel_tol=0.01):
                    noise.left_out[slot] = True


def _note_moved_words(noise: TextNoise, other: Text, pairing: Pairing, with_numbers: bool) -> None:
    """Words and codes have no size to judge them by, so those that move are left out."""
    text, (ours, theirs) = noise.text, pairing.slots
    moved = np.ones(len(text.slots), bool)  # or has no counterpart
    moved[ours] = text.slots[ours] != other.slots[theirs]
    moved_codes = ours[moved[ours] & (text.is_code[ours] | other.is_code[theirs])]
    noise.left_out[moved_codes] = True

    spans: dict[int, list[range]] = {}
    for (line, _), (span, _) in pairing.rewordings:
        spans.setdefault(line, []).append(span)
        tokens = text.tokens(line)
        noise.words.setdefault(line, set()).update(n for n in span if tokens[n] != SLOT)
    if with_numbers:
        with_words = {*spans, *text.lines_of(moved_codes)}
        in_doubt = text.lines_of(np.flatnonzero(moved & ~noise.left_out))
        for line in with_words.intersection(in_doubt):
            _note_dates_and_units(noise, line, spans.get(line, []), moved)


def _note_dates_and_units(noise: TextNoise, line: int, spans: list[range], moved: Numbers) -> None:
    """Leave out a number that moves with its words, as in `Thu 31 Dec`, or `980 ms` to `3 min`."""
    text, tokens = noise.text, noise.text.tokens(line)
    reworded = set[int]().union(*spans)
    inserted_at = {span.start for span in spans if not span}
    slot_at = text.slots_by_token(line)

    # A stretch is a run of words and values that all moved, with their units and punctuation.
    stretches: list[list[int]] = [[]]
    for position, token in enumerate(tokens):
        if position in reworded or (position in slot_at and moved[slot_at[position]]):
            stretches[-1].append(position)
        elif token == SLOT or (token[0].isalpha() and not _UNIT.fullmatch(token)):
            stretches.append([])
    for stretch in filter(None, stretches):
        slots = {position: slot_at[position] for position in stretch if position in slot_at}
        has_code = text.is_code[list(slots.values())].any()
        grew = inserted_at.intersection(range(stretch[0], stretch[-1] + 3))
        if not (has_code or grew or reworded.intersection(stretch)):
            continue
        for position, slot in slots.items():
            has_unit = position + 1 < len(tokens) and _UNIT.fullmatch(tokens[position + 1])
            if has_unit or position in reworded or is_whole(text.slots[slot]):
                noise.left_out[slot] = True


def _extend_to_series(noise: TextNoise, fast: Numbers, pairing: Pairing) -> None:
    """Let most of a series decide, where one number alone may mislead.

    A timing may have stalled, or be missing from the fast run. And a result that jumps about may
    look like a timing by chance.
    """
    text = noise.text

    def count_in_series(marked: Numbers) -> Numbers:
        return np.bincount(text.series[marked], minlength=len(fast))[text.series]

    is_reached = np.zeros(len(fast), bool)
    is_reached[pairing.slots[0]] = True
    moved_far = np.abs(fast - text.values) > 0.2 * np.abs(text.values)
    left_out = count_in_series(is_reached & noise.left_out)
    jumping = count_in_series(moved_far & ~noise.left_out)
    noise.left_out |= (~is_reached | moved_far) & (2 * left_out > count_in_series(is_reached))
    noise.left_out &= text.is_code | (jumping <= np.maximum(left_out, 2))


def _pooled(text: Text, wobble: Numbers) -> Numbers:
    """Lend each number the wobble of its series, in size and in proportion, whichever is less."""
    if not wobble.any():
        return wobble
    sizes = np.nan_to_num(np.abs(text.values), posinf=0)
    pooled = wobble.copy()
    for slots in group_positions(text.series):
        if len(slots) >= _LEAST_SERIES and wobble[slots].any():
            divisors = np.where(sizes[slots] > 0, sizes[slots], np.inf)
            in_proportion = largest_so_far(wobble[slots] / divisors) * sizes[slots]
            in_proportion[sizes[slots] == 0] = np.inf
            pooled[slots] = np.minimum(largest_so_far(wobble[slots]), in_proportion)
    return pooled
