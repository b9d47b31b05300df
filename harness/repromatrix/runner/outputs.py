"""`outputs`: turning what an unedited case printed and saved into records."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from repromatrix.backends.base import Launch, Runtime
from repromatrix.runner.log import Log

STDOUT = "stdout"
_VERSION = re.compile(r"(?<![\d.])(\d+\.\d+\.\d+(?:\.?[a-z]+\d+)?)(?:\+[\w.]+)?(?!\.?\d)")
# With only two parts, a version is told from a number by the word before it.
_SHORT_VERSION = re.compile(r"""([A-Za-z][\w-]*)(['"]?[ :=]+['"v]?)(\d+\.\d+)(?!\.?\w)""")
_STAMP = re.compile(r"20\d\d-?\d\d-?\d\d[-_T /]\d\d[-:]?\d\d[-:]?\d\d")
_ELIDED = re.compile(r"[\d.\]],? +\.\.\.,? +[-\d\[]|(?m:^ +\.\.\.,?$|^\[\d+ rows x \d+ columns\])")


class Outputs:
    """Notes the files that are there before a cell runs, and afterwards collects the new ones."""

    def __init__(self, patterns: tuple[str, ...], launch: Launch, runtime: Runtime) -> None:
        self._patterns, self._launch, self._runtime = patterns, launch, runtime
        self._before = {path: _state(path) for p in patterns for path in self._matches(p)}
        self.stdout = Log() if STDOUT in patterns else None
        self.doubts: list[str] = []  # about what comparing them cannot show

    def collect(self, records: Path) -> str | None:
        """Append the outputs to the cell's records. Return what is missing, if anything is."""
        # These import NumPy, which is slow.
        from repromatrix.runner.output_formats import UNREADABLE, printed, read_output
        from repromatrix.store.series import append_record

        files: dict[Path, None] = {}
        for pattern in self._patterns:
            found = list(self._matches(pattern))
            new = {path: None for path in found if self._before.get(path) != _state(path)}
            if pattern != STDOUT and not new:
                stale = ", which is left over from before the cell ran" if found else ""
                return f"exited 0 without writing {pattern}{stale}"
            if old := [path.name for path in found if path not in new]:
                self.doubts.append(f"{pattern} has files from before it ran, such as {old[0]}")
            files |= new
        with records.open("ab") as file:
            if self.stdout:
                if self.stdout.is_cut or not (text := self.stdout.text()).strip():
                    amount = "too much to compare" if self.stdout.is_cut else "nothing"
                    return f"exited 0, and printed {amount} to stdout"
                text = self._portable(text)
                append_record(file, STDOUT, STDOUT, "printed", printed(text))
                self._check_stdout(text)
            for path in files:
                root = _STAMP.sub("TIME", str(path.relative_to(self._launch.folder)))
                if not path.stat().st_size:
                    self.doubts.append(f"{root} is empty")
                try:
                    for key, dtype, values in read_output(path, self._portable):
                        append_record(file, f"{root}:{key}" if key else root, root, dtype, values)
                except UNREADABLE as error:
                    return f"exited 0, but {root} cannot be read: {error}"
        return None

    def _check_stdout(self, text: str) -> None:
        from repromatrix.table.noise import without_noise  # whose patterns are slow to compile

        if len(text) < 1 << 16 and not without_noise(text, Counter()):
            self.doubts.append("stdout has nothing but what is ignored, such as timings")
        if _ELIDED.search(text):
            self.doubts.append("stdout shortens an array with '...'; save it to compare it whole")

    def _matches(self, pattern: str) -> Iterator[Path]:
        """A link that a container made must not lead us to a file that the cell could not read."""
        folder = self._launch.folder
        reachable = [Path(mount.path).resolve() for mount in self._launch.mounts]
        named = [folder / pattern] if (folder / pattern).exists() else folder.glob(pattern)
        for match in sorted(named) if pattern != STDOUT else ():
            for path in _files_in(match):
                if path.is_file() and self._could_read(path.resolve(), reachable):
                    yield path

    def _could_read(self, path: Path, reachable: list[Path]) -> bool:
        """The innermost mount decides, and a hidden path is a mount of nothing."""
        for place in (path, *path.parents):
            if place in reachable or str(place) in self._launch.hidden:
                return place in reachable
        return False

    def _portable(self, text: str) -> str:
        """Mark what only the worker knows to differ between cells, for `table/noise.py`."""
        installed = self._runtime.installed
        text = text.replace(str(self._launch.folder.parent), "<cell>")
        if os.path.isabs(self._runtime.python) and self._runtime.python.count("/") > 3:
            text = text.replace(str(Path(self._runtime.python).parents[1]), "<environment>")
        versions = {v.partition("+")[0] for v in (installed.python, *installed.packages.values())}
        text = _VERSION.sub(
            lambda found: f"<version {found[0]}>" if found[1] in versions else found[0], text
        )
        short = {**installed.packages, "python": installed.python.rpartition(".")[0]}

        def mark(found: re.Match[str]) -> str:
            word = found[1].lower().replace("_", "-")
            is_own = found[3] in (short.values() if "version" in word else [short.get(word)])
            return f"{found[1]}{found[2]}<version {found[3]}>" if is_own else found[0]

        text = _SHORT_VERSION.sub(mark, text)
        # A whole timestamp is known by its form. A bare date is taken for data, unless it is today.
        return re.sub(time.strftime("%Y-%m-%d") + r"(?![T_ ]\d\d[:-]\d)", "<today>", text)


def _files_in(path: Path) -> Iterator[Path]:
    """Yield the path and all under it. A link to a folder is followed, but not one inside that."""
    for found in [path, *sorted(path.rglob("*"))]:
        yield found
        if found != path and found.is_symlink():
            yield from sorted(found.rglob("*"))


def _state(path: Path) -> tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
