"""The parts of a matrix file that `init` is about to write, each with its comment."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet

from repromatrix.errors import UsageError


class DraftValue(NamedTuple):
    """Holds a value for the file, and the comment that goes beside it."""

    text: str
    note: str = ""


@dataclass(frozen=True)
class DraftStack:
    """Holds a stack for the file."""

    name: str
    about: str
    python: DraftValue
    cuda: tuple[DraftValue, ...] = ()
    as_of: DraftValue | None = None
    conda: dict[str, DraftValue] = field(default_factory=dict)
    packages: dict[str, DraftValue] = field(default_factory=dict)
    override: tuple[str, ...] = ()
    remarks: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()  # those of the remarks that `init` also prints
    cpu_only: bool = False  # for a stack without `cuda`, which would run on every target


NO_OUTPUTS = "# outputs: [result.npy]  # files to compare, in place of the numbers that it prints"


def guess(text: str, why: str) -> DraftValue:
    return DraftValue(text, f"guess: {why}")


def python_for(day: str | None) -> str:
    """Return the running Python's version, or for a past day one that most wheels supported."""
    minor = sys.version_info.minor
    if day:
        minor = max(6, min(minor, int(day[:4]) - 2013))
    return f"3.{minor}"


def case_name(script: Path) -> str:
    return re.sub(r"\W+", "_", script.stem)[:60]


def yaml_text(text: str) -> str:
    plain = re.fullmatch(r"[\w./][\w./-]*(?: [\w./-]+)*", text)
    return text if plain and text.lower() != "null" else json.dumps(text, ensure_ascii=False)


def yaml_list(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(yaml_text, texts))}]"


def yaml_line(depth: int, key: str, text: str = "", note: str = "") -> str:
    return f"{'  ' * depth}{key}: {text}".rstrip() + (f"  # {note}" if note else "")


def comment_lines(depth: int, *texts: str) -> list[str]:
    margin = f"{'  ' * depth}# "
    lines = []
    for text in texts:
        # A report may hold characters that YAML refuses, even in a comment.
        safe = "".join(letter if letter.isprintable() else " " for letter in text)
        lines += textwrap.wrap(safe, 100, initial_indent=margin, subsequent_indent=margin)
    return lines


def package_lines(packages: dict[str, DraftValue], note: str = "") -> list[str]:
    entries = [yaml_line(3, name, *value) for name, value in packages.items()]
    return [yaml_line(2, "packages", note=note), *entries] if entries else []


# Choosing the Pythons that a project or a script supports.


# Later ones are listed only if a project names them.
_NEWEST = 14
_OLDEST, _USUAL_OLDEST = 6, 10


def supported_pythons(
    requires: SpecifierSet, classifiers: Iterable[str], day: str | None, where: str
) -> list[str]:
    """List them, oldest first: from the lower bound to the newest that a classifier names."""
    pattern = re.compile(r"Programming Language :: Python :: 3\.(\d+)")
    named = [int(found[1]) for found in map(pattern.fullmatch, classifiers) if found]
    # A `!=` or an upper bound alone says nothing of how far back the project goes.
    has_floor = not requires.contains("2.0")
    allowed = {minor: text for minor in range(_OLDEST, 40) if (text := _spell(minor, requires))}
    if not allowed:
        raise UsageError(f"{where} requires Python {requires}, and cells need 3.6 or newer.")
    newest = min(max(named, default=0), max(allowed))
    # Classifiers that stop at the lower bound were most likely not kept up.
    if newest < min(allowed) or (has_floor and newest == min(allowed)):
        newest = min(_NEWEST, max(allowed))
    if day:  # since 3.9, each Python has come out in October
        newest = min(newest, int(day[:4]) - 2011 - (day[5:] < "11"))
    oldest = min(allowed) if has_floor else min([*named] or [_USUAL_OLDEST, newest])
    chosen = [text for minor, text in allowed.items() if oldest <= minor <= newest]
    return chosen or [allowed[min(allowed)]]


def _spell(minor: int, requires: SpecifierSet) -> str | None:
    """`3.10` means its newest release, so a bound such as `==3.10.4` needs the whole version."""
    if requires.contains(f"3.{minor}.99"):
        return f"3.{minor}"
    return next(iter(requires.filter(f"3.{minor}.{patch}" for patch in range(30, -1, -1))), None)
