"""`run --locked`: finding out, before any cell runs, whether the lock would have to change."""

import shlex
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from repromatrix.environments import sources
from repromatrix.environments.lock import LockFile, disagreement
from repromatrix.environments.provider import ensure_locked
from repromatrix.environments.request import EnvironmentRequest, requests_of
from repromatrix.errors import FrozenLockError, HarnessError, UnavailableError, UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.model import RunOptions
from repromatrix.packages import offline
from repromatrix.run.resume import Assignment
from repromatrix.util.progress import Progress
from repromatrix.util.text import first_few


def freeze_lock(
    matrix: Matrix, lock: LockFile, assignments: Sequence[Assignment], progress: Progress
) -> None:
    """Keep the lock from being written, and raise unless it serves all of these cells as it is."""
    lock.is_frozen = True
    changes: list[str] = []
    for axis in sorted(matrix.plan.releases.keys() - lock.contents.releases.keys()):
        changes.append(f"the releases of {axis}: not locked")
    pool = ThreadPoolExecutor(3)  # not a `with`, which would wait for the resolver after Ctrl-C
    for assignment in assignments:
        sources.backend_name = assignment.options.backend
        variants = {cell.variant for cell in assignment.cells}
        requests = requests_of(matrix.plan, matrix.folder, variants).values()
        unique = {request.key: request for request in requests}.values()
        reasons = pool.map(partial(_reason_to_change, lock, progress, assignment.options), unique)
        for request, reason in zip(unique, reasons, strict=True):
            if reason:
                changes.append(f"{request.title}: {reason}")
    if changes:
        listed = "\n  ".join(first_few(changes, 30))
        raise UsageError(
            f"--locked: {lock.path} would have to change, so nothing was run.\n  {listed}\n"
            f"Run `repromatrix lock -f {shlex.quote(str(matrix.path))}`, and commit {lock.path}."
        )


def _reason_to_change(
    lock: LockFile, progress: Progress, options: RunOptions, request: EnvironmentRequest
) -> str | None:
    stored = lock.contents.environments.get(request.key)
    if stored and (problem := disagreement(request, stored)):
        return problem
    if stored and options.images:  # whose tags cover the local packages
        return None
    if not (lock.path.exists() or offline.bundle):
        return "not locked"
    try:
        # No lock holds a variant that cannot be installed, so only resolving tells the two apart.
        ensure_locked(lock, request, progress)
        return None
    except UnavailableError:
        return None
    except FrozenLockError:
        pass
    except HarnessError:
        if stored or not offline.enabled:
            raise
    if stored:
        return "the requirements of its local package have changed"
    if request.keys_elsewhere(names_python=False) & lock.contents.environments.keys():
        return (
            f"locked for another Python or CPU, and not for {request.python} on {request.machine}"
        )
    return "not locked"
