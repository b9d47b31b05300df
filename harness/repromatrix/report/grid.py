"""A case's cells as a grid: variants and params down, targets across."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from repromatrix.model import Case
from repromatrix.results.table import Row, Table
from repromatrix.util.text import one_line

_DROPPED_FIRST = ("as_of", "python", "cuda")


@dataclass(frozen=True)
class GridLine:
    """Holds one line of a grid, with a cell for each target."""

    labels: list[str]
    cells: dict[str, Row]  # by target


@dataclass(frozen=True)
class Grid:
    """Holds one case's cells, laid out for any format to draw."""

    case: Case
    headers: list[str]
    targets: list[str]
    lines: list[GridLine]
    captions: list[str]  # the keys that have no column


@dataclass(frozen=True)
class _Draft:
    """Holds a line of a grid whose labels are not chosen yet."""

    stack: str
    axes: dict[str, str]
    cells: dict[str, Row]


def grids(table: Table) -> list[Grid]:
    by_case = map_reduce(table.rows, lambda row: row.cell.case)
    return [_grid(table, name, rows) for name, rows in by_case.items()]


def spell(axes: Iterable[tuple[str, str]]) -> str:
    return one_line(", ".join(f"{key} {text}" for key, text in axes))


def _grid(table: Table, case: str, rows: list[Row]) -> Grid:
    lines = map_reduce(rows, lambda row: (row.cell.variant, repr(row.cell.params)))
    points = _fold_cpu_twins({row.cell.target: row for row in line} for line in lines.values())
    stacks = map_reduce(points, lambda point: point.stack, lambda point: point.axes)
    columns = sorted(_columns(stacks.values()), key=lambda key: key in rows[0].cell.params)

    captions, usual = [], {}
    for stack, (axes, *_) in stacks.items():
        usual[stack] = {key: text for key, text in axes.items() if key not in columns}
        if usual[stack]:
            captions.append(f"{stack}: {spell(usual[stack].items())}")
    with_stack = len(stacks) > 1 or not columns
    footnotes: dict[str, int] = {}
    built = []
    for point in points:
        labels = [point.stack] * with_stack + [one_line(point.axes.get(c, "")) for c in columns]
        others = [(key, text) for key, text in point.axes.items() if key not in columns]
        if unusual := spell(pair for pair in others if pair not in usual[point.stack].items()):
            labels[0] += f" [{footnotes.setdefault(unusual, len(footnotes) + 1)}]"
        built.append(GridLine(labels, point.cells))
    captions += [f"[{number}] with {text}" for text, number in footnotes.items()]
    used = {row.cell.target for row in rows}
    targets = [target for target in table.plan.targets if target in used]
    return Grid(table.plan.cases[case], ["stack"] * with_stack + columns, targets, built, captions)


def _fold_cpu_twins(lines: Iterable[dict[str, Row]]) -> list[_Draft]:
    """Put a CPU build and its only GPU build on one line, since their targets differ."""
    alike: dict[tuple[str, str], list[_Draft]] = {}
    for cells in lines:
        first = next(iter(cells.values()))
        rest = {key: text for key, text in first.axes.items() if key != "cuda"}
        twins = alike.setdefault((first.stack, repr(rest)), [])
        twins.append(_Draft(first.stack, first.axes, cells))
    points = []
    for twins in alike.values():
        builds = [twin.axes.get("cuda") for twin in twins]
        if len(twins) == 2 and builds.count("none") == 1 and all(builds):
            both = {"cuda": " or ".join(map(str, builds))}
            twins = [_Draft(twins[0].stack, twins[0].axes | both, twins[0].cells | twins[1].cells)]
        points += twins
    return points


def _columns(stacks: Iterable[Sequence[dict[str, str]]]) -> list[str]:
    """Choose the fewest keys that tell each stack's lines apart, to keep the grid narrow."""
    columns: list[str] = []
    for points in stacks:
        keys = list(dict.fromkeys(key for point in points for key in point))
        kept = list(keys)
        # `as_of`, `python` and `cuda` usually change along with a package, so drop them first.
        ordered = sorted(
            keys, key=lambda k: (k in columns, k not in _DROPPED_FIRST, -keys.index(k))
        )
        for key in ordered:
            fewer = [other for other in kept if other != key]
            if _distinct(points, fewer) == _distinct(points, keys):
                kept = fewer
        columns += [key for key in kept if key not in columns]
    return columns


def _distinct(points: Sequence[dict[str, str]], keys: list[str]) -> int:
    return len({tuple(point.get(key) for key in keys) for point in points})
