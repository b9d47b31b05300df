"""Finding a project's tests, as pytest would."""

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

from packaging.utils import canonicalize_name

from repromatrix.matrix.scripts import defines_tests, top_statements
from repromatrix.packages import package_of
from repromatrix.scaffold.declarations import read_ini
from repromatrix.scaffold.imports import modules_in, third_party
from repromatrix.toml import read_toml, table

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
