"""Joining the needs of many cells into one change to their `expect` list."""

from collections.abc import Collection, Mapping, Sequence

from more_itertools import map_reduce

from repromatrix.matrix.covering import CellFacts, Cells, SelectorFinder
from repromatrix.matrix.expect_lists import ListChange
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import matches, resolved_facts, typed_facts
from repromatrix.model import MEASURED, Cell, Expectation, Observed, Plan
from repromatrix.table.accept.cell import CannotAcceptError, CellNeeds, needs_of
from repromatrix.table.table import Row, Table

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
