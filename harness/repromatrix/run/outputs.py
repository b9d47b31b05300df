"""`outputs`: turning what an unedited case printed and saved into records."""

import csv
import gzip
import io
import itertools
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from more_itertools import map_reduce

from repromatrix.backends.base import Launch, Runtime
from repromatrix.disk.files import file_digest
from repromatrix.incell.values import parts
from repromatrix.model import STREAMS, Case, Gpu
from repromatrix.run.log import Log
from repromatrix.run.spec import pytest_position
from repromatrix.store.records import Numbers

# Marking in a cell's text what only the worker knows to be no result: paths, versions and ids.


_VERSION = re.compile(r"(?<![\d.])(\d+\.\d+\.\d+(?:\.?[a-z]+\d+)?)(?:\+[\w.]+)?(?!\.?\d)")
# With only two parts, a version is told from a number by the word before it.
_SHORT_VERSION = re.compile(
    r"""(?<![\w-])([A-Za-z_][\w-]*)(['"]?[ :=]+['"v]?)(\d+\.\d+)(?!\.?\w)"""
)
_MAY_HAVE_A_VERSION = re.compile(r"\.\d+\.\d|[ :=]")
_PYTHON_BUILD = re.compile(
    r"(?<=\d>) (?:\|[^|\n]*\| )?\([^()\n]*\d\d:\d\d:\d\d\)\s{1,2}\[[^\]\n]*\]"
    r"|sys\.version_info\([^()\n]*\)"
)
_WARNING_HEADING = re.compile(r":\d+: \w+: .*")
_NVIDIA_SMI = re.compile(r"(?m)^.*\n\+-+\+\n\| NVIDIA-SMI .*\n(?:(?:[|+].*| *)\n)*")
# In a container, a process id is small. It must then be named, or follow a log's time.
_MAY_BE_A_PID = re.compile(
    r"""( (?i:pid|process(?:[ _]id)?)\W{1,3}
        | :\d\d:\d\d(?:[.,]\d+)?\W{1,4}(?:[A-Z]{4,8}\W{1,4})?
        | (?<![\w.,:-])(?=\d{3}) )
        ((?<![\d.,])\d{1,7})(?![\w.])""",
    re.VERBOSE,
)


class Portable:
    """Makes a cell's texts read the same wherever it ran. `table/printed/` knows the marks."""

    def __init__(self, launch: Launch, runtime: Runtime, gpus: Sequence[Gpu], output: Path) -> None:
        self._output = output
        self._places = {str(launch.folder.parent): "<cell>"}
        if os.path.isabs(runtime.python) and runtime.python.count("/") > 3:
            self._places[str(Path(runtime.python).parents[1])] = "<environment>"
        for gpu in gpus:
            self._places[gpu.name] = "<gpu>"
        self._versions = {**runtime.installed.packages, "python": runtime.installed.python}

    def text(self, text: str) -> str:
        for place, mark in self._places.items():
            text = text.replace(place, mark)
        if not _MAY_HAVE_A_VERSION.search(text):  # as a long column of numbers has not
            return text
        versions = {version.partition("+")[0] for version in self._versions.values()}
        text = _VERSION.sub(
            lambda found: f"<version {found[0]}>" if found[1] in versions else found[0], text
        )
        return _SHORT_VERSION.sub(self._mark_short_version, text)

    def stream(self, text: str) -> str:
        pids = {path.name.removeprefix("stack-") for path in self._output.glob("stack-*")}
        text = _PYTHON_BUILD.sub("", self.text(text))
        if "NVIDIA-SMI" in text:  # with which notebooks like to begin
            text = _NVIDIA_SMI.sub("", text)
        if not any(pid in text for pid in pids):
            return text
        return _MAY_BE_A_PID.sub(lambda n: f"{n[1]}<pid {n[2]}>" if n[2] in pids else n[0], text)

    def _mark_short_version(self, found: re.Match[str]) -> str:
        word = found[1].lower().replace("_", "-")
        owners = (
            self._versions.values()
            if "version" in word.split("-")
            else [self._versions.get(word, "")]
        )
        if any(f"{version}.".startswith(f"{found[3]}.") for version in owners):
            return f"{found[1]}{found[2]}<version {found[3]}>"
        return found[0]


def without_warnings(text: str, output: Path) -> str:
    """Take out each Python warning that the cell showed."""
    kept = output / "warnings"
    if not kept.is_file():
        return text
    # There may be thousands, so each is looked up by what follows its file's name.
    by_heading: dict[str, list[tuple[int, str]]] = {}
    for warning in set(kept.read_bytes().decode(errors="backslashreplace").split("\0")):
        if heading := _WARNING_HEADING.search(warning):
            by_heading.setdefault(heading[0], []).append((heading.start(), warning))
    pieces, done = [], 0
    for heading in _WARNING_HEADING.finditer(text):
        for before, warning in by_heading.get(heading[0], ()):
            start = heading.start() - before
            if start >= done and text.startswith(warning, start):
                pieces.append(text[done:start])
                done = start + len(warning)
    return "".join([*pieces, text[done:]])


_NUMBER = re.compile(
    r"(?i)(?<![\w.])(?<!<version )(?<!<pid )(?!0x)\.?\d|[a-z_]0\.\d\d|\b(?:nan|inf)\b"
)
_STAMP = re.compile(r"20\d\d-?\d\d-?\d\d[-_T /]\d\d[-:]?\d\d[-:]?\d\d")
_ELIDED = re.compile(r"[\d.\]],? +\.\.\.,? +[-\d\[]|(?m:^ +\.\.\.,?$|^\[\d+ rows x \d+ columns\])")


class Outputs:
    """Notes the files that are there before a cell runs, and afterwards collects the new ones."""

    def __init__(self, case: Case, launch: Launch, runtime: Runtime, gpus: Sequence[Gpu]) -> None:
        self._case, self._launch, self._runtime, self._gpus = case, launch, runtime, gpus
        named = case.outputs or ()
        self._patterns = [pattern for pattern in named if pattern not in STREAMS]
        self._before = {path: _state(path) for p in self._patterns for path in self._matches(p)}
        # A suite checks its own numbers.
        self._is_default = case.outputs is None and pytest_position(case.command) is None
        self.streams = {name: Log() for name in STREAMS if self._is_default or name in named}
        self.doubts: list[str] = []  # about what comparing them cannot show

    def write(self, chunk: bytes, is_stdout: bool) -> None:
        if stream := self.streams.get("stdout" if is_stdout else "stderr"):
            stream.write(chunk)

    def collect(self, output: Path) -> str | None:
        """Append the outputs to the cell's records. Return what is missing, if anything is."""
        portable = Portable(self._launch, self._runtime, self._gpus, output)
        if self._is_default:
            self._collect_numbers(output, portable)
            return None
        return self._collect_streams(output, portable) or self._collect_files(output, portable)

    def _collect_numbers(self, output: Path, portable: Portable) -> None:
        if (output / "records").exists():  # the script has said itself what its results are
            return
        for name, stream in self.streams.items():
            text = portable.stream(without_warnings(stream.text(), output))
            if stream.is_cut:
                self.doubts.append(f"the middle of {name} was left out, since it is so long")
            if _NUMBER.search(text):
                self._keep_stream(output, name, "numbers", text)

    def _collect_streams(self, output: Path, portable: Portable) -> str | None:
        for name, stream in self.streams.items():
            text = without_warnings(stream.text(), output)
            if stream.is_cut or not text.strip():
                amount = "too much to compare" if stream.is_cut else "nothing"
                return f"exited 0, and printed {amount} to {name}"
            self._keep_stream(output, name, "printed", portable.stream(text))
            if self._case.is_pytest and not {"-s", "--capture=no"} & set(self._case.command):
                self.doubts.append(f"pytest keeps what tests print out of {name}, unless given -s")
        return None

    def _keep_stream(self, output: Path, name: str, dtype: str, text: str) -> None:
        from repromatrix.store.records import append_text  # NumPy is slow to import

        with (output / "records").open("ab") as file:
            append_text(file, name, name, dtype, text)
        if _ELIDED.search(text):
            self.doubts.append(f"{name} shortens an array with '...'; save it to compare it whole")

    def _collect_files(self, output: Path, portable: Portable) -> str | None:
        files: dict[Path, None] = {}
        for pattern in self._patterns:
            found = list(self._matches(pattern))
            new = {path: None for path in found if self._before.get(path) != _state(path)}
            if not new:
                stale = ", which is left over from before the cell ran" if found else ""
                return f"exited 0 without writing {pattern}{stale}"
            if old := [path.name for path in found if path not in new]:
                self.doubts.append(f"{pattern} has files from before it ran, such as {old[0]}")
            files |= new
        for path in files:
            if problem := self._keep_file(output, path, portable):
                return problem
        return None

    def _keep_file(self, output: Path, path: Path, portable: Portable) -> str | None:
        # These import NumPy, which is slow.
        from repromatrix.store.records import append_record, append_text

        root = _STAMP.sub("TIME", str(path.relative_to(self._launch.folder)))
        if not path.stat().st_size:
            self.doubts.append(f"{root} is empty")
        with (output / "records").open("ab") as file:
            try:
                for key, dtype, values in read_output(path, portable.text):
                    name = f"{root}:{key}" if key else root
                    if isinstance(values, str):
                        append_text(file, name, root, dtype, values)
                    else:
                        append_record(file, name, root, dtype, values)
            except UNREADABLE as error:
                return f"exited 0, but {root} cannot be read: {error}"
        return None

    def _matches(self, pattern: str) -> Iterator[Path]:
        """A link that a container made must not lead us to a file that the cell could not read."""
        folder = self._launch.folder
        reachable = [Path(mount.path).resolve() for mount in self._launch.mounts]
        named = [folder / pattern] if (folder / pattern).exists() else folder.glob(pattern)
        for match in sorted(named):
            for path in _files_in(match):
                if path.is_file() and self._could_read(path.resolve(), reachable):
                    yield path

    def _could_read(self, path: Path, reachable: list[Path]) -> bool:
        """The innermost mount decides, and a hidden path is a mount of nothing."""
        for place in (path, *path.parents):
            if place in reachable or str(place) in self._launch.hidden:
                return place in reachable
        return False


def _files_in(path: Path) -> Iterator[Path]:
    """Yield the path and all under it. A link to a folder is followed, but not one inside that."""
    for found in [path, *sorted(path.rglob("*"))]:
        yield found
        if found != path and found.is_symlink():
            yield from sorted(found.rglob("*"))


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns


# Reading a saved file as arrays and texts. Nothing is ever unpickled.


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
