"""This host's GPUs and driver, which targets they serve, and leases on them."""

import contextlib
import ctypes
import os
import platform
import random
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

from more_itertools import map_reduce

from repromatrix.disk.filelock import try_lock
from repromatrix.errors import HarnessError, NoMatchingHostError
from repromatrix.hardware import cuda_driver, gpus, nvml
from repromatrix.model import Cell, Gpu, Plan, Target
from repromatrix.util.versions import satisfies

# A lease gives a GPU to one cell at a time, across all processes and users of a host.
LEASES = Path("/tmp/repromatrix-leases")  # not TMPDIR, which may differ between users
DEADLINE = 12 * 3600


class Absence(NamedTuple):
    """Why a host has no GPU for cells, and what to do about it."""

    reason: str = "this host has no NVIDIA GPU"
    fix: str = (
        "If it has a card, install NVIDIA's driver. Otherwise GPU cells are predicted here, "
        "and measured on a host that has one."
    )


_NO_CARD = Absence()


@dataclass(frozen=True)
class Inventory:
    """A host's GPUs and its driver."""

    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    absence: Absence = _NO_CARD
    fault: str | None = None  # NVML failed, so GPUs may be missing from the list
    left_out: int = 0  # GPUs that NVML counts, and that no cell can have

    def models(self) -> list[str]:
        return list(dict.fromkeys(gpu.name for gpu in self.gpus))

    def matching(self, wanted: str) -> list[Gpu]:
        return [g for g in self.gpus if gpus.matches(wanted, g.name, g.capability, g.memory)]

    def has_driver(self, wanted: str | None) -> bool:
        return not wanted or satisfies(self.driver or "", wanted)

    def serve(self, target: Target, needed: int) -> tuple[tuple[Gpu, ...], str | None]:
        """Return the GPUs, all of one model, that can run `target`; or none, and the reason."""
        if target.gpu is None:
            return (), None
        if not self.gpus:
            return (), self.fault or self.absence.reason
        matching = self.matching(target.gpu)
        if not matching:
            return (), self.fault or f"this host has {', '.join(self.models())}, not {target.gpu}"
        if not self.has_driver(target.driver):
            return (), f"this host's driver is {self.driver}, not {target.driver}"
        models = map_reduce(matching, lambda gpu: gpu.name).values()
        for alike in models:
            if len(alike) >= needed:
                return tuple(alike), None
        most = max(map(len, models))
        return (), self.fault or f"the case needs {needed} GPUs, and this host has {most} alike"


@cache
def inventory() -> Inventory:
    try:
        return _visible(nvml.call_with_deadline(_ask_nvml))
    except TimeoutError as error:
        return Inventory(fault=f"{error}. Check the driver with nvidia-smi.")


def gpus_for(target: Target, needed: int) -> tuple[Gpu, ...]:
    """Return this host's GPUs that can serve the target, or raise with the reason."""
    found, why = inventory().serve(target, needed) if target.gpu else ((), None)
    if why:
        # If NVML is broken we cannot tell whether the host matches, so the cell is an `error`.
        raise (HarnessError if why == inventory().fault else NoMatchingHostError)(why)
    return found


def refusal(plan: Plan, cell: Cell) -> str | None:
    """Say why this host cannot run a cell, if it cannot."""
    target = plan.targets[cell.target]
    return inventory().serve(target, plan.cases[cell.case].gpus)[1] if target.gpu else None


def named_twins(
    plan: Plan,
    cells: Iterable[Cell],
    find_gpus: Callable[[Target, int], Sequence[Gpu]] = gpus_for,
) -> dict[str, Cell]:
    """Map cells for any card to the cells of named targets that would run the very same here."""

    @cache
    def cards(target: str, case: str) -> Sequence[Gpu]:
        with contextlib.suppress(HarnessError):
            return find_gpus(plan.targets[target], plan.cases[case].gpus)
        return ()

    def work(cell: Cell) -> object:
        return cell.case, cell.variant, repr(cell.params), *cards(cell.target, cell.case)

    is_named = {name: gpus.names_a_card(t.gpu) for name, t in plan.targets.items() if t.gpu}
    named = {work(cell): cell for cell in reversed(plan.cells) if is_named.get(cell.target)}
    twins = {}
    for cell in cells:
        is_open = is_named.get(cell.target) is False
        if is_open and cards(cell.target, cell.case) and work(cell) in named:
            twins[cell.id] = named[work(cell)]
    return twins


def require_runnable(plan: Plan, cell: Cell) -> None:
    if why := refusal(plan, cell):
        raise HarnessError(f"{cell.id} cannot run here: {why.rstrip('.')}.")


def _ask_nvml() -> Inventory:
    if os.name == "posix":
        try:
            ctypes.CDLL("libnvidia-ml.so.1")
        except OSError:
            return Inventory()
    import pynvml  # slow to import, and of no use without that library

    try:
        pynvml.nvmlInit()
        driver, count = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return Inventory()
    except pynvml.NVMLError_DriverNotLoaded:
        return Inventory(absence=Absence("this host has no NVIDIA driver loaded"))
    except pynvml.NVMLError as error:
        return Inventory(fault=f"The NVIDIA driver is broken: {error}. Reload it, or reboot.")
    found, fault, absence = [], None, _NO_CARD
    for index in range(count):
        try:
            gpu = _describe(pynvml.nvmlDeviceGetHandleByIndex(index), driver)
        except pynvml.NVMLError_NoPermission:  # a scheduler gave it to another job
            continue
        except pynvml.NVMLError as error:
            fault = f"GPU {index} does not answer: {error}. Check it with nvidia-smi."
            continue
        if gpu:
            found.append(gpu)
        else:
            absence = Absence(
                "this host's GPUs are in MIG mode, which is not supported",
                "Use a GPU that is not in MIG mode.",
            )
    return Inventory(tuple(found), driver, absence, fault, count - len(found))


def _describe(handle: object, driver: str) -> Gpu | None:
    """Return None for a GPU in MIG mode."""
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):  # most GPUs have no such mode
        if pynvml.nvmlDeviceGetMigMode(handle)[0]:
            return None
    try:
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        capability = major * 10 + minor
    except pynvml.NVMLError:
        capability = None
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:  # it shares the host's memory, as a GB10 does
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Gpu(
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        capability=capability,
        memory=memory,
        driver=driver,
    )


def _visible(found: Inventory) -> Inventory:
    """Keep the GPUs in CUDA_VISIBLE_DEVICES. Like CUDA, stop at its first invalid entry."""
    setting, in_slurm = os.environ.get("CUDA_VISIBLE_DEVICES"), "SLURM_JOB_ID" in os.environ
    if setting is None and in_slurm and found.gpus:
        # Slurm sets it for a job that has GPUs. Many clusters do not also hide the others.
        reason = "Slurm gave this job no GPU: ask for one with --gres, or set CUDA_VISIBLE_DEVICES"
        return replace(found, gpus=(), absence=Absence(reason, "Start the job with --gres=gpu:1."))
    if setting is None or not found.gpus:
        return found
    entries = [entry.strip() for entry in setting.split(",")]
    # NVML and Slurm number GPUs by PCI bus and CUDA by speed, so with mixed models we ask CUDA.
    is_ambiguous = (len(found.models()) > 1 and not in_slurm) or found.left_out
    if is_ambiguous and any(entry.isdigit() for entry in entries):
        # Where some GPUs are left out, a number that CUDA does not confirm may be one of those.
        entries = cuda_driver.visible_uuids() or ([] if found.left_out else entries)
    visible: list[Gpu] = []
    for entry in entries:
        named = []
        for index, gpu in enumerate(found.gpus):
            if entry == str(index) or (entry.startswith("GPU-") and gpu.uuid.startswith(entry)):
                named.append(gpu)
        if len(named) != 1 or named[0] in visible:
            break
        visible += named
    absence = Absence(
        f"CUDA_VISIBLE_DEVICES='{setting}' leaves this host no whole GPU",
        "Unset CUDA_VISIBLE_DEVICES, or name whole GPUs in it.",
    )
    return replace(found, gpus=tuple(visible), absence=absence)


@cache
def cpu_model() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


@contextlib.contextmanager
def lease(
    candidates: Sequence[Gpu], needed: int, stop: threading.Event, on_wait: Callable[[], None]
) -> Iterator[tuple[Gpu, ...]]:
    """Wait for `needed` free GPUs. They are taken all at once, so two waiters cannot deadlock."""
    give_up = time.monotonic() + DEADLINE
    while not stop.is_set():
        with contextlib.ExitStack() as held:
            taken: list[Gpu] = []
            problems: list[str] = []
            for gpu in candidates:
                with contextlib.ExitStack() as trying:
                    if len(taken) == needed or not _try_lease(gpu, trying):
                        continue
                    if problem := nvml.find_problem(gpu):
                        problems.append(problem)
                    else:
                        taken.append(gpu)
                        held.push(trying.pop_all())
            if len(taken) == needed:
                yield tuple(taken)
                return
        if len(candidates) - len(problems) < needed:
            raise HarnessError(problems[0])
        if time.monotonic() > give_up:
            raise HarnessError(f"Other runs have held this host's GPUs for {DEADLINE} s.")
        on_wait()
        stop.wait(random.uniform(0.05, 0.18))  # jitter, so that two waiters stop colliding
    raise HarnessError("The run was stopped.")


def _try_lease(gpu: Gpu, held: contextlib.ExitStack) -> bool:
    # Lock a folder, not a file: Linux can stop users from opening each other's files in /tmp.
    for folder, mode in ((LEASES, 0o1777), (LEASES / gpu.uuid, 0o755)):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(mode)
    return held.enter_context(try_lock(LEASES / gpu.uuid))
