"""Getting a wheel's GPU code from the cheapest source: bundled data, the cache, or the wheel."""

import contextlib
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from repromatrix.disk.files import cache_dir, file_digest, load_data, write_durably
from repromatrix.errors import UsageError
from repromatrix.model import Wheel
from repromatrix.packages.frameworks import framework_of
from repromatrix.predict.contents import WheelContents
from repromatrix.predict.elf import DamagedError
from repromatrix.predict.scan import named, read_declared, scan

if TYPE_CHECKING:
    from repromatrix.packages.releases import WheelLink

_SCANNER = 2  # increase this when the scanner's output changes, to invalidate the cache


@cache
def shipped() -> dict[str, Wheel]:
    return {sha: Wheel.model_validate(row) for sha, row in load_data("wheels.json").items()}


def cache_path(sha256: str, suffix: str) -> Path:
    return cache_dir() / "wheels" / f"{sha256}-{_SCANNER}{suffix}.json"


def _cache_path(sha256: str, deep: bool) -> Path:
    return cache_path(sha256, "-deep" if deep else "")


@contextlib.contextmanager
def reporting_damage(filename: str) -> Iterator[None]:
    try:
        yield
    except DamagedError as error:
        raise UsageError(
            f"{filename} is damaged or is not a wheel ({error}). Download or build it again."
        ) from None


def known(sha256: str | None, filename: str, *, deep: bool = False) -> Wheel | None:
    """Return what was read from a wheel with this hash before, if anything was."""
    if not (sha256 and re.fullmatch(r"[0-9a-f]{64}", sha256)):
        return None
    deep = deep and _declares_its_gpus(filename)
    wheel = None if deep else shipped().get(sha256)
    with contextlib.suppress(OSError, ValueError):
        wheel = wheel or Wheel.model_validate_json(_cache_path(sha256, deep).read_bytes())
    # The file name must match too, because the CUDA version may have been read from it.
    return wheel if wheel and wheel.file == filename else None


def _declares_its_gpus(filename: str) -> bool:
    framework = framework_of(filename.partition("-")[0])
    return bool(framework and framework.architectures_file)


def _cached(sha256: str | None, filename: str, deep: bool, read: Callable[[], Wheel]) -> Wheel:
    if wheel := known(sha256, filename, deep=deep):
        return wheel
    with reporting_damage(filename):
        wheel = read()
    if sha256 and sha256.isalnum():
        with contextlib.suppress(OSError):  # a cache that cannot be written is not an error
            path = _cache_path(sha256, deep and _declares_its_gpus(filename))
            write_durably(path, wheel.model_dump_json().encode())
    return wheel


def wheel_at(path: Path, *, deep: bool = False) -> Wheel:
    try:
        with path.open("rb") as file:
            read = partial(scan, file, path.name, trust_declared=not deep)
            return _cached(file_digest(path), path.name, deep, read)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a wheel, or a requirement.") from None


def wheel_behind(link: "WheelLink", *, deep: bool = False) -> Wheel:
    sha256 = link.file.digests.get("sha256")
    return _cached(sha256, link.file.filename, deep, partial(fetch, link, deep=deep))


def fetch(link: "WheelLink", *, deep: bool = False) -> Wheel:
    from repromatrix.packages.download import download, open_remotely

    filename = link.file.filename
    if _declares_its_gpus(filename) and not deep:
        with open_remotely(link) as archive:
            if wheel := archive and read_declared(WheelContents(archive), named(filename)):
                return wheel
    with download(link.file.url, link.file.digests.get("sha256"), [link.index_url]) as file:
        return scan(file, filename)
