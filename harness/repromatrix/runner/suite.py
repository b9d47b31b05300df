"""Reading what the pytest plugin wrote: each test's outcome, and whether the suite finished."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from repromatrix.causes.classify import MAX_EVIDENCE, classify
from repromatrix.causes.facts import Setup
from repromatrix.model import Failure, PytestOutcome, PytestResult
from repromatrix.runner.cell_output import read_entries
from repromatrix.units import count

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
        crash = Failure(cause="crash", evidence=died[0][:MAX_EVIDENCE])
        return crash.also_known_as(Failure(cause="unknown", evidence=crash.evidence))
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
            return found.failure().reworded(lambda _: f"{comparison} {raised[0]}"[:MAX_EVIDENCE])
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
