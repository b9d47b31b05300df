"""Reading what a built environment contains, from the records that conda and uv left in it."""

import csv
import json
import os
import re
from collections.abc import Iterator
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_name

from repromatrix.environments.lock import LockedEnvironment
from repromatrix.util.credentials import without_credentials
from repromatrix.util.text import count

_METADATA = re.compile(
    r"lib/python[^/]+/site-packages/([^/-]+)-([^/-]+)(-py[^/]+)?\.(dist|egg)-info"
)


def conda_files(prefix: Path) -> Iterator[tuple[str, list[str]]]:
    for path in sorted(prefix.glob("conda-meta/*.json")):
        record = json.loads(path.read_bytes())
        yield record["name"], record["files"]


def conda_distributions(prefix: Path) -> dict[str, tuple[str, str]]:
    """Map each Python distribution from conda-forge to its conda package and version."""
    return {
        canonicalize_name(found[1]): (owner, found[2])
        for owner, files in conda_files(prefix)
        for found in map(_METADATA.match, files)
        if found
    }


def shared_files(prefix: Path) -> dict[tuple[str, str], list[tuple[int, str]]]:
    """List the sizes and paths of the files that two distributions own and differ in, by pair."""
    owners: dict[str, tuple[str, str]] = {}
    shared: dict[tuple[str, str], list[tuple[int, str]]] = {}
    # Only the real folder: `lib/python3.1` is a link to it in some builds.
    sites = {site.resolve() for site in prefix.glob("lib/python3*/site-packages")}
    for record in sorted(path for site in sites for path in site.glob("*.dist-info/RECORD")):
        name = canonicalize_name(record.parent.name.partition("-")[0])
        for row in csv.reader(record.read_text(encoding="utf-8", errors="replace").splitlines()):
            if len(row) < 3 or not row[1]:
                continue
            owner, content = owners.setdefault(row[0], (name, row[1]))
            if owner != name and content != row[1]:
                shared.setdefault((owner, name), []).append((int(row[2] or 0), row[0]))
    return shared


def overlaps(prefix: Path) -> list[str]:
    """Return a warning for each pair of distributions that install different files at one path."""
    return [
        f"{first} and {second} both own {count(len(files), 'file')}, such as "
        f"{max(files)[1]}, and only one's copy is there. Leave one out with 'without'."
        for (first, second), files in shared_files(prefix).items()
    ]


def startup_files(prefix: Path) -> dict[Path, tuple[int, int]]:
    """Map what `python -I -S` may load from the prefix to its inode and its time of change."""
    paths = [*prefix.glob("pyvenv.cfg")]
    for pattern in ("*.cfg", "*.txt", "*._pth", "*/*"):
        paths += prefix.glob(f"bin/{pattern}")
    for parent, folders, files in os.walk(prefix / "lib"):
        folders[:] = [name for name in folders if name != "site-packages"]
        paths += (Path(parent, name) for name in files)
    stats = {path: path.lstat() for path in paths}
    return {path: (stat.st_ino, stat.st_mtime_ns) for path, stat in stats.items()}


def declared_by_sources(prefix: Path, locked: LockedEnvironment) -> tuple[str, ...]:
    """List what the packages from a path or from git require, as their metadata states it."""
    others = {*conda_distributions(prefix), *(package.name for package in locked.packages)}
    found: set[str] = set()
    for folder in prefix.glob("lib/python3*/site-packages/*.dist-info"):
        if canonicalize_name(folder.name.partition("-")[0]) not in others:
            found.update(PathDistribution(folder).requires or ())
    return tuple(sorted(map(without_credentials, found)))
