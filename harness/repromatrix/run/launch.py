"""From a spec to the command that a backend starts: its arguments, variables and folders."""

import contextlib
import json
import os
import shlex
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from repromatrix.backends.base import Backend, Launch, Runtime
from repromatrix.backends.processes import OWNER_VARIABLE, user_name
from repromatrix.disk.files import digest
from repromatrix.errors import HarnessError
from repromatrix.model import CLOCK_SHIFT, MOST_PLAIN_SPEED, Gpu, Mount
from repromatrix.run.checkouts import link_installed_packages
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


@dataclass(frozen=True)
class PreparedEnvironment:
    """An environment that is built and inspected, so that cells can start in it."""

    backend: Backend
    runtime: Runtime
    incell: Path  # the folder of our own code, which goes on the cells' PYTHONPATH
    digest: str  # changes when the software does, also for an existing interpreter or image
    notes: Sequence[str]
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
    files, work = spec.files, scratch / "work"
    asked = resolve_mounts(spec.case, files.folder)
    for mount in asked:
        _require_access(mount)
    scratch.mkdir()
    for name in ("home", "tmp", "output"):
        (scratch / name).mkdir()
    mounted = [mount.path for mount in asked]
    files.populate(work, list(map(Path, mounted)), copied)

    uuids = [gpu.uuid for gpu in gpus]
    variables = _variables(spec, environment, uuids, scratch)
    variables[OWNER_VARIABLE] = owner
    if installed := link_installed_packages(spec, work):
        variables["REPROMATRIX_INSTALLED"] = installed
    command, scripts = case_command(spec.case, files.folder)
    if spec.interactive:
        command = ["/bin/sh", "-c", _SHELL, f"({spec.cell_id}) $ "]
        for name in os.environ.keys() & {"TERM", "COLORTERM", "NO_COLOR"}:
            variables.setdefault(name, os.environ[name])
        del variables["REPROMATRIX_OUTPUT"]  # so that the probe prints what it is given
    elif position := pytest_position(command):
        command[position:position] = ["-p", "repromatrix_pytest"]
        variables["REPROMATRIX_SUITE"] = "1"
    elif command[0] == "python":
        variables["REPROMATRIX_MAIN"] = "1"
    if command[0] == "python":
        command[0] = environment.runtime.python

    shared, hidden = files.shared_paths(mounted)
    protected = list(shared)
    if environment.backend.sees_host:
        protected += [str(files.folder / name) for name in files.outward_links()]
    if shared:  # a path through a link may lead back up into the folder
        protected.append(str(files.folder))
    mounts = {path: Mount(path=path) for path in (*shared, *scripts, str(environment.incell))}
    for mount in (*asked, Mount(path=str(scratch), writable=True)):
        mounts[mount.path] = mount
    return Launch(
        command=command,
        folder=work,
        variables=variables,
        owner=owner,
        mounts=list(mounts.values()),
        gpus=uuids,
        memory=spec.case.memory,
        network=spec.case.network,
        protected=protected,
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
    case, own = spec.case, environment.runtime.variables
    asked = spec.passed_variables | spec.variant.env
    for_gpus = environment.backend.gpu_variables(uuids)
    variables = {
        "LANG": "C.UTF-8",
        **own,
        **dict.fromkeys(_THREAD_VARIABLES, str(case.threads)),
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
    if case.seed is not None:
        variables["REPROMATRIX_SEED"] = str(case.seed)
        variables.setdefault("PYTHONHASHSEED", str(case.seed))
    if spec.clock_speed != 1:
        now = time.time()
        shown = now - CLOCK_SHIFT if spec.clock_speed > MOST_PLAIN_SPEED else now
        variables["REPROMATRIX_CLOCK"] = f"{spec.clock_speed} {now} {shown}"
    if case.trace:
        variables["REPROMATRIX_TRACE"] = str(MOST_CALLS)
    search_order = {
        "PYTHONPATH": [{"PYTHONPATH": str(environment.incell)}, asked, own],
        "PATH": [own, asked],
        "LD_LIBRARY_PATH": [asked, own, for_gpus],
    }
    for name, sources in search_order.items():
        if path := ":".join(source[name] for source in sources if source.get(name)):
            variables[name] = path
    return variables


def write_incell(folder: Path) -> str:
    """Copy the code that runs inside cells, so that no environment has to hold it.

    Return a hash of that code.
    """
    package = Path(__file__).parents[1]
    files = {
        "repromatrix/__init__.py": b"",
        "repromatrix/probe.py": (package / "probe.py").read_bytes(),
    }
    for path in (package / "incell").rglob("*.py"):
        name = str(path.relative_to(package / "incell"))
        # These are found by their own names, since a case may hide the package `repromatrix`.
        if not name.startswith(("sitecustomize", "repromatrix_")):
            name = f"repromatrix/incell/{name}"
        files[name] = path.read_bytes()
    for name, code in files.items():
        (folder / name).with_name("__pycache__").mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(code)
    for path in folder.rglob("*"):  # every cell imports these, so none may change them
        if path.name != "__pycache__":
            path.chmod(0o555)
    return digest({name: code.decode() for name, code in files.items()})


def with_own_programs(runtime: Runtime, parent: Path) -> Runtime:
    """Put scripts for `python` and `pip` first on the PATH, so that they are never the host's."""
    python = shlex.quote(runtime.python)
    commands = dict.fromkeys(("pip", "pip3"), f"{python} -c {shlex.quote(_PIP)}")
    if os.path.basename(runtime.python) != "python":
        commands |= {name: python for name in ("python", "python3") if name != runtime.python}
    folder = parent / f".bin-{digest(runtime.python)}"
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        for name, command in commands.items():
            (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n'))
            (folder / name).chmod(0o555)
    return _with_path(runtime, f"{folder}:{runtime.variables['PATH']}")


def with_compilers(runtime: Runtime, prefix: Path) -> Runtime:
    runtime = replace(runtime, folders=[*runtime.folders, str(prefix)])
    return _with_path(runtime, f"{runtime.variables['PATH']}:{prefix / 'bin'}")


def _with_path(runtime: Runtime, path: str) -> Runtime:
    return replace(runtime, variables={**runtime.variables, "PATH": path})
