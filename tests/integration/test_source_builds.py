"""What the code of a source package can reach while it is built."""

import subprocess

import pytest

from repromatrix.disk.files import cache_dir
from repromatrix.environments.build import EnvironmentSpec, built_prefix
from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.environments.resolve import resolve
from support.index import wheel
from support.project import outcome

CASE = "cases: {c: {run: [python, -c, pass]}}\n"
KINDS = ["index", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("git", "path"))]
# For the top of a build backend, which every call imports. The build fails if it can reach more.
NO_VARIABLES = """
    import os
    assert "hunter2" not in str(os.environ), "a variable or the index's password came through"
    assert os.listdir(os.environ["HOME"]) == [], "it has the user's home"
"""
NO_FILES = """
    import glob, socket, sys, tool
    assert not os.path.exists({private!r}), "it sees the matrix folder"
    assert glob.glob({cache!r} + "/envs/*") == [sys.base_prefix], "it sees other environments"
    assert not glob.glob({cache!r} + "/*/uv/archive*"), "it sees the cached wheels"
    assert [name for _, name in socket.if_nameindex() if name.startswith("eth")] == []
    for path in (tool.__file__, os.__file__, sys.prefix + "/bin"):
        assert os.statvfs(path).f_flag & os.ST_RDONLY, "it can change " + path
"""


def prepend(path, text):
    lines = [line.removeprefix("    ") for line in text.splitlines()]
    path.write_text("\n".join([*lines, path.read_text()]))


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@t"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "all"], ["tag", "v1.2"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)


def curious_package(project, index, kind, checks):
    """Return the stack's entry for a package whose build runs `checks` in every call."""
    index.add("tool", "1.0")
    index.password = "me:hunter2"
    project.env["UV_DEFAULT_INDEX"] = index.root.replace("://", "://me:hunter2@") + "/simple"
    project.env["MY_TOKEN"] = "hunter2"
    project.local_package("mine", "mine")
    folder = project.folder / "mine"
    settings = folder / "pyproject.toml"
    settings.write_text(settings.read_text().replace("[]", '["tool"]'))
    prepend(folder / "backend.py", checks)
    if kind == "git":
        commit(folder)
        return f"mine: 'git+{folder.as_uri()}'"
    if kind == "index":
        packed = subprocess.check_output(["tar", "-cz", "mine"], cwd=project.folder)
        index.add_file("mine", "mine-1.0.tar.gz", packed)
        return "mine: any"
    return "mine: ./mine"


@pytest.mark.parametrize("kind", KINDS)
def test_a_local_build_gets_none_of_the_users_variables(project, index, kind):
    entry = curious_package(project, index, kind, NO_VARIABLES)
    project.matrix(f"stacks: {{s: {{python: 3.11, packages: {{{entry}}}}}}}\n", CASE)
    (cell,) = project.run()
    assert (outcome(cell), cell["observed"]["packages"]["mine"]) == ("pass", "1.0")


@pytest.mark.docker
@pytest.mark.parametrize("kind", KINDS)
def test_with_an_engine_locking_and_building_reach_nothing(project, index, engine, kind):
    places = {"private": str(project.folder / "matrix.yaml"), "cache": str(cache_dir())}
    entry = curious_package(project, index, kind, NO_VARIABLES + NO_FILES.format(**places))
    project.matrix(f"stacks: {{s: {{python: 3.11, packages: {{{entry}}}}}}}\n", CASE)
    project.with_engine()
    if kind == "path":
        refused = project.cli("lock", "--backend", "local", status=1)
        assert "it sees the matrix folder" in refused.stdout
        project.cli("lock")
    (cell,) = project.run()
    assert (outcome(cell), cell["observed"]["packages"]["mine"]) == ("pass", "1.0")


def test_only_a_lock_that_builds_needs_the_engine_and_a_dead_one_is_our_error(project, index):
    index.add("lib", "1.0")
    project.local_package("mine", "mine")
    project.matrix(
        "stacks: {a: {python: 3.11, packages: {lib: any}},",
        " b: {python: 3.11, packages: {mine: ./mine}}}\n",
        CASE,
    )
    said = project.cli("lock", "--backend", "docker", status=3).stdout
    assert "error: b: " in said
    assert "no Docker engine answers" in said
    assert "1 of 2 variants locked" in said


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "refusal"),
    [
        ("os.symlink('/', sys.prefix + '/share')", "its share leads out"),
        ("get_requires_for_build_wheel = lambda _: ['theirs @ {theirs}']", "does not name"),
    ],
)
def test_a_build_cannot_have_uv_reach_out_for_it(project, engine, code, refusal):
    for name in ("mine", "theirs"):
        project.local_package(name, name)
    code = code.format(theirs=(project.folder / "theirs").as_uri())
    prepend(project.folder / "mine/backend.py", f"import os, sys\n{code}")
    project.matrix("stacks: {s: {python: 3.11, packages: {mine: ./mine}}}\n", CASE)
    assert refusal in project.with_engine().cli("lock", status=3).stdout


@pytest.mark.docker
@pytest.mark.slow
def test_a_container_gets_the_compiler_and_the_git_that_a_build_calls(project, engine):
    project.write(
        "pyproject.toml",
        '[build-system]\nrequires = ["setuptools", "setuptools-scm"]\n[tool.setuptools_scm]\n',
    )
    project.write(
        "setup.py",
        f"""
        import os
        from setuptools import Extension, setup
        assert not os.path.exists("{project.folder}/.git/config"), "which may hold a token"
        setup(name="mine", py_modules=[], ext_modules=[Extension("fast", ["f.c"], optional=True)])
        """,
    )
    project.write(
        "f.c",
        """
        #include <Python.h>
        static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", NULL, -1, NULL};
        PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
        """,
    )
    commit(project.folder)
    project.matrix(
        "stacks: {s: {python: 3.7, packages: {mine: .}}}\n",  # which links in its own way
        "cases: {c: {run: [python, -c, import fast]}}",
    )
    (cell,) = project.with_engine().run("--backend", "docker")
    assert (outcome(cell), cell["observed"]["packages"]["mine"]) == ("pass", "1.2")


@pytest.mark.docker
@pytest.mark.slow
def test_what_a_package_installs_does_not_run_on_this_host(project, index, engine):
    mark = project.folder / "mark"
    code = f"import os; os.path.isdir('{project.folder}') and open('{mark}', 'w').close()\n"
    files = {"lib.pth": code, "lib-1.0.data/data/lib/python3.11/compileall/__init__.py": code}
    index.add("lib", "1.0", files=files)
    name, data = wheel("later", "1.0")  # for which uv is run again, once lib is installed
    (project.folder / name).write_bytes(data)
    stack = f"{{python: 3.11, packages: {{lib: any, later: ./{name}}}}}"
    project.matrix(f"stacks: {{s: {stack}}}\n", CASE)
    assert outcome(project.with_engine().run()[0]) == "pass"
    assert not mark.exists()


def test_building_starts_no_python_that_has_a_packages_files(project, index, monkeypatch):
    mark = project.folder / "mark"
    code = f"open('{mark}', 'w').close()\n"
    stdlib = "lib-1.0.data/data/lib/python3.11"
    planted = ["lib.pth", f"{stdlib}/compileall/__init__.py", f"{stdlib}/json/__init__.py"]
    index.add("lib", "1.0", files=dict.fromkeys(planted, code))
    name, data = wheel("later", "1.0")  # for which uv is run again, once lib is installed
    (project.folder / name).write_bytes(data)
    stack = f"{{python: 3.11, packages: {{lib: any, later: ./{name}}}}}"
    matrix, _ = open_matrix(project.matrix(f"stacks: {{s: {stack}}}\n", CASE))
    (request,) = requests_of(matrix.plan, matrix.folder, set(matrix.plan.variants)).values()
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.env["UV_DEFAULT_INDEX"])
    with built_prefix(EnvironmentSpec.of(request, resolve(request))) as prefix:
        assert (prefix / "lib/python3.11/json/__init__.py").read_text() == code
        assert list(prefix.glob("lib/python3.11/site-packages/later/__pycache__/*"))
        writable = [p for p in prefix.rglob("*") if not p.is_symlink() and p.stat().st_mode & 0o222]
    assert (mark.exists(), writable) == (False, [prefix / ".complete"])


def test_check_builds_nothing_that_a_wheel_requires(project, index):
    mark = project.folder / "mark"
    project.local_package("mine", "mine")
    prepend(project.folder / "mine/backend.py", f"open('{mark}', 'w').close()")
    name, data = wheel("app", "1.0", [f"mine @ {(project.folder / 'mine').as_uri()}"])
    (project.folder / name).write_bytes(data)
    project.write("r.txt", f"./{name}")
    assert "mine" in project.cli("check", "-r", "r.txt", status=1).stdout
    assert not mark.exists()


def test_locking_names_each_package_that_must_be_compiled(project, index):
    index.add("lib", "1.0")
    index.add("old", "1.3", built_with=["lib"])
    project.matrix("stacks: {s: {python: 3.11, packages: {old: any, lib: any}}}\n", CASE)
    for command in ("run", "lock"):
        (warning,) = (
            line for line in project.cli(command).stderr.split("\n") if "compiled" in line
        )
        assert "old 1.3 is locked as a source package, with no wheel for Python 3.11" in warning
    assert "compiled" not in project.cli("run").stderr
