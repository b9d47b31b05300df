"""A pytest case's tests against its cells: only those whose outcome differs between cells."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from more_itertools import map_reduce

from repromatrix.model import PytestOutcome, PytestResult
from repromatrix.report.grid import Grid, spell
from repromatrix.results.table import Row
from repromatrix.util.text import count, one_line

ABSENT = "absent"  # the cell did not collect this test

_OF_STATUS: dict[str, PytestOutcome] = {"pass": "passed", "fail": "failed", "skip": "skipped"}
_MOST_COLUMNS, _MOST_CELLS_NAMED, _MOST_REASONS, _MOST_EXAMPLES = 24, 3, 5, 5
_LONGEST_ID = 160

Outcomes = tuple[str, ...]


@dataclass(frozen=True)
class SuiteLine:
    """Holds one test's outcome in each column, or that of several tests that are left out."""

    label: str
    outcomes: Outcomes


@dataclass(frozen=True)
class SuiteGrid:
    """Holds the tests that differ. Cells in which every test did the same share a column."""

    summary: str
    columns: list[str]
    lines: list[SuiteLine]
    captions: list[str]


def outcome_of(test: PytestResult) -> PytestOutcome:
    return test.outcome or _OF_STATUS[test.status]


def tally(tests: Iterable[PytestResult]) -> dict[str, int]:
    found = Counter(map(outcome_of, tests))
    return {outcome: found[outcome] for outcome in get_args(PytestOutcome)}


def tally_text(tests: Iterable[PytestResult]) -> str:
    return ", ".join(f"{number:,} {outcome}" for outcome, number in tally(tests).items() if number)


def suite_grid(grid: Grid, most_lines: int) -> SuiteGrid | None:
    """Return None if no cell of the case has tests."""
    cells = cells_with_tests(grid)
    if not cells:
        return None
    rows = [row for _, row in cells]
    ids = list(dict.fromkeys(test.id for row in rows for test in row.result.tests))
    columns = map_reduce(cells, lambda cell: outcomes_in(cell[1], ids), lambda cell: cell[0])
    by_test = zip(ids, zip(*columns, strict=True), strict=True)
    differing = {test: outcomes for test, outcomes in by_test if len(set(outcomes)) > 1}
    same = tally_text(test for test in rows[0].result.tests if test.id not in differing)
    if not differing:
        return SuiteGrid(f"Tests{', alike in every cell' if rows[1:] else ''}: {same}.", [], [], [])

    summary = f"Tests that differ between cells: {len(differing):,} of {len(ids):,}."
    summary += f" The others: {same}." if same else ""
    lines, left_out = _lines(differing, most_lines)
    lines = [SuiteLine(line.label, line.outcomes[:_MOST_COLUMNS]) for line in lines]
    labels = list(columns.values())
    unseen = {"test": left_out, "cell": sum(map(len, labels[_MOST_COLUMNS:]))}
    captions = _reasons(rows, differing)
    if more := " and ".join(count(number, noun) for noun, number in unseen.items() if number):
        captions.append(f"Not shown: {more}. `report --json` has them all.")
    return SuiteGrid(summary, list(map(_column_name, labels[:_MOST_COLUMNS])), lines, captions)


def cells_with_tests(grid: Grid) -> list[tuple[str, Row]]:
    """Label each cell by what tells it from the others in the case's own grid."""
    found = [
        ([*zip(grid.headers, line.labels, strict=True), ("on", target)], row)
        for line in grid.lines
        for target, row in line.cells.items()
        if row.result.tests
    ]
    labels = Counter(pair for pairs, _ in found for pair in pairs)
    return [
        (spell(pair for pair in pairs if pair[1] and labels[pair] < len(found)), row)
        for pairs, row in found
    ]


def outcomes_in(row: Row, ids: Sequence[str]) -> Outcomes:
    own: dict[str, str] = {test.id: outcome_of(test) for test in row.result.tests}

    def through_module(test_id: str) -> str:
        # pytest reports a module that it skips or cannot import, and none of the tests in it.
        module = own.get(test_id.partition("::")[0], "")
        return {"skipped": "skipped", "error": "not-run"}.get(module, ABSENT)

    return tuple(own.get(test_id) or through_module(test_id) for test_id in ids)


def _lines(differing: Mapping[str, Outcomes], most: int) -> tuple[list[SuiteLine], int]:
    """Put failures first. Also return how many tests no line stands for."""
    alike = map_reduce(differing, differing.__getitem__)
    patterns = sorted(alike, key=lambda outcomes: not {"failed", "error"} & set(outcomes))
    # Each pattern gets the same share of the lines, so that a common one cannot hide a rare one.
    shares = range(most, 1, -1)
    share = next((n for n in shares if sum(min(len(t), n) for t in alike.values()) <= most), 2)
    lines: list[SuiteLine] = []
    for position, outcomes in enumerate(patterns):
        if len(lines) >= most:
            return lines, sum(len(alike[pattern]) for pattern in patterns[position:])
        tests = alike[outcomes]
        named = tests if len(tests) <= share else tests[: min(share - 1, _MOST_EXAMPLES)]
        lines += [SuiteLine(_shortened(test), outcomes) for test in named]
        if rest := len(tests) - len(named):
            lines.append(SuiteLine(f"and {rest:,} more like it", outcomes))
    return lines, 0


def _shortened(test_id: str) -> str:
    text = one_line(test_id)
    return text if len(text) <= _LONGEST_ID else f"{text[: _LONGEST_ID - 43]}...{text[-40:]}"


def _column_name(cells: list[str]) -> str:
    others = len(cells) - _MOST_CELLS_NAMED
    more = [f"and {count(others, 'more cell')}"] if others > 0 else []
    return "; ".join([*cells[:_MOST_CELLS_NAMED], *more])


def _reasons(rows: Sequence[Row], differing: Mapping[str, Outcomes]) -> list[str]:
    """Say why tests were skipped in some cells. Failures have their own section."""
    skips = {
        (test.evidence, test.id): None
        for row in rows
        for test in row.result.tests
        if test.outcome == "skipped" and test.evidence and test.id in differing
    }
    reasons = Counter(reason for reason, _ in skips).most_common(_MOST_REASONS)
    return [one_line(f"skipped ({number:,}): {reason}") for reason, number in reasons]
