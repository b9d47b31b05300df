"""`compare`: show two stored cells side by side."""

import json
import math
import sys
from collections.abc import Iterator
from typing import Annotated

import typer
from more_itertools import map_reduce, unique_everseen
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
from repromatrix.report.plots import thin
from repromatrix.report.words import ignored_text, line_text
from repromatrix.results.side_by_side import Comparison, StepRow, compare_cells
from repromatrix.util.text import count, one_line

_MOST_STEPS = 20  # of one record
_ROLES = "A as the reference and B as this cell"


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
    store = open_store(file, results)
    if trace:
        from repromatrix.run.trace_cells import trace_cells  # only this option runs cells

        with showing_progress() as progress:
            trace_cells(store, file, (first, second), backend.value, progress)
    rules = file if file.exists() else None
    comparison = compare_cells(store, (first, second), rules)
    if as_json:
        print(json.dumps(comparison.document(), indent=1))
        return
    console = console_for(sys.stdout)
    for block in (*_cells(comparison), "", *_differences(comparison), "", *_steps(comparison)):
        console.print(block)
    for sentence in _conclusions(comparison):
        console.print(Text(one_line(sentence), "bold"))


def _cells(comparison: Comparison) -> Iterator[RenderableType]:
    for letter, stored in zip("AB", comparison.cells, strict=True):
        result, name = stored.result, f"{letter}  {stored.cell.id}"
        yield Text.assemble((name, "bold"), f": {result.outcome} (run {stored.run})")
        if result.evidence:
            yield Padding.indent(Text(one_line(result.evidence)), 3)


def _differences(comparison: Comparison) -> Iterator[RenderableType]:
    table, same = _table("differs", "", "A", "B"), []
    for section, found in comparison.differences.items():
        if not found and section in ("packages", "variables", "hardware"):
            same.append(section)
        for name, pair in found.items():
            values = ["-" if value is None else one_line(value) for value in pair]
            table.add_row(section, *map(Text, [name, *values]))
            section = ""
    if table.rows:
        yield table
    if same:
        yield Text(f"The same in both: {', '.join(same)}.", "dim")


def _steps(comparison: Comparison) -> Iterator[RenderableType]:
    if not comparison.rows:
        return
    repeated = [side for side, stored in enumerate(comparison.cells) if len(stored.repeats) > 1]
    noises = [f"noise {'AB'[side]}" for side in repeated]
    table = _table("record", "step", "rel L2", "max abs", "tolerance", *noises, "")
    for name, rows in map_reduce(comparison.rows, lambda row: row.name).items():
        for row in _thinned(rows):
            figures = row.rel_l2, row.max_abs, row.tolerance, *(row.noise[s] for s in repeated)
            mark, style = ("! past tolerance", "red") if row.past_tolerance else ("", "")
            label = Text(one_line(name))
            table.add_row(label, str(row.step), *map(_figure, figures), mark, style=style)
            name = ""
    yield table
    if hidden := len(comparison.rows) - table.row_count:
        yield Text(f"{count(hidden, 'step')} left out; --json has them all.", "dim")
    yield ""


def _thinned(rows: list[StepRow]) -> list[StepRow]:
    """Of a long series, keep both ends too, and both sides of its first crossing."""
    kept = {0, len(rows) - 1, *thin([row.rel_l2 for row in rows], _MOST_STEPS)}
    if crossing := next((number for number, row in enumerate(rows) if row.past_tolerance), 0):
        kept |= {crossing - 1, crossing}
    return [rows[number] for number in sorted(kept)]


def _conclusions(comparison: Comparison) -> Iterator[str]:
    divergence = comparison.divergence
    first = next((row for row in comparison.rows if row.past_tolerance), None)
    if comparison.edited:
        yield f"The two did not run the same code: {comparison.edited} changed between their runs."
    if divergence is None:
        yield "Neither cell recorded a number. To compare words or files, give the case `outputs`."
        return
    if first:
        yield f"First past tolerance: '{first.name}' at step {first.step}."
        if max(noise or 0 for noise in first.noise) > first.tolerance:
            yield "A cell's own repeats are past tolerance there too, so this may be noise."
    for line in divergence.lines:
        yield f"In it, with B as this cell, {line_text(line)}."
    if divergence.ignored:
        yield ignored_text(divergence.ignored)

    if divergence.verdict == "incomparable":
        yield f"Incomparable, with {_ROLES}: {divergence.detail}."
    elif divergence.verdict != "diverged":
        yield from _agreement(comparison, divergence)
    elif first and first.rel_l2 == math.inf and not divergence.lines:
        yield f"With {_ROLES}, {divergence.detail}."
    elif comparison.why:
        yield f"With {_ROLES}, {comparison.why}."
    for name, (ours, theirs) in comparison.retyped.items():
        yield f"'{name}' is {theirs} in A and {ours} in B."


def _agreement(comparison: Comparison, divergence: Divergence) -> Iterator[str]:
    first, second = comparison.cells
    how = "identical" if divergence.verdict == "identical" else "within tolerance"
    if comparison.rows:
        yield f"Every record is {how}."
    if not second.result.traces:
        return
    if divergence.detail:
        yield f"With {_ROLES}, {divergence.detail}."
    else:
        yield f"Every traced module is {how}."
    for note in unique_everseen(first.result.notes + second.result.notes):
        yield f"Note: {note}"


def _figure(number: float | None) -> str:
    words = {None: "-", 0: "0", math.inf: "unknown"}
    return words.get(number) or f"{number:.1e}"


def _table(*headers: str) -> Table:
    table = Table(box=None, pad_edge=False, header_style="cyan")
    for header in headers:
        table.add_column(header, overflow="fold")
    return table
