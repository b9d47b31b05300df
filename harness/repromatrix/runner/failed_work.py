"""Reading what a cell's Pythons wrote down of work that failed beside the main thread."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class FailedWork:
    """Holds a thread, a process, a future or a test that failed, and that nobody looked at."""

    what: str  # as in "a thread"
    status: int  # of a process; below zero, the signal that killed it
    output: str  # its traceback, or the end of what a shell line printed


def read_failed_work(output: Path) -> FailedWork | None:
    return _first(output / "failed-work")


def read_failed_shell_line(output: Path) -> FailedWork | None:
    """Return the line that stopped a notebook, if one did."""
    return _first(output / "failed-shell-line")


def _first(path: Path) -> FailedWork | None:
    if not path.is_file():
        return None
    with path.open(errors="replace") as file:
        entry = file.read(1 << 20).partition("\0")[0]
    try:
        status, what, text = entry.split("\n", 2)
        return FailedWork(what, int(status), text)
    except ValueError:  # its process was killed while writing
        return FailedWork("a thread or a process", 0, "an error that was not recorded")
