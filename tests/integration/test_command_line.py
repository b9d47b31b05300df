"""`--version`, `--verbose`, what `run` imports, and adding a backend in one place."""

import os
import re
import sys
from importlib import metadata

import pytest

from repromatrix.hardware.inventory import inventory
from support.project import HERE, with_settings

BACKEND = """
from repromatrix.backends.local import LocalBackend

class Marking(LocalBackend):
    name = "marking"

    def gpu_variables(self, uuids):
        return super().gpu_variables(uuids) | {"MARKED": "yes"}
"""
REGISTER = """
from repromatrix.backends import BACKENDS, BackendEntry
BACKENDS["marking"] = BackendEntry("marking:Marking")
from repromatrix.cli import main
main()
"""
LISTS_MODULES = """
import os, sys
from repromatrix.cli import main

def leave(status, leave=os._exit):
    print("\\nimported:", *sys.modules, file=sys.stderr, flush=True)
    leave(status)

os._exit = leave
main()
"""
SLOW = {"numpy", "pandas", "rattler", "requests", "docker", "ray", "rich", "repromatrix.tools"}


def test_version(project):
    assert project.cli("--version").stdout == f"repromatrix {metadata.version('repromatrix')}\n"


@pytest.mark.parametrize("arguments", [["-v", "run"], ["run", "--verbose"]])
def test_verbose_prints_each_command_with_its_time(project, index, arguments, throwaway_cache):
    index.add("lib", "1.0")
    project.matrix("stacks: {s: {packages: {lib: any}}}\ncases: {c: {run: [-c, import lib]}}")
    said = project.cli(*arguments).stderr
    started = dict(re.findall(r"(?m)^\d\d:\d\d:\d\d #(\d+) \$ (.*)", said))
    assert sorted(re.findall(r"#(\d+) ended after \d+\.\d\ds", said)) == sorted(started)
    for part in ("uv pip compile", "py-rattler solve", "bin/python -c 'import lib'"):
        assert any(part in command for command in started.values())
    project.matrix(HERE, "cases: {c: {run: [-V]}}")
    assert "$ " not in project.cli("run").stderr


def test_a_warm_run_imports_only_what_it_uses(project):
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-c, pass]}}")
    project.run("--backend", "local")
    project.command = [sys.executable, "-c", LISTS_MODULES]
    # The credentials of an index are searched for with NumPy.
    project.env |= {name: None for name in os.environ if re.search("(?i)index|proxy", name)}
    for options in ([], ["--changed"]):
        said = project.cli("run", "--backend", "local", "--json", *options).stderr
        imported = set(said.partition("\nimported:")[2].split())
        assert "repromatrix.run.worker" in imported
        assert not imported & SLOW
        assert "pynvml" not in imported or inventory().driver


def test_many_cells_share_the_bytecode_of_our_own_code(project):
    project.scripts(c="import os, sitecustomize; assert os.path.exists(sitecustomize.__cached__)")
    project.command = with_settings(run__scheduler__WORTH_COMPILING=1)
    project.matrix(HERE, "cases: {c: {run: c.py}}")
    assert project.run()[0]["status"] == "pass"


def test_a_backend_needs_only_its_class_and_its_row(project):
    project.scripts(marking=BACKEND, case="import os; assert os.environ['MARKED'] == 'yes'")
    project.command = [sys.executable, "-c", REGISTER]
    project.matrix("stacks: {s: {}}\ncases: {c: {run: case.py}}")
    (cell,) = project.run("--backend", "marking")
    assert (cell["status"], cell["observed"]["backend"]) == ("pass", "marking")
