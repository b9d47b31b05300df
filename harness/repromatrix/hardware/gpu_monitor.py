"""What a cell does on its leased GPUs, as NVML sees it."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import pynvml

from repromatrix.errors import HarnessError
from repromatrix.hardware import nvml
from repromatrix.hardware.cuda_driver import empty_context
from repromatrix.model import Gpu
from repromatrix.util.units import format_size

# Less than any CUDA context takes, and more than an idle GPU's figure drifts.
_SIGN_OF_USE = 32 << 20
# Starting torch loads some kernels. Beyond this, another library may have been at work.
_TORCH_KERNELS = 256 << 20
_bare_contexts: dict[Gpu, int] = {}


class GpuMonitor:
    """Samples a cell's GPUs while it runs, for its peak memory and for signs of use."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._peak_of_ours: int | None = None
        self._peak_of_device = 0
        self._seen = False
        self._idle = {gpu: nvml.used_memory(gpu) for gpu in gpus}

    def sample(self, pids: Collection[int]) -> None:
        for gpu, idle in self._idle.items():
            rise = (nvml.used_memory(gpu) or 0) - (idle or 0)
            self._peak_of_device = max(self._peak_of_device, rise)
            running = nvml.query(gpu, _processes)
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

    def evidence(self, said: Collection[str]) -> tuple[bool | None, str]:
        """Say whether the cell used a GPU, and what shows it. None means that it is not known.

        `said` has a word from each Python that exited; see `repromatrix_hooks/at_exit.py`.
        """
        if "allocated" in said:
            return True, "torch allocated memory on the GPU"
        if not (self._seen or set(said) - {"none"}):
            if self._peak_of_device < _SIGN_OF_USE and said:
                return False, "it had no CUDA context, and its GPU's memory never rose"
            if self._peak_of_device < _SIGN_OF_USE:
                return None, "no sample saw it on the GPU, and it ran no Python that could tell"
            if said:
                return None, "the GPU's memory rose, but perhaps for another program"
        if self.peak is None or (bare := self._bare_context()) is None:
            return None, "it opened a CUDA context, but its GPU memory could not be measured"
        if (extra := self.peak - bare) <= 0:
            return False, (
                "it opened a CUDA context, but no sample showed more memory than an empty context "
                "takes. Work that freed all its memory between two samples would look the same"
            )
        more = f"it held {format_size(extra)} more than an empty CUDA context takes"
        if "idle" not in said or "context" in said:
            return True, more
        if extra < _TORCH_KERNELS:
            return False, "torch opened a CUDA context, but never allocated memory on the GPU"
        return None, f"torch allocated nothing on the GPU, but {more}, perhaps for its kernels"

    def _bare_context(self) -> int | None:
        """Measure a process that only opens a context, on the same GPU and in the same way."""
        gpu = next(iter(self._idle))
        if gpu not in _bare_contexts:
            monitor = GpuMonitor([gpu])
            with contextlib.suppress(HarnessError), empty_context(gpu) as pid:
                monitor.sample([pid])
                if monitor.peak:
                    _bare_contexts[gpu] = monitor.peak
        return _bare_contexts.get(gpu)


def _processes(handle: object) -> list[Any]:
    with contextlib.suppress(pynvml.NVMLError):
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v3(handle))
    with contextlib.suppress(pynvml.NVMLError):  # before driver 510
        return list(pynvml.nvmlDeviceGetComputeRunningProcesses_v2(handle))
    return []  # some containers and virtual GPUs list no processes
