"""A cell's processes, found by a mark in their environment, so that detaching does not hide one."""

import contextlib
import getpass
import os
import re
import signal
import time
from pathlib import Path

import psutil

OWNER_VARIABLE = "REPROMATRIX_OWNER"
_SIZE = re.compile(r"(\w+):\s+(\d+) kB")


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        return f"user{os.getuid()}"


class ProcessTree:
    """Tracks the processes whose OWNER_VARIABLE starts with `owner`, and their descendants."""

    def __init__(self, owner: str) -> None:
        self._mark = f"{OWNER_VARIABLE}={owner}".encode()
        self._members: dict[int, psutil.Process] = {}
        self._misses: dict[int, int] = {}
        self._is_unsure = False  # whether the last look met a process in the middle of an exec

    def skip_running(self) -> "ProcessTree":
        """Never examine the processes that exist now, since the tree has not been started yet."""
        self._misses = dict.fromkeys(psutil.pids(), 2)
        return self

    def pids(self) -> list[int]:
        running, self._is_unsure = psutil.pids(), False
        self._misses = {pid: self._misses.get(pid, 0) for pid in running}
        self._members = {pid: p for pid, p in self._members.items() if _is_alive(p)}
        for pid in running:
            # A process is looked at twice: the first look may catch it before its exec.
            if pid not in self._members and self._misses[pid] < 2 and pid != os.getpid():
                self._consider(pid)
        return list(self._members)

    def _consider(self, pid: int) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            variables = Path(f"/proc/{pid}/environ").read_bytes()
            if self._mark in variables or (
                self._members and psutil.Process(pid).ppid() in self._members
            ):
                self._members[pid] = psutil.Process(pid)
            elif not variables and _is_in_exec(pid):
                self._is_unsure = True
                return
        self._misses[pid] += 1

    def memory(self) -> tuple[int, int]:
        """Return the bytes that the members last listed hold, and the bytes of files they map.

        The kernel can drop a file's pages at any time, so they do not count against a limit.
        """
        own = mapped = 0
        for pid in self._members:
            sizes = _sizes(f"/proc/{pid}/status")
            mapped += sizes.get("RssFile", 0)
            held = sizes.get("RssAnon", sizes.get("VmRSS", 0)) + sizes.get("RssShmem", 0)
            if len(self._members) > 1:  # pages that several share are counted once
                shares = _sizes(f"/proc/{pid}/smaps_rollup")
                held = min(held, shares.get("Pss", held) - shares.get("Pss_File", 0))
            own += held
        return own, mapped

    def send(self, number: int) -> bool:
        found = self.pids()
        for process in self._members.values():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
        return bool(found)

    def kill_known(self) -> None:
        """Kill those seen earlier, since an orphan without the mark could not be found again."""
        if any(map(_is_alive, self._members.values())):
            self.kill()

    def kill(self, deadline: float = 30) -> None:
        """Kill until none is left, since a member may fork meanwhile."""
        give_up = time.monotonic() + deadline
        while (self.send(signal.SIGKILL) or self._is_unsure) and time.monotonic() < give_up:
            time.sleep(0.01)


def _is_in_exec(pid: int) -> bool:
    """During an exec, a process reads as having no variables, though it has some."""
    size, code_start, start, end = _addresses(pid)
    # A kernel thread and a zombie have no memory, and some sandboxes show no address at all.
    return size > 0 and (code_start == 0 or start != end) and all(_addresses(os.getpid()))


def _addresses(pid: int) -> list[int]:
    """Return the size of its memory, the start of its code, and the two ends of its variables."""
    after_name = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2]
    fields = dict(enumerate(after_name.split(), 3))  # as `man proc` numbers them
    return [int(fields.get(number, 0)) for number in (23, 26, 50, 51)]


def _sizes(path: str) -> dict[str, int]:
    try:
        with open(path, errors="replace") as file:
            return {name: int(size) << 10 for name, size in _SIZE.findall(file.read())}
    except OSError:
        return {}


def is_running(pid: int) -> bool:
    """Ask with a signal, since /proc may hide other users' processes."""
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A leader that has exited reads as a zombie while its other threads still run.
        dead = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() == 1
        return process.is_running() and not dead
    except psutil.Error:
        return False
