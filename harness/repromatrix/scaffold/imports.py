"""Finding the packages that a script or a notebook needs, without running it."""

import ast
import json
import re
import sys
from collections.abc import Collection, Iterable
from pathlib import Path

from packaging.utils import canonicalize_name

from repromatrix.errors import UsageError
from repromatrix.files import read_text
from repromatrix.incell.repromatrix_notebook import without_setup
from repromatrix.matrix.scripts import is_notebook
from repromatrix.packages import providers_of

_MAGIC = re.compile(r"(?m)^\s*(\w+ *= *)?(%%?[a-z]|![\w./])")
_IMPORT = re.compile(r"(?m)^\s*(?:from (\w+)[\w.]* import |import ([\w.][\w., ]*)(?=[#;]|$))")


def packages_for(modules: Iterable[str], named: Collection[str]) -> tuple[list[str], list[str]]:
    """Return the packages to add to those `named`, and the modules whose package is not known.

    A module's own name is never taken for its package's, since anybody can publish under it.
    """
    added, unknown = [], []
    for module in sorted(modules):
        providers = providers_of(module)
        if any(name in named for name in providers or [canonicalize_name(module)]):
            continue
        if providers:
            added.append(providers[0])
        else:
            unknown.append(module)
    return added, unknown


def unknown_remark(modules: Iterable[str]) -> str:
    return (
        f"No package is known for these imports, and none is guessed: {', '.join(modules)}. "
        "If the stack lacks one, add it to 'packages'."
    )


def third_party(modules: Iterable[str]) -> set[str]:
    return {m for m in modules if m[0] != "_"} - sys.stdlib_module_names - {"repromatrix"}


def imported_modules(script: Path) -> set[str]:
    """List the third-party modules that the script, and the modules beside it, import."""
    modules: set[str] = set()
    pending = [script]
    while pending:
        for module in modules_in(ast.walk(parse_script(pending.pop()))) - modules:
            modules.add(module)
            pending += [file for file in [script.parent / f"{module}.py"] if file.is_file()]
    own = {file.stem for file in script.parent.glob("*.py")}
    own |= {file.parent.name for file in script.parent.glob("*/*.py")}
    if is_notebook(script):
        code, _ = without_setup(notebook_code(script))
        if _MAGIC.search(code):
            modules.add("IPython")  # which runs its % and ! commands
    return third_party(modules - own)


def parse_script(script: Path) -> ast.Module:
    """Of a notebook, parse only the import lines, since its cells need not be valid Python."""
    if is_notebook(script):
        lists = (one or several for one, several in _IMPORT.findall(notebook_code(script)))
        names = (name for text in lists for name in re.findall(r"(?:^|,) *([^\W\d]\w*)", text))
        return ast.Module([ast.Import([ast.alias(name)]) for name in names], [])
    try:
        return ast.parse(script.read_bytes(), str(script))
    except OSError as error:
        raise UsageError(f"{script}: cannot be read: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", error)
        rule = "It must be Python 3." if script.name == "setup.py" else "A case is a Python script."
        raise UsageError(f"{script}:{line}: {problem}. {rule}") from None


def modules_in(nodes: Iterable[ast.AST]) -> set[str]:
    """Return the top-level modules that the import statements among `nodes` name."""
    names = set()
    for node in nodes:
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    # `google` is shared by many packages, so its next part is kept.
    return {".".join(name.split(".")[: 1 + name.startswith("google.")]) for name in names}


def notebook_code(notebook: Path) -> str:
    try:
        cells = json.loads(read_text(notebook, 1 << 30))["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{notebook}: is not a notebook of format 4. Open it in Jupyter, and save it again."
        ) from None
