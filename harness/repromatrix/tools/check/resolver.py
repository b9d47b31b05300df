"""Choosing the wheels that a set of requirements would install, without building any package."""

import re
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from packaging.requirements import Requirement

from repromatrix.environments.lock import IndexPackage
from repromatrix.environments.request import PRE
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.environments.uv import Resolution, ResolverInput, Uv
from repromatrix.errors import UnavailableError, UsageError
from repromatrix.packages.frameworks import BuildIndex
from repromatrix.packages.index_settings import INDEX_OPTION, chosen_indexes
from repromatrix.packages.pythons import OUR_PYTHON, PYTHONS
from repromatrix.packages.releases import Release, Releases
from repromatrix.predict.wheels import named, wheel_at
from repromatrix.tools.check.checker import (
    OnRead,
    is_pinned,
    is_wheel_path,
    own_index,
    parse_requirement,
)
from repromatrix.tools.check.members import Member, Members, is_cuda_library, member_at
from repromatrix.util.credentials import without_credentials
from repromatrix.util.versions import major_minor, name_of, satisfies

_NO_WHEEL = re.compile(r"Wheels are required for `([\w.-]+)`")


@dataclass
class SetResolver:
    """Resolves requirements for one Python and kind of CPU, and reads their wheels."""

    python: str  # if empty, `read_request` picks one
    machine: str
    on_read: OnRead
    options: tuple[str, ...] = ()  # the lines of a requirements file that name indexes
    constraints: Sequence[str] = ()
    own_index: BuildIndex | None = None
    given_wheels: dict[str, str] = field(default_factory=dict)  # URLs, by name
    without_wheel: set[str] = field(default_factory=set)  # the names left out so far

    @property
    def markers(self) -> dict[str, str]:
        return {
            "python_version": major_minor(self.python),
            "python_full_version": self.python,
            "platform_machine": self.machine,
        }

    @property
    def releases(self) -> Releases:
        return Releases(self.options, self.machine)

    def read_request(
        self, arguments: Sequence[str], files: Sequence[Path]
    ) -> tuple[list[str], list[str]]:
        """Return the requirements, and the folders and git URLs, which would have to be built.

        It also takes its indexes, constraints and Python from them.
        """
        listed = RequirementsFile(Path.cwd())
        for path in files:
            listed.read(path)
        wheels = [asked for asked in arguments if is_wheel_path(asked)]
        requirements = [str(parse_requirement(asked)) for asked in arguments if asked not in wheels]
        requirements += listed.requirements
        unbuilt = []
        for source in listed.sources:
            if source.location.endswith(".whl"):
                wheels.append(source.location)
            else:
                unbuilt.append(source.name or without_credentials(source.location))
        for wheel in wheels:
            path = Path(wheel).expanduser()
            requirements.append(f"{wheel_at(path).name} @ {path.resolve().as_uri()}")
        if not requirements:
            raise UsageError(f"{files[0]}: it names no package on an index, and no wheel.")

        self.constraints = listed.constraints
        for line in listed.options:
            if line in (PRE, "--no-index") or INDEX_OPTION.match(line):
                self.options += (line,)
        for link in listed.find_links:
            url = link if "://" in link else Path(link).resolve().as_uri()
            self.options += (f"--find-links {url}",)
        parsed = [Requirement(line) for line in requirements]
        for requirement in parsed:
            self.own_index = self.own_index or own_index(requirement)
            if requirement.url:
                self.given_wheels[name_of(requirement)] = requirement.url
        self.python = self.python or self._best_python(parsed)
        return requirements, unbuilt

    def each(self, requirements: Sequence[str]) -> Resolution:
        """Resolve each requirement by itself, without what it requires."""

        def attempt(uv: Uv) -> Resolution:
            return uv.each([r for r in requirements if name_of(r) not in self.without_wheel])

        return self._with_wheels_only(attempt, keep=())

    def resolve(self, requirements: Sequence[str]) -> Resolution:
        def attempt(uv: Uv) -> Resolution:
            excludes = sorted(self.without_wheel)
            return uv.resolve(ResolverInput(requirements, self.constraints, excludes=excludes))

        return self._with_wheels_only(attempt, keep=[name_of(line) for line in requirements])

    def members(self, resolution: Resolution) -> Members:
        """Read every wheel, since even one that is tagged for any platform may hold libraries."""

        def read_package(package: IndexPackage) -> Member:
            if is_cuda_library(package.name):
                return Member(file="", name=package.name, version=package.version)
            # An index or a folder may list a wheel with no hash, and `files` then lacks it.
            offered = (file for file in resolution.locations if named(file).name == package.name)
            filename = next(iter(package.files or offered))
            return self.read(resolution.locations[filename], filename, package.files.get(filename))

        members = []
        for name in resolution.direct:
            if url := self.given_wheels.get(name):
                members.append(self.read(url, unquote(url.rpartition("/")[2]), None))
        # Not a `with`, which would wait for downloads after Ctrl-C.
        members += ThreadPoolExecutor(2).map(read_package, resolution.packages.values())
        return {member.name: member for member in members}

    def read(self, url: str, filename: str, sha256: str | None) -> Member:
        self.on_read(filename)
        return member_at(url, filename, sha256, chosen_indexes(self.options).all())

    def pinned_releases(self, name: str, pin: str) -> list[Release]:
        """List the releases that a pin accepts, whatever build (`+cu118`) it names."""
        public = re.sub(r"\+[\w.]+", "", pin)
        return [r for r in self.releases.all_or_none(name) if satisfies(str(r.version), public)]

    def _best_python(self, requirements: Sequence[Requirement]) -> str:
        """Take a given wheel's Python, or that with wheels for most pins: ours, or the newest."""
        for url in self.given_wheels.values():
            if found := re.search(r"-cp3(\d+)-cp3\w+-\S+\.whl", url):
                return f"3.{found[1]}"
        pins = [r for r in requirements if is_pinned(r) and not r.marker]
        with ThreadPoolExecutor(8) as pool:
            pinned = list(pool.map(lambda r: self.pinned_releases(r.name, str(r.specifier)), pins))

        def pins_served(python: str) -> int:
            return sum(has_wheel(releases, python) for releases in pinned)

        return max([OUR_PYTHON, *reversed(PYTHONS)], key=pins_served)

    def _with_wheels_only(
        self, attempt: Callable[[Uv], Resolution], keep: Collection[str]
    ) -> Resolution:
        """Try again without each package that has no wheel, unless it is in `keep`."""
        settings = {"pip": {"python-version": self.python}}
        uv = Uv(Path(sys.executable), self.machine, self.options, settings=settings)
        if self.own_index:
            uv = uv.using(self.own_index, self.own_index.names)
        while True:
            try:
                return attempt(uv)
            except UnavailableError as error:
                names = set(_NO_WHEEL.findall(str(error))).difference(self.without_wheel, keep)
                if not names:
                    raise
                self.without_wheel |= names


def has_wheel(releases: list[Release], python: str) -> bool:
    return any(release.has_wheel_for(python) for release in releases)
