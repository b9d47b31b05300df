"""Finding, for each line and value of one text, its counterpart in another."""

import difflib
from collections import Counter, deque
from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from more_itertools import ilen, longest_common_prefix, map_reduce

from repromatrix.compare.printed.parse import SLOT, Text, first_word
from repromatrix.store.series import Numbers

_MOST_TOKENS = 300  # that are searched for a match, which takes time by their square
_MOST_COLUMNS = 12

SortKeys = dict[str, int]  # by wording: which value of the line says what it is about


class Rewording(NamedTuple):
    """Locates the tokens that differ in two paired lines. Each field has ours, then theirs."""

    lines: tuple[int, int]
    tokens: tuple[range, range]


class Pairing(NamedTuple):
    """What corresponds in two texts, and what does not. Ours comes first in each pair."""

    lines: list[tuple[int, int]]
    slots: Numbers  # a row of ours, in order, and a row of theirs
    rewordings: list[Rewording]
    unpaired: tuple[list[int], list[int]]  # lines


def pair(
    ours: Text, theirs: Text, periodic: Collection[str] = (), by_step: Collection[str] = ()
) -> Pairing:
    """Lines with a wording in `by_step` are paired by their step.

    Without a step, they are paired in order, but of `periodic` lines only the last.
    """
    if ours.wordings == theirs.wordings and not by_step:
        slots = np.tile(np.arange(len(ours.slots)), (2, 1))
        return Pairing(list(enumerate(range(len(ours.lines)))), slots, [], ([], []))

    lines = _LineMatcher(ours, theirs).match(periodic, by_step)
    alike, more_slots, rewordings = [], [], []
    for a, b in lines:
        if ours.wordings[a] == theirs.wordings[b]:
            alike.append((a, b))
        else:
            paired, reworded = _pair_tokens(ours, theirs, a, b)
            more_slots += paired
            rewordings += reworded
    our_lines, their_lines = _two_rows(alike)
    slots = np.array([ours.slots_in(our_lines), theirs.slots_in(their_lines)])
    slots = np.hstack([slots, _two_rows(more_slots)])
    our_lines, their_lines = _two_rows(lines)
    unpaired = _other_lines(ours, our_lines), _other_lines(theirs, their_lines)
    return Pairing(lines, slots[:, np.argsort(slots[0])], rewordings, unpaired)


def _two_rows(pairs: list[tuple[int, int]]) -> Numbers:
    return np.array(pairs, int).reshape(-1, 2).T


def _other_lines(text: Text, lines: Numbers) -> list[int]:
    return sorted(set(range(len(text.lines))).difference(lines.tolist()))


@dataclass(slots=True)
class _Line:
    text: Text
    number: int
    wording: str
    is_last: bool  # of its wording, and so perhaps the final result
    section: int = 0  # how many landmarks come before it

    @property
    def step(self) -> str | None:
        return self.text.step_of(self.number)


_Key = Callable[[_Line], Hashable]


class _LineMatcher:
    """Pairs lines in several passes, the surest first. Each pass takes time by their number."""

    def __init__(self, ours: Text, theirs: Text) -> None:
        self._ours, self._theirs = _lines_of(ours), _lines_of(theirs)  # those still unpaired
        self._pairs: list[tuple[int, int]] = []

    def match(self, periodic: Collection[str], by_step: Collection[str]) -> list[tuple[int, int]]:
        def step(line: _Line) -> Hashable:
            if line.wording not in by_step:
                return None
            if line.wording in periodic and line.step is None and not line.is_last:
                return None
            return line.wording, line.step

        self._match_by(step)
        for lines in (self._ours, self._theirs):
            lines[:] = [line for line in lines if line.wording not in by_step]
        if _first_words(self._ours) == _first_words(self._theirs):
            self._match_by(lambda line: "in order")
            return sorted(self._pairs)

        # Wordings that both have equally often are landmarks. Other lines match between two.
        landmark = self._where_even(lambda line: line.wording)
        for lines in (self._ours, self._theirs):
            passed = 0
            for line in lines:
                if landmark(line) is not None:
                    passed += 1
                line.section = passed
        self._match_by(landmark)
        self._match_by(self._where_even(lambda line: line.section))
        self._match_by(lambda line: (line.section, line.wording, line.step))
        self._match_by(lambda line: (line.section, line.wording))
        self._match_by(lambda line: line.wording)
        self._match_by(lambda line: (line.section, first_word(line.wording)))
        self._match_by(self._where_even(lambda line: line.section))
        return sorted(self._pairs)

    def _where_even(self, key: _Key) -> _Key:
        """Keep a key only where both texts have it equally often."""
        ours, theirs = Counter(map(key, self._ours)), Counter(map(key, self._theirs))
        return lambda line: key(line) if ours[key(line)] == theirs[key(line)] else None

    def _match_by(self, key: _Key) -> None:
        """Pair the lines that have the same key, in their order. None is no key."""
        waiting = map_reduce(self._theirs, key, reducefunc=deque)
        waiting.pop(None, None)
        unpaired, taken = [], set()
        for line in self._ours:
            if candidates := waiting.get(key(line)):
                other = candidates.popleft().number
                taken.add(other)
                self._pairs.append((line.number, other))
            else:
                unpaired.append(line)
        self._ours = unpaired
        self._theirs = [line for line in self._theirs if line.number not in taken]


def _lines_of(text: Text) -> list[_Line]:
    last = {wording: n for n, wording in enumerate(text.wordings)}
    return [_Line(text, n, wording, last[wording] == n) for n, wording in enumerate(text.wordings)]


def _first_words(lines: list[_Line]) -> list[str]:
    return [first_word(line.wording) for line in lines]


def _pair_tokens(
    ours: Text, theirs: Text, a: int, b: int
) -> tuple[list[tuple[int, int]], list[Rewording]]:
    """Return the slots that correspond in two lines of different wording, and what differs."""
    our_slots, their_slots = ours.slots_by_token(a), theirs.slots_by_token(b)
    slots, rewordings = [], []
    for is_equal, our_span, their_span in _spans(_typed_tokens(ours, a), _typed_tokens(theirs, b)):
        if not is_equal:
            rewordings.append(Rewording((a, b), (our_span, their_span)))
            continue
        for mine, other in zip(our_span, their_span, strict=True):
            if mine in our_slots:
                slots.append((our_slots[mine], their_slots[other]))
    if len(our_slots) == len(their_slots):  # then the values pair up, whatever the words
        slots = list(zip(ours.slots_of(a), theirs.slots_of(b), strict=True))
    return slots, rewordings


def _typed_tokens(text: Text, line: int) -> list[str]:
    """Mark the codes among a line's tokens, so that a time is not matched with a number."""
    tokens = text.tokens(line)
    for position, slot in text.slots_by_token(line).items():
        if text.is_code[slot]:
            tokens[position] = "<code>"
    return tokens


def _spans(ours: list[str], theirs: list[str]) -> Iterator[tuple[bool, range, range]]:
    """Cut two lists of tokens into stretches that are equal, and stretches that are not."""
    if max(len(ours), len(theirs)) <= _MOST_TOKENS:
        matcher = difflib.SequenceMatcher(None, ours, theirs, autojunk=False)
        for kind, a, a_end, b, b_end in matcher.get_opcodes():
            yield kind == "equal", range(a, a_end), range(b, b_end)
        return
    head = ilen(longest_common_prefix([ours, theirs]))
    tail = ilen(longest_common_prefix([reversed(ours[head:]), reversed(theirs[head:])]))
    our_tail, their_tail = len(ours) - tail, len(theirs) - tail
    yield True, range(head), range(head)
    yield False, range(head, our_tail), range(head, their_tail)
    yield True, range(our_tail, len(ours)), range(their_tail, len(theirs))


def racing_lines(first: Text, second: Text) -> SortKeys:
    """Find the lines that workers print in whatever order they finish.

    Two runs have the same values in a column of such lines, in another order.
    """
    keys = {}
    others = _lines_by_wording(second)
    for wording, lines in _lines_by_wording(first).items():
        if len(lines) < 2 or len(lines) != len(others.get(wording, ())):
            continue
        most_values = 1
        for column in range(min(wording.count(SLOT), _MOST_COLUMNS)):
            ours, theirs = _column(first, lines, column), _column(second, others[wording], column)
            # A few values that repeat may be a result that wobbles, and not an id.
            is_id = len(set(ours)) > max(most_values, len(ours) / 2)
            if is_id and ours != theirs and sorted(ours) == sorted(theirs):
                keys[wording], most_values = column, len(set(ours))
    return keys


def shuffled_lines(ours: Text, theirs: Text) -> SortKeys:
    """Find the lines that two cells have alike but for their order, and that name their subject."""
    if ours.lines == theirs.lines or sorted(ours.lines) != sorted(theirs.lines):
        return {}
    keys = {}
    for wording, column in racing_lines(ours, theirs).items():
        if wording.count(SLOT) > 1 and any(map(str.isalpha, wording)):
            keys[wording] = column
    return keys


def in_order(text: Text, keys: SortKeys) -> Text:
    """Sort the lines of each of these wordings among themselves."""
    if not keys:
        return text
    order = np.arange(len(text.lines))
    for wording, lines in _lines_by_wording(text).items():
        if wording in keys:
            ranks = np.argsort(_column(text, lines, keys[wording]), kind="stable")
            order[lines] = order[lines][ranks]
    return text.keeping(order.tolist())


def _lines_by_wording(text: Text) -> dict[str, list[int]]:
    return map_reduce(range(len(text.lines)), text.wordings.__getitem__)


def _column(text: Text, lines: list[int], column: int) -> list[str]:
    return list(text.slots[text.starts[lines] + column])
