"""Choosing the wheels that a set of requirements would install, without building any package."""

import re
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement

from repromatrix.environments.lock import IndexPackage
from repromatrix.environments.pylock import Resolution
from repromatrix.environments.request import PRE
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import UnavailableError, UsageError
from repromatrix.model import Wheel
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.index_settings import INDEX_OPTION, chosen_indexes
from repromatrix.packages.releases import Release, list_releases
from repromatrix.predict.scan import named
from repromatrix.predict.wheels import wheel_at
from repromatrix.tools.check.members import Member, is_cuda_library, member_at
from repromatrix.tools.check.wheels import is_pinned, is_wheel_path, own_index, parse_requirement
from repromatrix.util.credentials import without_credentials
from repromatrix.util.versions import major_minor, name_of, parse_version

_NO_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")
_PYTHONS = [f"3.{minor}" for minor in range(15, 5, -1)]


@dataclass(frozen=True)
class SetResolver:
    """Resolves requirements for one Python and kind of CPU, and reads their wheels."""

    python: str
    machine: str
    on_read: Callable[[str], None]
    options: Sequence[str] = ()  # the lines of a requirements file that name indexes
    constraints: Sequence[str] = ()
    own_index: BuildIndex | None = None
    files: Mapping[str, str] = field(default_factory=dict)  # by name, the URL of a given wheel
    sourced: set[str] = field(default_factory=set)  # left out so far, for want of a wheel

    @property
    def markers(self) -> dict[str, str]:
        return {
            "python_version": major_minor(self.python),
            "python_full_version": self.python,
            "platform_machine": self.machine,
        }

    def each(self, requirements: Sequence[str]) -> Resolution:
        """Resolve each requirement by itself, without what it requires."""
        return self._without_sources(
            lambda: self._uv().each([r for r in requirements if name_of(r) not in self.sourced])
        )

    def resolve(self, requirements: Sequence[str]) -> Resolution:
        def attempt() -> Resolution:
            problem = ResolverInput(requirements, self.constraints, excludes=sorted(self.sourced))
            return self._uv().resolve(problem)

        return self._without_sources(attempt, keep={name_of(r) for r in requirements})

    def members(self, resolution: Resolution) -> dict[str, Member]:
        """Read every wheel, since even one that is tagged for any platform may hold libraries."""
        given = (self.files[name] for name in resolution.direct if name in self.files)
        members = [self.read(url, unquote(url.rpartition("/")[2]), None) for url in given]
        # Not a `with`, which would wait for downloads after Ctrl-C.
        members += ThreadPoolExecutor(2).map(
            lambda package: self._member(package, resolution), resolution.packages.values()
        )
        return {member.name: member for member in members}

    def _member(self, package: IndexPackage, resolution: Resolution) -> Member:
        if is_cuda_library(package.name):
            return Member(wheel=Wheel(file="", name=package.name, version=package.version))
        filename = next(iter(package.files), None) or _unhashed_file(package, resolution)
        return self.read(resolution.locations[filename], filename, package.files.get(filename))

    def read(self, url: str, filename: str, sha256: str | None) -> Member:
        self.on_read(filename)
        return member_at(url, filename, sha256, chosen_indexes(self.options).all())

    def releases(self, name: str) -> list[Release]:
        """List a project's releases, oldest first. A project that the index lacks has none."""
        try:
            return list_releases(name, options=self.options, machine=self.machine)
        except UnavailableError:
            return []

    def has_wheel(self, name: str, version: str) -> bool:
        public = parse_version(version.partition("+")[0])
        return any(
            r.version == public and r.has_wheel_for(self.python) for r in self.releases(name)
        )

    def with_best_python(self, requirements: Sequence[Requirement]) -> "SetResolver":
        """Take the Python for which most pins have a wheel: its own, or else the newest."""
        pins = [r for r in requirements if is_pinned(r.specifier) and not r.marker]
        with ThreadPoolExecutor(8) as pool:
            pinned = list(pool.map(self._pinned_releases, pins))

        def served(python: str) -> int:
            return sum(any(r.has_wheel_for(python) for r in releases) for releases in pinned)

        return replace(self, python=max([self.python, *_PYTHONS], key=served))

    def _pinned_releases(self, pin: Requirement) -> list[Release]:
        public = Requirement(re.sub(r"\+[\w.]+", "", str(pin))).specifier
        return [release for release in self.releases(pin.name) if release.version in public]

    def _uv(self) -> Uv:
        settings = {"pip": {"python-version": self.python}}
        uv = Uv(Path(sys.executable), self.machine, self.options, settings=settings)
        return uv.using(self.own_index, self.own_index.names if self.own_index else ())

    def _without_sources(
        self, attempt: Callable[[], Resolution], keep: Collection[str] = ()
    ) -> Resolution:
        while True:
            try:
                return attempt()
            except UnavailableError as error:
                without_wheel = set(_NO_WHEEL.findall(str(error))).difference(self.sourced, keep)
                if not without_wheel:
                    raise
                self.sourced.update(without_wheel)


def _unhashed_file(package: IndexPackage, resolution: Resolution) -> str:
    """Find a wheel that its index or folder lists with no hash."""
    return next(file for file in resolution.locations if named(file).name == package.name)


# The set of packages that the arguments and requirements files of `check` ask for.


@dataclass(frozen=True)
class SetRequest:
    """Holds the requirements of one set."""

    requirements: list[str]  # a wheel's path is written as `name @ file://...`
    constraints: list[str]
    options: list[str]
    sources: list[str]  # folders and git URLs, which would have to be built
    is_complete: bool  # it is from a file, which says all that is installed

    def resolver(
        self, python: str | None, machine: str, on_read: Callable[[str], None]
    ) -> SetResolver:
        parsed = [Requirement(line) for line in self.requirements]
        index = next(filter(None, map(own_index, parsed)), None)
        of_files = re.findall(r"-cp3(\d+)-cp3\w+-\S+\.whl", " ".join(self.requirements))
        python = python or next((f"3.{minor}" for minor in of_files), None)
        ours = f"3.{sys.version_info.minor}"
        files = {name_of(str(r)): r.url for r in parsed if r.url}
        resolver = SetResolver(
            python or ours, machine, on_read, self.options, self.constraints, index, files
        )
        return resolver if python else resolver.with_best_python(parsed)


def read_request(arguments: Sequence[str], files: Sequence[Path]) -> SetRequest:
    listed = RequirementsFile(Path.cwd())
    for path in files:
        listed.read(path)
    wheels = [asked for asked in arguments if is_wheel_path(asked)]
    wheels += [s.location for s in listed.sources if s.location.endswith(".whl")]
    sources = [s for s in listed.sources if not s.location.endswith(".whl")]
    requirements = [str(parse_requirement(asked)) for asked in arguments if asked not in wheels]
    requirements += [*listed.requirements, *map(_wheel_requirement, wheels)]
    if not requirements:
        raise UsageError(f"{files[0]}: it names no package on an index, and no wheel.")
    options = [
        line for line in listed.options if line in (PRE, "--no-index") or INDEX_OPTION.match(line)
    ]
    links = (link if "://" in link else Path(link).resolve().as_uri() for link in listed.find_links)
    options += [f"--find-links {link}" for link in links]
    unread = [source.name or without_credentials(source.location) for source in sources]
    return SetRequest(requirements, listed.constraints, options, unread, bool(files))


def _wheel_requirement(location: str) -> str:
    path = Path(location).expanduser()
    return f"{wheel_at(path).name} @ {path.resolve().as_uri()}"
