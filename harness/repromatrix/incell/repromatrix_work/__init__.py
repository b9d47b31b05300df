"""Noticing work that failed beside the main thread, and that the script never looked at.

Every Python of a cell compiles this file. Each other one is loaded only once it is needed.
"""

import atexit
import os
import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

# Once the script imports a module, this function of ours is called with it.
_WATCHERS = {
    "threading": "threads.watch",
    "subprocess": "commands.watch",
    "multiprocessing.process": "workers.watch",
    "multiprocessing.util": "workers.watch_exit",
    "multiprocessing.popen_forkserver": "workers.watch_forkserver",
    "multiprocessing.pool": "futures.watch_pools",
    "concurrent.futures._base": "futures.watch",
    "asyncio.base_events": "tasks.watch",
    "mxnet": "engines.watch_mxnet",
    "unittest.result": "runners.watch_unittest",
    "doctest": "runners.watch_doctest",
    "pytest": "runners.watch_pytest",
}
at_the_end: "list[Any]" = []  # what to call as this process ends, the last one first
parts: "dict[str, Any]" = {}  # our modules that are loaded


def wrap(owner: "Any", name: str, wrapper: "Any") -> None:
    """Replace a function or a method. `wrapper` gets the real one, and then its arguments."""
    real = getattr(owner, name)

    def call(*arguments: "Any", **options: "Any") -> "Any":
        return wrapper(real, *arguments, **options)

    # Pickle finds a function by these, as in `pool.map(os.system, commands)`.
    is_method = isinstance(owner, type)
    call.__module__ = owner.__module__ if is_method else owner.__name__
    call.__qualname__ = f"{owner.__qualname__}.{name}" if is_method else name
    call.__name__, call.__doc__ = name, real.__doc__
    vars(call)["__wrapped__"] = real
    setattr(owner, name, call)


def _lazily(path: str) -> "Any":
    part, name = path.split(".")

    def call(*arguments: "Any", **options: "Any") -> "Any":
        if part not in parts:
            parts[part] = __import__(f"{__name__}.{part}", fromlist=[name])
        return getattr(parts[part], name)(*arguments, **options)

    return call


def _if_there_are_children(name: str) -> "Any":
    def call(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
        if "children" not in parts:
            return real(*arguments, **options)
        return getattr(parts["children"], name)(real, *arguments, **options)

    return call


def _end() -> None:
    if getattr(sys, "last_value", None):  # the exception that ends this process
        _lazily("ledger.leave_traceback")(sys.last_value)
    for step in reversed(at_the_end):
        step()


def _exit(real: "Any", status: int) -> None:
    """Forked workers end this way, which runs no exit handler."""
    try:
        _end()
    finally:
        real(status)


def start() -> None:
    after_import = __import__("repromatrix_imports").after_import
    for module, watcher in _WATCHERS.items():
        after_import(module, _lazily(watcher))
    # These are replaced now, since a script may take them with `from os import kill`.
    wrap(os, "fork", _lazily("children.fork"))
    wrap(os, "system", _lazily("commands.call"))
    wrap(__import__("_thread"), "start_new_thread", _lazily("threads.start_bare_thread"))
    for name in ("kill", "killpg"):
        wrap(os, name, _if_there_are_children(name))
    for name in ("wait", "waitpid", "wait3", "wait4"):
        wrap(os, name, _if_there_are_children("wait"))
    wrap(os, "_exit", _exit)
    atexit.register(_end)
