"""The table as CSV, a row for each cell. Text that looks like a spreadsheet formula is escaped."""

import csv
import io
import re
from typing import Any

from repromatrix.report.as_json import cell_document
from repromatrix.report.suites import tally
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line

_PLAIN = ("id", "case", "stack", "target", "status", "cause", "expected", "evidence")
_LAST = ("seconds", "emulated", "reused_from", "log", "reproduce", "exception", "advice")
_NESTED = {
    "divergence": ("verdict", "rel_l2", "max_abs", "first", "reference"),
    "prediction": ("outcome", "reason"),
    "expectation": ("cause", "note"),
    "on_cpu": ("status", "cause"),
    "change": ("kind", "failing_tests", "fixed_tests"),
    "observed": ("python", "cuda", "driver", "gpu", "gpu_used", "cpu", "backend", "time"),
    "simulation": (
        *("outcome", "evidence", "advice", "hardware", "peak_gpu_bytes"),
        *("peak_gpu_bytes_by_card", "read_computed_values", "log"),
    ),
}


def render(table: Table) -> str:
    rows = [_flat(table, row) for row in table.rows]
    columns = list(dict.fromkeys(["run", *_PLAIN, *(column for row in rows for column in row)]))
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(_field, columns))
    writer.writerows([_field(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def _flat(table: Table, row: Row) -> dict[str, Any]:
    cell = cell_document(table, row)
    flat = {"run": table.run} | {name: cell[name] for name in (*_PLAIN, *_LAST)}
    for group, names in _NESTED.items():
        flat |= {f"{group}.{name}": (cell[group] or {}).get(name) for name in names}
    for group in ("axes", "metrics"):
        flat |= {f"{group}.{name}": value for name, value in cell[group].items()}
    if row.result.tests:
        flat |= {f"tests.{outcome}": n for outcome, n in tally(row.result.tests).items()}
    return flat


def _field(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    if not isinstance(value, str):
        return value
    # Where the list separator is a semicolon, a spreadsheet starts a new cell after one.
    return re.sub(r"""(^|;["\s]*)(?=[=+\-@])""", r"\1'", one_line(value))
