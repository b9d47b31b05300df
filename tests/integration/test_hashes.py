"""The `--hash` options of requirements files, against an index on loopback."""

import hashlib
import json
import subprocess

from support.project import outcome

WRONG = f"--hash=sha256:{'0' * 64}"
WHEEL = "lib-1.0-py3-none-any.whl"


def listed(index, file, algorithm="sha256"):
    return f"--hash={algorithm}:{hashlib.new(algorithm, index.files[file]).hexdigest()}"


def stacks(project, **files):
    for name, text in files.items():
        project.write(f"{name}.txt", text)
    lines = [f"  {name}: {{python: 3.11, requirements: {name}.txt}}\n" for name in files]
    project.matrix("stacks:\n" + "".join(lines), "cases: {c: {run: c.py}}")
    project.scripts(c="import lib")


def test_a_file_that_is_not_listed_is_refused_wherever_its_line_is(project, index):
    index.add("lib", "1.0")
    index.add("app", "1.0", ["lib"])
    project.write("pins.in", f"# pins\nlib==1.0 \\\n    {WRONG}\n")
    stacks(
        project,
        included="-r pins.in",
        constrained="-c pins.in\napp",
        longer=f"lib==1.0 --hash sha512:{'0' * 128}",
        right=f"lib==1.0 {WRONG} {listed(index, WHEEL, 'sha512')}",
        marked=f"lib==1.0; python_version < '3' {WRONG}\nlib==1.0 {listed(index, WHEEL)}",
    )
    *errors, summary = project.cli("lock", status=3).stdout.splitlines()
    assert [error.split(": ")[3] for error in errors] == ["pins.in:2", "pins.in:2", "longer.txt:1"]
    assert f"{WHEEL} has {listed(index, WHEEL).removeprefix('--hash=')}" in errors[0]
    assert "2 of 5 variants locked" in summary


def test_a_hash_or_a_lock_that_is_edited_later_is_checked_again(project, index):
    index.add("lib", "1.0")
    right = listed(index, WHEEL)
    stacks(project, s=f"lib==1.0 {right}")
    assert outcome(project.run()[0]) == "pass"
    project.write("s.txt", f"lib==1.0 {WRONG}")
    assert "s.txt:1: no --hash there fits lib 1.0" in project.run(status=3)[0]["evidence"]

    project.write("s.txt", f"# on another line\nlib==1.0 {right}")
    lock = project.folder / "matrix.lock"
    lock.write_text(lock.read_text().replace(right[-64:], "1" * 64))
    assert "a hash that s.txt:2 does not list" in project.run(status=3)[0]["evidence"]


def test_the_listed_file_of_a_release_is_the_one_that_is_installed(project, index):
    index.add("lib", "1.0")
    index.add("lib", "1.0", built_with=["pip"])
    stacks(project, s=f"lib==1.0 {listed(index, 'lib-1.0.tar.gz')}")
    project.scripts(c="from lib import BUILT_WITH")
    assert outcome(project.run()[0]) == "pass"
    (entry,) = json.loads((project.folder / "matrix.lock").read_text())["environments"].values()
    assert list(entry["packages"][0]["files"]) == ["lib-1.0.tar.gz"]


def test_a_source_package_with_a_wrong_hash_is_never_run(project, index):
    project.local_package("lib", "lib")
    project.write("lib/backend.py", f"open('{project.folder}/mark', 'w')")
    packed = subprocess.check_output(["tar", "-cz", "lib"], cwd=project.folder)
    index.add_file("lib", "lib-1.0.tar.gz", packed)
    stacks(project, s=f"lib==1.0 {WRONG}")
    assert "s.txt:1: no --hash there fits lib 1.0" in project.cli("lock", status=3).stdout
    assert not (project.folder / "mark").exists()
