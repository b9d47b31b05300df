"""Running cells once more, after all have run, to see which of their differences are noise."""

import contextlib
import queue
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

from more_itertools import map_reduce

from repromatrix.progress import Progress
from repromatrix.runner.cell_output import CellOutput
from repromatrix.runner.executor import Executor
from repromatrix.runner.spec import CellSpec
from repromatrix.store.runs import Store
from repromatrix.table.comparer import Comparer
from repromatrix.table.merge import merge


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
