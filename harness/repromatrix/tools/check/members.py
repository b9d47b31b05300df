"""Reading what a package of a set needs from the others: from its wheel, or where it is installed.

No package is imported or run.
"""

import contextlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import Distribution, distributions
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname
from zipfile import ZipFile

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.errors import UsageError
from repromatrix.model import Wheel
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.packages.releases import download
from repromatrix.predict.contents import Contents, InstalledContents, WheelContents, reading
from repromatrix.predict.elf import DamagedError
from repromatrix.predict.wheels import cached, named, scan_contents
from repromatrix.tools.check.checker import OnRead
from repromatrix.util.verbose import run_command

_CUDA_LIBRARY = re.compile(r"lib(cudart|cublas|cudnn)(?:[-.][0-9a-f]{8})?\.so\.(\d+)")
# Names that a library may open at run time, and the modules through which it reaches NumPy's C API.
_CONSTANTS = re.compile(
    rb"libcu(?:dart|blas|dnn)\.so\.\d+|numpy\._core|numpy\.core\._multiarray_umath\0"
)
# It runs with -S, and `site` only names the folders: adding them would run packages' .pth files.
# That is why `incell/describe_python.py`, which sees a Python as a cell does, cannot serve here.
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


class Member(Wheel):
    """A package of a set: its GPU code, and how its libraries are tied to other packages."""

    requires: tuple[str, ...] = ()  # as it declares them
    imports: frozenset[str] = frozenset()  # a framework's symbols, which it does not define itself
    exports: frozenset[str] = frozenset()
    # By library (cudart, cublas, cudnn), the major versions that it asks for and does not bundle.
    cuda_libraries: dict[str, set[str]] = {}
    built_for_numpy_1: bool = False

    @property
    def title(self) -> str:
        return f"{self.name} {self.version}"

    @property
    def hosts_extensions(self) -> bool:
        framework = framework_of(self.name)
        return bool(framework and framework.symbols)

    def requirements(self, markers: Mapping[str, str]) -> Iterator[Requirement]:
        """Yield what it requires with these marker values, and with no extra."""
        for line in self.requires:
            with contextlib.suppress(ValueError, KeyError):  # a malformed line or marker
                requirement = Requirement(line)
                requirement.name = canonicalize_name(requirement.name)
                if not requirement.marker or requirement.marker.evaluate({**markers, "extra": ""}):
                    yield requirement

    def required_names(self, markers: Mapping[str, str]) -> set[str]:
        return {requirement.name for requirement in self.requirements(markers)}


Members = dict[str, Member]  # by name


def is_cuda_library(name: str) -> bool:
    """These come with a framework, which answers for them. They are gigabytes, and are not read."""
    if name.startswith("nvidia-ml-py"):  # it only asks the driver about GPUs, and needs no CUDA
        return False
    return any(name.startswith(f.own_index.brings) for f in frameworks() if f.own_index)


def member_at(url: str, filename: str, sha256: str | None, indexes: Iterable[str]) -> Member:
    """Read a wheel, or take what was read from it before."""

    def read() -> Member:
        with download(url, sha256, indexes) as file, reading():
            contents = WheelContents(ZipFile(file))
            return member_in(contents, named(filename), contents.requirements())

    return cached(Member, "-member", sha256, filename, read)


@reading()
def member_in(contents: Contents, wheel: Wheel, requires: Iterable[str]) -> Member:
    scanned = scan_contents(contents, wheel, deep=False)
    symbols = re.compile("|".join(f.symbols for f in frameworks() if f.symbols).encode())
    imports, exports, asked_for = set(), set(), set()
    built_for_numpy_1 = False
    for _, elf in contents.libraries():
        if elf is None:
            continue
        defined, required = elf.symbols(symbols)
        exports |= defined
        imports |= required
        constants = {text.decode() for _, text in elf.find_constants(_CONSTANTS)}
        asked_for |= {*elf.needed(), *constants}
        # NumPy 2's headers try the module's new name first, and those of NumPy 1 do not know it.
        if "numpy.core._multiarray_umath\0" in constants and "numpy._core" not in constants:
            built_for_numpy_1 = True
    return Member(
        **dict(scanned),
        requires=tuple(requires),
        imports=frozenset(imports - exports),
        exports=frozenset(exports),
        cuda_libraries=_not_bundled(asked_for, contents.names),
        built_for_numpy_1=built_for_numpy_1,
    )


def _not_bundled(asked_for: Iterable[str], files: Iterable[str]) -> dict[str, set[str]]:
    names = [os.path.basename(file) for file in files]
    has_whole_cudnn = any(name.startswith("libcudnn_") for name in names)
    wanted = _cuda_libraries(asked_for)
    for library in _cuda_libraries(names):
        # By itself, libcudnn only opens cuDNN's other libraries.
        if library != "cudnn" or has_whole_cudnn:
            wanted.pop(library, None)
    return wanted


def _cuda_libraries(names: Iterable[str]) -> dict[str, set[str]]:
    majors = defaultdict(set)
    for name in names:
        if found := _CUDA_LIBRARY.match(name):
            majors[found[1]].add(found[2])
    return majors


def read_installed(python: str, on_read: OnRead) -> tuple[str, str, Members]:
    """Return a Python's version, its kind of CPU, and its packages."""
    path = Path(python).expanduser()
    program = shutil.which(path / "bin/python" if path.is_dir() else os.path.expanduser(python))
    fix = "Name an environment's Python, as in .venv/bin/python."
    if program is None:
        raise UsageError(f"--env {python}: no such program. {fix}")
    try:
        described = run_command([program, "-S", "-B", "-c", _DESCRIBE]).stdout
        version, machine, folders = json.loads(described)
    except (OSError, ValueError, TypeError):
        raise UsageError(f"--env {python}: it does not work as a Python. {fix}") from None
    members: Members = {}
    for distribution in distributions(path=folders):
        name = canonicalize_name(str(distribution.metadata.json.get("name", "")))
        if name and name not in members:  # an earlier folder hides a later one
            on_read(name)
            members[name] = _installed_member(name, distribution)
    if not members:
        raise UsageError(f"--env {python}: it has no packages. Name the environment's own Python.")
    return version, machine, members


def _installed_member(name: str, distribution: Distribution) -> Member:
    wheel = Wheel(file="", name=name, version=distribution.version or "")
    requires = tuple(distribution.requires or ())
    if is_cuda_library(name):
        return Member(**dict(wheel), requires=requires)
    try:
        files = {file: path for file, path in _files(distribution) if path.is_file()}
        return member_in(InstalledContents(files), wheel, requires)
    except (DamagedError, OSError, TypeError, ValueError) as error:  # as a torn RECORD raises
        raise UsageError(f"{name} cannot be read ({error}). Install it again.") from None


def _files(distribution: Distribution) -> Iterator[tuple[str, Path]]:
    root = Path(str(distribution.locate_file("")))
    roots = [root]
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    if origin.get("dir_info", {}).get("editable"):
        project = Path(url2pathname(urlsplit(origin["url"]).path))
        roots = [project, project / "src"]
    elif distribution.read_text("RECORD"):  # which conda and `setup.py install` may not leave
        for file in distribution.files or ():
            yield str(file), root / file
        return
    modules = distribution.read_text("top_level.txt") or distribution.name.replace("-", "_")
    for module in modules.split():
        for root in roots:
            for path in (*root.glob(f"{module}.*so"), *root.glob(f"{module}/**/*")):
                yield path.relative_to(root).as_posix(), path
