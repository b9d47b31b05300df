"""Reading an ELF library's symbols, needed libraries and GPU code, without loading it.

nvcc stores GPU code in containers (fatbins), with an entry for each architecture. Only their
headers are read. The file is not trusted: every size is checked, and every loop is bounded.
"""

import contextlib
import re
import struct
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple, Protocol

ELF_MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<40xQ10xHHH")  # the section table: offset, row size, rows, row of names
_SECTION = struct.Struct("<II16xQQI20x")  # name, type, offset, size, link
_SYMBOL = struct.Struct("<IBxH16x")  # name, binding and type, section
_DYNAMIC, _NO_BITS, _DYNAMIC_SYMBOLS = 6, 8, 11
_NEEDED, _WEAK = 1, 2
_MAX_TABLE = 128 << 20  # TensorFlow's symbols have 80 MB of names
_BLOCK, _LONGEST_MATCH = 1 << 20, 256

PTX, SASS = 1, 2
_MAX_HEADERS = 2_000_000  # the largest real libraries have some ten thousand
_FATBIN_MAGIC = 0xBA55ED50
_CONTAINER_START = re.compile(struct.pack("<IHH", _FATBIN_MAGIC, 1, 16))
_CONTAINER = struct.Struct("<I2xHQ")  # magic, header size, size of the entries
_ENTRY = struct.Struct("<H2xIQ8xHHI8xQ16x")  # kind, header, payload, minor, major, arch, flags
_SUFFIX_A, _SUFFIX_F = 0x100000, 0x200000  # flags, as for sm_90a and sm_100f
# The start of PTX is legible even where it is compressed with LZ4.
_PTX_TARGET, _PTX_START = re.compile(rb"\.target sm_\d+([af]?)"), 256


class DamagedError(Exception):
    """A library or a wheel is malformed."""


class RandomAccess(Protocol):
    size: int

    def read_at(self, offset: int, length: int) -> bytes: ...


class Section(NamedTuple):
    name: int  # an offset into the section of names
    type: int
    offset: int
    size: int
    link: int


class FatbinEntry(NamedTuple):
    """One piece of GPU code: machine code (SASS) or PTX, for one architecture."""

    kind: int
    capability: int
    suffix: str
    version: str  # for PTX, its ISA

    @property
    def architecture(self) -> str:
        return f"{self.capability}{self.suffix}"


Container = tuple[FatbinEntry, ...]


def open_elf(file: RandomAccess) -> "Elf | None":
    """Return None if the file is not 64-bit little-endian ELF, or has no section table."""
    header = file.read_at(0, _HEADER.size)
    if not header.startswith(ELF_MAGIC + b"\x02\x01"):
        return None
    if len(header) < _HEADER.size:
        raise DamagedError("its header ends early")
    return Elf(file) if _HEADER.unpack(header)[0] else None


class Elf:
    """Reads a 64-bit little-endian ELF file. Get one from `open_elf`."""

    def __init__(self, file: RandomAccess) -> None:
        self._file = file
        table, row_size, count, names_index = self._unpack(_HEADER, 0)
        if row_size != _SECTION.size:
            raise DamagedError("its section table has entries of the wrong size")
        # With too many sections for the header, the first section holds the real figures.
        first = Section(*self._unpack(_SECTION, table))
        rows = self._read(table, (count or first.size) * row_size)
        self._sections = [Section(*row) for row in _SECTION.iter_unpack(rows)]
        names = self._linked(first.link if names_index == 0xFFFF else names_index)
        self._names = self._read(names.offset, names.size)

    def find_constants(self, pattern: re.Pattern[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield the offset and the bytes of each short match in the read-only data."""
        start, end = self._span(".rodata")
        for offset in range(start, end, _BLOCK):
            block = self._read(offset, min(_BLOCK + _LONGEST_MATCH, end - offset))
            for found in pattern.finditer(block):
                if found.start() < _BLOCK:
                    yield offset + found.start(), found[0]

    def needed(self) -> Iterator[str]:
        """Yield the libraries that the loader must find for it."""
        if dynamic := self._of_type(_DYNAMIC):
            strings = self._linked(dynamic.link)
            tags = self._read(dynamic.offset, min(dynamic.size // 16, 4096) * 16)
            for tag, at in sorted(struct.iter_unpack("<qQ", tags)):  # seeking back is slow
                if tag == _NEEDED and at < strings.size:
                    name = self._read(strings.offset + at, min(256, strings.size - at))
                    yield name.partition(b"\0")[0].decode(errors="replace")

    def symbols(self, pattern: re.Pattern[bytes]) -> tuple[set[str], set[str]]:
        """Return the matching symbols that it defines, and those that it cannot load without."""
        defined, required = set(), set()
        if table := self._of_type(_DYNAMIC_SYMBOLS):
            rows = self._read(table.offset, table.size - table.size % _SYMBOL.size)
            strings = self._linked(table.link)
            names = self._read(strings.offset, strings.size)
            for at, info, section in _SYMBOL.iter_unpack(rows):
                if not pattern.match(names, at):
                    continue
                name = names[at : names.find(b"\0", at)].decode(errors="replace")
                if section:
                    defined.add(name)
                elif info >> 4 != _WEAK:
                    required.add(name)
        return defined, required

    def registered_containers(self) -> Counter[Container]:
        """Count the containers that CUDA's runtime loads, unlike those in `__nv_relfatbin`."""
        return Counter(self._containers(*self._span(".nv_fatbin")))

    def embedded_containers(self) -> Counter[Container]:
        """Count the containers among its constants, which it hands to the driver itself."""
        found: Counter[Container] = Counter()
        for position, _ in self.find_constants(_CONTAINER_START):
            with contextlib.suppress(DamagedError):  # other data may begin with the same bytes
                _, header_size, size = self._unpack(_CONTAINER, position)
                found.update(list(self._containers(position, position + header_size + size)))
        return found

    def _containers(self, position: int, end: int) -> Iterator[Container]:
        budget = _MAX_HEADERS
        while position + _CONTAINER.size <= end:
            magic, header_size, size = self._unpack(_CONTAINER, position)
            budget -= 1
            if not magic & 0xFF:  # the linker pads between objects
                padding = self._read(position, min(4096, end - position))
                position += len(padding) - len(padding.lstrip(b"\0"))
            else:
                position += header_size
                stop = position + size
                if magic != _FATBIN_MAGIC or header_size < _CONTAINER.size or stop > end:
                    raise DamagedError("a container of GPU code is malformed")
                entries = []
                while position < stop and budget > 0:
                    entry, position = self._entry(position, stop)
                    entries.append(entry)
                    budget -= 1
                if entries:
                    yield tuple(entries)
            if budget <= 0:
                raise DamagedError(f"it has over {_MAX_HEADERS:,} pieces of GPU code")

    def _entry(self, position: int, stop: int) -> tuple[FatbinEntry, int]:
        """Read the entry at `position`. Also return where the next one starts."""
        kind, header, payload, minor, major, capability, flags = self._unpack(_ENTRY, position)
        end = position + header + payload
        if header < _ENTRY.size or end > stop:
            raise DamagedError("a piece of GPU code is larger than its container")
        suffix = ""
        if flags & _SUFFIX_A:
            suffix = "a"
        elif flags & _SUFFIX_F:
            suffix = "f"
        elif kind == PTX:  # XLA files its PTX for sm_90a under sm_90
            target = _PTX_TARGET.search(self._read(position + header, min(payload, _PTX_START)))
            suffix = target[1].decode() if target else ""
        return FatbinEntry(kind, capability, suffix, f"{major}.{minor}"), end

    def _read(self, offset: int, length: int) -> bytes:
        if length <= _MAX_TABLE and offset + length <= self._file.size:
            data = self._file.read_at(offset, length)
            if len(data) == length:
                return data
        raise DamagedError("a header points past its end")

    def _unpack(self, layout: struct.Struct, offset: int) -> tuple[int, ...]:
        return layout.unpack(self._read(offset, layout.size))

    def _span(self, name: str) -> tuple[int, int]:
        """Return where a section starts and ends. One that the file lacks is empty."""
        wanted = f"{name}\0".encode()
        for section in self._sections:
            if self._names.startswith(wanted, section.name) and section.type != _NO_BITS:
                return section.offset, section.offset + section.size
        return 0, 0

    def _of_type(self, kind: int) -> Section | None:
        return next((section for section in self._sections if section.type == kind), None)

    def _linked(self, index: int) -> Section:
        if index >= len(self._sections):
            raise DamagedError("a header names a section that it lacks")
        return self._sections[index]
