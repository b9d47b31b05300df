"""Running a cell's command once, and watching it."""

import contextlib
import re
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from repromatrix.backends.base import Launch, Process
from repromatrix.backends.processes import ProcessTree
from repromatrix.errors import HarnessError
from repromatrix.hardware.gpu_monitor import GpuMonitor
from repromatrix.model import Case, Gpu
from repromatrix.run.launch import PreparedEnvironment
from repromatrix.run.log import Log
from repromatrix.run.outputs import Outputs
from repromatrix.simulator.host import Activity

# Shorter than making a CUDA context takes, so that no use of a GPU falls between two polls.
_FAST_POLL = 0.05
_SLOW_POLL = 0.25


@dataclass
class Attempt:
    """Holds what was seen of one run of a cell's command. `status` is None if we ended it."""

    output: Path
    status: int | None = None
    seconds: float = 0
    log: str = ""
    timed_out: bool = False
    out_of_memory: bool = False
    free_bytes: dict[str, int] = field(default_factory=dict)  # the least, by writable path
    peak_host: int = 0
    peak_mapped: int = 0
    peak_gpu: int | None = None
    gpu_used: bool | None = False
    gpu_evidence: str | None = None
    missing_output: str | None = None  # says which of the case's `outputs` it did not produce
    output_doubts: Sequence[str] = ()
    activity: Activity | None = None  # on simulated cards

    def add_activity(self, activity: Activity) -> None:
        self.activity = activity
        self.gpu_used = activity.launches > 0 or activity.saw("allocated")
        self.gpu_evidence = None if self.gpu_used else "it never used its simulated GPU"


def run_attempt(
    case: Case,
    environment: PreparedEnvironment,
    launch: Launch,
    gpus: Sequence[Gpu],
    stop: threading.Event,
) -> Attempt:
    seen, log = Attempt(Path(launch.variables["REPROMATRIX_OUTPUT"])), Log()
    seen.free_bytes = {mount.path: sys.maxsize for mount in launch.mounts if mount.writable}
    monitor = GpuMonitor(gpus) if gpus else None
    outputs = Outputs(case, launch, environment.runtime, gpus)
    launch = replace(launch, splits_streams=bool(outputs.streams))

    def write(chunk: bytes, is_stdout: bool) -> None:
        log.write(chunk, is_stdout)
        outputs.write(chunk, is_stdout)

    tree = ProcessTree(launch.owner).skip_running()
    process = environment.backend.start(environment.runtime, launch, write)
    try:
        _watch(case, process, tree, monitor, seen, stop)
        if seen.timed_out:
            _collect_stacks(process, seen.output)
    finally:
        seen.out_of_memory |= process.close()
        tree.kill_known()
    seen.log = log.text()
    if seen.status == 0:
        seen.missing_output = outputs.collect(seen.output)
        seen.output_doubts = outputs.doubts

    exits = re.findall(r"(?m)^(\d+) (\d+) (\w+)$", "\n".join(read_lines(seen.output / "exits")))
    for peak, mapped, _ in exits:
        # A Python's own peak includes mapped files, and the user's may be of any size.
        held = int(peak) - max(int(mapped), seen.peak_mapped)
        seen.out_of_memory |= held > (case.memory or held) and not launch.has_users_paths
        seen.peak_host = max(seen.peak_host, int(peak))
    if monitor:
        seen.peak_gpu = monitor.peak
        seen.gpu_used, seen.gpu_evidence = monitor.evidence([gpu for _, _, gpu in exits])
    return seen


def read_lines(path: Path) -> list[str]:
    return path.read_text(errors="replace").splitlines() if path.is_file() else []


def _watch(
    case: Case,
    process: Process,
    tree: ProcessTree,
    monitor: GpuMonitor | None,
    seen: Attempt,
    stop: threading.Event,
) -> None:
    started = time.monotonic()
    interval = _FAST_POLL if monitor or case.memory else _SLOW_POLL
    next_memory_poll = started
    while True:
        seen.status = process.wait(interval)
        now = time.monotonic()
        seen.seconds = now - started
        for path, least in seen.free_bytes.items():
            with contextlib.suppress(FileNotFoundError):
                seen.free_bytes[path] = min(least, shutil.disk_usage(path).free)
        if seen.status is not None:
            return
        if stop.is_set():
            raise HarnessError("The run was stopped.")
        pids = tree.pids()
        if monitor:
            waiting = list(seen.output.glob("measure-*"))  # Pythons that are about to exit
            monitor.sample(tree.pids() if waiting else pids)
            for request in waiting:
                request.unlink()
        if now >= next_memory_poll:
            own, mapped = tree.memory()
            seen.peak_host = max(seen.peak_host, own)
            seen.peak_mapped = max(seen.peak_mapped, mapped)
            # Counting shared pages is slow for large processes: keep it under a tenth of the time.
            next_memory_poll = now + 10 * (time.monotonic() - now)
        seen.out_of_memory = seen.peak_host > (case.memory or seen.peak_host)
        seen.timed_out = seen.seconds >= case.timeout
        if seen.out_of_memory or seen.timed_out:
            return


def _collect_stacks(process: Process, output: Path) -> None:
    """Ask every Python in the cell for its stack, and wait until they have stopped writing."""
    process.ask_for_stacks()
    written = 0
    for _ in range(20):
        time.sleep(0.1)
        before, written = written, sum(path.stat().st_size for path in output.glob("stack-*"))
        if written and written == before:
            return
