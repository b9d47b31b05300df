"""`outputs`: turning what an unedited case printed and saved into records. Nothing is unpickled.

NumPy is slow to import, so it waits until a cell has something to record.
"""

import csv
import gzip
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from repromatrix.backends.base import Launch, Runtime
from repromatrix.disk.files import file_digest
from repromatrix.model import STREAMS, Case, Gpu
from repromatrix.run.spec import pytest_position

_HALF_A_LOG = (32 << 20) - 100  # with the note between its halves, a log stays under 64 MiB
LARGEST_TEXT = 64 << 20
_LONGEST_LINE = 1 << 16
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
_NUMBER = re.compile(
    r"(?i)(?<![\w.])(?<!<version )(?<!<pid )(?!0x)\.?\d|[a-z_]0\.\d\d|\b(?:nan|inf)\b"
)
_STAMP = re.compile(r"20\d\d-?\d\d-?\d\d[-_T /]\d\d[-:]?\d\d[-:]?\d\d")
_ELIDED = re.compile(r"[\d.\]],? +\.\.\.,? +[-\d\[]|(?m:^ +\.\.\.,?$|^\[\d+ rows x \d+ columns\])")
_SAFETENSORS = {"BOOL": "?", "BF16": "<u2", "C64": "<c8"}
_QUOTED_NUMBER = re.compile(r'(?<!\\)"(-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d+)?)"')
_DECIMAL_COMMA = re.compile(r"(?m)(?<![^;\n\x22])(-?\d+),(?=\d+(?:[eE][-+]?\d+)?(?:[;\r\x22]|$))")
_UNREADABLE = (
    *(ValueError, KeyError, TypeError, EOFError),
    *(zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, csv.Error),
)
csv.field_size_limit(LARGEST_TEXT)

# A part's name within its file, its type, and its text or array.
Part = tuple[str, str, Any]


class Outputs:
    """Notes the files that are there before a cell runs, and afterwards collects the new ones."""

    def __init__(self, case: Case, launch: Launch, output: Path, portable: "Portable") -> None:
        self._case = case
        self._launch = launch
        self._output = output
        self._portable = portable
        # A suite checks its own numbers.
        self._is_default = case.outputs is None and pytest_position(case.command) is None
        named = case.outputs or ()
        self.streams = {name: Log() for name in STREAMS if self._is_default or name in named}
        self._before = {name: self._matches(name) for name in named if name not in STREAMS}
        self.doubts: list[str] = []  # about what comparing them cannot show

    def collect(self) -> str | None:
        """Append the outputs to the cell's records. Return what is missing, if anything is."""
        if self._is_default and (self._output / "records").exists():
            return None  # the script has said itself what its results are
        return self._collect_streams() or self._collect_files()

    def _collect_streams(self) -> str | None:
        for name, stream in self.streams.items():
            text = without_warnings(stream.text(), self._output)
            if not self._is_default and (stream.is_cut or not text.strip()):
                amount = "too much to compare" if stream.is_cut else "nothing"
                return f"exited 0, and printed {amount} to {name}"
            if not text:
                continue
            if stream.is_cut:
                self.doubts.append(f"the middle of {name} was left out, since it is so long")
            text = self._portable.stream(text, self._output)
            if self._is_default and not _NUMBER.search(text):
                continue
            self._record(name, ("", "numbers" if self._is_default else "printed", text))
            if _ELIDED.search(text):
                self.doubts.append(
                    f"{name} shortens an array with '...'; save it to compare it whole"
                )
            if self._case.is_pytest and not {"-s", "--capture=no"} & set(self._case.command):
                self.doubts.append(f"pytest keeps what tests print out of {name}, unless given -s")
        return None

    def _collect_files(self) -> str | None:
        written = []
        for pattern, before in self._before.items():
            found = self._matches(pattern)
            old = [path for path in found if before.get(path) == found[path]]
            if len(old) == len(found):
                stale = ", which is left over from before the cell ran" if found else ""
                return f"exited 0 without writing {pattern}{stale}"
            if old:
                self.doubts.append(f"{pattern} has files from before it ran, such as {old[0].name}")
            written += [path for path in found if before.get(path) != found[path]]
        for path in dict.fromkeys(written):
            name = _STAMP.sub("TIME", str(path.relative_to(self._launch.folder)))
            if not path.stat().st_size:
                self.doubts.append(f"{name} is empty")
            try:
                for part in read_output(path, self._portable.text):
                    self._record(name, part)
            except _UNREADABLE as error:
                return f"exited 0, but {name} cannot be read: {error}"
        return None

    def _record(self, root: str, part: Part) -> None:
        from repromatrix.store.series import append_record, append_text

        key, dtype, values = part
        append = append_text if isinstance(values, str) else append_record
        with (self._output / "records").open("ab") as file:
            append(file, f"{root}:{key}" if key else root, root, dtype, values)

    def _matches(self, pattern: str) -> dict[Path, object]:
        """Return the files of a pattern, each with what changes when it is written."""
        folder = self._launch.folder
        reachable = [Path(mount.path).resolve() for mount in self._launch.mounts]
        named = [folder / pattern] if (folder / pattern).exists() else folder.glob(pattern)
        states: dict[Path, object] = {}
        for match in sorted(named):
            for path in _files_in(match):
                if path.is_file() and self._cell_could_read(path.resolve(), reachable):
                    now = path.stat()
                    states[path] = now.st_ino, now.st_size, now.st_mtime_ns, now.st_ctime_ns
        return states

    def _cell_could_read(self, path: Path, reachable: list[Path]) -> bool:
        """A link that a container made must not lead us to a file that it could not read itself.

        The innermost mount decides, and a hidden path is a mount of nothing.
        """
        for place in (path, *path.parents):
            if place in reachable or str(place) in self._launch.hidden:
                return place in reachable
        return False


def _files_in(path: Path) -> Iterator[Path]:
    """Yield the path and all under it. A link to a folder is followed, but not one inside that."""
    yield path
    for found in sorted(path.rglob("*")):
        yield found
        if found.is_symlink():
            yield from sorted(found.rglob("*"))


class Log:
    """Collects what a cell prints, and past the limit keeps only its head and its tail."""

    def __init__(self) -> None:
        self._head = bytearray()
        self._tail = bytearray()
        self._size = 0  # of all that was written
        self._unfinished = {True: b"", False: b""}  # the last line of each stream

    def write(self, chunk: bytes, is_stdout: bool = True) -> None:
        """Whole lines only, or one stream's message could land inside a line of the other."""
        chunk = self._unfinished[is_stdout] + chunk
        end = len(chunk) if len(chunk) > _LONGEST_LINE else chunk.rfind(b"\n") + 1
        lines, self._unfinished[is_stdout] = chunk[:end], chunk[end:]
        room = _HALF_A_LOG - len(self._head)
        self._head += lines[:room]
        self._tail += lines[room:]
        del self._tail[:-_HALF_A_LOG]
        self._size += end

    @property
    def is_cut(self) -> bool:
        return self._size > 2 * _HALF_A_LOG

    def text(self) -> str:
        head, tail = bytes(self._head), bytes(self._tail)
        last = b"\n".join(filter(None, self._unfinished.values()))
        if self.is_cut:
            # Cut at line ends, so that no half of a secret is left to escape redaction.
            head = head[: head.rfind(b"\n", -_LONGEST_LINE) + 1 or None]
            tail = tail[tail.find(b"\n", 0, _LONGEST_LINE) + 1 :]
            dropped = self._size - len(head) - len(tail)
            head += f"\n[repromatrix left out {dropped:,} bytes here]\n".encode()
        return (head + tail + last).decode(errors="backslashreplace")


class Portable:
    """Marks the paths, versions and ids in a cell's text, which `compare/printed` then skips."""

    def __init__(self, launch: Launch, runtime: Runtime, gpus: Sequence[Gpu]) -> None:
        self._places = {str(launch.folder.parent): "<cell>"}
        if os.path.isabs(runtime.python) and runtime.python.count("/") > 3:
            self._places[str(Path(runtime.python).parents[1])] = "<environment>"
        for gpu in gpus:
            self._places[gpu.name] = "<gpu>"
        self._versions = {**runtime.installed.packages, "python": runtime.installed.python}

    def text(self, text: str) -> str:
        for place, mark in self._places.items():
            text = text.replace(place, mark)
        if not _MAY_HAVE_A_VERSION.search(text):  # which spares a long column of numbers
            return text
        versions = {version.partition("+")[0] for version in self._versions.values()}
        text = _VERSION.sub(
            lambda found: f"<version {found[0]}>" if found[1] in versions else found[0], text
        )
        return _SHORT_VERSION.sub(self._mark_short_version, text)

    def _mark_short_version(self, found: re.Match[str]) -> str:
        word, between, number = found.groups()
        package = word.lower().replace("_", "-")
        versions = [self._versions.get(package, "")]
        if "version" in package.split("-"):
            versions += self._versions.values()
        if any(f"{version}.".startswith(f"{number}.") for version in versions):
            return f"{word}{between}<version {number}>"
        return found[0]

    def stream(self, text: str, output: Path) -> str:
        text = _PYTHON_BUILD.sub("", self.text(text))
        if "NVIDIA-SMI" in text:  # many notebooks begin by printing its table
            text = _NVIDIA_SMI.sub("", text)
        pids = {path.name.removeprefix("stack-") for path in output.glob("stack-*")}
        if not any(pid in text for pid in pids):
            return text
        return _MAY_BE_A_PID.sub(
            lambda found: f"{found[1]}<pid {found[2]}>" if found[2] in pids else found[0], text
        )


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


def read_output(path: Path, portable: Callable[[str], str]) -> Iterator[Part]:
    """`portable` takes the cell's own paths and versions out of a text."""
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        yield from _numpy_parts(path)
    elif suffix == ".safetensors":
        yield from _safetensors_parts(path)
    elif (text := _text_of(path)) is None:
        yield "", "sha256", file_digest(path, _open)
    else:
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        if suffix == ".json" and not text.strip():
            raise ValueError("it is empty")
        columns = {"": [text]}
        if suffix in (".json", ".jsonl"):
            columns = _json_columns(text)
        elif suffix in (".csv", ".tsv"):
            columns = _table_columns(text)
        for key, lines in columns.items():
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


def _numpy_parts(path: Path) -> Iterator[Part]:
    import numpy as np

    from repromatrix.incell.values import parts

    try:
        for key, array in _numpy_arrays(path):
            for part in parts(key, array):
                values = np.frombuffer(part.data, part.layout).reshape(part.shape)
                yield part.name.lstrip("."), part.dtype, values
    except ValueError as error:
        if re.search("(?i)object|pickle", str(error)):
            raise ValueError("it holds pickled objects, which are never loaded") from None
        raise


def _numpy_arrays(path: Path) -> Iterator[tuple[str, Any]]:
    import numpy as np

    first = np.load(path, mmap_mode="r", allow_pickle=False)
    if not isinstance(first, np.memmap):
        with first as archive:
            if not archive.files:
                raise ValueError("it holds no array")
            for key in sorted(archive.files):
                yield key, archive[key]
        return
    yield "", first
    # Calling `np.save` again on an open file appends another array.
    with path.open("rb") as file:
        file.seek(first.offset + first.nbytes)
        number = 0
        while file.peek(1):
            number += 1
            yield str(number), np.load(file, allow_pickle=False)


def _safetensors_parts(path: Path) -> Iterator[Part]:
    """The safetensors library cannot give bfloat16 to NumPy."""
    import numpy as np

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
    columns: dict[str, list[str]] = {}

    def add(path: str, value: Any) -> None:
        if isinstance(value, dict) and value:
            for key, member in value.items():
                add(f"{path}.{key}".lstrip("."), member)
        elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
            for number, item in enumerate(value):
                keys = sorted(item) if isinstance(item, dict) else ""
                columns.setdefault(f"{path}[keys]", []).append(f"{number}: {keys}")
                add(path, item)
        else:
            spelled = json.dumps(value, ensure_ascii=False)
            columns.setdefault(path, []).append(_QUOTED_NUMBER.sub(r"\1", spelled))

    try:
        document = json.loads(text)
    except json.JSONDecodeError:
        document = [json.loads(line) for line in text.splitlines() if line.strip()]
    add("", document)
    return columns


def _table_columns(text: str) -> dict[str, list[str]]:
    first_line = text.partition("\n")[0]
    delimiter = max(",\t;", key=first_line.count)
    if delimiter == ";":
        text = _DECIMAL_COMMA.sub(r"\1.", text)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows = [row for row in reader if row != [""]]
    if not rows or not _is_header(rows[0]):
        return {"": list(map(", ".join, rows))}
    if any(row and len(row) != len(rows[0]) for row in rows):
        return {"": [text]}
    columns = {}
    for name, *values in zip(*filter(None, rows), strict=True):
        lines = [" ".join(value.split()) or '""' for value in values]
        # A column keeps its heading's line, so that line numbers are those of the file.
        columns[name.strip() or "index"] = ["", *lines]
    return columns


def _is_header(row: list[str]) -> bool:
    names = set(map(str.strip, row))
    has_word = any(name[:1].isalpha() for name in names)
    has_decimal = any(re.match(r"[+-]*\d.*\.", name) for name in names)
    return len(names) == len(row) and has_word and not has_decimal
