"""`find`: search for a Python and versions on which a script passes."""

from pathlib import Path
from typing import Annotated

import typer

from repromatrix.cli.bisect import print_answer, running_trials
from repromatrix.cli.check import hardware_for
from repromatrix.cli.options import (
    DEFAULT_BACKEND,
    DEFAULT_MATRIX,
    BackendOption,
    JsonOption,
    MatrixOption,
    ResultsOption,
    WhereOption,
    open_store,
)
from repromatrix.environments.provider import open_matrix
from repromatrix.errors import UsageError
from repromatrix.hardware.inventory import inventory
from repromatrix.matrix.scripts import is_python
from repromatrix.model import Target
from repromatrix.predict.rules import Hardware
from repromatrix.tools.bisect.trials import CellRunner
from repromatrix.tools.find.days import DayRunner
from repromatrix.tools.find.search import FindResult, VersionSearch
from repromatrix.tools.find.subject import case_subject, script_subject
from repromatrix.util.text import count, one_line


def command(
    name: Annotated[
        str, typer.Argument(metavar="SCRIPT|CASE", help="A script, a notebook, or a case's name.")
    ],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGS]", help="The script's own arguments.")
    ] = None,
    requirements: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="More packages. Its pins and bounds are kept."),
    ] = None,
    gpu: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Keep to builds that load on this GPU.")
    ] = None,
    driver: Annotated[
        str | None, typer.Option(metavar="VERSION", help="That GPU's driver.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(min=1, metavar="SECONDS", help="For each run. [default: the case's, or 600]"),
    ] = None,
    file: MatrixOption = DEFAULT_MATRIX,
    results: ResultsOption = None,
    where: WhereOption = None,
    backend: BackendOption = DEFAULT_BACKEND,
    as_json: JsonOption = False,
) -> None:
    """Search for a Python and versions on which a script passes, and print them as requirements."""
    hardware, store = _hardware(gpu, driver), open_store(file, results)
    if Path(name).is_file() or is_python(name) or not file.exists():
        subject = script_subject(
            Path(name), requirements, _target(hardware), store.root, backend.value
        )
    else:
        matrix, _ = open_matrix(file)
        subject = case_subject(matrix, name, where or [], requirements, store.root, backend.value)
    case = subject.spec.case
    spec = subject.spec.with_case(
        command=(*case.command, *(arguments or [])), timeout=timeout or case.timeout
    )

    with running_trials(store) as trials:
        cell = CellRunner(trials, spec, case.is_pytest, {})
        runner = DayRunner(cell, subject.pythons, hardware)
        best, blockers = VersionSearch(runner).run()
    found = FindResult(runner, best, blockers)
    footer = f"Tried {count(runner.runs, 'environment')}."
    if trials.logs.is_dir():
        footer += f" Logs: {trials.logs}"
    report = found.render(one_line(name), subject.remarks, one_line(footer))
    print_answer(report, found.document(), as_json)
    raise typer.Exit(0 if best.trial.passed else 1)


def _hardware(gpu: str | None, driver: str | None) -> Hardware | None:
    if not (gpu or driver):
        return None
    if not (gpu or inventory().gpus):
        raise UsageError("--driver needs --gpu too, since this host has no GPU.")
    hardware, *others = hardware_for([gpu] if gpu else [], [driver] if driver else [])
    if gpu and others:
        raise UsageError(f"--gpu {gpu}: name one GPU.")
    if hardware.conflict:
        raise UsageError(hardware.conflict)
    return hardware


def _target(hardware: Hardware | None) -> Target:
    """Run on that GPU if this host has it, and else on the CPU."""
    if hardware:
        target = Target(name="gpu", gpu=hardware.gpu, driver=hardware.driver)
        if inventory().serve(target, 1)[0]:
            return target
    return Target(name="cpu")
