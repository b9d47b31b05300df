"""`bisect`: find the release, the day or the packages at which an outcome changes."""

import json
import shlex
import sys
from typing import Annotated

import typer

from repromatrix.cli.console import showing_progress
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    JsonOption,
    MatrixOption,
    ResultsOption,
    TraceOption,
    WhereOption,
    open_store,
    repeat_options,
)
from repromatrix.environments.provider import open_matrix
from repromatrix.run.sandbox import backend_for_cells
from repromatrix.run.spec import SpecFactory
from repromatrix.run.worker import start_worker
from repromatrix.store.runs import new_run_id
from repromatrix.tools.bisect.result import render
from repromatrix.tools.bisect.search import BisectQuery, run_search
from repromatrix.tools.bisect.trials import CellTrials


def command(
    case: Annotated[
        str | None, typer.Argument(metavar="[CASE]", help="The name of the case.")
    ] = None,
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    where: WhereOption = None,
    package: Annotated[
        str | None, typer.Option(metavar="NAME", help="Search this package's releases.")
    ] = None,
    date: Annotated[
        bool, typer.Option("--date", help="Search by the day that packages were released.")
    ] = False,
    start: Annotated[
        str | None, typer.Option("--from", metavar="A", help="The older end: a release or a day.")
    ] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="B", help="The newer end: a release or a day.")
    ] = None,
    between: Annotated[
        tuple[str, str] | None,
        typer.Option(metavar="CELL CELL", help="Find the packages that make two cells differ."),
    ] = None,
    backend: BackendOption = DEFAULT_BACKEND,
    repeat: Annotated[int, typer.Option(min=1, metavar="N", help="Run each step N times.")] = 1,
    trace: TraceOption = False,
    as_json: JsonOption = False,
) -> None:
    """Find the release, the day or the packages at which a case's outcome changes."""
    query = BisectQuery(case, where or [], package, date, (start, end), between)
    query.check()
    matrix, lock = open_matrix(file)
    cells = [cell for cell in matrix.plan.cells if between or cell.case == case]
    chosen = backend_for_cells(backend.value, matrix, cells)
    store = open_store(file, results)
    specs = SpecFactory(matrix, matrix.plan.cells, store.root, repeat, trace)
    logs = store.searches / new_run_id() / "logs"
    with showing_progress() as progress, start_worker(progress) as worker:
        trials = CellTrials(worker, logs, progress, matrix, lock, specs, chosen)
        found = run_search(query, trials)

    again = ["repromatrix", "bisect", *filter(None, [case])]
    again += ["--between", *between] if between else ["--date"] if date else []
    again += repeat_options({"--package": package, "--from": start, "--to": end})
    again += [word for option in query.where for word in ("--where", option)]
    again += repeat_options({"-f": file, "--backend": backend.value, "--repeat": repeat})
    again += ["--trace"] * trace
    print(file=sys.stderr, flush=True)
    (sys.stderr if as_json else sys.stdout).write(render(found, shlex.join(again)))
    if as_json:
        print(json.dumps(found.document(), indent=1))
    raise typer.Exit(found.exit_status)
