"""Whether a cell's outcome is the one that the matrix file expects."""

import fnmatch
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from repromatrix.matrix.selectors import matches, resolved_facts
from repromatrix.model import (
    MEASURED,
    Cell,
    Divergence,
    Expectation,
    Failure,
    Plan,
    PytestResult,
    Result,
    Simulation,
)
from repromatrix.table.extents import beyond

# A simulated kernel computes nothing and takes no time or host memory, so these may never show.
_BEYOND_SIMULATION = frozenset(
    ("nan", "diverged", "hang", "gpu-fault", "crash", "host-oom", "communication", "shared-memory")
)
# A script that has read made-up values may have taken another path, and missed these too.
_BEYOND_AFTER_READING = _BEYOND_SIMULATION | {"unknown", "no-data"}


@dataclass(frozen=True)
class ExpectationCheck:
    """Says whether a cell did what was expected.

    `expected` is None if it was not measured, unless its simulation contradicts the matrix file.
    """

    expected: bool | None
    surprise: str | None = None  # what was expected instead
    note: str | None = None
    tests: tuple[str, ...] = ()  # those that did not do what was expected
    suggestion: str | None = None  # where an entry names a cause that now has a more exact name


def check_expectations(
    plan: Plan, cell: Cell, result: Result, divergence: Divergence | None, differs_from: str | None
) -> ExpectationCheck:
    """`differs_from` names a cell with other numbers, where neither has a reference."""
    if result.simulation:
        return _check_simulation(plan, cell, result.simulation)
    if result.status not in MEASURED:
        return ExpectationCheck(None)
    if result.status == "flaky":
        return ExpectationCheck(False, "expected the repeats to agree")
    rule, test_rules = _rules_for(plan, cell, result)
    check = check_rules(rule, test_rules, result, divergence, differs_from)
    if not check.expected:
        return check
    return replace(check, suggestion=next(_new_names(cell.case, rule, test_rules, result), None))


def _check_simulation(plan: Plan, cell: Cell, simulation: Simulation) -> ExpectationCheck:
    """A simulation can contradict the matrix file, but never confirm it."""
    result = simulation.result
    if result is None:
        return ExpectationCheck(None)
    untold = _BEYOND_AFTER_READING if simulation.read_computed_values else _BEYOND_SIMULATION
    rule, test_rules = _rules_for(plan, cell, result)

    # A test that gets to its end says nothing of a failure that could not have shown.
    names = NamedTests(result.tests)
    excused: set[str] = set()
    for test_rule in test_rules:
        if test_rule.cause in untold:
            for name in test_rule.tests:
                excused.update(test.id for test in names.find(name) if test.status == "pass")
    tests = tuple(test for test in result.tests if test.id not in excused)
    result = result.model_copy(update={"tests": tests})

    # Nor does the whole cell, if it would be as expected without that entry.
    if rule and rule.cause in untold and check_rules(None, test_rules, result, None, None).expected:
        return ExpectationCheck(None)
    check = check_rules(rule, test_rules, result, None, None)
    return ExpectationCheck(None) if check.expected else check


def _new_names(
    case: str, rule: Expectation | None, test_rules: list[Expectation], result: Result
) -> Iterator[str]:
    """Suggest today's name of the cause, for each entry that matches by an older one."""
    names = NamedTests(result.tests if test_rules else ())
    pairs = [(r, t.failure) for r in test_rules for name in r.tests for t in names.find(name)]
    for entry, failure in [(rule, result.failure), *pairs]:
        if entry and failure and entry.cause != failure.cause and _expects(entry, failure):
            moved = (entry.match or "") not in failure.evidence
            yield (
                f"An `expect` entry of {case} still matches as {entry.cause}, but that failure is "
                f"now called {failure.cause}. Change its `cause`{' and `match`' if moved else ''}."
            )


def check_rules(
    rule: Expectation | None,
    test_rules: list[Expectation],
    result: Result,
    divergence: Divergence | None,
    differs_from: str | None,
) -> ExpectationCheck:
    """Judge a result by the rule for its whole cell, and by those for single tests."""
    return _check_failures(result, rule, test_rules) or _check_numbers(
        rule, divergence, differs_from
    )


def _check_failures(
    result: Result, rule: Expectation | None, test_rules: list[Expectation]
) -> ExpectationCheck | None:
    """Return None if nothing has failed, and no test was expected to."""
    # Only a rule that quotes the early end itself can excuse it.
    if result.stopped_early and not (
        rule
        and rule.match
        and result.cause == "no-data"
        and _explains(rule, "no-data", result.evidence)
    ):
        return ExpectationCheck(False, f"expected every test to run, but {result.stopped_early}")

    known: list[Expectation] = []
    unexplained = []
    surprises: dict[str, Expectation | None] = {}
    names = NamedTests(result.tests if test_rules else ())
    rules_by_test = map_reduce(
        ((test, r) for r in test_rules for name in r.tests for test in names.find(name)),
        lambda pair: pair[0].id,
        lambda pair: pair[1],
    )
    for test in (test for test in result.tests if test.status != "skip"):
        if its_rules := rules_by_test.get(test.id):
            known.append(its_rules[0])
            if unexplained_failures(test, its_rules):
                surprises[test.id] = its_rules[0]
        elif test.status == "fail":
            unexplained.append(test)
            if not explains_test(rule, test):
                surprises[test.id] = rule
    if surprises:
        test_id, its_rule = next(iter(surprises.items()))
        surprise = f"expected {_wording(its_rule)} in {test_id}"
        return ExpectationCheck(
            False, surprise, its_rule.note if its_rule else None, tuple(surprises)
        )

    if result.status == "fail" and not result.only_tests_failed:
        return _by(rule, all(_expects(rule, failure) for failure in _failures(result)))
    if unexplained:
        return _by(rule, True)
    if any(test.outcome == "not-run" for test in result.tests):
        return ExpectationCheck(False, "expected every test to run, but collecting them failed")
    return _by(known[0], True) if known and not rule else None


def _check_numbers(
    rule: Expectation | None, divergence: Divergence | None, differs_from: str | None
) -> ExpectationCheck:
    verdict = divergence and divergence.verdict
    if rule and rule.up_to and divergence and (excess := beyond(dict(rule.up_to), divergence)):
        return ExpectationCheck(False, f"expected {excess}", rule.note)
    if divergence and divergence.differs:
        return _by(rule, _explains(rule, divergence.verdict, divergence.detail))
    if verdict == "no-reference" and differs_from:
        if rule and rule.cause == "diverged":
            return _by(rule, True)
        why = f"expected the same numbers as {differs_from}, since their reference did not pass"
        return ExpectationCheck(False, why)
    # A cell that was compared with nothing cannot have diverged.
    uncompared = verdict not in ("identical", "within")
    return _by(rule, rule is None or (rule.cause == "diverged" and uncompared))


def _rules_for(
    plan: Plan, cell: Cell, result: Result
) -> tuple[Expectation | None, list[Expectation]]:
    """The first rule for the whole cell, and the rules for single tests that stand before it."""
    rules = plan.cases[cell.case].expect
    facts = resolved_facts(plan, cell, result.observed) if rules else {}
    test_rules: list[Expectation] = []
    for rule in rules:
        if matches(rule.when, facts):
            if not rule.tests:
                return rule, test_rules
            test_rules.append(rule)
    return None, test_rules


class NamedTests:
    """Finds the tests of one cell that a name in `when.test` stands for."""

    def __init__(self, tests: Sequence[PytestResult]) -> None:
        self._by_spelling: dict[str, list[PytestResult]] = {}
        for test in tests:
            for spelling in _spellings(test.id):
                self._by_spelling.setdefault(spelling, []).append(test)

    def find(self, name: str) -> list[PytestResult]:
        exact = self._by_spelling.get(name, [])
        # An id may itself hold a * or a ?, and there is no way to escape them.
        if not {"*", "?"} & set(name) or any(test.id == name for test in exact):
            return exact
        glob = name.replace("[", "[[]")
        spellings = (text for text in self._by_spelling if fnmatch.fnmatchcase(text, glob))
        return list({t.id: t for s in spellings for t in self._by_spelling[s]}.values())


def _spellings(test_id: str) -> set[str]:
    """A test is named by its whole id or by any run of its parts, with or without its params."""
    spellings = set()
    for text in (test_id, test_id.partition("[")[0]):
        parts = text.split("::")
        spellings |= {"::".join(parts[i:j]) for j in range(len(parts) + 1) for i in range(j)}
    return spellings


def unexplained_failures(
    test: PytestResult, rules: Sequence[Expectation]
) -> list[tuple[str | None, str | None]]:
    """List what none of a test's own rules expects. A pass is listed too, with no cause."""
    if test.failure is None:
        return [(None, test.evidence)]
    left = (f for f in _failures(test) if not any(_expects(rule, f) for rule in rules))
    return [(failure.cause, failure.evidence) for failure in left]


def explains_test(rule: Expectation | None, test: PytestResult) -> bool:
    """Whether a rule for the whole cell expects every failure of this test."""
    named = (f.reworded(lambda evidence: f"{test.id}: {evidence}") for f in _failures(test))
    return all(_expects(rule, failure) for failure in named)


def _failures(failed: Result | PytestResult) -> list[Failure]:
    """A failure that was stored without a cause has no message to match either."""
    return [failed.failure or Failure(cause="unknown", evidence=""), *failed.also]


def _expects(rule: Expectation | None, failure: Failure) -> bool:
    return any(_explains(rule, f.cause, f.evidence) for f in (failure, *failure.formerly))


def _explains(rule: Expectation | None, cause: str | None, evidence: str | None) -> bool:
    return rule is not None and rule.cause == cause and (rule.match or "") in (evidence or "")


def _wording(rule: Expectation | None) -> str:
    if rule is None:
        return "a pass"
    return f"{rule.cause} with '{rule.match}'" if rule.match else rule.cause


def _by(rule: Expectation | None, expected: bool) -> ExpectationCheck:
    surprise = None if expected else f"expected {_wording(rule)}"
    return ExpectationCheck(expected, surprise, rule.note if rule else None)
