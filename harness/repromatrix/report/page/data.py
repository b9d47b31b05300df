"""What the page's script needs: each cell's details, the suites, and the answers for any GPU."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from more_itertools import map_reduce

from repromatrix.model import Simulation
from repromatrix.report import simulations, wording
from repromatrix.report.as_json import cell_document
from repromatrix.report.grid import Grid
from repromatrix.report.page.cases import FIRST_LINES, CaseSection, Column, Marks
from repromatrix.report.page.document import Interned, is_link
from repromatrix.report.page.hardware import Choices, HardwareAnswers
from repromatrix.report.page.marks import Mark, Rank
from repromatrix.report.page.plots import LayerPlotter
from repromatrix.report.suites import cells_with_tests, outcomes_in, tally_text
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line, printable

# The end of each cell's log, as much of it as the page has room for.


# What keeps a page of 10,000 cells quick to load.
LOG_BYTES, ALL_LOGS_BYTES = 32 << 10, 6 << 20


def log_tails(table: Table) -> dict[str, str | None]:
    logged = [row for row in table.rows if row.result.log]
    share = ALL_LOGS_BYTES // max(sum(map(_weight, logged)), 1)
    return {
        row.cell.id: _tail(table.root / str(row.result.log), share * _weight(row)) for row in logged
    }


def _weight(row: Row) -> int:
    """Where not every log fits whole, those that somebody will read get the room."""
    return 32 if row.check.expected is False else 1 if row.result.status == "pass" else 4


def _tail(path: Path, room: int) -> str | None:
    try:
        with path.open("rb") as file:
            skipped = file.seek(max(0, file.seek(0, os.SEEK_END) - min(room, LOG_BYTES)))
            lines = file.read().decode(errors="replace").split("\n")
    except OSError:
        return None
    # Of a progress bar, its last drawing.
    text = "\n".join(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
    return f"[the first {skipped:,} bytes are only in the log file]\n{text}" if skipped else text


# A suite's tests against its cells, packed for the page's script to draw.


_MOST_COLUMNS = 16  # beyond that, cells in which every test did the same share a column


def suite_data(grid: Grid) -> dict[str, Any] | None:
    """Return None if no cell of the case has tests."""
    cells = cells_with_tests(grid)
    if not cells:
        return None
    ids = list(dict.fromkeys(test.id for _, row in cells for test in row.result.tests))
    columns = [(outcomes_in(row, ids), [(label, row.cell.id)]) for label, row in cells]
    if len(columns) > _MOST_COLUMNS:
        columns = list(map_reduce(columns, lambda each: each[0], lambda each: each[1][0]).items())
    by_test = dict(zip(ids, zip(*(outcomes for outcomes, _ in columns), strict=True), strict=True))
    patterns = _in_order(Counter(by_test.values()))
    ids.sort(key=lambda test: patterns[by_test[test]])

    positions = {test: position for position, test in enumerate(ids)}
    messages: Interned[str] = Interned()
    said = {
        row.cell.id: {
            positions[test.id]: messages.index(test.evidence)
            for test in row.result.tests
            if test.evidence
        }
        for _, row in cells
    }
    return {
        "columns": [{"label": own[0][0], "cells": [c for _, c in own]} for _, own in columns],
        "patterns": list(patterns),
        "tests": [(one_line(test), patterns[by_test[test]]) for test in ids],
        "said": said,
        "messages": messages.values(),
    }


def _in_order(patterns: Counter[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """Those that differ, then those that fail; and rare before common, which would hide them."""

    def order(outcomes: tuple[str, ...]) -> tuple[bool, bool, int]:
        return len(set(outcomes)) == 1, not {"failed", "error"} & set(outcomes), patterns[outcomes]

    return {outcomes: at for at, outcomes in enumerate(sorted(patterns, key=order))}


def page_data(
    table: Table,
    marks: Marks,
    columns: dict[str, Column],
    sections: Sequence[CaseSection],
    choices: Choices | None,
) -> dict[str, Any]:
    shared_marks: Interned[Mark] = Interned()
    packages: Interned[tuple[tuple[str, str], ...]] = Interned()
    plotter, cells = None, {}
    if any(row.divergence for row in table.rows):  # otherwise NumPy need not be imported
        from repromatrix.report.page.plots import Plotter

        plotter = Plotter(table)
    layers, tails = LayerPlotter(table), log_tails(table)
    for row in table.rows:
        cell = cell_document(table, row)
        installed = tuple(cell["observed"].pop("packages").items())
        cell |= {
            "marks": list(map(shared_marks.index, marks[row.cell.id])),
            "observed": _without_blanks(cell["observed"]),
            "packages": packages.index(installed),
            "advice": None,  # it is in the marks
            "tests": tally_text(row.result.tests),
            "surprise": row.check.surprise,
            "history": [f"{c.started[:10]}: {wording.change_text(c)}" for c in row.changes],
            "plots": plotter and plotter.series(row),
            "layers": layers.plot(row),
            "tail": tails.get(row.cell.id),
        }
        if row.simulation:
            cell["simulation"] = _simulation_data(row.simulation, row.result.log)
        cells[cell.pop("id")] = _without_blanks(cell)
    hardware = choices and HardwareAnswers(table, choices, shared_marks).data()
    return {
        "cells": cells,
        "cases": {s.case.name: {"title": s.case.title, "source": _link(s)} for s in sections},
        "targets": {name: [column.name, column.small] for name, column in columns.items()},
        "suites": {s.case.name: suite for s in sections if (suite := suite_data(s.grid))},
        "hardware": hardware,
        "marks": list(map(_mark_data, shared_marks.values())),
        "ranks": {rank.name: rank.value for rank in Rank},
        "packages": packages.values(),
        "firstLines": FIRST_LINES,
    }


def _simulation_data(simulation: Simulation, log: str | None) -> dict[str, Any]:
    """Its evidence and advice are in its mark."""
    return {
        "outcome": simulation.outcome,
        "hardware": simulation.hardware,
        "peaks": simulations.peaks_text(simulation),
        "caution": simulation.read_computed_values and simulations.READ_VALUES,
        "log": log,
    }


def _link(section: CaseSection) -> str | None:
    return section.case.source if is_link(section.case.source) else None


def _mark_data(mark: Mark) -> dict[str, Any]:
    words = {name: getattr(mark, name) for name in ("text", "small", "why", "advice", "basis")}
    return _without_blanks(words | {"rank": mark.rank.value, "classes": mark.classes})


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}
