"""`run --locked`."""

import pytest


def write_matrix(project, stacks, targets=""):
    project.matrix(f"stacks: {{{stacks}}}\n", targets, "cases: {c: {run: c.py}}")


@pytest.fixture
def locked(project, index):
    """Its lock has lib 1.0. lib 9.0 does not exist, and so cannot be in it."""
    for version in ("1.0", "2.0"):
        index.add("lib", version)
    project.scripts(c="import lib")
    write_matrix(project, "s: {python: 3.11, packages: {lib: [1.0, 9.0]}}")
    project.cli("lock")
    return project


def refusal(project, *options):
    lock = project.folder / "matrix.lock"
    before = lock.read_bytes(), sorted(project.folder.glob("results/runs/*/*/*"))
    said = project.cli("run", *options, status=2).stderr
    assert "Run `repromatrix lock -f matrix.yaml`, and commit matrix.lock." in said
    assert (lock.read_bytes(), sorted(project.folder.glob("results/runs/*/*/*"))) == before
    return said


def test_only_a_variant_that_would_enter_the_lock_stops_the_run(locked):
    lock = (locked.folder / "matrix.lock").stat()
    assert [cell["status"] for cell in locked.run("--locked")] == ["pass", "unavailable"]

    write_matrix(locked, "s: {python: 3.11, packages: {lib: [1.0, 2.0, 9.0]}}")
    for options in (["--locked"], ["--resume"]):
        said = refusal(locked, *options)
        assert "lib 2.0, python 3.11: not locked" in said
        assert "lib 1.0, python 3.11:" not in said
        assert "lib 9.0, python 3.11:" not in said
    assert "lib 2.0, python 3.11: not locked" in refusal(locked, "--locked", "--offline")
    assert len(locked.run("--locked", "--where", "lib=1.0")) == 1
    assert (locked.folder / "matrix.lock").stat().st_mtime_ns == lock.st_mtime_ns


def test_other_ways_in_which_a_lock_falls_behind(locked, index):
    write_matrix(locked, "s: {python: 3.11, packages: {lib: 2.0}}", "targets: {t4: {gpu: T4}}\n")
    assert "lib 2.0, python 3.11: not locked" in refusal(locked, "--locked")
    index.status = 503  # an outage says nothing of the lock
    assert "would have to change" not in locked.cli("run", "--locked", status=3).stderr
    index.status = None

    write_matrix(locked, "s: {python: 3.11, packages: {lib: {every: release, in: '<2'}}}")
    assert "the releases of " in refusal(locked, "--locked")

    write_matrix(locked, "s: {python: 3.11, packages: {lib: 1.0}}")
    lock = locked.folder / "matrix.lock"
    lock.write_text(lock.read_text().replace('"lib", "version": "1.0"', '"lib", "version": "2.0"'))
    assert "it has lib 2.0, not " in refusal(locked, "--locked")

    lock.unlink()
    assert "lib 1.0, python 3.11: not locked" in locked.cli("run", "--locked", status=2).stderr
    assert not lock.exists()


def test_a_local_package_may_change_but_not_its_requirements(project, index):
    index.add("lib", "1.0")
    project.local_package("mine", "mine")
    project.scripts(c="import mine")
    write_matrix(project, "s: {python: 3.11, packages: {mine: ./mine}}")
    project.cli("lock")
    project.write("mine/mine.py", "edited = True")
    project.run("--locked")
    project.write("mine/needs.in", "lib\n")
    assert "the requirements of its local package have changed" in refusal(project, "--locked")
