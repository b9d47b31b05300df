"""What changed for each cell since the runs before, and what else changed with it."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from repromatrix.disk.files import digest, own_dir, write_durably
from repromatrix.errors import ReproMatrixError
from repromatrix.hardware import gpus
from repromatrix.model import Change, ChangeKind, FrozenModel, Status
from repromatrix.results.cards import id_on
from repromatrix.results.table import Row, Table, load_table
from repromatrix.store.runs import Store

WINDOW = 14  # earlier runs to compare with; a limit keeps reports fast as runs pile up

_CACHE_VERSION = 8  # raise it when snapshots or verdicts change, to empty the cache
_FILES, _SETTINGS = "the case's files", "the case's settings"  # their values are hashes

Setup = dict[str, str]  # all that may explain a change, such as each package's version


class _Cell(NamedTuple):
    status: Status
    outcome: str  # as history words it
    problems: dict[str, ChangeKind]  # by cause
    lacks_reference: bool
    exception: str | None  # of a script that failed with no known cause
    only_tests_failed: bool
    reference: str | None
    setup: int
    tests: int

    @property
    def differs_from_reference(self) -> bool:
        return self.status == "pass" and bool(self.problems)


class _Snapshot(FrozenModel):
    """As much of a run as history needs. Cells share setups and tests, which they name by index."""

    run: str
    started: str
    cells: dict[str, _Cell]
    setups: list[Setup]
    tests: list[dict[str, bool]]  # for each test that passed or failed, whether it failed


@dataclass(frozen=True)
class _State:
    """What was known of one cell after one run."""

    cell: _Cell
    setup: Setup
    reference_setup: Setup
    failing_tests: frozenset[str]  # a test that did not run keeps its last outcome

    def repeats(self, other: "_State") -> bool:
        ours = self.cell.outcome, self.cell.exception, self.setup, self.failing_tests
        return ours == (other.cell.outcome, other.cell.exception, other.setup, other.failing_tests)


def with_history(table: Table, store: Store, runs: Sequence[str]) -> Table:
    every = store.run_ids()
    first = min((every.index(run) for run in runs if run in every), default=0)
    before = set(every[:first])
    earlier = (run for run in store.recent_runs() if run in before)
    snapshots: list[_Snapshot] = []
    for run in itertools.islice(earlier, WINDOW):
        if snapshot := _stored_snapshot(store, run):
            snapshots.insert(0, snapshot)
    if not snapshots:
        return table
    snapshots.append(_snapshot(table))
    rows = []
    for row in table.rows:
        if changes := tuple(_changes(_key(row), snapshots)):
            latest = changes[-1] if changes[-1].run == table.run else None
            row = replace(row, changes=changes, change=latest)
        rows.append(row)
    return replace(table, rows=rows, earlier_runs=len(snapshots) - 1)


def _key(row: Row) -> str:
    """Each card and driver has its own history.

    A target that names both keeps it from one of its drivers to the next, to show what an update
    broke, unless several of them are side by side.
    """
    card, target = row.card, row.target
    if card is None:
        return row.cell.id
    if target.driver and gpus.names_a_card(target.gpu or "") and row.cell.target == target.name:
        card = card._replace(driver=target.driver)
    return id_on(row.cell.matrix_id, card)


def _stored_snapshot(store: Store, run: str) -> _Snapshot | None:
    """Load an earlier run's snapshot. It is cached, because making it reads all the records."""
    folder = store.folder(run).resolve()
    key: list[object] = [_CACHE_VERSION, str(folder)]
    for kind in ("plans", "cells", "reused"):
        with contextlib.suppress(OSError):
            key.append(sorted(os.listdir(folder / kind)))
    path = own_dir() / "history" / f"{digest(key)}.json"
    with contextlib.suppress(OSError, ValueError):
        return _Snapshot.model_validate_json(path.read_bytes())
    try:
        snapshot = _snapshot(load_table(store, [run]))
    except ReproMatrixError:
        return None  # `report --run` tells what is wrong with it
    with contextlib.suppress(OSError):
        write_durably(path, snapshot.model_dump_json().encode())
    return snapshot


def _snapshot(table: Table) -> _Snapshot:
    settings = {}
    for name, case in table.plan.cases.items():
        settings[name] = digest([case.settings(), case.names_reference])
    setups: dict[Any, int] = {}
    suites: dict[Any, int] = {}
    cells, keys = {}, {row.cell.id: _key(row) for row in table.rows}
    for row in table.rows:
        result = row.result
        if result.status in ("not-run", "error"):
            continue
        problems = {check.cause: check.change for check in row.failed_checks}
        outcome = result.outcome if result.status == "fail" else result.status
        if result.status == "pass" and problems:
            outcome = " and ".join(problems)
        is_unexplained = outcome == "fail unknown" and not result.tests
        tests = {test.id: test.status == "fail" for test in result.tests if test.status != "skip"}
        cells[keys[row.cell.id]] = _Cell(
            status=result.status,
            outcome=outcome,
            problems=problems,
            lacks_reference=row.lacks_reference,
            exception=result.exception if is_unexplained else None,
            only_tests_failed=result.only_tests_failed,
            reference=keys.get(row.cell.reference or ""),
            setup=_index(_setup(row, settings[row.cell.case]), setups),
            tests=_index(tests, suites),
        )
    return _Snapshot(
        run=table.run,
        started=table.shards[0].started,
        cells=cells,
        setups=[dict(setup) for setup in setups],
        tests=[dict(tests) for tests in suites],
    )


def _index(value: dict[str, Any], known: dict[Any, int]) -> int:
    return known.setdefault(tuple(value.items()), len(known))


def _setup(row: Row, settings: str) -> Setup:
    if row.result.status == "unavailable":
        return {}
    seen, tolerance = row.result.observed, row.case.tolerance
    around = {
        "driver": seen.driver,
        "GPU": seen.gpu,
        "CUDA": seen.cuda,
        "Python": seen.python,
        "the image": row.result.image_id,
        "the backend": seen.backend,
        "the CPU": seen.cpu,
        "the tolerance": None if tolerance is None else str(tolerance),
        _FILES: row.result.files,
        _SETTINGS: settings,
    }
    return {name: value for name, value in around.items() if value} | seen.packages


def _changes(cell_id: str, snapshots: list[_Snapshot]) -> Iterator[Change]:
    states: list[_State] = []
    for snapshot in snapshots:
        cell = snapshot.cells.get(cell_id)
        if cell is None:
            continue
        is_uncompared = cell.outcome == "pass" and cell.lacks_reference
        if is_uncompared and states and states[-1].cell.status == "pass":
            continue
        was_failing = states[-1].failing_tests if states else frozenset()
        broke, fixed = [], []
        for test, fails in snapshot.tests[cell.tests].items():
            if fails and test not in was_failing:
                broke.append(test)
            elif test in was_failing and not fails:
                fixed.append(test)
        reference = snapshot.cells.get(cell.reference or "")
        now = _State(
            cell,
            snapshot.setups[cell.setup],
            snapshot.setups[reference.setup] if reference else {},
            was_failing.union(broke).difference(fixed),
        )
        states.append(now)
        if len(states) == 1:
            continue

        before, after = _outcomes(states[-2].cell, cell)
        if before == after and not broke and not fixed:
            continue
        if before == "pass" and states[-2].cell.lacks_reference and cell.differs_from_reference:
            continue  # it may have differed then too
        changed = _differences(states[-2].setup, now.setup)
        if cell.reference != cell_id:
            changed += _changes_in_reference(states[-2], now, changed)
        if not changed and _came_back(now, states[:-1]):
            kind: ChangeKind = "flaky"
        elif cell.status == "fail" and cell.only_tests_failed and fixed and not broke:
            kind = "partly-fixed"
        else:
            kind = _kind(states[-2].cell, cell)
        yield Change(
            kind=kind,
            run=snapshot.run,
            started=snapshot.started,
            before=before,
            after=after,
            changed=tuple(changed),
            failing_tests=tuple(broke),
            fixed_tests=tuple(sorted(fixed)),
        )


def _outcomes(before: _Cell, now: _Cell) -> tuple[str, str]:
    """Two failures with no known cause are told apart by their exceptions, as in the table."""
    if before.exception and now.exception:
        return f"fail {before.exception}", f"fail {now.exception}"
    return before.outcome, now.outcome


def _kind(before: _Cell, now: _Cell) -> ChangeKind:
    if now.status == "unavailable":
        return "newly-unavailable"
    for cause, kind in now.problems.items():
        is_old_difference = now.status == before.status == "pass" and cause in before.problems
        if not is_old_difference:
            return kind
    return "partly-fixed" if now.problems else "fixed"


def _changes_in_reference(before: _State, now: _State, own: list[str]) -> list[str]:
    if not (before.cell.differs_from_reference or now.cell.differs_from_reference):
        return []
    moved = _differences(before.reference_setup, now.reference_setup)
    return [f"in the reference, {text}" for text in moved if text not in own]


def _came_back(now: _State, earlier: list[_State]) -> bool:
    """Whether the outcome is an earlier one again, with the same setup, which means flaky.

    A single change may have a cause that we do not record.
    """
    if not (now.setup and earlier[-1].setup):
        return False
    return earlier[-1].cell.status == "flaky" or any(now.repeats(old) for old in earlier)


def _differences(old: Setup, new: Setup) -> list[str]:
    if not (old and new):
        return []
    differences = []
    for name in old | new:
        if old.get(name) == new.get(name):
            continue
        if name in (_FILES, _SETTINGS):
            differences.append(name)
        else:
            differences.append(f"{name} {old.get(name, 'none')} → {new.get(name, 'none')}")
    return differences
