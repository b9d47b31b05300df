"""Tests that a script runs by itself, and whose result it drops."""

from . import callers, ledger, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_UNITTEST = ("unittest.result", "unittest.runner", "unittest.case", "unittest.suite")


def watch_unittest(module: "Any") -> None:
    for name in ("addError", "addFailure", "addSubTest"):
        wrap(module.TestResult, name, _add)
    wrap(module.TestResult, "addUnexpectedSuccess", _add_unexpected_success)
    for name in ("failures", "errors", "unexpectedSuccesses"):
        ledger.watch_reads(module.TestResult, name, unless_by=_UNITTEST)


def _add(real: "Any", result: "Any", test: "Any", *details: "Any", **named: "Any") -> None:
    real(result, test, *details, **named)
    error = named["err"] if "err" in named else details[-1]
    if isinstance(error, tuple) and error[1] and hasattr(test, "id"):  # or else a subtest passed
        _work(result, test).raised(error[1])


def _add_unexpected_success(real: "Any", result: "Any", test: "Any") -> None:
    real(result, test)
    _work(result, test).raised(AssertionError("it was expected to fail, and passed"))


def _work(result: "Any", test: "Any") -> ledger.Work:
    work = ledger.work_of(result)
    if work is None or work.is_seen:
        work = ledger.Work(f"the test {test.id()}")
        setattr(result, ledger.WORK, work)
    return work


def watch_doctest(doctest: "Any") -> None:
    def run(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
        result = real(*arguments, **options)
        if result.failed and _is_dropped():
            failed = f"{result.failed} of {result.attempted} examples failed"
            ledger.Work("a doctest").raised(AssertionError(failed))
        return result

    for name in ("testmod", "testfile"):
        wrap(doctest, name, run)


def watch_pytest(pytest: "Any") -> None:
    def run(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
        status = real(*arguments, **options)
        if status and _is_dropped():
            ledger.Work("pytest.main()").fail(int(status))
        return status

    if hasattr(pytest, "main"):
        wrap(pytest, "main", run)


def _is_dropped() -> bool:
    frame = callers.caller()
    return callers.is_scripts(frame) and callers.drops_result(frame)
