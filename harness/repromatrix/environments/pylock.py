"""Reading and writing `pylock.toml` (PEP 751), in which uv gives and takes resolutions."""

import platform
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import tomli
import tomli_w

from repromatrix.environments.lock import IndexPackage
from repromatrix.errors import UnavailableError

# The glibc that wheels need. Each number here is the minor version: 28 stands for 2.28.


OLDEST = 28  # what every host and base image must have
_KNOWN_TO_UV = (OLDEST, *range(31, 41))


def resolving_platform(machine: str) -> str:
    """Return the newest of uv's platforms that this host can run."""
    here = _minor(platform.libc_ver()[1])
    return f"{machine}-manylinux_2_{max(n for n in _KNOWN_TO_UV if n <= max(here, OLDEST))}"


def installing_platform(machine: str, packages: Iterable[IndexPackage]) -> str:
    """Return the oldest of uv's platforms that takes these, whatever this host has."""
    needed = max((OLDEST, *map(_needed_by, packages)))
    return f"{machine}-manylinux_2_{min(n for n in _KNOWN_TO_UV if n >= needed)}"


def most_portable(files: Collection[str]) -> list[str]:
    """Keep a release's least demanding wheels, so that a lock runs on as many hosts as it can."""
    least = min(map(_of_file, files), default=OLDEST)
    return [file for file in files if _of_file(file) == least]


def require_glibc(packages: Iterable[IndexPackage], present: str | None) -> None:
    for package in packages if present else ():
        if (needed := _needed_by(package)) > max(_minor(present or ""), OLDEST):
            raise UnavailableError(
                f"{package.name} {package.version} needs glibc 2.{needed}, and the cell would run "
                f"on {present}. Use a newer host, or name a newer REPROMATRIX_BASE_IMAGE."
            )


def _needed_by(package: IndexPackage) -> int:
    return min(map(_of_file, package.files), default=OLDEST)


def _of_file(filename: str) -> int:
    return max(OLDEST, min(map(int, re.findall(r"manylinux_2_(\d+)", filename)), default=OLDEST))


def _minor(version: str) -> int:
    found = re.match(r"2\.(\d+)", version)
    return int(found[1]) if found else OLDEST


@dataclass(frozen=True)
class OfferedFile:
    """Describes one file of a release, as its index lists it."""

    name: str
    location: str  # a URL or a path
    hashes: dict[str, str]  # by algorithm


@dataclass
class Resolution:
    """Holds the packages that uv chose."""

    packages: dict[str, IndexPackage] = field(default_factory=dict)
    direct: list[str] = field(default_factory=list)  # names that come from a path or a URL
    commits: dict[str, str] = field(default_factory=dict)  # by name and by repository
    locations: dict[str, str] = field(default_factory=dict)  # a URL or a path, by file name
    offered: dict[str, list[OfferedFile]] = field(default_factory=dict)  # all that fit, by name
    notes: tuple[str, ...] = ()

    def pins(self) -> dict[str, str]:
        return {name: f"{name}=={package.version}" for name, package in self.packages.items()}


def write_pylock(versions: Mapping[str, str]) -> str:
    packages = [{"name": name, "version": version} for name, version in versions.items()]
    return tomli_w.dumps({"lock-version": "1.0", "created-by": "repromatrix", "packages": packages})


def read_pylock(text: str) -> Resolution:
    resolution = Resolution()
    for entry in tomli.loads(text).get("packages", []):
        name = entry["name"]
        if entry.keys() & {"vcs", "directory", "archive"}:
            resolution.direct.append(name)
            if vcs := entry.get("vcs"):
                resolution.commits[name] = resolution.commits[vcs.get("url")] = vcs["commit-id"]
            continue
        wheels = [_offered(wheel) for wheel in entry.get("wheels", [])]
        sdists = [_offered(entry["sdist"])] if "sdist" in entry else []
        resolution.offered[name] = wheels + sdists
        hashes = {}
        for file in wheels or sdists:
            resolution.locations[file.name] = file.location
            if sha := file.hashes.get("sha256"):
                hashes[file.name] = sha
        files = {filename: hashes[filename] for filename in most_portable(hashes)}
        resolution.packages[name] = IndexPackage(name=name, version=entry["version"], files=files)
    return resolution


def _offered(entry: dict[str, Any]) -> OfferedFile:
    location = entry.get("url") or entry["path"]
    name = unquote(entry.get("name") or location.rpartition("/")[2])
    return OfferedFile(name, location, entry.get("hashes", {}))
