"""Loaded by every Python in a cell, so it imports only what the interpreter has built in."""

import atexit
import faulthandler
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

STACK_SIGNAL = 23  # SIGURG: programs without a handler ignore it


def watch_for_hangs(output: str) -> None:
    path = os.path.join(output, f"stack-{os.getpid()}")
    faulthandler.register(
        STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
    )


def report_at_exit(output: str) -> None:
    """Sampling from outside can miss a short peak of memory, or a short use of the GPU."""
    try:
        with open("/proc/self/status", "rb") as status:
            kibibytes = {line.split()[0]: line.split()[1:2] for line in status}
        peak, mapped = (int(kibibytes.get(key, [0])[0]) << 10 for key in (b"VmHWM:", b"RssFile:"))
        if "mmap" in sys.modules:  # any of the peak may have been a file that is unmapped by now
            mapped = peak
        gpu = "none"
        is_simulated = "REPROMATRIX_SIMULATED" in os.environ  # and the simulator knows by itself
        if os.environ.get("REPROMATRIX_DEVICE") == "cuda" and not is_simulated:
            gpu = __import__("repromatrix_gpu_use").describe(output)
        with open(os.path.join(output, "exits"), "a") as exits:
            exits.write(f"{peak} {mapped} {gpu}\n")
        if "torch" in sys.modules:
            __import__("repromatrix_settings").write(output)
    except (OSError, AttributeError, ImportError):
        pass  # without this line the harness knows less, and says so


def mark_until_the_end(output: str) -> None:
    """Leave a file behind if native code ends the process with status 0, as Fortran can."""
    path, pid = os.path.join(output, "running"), os.getpid()
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o644))

    def reached_the_end() -> None:
        if os.getpid() == pid and os.path.exists(path):
            os.unlink(path)

    def marking(name: str) -> None:
        real = getattr(os, name)

        def call(*arguments: "Any", **options: "Any") -> "Any":
            if os.getpid() == pid and arguments == (0,):
                report_at_exit(output)
            reached_the_end()
            return real(*arguments, **options)

        setattr(os, name, call)

    atexit.register(reached_the_end)
    for name in ("_exit", "execv", "execve"):  # by these a script chooses its own end
        marking(name)


def load_shadowed_sitecustomize() -> None:
    here, path, this = os.path.dirname(__file__), sys.path[:], sys.modules.pop(__name__)
    sys.path[:] = [entry for entry in path if entry != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.path.insert(path.index(here), here)
        sys.modules.setdefault(__name__, this)


def start(output: str) -> None:
    try:
        faulthandler.enable(2)
        watch_for_hangs(output)
        if os.environ.pop("REPROMATRIX_MAIN", None):  # so its children do not have it
            mark_until_the_end(output)
    except OSError:
        return
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: watch_for_hangs(output))
    atexit.register(report_at_exit, output)
    if "REPROMATRIX_SUITE" not in os.environ:  # there, the tests say what failed
        __import__("repromatrix_work").start()
    if "REPROMATRIX_TRACE" in os.environ:
        __import__("repromatrix_trace.start").start.watch()


def make_comparable(output: str) -> None:
    if "REPROMATRIX_CLOCK" in os.environ:
        __import__("repromatrix_clock").start(os.environ["REPROMATRIX_CLOCK"])
    if "REPROMATRIX_SEED" in os.environ:
        __import__("repromatrix_seed").start(int(os.environ["REPROMATRIX_SEED"]), output)
    if output:
        __import__("repromatrix_warnings").watch(output)


if __name__ == "sitecustomize":
    make_comparable(os.environ.get("REPROMATRIX_OUTPUT", ""))
    if "REPROMATRIX_OUTPUT" in os.environ:
        start(os.environ["REPROMATRIX_OUTPUT"])
    if os.environ.get("REPROMATRIX_INSTALLED"):
        __import__("repromatrix_installed").install(os.environ["REPROMATRIX_INSTALLED"])
    load_shadowed_sitecustomize()
