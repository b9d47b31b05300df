"""From a spec to the command that a backend starts: its arguments, variables and folders."""

import json
import os
import shlex
import shutil
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import resources
from pathlib import Path

from repromatrix.backends.base import Backend, Launch, Runtime
from repromatrix.backends.processes import OWNER_VARIABLE, user_name
from repromatrix.disk.files import digest
from repromatrix.errors import HarnessError
from repromatrix.model import CLOCK_SHIFT, MOST_PLAIN_SPEED, Gpu, Mount
from repromatrix.run.checkouts import COMMONPLACE, checked_out_packages, use_installed
from repromatrix.run.sharing import shared_paths
from repromatrix.run.spec import CellSpec, case_command, pytest_position, resolve_mounts
from repromatrix.store.traces import MOST_CALLS

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "TF_NUM_INTRAOP_THREADS",
    "TF_NUM_INTEROP_THREADS",
)
# Without --norc, the system's start-up file would replace the prompt, and perhaps the PATH.
_SHELL = 'export PS1="$0"; command -v bash >/dev/null && exec bash --norc; exec sh'
_TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR")


@dataclass(frozen=True)
class PreparedEnvironment:
    """Describes an environment that is built and inspected, so that cells can start in it."""

    backend: Backend
    runtime: Runtime
    incell: Path  # the folder of our own code, which goes on the cells' PYTHONPATH
    digest: str  # changes when the software does, also for an existing interpreter or image
    notes: tuple[str, ...] = ()
    require_unchanged: Callable[[], None] = lambda: None


def prepare_launch(
    spec: CellSpec,
    environment: PreparedEnvironment,
    gpus: Sequence[Gpu],
    scratch: Path,
    owner: str,
    copied: Collection[str],
) -> Launch:
    """Create the cell's private folders under `scratch`, and return what to start in them.

    `copied` names the large files and folders that the cell gets as copies, and not as links.
    """
    folder, uuids = spec.files.folder, [gpu.uuid for gpu in gpus]
    asked = resolve_mounts(spec.case, folder)
    for mount in asked:
        _require_access(mount)
    for name in ("home", "tmp", "output"):
        (scratch / name).mkdir(parents=True)
    spec.files.populate(scratch / "work", [Path(mount.path) for mount in asked], copied)
    command, scripts = case_command(spec.case, folder)
    variables = _variables(spec, environment, uuids, scratch) | {OWNER_VARIABLE: owner}
    variables |= use_installed(spec, scratch / "work")
    if spec.interactive:
        command = ["/bin/sh", "-c", _SHELL, f"({spec.cell_id}) $ "]
        variables = {k: os.environ[k] for k in _TERMINAL_VARIABLES if k in os.environ} | variables
        del variables["REPROMATRIX_OUTPUT"]  # so that the probe prints what it is given
    elif (position := pytest_position(command)) is not None:
        command[position:position] = ["-p", "repromatrix_pytest"]
        variables["REPROMATRIX_SUITE"] = "1"
    elif command[0] == "python":
        variables["REPROMATRIX_MAIN"] = "1"
    if command[0] == "python":
        command[0] = environment.runtime.python
    files, sees_host = spec.files, environment.backend.sees_host
    shared, hidden = shared_paths(files, [mount.path for mount in asked])
    links = [Mount(path=path) for path in shared]
    outside = [*files.outside_links(), *files.upward_links()] if sees_host else []
    # The whole folder too, since a path through a link may lead back up into it.
    protected = [*shared, *(folder / name for name in outside), *([folder] if shared else [])]
    ours = [Mount(path=str(environment.incell)), Mount(path=str(scratch), writable=True)]
    return Launch(
        command=command,
        folder=scratch / "work",
        variables=variables,
        owner=owner,
        mounts=list({mount.path: mount for mount in (*links, *scripts, *asked, *ours)}.values()),
        gpus=uuids,
        memory=spec.case.memory,
        network=spec.case.network,
        protected=list(map(str, protected)),
        hidden=hidden,
        has_users_paths=bool(protected or asked),
    )


def _require_access(mount: Mount) -> None:
    if not Path(mount.path).exists():
        raise HarnessError(f"The mount {mount.path} does not exist on this host. Create it.")
    if not os.access(mount.path, os.W_OK if mount.writable else os.R_OK):
        action = "write to" if mount.writable else "read"
        raise HarnessError(f"You may not {action} the mount {mount.path}. Change its permissions.")


def _variables(
    spec: CellSpec, environment: PreparedEnvironment, uuids: list[str], scratch: Path
) -> dict[str, str]:
    own, asked = environment.runtime.variables, spec.passed_variables | spec.variant.env
    for_gpus = environment.backend.gpu_variables(uuids)
    variables = {
        "LANG": "C.UTF-8",
        **own,
        **dict.fromkeys(_THREAD_VARIABLES, str(spec.case.threads)),
        **dict.fromkeys(("USER", "LOGNAME"), user_name()),
        "HOME": str(scratch / "home"),
        "TMPDIR": str(scratch / "tmp"),
        "PYTHONUNBUFFERED": "1",
        "PYTHONDONTWRITEBYTECODE": "1",  # the environment is shared
        **asked,
        **for_gpus,
        "NVIDIA_VISIBLE_DEVICES": ",".join(uuids) or "void",
        "REPROMATRIX_DEVICE": "cuda" if uuids else "cpu",
        "REPROMATRIX_OUTPUT": str(scratch / "output"),
        "REPROMATRIX_PARAMS": json.dumps({name: p.value for name, p in spec.params.items()}),
    }
    if spec.case.seed is not None:
        variables["REPROMATRIX_SEED"] = str(spec.case.seed)
        variables.setdefault("PYTHONHASHSEED", str(spec.case.seed))
    if spec.clock_speed != 1:
        now = time.time()
        shown = now - CLOCK_SHIFT if spec.clock_speed > MOST_PLAIN_SPEED else now
        variables["REPROMATRIX_CLOCK"] = f"{spec.clock_speed} {now} {shown}"
    if spec.case.trace:
        variables["REPROMATRIX_TRACE"] = str(MOST_CALLS)
    search_order = {
        "PYTHONPATH": [{"PYTHONPATH": str(environment.incell)}, asked, own],
        "PATH": [own, asked],
        "LD_LIBRARY_PATH": [asked, own, for_gpus],
    }
    for name, sources in search_order.items():
        if path := ":".join(filter(None, (source.get(name) for source in sources))):
            variables[name] = path
    return variables


def write_incell(folder: Path) -> Path:
    """Copy the code that runs inside cells into `folder`, so that no environment has to hold it."""
    package, ours = Path(str(resources.files("repromatrix"))), folder / "repromatrix"
    ours.mkdir(parents=True)
    shutil.copy(package / "probe.py", ours)
    (ours / "__init__.py").touch()
    for path in (package / "incell").rglob("*.py"):
        name = str(path.relative_to(package / "incell"))
        # These are found by their own names, since a case may hide the package `repromatrix`.
        at_top = name.startswith(("sitecustomize", "repromatrix_"))
        copy = (folder if at_top else ours / "incell") / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for path in folder.rglob("*"):  # every cell imports these, so none may change them
        path.chmod(0o555)
    return folder


def shadow_notes(spec: CellSpec, modules: Sequence[str]) -> tuple[str, ...]:
    """Warn of a checkout that hides an installed package, so that every version runs its code."""
    program, first = (*spec.case.command, "")[:2]
    if program != "python":
        return ()
    # Python looks first beside its script; with -m or -c, in the working folder.
    folder = "" if first.startswith("-") else os.path.dirname(os.path.normpath(first))
    hiding = [
        (name, path)
        for name in modules
        if name not in COMMONPLACE
        for path in (os.path.join(folder, f"{name}{end}") for end in (".py", "/__init__.py"))
        if os.path.isfile(f"{spec.files.folder}/{path}")
    ]
    redirected = {package.checkout for package in checked_out_packages(spec)} if hiding else ()
    return tuple(
        f"{path} in the matrix folder is imported in place of the installed {name}. "
        "Move it, or the case, so that the stack's version is the one tested."
        for name, path in hiding
        if spec.files.folder / path.removesuffix("/__init__.py") not in redirected
    )


# Making `python`, `pip` and the compilers on a cell's PATH its own, and never the host's.


# An environment need not have pip, but every Python carries a copy of it for ensurepip.
_PIP = """\
import glob, importlib.util, os, runpy, sys
sys.path.remove("") if "" in sys.path else None
if not importlib.util.find_spec("pip"):
    sys.path += glob.glob(os.path.dirname(os.__file__) + "/ensurepip/_bundled/pip-*.whl")
if not importlib.util.find_spec("pip"):
    sys.exit(sys.executable + " has no pip.")
os.environ["PIP_DISABLE_PIP_VERSION_CHECK"] = "1"
runpy.run_module("pip", run_name="__main__", alter_sys=True)
"""


def with_own_programs(runtime: Runtime, parent: Path) -> Runtime:
    """Write scripts under `parent` that start this Python, and put them first on the PATH."""
    python = shlex.quote(runtime.python)
    commands = dict.fromkeys(("pip", "pip3"), f"{python} -c {shlex.quote(_PIP)}")
    if os.path.basename(runtime.python) != "python":
        commands |= {name: python for name in ("python", "python3") if name != runtime.python}
    folder = parent / f".bin-{digest(runtime.python)}"
    _write_scripts(folder, commands)
    return _with_path(runtime, f"{folder}:{runtime.variables['PATH']}")


def with_compilers(runtime: Runtime, prefix: Path) -> Runtime:
    runtime = replace(runtime, folders=[*runtime.folders, str(prefix)])
    return _with_path(runtime, f"{runtime.variables['PATH']}:{prefix / 'bin'}")


def _with_path(runtime: Runtime, path: str) -> Runtime:
    return replace(runtime, variables={**runtime.variables, "PATH": path})


def _write_scripts(folder: Path, commands: Mapping[str, str]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        return
    for name, command in commands.items():
        (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
        (folder / name).chmod(0o555)
