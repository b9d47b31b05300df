"""Comparing two whole traces, and joining the answer to the verdict on the records."""

import math
from dataclasses import dataclass, field

from repromatrix.model import Divergence, Observed
from repromatrix.store.traces import Call, Process, Trace
from repromatrix.table.layers import errors
from repromatrix.table.layers.alignment import Pairs, align
from repromatrix.table.layers.blame import Fault, blame, blame_mismatch, missing_gradient
from repromatrix.table.layers.jumps import JUMP, JumpFinder, Point
from repromatrix.table.layers.not_finite import name_of
from repromatrix.table.settings import uses_tf32

_DRIFT = 1e-2  # an error that grows this large is a divergence, even with no jump


@dataclass
class TraceComparison:
    """Holds what two traces show: the errors, the first fault, and what stays unknown."""

    points: list[Point] = field(default_factory=list)
    jump: Point | None = None
    fault: Fault | None = None
    intolerable: Fault | None = None  # other ids, another shape, or a gradient on one side only
    unknown: str | None = None
    remark: str | None = None
    worst: float = 0.0  # of the outermost modules' outputs and of the jump
    is_tf32: bool = False  # the fault is no larger than TF32 on one side would make it


def compare_traces(ours: Trace, theirs: Trace, seen: tuple[Observed, Observed]) -> TraceComparison:
    """`seen` is what was observed of the cell, and of the reference."""
    with_tf32 = uses_tf32(seen[0]), uses_tf32(seen[1])
    if not any(with_tf32):
        return _compare(ours, theirs, 0.0)
    # TF32's own jump comes at the first convolution, and would hide any real fault after it.
    coarse = _compare(ours, theirs, errors.ROUNDING["tf32"])
    if coarse.fault or with_tf32[0] == with_tf32[1]:
        return coarse
    found = _compare(ours, theirs, 0.0)
    if found.jump and found.fault and (layer := found.fault.layer):
        is_cudnn = any(part in layer.class_name for part in ("Conv", "RNN", "LSTM", "GRU"))
        may_use = is_cudnn or "matmul_tf32" in with_tf32[0] ^ with_tf32[1]
        found.is_tf32 = may_use and layer.kind in ("output", "gradient")
    return found


def _compare(ours: Trace, theirs: Trace, least_noise: float) -> TraceComparison:
    gaps = (("this cell", ours.gap), ("the reference", theirs.gap))
    unknown = next((f"in {side}, {gap}" for side, gap in gaps if gap), None)
    if [p.rank for p in ours.processes] != [p.rank for p in theirs.processes]:
        counts = f"{len(ours.processes)} in this cell, and {len(theirs.processes)} in the reference"
        return TraceComparison(unknown=unknown or f"the traced processes differ: {counts}")
    each = [
        _compare_process(*pair, least_noise, is_whole=not unknown)
        for pair in zip(ours.processes, theirs.processes, strict=True)
    ]
    found = max(each, key=lambda c: (bool(c.fault), bool(c.unknown), c.worst), default=None)
    found = found or TraceComparison()
    for process in each:
        found.intolerable = found.intolerable or process.intolerable
    if unknown and found.points and not found.fault:
        unknown += f"; no error jumps in the {len(found.points):,} comparisons up to there"
    found.unknown = unknown or found.unknown
    return found


def _compare_process(
    ours: Process, theirs: Process, least_noise: float, is_whole: bool
) -> TraceComparison:
    alignment = align(ours, theirs)
    walk = JumpFinder(alignment.pairs, least_noise).walk(ours)
    found = TraceComparison(walk.points, walk.jump, unknown=alignment.obstacle)
    outer = [p for p in walk.points if p.what == "forward" and not p.call.caller]
    counted = outer or walk.points
    found.worst = max((p.error for p in (*counted, *filter(None, [walk.jump]))), default=0.0)
    if walk.jump:
        found.fault = blame(walk, alignment.pairs)
        layer = found.fault.layer
        if alignment.obstacle and is_whole and layer and layer.kind in ("input", "weights"):
            found.jump = found.fault = None  # one more call on one side shifts all the later ones
        elif layer and _is_given_other_ids(walk.jump.call, alignment.pairs):
            found.intolerable = found.fault
        elif walk.mismatch:
            found.intolerable = blame_mismatch(walk.mismatch, alignment.pairs)
    elif not walk.points:
        found.unknown = found.unknown or "no module's output could be compared"
    if walk.points and is_whole and not alignment.obstacle:
        found.intolerable = found.intolerable or missing_gradient(ours, alignment.pairs)
        found.fault = found.fault or found.intolerable
    if not found.fault and not walk.jump:
        for point in outer:
            rounding = errors.rounding((point.call, alignment.pairs[point.call]))
            if point.error > max(_DRIFT, 4 * JUMP * max(rounding, least_noise)):
                grown = f"it grows to {point.error:.1e} at {name_of(point.call)}"
                found.fault = Fault(None, f"no module's error jumps, but {grown}")
                break
    if walk.undone:
        found.remark = f"{name_of(walk.undone)} differs, but a module around it agrees"
    elif walk.trimmed:
        found.remark = f"{name_of(walk.trimmed)} returns another shape, but its next call agrees"
    if not found.fault:
        found.unknown = found.unknown or _lone_result(ours, alignment.pairs)
    return found


def _lone_result(process: Process, pairs: Pairs) -> str | None:
    for call in process.roots:
        if call in pairs:
            ours, theirs = (errors.without_caches(side.outputs) for side in (call, pairs[call]))
            if len(ours) != len(theirs):
                alone = min(ours.keys() ^ theirs.keys())
                return f"the result '{alone}' of {name_of(call)} is on one side only"
    return None


def _is_given_other_ids(call: Call, pairs: Pairs) -> bool:
    root = [call, *call.callers()][-1]
    return root in pairs and bool(errors.other_ids(root.inputs, pairs[root].inputs))


def with_trace(
    records: Divergence | None, traced: TraceComparison, tolerance: object
) -> Divergence:
    """`records` is the verdict on the records, or None if neither cell has any."""
    differs = records is not None and records.differs
    fault = traced.fault
    if isinstance(tolerance, float) and 0 < traced.worst <= tolerance and not differs:
        fault = traced.intolerable
    worst = traced.worst if math.isfinite(traced.worst) and traced.points else None
    found = records or Divergence(verdict="identical", rel_l2=worst)
    changes: dict[str, object] = {}
    said = traced.remark
    if fault:
        said, changes = fault.sentence, {"layer": fault.layer}
        if not differs:
            changes |= {"verdict": "diverged", "rel_l2": worst}
    elif traced.unknown:
        said = f"the layers were not all compared: {traced.unknown}"
        if not records:
            changes = {"verdict": "incomparable", "rel_l2": None}
    elif differs:
        said = "no module's error jumps, so look at the code outside the modules, or at slow drift"
    elif found.verdict == "identical" and traced.worst:
        changes = {"verdict": "within", "rel_l2": worst}
    detail = "; ".join(filter(None, (found.detail, said))) or None
    return found.model_copy(update=changes | {"detail": detail})
