"""Keeping the kernels that the driver compiles from PTX, which for a framework takes minutes.

A cell gets a private copy of the cache, and can only add to it afterwards. So none can change or
remove what another relies on, and what it adds reaches only cells that run the very same code.
"""

import contextlib
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from repromatrix.disk.files import digest, own_dir, remove_tree, writing_durably
from repromatrix.environments.cache import FROM_PTX
from repromatrix.run.spec import CellSpec

IN_SCRATCH = "ptx"
_LONGEST_COMPILATION = 3600


def restore(spec: CellSpec, scratch: Path) -> None:
    try:
        shutil.copytree(_kept(spec), scratch / IN_SCRATCH)
    except OSError:  # there is none yet, or no room for all of it
        remove_tree(scratch / IN_SCRATCH)
        (scratch / IN_SCRATCH).mkdir()


def keep(spec: CellSpec, scratch: Path) -> None:
    with contextlib.suppress(OSError):  # the next cell can compile them again
        for file in _files(scratch):
            kept = _kept(spec) / file.relative_to(scratch / IN_SCRATCH)
            if not kept.exists():
                with file.open("rb") as source, writing_durably(kept) as target:
                    shutil.copyfileobj(source, target)


def seconds_compiling(scratch: Path, running_for: float) -> float:
    """Return how long after the cell's start the driver last wrote a kernel."""
    started = last = time.time() - running_for
    with contextlib.suppress(OSError):
        for file in _files(scratch):
            last = max(last, file.stat().st_mtime)
    return min(last - started, _LONGEST_COMPILATION)


def _kept(spec: CellSpec) -> Path:
    """Kernels are code, and tomorrow the same folder may hold a stranger's branch.

    The driver itself tells cards and its own versions apart.
    """
    code = [str(spec.files.folder), spec.files.version, spec.case.command, spec.variant.env]
    return own_dir() / FROM_PTX / digest([code, spec.environment_key, spec.backend])


def _files(scratch: Path) -> Iterator[Path]:
    for path in (scratch / IN_SCRATCH).rglob("*"):
        if path.is_file() and path.resolve() == path:  # a link may lead to the host's files
            yield path
