"""`plan`: list the cells without running them."""

import json
from collections import Counter
from typing import Any

from repromatrix.cli.options import (
    DEFAULT_MATRIX,
    JsonOption,
    MatrixOption,
    WhereOption,
    open_store,
)
from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.hardware.inventory import gpus_for, named_twins, refusal
from repromatrix.matrix.where import select
from repromatrix.model import Cell, Plan
from repromatrix.report.grid import spell
from repromatrix.run.forecast import forecast
from repromatrix.util.text import count, one_line


def command(
    file: MatrixOption = DEFAULT_MATRIX, where: WhereOption = None, as_json: JsonOption = False
) -> None:
    """List the cells, and which of them this host can run. Builds nothing."""
    matrix, lock = open_matrix(file)
    plan = matrix.plan
    chosen = select(matrix, where or [])
    requests = requests_of(plan, matrix.folder, {cell.variant for cell in chosen})
    twins = named_twins(plan, chosen)
    cells = [_cell_document(plan, cell, twins.get(cell.id)) for cell in chosen]
    if not as_json:
        print(_listing(cells))
        cards = {}
        for cell in (twins.get(cell.id, cell) for cell in chosen):
            if not refusal(plan, cell):
                found = gpus_for(plan.targets[cell.target], plan.cases[cell.case].gpus)
                cards[cell.id] = {gpu.card for gpu in found}
        for line in forecast(plan, cards, requests, lock, open_store(file, None)):
            print(one_line(line))
        return
    targets = []
    for name, target in plan.targets.items():
        if runnable := [cell["runnable"] for cell in cells if cell["target"] == name]:
            targets.append(dict(target) | {"cells": len(runnable), "runnable": any(runnable)})
    print(json.dumps({"cells": cells, "targets": targets}, indent=1))


def _cell_document(plan: Plan, cell: Cell, twin: Cell | None) -> dict[str, Any]:
    reason = f"this host's card fills {twin.target} instead" if twin else refusal(plan, cell)
    return {
        "id": cell.id,
        "case": cell.case,
        "stack": plan.variants[cell.variant].stack,
        "target": cell.target,
        "axes": plan.axes(cell),
        "runnable": reason is None,
        "reason": reason,
    }


def _listing(cells: list[dict[str, Any]]) -> str:
    """A line for each cell, with the keys that vary within its case and stack."""
    constant: dict[tuple[str, str], Any] = {}
    for cell in cells:
        group, axes = (cell["case"], cell["stack"]), cell["axes"].items()
        constant[group] = constant.get(group, axes) & axes
    rows = [("cell", "stack", "target", "here", "axes")]
    for cell in cells:
        same = constant[cell["case"], cell["stack"]]
        varying = [pair for pair in cell["axes"].items() if pair not in same]
        here = "yes" if cell["runnable"] else "no"
        rows.append((cell["id"], cell["stack"], cell["target"], here, spell(varying)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    reasons = Counter(cell["reason"] for cell in cells if cell["reason"])
    lines += ["", f"{count(len(cells), 'cell')}; this host can run {len(cells) - reasons.total()}."]
    for why, number in reasons.items():
        lines.append(one_line(f"{number} cannot: {why.rstrip('.')}."))
    return "\n".join(lines)
