"""The matrix folder and its local packages as one archive, for a host that shares no files."""

import contextlib
import os
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from repromatrix.backends.reaper import reaping
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import UsageError
from repromatrix.matrix.load import Matrix
from repromatrix.runner.snapshot import survey
from repromatrix.runner.spec import harness_files, resolve_mounts

LIMIT = 1 << 30


def pack(
    matrix: Matrix, requests: Iterable[EnvironmentRequest], results: Path, archive: Path
) -> None:
    """Files keep their whole paths, so that `../package` leads to the same on the other side."""
    folder, cases = matrix.folder, matrix.plan.cases.values()
    mounts = {Path(mount.path) for case in cases for mount in resolve_mounts(case, folder)}
    named = [word.partition("::")[0] for case in cases for word in case.command]
    for request in requests:
        named += [*(source.location for source in request.sources), *request.find_links]
    outside = {Path(os.path.normpath(folder / name)) for name in named if name.startswith("..")}
    hidden, size = harness_files(results) | mounts | {archive.parent}, 0
    with tarfile.open(archive, mode="w", dereference=True) as tar:
        for path in dict.fromkeys(p for root in (folder, *outside) for p in _files(root, hidden)):
            if (size := size + path.stat().st_size) > LIMIT:
                raise UsageError(
                    f"{folder}: over {LIMIT >> 30} GiB to send to each node, at {path.name}. "
                    "Put large data on the nodes, and name it in 'mounts'."
                )
            tar.add(path, path.relative_to(path.anchor).as_posix(), recursive=False)


def _files(root: Path, hidden: set[Path]) -> Iterator[Path]:
    if root.exists():
        yield root
    layout = survey(root, hidden)
    yield from (root / name for name in (*layout.folders, *layout.copies))
    for path in (root / name for name in (*layout.links, *layout.symlinks)):
        if not root.resolve().is_relative_to(path.resolve()):  # a link to above itself never ends
            yield from _files(path, hidden | {root})


class NodeFiles:
    """Receives the archive on a node, and keeps its files there for as long as it lives."""

    def __init__(self) -> None:
        # Never closed: the reaper removes its folder when Ray ends this process, however it does.
        self._held = contextlib.ExitStack()
        self._scratch = self._held.enter_context(reaping()).scratch

    def add(self, part: bytes) -> None:
        with (self._scratch / "archive").open("ab") as file:
            file.write(part)

    def unpack(self) -> Path:
        """Return the folder that stands for the scheduler's `/`."""
        with tarfile.open(self._scratch / "archive") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(self._scratch / "files")
        (self._scratch / "archive").unlink()
        return self._scratch / "files"
