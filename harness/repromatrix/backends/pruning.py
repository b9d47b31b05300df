"""Removing environments that nobody uses, with their downloads."""

import contextlib
import os
import shutil
import threading
from pathlib import Path

from repromatrix.disk.files import cache_dir, own_dir, remove_tree
from repromatrix.environments import cache
from repromatrix.errors import HarnessError

RESERVE = 15 << 30  # for three builds at once, of which a CUDA one takes up to 6 GB
SHARE = 0.1  # of a small disk
_BUILD_ENDS_IN = 600
_evicting = threading.Lock()


def is_short_of_space() -> bool:
    """Whether the cache's disk is below the reserve. Environments take room on no other."""
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(cache_dir())
        return disk.free < min(RESERVE, disk.total * SHARE)
    return False


def make_room(backend: object = None) -> None:
    """Evict the environments unused for longest, until there is room or none is left."""
    with _evicting:
        if not is_short_of_space():
            return
        for prefix in cache.prefixes():
            if remove_environment(prefix):
                with contextlib.suppress(HarnessError):  # the build may fit all the same
                    remove_downloads(_BUILD_ENDS_IN)
                if not is_short_of_space():
                    return


def remove_environment(prefix: Path) -> bool:
    """Return False, and remove nothing, if it is in use."""
    with cache.if_unused(prefix.name) as unused:
        if unused:
            cache.remove_prefix(prefix)
        return unused


def remove_downloads(wait_seconds: float = 0) -> None:
    """Remove those that no environment needs, unless a build is still going on after the wait."""
    with cache.if_unused(cache.DOWNLOADS, wait_seconds) as unused:
        if not unused:
            return
        wheels = []
        for package in cache.unneeded_downloads():
            if package.is_relative_to(own_dir() / cache.FROM_INDEXES):
                wheels.append(package)
            else:
                # Renamed first, since half a package would pass for a whole one.
                remove_tree(package.rename(package.with_name(f".{os.getpid()}-removed")))
        if wheels:
            from repromatrix.environments.uv import remove_from_cache  # slow to import

            remove_from_cache(wheels)
