"""Letting cells read the linked files where they are, and keeping them from changing any."""

import os
import secrets
import shutil
import stat
import threading
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

import psutil

from repromatrix.backends.base import Backend
from repromatrix.errors import HarnessError
from repromatrix.run.snapshot import FileSnapshot
from repromatrix.util.progress import Progress
from repromatrix.util.text import list_some
from repromatrix.util.units import format_size

MOST_MOUNTS = 32  # each takes time to make, and the kernel allows only so many
_SLOW_TO_COPY = 1 << 30
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def shared_paths(files: FileSnapshot, mounted: Collection[str]) -> tuple[list[str], list[str]]:
    """Return what a cell needs to read through its links, and what in that it must not see.

    `mounted` has the paths of the case's own mounts.
    """
    folder = str(files.stand_in or files.folder)
    if files.stand_in:
        return [folder], []
    if len(files.layout.links) <= MOST_MOUNTS:
        return [f"{folder}/{name}" for name in files.layout.links], []
    hidden = [path for path in _left_out(files) if path not in mounted]
    # Making a folder read-only does not reach the file systems that are mounted in it.
    below = []
    for partition in psutil.disk_partitions(all=True):
        point = Path(partition.mountpoint)
        if files.folder in point.parents and not any(map(point.is_relative_to, hidden)):
            below.append(str(point))
    return [folder, *below], hidden


def _left_out(files: FileSnapshot) -> Iterator[str]:
    """Yield all in the folder that the snapshot lacks, also what has appeared since."""
    layout = files.layout
    given = {*layout.folders, *layout.copies, *layout.links}
    for folder in ("", *layout.folders):
        if not (files.folder / folder).is_dir():
            continue
        for entry in os.scandir(files.folder / folder):
            # A link leads only to what the cell can see anyway.
            if os.path.join(folder, entry.name) not in given and not entry.is_symlink():
                yield entry.path


class StandIns:
    """Makes one read-only copy of the linked files, where a backend cannot protect the user's."""

    def __init__(self, scratch: Path, progress: Progress) -> None:
        self._scratch, self._progress, self._guard = scratch, progress, threading.Lock()
        self._made: dict[tuple[str, ...], Path] = {}

    def protected(self, files: FileSnapshot, backend: Backend) -> FileSnapshot:
        linked = files.linked(backend.sees_host)
        if not linked or backend.can_protect():
            return files
        key = (str(files.folder), *linked)
        with self._guard:
            if key not in self._made:
                self._made[key] = self._copy(files, linked)
        return replace(files, stand_in=self._made[key])

    def _copy(self, files: FileSnapshot, linked: list[str]) -> Path:
        size = files.size_of(linked)
        why = f"This host cannot make {list_some(linked)} read-only for a cell"
        advice = "Name the data in 'mounts', or use Docker."
        if size > shutil.disk_usage(self._scratch).free / 2:
            raise HarnessError(f"{why}, and a copy of {format_size(size)} does not fit. {advice}")
        if size > _SLOW_TO_COPY:
            self._progress.say(f"{why}, so {format_size(size)} are copied first. {advice}")
        copy = self._scratch / f"files-{secrets.token_hex(4)}"
        files.populate(copy, [], linked)
        for path in (copy, *copy.rglob("*")):
            if not path.is_symlink():
                path.chmod(path.stat().st_mode & ~_WRITABLE)
        return copy
