"""What `check` found: as JSON, for a terminal, and as a Markdown page."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

from more_itertools import map_reduce
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from repromatrix.model import Wheel
from repromatrix.predict.builds import architecture_sets, builds_by_cuda, main_architectures
from repromatrix.predict.cells import FAILURES
from repromatrix.predict.rules import Hardware
from repromatrix.report.markdown import escape, pipe_table
from repromatrix.tools.check.wheels import GIVE_UP_AFTER, CheckResult, SetVerdict, WheelPrediction
from repromatrix.util.text import one_line

_CAVEAT = "These are predictions. 'compatible' means that no mismatch was found, and is not a pass."


def _document(checked: WheelPrediction) -> dict[str, Any]:
    wheel, code = checked.wheel, main_architectures(checked.wheel)
    return {
        "wheel": wheel.file,
        "version": wheel.version,
        "cuda": wheel.cuda,
        "sass": list(code.sass),
        "ptx": list(code.ptx),
        "gpu": checked.hardware.gpu,
        "driver": checked.hardware.driver,
        "arch": checked.hardware.machine,
        "outcome": checked.prediction.outcome,
        "reason": checked.prediction.reason,
    }


def _by_hardware(result: CheckResult) -> dict[Hardware, list[WheelPrediction]]:
    return map_reduce(result.predictions, lambda checked: checked.hardware)


def _by_wheel(results: Sequence[CheckResult]) -> dict[str, list[WheelPrediction]]:
    every = (checked for result in results for checked in result.predictions)
    return map_reduce(every, lambda checked: checked.wheel.file or _title(checked.wheel))


def _newest(found: list[WheelPrediction], outcome: str = "compatible") -> WheelPrediction | None:
    return next((checked for checked in found if checked.prediction.outcome == outcome), None)


def as_json(results: Sequence[CheckResult], verdict: SetVerdict | None) -> str:
    newest = [
        {
            "requirement": result.asked,
            "gpu": hardware.gpu,
            "driver": hardware.driver,
            "version": found.wheel.version if (found := _newest(predictions)) else None,
        }
        for result in results
        if result.searched
        for hardware, predictions in _by_hardware(result).items()
    ]
    documents = [_document(checked) for result in results for checked in result.predictions]
    together = {"together": asdict(verdict)} if verdict else {}
    return json.dumps({"results": documents, "newest": newest, **together}, indent=1) + "\n"


def _title(wheel: Wheel) -> str:
    on_arm = " (aarch64)" if "aarch64" in wheel.file else ""
    return one_line(f"{wheel.name} {wheel.version}{on_arm}")


def _label(hardware: Hardware) -> str:
    return one_line(hardware.gpu + (f", driver {hardware.driver}" if hardware.driver else ""))


def _contents(wheel: Wheel) -> list[str]:
    code = main_architectures(wheel)
    older = ", the newest of several" if builds_by_cuda(wheel) else ""
    return [
        (wheel.cuda or "not stated") + older,
        *(" ".join(a) or "none" for a in (code.sass, code.ptx)),
    ]


def show(results: Sequence[CheckResult], verdict: SetVerdict | None, console: Console) -> None:
    for result in results:
        if result.searched:
            title = f"The newest compatible release of {one_line(result.asked)}"
            console.print(Text(title, "bold"))
            _print_rows(console, [_search_row(result, *p) for p in _by_hardware(result).items()])
            continue
        for predictions in _by_wheel([result]).values():
            wheel = predictions[0].wheel
            console.print(Text.assemble((_title(wheel), "bold"), "  ", one_line(wheel.file)))
            if wheel.cuda or architecture_sets(wheel):
                console.print(Text("CUDA {}; machine code: {}; PTX: {}".format(*_contents(wheel))))
            found = ((_label(p.hardware), p.prediction) for p in predictions)
            _print_rows(console, [(label, p.outcome, p.reason) for label, p in found])
    if verdict:
        _print_rows(console, [("Together", verdict.outcome, verdict.reason)])
    console.print(Text(_CAVEAT, "dim"))


def _search_row(
    result: CheckResult, hardware: Hardware, predictions: list[WheelPrediction]
) -> tuple[str, str, str]:
    def describe(checked: WheelPrediction) -> str:
        prediction = checked.prediction
        return f"{checked.wheel.version} is {prediction.outcome}: {prediction.reason}"

    if found := _newest(predictions):
        newer = [describe(checked) for checked in predictions[-2:-1]]
        return (_label(hardware), _title(found.wheel), "\n".join([found.prediction.reason, *newer]))
    lines = [describe(_newest(predictions, "jit") or predictions[0])]
    if hardware in result.given_up:
        lines.append(
            f"Releases before {predictions[-1].wheel.version} were not read, "
            f"after {GIVE_UP_AFTER} in a row with no machine code as new as this GPU."
        )
    return _label(hardware), "none", "\n".join(lines)


def _print_rows(console: Console, rows: Sequence[tuple[str, str, str]]) -> None:
    grid = RichTable.grid(padding=(0, 0, 0, 2), pad_edge=True)
    for label, outcome, reason in rows:
        style = "bold yellow" if outcome in (*FAILURES, "dependency-conflict", "none") else "bold"
        lines = "\n".join(map(one_line, reason.splitlines()))
        grid.add_row(Text(label, "cyan"), Text(outcome, style), Text(lines))
    console.print(grid)
    console.print()


def as_markdown(results: Sequence[CheckResult], verdict: SetVerdict | None, command: str) -> str:
    wheels = _by_wheel(results)
    blocks = ["# Which build loads on which GPU", f"{_CAVEAT} They are read from the wheels by:"]
    blocks.append(f"```sh\n{command}\n```")
    if verdict:
        blocks += [f"## Together: {verdict.outcome}", escape(verdict.reason)]
    blocks += [*_driver_tables(wheels), "## What the wheels hold"]
    held = [[_title(first.wheel), *_contents(first.wheel)] for first, *_ in wheels.values()]
    rows = [["build", "CUDA", "machine code", "PTX"], *held]
    blocks.append(pipe_table([[escape(text) for text in row] for row in rows]))
    return "\n\n".join(blocks) + "\n"


def _driver_tables(wheels: dict[str, list[WheelPrediction]]) -> Iterator[str]:
    every = dict.fromkeys(p.hardware for predictions in wheels.values() for p in predictions)
    possible = (hardware for hardware in every if not hardware.conflict)
    for driver, columns in map_reduce(possible, lambda hardware: hardware.driver).items():
        rows = [["build", *(escape(f"{h.gpu} (sm_{h.capability})") for h in columns)]]
        for predictions in wheels.values():
            outcomes = {checked.hardware: checked.prediction.outcome for checked in predictions}
            cells = (outcomes.get(hardware, "") for hardware in columns)
            marked = (f"**{text}**" if text == "compatible" else text for text in cells)
            rows.append([escape(_title(predictions[0].wheel)), *marked])
        yield f"## Driver {escape(driver)}" if driver else "## With the GPU's newest driver"
        yield pipe_table(rows)
