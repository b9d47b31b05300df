"""The table as GitHub-flavoured Markdown. All text from users is escaped."""

import html
import re
from collections.abc import Iterable, Iterator

from repromatrix.report import cell_view, remarks
from repromatrix.report.grid import DifferingTests, Grid, grids, place_of
from repromatrix.report.summaries import CaseSummary, case_notes, summaries
from repromatrix.results.table import Table
from repromatrix.util.text import first_few, one_line

_MOST_TESTS, _MOST_EARLIER_CHANGES = 100, 30


def render(table: Table) -> str:
    blocks = ["# Compatibility table", escape(remarks.provenance(table))]
    blocks.append(_bullets(text for _, text in remarks.remarks(table)))
    blocks += _history(table)
    views, summary_of = [], summaries(table)
    for grid in grids(table):
        views += grid.views
        blocks += _case(grid, summary_of[grid.case.name])
    blocks.append(escape(cell_view.legend(views)))
    if cells := list(cell_view.cells_to_look_at(table)):
        blocks.append("## Cells to look at")
    for heading, row in cells:
        facts = [f"- {label}: {_code(text)}" for label, text in cell_view.facts_of(table, row)]
        blocks += [f"### {escape(heading)}", escape(place_of(row)), "\n".join(facts)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _history(table: Table) -> Iterator[str]:
    latest, earlier = [], []
    for entry in remarks.history(table):
        if entry.change.run == table.run:
            latest.append(entry.text)
        else:
            earlier.append(f"{entry.change.started[:10]}, {entry.text}")
    if latest or earlier:
        yield f"## {remarks.history_heading(table)}"
        yield _bullets(latest)
    if earlier:
        yield "Changes in earlier runs:"
        yield _bullets(first_few(earlier, _MOST_EARLIER_CHANGES))


def _case(grid: Grid, summary: CaseSummary) -> Iterator[str]:
    yield f"## {escape(grid.case.name)}"
    title = escape(grid.case.title or "")
    if source := one_line(grid.case.source or ""):
        link = f"<{source}>" if re.fullmatch(r"https?://[^\s<>]+", source) else escape(source)
        title += f" ({link})"
    yield title.strip()
    yield escape(summary.text)

    rows = [list(map(escape, grid.headers + grid.targets))]
    for line in grid.lines:
        cells = [_cell(line.cells.get(target)) for target in grid.targets]
        rows.append([*map(escape, line.labels), *cells])
    yield pipe_table(rows)
    yield _bullets([*grid.captions, *case_notes(grid.rows)])

    if grid.is_suite:
        tests = DifferingTests(grid, _MOST_TESTS)
        yield escape(tests.summary)
        if lines := [[escape(label), *outcomes] for label, outcomes in tests.lines]:
            yield pipe_table([["test", *map(escape, tests.headers)], *lines])
        yield _bullets(tests.captions)


def _cell(view: cell_view.CellView | None) -> str:
    if view is None:
        return ""
    text = escape(view.text)
    if view.row.shared_by:
        return f"*{text}*"
    if view.row.is_unexpected or view.row.result.status == "error":
        return f"**{text}**"
    return text if view.mark.basis == "measured" else f"*{text}*"


def pipe_table(rows: list[list[str]]) -> str:
    header, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *body])


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {escape(item)}" for item in items)


def escape(text: str) -> str:
    # An underscore inside a word is plain, and most names have one.
    special = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]"
    return html.escape(re.sub(special, r"\\\g<0>", one_line(text)), quote=False)


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
