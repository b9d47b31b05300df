"""Running a notebook's shell lines so that any command in them that fails is noticed."""

import codecs
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from typing import Any, List, Optional, Tuple

from . import failed_work, processes

# Bash notes each command that fails outside `if`, `&&` and `||`, and before each command, how the
# last pipeline went. It is all on one line, so that the lines of the code keep their numbers.
_TRAPS = (
    r"""set -E; trap 'printf "%s\0" "failed;$?;$LINENO;$BASH_COMMAND" >>NOTES' ERR; """
    r"""trap 'printf "%s\0" "next;${PIPESTATUS[*]};$LINENO;$BASH_COMMAND" >>NOTES' DEBUG; :; """
)
_READS_STATUS = re.compile(r"\$\?|\$\{?PIPESTATUS|\bset \+e\b")
_BRANCH = re.compile(r"(?:^|;)\s*(?:if|elif|while|until|!)\s")
_CONDITION = re.compile(r"\[\[? |test |\(\(")
_MOST_KEPT = 1 << 16  # characters of output, in which to find the cause


class ShellError(Exception):
    def __init__(self, command: str, status: int, output: str) -> None:
        self.command, self.status, self.output = processes.quoted(command), status, output
        super().__init__(f"{self.command} exited with status {status}")

    def report(self, cell: str) -> None:
        failed_work.report(f"{cell}: {self.command}", self.status, self.output, "failed-shell-line")


class ShellLine:
    """Runs a line or a cell of shell code, and holds how it went."""

    def __init__(self, code: str, arguments: List[str], is_captured: bool) -> None:
        self._code, self._is_captured = code, is_captured
        self.output = ""  # all of it if it is captured, or else the end of its errors
        bash, raised_before = shutil.which("bash"), processes.pids_that_raised()
        with tempfile.NamedTemporaryFile() as notes:
            if bash:  # one more command, to learn how the last pipeline went
                code = _TRAPS.replace("NOTES", shlex.quote(notes.name)) + code + "\n\nexit"
            self.status = self._run([bash or "sh", "-c", code, "sh", *arguments])
            self._notes = notes.read().decode(errors="replace").split("\0")[:-1]
        self._traceback = processes.traceback_left_since(raised_before)  # wherever its output went

    def error(self) -> Optional[ShellError]:
        for command, status in self._failures():
            traceback = self._traceback if status in (1, 120) else ""  # 120 if it cannot flush
            is_cut_short = processes.is_cut_short(status, traceback)
            if status and not is_cut_short and not processes.is_harmless(command, status):
                return ShellError(command, status, traceback or self.output[-_MOST_KEPT:])
        return None

    def _run(self, command: List[str]) -> int:
        errors = subprocess.STDOUT if self._is_captured else subprocess.PIPE
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors)
        failed_work.see(process)  # `error` judges it
        copiers = []
        # Through Python's own streams, where `%%capture` can take them.
        for pipe, stream in ((process.stdout, sys.stdout), (process.stderr, sys.stderr)):
            if pipe:
                arguments = pipe, stream, pipe is process.stderr
                copiers.append(threading.Thread(target=self._copy, args=arguments, daemon=True))
                copiers[-1].start()
        status = process.wait()
        for copier in copiers:
            copier.join(2)  # a command that was left in the background keeps the pipe open
        return status

    def _copy(self, pipe: Any, stream: Any, is_stderr: bool) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        for chunk in iter(lambda: os.read(pipe.fileno(), 1 << 16), b""):
            text = decoder.decode(chunk)
            if self._is_captured:
                self.output += text
                continue
            if is_stderr:
                self.output = (self.output + text)[-_MOST_KEPT:]
            stream.write(text)
        pipe.close()

    def _failures(self) -> List[Tuple[str, int]]:
        """List each command whose status nothing in the code acts on, with that status."""
        if not self._notes or _READS_STATUS.search(self._code):
            return [(self._code, self.status)]
        lines = self._code.split("\n")
        first_line = int(self._notes[0].split(";")[2])  # which is 0 or 1, by Bash's release
        failures = []
        started: List[str] = []
        statuses_before, line_before = "0", 0
        for note in self._notes:
            kind, statuses, number, command = note.split(";", 3)
            if kind == "failed":
                failures.append((command, int(statuses)))
                continue
            line = int(number) - first_line
            # Within a pipeline, the statuses are still those of the one before.
            if statuses != statuses_before and _hides_failures(lines[line_before : line + 1]):
                each = list(map(int, statuses.split()))
                for ran, status in zip(started[-len(each) :], each):
                    if not _CONDITION.match(ran):
                        failures.append((_with_skipped(ran, status, lines[line_before]), status))
            started.append(command)
            statuses_before, line_before = statuses, line
        last = started[-2] if started[-1] == "exit" else started[-1]
        if not _CONDITION.match(last):
            failures.append((self._code if last == ":" else last, self.status))
        return failures


def _with_skipped(command: str, status: int, line: str) -> str:
    """In `nvidia-smi && python train.py`, a failure that is harmless by itself costs the work."""
    if processes.is_question(command, status) or not processes.is_harmless(command, status):
        return command
    chain = re.search(re.escape(command) + r"\s*&&[^;]*", line)
    return chain.group() if chain else command


def _hides_failures(lines: List[str]) -> bool:
    """Whether a command that starts on the first line is in a pipe or an `&&`, with no fallback."""
    text = "\n".join(lines)
    return ("|" in text or "&&" in text) and "||" not in text and not _BRANCH.search(lines[0])
