"""The hooks that `sitecustomize` starts in a cell, and the tools that they share.

A hook acts when the case itself imports a module, so that we import nothing that it does not.
"""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

OUTPUT = os.environ.get("REPROMATRIX_OUTPUT", "")  # the folder that the harness reads afterwards
# Of torchrun, Open MPI, MPICH and Slurm. RANK alone may be a setting, such as LoRA's.
_RANK_AND_SIZE = {
    "RANK": "WORLD_SIZE",
    "OMPI_COMM_WORLD_RANK": "OMPI_COMM_WORLD_SIZE",
    "PMI_RANK": "PMI_SIZE",
    "SLURM_PROCID": "SLURM_NTASKS",
}
loaded: "dict[str, Any]" = {}  # our modules, which can no longer be imported at shutdown
at_the_end: "list[Callable[[], None]]" = []  # called as this process ends, the last one first
_waiting: "dict[str, list[Callable[[Any], None]]]" = {}  # by the module that they wait for


def load(module: str) -> "Any":
    if module not in loaded:
        loaded[module] = __import__(f"{__name__}.{module}", fromlist=["*"])
    return loaded[module]


def lazily(path: str) -> "Any":
    """Return the function `module.name` of this package, which is loaded at its first call."""
    module, name = path.split(".")
    return lambda *args, **kwargs: getattr(load(module), name)(*args, **kwargs)


def wrap(owner: "Any", name: str, wrapper: "Any") -> None:
    """Replace a function or a method. `wrapper` gets the real one, and then its arguments."""
    real = getattr(owner, name)

    def call(*args: "Any", **kwargs: "Any") -> "Any":
        return wrapper(real, *args, **kwargs)

    # Pickle finds a function by these, as in `pool.map(os.system, commands)`.
    if isinstance(owner, type):
        call.__module__, call.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    else:
        call.__module__, call.__qualname__ = owner.__name__, name
    vars(call)["__wrapped__"] = real
    call.__name__, call.__doc__ = name, real.__doc__
    setattr(owner, name, call)


def after_import(name: str, act: "Callable[[Any], None]") -> None:
    """Call `act` with the module once it has been imported, or at once if it already is."""
    if name in sys.modules:
        act(sys.modules[name])
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _waiting.setdefault(name, []).append(act)


class ImportWatcher:
    """An import finder that leaves loading to the others, and acts once they have done it."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                _act_after_loading(name, spec)
                return spec
        return None


_WATCHER = ImportWatcher()


def _act_after_loading(name: str, spec: "Any") -> None:
    # The loader of built-in modules is a class, which all of them share.
    if isinstance(spec.loader, type) or not spec.origin or not hasattr(spec.loader, "exec_module"):
        return
    real = spec.loader.exec_module

    def load_and_act(module: "Any") -> None:
        real(module)
        if module.__name__ == name:
            for act in _waiting.pop(name, ()):
                act(module)

    spec.loader.exec_module = load_and_act


def open_output(name: str) -> int:
    return os.open(f"{OUTPUT}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)


def append(name: str, text: str) -> None:
    """Add to a file of the output folder in one write, so that processes do not interleave."""
    if not OUTPUT:
        return
    try:
        descriptor = open_output(name)
        os.write(descriptor, text.encode(errors="backslashreplace"))
        os.close(descriptor)
    except OSError:
        pass  # the disk is full, or the cell is over


def module_of(frame: "Any") -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def process_rank() -> "int | None":
    """Return this process's rank, if it is part of a distributed job."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and getattr(distributed, "is_initialized", bool)():
        return int(distributed.get_rank())
    for rank, size in _RANK_AND_SIZE.items():
        if size in os.environ and os.environ.get(rank, "").isdigit():
            return int(os.environ[rank])
    return None
