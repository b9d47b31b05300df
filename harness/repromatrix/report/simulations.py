"""The words for what a cell did on simulated cards. None of them is the word for a pass."""

from collections.abc import Iterable, Iterator, Sequence

from more_itertools import map_reduce

from repromatrix.model import Simulation
from repromatrix.report.plain_words import PREDICTIONS
from repromatrix.results.table import Row, cause_or_exception
from repromatrix.util.text import count, list_some, one_line
from repromatrix.util.units import format_size

READ_VALUES = "The script read values that were not computed, so a real run may take another path."

_MOST_NOTES = 6  # under one case's grid


def outcome_word(simulation: Simulation) -> str:
    """Return `runs`, `not covered`, a cause, or the class of an exception with no known cause."""
    if simulation.result is None:
        return "not covered"
    return "runs" if simulation.outcome == "runs" else cause_or_exception(simulation.result)


def simulated_failure(row: Row) -> str | None:
    if row.simulation and row.simulation.outcome not in ("runs", "not-covered"):
        return outcome_word(row.simulation)
    return None


def cannot_tell_expected(row: Row) -> bool:
    """Whether the cell runs, and is still expected to fail in a way that could not have shown."""
    runs = row.simulation is not None and row.simulation.outcome == "runs"
    return runs and row.expectation is not None and row.check.expected is None


def advice_of(simulation: Simulation) -> str | None:
    return simulation.result.advice if simulation.result else None


def peak_of(simulation: Simulation) -> int | None:
    """Return the peak of the fullest card, or None if no card was used."""
    return max(simulation.peak_gpu_bytes_by_card, default=0) or None


def peaks_text(simulation: Simulation) -> str | None:
    if not peak_of(simulation):
        return None
    sizes = [format_size(peak) for peak in simulation.peak_gpu_bytes_by_card]
    if len(sizes) == 1:
        return sizes[0]
    return ", ".join(f"{size} on card {card}" for card, size in enumerate(sizes))


def peak_sentence(simulations: Iterable[Simulation]) -> str | None:
    # What is not covered may have allocated anything.
    peaks = sorted(filter(None, (peak_of(each) for each in simulations if each.result)))
    if not peaks:
        return None
    ends = dict.fromkeys((format_size(peaks[0]), format_size(peaks[-1])))
    return f"Peak GPU memory: {' to '.join(ends)}."


def disagreement(row: Row) -> str | None:
    if not (row.simulation_disagrees and row.simulation and row.prediction):
        return None
    return (
        f"Simulation and prediction disagree. Simulated: {outcome_word(row.simulation)}. "
        f"Predicted: {PREDICTIONS[row.prediction.outcome]}. {row.prediction.reason}"
    )


def simulation_notes(rows: Sequence[Row]) -> list[str]:
    """Write a note for each group of one case's cells that did the same. Failures come first."""
    simulated = [(row, row.simulation) for row in rows if row.simulation]
    simulated.sort(key=lambda pair: (not simulated_failure(pair[0]), pair[1].result is None))
    groups = list(map_reduce(simulated, lambda pair: _group_key(pair[1])).values())
    notes = [one_line(" ".join(_sentences(group))) for group in groups[:_MOST_NOTES]]
    if rest := sum(map(len, groups[_MOST_NOTES:])):
        notes.append(f"Not shown: {count(rest, 'simulated cell')}. `report --json` has them all.")
    return notes


def _group_key(simulation: Simulation) -> tuple[str, str | None]:
    # An error's figures differ from cell to cell, so failures go by their advice.
    why = advice_of(simulation) if simulation.result else simulation.evidence
    return outcome_word(simulation), why


def _sentences(group: Sequence[tuple[Row, Simulation]]) -> Iterator[str]:
    example, fullest = max(group, key=lambda pair: peak_of(pair[1]) or 0)
    targets = list_some(list(dict.fromkeys(row.cell.target for row, _ in group)))
    yield f"Simulated on {targets}: {outcome_word(fullest)} in {count(len(group), 'cell')}."

    if peaks := peak_sentence(simulation for _, simulation in group):
        yield peaks
    readers = sum(simulation.read_computed_values for _, simulation in group)
    if readers and fullest.result:
        yield f"In {count(readers, 'cell')}, the script read values that were not computed."

    if any(simulation.evidence != fullest.evidence for _, simulation in group):
        yield f"For example, in {example.cell.id}:"
    yield fullest.evidence
    if advice := advice_of(fullest):
        yield f"Try: {advice}"
