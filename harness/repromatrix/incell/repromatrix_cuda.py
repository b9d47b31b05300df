"""A program that lists CUDA's devices or, given a number of bytes, holds all but that of each.

It runs beside a cell, for the harness or in an exported image.
"""

import ctypes
import sys
import uuid
from typing import Iterable

# With -S, no `sitecustomize` of the host's runs.
COMMAND = (sys.executable, "-I", "-S", __file__)
ALL = -1  # as the bytes to leave free: open a CUDA context, and allocate nothing
HOLDING, NO_SURPLUS = "holding", "no surplus"
_REPLY = "repromatrix reply: "  # the loader and preloaded libraries may print too
_CONTEXT = 1 << 30  # about the most that our own context takes


def read_reply(lines: Iterable[str]) -> str:
    for line in lines:
        if _REPLY in line:
            return line.partition(_REPLY)[2].strip()
    return "no answer"


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    code = getattr(driver, function)(*arguments)
    if code:
        raise OSError(f"{function} gave CUDA error {code}.")


def _hold_surplus(driver: ctypes.CDLL, device: int, leave_free: int) -> None:
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    if leave_free == ALL:
        return
    _call(driver, "cuCtxSetCurrent", context)
    _call(driver, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    surplus = free.value - leave_free
    if surplus > 0:
        _call(driver, "cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(surplus))
    elif surplus < 0:
        # NVML's total includes reserved memory, so this card may already be of the wanted size.
        if total.value < leave_free + _CONTEXT:
            raise OSError(NO_SURPLUS)
        raise OSError(f"only {free.value >> 20} MiB of the GPU is free. Stop what else uses it.")


def _main() -> None:
    driver, count, uuids = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), []
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    if len(sys.argv) > 1:
        for device in range(count.value):
            _hold_surplus(driver, device, int(sys.argv[1]))
        print(_REPLY + HOLDING, flush=True)
        sys.stdin.read()  # until its parent ends
        return
    for device in range(count.value):
        raw = ctypes.create_string_buffer(16)
        _call(driver, "cuDeviceGetUuid", raw, device)
        uuids.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    print(_REPLY + " ".join(uuids))


if __name__ == "__main__":
    try:
        _main()
    except OSError as error:
        print(f"{_REPLY}{error}")
        sys.exit(1)
