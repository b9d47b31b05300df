"""Reading a bundle: one zip file with all that some environments need, for a host with no index.

Each member is named by its SHA-256, and is unpacked to a path made of that hash and a checked name.
"""

import contextlib
import re
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints, ValidationError

from repromatrix.disk.filelock import wait_for_lock
from repromatrix.disk.files import own_dir, stream_digest, writing_durably
from repromatrix.environments.cache import FROM_BUNDLES
from repromatrix.environments.lock import CondaPackage, LockContents, LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import UsageError
from repromatrix.model import FrozenModel, Wheel
from repromatrix.packages import offline
from repromatrix.store.runs import parse_stored

CONTENTS = "bundle.json"
_NAME = r"\w[\w.+!~-]*"
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, KeyError, NotImplementedError, ValueError)
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
FileName = Annotated[str, StringConstraints(pattern=f"^{_NAME}$")]


class BuiltWheel(FrozenModel):
    """The wheel that was built from a source, and the hash or version of that source."""

    sha256: Sha256
    contents: str


class BundledEnvironment(FrozenModel):
    """What one locked environment takes from the bundle, besides its conda packages."""

    wheels: tuple[Sha256, ...] = ()  # the locked ones, and the tools that build a local package
    built: dict[str, BuiltWheel] = {}  # by a package's name, or by a source's key
    declared: tuple[str, ...] = ()  # what its local packages required when it was locked


class BundleContents(LockContents):
    """A bundle's table of contents, which is also a lock for its environments."""

    files: dict[Sha256, FileName] = {}
    bundled: dict[str, BundledEnvironment] = {}  # keyed like the environments
    unavailable: dict[str, str] = {}  # the reason, keyed like the environments
    images: dict[str, Sha256] = {}
    scans: dict[str, Wheel] = {}  # the GPU code of wheels by their hash, for predictions


class Bundle:
    """Gives the files of a bundle, once all of them have been checked."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._opened() as archive:
            self.contents = parse_stored(path, archive.read(CONTENTS).decode(), BundleContents)
            if sorted(archive.namelist()) != sorted([CONTENTS, *self.contents.files]):
                raise ValueError("its files are not those that it lists")
            for sha256, name in self.contents.files.items():
                with archive.open(sha256) as member:
                    if stream_digest(member) != sha256:
                        raise ValueError(f"{name} has another hash than it is listed with")
            for locked in self.contents.environments.values():
                for package in locked.conda + locked.compilers:
                    _require_plain_names(package)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        if not self._path.is_file():
            raise UsageError(f"{self._path}: is not a file. Make a bundle with `build --bundle`.")
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except _DAMAGE as error:
            reason = f"{CONTENTS} is not valid" if isinstance(error, ValidationError) else error
            raise UsageError(
                f"{self._path}: is damaged, or is not a bundle ({reason}). Copy it again, or make "
                "it anew with `build --bundle`."
            ) from None

    def environment(
        self, request: EnvironmentRequest, locked: LockedEnvironment
    ) -> BundledEnvironment:
        if not (locked.packages or request.sources):
            return BundledEnvironment()
        theirs = self.contents.environments.get(request.key)
        if not theirs or theirs.key != locked.key or request.key not in self.contents.bundled:
            raise offline.lacking(f"the versions that are locked for {request.title}")
        return self.contents.bundled[request.key]

    def unpacked(self, sha256: str, what: str) -> Path:
        """Return a file's place in the cache. It keeps that place, so that uv unpacks it once."""
        if sha256 not in self.contents.files:
            raise offline.lacking(what)
        path = own_dir() / FROM_BUNDLES / sha256 / self.contents.files[sha256]
        with wait_for_lock(f"{sha256}.lock"):
            if not path.exists():
                with self._opened() as archive, writing_durably(path) as file:
                    shutil.copyfileobj(archive.open(sha256), file)
        return path


def current_bundle() -> Bundle | None:
    """Return the bundle that `run --bundle` named."""
    return _open(offline.bundle) if offline.bundle else None


_open = cache(Bundle)


def _require_plain_names(package: CondaPackage) -> None:
    """The installer makes paths of these."""
    folders = (package.site_packages or "lib").split("/")
    for name in (package.name, package.version, package.build, package.file, *folders):
        if not re.fullmatch(_NAME, name):
            raise ValueError(f"'{name}' is not a plain name")
