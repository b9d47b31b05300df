"""The sentences about a whole run: its counts, and what was not measured or not as expected."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from more_itertools import map_reduce

from repromatrix.hardware import gpus
from repromatrix.model import STATUSES
from repromatrix.report.plain_words import PREDICTIONS
from repromatrix.report.simulations import outcome_word
from repromatrix.report.wording import ignored_text, is_mispredicted, is_only_predicted
from repromatrix.results.table import Table, simulating_command
from repromatrix.util.text import count, list_some, one_line


@dataclass(frozen=True)
class Remark:
    """Holds one sentence about a run. The page opens with the headlines and the alarms."""

    text: str
    kind: Literal["headline", "alarm", "detail"] = "detail"
    has_command: bool = False  # which must stay on one line, to be copied


def remarks(table: Table) -> list[Remark]:
    found = (
        Remark(_counts(table), "headline"),
        *map(Remark, _notes(table)),
        *map(Remark, _about_outputs(table)),
        *(Remark(text, "headline") for text in _about_gpus(table)),
        *_against_expectations(table),
        *_about_simulations(table),
        *map(Remark, _not_measured(table)),
        *_how_to_simulate(table),
        *(Remark(f"Incomplete: {gap}.", "alarm") for gap in table.gaps),
    )
    return [replace(remark, text=one_line(remark.text)) for remark in found]


def _counts(table: Table) -> str:
    """A cell with other numbers has the status `pass`, and is not counted as one here."""
    outcomes = Counter(
        "diverged" if row.failure == "diverged" else row.result.status for row in table.rows
    )
    names = dict.fromkeys(("pass", "diverged", *STATUSES))
    counts = ", ".join(f"{outcomes[name]:,} {name}" for name in names if outcomes[name])
    return f"{count(len(table.rows), 'cell')}: {counts}." if table.rows else "0 cells."


def _notes(table: Table) -> Iterator[str]:
    rows = table.rows
    for stack, note in dict.fromkeys((r.stack, note) for r in rows for note in r.result.notes):
        yield f"In the stack {stack}, {note}"
    yield from dict.fromkeys(row.check.suggestion for row in rows if row.check.suggestion)
    for row in rows:  # an unexpected cell has its layer in its details
        if row.check.expected and row.divergence and row.divergence.layer:
            yield f"In {row.cell.id}, as expected, {row.divergence.detail}."


def _about_outputs(table: Table) -> Iterator[str]:
    if ignored := [kind for row in table.rows if row.divergence for kind in row.divergence.ignored]:
        yield ignored_text(ignored)
    passed = (row for row in table.rows if row.result.status == "pass")
    unrecorded = []
    for name, rows in map_reduce(passed, lambda row: row.cell.case).items():
        case = table.plan.cases[name]
        verdicts = {row.divergence and row.divergence.verdict for row in rows}
        # A suite checks its own numbers, unless its case says how to compare them.
        wants_numbers = not rows[0].result.tests and case.outputs != ()
        wants_numbers |= case.names_reference or case.tolerance is not None
        if verdicts == {None} and rows[1:] and wants_numbers:
            unrecorded.append(name)
        found = [row.divergence for row in rows if row.divergence and row.divergence.control_runs]
        if wobble := max((d.noise or 0 for d in found), default=0):
            size = "more than its own size" if wobble >= 1 else f"{wobble:.0e} of its size"
            yield (
                f"In {name}, a result varies from run to run by {size}, so only a change of "
                "several times that would show in it."
            )
    if unrecorded:
        yield (
            f"No numbers were compared in {list_some(unrecorded)}: a pass there means only exit 0. "
            "To compare words or a saved file, add `outputs: [stdout]` or the file's name."
        )


def _about_gpus(table: Table) -> Iterator[str]:
    on_gpu = [row for row in table.rows if table.plan.targets[row.cell.target].gpu]
    reasons = Counter(row.result.evidence for row in on_gpu if row.result.status == "not-run")
    why = "; ".join(str(reason) for reason, _ in reasons.most_common(3))
    where = " on a real card" if any(row.simulation for row in on_gpu) else ""
    if on_gpu and not any(row.is_measured for row in on_gpu):
        yield f"No GPU cell ran{where}{': ' if why else ''}{why}."
    elif reasons:
        yield f"{count(reasons.total(), 'GPU cell')} did not run{where}: {why}."


def _against_expectations(table: Table) -> Iterator[Remark]:
    ran = sum(row.is_measured for row in table.rows)
    cells = f"{count(ran, 'cell')} that ran"
    if unexpected := sum(row.is_measured and not row.check.expected for row in table.rows):
        yield Remark(f"Not as expected: {unexpected:,} of the {cells}.", "alarm")
    elif ran:
        yield Remark(f"As expected: {'all' if ran > 1 else 'the'} {cells}.", "headline")


def _about_simulations(table: Table) -> Iterator[Remark]:
    outcomes = Counter(outcome_word(row.simulation) for row in table.rows if row.simulation)
    if not outcomes:
        return
    if not any(row.is_measured for row in table.rows):
        yield Remark("Nothing was measured.", "headline")
    totals = ", ".join(f"{outcome} in {number:,}" for outcome, number in outcomes.most_common())
    yield Remark(f"Simulated, and not measured: {totals}.", "headline")
    if unexpected := sum(row.check.expected is False for row in table.rows if row.simulation):
        cells = count(outcomes.total(), "simulated cell")
        yield Remark(f"Not as expected: {unexpected:,} of the {cells}.", "alarm")
    if disputed := sum(row.simulation_disagrees for row in table.rows):
        yield Remark(f"Simulation and prediction disagree in {count(disputed, 'cell')}.")


def _how_to_simulate(table: Table) -> Iterator[Remark]:
    last = table.shards[-1]
    if last.options and last.options.simulate:
        return
    possible = 0
    for row in table.rows:
        if row.cell.id in last.not_run and row.result.status == "not-run" and not row.simulation:
            card = table.plan.targets[row.cell.target].gpu
            if card and gpus.capability_of(card) is not None:
                possible += 1
    if possible:
        text = f"To simulate {count(possible, 'GPU cell')}: {simulating_command(last)}"
        yield Remark(text, has_command=True)


def _not_measured(table: Table) -> Iterator[str]:
    not_run = [row for row in table.rows if row.result.status == "not-run"]
    if awaited := sum(row.expectation is not None for row in not_run):
        yield f"Expected to fail, and not measured: {count(awaited, 'cell')}."
    predicted = Counter(
        PREDICTIONS[r.prediction.outcome] for r in not_run if r.prediction and is_only_predicted(r)
    )
    if outcomes := [f"{outcome} in {number:,}" for outcome, number in predicted.most_common()]:
        yield f"Predicted, and not measured: {', '.join(outcomes)}."
    if reused := sum(bool(row.result.reused_from) for row in table.rows):
        yield f"Reused from earlier runs, and not run again: {count(reused, 'cell')}."
    if wrong := sum(map(is_mispredicted, table.rows)):
        yield f"Measurement and prediction disagree in {count(wrong, 'cell')}."
