"""`accept`: write the latest run's unexpected outcomes into the matrix, as `expect` entries."""

import os
import secrets
import sys
from collections.abc import Sequence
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
from repromatrix.matrix.document import yaml_text
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import resolved_facts
from repromatrix.matrix.where import select
from repromatrix.model import Expectation, Plan
from repromatrix.results.expectations import judge_cell, matching_entries
from repromatrix.results.merge import current_matrix, runs_differently
from repromatrix.results.table import Row, Table, load_table
from repromatrix.tools.accept.entries import ListPlanner
from repromatrix.tools.accept.yaml_edit import (
    ListChange,
    MatrixText,
    anchored_entries,
    change_lists,
    fields_of,
    sharing_a_list,
)
from repromatrix.util.text import count, first_few, one_line

_MOST_TESTS_SHOWN = 3
_ONLY_SIMULATED = (
    "it was only simulated, and `accept` writes only what was measured. "
    "Run it on a real card, or change its `expect` entry by hand."
)

Changes = dict[tuple[str, ...], ListChange]  # by the cases that share a list, its owner first


def command(
    file: MatrixOption = DEFAULT_MATRIX, results: ResultsOption = None, where: WhereOption = None
) -> None:
    """Write the latest run's unexpected outcomes into the matrix, as `expect` entries."""
    store = open_store(file, results)
    before = file.read_bytes() if file.is_file() else b""
    table = load_table(store, [store.latest()], matrix_path=file)
    matrix = current_matrix(table.plan, file)
    rows, gaps = table.rows, table.gaps
    if where:
        chosen = {cell.id for cell in select(matrix, where)}
        rows = [row for row in rows if row.cell.matrix_id in chosen]
        any_ran = any(row.is_measured for row in rows)
        gaps = [] if any_ran else ["none of the cells that --where picks ran"]

    refused = _outdated_or_unmeasured(table, matrix, rows)
    unexpected = [row for row in rows if row.is_unexpected]
    if acceptable := [row for row in unexpected if row.cell.id not in refused]:
        refused |= _accept(table, matrix, before, acceptable)
    elif not unexpected:
        print(f"Nothing to accept in run {table.run}. {file} is unchanged.")

    for cell, why in refused.items():
        print(one_line(f"Not accepted: {cell}: {why}"), file=sys.stderr)
    for gap in gaps:
        print(one_line(f"Incomplete: {gap}."), file=sys.stderr)
    if gaps or any(row.result.status == "error" for row in rows):
        raise typer.Exit(3)
    raise typer.Exit(1 if refused else 0)


def _outdated_or_unmeasured(table: Table, matrix: Matrix, rows: Sequence[Row]) -> dict[str, str]:
    """Find the cells whose results say nothing of the matrix as it is now, with the reasons."""
    current = {cell.id for cell in matrix.plan.cells}
    why = {}
    for row in rows:
        cell, result = row.cell, row.result
        if result.status == "error":
            why[cell.id] = f"the harness or the host failed, and not the case: {result.evidence}"
        elif not row.is_unexpected:
            continue
        elif row.simulation:
            why[cell.id] = _ONLY_SIMULATED
        elif cell.matrix_id not in current:
            why[cell.id] = "the matrix no longer has this cell. Run it again."
        elif runs_differently(table.plan.cases[cell.case], matrix.plan.cases[cell.case]):
            why[cell.id] = "its case has changed since the run. Run it again."
    return why


def _accept(table: Table, matrix: Matrix, before: bytes, rows: list[Row]) -> dict[str, str]:
    """Edit the file. Return the cells that cannot be accepted, with the reasons."""
    file = matrix.path
    try:
        # This names the byte order, as in utf-16-le, so the BOM stays in the text and is saved.
        encoding = yaml.reader.Reader(before).encoding
    except yaml.YAMLError:
        raise UsageError(f"{file}: `accept` cannot write its encoding. Save it as UTF-8.") from None
    source = MatrixText(before.decode(encoding))
    changes: Changes = {}
    refused = {}
    for cases in sharing_a_list(source, matrix.plan.cases, {row.cell.case for row in rows}):
        planner = ListPlanner(table, matrix, cases, anchored_entries(source, cases[0]))
        change = planner.plan([row for row in rows if row.cell.case in cases])
        refused.update(planner.refused)
        if change.added or change.replaced:
            changes[tuple(cases)] = change
    accepted = {row.cell.id for row in rows} - refused.keys()
    if not accepted:
        return refused

    if not (os.access(file, os.W_OK) and os.access(file.parent, os.W_OK)):
        raise UsageError(f"{file} or its folder is read-only. Change that, and accept again.")
    try:
        edited = change_lists(source, {cases[0]: change for cases, change in changes.items()})
        after = edited.text.encode(encoding)
        is_sound = _is_sound(table, matrix.plan, _read_back(table, file, after), changes, accepted)
    except (UsageError, yaml.YAMLError):
        is_sound = False
    if not is_sound:
        raise UsageError(
            f"{file} is unchanged, since its anchors or its layout are in the way. "
            f"Make these changes by hand:\n{_describe(matrix.plan, changes, sys.maxsize)}"
        )
    _save(file, before, after)
    print(_describe(matrix.plan, changes, _MOST_TESTS_SHOWN))
    print(f"Accepted {count(len(accepted), 'cell')} of run {table.run} into {file}.")
    return refused


def _read_back(table: Table, file: Path, data: bytes) -> Plan:
    trial = file.with_name(f".{secrets.token_hex(8)}.partial")  # beside it, for relative paths
    try:
        trial.write_bytes(data)
        return current_matrix(table.plan, trial).plan
    finally:
        trial.unlink(missing_ok=True)


def _is_sound(table: Table, old: Plan, new: Plan, changes: Changes, accepted: set[str]) -> bool:
    """The new plan must differ in the planned entries alone, and they must work."""
    planned = dict(old.cases)
    for names, change in changes.items():
        for name in names:
            entries = change.applied_to(old.cases[name].expect)
            planned[name] = old.cases[name].model_copy(update={"expect": entries})
    if new.cells != old.cells or new.cases != planned:
        return False
    current = {cell.id for cell in new.cells}
    for row in table.rows:
        cell = row.cell
        if cell.id in accepted or (row.judgement.expected and cell.matrix_id in current):
            facts = resolved_facts(table.plan, cell, row.result.observed)
            matching = matching_entries(new.cases[cell.case], facts)
            if not judge_cell(cell.case, matching, row.result, row.checks).expected:
                return False
    return True


def _save(file: Path, before: bytes, after: bytes) -> None:
    target = file.resolve()  # so that a symbolic link stays one
    if target.read_bytes() != before:
        raise UsageError(f"{file} was saved by another program just now. Accept again.")
    mode = target.stat().st_mode
    write_durably(target, after)
    target.chmod(mode)


def _describe(plan: Plan, changes: Changes, most_tests: int) -> str:
    """List the entries that go and those that come, like a diff."""
    lines = []

    def add(sign: str, *entries: Expectation) -> None:
        for entry in entries:
            shortened = entry.model_copy(update={"tests": first_few(entry.tests, most_tests)})
            lines.append(f"  {sign} {yaml_text(fields_of(shortened))}")

    for cases, change in changes.items():
        lines.append(f"{', '.join(cases)}:")
        for position, entries in change.replaced.items():
            add("-", plan.cases[cases[0]].expect[position])
            add("+", *entries)
        for entries in change.added.values():
            add("+", *entries)
    return "\n".join(lines)
