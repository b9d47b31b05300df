"""`compare`: show two stored cells side by side."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer
from more_itertools import map_reduce
from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from repromatrix.cli.console import console_for, showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    JsonOption,
    MatrixOption,
    ResultsOption,
    TraceOption,
    open_store,
)
from repromatrix.model import Divergence
from repromatrix.report.wording import ignored_text, line_text
from repromatrix.results.side_by_side import Comparison, StepRow, compare_cells
from repromatrix.util.text import count, one_line

_MOST_STEPS = 20  # of one record


def command(
    first: Annotated[str, typer.Argument(metavar="CELL", help="The id of the reference cell.")],
    second: Annotated[str, typer.Argument(metavar="CELL", help="The id of the other cell.")],
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    trace: TraceOption = False,
    backend: BackendOption = DEFAULT_BACKEND,
    as_json: JsonOption = False,
) -> None:
    """Show what differs between two stored cells, and each record's error by step."""
    if trace:
        from repromatrix.run.trace_cells import trace_cells  # only this option runs cells

        with showing_progress() as progress:
            trace_cells(open_store(file, results), file, (first, second), backend.value, progress)
    rules = file if file.exists() else None
    comparison = compare_cells(open_store(file, results), (first, second), rules)
    if as_json:
        print(json.dumps(comparison.document(), indent=1))
        return
    console = console_for(sys.stdout)
    for block in (*_cells(comparison), *_differences(comparison), *_records(comparison)):
        console.print(block)


def _cells(comparison: Comparison) -> Iterator[RenderableType]:
    for letter, stored in zip("AB", comparison.cells, strict=True):
        result = stored.result
        yield Text.assemble(
            (f"{letter}  {stored.cell.id}", "bold"), f": {result.outcome} (run {stored.run})"
        )
        if result.evidence:
            yield Padding(Text(one_line(result.evidence)), (0, 0, 0, 3), expand=False)


def _differences(comparison: Comparison) -> Iterator[RenderableType]:
    rows = [
        ["" if number else section, name, *(one_line("-" if v is None else v) for v in pair)]
        for section, found in comparison.differences.items()
        for number, (name, pair) in enumerate(found.items())
    ]
    yield ""
    if rows:
        yield _table(["differs", "", "A", "B"], [(row, "") for row in rows])
    if same := [s for s in ("packages", "variables", "hardware") if not comparison.differences[s]]:
        yield Text(f"The same in both: {', '.join(same)}.", "dim")


def _records(comparison: Comparison) -> Iterator[RenderableType]:
    repeated = [side for side, stored in enumerate(comparison.cells) if len(stored.repeats) > 1]
    lines = []
    for name, rows in map_reduce(comparison.rows, lambda row: row.name).items():
        for number, row in enumerate(_thinned(rows)):
            noise = [row.noise[side] for side in repeated]
            figures = [row.rel_l2, row.max_abs, row.tolerance, *noise]
            label = "" if number else one_line(name)
            mark = "! past tolerance" if row.is_past else ""
            cells = [label, str(row.step), *map(_figure, figures), mark]
            lines.append((cells, "red" if row.is_past else ""))
    yield ""
    if lines:
        noises = [f"noise {'AB'[side]}" for side in repeated]
        yield _table(["record", "step", "rel L2", "max abs", "tolerance", *noises, ""], lines)
        if hidden := len(comparison.rows) - len(lines):
            yield Text(f"{count(hidden, 'step')} left out; --json has them all.", "dim")
        yield ""
    for sentence in _conclusions(comparison):
        yield Text(one_line(sentence), "bold")


def _thinned(rows: list[StepRow]) -> list[StepRow]:
    """Of a long series: evenly spaced steps, the last, the worst, and where it crosses over."""
    crossing = next((number for number, row in enumerate(rows) if row.is_past), 0)
    worst = max(range(len(rows)), key=lambda number: rows[number].rel_l2)
    spaced = range(0, len(rows), math.ceil(len(rows) / _MOST_STEPS))
    return [
        rows[n] for n in sorted({*spaced, max(crossing - 1, 0), crossing, worst, len(rows) - 1})
    ]


def _conclusions(comparison: Comparison) -> Iterator[str]:
    divergence = comparison.divergence
    if comparison.edited:
        yield f"The two did not run the same code: {comparison.edited} changed between their runs."
    if divergence is None:
        yield "Neither cell recorded a number. To compare words or files, give the case `outputs`."
        return
    if first := comparison.first_past:
        yield f"First past tolerance: '{first.name}' at step {first.step}."
        if max(noise or 0 for noise in first.noise) > first.tolerance:
            yield "A cell's own repeats are past tolerance there too, so this may be noise."
    yield from (f"In it, with B as this cell, {line_text(line)}." for line in divergence.lines)
    if divergence.ignored:
        yield ignored_text(divergence.ignored)
    if divergence.verdict == "incomparable":
        yield f"Incomparable, with A as the reference and B as this cell: {divergence.detail}."
    elif divergence.verdict == "diverged":
        if (
            comparison.first_past
            and comparison.first_past.rel_l2 == math.inf
            and not divergence.lines
        ):
            yield f"With A as the reference and B as this cell, {divergence.detail}."
        elif comparison.why:
            yield f"With A as the reference and B as this cell, {comparison.why}."
    else:
        yield from _agreement(comparison, divergence)
    for name, (ours, theirs) in {r.name: r.retyped for r in comparison.rows if r.retyped}.items():
        yield f"'{name}' is {theirs} in A and {ours} in B."


def _agreement(comparison: Comparison, divergence: Divergence) -> Iterator[str]:
    how = "identical" if divergence.verdict == "identical" else "within tolerance"
    if comparison.rows:
        yield f"Every record is {how}."
    if comparison.cells[1].result.traces:
        if divergence.detail:
            yield f"With A as the reference and B as this cell, {divergence.detail}."
        else:
            yield f"Every traced module is {how}."
        notes = (note for stored in comparison.cells for note in stored.result.notes)
        yield from (f"Note: {note}" for note in dict.fromkeys(notes))


def _figure(number: float | None) -> str:
    if number == math.inf:
        return "unknown"
    return "-" if number is None else f"{number:.1e}" if number else "0"


def _table(headers: Sequence[str], rows: Sequence[tuple[list[str], str]]) -> Table:
    table = Table(box=None, pad_edge=False, header_style="cyan")
    for header in headers:
        table.add_column(Text(header), overflow="fold")
    for cells, style in rows:
        table.add_row(*map(Text, cells), style=style)
    return table
