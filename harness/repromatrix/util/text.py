"""Making any text safe to show, and wording counts and long lists."""

import re
from collections.abc import Sequence

_ESCAPES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|\x1b[()]?.")
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ufeff]")


def printable(text: str) -> str:
    """Remove escape codes and control characters, so that the text is safe to print."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def first_few(items: Sequence[str], most: int) -> list[str]:
    """Return the first `most` items, and then "and 3 more" if there are others."""
    if len(items) <= most:
        return list(items)
    return [*items[:most], f"and {len(items) - most:,} more"]


def list_some(names: Sequence[str], most: int = 5) -> str:
    """Return "a, b and 3 more"."""
    shown = first_few(names, most)
    return " ".join([", ".join(shown[:most]), *shown[most:]])
