"""Reading a trace: the calls of torch modules in a cell, with a sketch of each tensor."""

import base64
import gzip
import itertools
import json
import math
import zlib
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from repromatrix.model import Result

MOST_CALLS = 20_000  # of one process; the forward pass that reaches it may go on to twice as many
# Why a trace proves nothing about the rest of a run.
GAPS = {
    "no-torch": "it loaded no torch, so nothing was traced",
    "no-calls": "it called no torch module that could be traced",
    "torn": "its trace ends in the middle of a call",
    "error": "tracing stopped early, for the reason in its log",
    "bound": f"its trace stops at the bound of {MOST_CALLS:,} module calls",
    "threads": "modules that ran on other threads were not traced",
    "damaged": "its stored trace is damaged",
}
# What is missing from a trace that reaches the end of the run.
BLIND_SPOTS = {
    "compiled": "modules inside compiled code (torch.compile, TorchScript, CUDA graphs) were not "
    "traced one by one",
    "tensors": "some tensors had no values to read, as meta, sharded and vmapped ones do not",
    "no-result": "the model returned no values, so its own code after its last part was not seen",
    "parts": "a model's parts were called and the model was not, as with `model.forward(x)`, so "
    "its own code after its last part was not seen",
}


@dataclass(frozen=True, slots=True)
class Sketch:
    """Stands in for a tensor: signed sums of its finite values, and counts of the others."""

    dtype: str
    shape: tuple[int, ...]
    sums: "array[float]"
    nan: int = 0
    inf: int = 0
    masked: int = 0  # hugely negative values
    checksum: int | None = None  # of an input or an output that holds whole numbers

    @property
    def is_whole(self) -> bool:
        """Ids, labels and flags have no rounding error."""
        return self.dtype.startswith(("int", "uint", "bool"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Tensors = dict[str, Sketch]


@dataclass(eq=False, slots=True)
class Call:
    """One call of a module. A tensor that is passed on unchanged keeps its Sketch object."""

    path: str
    class_name: str
    inputs: Tensors
    outputs: Tensors
    weights: Tensors
    is_random: bool = False  # its own code drew random numbers
    autocast: str | None = None
    number: int = 0  # how many calls of this module came before
    caller: "Call | None" = None
    children: list["Call"] = field(default_factory=list)
    gradients: dict[str, Tensors] = field(default_factory=dict)  # of `output`, `input`, `weight`

    @property
    def is_loss(self) -> bool:
        return "Loss" in self.class_name

    def inside_out(self) -> list["Call"]:
        """List this call and all within it, in the order in which they returned."""
        calls = []
        for child in self.children:
            calls += child.inside_out()
        return [*calls, self]

    def callers(self) -> list["Call"]:
        return [self.caller, *self.caller.callers()] if self.caller else []


Event = tuple[Call, str]  # the call, and `forward` or the kind of its gradients


@dataclass
class TracedProcess:
    """What one process of a cell did, in order."""

    rank: int
    events: dict[Event, None] = field(default_factory=dict)

    @property
    def roots(self) -> list[Call]:
        return [call for call, what in self.events if what == "forward" and not call.caller]


@dataclass
class Trace:
    """A cell's processes that called a module, and what was not seen."""

    processes: list[TracedProcess] = field(default_factory=list)
    unseen: set[str] = field(default_factory=set)  # keys of GAPS and BLIND_SPOTS

    @property
    def gap(self) -> str | None:
        for name, text in GAPS.items():
            if name in self.unseen:
                return text
        return None


def read_trace(path: Path, size: int | None = None) -> Trace:
    try:
        if size is None or path.stat().st_size == size:
            with gzip.open(path) as lines:
                return _parse(lines)
    except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
        pass
    return Trace(unseen={"damaged"})


def has_whole_traces(root: Path, result: Result) -> bool:
    for name, size in zip(result.traces, result.trace_bytes, strict=True):
        path = root / name
        if not path.is_file() or path.stat().st_size != size:
            return False
    return True


def _parse(lines: Iterable[bytes]) -> Trace:
    trace, readers = Trace(), []
    for line in lines:
        entry = json.loads(line)
        if "process" in entry:
            readers.append(_ProcessReader(TracedProcess(entry["process"])))
        elif "unseen" in entry:
            trace.unseen.add(entry["unseen"])
        else:
            readers[-1].add(entry)
    for reader in readers:
        if reader.waiting:
            reader.add_unfinished_call()
            if not trace.gap:
                trace.unseen.add("torn")
        if reader.process.events:
            trace.processes.append(reader.process)
    trace.processes.sort(key=lambda process: process.rank)
    if trace.gap:
        return trace
    if not trace.processes:
        trace.unseen.add("no-calls")
    for process in trace.processes:
        models = [root for root in process.roots if not root.is_loss]
        last = (models or process.roots)[-1]
        if last.path:
            trace.unseen.add("parts")
        elif not last.outputs:
            trace.unseen.add("no-result")
    return trace


class _ProcessReader:
    """Builds a process's tree of calls from entries that are written as each call returns."""

    def __init__(self, process: TracedProcess) -> None:
        self.process = process
        self.waiting: dict[int, list[Call]] = {}  # by the caller that has not returned
        self._sketches: dict[int, Sketch] = {}
        self._calls: dict[int, Call] = {}
        self._counts: Counter[tuple[str, str]] = Counter()

    def add(self, entry: dict[str, Any]) -> None:
        if "tensor" in entry:
            sums = array(entry["layout"], base64.b64decode(entry["sums"]))
            counts = {name: entry.get(name, 0) for name in ("nan", "inf", "masked")}
            shape, checksum = tuple(entry["shape"]), entry.get("checksum")
            sketch = Sketch(entry["dtype"], shape, sums, **counts, checksum=checksum)
            self._sketches[entry["tensor"]] = sketch
        elif "gradient" in entry:
            number, kind, name = entry["of"]
            self._add_gradient(self._calls[number], kind, name, self._sketches[entry["gradient"]])
        else:
            self._add_call(entry)

    def _add_call(self, entry: dict[str, Any]) -> None:
        module = entry["path"], entry["class"]
        call = self._calls[entry["call"]] = Call(
            *module,
            inputs=self._tensors(entry["inputs"]),
            outputs=self._tensors(entry["outputs"]),
            weights=self._tensors(entry["weights"]),
            is_random="random" in entry,
            autocast=entry.get("autocast"),
            number=self._counts[module],
        )
        self._counts[module] += 1
        self._finish(call, self.waiting.pop(entry["call"], []))
        if entry["caller"] is not None:
            self.waiting.setdefault(entry["caller"], []).append(call)

    def _tensors(self, numbers: dict[str, int]) -> Tensors:
        return {name: self._sketches[number] for name, number in numbers.items()}

    def _finish(self, call: Call, children: Iterable[Call]) -> None:
        for child in children:
            call.children.append(child)
            child.caller = call
        self.process.events[call, "forward"] = None

    def _add_gradient(self, call: Call, kind: str, name: str, sketch: Sketch) -> None:
        known = call.gradients.setdefault(kind, {})
        # Gradients that arrive in parts add up, and so do their sketches.
        if (old := known.get(name)) and old.shape == sketch.shape:
            sums = array("d", map(sum, zip(old.sums, sketch.sums, strict=True)))
            counts = old.nan + sketch.nan, old.inf + sketch.inf, old.masked + sketch.masked
            sketch = Sketch(sketch.dtype, sketch.shape, sums, *counts)
        known[name] = sketch
        self.process.events.pop((call, kind), None)
        self.process.events[call, kind] = None

    def add_unfinished_call(self) -> None:
        """Give the calls whose callers never returned one caller, of which nothing is known."""
        orphans = itertools.chain(*self.waiting.values())
        self._finish(Call("", "unfinished call", {}, {}, {}), orphans)
