"""The words that the terminal and Markdown reports share."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from repromatrix.model import MEASURED, Change, LineDifference, Simulation
from repromatrix.report import simulations
from repromatrix.report.grid import spell
from repromatrix.report.plain_words import PREDICTIONS, expected_word, title_of
from repromatrix.report.suites import tally_text
from repromatrix.results.table import Row, Table
from repromatrix.util.text import count, list_some, one_line

_VERDICTS = {"reference": "pass ref", "identical": "pass identical", "no-reference": "pass no-ref"}
_LEGEND = {
    "!": "! not as expected",
    "pass ref": "ref: what the others are compared with",
    "Δ": "Δ: worst relative L2 error",
    "no-ref": "no-ref: its reference did not pass in this run",
    "±": "±: error between a cell's own runs",
    "emulated": "emulated: a larger GPU with memory held back",
    "(simulated": "(simulated: ...): not measured, only tried on a card that computes nothing",
    "not covered": "not covered: the simulation cannot tell",
    "expected ": "(expected ...): not run, and the matrix file expects this failure",
    "Δ?": "Δ?: a change of unknown size",
    "?": "(...?): not run, only predicted from the wheels",
    "kernels load": "kernels load: says nothing of whether the case passes",
    "CPU:": "CPU: what the same stack did on a CPU",
    " from ": "from: reused, as nothing has changed since that day",
    "≠": "≠: not as predicted",
}

_Fact = tuple[str, object]  # a label, and its text or else something false


@dataclass
class Detail:
    """Holds the facts about a cell that needs a reader's attention."""

    heading: str
    place: str
    facts: list[tuple[str, str]] = field(default_factory=list)


def is_only_predicted(row: Row) -> bool:
    known = row.prediction is not None and row.prediction.outcome != "unknown"
    return known and row.result.status == "not-run" and not row.simulated_result


def is_mispredicted(row: Row) -> bool:
    return row.prediction is not None and row.prediction.agrees is False


def outcome_text(row: Row) -> str:
    result, divergence = row.result, row.divergence
    text = f"fail {row.failure}" if result.status == "fail" else result.outcome
    if divergence:
        error = "in text" if divergence.lines else "Δ?"
        error = error if divergence.rel_l2 is None else f"Δ{divergence.rel_l2:.1e}"
        others = {"within": f"pass {error}", "diverged": f"diverged {error}"}
        if result.status == "pass":
            text = (_VERDICTS | others).get(divergence.verdict, divergence.verdict)
        if row.failure == "diverged" and row.differs_from:
            text = "diverged no-ref"
        text += f" ±{divergence.noise:.0e}" if divergence.noise else ""
    if result.tests:
        ran = [test.status for test in result.tests if test.status != "skip"]
        text += f" ({ran.count('fail')} of {len(ran)})" if "fail" in ran else ""
        missed = sum(test.outcome == "not-run" for test in result.tests)
        text += f" ({missed} not run)" if missed else ""
    return text


def cell_text(row: Row) -> str:
    if row.simulation:
        return _simulated_text(row, row.simulation)
    if row.result.status == "not-run":
        known = _known_without_running(row)
        return f"({'; '.join(known)})" if known else "not-run"
    text = outcome_text(row)
    text += " emulated" if row.result.emulated else ""
    text += f" from {(row.result.observed.time or '')[:10]}" if row.result.reused_from else ""
    text += " ≠" if is_mispredicted(row) else ""
    return f"! {text}" if row.check.expected is False else text


def _simulated_text(row: Row, simulation: Simulation) -> str:
    """Where the simulation leaves a failure open, the sign of that failure stays in sight."""
    known = [f"simulated: {simulations.outcome_word(simulation)}"]
    if simulation.result is None or simulations.cannot_tell_expected(row):
        known += _known_without_running(row)
    text = f"({'; '.join(known)})"
    text += f" from {row.result.finished[:10]}" if row.result.reused_from else ""
    text += " ≠" if row.simulation_disagrees else ""
    return f"! {text}" if row.check.expected is False else text


def _known_without_running(row: Row) -> list[str]:
    """Put a sign of failure first. That kernels load is said only where there is nothing else."""
    known = [f"expected {expected_word(row.expectation.cause)}"] if row.expectation else []
    if row.on_cpu and row.on_cpu.failure and not known:
        known.append(f"CPU: {cpu_text(row.on_cpu)}")
    if row.prediction and is_only_predicted(row):
        outcome = row.prediction.outcome
        is_repeated = row.expectation and row.expectation.cause == outcome
        if not (is_repeated or (outcome == "compatible" and (known or row.simulation))):
            known.append(f"{PREDICTIONS[outcome]}?")
    return known


def cpu_text(twin: Row) -> str:
    return f"fail {twin.failure}" if twin.result.status == "fail" else twin.failure or "pass"


def legend(table: Table) -> str:
    shown = " ".join({cell_text(row) for row in table.rows})
    signs = {sign for sign in _LEGEND if sign in shown.replace("Δ?", "")}
    if "Δ?" in shown:
        signs.add("Δ?")
    return "; ".join(words for sign, words in _LEGEND.items() if sign in signs)


def details(table: Table) -> Iterator[Detail]:
    """Every unexpected cell; and whatever else needs a look, once for each reason."""
    alike: dict[tuple[str, str | None], list[Row]] = {}  # by heading and reason
    for row in table.rows:
        if row.check.expected is False:
            yield detail(table, row, f"{cell_text(row)}, {row.check.surprise}")
        elif is_mispredicted(row):
            yield detail(table, row, f"{cell_text(row)}, as expected but not as predicted")
        elif disagreement := simulations.disagreement(row):
            alike.setdefault((f"{cell_text(row)}, not as predicted", disagreement), []).append(row)
        elif row.result.status in ("error", "unavailable"):
            alike.setdefault((row.result.status, row.result.evidence), []).append(row)
    for (heading, _), (first, *others) in alike.items():
        more = f", like {count(len(others), 'other cell')}" if others else ""
        yield detail(table, first, heading + more)


def detail(table: Table, row: Row, heading: str) -> Detail:
    facts = [
        *(_simulated_facts(row, row.simulation) if row.simulation else _facts(row)),
        ("note", row.check.note),
        ("log", row.result.log and str(table.root / row.result.log)),
        ("again", row.reproduce),
    ]
    place = spell([(f"{row.stack} on", row.cell.target), *row.axes.items()])
    known = [(label, one_line(str(text))) for label, text in facts if text]
    return Detail(one_line(f"{row.cell.id}: {heading}"), place, known)


def _simulated_facts(row: Row, simulation: Simulation) -> list[_Fact]:
    tests = simulation.result.tests if simulation.result else ()
    surprising = [test for test in tests if test.id in row.check.tests]
    predicted = row.prediction if row.simulation_disagrees else None
    return [
        ("simulated", f"on {simulation.hardware}; nothing was measured"),
        ("cause", simulation.outcome != "unknown" and title_of(simulation.outcome)),
        ("evidence", simulation.evidence),
        *(("test", f"{test.id}: {test.evidence or 'runs'}") for test in surprising[:6]),
        ("peak", simulations.peaks_text(simulation)),
        ("caution", simulation.read_computed_values and simulations.READ_VALUES),
        ("try", simulations.advice_of(simulation)),
        ("predicted", predicted and f"{PREDICTIONS[predicted.outcome]}. {predicted.reason}"),
    ]


def _facts(row: Row) -> list[_Fact]:
    result = row.result
    # Known failures may be many, so they are left out where another test was a surprise.
    surprising = set(row.check.tests)
    failed = [test for test in result.tests if test.status == "fail"]
    failed = [test for test in failed if test.id in surprising or not surprising]
    passed = [t.id for t in result.tests if t.id in surprising and t.status == "pass"]
    lines = [f"{test.id}: {test.evidence}" for test in failed[:6]]
    evidence = result.evidence
    if result.only_tests_failed and result.status == "fail":
        evidence = next(iter(lines), None)
    predicted = row.prediction if row.prediction and row.prediction.agrees is not None else None
    return [
        ("cause", result.cause != "unknown" and result.cause and title_of(result.cause)),
        ("evidence", evidence or (row.divergence and row.divergence.detail)),
        ("layer", result.status == "fail" and row.divergence and row.divergence.detail),
        *(("also", line) for line in lines if line != evidence),
        *(("also", f"{test.id}: {f.evidence}") for test in failed[:6] for f in test.also[:2]),
        *(("also", f"in another repeat: {f.evidence}") for f in result.also[:2]),
        ("also", f"{len(failed) - 6} more failed tests" if len(failed) > 6 else None),
        *(
            ("also", line_text(line))
            for line in (row.divergence.lines if row.divergence else ())[1:]
        ),
        ("passed", list_some(passed)),
        ("tests", tally_text(result.tests)),
        ("reference", row.divergence and row.divergence.detail and row.divergence.reference),
        ("try", row.advice),
        ("predicted", predicted and f"{PREDICTIONS[predicted.outcome]}. {predicted.reason}"),
    ]


def line_text(line: LineDifference) -> str:
    ours, theirs = (repr(text) if text else "nothing" for text in (line.cell, line.reference))
    return f"line {line.line} has {ours}, and the reference has {theirs}"


def ignored_text(kinds: Iterable[str]) -> str:
    return f"Ignored in outputs: {list_some(list(dict.fromkeys(kinds)))}."


def transitions(table: Table) -> list[tuple[Row, Change]]:
    """Newest first. A cell that keeps flipping is flaky once, and not every night."""
    found = [
        (row, change)
        for row in table.rows
        for change, following in zip(row.changes, (*row.changes[1:], None), strict=False)
        if not (following and change.kind == following.kind == "flaky")
    ]
    return sorted(found, key=lambda pair: pair[1].started, reverse=True)


def latest_changes(table: Table) -> list[str]:
    found = ((row, table.latest_change(row)) for row in table.rows)
    return _change_lines(table, [(row, change) for row, change in found if change])


def earlier_changes(table: Table, most: int) -> list[str]:
    """List what changed before this run, newest first, with the day of each change."""
    found = [(row, change) for row, change in transitions(table) if change.run != table.run]
    days = (change.started[:10] for _, change in found)
    lines = list(map("{}, {}".format, days, _change_lines(table, found[:most])))
    return [*lines, f"and {len(found) - most:,} more"] if found[most:] else lines


def _change_lines(table: Table, changes: list[tuple[Row, Change]]) -> list[str]:
    """Name each cell by the values that tell it from the others of its case and stack."""
    if not changes:
        return []
    cells = Counter((row.cell.case, row.stack) for row in table.rows)
    having = Counter((r.cell.case, r.stack, pair) for r in table.rows for pair in r.axes.items())
    lines = []
    for row, change in changes:
        group = row.cell.case, row.stack
        own = (pair for pair in row.axes.items() if having[(*group, pair)] < cells[group])
        place = spell([(f"{row.stack} on", row.cell.target), *own])
        lines.append(one_line(f"{row.cell.id} ({place}): {change_text(change)}"))
    return lines


def history_heading(table: Table) -> str:
    kinds = Counter(change.kind for row in table.rows if (change := table.latest_change(row)))
    found = ", ".join(f"{number:,} {kind.replace('-', ' ')}" for kind, number in kinds.items())
    return f"Against the {count(table.earlier_runs, 'run')} before: {found or 'nothing new'}"


def change_text(change: Change) -> str:
    more = f", and {len(change.changed) - 8} more" if change.changed[8:] else ""
    changed = f" Changed: {', '.join(change.changed[:8])}{more}."
    if not change.changed:
        known = "unavailable" not in (change.before, change.after)
        changed = " Nothing that is recorded has changed." if known else ""
    outcomes = " → ".join(dict.fromkeys((change.before, change.after)))
    named = {"Now failing": change.failing_tests, "Passing again": change.fixed_tests}
    tests = "".join(f" {label}: {list_some(ids)}." for label, ids in named.items() if ids)
    return one_line(f"{change.kind.replace('-', ' ')} ({outcomes}).{tests}{changed}")


def provenance(table: Table) -> str:
    """When, and on what, the run was measured."""
    seen = [row.result.observed for row in table.rows if row.result.status in MEASURED]
    cpus = dict.fromkeys(observed.cpu for observed in seen if observed.cpu)
    gpus = dict.fromkeys(f"{o.gpu} with driver {o.driver}" for o in seen if o.gpu)
    backends = dict.fromkeys(observed.backend for observed in seen if observed.backend)
    started = table.shards[0].started[:16].replace("T", " ")
    hardware = f"CPU: {', '.join(cpus)}. GPU: {', '.join(gpus) or 'none'}. " if seen else ""
    how = f"Backend: {', '.join(backends)}." if backends else ""
    return one_line(f"Run {table.run}, started {started} UTC. {hardware}{how}")
