"""Parsing a pip requirements file into requirements, constraints, sources and options."""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

import yaml
from packaging.dependency_groups import resolve_dependency_groups
from packaging.errors import ExceptionGroup
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from pydantic import Field

from repromatrix.disk.files import read_text, read_toml
from repromatrix.environments.project_sources import located, pinned_indexes, require_searched_first
from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError, suggest
from repromatrix.matrix.values import is_git, is_path
from repromatrix.model import FrozenModel
from repromatrix.packages.frameworks import frameworks

_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--no-index", "--pre")
_BUILD_OPTIONS = ("--no-binary", "--only-binary", "--prefer-binary", "--trusted-host")
# As an option, or as a URL's fragment.
_HASH = re.compile(r"(?:^|\s)--hash(?:=|\s+)(\S*)|[#&]((?:md5|sha\d+)=\w*)")
_STRONG_HASH = re.compile(r"sha256:[0-9a-f]{64}|sha384:[0-9a-f]{96}|sha512:[0-9a-f]{128}")
_Added = str | SourcePackage | None  # what a line names: a requirement, a source, or no package


class HashedLine(FrozenModel):
    """Holds a requirement or a constraint that lists the hashes which its file may have."""

    requirement: str
    hashes: tuple[str, ...]  # each as ALGORITHM:DIGEST
    place: str = Field(default="", exclude=True)  # the file and line, which are no part of a key

    @property
    def name(self) -> str:
        return canonicalize_name(Requirement(self.requirement).name)

    @property
    def algorithms(self) -> set[str]:
        return {listed.partition(":")[0] for listed in self.hashes}

    def allows(self, hashes: Mapping[str, str]) -> bool:
        return any(f"{algorithm}:{value}" in self.hashes for algorithm, value in hashes.items())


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
    hashers = {algorithm: hashlib.new(algorithm) for algorithm in algorithms}
    while block := file.read(1 << 20):
        for hasher in hashers.values():
            hasher.update(block)
    return {algorithm: hasher.hexdigest() for algorithm, hasher in hashers.items()}


@dataclass
class RequirementsFile:
    """Collects the lines of a requirements file, and of the files that it includes."""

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
            hashes = _hashes_in(line)
            added = self._add(path, _HASH.sub("", line).strip(), as_constraints)
            if hashes:
                self._add_hashes(added, hashes, place)
        except ValueError as error:
            raise UsageError(f"{place}: {error}") from None

    def _add_hashes(self, added: _Added, hashes: tuple[str, ...], place: str) -> None:
        if added is None:
            raise ValueError("a hash must follow a package. End the line before it with \\.")
        if isinstance(added, str):
            self.hashed.append(HashedLine(requirement=added, hashes=hashes, place=place))
            return
        if added.is_git or added.is_project(self.folder):
            raise ValueError("a folder or a git URL has no hash to check. Remove the hash.")
        line = HashedLine(requirement=added.location, hashes=hashes)
        with added.path(self.folder).open("rb") as file:
            found = hashes_of(file, {"sha256", *line.algorithms})
        if not line.allows(found):
            raise ValueError(
                f"no hash there fits {added.location}, which has sha256:{found['sha256']}. "
                "It may have been tampered with. If you trust it, put that hash on the line."
            )

    def _add(self, path: Path, line: str, as_constraints: bool) -> _Added:
        option, value = "", line
        if found := re.fullmatch(r"(--[\w-]+|-\w)[\s=]*(.*)", line):
            option, value = found.groups()
        if option in ("-r", "--requirement", "-c", "--constraint"):
            if not (path.parent / value).is_file():
                raise ValueError(f"'{value}' does not exist. It is relative to this file.")
            self.read(path.parent / value, as_constraints=as_constraints or "-c" in option)
        elif option in ("-f", "--find-links"):
            self.find_links.append(value if "://" in value else self._from_folder(path, value))
        elif option in _INDEX_OPTIONS + _BUILD_OPTIONS:
            self.options.append(line)
        elif option not in ("", "-e", "--editable"):
            raise ValueError(f"the option {option} is not supported here. Remove it.")
        elif is_git(value) or (is_path(value) and not re.match(r"[\w.\[\], -]+[@;]", value)):
            return self._add_source(path, value)
        elif value:
            return self._add_requirement(path, value, as_constraints)
        return None

    def _add_requirement(self, path: Path, text: str, as_constraints: bool) -> _Added:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise ValueError(f"'{text}' is not a requirement. Write it as numpy==1.26.4.") from None
        if requirement.url:
            url = requirement.url
            if url.startswith("file://"):
                url = unquote(url.removeprefix("file://"))
            return self._add_source(path, url, requirement.name, tuple(sorted(requirement.extras)))
        (self.constraints if as_constraints else self.requirements).append(str(requirement))
        return str(requirement)

    def _add_source(
        self, path: Path, location: str, name: str | None = None, extras: tuple[str, ...] = ()
    ) -> SourcePackage:
        if not is_git(location):
            if "://" in location:
                raise ValueError("a URL must start with git+. Download the file and give its path.")
            if found := re.fullmatch(r"(.*)\[(.*)\]", location):
                location, extras = found[1], tuple(found[2].split(","))
            if not (path.parent / location).exists():
                raise ValueError(f"'{location}' does not exist. It is relative to this file.")
            location = self._from_folder(path, location)
        self.sources.append(SourcePackage(location=location, name=name, extras=extras))
        return self.sources[-1]

    def _from_folder(self, path: Path, location: str) -> str:
        return os.path.relpath(path.parent / location, self.folder)


# Reading a project's dependency groups (PEP 735).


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


# Reading a conda `environment.yml`, whose packages are then taken from conda-forge.


_SPEC = re.compile(r"(?:\S+::)?(?P<name>[\w.-]+)\s*(?P<rest>.*)")
_EXACT_BUILD = re.compile(r"(==?[^=,|<>\s]+)=\S+")
_FORGE = re.compile(r"(.*/)?(conda-forge|nodefaults)/?")


def read_conda_file(listed: RequirementsFile, path: Path) -> None:
    try:
        root = yaml.compose(read_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        reason = " ".join(str(error).replace('in "<unicode string>",', "at").split())
        raise UsageError(f"{os.path.relpath(path)}: is not valid YAML: {reason}") from None
    pairs = root.value if isinstance(root, yaml.MappingNode) else ()
    sections = {str(key.value): node for key, node in pairs}
    if not isinstance(sections.get("dependencies"), yaml.SequenceNode):
        raise UsageError(f"{os.path.relpath(path)}: a conda file needs a list of 'dependencies'.")
    if (variables := sections.get("variables")) and variables.value:
        raise _mistake(path, variables, "'variables' are not read. Move them to the stack's 'env'.")
    channels = [node.value for node in _scalars(path, sections.get("channels"))]
    is_forge = bool(channels) and all(map(_FORGE.fullmatch, channels))
    for node in sections["dependencies"].value:
        if isinstance(node, yaml.MappingNode) and [k.value for k, _ in node.value] == ["pip"]:
            for line in _scalars(path, node.value[0][1]):
                listed.add(path, line.value, f":{line.start_mark.line + 1}")
        elif isinstance(node, yaml.ScalarNode) and (found := _SPEC.fullmatch(node.value)):
            name, rest = _on_conda_forge(found["name"].lower()), found["rest"]
            # A build's name, as `conda env export` writes it, means nothing on another channel.
            if not is_forge and (exact := _EXACT_BUILD.fullmatch(rest)):
                rest = exact[1]
            listed.conda[name] = f"{name} {rest}".strip()
        else:
            raise _mistake(path, node, "this is neither a package, as in numpy=1.26, nor 'pip:'.")


def _on_conda_forge(name: str) -> str:
    return next((f.conda_renames[name] for f in frameworks() if name in f.conda_renames), name)


def _scalars(path: Path, node: yaml.Node | None) -> Iterator[yaml.ScalarNode]:
    if node is None or not node.value:
        return
    for item in node.value if isinstance(node, yaml.SequenceNode) else [None]:
        if not isinstance(item, yaml.ScalarNode):
            raise _mistake(path, item or node, "needs a list with one name on each line.")
        yield item


def _mistake(path: Path, node: yaml.Node, message: str) -> UsageError:
    return UsageError(f"{os.path.relpath(path)}:{node.start_mark.line + 1}: {message}")
