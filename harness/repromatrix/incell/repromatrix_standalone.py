"""Runs the cell of an exported image, where there is no harness to watch it and judge it.

Its arguments are the cell's command, and `run/standalone.py` writes the rest to `cell.json`.
"""

import json
import math
import os
import re
import shlex
import shutil
import signal
import struct
import subprocess
import sys
import tempfile
import threading
import time
from fnmatch import fnmatchcase
from itertools import islice
from pathlib import Path
from typing import Any, Dict, Iterator, List, NoReturn, Optional, Tuple

if __name__ == "__main__":  # in an image, it stands at the top level
    cuda: Any = __import__("repromatrix_cuda")

CASE, SCRATCH = "/case", "/tmp/repromatrix-cell"  # the latter stands for a new folder
TIMED_OUT, COULD_NOT_START = 124, 125  # as `timeout` and `docker run` have them
# From NumPy's type strings to those of `struct`. A complex number is read as two floats.
_NUMBERS = {
    "f2": "e", "f4": "f", "f8": "d", "c8": "f", "c16": "d", "b1": "?",
    "i1": "b", "i2": "h", "i4": "i", "i8": "q", "u1": "B", "u2": "H", "u4": "I", "u8": "Q",
}  # fmt: skip


def say(text: str) -> None:
    print(f"[repromatrix] {text}", file=sys.stderr, flush=True)


def end(status: int, text: str) -> NoReturn:
    say(text)
    sys.exit(status)


class Cell:
    """One run of the command, in a folder that belongs to whoever started the container."""

    def __init__(self) -> None:
        scratch = tempfile.mkdtemp(prefix="cell-")
        text = Path(__file__).with_name("cell.json").read_text()
        self.spec = json.loads(text.replace(SCRATCH, scratch))
        self.variables = dict(os.environ, **self.spec["variables"])
        self.work, self.output = Path(scratch, "work"), Path(scratch, "output")
        for name in ("work", "output", "home", "tmp"):
            os.mkdir(f"{scratch}/{name}")
        self.timeout = float(os.environ["REPROMATRIX_TIMEOUT"])
        self.tails = {"stdout": b"", "stderr": b""}

    def lay_out(self) -> None:
        for mount in self.spec["mounts"]:
            if not os.path.exists(mount):
                raise OSError(f"it needs data that is not in the image. Add -v FOLDER:{mount}")
        self._copy(Path(CASE), self.work)
        for name, target in self.spec["links"].items():
            if not os.path.lexists(self.work / name):
                (self.work / name).parent.mkdir(parents=True, exist_ok=True)
                (self.work / name).symlink_to(target)
        self.old_outputs = {name: self._written(name) for name in self.spec["outputs"]}

    def _copy(self, source: Path, copy: Path) -> None:
        if source.is_file():
            shutil.copy(source, copy)
        elif source.is_dir():
            copy.mkdir(exist_ok=True)
            for path in source.iterdir():
                if str(path) not in self.spec["mounts"]:
                    self._copy(path, copy / path.name)

    def take_gpus(self) -> None:
        def ask(*arguments: str) -> str:
            pipe, command = subprocess.PIPE, [*cuda.COMMAND, *arguments]
            self.helper = subprocess.Popen(command, stdin=pipe, stdout=pipe, errors="replace")
            return str(cuda.read_reply(self.helper.stdout))

        reply, needed = ask(), self.spec["gpus"]
        if reply.count("GPU-") < needed:
            raise OSError(f"it needs {needed} GPU(s). Add --gpus all. CUDA said: {reply}")
        if self.spec["gpu_memory"]:
            reply = ask(str(self.spec["gpu_memory"]))
            if reply not in (cuda.HOLDING, cuda.NO_SURPLUS):
                raise OSError(f"gpu_memory could not be set up: {reply}")

    def run(self, command: List[str]) -> int:
        """Return the exit status as a shell gives it. Exit if the command hangs."""
        child = subprocess.Popen(
            ["/bin/sh", "-c", 'exec "$@"', "sh", *command],
            cwd=self.work,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
        for name in self.tails:
            threading.Thread(target=self._pass_on, args=(child, name), daemon=True).start()
        status = self._wait(child.pid)
        for thread in threading.enumerate():
            if thread.daemon:
                thread.join(2)  # a process that it left behind may hold the pipe open
        return 128 + os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)

    def _pass_on(self, child: Any, stream: str) -> None:
        for chunk in iter(lambda: os.read(getattr(child, stream).fileno(), 4096), b""):
            os.write(getattr(sys, stream).fileno(), chunk)
            self.tails[stream] = self.tails[stream][-(1 << 16) :] + chunk

    def _wait(self, child: int) -> int:
        give_up = time.monotonic() + self.timeout
        while time.monotonic() < give_up:
            pid, status = os.waitpid(-1, os.WNOHANG)  # as process 1, we inherit its orphans
            if pid == child:
                return status
            for request in self.output.glob("measure-*"):  # see repromatrix_hooks/at_exit.py
                request.unlink()
            time.sleep(0 if pid else 0.05)
        stacks = sorted(self.output.glob("stack-*"))
        for path in stacks:
            pid = int(path.name.partition("-")[2])
            if os.path.exists(f"/proc/{pid}"):
                os.kill(pid, self.spec["stack_signal"])
        time.sleep(1)
        for path in stacks:
            sys.stderr.write(self._read(path.name))
        longer = "For a longer wait, add -e REPROMATRIX_TIMEOUT=SECONDS"
        end(TIMED_OUT, f"fail: still running after {self.timeout:g} s. {longer}")

    def _read(self, name: str) -> str:
        path = self.output / name
        return path.read_text(errors="replace") if path.exists() else ""

    def _written(self, pattern: str) -> Dict[Path, int]:
        """Return when each file of one of the case's `outputs` was last written."""
        times = {}
        named = [self.work / pattern] if (self.work / pattern).exists() else self.work.glob(pattern)
        for match in named:
            for path in filter(Path.is_file, [match, *match.glob("**/*")]):
                times[path] = path.stat().st_mtime_ns
        return times

    def show_records(self) -> Optional[str]:
        """Print the last step of each record. Return what is wrong with them, if anything is."""
        last, names, problem = {}, set(), None
        steps: Dict[str, int] = {}
        for header, data in _records(self.output / "records"):
            name = header["name"]
            names |= {name, header["root"]}
            last[name], steps[name] = (header, data), steps.get(name, -1) + 1
            if header["finite"] and not all(map(math.isfinite, _numbers(header, data))):
                problem = problem or f"record '{name}' is not finite at step {steps[name]}"
        for name, (header, data) in last.items():
            shown = " ".join(map(str, islice(_numbers(header, data), 6)))
            shown = shown or repr(data[:200].decode(errors="replace"))
            say(f"record '{name}', step {steps[name]}, shape {header['shape']}: {shown}")
        for wanted in self.spec["records"]:
            if wanted not in names and not any(fnmatchcase(name, wanted) for name in names):
                problem = problem or f"it did not record '{wanted}'"
        return problem

    def quiet_failures(self) -> Iterator[str]:
        """Yield what `run/outcome.py` holds against a command that exited 0."""
        for entry in self._read("failed-work").split("\0")[:-1]:
            _, what, output = entry.split("\n", 2)
            yield f"{what} failed\n{output}".strip()
        log = b"\n".join(self.tails.values()).decode(errors="replace")
        for pattern, meaning in self.spec["signs"].items():
            if re.search(pattern, log):
                yield meaning
        if (self.output / "running").exists():
            yield "native code ended the process before the script's end"
        for name, old in self.old_outputs.items():
            if not self.tails.get(name, b"").strip() and self._written(name) == old:
                yield f"it wrote nothing to {name}"
        if "REPROMATRIX_SUITE" in self.variables:
            yield from _suite_failures(list(map(json.loads, self._read("tests").splitlines())))
        exits = [line.split() for line in self._read("exits").splitlines()]
        for peak, mapped, _ in exits:
            if int(peak) - int(mapped) > (self.spec["memory"] or math.inf):
                yield f"it took {int(peak) >> 20} MiB, which is over its memory limit"
        if self.spec["gpus"] and {gpu_use for _, _, gpu_use in exits} == {"none"}:
            yield "it never used its GPU"


def _suite_failures(events: List[Any]) -> Iterator[str]:
    for event in events:
        if event["event"] in ("thread", "failed", "interrupted"):
            yield event["text"]
        if event.get("outcome") == "failed":  # a plugin or a conftest.py may clear the status
            yield f"{event['id']} failed"
    if {"event": "finished"} not in events:
        yield "pytest never reached its end"
    if not any((e.get("when"), e.get("outcome")) == ("call", "passed") for e in events):
        yield "no test ran"


def _records(path: Path) -> Iterator[Tuple[Any, bytes]]:
    path.touch()
    with path.open("rb") as file:
        for line in file:
            header = json.loads(line)
            yield header, file.read(header["bytes"])


def _numbers(header: Any, data: bytes) -> Iterator[float]:
    order, kind = header["layout"][0].replace("|", "="), header["layout"][1:]
    if header["dtype"] != "str" and kind in _NUMBERS:
        for (number,) in struct.iter_unpack(order + _NUMBERS[kind], data):
            yield number


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # process 1 has no default action for a signal
        signal.signal(stop, lambda number, _: os._exit(128 + number))
    try:
        cell = Cell()
        for line in cell.spec["about"]:
            say(line)
        cell.lay_out()
        if cell.spec["gpus"]:
            cell.take_gpus()
    except (OSError, ValueError) as error:
        end(COULD_NOT_START, f"error: the cell did not start: {error}")
    say(f"params: {cell.variables['REPROMATRIX_PARAMS']}")
    say(f"$ {' '.join(map(shlex.quote, sys.argv[1:]))}")
    status = cell.run(sys.argv[1:])
    try:
        problem = cell.show_records()
    except (ValueError, struct.error):
        problem = "a record was cut off while it was being written"
    if 128 < status < 160:
        end(status, f"fail: killed by {signal.Signals(status - 128).name}")
    if status:
        end(status, f"fail: exit status {status}")
    problem = next(cell.quiet_failures(), problem)
    if problem:
        end(1, f"fail: exited 0, but {problem}")
    say("pass: it ran to its end. Its numbers were compared with no other cell's.")


if __name__ == "__main__":
    main()
