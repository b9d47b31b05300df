"""A container's CPU quota and memory limit, in both versions of cgroups."""

import os

import pytest

from repromatrix.hardware import limits
from repromatrix.run.worker import start_worker
from repromatrix.util.progress import Progress

GIB = 1 << 30
V1 = "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/\n"
PERIOD = {"cpu/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("own", "files", "jobs"),
    [
        ("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, 64),
        ("0::/\n", {"cpu.max": "768000 100000"}, 7),
        ("0::/\n", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step\n", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 1"}, 2),
        ("0::/job\n", {"job/memory.max": 3 * GIB, "other/memory.max": GIB}, 3),
        ("0::/\n", {"memory.max": GIB // 2}, 1),
        (V1, PERIOD | {"cpu/cpu.cfs_quota_us": -1, "memory/memory.limit_in_bytes": 1 << 62}, 64),
        (V1, PERIOD | {"cpu/cpu.cfs_quota_us": 400000}, 4),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": 5 * GIB}, 5),
        (None, {}, 64),
    ],
)
def test_cells_at_once(tmp_path, monkeypatch, own, files, jobs):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if own:
        (tmp_path / "own").write_text(own)
    monkeypatch.setattr(limits, "OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(limits, "GROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 512, "SC_PAGE_SIZE": GIB}.get)
    with start_worker(Progress(), None) as worker:
        assert worker.jobs == jobs
