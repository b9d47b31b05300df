"""Finding, for each line and value of one text, its counterpart in another."""

import difflib
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from more_itertools import map_reduce

from repromatrix.compare.printed.text import SLOT, Text, slots_in
from repromatrix.store.records import Numbers

_MOST_TOKENS = 300  # that are searched for a match, which takes time by their square
_WORD = re.compile(r"[^\W\d]+")


class Rewording(NamedTuple):
    """Locates the tokens that differ in two paired lines. Each field has ours, then theirs."""

    lines: tuple[int, int]
    tokens: tuple[range, range]


@dataclass
class Pairing:
    """Holds what corresponds in two texts, and what does not. Ours comes first in each pair."""

    lines: list[tuple[int, int]]
    slots: tuple[Numbers, Numbers]
    rewordings: list[Rewording] = field(default_factory=list)
    unpaired: tuple[list[int], list[int]] = field(default_factory=lambda: ([], []))


def pair(
    ours: Text, theirs: Text, periodic: Collection[str] = (), by_step: Collection[str] = ()
) -> Pairing:
    """Lines with a wording in `by_step` are paired by their step. Without one, they are paired
    in order, but of `periodic` lines only the last.
    """
    if ours.wordings == theirs.wordings and not by_step:
        lines = range(len(ours.lines))
        slots = np.arange(len(ours.slots))
        return Pairing(list(zip(lines, lines, strict=True)), (slots, slots))

    matcher = _LineMatcher(ours, theirs)
    matcher.match_steps(by_step, periodic)
    matcher.match_the_rest()
    lines_paired = sorted(matcher.pairs)
    alike = [(a, b) for a, b in lines_paired if ours.wordings[a] == theirs.wordings[b]]
    our_lines, their_lines = np.array(alike, int).reshape(-1, 2).T
    more_slots: list[tuple[int, int]] = []
    rewordings: list[Rewording] = []
    for a, b in lines_paired:
        if ours.wordings[a] != theirs.wordings[b]:
            _pair_tokens(ours, theirs, (a, b), more_slots, rewordings)
    our_more, their_more = np.array(more_slots, int).reshape(-1, 2).T
    our_slots = np.concatenate([slots_in(ours.starts, our_lines), our_more])
    their_slots = np.concatenate([slots_in(theirs.starts, their_lines), their_more])
    order = np.argsort(our_slots, kind="stable")
    unpaired = (
        sorted(set(range(len(ours.lines))) - {a for a, _ in lines_paired}),
        sorted(set(range(len(theirs.lines))) - {b for _, b in lines_paired}),
    )
    return Pairing(lines_paired, (our_slots[order], their_slots[order]), rewordings, unpaired)


class _LineMatcher:
    """Pairs lines in several passes, the surest first. Each pass takes time by their number."""

    def __init__(self, ours: Text, theirs: Text) -> None:
        self._texts = ours, theirs
        self._left = [list(range(len(text.lines))) for text in self._texts]
        self.pairs: list[tuple[int, int]] = []

    def match_steps(self, by_step: Collection[str], periodic: Collection[str]) -> None:
        last = [{wording: n for n, wording in enumerate(text.wordings)} for text in self._texts]

        def step(side: int, line: int) -> Hashable:
            text = self._texts[side]
            if text.wordings[line] not in by_step:
                return None
            number = text.step_of(line)
            is_last = last[side][text.wordings[line]] == line  # and so perhaps the final result
            if number is None and text.wordings[line] in periodic and not is_last:
                return None
            return text.wordings[line], number

        self._match(step)
        for side, text in enumerate(self._texts):
            self._left[side] = [n for n in self._left[side] if text.wordings[n] not in by_step]

    def match_the_rest(self) -> None:
        first_words = []
        for side, left in enumerate(self._left):
            first_words.append([self._first_word(side, line) for line in left])
        if first_words[0] == first_words[1]:
            self._match(self._first_word)
            return

        # Wordings that both have equally often are landmarks. Other lines match between two.
        counts = [Counter(self._wording(s, n) for n in self._left[s]) for s in (0, 1)]
        landmarks = {w for w in counts[0] if counts[0][w] == counts[1][w]}
        gaps: list[dict[int, int]] = [{}, {}]
        for side, left in enumerate(self._left):
            passed = 0
            for line in left:
                passed += self._wording(side, line) in landmarks
                gaps[side][line] = passed
        self._match(lambda s, n: self._wording(s, n) if self._wording(s, n) in landmarks else None)
        self._match_equal_gaps(gaps)
        self._match(lambda s, n: (gaps[s][n], self._wording(s, n), self._texts[s].step_of(n)))
        self._match(lambda s, n: (gaps[s][n], self._wording(s, n)))
        self._match(self._wording)
        self._match(lambda s, n: (gaps[s][n], self._first_word(s, n)))
        self._match_equal_gaps(gaps)

    def _match_equal_gaps(self, gaps: list[dict[int, int]]) -> None:
        sizes = [Counter(gaps[side][line] for line in self._left[side]) for side in (0, 1)]
        equal = {gap for gap in sizes[0] if sizes[0][gap] == sizes[1][gap]}
        self._match(lambda side, line: gaps[side][line] if gaps[side][line] in equal else None)

    def _match(self, key: Callable[[int, int], Hashable]) -> None:
        """Pair the lines that have the same key, in their order. None is no key."""
        waiting = map_reduce(self._left[1], lambda line: key(1, line), reducefunc=deque)
        waiting.pop(None, None)
        ours_left, taken = [], set()
        for line in self._left[0]:
            if candidates := waiting.get(key(0, line)):
                taken.add(other := candidates.popleft())
                self.pairs.append((line, other))
            else:
                ours_left.append(line)
        self._left = [ours_left, [line for line in self._left[1] if line not in taken]]

    def _wording(self, side: int, line: int) -> str:
        return self._texts[side].wordings[line]

    def _first_word(self, side: int, line: int) -> str:
        word = _WORD.search(self._wording(side, line))
        return word[0] if word else ""


def _pair_tokens(
    ours: Text,
    theirs: Text,
    lines: tuple[int, int],
    slots: list[tuple[int, int]],
    rewordings: list[Rewording],
) -> None:
    """Add what corresponds in two lines of different wording to `slots` and `rewordings`."""
    tokens, slots_at = [], []
    for text, line in zip((ours, theirs), lines, strict=True):
        tokens.append(text.tokens(line))
        slots_at.append(text.slots_by_token(line))
        for position, slot in slots_at[-1].items():
            if text.is_code[slot]:  # so that a time is not matched with a number
                tokens[-1][position] = "<code>"
    same_count = len(slots_at[0]) == len(slots_at[1])
    if same_count:
        slots += zip(slots_at[0].values(), slots_at[1].values(), strict=True)
    for is_equal, our_span, their_span in _spans(*tokens):
        if not is_equal:
            rewordings.append(Rewording(lines, (our_span, their_span)))
        elif not same_count:
            for a, b in zip(our_span, their_span, strict=True):
                if a in slots_at[0]:
                    slots.append((slots_at[0][a], slots_at[1][b]))


def _spans(ours: list[str], theirs: list[str]) -> Iterator[tuple[bool, range, range]]:
    """Cut two lists of tokens into stretches that are equal, and stretches that are not."""
    if max(len(ours), len(theirs)) <= _MOST_TOKENS:
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
        for kind, a, a_end, b, b_end in matcher.get_opcodes():
            yield kind == "equal", range(a, a_end), range(b, b_end)
        return
    shortest, head, tail = min(len(ours), len(theirs)), 0, 0
    while head < shortest and ours[head] == theirs[head]:
        head += 1
    while head + tail < shortest and ours[-1 - tail] == theirs[-1 - tail]:
        tail += 1
    our_tail, their_tail = len(ours) - tail, len(theirs) - tail
    yield True, range(head), range(head)
    yield False, range(head, our_tail), range(head, their_tail)
    yield True, range(our_tail, len(ours)), range(their_tail, len(theirs))


# Putting lines in a fixed order, where workers print them in whatever order they finish.


Keys = dict[str, int]  # by wording: which value of the line says what it is about
_MOST_COLUMNS = 12


def racing_lines(first: Text, second: Text) -> Keys:
    """Find the wordings for which two runs have the same values in a column, in another order."""
    keys = {}
    others = _lines_by_wording(second)
    for wording, lines in _lines_by_wording(first).items():
        if len(lines) < 2 or len(lines) != len(others.get(wording, ())):
            continue
        most_values = 1
        for column in range(min(wording.count(SLOT), _MOST_COLUMNS)):
            ours = first.slots[first.starts[lines] + column].tolist()
            theirs = second.slots[second.starts[others[wording]] + column].tolist()
            # A few values that repeat may be a result that wobbles, and not an id.
            is_id = len(set(ours)) > max(most_values, len(ours) / 2)
            if is_id and ours != theirs and sorted(ours) == sorted(theirs):
                keys[wording], most_values = column, len(set(ours))
    return keys


def shuffled_lines(ours: Text, theirs: Text) -> Keys:
    """Find the lines that two cells have alike but for their order, and that name their subject."""
    if ours.lines == theirs.lines or sorted(ours.lines) != sorted(theirs.lines):
        return {}
    keys = {}
    for wording, column in racing_lines(ours, theirs).items():
        if wording.count(SLOT) > 1 and any(map(str.isalpha, wording)):
            keys[wording] = column
    return keys


def in_order(text: Text, keys: Keys) -> Text:
    """Sort the lines of each of these wordings among themselves."""
    if not keys:
        return text
    order = list(range(len(text.lines)))
    for wording, lines in _lines_by_wording(text).items():
        if wording in keys:
            values = text.slots[text.starts[lines] + keys[wording]]
            for place, (_, line) in zip(
                lines, sorted(zip(values, lines, strict=True)), strict=True
            ):
                order[place] = line
    return text.keeping(order)


def _lines_by_wording(text: Text) -> dict[str, list[int]]:
    return map_reduce(range(len(text.lines)), text.wordings.__getitem__)
