"""Whether a cell's outcome is the one that the matrix file expects."""

import fnmatch
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from repromatrix.causes.rules import is_kind_of
from repromatrix.matrix.selectors import matches, resolved_facts
from repromatrix.model import (
    MEASURED,
    Cell,
    Divergence,
    Expectation,
    Extent,
    Failure,
    Plan,
    PytestResult,
    Result,
    Simulation,
)

# An `expect` entry's `up_to`: which results may diverge, and how far.


_MARGIN = 1.1  # the same divergence comes out a little larger on another host


def extents_of(divergence: Divergence) -> dict[str, Extent]:
    """Name every result that is past tolerance, and the traced module that is at fault."""
    extents = dict(divergence.past_tolerance)
    if layer := divergence.layer:
        name = f"module {layer.module or layer.class_name}"
        extents[name] = layer.rel_l2 or layer.kind
    return extents


def to_accept(divergence: Divergence) -> tuple[tuple[str, Extent], ...]:
    """Return what was seen, with each error rounded up to two digits."""
    accepted = []
    for name, extent in extents_of(divergence).items():
        if isinstance(extent, float) and extent > 0:
            limit = _MARGIN * extent + (divergence.noise or 0)
            unit = 10 ** (math.floor(math.log10(limit)) - 1)
            extent = float(f"{math.ceil(limit / unit) * unit:.2g}")
        accepted.append((name, extent))
    return tuple(accepted)


def beyond(up_to: Mapping[str, Extent], divergence: Divergence) -> str | None:
    """Say in what way a divergence goes beyond an entry's limits, if it does."""
    for name, extent in extents_of(divergence).items():
        limit = _limit_for(name, up_to)
        if limit is None:
            return f"'{name}' to agree with the reference"
        if isinstance(limit, float) and isinstance(extent, float):
            if extent > limit:
                return f"'{name}' to be off by {limit:g} at most, and not by {extent:.2g}"
        elif limit != extent:
            return f"'{name}' to differ as it did when it was accepted"
    return None


def _limit_for(name: str, up_to: Mapping[str, Extent]) -> Extent | None:
    """A name that ends in * stands for all that start like it."""
    if name in up_to:
        return up_to[name]
    for pattern, limit in up_to.items():
        if pattern.endswith("*") and name.startswith(pattern[:-1]):
            return limit
    return None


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
            yield (
                f"An `expect` entry of {case} still matches as {entry.cause}, but that failure is "
                f"now called {failure.cause}. Change its `cause`."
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
    named = (f.with_evidence(f"{test.id}: {f.evidence}") for f in _failures(test))
    return all(_expects(rule, failure) for failure in named)


def _failures(failed: Result | PytestResult) -> list[Failure]:
    """A failure that was stored without a cause has no message to match either."""
    return [failed.failure or Failure(cause="unknown", evidence=""), *failed.also]


def _expects(rule: Expectation | None, failure: Failure) -> bool:
    if rule is None or (rule.match or "") not in failure.evidence:
        return False
    # An entry that quotes its error still means that error once a rule has a name for it.
    return is_kind_of(failure, rule.cause) or (rule.cause == "unknown" and bool(rule.match))


def _explains(rule: Expectation | None, cause: str | None, evidence: str | None) -> bool:
    return rule is not None and rule.cause == cause and (rule.match or "") in (evidence or "")


def _wording(rule: Expectation | None) -> str:
    if rule is None:
        return "a pass"
    return f"{rule.cause} with '{rule.match}'" if rule.match else rule.cause


def _by(rule: Expectation | None, expected: bool) -> ExpectationCheck:
    surprise = None if expected else f"expected {_wording(rule)}"
    return ExpectationCheck(expected, surprise, rule.note if rule else None)
