"""A process of `multiprocessing` that raises or dies, by any start method."""

import atexit
import sys

from . import callers, children, ledger, wrap
from .threads import run_watched

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any


class LibrarysWorker(children.Child):
    """Is a worker whose death its library reports, or causes. Only an exception is left to us."""

    def counts(self, status: int, traceback: str) -> bool:
        return bool(traceback) and status > 0


class PoolsWorker(children.Child):
    """Is a worker that its pool replaces without a word."""

    def fail(self, status: int = 0, traceback: str = "") -> None:
        ledger.pools_workers.fail(status, traceback)


def watch(process: "Any") -> None:
    base = process.BaseProcess
    wrap(base, "start", _start)
    wrap(base, "_bootstrap", _bootstrap)
    real = base.exitcode.fget

    def exitcode(worker: "Any") -> "Any":
        status = real(worker)
        if status and not callers.module_of(callers.caller()).startswith("multiprocessing"):
            ledger.see(worker._popen)
        return status

    base.exitcode = property(exitcode, doc=base.exitcode.__doc__)


def _start(real: "Any", worker: "Any") -> None:
    starter = callers.module_of(callers.caller())
    # An executor fails the futures of a worker that dies.
    is_librarys = starter == "concurrent.futures.process" or callers.is_for_a_library()
    kind = PoolsWorker if starter == "multiprocessing.pool" else children.Child
    child = (LibrarysWorker if is_librarys else kind)("a worker process")
    real(worker)
    # Not on the process itself, which may be pickled.
    popen = getattr(worker, "_popen", None)
    if hasattr(popen, "__dict__") and worker.pid:
        setattr(popen, ledger.WORK, child)
        child.started(worker.pid)
        if getattr(popen, "returncode", None):  # another thread has waited for it already
            children.ended(worker.pid, worker._popen.returncode)


def _bootstrap(real: "Any", worker: "Any", *arguments: "Any", **options: "Any") -> "Any":
    def on_error(error: BaseException) -> None:
        if isinstance(error, Exception):
            ledger.leave_traceback(error)

    return run_watched(worker, on_error, lambda: real(worker, *arguments, **options))


def watch_forkserver(module: "Any") -> None:
    """These are children of the server, which sends their status through a pipe."""

    def poll(real: "Any", popen: "Any", *arguments: "Any", **options: "Any") -> "Any":
        status = real(popen, *arguments, **options)
        if status is not None:
            children.ended(popen.pid, status)
        return status

    wrap(module.Popen, "poll", poll)


def watch_exit(_: "Any") -> None:
    """A daemon may trip over what the exit of the program takes away, such as its manager."""

    @atexit.register  # after multiprocessing's own handler, and so it runs before
    def excuse_daemons() -> None:
        for worker in sys.modules["multiprocessing.process"].active_children():
            if worker.daemon:
                ledger.see(worker._popen)
