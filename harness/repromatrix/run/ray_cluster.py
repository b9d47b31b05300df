"""The executor for a Ray cluster. Cells are locked and stored here, and built and run there."""

import contextlib
import logging
import os
import secrets
import sys
import tarfile
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repromatrix.backends.reaper import reaping
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import HarnessError, NoMatchingHostError, UsageError
from repromatrix.hardware.inventory import Inventory, inventory
from repromatrix.matrix.load import Matrix
from repromatrix.model import Gpu, Result, Target, Variant
from repromatrix.run.cell_output import CellOutput
from repromatrix.run.executor import Deliver, Executor
from repromatrix.run.snapshot import survey
from repromatrix.run.spec import CellSpec, harness_files, resolve_mounts
from repromatrix.run.worker import start_worker
from repromatrix.util.progress import Progress

# The matrix folder and its local packages as one archive, for a host that shares no files.


LIMIT = 1 << 30


def pack(
    matrix: Matrix, requests: Iterable[EnvironmentRequest], results: Path, archive: Path
) -> None:
    """Files keep their whole paths, so that `../package` leads to the same on the other side."""
    folder, cases = matrix.folder, matrix.plan.cases.values()
    mounts = {Path(mount.path) for case in cases for mount in resolve_mounts(case, folder)}
    named = [word.partition("::")[0] for case in cases for word in case.command]
    for request in requests:
        named += [*(source.location for source in request.sources), *request.find_links]
    outside = {Path(os.path.normpath(folder / name)) for name in named if name.startswith("..")}
    hidden, size = harness_files(results) | mounts | {archive.parent}, 0
    with tarfile.open(archive, mode="w", dereference=True) as tar:
        for path in dict.fromkeys(p for root in (folder, *outside) for p in _files(root, hidden)):
            if (size := size + path.stat().st_size) > LIMIT:
                raise UsageError(
                    f"{folder}: over {LIMIT >> 30} GiB to send to each node, at {path.name}. "
                    "Put large data on the nodes, and name it in 'mounts'."
                )
            tar.add(path, path.relative_to(path.anchor).as_posix(), recursive=False)


def _files(root: Path, hidden: set[Path]) -> Iterator[Path]:
    if root.exists():
        yield root
    layout = survey(root, hidden)
    yield from (root / name for name in (*layout.folders, *layout.copies))
    for path in (root / name for name in (*layout.links, *layout.symlinks)):
        if not root.resolve().is_relative_to(path.resolve()):  # a link to above itself never ends
            yield from _files(path, hidden | {root})


class NodeFiles:
    """Receives the archive on a node, and keeps its files there for as long as it lives."""

    def __init__(self) -> None:
        # Never closed: the reaper removes its folder when Ray ends this process, however it does.
        self._held = contextlib.ExitStack()
        self._scratch = self._held.enter_context(reaping()).scratch

    def add(self, part: bytes) -> None:
        with (self._scratch / "archive").open("ab") as file:
            file.write(part)

    def unpack(self) -> Path:
        """Return the folder that stands for the scheduler's `/`."""
        with tarfile.open(self._scratch / "archive") as tar:
            tar.extraction_filter = getattr(tarfile, "data_filter", None)
            tar.extractall(self._scratch / "files")
        (self._scratch / "archive").unlink()
        return self._scratch / "files"


# Connecting to Ray, and asking each node what it has, so that nobody writes labels.


DEADLINE = 120  # for a node to answer
_PART = 8 << 20


@dataclass(eq=False)
class Node:
    """Describes a node of the cluster, and counts how much of it our cells are using."""

    id: str
    name: str
    cpus: int
    ray_gpus: int
    inventory: Inventory = field(default_factory=Inventory)
    in_use: Counter[str] = field(default_factory=Counter)  # cores, and GPUs by model
    _sending: threading.Lock = field(default_factory=threading.Lock)
    _files: tuple[Any, Path] | None = None  # the actor that keeps them, and where

    def files_from(self, archive: Path) -> Path:
        """Send the archive for the node's first cell, and return where it was unpacked."""
        with self._sending:
            if self._files is None:
                here = NodeAffinitySchedulingStrategy(self.id, soft=False)
                actor = ray.remote(NodeFiles).options(num_cpus=0, scheduling_strategy=here).remote()
                with archive.open("rb") as file:
                    while part := file.read(_PART):
                        ray.get(actor.add.remote(part), timeout=DEADLINE)
                self._files = actor, ray.get(actor.unpack.remote(), timeout=10 * DEADLINE)
            return self._files[1]

    def task(self, function: Any, cpus: int, gpus: int) -> Any:
        # A process for each call, because the inventory follows the GPUs that Ray assigns.
        return ray.remote(max_calls=1)(function).options(
            num_cpus=cpus,
            num_gpus=gpus,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self.id, soft=False),
        )

    def serve(self, target: Target, needed: int) -> tuple[tuple[Gpu, ...], str | None]:
        if target.gpu is None and not self.cpus:
            return (), "this host gives Ray no CPU"
        return self.inventory.serve(target, needed)


def _release() -> str:
    return metadata.version("repromatrix")


def _describe_node() -> tuple[str, Inventory]:
    return _release(), inventory()


def connect(address: str) -> None:
    # With some releases and settings, Ray would hide every GPU from a task that reserves none.
    keep_gpus = {"env_vars": {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}}
    try:
        ray.init(address, runtime_env=keep_gpus, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        raise HarnessError(
            f"--ray {address}: {summarize(error)} Check it with `ray status`."
        ) from None


def summarize(error: Exception) -> str:
    lines = [line for line in str(getattr(error, "cause", None) or error).splitlines() if line]
    return (lines[0] if lines else type(error).__name__).partition(" Node IP")[0][:300]


def find_nodes(progress: Progress) -> list[Node]:
    nodes = [
        Node(
            n["NodeID"],
            f"{n['NodeManagerHostname']} ({n['NodeID'][:6]})",
            cpus=int(n["Resources"].get("CPU", 0)),
            ray_gpus=int(n["Resources"].get("GPU", 0)),
        )
        for n in ray.nodes()
        if n["Alive"]
    ]
    for node, answer in [(node, node.task(_describe_node, 0, 0).remote()) for node in nodes]:
        try:
            release, node.inventory = ray.get(answer, timeout=DEADLINE)
            problem = release != _release() and f"it has repromatrix {release}."
        except ray.exceptions.RayError as error:
            problem = summarize(error)
        if problem:
            fault = f"{problem} Every node needs repromatrix {_release()} in Ray's Python."
            node.inventory, node.cpus = Inventory(fault=fault), 0
        found = node.inventory
        gpus = f"{', '.join(found.models())}, driver {found.driver}" if found.gpus else "no GPU"
        progress.say(f"node {node.name}: {found.fault or gpus}")
    return nodes


# Sending each cell to a node that matches and has room, and to another if that one is lost.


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
