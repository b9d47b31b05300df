"""`compare --trace`: running those of two cells that have no trace to compare."""

from collections.abc import Sequence
from pathlib import Path

from repromatrix.backends import AUTO
from repromatrix.environments.provider import open_matrix
from repromatrix.errors import HarnessError, ReproMatrixError
from repromatrix.matrix.where import named_cell
from repromatrix.model import MEASURED, Result, RunOptions
from repromatrix.results.merge import merge
from repromatrix.results.side_by_side import newest_cell
from repromatrix.run.resume import Assignment
from repromatrix.run.scheduler import Scheduler, on_this_host
from repromatrix.store.runs import Store, new_run_id
from repromatrix.store.traces import has_whole_traces
from repromatrix.util.progress import Progress


def trace_cells(
    store: Store, file: Path, names: Sequence[str], backend: str, progress: Progress
) -> None:
    """The cells that have to run are stored as a new run."""
    traced = {}
    for name in names:
        try:
            result = newest_cell(store, name).result
        except ReproMatrixError:
            continue
        if backend == AUTO:  # stay with the backend that measured them
            backend = result.observed.backend or AUTO
        if result.traces and has_whole_traces(store.root, result):
            traced[name] = result
    untraced = [name for name in dict.fromkeys(names) if name not in traced]
    if not untraced:
        return
    matrix, lock = open_matrix(file)
    run = new_run_id()

    def run_cells(wanted: list[str]) -> list[Result]:
        cells = [named_cell(matrix, name) for name in wanted]
        where = (f"id={','.join(cell.id for cell in cells)}",)
        options = RunOptions(file=str(file), where=where, backend=backend, trace=True)
        command = ("repromatrix", "run", "-f", str(file), "--backend", backend, "--trace")
        with on_this_host(None, progress) as host:
            assignment = Assignment(options, cells)
            Scheduler(matrix, lock, store, run, assignment, host, progress).run(command)
        results = list(merge([store.read(run)]).results.values())
        for result in results:
            if result.status not in MEASURED:
                raise HarnessError(f"{result.cell} could not be traced: {result.evidence}")
        return results

    fresh = run_cells(untraced)[0]
    # An edit since the other was traced would be blamed on a layer.
    if stale := [name for name in traced if traced[name].files != fresh.files]:
        run_cells(stale)
