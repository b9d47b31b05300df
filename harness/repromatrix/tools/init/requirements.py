"""What a script or a project requires: its Pythons, its packages, and where those come from."""

import os
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from repromatrix.disk.files import table, tables
from repromatrix.environments.requirements import (
    CELL_PLATFORM,
    RequirementsFile,
    cuda_of_index,
    is_public,
    located,
    pinned_indexes,
    require_searched_first,
    url_of,
    with_url,
)
from repromatrix.errors import UsageError
from repromatrix.matrix.values import is_git, is_path
from repromatrix.packages.pythons import OUR_PYTHON, python_of
from repromatrix.tools.init.drafts import DraftEntry, DraftValue
from repromatrix.util.credentials import without_credentials
from repromatrix.util.versions import name_of

_OPTION = re.compile(r"(--[\w-]+|-\w)[\s=]*(.*)")
_SYNONYMS = {
    "--requirement": "-r",
    "--constraint": "-c",
    "--find-links": "-f",
    "-i": "--index-url",
    "--default-index": "--index-url",
}
# How PDM, Hatch and tox spell the project's folder.
_OWN_FOLDER = re.compile(r"^/?(\$\{PROJECT_ROOT\}|\{root:uri\}|\{tox_?(inidir|root)\})")


def python_for(day: str | None) -> str:
    """Return the usual Python of that day or, with no day, the one that runs repromatrix."""
    return python_of(day) if day else OUR_PYTHON


def nearest_python(pythons: Iterable[str], day: str | None) -> str:
    usual = python_for(day)
    minor = Version(usual).minor
    return min(pythons, key=lambda python: abs(Version(python).minor - minor), default=usual)


def python_range(text: Any, path: Path) -> SpecifierSet:
    try:
        # Old projects write >=3.6.*, which installers read as >=3.6.
        return SpecifierSet(re.sub(r"([<>]=? *[\d.]+)\.\*", r"\1", str(text or "")))
    except InvalidSpecifier:
        raise UsageError(
            f"{path}: '{text}' is not a range of Python versions. Write it as >=3.10."
        ) from None


def allowed_pythons(requires: SpecifierSet, path: Path) -> dict[int, str]:
    """Map each minor version in the range, future ones too, to its spelling in a matrix."""
    allowed = {}
    for minor in range(6, 40):
        # `3.10` means its newest release, so a bound such as `==3.10.4` needs the whole version.
        for patch in (99, *range(30, -1, -1)):
            version = f"3.{minor}.{patch}"
            if version in requires:
                allowed[minor] = version.removesuffix(".99")
                break
    if not allowed:
        raise UsageError(f"{path} requires Python {requires}, and cells need 3.6 or newer.")
    return allowed


def lines_of(value: Any) -> list[str]:
    """Return the entries of a list, or the lines of a text, without comments and blanks."""
    entries = value if isinstance(value, list) else str(value or "").splitlines()
    lines = []
    for entry in entries:
        if isinstance(entry, str) and (line := re.sub(r"(^|\s)#.*", "", entry).strip()):
            lines.append(line)
    return lines


def requirements_in(value: Any, path: Path) -> list[Requirement]:
    """Parse a list or a text of requirements, which is in the file at `path`."""
    requirements = []
    for line in lines_of(value):
        try:
            requirements.append(Requirement(line))
        except InvalidRequirement:
            problem = f"'{line}' is not a requirement. Write it as numpy>=1.26."
            raise UsageError(f"{path}: {problem}") from None
    return requirements


def named_requirement(argument: str) -> Requirement | None:
    """Parse one of pip's arguments, unless it is an option, or a path or a URL with no name."""
    argument = re.sub(r"^(-e|--editable)[\s=]*", "", argument)
    name = egg_name(argument)
    if name and is_git(argument):
        return with_url(Requirement(name), argument)
    if name and argument.startswith("file:"):
        return with_url(Requirement(name), argument.partition("#")[0])
    try:
        requirement = Requirement(argument)
    except InvalidRequirement:
        return None
    return requirement if requirement.url or not is_path(argument) else None


def egg_name(location: str) -> str | None:
    found = re.search(r"[#&]egg=([\w.-]+)", location)
    return found[1] if found else None


def with_extras(name: str, extras: Collection[str]) -> str:
    return f"{name}[{','.join(sorted(set(extras)))}]" if extras else name


def applies(requirement: Requirement, python: str) -> bool:
    """Whether its marker holds in a cell that has this Python."""
    numbers = [*python.split("."), "99"]
    versions = {
        "python_version": ".".join(numbers[:2]),
        "python_full_version": ".".join(numbers[:3]),
    }
    return not requirement.marker or requirement.marker.evaluate(CELL_PLATFORM | versions)


def with_source(requirement: Requirement, document: Any, path: Path) -> Requirement:
    """Give the requirement the source that the TOML at `path` has for it, and check its URL."""
    name = name_of(requirement)
    url = located(requirement, document, path).url
    # Poetry has the URL of a package that an extra, or `[project]`, lists by its name alone.
    for key, entry in table(document, "tool", "poetry", "dependencies").items():
        if canonicalize_name(key) == name:
            url = url or url_of(table(entry))
    for line in lines_of(table(document, "tool", "uv").get("override-dependencies")):
        override = named_requirement(line)
        if override and name_of(override) == name:
            url = override.url or url
    if not url:
        return requirement
    return with_url(requirement, url if is_git(url) else Path(_local_path(url, path)).as_uri())


def package_entries(
    requirements: Iterable[tuple[Requirement, str]], python: str, matrix: Path
) -> dict[str, DraftValue]:
    """Merge requirements, each with its comment, into the `packages` of a stack on that Python.

    A local URL must already be absolute, as `with_source` makes it.
    """
    merged: dict[str, tuple[Requirement, str]] = {}
    for requirement, note in requirements:
        if applies(requirement, python):
            name = name_of(requirement)
            whole, _ = merged.setdefault(name, (Requirement(name), note))
            whole.extras |= requirement.extras
            whole.specifier &= requirement.specifier
            whole.url = whole.url or requirement.url
    entries = {}
    for whole, note in merged.values():
        wanted = whole.url or ",".join(sorted(map(str, whole.specifier), reverse=True)) or "any"
        if wanted.startswith("file://"):
            wanted = relative_path(unquote(wanted.removeprefix("file://")), matrix)
        entries[with_extras(whole.name, whole.extras)] = DraftValue(wanted, note)
    return entries


def relative_path(path: str | Path, matrix: Path) -> str:
    """Spell a path from the matrix's folder, so that `packages` does not take it for a version."""
    text = os.path.relpath(path, matrix.parent)
    return text if text.startswith(".") else f"./{text}"


@dataclass
class Origins:
    """The indexes, and the paths and URLs with no name, which a stack's `packages` cannot hold."""

    lines: list[str] = field(default_factory=list)  # for a requirements file; paths are absolute
    cudas: set[str] = field(default_factory=set)  # these stand for the framework's own indexes
    remarks: list[str] = field(default_factory=list)
    default_index: str | None = None  # if one of the lines replaces the usual index

    def add_line(self, line: str, path: Path) -> None:
        """Take one of pip's options, or a path or URL with no name, from the file at `path`."""
        found = _OPTION.fullmatch(line)
        option, value = found.groups() if found else ("", line)
        option = _SYNONYMS.get(option, option)
        if option in ("--index-url", "--extra-index-url", "--index"):
            self._add_index(option, re.sub(r"^[\w-]+=", "", value), path)  # uv's has NAME=URL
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
            if not is_git(location):
                location = _local_path(location, path)
            self._keep(location + bracket + extras)

    def add_settings(self, document: Any, path: Path, requirements: Iterable[Requirement]) -> None:
        """Take the indexes that uv, Poetry or PDM would use for these requirements."""
        uv = table(document, "tool", "uv")
        names = set(map(name_of, requirements))
        default = uv.get("index-url")
        others = lines_of(uv.get("extra-index-url"))
        for index in tables(uv.get("index")):
            if index.get("default"):
                default = index.get("url")
            elif index.get("explicit"):
                continue
            elif index.get("format") == "flat":
                self.add_line(f"-f {index.get('url')}", path)
            else:
                others.append(str(index.get("url")))
        for name in sorted(names):
            others += pinned_indexes(name, document, path)
        for source in tables(table(document, "tool", "pdm").get("source")):
            if source.get("name") == "pypi":
                default = source.get("url")
            else:
                others.append(str(source.get("url")))
        primary, secondary = _poetry_indexes(table(document, "tool", "poetry"), names)
        if len(primary) == 1 and primary[0] and not cuda_of_index(primary[0]):
            default = default or primary[0]
        if default:
            self._add_index("--index-url", str(default), path)
        for url in (*others, *primary, *secondary):
            if url and url != default:
                self._add_index("--index", url, path)
        for link in lines_of(uv.get("find-links")):
            self.add_line(f"-f {link}", path)
        if uv.get("no-index"):
            self._keep("--no-index")

    def _add_index(self, option: str, url: str, path: Path) -> None:
        if cuda := cuda_of_index(url):
            self.cudas.add(cuda)
        elif option == "--index-url" and self.default_index not in (None, url):
            raise two_indexes(path)
        elif is_public(url):
            pass  # the user may have a mirror for it
        elif option == "--index":  # uv's word for one that comes before the others
            require_searched_first(url, path)
            shown = without_credentials(url)
            remark = f"Keep {shown} in UV_INDEX or uv.toml, since {path} needs it."
            if remark not in self.remarks:
                self.remarks.append(remark)
        else:
            self._keep(f"{option} {url}")
            if option == "--index-url":
                self.default_index = url

    def _keep(self, line: str) -> None:
        if line not in self.lines:
            self.lines.append(line)

    def package_names(self, path: Path) -> set[str]:
        """Name the packages in the files that the lines include."""
        listed = RequirementsFile(path.parent)
        for line in self.lines:
            listed.add(path, line, "")
        named_sources = [source.name for source in listed.sources if source.name]
        return set(map(name_of, listed.requirements + named_sources))

    def add_to(self, stack: DraftEntry, matrix: Path) -> None:
        stack.comments += self.remarks
        if self.cudas:
            cudas = ["none", *sorted(self.cudas - {"none"})]
            stack.put("cuda", cudas, "for the framework's own index")
        if self.lines:
            (file,) = self.files(matrix)
            note = "the indexes and the sources that `packages` cannot name"
            stack.put("requirements", file.name, note)

    def files(self, matrix: Path) -> dict[Path, str]:
        """Return the requirements file that holds the lines, with its text, if there are any."""
        text = ""
        for line in self.lines:
            if found := re.fullmatch(r"(-[rcf] |)(/.*)", line):
                line = found[1] + relative_path(found[2], matrix)
            text += f"{line}\n"
        return {matrix.with_name(f"{matrix.stem}-requirements.txt"): text} if text else {}


def two_indexes(path: Path) -> UsageError:
    return UsageError(
        f"{path}: installs some packages from one index and some from another, and a stack has "
        "one. Use one --index-url for all, or --extra-index-url."
    )


def _poetry_indexes(poetry: dict[str, Any], names: set[str]) -> tuple[list[Any], list[Any]]:
    """Return the URLs of the primary indexes, and of others that these packages may be on."""
    lists = [table(poetry, "dependencies"), table(poetry, "dev-dependencies")]
    lists += [table(group, "dependencies") for group in table(poetry, "group").values()]
    pinned = []
    for dependencies in lists:
        for name, entries in dependencies.items():
            if canonicalize_name(name) in names:
                pinned += [entry.get("source") for entry in tables(entries)]
    primary, others = [], []
    for source in tables(poetry.get("source")):
        url = source.get("url")  # the usual index has none
        priority = source.get("priority", "secondary" if source.get("secondary") else "primary")
        if priority in ("primary", "default"):
            primary.append(url)
        elif priority != "explicit" or source.get("name") in pinned:
            others.append(url)
    return primary, others


def _local_path(url: str, path: Path) -> str:
    """Return the absolute path of a package's location in the file at `path`."""
    if url.startswith("file:"):
        url = unquote(re.sub(r"^file:(//(localhost(?=/))?)?", "", url))
    if "://" in url:
        raise UsageError(
            f"{path}: {without_credentials(url)} cannot be installed, since a URL must start with "
            "git+. Download the file, and give its path there."
        )
    location = _absolute(url, path)
    if not os.path.exists(location):
        raise UsageError(f"{path}: installs from '{url}', which does not exist. Correct the path.")
    return location


def _absolute(location: str, path: Path) -> str:
    return os.path.abspath(path.parent / os.path.expanduser(_OWN_FOLDER.sub(".", location)))
