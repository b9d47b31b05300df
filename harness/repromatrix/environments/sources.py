"""Packages that come from a path or a git URL. They have no hash, so their contents stand in."""

import os
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from repromatrix.disk.files import (
    PROJECT_FILES,
    digest,
    file_digest,
    is_bundle,
    is_job_log,
    is_yaml,
    own_output_files,
)
from repromatrix.matrix.values import is_git
from repromatrix.model import FrozenModel
from repromatrix.util.credentials import identity_of
from repromatrix.util.verbose import run_command

# Projects that take their version from git, and what a copy of one needs to get the same.


_TOOLS = re.compile(
    rb"setuptools[-_]scm|use_scm_version|[-_]vcs\b|vcs[-_]|version(?:ingit|eer)|[-_]versioning"
    rb"|source *= *.scm|\bpbr\b|\bgit\W+(?:describe|rev-parse)"
)


@dataclass(frozen=True)
class GitCheckout:
    """Describes the git work tree that a project lies in."""

    top: Path
    own_folder: Path  # holds HEAD and the index
    common_folder: Path  # holds objects and tags; another folder only for a linked work tree

    def revision(self) -> str:
        """Changes when the version may: with a commit, a tag or a branch."""
        described = _git(self.top, "describe", "--tags", "--always", "--long")
        return described + _git(self.top, "rev-parse", "--abbrev-ref", "HEAD")

    def history(self) -> list[Path]:
        """List what git needs to describe a commit. Its settings may hold a token."""
        names = ("objects", "refs", "packed-refs", "shallow")
        return [path for path in (self.common_folder / name for name in names) if path.exists()]

    def attach(self, copy: Path) -> None:
        """Make `copy` a work tree of the same history, with an index of its own.

        The copy lacks some files. Git is told to overlook all that the user has not changed, or
        every version would be marked as dirty.
        """
        (copy / ".git").mkdir()
        (copy / ".git" / "commondir").write_text(f"{self.common_folder}\n", "utf-8")
        for pattern in ("HEAD", "index", "sharedindex.*"):
            for file in self.own_folder.glob(pattern):
                shutil.copy2(file, copy / ".git")
        tracked = _git(self.top, "ls-files", "-z").split("\0")
        changed = _git(self.top, "ls-files", "-z", "--modified").split("\0")
        unchanged = "".join(f"{name}\0" for name in set(tracked) - set(changed))
        _git(copy, "update-index", "--assume-unchanged", "-z", "--stdin", given=unchanged)


def versioning_checkout(project: Path) -> GitCheckout | None:
    """Return the project's work tree, if its build asks git for the version."""
    files = (project / name for name in PROJECT_FILES)
    asks_git = any(_TOOLS.search(file.read_bytes()) for file in files if file.is_file())
    if not (asks_git and shutil.which("git")):
        return None
    said = _git(project, "rev-parse", "--show-toplevel", "--git-dir", "--git-common-dir")
    folders = [(project / line).resolve() for line in said.splitlines()]
    return GitCheckout(*folders) if folders else None


def _git(folder: Path, *arguments: str, given: str = "") -> str:
    """Return nothing if git fails, as it does outside a repository. The build then says why."""
    command = ["git", "-C", str(folder), *arguments]
    done = run_command(command, input=given, errors="surrogateescape")
    return "" if done.returncode else done.stdout


_METADATA = (*PROJECT_FILES, "*requirements*.txt", "requirements/*")
_DEBRIS = re.compile(r"\.(git|hg|nox|noxw|tox|env|\w+_cache)|__pycache__|.*\.egg-info")


class SourcePackage(FrozenModel):
    """Describes a package that is installed from a path or a git URL."""

    location: str  # a git+ URL, or a path from the matrix folder
    name: str | None = None
    extras: tuple[str, ...] = ()
    snapshot: Path | None = Field(
        default=None, exclude=True
    )  # a copy, which stands in for the path

    @property
    def is_git(self) -> bool:
        return is_git(self.location)

    @property
    def key(self) -> str:
        return digest(identity_of(self.location))

    def path(self, folder: Path) -> Path:
        return self.snapshot or (folder / os.path.expanduser(self.location)).resolve()

    def is_project(self, folder: Path) -> bool:
        """Whether it is a folder of the user's, and not a git URL or a single file."""
        return not self.is_git and self.path(folder).is_dir()

    def repository(self) -> str:
        """The git URL without its revision and fragment."""
        scheme, host, path = re.split(
            r"(?<=://)([^/]*)", self.location.partition("#")[0], maxsplit=1
        )
        return scheme + host + path.partition("@")[0]

    def requirement(self, folder: Path, scratch: Path, commit: str | None = None) -> str:
        """The line that installs it. A folder is built from a copy, which leaves the user's
        folder clean and gives uv nothing stale to reuse."""
        if self.is_git:
            fragment = "".join(self.location.partition("#")[1:])
            url = f"{self.repository()}@{commit}{fragment}" if commit else self.location
        elif (path := self.path(folder)).is_dir():
            url = self.copy_into(scratch, folder).as_uri()
        else:
            url = path.as_uri()
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        return f"{self.name}{extras} @ {url}" if self.name else url + extras

    def metadata_digest(self, folder: Path) -> str:
        """Changes when the package's requirements may have, which calls for a new resolution."""
        if not self.is_project(folder):
            return self.contents_digest(folder)
        path = self.path(folder)
        files = sorted(file for pattern in _METADATA for file in path.glob(pattern))
        return digest([file_digest(file) for file in files if file.is_file()])

    def contents_digest(self, folder: Path) -> str:
        if self.is_git:
            return self.key
        if not (path := self.path(folder)).is_dir():
            return file_digest(path)
        files, checkout = self.file_digests(folder), versioning_checkout(path)
        return digest([files, checkout.revision()] if checkout else files)

    def file_digests(self, folder: Path) -> dict[str, str]:
        if not (path := self.path(folder)).is_dir():
            return {"": file_digest(path)}
        return {str(file): file_digest(path / file) for file in _files(path)}

    def copy_into(self, scratch: Path, folder: Path) -> Path:
        original = self.path(folder)
        copy = scratch / self.key / original.name
        if original.is_dir():
            return _copy(original, copy.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(original, copy))


def _files(root: Path) -> Iterator[Path]:
    """A project's own files, without what building it or running a matrix in it leaves there."""
    output = own_output_files()
    for parent, folders, names in os.walk(root, followlinks=True):
        here = Path(parent)
        folders[:] = [name for name in folders if not _is_product(here / name, here == root)]
        locks = {f"{Path(name).stem}.lock" for name in names if is_yaml(Path(name))}
        for name in names:
            is_ours = name in locks or here / name in output or _is_matrix(here / name, root)
            is_ours = (
                is_ours or is_bundle(here / name) or (here == root and is_job_log(root / name))
            )
            if (here / name).is_file() and not (is_ours or _DEBRIS.fullmatch(name)):
                yield (here / name).relative_to(root)


def _is_matrix(file: Path, root: Path) -> bool:
    """Editing the matrix that installs a project must not build the project again."""
    if file.parent != root or not is_yaml(file) or not file.is_file():
        return False
    return set(re.findall(rb"(?m)^(stacks|cases):", file.read_bytes())) == {b"stacks", b"cases"}


def _is_product(folder: Path, at_top: bool) -> bool:
    return bool(
        _DEBRIS.fullmatch(folder.name)
        or (at_top and folder.name in ("build", "dist"))
        or (folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve()))
        or any((folder / sign).exists() for sign in ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"))
        or any(next(folder.glob(runs), None) for runs in ("runs/*/plans", "runs/bisect"))
    )


def _copy(project: Path, parent: Path) -> Path:
    """Copy a project into `parent`, at the same place in its repository if its version needs it."""
    checkout = versioning_checkout(project)
    top = checkout.top if checkout else project
    destination = parent / top.name / project.resolve().relative_to(top.resolve())
    if not destination.exists():
        destination.mkdir(parents=True)
        for file in _files(project):
            (destination / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(project / file, destination / file)
        if checkout:
            checkout.attach(parent / top.name)
        elif (project / ".git").exists():  # a build may ask git in a way that we do not know
            (destination / ".git").symlink_to(project / ".git")
    return destination
