"""Keeping each failure until the script looks at it, and writing down those that it never did."""

import os
import sys

from . import at_the_end, callers

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

WORK = "_repromatrix_work"  # the attribute that ties a future, a process or a result to its Work
_OUTPUT = os.environ.get("REPROMATRIX_OUTPUT", "")
_TRACEBACKS = os.path.join(_OUTPUT, "tracebacks")
_unseen: "dict[Work, tuple[int, str]]" = {}  # each with its exit status and its traceback


class Work:
    """Stands for something that can fail without ending the script."""

    def __init__(self, what: str, is_silent: bool = False) -> None:
        self.what, self.pid = what, os.getpid()
        self.is_silent = is_silent  # its error is printed nowhere
        self.is_seen = is_in_a_test()

    def fail(self, status: int = 0, traceback: str = "") -> None:
        _unseen.setdefault(self, (status, traceback))
        if self.is_seen:  # checked last, since another thread may be looking right now
            self.see()

    def raised(self, error: BaseException) -> None:
        if not self.is_seen and self not in _unseen:
            self.fail(traceback=traceback_of(error))

    def see(self) -> None:
        self.is_seen = True
        _unseen.pop(self, None)

    def __reduce__(self) -> "Any":
        """A result that is sent to another process may be read there."""
        self.see()
        return bool, ()


def is_in_a_test() -> bool:
    """A pytest test may make things fail on purpose, and it gives its own verdict."""
    return "PYTEST_CURRENT_TEST" in os.environ


def work_of(thing: "Any") -> "Work | None":
    found: Work | None = vars(thing).get(WORK)
    return found


def see(thing: "Any") -> None:
    work = work_of(thing)
    if work:
        work.see()


def watch_reads(kind: type, name: str, unless_by: "tuple[str, ...]") -> None:
    """Take a read of this attribute as a look at the work, unless one of these modules reads it."""
    is_finalizing = sys.is_finalizing  # by then, this module's own names may be gone

    def read(thing: "Any") -> "Any":
        fields = thing.__dict__
        if name not in fields:
            raise AttributeError(name)
        if not is_finalizing() and WORK in fields and fields[name]:
            frame = callers.caller()
            # These read it for their own caller.
            if frame and frame.f_code.co_name in ("wasSuccessful", "check_returncode"):
                frame = frame.f_back
            if callers.module_of(frame) not in unless_by:
                see(thing)
        return fields[name]

    def write(thing: "Any", value: "Any") -> None:
        thing.__dict__[name] = value

    setattr(kind, name, property(read, write))


def traceback_of(error: BaseException) -> str:
    try:
        lines = __import__("traceback").format_exception(type(error), error, error.__traceback__)
    except Exception:  # Python is shutting down, or the case has a module of that name
        return f"{type(error).__name__}: {error}"
    return "".join(lines)[-100_000:]


def leave_traceback(error: BaseException) -> None:
    """Say why this process ends. Whether that is a failure depends on what its parent does."""
    try:
        os.makedirs(_TRACEBACKS, exist_ok=True)
        text = f"{_python_above()}\n{traceback_of(error)}"
    except OSError:
        return
    _append(os.path.join(_TRACEBACKS, str(os.getpid())), text)


def _python_above() -> int:
    """Find the Python that started this one, perhaps through shells. Each has a stack file."""
    pid = os.getppid()
    while pid > 1 and not os.path.exists(os.path.join(_OUTPUT, f"stack-{pid}")):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                pid = int(file.read().rpartition(b") ")[2].split()[1])
        except OSError:
            return 0
    return pid


def pids_that_raised() -> "set[int]":
    return set(map(int, os.listdir(_TRACEBACKS))) if os.path.isdir(_TRACEBACKS) else set()


def traceback_left_by(pid: int) -> str:
    return _read_traceback(pid)[1]


def traceback_left_since(raised_before: "set[int]") -> str:
    """Return that of the last Python which this one started, if one has raised meanwhile."""
    for pid in sorted(pids_that_raised() - raised_before, reverse=True):
        starter, traceback = _read_traceback(pid)
        if starter == str(os.getpid()):
            return traceback
    return ""


def _read_traceback(pid: int) -> "tuple[str, str]":
    try:
        with open(os.path.join(_TRACEBACKS, str(pid)), "rb") as file:
            starter, _, traceback = file.read().decode(errors="replace").partition("\n")
    except OSError:
        return "", ""
    return starter, traceback


def report(what: str, status: int = 0, traceback: str = "", file: str = "failed-work") -> None:
    """Fail the cell. run/outcome.py reads this."""
    text = f"{status}\n{what}\n{traceback}".replace("\0", "")
    if _OUTPUT:
        _append(os.path.join(_OUTPUT, file), f"{text}\0")


def _append(path: str, text: str) -> None:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        os.write(descriptor, text.encode(errors="replace"))
        os.close(descriptor)
    except OSError:
        pass  # the disk is full, or the cell is over


def _report_the_first_unseen() -> None:
    for work, (status, traceback) in list(_unseen.items()):
        if work.pid == os.getpid():  # a forked child has its parent's too
            report(work.what, status, traceback)
            if work.is_silent:
                print(f"[repromatrix: {work.what} failed]\n{traceback}", file=sys.stderr)
            break
    _unseen.clear()


# A script can tell only that some worker of a pool has died, so they all share this.
pools_workers = Work("a pool's worker")
at_the_end.append(_report_the_first_unseen)
