"""Holding a lock to the files that the `--hash` options of a requirements file allow."""

from collections.abc import Sequence

from repromatrix.environments.glibc import most_portable
from repromatrix.environments.lock import IndexPackage
from repromatrix.environments.pylock import OfferedFile
from repromatrix.environments.requirements import HashedLine, hashes_of
from repromatrix.environments.uv import Uv
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.index.build_index import BuildIndex
from repromatrix.index.download import download


def check_sources_first(uv: Uv, lines: Sequence[HashedLine]) -> None:
    """Refuse a source package with a wrong hash before a resolution runs its setup.py."""
    if not lines:
        return
    try:
        found = uv.each([line.requirement for line in lines])
    except UnavailableError:
        return  # the resolution says why, or finds it on a framework's own index
    for package in found.packages.values():
        if not package.has_wheel:
            _allowed_files(uv, package, found.offered[package.name], lines)


def with_allowed_files(
    uv: Uv, package: IndexPackage, lines: Sequence[HashedLine], index: BuildIndex | None
) -> IndexPackage:
    """Return the release with only files that have a listed hash. Installing checks the lock's."""
    lines = [line for line in lines if line.name == package.name]
    allowed = {}
    for name, sha256 in package.files.items():
        if all(f"sha256:{sha256}" in line.hashes for line in lines):
            allowed[name] = sha256
    if lines and not allowed:
        # As pip does, take another of the release's files if that one is listed.
        if index and index.serves(package.name, package.version):
            uv = uv.only(index)
        offered = uv.each([f"{package.name}==={package.version}"]).offered[package.name]
        allowed = _allowed_files(uv, package, offered, lines)
    return package.model_copy(update={"files": allowed})


def _allowed_files(
    uv: Uv, package: IndexPackage, offered: Sequence[OfferedFile], lines: Sequence[HashedLine]
) -> dict[str, str]:
    """Return the SHA-256 of each file to lock, by its name."""
    lines = [line for line in lines if line.name == package.name]
    algorithms = {"sha256"}.union(*(line.algorithms for line in lines))
    hashes = {file.name: _hashes(uv, file, algorithms) for file in offered}
    names = list(hashes)
    for line in lines:
        listed = [name for name in names if line.allows(hashes[name])]
        if not listed:
            raise HarnessError(
                f"{line.place}: no --hash there fits {package.name} {package.version}, whose "
                f"{names[0]} has sha256:{hashes[names[0]]['sha256']}. It may have been tampered "
                "with. If you trust it, add that hash to the line."
            )
        names = listed
    wheels = [name for name in names if name.endswith(".whl")]
    return {name: hashes[name]["sha256"] for name in most_portable(wheels or names)}


def _hashes(uv: Uv, file: OfferedFile, algorithms: set[str]) -> dict[str, str]:
    if algorithms <= file.hashes.keys():
        return file.hashes
    with download(file.location, file.hashes.get("sha256"), uv.addresses()) as contents:
        return hashes_of(contents, algorithms)
