"""Reading what a project declares: in pyproject.toml, setup.cfg, setup.py or requirements.txt."""

import ast
import fnmatch
import glob
import os
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from repromatrix.disk.files import read_toml, table
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.errors import UsageError
from repromatrix.matrix.scripts import defines_tests, top_statements
from repromatrix.packages.modules import package_of
from repromatrix.tools.init import declarations as poetry
from repromatrix.tools.init.declarations import lines_of, python_range, read_ini, requirements_in
from repromatrix.tools.init.origins import egg_name
from repromatrix.tools.init.script import modules_in, parse_script, third_party

# Reading the arguments of `setup()` from a setup.py, without running any of it.


def setup_arguments(path: Path) -> dict[str, Any]:
    """Return the keyword arguments. One that only running the file would give is None."""
    if not path.is_file():
        return {}
    nodes = sorted(ast.walk(parse_script(path)), key=lambda node: getattr(node, "lineno", 0))
    names: dict[str, Any] = {}
    arguments: dict[str, Any] = {}
    for node in nodes:
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                names[name] = _evaluate(value, names)
            case ast.AnnAssign(target=ast.Name(id=name), value=ast.expr() as value):
                names[name] = _evaluate(value, names)
            case ast.Assign(targets=[ast.Subscript(value=owner, slice=ast.Constant(value=key))]):
                if isinstance(mapping := _evaluate(owner, names), dict):
                    mapping[key] = _evaluate(node.value, names)
            case ast.Call(func=ast.Name(id="setup") | ast.Attribute(attr="setup")):
                arguments |= _keywords(node, names)
                for keyword in node.keywords:
                    if keyword.arg == "name" and not arguments["name"]:
                        arguments["name"] = _name_from_module(keyword.value, path.parent)
    return arguments


def _evaluate(node: ast.expr | None, names: dict[str, Any]) -> Any:
    match node:
        case ast.Constant(value=value):
            return value
        case ast.Name(id=name):
            return names.get(name)
        case ast.List(elts=items) | ast.Tuple(elts=items) | ast.Set(elts=items):
            return [value for item in items for value in _unpack(item, names)]
        case ast.Dict(keys=keys, values=values):
            pairs = zip(keys, values, strict=True)
            return {k.value: _evaluate(v, names) for k, v in pairs if isinstance(k, ast.Constant)}
        case ast.Call(func=ast.Name(id="dict")):
            return _keywords(node, names)
        case ast.Subscript(value=owner, slice=ast.Constant(value=key)):
            return (
                mapping.get(key) if isinstance(mapping := _evaluate(owner, names), dict) else None
            )
        case ast.BinOp(op=ast.Add()):
            left, right = _evaluate(node.left, names), _evaluate(node.right, names)
            return left + right if isinstance(left, list) and isinstance(right, list) else None
    return None


def _unpack(item: ast.expr, names: dict[str, Any]) -> list[Any]:
    if not isinstance(item, ast.Starred):
        return [_evaluate(item, names)]
    return inner if isinstance(inner := _evaluate(item.value, names), list) else []


def _keywords(call: ast.Call, names: dict[str, Any]) -> dict[str, Any]:
    found = {}
    for keyword in call.keywords:
        value = _evaluate(keyword.value, names)
        if keyword.arg:
            found[keyword.arg] = value
        elif isinstance(value, dict):
            found |= value
    return found


def _name_from_module(node: ast.expr, folder: Path) -> str | None:
    """`about["__title__"]` and `mylib.__title__` stand for a constant in one of the modules."""
    constant = re.findall(r"\w+", ast.unparse(node))[-1:]
    for module in sorted([*folder.glob("*/_*.py"), *folder.glob("src/*/_*.py")]):
        assignments = re.findall(r"(?m)^(\w+) *= *['\"]([\w.-]+)", module.read_text("latin-1"))
        for name, value in assignments:
            if name in constant:
                return str(value)
    return None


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


# Finding a project's tests, as pytest would.


_NEVER_TESTS = re.compile(r"\..*|.*\.egg|build|dist|node_modules|venv|__pycache__")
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


@dataclass(frozen=True)
class ProjectSuite:
    """Holds where a project's tests are, and what they show that they need."""

    paths: list[str]  # from the project's folder; none if it has no tests
    ignored: list[str]
    options: list[str]  # those that the project's settings add
    plugins: list[str]
    # The modules that a test file cannot be collected without, by the name of their package.
    imports: dict[str, str]


def find_suite(folder: Path, only: Path | None = None) -> ProjectSuite:
    """`only` is a file or a folder of tests that the user has named."""
    settings = _pytest_settings(folder)
    options = _words(settings.get("addopts"))
    patterns = _words(settings.get("python_files")) or ["test_*.py", "*_test.py"]
    code = list(_python_files(folder, _words(settings.get("norecursedirs"))))
    tests = [file for file in code if any(map(file.match, patterns))]
    named = [os.path.relpath(only, folder)] if only else _test_paths(settings, options, folder)
    paths, ignored = (named, []) if named else _discover(tests, options)
    if not _under(tests, paths) and not any("doctest" in o or o == "--pyargs" for o in options):
        # pytest collects a file of any name when it is named on the command line.
        tests = [
            file
            for file in _under(code, paths or ["."])
            if (only or "test" in str(file)) and defines_tests(folder / file)
        ]
        paths, ignored = list(map(str, tests)), []
    collected = set(_under(tests, paths)) - set(_under(tests, ignored))
    conftests = {parent / "conftest.py" for file in collected for parent in file.parents}
    modules = {m for file in collected | conftests for m in _imports_at_top(folder / file)}
    own = {part.partition(".")[0] for file in code for part in file.parts}
    plugins = [n for n, sign in _PLUGINS.items() if _any_match(sign, [*settings, *options])]
    plugins += _words(settings.get("required_plugins"))
    imports = {package_of(m) or canonicalize_name(m): m for m in sorted(third_party(modules - own))}
    return ProjectSuite(paths, ignored, options, plugins, imports)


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


def _any_match(pattern: str, words: list[str]) -> bool:
    return any(re.match(pattern, word) for word in words)


def _python_files(folder: Path, skipped: list[str]) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        here = Path(parent)
        folders[:] = sorted(
            name
            for name in folders
            if not _NEVER_TESTS.fullmatch(name)
            and not any(fnmatch.fnmatch(name, pattern) for pattern in skipped)
            and not any((here / name / sign).exists() for sign in ("pyvenv.cfg", "conda-meta"))
        )
        yield from ((here / n).relative_to(folder) for n in sorted(names) if n.endswith(".py"))


def _test_paths(settings: dict[str, Any], options: list[str], folder: Path) -> list[str]:
    patterns = _words(settings.get("testpaths"))
    if "--pyargs" in options:  # then they are names of modules
        return patterns
    return [
        p for text in patterns for p in sorted(glob.glob(text, root_dir=folder, recursive=True))
    ]


def _discover(tests: list[Path], options: list[str]) -> tuple[list[str], list[str]]:
    """Return the paths to collect, and those to ignore in them."""
    folders = sorted({str(folder) for file in tests for folder in file.parents})
    ignored = list(filter(_SELDOM_TESTS.fullmatch, folders))
    kept = sorted({file.parts[0] for file in tests if not _under([file], ignored)})
    if len(kept) > 1 or _any_match("--doctest", options):
        return ["."], ignored
    return kept, []


def _under(files: list[Path], paths: list[str]) -> list[Path]:
    return [file for file in files if any(map(file.is_relative_to, paths))]


def _imports_at_top(file: Path) -> set[str]:
    """An import inside `try`, a function, or after `importorskip` may be of an optional package."""
    needed: list[ast.AST] = []
    for node in top_statements(file):
        if isinstance(node, (ast.Expr, ast.Assign)) and "importorskip(" in ast.unparse(node):
            break
        needed.append(node)
    return modules_in(needed)
