"""Child processes that failed, where the script neither caused that nor looked at their status.

What a library starts is left to that library, since many probe the system with commands that fail.
"""

import atexit
import os
import sys

from . import at_the_end, module_of, wrap
from .failed_work import (
    TRACEBACKS,
    WORK,
    Work,
    caller,
    is_called_by_script,
    is_called_for_library,
    is_result_dropped,
    leave_traceback,
    origin,
    pool_workers,
    see,
    state_and_parent,
    watch_reads,
    watch_run,
    work_of,
)

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_ENDING_SIGNALS = (1, 2, 3, 6, 9, 11, 15)  # the others tell a process something, or pause it
_SIGPIPE = 13
_COMMAND_PREFIX = r"(?:\w+=\S*\ +|sudo\ +|time\ +)*(?:\S*/)?"
# These describe the machine, or tidy up. On a CPU, `nvidia-smi` is not even there.
_NO_WORK = r"""(?x:
    (?:nvidia-smi|rocm-smi|gpustat|lspci|lscpu|lsb_release|free|df|tree|clear|echo
      |pkill|killall|rm|rmdir|mkdir
      |(?:\S+\ -m\ |uv\ )?(?:pip3?|conda)\ (?:list|freeze|info))(?:\s|$)
  | (?:cat|ls|head)\ (?:-\S+\ )*/(?:proc|sys|etc|dev|usr/local/cuda)
  | (?:nvcc|gcc|g\+\+|cc|clang|cmake|java|conda)\ (?:--?version|-V)(?:\s|$)
)"""
# These answer "no" with status 1.
_QUESTION = r"(?:[ef]?grep|rg|which|whereis|type|command -[vV]|pgrep|(?:\S+ -m )?pip3? show)\s"

_running: "dict[int, Child]" = {}  # by pid
# The statuses of a process that was asked to end: by SIGHUP, SIGINT, SIGPIPE or SIGTERM, or by a
# signal that the script sent to a whole group.
_asked_to_end = {-1, -2, -13, -15}


class Child(Work):
    """A child process. A status below zero is the signal that killed it."""

    def started(self, pid: int) -> None:
        self.own_pid = pid
        _running[pid] = self

    def ended(self, status: int) -> None:
        if status and not self.is_seen and status not in _asked_to_end:
            _, traceback = _read_traceback(self.own_pid)
            self.fail(status, traceback)


def _ended(pid: int, status: int) -> None:
    child = _running.pop(pid, None)
    if child:
        child.ended(status)


def _find_those_never_waited_for() -> None:
    for pid in list(_running):
        try:
            found = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except OSError:
            continue
        if found:
            _ended(pid, found.si_status if found.si_code == os.CLD_EXITED else -found.si_status)


at_the_end.append(_find_those_never_waited_for)


def pids_that_raised() -> "set[int]":
    return set(map(int, os.listdir(TRACEBACKS))) if os.path.isdir(TRACEBACKS) else set()


def traceback_left_since(raised_before: "set[int]") -> str:
    """Return that of the last Python which this one started, if one has raised meanwhile."""
    for pid in sorted(pids_that_raised() - raised_before, reverse=True):
        starter, traceback = _read_traceback(pid)
        if starter == str(os.getpid()):
            return traceback
    return ""


def _read_traceback(pid: int) -> "tuple[str, str]":
    try:
        with open(f"{TRACEBACKS}/{pid}", "rb") as file:
            starter, _, traceback = file.read().decode(errors="replace").partition("\n")
    except OSError:
        return "", ""
    return starter, traceback


# These stand in for the functions of `os`.


def fork(real: "Any") -> int:
    is_scripts = is_called_by_script()
    pid: int = real()
    if pid == 0:
        _running.clear()
    elif is_scripts:
        Child("a forked process").started(pid)
    return pid


def wait(real: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    result = real(*args, **kwargs)
    pid, status = result[:2]
    child = _running.get(pid)
    if child and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
        frame = caller()
        if status and frame and origin(frame.f_code) != "standard" and not is_result_dropped():
            child.see()
        _ended(pid, _exit_status(status))
    return result


def kill(real: "Any", pid: int, signal: int) -> None:
    """A process that the script signals has not failed, whatever status it then ends with."""
    if pid <= 0:
        _asked_to_end.add(-signal)
    if signal in _ENDING_SIGNALS:
        _excuse_if_alive(pid)
    real(pid, signal)


def killpg(real: "Any", group: int, signal: int) -> None:
    _asked_to_end.add(-signal)
    if signal:
        _excuse_if_alive(group)
    real(group, signal)


def _excuse_if_alive(pid: int) -> None:
    child = _running.get(pid)
    if child and state_and_parent(pid)[0] != b"Z":
        child.see()


def _exit_status(wait_status: int) -> int:
    if os.WIFSIGNALED(wait_status):
        return -os.WTERMSIG(wait_status)
    return os.WEXITSTATUS(wait_status)


# A process of `multiprocessing`, by any start method.


class LibraryWorker(Child):
    """A library may kill its workers, and reports those that die. We report only an exception."""

    def fail(self, status: int = 0, traceback: str = "") -> None:
        if traceback and status > 0:
            super().fail(status, traceback)


class PoolWorker(Child):
    """A pool silently replaces a worker that dies."""

    def fail(self, status: int = 0, traceback: str = "") -> None:
        pool_workers.fail(status, traceback)


def watch_workers(process: "Any") -> None:
    base = process.BaseProcess
    wrap(base, "start", _start_worker)
    wrap(base, "_bootstrap", _bootstrap_worker)
    real = base.exitcode.fget

    def exitcode(worker: "Any") -> "Any":
        status = real(worker)
        if status and not module_of(caller()).startswith("multiprocessing"):
            see(worker._popen)
        return status

    base.exitcode = property(exitcode, doc=base.exitcode.__doc__)


def _start_worker(real: "Any", worker: "Any") -> None:
    starter, kind = module_of(caller()), Child
    # An executor fails the futures of a worker that dies.
    if starter == "concurrent.futures.process" or is_called_for_library():
        kind = LibraryWorker
    elif starter == "multiprocessing.pool":
        kind = PoolWorker
    child = kind("a worker process")
    real(worker)
    popen: Any = getattr(worker, "_popen", None)
    if hasattr(popen, "__dict__") and worker.pid:
        setattr(popen, WORK, child)  # not on the process itself, which may be pickled
        child.started(worker.pid)
        if getattr(popen, "returncode", None):  # another thread has waited for it already
            _ended(worker.pid, popen.returncode)


def _bootstrap_worker(real: "Any", worker: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    def on_error(error: BaseException) -> None:
        if isinstance(error, Exception):
            leave_traceback(error)

    watch_run(worker, on_error)
    return real(worker, *args, **kwargs)


def watch_forkserver(module: "Any") -> None:
    """These are children of the server, which sends their status through a pipe."""

    def poll(real: "Any", popen: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        status = real(popen, *args, **kwargs)
        if status is not None:
            _ended(popen.pid, status)
        return status

    wrap(module.Popen, "poll", poll)


def excuse_daemons(_: "Any") -> None:
    """A daemon may trip over what the exit of the program takes away, such as its manager."""

    @atexit.register  # after multiprocessing's own handler, and so it runs before
    def excuse() -> None:
        for worker in sys.modules["multiprocessing.process"].active_children():
            if worker.daemon:
                see(worker._popen)


# A command that the script itself starts.


class Command(Child):
    """It is created just before the command starts, from the arguments of the call."""

    def __init__(self, args: "Any", kwargs: "dict[str, Any]") -> None:
        given = args[0] if args else kwargs.get("args", "")
        words = given if isinstance(given, (list, tuple)) else [given]
        self.line = " ".join(os.fsdecode(w) if isinstance(w, bytes) else str(w) for w in words)
        is_redirected = kwargs.get("stdout") or kwargs.get("stderr") or kwargs.get("capture_output")
        super().__init__(quoted(self.line), is_silent=bool(is_redirected))
        self._raised_before = pids_that_raised()

    def ended(self, status: int) -> None:
        # A shell gives the status of its last command alone, as in `python train.py | tee log`.
        hides_status = " | " in self.line and "||" not in self.line
        status = _as_signal(status)
        if self.is_seen or status in _asked_to_end or not (status or hides_status):
            return
        traceback = traceback_left_since(self._raised_before)
        if is_cut_short(status, traceback):
            return
        if traceback or status < 0:
            self.fail(status, traceback)
        elif status and not is_harmless(self.line, status):
            # A script that takes another program's output, or hides it, is asking it a question.
            only_asks = self.is_silent and not _starts_with(r"python[\d.]*\s", self.line)
            if not only_asks:
                self.fail(status)


def watch_subprocess(subprocess: "Any") -> None:
    wrap(subprocess, "run", _run)
    wrap(subprocess, "call", call)
    wrap(subprocess.Popen, "__init__", _start_command)
    for name in ("wait", "poll"):
        wrap(subprocess.Popen, name, _wait_for_command)
    for kind in (subprocess.Popen, subprocess.CompletedProcess):
        watch_reads(kind, "returncode", unless_by=("subprocess",))


def call(real: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    """Stands in for `subprocess.call` and `os.system`, which return the status."""
    command = Command(args, kwargs) if is_called_by_script() else None
    status = real(*args, **kwargs)
    if command and is_result_dropped():
        command.ended(_exit_status(status) if real.__name__ == "system" else status)
    return status


def _run(real: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    command = Command(args, kwargs) if is_called_by_script() else None
    completed = real(*args, **kwargs)
    if command:
        status = vars(completed).get("returncode", 0)
        command.ended(status)
        if status:
            setattr(completed, WORK, command)
    return completed


def _start_command(real: "Any", process: "Any", *args: "Any", **kwargs: "Any") -> None:
    command = Command(args, kwargs) if is_called_by_script() else None
    real(process, *args, **kwargs)
    if command:
        setattr(process, WORK, command)
        command.started(process.pid)


def _wait_for_command(real: "Any", process: "Any", *args: "Any", **kwargs: "Any") -> "Any":
    status = real(process, *args, **kwargs)
    is_failed = bool(status and work_of(process))
    if is_failed and module_of(caller()) != "subprocess" and not is_result_dropped():
        see(process)
    return status


def quoted(line: str) -> str:
    program, space, rest = " ".join(line.split()).partition(" ")
    text = os.path.basename(program) + space + rest  # the program's folder differs between cells
    return f"`{text}`" if len(text) <= 80 else f"`{text[:77]}...`"


def _as_signal(status: int) -> int:
    """A shell gives 128 plus the signal that killed its command. Make that negative."""
    return 128 - status if 128 < status < 160 else status


def is_cut_short(status: int, traceback: str) -> bool:
    """Whether a command was stopped by its reader, as in `cat log | head`."""
    return _as_signal(status) == -_SIGPIPE or traceback.rstrip().endswith("Broken pipe")


def is_harmless(line: str, status: int) -> bool:
    """Whether a command's failure is only an answer, and no failure of the work.

    A line's status is that of its last statement, in which any part of an `&&` may fail.
    """
    import re  # only once a command has failed, since the script may not import it

    unquoted = re.sub(r"""("[^"]*"|'[^']*')""", "text", line)
    statement = re.split(r"\|\||;|\n", unquoted.strip().rstrip(";"))[-1]
    for pipeline in statement.split("&&"):
        command = pipeline.rpartition("|")[2].strip()
        if not (_starts_with(_NO_WORK, command) or is_question(command, status)):
            return False
    return True


def is_question(command: str, status: int) -> bool:
    return status == 1 and _starts_with(_QUESTION, command)


def _starts_with(program: str, command: str) -> bool:
    import re

    return bool(re.match(_COMMAND_PREFIX + program, command))
