"""Deciding whether a trial has the old outcome or the new one, or must be skipped."""

import math
from pathlib import Path

from repromatrix.compare.controls import PLAIN, compare_records, next_control
from repromatrix.compare.judge import TraceJudge
from repromatrix.compare.records import series_errors
from repromatrix.model import Case, Control, Divergence, Result
from repromatrix.store.records import Records, read_stored
from repromatrix.tools.bisect.algorithms import Side
from repromatrix.tools.bisect.result import SearchStep
from repromatrix.tools.bisect.trials import FlakyError, Trial, TrialRunner

_MOST_WOBBLE = 0.1  # of a named result; in more, a search would miss the change that it seeks


class SideClassifier:
    """Compares each trial with the one at which the search started."""

    def __init__(self, trials: TrialRunner, start: Trial, case: Case) -> None:
        self._trials, self.start, self._case = trials, start, case
        self._with_controls = start.result
        self._traces_are_repeatable = False
        self._traces = TraceJudge(Path())  # a trial's paths are absolute

    def any_change(self, trial: Trial) -> Side:
        """Classify a trial in a search with one end, where any difference is a change."""
        if trial.result.status == "unavailable":
            return "skip"
        ours, start = trial.result, self.start.result
        if _outcome(ours) != _outcome(start) or _changed_tests(start, ours):
            return "changed"
        return "changed" if self._record_difference(trial) else "same"

    def towards(self, end: Trial, trial: Trial) -> Side:
        """Classify a trial between two ends. One that fails in a third way is skipped."""
        ours, start = trial.result, self.start.result
        if watched := _changed_tests(start, end.result):
            if _statuses(ours).keys() >= watched:
                return "changed" if _changed_tests(start, ours) & watched else "same"
            return "skip"
        if ours.status != "pass" and _outcome(ours) not in (_outcome(start), _outcome(end.result)):
            return "skip"
        if _outcome(start) == _outcome(end.result):
            side = self.any_change(trial)
            # A record that moves between the ends, and back, is not the change that is sought.
            if side == "changed" and (sought := self._moved_records(end)):
                moved = self._moved_records(trial)
                return "same" if moved and not moved & sought else side
            return side
        return "same" if _outcome(ours) == _outcome(start) else "changed"

    def step(self, name: str, trial: Trial, end: Trial | None = None) -> SearchStep:
        side = self.towards(end, trial) if end else self.any_change(trial)
        numbers = self._record_difference(trial) if side == "changed" else None
        return SearchStep(name, trial, side, numbers)

    def _moved_records(self, trial: Trial) -> set[str]:
        """Name the records that are past tolerance, if all of them can be compared."""
        if trial.result.status != "pass":
            return set()
        sides = _records(trial.result), _records(self._with_controls)
        if compare_records(self._case, *sides).verdict != "diverged":
            return set()
        errors = series_errors(*sides, self._case.tolerance, self._case.ignore)
        return {error.label for error in errors if error.steps["past"].any()}

    def _record_difference(self, trial: Trial) -> str | None:
        """Describe how a passing trial's records differ from the start's, if they do."""
        if not trial.result.status == self.start.result.status == "pass":
            return None
        if trial.result is self.start.result:
            return None
        each = self._differences(trial.result)
        while any(each) and self._run_a_control(any(d and d.is_close for d in each)):
            each = self._differences(trial.result)
        found = next(filter(None, each), None)
        if found and not all(each):
            raise _differs_from_itself(trial, f"only in some repeats, {found.detail}")
        if found and found.layer and not self._traces_are_repeatable:
            again = self._trials.again(self.start).result
            if difference := self._differences(again)[0]:
                raise _differs_from_itself(self.start, difference.detail)
            self._traces_are_repeatable = True
        return found.detail if found else None

    def _run_a_control(self, is_close: bool) -> bool:
        """Learn more of the start's noise, for which no release is to blame, if there is more."""
        start = self._with_controls
        speed = start.records and next_control(self._case, start, _records(start), is_close)
        if not speed:
            return False
        result = self._trials.control(self.start, speed)
        passed = result.status == "pass" and bool(result.records)
        if speed == PLAIN and not passed:
            raise _differs_from_itself(self.start, f"it passed, and then gave {result.evidence}")
        if speed == PLAIN:
            sides = _records(result).named(), _records(start).named().without_wobble()
            wobble = compare_records(self._case, *sides)
            if wobble.differs and (wobble.rel_l2 or math.inf) > _MOST_WOBBLE:
                raise _differs_from_itself(self.start, wobble.detail)
        control = Control(speed=speed, records=result.records[0] if passed else None)
        self._with_controls = start.model_copy(update={"controls": (*start.controls, control)})
        return True

    def _differences(self, ours: Result) -> list[Divergence | None]:
        """Compare each repeat with the start's repeat of the same seed. None is no difference."""
        start, each = self._with_controls, []
        for n in range(len(ours.records or ours.traces) or 1):
            found = compare_records(self._case, _records(ours, n), _records(start, n))
            traced = self._traces.judge(found, ours, start, self._case.tolerance, n, n)
            # Traces that cannot be compared are no change; the report says what was not seen.
            found = traced if traced.verdict == "diverged" else found
            each.append(found if found.differs else None)
        return each


def _differs_from_itself(trial: Trial, how: str | None) -> FlakyError:
    return FlakyError(
        f"{trial.label} differs from itself: {how}. Seed the case, or raise its tolerance."
    )


def _records(result: Result, repeat: int = 0) -> Records:
    return read_stored(Path(), result, repeat)  # a trial's paths are absolute


def _outcome(result: Result) -> tuple[str | None, ...]:
    """Return status and cause, plus the exception's class to tell `unknown` failures apart."""
    return result.status, result.cause, result.exception if result.cause == "unknown" else None


def _statuses(result: Result) -> dict[str, str]:
    return {test.id: test.status for test in result.tests if test.status != "skip"}


def _changed_tests(first: Result, second: Result) -> set[str]:
    before, after = _statuses(first), _statuses(second)
    return {test for test in before.keys() & after.keys() if before[test] != after[test]}
