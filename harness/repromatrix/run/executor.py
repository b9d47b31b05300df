"""What the scheduler needs of a place to run cells, and the executor for this host."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from repromatrix.backends.pruning import is_short_of_space
from repromatrix.hardware.inventory import gpus_for
from repromatrix.model import Gpu, Result, Target, Variant
from repromatrix.run.cell_output import CellOutput
from repromatrix.run.spec import CellSpec
from repromatrix.run.worker import Worker, require_linux, start_worker
from repromatrix.util.progress import Progress

Deliver = Callable[[Sequence[CellOutput]], None]


class Executor(Protocol):
    """Finds a worker for each spec: on this host, or on a node of a Ray cluster."""

    scratch: Path  # a folder that lasts as long as the executor

    def gpus_for(self, target: Target, needed: int) -> Sequence[Gpu]:
        """Return the GPUs that can serve the target. Raises NoMatchingHostError."""

    def choose_backend(self, asked: str, variant: Variant) -> str:
        """Resolve `auto` to a backend, if that is possible before the cell's host is known."""

    def submit(
        self, specs: Sequence[CellSpec], earlier: Mapping[str, Result], deliver: Deliver
    ) -> None:
        """Start cells that share an environment, and later deliver an output for each.

        `earlier` has results with these specs' fingerprints. Each is delivered in place of a run,
        unless the executor knows that the host or its software has changed since.
        """


class HostExecutor:
    """Runs cells on this host, as many at once as it has cores, or GPUs of the model they need."""

    def __init__(self, worker: Worker, jobs: int) -> None:
        self._worker = worker
        # One more than the jobs, to make the next cell ready. With one job, cells keep their order.
        self._threads = jobs + (jobs > 1)
        # A pool for the CPU and one for each GPU model, so that none waits behind another's queue.
        self._pools: dict[Sequence[Gpu], ThreadPoolExecutor] = {}
        self._cells_left: dict[contextlib.ExitStack, int] = {}  # by what holds their environment
        self._changed = threading.Condition()
        self.scratch = worker.scratch
        self.gpus_for, self.choose_backend = gpus_for, worker.backends.choose

    def submit(
        self, specs: Sequence[CellSpec], earlier: Mapping[str, Result], deliver: Deliver
    ) -> None:
        worker, held = self._worker, contextlib.ExitStack()
        # On a full disk, let running cells finish, so that their environments can be evicted.
        with self._changed:
            while self._cells_left and not worker.stop.is_set() and is_short_of_space():
                self._changed.wait(1)
        environment = held.enter_context(worker.prepared(specs[0]))
        reused = {
            spec.cell_id: CellOutput(result, is_kept=True)
            for spec in specs
            if (result := earlier.get(spec.cell_id))
            and result.inputs == worker.inputs(spec, environment)
        }
        deliver(list(reused.values()))
        with self._changed:
            self._cells_left[held] = 1  # for this call itself
            for spec in (spec for spec in specs if spec.cell_id not in reused):
                gpus = gpus_for(spec.real_target, spec.case.gpus)
                if gpus not in self._pools:
                    self._pools[gpus] = ThreadPoolExecutor(len(gpus) or self._threads)
                self._cells_left[held] += 1
                self._pools[gpus].submit(self._run, spec, held, deliver)
        self._release(held)

    def _run(self, spec: CellSpec, held: contextlib.ExitStack, deliver: Deliver) -> None:
        output = self._worker.run(spec)
        if not self._worker.stop.is_set():
            deliver([output])
        self._release(held)

    def _release(self, held: contextlib.ExitStack) -> None:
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


@contextlib.contextmanager
def on_this_host(jobs: int | None, progress: Progress) -> Iterator[Executor]:
    require_linux()
    jobs = jobs or len(os.sched_getaffinity(0))
    with (
        start_worker(progress, jobs) as worker,
        contextlib.closing(HostExecutor(worker, jobs)) as host,
    ):
        yield host
