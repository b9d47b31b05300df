"""Reading what a project declares: in pyproject.toml, setup.cfg, setup.py or requirements.txt."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from repromatrix.environments.requirements import RequirementsFile
from repromatrix.errors import UsageError
from repromatrix.scaffold import poetry
from repromatrix.scaffold.declarations import (
    lines_of,
    python_range,
    read_ini,
    requirements_in,
)
from repromatrix.scaffold.origins import egg_name
from repromatrix.scaffold.setup_py import setup_arguments
from repromatrix.toml import read_toml, table


@dataclass(frozen=True)
class Project:
    """Holds what a project says about itself."""

    folder: Path
    pyproject: dict[str, Any]
    name: str | None  # None if it is not a package, and so is not installed
    name_is_guess: bool
    requires_python: SpecifierSet
    classifiers: list[str]
    dependencies: list[Requirement]
    requirements_file: Path | None  # that the dependencies are from, if they are from one
    extras: dict[str, list[Requirement]]
    tests_require: list[Requirement]

    def main_module(self) -> str:
        """Guess the name by which the package is imported."""
        folders = (self.folder / "src", self.folder)
        names = [name for folder in folders for name in sorted(_top_level_names(folder))]
        others = [name for name in names if name not in ("setup", "noxfile", "conftest", "tests")]
        alike = [name for name in names if canonicalize_name(name) == self.name]
        return [*alike, *others, str(self.name).replace("-", "_")][0]


def read_project(folder: Path) -> Project:
    pyproject = read_toml(folder / "pyproject.toml")
    sources = {
        folder / "pyproject.toml": _from_poetry(pyproject) | _from_standard(pyproject, folder),
        folder / "setup.py": setup_arguments(folder / "setup.py"),
        folder / "setup.cfg": _from_setup_cfg(folder),
    }

    def declared(key: str) -> tuple[Any, Path]:
        """Return the first value for a `setup()` keyword, and the file that has it."""
        found = ((fields[key], path) for path, fields in sources.items() if fields.get(key))
        return next(found, (None, folder))

    name, path = declared("name")
    if name and not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", str(name), re.ASCII):
        raise UsageError(f"{path}: '{name}' is not a package's name. Use letters, digits and -.")
    is_package = _is_package(folder, pyproject, name)
    needs, path = declared("install_requires")
    dependencies = requirements_in(lines_of(needs), path)
    computed = sources[folder / "setup.py"].get("install_requires", ()) is None
    files = (folder / "requirements.txt", folder / "requirements" / "requirements.txt")
    file = next(filter(Path.is_file, files), files[0])
    if from_file := not needs and (computed or not is_package) and file.is_file():
        dependencies = read_requirements(file, folder)
    extras, path = declared("extras_require")
    for_tests, for_tests_path = declared("tests_require")
    return Project(
        folder=folder,
        pyproject=pyproject,
        name=canonicalize_name(str(name or _guess_name(folder))) if is_package else None,
        name_is_guess=not name,
        requires_python=python_range(*declared("python_requires")),
        classifiers=lines_of(declared("classifiers")[0]),
        dependencies=dependencies,
        requirements_file=file if from_file else None,
        extras={key: requirements_in(lines_of(v), path) for key, v in table(extras).items()},
        tests_require=requirements_in(lines_of(for_tests), for_tests_path),
    )


def read_requirements(path: Path, project: Path, own_name: str | None = None) -> list[Requirement]:
    """Of paths and git URLs, keep those with a name, and the project's own `-e .[extra]`."""
    listed = RequirementsFile(project)
    listed.read(path)
    lines = list(listed.requirements)
    for source in listed.sources:
        if source.location == ".":
            lines += [f"{own_name}[{','.join(source.extras)}]"] if own_name else []
        elif name := source.name or egg_name(source.location):
            url = source.location if source.is_git else f"file://{quote(source.location)}"
            lines.append(f"{name}[{','.join(source.extras)}] @ {url}")
    return requirements_in(lines, path)


def _from_standard(pyproject: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return `[project]` by the keywords of `setup()`, with the lists that setuptools reads in."""
    project, dynamic = (
        table(pyproject, "project"),
        table(pyproject, "tool", "setuptools", "dynamic"),
    )
    extras = table(dynamic, "optional-dependencies")
    fields = {
        "name": project.get("name"),
        "python_requires": project.get("requires-python"),
        "classifiers": project.get("classifiers"),
        "install_requires": project.get("dependencies")
        or _lines_in_files(table(dynamic, "dependencies").get("file"), folder),
        "extras_require": project.get("optional-dependencies")
        or {name: _lines_in_files(table(extras, name).get("file"), folder) for name in extras},
    }
    return {key: value for key, value in fields.items() if value}


def _from_poetry(pyproject: dict[str, Any]) -> dict[str, Any]:
    tool = table(pyproject, "tool", "poetry")
    dependencies = table(tool, "dependencies")
    return {
        "name": tool.get("name"),
        "python_requires": poetry.specifier(str(dependencies.get("python", ""))),
        "classifiers": tool.get("classifiers"),
        "install_requires": list(poetry.requirement_lines(dependencies)),
        "extras_require": tool.get("extras"),
    }


def _from_setup_cfg(folder: Path) -> dict[str, Any]:
    def entries(text: str) -> list[str]:
        if text.strip().startswith("file:"):
            return _lines_in_files(re.findall(r"[^\s,]+", text.partition(":")[2]), folder)
        # On one line, a semicolon parts requirements, unless it starts a marker.
        return lines_of(text if "\n" in text or re.search("['\"]", text) else text.split(";"))

    sections = read_ini(folder / "setup.cfg")
    fields = table(sections, "metadata") | table(sections, "options")
    extras = table(sections, "options.extras_require")
    return {
        "name": fields.get("name"),
        "python_requires": fields.get("python_requires"),
        "classifiers": fields.get("classifiers") or fields.get("classifier"),
        "install_requires": entries(fields.get("install_requires", "")),
        "tests_require": entries(fields.get("tests_require", "")),
        # `%(test)s` repeats another extra, which is read by its own name.
        "extras_require": {k: entries(re.sub(r"%\(.*\)s", "", v)) for k, v in extras.items()},
    }


def _lines_in_files(names: Any, folder: Path) -> list[str]:
    return [str(r) for name in lines_of(names) for r in read_requirements(folder / name, folder)]


def _is_package(folder: Path, pyproject: dict[str, Any], name: str | None) -> bool:
    tool = table(pyproject, "tool")
    if False in (table(tool, "poetry").get("package-mode"), table(tool, "uv").get("package")):
        return False
    if (folder / "setup.py").is_file() or (name and "build-system" in pyproject):
        return True
    # An application has a `[project]` too, but no package by that name.
    modules = map(canonicalize_name, _top_level_names(folder))
    return bool(name and ((folder / "src").is_dir() or canonicalize_name(name) in modules))


def _top_level_names(folder: Path) -> Iterator[str]:
    yield from (file.stem for file in folder.glob("*.py"))
    yield from (file.parent.name for file in folder.glob("*/__init__.py"))


def _guess_name(folder: Path) -> str:
    packages = [*folder.glob("src/*/__init__.py"), *folder.glob("*/__init__.py")]
    names = {file.parent.name for file in packages} - {"test", "tests"}
    name = names.pop() if len(names) == 1 else os.path.basename(folder.resolve())
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "project"
