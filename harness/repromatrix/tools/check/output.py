"""What `check` found: as JSON, for a terminal, and as a Markdown page."""

import json
from dataclasses import asdict
from typing import Any

from more_itertools import map_reduce
from rich.console import Console
from rich.table import Table
from rich.text import Text

from repromatrix.model import Wheel
from repromatrix.predict.cells import FAILURES
from repromatrix.predict.rules import (
    Hardware,
    architecture_sets,
    builds_by_cuda,
    main_architectures,
)
from repromatrix.report.markdown import escape, pipe_table
from repromatrix.tools.check.checker import GIVE_UP_AFTER, CheckResult, WheelPrediction, newest_with
from repromatrix.util.text import one_line

_CAVEAT = "These are predictions. 'compatible' means that no mismatch was found, and is not a pass."


def as_json(results: list[CheckResult]) -> str:
    document: dict[str, Any] = {"results": [], "newest": []}
    for result in results:
        document["results"] += map(_json_of, result.predictions)
        if result.verdict:
            document["together"] = asdict(result.verdict)
        if not result.searched:
            continue
        for hardware, predictions in _by_hardware(result.predictions).items():
            found = newest_with("compatible", predictions)
            newest = {
                "requirement": result.searched,
                "gpu": hardware.gpu,
                "driver": hardware.driver,
                "version": found.wheel.version if found else None,
            }
            document["newest"].append(newest)
    return json.dumps(document, indent=1) + "\n"


def _json_of(checked: WheelPrediction) -> dict[str, Any]:
    wheel, hardware, code = checked.wheel, checked.hardware, main_architectures(checked.wheel)
    return {
        "wheel": wheel.file,
        "version": wheel.version,
        "cuda": wheel.cuda,
        "sass": code.sass,
        "ptx": list(code.ptx),
        "gpu": hardware.gpu,
        "driver": hardware.driver,
        "arch": hardware.machine,
        "outcome": checked.outcome,
        "reason": checked.prediction.reason,
    }


def show(results: list[CheckResult], console: Console) -> None:
    for result in results:
        if result.searched:
            title = f"The newest compatible release of {one_line(result.searched)}"
            console.print(Text(title, "bold"))
            searches = _by_hardware(result.predictions).values()
            _print_rows(console, [_search_row(search, result.given_up) for search in searches])
            continue
        for predictions in _by_wheel(result.predictions):
            wheel = predictions[0].wheel
            console.print(Text.assemble((_title(wheel), "bold"), "  ", one_line(wheel.file)))
            if wheel.cuda or architecture_sets(wheel):
                console.print(Text("CUDA {}; machine code: {}; PTX: {}".format(*_contents(wheel))))
            rows = [(_label(p.hardware), p.outcome, p.prediction.reason) for p in predictions]
            _print_rows(console, rows)
        if result.verdict:
            _print_rows(console, [("Together", result.verdict.outcome, result.verdict.reason)])
    console.print(Text(_CAVEAT, "dim"))


def _search_row(search: list[WheelPrediction], given_up: list[Hardware]) -> tuple[str, str, str]:
    """`search` has the releases that were tried on one GPU, newest first."""
    last = search[-1]
    if last.outcome == "compatible":
        reason = last.prediction.reason
        if len(search) > 1:
            reason += f"\n{_describe(search[-2])}"
        return _label(last.hardware), _title(last.wheel), reason
    reason = _describe(newest_with("jit", search) or search[0])
    if last.hardware in given_up:
        reason += (
            f"\nReleases before {last.wheel.version} were not read, "
            f"after {GIVE_UP_AFTER} in a row with no machine code as new as this GPU."
        )
    return _label(last.hardware), "none", reason


def _describe(checked: WheelPrediction) -> str:
    return f"{checked.wheel.version} is {checked.outcome}: {checked.prediction.reason}"


def _print_rows(console: Console, rows: list[tuple[str, Any, str]]) -> None:
    grid = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for label, outcome, reason in rows:
        style = "bold yellow" if outcome in (*FAILURES, "dependency-conflict", "none") else "bold"
        lines = "\n".join(map(one_line, reason.splitlines()))
        grid.add_row(Text(label, "cyan"), Text(outcome, style), Text(lines))
    console.print(grid)
    console.print()


def as_markdown(results: list[CheckResult], command: str) -> str:
    blocks = [
        "# Which build loads on which GPU",
        f"{_CAVEAT} They are read from the wheels by:",
        f"```sh\n{command}\n```",
    ]
    every = []
    for result in results:
        every += result.predictions
        if result.verdict:
            blocks += [f"## Together: {result.verdict.outcome}", escape(result.verdict.reason)]
    wheels = _by_wheel(every)
    possible = [hardware for hardware in _by_hardware(every) if not hardware.conflict]
    for driver, columns in map_reduce(possible, lambda hardware: hardware.driver).items():
        heading = f"## Driver {escape(driver)}" if driver else "## With the GPU's newest driver"
        blocks += [heading, _outcome_table(wheels, columns)]
    rows = [["build", "CUDA", "machine code", "PTX"]]
    for first, *_ in wheels:
        rows.append([escape(text) for text in (_title(first.wheel), *_contents(first.wheel))])
    blocks += ["## What the wheels hold", pipe_table(rows)]
    return "\n\n".join(blocks) + "\n"


def _outcome_table(wheels: list[list[WheelPrediction]], columns: list[Hardware]) -> str:
    rows = [["build", *(escape(f"{h.gpu} (sm_{h.capability})") for h in columns)]]
    for predictions in wheels:
        outcomes = {checked.hardware: checked.outcome for checked in predictions}
        row = [escape(_title(predictions[0].wheel))]
        for hardware in columns:
            outcome = outcomes.get(hardware, "")
            row.append(f"**{outcome}**" if outcome == "compatible" else outcome)
        rows.append(row)
    return pipe_table(rows)


def _by_hardware(predictions: list[WheelPrediction]) -> dict[Hardware, list[WheelPrediction]]:
    return map_reduce(predictions, lambda checked: checked.hardware)


def _by_wheel(predictions: list[WheelPrediction]) -> list[list[WheelPrediction]]:
    return list(map_reduce(predictions, lambda p: p.wheel.file or _title(p.wheel)).values())


def _title(wheel: Wheel) -> str:
    on_arm = " (aarch64)" if "aarch64" in wheel.file else ""
    return one_line(f"{wheel.name} {wheel.version}{on_arm}")


def _label(hardware: Hardware) -> str:
    driver = f", driver {hardware.driver}" if hardware.driver else ""
    return one_line(hardware.gpu + driver)


def _contents(wheel: Wheel) -> tuple[str, str, str]:
    """Spell its CUDA, its machine code and its PTX."""
    cuda, code = wheel.cuda or "not stated", main_architectures(wheel)
    if builds_by_cuda(wheel):
        cuda += ", the newest of several"
    return cuda, " ".join(code.sass) or "none", " ".join(code.ptx) or "none"
