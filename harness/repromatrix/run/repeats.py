"""Turning the outcomes of a cell's repeats into its one result, with no secret in it."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from more_itertools import map_reduce

from repromatrix.causes.rules import general_advice
from repromatrix.model import Failure, PytestResult, Result
from repromatrix.run.cell_output import read_metrics, read_stacks
from repromatrix.run.outcome import Outcome
from repromatrix.run.redaction import Redactor


def combine(cell_id: str, case: str, repeats: Sequence[Outcome], redact: Redactor) -> Result:
    failures = [repeat.failure for repeat in repeats if repeat.failure]
    shown = next((repeat for repeat in repeats if repeat.failure), repeats[0])
    failure = shown.failure and _redacted(shown.failure, redact)
    evidence = failure and failure.evidence
    flaky = len(set(map(_summary, repeats))) > 1
    if flaky:
        outcomes = ", ".join(r.failure.cause if r.failure else "pass" for r in repeats)
        why = evidence or "they did not all run the same tests, or did not all record"
        evidence = f"{len(repeats)} repeats disagree ({outcomes}): {why}"
    metrics = read_metrics(shown.seen.output, redact)
    if peak := max(repeat.seen.peak_host for repeat in repeats):
        metrics["peak_host_bytes"] = peak
    if shown.seen.peak_gpu is not None:
        metrics["peak_gpu_bytes"] = max(repeat.seen.peak_gpu or 0 for repeat in repeats)
    runs_of = map_reduce((test for r in repeats for test in r.tests), lambda test: test.id)
    stopped_early = next(filter(None, (repeat.stopped_early for repeat in repeats)), None)
    return Result(
        cell=cell_id,
        status="flaky" if flaky else "fail" if failure else "pass",
        **(dict(failure) if failure else {}) | {"evidence": evidence},
        also=_others(shown.failure and shown.failure.evidence, failures, redact),
        seconds=round(statistics.median(repeat.seen.seconds for repeat in repeats), 3),
        metrics=metrics,
        tests=tuple(_test(test, runs_of[test.id], redact) for test in shown.tests),
        only_tests_failed=all(repeat.only_tests_failed for repeat in repeats),
        stopped_early=stopped_early and redact(stopped_early),
        repeat=len(repeats),
        notes=() if failure else tuple(map(redact, _doubts(case, shown))),
    )


def _summary(repeat: Outcome) -> object:
    """Return what the repeats of a cell must agree on."""
    tests = frozenset((test.id, test.status) for test in repeat.tests)
    return repeat.failure.cause if repeat.failure else bool(repeat.records.named().series), tests


def _others(first: object, failures: Iterable[Failure], redact: Redactor) -> tuple[Failure, ...]:
    others = dict.fromkeys(failure for failure in failures if failure.evidence != first)
    return tuple(_redacted(failure, redact) for failure in others)


def _redacted(failure: Failure, redact: Redactor) -> Failure:
    """Advice may quote the log too. A failure that no rule found gets its cause's advice."""
    advice = redact(failure.advice or general_advice()[failure.cause])
    return failure.model_copy(update={"evidence": redact(failure.evidence), "advice": advice})


def _test(test: PytestResult, runs: list[PytestResult], redact: Redactor) -> PytestResult:
    failures = [run.failure for run in runs if run.failure]
    failures += [failure for run in runs for failure in run.also]
    changes = {"id": redact(test.id), "evidence": test.evidence and redact(test.evidence)}
    changes |= dict(_redacted(test.failure, redact)) if test.failure else {}
    return test.model_copy(update=changes | {"also": _others(test.evidence, failures, redact)})


def _doubts(case: str, passed: Outcome) -> tuple[str, ...]:
    """Say what a pass leaves open."""
    doubts = []
    if passed.seen.gpu_used is None:
        doubts.append(f"it is not known whether a cell used its GPU: {passed.seen.gpu_evidence}.")
    doubts += [
        f"the outputs of {case} were only partly compared: {doubt}."
        for doubt in passed.seen.output_doubts[:3]
    ]
    return tuple(doubts)


def whole_log(repeats: Sequence[Outcome], redact: Redactor) -> bytes:
    parts = []
    for number, repeat in enumerate(repeats, start=1):
        text = repeat.seen.log
        if repeat.seen.timed_out:
            stacks = "\n\n".join(read_stacks(repeat.seen.output))
            text += f"\n[repromatrix ended the cell at its timeout]\n{stacks}\n"
        heading = f"[repromatrix repeat {number} of {len(repeats)}]"
        parts.append(f"{heading}\n{text}\n" if len(repeats) > 1 else text)
    return redact("".join(parts)).encode()


def keep_records(repeat: Outcome, destination: Path, redact: Redactor) -> Path:
    """Move the records out of the cell's folder, which is about to be removed."""
    if not repeat.records.series:  # other repeats have some, and each keeps its place
        from repromatrix.store.records import append_text

        with destination.open("wb") as file:
            append_text(file, "stdout", "stdout", "numbers", "")
        return destination
    path = (repeat.seen.output / "records").rename(destination)
    headers = [header for series in repeat.records.series.values() for header in series.headers]
    if any((h.is_text and redact.has_secrets) or redact(h.name) != h.name for h in headers):
        from repromatrix.store.records import redact_records

        redact_records(path, redact)
    return path
