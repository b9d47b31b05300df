"""Building a lock into a prefix in the cache, once, whoever else is building."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from repromatrix.environments import cache
from repromatrix.environments.contents import conda_files, startup_files
from repromatrix.environments.lock import CondaPackage, LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.files import cache_dir, digest, write_durably
from repromatrix.model import FrozenModel
from repromatrix.verbose import run_command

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
    from repromatrix.environments.install import install_conda, install_packages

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
