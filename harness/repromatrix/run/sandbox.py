"""Keeping a stranger's code off this host, unless the user asks for `--backend local`."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path

from repromatrix.backends import AUTO
from repromatrix.backends.reaper import reaping
from repromatrix.backends.registry import Backends
from repromatrix.environments import sources
from repromatrix.errors import HarnessError, UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.scripts import is_from_a_report
from repromatrix.model import Cell, Variant

_OR_TRUST_IT = "or, once you have read it and trust its packages, add --backend local."


def backend_for_cells(
    asked: str, matrix: Matrix, cells: Sequence[Cell], *, has_base: bool = True
) -> str:
    """Return the backend to use in place of `asked`.

    Call it before anything is locked, since resolving a package may already run its code.
    A run that pulls its images has no base image with which to try the engine.
    """
    why = {}  # by case: the reason to distrust it
    for name in dict.fromkeys(cell.case for cell in cells):
        if script := _reported_script(matrix.plan.cases[name].command, matrix.folder):
            why[name] = f"{script} is from a bug report"
        elif matrix.is_untrusted:
            why[name] = f"{matrix.path} is untrusted"
    if not why:
        return asked
    variants = [matrix.plan.variants[cell.variant] for cell in cells if cell.case in why]
    return _contained(asked, next(iter(why.values())), variants, has_base)


def backend_for_script(asked: str, script: Path) -> str:
    if is_from_a_report(script):
        return _contained(asked, f"{script} is from a bug report", [])
    return asked


def _reported_script(command: Sequence[str], folder: Path) -> str | None:
    for argument in command:
        # It may be a path, a test's id, a module, or a word of a shell's command.
        for word in argument.partition("::")[0].split():
            for name in (argument, word, f"{word}.py"):
                if is_from_a_report(folder / os.path.expanduser(name)):
                    return name
    return None


def _contained(asked: str, why: str, variants: Collection[Variant], has_base: bool = True) -> str:
    if asked == "local":
        return asked
    for variant in variants:
        if variant.interpreter and not variant.image:
            raise UsageError(
                f"{why}, and the stack {variant.stack} would run it on this host. Give that stack "
                f"a 'python' in place of its 'interpreter', {_OR_TRUST_IT}"
            )
    # Never `auto`, which a node of a cluster would settle for itself.
    backend = "docker" if asked == AUTO else asked
    with reaping() as reaper:
        try:
            if has_base:
                Backends(reaper)[backend].require_ready()
        except HarnessError as error:
            problem = str(error)
        else:
            sources.backend_name = backend  # its source packages are a stranger's code too
            return backend
    raise UsageError(
        f"{why}, so it runs only in a container, and none can start: {problem}\n"
        f"Start Docker (`repromatrix doctor` says how), {_OR_TRUST_IT}"
    )
