"""Locks between processes. The kernel releases each one when its process ends."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Iterator
from pathlib import Path

from repromatrix.disk.files import cache_dir
from repromatrix.errors import HarnessError, UsageError

DEADLINE = 7200  # seconds, which is enough for another run to finish a build


def has_locks() -> bool:
    return importlib.util.find_spec("fcntl") is not None


@contextlib.contextmanager
def try_lock(path: Path, *, shared: bool = False, seconds: float = 0) -> Iterator[bool]:
    """Lock an existing file or folder for the block, and yield whether that worked in time."""
    if not has_locks():
        raise UsageError("This command needs Linux. Use a Linux host, a container or WSL.")
    import fcntl  # here, so that the commands that only read also work on Windows

    # NFS gives an exclusive lock only on a file that is open for writing.
    writable = path.is_file() and os.access(path, os.W_OK)
    descriptor = os.open(path, os.O_RDWR if writable else os.O_RDONLY)
    give_up, taken = time.monotonic() + seconds, False
    try:
        while not taken:
            try:
                fcntl.flock(
                    descriptor, fcntl.LOCK_NB | (fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
                )
            except BlockingIOError:
                if time.monotonic() >= give_up:
                    break
                time.sleep(0.05)
                continue
            except OSError:
                if not path.is_dir():  # some network file systems have no locks on folders
                    raise
            taken = True
        yield taken
    finally:
        os.close(descriptor)


def has_lock_file(name: str) -> bool:
    """Whether this lock was ever taken."""
    return (cache_dir() / "locks" / name).exists()


def lock_path(name: str) -> Path:
    """Return the file in the cache that stands for `name`, and create it if it is missing."""
    path = cache_dir() / "locks" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    return path


@contextlib.contextmanager
def wait_for_lock(name: str, *, shared: bool = False) -> Iterator[None]:
    with try_lock(lock_path(name), shared=shared, seconds=DEADLINE) as taken:
        if not taken:
            raise HarnessError(f"Another process has held {lock_path(name)} for {DEADLINE} s.")
        yield
