"""Drafting a matrix for a project: its tests, what they need, and its highest and lowest bounds."""

import ast
import copy
import fnmatch
import glob
import itertools
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from more_itertools import map_reduce
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from repromatrix.disk.files import PROJECT_FILES, read_toml, table
from repromatrix.disk.project_files import source_files
from repromatrix.environments.requirements import group_lines
from repromatrix.errors import UsageError
from repromatrix.matrix.scripts import defines_tests, top_statements, unrun_tests
from repromatrix.packages.frameworks import framework_of
from repromatrix.packages.pythons import python_of
from repromatrix.tools.init.drafts import Draft, DraftEntry, DraftValue, case_name
from repromatrix.tools.init.read_project import (
    Project,
    RequirementList,
    parse_ini,
    poetry_lines,
    read_ini,
    read_requirements,
)
from repromatrix.tools.init.requirements import (
    Origins,
    allowed_pythons,
    lines_of,
    named_requirement,
    package_entries,
    python_for,
    relative_path,
    requirements_in,
    with_extras,
    with_source,
)
from repromatrix.tools.init.script import (
    modules_in,
    package_for,
    read_script_header,
    third_party,
    unknown_remarks,
)
from repromatrix.util.versions import name_of

_USUAL_OLDEST = 10  # the minor version of Python to start at, if a project names none
_PYTEST_SKIPS = (".*", "*.egg", "build", "dist", "node_modules", "venv")
# A test_*.py in one of these usually needs more than the suite does.
_SELDOM_TESTS = re.compile(
    r"(bench|asv)\w*|docs?|examples?|scripts|tools|third.party|vendor|src/\w+/test_utils"
)
# A setting or an option that pytest knows only with that plugin.
_PLUGINS = {
    "pytest-asyncio": r"asyncio[_-]",
    "pytest-benchmark": r"--benchmark-",
    "pytest-cov": r"--(no-)?cov\b",
    "pytest-django": r"(?i)django_settings_module",
    "pytest-doctestplus": r"(--)?doctest[_-](plus|rst)",
    "pytest-rerunfailures": r"--reruns",
    "pytest-timeout": r"(--)?timeout",
    "pytest-xdist": r"-n(\d|auto|$)|--numprocesses|--dist",
}

_FOR_TESTS = ("test", "tests", "testing")
_FOR_DEVELOPMENT = ("dev", "develop", "development")
_MAINTAINERS_LISTS = (*_FOR_TESTS, *_FOR_DEVELOPMENT, "doc", "docs", "lint")
_REQUIREMENTS_FILES = (
    "requirements[-_.]{}",
    "{}[-_.]requirements",
    "requirements/{}",
    "requirements/requirements[-_]{}",
    "{}/requirements",
    "ci/requirements[-_]{}",
)
_INDEX_OR_SOURCE = re.compile(
    r"-[if]|--(\S*index|find-links)|(-e\s*)?(git\+|\w+://|(\.\.?|\{tox\w+\})/\w)"
)
# These come with `dev`, and their own bounds could keep a stack from resolving.
_OTHER_TOOLS = re.compile(
    r"(black|build|bump\w*|codespell|flake8|furo|ipdb|ipykernel|ipython|isort|jupyter\w*|mkdocs\w*"
    r"|mypy|myst|nox|pdm|poetry|pre-commit|prek|pydocstyle|pylint|pyright|ruff|tox|twine|ty|types"
    r"|uv)(-.*)?|.*sphinx.*|.*-stubs"
)


class ProjectSuite:
    """Where a project's tests are, and the plugins and modules that they cannot run without."""

    def __init__(self, folder: Path, only: Path | None) -> None:
        """`only` is a file or a folder of tests that the user has named."""
        settings = _pytest_settings(folder)
        self.options = _words(settings.get("addopts"))
        self.plugins = []
        for plugin, sign in _PLUGINS.items():
            if any(re.match(sign, word) for word in (*settings, *self.options)):
                self.plugins.append(plugin)
        self.plugins += _words(settings.get("required_plugins"))

        code = list(_python_files(folder, _words(settings.get("norecursedirs"))))
        patterns = _words(settings.get("python_files")) or ["test_*.py", "*_test.py"]
        tests = [file for file in code if any(map(file.match, patterns))]
        self.paths: list[str] = []  # from the project's folder; none if it has no tests
        self.ignored: list[str] = []
        if only:
            self.paths = [os.path.relpath(only, folder)]
        elif "--pyargs" in self.options:  # then they are names of modules
            self.paths = _words(settings.get("testpaths"))
        else:
            for pattern in _words(settings.get("testpaths")):
                self.paths += sorted(glob.glob(pattern, root_dir=folder, recursive=True))
        if not self.paths:
            self._discover(tests)
        needs_no_test_file = any("doctest" in o or o == "--pyargs" for o in self.options)
        if not _under(tests, self.paths) and not needs_no_test_file:
            # pytest collects a file of any name when it is named on the command line.
            tests = []
            for file in _under(code, self.paths or ["."]):
                if (only or "test" in str(file)) and defines_tests(folder / file):
                    tests.append(file)
            self.paths, self.ignored = list(map(str, tests)), []

        loaded = set(_under(tests, self.paths)) - set(_under(tests, self.ignored))
        for file in list(loaded):
            loaded.update(parent / "conftest.py" for parent in file.parents)
        modules = set()
        for file in loaded:
            modules |= _required_imports(folder / file)
        for file in code:  # the project's own modules
            modules -= {*file.parent.parts, file.stem}
        self.modules = sorted(third_party(modules))

    def _discover(self, tests: list[Path]) -> None:
        folders: set[str] = set()
        for file in tests:
            folders.update(map(str, file.parents))
        ignored = sorted(folder for folder in folders if _SELDOM_TESTS.fullmatch(folder))
        self.paths = sorted({file.parts[0] for file in tests if not _under([file], ignored)})
        if len(self.paths) > 1 or any(option.startswith("--doctest") for option in self.options):
            self.paths, self.ignored = ["."], ignored


def _pytest_settings(folder: Path) -> dict[str, Any]:
    """pytest reads only the first of these files that has settings."""
    for name in ("pytest.toml", ".pytest.toml", "pytest.ini", ".pytest.ini"):
        if (folder / name).is_file():
            read = read_toml if name.endswith("toml") else read_ini
            return table(read(folder / name), "pytest")
    tool = table(read_toml(folder / "pyproject.toml"), "tool", "pytest")
    return (
        table(tool, "ini_options")
        or tool
        or table(read_ini(folder / "tox.ini"), "pytest")
        or table(read_ini(folder / "setup.cfg"), "tool:pytest")
    )


def _words(value: Any) -> list[str]:
    try:
        return list(map(str, value)) if isinstance(value, list) else shlex.split(str(value or ""))
    except ValueError:  # an open quote, which pytest will report
        return []


def _python_files(folder: Path, skipped: list[str]) -> Iterator[Path]:
    patterns = (*_PYTEST_SKIPS, *skipped)
    for file in source_files(folder):
        if file.suffix == ".py" and not any(fnmatch.filter(file.parent.parts, p) for p in patterns):
            yield file


def _under(files: list[Path], paths: list[str]) -> list[Path]:
    return [file for file in files if any(map(file.is_relative_to, paths))]


def _required_imports(file: Path) -> set[str]:
    """An import inside `try`, a function, or after `importorskip` may be of an optional package."""
    needed = []
    for node in top_statements(file):
        if isinstance(node, (ast.Expr, ast.Assign)) and "importorskip(" in ast.unparse(node):
            break
        needed.append(node)
    return modules_in(needed)


class SuiteRequirements:
    """What a stack needs for a project's tests. It refers to a list by name where it can."""

    def __init__(self, project: Project, suite: ProjectSuite) -> None:
        self._project, self._suite = project, suite
        self.extras: list[str] = []
        self.groups: list[str] = []
        self.file: Path | None = None
        self.implied = list(project.dependencies)  # what gets installed with no entry in `packages`
        self.copied: list[tuple[Requirement, str]] = []  # for `packages`, each with its comment
        self.origins = Origins()

        own_file = project.requirements_file
        if own_file and not project.name:
            self.file = project.folder / own_file.name
        elif own_file:
            self._add_origins(own_file)
        elif not project.name:
            self.copied = [(requirement, "a dependency") for requirement in project.dependencies]
        for_tests = _lists_named(project, _FOR_TESTS)
        for listed in for_tests or _broader_lists(project):
            self._add_list(listed, is_for_tests=bool(for_tests))
        self._add_undeclared()
        self._add_sources()

    def everything(self) -> list[Requirement]:
        return self.implied + [requirement for requirement, _ in self.copied]

    def _add_list(self, listed: RequirementList, is_for_tests: bool) -> None:
        """Refer to the list if all of it is wanted. Otherwise copy the part that is."""
        project = self._project
        dependencies = set(map(name_of, project.dependencies))
        wanted, own_extras, is_whole = [], [], True
        for requirement in listed.requirements:
            name = name_of(requirement)
            # A second bound on a dependency would keep the project's own bounds from being tried.
            is_second_bound = (
                name in dependencies and requirement.specifier and not requirement.extras
            )
            if is_second_bound or (not is_for_tests and self._is_unused_tool(name)):
                is_whole = False
            elif name == project.name:
                own_extras += sorted(requirement.extras)
            else:
                wanted.append(requirement)
        for extra in own_extras:
            self.implied += project.extras.get(extra, ())

        if is_whole and project.name and listed.kind == "extra":
            self.extras.append(listed.name)
        elif is_whole and project.name and listed.kind == "group":
            self.groups.append(listed.name)
        elif is_whole and listed.kind == "file" and not self.file:
            self.file = project.folder / listed.name
        else:
            is_section = listed.kind in ("group", "extra")
            note = f"from the {listed.kind} {listed.name}" if is_section else f"from {listed.name}"
            self.copied += [(requirement, note) for requirement in wanted]
            self.extras += own_extras
            self._add_origins(listed)
            return
        self.implied += wanted

    def _is_unused_tool(self, name: str) -> bool:
        imported = [package_for(module, [name]) for module in self._suite.modules]
        return bool(_OTHER_TOOLS.fullmatch(name)) and name not in imported

    def _add_origins(self, listed: RequirementList) -> None:
        for line, path in listed.other_lines:
            self.origins.add_line(line, path)

    def _add_undeclared(self) -> None:
        """Add the plugins and the imports that no list has brought."""
        project, known = self._project, self.everything()
        names = {*map(name_of, known), project.name or "", "pytest"}
        for text in self._suite.plugins:
            plugin = named_requirement(text)
            if plugin and name_of(plugin) not in names:
                self.copied.append((plugin, "pytest's settings use it"))
                names.add(name_of(plugin))
        optional = {}
        for extra in project.extras.values():
            optional.update({name_of(requirement): requirement for requirement in extra})
        # If the project lists what its tests need, assume that those packages bring any other
        # import with them, unless it is one of the project's optional dependencies.
        has_list = self.extras or self.groups or len(known) > len(project.dependencies)
        unknown = []
        for module in self._suite.modules:
            name = package_for(module, names.union(optional))
            if name in names:
                continue
            if name in optional:
                self.copied.append((optional[name], "the tests import it"))
            elif has_list:
                continue
            elif name:
                self.copied.append((Requirement(name), "guess: the tests import it"))
            else:
                unknown.append(module)
        self.origins.remarks += unknown_remarks(unknown)

    def _add_sources(self) -> None:
        """Put each package that is not from an index in `packages`, which outranks the index."""
        project = self._project
        settings, path = project.pyproject, project.pyproject_path
        uv_toml = project.folder / "uv.toml"
        self.origins.add_settings({"tool": {"uv": read_toml(uv_toml)}}, uv_toml, [])
        self.origins.add_settings(settings, path, self.everything())
        for requirement in self.implied:
            if (
                name_of(requirement) != project.name
                and with_source(requirement, settings, path).url
            ):
                self.copied.append((requirement, "the project's source for it"))
        self.copied = [(with_source(r, settings, path), note) for r, note in self.copied]


def _broader_lists(project: Project) -> list[RequirementList]:
    """Return the lists that hold the tests' needs among other things."""
    lists = list(_lists_of_runners(project))
    # A tox environment may install only Poetry, and leave the rest to it.
    if any(map(_has_pytest, lists)):
        return lists
    if for_development := _lists_named(project, _FOR_DEVELOPMENT):
        return [*lists, for_development[0]]
    # A package that declares its dependencies elsewhere may keep its tools in requirements.txt.
    file = project.folder / "requirements.txt"
    if file.is_file() and not project.requirements_file:
        tools = read_requirements(file, project.folder, project.name)
        if _has_pytest(tools):
            lists.append(tools)
    return lists


def _has_pytest(listed: RequirementList) -> bool:
    return any("pytest" in requirement.name for requirement in listed.requirements)


def _lists_named(project: Project, names: tuple[str, ...]) -> list[RequirementList]:
    """Return the groups and extras that have one of these names, or else the first such file."""
    tool = table(project.pyproject, "tool")
    found = []
    for name in names:
        if name in table(project.pyproject, "dependency-groups"):
            found.append(_group(project, name))
        if name in project.extras:
            found.append(RequirementList("extra", name, project.extras[name]))
        of_tools = {
            f"Poetry's group {name}": poetry_lines(
                table(tool, "poetry", "group", name, "dependencies")
                | table(tool, "poetry", f"{name}-dependencies")
            ),
            f"PDM's group {name}": lines_of(table(tool, "pdm", "dev-dependencies").get(name)),
            f"uv's {name}-dependencies": lines_of(table(tool, "uv").get(f"{name}-dependencies")),
        }
        for title, lines in of_tools.items():
            if lines:
                without_options = [line for line in lines if not line.startswith("-")]
                requirements_in(without_options, project.pyproject_path)  # which names a mistake
                found.append(_pip_list(title, lines, project.pyproject_path))
    if found:
        return found
    # A .txt beside a .in is compiled from it, with pins for one Python.
    for suffix, name, pattern in itertools.product((".in", ".txt"), names, _REQUIREMENTS_FILES):
        if files := sorted(project.folder.glob(pattern.format(name) + suffix)):
            return [read_requirements(files[0], project.folder, project.name)]
    return []


def _pip_list(title: str, lines: list[str], path: Path) -> RequirementList:
    """Read a tool's list, which may have pip's options, paths and URLs among its requirements."""
    found = RequirementList("other", title, [])
    for line in lines:
        if requirement := named_requirement(line):
            found.requirements.append(requirement)
        elif _INDEX_OR_SOURCE.match(line):
            found.other_lines.append((line, path))
    return found


def _group(project: Project, name: str) -> RequirementList:
    lines = list(group_lines(project.pyproject_path, project.pyproject, name))
    return RequirementList("group", name, requirements_in(lines, project.pyproject_path))


def _lists_of_runners(project: Project) -> Iterator[RequirementList]:
    """Yield what tox or Hatch would install for the tests, or else setuptools."""
    folder, tool = project.folder, table(project.pyproject, "tool")
    hatch = table(tool, "hatch", "envs", "hatch-test") or table(tool, "hatch", "envs", "test")
    legacy = str(table(tool, "tox").get("legacy_tox_ini", ""))
    settings = (
        table(read_ini(folder / "tox.ini"), "testenv")
        or table(read_toml(folder / "tox.toml"), "env_run_base")
        or table(tool, "tox", "env_run_base")
        or table(parse_ini(legacy, project.pyproject_path), "testenv")
        or hatch
    )
    lines = []
    for key in ("deps", "dependencies", "extra-dependencies"):
        lines += lines_of(settings.get(key))
    # A line with a factor, as in `old: numpy<2`, is no requirement, and is left out.
    listed = _pip_list("Hatch" if settings is hatch else "tox", lines, folder / "tox.ini")
    if listed.requirements or listed.other_lines:
        yield listed
    elif project.tests_require:
        yield RequirementList("other", "tests_require", project.tests_require)
    for line in lines:
        file = folder / re.sub(r"^-r\s*(\{tox_?(inidir|root)\}/)?", "", line)
        if line.startswith("-r") and file.is_file():
            yield read_requirements(file, folder, project.name)
    for name in _names(settings.get("extras") or settings.get("features")):
        if name in project.extras:
            yield RequirementList("extra", name, project.extras[name])
    for name in _names(settings.get("dependency_groups")):
        yield _group(project, name)


def _names(value: object) -> list[str]:
    without_factors = [line for line in lines_of(value) if ":" not in line]
    return re.findall(r"[^\s,]+", " ".join(without_factors))


def project_of(given: Path, matrix: Path) -> Path | None:
    """Return the project that a folder is, or that the given tests belong to."""
    if not given.is_dir() and (not unrun_tests(given) or read_script_header(given) is not None):
        return None
    start, home = given.resolve(), matrix.parent.resolve()
    inside_out = [start] + [folder for folder in start.parents if folder.is_relative_to(home)]
    for folder in inside_out:
        if any((folder / name).is_file() for name in PROJECT_FILES):
            return Path(os.path.relpath(folder))
    if not given.is_dir():
        return None
    # Tests often have a requirements.txt of their own, so the outermost is the project's.
    for folder in reversed(inside_out):
        if (folder / "requirements.txt").is_file():
            return Path(os.path.relpath(folder))
    return Path(os.path.relpath(inside_out[-1]))


def draft_project(folder: Path, given: Path, matrix: Path, day: str | None) -> Draft:
    """`given` is the project's folder, or some of its tests."""
    only = None if folder.samefile(given) else given
    project, suite = Project(folder), ProjectSuite(folder, only)
    if not suite.paths and (only or not project.name):
        raise UsageError(
            f"{given}: has no tests, such as a test_*.py, and is not a package. "
            "Name a script or a notebook, as in `repromatrix init bug.py`."
        )
    needs = SuiteRequirements(project, suite)
    if needs.file and needs.origins.lines:  # a stack has one requirements file
        needs.origins.lines.insert(0, f"-r {os.path.abspath(needs.file)}")
    pythons, about_pythons = _pythons(project, day)

    stacks = []
    by_python = {python: package_entries(needs.copied, python, matrix) for python in pythons}
    # A requirement for some Pythons only splits the stack, since `packages` has no markers.
    for group in map_reduce(pythons, lambda python: str(by_python[python])).values():
        name = "highest" if pythons[-1] in group else f"highest-{group[-1]}"
        stack = DraftEntry(name, "the newest releases that the requirements allow")
        stack.put("python", group, about_pythons)
        stack.packages = by_python[group[0]]
        stacks.append(stack)
    bounds = " ".join(str(requirement.specifier) for requirement in project.dependencies)
    if project.name or re.search(">|~=", bounds):
        stack = DraftEntry("lowest", "shows whether the lower bounds are true")
        why = "the oldest, since old releases have no wheels for new Pythons"
        stack.put("python", pythons[0], why)
        stack.put("resolution", "lowest-direct")
        stack.packages = package_entries(
            _without_lower_bounds_of_tools(project, needs), pythons[0], matrix
        )
        stacks.append(stack)
    for stack in stacks:
        stack.put("as_of", day)
        _add_shared_settings(stack, project, needs, matrix)

    cpu = DraftEntry("cpu", "for a suite that uses the GPU, add a target `gpu: {gpu: any}`")
    case = _case(project, suite, case_name(given) if given.is_file() else "tests", matrix)
    return Draft(stacks, [cpu], case, needs.origins.files(matrix), needs.origins.remarks)


def _pythons(project: Project, day: str | None) -> tuple[list[str], str]:
    """List the Pythons from the lower bound to the newest classifier, with a comment if guessed."""
    classifiers = re.findall(r"(?m)Python :: 3\.(\d+)$", "\n".join(project.classifiers))
    named = list(map(int, classifiers))
    if not (project.requires_python or named):
        return [python_for(day)], "guess: no requires-python says which Pythons are supported"
    allowed = allowed_pythons(project.requires_python, project.folder)
    oldest = min(allowed)
    newest = min(max(named, default=0), max(allowed))
    # A `!=` or an upper bound alone says nothing of how far back the project goes.
    has_floor = "2.0" not in project.requires_python
    # Classifiers that stop at the lower bound were most likely not kept up.
    if newest < oldest or (has_floor and newest == oldest):
        newest = min(Version(python_of()).minor, max(allowed))
    if day:
        newest = min(newest, Version(python_of(day)).minor)
    first = oldest if has_floor else min(named or [_USUAL_OLDEST, newest])
    chosen = [python for minor, python in allowed.items() if first <= minor <= newest]
    return chosen or [allowed[oldest]], ""


def _without_lower_bounds_of_tools(
    project: Project, needs: SuiteRequirements
) -> list[tuple[Requirement, str]]:
    """Keep only the lower bounds that users rely on: an old test tool could hide the answer."""
    relied_on = set(map(name_of, project.dependencies))
    for name, extra in project.extras.items():
        if name not in _MAINTAINERS_LISTS:
            relied_on.update(map(name_of, extra))
    requirements = []
    for requirement, note in needs.copied:
        if name_of(requirement) not in relied_on:
            requirement = copy.copy(requirement)
            kept = [clause for clause in requirement.specifier if ">" not in clause.operator]
            requirement.specifier = SpecifierSet(kept)
        requirements.append((requirement, note))
    return requirements


def _add_shared_settings(
    stack: DraftEntry, project: Project, needs: SuiteRequirements, matrix: Path
) -> None:
    if needs.file:
        stack.put("requirements", os.path.relpath(needs.file, matrix.parent))
    needs.origins.add_to(stack, matrix)
    stack.put("groups", needs.groups)
    has_framework = any(framework_of(name_of(requirement)) for requirement in needs.everything())
    if has_framework and not needs.origins.cudas:
        stack.comments.append("cuda: none  # takes the framework's CPU build, which is far smaller")
    if project.name:
        local = [name_of(key) for key, entry in stack.packages.items() if entry.value[0] == "."]
        why = "each is built from a copy, and the project asks for the original"
        stack.put("override", [name for name in local if name != project.name], why)
        note = "guess: setup.py computes its name" if project.name_is_guess else ""
        itself = DraftValue(relative_path(project.folder, matrix), note)
        stack.packages = {with_extras(project.name, needs.extras): itself} | stack.packages


def _case(project: Project, suite: ProjectSuite, name: str, matrix: Path) -> DraftEntry:
    home = matrix.parent

    def from_home(path: str) -> str:
        exists = (project.folder / path).exists()  # with --pyargs it is a module's name
        return os.path.relpath(project.folder / path, home) if exists else path

    if not suite.paths:
        case = DraftEntry("import", "no tests were found, so this only imports the package")
        case.put("run", ["python", "-c", f"import {project.main_module()}"])
        return case
    case = DraftEntry(name, comments=["network: true  # if the tests download anything"])
    arguments = [from_home(path) for path in suite.paths]
    arguments += [f"--ignore={from_home(path)}" for path in suite.ignored]
    if any(option.startswith("--cov") for option in suite.options):
        why = "one cell cannot reach a coverage floor that was set for all"
        case.put("pytest", [*arguments, "--no-cov"], why)
    elif len(arguments) == 1 and (home / arguments[0]).exists():
        case.put("pytest", arguments[0])
    else:
        case.put("pytest", arguments)
    case.put("timeout", "30m")
    if not project.folder.resolve().is_relative_to(home.resolve()):
        mounts = [relative_path(project.folder, matrix)]
        case.put("mounts", mounts, "for pytest's settings and conftest.py")
    return case
