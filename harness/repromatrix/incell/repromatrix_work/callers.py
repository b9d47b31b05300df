"""Telling the script's own code from a library's, and what a caller does with a result."""

import os
import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + "/"
_STANDARD = (os.path.dirname(os.__file__) + "/", "<frozen ")


def is_installed(path: str) -> bool:
    return "/site-packages/" in path or "/dist-packages/" in path


def is_standard(frame: "Any") -> bool:
    path: str = frame.f_code.co_filename
    return path.startswith((_OURS, *_STANDARD)) and not is_installed(path)


def is_scripts(frame: "Any") -> bool:
    return bool(frame) and not is_standard(frame) and not is_installed(frame.f_code.co_filename)


def caller() -> "Any":
    """Return the frame that called the function which we have wrapped, if Python code did."""
    frame: Any = sys._getframe()
    while frame and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return frame


def module_of(frame: "Any") -> str:
    return str(frame.f_globals.get("__name__")) if frame else ""


def is_for_a_library() -> bool:
    """Whether an installed package asked for the current call, through the standard library."""
    frame = caller()
    while frame and is_standard(frame):
        frame = frame.f_back
    return bool(frame) and not is_scripts(frame)


def drops_result(frame: "Any") -> bool:
    """Whether this frame ignores the value of the call that it is making.

    So does `while process.poll() is None`, for all that it tells of how the process ended.
    """
    while frame:
        step, argument, following = _next_steps(frame)
        if step == "LOAD_CONST" and following in ("IS_OP", "COMPARE_OP"):
            return frame.f_code.co_consts[argument] is None
        if step != "RETURN_VALUE":
            return step == "POP_TOP" or step.endswith("_NONE")
        if frame.f_code.co_name == "<module>":  # a notebook only shows a cell's last value
            return ".ipynb, cell " in frame.f_code.co_filename
        frame = frame.f_back
    return False


def _next_steps(frame: "Any") -> "tuple[str, int, str]":
    """Return the instruction that follows the current call, its argument, and the one after."""
    names = __import__("opcode").opname
    code = frame.f_code.co_code[frame.f_lasti + 2 :].lstrip(b"\0")  # caches, from Python 3.11
    return names[code[0]], code[1], names[code[2]] if len(code) > 2 else ""
