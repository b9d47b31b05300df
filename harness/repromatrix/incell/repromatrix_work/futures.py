"""A task of an executor or of a pool whose exception the script never asks for."""

from . import callers, ledger, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_FUTURE = "a future that nobody read"
_broken_pool = ledger.Work(_FUTURE, is_silent=True)


def watch(base: "Any") -> None:
    _watch_new(base.Future, _FUTURE)
    wrap(base.Future, "set_exception", _set_exception)
    # To cancel it, as `map` does with the rest after an error, is to say that it does not matter.
    for name in ("result", "exception", "cancel"):
        wrap(base.Future, name, _look_at_future)


def _watch_new(kind: type, what: str) -> None:
    def create(real: "Any", thing: "Any", *arguments: "Any", **options: "Any") -> None:
        if not callers.is_for_a_library():
            setattr(thing, ledger.WORK, ledger.Work(what, is_silent=True))
        real(thing, *arguments, **options)

    wrap(kind, "__init__", create)


def _set_exception(real: "Any", future: "Any", exception: "Any") -> "Any":
    work = ledger.work_of(future)
    if work and isinstance(exception, BaseException):
        # A broken pool fails all of its futures, and to read one of them is to know that.
        if type(exception).__name__ in ("BrokenProcessPool", "BrokenThreadPool"):
            setattr(future, ledger.WORK, _broken_pool)
            if work.is_seen:
                _broken_pool.see()
            work = _broken_pool
        work.raised(exception)
    return real(future, exception)


def _look_at_future(real: "Any", future: "Any", *arguments: "Any", **options: "Any") -> "Any":
    # `wait` asks too, to know when to return.
    is_wait = (
        real.__name__ == "exception" and callers.module_of(callers.caller()) == real.__module__
    )
    if not is_wait:
        ledger.see(future)
    return real(future, *arguments, **options)


def watch_pools(pool: "Any") -> None:
    for kind in (pool.ApplyResult, pool.IMapIterator):
        _watch_new(kind, "a pool's task that nobody read")
    for kind in (pool.ApplyResult, pool.MapResult, pool.IMapIterator, pool.IMapUnorderedIterator):
        wrap(kind, "_set", _set_result)
    for name in ("get", "successful"):
        wrap(pool.ApplyResult, name, _look_at_pool_result)
    for name in ("next", "__next__"):
        wrap(pool.IMapIterator, name, _look_at_pool_result)


def _set_result(real: "Any", result: "Any", index: int, outcome: "Any") -> None:
    work = ledger.work_of(result)
    succeeded, value = outcome
    if work and not succeeded and not getattr(result, "_error_callback", None):
        work.raised(value)
    real(result, index, outcome)


def _look_at_pool_result(real: "Any", result: "Any", *arguments: "Any", **options: "Any") -> "Any":
    ledger.see(result)
    try:
        return real(result, *arguments, **options)
    except Exception as error:
        # A task whose worker died never ends, so a timeout is how a script finds that out.
        if type(error).__module__ == "multiprocessing.context":
            ledger.pools_workers.see()
        raise
