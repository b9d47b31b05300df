"""Finding the shortest selectors, with ranges, that tell some cells from the others."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from repromatrix.hardware import gpus
from repromatrix.matrix import values
from repromatrix.matrix.selectors import (
    Facts,
    Key,
    SelectorKeys,
    matches,
    typed_facts,
    value_matches,
)
from repromatrix.model import Plan, Selector, Term
from repromatrix.results.table import Row
from repromatrix.util.versions import is_specifier, parse_version

# A selector key as an axis: its values, in order if they have one, and the cells with each.


Cells = int  # a set of cells, as one bit for each: intersections are most of the work
Run = tuple[int, int]  # the first and the last position of neighbouring values
# A key's value as the file has it, and as the cell ran with it.
Value = tuple[str | None, tuple[str, ...]]

GPU: Key = ("builtin", "gpu")
_VERSIONS = ("python", "cuda", "driver")


@dataclass(frozen=True)
class Axis:
    """Splits cells by one key. The first `ordered` values are ascending, and can form ranges."""

    key: Key
    labels: tuple[str, ...]
    cells: tuple[Cells, ...]
    ordered: int = 0

    def cells_in(self, runs: Sequence[Run]) -> Cells:
        # No cell has two values, so the sum is the union.
        return sum(sum(self.cells[first : last + 1]) for first, last in runs)

    def term(self, runs: Sequence[Run]) -> Term:
        spelled = tuple(text for run in runs for text in self._spell(*run))
        return Term(kind=self.key[0], name=self.key[1], values=spelled)

    def _spell(self, first: int, last: int) -> Sequence[str]:
        has_lower, has_upper = first > 0, last < self.ordered - 1
        if last == first or (last == first + 1 and has_lower == has_upper):
            return self.labels[first : last + 1]
        bounds = [f">={self._bound(first)}"] if has_lower or not has_upper else []
        if has_upper and is_version(self.key):  # `<=1.2` would leave out 1.2.3
            bounds.append(f"<{self._bound(last + 1)}")
        elif has_upper:
            bounds.append(f"<={self._bound(last)}")
        return [",".join(bounds)]

    def _bound(self, position: int) -> str:
        label = self.labels[position]
        version = parse_version(label) if is_version(self.key) else None
        return version.public if version else label


def is_version(key: Key) -> bool:
    return key[0] == "package" or (key[0] == "builtin" and key[1] in _VERSIONS)


def cells_by_value(
    key: Key, typed: Sequence[Facts], resolved: Sequence[Facts]
) -> dict[Value, Cells]:
    found: dict[Value, Cells] = {}
    for position, (written, seen) in enumerate(zip(typed, resolved, strict=True)):
        if key in seen:
            value = written.get(key, (None,))[0], seen[key]
            found[value] = found.get(value, 0) | 1 << position
    return found


def spellings(key: Key, by_value: dict[Value, Cells]) -> Iterator[Axis]:
    """Yield the axes that a key can be, the most readable first."""
    short = _merged(by_value, partial(_label, key))
    yield _ordered(key, short)
    yield Axis(key, tuple(short), tuple(short.values()))
    if is_version(key):  # as when `2` and `2.1` are both on the axis, and one includes the other
        yield _ordered(key, _merged(by_value, lambda _, seen: _exactly(seen[0])))


def device_axis(by_value: dict[Value, Cells]) -> Axis:
    """Tell the CPU from every GPU."""
    devices = _merged(by_value, lambda _, seen: "none" if seen == ("none",) else "any")
    return Axis(GPU, tuple(devices), tuple(devices.values()))


def _merged(
    by_value: dict[Value, Cells], label_of: Callable[[str | None, tuple[str, ...]], str]
) -> dict[str, Cells]:
    by_label: dict[str, Cells] = {}
    for value, cells in by_value.items():
        label = label_of(*value)
        by_label[label] = by_label.get(label, 0) | cells
    return by_label


def _label(key: Key, typed: str | None, seen: tuple[str, ...]) -> str:
    """Prefer the file's own spelling, unless it is as loose as `any` or `>=2`."""
    if key == GPU:
        return gpus.model_of(seen[0])
    if typed is None:
        return seen[0]
    is_plain = typed != "any" and not is_specifier(typed)
    return typed if is_plain and any(value_matches(*key, s, typed) for s in seen) else seen[0]


def _exactly(text: str) -> str:
    return f"=={text}" if parse_version(text) and not is_specifier(text) else text


def _ordered(key: Key, by_label: dict[str, Cells]) -> Axis:
    ranks = {label: _rank(key, label) for label in by_label}
    ordered = sorted((label for label in ranks if ranks[label] is not None), key=ranks.__getitem__)
    labels = (*ordered, *(label for label in ranks if ranks[label] is None))
    return Axis(key, labels, tuple(by_label[label] for label in labels), len(ordered))


def _rank(key: Key, label: str) -> Any:
    if is_version(key):
        return parse_version(label)
    if key == ("builtin", "as_of"):
        return label if re.fullmatch(r"\d{4}-\d\d-\d\d", label) else None
    return None if key[0] == "builtin" else values.number(label)


# The search for a short rule. Each selector is a box: some runs of values on a few axes.


# What counts as short.
MOST_SELECTORS, MOST_KEYS, MOST_RUNS = 3, 3, 3
# What bounds the time. The sets of keys are all of those of up to 16 axes.
_MOST_KEY_SETS, _MOST_BRANCHES = 700, 4


@dataclass(frozen=True)
class Box:
    """Holds the runs of values that a selector takes, by the position of their axis."""

    sides: tuple[tuple[int, tuple[Run, ...]], ...]
    cells: Cells


def _length(boxes: Sequence[Box]) -> tuple[int, int, int, int]:
    """Of two rules with as many keys, the one on the earlier axes is the better."""
    sides = [side for box in boxes for side in box.sides]
    return len(boxes), len(sides), sum(a for a, _ in sides), sum(len(runs) for _, runs in sides)


class BoxSearch:
    """Finds a few boxes that hold all the wanted cells, and none of the avoided ones."""

    def __init__(self, axes: Sequence[Axis], wanted: Cells, avoided: Cells) -> None:
        self._axes, self._wanted, self._avoided = axes, wanted, avoided
        self._around: dict[Cells, list[Box]] = {}

    def shortest(self) -> tuple[Box, ...] | None:
        for most in range(MOST_SELECTORS + 1):
            if covers := list(self._covers(self._wanted, most)):
                return min(map(self._without_spares, covers), key=_length)
        return None

    def _covers(self, rest: Cells, most: int) -> Iterator[tuple[Box, ...]]:
        """Some box must hold the first cell that is left, so only those around it are tried."""
        if not rest:
            yield ()
        elif most:
            first = rest & -rest
            if first not in self._around:
                self._around[first] = list(self._boxes_around(first))
            best: dict[Cells, Box] = {}
            for box in sorted(self._around[first], key=lambda box: _length([box])):
                best.setdefault(box.cells & rest, box)
            for held in sorted(best, key=int.bit_count, reverse=True)[:_MOST_BRANCHES]:
                yield from ((best[held], *more) for more in self._covers(rest & ~held, most - 1))

    def _without_spares(self, boxes: tuple[Box, ...]) -> tuple[Box, ...]:
        for others in itertools.combinations(boxes, max(len(boxes) - 1, 0)):
            missed = self._wanted
            for box in others:
                missed &= ~box.cells
            if boxes and not missed:
                return others
        return boxes

    def _boxes_around(self, cell: Cells) -> Iterator[Box]:
        at = {
            number: position
            for number, axis in enumerate(self._axes)
            for position, cells in enumerate(axis.cells)
            if cells & cell
        }
        key_sets = (s for size in range(MOST_KEYS + 1) for s in itertools.combinations(at, size))
        for numbers in itertools.islice(key_sets, _MOST_KEY_SETS):
            point: dict[int, tuple[Run, ...]] = {n: ((at[n], at[n]),) for n in numbers}
            is_distinct = len({self._axes[n].key for n in numbers}) == len(numbers)
            if not is_distinct or self._cells_in(point) & self._avoided:
                continue
            for order in itertools.permutations(numbers):
                sides = dict(point)
                for number in order:
                    others = self._cells_in({n: runs for n, runs in sides.items() if n != number})
                    sides[number] = self._widest(self._axes[number], at[number], others)
                yield Box(tuple(sides.items()), self._cells_in(sides))

    def _cells_in(self, sides: dict[int, tuple[Run, ...]]) -> Cells:
        cells = self._wanted | self._avoided
        for number, runs in sides.items():
            cells &= self._axes[number].cells_in(runs)
        return cells

    def _widest(self, axis: Axis, position: int, within: Cells) -> tuple[Run, ...]:
        """Take every value that adds wanted cells only. A run may span values with no cell."""
        wanted, avoided = within & self._wanted, within & self._avoided
        runs: list[Run] = []
        is_open = False
        for index, cells in enumerate(axis.cells):
            if cells & avoided:
                is_open = False
            elif cells & wanted:
                first = runs.pop()[0] if is_open and index < axis.ordered else index
                runs.append((first, index))
                is_open = True
        if len(runs) > MOST_RUNS:
            return tuple(run for run in runs if run[0] <= position <= run[1])
        return tuple(runs)


# Rules for the rows of one case, in selectors that `when` accepts.


# Of keys that tell the cells apart equally well, the earlier says more. Packages and params lead.
_BUILTIN_ORDER = ("gpu", "driver", "python", "cuda", "resolution", "prereleases", "stack", "target")


class PatternFinder:
    """Finds the shortest selectors that match some rows of a case, and miss others."""

    def __init__(self, plan: Plan, rows: Sequence[Row]) -> None:
        self._rows = rows
        typed = [typed_facts(plan, row.cell) for row in rows]
        resolved = [row.facts for row in rows]
        self._keys = _keys_of(plan)
        # The keys that the case's own `expect` entries name are what its author suspects.
        rules = plan.cases[rows[0].cell.case].expect
        suspects = {(term.kind, term.name) for rule in rules for term in rule.when}
        keys = sorted(
            dict.fromkeys(key for facts in resolved for key in facts),
            key=lambda key: (key not in suspects, _rank_finder(key)),
        )
        self._values = {key: cells_by_value(key, typed, resolved) for key in keys}

    def cells(self, chosen: Callable[[Row], object]) -> Cells:
        return sum(1 << position for position, row in enumerate(self._rows) if chosen(row))

    def rows(self, cells: Cells) -> list[Row]:
        return [row for position, row in enumerate(self._rows) if cells >> position & 1]

    def find(self, wanted: Cells, avoided: Cells) -> list[tuple[Selector, Cells]] | None:
        """Return each selector with the wanted cells that it matches, or None if none is short."""
        choices = self._choices(wanted | avoided)
        # Targets mostly differ in both their GPU and their driver, so the cause picks the key.
        if all(map(_blames_driver, self.rows(wanted))):
            choices.sort(key=lambda spelled: spelled[0].key != ("builtin", "driver"))
        while True:
            axes = [spelled[0] for spelled in choices]
            boxes = BoxSearch(axes, wanted, avoided).shortest()
            if boxes is None:
                return None
            misread = self._misread(axes, boxes, wanted | avoided)
            if misread is None:
                return [(_selector(axes, box), box.cells) for box in boxes]
            del choices[misread][0]
            choices = list(filter(None, choices))

    def _choices(self, cells: Cells) -> list[list[Axis]]:
        """List the spellings of each key that varies among these cells."""
        choices = []
        for key, every in self._values.items():
            by_value = {value: its & cells for value, its in every.items() if its & cells}
            if key == GPU:
                choices.append([device_axis(by_value)])
            choices.append(list(spellings(key, by_value)))
        varying = ([axis for axis in axes if axis.cells not in ((), (cells,))] for axes in choices)
        return list(filter(None, varying))

    def _misread(self, axes: list[Axis], boxes: Sequence[Box], cells: Cells) -> int | None:
        """Find an axis whose term the matrix's own selector code refuses, or reads otherwise."""
        for number, runs in (side for box in boxes for side in box.sides):
            term, meant = axes[number].term(runs), axes[number].cells_in(runs)
            if not self._is_valid(term) or self._matched_by(term) & cells != meant:
                return number
        return None

    def _is_valid(self, term: Term) -> bool:
        if term.name == "test" and term.kind != "param":  # in `when`, it names a test
            return False
        try:
            return self._keys.term(term.name, term.values, resolved=True) == term
        except ValueError:
            return False

    def _matched_by(self, term: Term) -> Cells:
        key = term.kind, term.name
        by_value = self._values[key].items()
        return sum(cells for (_, seen), cells in by_value if matches((term,), {key: seen}))


def _blames_driver(row: Row) -> bool:
    if row.is_measured:
        return row.result.cause == "driver-mismatch"
    if row.simulation and row.simulation.outcome == "driver-mismatch":
        return True
    expected = row.expectation and row.expectation.cause
    return "driver-mismatch" in (expected, row.prediction and row.prediction.outcome)


def _selector(axes: list[Axis], box: Box) -> Selector:
    return tuple(axes[number].term(runs) for number, runs in box.sides)


def _keys_of(plan: Plan) -> SelectorKeys:
    stacks = list(dict.fromkeys(variant.stack for variant in plan.variants.values()))
    names = {"case": list(plan.cases), "stack": stacks, "target": list(plan.targets)}
    keys: set[Key] = {("builtin", name) for name in (*names, "gpu")}
    keys.update(key for variant in plan.variants.values() for key in variant.keys)
    keys.update(("param", name) for cell in plan.cells for name in cell.params)
    return SelectorKeys(names, keys)


def _rank_finder(key: Key) -> int:
    kind, name = key
    if kind != "builtin":
        return -1
    return _BUILTIN_ORDER.index(name) if name in _BUILTIN_ORDER else len(_BUILTIN_ORDER)
