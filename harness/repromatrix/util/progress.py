"""How the code that runs cells tells whoever is watching what it does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from repromatrix.model import Result


class Progress:
    """Receives news of a run, from any thread. This base class shows none of it."""

    def say(self, message: str) -> None:
        """Show a line that stays."""

    def expect(self, cells: int) -> None:
        """Note how many cells will run."""

    def working(self, key: str, activity: str) -> None:
        """Note that a task has begun, or has moved on to another activity."""

    def done(self, key: str, message: str | None = None) -> None:
        """Note that a task has ended."""

    def cell_done(self, label: str, result: Result) -> None:
        """Note a cell's result."""

    def hand_over_terminal(self, command: Sequence[str]) -> None:
        """Stop drawing, since a shell is about to open in which the user may run `command`."""

    @contextmanager
    def task(self, key: str, activity: str) -> Iterator[None]:
        self.working(key, activity)
        try:
            yield
        finally:
            self.done(key)
