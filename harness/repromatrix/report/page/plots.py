"""The points of each cell's plots of error by step."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from repromatrix.compare.judge import TraceJudge
from repromatrix.compare.records import SeriesError, series_errors
from repromatrix.compare.trace.jumps import JUMP, Point
from repromatrix.model import Result
from repromatrix.results.table import Row, Table
from repromatrix.store.records import Numbers, Records, read_stored

# The points of each traced cell's plot of error by module.


LAYER_POINTS, ALL_LAYER_POINTS = 300, 100_000  # what keeps a large page quick to load


class LayerPlotter:
    """Works out the points of each traced cell's plot of error by module."""

    def __init__(self, table: Table) -> None:
        self._judge = TraceJudge(table.root)
        self._results = {row.cell.id: row.result for row in table.rows}
        traced = sum(bool(row.result.traces) for row in table.rows)
        self._most = max(12, min(LAYER_POINTS, ALL_LAYER_POINTS // max(traced, 1)))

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


# What keeps a page of 10,000 cells quick to load.
PLOT_POINTS, ALL_PLOTS_POINTS, PLOT_RECORDS = 200, 400_000, 6


class Plotter:
    """Works out the points of each cell's plots of error by step."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._results = {row.cell.id: row.result for row in table.rows}
        plotted = max(1, sum(map(_is_plotted, table.rows)))
        self._points = max(12, min(PLOT_POINTS * PLOT_RECORDS, ALL_PLOTS_POINTS // plotted))
        self._read = lru_cache(maxsize=16)(self._records)

    def _records(self, cell: str, repeat: int) -> Records:
        return read_stored(self._table.root, self._results[cell], repeat)

    def series(self, row: Row) -> list[dict[str, Any]]:
        """The records that cross their tolerance first, and then those that come closest."""
        if not (_is_plotted(row) and row.cell.reference):
            return []
        repeats = range(len(row.result.records))
        # The verdict is that of the worst repeat, so the plots are too.
        each = (self._errors(row, repeat, row.cell.reference) for repeat in repeats)
        errors = max(each, key=_badness, default=[])
        own = [error for repeat in repeats[1:] for error in self._errors(row, repeat, row.cell.id)]
        shown = sorted(errors, key=_urgency)[:PLOT_RECORDS]
        return [
            {
                "name": error.label,
                "repeats": len(repeats),
                "points": _thinned(
                    error.steps, _noise(error, own), min(PLOT_POINTS, self._points // len(shown))
                ),
            }
            for error in shown
        ]

    def _errors(self, row: Row, repeat: int, against: str) -> list[SeriesError]:
        tolerance = self._table.plan.cases[row.cell.case].tolerance
        has_same_seed = against != row.cell.id and repeat < self._results[against].repeat
        sides = self._read(row.cell.id, repeat), self._read(against, repeat if has_same_seed else 0)
        return list(series_errors(_arrays_of(sides[0]), _arrays_of(sides[1]), tolerance))


def _arrays_of(records: Records) -> Records:
    arrays = {label: s for label, s in records.series.items() if not s.header().is_text}
    return replace(records, series=arrays)


def _is_plotted(row: Row) -> bool:
    return row.divergence is not None and row.divergence.verdict in ("within", "diverged")


def _badness(errors: Sequence[SeriesError]) -> tuple[bool, float]:
    worst = max((float(error.steps["rel_l2"].max()) for error in errors), default=0.0)
    return any(error.steps["past"].any() for error in errors), worst if worst < math.inf else 0.0


def _urgency(error: SeriesError) -> tuple[float, float]:
    steps = error.steps
    crossed = min(steps["offset"][steps["past"]][:1].tolist(), default=math.inf)
    return crossed, -float(steps["rel_l2"].max()) / float(steps["tolerance"][0] or 1e-300)


def _noise(error: SeriesError, between_repeats: Sequence[SeriesError]) -> Numbers:
    """The largest error between the cell's own repeats, at each of these steps."""
    noise = np.zeros(len(error.steps))
    for other in between_repeats:
        if other.label == error.label:
            steps = error.steps["step"], other.steps["step"]
            _, ours, theirs = np.intersect1d(*steps, return_indices=True)
            noise[ours] = np.maximum(noise[ours], other.steps["rel_l2"][theirs])
    return noise


def _thinned(steps: Numbers, noise: Numbers, most: int) -> list[tuple[object, ...]]:
    """Keep the worst step of each stretch, so that no spike is hidden, and the first crossing."""
    stride = math.ceil(len(steps) / most)
    starts = range(0, len(steps), stride)
    kept = {start + int(steps["rel_l2"][start : start + stride].argmax()) for start in starts}
    kept.update(np.flatnonzero(steps["past"])[:1].tolist())
    loudest = np.maximum.reduceat(noise, starts)
    points: list[tuple[object, ...]] = []
    for at in sorted(kept):
        step, error, tolerance, is_past = steps[["step", "rel_l2", "tolerance", "past"]][at].item()
        points.append((step, rounded(error), tolerance, rounded(loudest[at // stride]), is_past))
    return points
