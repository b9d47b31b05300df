"""Reading a saved file as arrays and texts. Nothing is ever unpickled."""

import csv
import gzip
import io
import itertools
import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import map_reduce

from repromatrix.files import file_digest
from repromatrix.incell.values import parts
from repromatrix.store.series import Numbers

# A part's name within its file, its type, and its values.
Piece = tuple[str, str, Numbers | str]
_DAMAGED = (EOFError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, csv.Error)
UNREADABLE = (ValueError, KeyError, TypeError, *_DAMAGED)
LARGEST_TEXT = 64 << 20
_SAFETENSORS = {"BOOL": "?", "BF16": "<u2", "C64": "<c8"}
_QUOTED_NUMBER = re.compile(r'(?<!\\)"(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)"')
_DECIMAL_COMMA = re.compile(r"(?m)(?<![^;\n\x22])(-?\d+),(?=\d+(?:[eE][-+]?\d+)?(?:[;\r\x22]|$))")
csv.field_size_limit(LARGEST_TEXT)


def read_output(path: Path, portable: Callable[[str], str]) -> Iterator[Piece]:
    """`portable` takes the cell's own paths and versions out of a text."""
    suffix = path.suffix.lower()
    if suffix == ".npy":
        yield from _npy(path)
    elif suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            if not archive.files:
                raise ValueError("it holds no array")
            for key in sorted(archive.files):
                yield from _numpy(key, partial(archive.get, key))
    elif suffix == ".safetensors":
        yield from _safetensors(path)
    elif (text := _text_of(path)) is None:
        yield "", "sha256", file_digest(path, _open)
    else:
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".json" and not text.strip():
            raise ValueError("it is empty")
        columns = _COLUMNS[suffix](text) if suffix in _COLUMNS else {}
        for key, lines in (columns or {"": [text]}).items():
            yield key, "printed", portable("\n".join(lines))


def _open(path: Path, mode: str) -> Any:
    """A gzip file holds the time at which it was written, so only its content is compared."""
    return gzip.open(path, mode) if path.suffix.lower() == ".gz" else path.open(mode)


def _text_of(path: Path) -> str | None:
    """Return None for a file that is binary, or too large to compare as text."""
    with _open(path, "rb") as file:
        data: bytes = file.read(LARGEST_TEXT + 1)
    if len(data) > LARGEST_TEXT:
        return None
    text = data.decode(json.detect_encoding(data), errors="backslashreplace")
    return None if "\0" in text or data.startswith(b"\x80") else text  # which starts a pickle


def _npy(path: Path) -> Iterator[Piece]:
    """Calling `np.save` again on an open file appends another array."""
    mapped = partial(np.load, path, mmap_mode="r", allow_pickle=False)
    yield from _numpy("", mapped)
    first = mapped()
    with path.open("rb") as file:
        file.seek(first.offset + first.nbytes)
        for number in itertools.takewhile(lambda _: file.peek(1), itertools.count(1)):
            yield from _numpy(str(number), partial(np.load, file, allow_pickle=False))


def _numpy(key: str, load: Callable[[], Any]) -> Iterator[Piece]:
    try:
        array = load()
    except ValueError as error:
        if "object" in str(error).lower() or "pickle" in str(error).lower():
            raise ValueError("it holds pickled objects, which are never loaded") from None
        raise
    for part in parts(key, array):
        values = np.frombuffer(part.data, part.layout).reshape(part.shape)
        yield part.name.lstrip("."), part.dtype, values


def _safetensors(path: Path) -> Iterator[Piece]:
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    header = json.loads(data[8:start].tobytes())
    for key in sorted(header.keys() - {"__metadata__"}):
        kind, (first, last) = header[key]["dtype"], header[key]["data_offsets"]
        layout = "u1" if kind.startswith("F8") else _SAFETENSORS.get(kind)  # float8 by its bits
        layout = layout or f"<{kind[0].lower()}{int(kind[1:]) // 8}"
        values = data[start + first : start + last].view(layout).reshape(header[key]["shape"])
        if kind == "BF16":  # the upper half of a float32
            yield key, "bfloat16", (values.astype("<u4") << 16).view("<f4")
        else:
            yield key, values.dtype.name, values


def _json_columns(text: str) -> dict[str, list[str]]:
    """Group the values by their path of keys, so that a list of like objects makes columns."""

    def leaves(path: str, value: Any) -> Iterator[tuple[str, str]]:
        if isinstance(value, dict) and value:
            for key, member in value.items():
                yield from leaves(f"{path}.{key}".lstrip("."), member)
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            for number, item in enumerate(value):
                yield f"{path}[keys]", f"{number}: {sorted(item) if isinstance(item, dict) else ''}"
                yield from leaves(path, item)
        else:
            yield path, _QUOTED_NUMBER.sub(r"\1", json.dumps(value, ensure_ascii=False))

    try:
        document = json.loads(text)
    except json.JSONDecodeError:
        document = [json.loads(line) for line in text.splitlines() if line.strip()]
    return map_reduce(leaves("", document), lambda leaf: leaf[0], lambda leaf: leaf[1])


def _table_columns(text: str) -> dict[str, list[str]]:
    first = text.partition("\n")[0]
    delimiter = max(",\t;", key=first.count)
    if delimiter == ";":
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    rows = list(
        csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    )
    rows = [row for row in rows if row != [""]]
    names = [name.strip() for name in rows[0]] if rows else []
    has_header = len(set(names)) == len(names) and any(n[:1].isalpha() for n in names)
    if not has_header or any(_is_number(name) and "." in name for name in names):
        return {"": [", ".join(row) for row in rows]}
    if any(len(row) != len(names) for row in rows if row):
        return {"": [text]}
    # A column keeps its heading's line, so that line numbers are those of the file.
    columns = {}
    for name, *values in zip(*filter(None, rows), strict=True):
        columns[name.strip() or "index"] = ["", *(" ".join(v.split()) or '""' for v in values)]
    return columns


def _is_number(text: str) -> bool:
    return text.strip().lstrip("+-")[:1].isdigit()


_COLUMNS: dict[str, Callable[[str], dict[str, list[str]]]] = {
    ".json": _json_columns,
    ".jsonl": _json_columns,
    ".csv": _table_columns,
    ".tsv": _table_columns,
}
