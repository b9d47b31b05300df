"""`plan`: list the cells without running them."""

import json
import sys
from collections import Counter
from typing import Any

from repromatrix.cli.options import DEFAULT_MATRIX, JsonOption, MatrixOption, WhereOption
from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from repromatrix.hardware.inventory import refusal
from repromatrix.matrix.where import select
from repromatrix.model import Cell, Plan
from repromatrix.report.grid import spell
from repromatrix.util.text import count, one_line


def command(
    file: MatrixOption = DEFAULT_MATRIX, where: WhereOption = None, as_json: JsonOption = False
) -> None:
    """List the cells, and which of them this host can run. Builds nothing."""
    matrix, _ = open_matrix(file)
    plan = matrix.plan
    chosen = select(matrix, where or [])
    requests_of(plan, matrix.folder, {cell.variant for cell in chosen})  # reads requirements files
    cells = [_cell_document(plan, cell) for cell in chosen]
    if not as_json:
        sys.stdout.write(_listing(cells))
        return
    totals = Counter(cell["target"] for cell in cells)
    runnable = {cell["target"] for cell in cells if cell["runnable"]}
    targets = [
        target.model_dump() | {"cells": totals[name], "runnable": name in runnable}
        for name, target in plan.targets.items()
        if totals[name]
    ]
    print(json.dumps({"cells": cells, "targets": targets}, indent=1))


def _cell_document(plan: Plan, cell: Cell) -> dict[str, Any]:
    reason = refusal(plan, cell)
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
    sizes = Counter((cell["case"], cell["stack"]) for cell in cells)
    uses = Counter(((c["case"], c["stack"]), pair) for c in cells for pair in c["axes"].items())
    rows = [("cell", "stack", "target", "here", "axes")]
    for cell in cells:
        group = cell["case"], cell["stack"]
        varying = [pair for pair in cell["axes"].items() if uses[group, pair] < sizes[group]]
        here = "yes" if cell["runnable"] else "no"
        rows.append((cell["id"], cell["stack"], cell["target"], here, spell(varying)))
    widths = [max(len(row[column]) for row in rows) for column in range(4)]
    lines = ["  ".join(map(str.ljust, row, (*widths, 0))).rstrip() for row in rows]
    reasons = Counter(cell["reason"] for cell in cells if cell["reason"])
    lines += ["", f"{count(len(cells), 'cell')}; this host can run {len(cells) - reasons.total()}."]
    lines += [one_line(f"{number} cannot: {why.rstrip('.')}.") for why, number in reasons.items()]
    return "\n".join(lines) + "\n"
