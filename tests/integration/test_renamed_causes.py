"""`expect` entries match a failure whose cause is a more exact kind of theirs."""

from support.project import HERE

GLIBC = 'raise ImportError("libc.so.6: version `GLIBC_2.99\' not found")'
HEADER = "print('ops.c:1:1: fatal error: ops.h: No such file or directory', flush=True)\n"
# Each script with its entry, its cause today, and whether the entry matches.
CASES = {
    "absent": ("import no_such_module", "unknown, match: No module named", "missing-package", True),
    "other_absent": ("import no_such_module", "unknown, match: yaml", "missing-package", False),
    "glibc": (GLIBC, "dependency-conflict", "platform-mismatch", True),
    "glibc_was_no_crash": (GLIBC, "crash", "platform-mismatch", False),
    "sigill": ("import os; os.kill(os.getpid(), 4)", "crash", "platform-mismatch", True),
    "aborts": (HEADER + "import os; os.abort()", "crash", "build-failure", False),
    "moved": (
        HEADER + "raise RuntimeError('Error building extension')",
        "unknown, match: ops.h",
        "build-failure",
        True,
    ),
    "oom_was_no_crash": (
        "import os; print('CUDA error: out of memory', flush=True); os.abort()",
        "crash",
        "gpu-oom",
        False,
    ),
}


def test_entries_match_by_the_old_name_and_by_no_other(project):
    project.scripts(**{name: case[0] for name, case in CASES.items()})
    project.write("test_a.py", "def test_load(): raise OSError('insufficient shared memory')")
    project.matrix(
        f"{HERE}cases:\n",
        *(f"#\n  {n}: {{run: {n}.py, expect: [{{cause: {c[1]}}}]}}\n" for n, c in CASES.items()),
        "#\n  suite: {pytest: test_a.py, expect: [{when: {test: test_load}, cause: host-oom}]}\n",
    )
    report = project.json("run", status=1)
    cells = {cell["case"]: cell for cell in report["cells"]}
    wanted = {name: case[2:] for name, case in CASES.items()} | {"suite": ("shared-memory", True)}
    assert {name: (cell["cause"], cell["expected"]) for name, cell in cells.items()} == wanted
    assert cells["absent"]["exception"] == "ModuleNotFoundError"
    assert "GLIBC_2.99" in cells["glibc"]["advice"]
    assert "--shm-size" in cells["suite"]["advice"]

    (suggested,) = cells["suite"]["notes"]
    assert "still matches as host-oom, but that failure is now called shared-memory" in suggested
    assert cells["other_absent"]["notes"] == []
