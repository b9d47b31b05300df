"""The points of each traced cell's plot of error by module."""

import math
from typing import Any

from repromatrix.model import Result
from repromatrix.table.judge import TraceJudge
from repromatrix.table.layers.jumps import JUMP, Point
from repromatrix.table.table import Row, Table

PLOT_POINTS, ALL_PLOTS_POINTS = 300, 100_000  # what keeps a large page quick to load


class LayerPlotter:
    """Works out the points of each traced cell's plot of error by module."""

    def __init__(self, table: Table) -> None:
        self._judge = TraceJudge(table.root)
        self._results = {row.cell.id: row.result for row in table.rows}
        traced = sum(bool(row.result.traces) for row in table.rows)
        self._most = max(12, min(PLOT_POINTS, ALL_PLOTS_POINTS // max(traced, 1)))

    def plot(self, row: Row) -> dict[str, Any] | None:
        verdict = row.divergence and row.divergence.verdict
        if not row.result.traces or verdict not in ("within", "diverged", "incomparable"):
            return None
        reference, repeats = self._results[row.cell.reference or ""], len(row.result.traces)
        each = (
            self._judge.compare(row.result, reference, n, n)
            for n in range(min(repeats, reference.repeat))
        )
        traced = max(each, key=lambda found: (bool(found.fault), found.worst))
        if not traced.points:
            return None
        jump = traced.jump if row.divergence and row.divergence.layer else None
        noise = self._noise(row.result)
        # The worst of each stretch stands for it, but the jump always stands for its own.
        stride, points = math.ceil(len(traced.points) / self._most), []
        for start in range(0, len(traced.points), stride):
            stretch = list(enumerate(traced.points[start : start + stride], start))
            at, point = max(stretch, key=lambda pair: (pair[1] is jump, pair[1].error))
            loudest = max(noise.get(_identity(other), 0.0) for _, other in stretch)
            sizes = map(rounded, (point.error, JUMP * point.noise, loudest))
            points.append((at + 1, *sizes, point is jump, _label(point)))
        return {"points": points, "repeats": repeats, "factor": JUMP}

    def _noise(self, result: Result) -> dict[object, float]:
        """The largest error between the cell's own repeats, at each call."""
        worst: dict[object, float] = {}
        for repeat in range(1, len(result.traces)):
            for point in self._judge.compare(result, result, repeat).points:
                worst[_identity(point)] = max(worst.get(_identity(point), 0.0), point.error)
        return worst


def _identity(point: Point) -> object:
    return point.call.path, point.call.class_name, point.call.number, point.what


def _label(point: Point) -> str:
    name = point.call.path or point.call.class_name
    return name if point.what == "forward" else f"{name}, gradient of its {point.what}"


def rounded(error: float) -> float | None:
    """None is an error that is not finite."""
    return float(f"{error:.3g}") if math.isfinite(error) else None
