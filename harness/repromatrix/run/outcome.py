"""Deciding whether an attempt passed, and if not, why.

What the harness saw outranks the log, and the log's fatal error outranks a signal.
"""

import re
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from repromatrix.causes.classify import MAX_EVIDENCE, classify, exit_handler_failure
from repromatrix.causes.facts import Setup
from repromatrix.causes.rules import is_kind_of
from repromatrix.errors import HarnessError
from repromatrix.model import Case, Failure, PytestOutcome, PytestResult
from repromatrix.run.attempt import Attempt
from repromatrix.run.cell_output import read_entries, read_stacks, where_it_stood
from repromatrix.run.spec import CellSpec
from repromatrix.store.records import Records, read_records
from repromatrix.util.text import count
from repromatrix.util.units import format_duration, format_size

# Reading what a cell's Pythons wrote down of work that failed beside the main thread.


@dataclass(frozen=True)
class FailedWork:
    """Holds a thread, a process, a future or a test that failed, and that nobody looked at."""

    what: str  # as in "a thread"
    status: int  # of a process; below zero, the signal that killed it
    output: str  # its traceback, or the end of what a shell line printed


def read_failed_work(output: Path) -> FailedWork | None:
    return _first(output / "failed-work")


def read_failed_shell_line(output: Path) -> FailedWork | None:
    """Return the line that stopped a notebook, if one did."""
    return _first(output / "failed-shell-line")


def _first(path: Path) -> FailedWork | None:
    if not path.is_file():
        return None
    with path.open(errors="replace") as file:
        entry = file.read(1 << 20).partition("\0")[0]
    try:
        status, what, text = entry.split("\n", 2)
        return FailedWork(what, int(status), text)
    except ValueError:  # its process was killed while writing
        return FailedWork("a thread or a process", 0, "an error that was not recorded")


# Reading what the pytest plugin wrote: each test's outcome, and whether the suite finished.


# A failed comparison quotes its operands, which say what was looked for and not what went wrong.
_COMPARISON = re.compile(
    r"(AssertionError: )?(assert |Regex pattern did not|['\"\[({].*( in | != | == ))"
    r"|Failed: DID NOT"
)
_UNMATCHED = re.compile(r"(?<=  )(?:Actual message|Input): ['\"](.*)")  # by pytest.raises
# The first words of an assertion's own message. NumPy's start on the line after the colon.
_OWN_MESSAGE = re.compile(r"(?m)^ *AssertionError:\s*(\S.*)")
_CHAINED = re.compile(r"(?m)^(?:The above|During)")
_DOCTEST = re.compile(r"(?ms)^((?:Expected|Differences \().*)\n\n[^\n]*: DocTestFailure\Z")
_SUBTEST_SUMMARY = re.compile(r"contains \d+ failed subtests?")
_INSTALLED = re.compile(r"/[^\s\[]*?/envs/[0-9a-f]{16}/lib/python[^/]+/site-packages")
_DEAD_WORKER = re.compile(r"(?m)^worker \S+ crashed while running.*")


@dataclass(frozen=True)
class Suite:
    """Holds a pytest session's tests, in the order of their collection."""

    tests: tuple[PytestResult, ...] = ()
    stopped_early: str | None = None  # says how, if it did
    failed_to_collect: bool = False
    failure: Failure | None = None  # of the session itself, apart from its tests


def read_suite(output: Path, setup: Setup) -> Suite:
    def portable(test_id: str) -> str:
        """A test's parameter may be a path, which must not give it another id in each cell."""
        test_id = test_id.replace(f"{output.parent}/work", ".").replace(str(output.parent), "..")
        return _INSTALLED.sub("site-packages", test_id)

    events = map_reduce(read_entries(output / "tests"), lambda entry: entry["event"])
    reports = map_reduce(events.get("report", ()), lambda report: portable(report["id"]))
    collected = (portable(name) for event in events.get("collected", ()) for name in event["ids"])
    tests = tuple(
        _test(name, reports.get(name, []), setup) for name in dict.fromkeys([*collected, *reports])
    )
    missed = [test.id for test in tests if test.outcome == "not-run"]
    reasons = [f"{count(len(missed), 'test')} did not run, from {missed[0]}"] if missed else []
    if "finished" not in events:
        reasons.append("pytest never reached its end")
    reasons += [event["text"].rpartition("outcomes.")[2] for event in events.get("interrupted", ())]
    kinds = {(r["when"], r["outcome"]) for r in events.get("report", ())} - {("collect", "skipped")}
    failed_to_collect = kinds == {("collect", "failed")} and "finished" in events
    failure = next((_failure(event["text"], setup) for event in events.get("failed", ())), None)
    for event in events.get("thread", ()):
        evidence = f"a thread of {portable(event['id']) or 'the suite'} raised {event['text']}"
        failure = failure or Failure(
            cause="unknown", evidence=evidence[:MAX_EVIDENCE], exception="AssertionError"
        )
    return Suite(tests, "; ".join(reasons)[:MAX_EVIDENCE] or None, failed_to_collect, failure)


def _test(test_id: str, reports: list[dict[str, Any]], setup: Setup) -> PytestResult:
    """A test may have many reports: for its subtests, its reruns and its teardown."""
    failed = [r for r in reports if r["outcome"] == "failed"]
    if failed:
        texts = [r["text"] for r in failed if not _SUBTEST_SUMMARY.fullmatch(r["text"])]
        first, *others = dict.fromkeys(_failure(t, setup) for t in texts or [failed[0]["text"]])
        return PytestResult(
            id=test_id,
            status="fail",
            outcome="error" if failed[0]["when"] in ("collect", "setup", "teardown") else "failed",
            also=tuple(others),
            **dict(first),
        )
    said = [r for r in reports if r["when"] != "teardown" and r["outcome"] != "rerun"]
    if not said or reports[-1]["when"] not in ("teardown", "collect"):
        return PytestResult(id=test_id, status="skip", outcome="not-run")
    passed, xfail = said[-1]["outcome"] == "passed", said[-1]["xfail"]
    outcomes: tuple[PytestOutcome, ...] = ("skipped", "passed", "xfailed", "xpassed")
    return PytestResult(
        id=test_id,
        status="pass" if passed else "skip",
        outcome=outcomes[passed + 2 * xfail],
        evidence=said[-1]["text"][:MAX_EVIDENCE] or None,
    )


def _failure(report: str, setup: Setup) -> Failure:
    if died := _DEAD_WORKER.search(report):
        return Failure(cause="crash", evidence=died[0][:MAX_EVIDENCE])
    if doctest := _DOCTEST.search(report.strip()):
        evidence = f"DocTestFailure: {' '.join(doctest[1].split())}"
        return Failure(
            cause="unknown", evidence=evidence[:MAX_EVIDENCE], exception="DocTestFailure"
        )
    kept, comparison = [], None
    for line in report.splitlines():  # without the source code that pytest quotes
        if _CHAINED.match(line):
            kept.append(line)
            comparison = None
        elif line.startswith("E ") and comparison is None:
            if _COMPARISON.match(text := line[1:].strip()):
                comparison = re.sub(r"^(?=assert )", "AssertionError: ", text)
                # An assertion's own message, if it had one, stands just before.
                line = "" if kept and "AssertionError" in kept[-1] else "E   AssertionError"
            kept.append(line)
    if raised := _UNMATCHED.search(report):
        found = classify(raised[1], setup)
        if found.cause != "unknown":
            return found.failure().with_evidence(f"{comparison} {raised[0]}"[:MAX_EVIDENCE])
    found = classify("\n".join(kept) or report, setup)
    if (found.evidence or "").removesuffix(":") == "AssertionError":
        message = _own_message(report) or comparison or "AssertionError"
        return Failure(cause="unknown", evidence=message[:MAX_EVIDENCE], exception="AssertionError")
    last_line = report.strip().rpartition("\n")[2][:MAX_EVIDENCE]
    return found.failure(last_line)


def _own_message(report: str) -> str | None:
    last = _CHAINED.split(report)[-1]
    said = "\n".join(re.findall(r"(?m)^E( .*)", last)) or last  # --tb=native has no E lines
    found = _OWN_MESSAGE.search(said)
    return f"AssertionError: {found[1]}" if found else None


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
        own = failed.failure.with_evidence(f"{failed.id}: {failed.failure.evidence}")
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
    elif found.cause == "unknown" and (not_finite := _not_finite(records)):
        return not_finite
    cells = _NOTEBOOK_CELL.findall(seen.log[-(1 << 20) :])
    return failure.with_evidence(f"{cells[-1]}: {failure.evidence}") if cells else failure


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
            return failure.with_evidence(f"{work.what} was {failure.evidence}")
        return failure.with_evidence(f"{work.what} was killed by {killer}: {failure.evidence}")
    failure = classify(work.output, setup).failure()
    if failure.exception or not work.status:
        return failure.with_evidence(f"{work.what} raised {failure.evidence}")
    exited = f"{work.what} exited with status {work.status}"
    return failure.with_evidence(f"{exited}: {failure.evidence}".removesuffix(": "))


def _killed(logged: Failure, killer: str, setup: Setup) -> Failure:
    """Without a shell in between, nothing prints the signal's name for the rules to find."""
    crash = _crash(logged, killer)
    named = classify(killer, setup)
    if named.cause in ("unknown", "crash"):
        return crash
    return Failure(cause=named.cause, evidence=crash.evidence, advice=named.advice)


def _crash(logged: Failure, killer: str) -> Failure:
    if logged.cause == "unknown":
        return Failure(cause="crash", evidence=f"killed by {killer}")
    return logged.with_evidence(f"killed by {killer}: {logged.evidence}")


def _placed(failure: Failure, tests: tuple[PytestResult, ...]) -> Failure:
    """Say how far a suite got, so that an entry for one crash need not excuse every other."""
    unfinished = next((test.id for test in tests if test.outcome == "not-run"), None)
    if unfinished is None or not is_kind_of(failure, "crash"):
        return failure
    return failure.with_evidence(f"{failure.evidence}, before {unfinished} ended")


def _exit_handler(seen: Attempt, setup: Setup) -> Failure | None:
    if found := exit_handler_failure(seen.log, setup):
        failure = found.failure()
        return failure.with_evidence(f"an exit handler raised {failure.evidence}")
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
