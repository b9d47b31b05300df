"""Scanning a wheel for its GPU code and its CUDA version."""

import contextlib
import re
import struct
import zipfile
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from repromatrix.hardware.drivers import cuda_of_isa
from repromatrix.model import GpuCode, Wheel
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.predict.builds import builds_by_cuda, in_order
from repromatrix.predict.contents import Contents, WheelContents, reading
from repromatrix.predict.elf import DamagedError, Elf

# Listing the GPU code in an ELF library, by reading only its headers.
#
# nvcc stores GPU code in containers (fatbins), with an entry for each architecture. The file is
# not trusted: every size is checked, and every loop is bounded.


PTX, SASS = 1, 2
MAX_HEADERS = 2_000_000  # the largest real libraries have some ten thousand

_MAGIC = 0xBA55ED50
_CONTAINER_START = re.compile(struct.pack("<IHH", _MAGIC, 1, 16))
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ16x")  # kind, header, payload, minor, major, arch, flags
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
# The start of PTX is legible even where it is compressed with LZ4.
_PTX_TARGET, _PTX_START = re.compile(rb"\.target sm_\d+([af]?)"), 256


class FatbinEntry(NamedTuple):
    """Describes one piece of GPU code: machine code (SASS) or PTX, for one architecture."""

    kind: int
    capability: int
    suffix: str
    version: str  # for PTX, its ISA


Container = tuple[FatbinEntry, ...]


def registered_containers(elf: Elf) -> Counter[Container]:
    """Count the containers that CUDA's runtime loads. Those in `__nv_relfatbin` are not loaded."""
    section = elf.section(".nv_fatbin")
    return Counter(
        _containers(elf, section.offset, section.offset + section.size) if section else ()
    )


def embedded_containers(elf: Elf) -> Counter[Container]:
    """Count the containers among its constants, which the library hands to the driver itself."""
    found: Counter[Container] = Counter()
    for position, _ in elf.find_constants(_CONTAINER_START):
        with contextlib.suppress(DamagedError):  # other data may begin with the same bytes
            size = _CONTAINER.unpack(elf.read(position, _CONTAINER.size))[2]
            found.update(list(_containers(elf, position, position + _CONTAINER.size + size)))
    return found


def _containers(elf: Elf, position: int, end: int) -> Iterator[Container]:
    budget = MAX_HEADERS
    while position + _CONTAINER.size <= end:
        magic, header_size, size = _CONTAINER.unpack(elf.read(position, _CONTAINER.size))
        budget -= 1
        if not magic & 0xFF:  # the linker pads between objects
            padding = elf.read(position, min(4096, end - position))
            position += len(padding) - len(padding.lstrip(b"\0"))
        else:
            position, stop = position + header_size, position + header_size + size
            if magic != _MAGIC or header_size < _CONTAINER.size or stop > end:
                raise DamagedError("a container of GPU code is malformed")
            entries = []
            while position < stop and budget > 0:
                entry, position = _entry(elf, position, stop)
                entries.append(entry)
                budget -= 1
            if entries:
                yield tuple(entries)
        if budget <= 0:
            raise DamagedError(f"it has over {MAX_HEADERS:,} pieces of GPU code")


def _entry(elf: Elf, position: int, stop: int) -> tuple[FatbinEntry, int]:
    """Read the entry at `position`. Also return where the next one starts."""
    kind, header, payload, minor, major, capability, flags = _ENTRY.unpack(
        elf.read(position, _ENTRY.size)
    )
    if header < _ENTRY.size or position + header + payload > stop:
        raise DamagedError("a piece of GPU code is larger than its container")
    suffix = next((letter for flag, letter in _SUFFIXES.items() if flags & flag), "")
    if kind == PTX and not suffix:  # XLA files its PTX for sm_90a under sm_90
        target = _PTX_TARGET.search(elf.read(position + header, min(payload, _PTX_START)))
        suffix = target[1].decode() if target else ""
    return FatbinEntry(kind, capability, suffix, f"{major}.{minor}"), position + header + payload


_LOOSE_CODE = re.compile(r"\.(cubin|fatbin|ptx|cu|ltoir|dll|pyd)$")
_CUDA_LIBRARY = re.compile(r"lib(cuda|cudart|cublas|cudnn|nvrtc|nccl|\w+_cuda)\b")
# In some releases the list follows another string's bytes, with no NUL between.
_DECLARED = re.compile(rb"(sm_\d{2,3}[af]?(?: (?:sm|compute)_\d{2,3}[af]?)*) ?\0")
_COMPILERS = ("jax", "numba", "triton")


def scan(file: IO[bytes], filename: str, *, trust_declared: bool = False) -> Wheel:
    """Read every library of the wheel, without unpacking it. Raises DamagedError."""
    with reading(), zipfile.ZipFile(file) as archive:
        return scan_contents(WheelContents(archive), named(filename), trust_declared=trust_declared)


@reading()
def scan_contents(contents: Contents, wheel: Wheel, *, trust_declared: bool = False) -> Wheel:
    """Fill in the GPU code and the CUDA version of a wheel that has only its name so far."""
    declared = read_declared(contents, wheel)
    if declared and trust_declared:
        return declared
    code: list[GpuCode] = []
    embedded: Counter[Container] = Counter()
    needed: set[str] = set()
    unread = list(filter(_LOOSE_CODE.search, contents.names))
    for name, elf in contents.libraries():
        if elf is None:
            unread.append(name)
            continue
        with reading(f"{name}: "):
            needed.update(elf.needed())
            if containers := registered_containers(elf):
                code += _sets(name, containers)
                embedded += embedded_containers(elf)
    wheel = (declared or wheel).model_copy(update={"code": tuple(code)})
    cuda = (
        _declared_cuda(contents)
        or next(reversed(builds_by_cuda(wheel)), None)
        or _stated_cuda(wheel, contents, needed)
        or _ptx_cuda(code)
    )
    if cuda == "none":
        return wheel
    libraries = (name for name in (*needed, *contents.names) if ".so" in name)
    facts = {
        "cuda": cuda,
        "embedded": _main_embedded(embedded, code),
        "uses_nvrtc": any("nvrtc" in name for name in libraries),
        "pins": _pinned_framework(contents),
        "unreadable": None if code else _unreadable(wheel, cuda, needed, unread),
    }
    return wheel.model_copy(update=facts)


def named(filename: str) -> Wheel:
    try:
        name, version, _, _ = parse_wheel_filename(filename)
    except InvalidWheelFilename:  # as a browser renames a second download
        return Wheel(file=filename, name=filename.partition("-")[0].lower(), version="")
    return Wheel(file=filename, name=name, version=str(version))


def _declared_cuda(contents: Contents) -> str | None:
    text = "".join(contents.text(f.cuda_file) for f in frameworks() if f.cuda_file)
    stated = re.search(r"^cuda\b[^=\n]*= *['\"]?(None|\d+\.\d+)", text, re.MULTILINE)
    return stated[1].lower() if stated else None


@reading()
def read_declared(contents: Contents, wheel: Wheel) -> Wheel | None:
    """Read the GPUs that a framework says it was compiled for; None if the wheel does not say."""
    cuda = _declared_cuda(contents)
    files = (framework.architectures_file for framework in frameworks())
    library = next((name for name in files if name and name in contents.names), None)
    if cuda == "none":
        return wheel
    if cuda is None or library is None:
        return None
    listed, tail = b"", b""
    with contents.open(library) as member:
        # A single architecture also occurs in other strings, so keep looking for a list.
        while b" " not in listed and (block := member.read(1 << 18)):
            listed = max([listed, *_DECLARED.findall(tail + block)], key=len)
            tail = block[-1024:]
    if not listed:
        return None
    words = [word.partition("_") for word in listed.decode().split()]
    declared = GpuCode(
        sass=in_order(arch for kind, _, arch in words if kind == "sm"),
        ptx=dict.fromkeys(in_order(arch for kind, _, arch in words if kind == "compute"), ""),
    )
    return wheel.model_copy(update={"cuda": cuda, "declared": declared})


def _sets(library: str, containers: dict[Container, int]) -> Iterator[GpuCode]:
    counts: Counter[tuple[tuple[str, ...], tuple[tuple[str, str], ...], bool]] = Counter()
    for entries, count in containers.items():
        sass = in_order(f"{e.capability}{e.suffix}" for e in entries if e.kind == SASS)
        ptx = {f"{e.capability}{e.suffix}": e.version for e in entries if e.kind == PTX}
        others = any(entry.kind not in (SASS, PTX) for entry in entries)
        counts[sass, tuple((arch, ptx[arch]) for arch in in_order(ptx)), others] += count
    for (sass, isas, others), count in counts.most_common():
        yield GpuCode(
            library=library, containers=count, sass=sass, ptx=dict(isas), other_kinds=others
        )


def _main_embedded(embedded: dict[Container, int], code: list[GpuCode]) -> GpuCode | None:
    """Return the embedded kernels' most common set, if no registered set is more common."""
    # NVIDIA's libraries embed a container for each architecture, and pick among them.
    sets = (found for found in _sets("", embedded) if len(found.sass) > 1)
    main = next(sets, None)
    return main if main and all(main.containers >= other.containers for other in code) else None


def _pinned_framework(contents: Contents) -> str | None:
    lines = (line for line in contents.requirements() if "extra" not in line)
    pins = filter(None, (re.match(r"([\w-]+) *\(?== *([\w.+]+)\)? *(;|$)", line) for line in lines))
    for name, version, _ in (pin.groups() for pin in pins):
        if (framework := framework_of(name)) and framework.symbols:
            return f"{name}=={version}"
    return None


def _stated_cuda(wheel: Wheel, contents: Contents, needed: set[str]) -> str | None:
    """Find the CUDA version, trying precise sources first. Sonames from 11 on lack a minor."""
    label, sonames = f"{wheel.name} {wheel.version}", " ".join(sorted(needed))
    requires = "\n".join(line for line in contents.requirements() if "extra" not in line)
    # The index takes no local versions, so a wheel there keeps its label to itself.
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
    newest = max((isa for each in code for isa in each.ptx.values()), key=Version, default=None)
    return newest and cuda_of_isa(newest)


def _unreadable(wheel: Wheel, cuda: str | None, needed: set[str], unread: list[str]) -> str | None:
    framework = framework_of(wheel.name)
    if wheel.name.startswith(_COMPILERS) or (framework and framework.source_only):
        return "it compiles its kernels at run time"
    if cuda or any(map(_CUDA_LIBRARY.match, needed)):
        return "it uses CUDA, and its kernels are in other packages or compiled at run time"
    return f"{unread[0]} may hold GPU code, in a form that is not read" if unread else None
