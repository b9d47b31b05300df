"""`export`: write a cell's environment for someone who lacks repromatrix."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from repromatrix.backends.base import base_image
from repromatrix.cli.console import showing_progress
from repromatrix.cli.options import DEFAULT_BACKEND, DEFAULT_MATRIX, BackendOption, MatrixOption
from repromatrix.disk.files import write_durably
from repromatrix.environments.export import Export, cut_notice
from repromatrix.environments.provider import ensure_locked, open_matrix, stored_lock
from repromatrix.environments.request import requests_of
from repromatrix.errors import UsageError
from repromatrix.matrix.where import named_cell
from repromatrix.run.sandbox import backend_for_cells


def command(
    cell_id: Annotated[
        str, typer.Argument(metavar="CELL", help="A cell's id, or the start of it.")
    ],
    form: Annotated[
        Literal["requirements", "conda", "dockerfile"],
        typer.Option("--format", help="What to write."),
    ] = "requirements",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PATH", help="Write to this file.")
    ] = None,
    file: MatrixOption = DEFAULT_MATRIX,
    backend: BackendOption = DEFAULT_BACKEND,
) -> None:
    """Write a cell's environment as a requirements file, a conda file or a Dockerfile."""
    matrix, lock = open_matrix(file)
    cell = named_cell(matrix, cell_id)
    variant = matrix.plan.variants[cell.variant]
    request = requests_of(matrix.plan, matrix.folder, {cell.variant}).get(cell.variant)
    if request is None:
        raise UsageError(
            f"{cell.id} uses {variant.image or variant.interpreter} as it is, so it has no lock. "
            f"To list its packages, run `pip freeze` in `repromatrix shell {cell.id}`."
        )
    if output and output.is_dir():
        raise UsageError(f"{output} is a folder. Give -o the name of a file.")
    if output and output.resolve() == (matrix.folder / (variant.requirements or "")).resolve():
        raise UsageError(f"{output} is the stack's own requirements file. Choose another name.")
    if request.sources or not stored_lock(lock, request):  # resolving may run a package's code
        backend_for_cells(backend.value, matrix, [cell])
    with showing_progress() as progress:
        export = Export(request, ensure_locked(lock, request, progress), variant.env)
    if form == "requirements":
        text = export.requirements()
        for notice in export.left_out_of_requirements():
            print(f"{notice} --format conda has them.", file=sys.stderr)
    elif form == "conda":
        text = export.conda()
    else:
        text = export.dockerfile(base_image())
    if cut := cut_notice(text):
        print(cut, file=sys.stderr)
    if output:
        write_durably(output, text.encode())
    else:
        print(text, end="")
