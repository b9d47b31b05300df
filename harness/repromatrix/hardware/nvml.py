"""Asking NVML about a GPU, with a deadline. A GPU that has failed takes no more cells."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

import pynvml

from repromatrix.errors import HarnessError
from repromatrix.model import Gpu
from repromatrix.util.units import format_size

GRACE = 10  # seconds for the last cell's memory to come back
DEADLINE = 30

_failed: dict[str, str] = {}
_occupied: set[str] = set()

T = TypeVar("T")


def query(gpu: Gpu, call: Callable[[object], T]) -> T:
    """Call an NVML function with the GPU's handle. Raise HarnessError if the GPU has failed."""
    if gpu.uuid not in _failed:
        try:
            return call_with_deadline(lambda: call(pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)))
        except (pynvml.NVMLError, TimeoutError) as error:
            _failed[gpu.uuid] = f"The GPU {gpu.uuid} stopped answering: {error}. Check nvidia-smi."
    raise HarnessError(_failed[gpu.uuid])


def used_memory(gpu: Gpu) -> int | None:
    """Return the bytes in use, or None for a GPU that shares the host's memory."""
    return query(gpu, _used)


def _used(handle: object) -> int | None:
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
        while (used := used_memory(gpu) or 0) > allowed:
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
