"""`explain`: find the cause and the environment in anyone's log."""

import dataclasses
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from repromatrix.cli.options import JsonOption
from repromatrix.errors import UsageError
from repromatrix.packages.frameworks import plain_name
from repromatrix.tools.explain.environment import ReportedEnvironment
from repromatrix.tools.explain.explanation import Explanation, explain, read_pasted
from repromatrix.tools.explain.versions import WELL_KNOWN
from repromatrix.util.text import printable

_SHORT_LIST = 12


def command(
    log: Annotated[
        Path | None, typer.Argument(metavar="[FILE]", help="A log or a report. [default: stdin]")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Read a log or a bug report, and print the cause, a likely fix and the environment."""
    if log is None and (sys.stdin is None or sys.stdin.isatty()):
        raise UsageError("Name a log, pipe one in, or give - to paste it and end with Ctrl-D.")
    explanation = explain(read_pasted(log))
    if not as_json:
        # Lines are not wrapped, so that the evidence can be searched for in the log.
        print("\n".join(f"{label:<10}{text}" for label, text in _rows(explanation) if text))
        sys.stdout.flush()  # the prediction may have to download a wheel first
    prediction = None
    if explanation.environment.gpu:
        from repromatrix.tools.explain.explanation import predict_reported_build

        prediction = predict_reported_build(explanation.environment)
    if as_json:
        environment = explanation.environment.model_dump(exclude={"builds"})
        check = prediction and prediction.model_dump(include={"outcome", "reason"})
        more = {"environment": environment, "check": check}
        print(json.dumps(dataclasses.asdict(explanation) | more, indent=2))
    elif prediction:
        print(f"{'predicted':<10}{prediction.outcome}. {printable(prediction.reason)}")


def _rows(explanation: Explanation) -> Iterator[tuple[str, str | None]]:
    environment = explanation.environment
    yield "cause", explanation.cause
    yield "evidence", explanation.evidence
    yield "try", explanation.advice
    yield "python", environment.python
    yield "packages", _packages(environment)
    yield "cuda", _cuda(environment)
    yield "driver", environment.driver
    yield "gpu", environment.gpu
    yield from (("note", note) for note in explanation.notes)


def _packages(environment: ReportedEnvironment) -> str:
    packages = environment.packages
    known = [name for name in packages if plain_name(name) in WELL_KNOWN]
    shown = (
        list(packages) if len(packages) <= _SHORT_LIST else known or list(packages)[:_SHORT_LIST]
    )
    rest = len(packages) - len(shown)
    text = ", ".join(f"{name} {packages[name]}" for name in shown)
    return f"{text}, and {rest} more (see --json)" if rest else text


def _cuda(environment: ReportedEnvironment) -> str:
    versions = {
        "the framework's build": environment.cuda,
        "nvcc": environment.nvcc_cuda,
        "the most that the driver supports": environment.driver_cuda,
    }
    return "; ".join(f"{version} ({whose})" for whose, version in versions.items() if version)
