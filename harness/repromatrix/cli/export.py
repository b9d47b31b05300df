"""`export`: write a cell, or its environment, for someone who lacks repromatrix."""

import contextlib
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from repromatrix.backends.base import Backend, base_image
from repromatrix.backends.reaper import reaping
from repromatrix.backends.registry import Backends
from repromatrix.cli.console import showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    MatrixOption,
    ResultsOption,
    open_store,
)
from repromatrix.disk.files import write_durably
from repromatrix.environments.build import built_prefix
from repromatrix.environments.export import PREFIX, CaseLayer, Export, cut_notice
from repromatrix.environments.provider import environment_spec, open_matrix, stored_lock
from repromatrix.environments.request import requests_of
from repromatrix.errors import UsageError
from repromatrix.matrix.where import named_cell
from repromatrix.model import Variant
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.spec import CellSpec, SpecFactory
from repromatrix.run.standalone import case_layer, docker_run, may_shadow_packages
from repromatrix.util.progress import Progress
from repromatrix.util.text import count, list_some
from repromatrix.util.units import format_size


def command(
    cell_id: Annotated[
        str, typer.Argument(metavar="CELL", help="A cell's id, or the start of it.")
    ],
    form: Annotated[
        Literal["requirements", "conda", "dockerfile"],
        typer.Option("--format", help="What to write. A Dockerfile or an image runs the cell."),
    ] = "requirements",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PATH", help="Write to this file.")
    ] = None,
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
) -> None:
    """Write a cell as an image or a Dockerfile, or its environment for pip or conda."""
    matrix, lock = open_matrix(file)
    cell = named_cell(matrix, cell_id)
    variant = matrix.plan.variants[cell.variant]
    runs_cell = form in ("dockerfile", "image")
    _require_exportable(cell.id, variant, runs_cell)
    if output and output.is_dir():
        raise UsageError(f"{output} is a folder. Give -o the name of a file.")
    if output and output.resolve() == (matrix.folder / (variant.requirements or "")).resolve():
        raise UsageError(f"{output} is the stack's own requirements file. Choose another name.")
    request = requests_of(matrix.plan, matrix.folder, {cell.variant}).get(cell.variant)
    if request:
        locked = stored_lock(lock, request)
        # Resolving or installing a source package runs its code.
        if request.sources or not locked or (runs_cell and locked.without_wheels):
            backend_for_cells(backend.value, matrix, [cell])

    with showing_progress() as progress, reaping() as reaper:
        environment = environment_spec(lock, request, progress)
        if runs_cell:
            docker = Backends(reaper)["docker"]
            specs = SpecFactory(matrix, [cell], open_store(file, results).root)
            spec = specs.make(cell, environment, docker.name)
            text = _dockerfile(spec, docker, output, progress)
        else:
            assert environment
            export = Export(environment.request, environment.locked, variant.env)
            text = export.conda() if form == "conda" else export.requirements()
    if form == "requirements":
        for notice in export.left_out_of_requirements():
            print(f"{notice} --format conda has them.", file=sys.stderr)
    if cut := cut_notice(text):
        print(cut, file=sys.stderr)
    if output:
        write_durably(output, text.encode())
    else:
        print(text, end="")


def _require_exportable(cell_id: str, variant: Variant, runs_cell: bool) -> None:
    if variant.is_built or (variant.image and runs_cell):
        return
    fix = "Use --format image" if variant.image else "Give its stack a 'python' and 'packages'"
    raise UsageError(
        f"{cell_id} uses {variant.image or variant.interpreter} as it is, so it has no lock. "
        f"{fix}. To list its packages, run `pip freeze` in `repromatrix shell {cell_id}`."
    )


def _dockerfile(spec: CellSpec, docker: Backend, output: Path | None, progress: Progress) -> str:
    with contextlib.ExitStack() as held:
        if environment := spec.environment:
            export = Export(environment.request, environment.locked, {})
            stages = export.dockerfile(base_image())
            python, variables = f"{PREFIX}/bin/python", export.image_variables() | {"PATH": "$PATH"}
            if may_shadow_packages(spec):
                with progress.task(spec.cell_id, f"preparing {environment.request.title}"):
                    held.enter_context(built_prefix(environment))
        else:
            stages = f"ARG BASE={spec.variant.image}\nFROM ${{BASE}} AS environment\n"
            runtime = docker.existing(spec.variant, spec.files.folder)
            python, variables = runtime.python, dict(runtime.variables)
        layer = case_layer(spec, python, variables, output)
    _describe(layer, progress)
    name = spec.cell_id.lower()
    header = [
        f"In the matrix folder: docker build -t {name} -f THIS_FILE .",
        f"Then: {docker_run(spec, name)}",
    ]
    return "".join(f"# {line}\n" for line in header) + stages + layer.dockerfile()


def _describe(layer: CaseLayer, progress: Progress) -> None:
    """Whoever sends an image should know what is in it."""
    sizes = {}
    for name in layer.names:
        if (layer.folder / name).is_file():
            sizes[name] = (layer.folder / name).stat().st_size
    if largest := sorted(sizes, key=sizes.__getitem__, reverse=True):
        amount = f"{count(len(sizes), 'file')} ({format_size(sum(sizes.values()))})"
        progress.say(f"The image gets {amount} from the matrix folder: {list_some(largest)}.")
    for notice in layer.notices:
        progress.say(notice)
