"""`export`: write a cell, or its environment, for someone who lacks repromatrix."""

import contextlib
import shlex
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
from repromatrix.disk.files import write_durably, writing_durably
from repromatrix.environments.build import built_prefix
from repromatrix.environments.contents import IMAGE_PREFIX
from repromatrix.environments.export import CaseLayer, Export, cut_notice
from repromatrix.environments.image import split_name
from repromatrix.environments.provider import environment_spec, open_matrix, stored_lock
from repromatrix.environments.request import requests_of
from repromatrix.errors import HarnessError, UsageError
from repromatrix.incell.repromatrix_standalone import CASE
from repromatrix.matrix.where import named_cell
from repromatrix.model import Variant
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.spec import CellSpec, SpecFactory
from repromatrix.run.standalone import case_layer, docker_run, may_shadow_packages
from repromatrix.util.progress import Progress
from repromatrix.util.text import count, list_some
from repromatrix.util.units import format_size

_PYTHON = f"{IMAGE_PREFIX}/bin/python"


def command(
    cell_id: Annotated[
        str, typer.Argument(metavar="CELL", help="A cell's id, or the start of it.")
    ],
    form: Annotated[
        Literal["requirements", "conda", "dockerfile", "image"],
        typer.Option("--format", help="What to write. A Dockerfile or an image runs the cell."),
    ] = "requirements",
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="PATH", help="Write to this file.")
    ] = None,
    tag: Annotated[
        str | None, typer.Option(metavar="NAME", help="The image's name, as in my-bug:1.")
    ] = None,
    push: Annotated[
        bool, typer.Option("--push", help="Send the image to the registry in its name.")
    ] = False,
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
) -> None:
    """Write a cell as an image or a Dockerfile, or its environment for pip or conda."""
    if form != "image" and (tag or push):
        raise UsageError("--tag and --push are for an image. Add --format image.")
    name = _image_name(tag) if form == "image" else None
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
            if name:
                text = _send_image(spec, docker, name, output, push, progress)
            else:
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
    if output and not name:
        write_durably(output, text.encode())
    else:
        print(text, end="")


def _image_name(tag: str | None) -> str:
    if not tag or "@" in tag:
        raise UsageError("An image needs a name, with no digest or login. Add --tag my-bug.")
    return ":".join(split_name(tag))


def _require_exportable(cell_id: str, variant: Variant, runs_cell: bool) -> None:
    if variant.is_built or (variant.image and runs_cell):
        return
    fix = "Use --format image" if variant.image else "Give its stack a 'python' and 'packages'"
    raise UsageError(
        f"{cell_id} uses {variant.image or variant.interpreter} as it is, so it has no lock. "
        f"{fix}. To list its packages, run `pip freeze` in `repromatrix shell {cell_id}`."
    )


def _send_image(
    spec: CellSpec, docker: Backend, name: str, output: Path | None, push: bool, progress: Progress
) -> str:
    """Return the commands that run it."""
    if spec.environment and not (output or push):
        try:
            docker.require_ready()
        except HarnessError as error:
            raise HarnessError(f"{error}\nWith -o FILE or --push, no engine is needed.") from None
    with (
        progress.task(name, f"making {name}"),
        docker.image_of(spec.environment or spec.variant.image or "") as image,
    ):
        python = _PYTHON
        if not spec.environment:
            python = docker.existing(spec.variant, spec.files.folder).python
        layer = case_layer(spec, python, image.variables, output)
        _describe(layer, progress)
        image = image.with_files(layer.files())
        image = image.with_settings(layer.variables, Cmd=layer.command, WorkingDir=CASE, Labels={})
        if output:
            with writing_durably(output) as file:
                file.writelines(image.archive(name))
        if push:
            docker.push_image(image, name)
        if not (output or push):
            docker.load_image(image, name)
    load = f"docker load -i {shlex.quote(str(output))}\n" if output else ""
    return f"{load}{docker_run(spec, name)}\n"


def _dockerfile(spec: CellSpec, docker: Backend, output: Path | None, progress: Progress) -> str:
    with contextlib.ExitStack() as held:
        if environment := spec.environment:
            export = Export(environment.request, environment.locked, {})
            stages = export.dockerfile(base_image(environment.bases))
            python, variables = _PYTHON, export.image_variables() | {"PATH": "$PATH"}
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
        files = count(len(sizes), "file")
        if (size := sum(sizes.values())) > 1 << 20:
            files += f" ({format_size(size)})"
        progress.say(f"The image gets {files} from the matrix folder: {list_some(largest)}.")
    for notice in layer.notices:
        progress.say(notice)
