"""Splitting printed text into the wording of each line, and the values that stand in it.

A value is a number, or a code: something with digits that has no size, such as a date or an id.
A line's wording is the line with a slot in place of each value.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from repromatrix.store.series import Numbers
from repromatrix.util.text import printable

WORD = re.compile(r"[^\W\d]+")
# How loggers mark a warning.
WARNING = re.compile(r"\bWARN(?:ING)?\b(?!:root:)|Warning[:\]]|^\[W[ \d]|^W\d{4} |^\S+ ?\S*: W ")
SLOT = "\0"  # stands for a value in a wording
_VALUE = re.compile(
    r"""(?=[-+.\w<])(?:
        (?<![\w.]) (-?\d+\.\d+) (?![\w.])  # the usual number comes first, for speed
      | ( <(?:version|pid)\ [^\s>]+> | <environment>[^\s'",;|()]*
        | (?<!\w)(?:
            \d{4}[-/]\d\d[-/]\d\d(?:(?:[T_]\d\d[-:]|\ \d\d:)\d\d(?:[-:]\d\d(?:[.,]\d+)?)?)?
          | \d\d?/\d\d?/(?:\d{4}|\d\d(?=,?\ \d\d?:\d\d))
          | \d+:\d\d:\d\d(?:[.,]\d+)? | \d\d?:\d\d(?!\.?\d)
          | 20\d\d[01]\d[0-3]\d(?:[-_T]?\d{6})?(?![\w.])
          | [0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12} | cuda:\d+ | \w+\.py:\d+
          | (?!\d+(?:e[-+]?\d{1,3})?\b)(?=[a-f]*\d)[0-9a-f]{7,}\b
          | (?<!\.)\d+(?:\.\d+){2,}\w* | \d+(?![eE]\d{1,3}\b)[^\W\d]+\d\w*
          | (?<!\.)[^\W\d]+\d\w*(?:\.\d+)* ))
      | ( (?:(?<![^\W\d])[-+]|(?<![\w.]))
          (?:(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d{1,3})?|(?i:nan|inf|infinity)\b) ))""",
    re.VERBOSE | re.ASCII,
)
_ONLY_NUMBERS = re.compile(r"[-+\d.e\n]*")
# How NumPy and torch write a value depends on their release and on the device.
_NOTATION = re.compile(
    r""",\s+(?:device='cuda:\d+'|grad_fn=<\w+>)
      | \bnp\.(?:(?:float|u?int)\d+|str_)\(([^()]*)\) | \bnp\.(True|False)_""",
    re.VERBOSE,
)
_TIMES_SIGN = re.compile(r"x(?<=\dx)(?<!\b0x)(?=\d)")  # as in 3x224x224
_THOUSANDS = re.compile(r"(?<![\w.,\[])\d{1,3}(?:,\d{3}){2,}\.\d+(?![\d.]|,\d)")
# Codes that name something. The others, such as dates, durations and checksums, may be results.
_NAME = re.compile(r"(?![0-9a-f]{7}|[A-Za-z_]{3,}0\.\d\d)(?:[A-Za-z_<]|0x|\d+\.\d+\.\d|\w+\.py:)")
_LONG_ROW = 30
# Padding and rules depend on how wide the numbers are. Other spaces are part of the text.
_PADDING = re.compile(r" ?([-─=])\1{3,} ?| ?([\0\[\]()|=:]) ?")
_CONTINUES_A_ROW = re.compile(r" +(?:[-+.\d]|nan|inf|dtype=|device=|grad_fn=)")
_TOKEN = re.compile(r"\w+|.")
_MARK = re.compile(r"<(?:version|pid) ([^\s>]+)>")

_UP = "\x1b[A"
_MOVES = re.compile(r"(\n|[\r\b]+|\x1b\[A)")
_NEEDS_A_SCREEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff━]| \[(?:\d\d:|[=>.]+\])")
# tqdm's own part of a bar, as in `40%|####  | 2/5 [00:01<00:02, 1.5it/s`.
_TQDM = re.compile(
    r"""(?<![\w.]) (?P<bar>\d+%\|[^|]*\|\ *)? (?P<count>\d[\w./]*) \ \[\d\d?:[\d:]+(?:<[\d:?]+)?
        (?:,\ *[\d.?]+[^,\]/]*/[^,\]]* | (?(bar)|(?!)))  # without a bar, it must have a rate
        (?P<results>(?:[^\[\]]|\[[^\[\]]*\])*) \]""",
    re.VERBOSE,
)
_KERAS = re.compile(r"\s*(\d+)/(\d+) (?:\[[=>.]+\]|━+)(?=.*(?:ETA|s/step))")

_NumberedLine = tuple[int, str]


@dataclass(frozen=True)
class Text:
    """The lines that are compared. A line's values are the slots `starts[n]:starts[n+1]`."""

    numbers: Sequence[int]  # of the lines, in what was printed
    lines: Sequence[str]
    wordings: Sequence[str]
    slots: Numbers  # each value as it was written
    values: Numbers  # and as a float, which is NaN for a code
    is_code: Numbers
    starts: Numbers

    def line_of(self, slot: int) -> int:
        return int(self.lines_of(np.array(slot)))

    def lines_of(self, slots: Numbers) -> Numbers:
        lines: Numbers = np.searchsorted(self.starts, slots, side="right") - 1
        return lines

    def slots_of(self, line: int) -> range:
        return range(self.starts[line], self.starts[line + 1])

    def slots_in(self, lines: Numbers) -> Numbers:
        """List the slots of these lines, one line after the other."""
        counts = np.diff(self.starts)[lines]
        before = np.cumsum(counts) - counts
        slots: Numbers = np.arange(counts.sum()) + np.repeat(self.starts[lines] - before, counts)
        return slots

    def has_number(self, line: int) -> bool:
        return not self.is_code[self.starts[line] : self.starts[line + 1]].all()

    def tokens(self, line: int) -> list[str]:
        return _TOKEN.findall(self.wordings[line])

    def slots_by_token(self, line: int) -> dict[int, int]:
        """Map each position in a line's tokens that holds a value to its slot."""
        positions = (n for n, token in enumerate(self.tokens(line)) if token == SLOT)
        return dict(zip(positions, self.slots_of(line), strict=True))

    def shown(self, line: int) -> str:
        return unmarked(self.lines[line])

    def column_of(self, slot: int) -> int:
        line = self.line_of(slot)
        for index, value in enumerate(_VALUE.finditer(self.lines[line]), start=self.starts[line]):
            if index == slot:
                return value.start()
        return 0

    def step_of(self, line: int) -> str | None:
        """Return the line's first number if it is a whole one, as a step or an epoch is."""
        for slot in self.slots_of(line):
            if not self.is_code[slot]:
                return self.slots[slot] if is_whole(self.slots[slot]) else None
        return None

    @cached_property
    def series(self) -> Numbers:
        """Number the slots so that those in the same place of the same wording share a number.

        So do all the slots of a long row.
        """
        first: dict[str, int] = {}  # where each wording's first line starts
        firsts = [first.setdefault(w, s) for w, s in zip(self.wordings, self.starts, strict=False)]
        offsets = np.array(firsts, int) - self.starts[:-1]
        counts = np.diff(self.starts)
        series = np.arange(len(self.slots)) + np.repeat(offsets, counts)
        in_long_row = np.repeat(counts > _LONG_ROW, counts)
        return np.where(in_long_row, np.repeat(self.starts[:-1], counts), series)

    def keeping(self, kept: list[int]) -> "Text":
        """Return these lines alone, in this order."""
        if kept == list(range(len(self.lines))):
            return self
        slots = self.slots_in(np.array(kept, int))
        return Text(
            [self.numbers[n] for n in kept],
            [self.lines[n] for n in kept],
            [self.wordings[n] for n in kept],
            self.slots[slots],
            self.values[slots],
            self.is_code[slots],
            np.cumsum([0, *np.diff(self.starts)[kept]]),
        )


def read_text(printed: str) -> Text:
    if _ONLY_NUMBERS.fullmatch(printed) and (column := _read_column(printed)):
        return column
    shown = [(number, line) for number, line in _last_state(printed) if line.strip()]
    if "[" in printed:
        shown = _unwrapped(shown)
    whole = "\n".join(line for _, line in shown)
    if "np." in whole or "tensor(" in whole:
        whole = _NOTATION.sub(r"\1\2", whole)
    whole = _TIMES_SIGN.sub(" x ", whole)
    whole = _THOUSANDS.sub(lambda number: number[0].replace(",", ""), whole)
    parts = _VALUE.split(whole)
    written, numbers, is_code = [], [], []
    for usual, code, other in zip(parts[1::4], parts[2::4], parts[3::4], strict=True):
        written.append(usual or code or other)
        numbers.append(usual or other or "nan")
        is_code.append(code is not None)
    spaced = SLOT.join(parts[::4]).split("\n") if shown else []
    plain = {wording: _PADDING.sub(r"\1\2", " ".join(wording.split())) for wording in set(spaced)}
    return Text(
        [number for number, _ in shown],
        whole.split("\n") if shown else [],
        [plain[wording] for wording in spaced],
        np.array(written, object),
        np.array(numbers, float),
        np.array(is_code, bool),
        np.cumsum([0, *(wording.count(SLOT) for wording in spaced)]),
    )


def _read_column(printed: str) -> Text | None:
    """Read a table's column of plain numbers, which may be very long, in one go."""
    lines = printed.split()
    first = 2 if printed.startswith("\n") else 1
    if printed.strip("\n").count("\n") != len(lines) - 1 or printed.startswith("\n\n"):
        return None
    try:
        values = np.array(lines, float)
    except ValueError:
        return None
    size = len(lines)
    return Text(
        numbers=range(first, first + size),
        lines=lines,
        wordings=[SLOT] * size,
        slots=np.array(lines, object),
        values=values,
        is_code=np.zeros(size, bool),
        starts=np.arange(size + 1),
    )


def _unwrapped(lines: list[_NumberedLine]) -> list[_NumberedLine]:
    """Join a row that NumPy or torch wrapped, since where it breaks depends on its digits."""
    rows: list[tuple[int, list[str]]] = []
    is_open = False
    for number, line in lines:
        if is_open and _CONTINUES_A_ROW.match(line):
            rows[-1][1].append(line.strip())
        else:
            rows.append((number, [line]))
            is_open = False
        if "[" in line or "]" in line:
            is_open = line.rfind("[") > line.rfind("]") or line.endswith("],")
    return [(number, " ".join(pieces)) for number, pieces in rows]


def _last_state(text: str) -> list[_NumberedLine]:
    """Return the lines that a terminal would show, and the last state of those that it erased."""
    if not _NEEDS_A_SCREEN.search(text):
        return list(enumerate(text.split("\n"), start=1))
    rows: list[list[_NumberedLine]] = [[]]
    row, number = 0, 1
    for piece in _MOVES.split(text):
        if piece == "\n":
            row, number = row + 1, number + 1
            if row == len(rows):
                rows.append([])
        elif piece == _UP:  # which nested bars do
            row = max(row - 1, 0)
        elif drawing := printable(piece):
            drawings = rows[row]
            if drawings and _is_redrawn(drawings[-1][1], drawing):
                drawings.pop()
            drawings.append((number, drawing))

    lines = []
    for drawings in rows:
        for position, (number, drawing) in enumerate(drawings, start=1):
            lines.append((number, _without_meter(drawing, is_last=position == len(drawings))))
    return lines


def _is_redrawn(old: str, new: str) -> bool:
    """Whether the new text is the old one's next state, and not another message in its place."""
    if not old.strip() or not new.strip():
        return old.strip() == new.strip()
    if any(bar.search(old) and bar.search(new) for bar in (_TQDM, _KERAS)):
        return True
    return first_word(old) == first_word(new)


def _without_meter(drawing: str, is_last: bool) -> str:
    """Keep what the script put around a bar. How far an erased bar had got is chance."""
    if bar := _KERAS.match(drawing):
        return f"{bar[2]}{drawing[bar.end() :]}" if bar[1] == bar[2] else ""
    if bar := _TQDM.search(drawing):
        if message := drawing[bar.end() :].strip():  # it was logged while the bar was still open
            return message
        count = bar["count"] if is_last else ""
        return f"{drawing[: bar.start()].rstrip()} {count}{bar['results']}"
    return drawing


def first_word(text: str) -> str:
    word = WORD.search(text)
    return word[0] if word else ""


def unmarked(text: str) -> str:
    return _MARK.sub(r"\1", text)


def is_marked(slot: str) -> bool:
    """Whether the worker knew it for the cell's own version, process id or file."""
    return slot.startswith("<")


def is_name(code: str) -> bool:
    return bool(_NAME.match(code))


def is_whole(number: str) -> bool:
    return number.lstrip("+-").isdigit()


def last_digit(number: str) -> float:
    """Return what one unit in the last printed digit is worth."""
    digits, _, exponent = number.lower().partition("e")
    return 10.0 ** min(int(exponent or 0) - len(digits.partition(".")[2]), 300)
