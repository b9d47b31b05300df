"""The files that cells see: a snapshot of the matrix folder, laid out anew for each cell."""

import contextlib
import hashlib
import math
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from stat import S_ISDIR, S_ISREG

from repromatrix.disk.files import digest, file_digest, is_bundle, is_job_log
from repromatrix.disk.project_files import TOOL_FOLDERS, VERSION_CONTROL, is_private, is_tool_folder
from repromatrix.errors import HarnessError

# Small things are copied, so that a case can overwrite them. Anything larger is linked.
COPY_BYTES = 8 << 20
COPY_FILES = 500
# Code has room of its own, and more of it, since people edit it during a run.
_CODE_ROOM = 4
_CODE = (".py", ".ipynb", ".sh", ".toml", ".cfg", ".ini", ".yaml", ".yml", ".lock")

_NEVER_READ = (*TOOL_FOLDERS, *VERSION_CONTROL)
_LOGS = (".log", ".out", ".err")
_FILES_SAMPLED, _BLOCK = 64, 1 << 16


@dataclass
class Layout:
    """Lists what to put in a private folder. Paths are relative to the matrix folder."""

    folders: list[str] = field(default_factory=list)
    copies: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)  # to the original, which a container mounts
    symlinks: dict[str, str] = field(default_factory=dict)  # the user's own
    size: int = 0
    copied_size: int = 0
    hides_something: bool = False

    @classmethod
    def joined(cls, parts: Iterable["Layout"]) -> "Layout":
        whole = cls()
        for part in parts:
            whole.folders += part.folders
            whole.copies += part.copies
            whole.links += part.links
            whole.symlinks |= part.symlinks
            whole.size += part.size
            whole.copied_size += part.copied_size
            whole.hides_something |= part.hides_something
        return whole

    def as_links(self, name: str) -> "Layout":
        """Lay out the file or folder `name` with no copy."""
        if self.hides_something:  # which a link to the whole folder would show
            return replace(self, copies=[], links=self.links + self.copies, copied_size=0)
        return Layout(links=[name], size=self.size)


def survey(root: Path, leave_out: Collection[Path]) -> Layout:
    return _within_limits(_entries(root, leave_out, ""))


def _entries(root: Path, leave_out: Collection[Path], relative: str) -> dict[str, Layout]:
    """Lay out each entry of a folder by itself."""
    try:
        entries = list(os.scandir(root / relative))
    except OSError:
        return {}
    parts = {}
    for entry in entries:
        name, path = os.path.join(relative, entry.name), Path(entry.path)
        is_ours = not relative and (is_job_log(path) or is_bundle(path))
        if is_private(path) or path in leave_out or is_ours:
            parts[name] = Layout(hides_something=True)
        elif entry.is_symlink():
            target = path.resolve()
            inside = target.is_relative_to(root)
            spelled = os.path.relpath(target, path.parent) if inside else str(target)
            parts[name] = Layout(symlinks={name: spelled})
        elif entry.is_dir() and not is_tool_folder(path):
            parts[name] = _folder(name, _entries(root, leave_out, name))
        elif entry.is_file() and os.access(path, os.R_OK):
            size = entry.stat().st_size
            file = Layout(copies=[name], size=size, copied_size=size)
            parts[name] = file.as_links(name) if size > COPY_BYTES else file
    return parts


def _folder(name: str, parts: dict[str, Layout]) -> Layout:
    whole = Layout.joined(parts.values())
    is_large = whole.size > COPY_BYTES or len(whole.copies) > COPY_FILES
    if is_large and not whole.hides_something:
        return whole.as_links(name)
    return Layout.joined([Layout(folders=[name]), _within_limits(parts)])


def _within_limits(parts: dict[str, Layout]) -> Layout:
    """Copy a folder's smallest entries and link the rest, since small files add up."""
    code, data = {}, {}
    for name, part in parts.items():
        if any(copy.lower().endswith(_CODE) for copy in part.copies):
            code[name] = part
        else:
            data[name] = part
    return Layout.joined([*_fitted(code, _CODE_ROOM), *_fitted(data, 1)])


def _fitted(parts: dict[str, Layout], room: int) -> Iterator[Layout]:
    size = files = 0
    for name in sorted(parts, key=lambda name: (len(parts[name].copies), parts[name].size, name)):
        part = parts[name]
        fits = size + part.copied_size <= room * COPY_BYTES
        if fits and files + len(part.copies) <= room * COPY_FILES:
            size, files = size + part.copied_size, files + len(part.copies)
            yield part
        else:
            yield part.as_links(name)


@dataclass(frozen=True)
class FileSnapshot:
    """Holds the matrix folder as it was when a command started, which is what its cells see.

    A few small files are held in memory. The rest stay in place, and are known by size and time.
    """

    folder: Path
    layout: Layout
    contents: dict[str, tuple[bytes, int]]  # each small file's bytes and mode
    hashes: dict[str, str]  # by name; the same on every host with this checkout
    digest: str  # likewise, for the whole folder
    ignored: frozenset[str]  # paths that change without changing any cell
    in_place: dict[str, str]  # a stamp for each path that cells read where it is
    version: str  # a hash of all of the above, as the first host saw it
    # A log that `tee` or a batch system has just opened may grow while cells run.
    logs_since: float = field(default_factory=lambda: time.time() - 60)
    stand_in: Path | None = None  # a copy of the folder, to which links lead in its place

    @classmethod
    def take(cls, folder: Path, hidden: set[Path], unhashed: set[Path]) -> "FileSnapshot":
        layout, contents = survey(folder, hidden), {}
        for name in layout.copies:
            with contextlib.suppress(FileNotFoundError):  # an editor's temporary file
                contents[name] = (folder / name).read_bytes(), (folder / name).stat().st_mode
        shas = {
            name: (hashlib.sha256(data).hexdigest(), bool(mode & 0o100))
            for name, (data, mode) in contents.items()
            if folder / name not in unhashed
        }
        whole = digest([shas, sorted(layout.links), sorted(layout.symlinks)])
        hashes = {name: sha[:12] for name, (sha, _) in shas.items()}
        ignored = frozenset(map(str, hidden | unhashed))
        snapshot = cls(folder, layout, contents, hashes, whole, ignored, {}, whole)
        linked = [
            name for name in snapshot.linked(with_outside=True) if f"{folder}/{name}" not in ignored
        ]
        hashes |= {name: _sample(f"{folder}/{name}", ignored) for name in linked}
        return snapshot.watching(linked)

    def watching(self, names: Collection[str]) -> "FileSnapshot":
        """Add paths that cells read in place, so that a change to one can be noticed."""
        stamps = self.in_place | {name: self._stamp(name) for name in names}
        with_logs = stamp((os.path.join(self.folder, name) for name in names), self.ignored)
        return replace(self, in_place=stamps, version=digest([self.version, with_logs]))

    def _stamp(self, name: str) -> str:
        return stamp([os.path.join(self.folder, name)], self.ignored, self.logs_since)

    def moved_to(self, folder: Path) -> "FileSnapshot":
        return replace(replace(self, folder=folder).watching(self.in_place), version=self.version)

    def linked(self, with_outside: bool) -> list[str]:
        """List the user's own files and folders that a cell gets as links, and could as copies."""
        return [*self.layout.links, *(self.outside_links() if with_outside else ())]

    def outside_links(self) -> list[str]:
        """List the user's symbolic links that lead to data outside the folder."""
        return [name for name, path in self._leaving() if not self.folder.is_relative_to(path)]

    def upward_links(self) -> list[str]:
        """List those that lead to a folder above this one, which is too much to copy or watch."""
        return [name for name, path in self._leaving() if self.folder.is_relative_to(path)]

    def _leaving(self) -> Iterator[tuple[str, Path]]:
        for name, target in self.layout.symlinks.items():
            leaves = (path := Path(target)).is_absolute() and (path.is_file() or path.is_dir())
            if leaves and not any(map(path.is_relative_to, self.ignored)):  # a mount is shared
                yield name, path

    def require_unchanged(self) -> None:
        for name, before in self.in_place.items():
            if self._stamp(name) != before:
                raise HarnessError(
                    f"{name} changed during the run, so cells may not all have seen the same "
                    "files. Use --resume. If it is meant to change, name it in 'mounts'."
                )

    def size_of(self, names: Iterable[str]) -> int:
        return sum(stat.st_size for _, stat in walk((self.folder / n for n in names), self.ignored))

    def populate(
        self, destination: Path, mounted: Collection[Path], copied: Collection[str] = ()
    ) -> None:
        """Lay the files out in a cell's private folder.

        The links in `copied` become copies too, and so do its paths inside a linked folder.
        """
        destination.mkdir()
        for name in self.layout.folders:
            (destination / name).mkdir()
        for name, (data, mode) in self.contents.items():
            (destination / name).write_bytes(data)
            (destination / name).chmod(mode)
        links = self.layout.symlinks.copy()
        for name in self.linked(with_outside=bool(self.stand_in)):
            links[name] = f"{self.stand_in or self.folder}/{name}"
        for name, target in links.items():
            os.symlink(target, f"{destination}/{name}")
        for name in copied:
            self._copy(name, destination)
        for path in mounted:
            inside = path != self.folder and path.is_relative_to(self.folder)
            if inside and not os.path.lexists(place := destination / path.relative_to(self.folder)):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(path)

    def _copy(self, name: str, destination: Path) -> None:
        """A name that does not exist yet gets only a folder in which the case can create it."""
        original, place = self.folder / name, destination / name
        make_private(place.parent, destination)
        place.unlink(missing_ok=True)
        if original.is_dir():
            self._copy_folder(name, destination)
        elif original.exists():
            shutil.copy2(original, place)

    def _copy_folder(self, name: str, destination: Path) -> None:
        """Its own links are pointed at the private files, so that none leads back to the user's."""
        original, copy = (self.folder / name).resolve(), destination / name
        shutil.copytree(original, copy, symlinks=True)
        for link in [path for path in copy.rglob("*") if path.is_symlink()]:
            target = Path(os.path.realpath(original / link.relative_to(copy)))
            for theirs, ours in ((original, copy), (self.folder, destination)):
                if target.is_relative_to(theirs):
                    target = ours / target.relative_to(theirs)
                    break
            link.unlink()
            link.symlink_to(target)


def make_private(folder: Path, work: Path) -> None:
    """A large folder is a link to the user's own. Replace it with a folder of links."""
    place = work
    for name in folder.relative_to(work).parts:
        place /= name
        entries = []
        if place.is_symlink():
            entries = list(place.resolve().glob("*"))
            place.unlink()
        place.mkdir(exist_ok=True)
        for entry in entries:
            (place / entry.name).symlink_to(entry)


def walk(
    paths: Iterable[str | Path], ignored: Collection[str]
) -> Iterator[tuple[str, os.stat_result]]:
    """Yield every file under `paths`, through links."""
    seen, pending = set(), [str(path) for path in paths]
    while pending:
        with contextlib.suppress(OSError):
            found = os.stat(path := pending.pop())
            if not S_ISDIR(found.st_mode):
                yield path, found
            elif (found.st_dev, found.st_ino) not in seen:
                seen.add((found.st_dev, found.st_ino))
                names = (name for name in sorted(os.listdir(path)) if name not in _NEVER_READ)
                pending += [inner for name in names if (inner := f"{path}/{name}") not in ignored]


def stamp(
    paths: Iterable[str | Path], ignored: Collection[str] = (), logs_since: float = math.inf
) -> str:
    """Hash the sizes and times of all files under `paths`, for what is too large to read."""
    return digest(
        [
            (path, found.st_size, found.st_mtime_ns, found.st_ino)
            for path, found in walk(paths, ignored)
            if found.st_mtime < logs_since or not path.endswith(_LOGS)
        ]
    )


def _sample(root: str, ignored: Collection[str]) -> str:
    """Hash what is too large to read whole, alike on every host.

    That is every file's size, all of the code, and three blocks each of the largest files.
    """
    sizes = {
        path: found.st_size
        for path, found in walk([root], ignored)
        if S_ISREG(found.st_mode) and (path == root or not path.endswith(_LOGS))
    }
    if sizes.get(root, math.inf) <= 3 * _BLOCK:  # like a copy, which it may be on another host
        with contextlib.suppress(OSError):
            return file_digest(Path(root))[:12]
    read = {path: file_digest(Path(path)) for path in sizes if path.lower().endswith(".py")}
    for path in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_FILES_SAMPLED]:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            starts = (0, sizes[path] // 2, max(sizes[path] - _BLOCK, 0))
            blocks = b"".join(os.pread(file.fileno(), _BLOCK, start) for start in starts)
            read.setdefault(path, hashlib.sha256(blocks).hexdigest())
    return digest([(p.removeprefix(root), size, read.get(p)) for p, size in sizes.items()], 12)
