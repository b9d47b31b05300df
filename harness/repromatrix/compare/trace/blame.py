"""From the first error that jumps to the module that caused it, and a sentence that says so."""

import math
from dataclasses import dataclass, field

from repromatrix.compare.settings import uses_tf32
from repromatrix.compare.trace import errors
from repromatrix.compare.trace.alignment import Pairs, align
from repromatrix.compare.trace.errors import has_nan, name_of
from repromatrix.compare.trace.jumps import JUMP, JumpFinder, Point, Walk
from repromatrix.model import Divergence, Layer, LayerKind, Observed
from repromatrix.store.traces import Call, Process, Tensors, Trace

_EXACT = "it holds ids or labels, which must match exactly"


@dataclass(frozen=True)
class Fault:
    """Says what went wrong first. It has no layer where naming one would be a guess."""

    layer: Layer | None
    sentence: str


def blame(walk: Walk, pairs: Pairs) -> Fault:
    assert walk.jump
    if walk.update:
        name, error = walk.update
        how = f"the last update of its weight '{name}' {_off(error)}, though its gradient agreed"
        return _fault(
            walk.jump.call, "weights", walk.jump.error, f"{how}, so look at the optimizer"
        )
    if walk.jump.what == "forward":
        return _ForwardBlame(walk.jump, pairs).find(walk.reshaped)
    return _blame_gradient(walk.jump)


def blame_mismatch(point: Point, pairs: Pairs) -> Fault:
    """Name the module whose ids or shape differ, whatever tolerable error came before it."""
    call, other = point.call, pairs[point.call]
    if errors.other_ids(call.outputs, other.outputs):
        return _fault(call, "output", point.error, f"its output {_off(point.error)}; {_EXACT}")
    return _fault(call, "output", None, f"its output {_off(None)}")


def _fault(call: Call, kind: LayerKind, error: float | None, how: str) -> Fault:
    size = error if error is not None and math.isfinite(error) else None
    fields = {"module": call.path, "class": call.class_name, "call": call.number}
    layer = Layer.model_validate(fields | {"rel_l2": size, "kind": kind})
    return Fault(layer, f"the first module at fault is {name_of(call)}: {how}")


def _off(error: float | None) -> str:
    if error is None:
        return "has another shape"
    return f"is off by {error:.1e}" if math.isfinite(error) else "is not finite in the same places"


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
        if found := self._weights(first):
            return found
        root = [first, *first.callers()][-1]
        if root in self._pairs and (
            given := self._differing(root.inputs, self._pairs[root].inputs)
        ):
            return self._input(root, *given)
        call = first
        while self._inherits(call):
            caller = next((caller for caller in call.callers() if caller in self._pairs), None)
            if caller is None:
                return self._input(call, next(iter(call.inputs)), None)
            call = caller
        return self._weights(call) or self._own_code(call, first)

    def _differing(self, ours: Tensors, theirs: Tensors) -> tuple[str, float] | None:
        other_ids = errors.other_ids(ours, theirs)
        for name, size in errors.errors(ours, theirs).items():
            if size > self._least or (name in other_ids and not errors.is_mask(name, ours[name])):
                return name, size
        return None

    def _has_reshaped_input(self, call: Call) -> bool:
        pairs = list(errors.paired(call.inputs, self._pairs[call].inputs).items())
        return any(errors.error(*p) is None and not errors.is_mask(n, p[0]) for n, p in pairs[:1])

    def _is_reshaped(self, call: Call) -> bool:
        sides = call.outputs, self._pairs[call].outputs
        # An infinite jump that no value accounts for is a result in another shape.
        if call is self._jump.call and math.isinf(self._jump.error):
            return errors.worst(*sides) != math.inf
        return errors.is_reshaped(*sides)

    def _inherits(self, call: Call) -> bool:
        """Releases spell one mask in many ways, so a mask is judged by the module that uses it."""
        data = {name: s for name, s in call.inputs.items() if not errors.is_mask(name, s)}
        theirs = {n: s for n, s in self._pairs[call].inputs.items() if not errors.is_mask(n, s)}
        return bool(self._differing(data, theirs)) or self._has_reshaped_input(call)

    def _input(self, call: Call, name: str, error: float | None) -> Fault:
        how = f"its input '{name}' {_off(error)} already, so look at the code that makes it"
        return _fault(call, "input", error, how)

    def _weights(self, call: Call) -> Fault | None:
        other = self._pairs[call]
        shared = {name: sketch for name, sketch in call.weights.items() if name in other.weights}
        if shared and (found := self._differing(shared, other.weights)):
            name, size = found
            error = errors.worst(call.outputs, other.outputs)
            how = f"its weight '{name}' {_off(size)}, and its output {_off(error)}"
            return _fault(call, "weights", error, how)
        return None

    def _own_code(self, call: Call, first: Call) -> Fault:
        other, taken = self._pairs[call], set(self._pairs.values())
        error = None if self._is_reshaped(call) else errors.worst(call.outputs, other.outputs)
        ours = [child for child in call.children if child not in self._pairs]
        theirs = [child for child in other.children if child not in taken]
        if ours and theirs and not any(c in self._pairs for c in call.inside_out()[:-1]):
            unknown = "the modules inside it cannot be aligned with the reference's"
            if not call.caller:
                return Fault(None, f"the output of {name_of(call)} {_off(error)}, but {unknown}")
            return _fault(call, "output", error, f"its output {_off(error)}, and {unknown}")
        kind: LayerKind = "output"
        parts = [f"its output {_off(error)}"]
        if error is None and (shapes := errors.other_shapes(call.outputs, other.outputs)):
            here, there = (list(sketch.shape) for sketch in shapes[0])
            parts = [f"its output has another shape, {here} against the reference's {there}"]
        elif errors.other_ids(call.outputs, other.outputs):
            parts.append(_EXACT)
        sides = has_nan(first.outputs), has_nan(self._pairs[first].outputs)
        if sides[0] != sides[1]:
            kind, parts = (
                "nan",
                [f"it makes a NaN in {'this cell' if sides[0] else 'the reference'}"],
            )
        elif call.is_random or other.is_random:
            kind = "random"
            parts.append("it draws random numbers, which differ between seeds, builds and devices")
        if call is not first:
            parts.append(f"the change is in its own code, before it calls {first.path}")
        if mask := self._differing(call.inputs, other.inputs):
            parts.append(f"the '{mask[0]}' that it is given differs too")
        if call.class_name != other.class_name or call.path != other.path:
            parts.append(f"in the reference it is {other.path} ({other.class_name})")
        for side, alone in (("this cell", ours), ("the reference", theirs)):
            parts += [f"only {side} calls {child.path}" for child in alone[:1]]
        return _fault(call, kind, error, "; ".join(parts))


def _blame_gradient(jump: Point) -> Fault:
    call, how = jump.call, f"the gradient of its {jump.what} {_off(jump.error)}"
    if jump.what == "output":
        call = _user_of_output(jump.call)
        how = f"the gradient that reaches {jump.call.path or 'it'} {_off(jump.error)}"
    is_nan = math.isinf(jump.error) and has_nan(jump.call.gradients[jump.what])
    how += ", with a NaN" if is_nan else ""
    how += ", though the forward pass agrees"
    return _fault(call, "nan" if is_nan else "gradient", jump.error, how)


def _user_of_output(call: Call) -> Call:
    """Find the module whose own code used an output, since the innermost users were checked."""
    made = {id(call.outputs[name]) for name in call.gradients["output"]}
    while call.caller and made & set(map(id, call.caller.outputs.values())):
        call = call.caller
    if not call.caller:
        return call
    later = call.caller.children[call.caller.children.index(call) + 1 :]
    users = [c for c in later if c.children and made & set(map(id, c.inputs.values()))]
    return users[0] if len(users) == 1 else call.caller


def missing_gradient(process: Process, pairs: Pairs) -> Fault | None:
    """Find a weight that is trained on one side alone, which leaves no error to jump."""
    calls = [call for call, what in process.events if what == "forward" and call in pairs]
    ours = {(c.path, name) for c in calls for name in c.gradients.get("weight", ())}
    theirs = {(c.path, name) for c in calls for name in pairs[c].gradients.get("weight", ())}
    for call in reversed(calls) if ours != theirs else ():
        for name in (name for name in call.weights if name in pairs[call].weights):
            if ((call.path, name) in ours) != ((call.path, name) in theirs):
                side = "this cell" if (call.path, name) in ours else "the reference"
                return _fault(call, "gradient", None, f"'{name}' has a gradient only in {side}")
    return None


# Comparing two whole traces, and joining the answer to the verdict on the records.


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
