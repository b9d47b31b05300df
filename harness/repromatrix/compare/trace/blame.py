"""From two traces to the module that caused their first jump, and a sentence that says so."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from repromatrix.compare.trace import errors
from repromatrix.compare.trace.alignment import Pairs, align
from repromatrix.compare.trace.errors import has_nan, name_of
from repromatrix.compare.trace.jumps import JUMP, Point, Walk
from repromatrix.model import Divergence, Layer, LayerKind
from repromatrix.store.traces import Call, Tensors, Trace, TracedProcess

_DRIFT = 1e-2  # an error that grows this large is a divergence, even with no jump
_CUDNN_LAYERS = ("Conv", "RNN", "LSTM", "GRU")
_EXACT = "it holds ids or labels, which must match exactly"


class Fault(NamedTuple):
    """Says what went wrong first. It has no layer where naming one would be a guess."""

    layer: Layer | None
    sentence: str


@dataclass
class TraceComparison:
    """What two traces show: the errors, the first fault, and what stays unknown."""

    points: list[Point] = field(default_factory=list)
    jump: Point | None = None
    fault: Fault | None = None
    intolerable: Fault | None = None  # other ids, another shape, or a gradient on one side only
    unknown: str | None = None
    remark: str | None = None
    worst: float = 0.0  # of the outermost modules' outputs and of the jump
    is_tf32: bool = False  # the fault is no larger than TF32 on one side would make it


def compare_traces(
    ours: Trace, theirs: Trace, our_tf32: set[str], their_tf32: set[str]
) -> TraceComparison:
    """The sets name the TF32 switches that were in effect in each cell."""
    if not (our_tf32 or their_tf32):
        return _compare(ours, theirs, 0.0)
    # TF32's own jump comes at the first convolution, and would hide any real fault after it.
    coarse = _compare(ours, theirs, errors.ROUNDING["tf32"])
    if coarse.fault or our_tf32 == their_tf32:
        return coarse
    found = _compare(ours, theirs, 0.0)
    if found.jump and found.fault and (layer := found.fault.layer):
        is_cudnn = any(part in layer.class_name for part in _CUDNN_LAYERS)
        may_use_tf32 = is_cudnn or "matmul_tf32" in our_tf32 ^ their_tf32
        found.is_tf32 = may_use_tf32 and layer.kind in ("output", "gradient")
    return found


def with_trace(
    records: Divergence | None, traced: TraceComparison, tolerance: object
) -> Divergence:
    """Join what the traces show to the verdict on the records, which is None if there are none."""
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
    changes["detail"] = "; ".join(filter(None, (found.detail, said))) or None
    return found.model_copy(update=changes)


def _compare(ours: Trace, theirs: Trace, least_noise: float) -> TraceComparison:
    gap = None
    if ours.gap or theirs.gap:
        gap = f"in this cell, {ours.gap}" if ours.gap else f"in the reference, {theirs.gap}"
    if [p.rank for p in ours.processes] != [p.rank for p in theirs.processes]:
        counts = f"{len(ours.processes)} in this cell, and {len(theirs.processes)} in the reference"
        return TraceComparison(unknown=gap or f"the traced processes differ: {counts}")
    each = []
    for mine, other in zip(ours.processes, theirs.processes, strict=True):
        each.append(_compare_process(mine, other, least_noise, is_whole=not gap))
    found = max(
        each, key=lambda c: (bool(c.fault), bool(c.unknown), c.worst), default=TraceComparison()
    )
    for process in each:
        found.intolerable = found.intolerable or process.intolerable
    if gap and found.points and not found.fault:
        gap += f"; no error jumps in the {len(found.points):,} comparisons up to there"
    found.unknown = gap or found.unknown
    return found


def _compare_process(
    ours: TracedProcess, theirs: TracedProcess, least_noise: float, is_whole: bool
) -> TraceComparison:
    pairs, obstacle = align(ours, theirs)
    walk = Walk(ours, pairs, least_noise)
    found = TraceComparison(walk.points, walk.jump, unknown=obstacle)
    outermost = [p for p in walk.points if p.what == "forward" and not p.call.caller]
    found.worst = max((point.error for point in outermost or walk.points), default=0.0)
    if walk.jump:
        found.worst = max(found.worst, walk.jump.error)
        found.fault = _blame(walk.jump, walk)
        layer, root = found.fault.layer, _root_of(walk.jump.call)
        if obstacle and is_whole and layer and layer.kind in ("input", "weights"):
            found.jump = found.fault = None  # one more call on one side shifts all the later ones
        elif layer and root in pairs and errors.other_ids(root.inputs, pairs[root].inputs):
            found.intolerable = found.fault
        elif walk.mismatch:
            found.intolerable = _blame_mismatch(walk.mismatch, pairs)
    elif not walk.points:
        found.unknown = obstacle or "no module's output could be compared"
    if walk.points and is_whole and not obstacle:
        found.intolerable = found.intolerable or _missing_gradient(ours, pairs)
        found.fault = found.fault or found.intolerable
    if not found.fault and not walk.jump:
        found.fault = _drift(outermost, pairs, least_noise)
    if not found.fault:
        found.unknown = found.unknown or _lone_result(ours, pairs)
    if walk.undone:
        found.remark = f"{name_of(walk.undone)} differs, but a module around it agrees"
    elif walk.trimmed:
        found.remark = f"{name_of(walk.trimmed)} returns another shape, but its next call agrees"
    return found


def _drift(outermost: list[Point], pairs: Pairs, least_noise: float) -> Fault | None:
    for point in outermost:
        rounding = max(errors.rounding(point.call, pairs[point.call]), least_noise)
        if point.error > max(_DRIFT, 4 * JUMP * rounding):
            grown = f"it grows to {point.error:.1e} at {name_of(point.call)}"
            return Fault(None, f"no module's error jumps, but {grown}")
    return None


def _missing_gradient(process: TracedProcess, pairs: Pairs) -> Fault | None:
    """Find a weight that is trained on one side alone, which leaves no error to jump."""
    calls = [call for call, what in process.events if what == "forward" and call in pairs]
    ours, theirs = set(), set()
    for call in calls:
        for name in call.gradients.get("weight", ()):
            ours.add((call.path, name))
        for name in pairs[call].gradients.get("weight", ()):
            theirs.add((call.path, name))
    on_one_side = ours ^ theirs
    for call in reversed(calls):
        for name in call.weights:
            if (call.path, name) in on_one_side and name in pairs[call].weights:
                side = "this cell" if (call.path, name) in ours else "the reference"
                return _fault(call, "gradient", None, f"'{name}' has a gradient only in {side}")
    return None


def _lone_result(process: TracedProcess, pairs: Pairs) -> str | None:
    for call in process.roots:
        if call in pairs:
            ours = errors.without_caches(call.outputs)
            theirs = errors.without_caches(pairs[call].outputs)
            if len(ours) != len(theirs):
                alone = min(ours.keys() ^ theirs.keys())
                return f"the result '{alone}' of {name_of(call)} is on one side only"
    return None


def _blame(jump: Point, walk: Walk) -> Fault:
    if walk.update:
        name, error = walk.update
        how = (
            f"the last update of its weight '{name}' {_off(error)}, though its gradient agreed, "
            "so look at the optimizer"
        )
        return _fault(jump.call, "weights", jump.error, how)
    if jump.what == "forward":
        return _ForwardBlame(jump, walk.pairs).find(walk.reshaped)
    return _blame_gradient(jump)


def _blame_mismatch(point: Point, pairs: Pairs) -> Fault:
    """Name the module whose ids or shape differ, whatever tolerable error came before it."""
    call = point.call
    if errors.other_ids(call.outputs, pairs[call].outputs):
        return _fault(call, "output", point.error, f"its output {_off(point.error)}; {_EXACT}")
    return _fault(call, "output", None, "its output has another shape")


def _blame_gradient(jump: Point) -> Fault:
    call, gradient = jump.call, f"the gradient of its {jump.what}"
    if jump.what == "output":
        call = _user_of_output(jump.call)
        gradient = f"the gradient that reaches {jump.call.path or 'it'}"
    kind: LayerKind = "gradient"
    how = f"{gradient} {_off(jump.error)}"
    if math.isinf(jump.error) and has_nan(jump.call.gradients[jump.what]):
        kind, how = "nan", f"{how}, with a NaN"
    return _fault(call, kind, jump.error, f"{how}, though the forward pass agrees")


def _user_of_output(call: Call) -> Call:
    """Find the module whose own code used an output, since the innermost users were checked."""
    made = {id(call.outputs[name]) for name in call.gradients["output"]}

    def has_it(tensors: Tensors) -> bool:
        return any(id(sketch) in made for sketch in tensors.values())

    while call.caller and has_it(call.caller.outputs):
        call = call.caller
    if not call.caller:
        return call
    later = call.caller.children[call.caller.children.index(call) + 1 :]
    users = [user for user in later if user.children and has_it(user.inputs)]
    return users[0] if len(users) == 1 else call.caller


class _ForwardBlame:
    """Follows an output that differs outward, for as long as the input differed already."""

    def __init__(self, jump: Point, pairs: Pairs) -> None:
        self._jump, self._pairs = jump, pairs
        # Less than this is rounding, or too little to explain the jump.
        self._least = max(4 * jump.noise, min(jump.error, 1) / (4 * JUMP))

    def find(self, reshaped: Call | None) -> Fault:
        first = self._jump.call
        if reshaped and (self._has_reshaped_input(first) or self._is_reshaped(first)):
            first = reshaped
        if found := self._blame_weights(first):
            return found
        root = _root_of(first)
        if root in self._pairs:
            given = self._differing(root.inputs, self._pairs[root].inputs)
            if given:
                return _blame_input(root, *given)
        call = first
        while self._input_differs(call):
            callers = [caller for caller in call.callers() if caller in self._pairs]
            if not callers:
                return _blame_input(call, next(iter(call.inputs)), None)
            call = callers[0]
        return self._blame_weights(call) or self._blame_own_code(call, first)

    def _differing(self, ours: Tensors, theirs: Tensors) -> tuple[str, float] | None:
        other_ids = errors.other_ids(ours, theirs)
        for name, size in errors.by_name(ours, theirs).items():
            if size > self._least or (name in other_ids and not errors.is_mask(name, ours[name])):
                return name, size
        return None

    def _input_differs(self, call: Call) -> bool:
        """Releases spell one mask in many ways, so a mask is judged by the module that uses it."""
        ours, theirs = _without_masks(call.inputs), _without_masks(self._pairs[call].inputs)
        return bool(self._differing(ours, theirs)) or self._has_reshaped_input(call)

    def _has_reshaped_input(self, call: Call) -> bool:
        pairs = errors.paired(call.inputs, self._pairs[call].inputs)
        if not pairs:
            return False
        name, (ours, theirs) = next(iter(pairs.items()))
        return errors.error(ours, theirs) is None and not errors.is_mask(name, ours)

    def _is_reshaped(self, call: Call) -> bool:
        sides = call.outputs, self._pairs[call].outputs
        # An infinite jump that no value accounts for is a result in another shape.
        if call is self._jump.call and math.isinf(self._jump.error):
            return errors.worst(*sides) != math.inf
        return errors.is_reshaped(*sides)

    def _blame_weights(self, call: Call) -> Fault | None:
        other = self._pairs[call]
        shared = {name: sketch for name, sketch in call.weights.items() if name in other.weights}
        if found := self._differing(shared, other.weights):
            name, size = found
            error = errors.worst(call.outputs, other.outputs)
            how = f"its weight '{name}' {_off(size)}, and its output {_off(error)}"
            return _fault(call, "weights", error, how)
        return None

    def _blame_own_code(self, call: Call, first: Call) -> Fault:
        other, taken = self._pairs[call], set(self._pairs.values())
        error = None if self._is_reshaped(call) else errors.worst(call.outputs, other.outputs)
        parts = [f"its output {_off(error)}"]
        only_ours = [child for child in call.children if child not in self._pairs]
        only_theirs = [child for child in other.children if child not in taken]
        if only_ours and only_theirs and self._pairs.keys().isdisjoint(call.inside_out()[:-1]):
            unknown = "the modules inside it cannot be aligned with the reference's"
            if not call.caller:
                return Fault(None, f"the output of {name_of(call)} {_off(error)}, but {unknown}")
            return _fault(call, "output", error, f"{parts[0]}, and {unknown}")

        kind: LayerKind = "output"
        has_our_nan = has_nan(first.outputs)
        if error is None and (reshaped := errors.other_shapes(call.outputs, other.outputs)):
            ours, theirs = reshaped[0]
            parts[0] += f", {list(ours.shape)} against the reference's {list(theirs.shape)}"
        elif errors.other_ids(call.outputs, other.outputs):
            parts.append(_EXACT)
        if has_our_nan != has_nan(self._pairs[first].outputs):
            kind = "nan"
            parts = [f"it makes a NaN in {'this cell' if has_our_nan else 'the reference'}"]
        elif call.is_random or other.is_random:
            kind = "random"
            parts.append("it draws random numbers, which differ between seeds, builds and devices")
        if call is not first:
            parts.append(f"the change is in its own code, before it calls {first.path}")
        if mask := self._differing(call.inputs, other.inputs):
            parts.append(f"the '{mask[0]}' that it is given differs too")
        if call.class_name != other.class_name or call.path != other.path:
            parts.append(f"in the reference it is {other.path} ({other.class_name})")
        if only_ours:
            parts.append(f"only this cell calls {only_ours[0].path}")
        if only_theirs:
            parts.append(f"only the reference calls {only_theirs[0].path}")
        return _fault(call, kind, error, "; ".join(parts))


def _blame_input(call: Call, name: str, error: float | None) -> Fault:
    how = f"its input '{name}' {_off(error)} already, so look at the code that makes it"
    return _fault(call, "input", error, how)


def _without_masks(tensors: Tensors) -> Tensors:
    return {name: sketch for name, sketch in tensors.items() if not errors.is_mask(name, sketch)}


def _root_of(call: Call) -> Call:
    return [call, *call.callers()][-1]


def _fault(call: Call, kind: LayerKind, error: float | None, how: str) -> Fault:
    size = error if error is not None and math.isfinite(error) else None
    fields = {"module": call.path, "class": call.class_name, "call": call.number}
    layer = Layer.model_validate(fields | {"rel_l2": size, "kind": kind})
    return Fault(layer, f"the first module at fault is {name_of(call)}: {how}")


def _off(error: float | None) -> str:
    if error is None:
        return "has another shape"
    return f"is off by {error:.1e}" if math.isfinite(error) else "is not finite in the same places"
