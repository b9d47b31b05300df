"""Every stored run as one pandas DataFrame."""

import warnings
from os import PathLike
from pathlib import Path

import pandas as pd

from repromatrix.errors import HarnessError, UsageError
from repromatrix.report.as_json import cell_document
from repromatrix.results.merge import MatrixStore
from repromatrix.results.table import Table, load_table
from repromatrix.store.runs import Store

_DIVERGENCE_COLUMNS = ("verdict", "rel_l2", "max_abs")


def load_frame(path: str | PathLike[str]) -> pd.DataFrame:
    store = Store(Path(path))
    if not (runs := store.run_ids()):
        raise FileNotFoundError(f"{path} holds no runs. Name the folder that has 'runs' in it.")
    rows = []
    for run in runs:
        if (table := _table(store, run)) is None:
            continue
        for row in table.rows:
            flat = {name: getattr(row.divergence, name, None) for name in _DIVERGENCE_COLUMNS}
            rows.append({"run": run, **cell_document(table, row), **flat})
    return pd.DataFrame(rows).drop(columns="change", errors="ignore")  # every run is here


def _table(store: Store, run: str) -> Table | None:
    """Load a run, with the expectations of the matrix file beside the results if there is one."""
    beside = store.root.absolute().parent / "matrix.yaml"
    try:
        try:
            is_its = beside.exists() and MatrixStore(store.root, beside).owns(run)
            return load_table(store, [run], matrix_path=beside if is_its else None)
        except UsageError as error:
            table = load_table(store, [run])
            warnings.warn(f"Run {run} is judged as it was planned: {error}", stacklevel=4)
            return table
    except HarnessError as error:
        warnings.warn(str(error), stacklevel=4)
        return None
