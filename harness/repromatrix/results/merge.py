"""One plan and one result for each cell, from all that hosts and resumed runs have stored."""

import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from repromatrix.errors import UsageError
from repromatrix.matrix.load import Matrix, load_matrix
from repromatrix.model import CASE_RULES, Case, Cell, Plan, Result
from repromatrix.store.runs import Shard, Store, StoredRun

# The settings that can change what a case computes. A limit can only stop it.
_DECISIVE = {
    "command",
    "records",
    "outputs",
    "seed",
    "gpus",
    "gpu_memory",
    "threads",
    "network",
    "pass_env",
    "mounts",
}
# Hosts that share a run differ in such files, and few cases read them.
_BYPRODUCT = re.compile(r".*(\.(log|out|err|md|lock|swp|html|xml)|~|\.egg-info/.*)|\.coverage")
_TEST_FILE = re.compile(r"(.*/)?(test_[^/]*|[^/]*_test|conftest)\.py")
_DAMAGED, _INTERRUPTED = "its result is damaged or missing", "the run ended before this cell"


@dataclass(frozen=True)
class Merged:
    """Holds what one or more runs come to: a plan, and a result for each selected cell."""

    plan: Plan
    shards: list[Shard]
    results: dict[str, Result]
    unfinished: set[str]  # cells that a host took on, and that have no result that is current
    simulated: set[str]  # cells whose result, even an error, is from a command that simulated them


def merge(runs: Sequence[StoredRun], own: Collection[str] = ()) -> Merged:
    """`own` names the shards of the calling command, which outrank those of other hosts."""
    shards = sorted((s for run in runs for s in run.shards), key=lambda shard: shard.started)
    ranked = sorted(shards, key=lambda shard: shard.started in own)
    plan = _merged_plan(ranked)
    cases = {cell.id: cell.case for cell in plan.cells}
    by_start = {shard.started: shard for shard in shards}

    @cache
    def change_since(started: str, case: str) -> str | None:
        return what_changed(by_start[started], ranked[-1], case)

    def current(*, simulating: bool) -> tuple[dict[str, Result], dict[str, str]]:
        """Return each cell's newest result that still holds, and why the others have none."""
        found: dict[str, Result] = {}
        missing: dict[str, str] = {}
        for run in runs:
            why = _DAMAGED if run.damaged else _INTERRUPTED
            for cell, (result, shard) in _latest(run, own, simulating).items():
                if cell not in cases:
                    continue
                if result is None:
                    missing[cell] = why
                elif change := shard and change_since(shard.started, cases[cell]):
                    missing[cell] = f"{change} changed after this cell ran"
                elif cell not in found or result.finished > found[cell].finished:
                    found[cell] = result
        return found, {cell: why for cell, why in missing.items() if cell not in found}

    # Simulations are merged apart, so that they fill only the places that real cards left empty.
    results, unfinished = current(simulating=False)
    simulations, unsimulated = current(simulating=True)
    simulated = set()
    for cell, result in simulations.items():
        if cell not in results or _gives_way(results[cell], result, by_start):
            results[cell] = result
            simulated.add(cell)
    last_refusal = {cell: shard for shard in ranked for cell in shard.not_run if cell in cases}
    refused = {cell: shard.not_run[cell] for cell, shard in last_refusal.items()}
    for cell, shard in last_refusal.items():
        # `--resume` repeats a cell's last command, so it could not finish an earlier one's.
        if cell in unsimulated and cell in shard.simulated and cell not in results:
            unfinished.setdefault(cell, unsimulated[cell])
    for cell, why in (refused | unfinished).items():
        results.setdefault(cell, Result(cell=cell, status="not-run", evidence=why))
    return Merged(plan, shards, results, set(unfinished), simulated)


def _gives_way(result: Result, simulated: Result, shards: Mapping[str, Shard]) -> bool:
    """Only the error of a host that could not look for the card gives way to a later simulation."""
    shard = shards.get(result.shard or "")
    if shard is None or result.cell not in shard.not_run:
        return False
    return shard.started < (simulated.shard or "")


def _merged_plan(shards: Sequence[Shard]) -> Plan:
    if len(shards) == 1:
        return shards[0].plan
    cells: dict[str, Cell] = {}
    for shard in shards:
        dropped = set(shard.dropped)
        cells = {key: cell for key, cell in cells.items() if key not in dropped}
        cells |= {cell.id: cell for cell in shard.plan.cells}
    return Plan(
        cells=tuple(cells.values()),
        **{
            field: {key: value for s in shards for key, value in getattr(s.plan, field).items()}
            for field in ("cases", "variants", "targets", "releases")
        },
    )


def _latest(
    run: StoredRun, own: Collection[str], simulating: bool
) -> dict[str, tuple[Result | None, Shard | None]]:
    """Find each cell's result from the last command that took it on, and no earlier one's.

    It looks either at the commands that simulated the cell, or at the others.
    """
    shards = {shard.started: shard for shard in run.shards}
    taken: dict[str, Shard] = {}
    simulated: set[tuple[str | None, str]] = set()  # each command's start, with a cell
    for shard in sorted(run.shards, key=lambda shard: shard.started in own):
        measured = (cell for cell in shard.selected if cell not in shard.not_run)
        taken |= dict.fromkeys(shard.simulated if simulating else measured, shard)
        simulated.update((shard.started, cell) for cell in shard.simulated)
    found: dict[str, tuple[Result | None, Shard | None]] = dict.fromkeys(taken, (None, None))
    for result in sorted(run.results, key=lambda result: result.finished):
        is_simulated = result.simulation is not None or (result.shard, result.cell) in simulated
        if is_simulated != simulating:
            continue
        if (taker := taken.get(result.cell)) is None:
            found[result.cell] = result, shards.get(result.shard or "")
        elif result.shard == taker.started or (
            # In the first release, only a result's time says which command stored it.
            not (result.shard or taker.options)
            and (result.reused_from or result.finished >= taker.started)
        ):
            found[result.cell] = result, taker
    return found


def runs_differently(before: Case, after: Case) -> bool:
    for key in _DECISIVE:
        # A stored case says nothing of a setting that its release lacked.
        if key == "seed" and key not in before.model_fields_set:
            continue
        if key == "outputs" and not (before.outputs or after.outputs):
            continue
        if getattr(before, key) != getattr(after, key):
            return True
    return False


def what_changed(old: Shard, new: Shard, case: str) -> str | None:
    """Name a file or a setting that differs between two commands, and could move this case."""
    if old is new or case not in old.plan.cases:
        return None
    before, after = old.plan.cases[case], new.plan.cases.get(case, old.plan.cases[case])
    if runs_differently(before, after):
        return "its case in the matrix file"
    if old.files == new.files or not (old.files and new.files):
        return None
    mentioned = {*old.named_files.get(case, ()), *new.named_files.get(case, ())}
    for name in sorted(dict(old.files.items() ^ new.files.items())):
        if name in before.command:
            matters = name in new.files
        elif name in mentioned:
            matters = True
        elif name in old.files and name in new.files:
            matters = not (_BYPRODUCT.fullmatch(name) or name in new.unshared_scripts)
        else:
            matters = before.is_pytest and bool(_TEST_FILE.fullmatch(name)) and name[0] not in "./"
        if matters:
            return name
    return None


def current_matrix(plan: Plan, matrix_path: Path) -> Matrix:
    """Read the file as it is now, with the GPUs and releases that a stored plan had."""

    def no_index(name: str, section: str) -> list[str]:
        raise UsageError(
            f"{matrix_path}: the 'every' axis of {name} changed since this run. Run it again."
        )

    return load_matrix(
        matrix_path,
        host_gpus=lambda: [target.gpu for target in plan.targets.values() if target.gpu],
        list_releases=no_index,
        known_releases=plan.releases,
        check_paths=False,
    )


def with_current_rules(plan: Plan, matrix_path: Path) -> Plan:
    """The stored plan, judged by the tolerances, references and expectations in the file now."""
    current = current_matrix(plan, matrix_path).plan
    cells = {cell.id: cell for cell in current.cells}
    still_there = {cell.case for cell in plan.cells if cell.id in cells}
    cases = {
        name: plan.cases[name].model_copy(
            update={rule: getattr(current.cases[name], rule) for rule in CASE_RULES}
        )
        for name in still_there
    }
    stored = {cell.id for cell in plan.cells}

    def updated(cell: Cell) -> Cell:
        # A new first value on an axis is the default reference of new runs, not of this one.
        now = cells.get(cell.id, cell)
        is_default = cell.id in cells and not current.cases[cell.case].names_reference
        return cell if is_default and now.reference not in stored else now

    changes = {"cases": plan.cases | cases, "cells": tuple(map(updated, plan.cells))}
    return plan.model_copy(update=changes)


# Which of the runs in a results folder are those of one matrix file.
#
# Several files may share a folder. A file may also have been renamed or moved since it ran, or have
# run on other hosts under another path.


class MatrixStore(Store):
    """Is a results folder in which only one matrix file's runs count as recent."""

    def __init__(self, root: Path, matrix_path: Path) -> None:
        super().__init__(root)
        self._named = matrix_path
        self._path = matrix_path.parent.resolve() / matrix_path.name

    def add_shard(self, run: str, shard: Shard) -> None:
        matrix = os.path.relpath(self._path, self.root.resolve())
        super().add_shard(run, shard.model_copy(update={"matrix": matrix}))

    def recent_runs(self) -> Iterator[str]:
        return filter(self.owns, super().recent_runs())

    def latest(self) -> str:
        if run := next(self.recent_runs(), None):
            return run
        other = Store(self.root).latest()
        theirs = os.path.relpath(self.matrix_paths(other)[-1])
        raise UsageError(
            f"{self.root}: no run of {self._named} is stored here, and the latest is of {theirs}. "
            f"Start one with `repromatrix run -f {self._named}`, or name the other file with -f."
        )

    def owns(self, run: str) -> bool:
        paths = self.matrix_paths(run)
        if not paths or self._path in paths:  # a damaged plan may be ours, and must be shown
            return True
        return any(map(self._is_ours_by_content, self.shards(run)))

    def _is_ours_by_content(self, shard: Shard) -> bool:
        theirs, plan = self.matrix_path_of(shard), shard.plan
        if theirs.exists():
            # A copy with other tolerances or expectations judges the run, until it has its own.
            is_beside = theirs.parent == self._path.parent
            return is_beside and not self._first_start and self._has_the_cells_of(plan)
        current = self._plan_now(plan)
        if theirs.name == self._path.name:  # it was moved, or it ran on another host
            return current is None or bool(_shared_cases(plan, current))
        # It may have been renamed, unless this file had already run under its own name.
        if self._first_start and self._first_start < shard.started:
            return self._has_the_cells_of(plan)
        return current is not None and bool(_shared_cells(plan, current))

    @cached_property
    def _first_start(self) -> str | None:
        """When this very file first ran, if it has."""
        for run in self.run_ids():
            if self._path in self.matrix_paths(run):
                return min((shard.started for shard in self.shards(run)), default=None)
        return None

    def _has_the_cells_of(self, plan: Plan) -> bool:
        current = self._plan_now(plan)
        if current is None:
            return False
        shared = _shared_cells(plan, current)
        if not len(shared) == len(plan.cells) == len(current.cells):
            return False
        return not any(
            runs_differently(plan.cases[c.case], current.cases[c.case]) for c in plan.cells
        )

    def _plan_now(self, stored: Plan) -> Plan | None:
        try:
            return current_matrix(stored, self._named).plan
        except UsageError:
            return None


def _shared_cases(old: Plan, new: Plan) -> set[str]:
    both = old.cases.keys() & new.cases.keys()
    return {name for name in both if old.cases[name].command == new.cases[name].command}


def _shared_cells(old: Plan, new: Plan) -> set[str]:
    cases = _shared_cases(old, new)
    return {cell.id for cell in old.cells if cell.case in cases} & {cell.id for cell in new.cells}
