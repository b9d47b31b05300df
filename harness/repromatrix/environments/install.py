"""Installing a lock into an empty prefix: from the indexes, from the cache, or from a bundle."""

import contextlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import partition

from repromatrix import offline
from repromatrix.environments import conda
from repromatrix.environments.bundle import Bundle, BundledEnvironment, current_bundle
from repromatrix.environments.contents import declared_by_sources, shared_files
from repromatrix.environments.glibc import installing_platform
from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest, name_of
from repromatrix.environments.sources import SourcePackage
from repromatrix.environments.uv import Uv
from repromatrix.errors import BuildFailedError, UnavailableError
from repromatrix.files import digest
from repromatrix.frameworks import framework_of, plain_name
from repromatrix.locks import wait_for_lock


def install_conda(locked: LockedEnvironment, request: EnvironmentRequest, prefix: Path) -> None:
    files = []
    if bundle := current_bundle():
        _bundled(bundle, locked, request)  # an error that names the variant says more
        files = [bundle.unpacked(package.sha256, package.file) for package in locked.conda]
    conda.install(locked.conda, prefix, files)


def install_packages(locked: LockedEnvironment, request: EnvironmentRequest, prefix: Path) -> None:
    if bundle := current_bundle():
        _from_bundle(bundle, locked, request, prefix)
        return
    uv = Uv.of(request, prefix)
    for source, packages in wheels_by_index(uv, locked):
        _install_wheels(source, packages)
    # Only these need the date, which holds for the tools that build them.
    if built := [package for package in locked.packages if not package.has_wheel]:
        names = [package.name for package in built]
        uv.install([package.line for package in built], as_of=request.as_of, built=names)
    _install_sources(uv, request.sources, locked, request)


def wheels_by_index(uv: Uv, locked: LockedEnvironment) -> Iterator[tuple[Uv, list[IndexPackage]]]:
    """Group the locked wheels by the index that has them."""

    def is_on_own_index(package: IndexPackage) -> bool:
        if not (index and package.name in index.names):
            return False
        if "+" in package.version or offline.enabled:
            return index.serves(package.name, package.version)
        # Both indexes may have this release, with different hashes. The lock's hash decides.
        try:
            there = uv.alone(f"{package.name}=={package.version}", index)
        except UnavailableError:
            return False
        return bool(set(there.files.values()) & set(package.files.values()))

    index = locked.build_index
    usual, own = map(list, partition(is_on_own_index, (p for p in locked.packages if p.has_wheel)))
    if usual:
        yield uv, usual
    if own and index:
        yield uv.only(index), own


def _install_wheels(uv: Uv, packages: Sequence[IndexPackage]) -> None:
    platform = installing_platform(uv.machine, packages)
    with contextlib.ExitStack() as held:
        # Two builds at once would each download and keep a framework's wheel, of up to 2 GB.
        for line in sorted(package.line for package in packages if framework_of(package.name)):
            held.enter_context(wait_for_lock(f"{digest(line)}.download"))
        uv.install([package.line for package in packages], "--python-platform", platform)
    for package in _overlapping(uv, packages):
        uv.install([package.line], "--python-platform", platform, "--reinstall")


def _overlapping(uv: Uv, packages: Sequence[IndexPackage]) -> list[IndexPackage]:
    """List the packages that own the same files, with the one that must win last.

    uv installs them all at once, so chance would decide. A package that the stack names wins over
    one that is only a dependency.
    """
    assert uv.request
    names = {name for pair in shared_files(uv.python.parents[1]) for name in pair}
    named = {plain_name(name_of(line)) for line in uv.request.requirements}
    overlapping = [package for package in packages if package.name in names]
    return sorted(overlapping, key=lambda p: (plain_name(p.name) in named, p.name))


def _install_sources(
    uv: Uv, sources: Sequence[SourcePackage], locked: LockedEnvironment, request: EnvironmentRequest
) -> None:
    with tempfile.TemporaryDirectory(prefix="repromatrix-sources-") as scratch:
        lines = [
            source.requirement(request.folder, Path(scratch), locked.commits.get(source.key))
            for source in sources
        ]
        if lines:
            names = [source.name for source in sources if source.name]
            uv.install(lines, as_of=request.as_of, built=names)


def _from_bundle(
    bundle: Bundle, locked: LockedEnvironment, request: EnvironmentRequest, prefix: Path
) -> None:
    bundled = _bundled(bundle, locked, request)
    folders = (bundle.unpacked(sha256, "a wheel").parent for sha256 in bundled.wheels)
    options = ["--no-index", *(f"--find-links {folder.as_uri()}" for folder in folders)]
    uv = replace(Uv.of(request, prefix), options=options)
    if wheels := [package for package in locked.packages if package.has_wheel]:
        _install_wheels(uv, wheels)

    # A local package that was edited since is built again, with the tools in the bundle.
    unchanged = {
        source.key
        for source in request.sources
        if source.key in bundled.built
        and bundled.built[source.key].contents == source.contents_digest(request.folder)
    }
    keys = [
        *(package.name for package in locked.packages if package.name in bundled.built),
        *unchanged,
    ]
    if ready := [bundle.unpacked(bundled.built[key].sha256, key).as_uri() for key in keys]:
        uv.install(ready)
    edited = [source for source in request.sources if source.key not in unchanged]
    try:
        _install_sources(uv, edited, locked, request.model_copy(update={"as_of": None}))
    except BuildFailedError as error:
        why = "Its folder has changed since the bundle was made, so it had to be built here."
        raise BuildFailedError(f"{error} {why}", error.log) from None
    if edited and declared_by_sources(prefix, locked) != bundled.declared:
        raise offline.lacking(f"what the local packages of {request.title} require now")


def _bundled(
    bundle: Bundle, locked: LockedEnvironment, request: EnvironmentRequest
) -> BundledEnvironment:
    if not (locked.packages or request.sources):
        return BundledEnvironment()
    theirs = bundle.contents.environments.get(request.key)
    if not theirs or theirs.key != locked.key or request.key not in bundle.contents.bundled:
        raise offline.lacking(f"the versions that are locked for {request.title}")
    return bundle.contents.bundled[request.key]
