"""Joining the needs of many cells into one change to their `expect` list."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from more_itertools import map_reduce

from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import matches, resolved_facts, typed_facts
from repromatrix.model import MEASURED, Cell, Expectation, Extent, Observed, Plan, PytestResult
from repromatrix.results.checks import Check
from repromatrix.results.expectations import (
    Entries,
    NamedTests,
    entries_by_test,
    explains_test,
    judge,
    unexplained_failures,
)
from repromatrix.results.table import Row, Table
from repromatrix.tools.accept.covering import CellFacts, Cells, SelectorFinder
from repromatrix.tools.accept.yaml_edit import ListChange

# Choosing an entry's `match`: as much of the evidence as will be the same in the next run.


_LONGEST = 200
_VARYING = re.compile(
    r"""
      \b0x[0-9a-fA-F]{6,} | \S*\.\.\.[0-9a-fx]{4,}(?=>)   # an address, which pytest may cut short
    | (?<![\w.:/-])/(?:[^\s/'"]+/)+                       # the folders of an absolute path
    | \btmp\w{6,} | \b[0-9a-f]{8}-[0-9a-f-]{27}\b         # a temporary name, a UUID
    | \b\d{4}-\d\d-\d\d[T\ ][\d:.,]+ | \b\d\d:\d\d:\d\d[\d.,]*
    | \b\d[\d.]*\ ?[KMGT]i?B\b                            # free memory differs between hosts
    | \b\d+\.\d+\ ?(?:s|ms|seconds)\b
    | (?i:\b(?:pid|process|port)[ =:]+\d+) | \bgw\d+\b    # gw0 is a worker of pytest-xdist
    | (?<=\.py):\d+ | \bline\ \d+                         # any edit moves these
    """,
    re.VERBOSE,
)
# An exception's name or a bare `assert` alone would match nearly any failure.
_SAYS_NOTHING = re.compile(r"(?:\S+::.*?: )?(?:[\w.]+:)?\s*(?:assert\b)?\W*\w{0,8}\W*")


def match_for(evidences: Sequence[str]) -> str:
    """Return a text that is in the first evidence and, if there is one, in all the others too."""
    first = evidences[0].strip()
    pieces = (
        piece.strip().removesuffix("(")[:_LONGEST].rstrip() for piece in _VARYING.split(first)
    )
    telling = (piece for piece in pieces if not _SAYS_NOTHING.fullmatch(piece))
    # An entry that is too exact only fails the next run, which is better than hiding a failure.
    return next((piece for piece in telling if all(piece in text for text in evidences)), first)


# What one unexpected cell needs: which entries must stop applying to it, and which are new.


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
    for check in row.checks:
        if check.unacceptable:
            raise CannotAcceptError(check.unacceptable)
    whole = [position for position, entry in entries.items() if not entry.tests]
    surprise = None
    # Keep the first entry for the whole cell that is still of use, if there is one.
    for kept in (*whole, None):
        before = {p: e for p, e in entries.items() if kept is None or p < kept}
        needs = CellNeeds(stale={position for position in before if position in whole})
        rule = None if kept is None else entries[kept]
        test_rules = _still_right(row, {p: e for p, e in before.items() if e.tests}, needs)
        named = entries_by_test(row.result.tests, test_rules)
        failed = [test for test in row.result.tests if test.status == "fail"]
        if rule is None:
            rule = _for_whole_cell(row, [t for t in failed if t.id not in named], by_test)
            needs.new += [rule] if rule else []
        for test in failed if by_test else ():
            if test.id in named or not explains_test(rule, test):
                needs.new += _for_test(test, named.get(test.id, []))
        test_rules += [entry for entry in needs.new if entry.tests]
        applying = [r for r in test_rules if r.tests] + ([rule] if rule else [])
        judgement = judge(Entries(applying), row.result, row.checks)
        if judgement.expected:
            return needs
        surprise = judgement.surprise
    raise CannotAcceptError(
        f"no entry can cover all that went wrong in it ({surprise}). See it with `{row.reproduce}`."
    )


def _limits(checks: Sequence[Check]) -> tuple[tuple[str, Extent], ...]:
    """Return what was seen, with each error rounded up to two digits."""
    accepted = []
    for check in checks:
        for name, extent in check.extents.items():
            if isinstance(extent, float) and extent > 0:
                limit = 1.1 * extent + check.noise
                unit = 10 ** (math.floor(math.log10(limit)) - 1)
                extent = float(f"{math.ceil(limit / unit) * unit:.2g}")
            accepted.append((name, extent))
    return tuple(accepted)


def _still_right(row: Row, rules: Mapping[int, Expectation], needs: CellNeeds) -> list[Expectation]:
    """Return the rules without the tests that now pass or fail otherwise, and note those."""
    names = NamedTests(row.result.tests)
    named = entries_by_test(row.result.tests, list(rules.values()))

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
        return Expectation(cause="diverged", up_to=_limits(row.checks))
    return None


def _entry(cause: str | None, evidences: list[str], note: str | None = None) -> Expectation:
    if not (match := match_for(evidences)):
        raise CannotAcceptError("it failed with no message, so an entry would excuse any failure.")
    return Expectation.model_validate({"cause": cause, "match": match, "note": note})


_SHARED = "the entry that it no longer fits has an anchor that others use. Change that by hand."
_NO_SELECTOR = (
    "no selector tells it from the cells around it, since a key that a cell lacks never matches. "
    "Give it a stack of its own, or a value of its own for a variable."
)


class ListPlanner:
    """Plans the change to the `expect` list that some cases share."""

    def __init__(
        self, table: Table, matrix: Matrix, cases: Sequence[str], anchored: Collection[int]
    ) -> None:
        """`anchored` has the positions of the entries that must stay as they are."""
        plan = matrix.plan
        self._entries, self._anchored = plan.cases[cases[0]].expect, anchored
        cells = [cell for cell in plan.cells if cell.case in cases]
        self._current = frozenset(cell.id for cell in cells)
        self._by_test = all(plan.cases[c.case].is_pytest and "test" not in c.params for c in cells)
        # Cells that did not run count too, and so do those that have since left the matrix.
        self._facts = {cell.id: _facts(plan, cell, None) for cell in cells}
        for row in (row for row in table.rows if row.cell.case in cases):
            if row.result.status in MEASURED:
                self._facts[row.cell.id] = _facts(table.plan, row.cell, row.result.observed)
            elif row.result.status == "unavailable":  # it cannot run, so no selector need avoid it
                self._facts.pop(row.cell.id, None)
        self._finder = SelectorFinder(matrix, self._facts)
        self._inexpressible: set[str] = set()
        self.refused: dict[str, str] = {}  # the reason, by cell

    def plan(self, unexpected: Sequence[Row]) -> ListChange:
        needs = {}
        for row in unexpected:
            try:
                needs[row.cell.id] = self._needs_of(row)
            except CannotAcceptError as why:
                self.refused[row.cell.id] = str(why)
        while True:  # a cell is accepted whole or not at all, so a refusal starts it over
            self._inexpressible = set()
            change = ListChange(self._replaced(needs), self._added(needs))
            if not self._inexpressible:
                return change
            self.refused |= dict.fromkeys(self._inexpressible, _NO_SELECTOR)
            needs = {cell: its for cell, its in needs.items() if cell not in self.refused}

    def _needs_of(self, row: Row) -> CellNeeds:
        facts = self._facts[row.cell.id].resolved
        matching = {p: entry for p, entry in enumerate(self._entries) if matches(entry.when, facts)}
        needs = needs_of(row, matching, self._by_test)
        changed = needs.stale | {position for position, _ in needs.stale_names}
        if changed.intersection(self._anchored):
            raise CannotAcceptError(_SHARED)
        return needs

    def _added(self, needs: Mapping[str, CellNeeds]) -> dict[int, list[Expectation]]:
        pairs = ((entry, cell) for cell, its in needs.items() for entry in its.new)
        cells_of = map_reduce(pairs, lambda pair: pair[0], lambda pair: pair[1], frozenset)
        # Tests that fail in the same way in the same cells share an entry.
        alike = map_reduce(
            cells_of, lambda e: (bool(e.tests), e.cause, e.match, e.up_to, e.note, cells_of[e])
        )
        # An entry for the whole cell ends the search, so those for tests go before the first.
        end = len(self._entries)
        first_whole = next((p for p, entry in enumerate(self._entries) if not entry.tests), end)
        added: dict[int, list[Expectation]] = {}
        for group in sorted(alike.values(), key=lambda group: not group[0].tests):
            tests, cells = tuple(t for entry in group for t in entry.tests), cells_of[group[0]]
            selectors, rest = self._finder.cover(cells, self._finder.everything - cells)
            self._inexpressible |= rest
            added.setdefault(first_whole if tests else end, []).extend(
                group[0].model_copy(update={"when": when, "tests": tests}) for when in selectors
            )
        return added

    def _replaced(self, needs: Mapping[str, CellNeeds]) -> dict[int, list[Expectation]]:
        stale_in: dict[int, set[str]] = {}
        for cell, its in needs.items():
            for position in its.stale | {position for position, _ in its.stale_names}:
                stale_in.setdefault(position, set()).add(cell)
        return {
            position: self._narrowed(position, {cell: needs[cell] for cell in sorted(cells)})
            for position, cells in sorted(stale_in.items())
        }

    def _narrowed(self, position: int, stale: Mapping[str, CellNeeds]) -> list[Expectation]:
        """Keep an entry for every cell and test but those in which it has turned out wrong."""
        entry = self._entries[position]
        matched = self._finder.matched_by(entry.when)
        groups: dict[Cells, list[str]] = {} if entry.tests else {matched.difference(stale): []}
        cells_of: dict[str, set[str]] = {}
        for name in entry.tests:
            for cell in (*stale, *matched.difference(stale)):
                instead = stale[cell].stale_names.get((position, name)) if cell in stale else None
                for kept in [name] if instead is None else instead:
                    cells_of.setdefault(kept, set()).add(cell)
        for name, cells in cells_of.items():
            groups.setdefault(frozenset(cells), []).append(name)

        narrowed = []
        for wanted, tests in groups.items():
            selectors, rest = self._finder.narrow(entry.when, wanted)
            if any(self._facts[cell].is_measured for cell in rest & self._current):
                self._inexpressible |= stale.keys()
            narrowed += [
                entry.model_copy(update={"when": when, "tests": tuple(tests)}) for when in selectors
            ]
        return narrowed


def _facts(plan: Plan, cell: Cell, observed: Observed | None) -> CellFacts:
    resolved = resolved_facts(plan, cell, observed or Observed())
    return CellFacts(typed_facts(plan, cell), resolved, observed is not None)
