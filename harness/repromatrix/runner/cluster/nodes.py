"""Connecting to Ray, and asking each node what it has, so that nobody writes labels."""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from repromatrix.errors import HarnessError
from repromatrix.hosts.inventory import Inventory, inventory
from repromatrix.model import Gpu, Target
from repromatrix.progress import Progress
from repromatrix.runner.cluster.archive import NodeFiles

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
