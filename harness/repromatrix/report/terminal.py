"""The table for a terminal. Users' text is never read as markup."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from more_itertools import chunked, constrained_batches
from rich.cells import cell_len, chop_cells
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from repromatrix.report import wording
from repromatrix.report.case_notes import case_notes
from repromatrix.report.grid import Grid, grids
from repromatrix.report.remarks import remarks
from repromatrix.report.suites import ABSENT, SuiteGrid, suite_grid
from repromatrix.report.summaries import summaries
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line

_GAP, _NARROWEST = 2, 8
_STYLES = {"pass": "green", "fail": "yellow", "error": "bold magenta"}
_MOST_TESTS = 40
# Each outcome's style, and its sign where words do not fit. The first six signs are pytest's.
_OUTCOMES = {
    "passed": ("green", "."),
    "failed": ("red", "F"),
    "error": ("bold red", "E"),
    "skipped": ("yellow", "s"),
    "xfailed": ("yellow", "x"),
    "xpassed": ("yellow", "X"),
    "not-run": ("dim", "?"),
    ABSENT: ("dim", "-"),
}


def show(table: Table, console: Console) -> None:
    dash = "-" if console.options.ascii_only else "─"
    opening = summaries(table)
    for grid in grids(table):
        title = one_line(grid.case.title or "")
        console.print(Text.assemble((grid.case.name, "bold"), "  " * bool(title), title))
        console.print(Padding.indent(Text(opening[grid.case.name].text), 2))
        console.print()
        for block in _blocks(grid, console.width, dash):
            console.print(block, crop=False)
        captions = (*grid.captions, *case_notes(grid), grid.case.source or "")
        for caption in filter(None, map(one_line, captions)):
            console.print(Padding.indent(Text(caption, "dim"), 2))
        console.print()
        if tests := suite_grid(grid, _MOST_TESTS):
            _show_tests(tests, console, dash)
    if legend := wording.legend(table):
        console.print(Text(legend, "dim"), end="\n\n")
    for detail in wording.details(table):
        console.print(Text(detail.heading, "bold red"))
        console.print(Padding.indent(Text(detail.place, "dim"), 2))
        for label, text in detail.facts:
            if label in ("log", "again"):  # on one line, to be copied
                console.print(Text(f"  {label:<10}{text}"), soft_wrap=True)
            else:
                wrapped = Text(text).wrap(console, max(console.width - 12, 20))
                for number, line in enumerate(wrapped):
                    console.print(Text(f"  {'' if number else label:<10}{line.plain}".rstrip()))
        console.print()
    if changes := wording.latest_changes(table):
        console.print(Text(wording.history_heading(table), "bold"))
        console.print(Padding(Text("\n".join(changes)), (0, 0, 1, 2), expand=False))
    console.print(Text(wording.provenance(table), "dim"))
    for remark in remarks(table):
        console.print(Text(remark.text, "bold"), soft_wrap=remark.has_command)


def _show_tests(tests: SuiteGrid, console: Console, dash: str) -> None:
    console.print(Padding.indent(Text(tests.summary), 2))
    key = _show_test_lines(tests, console, dash) if tests.lines else []
    for caption in (*key, *tests.captions):
        console.print(Padding.indent(Text(caption, "dim"), 2))
    console.print()


def _show_test_lines(tests: SuiteGrid, console: Console, dash: str) -> list[str]:
    """Use numbers for cells and signs for outcomes where words do not fit. Return their key."""
    longest = max(cell_len(line.label) for line in tests.lines)
    for_ids = console.width * 3 // 5
    room = console.width - _GAP - min(longest, for_ids)
    word = max(map(len, _OUTCOMES))
    headers, signs, key = tests.columns, {}, []
    if sum(max(cell_len(header), word) + _GAP for header in headers) > room:
        headers = [str(number) for number in range(1, len(headers) + 1)]
        key = [f"{number}: {cells}" for number, cells in zip(headers, tests.columns, strict=True)]
    if len(headers) * (word + _GAP) > room:
        used = {outcome for line in tests.lines for outcome in line.outcomes}
        signs = {name: sign for name, (_, sign) in _OUTCOMES.items() if name in used}
        key.insert(0, "   ".join(f"{sign} {name}" for name, sign in signs.items()))

    rows = [[("test", "cyan"), *((header, "bold") for header in headers)]]
    is_narrow, last_file = longest > for_ids, None
    for line in tests.lines:
        label = line.label
        file, _, name = label.partition("::")
        if is_narrow and name:  # name each file once, above its tests
            if file != last_file:
                rows.append([(file, "dim"), *[("", "")] * len(headers)])
            label = f"  {name}"
        last_file = file if name else None
        outcomes = ((signs.get(each, each), _OUTCOMES[each][0]) for each in line.outcomes)
        rows.append([(label, ""), *outcomes])
    per_block = max(room // (2 + _GAP), 1) if signs else len(headers)
    for columns in chunked(range(1, len(headers) + 1), per_block):
        block = [[row[0], *(row[column] for column in columns)] for row in rows]
        console.print(_lay_out(block, 1, console.width, dash), crop=False)
    return key


def _cell(row: Row | None) -> tuple[str, str]:
    """Return the text and its style."""
    if row is None:
        return "", ""
    style = "bold red" if row.check.expected is False else _STYLES.get(row.result.status, "dim")
    text = wording.cell_text(row)
    return text, "italic" if text.startswith("(") else style


def _blocks(grid: Grid, width: int, dash: str) -> Iterator[RenderableType]:
    """Yield tables that fit the width, each with as many target columns as possible."""
    columns = zip(grid.headers, *(line.labels for line in grid.lines), strict=True)
    room = width - sum(max(map(cell_len, column)) + _GAP for column in columns)

    def needed(target: str) -> int:
        cells = (cell_len(_cell(line.cells.get(target))[0]) for line in grid.lines)
        return max(len(target), *cells) + _GAP

    for targets in constrained_batches(grid.targets, max(room, 1), get_len=needed, strict=False):
        yield _block(grid, targets, width, dash)


def _block(grid: Grid, targets: Sequence[str], width: int, dash: str) -> Segments:
    rows = [[*((name, "cyan") for name in grid.headers), *((name, "bold") for name in targets)]]
    for line in grid.lines:
        if any(target in line.cells for target in targets):
            cells = (_cell(line.cells.get(target)) for target in targets)
            rows.append([*((label, "") for label in line.labels), *cells])
    return _lay_out(rows, len(grid.headers), width, dash)


def _lay_out(
    rows: list[list[tuple[str, str]]], label_count: int, width: int, dash: str
) -> Segments:
    """Lay the columns out here, since rich's own table takes half a millisecond for each line."""
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    # The widest labels are folded until the block fits. A result is never cut.
    labels = range(label_count)
    for _ in range(sum(widths) + _GAP * len(widths) - width):
        widest = max(labels, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, min(widths[widest], _NARROWEST))
    rule = [
        Segment(" " * _GAP),
        Segment(dash * (sum(widths) + _GAP * (len(widths) - 1)), Style(dim=True)),
    ]
    segments: list[Segment] = []
    for number, row in enumerate(rows):
        folded = [
            [t] if cell_len(t) <= w else chop_cells(t, w)
            for (t, _), w in zip(row, widths, strict=True)
        ]
        for texts in zip_longest(*folded, fillvalue=""):
            for text, (_, style), size in zip(texts, row, widths, strict=True):
                padded = " " * _GAP + text + " " * (size - cell_len(text))
                segments.append(Segment(padded, Style.parse(style)))
            segments.append(Segment.line())
        segments += [] if number else [*rule, Segment.line()]
    return Segments(segments)
