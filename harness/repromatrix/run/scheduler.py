"""The scheduler, which locks environments, gives specs to an executor, and stores what returns."""

import contextlib
import queue
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from more_itertools import map_reduce

from repromatrix.compare.comparer import Comparer
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.lock import LockFile
from repromatrix.environments.provider import environment_spec
from repromatrix.environments.request import EnvironmentRequest, requests_of, snapshot_sources
from repromatrix.errors import HarnessError, NoMatchingHostError
from repromatrix.hardware.inventory import cpu_model
from repromatrix.matrix.load import Matrix
from repromatrix.model import Cell, Gpu, Result
from repromatrix.results.merge import merge
from repromatrix.run.cell_output import CellOutput
from repromatrix.run.executor import Executor
from repromatrix.run.gpu_wheels import read_gpu_wheels
from repromatrix.run.redaction import Redactor, redactor_for
from repromatrix.run.resume import Assignment, reusable
from repromatrix.run.simulation import as_simulated
from repromatrix.run.spec import CellSpec, SpecFactory, passed_variables
from repromatrix.simulator.host import SimulatedHost, host_for
from repromatrix.store.runs import FORMAT, Shard, Store, now
from repromatrix.util.progress import Progress

# Running cells once more, after all have run, to see which of their differences are noise.


def run_controls(
    store: Store,
    run: str,
    shard: str,
    specs: Mapping[str, CellSpec],
    executor: Executor,
    progress: Progress,
) -> None:
    """`specs` has the cells that the command which started at `shard` can run again."""
    merged = merge([store.read(run)], own=[shard])
    results = merged.results
    runnable = {cell for cell in specs if cell in results and results[cell].shard == shard}
    while speeds := Comparer(store.root, merged.plan, results).wanted_controls(runnable):
        controls = {}
        for cell, speed in speeds.items():
            controls[cell] = specs[cell].as_control(speed, results[cell].seconds or 0)
        for output in _run_all(list(controls.values()), executor):
            cell, status = output.result.cell, output.result.status
            if status in ("error", "unavailable"):  # not stored, so that `--resume` tries again
                progress.say(f"{status}: {controls[cell].label}: {output.result.evidence}")
                runnable.remove(cell)
                continue
            progress.say(f"{output.result.outcome}: {controls[cell].label}")
            records = output.records[0] if status == "pass" and output.records else None
            results[cell] = store.add_control(run, results[cell], speeds[cell], records)


def _run_all(specs: Sequence[CellSpec], executor: Executor) -> Iterator[CellOutput]:
    finished: queue.SimpleQueue[CellOutput] = queue.SimpleQueue()

    def deliver(outputs: Sequence[CellOutput]) -> None:
        for output in outputs:
            finished.put(output)

    def start(group: list[CellSpec]) -> None:
        try:
            executor.submit(group, {}, deliver)
        except Exception as error:
            deliver([CellOutput.of_error(spec.cell_id, error, spec.redact) for spec in group])

    starter = ThreadPoolExecutor(1)  # an environment that was evicted is built again first
    for group in map_reduce(specs, lambda spec: spec.variant.model_dump_json()).values():
        starter.submit(start, group)
    starter.shutdown(wait=False)
    left = len(specs)
    while left:
        # A Ctrl-C that the kernel gives to another thread would not end an endless wait.
        with contextlib.suppress(queue.Empty):
            yield finished.get(timeout=0.5)
            left -= 1


BUILDERS = 3  # environments that are locked and built at once


class Scheduler:
    """Carries out one `run` command. Nothing else writes results to the store."""

    def __init__(
        self,
        matrix: Matrix,
        lock: LockFile,
        store: Store,
        run: str,
        assignment: Assignment,
        progress: Progress,
    ) -> None:
        self._matrix, self._plan, self._lock = matrix, matrix.plan, lock
        self._store, self._run, self._progress = store, run, progress
        self._assignment, self._options = assignment, assignment.options
        self._cells = {cell.id: cell for cell in assignment.cells}
        self._not_run: dict[str, str] = {}  # why no host can measure each of these cells
        self._simulated: dict[str, SimulatedHost] = {}
        self._specs: dict[str, CellSpec] = {}  # of the cells that are measured
        self._has_records = False
        self.started = now()  # which names this command's shard of the run
        # Syncing to disk is slow, so it has its own thread, and the next cell starts meanwhile.
        self._writer = ThreadPoolExecutor(1)
        self._writes: queue.SimpleQueue[Future[int]] = queue.SimpleQueue()

    def run(self, executor: Executor, command: tuple[str, ...]) -> None:
        """`command` is stored, to tell readers how to run a cell the same way again."""
        cells, root = self._assignment.cells, self._store.root
        refused, gpus = self._match_hardware(cells, executor)
        self._not_run = {cell_id: str(error) for cell_id, error in refused.items()}
        if self._options.simulate:
            self._choose_simulations(refused)
        runnable = [cell for cell in cells if cell.id not in refused or cell.id in self._simulated]
        requests = requests_of(self._plan, self._matrix.folder, {c.variant for c in runnable})
        requests, source_hashes = snapshot_sources(requests, executor.scratch / "sources")
        source_hashes.pop(self._matrix.path.name, None)  # each case's settings are stored apart
        specs = SpecFactory(self._matrix, runnable, root, self._options.repeat, self._options.trace)
        reusable_results = reusable(self._store, runnable) if self._options.changed else {}
        redact = Redactor(())  # a file's name need not be valid text
        shard = Shard(
            format=FORMAT,
            started=self.started,
            plan=self._plan,
            selected=tuple(self._cells),
            not_run=self._not_run,
            simulated=tuple(self._simulated),
            command=command,
            cpu=cpu_model(),
            gpus=tuple(gpus),
            options=self._options,
            files={redact(name): sha for name, sha in (source_hashes | specs.hashes).items()},
            unshared_scripts=specs.unshared_scripts(),
            named_files={c: tuple(map(redact, names)) for c, names in specs.named_files().items()},
            dropped=self._assignment.dropped,
            mended=self._assignment.mended,
        )

        def environment_of(cell: Cell) -> object:
            variant, request = self._plan.variants[cell.variant], requests.get(cell.variant)
            return request.key if request else (variant.image, variant.interpreter)

        with self._store.writing(self._run), contextlib.ExitStack() as ending:
            self._store.add_shard(self._run, shard)  # first, so that an interruption shows
            faults = {c: e for c, e in refused.items() if not isinstance(e, NoMatchingHostError)}
            self._progress.expect(len(runnable) + len(faults))
            self._write([self._error(cell_id, error) for cell_id, error in faults.items()])
            if self._plan.releases:
                self._lock.update(releases=self._plan.releases)
            builders = ThreadPoolExecutor(BUILDERS)
            ending.callback(self._writer.shutdown)  # which stores the cells that have finished
            ending.callback(builders.shutdown, wait=False, cancel_futures=True)
            # GPU cells' environments are built first, since a GPU's time costs the most.
            runnable.sort(key=lambda c: c.id in refused or not self._plan.targets[c.target].gpu)
            for group in map_reduce(runnable, environment_of).values():
                request = requests.get(group[0].variant)
                builders.submit(self._start, group, request, specs, reusable_results, executor)
            stored = 0
            while stored < len(runnable):
                # A Ctrl-C that the kernel gives to another thread would not end an endless wait.
                with contextlib.suppress(queue.Empty):
                    stored += self._writes.get(timeout=0.5).result()
            if self._has_records:
                run_controls(
                    self._store, self._run, self.started, self._specs, executor, self._progress
                )
            if wheels := read_gpu_wheels(self._matrix, cells, self._lock, self._progress):
                self._store.add_builds(self._run, wheels)

    def _match_hardware(
        self, cells: Sequence[Cell], executor: Executor
    ) -> tuple[dict[str, HarnessError], list[Gpu]]:
        """Return why each cell that cannot run cannot, and the GPUs that the others may use."""
        refused: dict[str, HarnessError] = {}
        gpus: list[Gpu] = []
        for cell in cells:
            target, case = self._plan.targets[cell.target], self._plan.cases[cell.case]
            try:
                gpus += executor.gpus_for(target, case.gpus)
            except HarnessError as error:
                refused[cell.id] = error
        return refused, list(dict.fromkeys(gpus))

    def _choose_simulations(self, refused: Mapping[str, HarnessError]) -> None:
        """A host whose driver is broken might have matched, so its cells stay errors."""
        for cell_id, error in refused.items():
            cell = self._cells[cell_id]
            target, case = self._plan.targets[cell.target], self._plan.cases[cell.case]
            if not (target.gpu and isinstance(error, NoMatchingHostError)):
                continue
            if host := host_for(target, case):
                self._simulated[cell_id] = host
            elif target.gpu.lower() != "any":
                self._not_run[cell_id] += f", and {case.gpus} x {target.gpu} cannot be simulated"

    def _spec(
        self, specs: SpecFactory, cell: Cell, environment: EnvironmentSpec | None, backend: str
    ) -> CellSpec:
        spec, host = specs.make(cell, environment, backend), self._simulated.get(cell.id)
        return spec.simulated_on(host) if host else spec

    def _start(
        self,
        cells: list[Cell],
        request: EnvironmentRequest | None,
        specs: SpecFactory,
        reusable_results: Mapping[str, Result],
        executor: Executor,
    ) -> None:
        try:
            variant = self._plan.variants[cells[0].variant]
            backend = executor.choose_backend(self._options.backend, variant)
            environment = environment_spec(self._lock, request, self._progress)
            if environment:
                self._store.add_lock(self._run, environment.locked)
            kept, earlier, group = [], {}, []
            for spec in (self._spec(specs, cell, environment, backend) for cell in cells):
                if not spec.simulated:
                    self._specs[spec.cell_id] = spec
                result = self._assignment.kept.get(spec.cell_id)
                # The fingerprint covers a built environment, so that need not even be built.
                if result and environment and result.fingerprint == spec.fingerprint:
                    kept.append(CellOutput(result, is_kept=True))
                    continue
                if not result and spec.cell_id in reusable_results and not spec.reaches_outside:
                    result = reusable_results[spec.cell_id]
                if result and result.fingerprint == spec.fingerprint:
                    earlier[spec.cell_id] = result
                group.append(spec)
            cells = [self._cells[spec.cell_id] for spec in group]
            self._deliver(kept)
            if group:
                executor.submit(group, earlier, self._deliver)
        except Exception as error:
            self._deliver([self._error(cell.id, error, request) for cell in cells])

    def _deliver(self, outputs: Sequence[CellOutput]) -> None:
        self._writes.put(self._writer.submit(self._write, outputs))

    def _write(self, outputs: Sequence[CellOutput]) -> int:
        ours = {"shard": self.started}
        if kept := [output.result.model_copy(update=ours) for output in outputs if output.is_kept]:
            self._store.add_reused(self._run, kept)
        for output in outputs:
            self._has_records |= bool(output.records or output.result.records)
            if host := self._simulated.get(output.result.cell):
                output = as_simulated(host, output)
            result = output.result.model_copy(update=ours)
            if result.simulation:
                result = result.model_copy(update={"evidence": self._not_run[result.cell]})
            if not output.is_kept:
                try:
                    self._store.add_result(
                        self._run, result, output.log, output.records, output.traces
                    )
                except OSError as error:
                    why = HarnessError(
                        f"Its result could not be stored in {self._store.root}: {error.strerror}."
                    )
                    result = self._error(result.cell, why).result.model_copy(update=ours)
                    self._store.add_result(self._run, result)
            self._progress.cell_done(self._plan.label(self._cells[result.cell]), result)
        return len(outputs)

    def _error(
        self, cell_id: str, error: Exception, request: EnvironmentRequest | None = None
    ) -> CellOutput:
        passed = passed_variables(self._plan.cases[self._cells[cell_id].case])
        redact = redactor_for(passed, request.addresses() if request else ())
        return CellOutput.of_error(cell_id, error, redact)
