"""Watching leased GPUs through NVML: whether each is fit for a cell, and what the cell does on it.

A GPU that has failed takes no more cells. pynvml is slow to import, so it waits until it is used.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any, TypeVar

from repromatrix.errors import HarnessError
from repromatrix.hardware.cuda_driver import holding_memory
from repromatrix.incell.repromatrix_cuda import ALL
from repromatrix.model import Gpu
from repromatrix.util.units import format_size

GRACE = 10  # seconds for the last cell's memory to come back
DEADLINE = 30
# Less than any CUDA context takes, and more than an idle GPU's figure drifts.
_SIGN_OF_USE = 32 << 20
# Starting torch loads some kernels. Beyond this, another library may have been at work.
_TORCH_KERNELS = 256 << 20

_failed: dict[str, str] = {}
_occupied: set[str] = set()
_bare_contexts: dict[Gpu, int] = {}

T = TypeVar("T")


def _query(gpu: Gpu, call: Callable[[object], T]) -> T:
    """Call an NVML function with the GPU's handle. Raise HarnessError if the GPU has failed."""
    import pynvml

    if gpu.uuid not in _failed:
        try:
            return call_with_deadline(lambda: call(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)))
        except (pynvml.NVMLError, TimeoutError) as error:
            _failed[gpu.uuid] = f"The GPU {gpu.uuid} stopped answering: {error}. Check nvidia-smi."
    raise HarnessError(_failed[gpu.uuid])


def _used_memory(handle: object) -> int | None:
    """Return the bytes in use, or None for a GPU that shares the host's memory."""
    import pynvml

    # The second version, from driver 510, leaves out what the driver reserves.
    with contextlib.suppress(pynvml.NVMLError):
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used)
    with contextlib.suppress(pynvml.NVMLError_NotSupported):
        return int(pynvml.nvmlDeviceGetMemoryInfo(handle).used)
    return None


def find_problem(gpu: Gpu) -> str | None:
    """Say why a leased, idle GPU cannot run a cell (it failed, or is occupied), or None."""
    # A desktop and the driver itself take up to a gigabyte or two.
    allowed = max(1 << 30, gpu.memory // 10)
    give_up = time.monotonic() + (0 if gpu.uuid in _occupied else GRACE)
    try:
        while (used := _query(gpu, _used_memory) or 0) > allowed:
            if time.monotonic() >= give_up:
                _occupied.add(gpu.uuid)
                return (
                    f"The GPU {gpu.uuid} is occupied: another program holds {format_size(used)} "
                    "of it. Stop that, or leave the GPU out with CUDA_VISIBLE_DEVICES."
                )
            time.sleep(0.1)
    except HarnessError as error:
        return str(error)
    _occupied.discard(gpu.uuid)
    return None


def call_with_deadline(call: Callable[[], T]) -> T:
    """Call in a thread, since a stuck driver blocks NVML forever. Raises TimeoutError."""
    future: futures.Future[T] = futures.Future()

    def ask() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    with contextlib.suppress(futures.TimeoutError):
        return future.result(DEADLINE)
    raise TimeoutError(f"NVML gave no answer in {DEADLINE} s")


class GpuMonitor:
    """Samples a cell's GPUs while it runs, for its peak memory and for signs of use."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._peak_of_ours: int | None = None
        self._peak_of_device = 0
        self._seen = False
        self._idle = {gpu: _query(gpu, _used_memory) for gpu in gpus}

    def sample(self, pids: Collection[int | None]) -> None:
        for gpu, idle in self._idle.items():
            rise = (_query(gpu, _used_memory) or 0) - (idle or 0)
            self._peak_of_device = max(self._peak_of_device, rise)
            running = _query(gpu, _processes)
            ours = [process.usedGpuMemory for process in running if process.pid in pids]
            self._seen |= bool(ours)
            if ours and None not in ours:
                self._peak_of_ours = max(self._peak_of_ours or 0, sum(ours))

    @property
    def peak(self) -> int | None:
        """Bytes on the fullest GPU: the cell's own, or the whole rise where NVML hides pids."""
        if self._peak_of_ours is None and None not in self._idle.values():
            return self._peak_of_device
        return self._peak_of_ours

    def evidence(self, reports: Collection[str]) -> tuple[bool | None, str]:
        """Say whether the cell used a GPU, and what shows it. None means that it is not known.

        `reports` has a word from each Python that exited; see `repromatrix_hooks/at_exit.py`.
        """
        if "allocated" in reports:
            return True, "torch allocated memory on the GPU"
        if not (self._seen or set(reports) - {"none"}):
            if self._peak_of_device < _SIGN_OF_USE and reports:
                return False, "it had no CUDA context, and its GPU's memory never rose"
            if self._peak_of_device < _SIGN_OF_USE:
                return None, "no sample saw it on the GPU, and it ran no Python that could tell"
            if reports:
                return None, "the GPU's memory rose, but perhaps for another program"
        if self.peak is None or (bare := self._bare_context()) is None:
            return None, "it opened a CUDA context, but its GPU memory could not be measured"
        if (extra := self.peak - bare) <= 0:
            return False, (
                "it opened a CUDA context, but no sample showed more memory than an empty context "
                "takes. Work that freed all its memory between two samples would look the same"
            )
        more = f"it held {format_size(extra)} more than an empty CUDA context takes"
        if "idle" not in reports or "context" in reports:
            return True, more
        if extra < _TORCH_KERNELS:
            return False, "torch opened a CUDA context, but never allocated memory on the GPU"
        return None, f"torch allocated nothing on the GPU, but {more}, perhaps for its kernels"

    def _bare_context(self) -> int | None:
        """Measure a process that only opens a context, on the same GPU and in the same way."""
        gpu = next(iter(self._idle))
        if gpu not in _bare_contexts:
            monitor = GpuMonitor([gpu])
            with contextlib.suppress(HarnessError), holding_memory([gpu], ALL) as pid:
                monitor.sample([pid])
                if monitor.peak:
                    _bare_contexts[gpu] = monitor.peak
        return _bare_contexts.get(gpu)


def _processes(handle: object) -> list[Any]:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle))
    with contextlib.suppress(pynvml.NVMLError):  # before driver 510
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v2(handle))
    return []  # some containers and virtual GPUs list no processes
