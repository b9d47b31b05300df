"""Sending each cell to a node that matches and has room, and to another if that one is lost."""

import contextlib
import secrets
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray

from repromatrix.errors import HarnessError, NoMatchingHostError
from repromatrix.model import Gpu, Result, Target, Variant
from repromatrix.progress import Progress
from repromatrix.runner.cell_output import CellOutput
from repromatrix.runner.cluster.nodes import Node, connect, find_nodes, summarize
from repromatrix.runner.executor import Deliver, Executor
from repromatrix.runner.spec import CellSpec
from repromatrix.runner.worker import start_worker

WAIT_AND_BUILD = 12 * 3600  # seconds, on top of a cell's own timeout


def _run_on_node(spec: CellSpec, root: Path) -> tuple[CellOutput, list[bytes]]:
    """The node shares no disk with the scheduler, so the results go back as bytes."""
    folder = spec.files.folder
    with start_worker(Progress()) as worker:
        output = worker.run(spec.moved_to(root / folder.relative_to(folder.anchor)))
        return output, [path.read_bytes() for path in (*output.records, *output.traces)]


class RayExecutor:
    """Runs cells on the nodes of a Ray cluster. Each cell has a thread here that waits for it."""

    def __init__(self, archive: Path, scratch: Path, jobs: int | None, progress: Progress) -> None:
        self._nodes, self._archive = find_nodes(progress), archive
        self.scratch, self._jobs, self._progress = scratch, jobs, progress
        # Cells that need the same hardware wait in one queue.
        self._pools: dict[tuple[Target, int], ThreadPoolExecutor] = {}
        self._changed = threading.Condition()

    def gpus_for(self, target: Target, needed: int) -> Sequence[Gpu]:
        answers = [node.serve(target, needed) for node in self._nodes]
        if not all(refusal for _, refusal in answers):
            return [gpu for gpus, _ in answers for gpu in gpus]
        # A node that cannot say what it has might have matched: that is our failure.
        for node in self._nodes:
            if node.inventory.fault:
                raise HarnessError(f"{node.name}: {node.inventory.fault}")
        reasons = "; ".join(list(dict.fromkeys(str(refusal) for _, refusal in answers))[:3])
        raise NoMatchingHostError(f"no node matches ({reasons.replace('this host', 'one')})")

    def choose_backend(self, asked: str, variant: Variant) -> str:
        return asked  # each node settles `auto` for itself

    def submit(
        self, specs: Sequence[CellSpec], earlier: Mapping[str, Result], deliver: Deliver
    ) -> None:
        deliver(
            [CellOutput(earlier[s.cell_id], is_kept=True) for s in specs if s.cell_id in earlier]
        )
        threads = sum((self._jobs or node.cpus) + len(node.inventory.gpus) for node in self._nodes)
        with self._changed:
            for spec in (spec for spec in specs if spec.cell_id not in earlier):
                pool = self._pools.setdefault(
                    (spec.real_target, spec.case.gpus), ThreadPoolExecutor(threads)
                )
                pool.submit(lambda spec: deliver([self._run(spec)]), spec)

    def _run(self, spec: CellSpec) -> CellOutput:
        nodes = [
            node for node in self._nodes if not node.serve(spec.real_target, spec.case.gpus)[1]
        ]
        try:
            while True:
                with self._room_on_one_of(nodes, spec) as (node, task):
                    try:
                        return self._await(spec, node, task)
                    except ray.exceptions.RayError as error:
                        why = summarize(error)
                nodes.remove(node)
                if not nodes:
                    raise HarnessError(
                        f"The node {node.name} was lost, and no other matches: {why}"
                    )
                self._progress.say(
                    f"{spec.cell_id} goes to another node: {node.name} failed: {why}"
                )
        except Exception as error:
            return CellOutput.of_error(spec.cell_id, error, spec.redact)

    @contextlib.contextmanager
    def _room_on_one_of(self, nodes: list[Node], spec: CellSpec) -> Iterator[tuple[Node, Any]]:
        """A cell is sent only where there is room, so that a lost node takes no queue with it."""
        share = spec.case.gpus if spec.real_target.gpu else 1

        def with_room() -> Iterator[tuple[Node, tuple[Gpu, ...], str]]:
            for node in nodes:
                gpus = node.serve(spec.real_target, share)[0]
                kind = gpus[0].name if gpus else "cpu"
                if node.in_use[kind] + share <= (len(gpus) or self._jobs or node.cpus):
                    yield node, gpus, kind

        with self._changed:
            self._changed.wait_for(lambda: any(with_room()))
            node, gpus, kind = next(with_room())
            node.in_use[kind] += share
        # Ray cannot be asked for a model, so among unlike GPUs a cell reserves them all.
        alike = len(gpus) == len(node.inventory.gpus)
        reserved = min(share if alike else node.ray_gpus, node.ray_gpus) if gpus else 0
        try:
            yield node, node.task(_run_on_node, 0 if gpus else 1, reserved)
        finally:
            with self._changed:
                node.in_use[kind] -= share
                self._changed.notify_all()

    def _await(self, spec: CellSpec, node: Node, task: Any) -> CellOutput:
        call = task.remote(spec, node.files_from(self._archive))
        with self._progress.task(spec.cell_id, f"running {spec.label} at {node.name}"):
            try:
                deadline = spec.case.timeout * spec.repeat + WAIT_AND_BUILD
                output, contents = ray.get(call, timeout=deadline)
            except ray.exceptions.RayError:
                ray.cancel(call, force=True)
                raise
        files = tuple(self.scratch / secrets.token_hex(8) for _ in contents)
        for path, data in zip(files, contents, strict=True):
            path.write_bytes(data)
        records, traces = files[: len(output.records)], files[len(output.records) :]
        return CellOutput(output.result, output.log, records, traces=traces)

    def close(self) -> None:
        for pool in list(self._pools.values()):
            pool.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def on_cluster(
    address: str, write_archive: Callable[[Path], None], jobs: int | None, progress: Progress
) -> Iterator[Executor]:
    with contextlib.ExitStack() as held:
        held.enter_context(contextlib.redirect_stdout(sys.stderr))  # Ray prints news of lost nodes
        scratch = Path(held.enter_context(tempfile.TemporaryDirectory(prefix="repromatrix-")))
        write_archive(archive := scratch / "files.tar")
        connect(address)
        held.callback(ray.shutdown)
        yield held.enter_context(contextlib.closing(RayExecutor(archive, scratch, jobs, progress)))
