"""`--resume`: giving each earlier command of a run again, with the options that it had."""

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repromatrix.backends import AUTO
from repromatrix.errors import UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.where import select
from repromatrix.model import Cell, Result
from repromatrix.store.records import read_stored
from repromatrix.store.runs import RunOptions, Shard, Store, StoredRun
from repromatrix.store.traces import has_whole_traces

# `--changed` and `--resume`: which stored results may stand, if their fingerprint is the same.


RUNS_SEARCHED = 30


def lasting(store: Store, run: StoredRun) -> dict[str, Result]:
    """Return each cell's newest measurement in one run, if all of it is still there."""
    return {cell: result for cell, result in _newest(run).items() if _is_whole(store, result)}


def reusable(store: Store, cells: Sequence[Cell]) -> dict[str, Result]:
    """Return each cell's newest measurement in the latest runs, unless it was flaky."""
    wanted, found = {cell.id for cell in cells}, {}
    for run_id in itertools.islice(store.recent_runs(), RUNS_SEARCHED):
        run = store.read(run_id)
        for cell, result in _newest(run).items():
            if cell in wanted and result.status != "flaky" and _is_whole(store, result):
                found[cell] = result.model_copy(
                    update={"reused_from": result.reused_from or run_id}
                )
            wanted.discard(cell)
        # A torn file may have held a failure, which an older pass must not replace.
        if run.damaged or not wanted:
            break
    return found


def _newest(run: StoredRun) -> dict[str, Result]:
    in_order = sorted(run.results, key=lambda result: (result.shard or "", result.finished))
    newest = {result.cell: result for result in in_order if result.simulation}
    newest |= {result.cell: result for result in in_order if result.observed.time}
    torn = {name.rpartition("/")[2].rsplit(".", 2)[0] for name in run.damaged}
    return {cell: result for cell, result in newest.items() if cell not in torn}


def _is_whole(store: Store, result: Result) -> bool:
    repeats = range(len(result.records)) if result.status == "pass" else ()
    has_log = bool(result.log and (store.root / result.log).is_file())
    has_files = has_log and has_whole_traces(store.root, result)
    return has_files and all(read_stored(store.root, result, n).whole for n in repeats)


@dataclass(frozen=True)
class Assignment:
    """Holds the cells that one command takes on, with its options."""

    options: RunOptions
    cells: list[Cell]
    kept: Mapping[str, Result] = field(default_factory=dict)  # if their fingerprints still hold
    dropped: tuple[str, ...] = ()
    mended: tuple[str, ...] = ()


def matrix_file(results: Path, run: str | None) -> Path | None:
    """Return the file that a run, or else the latest, was last started with, if it is there."""
    store = Store(results)
    for path in store.matrix_paths(run or store.latest())[-1:]:
        if path.exists():
            return Path(os.path.relpath(path))
    return None


def resume_run(
    matrix: Matrix, store: Store, run: StoredRun, given: dict[str, Any]
) -> list[Assignment]:
    """`given` has the options of the resuming command itself, which replace the earlier ones."""
    name = matrix.path.name
    shards = [s for s in run.shards if Path(_options_of(s, run).file).name == name] or run.shards
    options: dict[str, RunOptions] = {}
    if not shards or any("/plans/" in path for path in run.damaged):
        options = dict.fromkeys((cell.id for cell in matrix.plan.cells), _options_from_results(run))
    for shard in shards:
        its_options = _options_of(shard, run)
        cells = list(shard.selected)
        if its_options.where is not None:
            with contextlib.suppress(UsageError):  # the matrix may no longer have what it names
                cells += [cell.id for cell in select(matrix, its_options.where)]
        options |= dict.fromkeys(cells, its_options)
    last = _options_of(shards[-1], run) if shards else _options_from_results(run)

    where = given.get("where")
    groups: dict[RunOptions, list[Cell]] = {}
    for cell in select(matrix, where or ()):
        if where or cell.id in options:
            groups.setdefault(options.get(cell.id, last).model_copy(update=given), []).append(cell)
    current = {cell.id for cell in matrix.plan.cells}
    # Without `targets` in the file, another host's GPUs are no sign of an edit.
    dropped = {
        cell.id
        for shard in shards
        for cell in shard.plan.cells
        if cell.id not in current and (matrix.names_targets or cell.target in matrix.plan.targets)
    }
    mended = () if where else tuple(path.split("/", 2)[2] for path in run.damaged)
    kept = lasting(store, run)
    *first, (final, its_cells) = (groups or {last.model_copy(update=given): []}).items()
    # Only the last one counts the damage as mended, since by then all the others have run.
    return [
        *(Assignment(each, cells, kept) for each, cells in first),
        Assignment(final, its_cells, kept, tuple(sorted(dropped)), mended),
    ]


def _options_of(shard: Shard, run: StoredRun) -> RunOptions:
    options = shard.options
    if options is None:  # the first release stored only the command
        flags = {"-f": "file", "--backend": "backend", "--repeat": "repeat", "--ray": "ray"}
        pairs = zip(shard.command, shard.command[1:], strict=False)
        whole = len(shard.selected) == len(shard.plan.cells)
        stated = {flags[flag]: value for flag, value in pairs if flag in flags}
        options = RunOptions.model_validate(stated | {"where": () if whole else None})
    if options.backend == AUTO and not options.ray:
        # What `auto` chose is kept, or a run that began in Docker could end outside it.
        built = {c.id for c in shard.plan.cells if shard.plan.variants[c.variant].is_built}
        ours = (r for r in run.results if r.cell in built and r.shard in (shard.started, None))
        if backend := next(filter(None, (result.observed.backend for result in ours)), None):
            return options.model_copy(update={"backend": backend})
    return options


def _options_from_results(run: StoredRun) -> RunOptions:
    """Where a plan is torn, the results still show the backend and the repeats."""
    backends = {result.observed.backend for result in run.results} - {None}
    repeat = max((result.repeat for result in run.results), default=1)
    backend = str(backends.pop()) if len(backends) == 1 else AUTO
    trace = {bool(result.traces) for result in run.results if result.observed.time} == {True}
    return RunOptions(backend=backend, repeat=repeat, trace=trace)
