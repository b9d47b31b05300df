"""The failures that are reported as a message and never as a traceback."""

import difflib
from collections.abc import Iterable

from repromatrix.util.credentials import without_credentials
from repromatrix.util.text import list_some


class ReproMatrixError(Exception):
    """Ends a command with a message and an exit status."""

    exit_status = 3


class UsageError(ReproMatrixError):
    """The input is wrong. The message names the place and the fix."""

    exit_status = 2


class _OutsideError(ReproMatrixError):
    """Quotes another program, whose message may show a URL with a token in it."""

    def __init__(self, message: str) -> None:
        super().__init__(without_credentials(message))


class HarnessError(_OutsideError):
    """An engine, a disk or an index failed, so the cell is `error` and never `fail`."""


class UnavailableError(_OutsideError):
    """The index answered and has no such build, so the cell is `unavailable`."""


class BuildFailedError(UnavailableError):
    """The user's own package does not build, so the cell fails with the cause `build-failure`."""

    def __init__(self, message: str, log: str) -> None:
        super().__init__(message)
        self.log = without_credentials(log)


class FrozenLockError(HarnessError):
    """An environment resolves to what the lock does not hold, and `--locked` forbids adding it."""


class NoMatchingHostError(HarnessError):
    """No host has the hardware of a cell's target, so the cell is `not-run`."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else all of them."""
    by_lower = {choice.lower(): choice for choice in choices}
    if close := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[close[0]]}'?"
    names = list(by_lower.values())
    if not names:
        return "There are none to choose from."
    return f"Choose from: {list_some(names, 25)}."
