"""The cores and memory that this process may use, which in a container are not the host's."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

OWN_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CELL_MEMORY = 1 << 30  # what a CPU cell is taken to need


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    limits = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    for quota, period in limits:
        cores = min(cores, max(quota // period, 1))
    return cores


def usable_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
        for (limit,) in _limits("memory", name):
            memory = min(memory, limit)
    return memory


def cells_that_fit() -> int:
    return max(usable_memory() // _CELL_MEMORY, 1)


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """Yield the numbers in these files for each cgroup that has set them."""
    for folder in _groups(controller):
        with contextlib.suppress(OSError):
            words = " ".join((folder / name).read_text() for name in files).split()
            if words and all(map(str.isdigit, words)):  # no limit is "max", or -1
                yield list(map(int, words))


def _groups(controller: str) -> Iterator[Path]:
    """Yield our cgroup and all above it. A container may have its own mounted as the top one."""
    with contextlib.suppress(OSError):
        for line in OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for name in (group, *group.parents):
                if not controllers:  # version 2
                    yield GROUPS / name
                elif controller in controllers.split(","):
                    yield GROUPS / controller / name
