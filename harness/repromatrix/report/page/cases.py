"""Laying out the cases: columns that they all share, and each one's grid, totals and causes."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from more_itertools import map_reduce

from repromatrix.model import Case
from repromatrix.report.grid import Grid, GridLine, grids, spell
from repromatrix.report.page.marks import Mark
from repromatrix.report.simulations import peak_sentence, simulated_failure, simulation_notes
from repromatrix.report.summaries import summaries
from repromatrix.results.table import Row, Table
from repromatrix.util.text import count, list_some

FIRST_LINES = 40  # of a grid; the rest are shown on request, as drawing thousands is slow
_MOST_SIGHTINGS = 4
_FOOTNOTE = re.compile(r" \[\d+\]$")

Marks = Mapping[str, Sequence[Mark]]  # by cell id


@dataclass(frozen=True)
class Column:
    """Names a target by its hardware."""

    name: str
    small: str
    label: str = ""  # as much of both as tells it from the other columns


@dataclass(frozen=True)
class Sighting:
    """Says where a cause is met, by cells that know of it in the same way."""

    mark: Mark
    cell: str
    where: str
    note: str | None


@dataclass(frozen=True)
class CauseEntry:
    """Holds one way in which a case fails."""

    text: str
    advice: str | None
    sightings: list[Sighting]
    more: int  # sightings that are left out


@dataclass(frozen=True)
class CaseSection:
    """Holds all that the page says of one case."""

    case: Case
    sentences: Sequence[str]
    unmeasured: Sequence[str]  # those of them that are on what was not measured
    grid: Grid
    totals: dict[str, Mark]  # by target
    causes: list[CauseEntry]

    @property
    def has_errors(self) -> bool:
        rows = (row for line in self.grid.lines for row in line.cells.values())
        return any(row.divergence and row.divergence.rel_l2 for row in rows)

    @property
    def simulation_notes(self) -> list[str]:
        """A simulated failure is left out, since it is among the causes."""
        rows = (row for line in self.grid.lines for row in line.cells.values())
        return simulation_notes([row for row in rows if not simulated_failure(row)])


def columns_of(table: Table) -> dict[str, Column]:
    by_target = map_reduce(table.rows, lambda row: row.cell.target)
    used = (name for name in table.plan.targets if name in by_target)
    columns = {name: _column(table, name, by_target[name]) for name in used}
    alike, names = Counter(columns.values()), Counter(c.name for c in columns.values())
    for target, column in columns.items():
        name = column.name if alike[column] == 1 else f"{column.name} ({target})"
        label = f"{name}, {column.small}" if names[column.name] > 1 and column.small else name
        columns[target] = Column(name, column.small, label)
    return columns


def _column(table: Table, name: str, rows: list[Row]) -> Column:
    """Name the hardware that the cells ran on, or else the hardware that the target asks for."""
    target = table.plan.targets[name]
    if target.gpu is None:
        return Column("CPU", "")
    seen = [row.result.observed for row in rows if row.result.observed.gpu]
    gpus = " or ".join(dict.fromkeys(str(observed.gpu) for observed in seen))
    drivers = " or ".join(dict.fromkeys(o.driver for o in seen if o.driver)) or target.driver
    asked = "Any GPU" if target.gpu == "any" else target.gpu
    return Column(gpus or asked, f"driver {drivers}" if drivers else "")


def case_sections(table: Table, marks: Marks, columns: dict[str, Column]) -> list[CaseSection]:
    said = summaries(table)
    return [
        CaseSection(
            grid.case,
            said[grid.case.name].sentences,
            said[grid.case.name].unmeasured,
            _failures_first(grid, marks) if len(grid.lines) > FIRST_LINES else grid,
            {target: _total(grid, target, marks) for target in grid.targets},
            _causes(grid, marks, columns),
        )
        for grid in grids(table)
    ]


def _failures_first(grid: Grid, marks: Marks) -> Grid:
    def urgency(line: GridLine) -> tuple[bool, int]:
        rows = line.cells.values()
        is_surprise = any(row.check.expected is False for row in rows)
        return not is_surprise, min(marks[row.cell.id][0].rank for row in rows)

    return replace(grid, lines=sorted(grid.lines, key=urgency))


def _total(grid: Grid, target: str, marks: Marks) -> Mark:
    """The worst outcome in a column, and how many of its cells have it."""
    every = [marks[line.cells[target].cell.id][0] for line in grid.lines if target in line.cells]
    worst = min(every, key=lambda mark: (mark.rank, mark.tone))
    alike = [mark for mark in every if mark.rank == worst.rank]
    text = worst.text
    if any(mark.text != text for mark in alike):
        if worst.is_failure:
            text = "Fails"
        else:
            alike = [mark for mark in alike if mark.text == text]
    flags = sorted({flag for mark in alike for flag in mark.flags.split()})
    basis = "not run" if worst.basis == "unknown" else worst.basis
    share = [f"in {len(alike):,} of {len(every):,}"] if len(alike) < len(every) else []
    small = ", ".join([*share, basis, *flags])
    return replace(worst, text=text, small=small, flags=" ".join(flags))


def _causes(grid: Grid, marks: Marks, columns: dict[str, Column]) -> list[CauseEntry]:
    failures = [
        (mark, line, row)
        for line in grid.lines
        for row in line.cells.values()
        for mark in marks[row.cell.id]
        # A failure on a CPU is listed already, as that of its own cell.
        if mark.is_failure and mark.basis != "unknown"
    ]
    failures.sort(key=lambda found: (found[2].check.expected is not False, found[0].rank))
    causes = []
    for text, found in map_reduce(failures, lambda found: found[0].text).items():
        alike = map_reduce(found, lambda each: _account(each[0], each[2])).values()
        sightings = [_sighting(grid, group, columns) for group in list(alike)[:_MOST_SIGHTINGS]]
        causes.append(CauseEntry(text, found[0][0].advice, sightings, len(alike) - len(sightings)))
    return causes


def _account(mark: Mark, row: Row) -> tuple[object, ...]:
    """Evidence differs in its figures from cell to cell, so cells with any go by their note."""
    if mark.basis in ("measured", "simulated"):
        return mark.basis, row.check.expected, row.check.note
    return mark.basis, mark.why


def _sighting(
    grid: Grid, group: list[tuple[Mark, GridLine, Row]], columns: dict[str, Column]
) -> Sighting:
    mark, first, row = group[0]
    shared = [
        (header, _FOOTNOTE.sub("", label))
        for at, (header, label) in enumerate(zip(grid.headers, first.labels, strict=True))
        if label and all(line.labels[at] == label for _, line, _ in group)
    ]
    places = list(dict.fromkeys(columns[row.cell.target].label for *_, row in group))
    where = f"{count(len(group), 'cell')} on {list_some(places)}"
    where += f", with {spell(shared)}" if shared and grid.lines[1:] else ""
    note = row.check.note if row.is_measured else None
    if mark.basis == "simulated":
        note = peak_sentence(row.simulation for *_, row in group if row.simulation)
    return Sighting(mark, row.cell.id, where, note)
