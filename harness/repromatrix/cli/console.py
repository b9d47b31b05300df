"""Terminal output. Progress is a live display on a terminal, and plain lines in a pipe."""

import contextlib
import os
import shlex
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from repromatrix.environments.request import describe
from repromatrix.errors import BuildFailedError, HarnessError
from repromatrix.model import Plan, Result
from repromatrix.util.progress import Progress
from repromatrix.util.text import count, one_line
from repromatrix.util.units import format_duration

PIPE_WIDTH = 100
_MOST_SHOWN = 12


def console_for(file: IO[str]) -> Console:
    sized = file.isatty() or os.environ.get("COLUMNS", "").isdigit()
    width = None if sized else PIPE_WIDTH
    return Console(file=file, width=width, markup=False, emoji=False, highlight=False)


class ConsoleProgress(Progress):
    """Shows a run's progress on standard error."""

    def __init__(self) -> None:
        self.console = console_for(sys.stderr)
        self.is_live = sys.stderr.isatty() and not self.console.is_dumb_terminal
        self._guard = threading.Lock()
        self._tasks: dict[str, tuple[str, float]] = {}
        self._total = self._finished = 0
        self.live = Live(self, console=self.console, transient=True, redirect_stdout=False)

    def say(self, message: str) -> None:
        if self.is_live:
            self.console.print(Text(one_line(message)))
        else:
            sys.stderr.write(one_line(message) + "\n")

    def expect(self, cells: int) -> None:
        self._total = cells

    def working(self, key: str, activity: str) -> None:
        with self._guard:
            if self._tasks.get(key, ("", 0))[0] == activity:
                return
            self._tasks[key] = activity, time.monotonic()
        if not self.is_live:
            self.say(activity)

    def done(self, key: str, message: str | None = None) -> None:
        with self._guard:
            self._tasks.pop(key, None)
        if message and not self.is_live:
            self.say(message)

    def cell_done(self, label: str, result: Result) -> None:
        with self._guard:
            self._finished += 1
            position = f"[{self._finished}/{self._total}]"
        took = "" if result.seconds is None else f" in {format_duration(result.seconds)}"
        took = f", reused from {result.reused_from}" if result.reused_from else took
        outcome = f"simulated: {result.simulation.outcome}" if result.simulation else result.outcome
        self.say(f"{position} {label}: {outcome}{took}")

    def hand_over_terminal(self, command: Sequence[str]) -> None:
        self.say("This folder is a private copy, removed on exit. The case's command is:")
        self.say(shlex.join(command))
        self.live.stop()

    def __rich__(self) -> Group:
        with self._guard:
            tasks = list(self._tasks.values())
        lines = [
            Text.assemble(
                (f"{time.monotonic() - since:5.0f}s ", "cyan"),
                one_line(activity),
                no_wrap=True,
                overflow="ellipsis",
            )
            for activity, since in tasks[:_MOST_SHOWN]
        ]
        if self._total:
            lines.append(Text(f"{self._finished} of {self._total} cells done", "bold"))
        return Group(*lines)


@contextlib.contextmanager
def showing_progress() -> Iterator[ConsoleProgress]:
    progress = ConsoleProgress()
    with progress.live if progress.is_live else contextlib.nullcontext():
        yield progress


# The summary that `lock` and `build` print: the variants that they could not make, and why.


def report_variants(
    plan: Plan, problems: Mapping[str, Exception | None], place: Path, done: str
) -> int:
    """`problems` has an entry for each variant. Return the command's exit status."""
    variants = ((plan.variants[key], problem) for key, problem in problems.items())
    by_title = {(variant.stack, describe(variant)): problem for variant, problem in variants}
    for (_, title), problem in by_title.items():
        if problem:
            status = "error" if isinstance(problem, HarnessError) else "unavailable"
            status = "fail" if isinstance(problem, BuildFailedError) else status
            print(one_line(f"{status}: {title}: {problem}"))
    made = [stack for (stack, _), problem in by_title.items() if not problem]
    print(f"{place}: {len(made)} of {count(len(by_title), 'variant')} {done}.")
    if any(isinstance(problem, HarnessError) for problem in problems.values()):
        return 3
    if any(isinstance(problem, BuildFailedError) for problem in problems.values()):
        return 1
    return 3 if any(stack not in made for stack, _ in by_title) else 0
