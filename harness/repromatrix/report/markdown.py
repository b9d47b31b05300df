"""The table as GitHub-flavoured Markdown. All text from users is escaped."""

import re
from collections.abc import Iterable, Iterator

from repromatrix.report import wording
from repromatrix.report.case_notes import case_notes
from repromatrix.report.grid import Grid, grids
from repromatrix.report.remarks import remarks
from repromatrix.report.suites import suite_grid
from repromatrix.report.summaries import CaseSummary, summaries
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line

_MOST_TESTS, _MOST_EARLIER_CHANGES = 100, 30


def render(table: Table) -> str:
    blocks = ["# Compatibility table", escape(wording.provenance(table))]
    blocks.append(_bullets(escape(remark.text) for remark in remarks(table)))
    blocks += _history(table)
    opening = summaries(table)
    for grid in grids(table):
        blocks += _case(grid, opening[grid.case.name])
    blocks.append(escape(wording.legend(table)))
    if details := list(wording.details(table)):
        blocks.append("## Cells to look at")
    for detail in details:
        facts = (f"{label}: {_code(text)}" for label, text in detail.facts)
        blocks += [f"### {escape(detail.heading)}", escape(detail.place), _bullets(facts)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _history(table: Table) -> Iterator[str]:
    latest = wording.latest_changes(table)
    earlier = wording.earlier_changes(table, _MOST_EARLIER_CHANGES)
    if latest or earlier:
        yield f"## {wording.history_heading(table)}"
        yield _bullets(map(escape, latest))
    if earlier:
        yield "Changes in earlier runs:"
        yield _bullets(map(escape, earlier))


def _case(grid: Grid, summary: CaseSummary) -> Iterator[str]:
    yield f"## {escape(grid.case.name)}"
    source = one_line(grid.case.source or "")
    link = f"<{source}>" if re.fullmatch(r"https?://[^\s<>]+", source) else escape(source)
    yield " ".join(filter(None, (escape(grid.case.title or ""), link and f"({link})")))
    yield escape(summary.text)
    headers = [escape(header) for header in (*grid.headers, *grid.targets)]
    rows = [headers]
    for line in grid.lines:
        rows.append([*map(escape, line.labels), *(_cell(line.cells.get(t)) for t in grid.targets)])
    yield pipe_table(rows)
    yield _bullets(map(escape, (*grid.captions, *case_notes(grid))))
    if tests := suite_grid(grid, _MOST_TESTS):
        yield escape(tests.summary)
        if tests.lines:
            lines = ([escape(line.label), *line.outcomes] for line in tests.lines)
            yield pipe_table([["test", *map(escape, tests.columns)], *lines])
        yield _bullets(map(escape, tests.captions))


def pipe_table(rows: list[list[str]]) -> str:
    ruled = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join(f"| {' | '.join(row)} |" for row in ruled)


def _cell(row: Row | None) -> str:
    if row is None:
        return ""
    text = escape(wording.cell_text(row))
    if row.check.expected is False or row.result.status == "error":
        return f"**{text}**"
    return f"*{text}*" if row.check.expected is None else text


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def escape(text: str) -> str:
    # An underscore inside a word is plain, and most names have one.
    special = r"[\\`*\[\]|~$]|(?<![^\W_])_|_(?![^\W_])|^[#+=-]"
    text = re.sub(special, r"\\\g<0>", one_line(text))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _code(text: str) -> str:
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"
