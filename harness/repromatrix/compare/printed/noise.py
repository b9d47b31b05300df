"""What varies in a text when nothing has changed, as control runs show it.

A run with a fast clock shows what follows the clock, which is left out. Plain runs show what
wobbles, and by how much.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repromatrix.compare.arrays import largest_so_far
from repromatrix.compare.printed.pairing import Pairing, pair
from repromatrix.compare.printed.text import SLOT, Text, is_whole, last_digit
from repromatrix.model import CLOCK_SHIFT
from repromatrix.store.records import Numbers, group_positions

_LEAST_SERIES = 8  # a few lines of one wording may be about quite different things
# A timing's unit goes with it, though the control run may not have changed that.
_UNIT = re.compile(
    r"[nuµμm]?s|(?:milli|micro|nano|m)?sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?|[kKMGT]"
)
_CLOCK_FACE = re.compile("\0(?:h|m|min|:)\0")  # as in `2m 13s`, where the seconds wrap around


@dataclass
class TextNoise:
    """Holds the noise of one text. Each array has an entry for each of its slots."""

    text: Text
    left_out: Numbers
    wobble: Numbers  # the range that a number took in plain runs
    words: dict[int, set[int]] = field(default_factory=dict)  # by line: the tokens that moved
    # The wordings of lines whose number varies, and of those that come by the clock.
    varying: set[str] = field(default_factory=set)
    periodic: set[str] = field(default_factory=set)

    @classmethod
    def none(cls, text: Text) -> "TextNoise":
        return cls(text, np.zeros(len(text.slots), bool), np.zeros(len(text.slots)))

    def carried_to(self, text: Text) -> "TextNoise":
        """Return the noise for another repeat's text, which has the same lines."""
        found, pairing = TextNoise.none(text), pair(text, self.text, self.periodic, self.varying)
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
            other = slot_at.get(position)
            if other == slot:
                break
            if other is None and token[0].isalnum() and position not in noisy:
                words.append(token)
            elif other is not None and self.text.slots[other][0].isalpha():  # such as r2
                words.append("#" if position in noisy else self.text.slots[other])
            elif other is not None and words:
                words.append("#")
        return " ".join(words)[-80:].strip()

    def noisy_tokens(self, line: int) -> set[int]:
        """Return the positions in a line's tokens of all that is left out."""
        noisy, slots = set(self.words.get(line, ())), iter(self.text.slots_of(line))
        tokens = self.text.tokens(line)
        for position, token in enumerate(tokens):
            if token == SLOT:
                if self.left_out[next(slots)]:
                    noisy.add(position)
            elif position - 1 in noisy and _UNIT.fullmatch(token):
                noisy.add(position)
        return noisy


def _is_scaled(usual: Numbers, fast: Numbers, speed: int) -> Numbers:
    """Whether sizes grew or shrank with the clock's speed, as durations and rates do."""
    least = speed**0.6  # far above any wobble, and far below the speed, for a busy machine
    scaled: Numbers = (fast > least * usual) | (usual > least * fast)
    return scaled


def measure_noise(text: Text, fast: Sequence[tuple[int, Text]], plain: Sequence[Text]) -> TextNoise:
    """`fast` has the runs with a disturbed clock, each with its speed."""
    noise = TextNoise.none(text)
    _find_varying_lines(noise, [other for _, other in fast], plain)
    samples = [text.values]
    for other in plain:
        pairing = pair(text, other, noise.periodic, noise.varying)
        samples.append(_values_of(other, pairing, len(text.slots)))
        _note_moved_words(noise, other, pairing, with_numbers=False)
    low, high = np.fmin.reduce(samples), np.fmax.reduce(samples)
    for speed, other in fast:
        pairing = pair(text, other, noise.periodic, noise.varying)
        values = _values_of(other, pairing, len(text.slots))
        noise.left_out |= _is_timing(text, samples, values, speed) | _is_epoch(text.values, values)
        _extend_to_clock_faces(noise)
        _note_chance_last_lines(noise, values)
        _note_moved_words(noise, other, pairing, with_numbers=True)
        _extend_to_series(noise, values, pairing)
        # Where it lies near the plain runs, this one is a sample of the wobble too.
        with np.errstate(invalid="ignore"):
            is_near = np.abs(values - text.values) <= 10 * (high - low)
        low = np.where(is_near, np.fmin(low, values), low)
        high = np.where(is_near, np.fmax(high, values), high)
    with np.errstate(invalid="ignore"):
        wobble = np.nan_to_num(high - low, posinf=0)
    noise.wobble = _pooled(text, np.where(noise.left_out, 0, wobble))
    noise.varying -= _cut_short(text, plain, noise.varying - noise.periodic)
    return noise


def _find_varying_lines(noise: TextNoise, fast: Sequence[Text], plain: Sequence[Text]) -> None:
    """A script may log every few seconds, or stop when its time is up."""
    text, counts = noise.text, Counter(noise.text.wordings)
    for other in (*fast, *plain):
        ours, theirs = pair(text, other).unpaired
        wordings = {text.wordings[n] for n in ours} | {other.wordings[n] for n in theirs}
        noise.varying |= wordings
        if any(other is run for run in fast):
            in_fast_run = Counter(other.wordings)
            noise.periodic |= {w for w in wordings if in_fast_run[w] > counts[w]}


def _cut_short(text: Text, plain: Sequence[Text], wordings: set[str]) -> set[str]:
    """Find the lines that only the fast run lacked. Their deadline is far off, so they count."""
    counts = [Counter(run.wordings) for run in (text, *plain)]
    return {wording for wording in wordings if len({count[wording] for count in counts}) == 1}


def _values_of(other: Text, pairing: Pairing, size: int) -> Numbers:
    values = np.full(size, np.nan)
    values[pairing.slots[0]] = other.values[pairing.slots[1]]
    return values


def _is_timing(text: Text, samples: Sequence[Numbers], fast: Numbers, speed: int) -> Numbers:
    """Mark the numbers that grew or shrank with the clock's speed. `samples` are the plain runs.

    A loss may do so too, if the fast run stopped at a deadline. Unlike a timing, it then comes out
    the same in each plain run. So without that sign, the factor must be close to the speed.
    """
    with np.errstate(all="ignore"):
        # On a busy machine one run may have stalled, so most of them decide.
        votes = sum(_is_scaled(np.abs(usual), np.abs(fast), speed).astype(int) for usual in samples)
        found: Numbers = (2 * votes >= len(samples)) & (text.values * fast >= 0)
        found &= np.isfinite(text.values) & np.isfinite(fast)
        is_steady = np.fmin.reduce(samples) == np.fmax.reduce(samples)
    for slot in np.flatnonzero(found & (is_steady | (text.values == 0) | (fast == 0))).tolist():
        small, large = sorted(abs(float(values[slot])) for values in (text.values, fast))
        unit = last_digit(text.slots[slot])
        is_coarse = len(samples) > 1 and abs(text.values[slot]) < 1000 * unit
        slack = 3 if is_coarse else 1.25
        least, most = (small - unit / 2) * speed / slack, (small + unit / 2) * speed * slack
        # A zero may be a rounded timing, but a count that goes from 0 to 1 is none.
        found[slot] = max(least, (2 if is_coarse else 10) * unit) <= large <= most
    return found


def _is_epoch(usual: Numbers, fast: Numbers) -> Numbers:
    """Mark each time since 1970, in seconds or their fractions."""
    found = np.zeros(len(usual), bool)
    with np.errstate(all="ignore"):
        for unit in (1, 1e3, 1e6, 1e9):
            is_set_back = np.abs((usual - fast) / unit / CLOCK_SHIFT - 1) < 0.1
            found |= is_set_back & (np.abs(usual / unit - 2.5e9) < 1e9)
    return found


def _extend_to_clock_faces(noise: TextNoise) -> None:
    text = noise.text
    faces = {wording for wording in set(text.wordings) if _CLOCK_FACE.search(wording)}
    for line, wording in enumerate(text.wordings):
        if wording in faces:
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
                noise.left_out[slot] |= not math.isclose(
                    fast[slot], text.values[slot], rel_tol=0.01
                )


def _note_moved_words(noise: TextNoise, other: Text, pairing: Pairing, with_numbers: bool) -> None:
    """Words and codes have no size to judge them by, so those that move are left out."""
    text, (ours, theirs) = noise.text, pairing.slots
    moved = np.zeros(len(text.slots), bool)
    moved[ours] = text.slots[ours] != other.slots[theirs]
    is_code = np.zeros(len(text.slots), bool)
    is_code[ours] = text.is_code[ours] | other.is_code[theirs]
    noise.left_out |= moved & is_code

    spans: dict[int, list[range]] = {}
    for rewording in pairing.rewordings:
        line, span = rewording.lines[0], rewording.tokens[0]
        spans.setdefault(line, []).append(span)
        tokens = text.tokens(line)
        noise.words.setdefault(line, set()).update(n for n in span if tokens[n] != SLOT)
    if not with_numbers:
        return
    unpaired = np.ones(len(text.slots), bool)
    unpaired[ours] = False
    doubtful = np.flatnonzero((moved | unpaired) & ~noise.left_out)
    with_codes = text.lines_of(np.flatnonzero(moved & is_code))
    in_doubt = text.lines_of(doubtful)
    for line in set(in_doubt.tolist()) & (spans.keys() | set(with_codes.tolist())):
        _note_dates_and_units(noise, line, spans.get(line, []), moved | unpaired)


def _note_dates_and_units(noise: TextNoise, line: int, spans: list[range], moved: Numbers) -> None:
    """Leave out a number that moves with its words, as in `Thu 31 Dec`, or `980 ms` to `3 min`."""
    text, tokens = noise.text, noise.text.tokens(line)
    reworded = {position for span in spans for position in span}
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
        has_code = any(text.is_code[slot_at[n]] for n in stretch if n in slot_at)
        grew = any(stretch[0] <= position <= stretch[-1] + 2 for position in inserted_at)
        if not (has_code or grew or reworded.intersection(stretch)):
            continue
        for position in filter(slot_at.__contains__, stretch):
            has_unit = _UNIT.fullmatch("".join(tokens[position + 1 : position + 2]))
            if has_unit or position in reworded or is_whole(text.slots[slot_at[position]]):
                noise.left_out[slot_at[position]] = True


def _extend_to_series(noise: TextNoise, fast: Numbers, pairing: Pairing) -> None:
    """Let most of a series decide, where one number alone may mislead.

    A timing may have stalled, or be missing from the fast run. And a result that jumps about may
    look like a timing by chance.
    """
    text, size = noise.text, len(fast)
    is_reached = np.zeros(size, bool)
    is_reached[pairing.slots[0]] = True
    reached = np.bincount(text.series[is_reached], minlength=size)
    left_out = np.bincount(text.series[is_reached & noise.left_out], minlength=size)
    with np.errstate(invalid="ignore"):
        moved_far = np.abs(fast - text.values) > 0.2 * np.abs(text.values)
    jumping = np.bincount(text.series[moved_far & ~noise.left_out], minlength=size)
    noise.left_out |= (~is_reached | moved_far) & (2 * left_out > reached)[text.series]
    noise.left_out &= text.is_code | (jumping <= np.maximum(left_out, 2))[text.series]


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
