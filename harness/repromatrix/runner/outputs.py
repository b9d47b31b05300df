"""`outputs`: turning what an unedited case printed and saved into records."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from repromatrix.backends.base import Launch, Runtime
from repromatrix.model import STREAMS, Case, Gpu
from repromatrix.runner.command import pytest_position
from repromatrix.runner.log import Log
from repromatrix.runner.portable import Portable, without_warnings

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
        from repromatrix.store.series import append_text  # NumPy is slow to import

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
        from repromatrix.runner.output_formats import UNREADABLE, read_output
        from repromatrix.store.series import append_record, append_text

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
