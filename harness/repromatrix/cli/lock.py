"""`lock`: resolve every variant into the lock file."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import typer

from repromatrix.cli.console import report_variants, showing_progress
from repromatrix.cli.options import DEFAULT_BACKEND, DEFAULT_MATRIX, BackendOption, MatrixOption
from repromatrix.environments.lock import disagreement
from repromatrix.environments.provider import ensure_locked, open_matrix, warn_of_sources
from repromatrix.environments.request import EnvironmentRequest, requests_of
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.run.sandbox import backend_for_cells


def command(
    file: MatrixOption = DEFAULT_MATRIX,
    upgrade: Annotated[
        bool, typer.Option("--upgrade", help="Ignore the locked versions, and resolve again.")
    ] = False,
    backend: BackendOption = DEFAULT_BACKEND,
) -> None:
    """Choose every variant's package versions, and write them to the lock file."""
    matrix, lock = open_matrix(file, upgrade=upgrade, for_any_host=True)
    plan = matrix.plan
    backend_for_cells(backend.value, matrix, plan.cells)
    requests = requests_of(plan, matrix.folder, set(plan.variants))
    unique = {request.key: request for request in requests.values()}

    def problem_with(request: EnvironmentRequest) -> Exception | None:
        stored = lock.contents.environments.get(request.key)
        afresh = upgrade or bool(stored and disagreement(request, stored))
        try:
            locked = ensure_locked(lock, request, progress, upgrade=afresh)
            if locked == stored and not afresh:  # a new lock has had its warnings
                warn_of_sources(request, locked, progress)
        except (HarnessError, UnavailableError) as error:
            if afresh or not stored or isinstance(error, UnavailableError):
                return error
            progress.say(f"{request.title} stays as it is locked, and was not checked: {error}")
        return None

    with showing_progress() as progress:
        # Not a `with`, which would wait for the resolver after Ctrl-C.
        found = ThreadPoolExecutor(3).map(problem_with, unique.values())
        by_key = dict(zip(unique, found, strict=True))
    # Entries that no host would ask for any more are dropped, unless an outage cut this short.
    outage = any(isinstance(problem, HarnessError) for problem in by_key.values())
    wanted = {*unique, *plan.releases}
    for key, request in requests.items():
        wanted |= request.keys_elsewhere(names_python=bool(plan.variants[key].python))
    lock.update(
        releases=plan.releases, keep_only=None if outage else wanted, bases={} if upgrade else None
    )

    problems = {key: by_key[request.key] for key, request in requests.items()}
    raise typer.Exit(report_variants(plan, problems, lock.path, "locked"))
