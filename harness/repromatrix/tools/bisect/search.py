"""Finding the release or the day at which a cell's outcome changes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from repromatrix.compare.judge import TraceJudge
from repromatrix.environments.request import describe
from repromatrix.errors import HarnessError, UnavailableError, UsageError, suggest
from repromatrix.hardware.inventory import require_runnable
from repromatrix.matrix import values
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import Key, typed_facts
from repromatrix.matrix.where import cells_of_case, named_cell
from repromatrix.model import Cell, Divergence
from repromatrix.packages.frameworks import plain_name
from repromatrix.report.grid import spell
from repromatrix.tools.bisect.axes import DayAxis, ReleaseAxis
from repromatrix.tools.bisect.between import narrow_packages
from repromatrix.tools.bisect.result import SearchResult
from repromatrix.tools.bisect.trials import CellTrials, FlakyError
from repromatrix.tools.bisect.walk import AxisSearch, SearchAxis

# Naming the layer at the change that a traced search found, and saying what it could not see.


def place_change(result: SearchResult) -> None:
    traced = [step.trial for step in result.ordered() if step.trial.result.traces]
    judge = TraceJudge(Path())  # a trial's paths are absolute
    if result.change and all(step.trial.result.traces for step in result.change):
        # Steps were judged against the search's start, which other changes may lie behind.
        old, new = (step.trial.result.model_copy(update={"records": ()}) for step in result.change)
        found = judge.judge(Divergence(verdict="identical"), new, old, None)
        result.layer = found.layer
        if found.detail and not any(found.detail in step.evidence for step in result.change):
            result.notes.append(f"Across the change, {found.detail}.")
    passed = [trial for trial in traced if trial.result.status == "pass"]
    for trial in passed[1:]:
        if unknown := judge.compare(trial.result, passed[0].result).unknown:
            result.notes.append(
                f"The layers of {trial.label} were not all compared with those of "
                f"{passed[0].label}, so a change in them may have been missed: {unknown}."
            )
            break


@dataclass(frozen=True)
class BisectQuery:
    """Holds what the user asked `bisect` to search."""

    case: str | None
    where: Sequence[str]
    package: str | None
    date: bool
    ends: tuple[str | None, str | None]  # --from and --to
    between: tuple[str, str] | None

    def check(self) -> None:
        if (self.package is not None) + self.date + bool(self.between) != 1:
            raise UsageError("Say what to search: one of --package NAME, --date and --between.")
        if self.between and (self.case or self.where or any(self.ends)):
            raise UsageError("--between takes two cells, and no CASE, --where, --from or --to.")
        if not (self.between or self.case):
            raise UsageError("Name the case, as in `repromatrix bisect CASE --package numpy`.")


def run_search(query: BisectQuery, trials: CellTrials) -> SearchResult:
    matrix, result = trials.matrix, SearchResult()
    cells, package = _cells(query, matrix)
    for cell in cells:
        if not matrix.plan.variants[cell.variant].is_built:
            raise UsageError(
                f"{cell.id} uses an interpreter or an image as it is, so its packages cannot be "
                "changed. List them in a stack's 'packages'."
            )
        require_runnable(matrix.plan, cell)
    result.settings = _settings(matrix, cells[0])
    try:
        if query.between:
            narrow_packages(trials, cells[0], cells[1], result)
        else:
            axis: SearchAxis = (
                ReleaseAxis(trials, cells, package, query.ends)
                if package
                else DayAxis(trials, cells, query.ends)
            )
            result.settings = _settings(matrix, axis.cell)
            AxisSearch(axis, trials, result).run()
    except (FlakyError, HarnessError, UnavailableError) as error:
        result.headline = "The search stopped without an answer."
        result.problem, result.exit_status = str(error), error.exit_status
    place_change(result)
    result.runs = len(trials.results)
    result.logs = str(trials.logs) if trials.logs.is_dir() else None
    return result


def _cells(query: BisectQuery, matrix: Matrix) -> tuple[list[Cell], str | None]:
    if query.between:
        return [named_cell(matrix, prefix) for prefix in query.between], None
    if query.case not in matrix.plan.cases:
        advice = suggest(query.case or "", matrix.plan.cases)
        raise UsageError(f"There is no case '{query.case}'. {advice}")
    cells = cells_of_case(matrix, query.case, query.where)
    package = None if query.package is None else _package(matrix, cells[0], query.package)
    _require_one(matrix, cells, ("package", package) if package else ("builtin", "as_of"))
    return cells, package


def _package(matrix: Matrix, cell: Cell, spelled: str) -> str:
    """Return the package's name as the stack spells it, so that `mxnet` finds `mxnet-mkl`."""
    try:
        name = values.package_name(spelled)
    except ValueError:
        raise UsageError(f"--package {spelled}: give a name alone, as in numpy.") from None
    variant = matrix.plan.variants[cell.variant]
    listed = variant.packages | variant.conda
    builds = (other for other in listed if plain_name(other) == plain_name(name))
    return name if name in listed else next(builds, name)


def _require_one(matrix: Matrix, cells: Sequence[Cell], searched: Key) -> None:
    facts = [typed_facts(matrix.plan, cell) for cell in cells]
    varying = {}
    for key in dict.fromkeys(key for known in facts for key in known if key != searched):
        taken = dict.fromkeys(known.get(key, ("",))[0] for known in facts)
        if len(taken) > 1:
            varying[key[1]] = list(filter(None, taken))
    if varying:
        lines = [f"  {name}: {', '.join(taken[:8])}" for name, taken in varying.items()]
        name = next((key for key in ("stack", "target") if key in varying), next(iter(varying)))
        heading = f"{len(cells)} cells of {cells[0].case} differ in more than {searched[1]}:"
        advice = f"Leave one with --where, as in --where {name}={varying[name][0]}."
        raise UsageError("\n".join([heading, *lines, advice]))


def _settings(matrix: Matrix, cell: Cell) -> str:
    variant = matrix.plan.variants[cell.variant]
    params = {name: param.text for name, param in cell.params.items()}
    parts = (describe(variant), spell((variant.env | params).items()))
    return f"{cell.id} on {cell.target}; {', '.join(filter(None, parts))}"
