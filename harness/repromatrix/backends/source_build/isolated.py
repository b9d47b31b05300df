"""Running a build backend where it has its source and its tools, and nothing else of this host."""

import contextlib
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from repromatrix.backends import AUTO
from repromatrix.backends.base import Backend, Launch
from repromatrix.backends.reaper import Reaper
from repromatrix.backends.registry import Backends
from repromatrix.backends.source_build.hook import Hook
from repromatrix.environments import build_tools
from repromatrix.environments.git_versions import versioning_checkout
from repromatrix.errors import HarnessError
from repromatrix.hosts.processes import OWNER_VARIABLE
from repromatrix.model import Mount

_IN_UV_CACHE = re.compile(r"(sdists-v\d+/.+?/src|git-v\d+/checkouts/[^/]+/[^/]+)/")
_NAME_A_FILE = ("build_wheel.txt", "prepare_metadata_for_build_wheel.txt")
_HINT = (
    "repromatrix: this build ran in a container, without the network or this host's libraries. "
    "If it needs them and you trust it, use --backend local."
)


def isolating_backend(asked: str, hook: Hook) -> Backend | None:
    """Return the backend for `--backend`, unless what it starts can reach this host anyway."""
    backends = Backends(Reaper(hook.variables[OWNER_VARIABLE], hook.scratch))
    backend = backends[backends.first_that_works() if asked == AUTO else asked]
    return None if backend.sees_host else backend


def run_isolated(backend: Backend, hook: Hook) -> int:
    """Return the exit status. A build that calls a tool which the image lacks restarts with it."""
    outputs, installed = [hook.venv, *_wheel_folders(hook)], _installed(hook.venv)
    missing = build_tools.MissingTools(hook.scratch)
    mounts = _source_mounts(hook)
    for path in (*outputs, hook.scratch / "home", hook.scratch / "tmp", missing.calls):
        mounts.append(Mount(path=str(path), writable=True))
    # The build requirements are hard links into the cache, which other environments share.
    for path in (*installed, missing.folder):
        mounts.append(Mount(path=str(path)))

    tools: list[Path] = []
    with contextlib.ExitStack() as held:
        while (status := _attempt(backend, hook, mounts, tools, missing)) is None:
            tools.append(held.enter_context(missing.fetch_called()))
    for folder in outputs:
        for path in folder.iterdir():
            if path not in installed:
                _require_inside(path, folder)
    if status:
        print(_HINT, file=sys.stderr)
    return status


def _attempt(
    backend: Backend,
    hook: Hook,
    mounts: Sequence[Mount],
    tools: Sequence[Path],
    missing: build_tools.MissingTools,
) -> int | None:
    """Return None if the build was stopped for want of a tool."""
    variables = hook.variables
    folders = [variables["PATH"], *(prefix / "bin" for prefix in tools), missing.folder]
    variables["PATH"] = ":".join(map(str, folders))
    for prefix in tools:
        variables |= build_tools.variables_for(prefix)
    owner = f"{variables[OWNER_VARIABLE]}-{hook.scratch.name}."
    launch = Launch(hook.command, hook.tree, variables | {OWNER_VARIABLE: owner}, owner, mounts)

    def write(chunk: bytes, is_stdout: bool) -> None:
        (sys.stdout if is_stdout else sys.stderr).buffer.write(chunk)

    process = backend.start_build([hook.python.parents[1], *tools], launch, write)
    with contextlib.closing(process):
        while (status := process.wait(0.1)) is None and not missing.called():
            pass
    return status


def _source_mounts(hook: Hook) -> list[Mount]:
    root, history = _source_root(hook)
    mounts = [Mount(path=str(path)) for path in history]
    # A mount cannot be swapped for a link, which would move uv's next call to another folder.
    for folder in (hook.tree, *hook.tree.parents):
        if folder.is_relative_to(root):
            mounts.append(Mount(path=str(folder), writable=True))
    # uv runs git there later, on this host, and git runs what the repository's settings name.
    if (root / ".git").is_dir() and not (root / ".git").is_symlink():
        mounts.append(Mount(path=str(root / ".git")))
    return mounts


def _source_root(hook: Hook) -> tuple[Path, list[Path]]:
    """Return the copy, archive or checkout that the package is in, and the history it may read."""
    uv_cache = hook.venv.parents[1].resolve()
    if found := _IN_UV_CACHE.match(f"{os.path.relpath(hook.tree, uv_cache)}/"):
        return uv_cache / found[1], []
    for folder in reversed(hook.tree.parents):
        if project := hook.projects.get(folder.name):
            checkout = versioning_checkout(Path(project))
            top = folder / hook.tree.relative_to(folder).parts[0]
            return top, checkout.history() if checkout else []
    raise HarnessError(
        f"a package requires the folder {hook.tree}, which the stack does not name. "
        "List it in 'packages', and require it by its name."
    )


def _wheel_folders(hook: Hook) -> list[Path]:
    """uv makes a folder for the wheel beside the virtual environment, and names it in the call."""
    names = re.findall(r'backend\.build_wheel\([^\n]*?/(\.tmp\w+)"', hook.script)
    return [hook.venv.parent / name for name in names]


def _installed(venv: Path) -> list[Path]:
    """List what uv has put in the virtual environment, apart from its folder for metadata."""
    paths = []
    for path in venv.iterdir():
        if not (path.is_symlink() or path.name == "metadata_directory"):
            paths.append(path)
    return paths


def _require_inside(path: Path, folder: Path) -> None:
    """uv reads and moves what a build leaves, so none of that may lead to this host's files."""
    target = None
    if path.is_symlink():
        target = path
    elif path.is_dir():
        for child in path.iterdir():
            _require_inside(child, folder)
    elif path.name in _NAME_A_FILE and path.is_file():
        target = folder / path.read_text("utf-8", "replace")
    if target and not Path(os.path.realpath(target)).is_relative_to(folder.resolve()):
        raise HarnessError(f"its {path.name} leads out of the build's folder. Do not trust it.")
