"""Building a lock into a prefix in the cache, once, whoever else is building."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from more_itertools import partition

from repromatrix.disk.filelock import wait_for_lock
from repromatrix.disk.files import cache_dir, digest, write_durably
from repromatrix.environments import cache, conda
from repromatrix.environments.bundle import Bundle, BundledEnvironment, current_bundle
from repromatrix.environments.contents import (
    conda_files,
    declared_by_sources,
    shared_files,
    startup_files,
)
from repromatrix.environments.lock import CondaPackage, IndexPackage, LockedEnvironment
from repromatrix.environments.pylock import installing_platform
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.environments.sources import SourcePackage
from repromatrix.environments.uv import Uv
from repromatrix.errors import BuildFailedError, UnavailableError
from repromatrix.model import FrozenModel
from repromatrix.packages import offline
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.util.verbose import run_command
from repromatrix.util.versions import name_of

# Only the CUDA libraries go on a cell's library path: all of `lib` would break other programs.
CUDA_LINKS = "lib/cuda-links"
_LAYOUT = 2  # raise it when prefixes built by earlier releases must not be reused
_COMPILE_DEADLINE = 900


class EnvironmentSpec(FrozenModel):
    """Holds a lock, with all else that is needed to install it on any host."""

    request: EnvironmentRequest
    locked: LockedEnvironment
    key: str  # a hash of the lock and of its local packages' files, which names the prefix
    has_bytecode: bool = True

    @classmethod
    def of(cls, request: EnvironmentRequest, locked: LockedEnvironment) -> "EnvironmentSpec":
        contents = [source.contents_digest(request.folder) for source in request.sources]
        entry = locked.model_dump(exclude={"title", "notes"}, exclude_defaults=True)
        # The date picks the tools that build a package which has no wheel.
        builds = request.sources or not all(package.has_wheel for package in locked.packages)
        day = [request.as_of] if request.as_of and builds else []
        return cls(request=request, locked=locked, key=digest([_LAYOUT, entry, contents, *day]))

    @classmethod
    def of_conda(
        cls, request: EnvironmentRequest, packages: Iterable[CondaPackage]
    ) -> "EnvironmentSpec":
        """Return an environment of these conda packages, and nothing else."""
        return cls.of(request.changed(sources=()), LockedEnvironment(conda=tuple(packages)))

    def for_one_run(self) -> "EnvironmentSpec":
        """Leave out the bytecode, which for a large framework costs more than one run saves."""
        key = digest([self.key, "no bytecode"])
        return self.model_copy(update={"key": key, "has_bytecode": False})

    @property
    def prefix(self) -> Path:
        return cache_dir() / "envs" / self.key


@contextlib.contextmanager
def built_prefix(
    spec: EnvironmentSpec, before_building: Callable[[], None] = lambda: None
) -> Iterator[Path]:
    """Yield the environment's prefix, which cannot be removed until the block ends."""
    prefix = spec.prefix
    with cache.in_use(spec.key):
        if not cache.last_used(prefix):
            before_building()
            with cache.building(prefix), cache.in_use(cache.DOWNLOADS):
                if not cache.last_used(prefix):
                    _build(spec, prefix)
        with contextlib.suppress(PermissionError):  # another user built it
            os.utime(prefix / cache.COMPLETE)
        yield prefix


def _build(spec: EnvironmentSpec, prefix: Path) -> None:
    """A prefix holds its own path, so it is built in place and marked complete last."""
    # Imported here, so that a run whose environments are all built does not pay for uv and rattler.

    cache.remove_prefix(prefix)
    try:
        install_conda(spec.locked, spec.request, prefix)
        from_conda = startup_files(prefix)
        install_packages(spec.locked, spec.request, prefix)
        # A wheel may put files anywhere. If Python would load them, it must not start on this host.
        if spec.has_bytecode and startup_files(prefix) == from_conda:
            _compile_bytecode(prefix)
        _link_cuda_libraries(spec.locked, prefix)
        _make_read_only(prefix)
        write_durably(prefix / cache.COMPLETE, b"")
        prefix.chmod(0o555)
    except BaseException:
        cache.remove_prefix(prefix)
        raise


def _compile_bytecode(prefix: Path) -> None:
    """Cells cannot save any. A file that fails here fails, or is compiled, when it is imported."""
    folders = {str(path.resolve()) for path in prefix.glob("lib/python3.*/site-packages")}
    command = [f"{prefix}/bin/python", "-I", "-S", "-m", "compileall", "-qq"]
    # Packages' own tests are two thirds of NumPy's code, and pytest compiles them itself.
    options = ["-x", "/site-packages/.*/tests/", "-j", str(len(os.sched_getaffinity(0)))]
    with contextlib.suppress(subprocess.TimeoutExpired):
        if folders:  # a prefix of compilers has no Python
            run_command([*command, *options, *folders], timeout=_COMPILE_DEADLINE)


def _make_read_only(folder: Path | str) -> None:
    """Cells share it, and its files are hard links that other environments share too."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_symlink():
                if entry.is_dir():
                    _make_read_only(entry.path)
                if (mode := entry.stat().st_mode) & 0o222:
                    os.chmod(entry.path, mode & ~0o222)


def _link_cuda_libraries(locked: LockedEnvironment, prefix: Path) -> None:
    owners = {package.name for package in locked.conda if package.for_cuda}
    for owner, files in conda_files(prefix) if owners else ():
        for file in map(Path, files if owner in owners else ()):
            if file.parent.name == "lib" and file.parent.parent == Path() and ".so" in file.name:
                (prefix / CUDA_LINKS).mkdir(exist_ok=True)
                os.symlink(Path("..", file.name), prefix / CUDA_LINKS / file.name)


# Installing a lock into an empty prefix: from the indexes, from the cache, or from a bundle.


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
