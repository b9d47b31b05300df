"""An exception that ends a thread."""

import sys

from . import wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any


def watch(threading: "Any") -> None:
    default_hook = getattr(threading, "excepthook", None)  # new in Python 3.8

    def bootstrap(real: "Any", thread: "Any") -> None:
        def on_error(error: BaseException) -> None:
            # A daemon may trip over what the exit of the program takes away.
            if thread.daemon and not threading.main_thread().is_alive():
                return
            hook = getattr(threading, "excepthook", None)
            if hook is default_hook or _is_a_librarys(hook):
                _report(error)

        run_watched(thread, on_error, lambda: real(thread))

    wrap(threading.Thread, "_bootstrap_inner", bootstrap)


def run_watched(worker: "Any", on_error: "Any", bootstrap: "Any") -> "Any":
    """Start a thread or a process, whose `bootstrap` only prints what its `run` method raises."""
    real, had_its_own = worker.run, "run" in vars(worker)

    def run() -> None:
        if had_its_own:
            worker.run = real
        else:
            del worker.run
        try:
            real()
        except BaseException as error:
            on_error(error)
            raise

    worker.run = run
    return bootstrap()


def start_bare_thread(real: "Any", function: "Any", *arguments: "Any") -> "Any":
    if getattr(function, "__module__", None) == "threading":
        return real(function, *arguments)

    def run(*arguments: "Any", **options: "Any") -> None:
        try:
            function(*arguments, **options)
        except Exception as error:
            _report(error)
            raise

    from . import callers

    return real(run if callers.is_scripts(callers.caller()) else function, *arguments)


def _is_a_librarys(hook: "Any") -> bool:
    """Such a hook only shows the exception in another way."""
    from . import callers

    code = getattr(hook, "__code__", None)
    return code is not None and callers.is_installed(code.co_filename)


def _report(error: BaseException) -> None:
    if sys.is_finalizing() or (isinstance(error, SystemExit) and not error.code):
        return
    from . import ledger

    if not ledger.is_in_a_test():
        ledger.report("a thread", traceback=ledger.traceback_of(error))
