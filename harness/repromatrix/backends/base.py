"""The Protocol that every backend follows, and the values that cross it."""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import IO, Protocol

from repromatrix.disk.files import load_data
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.image import Image, split_name
from repromatrix.environments.lock import LockFile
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
    image: str | None = None  # a name that `docker run` takes
    image_id: str | None = None
    folders: Sequence[str] = ()  # where it lies on this host, if cells can reach it there
    prefix: Path | None = None  # of a built environment, as its cells see it
    records: Path | None = None  # that prefix on this host, or a copy of its packages' records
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
    and any of the methods after that. Only one that `runs_images` needs those for images.
    """

    name: str
    sees_host: bool  # whether a cell can reach paths that are not among its mounts
    runs_images: bool = False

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

    def from_image(self, spec: EnvironmentSpec) -> AbstractContextManager[Runtime]:
        """Make or pull an environment's image, and keep it from eviction within the block."""
        raise NotImplementedError

    def image_of(self, source: EnvironmentSpec | str) -> AbstractContextManager[Image]:
        """Yield an environment's image, or the one of this name. It needs no engine."""
        raise NotImplementedError

    def load_image(self, image: Image, name: str) -> None:
        raise NotImplementedError

    def push_image(self, image: Image, name: str) -> None:
        """It needs no engine."""
        raise NotImplementedError

    def lock_base(self, lock: LockFile) -> None:
        """Add the base image's digest to a lock that lacks it, if that image is in a registry."""
        return

    def own_images(self) -> list[str]:
        """List the tags of the images that were made or pulled for this cache."""
        return []

    def remove_image(self, tag: str) -> bool:
        """Remove one of its own images, unless a run uses it. Return whether it did."""
        raise NotImplementedError

    def save_image(self, name: str, file: IO[bytes]) -> None:
        """Write a base image, or one that a stack names, for a bundle."""
        return

    def clean_up(self) -> None:
        """Remove what an interrupted run has left, other than processes and files."""
        return


def base_image(digests: Mapping[str, str] = {}) -> str:
    """Return the base's name: with its digest, if that is among those of a lock."""
    name = os.environ.get("REPROMATRIX_BASE_IMAGE") or default_base()
    digest = digests.get(key_in_lock(name))
    return f"{split_name(name)[0]}@{digest}" if digest else name


def default_base() -> str:
    return str(load_data("base.yaml")["image"])


def key_in_lock(base: str) -> str:
    """Leave out the registry and the path, so that a lock works with any mirror."""
    return base.rpartition("/")[2]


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
