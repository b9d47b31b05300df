"""`compare --trace`: running those of two cells that have no trace to compare."""

from collections.abc import Sequence
from pathlib import Path

from repromatrix.backends import AUTO
from repromatrix.environments.provider import open_matrix
from repromatrix.errors import HarnessError, ReproMatrixError
from repromatrix.matrix.where import named_cell
from repromatrix.model import MEASURED, Result
from repromatrix.results.merge import merge
from repromatrix.results.side_by_side import newest_result
from repromatrix.run.executor import on_this_host
from repromatrix.run.resume import Assignment
from repromatrix.run.scheduler import Scheduler
from repromatrix.store.runs import RunOptions, Store, new_run_id
from repromatrix.store.traces import has_whole_traces
from repromatrix.util.progress import Progress


def trace_cells(
    store: Store, file: Path, names: Sequence[str], backend: str, progress: Progress
) -> None:
    """The cells that have to run are stored as a new run."""
    known = {name: _stored(store, name) for name in names}
    traced = {n: r for n, r in known.items() if r and r.traces and has_whole_traces(store.root, r)}
    if len(traced) == len(known):
        return
    matrix, lock = open_matrix(file)
    if backend == AUTO:  # stay with the backend that measured them
        backend = next((r.observed.backend for r in known.values() if r), None) or AUTO
    run = new_run_id()

    def run_cells(wanted: list[str]) -> list[Result]:
        cells = [named_cell(matrix, name) for name in wanted]
        where = (f"id={','.join(cell.id for cell in cells)}",)
        options = RunOptions(file=str(file), where=where, backend=backend, trace=True)
        scheduler = Scheduler(matrix, lock, store, run, Assignment(options, cells), progress)
        with on_this_host(None, progress) as executor:
            command = ("repromatrix", "run", "-f", str(file), "--backend", backend, "--trace")
            scheduler.run(executor, command)
        results = list(merge([store.read(run)]).results.values())
        for result in (result for result in results if result.status not in MEASURED):
            raise HarnessError(f"{result.cell} could not be traced: {result.evidence}")
        return results

    fresh = run_cells([name for name in known if name not in traced])
    # An edit since the other was traced would be blamed on a layer.
    if stale := [name for name, result in traced.items() if result.files != fresh[0].files]:
        run_cells(stale)


def _stored(store: Store, name: str) -> Result | None:
    try:
        return newest_result(store, name)
    except ReproMatrixError:
        return None
