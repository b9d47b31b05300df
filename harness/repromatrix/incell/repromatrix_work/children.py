"""How each child process ended, and whether the script caused that or looked at it."""

import os
import sys

from . import at_the_end, callers, ledger, parts

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_ASKED_TO_END = (-1, -2, -13, -15)  # by SIGHUP, SIGINT, SIGPIPE or SIGTERM
_ENDING_SIGNALS = (1, 2, 3, 6, 9, 11, 15)  # the others tell a process something, or pause it
_running: "dict[int, Child]" = {}  # by pid
_signalled_groups: "set[int]" = set()  # the statuses that `killpg` may have caused


class Child(ledger.Work):
    """Stands for a child process. A status below zero is the signal that killed it."""

    def started(self, pid: int) -> None:
        self.own_pid = pid
        _running[pid] = self

    def ended(self, status: int) -> None:
        if status and not self.is_seen and not is_asked_for(status):
            traceback = ledger.traceback_left_by(self.own_pid)
            if self.counts(status, traceback):
                self.fail(status, traceback)

    def counts(self, status: int, traceback: str) -> bool:
        return True


def is_asked_for(status: int) -> bool:
    return status in _ASKED_TO_END or status in _signalled_groups


def ended(pid: int, status: int) -> None:
    child = _running.pop(pid, None)
    if child:
        child.ended(status)


def exit_status(wait_status: int) -> int:
    if os.WIFSIGNALED(wait_status):
        return -os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


def fork(real: "Any") -> int:
    is_scripts = callers.is_scripts(callers.caller())
    pid: int = real()
    if pid == 0:
        _running.clear()
    elif is_scripts:
        Child("a forked process").started(pid)
    return pid


def wait(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
    result = real(*arguments, **options)
    pid, status = result[:2]
    child = _running.get(pid)
    if child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
        frame = callers.caller()
        if status and frame and not callers.is_standard(frame) and not callers.drops_result(frame):
            child.see()
        ended(pid, exit_status(status))
    return result


def kill(real: "Any", pid: int, signal: int) -> None:
    """However a process takes a signal that it was sent, that is what the script asked for."""
    if pid <= 0:
        _signalled_groups.add(-signal)
    child = _running.get(pid)
    if child and signal in _ENDING_SIGNALS and _is_alive(pid):
        child.see()
    real(pid, signal)


def killpg(real: "Any", group: int, signal: int) -> None:
    _signalled_groups.add(-signal)
    if signal and group in _running and _is_alive(group):
        _running[group].see()
    real(group, signal)


def _is_alive(pid: int) -> bool:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return False


def _find_those_never_waited_for() -> None:
    for pid in list(_running):
        try:
            found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except OSError:
            continue
        if found:
            ended(pid, found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)


parts["children"] = sys.modules[__name__]  # from now on, `os.wait` and `os.kill` come here
at_the_end.append(_find_those_never_waited_for)
