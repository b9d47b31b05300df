"""The cache: which environments are in use, and which downloads none of them needs.

Using an entry takes a shared file lock, and removing it an exclusive one. A crash frees both.
The cache may be a folder that holds the user's files too. So nothing is removed from it but what
is in `own_dir()`, and the environments for which `is_ours` holds.
"""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from repromatrix.disk.filelock import has_lock_file, lock_path, try_lock, wait_for_lock
from repromatrix.disk.files import cache_dir, own_dir, remove_tree
from repromatrix.errors import HarnessError

COMPLETE = ".complete"  # its modification time is that of the last use
DOWNLOADS = "downloads"  # used by every build, since uv and rattler link files out of their caches
# The folders of downloads, in `own_dir()`.
FROM_BUNDLES, FROM_CONDA, FROM_INDEXES = "bundled", "conda", "uv"


def in_use(name: str) -> contextlib.AbstractContextManager[None]:
    """Keep an environment, or the downloads, from being removed until the block ends."""
    return wait_for_lock(f"{name}.use", shared=True)


def if_unused(name: str, seconds: float = 0) -> contextlib.AbstractContextManager[bool]:
    """Yield whether nobody uses it. If so, nobody can start to until the block ends."""
    return try_lock(lock_path(f"{name}.use"), seconds=seconds)


def building(prefix: Path) -> contextlib.AbstractContextManager[None]:
    """Take the lock for building there. Its file stays, as the proof that the folder is ours."""
    if os.path.lexists(prefix) and not is_ours(prefix):
        raise HarnessError(
            f"An environment must be built at {prefix}, where there is something that repromatrix "
            "has no record of making. Move it away, or set REPROMATRIX_CACHE to another folder."
        )
    return wait_for_lock(f"{prefix.name}.lock")


def is_ours(prefix: Path) -> bool:
    """Whether a build of ours made this folder. Its name or its contents would not prove that."""
    if not re.fullmatch(r"[0-9a-f]{16}", prefix.name) or prefix.is_symlink():
        return False
    return prefix.is_dir() and has_lock_file(f"{prefix.name}.lock")


def prefixes() -> list[Path]:
    """List our environments: half-built ones first, then the least recently used."""
    return sorted(filter(is_ours, cache_dir().glob("envs/*")), key=last_used)


def last_used(prefix: Path) -> float:
    try:
        return (prefix / COMPLETE).stat().st_mtime
    except OSError:
        return 0


def remove_prefix(prefix: Path) -> None:
    """Remove the `.complete` marker first, so a half-removed environment is never used."""
    if not is_ours(prefix):
        return
    with contextlib.suppress(OSError):
        prefix.chmod(0o755)
        (prefix / COMPLETE).unlink()
    remove_tree(prefix)


def remove_half_built() -> bool:
    """Remove what killed builds left. False if a build is still going on."""
    is_building = False
    for prefix in (prefix for prefix in prefixes() if not last_used(prefix)):
        with if_unused(prefix.name) as unused:
            is_building |= not unused
            if unused and not last_used(prefix):
                remove_prefix(prefix)
    return not is_building


def file_stats(root: Path | str) -> Iterator[os.stat_result]:
    try:
        with os.scandir(root) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    yield from file_stats(entry.path)
                else:
                    yield entry.stat(follow_symlinks=False)
    except OSError:
        return  # removed meanwhile


def unneeded_downloads(without: Collection[Path] = ()) -> list[Path]:
    """List the downloads that no environment uses, ignoring those in `without`."""
    records = cache_dir().glob("envs/*/conda-meta/*.json")
    installed = {record.stem for record in records if record.parent.parent not in without}
    unneeded = list(own_dir().glob(f"{FROM_BUNDLES}/*"))
    for package in own_dir().glob(f"{FROM_CONDA}/*"):
        if package.is_dir() and package.name not in installed:
            unneeded.append(package)
    going = Counter(stat.st_ino for prefix in without for stat in file_stats(prefix))
    for wheel in own_dir().glob(f"{FROM_INDEXES}/archive-v*/*"):
        if all(stat.st_nlink - going[stat.st_ino] <= 1 for stat in file_stats(wheel)):
            unneeded.append(wheel)
    return unneeded


def bytes_freed(folders: Iterable[Path]) -> int:
    """Count the space that removal frees. A file counts only if all its hard links go."""
    links: Counter[tuple[int, int, int]] = Counter(
        (stat.st_ino, stat.st_nlink, stat.st_blocks) for f in folders for stat in file_stats(f)
    )
    return sum(blocks * 512 for (_, every, blocks), ours in links.items() if ours >= every)
