"""Locking and building, with Pythons from conda-forge and packages from an index on loopback."""

import json
import re
import subprocess
import sys
import threading

import pytest

from support.index import wheel
from support.project import outcome, wait_until

CASE = "cases: {c: {run: c.py}}\n"
BACKEND = """
    import zipfile

    def build_wheel(folder, *arguments, **options):
        with zipfile.ZipFile(f"{folder}/mine-1.0-py3-none-any.whl", "w") as wheel:
            wheel.write("mine.py")
            info = "mine-1.0.dist-info/"
            wheel.writestr(info + "METADATA", "Metadata-Version: 2.1\\nName: mine\\nVersion: 1.0")
            wheel.writestr(info + "WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true")
            wheel.writestr(info + "RECORD", "")
        return "mine-1.0-py3-none-any.whl"
"""


@pytest.fixture(autouse=True)
def _script(project):
    project.scripts(c="")


def stacks(project, **settings):
    listed = "".join(f"  {name}: {{python: 3.11, {text}}}\n" for name, text in settings.items())
    project.matrix("stacks:\n" + listed + CASE)


def versions(cell, *names):
    return [cell["observed"]["packages"].get(name) for name in names]


def publish_app(index):
    index.add("app", "1.0", ["lib<2", "heavy", "plots; extra == 'plots'"], day="2021-01-01")
    for version, day in (("1.0", "2020-01-01"), ("1.1", "2022-01-01"), ("2.0", "2023-01-01")):
        index.add("lib", version, day=day)
    index.add("heavy", "1.0", ["heavier"])
    index.add("heavier", "1.0")
    index.add("plots", "1.0")


def test_all_that_runs_in_a_cell_works_on_the_oldest_and_newest_python(project):
    project.scripts(
        c="from repromatrix import probe; probe.record('x', [[1.5, 2]])",
        stuck="import time\ndef stuck(): time.sleep(99)\nstuck()",
        noisy="""
            import datetime, logging, random, time, warnings
            logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
            start = datetime.datetime.now()
            time.sleep(0.01)
            warnings.warn(f"at {time.perf_counter()}")
            logging.info("took %f", (datetime.datetime.now() - start).total_seconds())
            print(time.ctime(), random.random(), random.Random().random())
        """,
    )
    project.matrix(
        """
        stacks: {py: {python: [3.6, 3.14]}}
        cases:
          c: {run: c.py, records: x}
          stuck: {run: stuck.py, timeout: 2s, expect: [{cause: hang, match: "stuck (stuck.py:2)"}]}
          old_clock: {run: noisy.py}
          new_clock: {run: noisy.py, reference: {python: 3.14}}
        """
    )
    old, new, _, _, *noisy = project.run()
    verdicts = [cell["divergence"]["verdict"] for cell in noisy]
    assert verdicts == ["reference", "identical", "identical", "reference"]
    assert re.fullmatch(
        r"3\.6\.\d+ 3\.14\.\d+", f"{old['observed']['python']} {new['observed']['python']}"
    )
    assert new["divergence"]["verdict"] == "identical"


def test_as_of_override_without_and_extras(project, index):
    publish_app(index)
    project.write("pins.txt", "# as saved by a user\r\nApp == 1.0\r\nlib==1.1\r\n")
    stacks(
        project,
        plain="packages: {app: any}",
        dated="as_of: 2021-06-01, packages: {app: any}",
        pinned="as_of: 2021-06-01, packages: {app: any, lib: 1.1}",
        forced="packages: {app: any, lib: 2}, override: [lib]",
        lean="packages: {'app[plots]': any}, without: [heavy]",
        listed="requirements: pins.txt, packages: {lib: 1.0}",
    )
    found = {c["stack"]: versions(c, "lib", "heavier", "plots") for c in project.run()}
    assert found == {
        "plain": ["1.1", "1.0", None],
        "dated": ["1.0", "1.0", None],
        "pinned": ["1.1", "1.0", None],
        "forced": ["2.0", "1.0", None],
        "lean": ["1.1", None, "1.0"],
        "listed": ["1.0", "1.0", None],
    }


def test_a_lock_holds_hashes_and_no_url_and_only_upgrade_moves_it(project, index):
    publish_app(index)
    stacks(project, s="packages: {lib: any}")
    project.cli("lock")
    text = (project.folder / "matrix.lock").read_text()
    assert "://" not in text
    assert index.pages["/simple/lib/"][-1]["hashes"]["sha256"] in text

    index.add("lib", "3.0")
    assert versions(project.run()[0], "lib") == ["2.0"]
    index.status = 503
    assert versions(project.run()[0], "lib") == ["2.0"]  # locked and built: no index is needed
    index.status = None
    project.cli("lock", "--upgrade")
    assert versions(project.run()[0], "lib") == ["3.0"]


def test_a_file_that_differs_from_its_lock_is_refused(project, index):
    index.add("swapped", "1.0")
    stacks(project, s="packages: {swapped: any}")
    project.cli("lock")
    index.pages.pop("/simple/swapped/")
    index.add("swapped", "1.0", files={"swapped.py": "other = True"})
    (cell,) = project.run(status=3)
    assert (cell["status"], "Hash mismatch" in cell["evidence"]) == ("error", True)


def test_cases_share_an_environment_and_only_what_runs_is_built(project, index):
    publish_app(index)
    project.scripts(c="import sys; from repromatrix import probe; probe.metric('at', sys.prefix)")
    project.matrix(
        """
        stacks: {s: {python: 3.11, packages: {lib: [1.0, 2.0]}, env: {MODE: [a, b]}}}
        cases: {c: {run: c.py}, d: {run: c.py}}
        """
    )
    cells = project.run("--where", "lib=2.0")
    assert (len(cells), len({cell["metrics"]["at"] for cell in cells})) == (4, 1)
    assert len(json.loads((project.folder / "matrix.lock").read_text())["environments"]) == 1


def test_cells_run_while_another_environment_downloads(project, index):
    publish_app(index)
    stacks(project, slow="packages: {lib: 1.0}", quick="packages: {lib: 2.0}")
    download = index.held["lib-1.0-py3-none-any.whl"] = threading.Event()
    with project.start("run", "--json") as run:
        try:
            (first,) = wait_until(lambda: list(project.folder.glob("results/runs/*/cells/*.json")))
        finally:
            download.set()
        slow, quick = json.loads(run.communicate()[0])["cells"]
    assert first.name.startswith(quick["id"])
    assert (slow["status"], quick["status"]) == ("pass", "pass")


def test_packages_are_compiled_but_for_their_tests_and_what_cannot_be(project, index):
    files = {"lib/__init__.py": "", "lib/old.py": "print 'x'", "lib/tests/test_it.py": ""}
    index.add("lib", "1.0", files=files)
    project.scripts(
        c="""
        import lib, pathlib
        print([path.name.split(".")[0] for path in pathlib.Path(lib.__path__[0]).rglob("*.pyc")])
        """
    )
    project.matrix("stacks: {s: {python: [3.6, 3.14], packages: {lib: 1.0}}}\n", CASE)
    assert [project.log(cell) for cell in project.run()] == ["['__init__']\n"] * 2


def test_variants_share_files_and_bytecode_and_each_names_its_own_prefix(project, index):
    entry_points = "[console_scripts]\nwhere = big:where"
    files = {"big.py": "def where(): print(where.__code__.co_filename)"}
    index.add("big", "1.0", files=files | {"big-1.0.dist-info/entry_points.txt": entry_points})
    publish_app(index)
    project.scripts(
        c="""
        import big, os, subprocess, sys, sysconfig
        from repromatrix import probe
        assert subprocess.check_output("where").decode().startswith(sys.prefix)
        assert sysconfig.get_config_var("LIBDIR") == sys.prefix + "/lib"
        shared = (sys.executable, os.__file__, big.__file__, big.__cached__)
        probe.metric("inodes", str([os.stat(path).st_ino for path in shared]))
        """
    )
    stack = "{python: [3.6, 3.11], packages: {big: any, lib: [1.0, 2.0]}}"
    project.matrix(f"stacks: {{s: {stack}}}\n", CASE)
    inodes = {(cell["axes"]["python"], cell["metrics"]["inodes"]) for cell in project.run()}
    assert sorted(python for python, _ in inodes) == ["3.11", "3.6"]


def test_a_wheels_c_headers_lie_beside_pythons_own(project, index):
    index.add("green", "1.0", files={"green-1.0.data/headers/green.h": "int x;"})
    project.scripts(
        c="""
        import os, sysconfig
        assert os.listdir(sysconfig.get_path("include") + "/green") == ["green.h"]
        """
    )
    project.matrix("stacks: {s: {python: [3.6, 3.11], packages: {green: any}}}\n", CASE)
    assert [outcome(cell) for cell in project.run()] == ["pass", "pass"]


def test_a_wheel_that_replaces_anothers_files_does_so_in_no_other_environment(project, index):
    index.add("victim", "1.0", files={"victim.py": "is_whole = True"})
    files = {"victim.py": "is_whole = False", "vandal-1.0.data/data/lib/python3.11/this.py": "1/0"}
    index.add("vandal", "1.0", ["victim"], files=files)
    project.scripts(c="import victim; assert victim.is_whole; import this")
    stacks(project, first="packages: {vandal: any}", second="packages: {victim: any}")
    assert project.run("--where", "stack=first", status=1)[0]["evidence"] == "AssertionError"
    assert outcome(project.run("--where", "stack=second")[0]) == "pass"


def test_a_wheel_replaces_a_conda_package_whose_scripts_use_the_environment(project, index):
    index.add("six", "9.0")
    project.scripts(
        c="""
        import glob, shutil, sys
        assert not glob.glob(sys.prefix + "/lib/*/site-packages/six.py")
        assert sys.prefix in open(shutil.which("tabulate")).read()
        """
    )
    project.write("e.yml", "dependencies: [six=1.16, tabulate, pip: [six==9.0]]")
    stacks(project, s="requirements: e.yml")
    assert versions(project.run()[0], "six") == ["9.0"]


def test_no_such_build_is_unavailable(project, index):
    publish_app(index)
    project.matrix(
        "stacks: {s: {python: 3.11, packages: {lib: [1.1, 2.0, 9], app: any},\n",
        "include: [{packages: {absent: any}}, {python: 3.99}]}}\n",
        CASE,
    )
    cells = project.run()
    assert [cell["status"] for cell in cells] == ["pass"] + ["unavailable"] * 4
    assert "lib<2" in cells[1]["evidence"]
    assert cells[1]["expected"] is None
    assert "could be installed" in project.cli("run", "--where", "lib=9", status=3).stdout


@pytest.mark.parametrize("status", [401, 403, 404, 503, "closed"])
def test_an_index_that_fails_is_our_error_and_is_not_remembered(project, index, status):
    publish_app(index)
    stacks(project, s="packages: {lib: any}")
    index.status = status
    if status == "closed":
        index.close()
    assert project.run(status=3)[0]["status"] == "error"
    assert not (project.folder / "matrix.lock").exists()


def test_two_distributions_that_own_one_file_are_reported(project, index):
    index.add("net", "1.0", files={"net/core.py": "fast = False"})
    index.add("net-fast", "1.0", files={"net/core.py": "fast = True"})
    stacks(project, s="packages: {net: any, net-fast: any}")
    assert "net and net-fast both own 1 file, such as net/core.py" in project.run()[0]["notes"][0]


def test_of_two_that_own_one_file_the_one_in_the_stack_wins(project, index):
    # The dependency has more to install first, so that it would otherwise finish last.
    padding = {f"a/{number}.py": "" for number in range(300)}
    index.add("net", "1.0", ["web"], files={"z/core.py": "named = True"})
    index.add("web", "1.0", files=padding | {"z/core.py": "named = False"})
    project.scripts(c="from z import core; assert core.named")
    stacks(project, s="packages: {net: any}")
    assert outcome(project.run()[0]) == "pass"


def write_package(project, value):
    project.write("lib/mine.py", f"value = {value}")
    project.write("lib/backend.py", BACKEND)
    project.write(
        "lib/pyproject.toml",
        '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]',
    )
    project.scripts(c="import mine; from repromatrix import probe; probe.metric('v', mine.value)")


def test_a_local_path_is_reinstalled_when_it_changes(project, index):
    stacks(project, s="packages: {mine: ./lib}")
    for value in (1, 2):
        write_package(project, value)
        assert project.run()[0]["metrics"]["v"] == value


def test_a_wheel_file(project, index):
    filename, data = wheel("mine", "4.0")
    (project.folder / filename).write_bytes(data)
    stacks(project, s=f"packages: {{mine: {filename}}}")
    assert versions(project.run()[0], "mine") == ["4.0"]


def test_a_git_url_is_locked_to_its_commit(project, index):
    def commit(value):
        write_package(project, value)
        git = ["git", "-C", project.folder / "lib", "-c", "user.name=t", "-c", "user.email=t@t"]
        for arguments in (["init"], ["add", "."], ["commit", "-m", "change"]):
            subprocess.run([*git, *arguments], check=True, capture_output=True)

    commit(1)
    stacks(project, s=f"packages: {{mine: 'git+{(project.folder / 'lib').as_uri()}'}}")
    project.cli("lock")
    commit(2)
    assert project.run()[0]["metrics"]["v"] == 1
    assert "://" not in (project.folder / "matrix.lock").read_text()


def test_packages_from_conda_forge_satisfy_those_from_the_index(project, index):
    index.add("app", "1.0", ["six"])
    project.scripts(c="import app, six")
    stacks(project, s="conda: {six: 1.16}, packages: {app: any}")
    assert versions(project.run()[0], "six", "app") == ["1.16.0", "1.0"]


def test_an_axis_from_the_index_is_locked_too(project, index):
    publish_app(index)
    stacks(project, s="packages: {lib: {every: minor, in: '>1.0'}}")
    project.cli("lock")
    index.add("lib", "3.0")
    assert [cell["axes"]["lib"] for cell in project.json("plan")["cells"]] == ["1.1", "2.0"]


def test_pytest_is_added_to_a_built_stack(project):
    project.write("test_it.py", "import numpy\ndef test_old(): assert numpy.__version__ < '2'")
    project.matrix(
        "stacks: {s: {python: 3.11, packages: {numpy: 1.26}}}\ncases: {c: {pytest: test_it.py}}"
    )
    (test,) = project.run()[0]["tests"]
    assert (test["id"], test["status"]) == ("test_it.py::test_old", "pass")


def test_interpreters_are_used_as_they_are(project):
    project.matrix(f"stacks: {{s: {{interpreter: ['{sys.executable}', no-such-python]}}}}\n", CASE)
    here, absent = project.run()
    assert versions(here, "pytest") == [pytest.__version__]
    assert outcome(absent) == "unavailable"
    assert not (project.folder / "matrix.lock").exists()


def test_files_and_names_as_people_have_them(project, index, backend):
    index.add("my-lib", "1.0")
    project.write("mes cas é/le cas.py", "import my_lib")
    matrix = project.folder / "mes cas é" / "la matrice.yaml"
    text = "stacks: {s: {requirements: déps 1.txt}}\ncases: {c: {run: le cas.py}}  # é\n"
    matrix.write_text(text, "utf-16", newline="\r\n")
    matrix.with_name("déps 1.txt").write_text("# é\nMy_LIB==1.0\n", "utf-16", newline="\r\n")
    (cell,) = project.with_engine().run("-f", matrix, "--backend", backend)
    assert (cell["status"], cell["observed"]["packages"]["my-lib"]) == ("pass", "1.0")
