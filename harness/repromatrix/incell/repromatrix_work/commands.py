"""A command that the script itself starts, and whose exit status it never reads.

What a library starts is left to that library, since many probe the system with commands that fail.
"""

import os

from . import callers, children, ledger, wrap

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_REDIRECTIONS = ("stdout", "stderr", "capture_output")


class Command(children.Child):
    """Stands for a command. It is created just before the command starts."""

    def __init__(self, arguments: "Any", options: "dict[str, Any]") -> None:
        words = arguments if isinstance(arguments, (list, tuple)) else [arguments]
        self.line = " ".join(map(_as_text, words))
        super().__init__(quoted(self.line), is_silent=any(map(options.get, _REDIRECTIONS)))
        self._raised_before = ledger.pids_that_raised()

    def ended(self, status: int) -> None:
        if self.is_seen or children.is_asked_for(status) or not (status or self._hides_status()):
            return
        from . import shell_words

        status = shell_words.as_signal(status)
        traceback = ledger.traceback_left_since(self._raised_before)
        if shell_words.is_cut_short(status, traceback) or children.is_asked_for(status):
            return
        if traceback or status < 0:
            self.fail(status, traceback)
        elif status and not shell_words.is_harmless(self.line, status):
            # A script that takes another program's output, or hides it, is asking it a question.
            is_question = self.is_silent and not shell_words.runs_python(self.line)
            if not is_question:
                self.fail(status)

    def _hides_status(self) -> bool:
        """A shell gives the status of its last command alone, as in `python train.py | tee log`."""
        return " | " in self.line and "||" not in self.line


def _as_text(word: object) -> str:
    return os.fsdecode(word) if isinstance(word, bytes) else str(word)


def quoted(line: str) -> str:
    program, space, rest = " ".join(line.split()).partition(" ")
    text = os.path.basename(program) + space + rest  # the program's folder differs between cells
    return f"`{text}`" if len(text) <= 80 else f"`{text[:77]}...`"


def watch(subprocess: "Any") -> None:
    wrap(subprocess, "run", _run)
    wrap(subprocess, "call", call)
    wrap(subprocess.Popen, "__init__", _start)
    for name in ("wait", "poll"):
        wrap(subprocess.Popen, name, _wait)
    for kind in (subprocess.Popen, subprocess.CompletedProcess):
        ledger.watch_reads(kind, "returncode", unless_by=("subprocess",))


def _command(arguments: "Any", options: "dict[str, Any]") -> "Command | None":
    if not callers.is_scripts(callers.caller()):
        return None
    return Command(arguments[0] if arguments else options.get("args", ""), options)


def call(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
    """Stands in for `subprocess.call` and `os.system`, which return the status."""
    command = _command(arguments, options)
    status = real(*arguments, **options)
    if command and callers.drops_result(callers.caller()):
        command.ended(children.exit_status(status) if real.__name__ == "system" else status)
    return status


def _run(real: "Any", *arguments: "Any", **options: "Any") -> "Any":
    command = _command(arguments, options)
    completed = real(*arguments, **options)
    if command:
        command.ended(vars(completed).get("returncode", 0))
        if vars(completed).get("returncode"):
            setattr(completed, ledger.WORK, command)
    return completed


def _start(real: "Any", process: "Any", *arguments: "Any", **options: "Any") -> None:
    command = _command(arguments, options)
    real(process, *arguments, **options)
    if command:
        setattr(process, ledger.WORK, command)
        command.started(process.pid)


def _wait(real: "Any", process: "Any", *arguments: "Any", **options: "Any") -> "Any":
    status = real(process, *arguments, **options)
    if status and ledger.work_of(process):
        frame = callers.caller()
        if callers.module_of(frame) != "subprocess" and not callers.drops_result(frame):
            ledger.see(process)
    return status
