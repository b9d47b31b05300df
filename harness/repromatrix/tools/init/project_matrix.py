"""Writing the text of a matrix file for a project: its suite, on its lowest and highest bounds."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from more_itertools import map_reduce
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from repromatrix.errors import UsageError
from repromatrix.packages.frameworks import framework_of
from repromatrix.tools.init.drafts import (
    DraftValue,
    case_name,
    package_lines,
    python_for,
    supported_pythons,
    yaml_line,
    yaml_list,
    yaml_text,
)
from repromatrix.tools.init.origins import Origins, package_entries, relative_path, stack_lines
from repromatrix.tools.init.project import Project, ProjectSuite, find_suite, read_project
from repromatrix.tools.init.suite_requirements import (
    MAINTAINERS_LISTS,
    SuiteRequirements,
    suite_requirements,
)
from repromatrix.util.versions import name_of

_HEADING = """\
# `repromatrix plan` lists the cells, and `repromatrix run` runs them.
version: 1
"""
_TARGETS = """\
targets:
  cpu: {}
  # gpu: {gpu: any}  # for a suite that uses the GPU
"""


def project_matrix(
    folder: Path, only: Path | None, path: Path, day: str | None
) -> tuple[str, Origins]:
    """`only` names the tests to run, if not all. `path` is the matrix file's."""
    project, suite, home = read_project(folder), find_suite(folder, only), path.parent
    if not suite.paths and (only or not project.name):
        raise UsageError(
            f"{only or folder}: has no tests, such as a test_*.py, and is not a package. "
            "Name a script or a notebook, as in `repromatrix init bug.py`."
        )
    needs = suite_requirements(project, suite)
    if needs.file and needs.origins.lines:  # a stack has one requirements file
        needs.origins.lines.insert(0, f"-r {os.path.abspath(needs.file)}")
    pythons, about_pythons = _pythons(project, day)

    def packages(python: str, is_lowest: bool = False) -> dict[str, DraftValue]:
        return _packages(project, needs, home, python, is_lowest)

    shared = list(_shared_settings(project, needs, path, day))
    lines = [_HEADING, "stacks:"]
    # A requirement for some Pythons only splits the stack, since `packages` has no markers.
    for group in map_reduce(pythons, lambda python: str(packages(python))).values():
        name = "highest" if pythons[-1] in group else f"highest-{group[-1]}"
        lines.append(yaml_line(1, name, note="the newest releases that the requirements allow"))
        lines.append(yaml_line(2, "python", yaml_list(group), about_pythons))
        lines += [*shared, *_package_lines(project, packages(group[0])), ""]
    if project.name or _has_lower_bounds(project):
        oldest = "the oldest, since old releases have no wheels for new Pythons"
        lines.append(yaml_line(1, "lowest", note="shows whether the lower bounds are true"))
        lines.append(yaml_line(2, "python", pythons[0], oldest))
        lines.append(yaml_line(2, "resolution", "lowest-direct"))
        lines += [*shared, *_package_lines(project, packages(pythons[0], is_lowest=True)), ""]
    name = case_name(only) if only and only.is_file() else "tests"
    lines += [_TARGETS, "cases:", *_case(project, suite, name, home), ""]
    return "\n".join(lines), needs.origins


def _pythons(project: Project, day: str | None) -> tuple[list[str], str]:
    """Return the Pythons to try, and a comment if they are a guess."""
    requires, classifiers = project.requires_python, project.classifiers
    if requires or any("Python :: 3." in classifier for classifier in classifiers):
        return supported_pythons(requires, classifiers, day, str(project.folder)), ""
    return [python_for(day)], "guess: no requires-python says which Pythons are supported"


def _has_lower_bounds(project: Project) -> bool:
    clauses = (clause for requirement in project.dependencies for clause in requirement.specifier)
    return any(clause.operator in (">=", ">", "~=") for clause in clauses)


def _shared_settings(
    project: Project, needs: SuiteRequirements, path: Path, day: str | None
) -> Iterator[str]:
    if day:
        yield yaml_line(2, "as_of", day)
    yield from stack_lines(needs.origins, path)
    has_framework = any(map(framework_of, map(name_of, needs.everything(project))))
    if has_framework and not needs.origins.cudas:
        yield "    # cuda: none  # takes the framework's CPU build, which is far smaller"
    if needs.file and not needs.origins.lines:
        yield yaml_line(2, "requirements", yaml_text(os.path.relpath(needs.file, path.parent)))
    if needs.groups:
        yield yaml_line(2, "groups", yaml_list(needs.groups))


def _packages(
    project: Project, needs: SuiteRequirements, home: Path, python: str, is_lowest: bool
) -> dict[str, DraftValue]:
    entries = {}
    if project.name:
        extras = f"[{','.join(sorted(set(needs.extras)))}]" if needs.extras else ""
        note = "guess: setup.py computes its name" if project.name_is_guess else ""
        location = yaml_text(relative_path(project.folder, home))
        entries[project.name + extras] = DraftValue(location, note)
    copied = needs.copied
    if is_lowest:
        promised = _promised(project)
        copied = [(r if name_of(r) in promised else _without_floor(r), note) for r, note in copied]
    return entries | package_entries(copied, python, home)


def _package_lines(project: Project, packages: dict[str, DraftValue]) -> list[str]:
    lines = package_lines(packages)
    others = []
    for key, value in packages.items():
        name = key.partition("[")[0]
        if name != project.name and value.text.startswith((".", '".')):
            others.append(name)
    if project.name and others:
        why = "each is built from a copy, and the project asks for the original"
        lines.append(yaml_line(2, "override", yaml_list(others), why))
    return lines


def _promised(project: Project) -> set[str]:
    """Name the packages whose bounds users rely on.

    Others stay new, since an old test tool could fail the cell and hide the answer.
    """
    for_users = (extra for name, extra in project.extras.items() if name not in MAINTAINERS_LISTS)
    return {name_of(r) for requirements in (project.dependencies, *for_users) for r in requirements}


def _without_floor(requirement: Requirement) -> Requirement:
    lifted = Requirement(str(requirement))
    kept = (str(clause) for clause in requirement.specifier if clause.operator not in (">=", ">"))
    lifted.specifier = SpecifierSet(",".join(kept))
    return lifted


def _case(project: Project, suite: ProjectSuite, name: str, home: Path) -> Iterator[str]:
    def from_home(path: str) -> str:
        exists = (project.folder / path).exists()  # with --pyargs it is a module's name
        return os.path.relpath(project.folder / path, home) if exists else path

    if not suite.paths:
        assert project.name
        command = json.dumps(["python", "-c", f"import {project.main_module()}"])
        yield yaml_line(1, "import", note="no tests were found, so this only imports the package")
        yield yaml_line(2, "run", command)
        return
    arguments = [*map(from_home, suite.paths), *(f"--ignore={from_home(p)}" for p in suite.ignored)]
    note = ""
    if any(option.startswith("--cov") for option in suite.options):
        arguments.append("--no-cov")
        note = "one cell cannot reach a coverage floor that was set for all"
    is_path = len(arguments) == 1 and (home / arguments[0]).exists()
    yield yaml_line(1, name)
    yield yaml_line(2, "pytest", yaml_text(arguments[0]) if is_path else yaml_list(arguments), note)
    yield yaml_line(2, "timeout", "30m")
    if not project.folder.resolve().is_relative_to(home.resolve()):
        folder = yaml_list([relative_path(project.folder, home)])
        yield yaml_line(2, "mounts", folder, "for pytest's settings and conftest.py")
    yield "    # network: true  # if the tests download anything"
