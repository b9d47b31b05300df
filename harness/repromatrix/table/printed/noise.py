"""What varies in a text when nothing has changed, as control runs show it.

A run with a fast clock shows what follows the clock, which is left out. Plain runs show what
wobbles, and by how much.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from repromatrix.model import CLOCK_SHIFT
from repromatrix.store.series import Numbers, group_positions
from repromatrix.table.distance import largest_so_far
from repromatrix.table.printed.pairing import Pairing, pair
from repromatrix.table.printed.text import SLOT, Text, is_whole, last_digit

_LEAST_BARE_SERIES = 8
# A timing's unit goes with it, though the control run may not have changed that.
_UNIT = re.compile(r"[nuµμm]?s|(?:milli|micro|nano|m)?sec(?:ond)?s?|m|min(?:ute)?s?|h|hours?")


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


def is_scaled(usual: Numbers, fast: Numbers, speed: int) -> Numbers:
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
        # On a busy machine one run may have stalled, so most of them decide.
        votes = sum(_follows_clock(text, usual, values, speed).astype(int) for usual in samples)
        noise.left_out |= 2 * votes >= len(samples)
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


def _values_of(other: Text, pairing: Pairing, size: int) -> Numbers:
    values = np.full(size, np.nan)
    values[pairing.slots[0]] = other.values[pairing.slots[1]]
    return values


def _follows_clock(text: Text, usual: Numbers, fast: Numbers, speed: int) -> Numbers:
    with np.errstate(all="ignore"):
        follows = is_scaled(np.abs(usual), np.abs(fast), speed) & (usual * fast >= 0)
        follows &= np.isfinite(usual) & np.isfinite(fast)
        # A zero may be a rounded timing, but a count that goes from 0 to 1 is none.
        for slot in np.flatnonzero(follows & (usual * fast == 0)):
            rounded_away = np.array(last_digit(text.slots[slot]) / 8)
            follows[slot] = abs(usual[slot] + fast[slot]) > speed**0.6 * rounded_away
        for unit in (1, 1e3, 1e6, 1e9):  # the time since 1970
            set_back = np.abs((usual - fast) / unit / CLOCK_SHIFT - 1) < 0.1
            follows |= set_back & (np.abs(usual / unit - 2.5e9) < 1e9)
    return follows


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
    slots = iter(text.slots_of(line))
    slot_at = {n: next(slots) for n, token in enumerate(tokens) if token == SLOT}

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
        has_words = any(map(str.isalpha, text.wordings[text.line_of(slots[0])]))
        # A few bare numbers under each other may be quite different things.
        if wobble[slots].any() and (has_words or len(slots) >= _LEAST_BARE_SERIES):
            divisors = np.where(sizes[slots] > 0, sizes[slots], np.inf)
            in_proportion = largest_so_far(wobble[slots] / divisors) * sizes[slots]
            in_proportion[sizes[slots] == 0] = np.inf
            pooled[slots] = np.minimum(largest_so_far(wobble[slots]), in_proportion)
    return pooled
