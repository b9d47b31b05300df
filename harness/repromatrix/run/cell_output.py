"""`CellOutput`, and reading what a cell's Pythons left in its output folder, which may be torn."""

import json
import math
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from repromatrix.causes.rules import general_advice
from repromatrix.errors import BuildFailedError, ReproMatrixError, UnavailableError
from repromatrix.model import Result, Status
from repromatrix.run.attempt import read_lines
from repromatrix.run.redaction import Redactor
from repromatrix.util.credentials import without_credentials

_FRAME = re.compile(r'File "(?:.*/)?([^"]*)", line (\d+) in (.*)')


@dataclass(frozen=True)
class CellOutput:
    """Holds what a worker returns for a cell. The record files last as long as the worker."""

    result: Result
    log: bytes | None = None
    records: tuple[Path, ...] = ()  # one for each repeat
    is_kept: bool = False  # the result is an earlier one, whose log and records are stored
    exit_status: int = 0  # of an interactive shell
    traces: tuple[Path, ...] = ()  # one for each repeat of a traced cell

    @classmethod
    def of_error(cls, cell_id: str, error: Exception, redact: Redactor) -> "CellOutput":
        """Describe a cell whose command could not be run, or whose result cannot be trusted."""
        status: Status = "unavailable" if isinstance(error, UnavailableError) else "error"
        result, log = Result(cell=cell_id, status=status, evidence=redact(str(error))), None
        if isinstance(error, BuildFailedError):
            failure = {"cause": "build-failure", "advice": general_advice()["build-failure"]}
            result = result.model_copy(update={"status": "fail", **failure})
            log = redact(error.log).encode()
        elif not isinstance(error, (ReproMatrixError, OSError)):
            evidence = f"A bug in repromatrix, whose traceback is in the log: {result.evidence}"
            result = result.model_copy(update={"evidence": without_credentials(evidence)})
            log = redact(without_credentials("".join(traceback.format_exception(error)))).encode()
        return cls(result, log)


def read_entries(path: Path) -> Iterator[dict[str, Any]]:
    for line in read_lines(path):
        try:
            yield json.loads(line)
        except ValueError:
            continue


def read_metrics(output: Path, redact: Redactor) -> dict[str, float | int | str]:
    metrics: dict[str, float | int | str] = {}
    for entry in read_entries(output / "metrics"):
        value = entry["value"]
        is_number = isinstance(value, (int, float)) and math.isfinite(value)
        text = redact(str(value))
        metrics[redact(entry["name"])] = value if is_number and text == str(value) else text
    return metrics


def read_stacks(output: Path) -> list[str]:
    """The stacks of each Python that was still running, the youngest process first."""
    paths = sorted(output.glob("stack-*"), key=lambda path: (len(path.name), path.name))
    return list(filter(None, ("\n".join(read_lines(path)) for path in reversed(paths))))


def where_it_stood(stacks: list[str]) -> str:
    places = []
    for dump in stacks:
        main_thread = re.split(r"(?m)^.*\(most recent call first\):$", dump)[-1]
        frames = [f"{name} ({file}:{line})" for file, line, name in _FRAME.findall(main_thread)]
        places.append(" < ".join(frames[:8]))
    return "; and in ".join(list(dict.fromkeys(filter(None, places)))[:3])
