"""The packages that a script's header or a notebook's `pip install` lines ask for."""

import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

from repromatrix.environments.project_sources import with_url
from repromatrix.errors import UsageError
from repromatrix.incell.repromatrix_notebook import pip_arguments
from repromatrix.matrix.scripts import is_notebook
from repromatrix.matrix.values import is_git, is_path
from repromatrix.scaffold.declarations import (
    lines_of,
    parse_requirement,
    read_script_header,
    requirements_in,
)
from repromatrix.scaffold.imports import notebook_code
from repromatrix.scaffold.origins import Origins, egg_name, two_indexes, with_source
from repromatrix.toml import table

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
