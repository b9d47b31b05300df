"""Reading what a project declares: in pyproject.toml, setup.cfg, setup.py or requirements.txt."""

import ast
import configparser
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote

from more_itertools import takewhile_inclusive
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.files import read_text, read_toml, table
from repromatrix.environments.requirements import RequirementsFile, url_of
from repromatrix.errors import UsageError
from repromatrix.tools.init.requirements import (
    egg_name,
    lines_of,
    python_range,
    requirements_in,
    with_extras,
)
from repromatrix.tools.init.script import modules_of_folder, parse_script

# A project's metadata, under the names of `setup()`'s keywords.
Fields = dict[str, Any]


@dataclass
class RequirementList:
    """One of a project's lists of requirements."""

    kind: Literal["group", "extra", "file", "other"]  # a stack can refer to all but the last
    name: str
    requirements: list[Requirement]
    # pip's options, and paths and URLs with no name, each with the file that it is from.
    other_lines: list[tuple[str, Path]] = field(default_factory=list)


class Project:
    """What a project says about itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.pyproject_path = folder / "pyproject.toml"
        self.pyproject = read_toml(self.pyproject_path)
        setup = _from_setup_py(folder / "setup.py")
        self._sources = [
            (_from_pyproject(self.pyproject, folder), self.pyproject_path),
            (_from_poetry(table(self.pyproject, "tool", "poetry")), self.pyproject_path),
            (setup, folder / "setup.py"),
            (_from_setup_cfg(folder), folder / "setup.cfg"),
        ]

        name, path = self._declared("name")
        if name and not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", str(name), re.ASCII):
            raise UsageError(
                f"{path}: '{name}' is not a package's name. Use letters, digits and -."
            )
        self.name_is_guess = not name
        self.name = None  # if it is not a package, and so is not installed
        if self._is_package(name):
            self.name = canonicalize_name(str(name or _guess_name(folder)))

        self.requires_python = python_range(*self._declared("python_requires"))
        self.classifiers = lines_of(self._declared("classifiers")[0])
        self.tests_require = requirements_in(*self._declared("tests_require"))
        extras, path = self._declared("extras_require")
        self.extras = {key: requirements_in(lines, path) for key, lines in table(extras).items()}

        self.dependencies = requirements_in(*self._declared("install_requires"))
        self.requirements_file = None  # that the dependencies are from, if they are from one
        is_computed = setup.get("install_requires", ()) is None
        if not self.dependencies and (is_computed or not self.name):
            for file in (folder / "requirements.txt", folder / "requirements/requirements.txt"):
                if file.is_file():
                    self.requirements_file = read_requirements(file, folder)
                    self.dependencies = self.requirements_file.requirements
                    break

    def _declared(self, key: str) -> tuple[Any, Path]:
        """Return the first value for a key, and the file that has it."""
        for fields, path in self._sources:
            if fields.get(key):
                return fields[key], path
        return None, self.folder

    def _is_package(self, name: str | None) -> bool:
        tool = table(self.pyproject, "tool")
        if False in (table(tool, "poetry").get("package-mode"), table(tool, "uv").get("package")):
            return False
        if (self.folder / "setup.py").is_file():
            return True
        if not name:
            return False
        # An application has a `[project]` too, but no package by that name.
        has_module = canonicalize_name(name) in map(
            canonicalize_name, modules_of_folder(self.folder)
        )
        return has_module or "build-system" in self.pyproject or (self.folder / "src").is_dir()

    def main_module(self) -> str:
        """Guess the name by which the package is imported."""
        modules = sorted(modules_of_folder(self.folder / "src"))
        modules += sorted(
            modules_of_folder(self.folder) - {"setup", "noxfile", "conftest", "tests"}
        )
        for module in modules:
            if canonicalize_name(module) == self.name:
                return module
        return modules[0] if modules else str(self.name).replace("-", "_")


def _guess_name(folder: Path) -> str:
    packages = [*folder.glob("src/*/__init__.py"), *folder.glob("*/__init__.py")]
    names = {file.parent.name for file in packages} - {"test", "tests"}
    name = names.pop() if len(names) == 1 else folder.resolve().name
    return re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-") or "project"


def read_requirements(path: Path, folder: Path, own_name: str | None = None) -> RequirementList:
    """Read a requirements file of the project in `folder`. Its `-e .[extra]` gets `own_name`."""
    listed = RequirementsFile(folder)
    listed.read(path)
    named = list(listed.requirements)
    others = listed.options + [f"-f {link}" for link in listed.find_links]
    for source in listed.sources:
        if source.location == ".":
            if own_name:
                named.append(with_extras(own_name, source.extras))
        elif name := source.name or egg_name(source.location):
            url = source.location if source.is_git else f"file://{quote(source.location)}"
            named.append(f"{with_extras(name, source.extras)} @ {url}")
        else:
            others.append(with_extras(source.location, source.extras))
    return RequirementList(
        # Its `-e .` would install the project twice, and its constraints would fix the versions.
        "other" if listed.sources or listed.constraints else "file",
        os.path.relpath(path, folder),
        requirements_in(named, path),
        [(line, folder / path.name) for line in others],  # since their paths start at `folder`
    )


def _lines_in_files(names: Any, folder: Path) -> list[str]:
    lines: list[str] = []
    for name in lines_of(names):
        lines += map(str, read_requirements(folder / name, folder).requirements)
    return lines


def _from_pyproject(pyproject: dict[str, Any], folder: Path) -> Fields:
    """Read `[project]`, with the lists that setuptools takes from files."""
    project = table(pyproject, "project")
    dynamic = table(pyproject, "tool", "setuptools", "dynamic")
    dynamic_extras = {}
    for name, entry in table(dynamic, "optional-dependencies").items():
        dynamic_extras[name] = _lines_in_files(table(entry).get("file"), folder)
    dynamic_dependencies = _lines_in_files(table(dynamic, "dependencies").get("file"), folder)
    return {
        "name": project.get("name"),
        "python_requires": project.get("requires-python"),
        "classifiers": project.get("classifiers"),
        "install_requires": project.get("dependencies") or dynamic_dependencies,
        "extras_require": project.get("optional-dependencies") or dynamic_extras,
    }


def _from_poetry(poetry: dict[str, Any]) -> Fields:
    dependencies = table(poetry, "dependencies")
    return poetry | {
        "python_requires": poetry_specifier(dependencies.get("python")),
        "install_requires": poetry_lines(dependencies),
        "extras_require": poetry.get("extras"),
    }


def poetry_lines(dependencies: dict[str, Any]) -> list[str]:
    """Translate one of Poetry's tables of dependencies into standard requirements."""
    lines = []
    for name, value in dependencies.items():
        entries = value if isinstance(value, list) else [value]
        for entry in entries:
            if not isinstance(entry, dict):
                entry = {"version": entry}
            if name != "python" and not entry.get("optional"):
                lines.append(_poetry_line(name, entry))
    return lines


def _poetry_line(name: str, entry: dict[str, Any]) -> str:
    line = with_extras(name, entry.get("extras", ()))
    url = url_of(entry)
    line += f" @ {url}" if url else poetry_specifier(entry.get("version"))
    clauses = re.findall(r"([<>=!~]+)([^,]+)", poetry_specifier(entry.get("python")))
    markers = [f"python_version {operator} '{version}'" for operator, version in clauses]
    if "platform" in entry:
        markers.append(f"sys_platform == '{entry['platform']}'")
    if "markers" in entry:
        markers.append(f"({entry['markers']})")
    return f"{line} ; {' and '.join(markers)}" if markers else line


def poetry_specifier(constraint: object) -> str:
    """Standard specifiers have no "or", so of `~2.7 || ^3.6` the last alternative is taken."""
    clauses = []
    last = str(constraint).rpartition("|")[2]
    for operator, version in re.findall(r"([<>=!~^]*) *(\d[\w.*+!]*)", last):
        if operator in ("^", "~"):
            numbers = list(map(int, re.findall(r"(?:^|\.)(\d+)", version)))
            if operator == "~":  # it fixes the major and the minor
                fixed = numbers[:2]
            else:  # it fixes all up to the first that is not 0
                fixed = list(takewhile_inclusive(lambda number: number == 0, numbers))
            fixed[-1] += 1
            clauses.append(f">={version.removesuffix('.*')},<{'.'.join(map(str, fixed))}")
        elif operator in ("", "="):
            clauses.append(f"=={version}")
        else:
            clauses.append(operator + version)
    return ",".join(clauses)


def _from_setup_cfg(folder: Path) -> Fields:
    def entries(text: str) -> list[str]:
        if text.strip().startswith("file:"):
            return _lines_in_files(re.findall(r"[^\s,]+", text.partition(":")[2]), folder)
        # On one line, a semicolon separates requirements, unless it starts a marker.
        return lines_of(text if re.search("[\n'\"]", text) else text.split(";"))

    sections = read_ini(folder / "setup.cfg")
    fields = table(sections, "metadata") | table(sections, "options")
    extras = {}
    for name, text in table(sections, "options.extras_require").items():
        # `%(test)s` repeats another extra, which is read by its own name.
        extras[name] = entries(re.sub(r"%\(.*\)s", "", text))
    return fields | {
        "classifiers": fields.get("classifiers") or fields.get("classifier"),
        "install_requires": entries(fields.get("install_requires", "")),
        "tests_require": entries(fields.get("tests_require", "")),
        "extras_require": extras,
    }


def read_ini(path: Path) -> dict[str, dict[str, str]]:
    return parse_ini(read_text(path), path) if path.is_file() else {}


def parse_ini(text: str, path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text, str(path))
    except configparser.Error as error:
        raise UsageError(f"{path}: {' '.join(error.message.split())}. Correct it.") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def _from_setup_py(path: Path) -> Fields:
    """Read `setup()`'s keywords without running the file. One that it computes is None."""
    if not path.is_file():
        return {}
    variables: dict[str, Any] = {}
    fields: Fields = {}
    for node in sorted(ast.walk(parse_script(path)), key=lambda node: getattr(node, "lineno", 0)):
        match node:
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), value=ast.expr()):
                variables[name] = _evaluate(node.value, variables)
            case ast.Assign([ast.Subscript(owner, ast.Constant(key))]):
                table(_evaluate(owner, variables))[str(key)] = _evaluate(node.value, variables)
            case ast.Call(ast.Name("setup") | ast.Attribute(attr="setup")):
                fields |= _keywords(node, variables)
                for keyword in node.keywords:
                    if keyword.arg == "name" and not fields["name"]:
                        fields["name"] = _name_from_module(keyword.value, path.parent)
    return fields


def _evaluate(node: ast.expr | None, variables: dict[str, Any]) -> Any:
    """Return the value of constants, lists and dicts, and None for anything else."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            values = []
            for item in items:
                if not isinstance(item, ast.Starred):
                    values.append(_evaluate(item, variables))
                elif isinstance(inner := _evaluate(item.value, variables), list):
                    values += inner
            return values
        case ast.Dict(keys, items):
            mapping = {}
            for key, item in zip(keys, items, strict=True):
                if isinstance(key, ast.Constant):
                    mapping[key.value] = _evaluate(item, variables)
            return mapping
        case ast.Call(ast.Name("dict")):
            return _keywords(node, variables)
        case ast.Subscript(owner, ast.Constant(index)):
            return table(_evaluate(owner, variables)).get(str(index))
        case ast.BinOp(op=ast.Add()):
            left, right = _evaluate(node.left, variables), _evaluate(node.right, variables)
            if isinstance(left, list) and isinstance(right, list):
                return left + right
    return None


def _keywords(call: ast.Call, variables: dict[str, Any]) -> Fields:
    found = {}
    for keyword in call.keywords:
        value = _evaluate(keyword.value, variables)
        found.update({keyword.arg: value} if keyword.arg else table(value))
    return found


def _name_from_module(node: ast.expr, folder: Path) -> str | None:
    """`about["__title__"]` and `mylib.__title__` stand for a constant in one of the modules."""
    last_word = re.findall(r"\w+", ast.unparse(node))[-1:]
    for module in sorted([*folder.glob("*/_*.py"), *folder.glob("src/*/_*.py")]):
        # Any bytes are Latin-1, and a package's name is ASCII.
        assignments = re.findall(r"(?m)^(\w+) *= *['\"]([\w.-]+)", module.read_text("latin-1"))
        for name, value in assignments:
            if name in last_word:
                return str(value)
    return None
