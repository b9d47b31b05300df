"""`--changed` and `--resume`: which stored results may stand, if their fingerprint is the same."""

import itertools
from collections.abc import Sequence

from repromatrix.model import Cell, Result
from repromatrix.store.records import read_stored
from repromatrix.store.runs import Store, StoredRun
from repromatrix.store.traces import has_whole_traces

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
