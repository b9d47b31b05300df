"""What changed for each cell since the runs before, and what else changed with it."""

import contextlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from repromatrix.disk.files import digest, own_dir, write_durably
from repromatrix.errors import ReproMatrixError
from repromatrix.model import Change, ChangeKind, FrozenModel
from repromatrix.results.table import Row, Table, load_table
from repromatrix.store.runs import Store

WINDOW = 14  # earlier runs to compare with; a limit keeps reports fast as runs pile up

_RULES = 6  # raise it when stored runs come to be judged otherwise, so that the cache is not used
_UNCOMPARED = "pass, not compared"
_KINDS: dict[str, ChangeKind] = {
    "pass": "fixed",
    "fail": "newly-failing",
    "diverged": "newly-diverged",
    "unavailable": "newly-unavailable",
    "flaky": "flaky",
}
_HASHED = ("the case's files", "the case's settings")


class _Snapshot(FrozenModel):
    """Holds as much of an earlier run as history needs."""

    run: str
    started: str
    cells: dict[str, tuple[str, int, str | None]]  # outcome, index of its setup, reference
    setups: list[dict[str, str]]
    suites: dict[str, tuple[int, bool]]  # index into `failed`, and whether only tests failed
    failed: list[dict[str, bool]]  # for each test that passed or failed, whether it failed
    exceptions: dict[str, str]  # for the scripts that failed with no known cause


@dataclass(frozen=True)
class _State:
    """Holds what was known of one cell after one run."""

    outcome: str
    setup: dict[str, str]
    reference_setup: dict[str, str]
    failing_tests: frozenset[str]  # a test that did not run keeps its last outcome
    exception: str | None


def with_history(table: Table, store: Store, runs: Sequence[str]) -> Table:
    every = store.run_ids()
    before = set(every[: min((every.index(run) for run in runs if run in every), default=0)])
    earlier = list(itertools.islice(filter(before.__contains__, store.recent_runs()), WINDOW))
    snapshots = [*filter(None, (_stored(store, run) for run in reversed(earlier)))]
    if not snapshots:
        return table
    snapshots.append(_snapshot(table))
    rows = [replace(row, changes=tuple(_changes(row.cell.id, snapshots))) for row in table.rows]
    return replace(table, rows=rows, earlier_runs=len(snapshots) - 1)


def _stored(store: Store, run: str) -> _Snapshot | None:
    """Load an earlier run's snapshot. It is cached, because making it reads all the records."""
    folder = store.folder(run).resolve()
    parts = (folder / kind for kind in ("plans", "cells", "reused"))
    names = [sorted(os.listdir(part)) for part in parts if part.is_dir()]
    path = own_dir() / "history" / f"{digest([_RULES, str(folder), names])}.json"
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
    judging_only = {"expect", "title", "source", "tolerance", "ignore"}
    settings = {n: digest(c.model_dump(exclude=judging_only)) for n, c in table.plan.cases.items()}
    setups: dict[tuple[tuple[str, str], ...], int] = {}
    failed: dict[tuple[tuple[str, bool], ...], int] = {}
    cells, suites, exceptions = {}, {}, {}
    for row in table.rows:
        if row.result.status not in ("not-run", "error"):
            setup = tuple(_setup(table, row, settings[row.cell.case]).items())
            index = setups.setdefault(setup, len(setups))
            cells[row.cell.id] = _outcome(row), index, row.cell.reference
        if _outcome(row) == "fail unknown" and row.result.exception and not row.result.tests:
            exceptions[row.cell.id] = row.result.exception
        if tests := tuple(
            (t.id, t.status == "fail") for t in row.result.tests if t.status != "skip"
        ):
            suites[row.cell.id] = (
                failed.setdefault(tests, len(failed)),
                row.result.only_tests_failed,
            )
    return _Snapshot(
        run=table.run,
        started=table.shards[0].started,
        cells=cells,
        setups=list(map(dict, setups)),
        suites=suites,
        failed=list(map(dict, failed)),
        exceptions=exceptions,
    )


def _outcome(row: Row) -> str:
    verdict = row.result.status == "pass" and row.divergence and row.divergence.verdict
    if row.result.status == "flaky":
        return "flaky"
    if row.failure == "diverged":
        return "diverged"
    if verdict == "no-reference":
        return _UNCOMPARED
    return f"fail {row.result.cause}" if row.result.status == "fail" else row.result.status


def _setup(table: Table, row: Row, settings: str) -> dict[str, str]:
    if row.result.status == "unavailable":
        return {}
    seen, tolerance = row.result.observed, table.plan.cases[row.cell.case].tolerance
    around = {
        "driver": seen.driver,
        "GPU": seen.gpu,
        "CUDA": seen.cuda,
        "Python": seen.python,
        "the image": row.result.image_id,
        "the backend": seen.backend,
        "the CPU": seen.cpu,
        "the tolerance": None if tolerance is None else str(tolerance),
        _HASHED[0]: row.result.files,
        _HASHED[1]: settings,
    }
    return {name: value for name, value in around.items() if value} | seen.packages


def _changes(cell: str, snapshots: list[_Snapshot]) -> Iterator[Change]:
    seen: list[_State] = []
    for snapshot in (snapshot for snapshot in snapshots if cell in snapshot.cells):
        outcome, index, reference = snapshot.cells[cell]
        if outcome == _UNCOMPARED:
            if seen and seen[-1].outcome in ("pass", "diverged"):
                continue  # its records were not compared in that run
            outcome = "pass"
        suite, only_tests_failed = snapshot.suites.get(cell, (None, False))
        tests = {} if suite is None else snapshot.failed[suite]
        was_failing = seen[-1].failing_tests if seen else frozenset()
        broke = [test for test, failed in tests.items() if failed and test not in was_failing]
        fixed = sorted(test for test in was_failing if tests.get(test) is False)
        theirs = snapshot.cells.get(reference or "")
        now = _State(
            outcome,
            snapshot.setups[index],
            snapshot.setups[theirs[1]] if theirs else {},
            was_failing.union(broke).difference(fixed),
            snapshot.exceptions.get(cell),
        )
        before, after = _outcomes(seen[-1], now) if seen else (outcome, outcome)
        if seen and (before != after or broke or fixed):
            changed = _what_changed(seen[-1], now, is_reference=reference == cell)
            kind = _KINDS[outcome.partition(" ")[0]]
            if kind == "newly-failing" and fixed and not broke and only_tests_failed:
                kind = "partly-fixed"
            yield Change(
                kind="flaky" if not changed and _came_back(now, seen) else kind,
                run=snapshot.run,
                started=snapshot.started,
                before=before,
                after=after,
                changed=tuple(changed),
                failing_tests=tuple(broke),
                fixed_tests=tuple(fixed),
            )
        seen.append(now)


def _outcomes(before: _State, now: _State) -> tuple[str, str]:
    """Two failures with no known cause are told apart by their exceptions, as in the table."""
    if before.exception and now.exception:
        return f"fail {before.exception}", f"fail {now.exception}"
    return before.outcome, now.outcome


def _what_changed(before: _State, now: _State, *, is_reference: bool) -> list[str]:
    changed = _differences(before.setup, now.setup)
    if "diverged" in (before.outcome, now.outcome) and not is_reference:
        moved = _differences(before.reference_setup, now.reference_setup)
        changed += [f"in the reference, {text}" for text in moved if text not in changed]
    return changed


def _came_back(now: _State, seen: list[_State]) -> bool:
    """One change may have an unrecorded cause, but changing back as well means flaky."""
    if not (now.setup and seen[-1].setup):
        return False
    return seen[-1].outcome == "flaky" or any(
        replace(old, reference_setup=now.reference_setup) == now for old in seen
    )


def _differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    names = [name for name in old | new if old and new and old.get(name) != new.get(name)]
    return [
        name if name in _HASHED else f"{name} {old.get(name, 'none')} → {new.get(name, 'none')}"
        for name in names
    ]
