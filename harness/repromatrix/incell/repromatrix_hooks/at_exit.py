"""What a Python can tell as it exits: its use of the GPU, and the settings that move numbers."""

import contextlib
import json
import os
import re
import sys
import time
import warnings
from typing import Any

from . import OUTPUT, append


def gpu_use() -> str:
    """Return `allocated` or `idle` if torch knows, and otherwise `context` or `none`."""
    by_torch = _ask_torch()
    if by_torch == "allocated":
        return by_torch
    if not _has_context():
        return "none"
    # The harness removes this file once it has measured our GPU memory, while we still hold it.
    name = f"measure-{os.getpid()}"
    append(name, "")
    give_up = time.monotonic() + 5
    while os.path.exists(f"{OUTPUT}/{name}") and time.monotonic() < give_up:
        time.sleep(0.01)
    return by_torch or "context"


def _ask_torch() -> str:
    cuda: Any = sys.modules.get("torch.cuda")
    with contextlib.suppress(Exception):  # whatever state a failure has left torch in
        if cuda and cuda.is_initialized():
            for device in range(cuda.device_count()):
                if cuda.max_memory_allocated(device):
                    return "allocated"
                # A program can reset the peak, but not the total of all that was ever reserved.
                stats = cuda.memory_stats(device) if hasattr(cuda, "memory_stats") else {}
                if stats.get("reserved_bytes.all.allocated"):
                    return "allocated"
            return "idle"
    return ""


def _has_context() -> bool:
    with open("/proc/self/maps", "rb") as maps:
        if b"/libcuda.so" not in maps.read():
            return False
    import ctypes

    driver = ctypes.CDLL("libcuda.so.1")
    count, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))  # leaves 0 if CUDA was never started
    for ordinal in range(count.value):
        driver.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            return True
    return False


def write_torch_settings() -> None:
    torch = sys.modules["torch"]
    backends: Any = getattr(torch, "backends", None)
    readers: dict[str, Any] = {
        "matmul_tf32": lambda: _allows_tf32(backends.cuda.matmul),
        "cudnn_tf32": lambda: _allows_tf32(backends.cudnn),
        "matmul_precision": lambda: torch.get_float32_matmul_precision(),
        "deterministic": lambda: torch.are_deterministic_algorithms_enabled(),
        "cudnn_enabled": lambda: backends.cudnn.enabled,
        "cudnn_benchmark": lambda: backends.cudnn.benchmark,
        "cudnn_deterministic": lambda: backends.cudnn.deterministic,
        # Asking would load cuDNN in a process that never used it.
        "cudnn_version": lambda: backends.cudnn.version() if torch.cuda.is_initialized() else None,
        "mkldnn_enabled": lambda: backends.mkldnn.is_available() and backends.mkldnn.enabled,
        "cpu_capability": lambda: _cpu_capability(torch),
        "threads": lambda: torch.get_num_threads(),
        "default_dtype": lambda: str(torch.get_default_dtype()).replace("torch.", ""),
    }
    settings = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name, read in readers.items():
            with contextlib.suppress(Exception):  # each release has only some of them
                value = read()
                if value is not None:
                    settings[name] = value
    append("settings", json.dumps(settings) + "\n")


def _allows_tf32(backend: Any) -> Any:
    if os.environ.get("NVIDIA_TF32_OVERRIDE") == "0":
        return False
    try:
        return bool(backend.allow_tf32)
    except RuntimeError:  # torch refuses the old switch once the case has used the new one
        return getattr(backend, "conv", backend).fp32_precision == "tf32"


def _cpu_capability(torch: Any) -> object:
    with contextlib.suppress(AttributeError):  # new in torch 2.1
        return torch.backends.cpu.get_cpu_capability()
    if torch.version.cuda and not torch.cuda.is_initialized():  # `show` would start CUDA
        return None
    return re.findall(r"CPU capability usage: (.+)", torch.__config__.show())[0]
