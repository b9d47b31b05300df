"""The sentences that open each case: what fails, where, why, and whether that was measured."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from more_itertools import map_reduce

from repromatrix.model import Plan, Selector, Status
from repromatrix.predict.cells import FAILURES
from repromatrix.report.plain_words import expected_word, selector_text, series
from repromatrix.report.simulations import outcome_word, simulated_failure
from repromatrix.results.patterns import Cells, PatternFinder
from repromatrix.results.table import Row, Table, cause_or_exception
from repromatrix.util.text import count, one_line

Outcome = Literal["pass", "fail", "diverged", "flaky", "not-run"]

_VERBS = {"fail": "Fails", "diverged": "Diverges from the reference", "flaky": "Is flaky"}
_WHY_NOT_RUN: dict[Status, str] = {
    "unavailable": "could not be installed",
    "error": "met an error of the harness",
}
_MOST_NAMED = 3  # causes, or groups of tests


@dataclass(frozen=True)
class CaseSummary:
    """Says what one case does. Its first sentence, `outcome` and `fails_when` are all measured."""

    case: str
    outcome: Outcome
    sentences: tuple[str, ...]
    fails_when: list[Selector] | None  # None if nothing ran, or if no short rule fits
    unmeasured: tuple[str, ...]  # the sentences on what is simulated, expected or predicted

    @property
    def text(self) -> str:
        return " ".join(self.sentences)


def summaries(table: Table) -> dict[str, CaseSummary]:
    by_case = map_reduce(table.rows, lambda row: row.cell.case)
    return {name: _CaseWriter(table.plan, rows).summary() for name, rows in by_case.items()}


class _CaseWriter:
    """Writes the summary of one case's rows."""

    def __init__(self, plan: Plan, rows: Sequence[Row]) -> None:
        self._plan, self._rows = plan, rows
        self._measured = [row for row in rows if row.is_measured]
        self._failing = [row for row in self._measured if row.failure]

    @cached_property
    def _finder(self) -> PatternFinder:
        return PatternFinder(self._plan, self._rows)

    def summary(self) -> CaseSummary:
        outcome = self._outcome()
        fails_when: list[Selector] | None = None
        if outcome == "not-run":
            first = "Nothing was measured."
        elif outcome == "pass":
            where = ", on a CPU only" if self._missed_every_gpu() else ""
            first, fails_when = f"Passes in {self._all_that_ran()}{where}.", []
        else:
            failing = self._finder.cells(lambda row: row.failure)
            rule = self._finder.find(failing, self._finder.cells(_is_pass))
            first = self._failure_sentence(outcome, rule)
            fails_when = None if rule is None else [selector for selector, _ in rule]
        unmeasured = tuple(map(one_line, (*self._simulated(), *self._unmeasured_failures())))
        sentences = (first, *self._about_tests(), *unmeasured, *self._coverage())
        case = self._rows[0].cell.case
        return CaseSummary(case, outcome, tuple(map(one_line, sentences)), fails_when, unmeasured)

    def _outcome(self) -> Outcome:
        if not self._failing:
            return "pass" if self._measured else "not-run"
        statuses = {row.result.status for row in self._failing}
        if statuses == {"pass"}:
            return "diverged"
        return "flaky" if statuses == {"flaky"} else "fail"

    def _all_that_ran(self) -> str:
        ran = len(self._measured)
        cells = {1: "the one cell", 2: "both cells"}.get(ran, f"all {ran:,} cells")
        return f"{cells} that ran" if ran < len(self._rows) else cells

    def _failure_sentence(self, outcome: Outcome, rule: list[tuple[Selector, Cells]] | None) -> str:
        verb, why = _VERBS[outcome], _why(outcome, self._failing)
        if outcome == "diverged" and any(row.differs_from for row in self._failing):
            verb = "Gives other numbers"  # than another cell, as there is no reference
        if rule is None:
            share = f"{len(self._failing):,} of the {count(len(self._measured), 'cell')} that ran"
            return f"{verb} in {share}, and no short rule says which{why}."
        if len(self._failing) == len(self._measured):
            return f"{verb} in {self._all_that_ran()}{why}."
        whys = [_why(outcome, self._finder.rows(cells)) for _, cells in rule]
        if len(set(whys)) == 1:
            return f"{verb} exactly {_when(rule)}{why}."
        clauses = (f"{_when([part])}{its}" for part, its in zip(rule, whys, strict=True))
        return f"{verb} exactly {'; or '.join(clauses)}."

    def _about_tests(self) -> Iterator[str]:
        """Group a suite's failing tests by the cells in which they fail and pass."""
        failed = {t.id: None for r in self._failing for t in r.result.tests if t.status == "fail"}
        cells = {test: {"fail": 0, "pass": 0, "skip": 0} for test in failed}
        for position, row in enumerate(self._rows if failed else ()):
            for test in row.result.tests:
                if test.id in cells:
                    cells[test.id][test.status] |= 1 << position
        groups = map_reduce(cells, lambda test: (cells[test]["fail"], cells[test]["pass"]))
        # Those that pass somewhere say more about versions than those that never do.
        ordered = sorted(groups, key=lambda group: (not group[1], -len(groups[group])))
        for fails, passes in ordered[:_MOST_NAMED]:
            first, *others = groups[fails, passes]
            subject = f"{first} fails"
            if others:
                subject = f"{first} and {count(len(others), 'more test')} fail"
            if not passes:
                yield f"{subject} wherever {'they' if others else 'it'} ran."
            elif rule := self._finder.find(fails, passes & ~fails):
                yield f"{subject} exactly {_when(rule)}."
            else:
                yield f"{subject} in {count(fails.bit_count(), 'cell')}, by no short rule."
        if rest := sum(len(groups[group]) for group in ordered[_MOST_NAMED:]):
            yield f"Failures in {count(rest, 'other test')} follow other patterns."

    def _coverage(self) -> Iterator[str]:
        verdicts = Counter(row.divergence.verdict for row in self._measured if row.divergence)
        if uncompared := verdicts["no-reference"]:
            yield f"The numbers of {count(uncompared, 'cell')} had no reference to compare with."
        missed = [row for row in self._rows if not row.is_measured]
        if not missed:
            return
        statuses = Counter(row.result.status for row in missed)
        reasons = [f"{statuses[s]:,} {why}" for s, why in _WHY_NOT_RUN.items() if statuses[s]]
        text = f"{len(missed):,} of {count(len(self._rows), 'cell')} did not run"
        if simulated := sum(row.simulation is not None for row in missed):
            text += " on real hardware"
            reasons.insert(0, f"{simulated:,} simulated")
        text += f" ({', '.join(reasons)})" if reasons else ""
        if self._failing and self._missed_every_gpu():
            text += ", and nothing was measured on a GPU"
        yield f"{text}."

    def _missed_every_gpu(self) -> bool:
        on_gpu = [row for row in self._rows if self._plan.targets[row.cell.target].gpu]
        return bool(on_gpu) and not any(row.is_measured for row in on_gpu)

    def _simulated(self) -> Iterator[str]:
        failures = dict.fromkeys(filter(None, map(simulated_failure, self._rows)))
        clauses = []
        for cause in failures:
            # A cell that is not covered speaks neither for a rule nor against it.
            among = self._finder.cells(lambda row: row.simulated_result)
            clauses.append(self._clause(cause, simulated_failure, among))
        outcomes = Counter(outcome_word(row.simulation) for row in self._rows if row.simulation)
        for outcome, number in outcomes.items():
            if outcome not in failures:
                clauses.append(f"{outcome} in {count(number, 'cell')}")
        if clauses:
            yield f"Simulated, but not measured: {'; '.join(clauses)}."

    def _unmeasured_failures(self) -> Iterator[str]:
        not_run = [row for row in self._rows if row.result.status == "not-run"]
        # What a simulation showed has been said already.
        unseen = (r for r in not_run if not r.simulation or r.simulation.outcome != _expected(r))
        expected = dict.fromkeys(filter(None, map(_expected, unseen)))
        if clauses := [self._clause(cause, _expected) for cause in expected]:
            yield f"Expected, but not measured: {'; '.join(clauses)}."
        news = (
            row for row in not_run if not row.simulated_result and _predicted(row) != _expected(row)
        )
        predicted = dict.fromkeys(filter(None, map(_predicted, news)))
        if clauses := [self._clause(cause, _predicted) for cause in predicted]:
            yield f"Predicted, but not measured: {'; '.join(clauses)}."

    def _clause(
        self, cause: str, cause_of: Callable[[Row], str | None], among: Cells | None = None
    ) -> str:
        """Say which of the cells that did not run, or of those `among` them, have this cause."""
        not_run = among or self._finder.cells(lambda row: row.result.status == "not-run")
        wanted = not_run & self._finder.cells(lambda row: cause_of(row) == cause)
        # A cell that was seen to fail in this way speaks neither for the rule nor against it.
        otherwise = self._finder.cells(
            lambda row: row.is_measured and cause not in (row.failure, row.result.cause)
        )
        rule = self._finder.find(wanted, otherwise | (not_run & ~wanted))
        when = _when(rule) if rule and rule[0][0] else None
        word = expected_word(cause)
        if any(cause in (row.failure, row.result.cause) for row in self._failing):
            more = f"{word} in {count(wanted.bit_count(), 'more cell')}"
            return f"{more}, {when}" if when else more
        return f"{word} {when}" if when else f"{word} in {count(wanted.bit_count(), 'cell')}"


def _is_pass(row: Row) -> bool:
    return row.is_measured and not row.failure


def _expected(row: Row) -> str | None:
    return row.expectation.cause if row.expectation else None


def _predicted(row: Row) -> str | None:
    outcome = row.prediction.outcome if row.prediction else None
    return outcome if outcome in FAILURES else None


def _when(rule: Sequence[tuple[Selector, Cells]]) -> str:
    return ", or ".join(f"when {selector_text(selector)}" for selector, _ in rule)


def _why(outcome: Outcome, rows: Sequence[Row]) -> str:
    """Name the causes, or for other numbers the module at fault, after a colon."""
    if outcome == "diverged":
        layers = {
            r.divergence.layer.module if r.divergence and r.divergence.layer else "" for r in rows
        }
        return f": first in the module {min(layers)}" if len(layers) == 1 and all(layers) else ""
    words = Counter(word for row in rows for word in _causes(row, outcome))
    causes = [cause for cause, _ in words.most_common()]
    if causes[_MOST_NAMED:]:
        causes[_MOST_NAMED:] = [count(len(causes) - _MOST_NAMED, "other cause")]
    return f": {series(causes, 'or')}" if causes else ""


def _causes(row: Row, outcome: Outcome) -> list[str]:
    """A suite's own cause is only that of its first failed test."""
    result = row.result
    if outcome == "flaky":
        return [cause_or_exception(result)] if result.cause else []
    if result.status == "fail" and result.only_tests_failed:
        return [cause_or_exception(test) for test in result.tests if test.status == "fail"]
    return [str(row.failure)]
