"""Finding a wheel's GPU code and CUDA version: in bundled data, in the cache, or by a scan.

A scan reads a wheel in place, without unpacking it. An installed package is read in the same way.
"""

import bisect
import contextlib
import lzma
import re
import struct
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeVar
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from repromatrix.disk.files import cache_dir, file_digest, load_data, write_durably
from repromatrix.errors import UsageError
from repromatrix.hardware.drivers import cuda_of_isa
from repromatrix.model import GpuCode, Wheel
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.predict.elf import (
    ELF_MAGIC,
    PTX,
    SASS,
    Container,
    DamagedError,
    Elf,
    RandomAccess,
    open_elf,
)
from repromatrix.predict.rules import builds_by_cuda, in_order

if TYPE_CHECKING:
    from repromatrix.packages.releases import WheelLink

_MAX_UNPACKED = 32 << 30
_BLOCK = 1 << 18
_MAX_CHECKPOINTS = 400  # each holds the inflater's window and its unread input
_MAY_BE_ELF = re.compile(r"\.so(\.[\d.]+)?$|(^|/)[^./]+$")
# What zipfile and its decompressors raise on corrupt data.
_DAMAGE = (
    DamagedError,
    BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)

_SCANNER = 2  # increase this when the scanner's output changes, to invalidate the cache
_SHA256 = re.compile("[0-9a-f]{64}")
_LOOSE_CODE = re.compile(r"\.(cubin|fatbin|ptx|cu|ltoir|dll|pyd)$")
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cudnn|nvrtc|nccl|\w+_cuda)\b")
# In some releases the list follows another string's bytes, with no NUL between.
_DECLARED = re.compile(rb"(sm_\d{2,3}[af]?(?: (?:sm|compute)_\d{2,3}[af]?)*) ?\0")
_COMPILERS = ("jax", "numba", "triton")

AnyWheel = TypeVar("AnyWheel", bound=Wheel)


@contextlib.contextmanager
def reading(what: str = "") -> Iterator[None]:
    """Turn whatever corrupt data raises into a DamagedError."""
    try:
        yield
    except _DAMAGE as error:
        raise DamagedError(f"{what}{str(error) or 'it ends early'}") from None


class Contents(ABC):
    """Gives the files of one package, by their paths under site-packages."""

    names: Collection[str]

    @abstractmethod
    def open(self, name: str) -> IO[bytes]: ...

    @abstractmethod
    def _random_access(self, name: str, opened: IO[bytes]) -> RandomAccess: ...

    def text(self, name: str | None) -> str:
        if not name or name not in self.names:
            return ""
        with self.open(name) as file:
            return file.read(1 << 20).decode(errors="replace")

    def libraries(self) -> Iterator[tuple[str, Elf | None]]:
        """Yield each ELF file, with None for one of a kind that is not read."""
        for name in filter(_MAY_BE_ELF.search, self.names):
            with reading(f"{name}: "), self.open(name) as opened:
                if opened.read(len(ELF_MAGIC)) == ELF_MAGIC:
                    yield name, open_elf(self._random_access(name, opened))

    def requirements(self) -> list[str]:
        from packaging.metadata import parse_email  # slow to import

        for name in self.names:
            if re.fullmatch(r"[^/]+-info/METADATA", name):
                metadata, _ = parse_email(self.text(name))
                return metadata.get("requires_dist", [])
        return []


class InstalledContents(Contents):
    def __init__(self, paths: Mapping[str, Path]) -> None:
        self._paths = self.names = paths

    def open(self, name: str) -> IO[bytes]:
        return self._paths[name].open("rb")

    def _random_access(self, name: str, opened: IO[bytes]) -> RandomAccess:
        return PlainReader(opened, self._paths[name].stat().st_size)


class WheelContents(Contents):
    """Reads a wheel's members, without unpacking it."""

    def __init__(self, archive: ZipFile) -> None:
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED:
            raise DamagedError(f"it unpacks to more than the limit of {_MAX_UNPACKED >> 30} GiB")
        self._archive, self.names = archive, archive.NameToInfo

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)

    def _random_access(self, name: str, opened: IO[bytes]) -> RandomAccess:
        member = self._archive.getinfo(name)
        if member.compress_type == ZIP_DEFLATED and self._archive.fp:
            return DeflatedReader(self._archive.fp, member)
        while opened.read(_BLOCK):  # zipfile checks the CRC at the end
            pass
        return PlainReader(opened, member.file_size)


@dataclass
class PlainReader:
    """Reads at any offset of a file that can seek."""

    file: IO[bytes]
    size: int

    def read_at(self, offset: int, length: int) -> bytes:
        self.file.seek(offset)
        return self.file.read(length)


@dataclass
class _Checkpoint:
    """zlib's state after `produced` bytes of output and `consumed` bytes of input."""

    produced: int
    consumed: int
    inflater: Any


class DeflatedReader:
    """Reads at any offset of a compressed member. zipfile would restart on every seek back.

    The member is decompressed once, to check its CRC and to save checkpoints to resume from.
    """

    def __init__(self, archive: IO[bytes], member: ZipInfo) -> None:
        self.size, self._archive = member.file_size, archive
        # The header has 30 bytes, of which the last four give the sizes of two more fields.
        archive.seek(member.header_offset + 26)
        start = member.header_offset + 30 + sum(struct.unpack("<HH", archive.read(4)))
        self._input_end = start + member.compress_size
        self._at = _Checkpoint(0, start, zlib.decompressobj(-zlib.MAX_WBITS))
        self._block = b""  # the output that ends at `_at`
        self._checkpoints = [deepcopy(self._at)]
        spacing = max(_BLOCK, self.size // _MAX_CHECKPOINTS)
        crc = 0
        while self._at.produced < self.size:
            self._advance()
            crc = zlib.crc32(self._block, crc)
            if self._at.produced - self._checkpoints[-1].produced >= spacing:
                self._checkpoints.append(deepcopy(self._at))
        if crc != member.CRC or self._at.produced != self.size:
            raise DamagedError("its checksum is wrong")

    def read_at(self, offset: int, length: int) -> bytes:
        index = bisect.bisect(self._checkpoints, offset, key=lambda saved: saved.produced)
        saved = self._checkpoints[index - 1]
        if offset < self._at.produced - len(self._block) or saved.produced > self._at.produced:
            self._at, self._block = deepcopy(saved), b""
        pieces, end = [], min(offset + length, self.size)
        while offset < end:
            while self._at.produced <= offset:
                self._advance()
            inside = offset - (self._at.produced - len(self._block))
            pieces.append(self._block[inside : inside + end - offset])
            offset += len(pieces[-1])
        return b"".join(pieces)

    def _advance(self) -> None:
        at, self._block = self._at, b""
        while not self._block:
            data = at.inflater.unconsumed_tail
            if not data:
                self._archive.seek(at.consumed)
                data = self._archive.read(min(_BLOCK // 8, self._input_end - at.consumed))
                at.consumed += len(data)
            self._block = at.inflater.decompress(data, _BLOCK)
            if not self._block and (not data or at.inflater.eof):
                raise DamagedError("it ends early")
        at.produced += len(self._block)


def wheel_at(path: Path, *, deep: bool = False) -> Wheel:
    """`deep` scans every library, even where the framework declares its GPUs."""
    try:
        with path.open("rb") as file:
            return _cached_wheel(
                file_digest(path), path.name, deep, lambda: scan(file, path.name, deep=deep)
            )
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a wheel, or a requirement.") from None


def wheel_behind(link: "WheelLink", *, deep: bool = False) -> Wheel:
    sha256 = link.file.digests.get("sha256")
    return _cached_wheel(sha256, link.file.filename, deep, lambda: fetch(link, deep=deep))


def fetch(link: "WheelLink", *, deep: bool = False) -> Wheel:
    from repromatrix.packages.releases import download, open_remotely  # slow to import

    filename = link.file.filename
    if _declares_its_gpus(filename) and not deep:
        with open_remotely(link) as archive:
            if archive and (wheel := _declared(WheelContents(archive), named(filename))):
                return wheel
    with download(link.file.url, link.file.digests.get("sha256"), [link.index_url]) as file:
        return scan(file, filename)


def known(sha256: str, filename: str) -> Wheel | None:
    """Return what was read from a wheel with this hash before, if anything was."""
    return _stored(Wheel, "", sha256, filename)


def cached(
    model: type[AnyWheel],
    suffix: str,
    sha256: str | None,
    filename: str,
    read: Callable[[], AnyWheel],
) -> AnyWheel:
    """Call `read` once for each hash. `suffix` tells the ways of reading a wheel apart."""
    if sha256 and (wheel := _stored(model, suffix, sha256, filename)):
        return wheel
    try:
        wheel = read()
    except DamagedError as error:
        raise UsageError(
            f"{filename} is damaged or is not a wheel ({error}). Download or build it again."
        ) from None
    if sha256:
        with contextlib.suppress(OSError, ValueError):  # a cache that cannot be written is no error
            write_durably(_cache_path(sha256, suffix), wheel.model_dump_json().encode())
    return wheel


def _cached_wheel(
    sha256: str | None, filename: str, deep: bool, read: Callable[[], Wheel]
) -> Wheel:
    suffix = "-deep" if deep and _declares_its_gpus(filename) else ""
    return cached(Wheel, suffix, sha256, filename, read)


def _stored(model: type[AnyWheel], suffix: str, sha256: str, filename: str) -> AnyWheel | None:
    bundled = load_data("wheels.json")
    try:
        if sha256 in bundled and not suffix:
            wheel = model.model_validate(bundled[sha256])
        else:
            wheel = model.model_validate_json(_cache_path(sha256, suffix).read_bytes())
    except (OSError, ValueError):
        return None
    # The file name must match too, because the CUDA version may have been read from it.
    return wheel if wheel.file == filename else None


def _cache_path(sha256: str, suffix: str) -> Path:
    if not _SHA256.fullmatch(sha256):  # it comes from an index, which must not choose the path
        raise ValueError(sha256)
    return cache_dir() / "wheels" / f"{sha256}-{_SCANNER}{suffix}.json"


def _declares_its_gpus(filename: str) -> bool:
    framework = framework_of(filename.partition("-")[0])
    return bool(framework and framework.architectures_file)


def named(filename: str) -> Wheel:
    """Return a wheel of which only the name and the version are known so far."""
    try:
        name, version, _, _ = parse_wheel_filename(filename)
    except InvalidWheelFilename:  # as a browser renames a second download
        return Wheel(file=filename, name=filename.partition("-")[0].lower(), version="")
    return Wheel(file=filename, name=name, version=str(version))


@reading()
def scan(file: IO[bytes], filename: str, *, deep: bool = True) -> Wheel:
    """Read the wheel's libraries, without unpacking it. Raises DamagedError."""
    return scan_contents(WheelContents(ZipFile(file)), named(filename), deep=deep)


def scan_contents(contents: Contents, wheel: Wheel, *, deep: bool) -> Wheel:
    """Fill in the GPU code and the CUDA version of a wheel that has only its name so far."""
    declared = _declared(contents, wheel)
    if declared and not deep:
        return declared
    code: list[GpuCode] = []
    embedded: Counter[Container] = Counter()
    needed: set[str] = set()
    unread = [name for name in contents.names if _LOOSE_CODE.search(name)]
    for name, elf in contents.libraries():
        if elf is None:
            unread.append(name)
            continue
        with reading(f"{name}: "):
            needed.update(elf.needed())
            if containers := elf.registered_containers():
                code += _count_sets(name, containers)
                embedded += elf.embedded_containers()
    wheel = (declared or wheel).model_copy(update={"code": tuple(code)})
    requires = "\n".join(line for line in contents.requirements() if "extra" not in line)
    cuda = (
        _declared_cuda(contents)
        or next(reversed(builds_by_cuda(wheel)), None)
        or _stated_cuda(wheel, contents, requires, needed)
        or _ptx_cuda(code)
    )
    if cuda == "none":
        return wheel
    facts = {
        "cuda": cuda,
        "embedded": _main_embedded(embedded, code),
        "uses_nvrtc": any("nvrtc" in name and ".so" in name for name in (*needed, *contents.names)),
        "pins": _pinned_framework(requires),
        "unreadable": None if code else _why_unreadable(wheel, cuda, needed, unread),
    }
    return wheel.model_copy(update=facts)


@reading()
def _declared(contents: Contents, wheel: Wheel) -> Wheel | None:
    """Read the GPUs that a framework says it was compiled for; None if the wheel does not say."""
    cuda = _declared_cuda(contents)
    if cuda == "none":
        return wheel
    listed = b""
    for framework in frameworks():
        library = framework.architectures_file
        if cuda and library and library in contents.names:
            with contents.open(library) as file:
                listed = _architecture_list(file)
    if not listed:
        return None
    sass = in_order(re.findall(r"sm_(\w+)", listed.decode()))
    ptx = in_order(re.findall(r"compute_(\w+)", listed.decode()))
    declared = GpuCode(sass=sass, ptx=dict.fromkeys(ptx, ""))
    return wheel.model_copy(update={"cuda": cuda, "declared": declared})


def _architecture_list(library: IO[bytes]) -> bytes:
    listed = tail = b""
    # A single architecture also occurs in other strings, so keep looking for a list.
    while b" " not in listed and (block := library.read(1 << 18)):
        listed = max([listed, *_DECLARED.findall(tail + block)], key=len)
        tail = block[-1024:]
    return listed


def _declared_cuda(contents: Contents) -> str | None:
    text = "".join(contents.text(framework.cuda_file) for framework in frameworks())
    stated = re.search(r"(?m)^cuda\b[^=\n]*= *['\"]?(None|\d+\.\d+)", text)
    return stated[1].lower() if stated else None


def _count_sets(library: str, containers: Counter[Container]) -> list[GpuCode]:
    """Count the containers that have each set of architectures, most common first."""
    counts: Counter[tuple[tuple[str, ...], tuple[tuple[str, str], ...], bool]] = Counter()
    for entries, count in containers.items():
        sass = in_order(entry.architecture for entry in entries if entry.kind == SASS)
        ptx = {entry.architecture: entry.version for entry in entries if entry.kind == PTX}
        others = any(entry.kind not in (SASS, PTX) for entry in entries)
        isas = tuple((arch, ptx[arch]) for arch in in_order(ptx))
        counts[sass, isas, others] += count
    return [
        GpuCode(library=library, containers=count, sass=sass, ptx=dict(isas), other_kinds=others)
        for (sass, isas, others), count in counts.most_common()
    ]


def _main_embedded(embedded: Counter[Container], code: list[GpuCode]) -> GpuCode | None:
    """Return the embedded kernels' most common set, if no registered set is more common."""
    for found in _count_sets("", embedded):
        # NVIDIA's libraries embed a container for each architecture, and pick among them.
        if len(found.sass) > 1 and all(found.containers >= other.containers for other in code):
            return found
    return None


def _pinned_framework(requires: str) -> str | None:
    for name, version in re.findall(r"(?m)^([\w-]+) *\(?== *([\w.+]+)\)? *(?:;|$)", requires):
        framework = framework_of(name)
        if framework and framework.symbols:
            return f"{name}=={version}"
    return None


def _stated_cuda(wheel: Wheel, contents: Contents, requires: str, needed: set[str]) -> str | None:
    """Find the CUDA version, trying precise sources first. Sonames from 11 on lack a minor."""
    label, sonames = f"{wheel.name} {wheel.version}", " ".join(sorted(needed))
    # PyPI allows no label such as +cu118 in a version, but the package's version.py may have it.
    own_version = contents.text(f"{wheel.name.replace('-', '_')}/version.py")
    for text, pattern in (
        (label, r"[-+.]cu(?:da)?(1\d|[89])(\d)(?![\dx])"),
        (own_version, r"__version__ = ['\"][\w.]+\+cu(1\d|9)(\d)\b"),
        (requires, r"(?:cuda.runtime|cuda.toolkit)[^=\n]*[=~]=\s*(\d+)\.(\d+)"),
        (sonames, r"libcudart[-\w]*\.so\.(10|[89])\.(\d)"),
        (sonames, r"libcudart[-\w]*\.so\.(\d+)"),
        (f"{label}\n{requires}", r"[-_]cu(?:da)?(1\d)x?\b"),
    ):
        if found := re.search(pattern, text):
            return ".".join(found.groups())
    return None


def _ptx_cuda(code: list[GpuCode]) -> str | None:
    """Infer the CUDA version from the PTX version, since each toolkit writes its own."""
    isas: list[str] = []
    for each in code:
        isas += each.ptx.values()
    return cuda_of_isa(max(isas, key=Version)) if isas else None


def _why_unreadable(
    wheel: Wheel, cuda: str | None, needed: set[str], unread: list[str]
) -> str | None:
    framework = framework_of(wheel.name)
    if wheel.name.startswith(_COMPILERS) or (framework and framework.source_only):
        return "it compiles its kernels at run time"
    if cuda or any(map(_CUDA_LIBRARY.match, needed)):
        return "it uses CUDA, and its kernels are in other packages or compiled at run time"
    return f"{unread[0]} may hold GPU code, in a form that is not read" if unread else None
