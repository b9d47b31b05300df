"""What sketches tell of tensors: the relative L2 error between two, and where one has a NaN."""

import math
from collections.abc import Sequence

from repromatrix.store.traces import Call, Sketch, Tensors, Trace

# The error that rounding alone leaves in one operation.
ROUNDING = {
    "float64": 1e-13,
    "complex128": 1e-13,
    "float32": 1.2e-7,
    "complex64": 1.2e-7,
    "tf32": 2.5e-4,
    "float16": 2.5e-4,
    "bfloat16": 2e-3,
}
_FEW_SUMS = 4


def error(ours: Sketch, theirs: Sketch) -> float | None:
    """Return None for tensors whose shapes do not let them be compared."""
    if ours.size != theirs.size or len(ours.sums) != len(theirs.sums):
        return None
    found = _relative_error(ours.sums, theirs.sums)
    if (ours.nan, ours.inf, ours.masked) != (theirs.nan, theirs.inf, theirs.masked):
        found = math.inf
    elif not found and len({ours.checksum, theirs.checksum} - {None}) > 1:
        found = 1 / max(norm(theirs), 1)  # the least by which whole numbers can differ
    # In another shape, values that differ wholly may only be in another order.
    if found > 0.1 and _squeezed(ours) != _squeezed(theirs):
        return None
    return found


def _relative_error(ours: Sequence[float], theirs: Sequence[float]) -> float:
    distance = math.dist(ours, theirs)
    return distance / (math.hypot(*theirs) or math.hypot(*ours)) if distance else 0.0


def _squeezed(sketch: Sketch) -> list[int]:
    return [length for length in sketch.shape if length != 1]


def norm(sketch: Sketch) -> float:
    return math.hypot(*sketch.sums)


def paired(ours: Tensors, theirs: Tensors) -> dict[str, tuple[Sketch, Sketch]]:
    """Pair tensors by name, and the first two also if a release has renamed them."""
    pairs = {}
    their_first = next(iter(theirs), None)
    for position, (name, sketch) in enumerate(ours.items()):
        if name in theirs:
            pairs[name] = sketch, theirs[name]
        elif position == 0 and their_first is not None and their_first not in ours:
            pairs[name] = sketch, theirs[their_first]
    return pairs


def by_name(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    """Return the error of each tensor that can be compared."""
    found = {}
    for name, pair in paired(ours, theirs).items():
        if (size := error(*pair)) is not None:
            found[name] = size
    return found


def worst(ours: Tensors, theirs: Tensors) -> float | None:
    return max(by_name(ours, theirs).values(), default=None)


def joint_error(ours: Tensors, theirs: Tensors) -> float | None:
    """Measure several tensors as one, since a bias's gradient can be nothing but noise."""
    each = by_name(ours, theirs)
    if not each or math.inf in each.values():
        return worst(ours, theirs)
    our_sums, their_sums = list[float](), list[float]()
    for name, (mine, other) in paired(ours, theirs).items():
        if name in each:
            our_sums += mine.sums
            their_sums += other.sums
    return _relative_error(our_sums, their_sums)


def other_ids(ours: Tensors, theirs: Tensors) -> list[str]:
    """Name the tensors of whole numbers that are not exactly the same."""
    pairs = paired(ours, theirs).items()
    return [name for name, (a, b) in pairs if a.is_whole and b.is_whole and error(a, b)]


def other_shapes(ours: Tensors, theirs: Tensors) -> list[tuple[Sketch, Sketch]]:
    pairs = paired(without_caches(ours), without_caches(theirs)).values()
    return [(a, b) for a, b in pairs if a.shape != b.shape]


def without_caches(tensors: Tensors) -> Tensors:
    """A cache of keys and values is laid out anew by releases that compute the same."""
    return {name: s for name, s in tensors.items() if "past" not in name and "cache" not in name}


def is_reshaped(ours: Tensors, theirs: Tensors) -> bool:
    """Whether our first tensor has no partner in a shape that can be compared."""
    return bool(ours) and next(iter(ours)) not in by_name(ours, theirs)


def is_mask(name: str, sketch: Sketch) -> bool:
    return "mask" in name.lower() or sketch.dtype == "bool" or bool(sketch.masked)


def is_in_few_elements(ours: Tensors, theirs: Tensors) -> bool:
    """Whether large tensors differ in a few sums alone, and so in a few elements alone."""
    pairs = [pair for pair in paired(ours, theirs).values() if error(*pair)]
    for mine, other in pairs:
        gaps = sorted(map(abs, _change(mine, other)))
        if mine.size < 1024 or math.hypot(*gaps[:-_FEW_SUMS]) > math.hypot(*gaps) / 10:
            return False
    return bool(pairs)


def wrong_update(before: tuple[Call, Call], after: tuple[Call, Call]) -> tuple[str, float] | None:
    """Find an optimizer update that differs though the gradients match.

    Each argument is a module's call in our trace and in the reference's, around one update. Return
    the weight's name and the update's relative error. The outputs would not show this: with a
    small learning rate, even a wrong update leaves them as close as rounding does.
    """
    our_gradients, their_gradients = before[0].gradients["weight"], before[1].gradients["weight"]
    # Only the largest, since Adam blows a bias's gradient up even where it is nothing but noise.
    name = max(our_gradients, key=lambda name: our_gradients[name].size)
    weights = [call.weights[name] for call in before + after if name in call.weights]
    if len(weights) < 4 or name not in their_gradients:
        return None
    noise = error(our_gradients[name], their_gradients[name])
    if noise is None or len({weight.shape for weight in weights}) > 1:
        return None
    our_old, their_old, our_new, their_new = weights
    ours, theirs = _change(our_old, our_new), _change(their_old, their_new)
    distance = math.dist(ours, theirs)
    if distance <= 16 * max(ROUNDING.get(new.dtype, 1) * norm(new) for new in (our_new, their_new)):
        return None
    found = distance / max(math.hypot(*ours), math.hypot(*theirs))
    # Adam's first step is the gradient's sign, and noise flips that for some of its elements.
    return (name, found) if found > max(0.1, 30 * math.sqrt(noise)) else None


def _change(old: Sketch, new: Sketch) -> list[float]:
    return [after - before for before, after in zip(old.sums, new.sums, strict=True)]


def rounding(*calls: Call) -> float:
    """Return the rounding error of the coarsest type that the calls take, use or return."""
    coarsest = 0.0
    for call in calls:
        tensors = (*call.inputs.values(), *call.outputs.values())
        types = {sketch.dtype for sketch in tensors if not sketch.masked}
        for name in types | {call.autocast or ""}:
            known_as = "bfloat16" if name.startswith("float8") else name
            coarsest = max(coarsest, ROUNDING.get(known_as, 0.0))
    return coarsest


def first_nan(trace: Trace) -> str | None:
    """Say where one trace first has a NaN, which needs no reference."""
    for process in trace.processes:
        for call, what in process.events:
            if what == "forward" and has_nan(call.outputs):
                return f"a NaN first appears in {_source_of_nan(call)}"
            if what != "forward" and has_nan(call.gradients[what]):
                return f"a NaN first appears in the gradient of the {what} of {name_of(call)}"
    return None


def _source_of_nan(call: Call) -> str:
    while call.caller and has_nan(call.inputs):
        call = call.caller
    if has_nan(call.inputs):
        return f"the input of {name_of(call)}"
    return f"the weights of {name_of(call)}" if has_nan(call.weights) else name_of(call)


def has_nan(tensors: Tensors) -> bool:
    return any(sketch.nan for sketch in tensors.values())


def name_of(call: Call) -> str:
    return f"{call.path or 'the top module'} ({call.class_name}, call {call.number})"
