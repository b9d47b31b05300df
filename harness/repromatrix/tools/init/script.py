"""Finding the packages that a script or a notebook needs, without running it."""

import ast
import json
import re
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.files import read_text, table
from repromatrix.environments.project_sources import with_url
from repromatrix.errors import UsageError
from repromatrix.incell.repromatrix_notebook import pip_arguments, without_setup
from repromatrix.matrix.scripts import is_notebook
from repromatrix.matrix.values import is_git, is_path
from repromatrix.packages.modules import providers_of
from repromatrix.tools.init.declarations import (
    lines_of,
    parse_requirement,
    read_script_header,
    requirements_in,
)
from repromatrix.tools.init.origins import Origins, egg_name, two_indexes, with_source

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


# The packages that a script's header or a notebook's `pip install` lines ask for.


# The word after one of these is its value, and must never be taken for a package's name.
_TAKES_A_VALUE = re.compile(
    r"-[rcefitpCP]|--(.*(url|links|dir|binary|host|cert|file|path|options?|settings?|strategy)"
    r"|requirements?|constraints?|overrides?|editable|(default-)?index|target|prefix|root|src|log"
    r"|platform|python(-version|-platform)?|implementation|abi|proxy|retries|(default-)?timeout"
    r"|progress-bar|root-user-action|exists-action|use-(feature|deprecated)|report|group|extra"
    r"|keyring-provider|prerelease|resolution|torch-backend|link-mode|exclude-newer|.*-package)"
)
_END_OF_COMMAND = re.compile(r"\d?[<>|&;].*")


def declared_by(script: Path) -> tuple[list[Requirement], Origins]:
    """Return the named requirements, each with its source's URL, and all else that it asks for."""
    header, origins = read_script_header(script), Origins()
    requirements = requirements_in(lines_of(table(header).get("dependencies")), script)
    origins.add_settings(header, script, requirements)
    if is_notebook(script):
        requirements += _installed_by(script, origins)
    return [with_source(requirement, header, script) for requirement in requirements], origins


def _installed_by(notebook: Path, origins: Origins) -> list[Requirement]:
    requirements: list[Requirement] = []
    indexes = set()
    for arguments in pip_arguments(notebook_code(notebook)):
        named, own = [], Origins()
        for argument in _arguments(arguments, notebook):
            if re.search(r"\{|\$(?!\{\w+\})", re.sub(r"\$\{\w+\}", "", argument)):
                origins.remarks.append(
                    f"{notebook} computes an argument of `pip install`, which is left out."
                )
            elif requirement := named_requirement(argument):
                named.append(requirement)
            else:
                own.add_line(argument, notebook)
                origins.add_line(argument, notebook)
        if any(not requirement.url for requirement in named) and not own.cudas:
            indexes.add(own.default_index())
        requirements += named
    if len(indexes) > 1:
        raise two_indexes(notebook)
    return requirements


def named_requirement(argument: str) -> Requirement | None:
    """Parse one of pip's arguments, unless it is an option, or a path or a URL with no name."""
    argument = re.sub(r"^(-e|--editable)[\s=]*", "", argument)
    name = egg_name(argument)
    if name and (is_git(argument) or argument.startswith("file:")):
        url = argument if is_git(argument) else argument.partition("#")[0]
        return with_url(Requirement(name), url)
    requirement = parse_requirement(argument)
    return None if requirement and not requirement.url and is_path(argument) else requirement


def _arguments(command: str, notebook: Path) -> Iterator[str]:
    """Yield pip's arguments, each option together with its value."""
    try:
        words = shlex.split(re.split(r"\s#", command.replace("\\\n", " "))[0])
    except ValueError:
        raise UsageError(f"{notebook}: a `pip install` line leaves a quote open.") from None
    while words and not _END_OF_COMMAND.fullmatch(words[0]):
        word = words.pop(0)
        if words and _TAKES_A_VALUE.fullmatch(word) and word != "--no-cache-dir":
            word += f" {words.pop(0)}"
        elif words[:1] == ["@"] and len(words) > 1:
            word += f" {words.pop(0)} {words.pop(0)}"
        yield word.removesuffix(";")
        if word.endswith(";"):
            return
