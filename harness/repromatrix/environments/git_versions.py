"""Projects that take their version from git, and what a copy of one needs to get the same."""

import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from repromatrix.files import PROJECT_FILES
from repromatrix.verbose import run_command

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
