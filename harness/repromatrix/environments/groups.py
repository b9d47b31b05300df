"""Reading a project's dependency groups (PEP 735)."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.errors import ExceptionGroup
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.environments.project_sources import located, pinned_indexes, require_searched_first
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError, suggest
from repromatrix.toml import read_toml


def add_groups(listed: RequirementsFile, groups: Sequence[str]) -> None:
    """Add the groups of the local projects in `listed`, or else those of the matrix folder."""
    local = [s for s in listed.sources if s.is_project(listed.folder)]
    owners = {source.path(listed.folder) / "pyproject.toml": source for source in local}
    paths = [path for path in owners or [listed.folder / "pyproject.toml"] if path.is_file()]
    if not paths:
        raise UsageError(
            "'groups' needs a pyproject.toml, in a local project of the stack or beside the matrix."
        )
    projects = {path: read_toml(Path(os.path.relpath(path))) for path in paths}
    known = {
        path: {canonicalize_name(name) for name in project.get("dependency-groups", ())}
        for path, project in projects.items()
    }
    for group in groups:
        having = [path for path in paths if canonicalize_name(group) in known[path]]
        if not having:
            advice = suggest(group, sorted(known[paths[0]]))
            raise UsageError(f"{os.path.relpath(paths[0])}: has no group '{group}'. {advice}")
        for path in having:
            for line in group_lines(path, projects[path], group):
                requirement = Requirement(line)
                if _extends_project(listed, requirement, path, projects[path]):
                    continue
                for url in pinned_indexes(requirement.name, projects[path], path):
                    require_searched_first(url, path, listed.options)
                line = str(located(requirement, projects[path], path))
                listed.add(path, line, f": group '{group}'")


def group_lines(path: Path, project: dict[str, Any], group: str) -> tuple[str, ...]:
    try:
        return resolve_dependency_groups(project.get("dependency-groups", {}), group)
    except ExceptionGroup as errors:
        reason = str(errors.exceptions[0]).partition("\n")[0]
        raise UsageError(f"{os.path.relpath(path)}: group '{group}': {reason}") from None


def _extends_project(
    listed: RequirementsFile, requirement: Requirement, path: Path, project: dict[str, Any]
) -> bool:
    """A group may name its own project's extras, which must not be looked up on the index."""
    name = canonicalize_name(requirement.name)
    if name != canonicalize_name(project.get("project", {}).get("name", "")):
        return False
    own = [s for s in listed.sources if not s.is_git and s.path(listed.folder) == path.parent]
    source = own[0] if own else SourcePackage(location=".", name=name)
    extras = tuple(sorted({*source.extras, *requirement.extras}))
    listed.sources = [other for other in listed.sources if other != source]
    listed.sources.append(source.model_copy(update={"extras": extras}))
    return True
