"""Finding the packages that a script or a notebook needs, without running it."""

import ast
import json
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement

from repromatrix.errors import UsageError
from repromatrix.files import read_text
from repromatrix.incell.repromatrix_notebook import pip_arguments, without_setup
from repromatrix.matrix import values
from repromatrix.packages import package_of
from repromatrix.scaffold.declarations import parse_requirement

_MAGIC = re.compile(r"(?m)^\s*(\w+ *= *)?(%%?[a-z]|![\w./])")
_IMPORT = re.compile(r"(?m)^\s*(?:from (\w+)[\w.]* import |import ([\w.][\w., ]*)(?=[#;]|$))")
_PIP_OPTIONS_WITH_VALUE = re.compile(r"-[rcefit]|--.*(url|links|requirement|constraint|binary)")


def distributions_of(modules: Iterable[str]) -> list[str]:
    """Name each module's package. For one that the table lacks, this is a guess."""
    return sorted({package_of(m) or values.package_name(m) for m in _third_party(modules)})


def _third_party(modules: Iterable[str]) -> set[str]:
    return {m for m in modules if m[0] != "_"} - sys.stdlib_module_names - {"repromatrix"}


def imported_distributions(script: Path) -> list[str]:
    return distributions_of(imported_modules(script))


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
    if script.suffix == ".ipynb":
        code, _ = without_setup(_notebook_code(script))
        if _MAGIC.search(code):
            modules.add("IPython")  # which runs its % and ! commands
    return _third_party(modules - own)


def installed_by(script: Path) -> Iterator[Requirement]:
    """Yield what a notebook's `%pip install` lines ask for."""
    code = _notebook_code(script) if script.suffix == ".ipynb" else ""
    for arguments in pip_arguments(code):
        words = [word.strip("'\"") for word in arguments.partition(" #")[0].split()]
        for before, word in zip(["", *words], words, strict=False):
            requirement = parse_requirement(word)
            if (
                requirement
                and not word.endswith((".whl", ".txt"))
                and not _PIP_OPTIONS_WITH_VALUE.fullmatch(before)
            ):
                yield requirement


def parse_script(script: Path) -> ast.Module:
    """Of a notebook, parse only the import lines, since its cells need not be valid Python."""
    if script.suffix == ".ipynb":
        lists = (one or several for one, several in _IMPORT.findall(_notebook_code(script)))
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


def _notebook_code(notebook: Path) -> str:
    try:
        cells = json.loads(read_text(notebook, 1 << 30))["cells"]
        return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    except (ValueError, KeyError, TypeError):
        raise UsageError(
            f"{notebook}: is not a notebook of format 4. Open it in Jupyter, and save it again."
        ) from None
