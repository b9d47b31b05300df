"""Which failures of a command are only an answer, and no failure of the work."""

import re

_PREFIX = r"(?:\w+=\S*\ +|sudo\ +|time\ +)*(?:\S*/)?"
# These describe the machine, or tidy up. On a CPU, `nvidia-smi` is not even there.
_NO_WORK = re.compile(
    _PREFIX
    + r"""(?:
        (?:nvidia-smi|rocm-smi|gpustat|lspci|lscpu|lsb_release|free|df|tree|clear|echo
          |pkill|killall|rm|rmdir|mkdir
          |(?:\S+\ -m\ |uv\ )?(?:pip3?|conda)\ (?:list|freeze|info))(?:\s|$)
      | (?:cat|ls|head)\ (?:-\S+\ )*/(?:proc|sys|etc|dev|usr/local/cuda)
      | (?:nvcc|gcc|g\+\+|cc|clang|cmake|java|conda)\ (?:--?version|-V)(?:\s|$)
    )""",
    re.VERBOSE,
)
# These answer "no" with status 1.
_QUESTION = re.compile(
    _PREFIX + r"(?:[ef]?grep|rg|which|whereis|type|command -[vV]|pgrep|(?:\S+ -m )?pip3? show)\s"
)
_PYTHON = re.compile(_PREFIX + r"python[\d.]*\s")
_QUOTED = re.compile(r"""("[^"]*"|'[^']*')""")
_SIGPIPE = 13


def is_harmless(line: str, status: int) -> bool:
    """A line's status is that of its last statement, in which any part of an `&&` may fail."""
    unquoted = _QUOTED.sub("text", line)
    statement = re.split(r"\|\||;|\n", unquoted.strip().rstrip(";"))[-1]
    for pipeline in statement.split("&&"):
        command = pipeline.rpartition("|")[2].strip()
        if not (_NO_WORK.match(command) or is_question(command, status)):
            return False
    return True


def is_question(command: str, status: int) -> bool:
    return status == 1 and bool(_QUESTION.match(command))


def runs_python(line: str) -> bool:
    return bool(_PYTHON.match(line))


def as_signal(status: int) -> int:
    """A shell gives 128 plus the signal that killed its command. Make that negative."""
    return 128 - status if 128 < status < 160 else status


def is_cut_short(status: int, traceback: str) -> bool:
    """Whether a command was stopped by its reader, as in `cat log | head`."""
    return status == -_SIGPIPE or traceback.rstrip().endswith("Broken pipe")
