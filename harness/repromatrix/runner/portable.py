"""Marking in a cell's text what only the worker knows to be no result: paths, versions and ids."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from repromatrix.backends.base import Launch, Runtime
from repromatrix.model import Gpu

_VERSION = re.compile(r"(?<![\d.])(\d+\.\d+\.\d+(?:\.?[a-z]+\d+)?)(?:\+[\w.]+)?(?!\.?\d)")
# With only two parts, a version is told from a number by the word before it.
_SHORT_VERSION = re.compile(
    r"""(?<![\w-])([A-Za-z_][\w-]*)(['"]?[ :=]+['"v]?)(\d+\.\d+)(?!\.?\w)"""
)
_MAY_HAVE_A_VERSION = re.compile(r"\.\d+\.\d|[ :=]")
_PYTHON_BUILD = re.compile(
    r"(?<=\d>) (?:\|[^|\n]*\| )?\([^()\n]*\d\d:\d\d:\d\d\)\s{1,2}\[[^\]\n]*\]"
    r"|sys\.version_info\([^()\n]*\)"
)
_WARNING_HEADING = re.compile(r":\d+: \w+: .*")
_NVIDIA_SMI = re.compile(r"(?m)^.*\n\+-+\+\n\| NVIDIA-SMI .*\n(?:(?:[|+].*| *)\n)*")
# In a container, a process id is small. It must then be named, or follow a log's time.
_MAY_BE_A_PID = re.compile(
    r"""( (?i:pid|process(?:[ _]id)?)\W{1,3}
        | :\d\d:\d\d(?:[.,]\d+)?\W{1,4}(?:[A-Z]{4,8}\W{1,4})?
        | (?<![\w.,:-])(?=\d{3}) )
        ((?<![\d.,])\d{1,7})(?![\w.])""",
    re.VERBOSE,
)


class Portable:
    """Makes a cell's texts read the same wherever it ran. `table/printed/` knows the marks."""

    def __init__(self, launch: Launch, runtime: Runtime, gpus: Sequence[Gpu], output: Path) -> None:
        self._output = output
        self._places = {str(launch.folder.parent): "<cell>"}
        if os.path.isabs(runtime.python) and runtime.python.count("/") > 3:
            self._places[str(Path(runtime.python).parents[1])] = "<environment>"
        for gpu in gpus:
            self._places[gpu.name] = "<gpu>"
        self._versions = {**runtime.installed.packages, "python": runtime.installed.python}

    def text(self, text: str) -> str:
        for place, mark in self._places.items():
            text = text.replace(place, mark)
        if not _MAY_HAVE_A_VERSION.search(text):  # as a long column of numbers has not
            return text
        versions = {version.partition("+")[0] for version in self._versions.values()}
        text = _VERSION.sub(
            lambda found: f"<version {found[0]}>" if found[1] in versions else found[0], text
        )
        return _SHORT_VERSION.sub(self._mark_short_version, text)

    def stream(self, text: str) -> str:
        pids = {path.name.removeprefix("stack-") for path in self._output.glob("stack-*")}
        text = _PYTHON_BUILD.sub("", self.text(text))
        if "NVIDIA-SMI" in text:  # with which notebooks like to begin
            text = _NVIDIA_SMI.sub("", text)
        if not any(pid in text for pid in pids):
            return text
        return _MAY_BE_A_PID.sub(lambda n: f"{n[1]}<pid {n[2]}>" if n[2] in pids else n[0], text)

    def _mark_short_version(self, found: re.Match[str]) -> str:
        word = found[1].lower().replace("_", "-")
        owners = (
            self._versions.values()
            if "version" in word.split("-")
            else [self._versions.get(word, "")]
        )
        if any(f"{version}.".startswith(f"{found[3]}.") for version in owners):
            return f"{found[1]}{found[2]}<version {found[3]}>"
        return found[0]


def without_warnings(text: str, output: Path) -> str:
    """Take out each Python warning that the cell showed."""
    kept = output / "warnings"
    if not kept.is_file():
        return text
    # There may be thousands, so each is looked up by what follows its file's name.
    by_heading: dict[str, list[tuple[int, str]]] = {}
    for warning in set(kept.read_bytes().decode(errors="backslashreplace").split("\0")):
        if heading := _WARNING_HEADING.search(warning):
            by_heading.setdefault(heading[0], []).append((heading.start(), warning))
    pieces, done = [], 0
    for heading in _WARNING_HEADING.finditer(text):
        for before, warning in by_heading.get(heading[0], ()):
            start = heading.start() - before
            if start >= done and text.startswith(warning, start):
                pieces.append(text[done:start])
                done = start + len(warning)
    return "".join([*pieces, text[done:]])
