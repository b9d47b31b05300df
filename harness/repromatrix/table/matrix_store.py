"""Which of the runs in a results folder are those of one matrix file.

Several files may share a folder. A file may also have been renamed or moved since it ran, or have
run on other hosts under another path.
"""

import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from repromatrix.errors import UsageError
from repromatrix.model import Plan
from repromatrix.store.runs import Shard, Store
from repromatrix.table.merge import current_matrix, runs_differently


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
