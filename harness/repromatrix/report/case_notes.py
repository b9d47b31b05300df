"""The notes under a case's grid: why its cells fail, and all that is known of those not run."""

from collections.abc import Iterator, Sequence

from more_itertools import map_reduce

from repromatrix.report import wording
from repromatrix.report.grid import Grid
from repromatrix.report.plain_words import PREDICTIONS, series, title_of
from repromatrix.report.simulations import cannot_tell_expected, simulation_notes
from repromatrix.results.table import Row
from repromatrix.util.text import one_line


def case_notes(grid: Grid) -> list[str]:
    rows = [row for line in grid.lines for row in line.cells.values()]
    not_run = [row for row in rows if row.result.status == "not-run"]
    notes = [*_known_failures(rows), *simulation_notes(not_run)]
    notes += [*_expected(not_run), *_predicted(not_run)]
    return list(map(one_line, notes))


def _titled(failure: str) -> str:
    title = title_of(failure)
    return f"{failure} ({title})" if title else failure


def _targets(rows: Sequence[Row]) -> str:
    return ", ".join(dict.fromkeys(row.cell.target for row in rows))


def _known_failures(rows: Sequence[Row]) -> Iterator[str]:
    """An unexpected failure has a section of its own."""
    known = (row for row in rows if row.failure and row.check.expected)
    for failure, note, advice in dict.fromkeys((r.failure, r.check.note, r.advice) for r in known):
        measured = f"Measured, as expected: {_titled(str(failure))}."
        yield _joined(measured, note, advice and f"Try: {advice}")


def _expected(not_run: Sequence[Row]) -> Iterator[str]:
    by_rule = map_reduce(not_run, lambda row: row.expectation)
    for rule, rows in by_rule.items():
        if rule is None:
            continue
        tests = f" in {', '.join(rule.tests)}" if rule.tests else ""
        outcomes = (row.prediction.outcome for row in rows if row.prediction)
        predicted = [PREDICTIONS[o] for o in dict.fromkeys(outcomes) if o != "unknown"]
        on_cpu = list(dict.fromkeys(wording.cpu_text(row.on_cpu) for row in rows if row.on_cpu))
        is_unnamed = rule.cause == "unknown"
        failure = f'an error with "{rule.match}"' if is_unnamed else _titled(rule.cause)
        yield _joined(
            f"Expected on {_targets(rows)}: {failure}{tests}.",
            rule.note,
            "A simulation cannot tell this." if any(map(cannot_tell_expected, rows)) else None,
            f"Predicted: {series(predicted, 'or')}." if predicted else None,
            f"The same stack on a CPU: {series(on_cpu, 'or')}." if on_cpu else None,
        )


def _predicted(not_run: Sequence[Row]) -> Iterator[str]:
    for prediction, rows in map_reduce(not_run, lambda row: row.prediction).items():
        if prediction and prediction.outcome not in ("compatible", "unknown"):
            label = PREDICTIONS[prediction.outcome]
            yield f"Predicted on {_targets(rows)}: {label}. {prediction.reason}"


def _joined(*sentences: str | None) -> str:
    return " ".join(filter(None, sentences))
