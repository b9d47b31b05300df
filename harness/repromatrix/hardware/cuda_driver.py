"""CUDA's driver API, called in a helper process so that the harness never holds a context."""

import contextlib
import ctypes
import os
import select
import subprocess
import sys
import uuid
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from repromatrix.errors import HarnessError
from repromatrix.util.verbose import announced, run_command

if TYPE_CHECKING:
    from repromatrix.model import Gpu

DEADLINE = 120
_HELPER = (sys.executable, "-m", "repromatrix.hardware.cuda_driver")
_DRIVER_LIBRARIES = ("libcuda.so*", "libcudadebugger.so*", "libnvidia-*.so*")
_BY_BUS = {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
ALL = -1  # as `leave_free`: open a CUDA context, and allocate nothing
_CONTEXT = 1 << 30  # about the most that the helper's own context takes


def visible_device_variables(uuids: Sequence[str]) -> dict[str, str]:
    """Return the environment variables that limit a process to these GPUs.

    They use CUDA's device numbers (not NVML's), because torch 1.13 and vLLM fail on a UUID.
    """
    numbers = _numbers_by_bus() if uuids else {}
    if uuids and all(uuid in numbers for uuid in uuids):
        setting = ",".join(numbers[uuid] for uuid in uuids)
        # CUDA lists each MIG instance, so a place in its list need not be a GPU's number.
        if _picked_by(setting) == tuple(uuids):
            return _BY_BUS | {"CUDA_VISIBLE_DEVICES": setting}
    return {"CUDA_VISIBLE_DEVICES": ",".join(uuids)}


@cache
def _picked_by(setting: str) -> tuple[str, ...]:
    return tuple(visible_uuids(os.environ | _BY_BUS | {"CUDA_VISIBLE_DEVICES": setting}))


@cache
def _numbers_by_bus() -> dict[str, str]:
    unlimited = os.environ | _BY_BUS
    unlimited.pop("CUDA_VISIBLE_DEVICES", None)
    return {uuid: str(number) for number, uuid in enumerate(visible_uuids(unlimited))}


def visible_uuids(variables: dict[str, str] | None = None) -> list[str]:
    """List the GPUs that CUDA would use, in its order. Empty if CUDA cannot be asked."""
    try:
        helper = run_command(_HELPER, cwd="/", env=variables, timeout=DEADLINE)
    except subprocess.TimeoutExpired:
        return []
    return helper.stdout.split() if helper.returncode == 0 else []


@contextlib.contextmanager
def holding_memory(gpus: Sequence["Gpu"], leave_free: int | None) -> Iterator[int | None]:
    """Hold all but `leave_free` bytes of each GPU, in a helper process.

    Yield its id, or None if there was nothing to hold.
    """
    if leave_free is None or all(gpu.memory <= leave_free for gpu in gpus):
        yield None
        return
    command = [*_HELPER, str(leave_free)]
    with (
        announced(command),
        subprocess.Popen(
            command,
            cwd="/",  # so that no file of the user's is imported
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)},
            text=True,
        ) as helper,
    ):
        assert helper.stdout
        try:
            ready = select.select([helper.stdout], [], [], DEADLINE)[0]
            reply = helper.stdout.readline().strip() if ready else "no answer"
            if reply == "no surplus":
                helper.wait()  # for its context to go
                yield None
                return
            if reply != "holding":
                raise HarnessError(f"gpu_memory could not be set up: {reply}")
            yield helper.pid
            if helper.poll() is not None:
                raise HarnessError("The process that holds memory back for gpu_memory died.")
        finally:
            helper.kill()


def driver_libraries() -> list[Path]:
    """List the driver's libraries, if this host finds them through LD_LIBRARY_PATH."""
    libraries: list[Path] = []
    for entry in filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":")):
        folder = Path(entry).absolute()
        if folder.name != "stubs" and os.path.exists(folder / "libcuda.so.1"):
            for pattern in _DRIVER_LIBRARIES:
                libraries += folder.glob(pattern)
            break
    return libraries


def _call(driver: ctypes.CDLL, function: str, *arguments: object) -> None:
    if code := getattr(driver, function)(*arguments):
        sys.exit(f"{function} gave CUDA error {code}.")


def _hold_surplus(driver: ctypes.CDLL, device: int, leave_free: int) -> None:
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    _call(driver, "cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    if leave_free == ALL:
        return
    _call(driver, "cuCtxSetCurrent", context)
    _call(driver, "cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    if free.value < leave_free:
        # NVML's total includes reserved memory, so this card may already be of the wanted size.
        if total.value < leave_free + _CONTEXT:
            sys.exit("no surplus")
        sys.exit(f"only {free.value >> 20} MiB of the GPU is free. Stop what else is using it.")
    if surplus := free.value - leave_free:
        _call(driver, "cuMemAlloc_v2", ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(surplus))


def _main(arguments: list[str]) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        sys.exit(str(error))
    count = ctypes.c_int()
    _call(driver, "cuInit", 0)
    _call(driver, "cuDeviceGetCount", ctypes.byref(count))
    for device in range(count.value):
        if arguments:
            _hold_surplus(driver, device, int(arguments[0]))
        else:
            raw = ctypes.create_string_buffer(16)
            _call(driver, "cuDeviceGetUuid", raw, device)
            print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    if arguments:
        print("holding", flush=True)
        sys.stdin.read()  # until the harness ends


if __name__ == "__main__":
    _main(sys.argv[1:])
