"""The relative L2 error between tensors, estimated from their sketches."""

import math
from collections.abc import Iterable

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
_FEW = 16  # values; the relative error of fewer is often large by chance
_FLIPS = 4


def error(ours: Sketch, theirs: Sketch) -> float | None:
    """Return None for tensors whose shapes do not let them be compared."""
    if ours.size != theirs.size or len(ours.sums) != len(theirs.sums):
        return None
    if (ours.nan, ours.inf, ours.masked) != (theirs.nan, theirs.inf, theirs.masked):
        found = math.inf
    elif distance := math.dist(ours.sums, theirs.sums):
        found = distance / (norm(theirs) or norm(ours))
    elif len({ours.checksum, theirs.checksum} - {None}) > 1:
        found = 1 / max(norm(theirs), 1)  # the least by which whole numbers can differ
    else:
        found = 0.0
    # In another shape, values that differ wholly may only be in another order.
    shapes_differ = [n for n in ours.shape if n != 1] != [n for n in theirs.shape if n != 1]
    return None if shapes_differ and found > 0.1 else found


def norm(sketch: Sketch) -> float:
    return math.hypot(*sketch.sums)


def paired(ours: Tensors, theirs: Tensors) -> dict[str, tuple[Sketch, Sketch]]:
    """Pair tensors by name, and the first two also if a release has renamed them."""
    pairs = {name: (sketch, theirs[name]) for name, sketch in ours.items() if name in theirs}
    for name, other in zip(list(ours)[:1], theirs, strict=False):
        if name not in theirs and other not in ours:
            pairs = {name: (ours[name], theirs[other])} | pairs
    return pairs


def errors(ours: Tensors, theirs: Tensors) -> dict[str, float]:
    found = ((name, error(*pair)) for name, pair in paired(ours, theirs).items())
    return {name: size for name, size in found if size is not None}


def other_ids(ours: Tensors, theirs: Tensors) -> list[str]:
    """Name the tensors of whole numbers that are not exactly the same."""
    names = []
    for name, (a, b) in paired(ours, theirs).items():
        if a.is_whole and b.is_whole and error(a, b):
            names.append(name)
    return names


def other_shapes(ours: Tensors, theirs: Tensors) -> list[tuple[Sketch, Sketch]]:
    pairs = paired(without_caches(ours), without_caches(theirs)).values()
    return [(a, b) for a, b in pairs if a.shape != b.shape]


def without_caches(tensors: Tensors) -> Tensors:
    """A cache of keys and values is laid out anew by releases that compute the same."""
    return {name: s for name, s in tensors.items() if "past" not in name and "cache" not in name}


def is_reshaped(ours: Tensors, theirs: Tensors) -> bool:
    """Whether our first tensor has no partner in a shape that can be compared."""
    return bool(ours) and next(iter(ours)) not in errors(ours, theirs)


def worst(ours: Tensors, theirs: Tensors) -> float | None:
    return max(errors(ours, theirs).values(), default=None)


def joint_error(ours: Tensors, theirs: Tensors) -> float | None:
    """Measure several tensors as one, since a bias's gradient can be nothing but noise."""
    each = errors(ours, theirs)
    if not each or math.inf in each.values():
        return max(each.values(), default=None)
    pairs = [pair for name, pair in paired(ours, theirs).items() if name in each]
    distance = math.hypot(*(math.dist(a.sums, b.sums) for a, b in pairs))
    sizes = [math.hypot(*map(norm, side)) for side in zip(*pairs, strict=True)]
    return distance and distance / (sizes[1] or sizes[0])


def wrong_update(before: tuple[Call, Call], after: tuple[Call, Call]) -> tuple[str, float] | None:
    """Name a weight that equal gradients moved by other steps, with the error of those steps.

    With a small learning rate, even a wrong step leaves the outputs as close as rounding does.
    """
    gradients = [call.gradients["weight"] for call in before]
    # Only the largest, since Adam blows a bias's gradient up even where it is nothing but noise.
    name = max(gradients[0], key=lambda name: gradients[0][name].size)
    if not all(name in group for group in (*gradients, *(c.weights for c in (*before, *after)))):
        return None
    noise = error(gradients[0][name], gradients[1][name])
    weights = [
        (old.weights[name], new.weights[name]) for old, new in zip(before, after, strict=True)
    ]
    if noise is None or len({sketch.shape for pair in weights for sketch in pair}) > 1:
        return None
    ours, theirs = (
        [b - a for a, b in zip(old.sums, new.sums, strict=True)] for old, new in weights
    )
    distance = math.dist(ours, theirs)
    if distance <= 16 * max(ROUNDING.get(new.dtype, 1) * norm(new) for _, new in weights):
        return None
    found = distance / max(math.hypot(*ours), math.hypot(*theirs))
    # Adam's first step is the gradient's sign, and noise flips that for some of its elements.
    return (name, found) if found > max(0.1, 30 * math.sqrt(noise)) else None


def is_in_few_elements(ours: Tensors, theirs: Tensors) -> bool:
    """Whether large tensors differ in a few sums alone, and so in a few elements alone."""
    pairs = [pair for pair in paired(ours, theirs).values() if error(*pair)]
    for a, b in pairs:
        gaps = sorted(abs(x - y) for x, y in zip(a.sums, b.sums, strict=True))
        if a.size < 1024 or math.hypot(*gaps[:-_FLIPS]) > math.hypot(*gaps) / 10:
            return False
    return bool(pairs)


def rounding(calls: Iterable[Call]) -> float:
    """Return the rounding error of the coarsest type that the calls take, use or return."""
    types: set[str | None] = set()
    for call in calls:
        tensors = (*call.inputs.values(), *call.outputs.values())
        types |= {call.autocast, *(sketch.dtype for sketch in tensors if not sketch.masked)}
    names = ("bfloat16" if name.startswith("float8") else name for name in filter(None, types))
    return max((ROUNDING.get(name, 0.0) for name in names), default=0.0)


def chance_factor(sketch: Sketch) -> int:
    return 8 if sketch.size < _FEW else 1


def is_mask(name: str, sketch: Sketch) -> bool:
    return "mask" in name.lower() or sketch.dtype == "bool" or bool(sketch.masked)


# Finding where one trace first has a NaN, which needs no reference.


def name_of(call: Call) -> str:
    where = call.path or "the top module"
    return f"{where} ({call.class_name}, call {call.number})"


def has_nan(tensors: Tensors) -> bool:
    return any(sketch.nan for sketch in tensors.values())


def first_nan(trace: Trace) -> str | None:
    for process in trace.processes:
        for call, what in process.events:
            if what == "forward" and has_nan(call.outputs):
                return f"a NaN first appears in {_source(call)}"
            if what != "forward" and has_nan(call.gradients[what]):
                return f"a NaN first appears in the gradient of the {what} of {name_of(call)}"
    return None


def _source(call: Call) -> str:
    while call.caller and has_nan(call.inputs):
        call = call.caller
    if has_nan(call.inputs):
        return f"the input of {name_of(call)}"
    return f"the weights of {name_of(call)}" if has_nan(call.weights) else name_of(call)
