"""The Protocol that every backend follows, and the values that cross it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import IO, Protocol

from repromatrix.errors import HarnessError
from repromatrix.model import FrozenModel, Mount, Variant
from repromatrix.packages.frameworks import frameworks

Write = Callable[[bytes, bool], None]  # takes output, and whether it is standard output


class InstalledPython(FrozenModel):
    """What a Python says about itself and its packages."""

    python: str
    packages: dict[str, str]
    cuda: str | None  # as a framework's own files state it
    modules: tuple[str, ...] = ()  # the top-level names that its packages provide
    paths: tuple[str, ...] = ()  # the folders that it imports them from
    glibc: str | None = None
    has_compiler: bool = False
    compat_driver: str | None = None  # the version of a driver library that lies beside it


@dataclass(frozen=True)
class Runtime:
    """A Python that a backend has made ready to run cells."""

    python: str
    installed: InstalledPython
    variables: Mapping[str, str]
    image: str | None = None  # its name, as people know it
    image_id: str | None = None
    folders: Sequence[str] = ()  # where it lies on this host, if cells can reach it there
    is_read_only: bool = True  # false if nothing but the backend keeps cells from changing it


@dataclass(frozen=True)
class Launch:
    """One command for a backend to start, and what that command may reach."""

    command: Sequence[str]
    folder: Path
    variables: Mapping[str, str]
    owner: str  # marks all that it starts, so that all of that can be ended
    mounts: Sequence[Mount] = ()
    gpus: Sequence[str] = ()  # UUIDs
    memory: int | None = None
    network: bool = False
    protected: Sequence[str] = ()  # paths on this host that it must not change
    hidden: Sequence[str] = ()  # files and folders within its mounts that it sees as empty
    splits_streams: bool = False  # whether standard output must be told from standard error
    has_users_paths: bool = False  # whether any mount is the user's, and so may have any owner


@dataclass(frozen=True)
class Diagnosis:
    """One line of `doctor`: something that this host has or lacks, and the fix."""

    topic: str
    ok: bool | None  # None if it could not be tried
    detail: str
    fix: str | None = None


class Process(Protocol):
    """A command that a backend has started."""

    def wait(self, seconds: float) -> int | None:
        """Return the exit status, which is negative for a signal; None if it is still running."""

    def ask_for_stacks(self) -> None:
        """Signal each of its Pythons to write down its stack."""

    def close(self) -> bool:
        """End it and all that it started. Return whether the kernel had killed any for memory."""


class Backend(Protocol):
    """Runs cells' commands in one way, and holds all that is particular to that way.

    A backend that derives from this class may leave out `start_build` if it `sees_host`,
    and any of the methods after that.
    """

    name: str
    sees_host: bool  # whether a cell can reach paths that are not among its mounts

    def can_protect(self) -> bool:
        """Whether it can keep a cell from changing `Launch.protected`."""

    def require_ready(self) -> None:
        """Raise a HarnessError that says why it cannot run built environments here, if so."""

    def from_prefix(self, prefix: Path) -> Runtime:
        """Make an environment that repromatrix has built ready to run."""

    def existing(self, variant: Variant, folder: Path) -> Runtime:
        """Find the Python or the image that a stack names, to use it as it is."""

    def gpu_variables(self, uuids: Sequence[str]) -> dict[str, str]:
        """Return the variables that let a cell reach these GPUs, and no others."""

    def start(self, runtime: Runtime, launch: Launch, write: Write) -> Process:
        """Start the command, and pass all that it prints to `write`."""

    def interact(self, runtime: Runtime, launch: Launch) -> int:
        """Run the command on our own terminal or pipes, and return its exit status."""

    def start_build(self, prefixes: Sequence[Path], launch: Launch, write: Write) -> Process:
        """Start a source package's build, which can also read these prefixes."""
        raise NotImplementedError

    def require_gpus(self) -> None:
        """Raise a HarnessError that says why its cells cannot reach this host's GPUs, if so."""
        return

    def diagnose(self) -> Iterator[Diagnosis]:
        return iter(())

    def disks(self) -> dict[Path, str]:
        """Return the folders that it fills outside the cache, and how to move each."""
        return {}

    def save_image(self, name: str, file: IO[bytes]) -> None:
        """Write the image that a runtime names, for a bundle."""
        return

    def clean_up(self) -> None:
        """Remove what an interrupted run has left, other than processes and files."""
        return


def base_image() -> str:
    return os.environ.get("REPROMATRIX_BASE_IMAGE") or "debian:bookworm-slim"


def describe_command(python: str) -> list[str]:
    script = resources.files("repromatrix.incell") / "describe_python.py"
    cuda_files = [framework.cuda_file for framework in frameworks() if framework.cuda_file]
    return [python, "-s", "-B", "-c", script.read_text(encoding="utf-8"), *cuda_files]


def parse_description(python: str, output: str) -> InstalledPython:
    lines = output.strip().splitlines() or ["no output"]
    for line in reversed(lines):
        try:
            return InstalledPython.model_validate(json.loads(line))
        except ValueError:
            continue
    raise HarnessError(f"{python} does not work as a Python 3.6 or newer: {lines[-1][:200]}")
