"""What the page's script needs: each cell's details, the suites, and the answers for any GPU."""

from pathlib import Path
from typing import Any

from repromatrix.report import words
from repromatrix.report.as_json import cell_document
from repromatrix.report.cell_view import Mark, Rank
from repromatrix.report.grid import Grid, SuiteGrid, differ, none_fail
from repromatrix.report.page.document import Interned, is_link
from repromatrix.report.page.hardware import HardwareAnswers
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line, printable

FIRST_LINES = 40  # of a grid; the rest are shown on request, as drawing thousands is slow

_LOG_BYTES, _ALL_LOGS_BYTES = 32 << 10, 6 << 20  # what keeps 10,000 cells quick to load
_MOST_SUITE_COLUMNS = 16
_PLOTTED = ("within", "diverged", "incomparable")


def page_data(table: Table, grids: list[Grid]) -> dict[str, Any]:
    all_marks: Interned[Mark] = Interned()
    packages: Interned[tuple[tuple[str, str], ...]] = Interned()
    plots = _plots(table)
    weights = {row.cell.id: _log_weight(row) for row in table.rows if row.result.log}
    log_share = _ALL_LOGS_BYTES // max(sum(weights.values()), 1)

    cases, marks_of = {}, {}
    for grid in grids:
        source = grid.case.source if is_link(grid.case.source) else None
        suite = _suite(grid) if grid.is_suite else None
        cases[grid.case.name] = {"title": grid.case.title, "source": source, "suite": suite}
        for view in grid.views:
            marks_of[view.row.cell.id] = view.marks

    cells = {}
    for row in table.rows:
        cell = cell_document(row) | plots.get(row.cell.id, {})
        del cell["id"], cell["advice"], cell["checks"]  # the last two are in its marks
        cell.update(
            packages=packages.index(tuple(cell["observed"].pop("packages").items())),
            observed=_without_blanks(cell["observed"]),
            marks=list(map(all_marks.index, marks_of[row.cell.id])),
            tests=words.tally_text(row.result.tests),
            surprise=row.judgement.surprise,
            history=[f"{c.started[:10]}: {words.change_text(c)}" for c in row.changes],
        )
        if row.result.log:
            cell["tail"] = _log_tail(table.root / row.result.log, log_share * weights[row.cell.id])
        if row.simulation:
            del cell["simulation"]["evidence"], cell["simulation"]["advice"]  # in its mark
            cell["simulation"]["peaks"] = words.peak_by_card(row.simulation)
        cells[row.cell.id] = _without_blanks(cell)

    has_gpu = any(row.target.gpu for row in table.rows)
    hardware = HardwareAnswers(table, all_marks).data() if has_gpu else None
    return {
        "cells": cells,
        "cases": cases,
        "hardware": hardware,
        "marks": [
            _without_blanks(m._asdict() | {"classes": m.classes}) for m in all_marks.values()
        ],
        "ranks": dict(Rank.__members__),
        "packages": packages.values(),
        "firstLines": FIRST_LINES,
        "readValues": words.READ_VALUES,
    }


def _mark_data(mark: Mark) -> dict[str, Any]:
    return _without_blanks(mark._asdict() | {"classes": mark.classes})


def _without_blanks(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value not in (None, "", [], {})}


def _plots(table: Table) -> dict[str, dict[str, Any]]:
    rows = [row for row in table.rows if row.divergence and row.divergence.verdict in _PLOTTED]
    if not rows:
        return {}
    from repromatrix.report.plots import Plotter  # NumPy is slow to import

    plotter = Plotter(table, rows)
    return {row.cell.id: plotter.plots(row) for row in rows}


def _log_weight(row: Row) -> int:
    """Where not every log fits whole, those that somebody will read get the room."""
    if row.is_unexpected:
        return 32
    return 1 if row.result.status == "pass" else 4


def _log_tail(path: Path, room: int) -> str | None:
    try:
        with path.open("rb") as file:
            skipped = file.seek(max(0, path.stat().st_size - min(room, _LOG_BYTES)))
            lines = file.read().decode(errors="replace").split("\n")
    except OSError:
        return None
    # Of a progress bar, only its last drawing is kept.
    text = "\n".join(printable(line.rstrip("\r").rpartition("\r")[2]) for line in lines)
    return f"[the first {skipped:,} bytes are only in the log file]\n{text}" if skipped else text


def _suite(grid: Grid) -> dict[str, Any]:
    """Pack a suite's grid. A pattern is the outcomes, by column, that some tests share."""
    suite = SuiteGrid(grid, _MOST_SUITE_COLUMNS)
    # Those that differ, then those that fail; and rare before common, which would hide them.
    tests_with = suite.tests_by_outcomes
    patterns = sorted(tests_with, key=lambda p: (not differ(p), none_fail(p), len(tests_with[p])))
    tests: list[tuple[str, int]] = []
    positions = {}
    for number, pattern in enumerate(patterns):
        for test_id in tests_with[pattern]:
            positions[test_id] = len(tests)
            tests.append((one_line(test_id), number))

    messages: Interned[str] = Interned()
    said = {}
    for row in suite.rows:
        said[row.cell.id] = {
            positions[t.id]: messages.index(t.evidence) for t in row.result.tests if t.evidence
        }
    return {
        "columns": [{"label": suite.labels[cells[0]], "cells": cells} for cells in suite.columns],
        "patterns": patterns,
        "tests": tests,
        "said": said,
        "messages": messages.values(),
    }
