"""`Worker.run`, which is the only way to run a cell."""

import contextlib
import itertools
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from repromatrix.backends import Reaper
from repromatrix.backends.pruning import make_room
from repromatrix.backends.reaper import reaping
from repromatrix.backends.registry import Backends
from repromatrix.disk.files import digest, file_digest, remove_tree
from repromatrix.environments.build import EnvironmentSpec, built_prefix
from repromatrix.environments.contents import overlaps
from repromatrix.environments.pylock import require_glibc
from repromatrix.environments.request import describe
from repromatrix.errors import HarnessError, UsageError
from repromatrix.hardware import nvml
from repromatrix.hardware.cuda_driver import reserve_gpu_memory
from repromatrix.hardware.inventory import cpu_model, gpus_for, inventory, lease
from repromatrix.model import Gpu, Result
from repromatrix.run import links
from repromatrix.run.attempt import run_attempt
from repromatrix.run.cell_output import CellOutput
from repromatrix.run.launch import (
    PreparedEnvironment,
    prepare_launch,
    shadow_notes,
    with_compilers,
    with_own_programs,
    write_incell,
)
from repromatrix.run.observed import driver_notes, keep_trace, observe, setup_of, trace_notes
from repromatrix.run.outcome import Outcome, decide
from repromatrix.run.repeats import combine, keep_records, whole_log
from repromatrix.run.sharing import StandIns
from repromatrix.run.simulation import Simulator, on_simulated_cards
from repromatrix.run.snapshot import stamp, walk
from repromatrix.run.spec import CellSpec, case_command
from repromatrix.simulator.host import read_activity
from repromatrix.simulator.library import cached_library
from repromatrix.store.runs import now
from repromatrix.util.progress import Progress
from repromatrix.util.text import list_some
from repromatrix.util.units import format_duration
from repromatrix.util.verbose import announced

_AGAIN = "repromatrix: the case could not write to a link, and ran again with copies of {}"
_INSTALLED = re.compile(r"/(site|dist)-packages(/|$)")


def require_linux() -> None:
    if sys.platform != "linux":
        raise UsageError("Running cells needs Linux. Use a Linux host, a container or WSL.")


@contextlib.contextmanager
def start_worker(progress: Progress, jobs: int = 1) -> Iterator["Worker"]:
    """Yield a worker for this host. All that it starts or writes ends with the block."""
    require_linux()
    with reaping() as reaper:
        yield Worker(reaper, progress, jobs)


class Worker:
    """Runs cells on this host, from any number of threads. It knows no matrix and no store."""

    def __init__(self, reaper: Reaper, progress: Progress, jobs: int) -> None:
        self._cores = threading.Semaphore(jobs)
        self.stop = threading.Event()  # once it is set, running cells end with an error
        self.scratch = reaper.scratch
        self.backends = Backends(reaper, progress.say)
        self._reaper, self._progress = reaper, progress
        self._incell = write_incell(reaper.scratch / "incell")
        self._stand_ins = StandIns(reaper.scratch, progress)
        self._prepared: dict[object, PreparedEnvironment] = {}

    def run(self, spec: CellSpec) -> CellOutput:
        """Build the environment if need be, lease GPUs, and run every repeat of the cell.

        Whatever keeps the cell from running is returned as its `error` or `unavailable`.
        """
        scratch = self._reaper.scratch / secrets.token_hex(4)
        try:
            with self.prepared(spec) as environment, self._leased_gpus(spec) as gpus:
                if spec.interactive:
                    return self._open_shell(spec, environment, gpus, scratch)
                if spec.simulated:
                    return self._simulate(spec, environment, scratch)
                return self._measure(spec, environment, gpus, scratch)
        except Exception as error:
            return CellOutput.of_error(spec.cell_id, error, spec.redact)
        finally:
            self._progress.done(spec.cell_id)
            remove_tree(scratch)

    @contextlib.contextmanager
    def prepared(self, spec: CellSpec) -> Iterator[PreparedEnvironment]:
        """Yield the spec's environment. Cells that run within the block share it."""
        built, variant = spec.environment, spec.variant
        key = (built.request.key, built.key) if built else (variant.image, variant.interpreter)
        if key in self._prepared:
            yield self._prepared[key]
            return
        with contextlib.ExitStack() as held:
            started, title = time.monotonic(), describe(variant)
            with self._progress.task(title, f"{'preparing' if built else 'inspecting'} {title}"):
                self._prepared[key] = self._prepare(spec, held)
            held.callback(self._prepared.pop, key)
            took = format_duration(time.monotonic() - started)
            self._progress.done(title, f"ready in {took}: {title}")
            yield self._prepared[key]

    def _prepare(self, spec: CellSpec, held: contextlib.ExitStack) -> PreparedEnvironment:
        backend = self.backends[self.backends.choose(spec.backend, spec.variant)]
        notes: list[str] = []
        if spec.environment:
            backend.require_ready()
            request, locked = spec.environment.request, spec.environment.locked
            prefix = held.enter_context(built_prefix(spec.environment, lambda: make_room(backend)))
            runtime, notes = backend.from_prefix(prefix), [*overlaps(prefix), *locked.notes]
            require_glibc(locked.packages, runtime.installed.glibc)
            if locked.compilers and not runtime.installed.has_compiler:
                compilers = built_prefix(EnvironmentSpec.of_conda(request, locked.compilers))
                runtime = with_compilers(runtime, held.enter_context(compilers))
        else:
            runtime = backend.existing(spec.variant, spec.files.folder)
        runtime = with_own_programs(runtime, self._incell)
        ours = [file_digest(path) for path in sorted(self._incell.rglob("*.py"))]
        software = digest([runtime.python, runtime.image_id, ours])
        prepared = PreparedEnvironment(backend, runtime, self._incell, software, tuple(notes))
        return prepared if runtime.is_read_only else _watched(prepared, spec)

    def inputs(self, spec: CellSpec, environment: PreparedEnvironment) -> str:
        """Hash the fingerprint together with this host's hardware and software."""
        gpus = gpus_for(spec.real_target, spec.case.gpus)
        gpu = [gpus[0].name, gpus[0].memory, inventory().driver] if gpus else None
        return digest([spec.fingerprint, environment.digest, cpu_model(), gpu], 32)

    def _leased_gpus(self, spec: CellSpec) -> contextlib.AbstractContextManager[Sequence[Gpu]]:
        def waiting() -> None:
            self._progress.working(spec.cell_id, f"waiting for a GPU: {spec.label}")

        if candidates := gpus_for(spec.real_target, spec.case.gpus):
            return lease(candidates, spec.case.gpus, self.stop, waiting)
        return contextlib.nullcontext(())

    def _measure(
        self, spec: CellSpec, environment: PreparedEnvironment, gpus: Sequence[Gpu], scratch: Path
    ) -> CellOutput:
        started, redact = now(), spec.redact
        with reserve_gpu_memory(gpus, spec.case.gpu_memory) as emulated:
            repeats = [
                self._attempt(spec.for_repeat(number), environment, gpus, scratch / str(number))
                for number in range(spec.repeat)
            ]
        self._require_undisturbed(spec, environment)
        result = combine(spec.cell_id, spec.case.name, repeats, redact)
        # A GPU that died, or that another program took, may be why the cell failed.
        for gpu in gpus if result.status != "pass" else ():
            if problem := nvml.find_problem(gpu):
                raise HarnessError(problem)
        traces = tuple(
            keep_trace(repeat.seen.output, Path(f"{scratch}.{number}.trace"), redact)
            for number, repeat in enumerate(repeats)
            if spec.case.trace
        )
        unseen = trace_notes(spec.case.name, traces)
        drivers = driver_notes(environment.runtime) if gpus else ()
        provenance = self._provenance(spec, environment, *result.notes, *unseen, *drivers) | {
            "observed": observe(
                spec, environment.runtime, environment.backend.name, gpus, repeats, started
            ),
            "emulated": emulated,
            "image_id": spec.variant.image and (environment.runtime.image_id or "")[:19],
        }
        has_records = any(repeat.records.series for repeat in repeats)
        records = tuple(
            keep_records(repeat, Path(f"{scratch}.{number}.records"), redact)
            for number, repeat in enumerate(repeats)
            if has_records
        )
        result = result.model_copy(update=provenance)
        return CellOutput(result, whole_log(repeats, redact), records, traces=traces)

    def _simulate(
        self, spec: CellSpec, environment: PreparedEnvironment, scratch: Path
    ) -> CellOutput:
        numbers = itertools.count()

        def attempt(variation: CellSpec) -> Outcome:
            return self._attempt(variation, environment, (), scratch / str(next(numbers)))

        output = Simulator(spec, setup_of(spec, environment.runtime, ()), attempt).run()
        self._require_undisturbed(spec, environment)
        provenance = self._provenance(spec, environment)
        return replace(output, result=output.result.model_copy(update=provenance))

    def _provenance(
        self, spec: CellSpec, environment: PreparedEnvironment, *notes: str
    ) -> dict[str, object]:
        """Return the fields that every result has, whether it was measured or simulated."""
        shadows = shadow_notes(spec, environment.runtime.installed.modules)
        return {
            "notes": (*environment.notes, *shadows, *notes),
            "files": spec.files.digest,
            "fingerprint": spec.fingerprint,
            "inputs": self.inputs(spec, environment),
        }

    def _require_undisturbed(self, spec: CellSpec, environment: PreparedEnvironment) -> None:
        if self.stop.is_set():  # what the interruption did to the cell is not its result
            raise HarnessError("The run was stopped.")
        spec.files.require_unchanged()
        environment.require_unchanged()

    def _attempt(
        self, spec: CellSpec, environment: PreparedEnvironment, gpus: Sequence[Gpu], scratch: Path
    ) -> Outcome:
        """Most data is linked read-only. A case that fails to write to some of it gets copies."""

        def attempt(place: Path, copied: Sequence[str]) -> tuple[Outcome, bool]:
            owner = f"{self._reaper.owner}-{place.parent.name}-{place.name}."
            launch = prepare_launch(spec, environment, gpus, place, owner, copied)
            if spec.simulated:
                library = cached_library(self._progress)
                launch = on_simulated_cards(launch, spec.simulated, place / "cards", library)
            before = links.times_under(launch.folder, copied)
            with self._turn(spec), announced(launch.command):
                seen = run_attempt(spec.case, environment, launch, gpus, self.stop)
            if spec.simulated:
                seen.add_activity(read_activity(place / "cards", len(spec.simulated.cards)))
            wrote = links.times_under(launch.folder, copied) != before
            remove_tree(launch.folder)
            return decide(spec, seen, setup_of(spec, environment.runtime, gpus)), wrote

        backend = environment.backend
        spec = replace(spec, files=self._stand_ins.protected(spec.files, backend))
        files, linked = spec.files, spec.files.linked(backend.sees_host)
        copied: list[str] = []
        outcome = latest = attempt(scratch, copied)[0]
        while more := links.copies_for_next_try(latest, files, linked, copied):
            copied, scratch = more, scratch.with_name(f"{scratch.name}c")
            links.require_room_to_copy(files, copied, scratch.parent)
            latest, wrote = attempt(scratch, copied)
            # If the links were not the trouble, a second try must not hide the failure.
            if wrote or links.was_refused(outcome, files):
                outcome = latest
                latest.seen.log = f"{_AGAIN.format(list_some(copied))}\n{latest.seen.log}"
        links.require_usable_links(files, backend, outcome)
        return outcome

    @contextlib.contextmanager
    def _turn(self, spec: CellSpec) -> Iterator[None]:
        """Only the command itself takes a core, so the next cell's folder is made meanwhile."""
        with contextlib.nullcontext() if spec.real_target.gpu else self._cores:
            if self.stop.is_set():
                raise HarnessError("The run was stopped.")
            doing = "simulating" if spec.simulated else "running"
            self._progress.working(spec.cell_id, f"{doing} {spec.label}")
            yield

    def _open_shell(
        self, spec: CellSpec, environment: PreparedEnvironment, gpus: Sequence[Gpu], scratch: Path
    ) -> CellOutput:
        owner = f"{self._reaper.owner}-shell."
        spec = replace(spec, files=self._stand_ins.protected(spec.files, environment.backend))
        launch = prepare_launch(spec, environment, gpus, scratch, owner, ())
        with reserve_gpu_memory(gpus, spec.case.gpu_memory), announced(launch.command):
            self._progress.hand_over_terminal(case_command(spec.case, spec.files.folder)[0])
            status = environment.backend.interact(environment.runtime, launch)
        return CellOutput(Result(cell=spec.cell_id, status="not-run"), exit_status=status)


def _watched(prepared: PreparedEnvironment, spec: CellSpec) -> PreparedEnvironment:
    """A built prefix and an image never change, but a Python of this host may."""
    runtime, ignored = prepared.runtime, spec.files.ignored
    # If the matrix folder is installed as editable, only its code is read in place.
    paths = [runtime.python, *(p for p in runtime.installed.paths if p != str(spec.files.folder))]

    projects = [path for path in runtime.installed.paths if not _INSTALLED.search(path)]
    code = (path for path, _ in walk(projects, ignored) if path.endswith((".py", ".so")))
    editable = [path for path in code if not _INSTALLED.search(path)]

    def state() -> object:
        if prepared.backend.can_protect():  # then only the user can change it
            return stamp(editable), [sorted(Path(path).glob("*.dist-info")) for path in paths]
        return stamp([*editable, *paths], ignored)

    def require_unchanged() -> None:
        if state() != before:
            raise HarnessError(
                f"The packages of {runtime.python} changed during the run, through a case, an "
                "install or an edit. Use --resume."
            )

    before, files = state(), stamp([runtime.python, *runtime.installed.paths], ignored)
    return replace(
        prepared, digest=digest([prepared.digest, files]), require_unchanged=require_unchanged
    )
