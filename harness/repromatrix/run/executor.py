"""What the scheduler needs of a place to run cells, and the executor for this host."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Protocol

from repromatrix.environments.cache import is_short_of_space
from repromatrix.hardware.inventory import gpus_for
from repromatrix.model import Gpu, Target, Variant
from repromatrix.run.cell_output import CellOutput
from repromatrix.run.spec import CellSpec
from repromatrix.run.worker import Worker, start_worker
from repromatrix.util.progress import Progress

Deliver = Callable[[CellOutput], None]
_WORTH_COMPILING = 20  # cells in one environment


class Executor(Protocol):
    """Finds a worker for each spec: on this host, or on a node of a Ray cluster.

    It keeps an environment ready by adding it to `held`.
    """

    scratch: Path  # a folder that lasts as long as the executor

    def gpus_for(self, target: Target, needed: int) -> Sequence[Gpu]:
        """Return the GPUs that can serve the target. Raises NoMatchingHostError."""

    def choose_backend(self, asked: str, variant: Variant) -> str:
        """Resolve `auto` to a backend, if that is possible before the cell's host is known."""

    def inputs(self, spec: CellSpec, held: ExitStack) -> str | None:
        """Return the `Result.inputs` that the cell would get, if its host is known."""

    def submit(self, specs: Sequence[CellSpec], deliver: Deliver, held: ExitStack) -> None:
        """Start cells that share an environment, and later deliver an output for each."""


class HostExecutor:
    """Runs cells on this host, as many at once as it has cores, or GPUs of the model they need."""

    def __init__(self, worker: Worker) -> None:
        self.scratch = worker.scratch
        self.gpus_for = gpus_for
        self.choose_backend = worker.backends.choose
        self._worker = worker
        # One more than the jobs, to make the next cell ready. With one job, cells keep their order.
        self._threads = 1 if worker.jobs == 1 else worker.jobs + 1
        # A pool for the CPU and one for each GPU model, so that none waits behind another's queue.
        self._pools: dict[Sequence[Gpu], ThreadPoolExecutor] = {}
        self._cells_left: dict[ExitStack, int] = {}  # by what holds their environment
        self._changed = threading.Condition()

    def inputs(self, spec: CellSpec, held: ExitStack) -> str:
        self._prepare(spec, held)
        return self._worker.inputs(spec)

    def submit(self, specs: Sequence[CellSpec], deliver: Deliver, held: ExitStack) -> None:
        self._prepare(specs[0], held)
        if len(specs) >= _WORTH_COMPILING:
            self._worker.precompile(specs[0])
        with self._changed:
            held = held.pop_all()  # the last of the cells closes it
            self._cells_left[held] = len(specs)
            for spec in specs:
                gpus = gpus_for(spec.real_target, spec.case.gpus)
                if gpus not in self._pools:
                    self._pools[gpus] = ThreadPoolExecutor(len(gpus) or self._threads)
                self._pools[gpus].submit(self._run, spec, deliver, held)

    def _prepare(self, spec: CellSpec, held: ExitStack) -> None:
        # On a full disk, let running cells finish, so that their environments can be evicted.
        with self._changed:
            while self._cells_left and not self._worker.stop.is_set() and is_short_of_space():
                self._changed.wait(1)
        held.enter_context(self._worker.prepared(spec))

    def _run(self, spec: CellSpec, deliver: Deliver, held: ExitStack) -> None:
        output = self._worker.run(spec)
        if not self._worker.stop.is_set():
            deliver(output)
        with self._changed:
            self._cells_left[held] -= 1
            if not self._cells_left[held]:
                del self._cells_left[held]
                held.close()
                self._changed.notify_all()

    def close(self) -> None:
        self._worker.stop.set()
        for pool in list(self._pools.values()):
            pool.shutdown(cancel_futures=True)


@contextmanager
def on_this_host(jobs: int | None, progress: Progress) -> Iterator[Executor]:
    with start_worker(progress, jobs) as worker, closing(HostExecutor(worker)) as executor:
        yield executor
