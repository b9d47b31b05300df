"""What to do when a cell fails over a link: to the user's data, or out of the matrix folder."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from repromatrix.backends.base import Backend
from repromatrix.errors import HarnessError
from repromatrix.run.outcome import Outcome
from repromatrix.run.snapshot import FileSnapshot
from repromatrix.util.text import list_some
from repromatrix.util.units import format_size

_MOST_NAMED = 3  # an error names one path, so each of them costs a try
_PATH = re.compile(r"""['"]([^'"\0]+)['"]|([^\s'":\0]+)""")
_REFUSED = re.compile(r"(?i)read-?only (file|database)|not write?able")
# Libraries that drop the system's reason say one of these, but so do many other failures.
_PERHAPS_REFUSED = re.compile(
    r"(?i)cannot be opened|permission denied|(cannot|can't|unable to|could not|failed to) "
    r"(open|write|create|save)"
)


def was_refused(outcome: Outcome, files: FileSnapshot) -> bool:
    said = _said(outcome) if outcome.failure else ""
    # A stand-in is read-only by its modes, and not by its mount.
    return bool(_REFUSED.search(said) or (files.stand_in and "Permission denied" in said))


def may_have_been_refused(outcome: Outcome) -> bool:
    said = _said(outcome) if outcome.failure else ""
    return bool(_REFUSED.search(said) or _PERHAPS_REFUSED.search(said))


def copies_for_next_try(
    outcome: Outcome, files: FileSnapshot, linked: list[str], copied: list[str]
) -> list[str] | None:
    """Add the paths that the error names. If that cannot help, copy all that is linked."""
    if copied == linked or not may_have_been_refused(outcome):
        return None
    links, named = set(linked), set(copied)
    roots = "|".join(re.escape(str(root)) for root in (files.folder, files.stand_in) if root)
    for line in _said(outcome).splitlines():
        if _REFUSED.search(line) or _PERHAPS_REFUSED.search(line):
            for quoted, bare in _PATH.findall(line):
                name = os.path.normpath(re.sub(rf"^({roots}|/.*?/work)/", "", quoted or bare))
                if _can_be_copied_alone(name, links, files.folder):
                    named.add(name)
    outermost = [name for name in sorted(named) if named.isdisjoint(map(str, Path(name).parents))]
    is_progress = outermost != copied and len(copied) < _MOST_NAMED
    return outermost if is_progress and set(outermost) != links else linked


def _can_be_copied_alone(name: str, links: set[str], folder: Path) -> bool:
    """In a folder that has links of its own, one of them could still lead to the original."""
    for parent in Path(name).parents:
        if str(parent) in links and os.path.isdir((folder / name).parent):
            return not any(path.is_symlink() for path in (folder / parent).rglob("*"))
    return name in links


def _said(outcome: Outcome) -> str:
    return "\n".join([outcome.seen.log, *(test.evidence or "" for test in outcome.tests)])


def require_room_to_copy(files: FileSnapshot, linked: list[str], scratch: Path) -> None:
    if (size := files.size_of(linked)) > shutil.disk_usage(scratch).free / 2:
        raise HarnessError(
            f"The case seems to write to {list_some(linked)}, and a private copy of "
            f"{format_size(size)} does not fit. Name it in 'mounts', with :rw."
        )


def times_under(folder: Path, names: Iterable[str]) -> list[int]:
    """List when each file and folder was last written, so that even a passing write shows."""
    roots = [folder / name for name in names if os.path.lexists(folder / name)]
    return sorted(path.lstat().st_mtime_ns for root in roots for path in (root, *root.rglob("*")))


def require_usable_links(files: FileSnapshot, backend: Backend, outcome: Outcome) -> None:
    """Raise a HarnessError if the case failed on a link that we could not give it in full."""
    if backend.sees_host:
        names, sign, why = files.upward_links(), "Read-only file", "a cell may not change"
    else:
        names = [*files.outside_links(), *files.upward_links()]
        sign, why = "No such file", "a container cannot see"
    if not (names and outcome.failure):
        return
    lines = "\n".join(line for line in _said(outcome).splitlines() if sign in line)
    for name in names:
        if re.search(rf"(?<![\w.-]){re.escape(name)}(?![\w.-])", lines):
            mount = files.layout.symlinks[name] + (":rw" if backend.sees_host else "")
            raise HarnessError(
                f"{name} is a link out of the matrix folder, which {why}. "
                f"Add {mount} to the case's 'mounts'."
            )
