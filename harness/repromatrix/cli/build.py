"""`build`: prepare environments and images, and run nothing."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from repromatrix.cli.console import report_variants, showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    MatrixOption,
    ResultsOption,
    WhereOption,
    check_repository,
    open_store,
)
from repromatrix.disk.files import cache_dir
from repromatrix.environments.provider import open_matrix
from repromatrix.errors import HarnessError, UsageError
from repromatrix.matrix.where import select
from repromatrix.run.prebuild import Builder
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.worker import start_worker
from repromatrix.util.units import format_size


def command(
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    where: WhereOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write all that they need into this file."),
    ] = None,
    push: Annotated[
        str | None,
        typer.Option(
            metavar="REPOSITORY",
            help="Push each variant's image there, for `run --images`. It needs no engine.",
            callback=check_repository,
        ),
    ] = None,
) -> None:
    """Build environments and images without running them, those for GPUs too."""
    if bundle and bundle.is_dir():
        raise UsageError(f"{bundle} is a folder. Give --bundle the name of a file.")
    matrix, lock = open_matrix(file, for_any_host=True)
    cells = select(matrix, where or ())
    chosen = backend_for_cells(backend.value, matrix, cells)
    with (
        showing_progress() as progress,
        start_worker(progress) as worker,
        contextlib.closing(Builder(matrix, lock, worker, progress, push, bool(bundle))) as builder,
    ):
        problems = builder.build(cells, chosen, open_store(file, results).root)
        is_whole = not any(isinstance(problem, HarnessError) for problem in problems.values())
        if bundle and is_whole:
            builder.write_bundle(bundle)
    for title, name in sorted(builder.pushed):
        print(f"{name}  {title}")
    done = "pushed" if push else "built"
    status = report_variants(matrix.plan, problems, push or cache_dir(), done)
    if bundle and is_whole:
        print(f"Wrote {bundle}, {format_size(bundle.stat().st_size)}.")
    elif bundle:
        print(f"{bundle} was not written, since it would lack the variants that had an error.")
    raise typer.Exit(status)
