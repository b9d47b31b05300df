"""Rendering the results page. The grids are markup, and what is a click away is embedded JSON."""

from dataclasses import dataclass

from more_itertools import map_reduce

from repromatrix.report import wording
from repromatrix.report.grid import spell
from repromatrix.report.page.cases import FIRST_LINES, Column, case_sections, columns_of
from repromatrix.report.page.data import page_data
from repromatrix.report.page.document import render_document
from repromatrix.report.page.hardware import Choices
from repromatrix.report.page.marks import marks_of
from repromatrix.report.remarks import remarks
from repromatrix.results.table import Row, Table

# The page's list of what broke or was fixed.


_TONES = {"fixed": "good", "newly-failing": "bad"}


@dataclass(frozen=True)
class HistoryEntry:
    """Holds one change, with all the cells of a case that it happened to in one run."""

    day: str
    case: str
    tone: str
    text: str
    cells: list[tuple[str, str]]  # each one's id and label


def history_entries(table: Table, columns: dict[str, Column]) -> list[HistoryEntry]:
    """Newest first."""
    by_case = map_reduce(table.rows, lambda row: row.cell.case)
    changes = wording.transitions(table)
    varying = {name: _varying(by_case[name]) for name in {row.cell.case for row, _ in changes}}

    def label(row: Row) -> str:
        axes = spell(pair for pair in row.axes.items() if pair[0] in varying[row.cell.case])
        return f"{axes or row.stack} on {columns[row.cell.target].label}"

    alike = map_reduce(
        changes,
        lambda it: (it[1].started, it[0].cell.case, it[1].kind, wording.change_text(it[1])),
        lambda it: (it[0].cell.id, label(it[0])),
    )
    return [
        HistoryEntry(started[:10], case, _TONES.get(kind, "warn"), text, cells)
        for (started, case, kind, text), cells in alike.items()
    ]


def _varying(rows: list[Row]) -> set[str]:
    names = {name for row in rows for name in row.axes}
    return {name for name in names if len({row.axes.get(name) for row in rows}) > 1}


_STYLES = ("results", "suite", "answer", "dialog", "chart", "phone")
_SCRIPTS = (
    *("marks", "chart", "plots", "suite", "findings", "answer"),
    *("details", "dialog", "filters", "arrows", "main"),
)


def render(table: Table, links: dict[str, str] | None = None) -> str:
    """`links` names the files that are published beside the page, by what they hold."""
    marks = {row.cell.id: marks_of(row) for row in table.rows}
    columns = columns_of(table)
    sections = case_sections(table, marks, columns)
    has_gpu = any(table.plan.targets[name].gpu for name in columns)
    choices = Choices(table) if has_gpu else None
    shown = {name for first, *_ in marks.values() for name in first.classes.split()}
    return render_document(
        "results.html",
        styles=_STYLES,
        scripts=_SCRIPTS,
        data=page_data(table, marks, columns, sections, choices),
        table=table,
        wording=wording,
        remarks=map_reduce(remarks(table), lambda remark: remark.kind, lambda remark: remark.text),
        marks=marks,
        columns=columns,
        sections=sections,
        choices=choices,
        history=history_entries(table, columns),
        has_news=any(map(table.latest_change, table.rows)),
        shown=shown,
        has_simulations=any(row.simulation for row in table.rows),
        first_lines=FIRST_LINES,
        links=links or {},
    )
