"""A package's files, in a wheel or installed, behind one way of reading them."""

import bisect
import contextlib
import lzma
import re
import struct
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from repromatrix.predict.elf import ELF_MAGIC, DamagedError, Elf, RandomAccess, open_elf

_MAX_UNPACKED = 32 << 30
_BLOCK = 1 << 18
_MAX_CHECKPOINTS = 400  # each holds the inflater's window and its unread input
_MAY_BE_ELF = re.compile(r"\.so(\.[\d.]+)?$|(^|/)[^./]+$")
# What zipfile and its decompressors raise on corrupt data.
_DAMAGE = (
    DamagedError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    OverflowError,
    RuntimeError,
    ValueError,
)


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

    def __init__(self, archive: zipfile.ZipFile) -> None:
        if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED:
            raise DamagedError(f"it unpacks to more than the limit of {_MAX_UNPACKED >> 30} GiB")
        self._archive, self.names = archive, archive.NameToInfo

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)

    def _random_access(self, name: str, opened: IO[bytes]) -> RandomAccess:
        member = self._archive.getinfo(name)
        if member.compress_type == zipfile.ZIP_DEFLATED and self._archive.fp:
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

    def __init__(self, archive: IO[bytes], member: zipfile.ZipInfo) -> None:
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
