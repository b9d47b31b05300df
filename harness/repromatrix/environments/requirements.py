"""Parsing a pip requirements file into requirements, constraints, sources and options."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import InvalidRequirement, Requirement

from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError
from repromatrix.files import read_text
from repromatrix.matrix.values import is_git, is_path

_INDEX_OPTIONS = ("-i", "--index-url", "--extra-index-url", "--no-index", "--pre")
_BUILD_OPTIONS = ("--no-binary", "--only-binary", "--prefer-binary", "--trusted-host")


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
    _seen: set[Path] = field(default_factory=set)

    def read(self, path: Path, *, as_constraints: bool = False) -> None:
        if path.resolve() in self._seen:
            return
        self._seen.add(path.resolve())
        pending = ""
        for number, line in enumerate([*read_text(path).split("\n"), ""], start=1):
            pending += re.sub(r"(^|\s)#.*", "", line).rstrip()
            if pending.endswith("\\"):
                pending = pending[:-1]
                continue
            self.add(path, pending, f":{number}", as_constraints=as_constraints)
            pending = ""

    def add(self, path: Path, line: str, place: str, *, as_constraints: bool = False) -> None:
        """Take one line of the file at `path`. A mistake is reported at `place` in that file."""
        try:
            self._add(path, re.sub(r"\s--hash[= ]\S+", "", line).strip(), as_constraints)
        except ValueError as error:
            raise UsageError(f"{os.path.relpath(path)}{place}: {error}") from None

    def _add(self, path: Path, line: str, as_constraints: bool) -> None:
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
            self._add_source(path, value)
        elif value:
            self._add_requirement(path, value, as_constraints)

    def _add_requirement(self, path: Path, text: str, as_constraints: bool) -> None:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise ValueError(f"'{text}' is not a requirement. Write it as numpy==1.26.4.") from None
        if requirement.url:
            url = requirement.url
            if url.startswith("file://"):
                url = unquote(url.removeprefix("file://"))
            self._add_source(path, url, requirement.name, tuple(sorted(requirement.extras)))
        else:
            (self.constraints if as_constraints else self.requirements).append(str(requirement))

    def _add_source(
        self, path: Path, location: str, name: str | None = None, extras: tuple[str, ...] = ()
    ) -> None:
        if not is_git(location):
            if "://" in location:
                raise ValueError("a URL must start with git+. Download the file and give its path.")
            if found := re.fullmatch(r"(.*)\[(.*)\]", location):
                location, extras = found[1], tuple(found[2].split(","))
            if not (path.parent / location).exists():
                raise ValueError(f"'{location}' does not exist. It is relative to this file.")
            location = self._from_folder(path, location)
        self.sources.append(SourcePackage(location=location, name=name, extras=extras))

    def _from_folder(self, path: Path, location: str) -> str:
        return os.path.relpath(path.parent / location, self.folder)
