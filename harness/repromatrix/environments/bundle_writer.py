"""Writing a bundle. Wheels and conda packages go in as the index serves them, with their hashes."""

import contextlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from packaging.utils import canonicalize_name

from repromatrix.disk.files import BUNDLE_MARK, cache_dir, stream_digest, writing_durably
from repromatrix.environments import conda
from repromatrix.environments.build import EnvironmentSpec, wheels_by_index
from repromatrix.environments.bundle import (
    CONTENTS,
    BuiltWheel,
    BundleContents,
    BundledEnvironment,
)
from repromatrix.environments.contents import declared_by_sources
from repromatrix.environments.lock import IndexPackage
from repromatrix.environments.uv import Uv
from repromatrix.errors import HarnessError
from repromatrix.packages.download import download
from repromatrix.store.runs import FORMAT


@contextlib.contextmanager
def writing_bundle(path: Path) -> Iterator["BundleWriter"]:
    """The file appears only once it is whole."""
    with writing_durably(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.comment = BUNDLE_MARK
        writer = BundleWriter(archive)
        yield writer
        archive.writestr(CONTENTS, writer.contents.model_dump_json(exclude_defaults=True))


class BundleWriter:
    """Adds environments to a bundle, and stores a file that several of them use only once."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.contents = BundleContents(format=FORMAT)

    def add_file(self, name: str, file: IO[bytes]) -> str:
        file.seek(0)
        sha256 = stream_digest(file)
        if sha256 not in self.contents.files:
            file.seek(0)
            with self._archive.open(sha256, "w", force_zip64=True) as member:
                shutil.copyfileobj(file, member)
            self.contents.files[sha256] = name
        return sha256

    def add_environment(self, spec: EnvironmentSpec) -> None:
        """It must be built already."""
        locked, uv = spec.locked, Uv.of(spec.request, spec.prefix)
        with tempfile.TemporaryDirectory(dir=cache_dir()) as scratch:
            for package in (*locked.conda, *locked.compilers):
                if package.sha256 not in self.contents.files:
                    conda.download(package, path := Path(scratch, package.file))
                    if self._add_path(path) != package.sha256:
                        raise HarnessError(
                            f"{package.file} arrived with another hash than the lock's."
                        )
                    path.unlink()
            wheels = [
                sha256
                for source, packages in wheels_by_index(uv, locked)
                for sha256 in self._add_wheels(source, packages)
            ]
            built = dict(self._add_built(spec, uv, Path(scratch)))
            if any(not source.is_git for source in spec.request.sources):
                wheels += self._add_build_tools(uv, Path(scratch, "uv"))
        self.contents.environments[spec.request.key] = locked
        self.contents.bundled[spec.request.key] = BundledEnvironment(
            wheels=tuple(dict.fromkeys(wheels)),
            built=built,
            declared=declared_by_sources(spec.prefix, locked),
        )

    def _add_path(self, path: Path) -> str:
        with path.open("rb") as file:
            return self.add_file(path.name, file)

    def _add_wheels(self, uv: Uv, packages: list[IndexPackage]) -> Iterator[str]:
        locations = uv.each([f"{p.name}==={p.version}" for p in packages]).locations
        for package in packages:
            offered = [name for name in package.files if name in locations]
            if not offered:
                raise HarnessError(f"The index no longer has the locked files of {package.name}.")
            for name in offered:
                yield self._add_download(uv, name, locations[name], package.files[name])

    def _add_download(self, uv: Uv, name: str, location: str, sha256: str | None) -> str:
        if sha256 and sha256 in self.contents.files:
            return sha256
        with download(location, sha256, uv.addresses()) as file:
            return self.add_file(name, file)

    def _add_built(
        self, spec: EnvironmentSpec, uv: Uv, scratch: Path
    ) -> Iterator[tuple[str, BuiltWheel]]:
        """Build what has no wheel once more, in an empty cache, which then shows what that took."""
        request, locked = spec.request, spec.locked
        lines = {p.name: (p.line, p.name, p.version) for p in locked.packages if not p.has_wheel}
        for source in (
            source for source in request.sources if not source.location.endswith(".whl")
        ):
            line = source.requirement(request.folder, scratch, locked.commits.get(source.key))
            lines[source.key] = (line, source.name or "", source.contents_digest(request.folder))
        for key, (line, name, contents) in lines.items():
            target = scratch / "installed" / key
            flags = ["--cache-dir", str(scratch / "uv"), "--target", str(target)]
            uv.install([line], *flags, as_of=request.as_of, built=[name] if name else [])
            (release,) = _releases_in(target, "*.dist-info")
            if wheel := _built_wheels(scratch / "uv").get(release):
                sha256 = self._add_path(wheel)
            else:  # a wheel that its folder or its index gave no hash for
                file, location = next(iter(uv.each([line]).locations.items()))
                sha256 = self._add_download(uv, file, location, None)
            yield key, BuiltWheel(sha256=sha256, contents=contents)

    def _add_build_tools(self, uv: Uv, uv_cache: Path) -> Iterator[str]:
        built = _built_wheels(uv_cache)
        for release in _releases_in(uv_cache, "archive-v*/*/*.dist-info"):
            if release in built:
                yield self._add_path(built[release])
            else:
                for name, location in list(uv.each(["==".join(release)]).locations.items())[:1]:
                    yield self._add_download(uv, name, location, None)


def _releases_in(folder: Path, pattern: str) -> set[tuple[str, str]]:
    return {_release(path.stem) for path in folder.glob(pattern)}


def _built_wheels(uv_cache: Path) -> dict[tuple[str, str], Path]:
    wheels = (path.relative_to(uv_cache) for path in uv_cache.glob("sdists-v*/**/*.whl"))
    # A source distribution is unpacked in `src`, and may have wheels of its own.
    return {_release(path.name): uv_cache / path for path in wheels if "src" not in path.parts}


def _release(filename: str) -> tuple[str, str]:
    name, version = filename.split("-")[:2]
    return canonicalize_name(name), version
