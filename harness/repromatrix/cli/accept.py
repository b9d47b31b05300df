"""`accept`: write the latest run's unexpected outcomes into the matrix, as `expect` entries."""

import os
import secrets
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import typer
import yaml

from repromatrix.cli.options import (
    DEFAULT_MATRIX,
    MatrixOption,
    ResultsOption,
    WhereOption,
    open_store,
)
from repromatrix.disk.files import write_durably
from repromatrix.errors import UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import resolved_facts
from repromatrix.matrix.where import select
from repromatrix.model import CASE_RULES, MEASURED, Expectation, Plan
from repromatrix.results.expectations import judge_cell, matching_entries
from repromatrix.results.merge import current_matrix, runs_differently
from repromatrix.results.table import Row, Table, load_table
from repromatrix.tools.accept.entries import ListPlanner
from repromatrix.tools.accept.yaml_edit import (
    ListChange,
    Source,
    Speller,
    anchored_entries,
    change_lists,
    fields_of,
    sharing_a_list,
)
from repromatrix.util.text import count, one_line

_MOST_TESTS_SHOWN = 3
_ONLY_SIMULATED = (
    "it was only simulated, and `accept` writes only what was measured. "
    "Run it on a real card, or change its `expect` entry by hand."
)

Changes = Mapping[tuple[str, ...], ListChange]  # by the cases that share a list, its owner first


def command(
    file: MatrixOption = DEFAULT_MATRIX, results: ResultsOption = None, where: WhereOption = None
) -> None:
    """Write the latest run's unexpected outcomes into the matrix, as `expect` entries."""
    store = open_store(file, results)
    before = file.read_bytes() if file.is_file() else b""
    table = load_table(store, [store.latest()], matrix_path=file)
    matrix = current_matrix(table.plan, file)
    chosen = {cell.id for cell in select(matrix, where or ())}
    rows = [row for row in table.rows if row.cell.id in chosen or not where]
    unexpected = [row for row in rows if row.check.expected is False]
    refused = dict(_out_of_reach(table, matrix, rows))

    source = Source.from_bytes(before)
    changes = _plan(table, matrix, source, unexpected, refused)
    accepted = [row for row in unexpected if row.cell.id not in refused]
    if accepted:
        if not all(os.access(path, os.W_OK) for path in (file, file.parent)):
            raise UsageError(f"{file} or its folder is read-only. Change that, and accept again.")
        try:
            edited = change_lists(source, {cases[0]: change for cases, change in changes.items()})
            _verify(matrix, table, edited, changes, accepted)
        except (UsageError, yaml.YAMLError):
            entries = "\n".join(_describe(matrix.plan, changes, None))
            raise UsageError(
                f"{file} is unchanged, since its anchors or its layout are in the way. "
                f"Make these changes by hand:\n{entries}"
            ) from None
        _save(file, before, edited.to_bytes())
        print(*_describe(matrix.plan, changes, _MOST_TESTS_SHOWN), sep="\n")
        print(f"Accepted {count(len(accepted), 'cell')} of run {table.run} into {file}.")
    elif not unexpected:
        print(f"Nothing to accept in run {table.run}. {file} is unchanged.")

    gaps = [] if where else table.gaps
    if where and not any(row.result.status in MEASURED for row in rows):
        gaps = ["none of the cells that --where picks ran"]
    problems = [f"Not accepted: {cell}: {why}" for cell, why in refused.items()]
    for problem in (*problems, *(f"Incomplete: {gap}." for gap in gaps)):
        print(one_line(problem), file=sys.stderr)
    is_incomplete = gaps or any(row.result.status == "error" for row in rows)
    raise typer.Exit(3 if is_incomplete else int(bool(refused)))


def _out_of_reach(table: Table, matrix: Matrix, rows: Sequence[Row]) -> Iterator[tuple[str, str]]:
    """Yield each cell whose result says nothing of the matrix as it is now, with the reason."""
    current = {cell.id for cell in matrix.plan.cells}
    for row in rows:
        cell, result = row.cell, row.result
        if result.status == "error":
            yield cell.id, f"the harness or the host failed, and not the case: {result.evidence}"
        elif row.check.expected is not False:
            continue
        elif row.simulation:
            yield cell.id, _ONLY_SIMULATED
        elif cell.id not in current:
            yield cell.id, "the matrix no longer has this cell. Run it again."
        elif runs_differently(table.plan.cases[cell.case], matrix.plan.cases[cell.case]):
            yield cell.id, "its case has changed since the run. Run it again."


def _plan(
    table: Table, matrix: Matrix, source: Source, unexpected: Sequence[Row], refused: dict[str, str]
) -> Changes:
    """Plan the change to each list, and add the cells that cannot be accepted to `refused`."""
    rows = [row for row in unexpected if row.cell.id not in refused]
    changes = {}
    for cases in sharing_a_list(source, list(matrix.plan.cases), {row.cell.case for row in rows}):
        planner = ListPlanner(table, matrix, cases, anchored_entries(source, cases[0]))
        change = planner.plan([row for row in rows if row.cell.case in cases])
        refused |= planner.refused
        if change.added or change.replaced:
            changes[tuple(cases)] = change
    return changes


def _verify(
    matrix: Matrix, table: Table, edited: Source, changes: Changes, accepted: Sequence[Row]
) -> None:
    """Read the new text back. It must differ in the planned entries alone, and they must work."""
    trial = matrix.path.with_name(f".{secrets.token_hex(8)}.partial")  # where its paths hold
    try:
        trial.write_bytes(edited.to_bytes())
        plan = current_matrix(table.plan, trial).plan
    finally:
        trial.unlink(missing_ok=True)
    change_of = {case: change for cases, change in changes.items() for case in cases}
    is_sound = plan.cells == matrix.plan.cells and all(
        plan.cases[name].expect == change_of.get(name, ListChange()).applied_to(old.expect)
        and plan.cases[name].model_dump(exclude={*CASE_RULES})
        == old.model_dump(exclude={*CASE_RULES})
        for name, old in matrix.plan.cases.items()
    )
    current = {cell.id for cell in plan.cells}
    right = (row for row in table.rows if row.check.expected and row.cell.id in current)
    if not is_sound or not all(
        judge_cell(
            row.cell.case,
            matching_entries(
                plan.cases[row.cell.case], resolved_facts(plan, row.cell, row.result.observed)
            ),
            row.result,
            row.checks,
        ).expected
        for row in (*accepted, *right)
    ):
        raise UsageError("The edit did not have the planned effect.")


def _save(file: Path, before: bytes, after: bytes) -> None:
    target = file.resolve()  # so that a symbolic link stays one
    if target.read_bytes() != before:
        raise UsageError(f"{file} was saved by another program just now. Accept again.")
    mode = target.stat().st_mode
    write_durably(target, after)
    target.chmod(mode)


def _describe(plan: Plan, changes: Changes, most_tests: int | None) -> Iterator[str]:
    """List the entries that go and those that come, like a diff."""

    def line(sign: str, entry: Expectation) -> str:
        shown = entry.tests[:most_tests]
        if more := len(entry.tests) - len(shown):
            shown += (f"and {more} more",)
        fields = fields_of(entry.model_copy(update={"tests": shown}))
        return f"  {sign} {Speller().one_line(fields)}"

    for cases, change in changes.items():
        yield f"{', '.join(cases)}:"
        for position, entries in change.replaced.items():
            yield line("-", plan.cases[cases[0]].expect[position])
            yield from (line("+", entry) for entry in entries)
        yield from (line("+", entry) for entries in change.added.values() for entry in entries)
