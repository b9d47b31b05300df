"""What one unexpected cell needs: which entries must stop applying to it, and which are new."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from repromatrix.model import Expectation, PytestResult
from repromatrix.table.accept.match_text import match_for
from repromatrix.table.expectations import (
    NamedTests,
    check_rules,
    explains_test,
    unexplained_failures,
)
from repromatrix.table.extents import to_accept
from repromatrix.table.table import Row

_CUT_SHORT = "The rest of the suite does not run."


class CannotAcceptError(Exception):
    """Says why no entry may be written for a cell, and what to do instead."""


@dataclass
class CellNeeds:
    """Holds the changes that one cell asks of its `expect` list, by each entry's position."""

    stale: set[int] = field(default_factory=set)  # entries for the whole cell
    # Names in `when.test` that are now wrong, each with the ids for which it is still right.
    stale_names: dict[tuple[int, str], list[str]] = field(default_factory=dict)
    new: list[Expectation] = field(default_factory=list)  # with no `when` yet


def needs_of(row: Row, entries: Mapping[int, Expectation], by_test: bool) -> CellNeeds:
    """`entries` are those whose `when` matches. Without `by_test`, no entry can name a test."""
    _refuse_unsound(row)
    whole = [position for position, entry in entries.items() if not entry.tests]
    surprise = None
    # Keep the first entry for the whole cell that is still of use, if there is one.
    for kept in (*whole, None):
        before = {p: e for p, e in entries.items() if kept is None or p < kept}
        needs = CellNeeds(stale={position for position in before if position in whole})
        rule = None if kept is None else entries[kept]
        test_rules = _still_right(row, {p: e for p, e in before.items() if e.tests}, needs)
        named = _rules_by_test(NamedTests(row.result.tests), test_rules)
        failed = [test for test in row.result.tests if test.status == "fail"]
        if rule is None:
            rule = _for_whole_cell(row, [t for t in failed if t.id not in named], by_test)
            needs.new += [rule] if rule else []
        for test in failed if by_test else ():
            if test.id in named or not explains_test(rule, test):
                needs.new += _for_test(test, named.get(test.id, []))
        test_rules += [entry for entry in needs.new if entry.tests]
        check = check_rules(rule, test_rules, row.result, row.divergence, row.differs_from)
        if check.expected:
            return needs
        surprise = check.surprise
    raise CannotAcceptError(
        f"no entry can cover all that went wrong in it ({surprise}). See it with `{row.reproduce}`."
    )


def _refuse_unsound(row: Row) -> None:
    if row.result.status == "flaky":
        raise CannotAcceptError(
            "its repeats disagree, which is never expected. Make it repeatable."
        )
    if row.result.stopped_early:
        raise CannotAcceptError(
            f"the suite stopped early ({row.result.stopped_early}), so other failures may be "
            "hidden. Run it without -x or --maxfail, or deselect the test that ends it."
        )
    if row.differs_from and not (row.divergence and to_accept(row.divergence)):
        raise CannotAcceptError(f"its records cannot be compared with those of {row.differs_from}.")
    if row.divergence and row.divergence.verdict == "incomparable":
        raise CannotAcceptError(
            f"its records cannot be compared: {row.divergence.detail}. "
            "Make the case record the same in both cells, or give it another `reference`."
        )


def _rules_by_test(names: NamedTests, rules: list[Expectation]) -> dict[str, list[Expectation]]:
    found: dict[str, list[Expectation]] = {}
    for rule in rules:
        for test in (test for name in rule.tests for test in names.find(name)):
            found.setdefault(test.id, []).append(rule)
    return found


def _still_right(row: Row, rules: Mapping[int, Expectation], needs: CellNeeds) -> list[Expectation]:
    """Return the rules without the tests that now pass or fail otherwise, and note those."""
    names = NamedTests(row.result.tests)
    named = _rules_by_test(names, list(rules.values()))

    def is_wrong(rule: Expectation, test: PytestResult) -> bool:
        if test.status == "skip" or not unexplained_failures(test, named[test.id]):
            return False
        return unexplained_failures(test, [rule]) == unexplained_failures(test, [])

    right = []
    for position, rule in rules.items():
        kept = []
        for name in rule.tests:
            tests = names.find(name)
            if any(is_wrong(rule, test) for test in tests):
                ids = [t.id for t in tests if t.status == "fail" and not is_wrong(rule, t)]
                needs.stale_names[position, name] = ids
                kept += ids
            else:
                kept.append(name)
        right.append(rule.model_copy(update={"tests": tuple(kept)}))
    return right


def _for_test(test: PytestResult, rules: list[Expectation]) -> Iterator[Expectation]:
    """A test may fail in several ways at once: in subtests, in its teardown, or in repeats."""
    for cause, evidence in unexplained_failures(test, rules):
        yield _entry(cause, [evidence or ""]).model_copy(update={"tests": (test.id,)})


def _for_whole_cell(row: Row, failed: list[PytestResult], by_test: bool) -> Expectation | None:
    """Return an entry for what no entry for a single test can expect, if there is any such."""
    result, divergence = row.result, row.divergence
    cut_short = any(test.outcome == "not-run" for test in result.tests)
    note = _CUT_SHORT if cut_short else None
    if result.status == "fail" and not result.only_tests_failed:
        evidences = [result.evidence or "", *(failure.evidence for failure in result.also)]
        return _entry(result.cause, evidences, note)
    if failed and (cut_short or not by_test):  # pytest stops at a module that it cannot import
        return _entry(failed[0].cause, [f"{failed[0].id}: {failed[0].evidence}"], note)
    if divergence and row.failure == "diverged":
        return Expectation(cause="diverged", up_to=to_accept(divergence))
    return None


def _entry(cause: str | None, evidences: list[str], note: str | None = None) -> Expectation:
    if not (match := match_for(evidences)):
        raise CannotAcceptError("it failed with no message, so an entry would excuse any failure.")
    return Expectation.model_validate({"cause": cause, "match": match, "note": note})
