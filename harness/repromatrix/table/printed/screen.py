"""What stays of printed text once lines have been drawn over, as by a progress bar."""

import re

from repromatrix.causes.lines import printable

NumberedLine = tuple[int, str]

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
_WORD = re.compile(r"[^\W\d]+")


def last_state(text: str) -> list[NumberedLine]:
    """Return the lines that a terminal would show, and the last state of those that it erased."""
    if not _NEEDS_A_SCREEN.search(text):
        return list(enumerate(text.split("\n"), start=1))
    rows: list[list[NumberedLine]] = [[]]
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
        return not old.strip() and not new.strip()
    if any(bar.search(old) and bar.search(new) for bar in (_TQDM, _KERAS)):
        return True
    words = _WORD.search(old), _WORD.search(new)
    return (words[0] and words[0][0]) == (words[1] and words[1][0])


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
