"""The members of a set of packages, read from their wheels."""

import contextlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import IO
from urllib.parse import urlsplit
from urllib.request import url2pathname

from more_itertools import map_reduce
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.files import write_durably
from repromatrix.errors import UsageError
from repromatrix.model import FrozenModel, Wheel
from repromatrix.packages.download import download
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.predict.contents import Contents, InstalledContents, WheelContents, reading
from repromatrix.predict.elf import DamagedError
from repromatrix.predict.scan import named, scan_contents
from repromatrix.predict.wheels import cache_path, reporting_damage
from repromatrix.util.verbose import run_command

# What a package's libraries need from other packages, and what they offer to them.


_CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn)(?:[-.][0-9a-f]{8})?\.so\.(\d+)")
# Names that a library may open at run time, and the modules through which it reaches NumPy's C API.
_CONSTANTS = re.compile(
    rb"libcu(?:dart|blas|dnn)\.so\.\d+|numpy\._core|numpy\.core\._multiarray_umath\0"
)


class Linkage(FrozenModel):
    """Lists how a package's libraries are tied to other packages."""

    requires: tuple[str, ...] = ()  # as it declares them
    imports: frozenset[str] = frozenset()  # a framework's symbols, which it does not define itself
    exports: frozenset[str] = frozenset()
    # By library (cudart, cublas, cudnn), the major versions that it asks for and does not bundle.
    cuda_libraries: dict[str, frozenset[str]] = {}
    built_for_numpy_1: bool = False


@cache
def _framework_symbols() -> re.Pattern[bytes]:
    return re.compile("|".join(f.symbols for f in frameworks() if f.symbols).encode())


@reading()
def read_linkage(contents: Contents) -> Linkage:
    imports: set[str] = set()
    exports: set[str] = set()
    asked_for: set[str] = set()
    built_for_numpy_1 = False
    for _, elf in contents.libraries():
        if elf is None:
            continue
        defined, required = elf.symbols(_framework_symbols())
        exports |= defined
        imports |= required
        constants = {text.decode() for _, text in elf.find_constants(_CONSTANTS)}
        asked_for |= {*elf.needed(), *constants}
        # NumPy 2's headers try the module's new name first, and those of NumPy 1 do not know it.
        if "numpy.core._multiarray_umath\0" in constants and "numpy._core" not in constants:
            built_for_numpy_1 = True
    return Linkage(
        requires=tuple(contents.requirements()),
        imports=frozenset(imports - exports),
        exports=frozenset(exports),
        cuda_libraries=_not_bundled(asked_for, contents.names),
        built_for_numpy_1=built_for_numpy_1,
    )


def _not_bundled(asked_for: Iterable[str], files: Iterable[str]) -> dict[str, frozenset[str]]:
    names = [file.rpartition("/")[2] for file in files]
    bundled = {library for library, _ in _cuda_libraries(names)}
    if not any(name.startswith("libcudnn_") for name in names):
        bundled.discard("cudnn")  # by itself, libcudnn only opens cuDNN's other libraries
    wanted = (pair for pair in _cuda_libraries(asked_for) if pair[0] not in bundled)
    return dict(map_reduce(wanted, lambda pair: pair[0], lambda pair: pair[1], frozenset))


def _cuda_libraries(names: Iterable[str]) -> set[tuple[str, str]]:
    return {(found[1], found[2]) for found in map(_CUDA_LIBRARY.match, names) if found}


class Member(FrozenModel):
    """Holds what was read from one package of a set."""

    wheel: Wheel
    linkage: Linkage = Linkage()

    @property
    def name(self) -> str:
        return self.wheel.name

    @property
    def version(self) -> str:
        return self.wheel.version

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def hosts_extensions(self) -> bool:
        framework = framework_of(self.name)
        return bool(framework and framework.symbols)

    def requirements(self, markers: Mapping[str, str]) -> Iterator[Requirement]:
        """Yield what it requires with these marker values, and with no extra."""
        for line in self.linkage.requires:
            with contextlib.suppress(ValueError, KeyError):  # a malformed line or marker
                requirement = Requirement(line)
                requirement.name = canonicalize_name(requirement.name)
                if not requirement.marker or requirement.marker.evaluate({**markers, "extra": ""}):
                    yield requirement


def is_cuda_library(name: str) -> bool:
    """These come with a framework, which answers for them. They are gigabytes, and are not read."""
    if name.startswith("nvidia-ml-py"):  # it only asks the driver about GPUs, and needs no CUDA
        return False
    return any(name.startswith(f.own_index.brings) for f in frameworks() if f.own_index)


def member_in(contents: Contents, wheel: Wheel) -> Member:
    scanned = scan_contents(contents, wheel, trust_declared=True)
    return Member(wheel=scanned, linkage=read_linkage(contents))


def member_at(url: str, filename: str, sha256: str | None, indexes: Iterable[str]) -> Member:
    """Read a wheel, or take what was read from it before."""
    path = cache_path(sha256, "-member") if sha256 and sha256.isalnum() else None
    with contextlib.suppress(OSError, ValueError):
        cached = path and Member.model_validate_json(path.read_bytes())
        if cached and cached.wheel.file == filename:
            return cached
    with download(url, sha256, indexes) as file, reporting_damage(filename):
        member = _read_wheel(file, filename)
    if path:
        with contextlib.suppress(OSError):  # a cache that cannot be written is not an error
            write_durably(path, member.model_dump_json().encode())
    return member


@reading()
def _read_wheel(file: IO[bytes], filename: str) -> Member:
    with zipfile.ZipFile(file) as archive:
        return member_in(WheelContents(archive), named(filename))


# Reading the packages that a Python has installed, without importing or running any.


# It runs with -S, and `site` only names the folders: adding them would run packages' .pth files.
_DESCRIBE = """
import sys
sys.path[:] = [folder for folder in sys.path if folder]
import json, os, platform, site
folders = list(sys.path)
site.addsitedir = lambda folder, *rest, **options: folders.append(folder)
site.execsitecustomize = site.execusercustomize = lambda: None
site.main()
print(json.dumps([platform.python_version(), platform.machine(), folders]))
"""


@dataclass(frozen=True)
class InstalledSet:
    """Holds the packages of one Python."""

    python: str
    machine: str
    members: dict[str, Member]


def read_installed(python: str, on_read: Callable[[str], None]) -> InstalledSet:
    version, machine, folders = _describe(python)
    members: dict[str, Member] = {}
    for distribution in distributions(path=folders):
        name = canonicalize_name(str(distribution.metadata.json.get("name", "")))
        if name and name not in members:  # an earlier folder hides a later one
            on_read(name)
            members[name] = _member(name, distribution)
    if not members:
        raise UsageError(f"--env {python}: it has no packages. Name the environment's own Python.")
    return InstalledSet(version, machine, members)


def _describe(python: str) -> tuple[str, str, list[str]]:
    path = Path(python).expanduser()
    program = shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python))
    fix = "Name an environment's Python, as in .venv/bin/python."
    if program is None:
        raise UsageError(f"--env {python}: no such program. {fix}")
    try:
        version, machine, folders = json.loads(
            run_command([program, "-S", "-B", "-c", _DESCRIBE]).stdout
        )
    except (OSError, ValueError, TypeError):
        raise UsageError(f"--env {python}: it does not work as a Python. {fix}") from None
    return version, machine, folders


def _member(name: str, distribution: Distribution) -> Member:
    wheel = Wheel(file="", name=name, version=distribution.version or "")
    requires = {"requires": tuple(distribution.requires or ())}
    if is_cuda_library(name):
        return Member(wheel=wheel, linkage=Linkage(**requires))
    try:
        files = {file: path for file, path in _files(distribution) if path.is_file()}
        member = member_in(InstalledContents(files), wheel)
    except (DamagedError, OSError, TypeError, ValueError) as error:  # as a torn RECORD raises
        raise UsageError(f"{name} cannot be read ({error}). Install it again.") from None
    return member.model_copy(update={"linkage": member.linkage.model_copy(update=requires)})


def _files(distribution: Distribution) -> Iterator[tuple[str, Path]]:
    root = Path(str(distribution.locate_file("")))
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        project = Path(url2pathname(urlsplit(origin["url"]).path))
        roots = [project, project / "src"]
    elif distribution.read_text("RECORD"):
        yield from ((str(file), root / file) for file in distribution.files or ())
        return
    else:  # as conda and `setup.py install` leave it
        roots = [root]
    module = distribution.metadata["Name"].replace("-", "_")
    for top in (distribution.read_text("top_level.txt") or module).split():
        for folder in roots:
            paths = (*folder.glob(f"{top}.*so"), *folder.glob(f"{top}/**/*"))
            yield from ((path.relative_to(folder).as_posix(), path) for path in paths)
