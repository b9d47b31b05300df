"""The judged table of a run, which every report is drawn from."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path

from repromatrix.causes.rules import general_advice
from repromatrix.compare.comparer import Comparer
from repromatrix.errors import HarnessError, UsageError, suggest
from repromatrix.matrix.selectors import Facts, resolved_facts
from repromatrix.model import (
    MEASURED,
    Cell,
    Change,
    Divergence,
    Expectation,
    Observed,
    Plan,
    Prediction,
    Result,
    Simulation,
    VariantWheels,
)
from repromatrix.packages.frameworks import plain_name
from repromatrix.predict.cells import Predictor
from repromatrix.results.checks import Check, checks_of, failed
from repromatrix.results.checks import cause_or_exception as cause_or_exception
from repromatrix.results.expectations import Judgement, judge_cell, matching_entries
from repromatrix.results.merge import merge, with_current_rules
from repromatrix.store.runs import Shard, Store, merge_builds
from repromatrix.util.text import count

# What is known of a cell without running it: its values, its `expect` entry, and its CPU twin.


class FactReader:
    """Gives each cell's values as `when` sees them, for the keys that the matrix has."""

    def __init__(self, plan: Plan, builds: Mapping[str, VariantWheels]) -> None:
        self._plan, self._builds = plan, builds
        terms = (term for case in plan.cases.values() for r in case.expect for term in r.when)
        self._names = {term.name for term in terms}
        self._names.update(name for variant in plan.variants.values() for _, name in variant.keys)

    def facts(self, cell: Cell, result: Result) -> Facts:
        if result.status in MEASURED:
            observed = result.observed
        elif result.simulation and result.simulation.result:
            observed = result.simulation.result.observed
        else:
            observed = self._as_locked(cell)
        named = {
            name: version
            for name, version in observed.packages.items()
            if name in self._names or plain_name(name) in self._names
        }
        return resolved_facts(self._plan, cell, observed.model_copy(update={"packages": named}))

    def _as_locked(self, cell: Cell) -> Observed:
        """Return what a cell that did not run would have had, if its wheels were read."""
        build = self._builds.get(cell.variant)
        if build is None:
            return Observed()
        of_wheels = next((wheel.cuda for wheel in build.wheels if wheel.cuda), None)
        cuda = self._plan.variants[cell.variant].cuda or of_wheels
        return Observed(packages=build.packages, cuda=cuda)


def twin_key(plan: Plan, cell: Cell) -> tuple[object, ...]:
    """Cells share this if they differ only in their target, and in the build for its CUDA."""
    values = (pair for pair in plan.keys(cell).items() if pair[0] != ("builtin", "cuda"))
    return cell.case, plan.variants[cell.variant].stack, frozenset(values)


@dataclass(frozen=True)
class Row:
    """Holds one cell with all that is known about it."""

    cell: Cell
    stack: str
    axes: dict[str, str]
    result: Result
    divergence: Divergence | None
    prediction: Prediction | None
    judgement: Judgement
    reproduce: str
    facts: Facts  # its values, as `when` sees them
    expectation: Expectation | None  # the entry that matches it, even if it did not run
    on_cpu: "Row | None" = None  # for a GPU cell that did not run, the same stack on a CPU
    differs_from: str | None = None  # a cell with other numbers, where neither has a reference
    changes: tuple[Change, ...] = ()  # in this run and those before it, oldest first
    simulation_disagrees: bool = False  # with the prediction

    @cached_property
    def checks(self) -> list[Check]:
        return checks_of(self.result, self.divergence, self.differs_from)

    @property
    def failed_checks(self) -> list[Check]:
        return failed(self.checks)

    @property
    def is_unexpected(self) -> bool:
        return self.judgement.expected is False

    @property
    def check(self) -> Judgement:
        return self.judgement

    @property
    def simulation(self) -> Simulation | None:
        return self.result.simulation

    @property
    def simulated_result(self) -> Result | None:
        """What the script did on simulated cards. None if that is not covered, or was not tried."""
        return self.simulation.result if self.simulation else None

    @property
    def is_measured(self) -> bool:
        return self.result.status in MEASURED

    @property
    def failure(self) -> str | None:
        """What went wrong, in one word: a cause, an exception's class, `flaky` or `diverged`."""
        checks = self.failed_checks
        return checks[0].problem if checks else None

    @property
    def advice(self) -> str | None:
        # The first release stored no advice.
        return self.result.advice or (self.result.cause and general_advice()[self.result.cause])


@dataclass(frozen=True)
class Table:
    """Holds a run's rows, and decides its exit status."""

    run: str
    root: Path
    plan: Plan
    shards: Sequence[Shard]
    rows: Sequence[Row]
    gaps: Sequence[str]  # why the run is incomplete, if it is
    builds: Mapping[str, VariantWheels]
    earlier_runs: int = 0  # how many the rows' changes go back

    def latest_change(self, row: Row) -> Change | None:
        return row.changes[-1] if row.changes and row.changes[-1].run == self.run else None

    @property
    def exit_status(self) -> int:
        if self.gaps:
            return 3
        return int(any(row.is_unexpected for row in self.rows))


def load_table(
    store: Store,
    runs: Sequence[str],
    *,
    matrix_path: Path | None = None,
    require: Sequence[str] = (),
    own: Collection[str] = (),
) -> Table:
    """`own` names the shards that a `run` has just stored; other hosts may yet supply the rest."""
    stored = [store.read(run) for run in runs]
    if not any(run.shards for run in stored):
        raise HarnessError(f"{store.root}: the plan of run {runs[-1]} is damaged. Use --resume.")
    merged = merge(stored, own)
    plan, results, shards = merged.plan, merged.results, merged.shards
    builds = reduce(merge_builds, (run.builds for run in stored))
    if matrix_path:
        plan = with_current_rules(plan, matrix_path)
    check_targets(plan, require)
    reported = {cell.target for cell in plan.cells if cell.id in results}
    for cell in plan.cells:
        if cell.target in require and cell.target not in reported:
            why = "no host stored results for this target"
            results[cell.id] = Result(cell=cell.id, status="not-run", evidence=why)

    comparer = Comparer(store.root, plan, results)
    seen_gpus = (gpu for shard in shards for gpu in shard.gpus)
    predictor = Predictor(plan, builds, results, seen_gpus)
    command = shlex.join(shards[-1].command)
    reader = FactReader(plan, builds)
    rows = []
    for cell in plan.cells:
        if cell.id in results:
            result, divergence, differs_from = comparer.compare(cell)
            checks = checks_of(result, divergence, differs_from)
            differs = any(check.is_comparison for check in failed(checks)) and not differs_from
            other = cell.reference if differs and cell.reference != cell.id else differs_from
            ids = f"{cell.id},{other}" if other else cell.id
            facts = reader.facts(cell, result)
            entries = matching_entries(plan.cases[cell.case], facts)
            again = simulating_command(shards[-1]) if cell.id in merged.simulated else command
            rows.append(
                Row(
                    cell=cell,
                    stack=plan.variants[cell.variant].stack,
                    axes=plan.axes(cell),
                    result=result,
                    divergence=divergence,
                    prediction=predictor.predict(cell, result),
                    judgement=judge_cell(cell.case, entries, result, checks),
                    reproduce=f"{again} --where id={ids}",
                    facts=facts,
                    expectation=entries.for_cell or next(iter(entries.for_tests), None),
                    differs_from=differs_from,
                    simulation_disagrees=predictor.disagrees_with_simulation(cell, result),
                )
            )
    rows = _with_cpu_twins(plan, rows)
    damaged = [*(path for run in stored for path in run.damaged), *comparer.damaged]
    gaps = [f"{path} is damaged or missing" for path in damaged]
    gaps += _gaps(rows, require, merged.simulated)
    if not own:
        gaps += _final_gaps(plan, rows, merged.unfinished)
    return Table("+".join(runs), store.root, plan, shards, rows, gaps, builds)


def simulating_command(shard: Shard) -> str:
    switch = [] if "--simulate" in shard.command else ["--simulate"]
    return shlex.join([*shard.command, *switch])


def _with_cpu_twins(plan: Plan, rows: list[Row]) -> list[Row]:
    if all(row.is_measured for row in rows):
        return rows
    on_cpu = (row for row in rows if row.is_measured and not plan.targets[row.cell.target].gpu)
    # Of several CPU targets, one that fails says the most.
    twins = {twin_key(plan, r.cell): r for r in sorted(on_cpu, key=lambda r: bool(r.failure))}
    return [
        replace(row, on_cpu=twins.get(twin_key(plan, row.cell)))
        if row.result.status == "not-run" and plan.targets[row.cell.target].gpu
        else row
        for row in rows
    ]


def check_targets(plan: Plan, require: Sequence[str]) -> None:
    for name in require:
        if name not in plan.targets:
            raise UsageError(f"--require {name}: no such target. {suggest(name, plan.targets)}")


def _gaps(rows: Sequence[Row], require: Sequence[str], simulated: set[str]) -> list[str]:
    gaps = []
    if errors := sum(row.result.status == "error" for row in rows):
        gaps.append(f"{count(errors, 'cell')} met an error of the harness or the host")
    if not any(row.is_measured or row.simulated_result for row in rows):
        gaps.append("no cell ran")
    possible = {row.stack for row in rows if row.result.status != "unavailable"}
    for stack in dict.fromkeys(row.stack for row in rows if row.stack not in possible):
        gaps.append(f"no variant of the stack {stack} could be installed")
    for target in require:
        its_results = [row.result for row in rows if row.cell.target == target]
        if missed := sum(r.status == "not-run" or r.cell in simulated for r in its_results):
            gaps.append(f"the required target {target} has {count(missed, 'cell')} not run")
    return gaps


def _final_gaps(plan: Plan, rows: Sequence[Row], unfinished: set[str]) -> list[str]:
    gaps = []
    if unfinished:
        gaps.append(f"{count(len(unfinished), 'cell')} still to run, or to run again; use --resume")
    if uncompared := sum(
        plan.cases[row.cell.case].names_reference and row.divergence.verdict == "no-reference"
        for row in rows
        if row.divergence
    ):
        gaps.append(f"{count(uncompared, 'cell')} could not be compared with the named reference")
    return gaps
