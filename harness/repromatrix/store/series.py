"""The probe's record files: for each value, a line of JSON and then the array's bytes.

A series is the steps under one name. It is read from the mapped file a batch at a time.
"""

import json
import math
import mmap
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

PIECE = 1 << 20  # the most values that are read at once
_RESIDENT = 1 << 25  # bytes of a file that may be paged in before they are given back
_LONGEST_HEADER = 1 << 16
Numbers = NDArray[Any]


@dataclass(frozen=True)
class Header:
    """Describes a recorded value. The steps of a series mostly share one."""

    name: str
    root: str  # the name of the value or the file that it is a part of
    rank: int
    writer: str  # the process and the thread
    dtype: str
    layout: "np.dtype[Any]"
    shape: tuple[int, ...]
    must_be_finite: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def matches(self, pattern: str) -> bool:
        """Whether a name or a glob in the matrix file stands for this record."""
        if pattern in (self.name, self.root):
            return True
        return fnmatchcase(self.name, pattern) or fnmatchcase(self.root, pattern)

    @property
    def nbytes(self) -> int:
        return self.size * self.layout.itemsize

    @property
    def is_text(self) -> bool:
        """`str` is what the probe was given, and `sha256` stands for a file of unknown format."""
        return self.is_printed or self.dtype in ("str", "sha256")

    @property
    def is_printed(self) -> bool:
        """Whether it is an output's text, in which numbers are compared as numbers."""
        return self.dtype == "printed" or self.is_numbers_only

    @property
    def is_numbers_only(self) -> bool:
        """Whether it is a stream that no `outputs` names, whose words are not compared."""
        return self.dtype == "numbers"

    @property
    def label(self) -> str:
        return f"{self.name} (rank {self.rank})" if self.rank else self.name


@dataclass(frozen=True)
class Series:
    """Locates the steps that one rank recorded under one name, without reading their values."""

    data: mmap.mmap
    headers: list[Header]
    kinds: Numbers  # for each step, the index of its header
    offsets: Numbers  # for each step, where its values start in the file

    def __len__(self) -> int:
        return len(self.offsets)

    def header(self, step: int = 0) -> Header:
        return self.headers[int(self.kinds[step])]

    def batches(self, steps: Numbers) -> Iterator[Numbers]:
        """Split steps of one shape into groups that are small enough to be read together."""
        rows = max(PIECE // max(self.header(steps[0]).size, 1), 1)
        for start in range(0, len(steps), rows):
            yield steps[start : start + rows]

    def pieces(self, steps: Numbers) -> Iterator[Numbers]:
        """Yield a batch's values, with a row for each step. A large step comes in several parts."""
        header, raw = self.header(steps[0]), np.frombuffer(self.data, np.uint8)
        width = header.layout.itemsize
        for start in range(0, header.size, PIECE):
            windows = sliding_window_view(raw, min(PIECE, header.size - start) * width)
            values = windows[self.offsets[steps] + start * width].view(header.layout)
            _release_pages(self.data)
            yield values

    def text(self, step: int) -> str:
        start = int(self.offsets[step])
        return self.data[start : start + self.header(step).size].decode(errors="replace")

    def first_not_finite(self) -> tuple[int, str] | None:
        """Find the first step with a NaN or an infinity that it may not have, and say which."""
        found = []
        for header, steps in self.by_header():
            if not header.must_be_finite or header.layout.kind not in "fc":
                continue
            for values in self.pieces(steps):
                is_finite = np.isfinite(values).all(axis=1)
                if not is_finite.all():
                    row = is_finite.argmin()
                    found.append((steps[row], "NaN" if np.isnan(values[row]).any() else "infinite"))
        return min(found, default=None)

    def by_header(self) -> Iterator[tuple[Header, Numbers]]:
        """Yield every step once, in batches that share a header."""
        for steps in group_positions(self.kinds):
            for batch in self.batches(steps):
                yield self.header(steps[0]), batch


def group_positions(keys: Numbers) -> list[Numbers]:
    """Return, for each distinct key, the positions that have it."""
    order = np.argsort(keys, kind="stable")
    return np.split(order, np.flatnonzero(np.diff(keys[order])) + 1) if len(keys) else []


def index_series(path: Path) -> tuple[dict[str, Series], bool]:
    """Return a file's series by label, and whether it ends where a record does."""
    with path.open("rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    found: dict[str, tuple[list[Header], array[int], array[int]]] = {}
    # A long series repeats one line, so each distinct line is parsed once.
    known: dict[bytes, tuple[int, int, array[int], array[int]]] = {}
    position, released, end = 0, 0, len(data)
    while position < end:
        start = data.find(b"\n", position, position + _LONGEST_HEADER) + 1
        line = data[position:start]
        if line not in known:
            if (header := _parse(line)) is None or start + header.nbytes > end:
                break
            headers, kinds, offsets = found.setdefault(header.label, ([], array("q"), array("q")))
            known[line] = len(headers), header.nbytes, kinds, offsets
            headers.append(header)
        kind, length, kinds, offsets = known[line]
        if start + length > end:
            break
        kinds.append(kind)
        offsets.append(start)
        position = start + length
        if position > released + _RESIDENT:
            _release_pages(data)
            released = position
    series = {}
    for label, (headers, kinds, offsets) in found.items():
        series[label] = Series(data, headers, np.asarray(kinds), np.asarray(offsets))
    return series, position == end


def append_record(file: IO[bytes], name: str, root: str, dtype: str, values: Numbers) -> None:
    """Write a value as the probe would, with NaN and infinity allowed."""
    fields = {"name": name, "root": root, "dtype": dtype, "layout": values.dtype.str}
    sizes = {"shape": values.shape, "finite": False, "bytes": values.nbytes}
    file.write(json.dumps(fields | sizes).encode() + b"\n")
    file.write(values.ravel().view(np.uint8).data)


def append_text(file: IO[bytes], name: str, root: str, dtype: str, text: str) -> None:
    data = text.encode(errors="backslashreplace")
    append_record(file, name, root, dtype, np.frombuffer(data, np.uint8))


def redact_records(path: Path, redact: Callable[[str], str]) -> None:
    """Rewrite a file with each name and each text passed through `redact`."""
    redacted = path.with_suffix(".redacted")
    with path.open("rb") as old, redacted.open("wb") as new:
        while header := _parse(line := old.readline(_LONGEST_HEADER)):
            fields = json.loads(line) | {"name": redact(header.name), "root": redact(header.root)}
            length, text = header.nbytes, b""
            if header.is_text:
                text, length = redact(old.read(length).decode(errors="replace")).encode(), 0
                fields |= {"shape": [len(text)], "bytes": len(text)}
            new.write(json.dumps(fields).encode() + b"\n" + text)
            for start in range(0, length, _RESIDENT):
                new.write(old.read(min(_RESIDENT, length - start)))
    redacted.replace(path)


def _parse(line: bytes) -> Header | None:
    try:
        fields = json.loads(line)
        header = Header(
            name=str(fields["name"]),
            root=str(fields.get("root", fields["name"])),
            rank=int(fields.get("rank", 0)),
            writer=str(fields.get("writer")),
            dtype=str(fields["dtype"]),
            layout=np.dtype(fields["layout"]),
            shape=tuple(map(int, fields["shape"])),
            must_be_finite=bool(fields["finite"]),
        )
        valid = header.layout.kind in "biufc" and min(header.shape, default=0) >= 0
        return header if valid and header.nbytes == fields["bytes"] else None
    except (ValueError, KeyError, TypeError, OverflowError, SyntaxError):
        return None


def _release_pages(data: mmap.mmap) -> None:
    """Otherwise all of a large file would come to count as our memory."""
    if len(data) > _RESIDENT and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)
