"""Adding to a verdict on two cells' records why they differ: the layer, and the settings."""

from functools import lru_cache
from pathlib import Path

from repromatrix.compare.trace.blame import TraceComparison, compare_traces, with_trace
from repromatrix.model import Divergence, Observed, Result, Setting
from repromatrix.store.records import read_stored
from repromatrix.store.traces import Trace, read_trace

_TF32_SWITCHES = {
    "cudnn_tf32": "torch.backends.cudnn.allow_tf32 = False",
    "matmul_tf32": "torch.backends.cuda.matmul.allow_tf32 = False",
}
_FIRST_WITH_TF32 = 80  # sm_80, the A100
_MOST_FROM_TF32 = 1e-2
_TRACES_KEPT = 3  # a long one is large


class TraceJudge:
    """Compares stored traces, and notes the files that are damaged."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._read_file = lru_cache(_TRACES_KEPT)(read_trace)
        self.damaged: dict[str, None] = {}

    def judge(
        self,
        records: Divergence,
        ours: Result,
        theirs: Result,
        tolerance: object,
        repeat: int = 0,
        their_repeat: int = 0,
    ) -> Divergence:
        """`records` is the verdict on that repeat's records, of which there may be none."""
        has_records = bool(ours.records or theirs.records)
        if not ours.traces and (has_records or not theirs.traces):
            return with_settings(records, ours.observed, theirs.observed)
        traced = self.compare(ours, theirs, repeat, their_repeat)
        if ours is theirs and not traced.fault:  # what is unknown is no disagreement of repeats
            traced.unknown = None
        if traced.unknown and has_records and not records.differs:
            # What a script happens to print does not stand in for the trace that was asked for.
            has_records = bool(read_stored(self._root, ours, repeat).named().series)
        found = with_trace(records if has_records else None, traced, tolerance)
        is_tf32 = traced.is_tf32 if traced.points else None
        return with_settings(found, ours.observed, theirs.observed, is_tf32)

    def judge_failure(self, failed: Result, reference: Result) -> Divergence | None:
        """A cell that failed has a verdict only if a module went wrong first, as with a NaN."""
        traced = self.compare(failed, reference)
        if not (traced.jump and traced.fault and traced.fault.layer):
            return None
        found = with_trace(None, traced, None).model_copy(update={"reference": reference.cell})
        return with_settings(found, failed.observed, reference.observed, traced.is_tf32)

    def compare(
        self, ours: Result, theirs: Result, repeat: int = 0, their_repeat: int = 0
    ) -> TraceComparison:
        if not (ours.traces and theirs.traces):
            side = "the reference" if ours.traces else "this cell"
            return TraceComparison(unknown=f"{side} was not traced")
        traces = self.read(ours, repeat), self.read(theirs, their_repeat)
        return compare_traces(*traces, uses_tf32(ours.observed), uses_tf32(theirs.observed))

    def read(self, result: Result, repeat: int = 0) -> Trace:
        name = result.traces[repeat]
        size = result.trace_bytes[repeat] if result.trace_bytes else None
        trace = self._read_file(self._root / name, size)
        if "damaged" in trace.unseen:
            self.damaged[name] = None
        return trace


def with_settings(
    found: Divergence, ours: Observed, theirs: Observed, is_tf32: bool | None = None
) -> Divergence:
    """Say which of the settings that move numbers differ between two cells that diverge.

    `is_tf32` says whether the traces put it down to TF32, and is None without traces.
    """
    their_settings, differing = _in_effect(theirs), {}
    for name, value in _in_effect(ours).items():
        if their_settings.get(name, value) != value:
            differing[name] = their_settings[name], value
    if not (found.differs and differing):
        return found
    listed = ", ".join(f"{name} {old} → {new}" for name, (old, new) in differing.items())
    parts = [found.detail, f"settings that differ from the reference's: {listed}"]
    switches = " and ".join(text for name, text in _TF32_SWITCHES.items() if name in differing)
    if switches and is_tf32:
        parts.insert(0, "this is TF32's rounding on the GPU, and no other error jumps")
        parts.append(f"turn TF32 off with {switches}")
    elif switches and is_tf32 is None and (found.rel_l2 or 1) < _MOST_FROM_TF32:
        parts.append(f"TF32 alone can move numbers this far; turn it off with {switches}")
    detail = "; ".join(filter(None, parts))
    return found.model_copy(update={"detail": detail, "settings": differing})


def uses_tf32(seen: Observed) -> set[str]:
    """Name the TF32 switches that are on, and on hardware where they do something."""
    if (seen.capability or 0) < _FIRST_WITH_TF32:
        return set()
    return {name for name in _TF32_SWITCHES if seen.settings.get(name)}


def _in_effect(seen: Observed) -> dict[str, Setting]:
    """A CPU cell has cuDNN's switches too, and TF32 allowed, but neither touches it."""
    settings: dict[str, Setting] = {}
    for name, value in seen.settings.items():
        if name in _TF32_SWITCHES:
            settings[name] = name in uses_tf32(seen)
        elif seen.gpu or not name.startswith("cudnn"):
            settings[name] = value
    return settings
