"""The result of a search, and its report, in Markdown that is also readable in a terminal."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from repromatrix.causes.tracebacks import without_paths
from repromatrix.model import MEASURED, Layer
from repromatrix.results.side_by_side import Differences
from repromatrix.tools.bisect.algorithms import Side
from repromatrix.tools.bisect.trials import Trial, outcome_of
from repromatrix.util.text import count, one_line

_WIDTH = 100
_LABEL_WIDTH = 44


@dataclass(frozen=True)
class SearchStep:
    """Holds one trial, and the side of the change that it fell on."""

    name: str  # the release, the day or the packages
    trial: Trial
    side: Side
    numbers: str | None = None  # how the records differ, if that is the change

    @property
    def outcome(self) -> str:
        return outcome_of(self.trial.result) + (", other numbers" if self.numbers else "")

    @property
    def evidence(self) -> str:
        return self.numbers or self.trial.result.evidence or ""


@dataclass
class SearchResult:
    """Collects results during a search, so that a search that stops early can report them."""

    headline: str = ""
    exit_status: int = 1
    problem: str | None = None
    steps: dict[Any, SearchStep] = field(default_factory=dict)  # shown in the order of their keys
    change: tuple[SearchStep, SearchStep] | None = None
    packages: Differences = field(default_factory=dict)
    blamed: list[str] = field(default_factory=list)  # shown to be enough for the change
    confirmation: str = ""
    layer: Layer | None = None
    notes: list[str] = field(default_factory=list)
    settings: str = ""
    runs: int = 0
    logs: str | None = None

    def ordered(self) -> list[SearchStep]:
        return [self.steps[key] for key in sorted(self.steps)]

    def document(self) -> dict[str, Any]:
        last_old, first_new = [step.name for step in self.change] if self.change else (None, None)
        return {
            "last_old": last_old,
            "first_new": first_new,
            "skipped": [step.name for step in self.ordered() if step.side == "skip"],
            "packages": sorted(self.packages),
            "blamed": self.blamed,
            "runs": self.runs,
            "layer": self.layer and self.layer.model_dump(),
        }


def render(result: SearchResult, command: str) -> str:
    """Write the report. Text from the case goes in indented blocks, which Markdown leaves alone."""
    blocks = [_prose(result.headline), _block([("", result.problem or "")])]
    ends = ([(step.trial.label, step.outcome), ("", step.evidence)] for step in result.change or ())
    blocks.append(_block(itertools.chain(*ends)))
    if result.packages:
        rows = ((n, f"{a or 'absent'} -> {b or 'absent'}") for n, (a, b) in result.packages.items())
        blocks += ["Packages that differ across the change:", _block(rows)]
    blocks += map(_prose, [result.confirmation, *result.notes])
    steps = result.ordered()
    if tried := [(s.trial.label, s.outcome) for s in steps if s.side != "skip"]:
        blocks += ["Tried:", _block(tried)]
    if skipped := [step for step in steps if step.side == "skip"]:
        blocks += ["Skipped:", _block(_skipped(steps))]
    tally = count(result.runs, "environment") + (f", {len(skipped):,} skipped" * bool(skipped))
    # The command and the folder stay on one line each, to be copied.
    unwrapped = [("command", command), ("logs", result.logs)]
    lines = [f"    {label:<9}{one_line(text)}" for label, text in unwrapped if text]
    facts = _block([("cell", result.settings), ("machine", _machine(steps))], 9)
    blocks += [f"The search ({tally}):", "\n".join(filter(None, (facts, *lines)))]
    if result.change:
        blocks += ["For a bug report:", _block(_for_a_bug_report(result, *result.change))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _for_a_bug_report(
    result: SearchResult, old: SearchStep, new: SearchStep
) -> Iterator[tuple[str, str]]:
    """Yield what a maintainer asks first, with no path of this host."""
    for label, step in (("before", old), ("after", new)):
        yield label, f"{step.trial.label}: {step.outcome}"
        yield "", without_paths(step.evidence)
    moved = [f"{n} {a or 'absent'} -> {b or 'absent'}" for n, (a, b) in result.packages.items()]
    yield "changed", ", ".join(moved)
    yield "checked", result.confirmation
    yield "layer", (result.layer.module or "the model itself") if result.layer else ""
    yield "machine", _machine([new])


def _skipped(steps: Sequence[SearchStep]) -> Iterator[tuple[str, str]]:
    """Yield a row for each run of consecutive steps that were skipped for the same reason."""
    for (side, outcome, evidence), alike in itertools.groupby(
        steps, lambda step: (step.side, step.outcome, step.evidence)
    ):
        if side == "skip":
            first, *others = alike
            names = [first.trial.label, *(step.name for step in others)]
            label = ", ".join(names) if len(names) < 4 else f"{names[0]} to {names[-1]}"
            yield label, textwrap.shorten(f"{outcome}: {evidence}", 300, placeholder=" ...")


def _machine(steps: Sequence[SearchStep]) -> str:
    for step in steps:
        if step.trial.result.status in MEASURED:
            seen = step.trial.result.observed
            device = f"{seen.gpu} with driver {seen.driver}" if seen.gpu else seen.cpu
            return f"Python {seen.python}, {seen.backend} backend, {device}"
    return ""


def _prose(text: str) -> str:
    return textwrap.fill(one_line(text), _WIDTH, break_long_words=False, break_on_hyphens=False)


def _block(rows: Iterable[tuple[str, str]], width: int = 0) -> str:
    kept = [(one_line(label), one_line(text)) for label, text in rows if text]
    width = max([width, *(len(label) + 2 for label, _ in kept if 0 < len(label) <= _LABEL_WIDTH)])
    lines = []
    for label, text in kept:
        if len(label) > _LABEL_WIDTH:
            lines += textwrap.wrap(label, _WIDTH - 4, break_on_hyphens=False)
            label = ""
        wrapped = textwrap.wrap(text, _WIDTH - 4 - width, break_on_hyphens=False)
        lines += [f"{'' if n else label:<{width}}{line}" for n, line in enumerate(wrapped)]
    return textwrap.indent("\n".join(lines), "    ")
