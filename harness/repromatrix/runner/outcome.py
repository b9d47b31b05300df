"""Deciding whether an attempt passed, and if not, why.

What the harness saw outranks the log, and the log's fatal error outranks a signal.
"""

import re
import signal
import tempfile
from dataclasses import dataclass

from repromatrix.causes.classify import classify, exit_handler_failure
from repromatrix.causes.facts import Setup
from repromatrix.errors import HarnessError
from repromatrix.model import Case, Failure, PytestResult
from repromatrix.runner.attempt import Attempt
from repromatrix.runner.cell_output import read_stacks, where_it_stood
from repromatrix.runner.failed_work import FailedWork, read_failed_shell_line, read_failed_work
from repromatrix.runner.spec import CellSpec
from repromatrix.runner.suite import Suite, read_suite
from repromatrix.store.records import Records, read_records
from repromatrix.units import format_duration, format_size

_PYTEST_INTERRUPTED, _PYTEST_NO_TESTS = 2, 5
_FULL, _NEARLY_FULL = 1 << 20, 1 << 30
# unittest exits 0 if it skipped every test, and before Python 3.12 if it found none.
_RAN_NO_TESTS = re.compile(r"(?m)^Ran (?:0 tests in \d|(\d+) tests? in .*\n\nOK \(skipped=\1\))")
_NOTEBOOK_CELL = re.compile(r'File "[^"]*\.(?i:ipynb), (cell \d+)", line \d+(?:, in <module>)?\n')


@dataclass(frozen=True)
class Outcome:
    """Holds one attempt at a cell, with the decision on whether it passed."""

    seen: Attempt
    records: Records
    failure: Failure | None
    tests: tuple[PytestResult, ...] = ()
    only_tests_failed: bool = False
    stopped_early: str | None = None  # says which tests did not run, unless the cause explains it


def decide(spec: CellSpec, seen: Attempt, setup: Setup) -> Outcome:
    """Raises HarnessError if the case failed because a disk was full."""
    records = read_records(seen.output / "records")
    suite = read_suite(seen.output, setup) if spec.runs_pytest else None
    outcome = _decide(spec, seen, records, suite, setup)
    if outcome.failure:
        _require_room(seen)
    return outcome


def _decide(
    spec: CellSpec, seen: Attempt, records: Records, suite: Suite | None, setup: Setup
) -> Outcome:
    # Where pytest is a `run` command, it is judged like any command, but it must finish.
    tests = suite.tests if suite and spec.case.is_pytest else ()
    if ended := _ended_by_us(spec.case, seen):
        return Outcome(seen, records, ended, tests)
    assert seen.status is not None
    if _signal_of(seen.status):
        return Outcome(seen, records, _placed(_from_log(seen, records, setup), tests), tests)
    # A module that cannot be imported stops pytest, and is itself a failure to be expected or not.
    stopped = suite.stopped_early if suite and not suite.failed_to_collect else None
    failed = next((test for test in tests if test.failure), None)
    if failed and failed.failure:
        # A failed test can explain a missing record or an unused GPU, but not these.
        other = (suite and suite.failure) or _exit_handler(seen, setup) or _not_finite(records)
        if seen.status > _PYTEST_INTERRUPTED:
            stopped = stopped or f"pytest itself failed, with status {seen.status}"
        own = failed.failure.reworded(lambda evidence: f"{failed.id}: {evidence}")
        return Outcome(seen, records, other or own, tests, not other, stopped)
    if seen.status and not (suite and seen.status == _PYTEST_NO_TESTS):
        failure = _from_log(seen, records, setup)
        if not (stopped and suite and suite.tests):
            return Outcome(seen, records, failure, tests)
        if failure.cause != "unknown" or not spec.case.is_pytest:
            return Outcome(seen, records, failure, tests, stopped_early=stopped)
    if stopped:
        failure = Failure(cause="no-data", evidence=f"pytest stopped early: {stopped}")
        return Outcome(seen, records, failure, tests, stopped_early=stopped)
    found = (
        _failed_work(read_failed_work(seen.output), seen, setup)
        or (suite and suite.failure)
        or _exit_handler(seen, setup)
        or _not_finite(records)
        or _no_data(spec.case, seen, records, suite)
    )
    if not found and spec.target.gpu and seen.gpu_used is False:
        found = Failure(cause="no-gpu", evidence=f"exited 0, but {seen.gpu_evidence}")
    return Outcome(seen, records, found, tests)


def _require_room(seen: Attempt) -> None:
    # A program may have removed its large file by now, but then it has said what happened.
    said_so = "No space left on device" in seen.log[-(1 << 20) :]
    if "Disk quota exceeded" in seen.log[-(1 << 20) :]:
        raise HarnessError("Your disk quota was used up while the cell ran. Free some of it.")
    for path, free in seen.free_bytes.items():
        if free < (_NEARLY_FULL if said_so else _FULL):
            if seen.output.is_relative_to(path):
                place, fix = tempfile.gettempdir(), "set TMPDIR to a larger one"
            else:
                place, fix = f"the mount {path}", "mount a folder on a larger one"
            raise HarnessError(
                f"The disk of {place} was full while the cell ran. Free some, or {fix}."
            )


def _ended_by_us(case: Case, seen: Attempt) -> Failure | None:
    if seen.out_of_memory:
        limit = f"its memory limit of {format_size(case.memory)}" if case.memory else "memory"
        return Failure(cause="host-oom", evidence=f"ran out of {limit}")
    if seen.timed_out:
        place = where_it_stood(read_stacks(seen.output))
        stood = f"the stack stood in {place}" if place else "no Python gave its stack"
        timeout = format_duration(case.timeout)
        return Failure(cause="hang", evidence=f"still running after {timeout}; {stood}")
    return None


def _signal_of(status: int) -> str | None:
    """Shells and container inits report a signal as 128 plus its number."""
    number = -status if status < 0 else status - 128
    return signal.Signals(number).name if 0 < number < 32 else None


def _from_log(seen: Attempt, records: Records, setup: Setup) -> Failure:
    assert seen.status is not None
    if shell_line := _failed_work(read_failed_shell_line(seen.output), seen, setup):
        return shell_line
    found = classify(seen.log, setup)
    failure = found.failure(f"exit status {seen.status}, and no output")
    if killer := _signal_of(seen.status):
        if found.cause in ("unknown", "crash"):
            return _killed(failure, killer, setup)
        if (former := found.under_first_release) and former.cause in ("unknown", "crash"):
            failure = failure.also_known_as(_crash(former, killer))
    elif not_finite := _not_finite(records):
        if found.cause == "unknown":
            return not_finite
        if (former := found.under_first_release) and former.cause == "unknown":
            failure = failure.also_known_as(not_finite)
    cells = _NOTEBOOK_CELL.findall(seen.log[-(1 << 20) :])
    return failure.reworded(lambda evidence: f"{cells[-1]}: {evidence}") if cells else failure


def _failed_work(work: FailedWork | None, seen: Attempt, setup: Setup) -> Failure | None:
    if work is None:
        return None
    if killer := _signal_of(work.status):
        # Its last words are in the log, where any exception is that of another process.
        found = classify(work.output or seen.log, setup)
        is_news = found.cause != "crash" and not found.exception
        said = found if is_news else classify("", setup)
        failure = said.failure()
        if said.cause == "unknown":
            failure = _killed(failure, killer, setup)
            return failure.reworded(lambda evidence: f"{work.what} was {evidence}")
        return failure.reworded(lambda evidence: f"{work.what} was killed by {killer}: {evidence}")
    found = classify(work.output, setup)
    if found.exception or not work.status:
        return found.failure().reworded(lambda evidence: f"{work.what} raised {evidence}")
    exited = f"{work.what} exited with status {work.status}"
    return found.failure().reworded(lambda evidence: f"{exited}: {evidence}".removesuffix(": "))


def _killed(logged: Failure, killer: str, setup: Setup) -> Failure:
    """Without a shell in between, nothing prints the signal's name for the rules to find."""
    crash = _crash(logged, killer)
    named = classify(killer, setup)
    if named.cause in ("unknown", "crash"):
        return crash
    exact = Failure(cause=named.cause, evidence=crash.evidence, advice=named.advice)
    return exact.also_known_as(crash)


def _crash(logged: Failure, killer: str) -> Failure:
    if logged.cause == "unknown":
        return Failure(cause="crash", evidence=f"killed by {killer}")
    return logged.reworded(lambda evidence: f"killed by {killer}: {evidence}")


def _placed(failure: Failure, tests: tuple[PytestResult, ...]) -> Failure:
    """Say how far a suite got, so that an entry for one crash need not excuse every other."""
    unfinished = next((test.id for test in tests if test.outcome == "not-run"), None)
    if unfinished is None or all(f.cause != "crash" for f in (failure, *failure.formerly)):
        return failure
    return failure.reworded(lambda evidence: f"{evidence}, before {unfinished} ended")


def _exit_handler(seen: Attempt, setup: Setup) -> Failure | None:
    if found := exit_handler_failure(seen.log, setup):
        return found.failure().reworded(lambda evidence: f"an exit handler raised {evidence}")
    return None


def _not_finite(records: Records) -> Failure | None:
    found = []
    for label, series in records.series.items():
        if first := series.first_not_finite():
            step, kind = first
            found.append((series.offsets[step], f"record '{label}' is {kind} at step {step}"))
    return Failure(cause="nan", evidence=min(found)[1]) if found else None


def _no_data(case: Case, seen: Attempt, records: Records, suite: Suite | None) -> Failure | None:
    recorded = [series.header() for series in records.series.values()]
    if suite and not any(test.status == "pass" for test in suite.tests):
        evidence = f"no test ran ({len(suite.tests)} skipped)" if suite.tests else "no test ran"
    elif _RAN_NO_TESTS.search(seen.log[-1000:]):
        evidence = "no test ran"
    elif (seen.output / "running").exists():
        evidence = "native code ended the process with status 0, before the script's end"
    elif seen.missing_output:
        evidence = seen.missing_output
    elif not records.whole:
        evidence = "exited 0, but a record was cut off while it was being written"
    elif missing := [name for name in case.records if not any(h.matches(name) for h in recorded)]:
        evidence = f"exited 0 without recording {', '.join(map(repr, missing))}"
    else:
        return None
    return Failure(cause="no-data", evidence=evidence)
