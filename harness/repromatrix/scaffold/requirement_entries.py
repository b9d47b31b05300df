"""Turning requirements into the entries of a stack's `packages`."""

import os
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from more_itertools import map_reduce
from packaging.requirements import Requirement

from repromatrix.environments.project_sources import CELL_PLATFORM
from repromatrix.matrix.values import is_git
from repromatrix.scaffold.declarations import name_of
from repromatrix.scaffold.drafts import DraftValue, yaml_text


def package_entries(
    requirements: Iterable[tuple[Requirement, str]], python: str, home: Path
) -> dict[str, DraftValue]:
    """Merge the requirements, each with its comment, that hold on that Python.

    They have been through `with_source`. The entries' paths start at `home`.
    """
    applying = (pair for pair in requirements if applies(pair[0], python))
    entries = {}
    for name, pairs in map_reduce(applying, lambda pair: name_of(pair[0])).items():
        same = [requirement for requirement, _ in pairs]
        extras = ",".join(sorted({extra for r in same for extra in r.extras}))
        clauses = {str(clause) for r in same for clause in r.specifier}
        wanted = ",".join(sorted(clauses, reverse=True)) or "any"
        if url := next((r.url for r in same if r.url), None):
            path = Path(unquote(url.removeprefix("file://")))
            wanted = url if is_git(url) else relative_path(path, home)
        entries[f"{name}[{extras}]" if extras else name] = DraftValue(
            yaml_text(wanted), pairs[0][1]
        )
    return entries


def applies(requirement: Requirement, python: str) -> bool:
    numbers = [*python.split("."), "99"]
    versions = {
        "python_version": ".".join(numbers[:2]),
        "python_full_version": ".".join(numbers[:3]),
    }
    return not requirement.marker or requirement.marker.evaluate(CELL_PLATFORM | versions)


def relative_path(path: Path, home: Path) -> str:
    """Spell a path so that `packages` does not take it for a version."""
    text = os.path.relpath(path, home)
    return text if text.startswith(".") else f"./{text}"
