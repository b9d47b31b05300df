"""A project's releases and wheels, as the package index lists them."""

import contextlib
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import requests
from packaging import tags
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version
from pypi_simple import (
    PYPI_SIMPLE_ENDPOINT,
    DistributionPackage,
    NoSuchProjectError,
    PyPISimple,
    UnsupportedContentTypeError,
    UnsupportedRepoVersionError,
)

from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.packages import offline
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.index_settings import chosen_indexes
from repromatrix.util.versions import parse_version

TIMEOUT = 60
_REMOTE = ("http://", "https://")


@dataclass(frozen=True)
class WheelLink:
    """Points to a wheel for Linux on one kind of CPU."""

    file: DistributionPackage
    version: Version
    index_url: str

    def fits(self, python: str) -> bool:
        minor = Version(python).minor
        with contextlib.suppress(InvalidSpecifier):
            # `3.10` stands for its newest patch release.
            if f"3.{minor}.99" not in SpecifierSet(self.file.requires_python or ""):
                return False
        return any((tag.interpreter, tag.abi) in _abis_of(minor) for tag in _tags(self.file))


@dataclass(frozen=True)
class Release:
    """Describes a version that has a wheel for Linux, or a source distribution."""

    version: Version
    day: str | None = None  # of its first upload
    yanked: bool = False
    wheels: tuple[WheelLink, ...] = ()
    is_compiled: bool = False  # it has a wheel for some Linux platform, and not only for `any`

    def has_wheel_for(self, python: str) -> bool:
        return any(wheel.fits(python) for wheel in self.wheels)


def list_releases(
    project: str,
    index: BuildIndex | None = None,
    options: Sequence[str] = (),
    machine: str | None = None,
) -> list[Release]:
    """List a project's releases, oldest first, with yanked ones and pre-releases.

    `options` are the lines of a requirements file, which may name indexes. The wheels are those for
    `machine`: by default this host's kind of CPU, or x86-64 from another system than Linux.
    """
    offline.require_online(f"the list of {project}'s releases")
    by_version: dict[Version, list[DistributionPackage]] = {}
    index_of: dict[str, str] = {}
    for url, file in _find_files(project, index, options):
        if index_of.setdefault(file.filename, url) != url:
            continue
        version = parse_version(file.version or "")
        if version and (file.package_type == "sdist" or _is_for(file, "any|.*linux.*")):
            by_version.setdefault(version, []).append(file)
    machine = machine or (platform.machine() if platform.system() == "Linux" else "x86_64")
    here = rf"any|(many)?linux\w*_{machine}"
    return [
        Release(
            version,
            day=min((str(f.upload_time.date()) for f in files if f.upload_time), default=None),
            yanked=all(file.is_yanked for file in files),
            wheels=tuple(
                WheelLink(f, version, index_of[f.filename]) for f in files if _is_for(f, here)
            ),
            is_compiled=any(_is_for(file, ".*linux.*") for file in files),
        )
        for version, files in sorted(by_version.items())
    ]


def _tags(file: DistributionPackage) -> frozenset[tags.Tag]:
    try:
        return parse_wheel_filename(file.filename)[3]
    except InvalidWheelFilename:
        return frozenset()


def _is_for(file: DistributionPackage, platforms: str) -> bool:
    return any(re.fullmatch(platforms, tag.platform) for tag in _tags(file))


@cache
def _abis_of(minor: int) -> set[tuple[str, str]]:
    """Return the pairs of interpreter and ABI tags that CPython 3.`minor` installs."""
    name = f"cp3{minor}"
    own = tags.cpython_tags((3, minor), [name + "m" * (minor < 8)], ["any"])
    return {
        (t.interpreter, t.abi) for t in (*own, *tags.compatible_tags((3, minor), name, ["any"]))
    }


def endpoint(options: Sequence[str] = ()) -> str:
    return (chosen_indexes(options).default or PYPI_SIMPLE_ENDPOINT).rstrip("/") + "/"


def outage(error: object) -> HarnessError:
    return HarnessError(f"The package index failed: {error}")


def require_answer(url: str) -> None:
    """Raise if the index is down, so that a 404 is not mistaken for a missing project."""
    if offline.enabled or not url.startswith(_REMOTE):
        return
    status = None
    for page in (f"{url}pip/", url):
        try:
            with requests.get(page, timeout=TIMEOUT, stream=True) as response:
                status = response.status_code
        except requests.RequestException as error:
            raise outage(error) from None
        if status == 200:
            return
    raise outage(f"{url} answers {status}. Check its address and your credentials.")


def _find_files(
    project: str, index: BuildIndex | None, options: Sequence[str]
) -> list[tuple[str, DistributionPackage]]:
    """Return each file with its index, from the same indexes that a resolution would use."""
    chosen, main = chosen_indexes(options), index.url() if index else endpoint(options)
    first = ([url] for url in chosen.first if url.startswith(_REMOTE))
    extra = (url for url in chosen.extra if url.startswith(_REMOTE))
    for urls in [[main]] if index else [*first, [main, *extra]]:
        pages = {url: page for url in urls if (page := _list_files(project, url)) is not None}
        if pages:
            return [(url, file) for url, files in pages.items() for file in files]
    require_answer(main)
    raise UnavailableError(f"The index has no project '{project}'.")


def _list_files(project: str, url: str) -> list[DistributionPackage] | None:
    try:
        with PyPISimple(url) as index:
            return index.get_project_page(project, timeout=TIMEOUT).packages
    except NoSuchProjectError:
        return None
    except (OSError, ValueError, UnsupportedContentTypeError, UnsupportedRepoVersionError) as error:
        # PyTorch's index refuses a name that it lacks. A refusal of all names is found later.
        if getattr(getattr(error, "response", None), "status_code", None) == 403:
            return None
        raise outage(error) from None


# The days on which a package's releases and wheels came out.


@cache
def dated_releases(name: str, options: tuple[str, ...]) -> list[Release]:
    """List the final releases that have a day, yanked ones too, by version."""
    try:
        listed = list_releases(name, options=options)
    except UnavailableError:
        return []  # it came from a folder of wheels
    return [release for release in listed if release.day and not release.version.is_prerelease]


def first_wheel_day(name: str, python: str, options: tuple[str, ...]) -> str | None:
    """Return the day from which the package could be installed on that Python without compiling."""
    releases = (release for release in dated_releases(name, options) if release.is_compiled)
    wheels = (wheel for release in releases for wheel in release.wheels if wheel.fits(python))
    times = (wheel.file.upload_time for wheel in wheels)
    return min((str(time.date()) for time in times if time), default=None)
