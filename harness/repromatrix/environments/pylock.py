"""Reading and writing `pylock.toml` (PEP 751), in which uv gives and takes resolutions."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import tomli
import tomli_w

from repromatrix.environments.glibc import most_portable
from repromatrix.environments.lock import IndexPackage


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
