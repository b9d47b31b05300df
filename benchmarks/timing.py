"""Timing whole commands, in turns, so that a busy moment falls on all of them alike."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from repromatrix.hardware.inventory import cpu_model

BIN = Path(sys.executable).parent
REPROMATRIX = str(BIN / "repromatrix")
ROUNDS = 3
# A small process of its own, since a child's peak memory starts at its parent's.
_STOPWATCH = """
import resource, subprocess, sys, time
started = time.perf_counter()
status = subprocess.call(sys.argv[1], shell=True, stdout=2)
seconds = time.perf_counter() - started
print(status, seconds, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


@contextlib.contextmanager
def scratch(title: str) -> Iterator[Path]:
    """A working folder, with a cache of its own beside it."""
    print(f"\n{title}, on {len(os.sched_getaffinity(0))} cores of {cpu_model()}", flush=True)
    with tempfile.TemporaryDirectory() as name:
        os.environ["REPROMATRIX_CACHE"] = f"{name}/cache"
        os.environ["PATH"] = f"{BIN}:{os.environ['PATH']}"
        Path(name, "work").mkdir()
        with contextlib.ExitStack() as back:
            back.callback(os.chdir, os.getcwd())
            os.chdir(f"{name}/work")
            yield Path(name)


def measure(command: str) -> tuple[float, int]:
    """Seconds, and the largest process's peak bytes. The command must succeed."""
    with tempfile.TemporaryFile() as output:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _STOPWATCH, command], stdout=subprocess.PIPE, stderr=output
        )
        status, seconds, kibibytes = done.stdout.split()
        if int(status):
            output.seek(0)
            sys.exit(f"{command}\n{output.read().decode()[-3000:]}")
    return float(seconds), int(kibibytes) << 10


def in_turns(
    commands: Mapping[str, str], before: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """Prints and returns each one's median. The first is the baseline. One round warms up."""
    times: dict[str, list[float]] = {name: [] for name in commands}
    for _ in range(ROUNDS + 1):
        before()
        for name, command in commands.items():
            times[name].append(measure(command)[0])
    medians = {name: statistics.median(seconds[1:]) for name, seconds in times.items()}
    baseline = next(iter(medians.values()))
    for name, seconds in medians.items():
        print(f"  {name:<28}{seconds:7.2f} s  {seconds / baseline:5.2f} x", flush=True)
    return medians
