"""A task or a callback of asyncio whose exception the script never asks for."""

import sys

from . import at_the_end, ledger, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_TASK = "a task that nobody awaited"


def watch(base_events: "Any") -> None:
    wrap(base_events.BaseEventLoop, "default_exception_handler", _on_unhandled)
    wrap(base_events.BaseEventLoop, "run_forever", _run)


def _on_unhandled(real: "Any", loop: "Any", context: "dict[str, Any]") -> None:
    # The loop also tells of connections that were lost, which is no work of the script's.
    if not sys.is_finalizing() and ("future" in context or "handle" in context):
        _report(_TASK if "future" in context else "a callback", loop, context.get("exception"))
    real(loop, context)


def _report(what: str, loop: "Any", error: "Any") -> None:
    is_cancelled = type(error).__name__ == "CancelledError"  # an Exception up to Python 3.7
    is_handled = getattr(loop, "_exception_handler", None) is not None
    if isinstance(error, Exception) and not (is_cancelled or is_handled or ledger.is_in_a_test()):
        ledger.report(what, traceback=ledger.traceback_of(error))


def _run(real: "Any", loop: "Any") -> None:
    if _find_those_still_held not in at_the_end:
        at_the_end.append(_find_those_still_held)
    real(loop)


def _find_those_still_held() -> None:
    """A task tells of its exception only as it is freed, which may be too late, or never."""
    kind = sys.modules["asyncio"].Future
    for thing in __import__("gc").get_objects():
        if issubclass(type(thing), kind) and getattr(thing, "_log_traceback", False):
            _report(_TASK, thing._loop, thing._exception)
