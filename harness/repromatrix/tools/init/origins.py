"""Where a script or a project takes its packages from, if that is not the usual index."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from more_itertools import map_reduce
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.files import table, tables
from repromatrix.environments import project_sources
from repromatrix.environments.project_sources import CELL_PLATFORM
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.errors import UsageError
from repromatrix.matrix.values import is_git
from repromatrix.tools.init import declarations as poetry
from repromatrix.tools.init.declarations import lines_of, parse_requirement
from repromatrix.tools.init.drafts import DraftValue, comment_lines, yaml_line, yaml_list, yaml_text
from repromatrix.util.credentials import without_credentials
from repromatrix.util.versions import name_of

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_SHORT_FOR = {"--requirement": "-r", "--constraint": "-c", "--find-links": "-f"}
# How PDM, Hatch and tox spell the project's folder.
_OWN_FOLDER = re.compile(r"^/?(\$\{PROJECT_ROOT\}|\{root:uri\}|\{tox_?(inidir|root)\})")


@dataclass
class Origins:
    """Collects what a stack's `packages` cannot say about where its packages come from."""

    lines: list[str] = field(default_factory=list)  # for a requirements file; paths are absolute
    cudas: set[str] = field(default_factory=set)  # these stand for the framework's own indexes
    remarks: list[str] = field(default_factory=list)

    def add_line(self, line: str, path: Path) -> None:
        """Take a line for pip that is an option, or a path or URL with no name."""
        found = _OPTION.fullmatch(line)
        option, value = found.groups() if found else ("", line)
        option = _SHORT_FOR.get(option, option)
        if option in ("-i", "--index-url", "--default-index"):
            self._add_index("--index-url", value, path)
        elif option == "--extra-index-url":
            self._add_index(option, value, path)
        elif option == "--index":
            self._add_first_index(re.sub(r"^[\w-]+=", "", value), path)
        elif option == "--no-index":
            self._keep(option)
        elif option == "-f":
            self._keep(f"-f {value if '://' in value else _absolute(value, path)}")
        elif option in ("-r", "-c") and os.path.isfile(_absolute(value, path)):
            self._keep(f"{option} {_absolute(value, path)}")
        elif option in ("-r", "-c"):
            shown = without_credentials(value)
            self.remarks.append(f"{path} installs from {shown}, which is not here and is left out.")
        elif option in ("", "-e", "--editable"):
            location, bracket, extras = value.partition("[")
            self._keep(location_of(location, path) + bracket + extras)

    def add_file(self, path: Path, project: Path) -> None:
        """Take all of a requirements file that is lost when its named packages are copied."""
        listed = RequirementsFile(project)
        listed.read(path)
        lines = [*listed.options, *(f"-f {link}" for link in listed.find_links)]
        for source in listed.sources:
            if not (source.name or egg_name(source.location) or source.location == "."):
                extras = f"[{','.join(source.extras)}]" if source.extras else ""
                lines.append(source.location + extras)
        for line in lines:
            self.add_line(line, project / path.name)

    def add_all(self, other: "Origins", path: Path) -> None:
        for line in other.lines:
            self.add_line(line, path)
        self.cudas |= other.cudas
        self.remarks += other.remarks

    def add_settings(self, document: Any, path: Path, requirements: Iterable[Requirement]) -> None:
        """Take the indexes that uv, Poetry or PDM would use for these requirements."""
        uv = table(document, "tool", "uv")
        names = {name_of(requirement) for requirement in requirements}
        default = uv.get("index-url")
        first = lines_of(uv.get("extra-index-url"))
        for index in tables(uv.get("index")):
            if index.get("default"):
                default = index.get("url")
            elif index.get("format") == "flat" and not index.get("explicit"):
                self.add_line(f"-f {index.get('url')}", path)
            elif not index.get("explicit"):
                first.append(str(index.get("url")))
        for name in sorted(names):
            first += project_sources.pinned_indexes(name, document, path)
        for source in tables(table(document, "tool", "pdm").get("source")):
            if source.get("name") == "pypi":
                default = source.get("url")
            else:
                first.append(str(source.get("url")))
        poetrys_default, poetrys_others = poetry.indexes(table(document, "tool", "poetry"), names)
        if default := default or poetrys_default:
            self._add_index("--index-url", str(default), path)
        for url in (*first, *poetrys_others):
            if url != default:
                self._add_first_index(url, path)
        for link in lines_of(uv.get("find-links")):
            self.add_line(f"-f {link}", path)
        if uv.get("no-index"):
            self._keep("--no-index")

    def _add_index(self, option: str, url: str, path: Path) -> None:
        line = f"{option} {url}"
        if cuda := project_sources.cuda_of_index(url):
            self.cudas.add(cuda)
        elif option == "--index-url" and self.default_index() not in (None, url):
            raise two_indexes(path)
        elif not project_sources.is_public(url):  # for which the user may have a mirror
            self._keep(line)

    def _add_first_index(self, url: str, path: Path) -> None:
        project_sources.require_searched_first(url, path)
        remark = f"Keep {without_credentials(url)} in UV_INDEX or uv.toml, since {path} needs it."
        if cuda := project_sources.cuda_of_index(url):
            self.cudas.add(cuda)
        elif not project_sources.is_public(url) and remark not in self.remarks:
            self.remarks.append(remark)

    def names(self, path: Path) -> set[str]:
        """Name the packages in the files that the lines include."""
        listed = RequirementsFile(path.parent)
        for line in self.lines:
            listed.add(path, line, "")
        names = {name_of(Requirement(line)) for line in listed.requirements}
        return names | {canonicalize_name(source.name) for source in listed.sources if source.name}

    def default_index(self) -> str | None:
        for line in self.lines:
            if line.startswith("--index-url "):
                return line.partition(" ")[2]
        return None

    def _keep(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)


def two_indexes(path: Path) -> UsageError:
    return UsageError(
        f"{path}: installs some packages from one index and some from another, and a stack has "
        "one. Use one --index-url for all, or --extra-index-url."
    )


def with_source(requirement: Requirement, document: Any, path: Path) -> Requirement:
    """Give the requirement the source that the TOML at `path` has for it, and check its URL."""
    name = name_of(requirement)
    requirement = project_sources.located(requirement, document, path)
    url = requirement.url or poetry.url_of_dependency(table(document, "tool", "poetry"), name)
    for line in lines_of(table(document, "tool", "uv").get("override-dependencies")):
        override = parse_requirement(line)
        if override and name_of(override) == name:
            url = override.url or url
    if not url:
        return requirement
    location = location_of(url, path)
    return project_sources.with_url(
        requirement, location if is_git(location) else Path(location).as_uri()
    )


def location_of(url: str, path: Path) -> str:
    """Return a git+ URL as it is, and anything else that can be installed as an absolute path."""
    if is_git(url):
        return url
    if url.startswith("file:"):
        url = unquote(re.sub(r"^file:(//(localhost(?=/))?)?", "", url))
    if "://" in url:
        raise UsageError(
            f"{path}: {without_credentials(url)} cannot be installed, since a URL must start with "
            "git+. Download the file, and give its path there."
        )
    if not os.path.exists(location := _absolute(url, path)):
        raise UsageError(f"{path}: installs from '{url}', which does not exist. Correct the path.")
    return location


def egg_name(location: str) -> str | None:
    found = re.search(r"[#&]egg=([\w.-]+)", location)
    return found[1] if found else None


def _absolute(location: str, path: Path) -> str:
    return os.path.abspath(path.parent / os.path.expanduser(_OWN_FOLDER.sub(".", location)))


# Turning requirements into the entries of a stack's `packages`.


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


# Writing `Origins` down: as lines of a stack, and as a requirements file beside the matrix.


def stack_lines(origins: Origins, matrix: Path) -> list[str]:
    lines = comment_lines(2, *origins.remarks)
    if origins.cudas:
        cudas = yaml_list(["none", *sorted(origins.cudas - {"none"})])
        lines.append(yaml_line(2, "cuda", cudas, "for the framework's own index"))
    if origins.lines:
        note = "the indexes and the sources that `packages` cannot name"
        lines.append(yaml_line(2, "requirements", yaml_text(_file_beside(matrix).name), note))
    return lines


def requirements_file(origins: Origins, matrix: Path) -> dict[Path, str]:
    """Return the file that `stack_lines` refers to, with its text, if one is needed."""
    if not origins.lines:
        return {}
    path, text = _file_beside(matrix), ""
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Move it, or name another matrix file with -f.")
    for line in origins.lines:
        if found := re.fullmatch(r"(-[rcf] |)(/.*)", line):
            line = found[1] + relative_path(Path(found[2]), matrix.parent)
        text += f"{line}\n"
    return {path: text}


def _file_beside(matrix: Path) -> Path:
    return matrix.with_name(f"{matrix.stem}-requirements.txt")
