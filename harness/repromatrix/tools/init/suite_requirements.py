"""Choosing, of all that a project declares, what its tests need."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from packaging.requirements import Requirement

from repromatrix.disk.files import read_toml, table
from repromatrix.environments.requirements import RequirementsFile, group_lines
from repromatrix.packages.modules import package_of
from repromatrix.tools.init import declarations as poetry
from repromatrix.tools.init.declarations import (
    lines_of,
    parse_ini,
    parse_requirement,
    read_ini,
    requirements_in,
)
from repromatrix.tools.init.origins import Origins, with_source
from repromatrix.tools.init.project import Project, ProjectSuite, read_requirements
from repromatrix.tools.init.script import named_requirement, unknown_remark
from repromatrix.util.versions import name_of

_FOR_TESTS = ("test", "tests", "testing")
_FOR_DEVELOPMENT = ("dev", "develop", "development")
MAINTAINERS_LISTS = (*_FOR_TESTS, *_FOR_DEVELOPMENT, "doc", "docs", "lint")
_FILES = (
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


@dataclass(frozen=True)
class RequirementList:
    """Holds one of a project's lists of requirements."""

    kind: Literal["group", "extra", "file", "other"]  # a stack can refer to all but the last
    name: str
    requirements: list[Requirement]
    origins: Origins = field(default_factory=Origins)  # its indexes, and its sources with no name


@dataclass
class SuiteRequirements:
    """Holds what a stack needs for a project's tests, by reference where it can."""

    extras: list[str] = field(default_factory=list)
    groups: list[str] = field(default_factory=list)
    file: Path | None = None
    referred_to: list[Requirement] = field(default_factory=list)  # what those three hold
    copied: list[tuple[Requirement, str]] = field(default_factory=list)  # each with its source
    origins: Origins = field(default_factory=Origins)

    def everything(self, project: Project) -> list[Requirement]:
        return [*project.dependencies, *self.referred_to, *(r for r, _ in self.copied)]


def suite_requirements(project: Project, suite: ProjectSuite) -> SuiteRequirements:
    for_tests = _lists_named(project, _FOR_TESTS)
    broader = [] if for_tests else list(_lists_of_runners(project))
    # A tox environment may install only Poetry, and leave the rest to it.
    if not for_tests and not any(map(_has_pytest, broader)):
        broader += (_lists_named(project, _FOR_DEVELOPMENT) or _maintainers_file(project))[:1]
    found = SuiteRequirements()
    if project.name is None and project.requirements_file:
        found.file = project.requirements_file
    elif project.name is None:
        found.copied += [(requirement, "a dependency") for requirement in project.dependencies]
    if project.requirements_file and not found.file:
        found.origins.add_file(project.requirements_file, project.folder)
    for listed in for_tests:
        _add(found, listed, project, lambda name: False)
    for listed in broader:
        _add(found, listed, project, lambda n: _OTHER_TOOLS.fullmatch(n) and n not in suite.imports)
    _add_undeclared(found, project, suite)
    _add_sources(found, project)
    return found


def _add_sources(found: SuiteRequirements, project: Project) -> None:
    """Name each package that is not from an index in the stack, where that outranks the index."""
    path, settings = project.folder / "pyproject.toml", project.pyproject
    if (project.folder / "uv.toml").is_file():
        own = {"tool": {"uv": read_toml(project.folder / "uv.toml")}}
        found.origins.add_settings(own, project.folder / "uv.toml", [])
    found.origins.add_settings(settings, path, found.everything(project))
    for requirement in (*project.dependencies, *found.referred_to):
        if name_of(requirement) != project.name and with_source(requirement, settings, path).url:
            found.copied.append((requirement, "the project's source for it"))
    found.copied = [(with_source(r, settings, path), note) for r, note in found.copied]


def _has_pytest(listed: RequirementList) -> bool:
    return any("pytest" in requirement.name for requirement in listed.requirements)


def _maintainers_file(project: Project) -> list[RequirementList]:
    """A package that declares its dependencies elsewhere may keep its tools in requirements.txt."""
    file = project.folder / "requirements.txt"
    lists = [_file(project, file)] if file.is_file() and not project.requirements_file else []
    return list(filter(_has_pytest, lists))


def _add(
    found: SuiteRequirements,
    listed: RequirementList,
    project: Project,
    is_unneeded: Callable[[str], object],
) -> None:
    """Refer to the list if all of it is wanted. Otherwise copy the part that is."""
    own = {name_of(requirement) for requirement in project.dependencies}
    wanted = [
        requirement
        for requirement in listed.requirements
        if not is_unneeded(name_of(requirement))
        # A second bound on a dependency would keep the project's own bounds from being tried.
        and not (name_of(requirement) in own and requirement.specifier and not requirement.extras)
    ]
    others = [requirement for requirement in wanted if name_of(requirement) != project.name]
    itself = [extra for r in wanted if r not in others for extra in sorted(r.extras)]
    is_whole = len(wanted) == len(listed.requirements)
    if is_whole and project.name and listed.kind == "extra":
        found.extras.append(listed.name)
    elif is_whole and project.name and listed.kind == "group":
        found.groups.append(listed.name)
    elif is_whole and listed.kind == "file" and not found.file:
        found.file = project.folder / listed.name
    else:
        is_section = listed.kind in ("group", "extra")
        origin = f"the {listed.kind} {listed.name}" if is_section else listed.name
        found.copied += [(requirement, f"from {origin}") for requirement in others]
        found.extras += itself
        found.origins.add_all(listed.origins, project.folder)
        others = []
    found.referred_to += others + [r for extra in itself for r in project.extras.get(extra, ())]


def _add_undeclared(found: SuiteRequirements, project: Project, suite: ProjectSuite) -> None:
    known = found.everything(project)
    names = {*map(name_of, known), project.name, "pytest"}
    for plugin in filter(None, map(parse_requirement, suite.plugins)):
        if name_of(plugin) not in names:
            found.copied.append((plugin, "pytest's settings use it"))
            names.add(name_of(plugin))
    # Where the project lists what its tests need, an import that it omits comes with one of those,
    # unless it is an optional dependency.
    has_list = bool(found.extras or found.groups or len(known) > len(project.dependencies))
    optional = {name_of(r): r for extra in project.extras.values() for r in extra}
    unknown = []
    for name, module in suite.imports.items():
        if name in names:
            continue
        if name in optional:
            found.copied.append((optional[name], "the tests import it"))
        elif not has_list and package_of(module):
            found.copied.append((Requirement(name), "guess: the tests import it"))
        elif not has_list:
            unknown.append(module)
    if unknown:
        found.origins.remarks.append(unknown_remark(unknown))


def _lists_named(project: Project, names: tuple[str, ...]) -> list[RequirementList]:
    path, tool = project.folder / "pyproject.toml", table(project.pyproject, "tool")
    found = []
    for name in names:
        if name in table(project.pyproject, "dependency-groups"):
            found.append(RequirementList("group", name, _group(project, name)))
        if name in project.extras:
            found.append(RequirementList("extra", name, project.extras[name]))
        tables = {
            f"Poetry's group {name}": poetry.requirement_lines(
                table(tool, "poetry", "group", name, "dependencies")
                | table(tool, "poetry", f"{name}-dependencies")
            ),
            f"PDM's group {name}": lines_of(table(tool, "pdm", "dev-dependencies").get(name)),
            f"uv's {name}-dependencies": lines_of(table(tool, "uv").get(f"{name}-dependencies")),
        }
        for title, lines in tables.items():
            lines = list(lines)
            requirements_in((line for line in lines if line[0] != "-"), path)  # names a mistake
            if lines:
                found.append(_pip_list(title, lines, path))
    return found or list(_files_named(project, names))


def _files_named(project: Project, names: tuple[str, ...]) -> Iterator[RequirementList]:
    # A .txt beside a .in is compiled from it, with pins for one Python.
    patterns = (
        form.format(name) + end for end in (".in", ".txt") for name in names for form in _FILES
    )
    if file := next((file for pattern in patterns for file in project.folder.glob(pattern)), None):
        yield _file(project, file)


def _file(project: Project, file: Path) -> RequirementList:
    name = str(file.relative_to(project.folder))
    listed = RequirementsFile(project.folder)
    listed.read(file)
    # Its `-e .` would install the project twice, and its constraints would fix the versions.
    kind: Literal["file", "other"] = "other" if listed.sources or listed.constraints else "file"
    found = RequirementList(kind, name, read_requirements(file, project.folder, project.name))
    found.origins.add_file(file, project.folder)
    return found


def _pip_list(title: str, lines: list[str], path: Path) -> RequirementList:
    """Read a tool's list, which may have pip's options, paths and URLs among its requirements."""
    found = RequirementList("other", title, [])
    for line in lines:
        if requirement := named_requirement(line):
            found.requirements.append(requirement)
        elif _INDEX_OR_SOURCE.match(line):
            found.origins.add_line(line, path)
    return found


def _group(project: Project, name: str) -> list[Requirement]:
    path = project.folder / "pyproject.toml"
    return requirements_in(group_lines(path, project.pyproject, name), path)


def _lists_of_runners(project: Project) -> Iterator[RequirementList]:
    """Yield what tox or Hatch would install for the tests, or else setuptools."""
    tool = table(project.pyproject, "tool")
    hatch = table(tool, "hatch", "envs", "hatch-test") or table(tool, "hatch", "envs", "test")
    legacy = str(table(tool, "tox").get("legacy_tox_ini", ""))
    settings = (
        table(read_ini(project.folder / "tox.ini"), "testenv")
        or table(read_toml(project.folder / "tox.toml"), "env_run_base")
        or table(tool, "tox", "env_run_base")
        or table(parse_ini(legacy, project.folder / "pyproject.toml"), "testenv")
        or hatch
    )
    keys = ("deps", "dependencies", "extra-dependencies")
    lines = [line for key in keys for line in lines_of(settings.get(key))]
    # A line with a factor, as in `old: numpy<2`, is no requirement, and is left out.
    listed = _pip_list("Hatch" if settings is hatch else "tox", lines, project.folder / "tox.ini")
    if listed.requirements or listed.origins.lines:
        yield listed
    elif project.tests_require:
        yield RequirementList("other", "tests_require", project.tests_require)
    for line in lines:
        file = project.folder / re.sub(r"^-r\s*(\{tox_?(inidir|root)\}/)?", "", line)
        if line.startswith("-r") and file.is_file():
            yield _file(project, file)
    for name in _names(settings.get("extras") or settings.get("features")):
        if name in project.extras:
            yield RequirementList("extra", name, project.extras[name])
    for name in _names(settings.get("dependency_groups")):
        yield RequirementList("group", name, _group(project, name))


def _names(value: object) -> list[str]:
    return [name.strip() for line in lines_of(value) if ":" not in line for name in line.split(",")]
