"""A maintainer's project: from `init .` to a table, against the package as it is installed."""

import json
import subprocess

from repromatrix.environments.sources import SourcePackage
from support.project import HERE, outcome

SCM = """
    [build-system]
    requires = ["setuptools", "setuptools-scm"]
    build-backend = "setuptools.build_meta"
"""
EXTENSION = """
    #include <Python.h>
    static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", "compiled", -1, NULL};
    PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""
CHECK = """
    import helper, flat, flat.fast, space.inner
    def test_installed():
        assert all("site-packages" in m.__file__ for m in (flat, flat.fast, space.inner))
        assert (flat.version, space.inner.version) == ("1.2", "1.2")
"""


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@t", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def commit_and_tag(folder):
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"], ["tag", "v1.2"]):
        git(folder, *arguments)


def test_cases_run_the_installed_package_however_they_reach_its_checkout(project):
    files = {
        "pyproject.toml": SCM + '    [tool.setuptools_scm]\n    version_file = "flat/_version.py"',
        "setup.py": """
            from setuptools import Extension, setup
            setup(name="flat", packages=["flat"], py_modules=["tool"], include_package_data=False,
                  ext_modules=[Extension("flat.fast", ["flat/fast.c"])])
        """,
        "flat/__init__.py": '"""\n>>> version\n\'1.2\'\n"""\nfrom ._version import version',
        "flat/fast.c": EXTENSION,
        "flat/weights.bin": "0" * (9 << 20),  # so that cells get the folder as a link
        "flat/test_loose.py": "def test_explained():\n    assert 1 + 1 == 3",
        "flat/tests/__init__.py": "",
        "flat/tests/data.txt": "",
        "flat/tests/test_inside.py": "import pathlib\nfrom .. import fast\ndef test_data():\n"
        "    assert pathlib.Path(__file__).resolve().with_name('data.txt').exists()",
        "flat/forgotten/__init__.py": "",
        "sub/pyproject.toml": SCM + '    [project]\n    name = "inner"\n    dynamic = ["version"]\n'
        '    [tool.setuptools_scm]\n    root = ".."\n    version_file = "src/space/inner/_v.py"',
        "sub/src/space/inner/__init__.py": "from ._v import version",
        "sub/src/space/inner/test_shipped.py": "def test_shipped(): pass",
        "conftest.py": "import sys; sys.path.insert(0, 'sub/src'); import flat",
        "helper.py": "",
        "tool.py": "import helper, flat.fast",
        "own/flat.py": "MINE = 1",
        "own/case.py": "from flat import MINE",
        "tests/__init__.py": "",
        "tests/test_outside.py": CHECK,
        "dist/tracked.txt": "",  # which the build's copy leaves out
    }
    for name, text in files.items():
        project.write(name, text)
    commit_and_tag(project.folder)
    project.matrix("""
        stacks: {s: {packages: {flat: ., inner: ./sub}}}
        cases:
          suite: {pytest: [tests, flat, --doctest-modules, --ignore=flat/forgotten]}
          plain: {run: [pytest, tests, flat/tests]}
          importlib: {pytest: [--import-mode=importlib, tests, flat/tests]}
          pyargs: {pytest: [--pyargs, space.inner]}
          script: {run: tool.py}
          own: {run: own/case.py}
          forgotten: {run: [python, -c, import flat.forgotten]}
    """)
    cells = project.by_case(status=1)
    assert {test["id"]: test["outcome"] for test in cells["suite"]["tests"]} == {
        "tests/test_outside.py::test_installed": "passed",
        "flat/__init__.py::flat": "passed",
        "flat/test_loose.py::test_explained": "failed",
        "flat/tests/test_inside.py::test_data": "passed",
    }
    assert "assert (1 + 1) == 3" in cells.pop("suite")["evidence"]
    assert "No module named 'flat.forgotten'" in cells.pop("forgotten")["evidence"]
    said = {name: (cell["status"], cell["evidence"]) for name, cell in cells.items()}
    assert said == dict.fromkeys(cells, ("pass", None))
    assert not any(cells[name]["notes"] for name in ("script", "importlib"))
    assert git(project.folder, "status", "--short", "flat", "sub") == ""


def test_a_copy_is_as_clean_to_git_as_its_project_and_a_new_tag_builds_it_again(project, tmp_path):
    for name in ("pyproject.toml", "code.py", "build/kept.txt"):
        project.write(f"main/{name}", "# hatch-vcs")
    commit_and_tag(project.folder / "main")
    git(project.folder / "main", "worktree", "add", "../linked")
    folder = project.folder / "linked"
    source = SourcePackage(location=".", folder=folder)

    def described(scratch):
        return git(source.copy_into(tmp_path / scratch), "describe", "--tags", "--dirty")

    before = source.contents_digest()
    project.write("linked/any.yaml", "stacks: {}\ncases: {}")
    assert (described("a"), source.contents_digest()) == ("v1.2", before)
    git(folder, "tag", "-a", "-m", "next", "v2.0")
    assert source.contents_digest() != before
    project.write("linked/code.py", "changed = True")
    assert described("b") == "v2.0-dirty"


def test_init_and_run_find_a_false_lower_bound(project):
    project.write(
        "pyproject.toml",
        """
        [build-system]
        requires = ["flit-core"]
        build-backend = "flit_core.buildapi"
        [project]
        name = "lib"
        version = "1"
        description = ""
        requires-python = "==3.10.*"
        dependencies = ["more-itertools>=8.14"]
        [dependency-groups]
        test = ["pytest>=3"]
        """,
    )
    project.write("src/lib.py", "from more_itertools import batched  # new in 9.0")
    project.write("tests/test_lib.py", "def test_lib(): import lib")
    project.cli("init", ".")
    highest, lowest = project.run(status=1)
    assert (outcome(highest), lowest["status"]) == ("pass", "fail")
    assert "cannot import name 'batched'" in lowest["evidence"]
    assert lowest["observed"]["packages"]["more-itertools"] == "8.14.0"


def test_a_notebook_cannot_install_other_versions_than_its_stacks(project):
    sources = ["!pip install -q \\\n  six==1.0", "if True:\n  %pip install six", "import six"]
    cells = [{"cell_type": "code", "source": source} for source in sources]
    project.write("a.ipynb", json.dumps({"cells": cells}))
    project.matrix("stacks: {s: {}}\ncases: {a: {run: a.ipynb}}")
    (cell,) = project.run(status=1)
    assert cell["evidence"] == "cell 3: ModuleNotFoundError: No module named 'six'"
    assert "skipped `!pip install -q" in project.log(cell)


def test_a_path_in_a_tests_id_is_the_same_in_every_cell(project):
    project.scripts(
        test_it="""
        import pytest
        @pytest.mark.parametrize("path", [__file__])
        def test_file(path): pass
        """
    )
    project.matrix(HERE, "cases: {c: {pytest: test_it.py}}")
    assert project.run()[0]["tests"][0]["id"] == "test_it.py::test_file[./test_it.py]"


def test_a_checkout_beside_the_case_does_not_hide_the_release_that_the_row_names(project):
    project.write("six/__init__.py", "")  # a package of the user's, which the stack lacks
    project.write("iniconfig/__init__.py", "raise ImportError('the checkout')")
    project.scripts(c="import iniconfig, six; assert iniconfig.IniConfig")
    project.matrix("stacks: {s: {packages: {iniconfig: 2.0.0}}}\ncases: {c: {run: c.py}}")
    (cell,) = project.run()
    assert not [note for note in cell["notes"] if "in place of" in note]
