"""Finding the script in a command, and refusing one that would pass without running its tests."""

import ast
import os
import re
from collections.abc import Sequence
from pathlib import Path

from repromatrix.disk.files import is_test_file

# The first line of a script that `init --from` saves. Such files exist, so it must never change.
REPORT_MARK = "# Taken from a bug report by `repromatrix init`."
_RUNS_TESTS = re.compile(r"main|run_?tests?|run_module_suite|TextTestRunner|globals|locals|vars")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_WORK = (ast.For, ast.While, ast.With, ast.Assert, ast.Raise)


def script_position(command: Sequence[str]) -> int | None:
    """Return the index of the script or the module that a Python command runs, if it has one."""
    if not re.fullmatch(r"(.*/)?python[\d.]*", command[0]):
        return None
    index = 1
    while index < len(command) and command[index].startswith("-"):
        if re.fullmatch(r"-\w*c", command[index]):
            return None
        index += 2 if command[index] in ("-W", "-X") else 1
    return index if index < len(command) else None


def is_notebook(path: str | Path) -> bool:
    return str(path).lower().endswith(".ipynb")


def is_python(path: str | Path) -> bool:
    """Whether its name is that of a Python script or a notebook."""
    return str(path).lower().endswith((".py", ".ipynb"))


def is_from_a_report(script: Path) -> bool:
    if not (os.path.isfile(script) and os.access(script, os.R_OK)):
        return False
    with script.open("rb") as file:
        # The user may have put a header of their own above it.
        return REPORT_MARK.encode() in file.read(1 << 16)


def defines_tests(script: Path) -> bool:
    return any(map(_is_test, top_statements(script)))


def top_statements(script: Path) -> list[ast.stmt]:
    try:
        return ast.parse(script.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return []  # running it will tell


def unrun_tests(script: Path, body: Sequence[ast.stmt] = ()) -> str | None:
    """Say why running this file with Python would leave its tests unchecked, if it would.

    `body` stands for a file that is not written yet.
    """
    defined = {}
    top: list[ast.AST] = []
    for statement in body or top_statements(script):
        if isinstance(statement, _DEFINITIONS):
            defined[statement.name] = statement
        else:
            top += ast.walk(statement)

    reached, used, called = list(top), set(), set()
    for node in reached:  # which grows by each definition that it names
        if isinstance(node, ast.Name) and node.id in defined and node.id not in used:
            used.add(node.id)
            reached += ast.walk(defined[node.id])
        elif isinstance(node, ast.Call):
            called.add(ast.unparse(node.func))
        elif isinstance(node, ast.Expr) and ast.unparse(node).startswith("pytest.main("):
            return "drops the result of pytest.main(), so it would pass whatever its tests do"

    tests = {name for name, node in defined.items() if _is_test(node)}
    library_calls = {name.rpartition(".")[2] for name in called - used}
    has_main = any(isinstance(n, ast.Compare) and "__main__" in ast.unparse(n) for n in top)
    if not tests or tests & used or has_main or any(map(_RUNS_TESTS.fullmatch, library_calls)):
        return None
    # A training script may define `test(model)`, and have no use for it.
    does_work = library_calls & {"print", "record"} or any(isinstance(n, _WORK) for n in reached)
    if does_work and not is_test_file(script.name.lower()):
        return None
    return "defines tests and never runs them, so it would always pass"


def _is_test(node: ast.stmt) -> bool:
    if isinstance(node, ast.ClassDef):
        named = node.name.startswith("Test") or any("Test" in ast.unparse(b) for b in node.bases)
        return named and (bool(node.bases) or any(map(_is_test, node.body)))
    return isinstance(node, _DEFINITIONS) and node.name.startswith("test")
