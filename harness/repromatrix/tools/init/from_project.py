"""Drafting a matrix for a project: its suite, on its highest and lowest bounds."""

import copy
import os
import re
from pathlib import Path

from more_itertools import map_reduce
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from repromatrix.disk.files import PROJECT_FILES
from repromatrix.errors import UsageError
from repromatrix.matrix.scripts import unrun_tests
from repromatrix.packages.frameworks import framework_of
from repromatrix.packages.pythons import python_of
from repromatrix.tools.init.drafts import Draft, DraftEntry, DraftValue, case_name
from repromatrix.tools.init.project import Project
from repromatrix.tools.init.requirements import (
    allowed_pythons,
    package_entries,
    python_for,
    relative_path,
    with_extras,
)
from repromatrix.tools.init.script import read_script_header
from repromatrix.tools.init.suite import MAINTAINERS_LISTS, ProjectSuite, SuiteRequirements
from repromatrix.util.versions import name_of

_USUAL_OLDEST = 10  # the minor version of Python to start at, if a project names none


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
        stack.packages = package_entries(_without_tools_floors(project, needs), pythons[0], matrix)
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


def _without_tools_floors(
    project: Project, needs: SuiteRequirements
) -> list[tuple[Requirement, str]]:
    """Keep only the lower bounds that users rely on: an old test tool could hide the answer."""
    relied_on = set(map(name_of, project.dependencies))
    for name, extra in project.extras.items():
        if name not in MAINTAINERS_LISTS:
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
