"""Reading what a stack's files ask for, into one `RequirementsFile`.

Those are pip's requirements files, conda's `environment.yml`, and the dependency groups of a
`pyproject.toml` with its `[tool.uv.sources]`.
"""

import copy
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote, unquote

import yaml
from packaging.dependency_groups import resolve_dependency_groups
from packaging.errors import ExceptionGroup
from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import Field

from repromatrix.disk.files import read_text, read_toml, stream_digest, table, tables
from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError, suggest
from repromatrix.matrix.values import is_git, is_path
from repromatrix.model import FrozenModel
from repromatrix.packages.frameworks import BuildIndex, frameworks
from repromatrix.packages.index_settings import chosen_indexes
from repromatrix.util.credentials import identity_of, without_credentials
from repromatrix.util.text import one_line
from repromatrix.util.versions import major_minor, name_of

# Cells run on Linux, whichever system reads the project.
CELL_PLATFORM = {
    "os_name": "posix",
    "platform_system": "Linux",
    "sys_platform": "linux",
    "extra": "",
}
_PASSED_OPTION = re.compile(
    r"-i|--(extra-)?index-url|--no-index|--pre|--(no|only|prefer)-binary|--trusted-host"
)
# As an option, or as a URL's fragment.
_HASH = re.compile(r"(?:^|\s)--hash(?:=|\s+)(\S*)|[#&]((?:md5|sha\d+)=\w*)")
_STRONG_HASH = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_CONDA_SPEC = re.compile(r"(?:\S+::)?(?P<name>[\w.-]+)\s*(?P<rest>.*)")
_EXACT_BUILD = re.compile(r"(==?[^=,|<>\s]+)=\S+")
_CONDA_FORGE = re.compile(r"(.*/)?(conda-forge|nodefaults)/?")


class HashedLine(FrozenModel):
    """A requirement or a constraint that lists the hashes which its file may have."""

    requirement: str
    hashes: tuple[str, ...]  # each as ALGORITHM:DIGEST
    place: str = Field(default="", exclude=True)  # the file and line, which are no part of a key

    @property
    def algorithms(self) -> set[str]:
        return {listed.partition(":")[0] for listed in self.hashes}

    def allows(self, hashes: Mapping[str, str]) -> bool:
        return any(f"{algorithm}:{value}" in self.hashes for algorithm, value in hashes.items())


@dataclass
class RequirementsFile:
    """The lines of a requirements file, and of the files that it includes."""

    folder: Path  # the matrix file's
    requirements: list[str] = field(default_factory=list)
    constraints: list[str] = field(default_factory=list)
    sources: list[SourcePackage] = field(default_factory=list)
    options: list[str] = field(default_factory=list)
    find_links: list[str] = field(default_factory=list)
    conda: dict[str, str] = field(default_factory=dict)  # match specs by name, from a conda file
    hashed: list[HashedLine] = field(default_factory=list)
    _seen: set[tuple[Path, bool]] = field(default_factory=set)

    def read(self, path: Path, *, as_constraints: bool = False) -> None:
        # A file that was read only as constraints has not yet given its requirements.
        if self._seen & {(path.resolve(), False), (path.resolve(), as_constraints)}:
            return
        self._seen.add((path.resolve(), as_constraints))
        pending, first = "", 1
        for number, line in enumerate([*read_text(path).split("\n"), ""], start=1):
            pending += re.sub(r"(^|\s)#.*", "", line).rstrip()
            if pending.endswith("\\"):
                pending = pending[:-1]
                continue
            self.add(path, pending, f":{first}", as_constraints=as_constraints)
            pending, first = "", number + 1

    def add(self, path: Path, line: str, place: str, *, as_constraints: bool = False) -> None:
        """Take one line of the file at `path`. A mistake is reported at `place` in that file."""
        place = f"{os.path.relpath(path)}{place}"
        try:
            hashes, value = _hashes_in(line), _HASH.sub("", line).strip()
            option = ""
            if found := re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", value):
                option, value = found.groups()
            if value and option in ("", "-e", "--editable"):
                if requirement := self._add_package(path, value, hashes):
                    (self.constraints if as_constraints else self.requirements).append(requirement)
                    if hashes:
                        hashed = HashedLine(requirement=requirement, hashes=hashes, place=place)
                        self.hashed.append(hashed)
            elif hashes:
                raise ValueError("a hash must follow a package. End the line before it with \\.")
            elif option in ("-r", "--requirement", "-c", "--constraint"):
                if not (path.parent / value).is_file():
                    raise ValueError(f"'{value}' does not exist. It is relative to this file.")
                self.read(path.parent / value, as_constraints=as_constraints or "-c" in option)
            elif option in ("-f", "--find-links"):
                self.find_links.append(value if "://" in value else self._from_folder(path, value))
            elif _PASSED_OPTION.fullmatch(option):
                self.options.append(line.strip())
            elif option:
                raise ValueError(f"the option {option} is not supported here. Remove it.")
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None

    def _add_package(self, path: Path, text: str, hashes: tuple[str, ...]) -> str | None:
        """Add a package that has a path or a URL. Return the requirement of any other."""
        location, name, extras = text, None, []
        if not (is_git(text) or (is_path(text) and not re.match(r"[\w.\[\], -]+[@;]", text))):
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                advice = "Write it as numpy==1.26.4."
                raise ValueError(f"'{text}' is not a requirement. {advice}") from None
            if not requirement.url:
                return str(requirement)
            location, name, extras = requirement.url, requirement.name, sorted(requirement.extras)
            if location.startswith("file://"):
                location = unquote(location.removeprefix("file://"))
        if not is_git(location):
            if "://" in location:
                raise ValueError("a URL must start with git+. Download the file and give its path.")
            if found := re.fullmatch(r"(.*)\[(.*)\]", location):
                location, extras = found[1], found[2].split(",")
            if not (path.parent / location).exists():
                raise ValueError(f"'{location}' does not exist. It is relative to this file.")
            location = self._from_folder(path, location)
        source = SourcePackage(
            location=location, name=name, extras=tuple(extras), folder=self.folder
        )
        if hashes:
            self._check_hashes(source, HashedLine(requirement=location, hashes=hashes))
        self.sources.append(source)
        return None

    def _check_hashes(self, source: SourcePackage, line: HashedLine) -> None:
        if source.is_git or source.is_project:
            raise ValueError("a folder or a git URL has no hash to check. Remove the hash.")
        with source.path.open("rb") as file:
            found = hashes_of(file, {"sha256", *line.algorithms})
        if not line.allows(found):
            raise ValueError(
                f"no hash there fits {source.location}, which has sha256:{found['sha256']}. "
                "It may have been tampered with. If you trust it, put that hash on the line."
            )

    def _from_folder(self, path: Path, location: str) -> str:
        return os.path.relpath(path.parent / location, self.folder)


def _hashes_in(line: str) -> tuple[str, ...]:
    hashes = set()
    for option, fragment in _HASH.findall(line):
        listed = (option or fragment.replace("=", ":")).lower()
        if not _STRONG_HASH.fullmatch(listed):
            raise ValueError(
                f"'{option or fragment}' is not a whole sha256, sha384 or sha512 hash. "
                "`pip hash FILE` prints one."
            )
        hashes.add(listed)
    return tuple(sorted(hashes))


def hashes_of(file: IO[bytes], algorithms: Collection[str]) -> dict[str, str]:
    return {algorithm: stream_digest(file, algorithm) for algorithm in algorithms}


def applies(requirement: Requirement, python: str, extra: str = "") -> bool:
    """Whether its marker holds for this exact Python, on this host."""
    markers = {"python_version": major_minor(python), "python_full_version": python, "extra": extra}
    return not requirement.marker or requirement.marker.evaluate(markers)


def add_groups(listed: RequirementsFile, groups: Sequence[str]) -> None:
    """Add the groups (PEP 735) of the local projects, or else those of the matrix folder."""
    folders = [s.path for s in listed.sources if s.is_project]
    documents = {}
    for folder in folders or [listed.folder]:
        if (path := folder / "pyproject.toml").is_file():
            documents[path] = read_toml(Path(os.path.relpath(path)))
    if not documents:
        raise UsageError(
            "'groups' needs a pyproject.toml, in a local project of the stack or beside the matrix."
        )
    for group in groups:
        having = [
            path for path in documents if canonicalize_name(group) in _groups(documents[path])
        ]
        if not having:
            path, document = next(iter(documents.items()))
            advice = suggest(group, _groups(document))
            raise UsageError(f"{os.path.relpath(path)}: has no group '{group}'. {advice}")
        for path in having:
            _add_group(listed, path, documents[path], group)


def _groups(document: dict[str, Any]) -> list[str]:
    return sorted(map(canonicalize_name, table(document, "dependency-groups")))


def _add_group(listed: RequirementsFile, path: Path, document: dict[str, Any], group: str) -> None:
    for requirement in map(Requirement, group_lines(path, document, group)):
        # A group may name its own project's extras, which must not be looked up on the index.
        if name_of(requirement) == _project_name(document):
            _add_own_extras(listed, requirement, path.parent)
            continue
        for url in pinned_indexes(requirement.name, document, path):
            require_searched_first(url, path, listed.options)
        listed.add(path, str(located(requirement, document, path)), f": group '{group}'")


def _project_name(document: dict[str, Any]) -> str:
    return canonicalize_name(str(table(document, "project").get("name", "")))


def group_lines(path: Path, project: dict[str, Any], group: str) -> tuple[str, ...]:
    try:
        return resolve_dependency_groups(project.get("dependency-groups", {}), group)
    except ExceptionGroup as errors:
        reason = str(errors.exceptions[0]).partition("\n")[0]
        raise UsageError(f"{os.path.relpath(path)}: group '{group}': {reason}") from None


def _add_own_extras(listed: RequirementsFile, requirement: Requirement, project: Path) -> None:
    own = [s for s in listed.sources if not s.is_git and s.path == project]
    unlisted = SourcePackage(location=".", name=name_of(requirement), folder=listed.folder)
    source = own[0] if own else unlisted
    extras = tuple(sorted({*source.extras, *requirement.extras}))
    listed.sources = [other for other in listed.sources if other != source]
    listed.sources.append(source.model_copy(update={"extras": extras}))


def read_conda_file(listed: RequirementsFile, path: Path) -> None:
    """Read an `environment.yml`, whose packages are then taken from conda-forge."""
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        reason = one_line(str(error).replace('in "<unicode string>",', "at"))
        raise UsageError(f"{os.path.relpath(path)}: is not valid YAML: {reason}") from None
    sections = _mapping(root)
    if not isinstance(sections.get("dependencies"), yaml.SequenceNode):
        raise UsageError(f"{os.path.relpath(path)}: a conda file needs a list of 'dependencies'.")
    if (variables := sections.get("variables")) and variables.value:
        raise _mistake(path, variables, "'variables' are not read. Move them to the stack's 'env'.")
    channels = _scalars(path, sections.get("channels"))
    is_forge = channels and all(_CONDA_FORGE.fullmatch(node.value) for node in channels)
    for node in sections["dependencies"].value:
        if list(_mapping(node)) == ["pip"]:
            for line in _scalars(path, _mapping(node)["pip"]):
                listed.add(path, line.value, f":{line.start_mark.line + 1}")
        elif isinstance(node, yaml.ScalarNode) and (found := _CONDA_SPEC.fullmatch(node.value)):
            name, rest = found["name"].lower(), found["rest"]
            for framework in frameworks():
                name = framework.conda_renames.get(name, name)
            # A build's name, as `conda env export` writes it, means nothing on another channel.
            if not is_forge and (exact := _EXACT_BUILD.fullmatch(rest)):
                rest = exact[1]
            listed.conda[name] = f"{name} {rest}".strip()
        else:
            raise _mistake(path, node, "this is neither a package, as in numpy=1.26, nor 'pip:'.")


def _mapping(node: yaml.Node | None) -> dict[str, yaml.Node]:
    if not isinstance(node, yaml.MappingNode):
        return {}
    return {str(key.value): value for key, value in node.value}


def _scalars(path: Path, node: yaml.Node | None) -> list[yaml.ScalarNode]:
    if node is None or not node.value:
        return []
    advice = "needs a list with one name on each line."
    if not isinstance(node, yaml.SequenceNode):
        raise _mistake(path, node, advice)
    for item in node.value:
        if not isinstance(item, yaml.ScalarNode):
            raise _mistake(path, item, advice)
    return list(node.value)


def _mistake(path: Path, node: yaml.Node, message: str) -> UsageError:
    return UsageError(f"{os.path.relpath(path)}:{node.start_mark.line + 1}: {message}")


def _sources_of(name: str, document: Any, path: Path) -> list[dict[str, Any]]:
    """List its `[tool.uv.sources]` that hold on Linux. `document` is the TOML at `path`."""
    for key, value in table(document, "tool", "uv", "sources").items():
        if canonicalize_name(key) == canonicalize_name(name):
            try:
                return [source for source in tables(value) if _holds(source)]
            except InvalidMarker:
                raise UsageError(f"{path}: the source of {name} has an invalid marker.") from None
    return []


def _holds(source: dict[str, Any]) -> bool:
    return "marker" not in source or Marker(str(source["marker"])).evaluate(CELL_PLATFORM)


def located(requirement: Requirement, document: Any, path: Path) -> Requirement:
    """Return the requirement with the URL of its source, if that is not an index."""
    source = next(iter(_sources_of(requirement.name, document, path)), {})
    if source.get("workspace"):
        source = {"path": _workspace_member(requirement.name, path)}
    url = url_of(source)
    return with_url(requirement, url) if url else requirement


def with_url(requirement: Requirement, url: str) -> Requirement:
    changed = copy.copy(requirement)
    changed.url, changed.specifier = url, SpecifierSet()
    return changed


def url_of(source: dict[str, Any]) -> str | None:
    """uv and Poetry use the same keys. A path stays relative to the file that has it."""
    if path := source.get("path") or source.get("file"):
        return f"file://{quote(str(path))}"
    if "git" not in source:
        return str(source["url"]) if "url" in source else None
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", str(source["git"]).removeprefix("git+"))
    if revision := source.get("rev") or source.get("tag") or source.get("branch"):
        url += f"@{revision}"
    if "subdirectory" in source:
        url += f"#subdirectory={source['subdirectory']}"
    return f"git+{url}"


def _workspace_member(name: str, path: Path) -> Path:
    for root in path.resolve().parents:
        workspace = table(read_toml(root / "pyproject.toml"), "tool", "uv", "workspace")
        folders = [root]
        for pattern in map(os.path.normpath, workspace.get("members", [])):
            folders += sorted(root.glob(pattern)) if "*" in pattern else [root / pattern]
        for folder in folders:
            if _project_name(read_toml(folder / "pyproject.toml")) == canonicalize_name(name):
                return folder
    raise UsageError(f"{path}: no member of the workspace is called {name}. Give its 'path'.")


def pinned_indexes(name: str, document: Any, path: Path) -> list[str]:
    """List the addresses of the indexes that the package is tied to."""
    indexes = tables(table(document, "tool", "uv").get("index"))
    urls = {index.get("name"): index.get("url") for index in indexes}
    found = []
    for source in _sources_of(name, document, path):
        if index := source.get("index"):
            if not urls.get(index):
                raise UsageError(f"{path}: there is no index '{index}'. Add it, with a url.")
            found.append(str(urls[index]))
    return found


def cuda_of_index(url: str) -> str | None:
    """Return the stack's `cuda` that stands for this index, if it is one of a framework's own."""
    found = re.search(r"/(cpu|cu(\d+)(\d))/?$", url)
    if not found:
        return None
    index = BuildIndex(found[1])
    if _plain(url) not in (_plain(index.url()), _plain(index.public_url())):
        return None
    return f"{found[2]}.{found[3]}" if found[2] else "none"


def is_public(url: str) -> bool:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT  # which is slow to import

    return _plain(url) == _plain(PYPI_SIMPLE_ENDPOINT)


def require_searched_first(url: str, path: Path, options: Sequence[str] = ()) -> None:
    """No stack can give an index priority. Without it, a public namesake would be installed."""
    indexes = chosen_indexes(options)
    first = [*indexes.first, indexes.default or ""]
    if _plain(url) not in map(_plain, first) and not is_public(url) and not cuda_of_index(url):
        raise UsageError(
            f"{os.path.relpath(path)}: takes packages from {without_credentials(url)} before any "
            "other index, and a matrix cannot say so. Put that address in UV_INDEX, or in an "
            "[[index]] of your own uv.toml, and run this again."
        )


def _plain(url: str) -> str:
    return identity_of(url).rstrip("/")
