"""`shell`: open a shell where a cell's command would run."""

from dataclasses import replace
from typing import Annotated

import typer

from repromatrix.cli.console import showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    MatrixOption,
    ResultsOption,
    open_store,
)
from repromatrix.environments.provider import environment_spec, open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.errors import HarnessError
from repromatrix.hardware.inventory import require_runnable
from repromatrix.matrix.where import named_cell
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.spec import SpecFactory
from repromatrix.run.worker import start_worker


def command(
    cell_id: Annotated[
        str, typer.Argument(metavar="CELL", help="A cell's id, or the start of it.")
    ],
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
) -> None:
    """Open a shell in a cell's environment, with its variables and its private folder."""
    matrix, lock = open_matrix(file)
    cell = named_cell(matrix, cell_id)
    require_runnable(matrix.plan, cell)
    chosen = backend_for_cells(backend.value, matrix, [cell])
    request = requests_of(matrix.plan, matrix.folder, {cell.variant}).get(cell.variant)
    specs = SpecFactory(matrix, [cell], open_store(file, results).root)
    with showing_progress() as progress, start_worker(progress) as worker:
        spec = specs.make(cell, environment_spec(lock, request, progress), chosen)
        output = worker.run(replace(spec, interactive=True))
    if output.result.evidence:
        raise HarnessError(output.result.evidence)
    raise typer.Exit(output.exit_status)
