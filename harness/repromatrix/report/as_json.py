"""The table as the JSON that programs read, and its schema. docs/formats.md has each field."""

import json
from typing import Any, Literal

from pydantic import Field

from repromatrix.model import (
    Cause,
    Change,
    Divergence,
    FrozenModel,
    Observed,
    Prediction,
    PytestOutcome,
    PytestResult,
    Selector,
    Status,
    Verdict,
)
from repromatrix.report import simulations
from repromatrix.report.suites import outcome_of
from repromatrix.report.summaries import CaseSummary, summaries
from repromatrix.results.table import Row, Table

FORMAT = 1
DIALECT = "https://json-schema.org/draft/2020-12/schema"


def cell_document(table: Table, row: Row) -> dict[str, Any]:
    result, change = row.result, table.latest_change(row)
    notes = row.check.note, row.check.suggestion, simulations.disagreement(row), *result.notes
    return {
        "id": row.cell.id,
        "case": row.cell.case,
        "stack": row.stack,
        "target": row.cell.target,
        "axes": row.axes,
        "status": result.status,
        "cause": result.cause,
        "evidence": result.evidence,
        "expected": row.check.expected,
        "exception": result.exception,
        "advice": row.advice,
        "expectation": row.expectation and row.expectation.model_dump(include={"cause", "note"}),
        "on_cpu": row.on_cpu and _twin_document(row.on_cpu),
        "divergence": row.divergence and row.divergence.model_dump(mode="json"),
        "prediction": row.prediction and row.prediction.model_dump(),
        "simulation": _simulation_document(row),
        "change": change and change.model_dump(mode="json"),
        "emulated": result.emulated,
        "reused_from": result.reused_from,
        "notes": list(filter(None, notes)),
        "observed": result.observed.model_dump(),
        "seconds": result.seconds,
        "metrics": result.metrics,
        "tests": list(map(_test_document, result.tests)),
        "log": None if row.simulation else result.log,
        "reproduce": row.reproduce,
    }


def _simulation_document(row: Row) -> dict[str, Any] | None:
    simulation = row.simulation
    if simulation is None:
        return None
    return {
        "outcome": simulation.outcome,
        "evidence": simulation.evidence,
        "advice": simulations.advice_of(simulation),
        "hardware": simulation.hardware,
        "peak_gpu_bytes": simulations.peak_of(simulation),
        "peak_gpu_bytes_by_card": list(simulation.peak_gpu_bytes_by_card),
        "read_computed_values": simulation.read_computed_values,
        "log": row.result.log,
    }


def _twin_document(row: Row) -> dict[str, Any]:
    outcome = {"status": row.result.status, "cause": row.result.cause}
    return {"id": row.cell.id, **outcome, "verdict": row.divergence and row.divergence.verdict}


def _summary_document(summary: CaseSummary) -> dict[str, Any]:
    rule = None if summary.fails_when is None else list(map(_selector_document, summary.fails_when))
    return {"case": summary.case, "text": summary.text, "fails_when": rule}


def _selector_document(selector: Selector) -> dict[str, Any]:
    return {term.name: term.values if term.values[1:] else term.values[0] for term in selector}


def _test_document(test: PytestResult) -> dict[str, Any]:
    why = {"cause": test.cause, "message": test.evidence}
    return {"id": test.id, "status": test.status, "outcome": outcome_of(test), **why}


def render(table: Table) -> str:
    """A line for each cell: indenting would take several times the time and the memory."""
    cells = ",\n".join(json.dumps(cell_document(table, row)) for row in table.rows)
    cases = ",\n".join(json.dumps(_summary_document(s)) for s in summaries(table).values())
    head = f'"format": {FORMAT}, "run": {json.dumps(table.run)}'
    return f'{{{head}, "summaries": [\n{cases}\n], "cells": [\n{cells}\n]}}\n'


# These classes' names are published, as the keys of the schema's $defs.
class Test(FrozenModel):
    """Describes one test of a pytest cell."""

    id: str
    status: Literal["pass", "fail", "skip"]
    outcome: PytestOutcome = Field(description="A test that did not run has the status skip.")
    cause: Cause | None
    message: str | None = Field(description="The error, or the reason for a skip or an xfail.")


class Expectation(FrozenModel):
    """Describes the `expect` entry that matches a cell. It is never a measurement."""

    cause: Cause | Literal["diverged"]
    note: str | None


class OnCpu(FrozenModel):
    """Describes what the same stack did on a CPU."""

    id: str
    status: Status
    cause: Cause | None
    verdict: Verdict | None


class Simulation(FrozenModel):
    """Describes what a GPU cell did on simulated cards. It is never a measurement."""

    outcome: Cause | Literal["runs", "not-covered"]
    evidence: str
    advice: str | None
    hardware: str
    peak_gpu_bytes: int | None = Field(description="Of the fullest card. Null if none was used.")
    peak_gpu_bytes_by_card: list[int]
    read_computed_values: bool = Field(description="If so, a real run may take another path.")
    log: str | None = Field(description="A path under the results folder.")


class Summary(FrozenModel):
    """Says what one case does."""

    case: str
    text: str
    fails_when: list[dict[str, str | list[str]]] | None = Field(
        description="Selectors for the measured cells that fail, are flaky or diverge. "
        "Null if nothing ran, or if no short rule fits."
    )


class Cell(FrozenModel):
    """Describes one cell of the table."""

    id: str = Field(description="The same across runs and hosts.")
    case: str
    stack: str
    target: str
    axes: dict[str, str] = Field(description="Every key of the variant and params, as typed.")
    status: Status
    cause: Cause | None = Field(description="Null unless the status is fail or flaky.")
    evidence: str | None
    exception: str | None = Field(description="The class of the fatal exception.")
    advice: str | None
    expected: bool | None = Field(
        description="Null if the cell did not run, unless its simulation contradicts `expect`."
    )
    expectation: Expectation | None
    on_cpu: OnCpu | None = Field(description="Only for a GPU cell that did not run.")
    divergence: Divergence | None
    prediction: Prediction | None = Field(description="Never a measurement. Null for a CPU cell.")
    simulation: Simulation | None = Field(description="If there is one, the status is not-run.")
    change: Change | None = Field(description="Null if its outcome is as in the run before.")
    emulated: bool = Field(description="A larger GPU stood in, with memory held back.")
    reused_from: str | None = Field(description="The earlier run that measured or simulated it.")
    notes: list[str]
    observed: Observed
    seconds: float | None
    metrics: dict[str, float | str]
    tests: list[Test]
    log: str | None = Field(description="A path under the results folder.")
    reproduce: str


class Results(FrozenModel):
    """Describes the table of a repromatrix run. Fields may be added within a format."""

    format: Literal[1]
    run: str
    summaries: list[Summary]
    cells: list[Cell]


def render_schema() -> str:
    return json.dumps({"$schema": DIALECT} | Results.model_json_schema(), indent=1) + "\n"
