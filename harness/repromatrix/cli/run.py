"""`run`: run the cells, and print the table."""

import importlib.util
import os
import shlex
import sys
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import repromatrix.packages.offline
from repromatrix.backends import AUTO
from repromatrix.cli.console import showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    JsonOption,
    MatrixOption,
    RequireOption,
    ResultsOption,
    TraceOption,
    WhereOption,
    open_store,
    repeat_options,
)
from repromatrix.cli.report import emit
from repromatrix.environments import launcher
from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.errors import UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.where import select
from repromatrix.report.page.publish import is_free
from repromatrix.results.history import with_history
from repromatrix.results.table import check_targets, load_table
from repromatrix.run.executor import Executor, on_this_host
from repromatrix.run.resume import Assignment, matrix_file, resume_run
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.scheduler import Scheduler
from repromatrix.store.runs import PAGE, RunOptions, new_run_id
from repromatrix.util.progress import Progress

_REPEATED_SWITCHES = ("trace", "offline", "simulate")


def command(
    context: typer.Context,
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    where: WhereOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
    jobs: Annotated[
        int | None,
        typer.Option(
            "-j", "--jobs", min=1, metavar="N", help="Run N CPU cells at once. [default: cores]"
        ),
    ] = None,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Run each cell N times.")] = 1,
    run_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Name the run. Results that share an id are merged."),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Finish the latest run, or that of --run-id, with its options."
        ),
    ] = False,
    changed: Annotated[
        bool,
        typer.Option(
            "--changed", help="Run only the cells whose inputs changed, and reuse the rest."
        ),
    ] = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the run over this Ray cluster.")
    ] = None,
    offline: Annotated[
        bool, typer.Option("--offline", help="Use only the cache, and touch no index.")
    ] = False,
    bundle: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Build from this file, and touch no index."),
    ] = None,
    simulate: Annotated[
        bool,
        typer.Option("--simulate", help="Run the GPU cells that have no host on simulated cards."),
    ] = False,
    require: RequireOption = None,
    trace: TraceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Build what is needed, run the cells and print the table."""
    stated = RunOptions(
        file=str(file),
        where=tuple(where or ()),
        backend=backend.value,
        repeat=repeat,
        jobs=jobs,
        ray=ray,
        changed=changed,
        trace=trace,
        require=tuple(require or ()),
        offline=offline,
        bundle=bundle,
        simulate=simulate,
    )
    sources = {name: context.get_parameter_source(name) for name in RunOptions.model_fields}
    given = {
        n: getattr(stated, n)
        for n, source in sources.items()
        if source and source.name != "DEFAULT"
    }
    asked = {stated.backend}
    store = open_store(file, results)
    if resume and "file" not in given:
        file = matrix_file(store.root, run_id) or file
        store = open_store(file, store.root)
    run = run_id or (store.latest() if resume else new_run_id())
    if resume:
        earlier = store.read(run)
        last = earlier.shards[-1].options if earlier.shards else None
        _go_offline(last.model_copy(update=given) if last else stated)
        matrix, lock = open_matrix(file)
        assignments = resume_run(matrix, store, earlier, given | {"file": str(file)})
        asked |= {shard.options.backend for shard in earlier.shards if shard.options}
    else:
        _go_offline(stated)
        matrix, lock = open_matrix(file)
        assignments = [Assignment(stated, select(matrix, where or ()))]
    required = [target for assignment in assignments for target in assignment.options.require]
    check_targets(matrix.plan, required)
    assignments = [_sandboxed(matrix, assignment, asked) for assignment in assignments]
    # A wrapper such as nox says how it is called.
    program = shlex.split(os.environ.get("REPROMATRIX_RUN_COMMAND") or "repromatrix run")
    own = []
    with showing_progress() as progress:
        for assignment in assignments:
            options = assignment.options
            launcher.backend_name = options.backend  # a resumed run keeps its own
            flags: dict[str, object] = {
                "-f": file,
                "--results": results,
                "--backend": options.backend,
            }
            flags |= {"--ray": options.ray, "--repeat": options.repeat, "--bundle": options.bundle}
            switches = [f"--{name}" for name in _REPEATED_SWITCHES if getattr(options, name)]
            again = (*program, *repeat_options(flags), *switches)
            scheduler = Scheduler(matrix, lock, store, run, assignment, progress)
            with _executor(matrix, assignment, store.root, progress) as executor:
                scheduler.run(executor, again)
            own.append(scheduler.started)
    table = load_table(store, [run], require=list(dict.fromkeys(required)), own=own)
    table = with_history(table, store, [run])
    emit(table, "json" if as_json else "terminal", None)
    sys.stdout.flush()
    if is_free(page := store.root / PAGE):
        emit(table, "html", page)
    else:
        print(f"No page was written, since {page} would replace a file of yours.", file=sys.stderr)
    raise typer.Exit(table.exit_status)


def _sandboxed(matrix: Matrix, assignment: Assignment, asked: set[str]) -> Assignment:
    """A resumed run keeps what `auto` chose, and that choice is not the user's consent."""
    options = assignment.options
    backend = options.backend if options.backend in asked else AUTO
    backend = backend_for_cells(backend, matrix, assignment.cells)
    if backend == AUTO:
        return assignment
    return replace(assignment, options=options.model_copy(update={"backend": backend}))


def _go_offline(options: RunOptions) -> None:
    repromatrix.packages.offline.enabled = options.offline or options.bundle is not None
    repromatrix.packages.offline.bundle = (
        Path(options.bundle).resolve() if options.bundle is not None else None
    )
    if repromatrix.packages.offline.enabled and options.ray:
        raise UsageError("Ray's nodes build for themselves. Leave out --offline and --bundle.")


def _executor(
    matrix: Matrix, assignment: Assignment, results: Path, progress: Progress
) -> AbstractContextManager[Executor]:
    address, jobs, cells = assignment.options.ray, assignment.options.jobs, assignment.cells
    if address is None:
        return on_this_host(jobs, progress)
    if assignment.options.changed:
        raise UsageError("--changed cannot be combined with --ray. Leave one of them out.")
    if not importlib.util.find_spec("ray"):
        raise UsageError("--ray needs Ray. Install repromatrix with its [ray] extra.")
    from repromatrix.run.ray_cluster import on_cluster, pack

    requests = requests_of(matrix.plan, matrix.folder, {cell.variant for cell in cells})
    return on_cluster(address, partial(pack, matrix, requests.values(), results), jobs, progress)
