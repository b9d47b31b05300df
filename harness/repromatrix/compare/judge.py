"""Adding to a verdict on two cells' records why they differ: the layer, and the settings."""

from pathlib import Path

from repromatrix.compare.settings import with_settings
from repromatrix.compare.trace.blame import TraceComparison, compare_traces, with_trace
from repromatrix.model import Divergence, Result
from repromatrix.store.records import read_stored
from repromatrix.store.traces import Trace, read_stored_trace


class TraceJudge:
    """Compares stored traces, and notes the files that are damaged."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._recent: dict[str, Trace] = {}  # a few only, since a long trace is large
        self.damaged: dict[str, None] = {}

    def read(self, result: Result, repeat: int = 0) -> Trace:
        name = result.traces[repeat]
        trace = self._recent.pop(name, None) or read_stored_trace(self._root, result, repeat)
        self._recent = dict([*self._recent.items(), (name, trace)][-3:])
        if "damaged" in trace.unseen:
            self.damaged[name] = None
        return trace

    def compare(
        self, ours: Result, theirs: Result, repeat: int = 0, their_repeat: int = 0
    ) -> TraceComparison:
        if not (ours.traces and theirs.traces):
            side = "the reference" if ours.traces else "this cell"
            return TraceComparison(unknown=f"{side} was not traced")
        traces = self.read(ours, repeat), self.read(theirs, their_repeat)
        return compare_traces(*traces, (ours.observed, theirs.observed))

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
