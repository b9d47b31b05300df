"""The parts of a matrix file that `init` is about to write, each with its comment."""

import json
import re
import sys
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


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
