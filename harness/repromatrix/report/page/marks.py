"""Each thing that is known of a cell, as a mark that says what happens and how that is known."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Literal

from repromatrix.causes.rules import cause_descriptions, general_advice
from repromatrix.model import Expectation, Prediction, Result, Simulation
from repromatrix.predict.cells import FAILURES
from repromatrix.report import simulations, wording
from repromatrix.results.table import Row

_DIVERGED, _TESTS_FAIL = "Numbers differ", "Tests fail"
_NO_FAILURE = {
    "compatible": "Kernels load",
    "jit": "Kernels load slowly",
    "cpu-only": "No GPU code",
}
_COMPARED = {"reference": "reference", "identical": "identical", "no-reference": "not compared"}


class Rank(IntEnum):
    """Orders marks, so that the first can stand for them all and hide no failure."""

    MEASURED_FAILURE = 0
    SIMULATED_FAILURE = 1
    EXPECTED_FAILURE = 2
    PREDICTED_FAILURE = 3
    FAILURE_ELSEWHERE = 4
    UNKNOWN = 5
    LOADS = 6
    SIMULATED_RUN = 7
    PASS = 8
    PASS_ELSEWHERE = 9
    UNAVAILABLE = 10


@dataclass(frozen=True)
class Mark:
    """Holds one outcome as the page shows it. `tone` and `basis` are classes of marks.css."""

    rank: Rank
    tone: Literal["good", "bad", "warn", ""]
    basis: Literal["measured", "simulated", "expected", "predicted", "unknown"]
    text: str
    small: str = ""  # how it is known, in words
    why: str | None = None
    advice: str | None = None
    flags: str = ""  # more classes: unexpected, emulated, reused

    @property
    def classes(self) -> str:
        return " ".join(filter(None, ("mark", self.basis, self.tone, self.flags)))

    @property
    def is_failure(self) -> bool:
        return self.rank < Rank.UNKNOWN


def marks_of(row: Row) -> list[Mark]:
    """Return all that is known of a cell. The first is what its place in the grid shows."""
    result = row.result
    if row.is_measured:
        return [_measured(row)]
    if result.status == "unavailable":
        return [Mark(Rank.UNAVAILABLE, "", "unknown", "Cannot be installed", why=result.evidence)]
    if result.status == "error":
        small = "the host's error"
        return [Mark(Rank.UNKNOWN, "warn", "unknown", "Could not run", small, result.evidence)]
    marks = [predicted(row.prediction) if row.prediction else unknown(result.evidence)]
    if row.expectation:
        marks.append(expected(row.expectation))
    if row.on_cpu:
        marks.append(measured_elsewhere(row.on_cpu, "on a CPU"))
    marks.sort(key=lambda mark: mark.rank)
    return _with_simulation(row, row.simulation, marks) if row.simulation else marks


def _with_simulation(row: Row, simulation: Simulation, marks: list[Mark]) -> list[Mark]:
    """The simulation leads, but it does not hide the sign of a failure that it leaves open."""
    worst, *others = marks
    is_open = simulation.result is None or simulations.cannot_tell_expected(row)
    if is_open and worst.is_failure:
        small = f"{worst.small}; simulated: {simulations.outcome_word(simulation)}"
        return [replace(worst, small=small), _simulated(row, simulation), *others]
    return [_simulated(row, simulation), *(mark for mark in marks if mark.rank != Rank.UNKNOWN)]


def _simulated(row: Row, simulation: Simulation) -> Mark:
    is_unexpected = row.check.expected is False
    words = (
        "simulated",
        "unexpected" if is_unexpected else None,
        row.result.reused_from and f"reused from {row.result.finished[:10]}",
        "not as predicted" if row.simulation_disagrees else None,
    )
    small, flags = ", ".join(filter(None, words)), "unexpected" if is_unexpected else ""
    mark = Mark(
        Rank.SIMULATED_RUN, "", "simulated", "Runs", small, simulation.evidence, flags=flags
    )
    if simulation.result is None:
        return replace(mark, rank=Rank.UNKNOWN, text="Not covered")
    if simulation.outcome == "runs":
        return mark
    text, advice = _failure_text(simulation.result), simulation.result.advice
    return replace(mark, rank=Rank.SIMULATED_FAILURE, tone="bad", text=text, advice=advice)


def unknown(why: str | None) -> Mark:
    return Mark(Rank.UNKNOWN, "", "unknown", "Unknown", "not run", why)


def expected(rule: Expectation) -> Mark:
    if rule.cause == "diverged":
        return Mark(Rank.EXPECTED_FAILURE, "warn", "expected", _DIVERGED, "expected", rule.note)
    text = _TESTS_FAIL if rule.tests else cause_descriptions()[rule.cause].title
    advice = None if rule.cause == "unknown" else general_advice()[rule.cause]
    return Mark(Rank.EXPECTED_FAILURE, "bad", "expected", text, "expected", rule.note, advice)


def predicted(prediction: Prediction) -> Mark:
    outcome, why = prediction.outcome, prediction.reason
    if outcome in FAILURES:
        cause = cause_descriptions()[outcome]
        rank = Rank.PREDICTED_FAILURE
        return Mark(rank, "bad", "predicted", cause.title, "predicted", why, cause.advice)
    if outcome not in _NO_FAILURE:
        return unknown(why)
    rank = Rank.UNKNOWN if outcome == "cpu-only" else Rank.LOADS
    tone: Literal["warn", ""] = "" if outcome == "compatible" else "warn"
    return Mark(rank, tone, "predicted", _NO_FAILURE[outcome], "predicted", why)


def measured_elsewhere(row: Row, place: str) -> Mark:
    """What the same software did on other hardware. It is never shown as measured here."""
    there, small = _measured(row), "not run here"
    if not there.is_failure:
        why = "That says little about this hardware."
        return Mark(Rank.PASS_ELSEWHERE, "", "unknown", f"Passes {place}", small, why)
    why = ": ".join(filter(None, (there.text, there.why)))
    text = f"{'Differs' if row.failure == 'diverged' else 'Fails'} {place}"
    return Mark(Rank.FAILURE_ELSEWHERE, there.tone, "unknown", text, small, why, there.advice)


def simulated_elsewhere(row: Row, place: str) -> Mark | None:
    """A failure on the same card with another driver. That it runs there says too little."""
    if not (row.simulation and simulations.simulated_failure(row)):
        return None
    there = _simulated(row, row.simulation)
    text, why = f"Fails {place}", f"{there.text}: {there.why}"
    return Mark(Rank.FAILURE_ELSEWHERE, "bad", "unknown", text, "simulated there", why)


def _measured(row: Row) -> Mark:
    result = row.result
    flags = {
        "unexpected": "unexpected" if row.check.expected is False else None,
        "emulated": "emulated" if result.emulated else None,
        "reused": result.reused_from and f"reused from {(result.observed.time or '')[:10]}",
        "mispredicted": "not as predicted" if wording.is_mispredicted(row) else None,
    }
    words = filter(None, ("measured", _comparison(row), *_test_counts(row), *flags.values()))
    classes = " ".join(name for name, text in flags.items() if text)
    passed = Mark(Rank.PASS, "good", "measured", "Passes", ", ".join(words), flags=classes)
    if not row.failure:
        return passed
    failed = replace(passed, rank=Rank.MEASURED_FAILURE, why=result.evidence, advice=row.advice)
    if row.failure == "flaky":
        return replace(failed, tone="warn", text="Flaky")
    if row.failure == "diverged":
        detail = row.divergence.detail if row.divergence else None
        why = f"They differ from {row.differs_from}, and {detail}." if row.differs_from else detail
        return replace(failed, tone="warn", text=_DIVERGED, why=why)
    return replace(failed, tone="bad", text=_failure_text(result))


def _failure_text(result: Result) -> str:
    if result.only_tests_failed:
        return _TESTS_FAIL
    cause = result.cause or "unknown"
    return (cause == "unknown" and result.exception) or cause_descriptions()[cause].title


def _comparison(row: Row) -> str | None:
    if not row.divergence or row.result.status == "fail":
        return None
    verdict, error = row.divergence.verdict, row.divergence.rel_l2
    if verdict in _COMPARED or not error:
        return _COMPARED.get(verdict)
    return f"Δ\N{NO-BREAK SPACE}{error:.1e}".replace("-", "\N{MINUS SIGN}")  # on one line


def _test_counts(row: Row) -> list[str]:
    tests = row.result.tests
    counts = {
        "failed": sum(test.status == "fail" for test in tests),
        "not run": sum(test.outcome == "not-run" for test in tests),
    }
    return [f"{number:,} of {len(tests):,} {what}" for what, number in counts.items() if number]
