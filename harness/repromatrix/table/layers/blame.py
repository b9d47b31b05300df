"""From the first error that jumps to the module that caused it, and a sentence that says so."""

import math
from dataclasses import dataclass

from repromatrix.model import Layer, LayerKind
from repromatrix.store.traces import Call, Process, Tensors
from repromatrix.table.layers import errors
from repromatrix.table.layers.alignment import Pairs
from repromatrix.table.layers.jumps import JUMP, Point, Walk
from repromatrix.table.layers.not_finite import has_nan, name_of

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
