"""Pairing the calls of two traces, across releases that rename, add, share or skip modules."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from more_itertools import map_reduce

from repromatrix.store.traces import Call, Process
from repromatrix.util.text import count

Pairs = dict[Call, Call]  # from the cell's call to the reference's


@dataclass
class Alignment:
    """Holds the calls that two processes have in common, and what keeps the rest apart."""

    pairs: Pairs = field(default_factory=dict)
    obstacle: str | None = None


def align(ours: Process, theirs: Process) -> Alignment:
    sides, roots = (ours.roots, theirs.roots), Pairs()
    found = Alignment()
    mine, others = (map_reduce(side, lambda call: (call.path, call.class_name)) for side in sides)
    for key in mine.keys() & others.keys():
        roots.update(zip(mine[key], others[key], strict=False))
    taken = set(roots.values())
    if len(sides[0]) == len(sides[1]):  # a class may have been renamed
        roots |= {a: b for a, b in zip(*sides, strict=True) if a not in roots and b not in taken}
    for root, other in roots.items():
        found.pairs |= _within(root, other)
    taken = {*roots, *roots.values()}
    last = {side[-1] for side in sides if side and not side[-1].is_loss}
    for root in (root for side in sides for root in side if root not in taken):
        key = root.path, root.class_name
        # A step may be a module in one release and a function in the next. What it did then shows
        # in the next module's input, or for a loss in the gradients.
        if root.weights or root.children or root in last or (key in mine and key in others):
            found.obstacle = (
                f"the modules cannot be aligned: this cell calls {root.class_name} "
                f"{count(len(mine.get(key, ())), 'time')}, and the reference "
                f"{count(len(others.get(key, ())), 'time')}"
            )
            break
    return found


def _within(root: Call, other: Call) -> Pairs:
    """Pair by ever weaker evidence, and only where both sides have as many calls that fit it."""
    ours, theirs = root.inside_out()[:-1], other.inside_out()[:-1]
    pairs = {root: other}
    if [(c.path, c.class_name) for c in ours] == [(c.path, c.class_name) for c in theirs]:
        return pairs | dict(zip(ours, theirs, strict=True))

    def pair_by(key: Callable[[Call], Hashable], sides: Sequence[list[Call]]) -> None:
        taken = {*pairs, *pairs.values()}
        mine, others = (map_reduce((c for c in side if c not in taken), key) for side in sides)
        for shared, calls in mine.items():
            if len(calls) == len(others.get(shared, ())):
                pairs.update(zip(calls, others[shared], strict=True))

    # Weights tell a module apart whatever it is called, even where a Sequential's numbers shift.
    weighted = [[call for call in side if call.weights] for side in (ours, theirs)]
    pair_by(lambda call: (call.path, _weights(call)), weighted)
    pair_by(_weights, weighted)
    pair_by(lambda call: (call.path, call.class_name), weighted)
    after = _anchors(ours, {call: call for call in pairs})
    after |= _anchors(theirs, {b: a for a, b in pairs.items()})
    keys: list[Callable[[Call], Hashable]] = [
        lambda call: (after[call], call.path, call.class_name),
        lambda call: (after[call], call.class_name, _shapes(call)),
        lambda call: (call.path, call.class_name),
        lambda call: (after[call], call.path),
    ]
    for key in keys:
        pair_by(key, (ours, theirs))
    # A renamed block is known by its parts.
    taken = set(pairs.values())
    for call in (call for call in ours if call not in pairs):
        callers = {pairs[child].caller for child in call.children if child in pairs}
        if len(callers) == 1 and (caller := callers.pop()) and caller not in taken:
            pairs[call] = caller
            taken.add(caller)
    return pairs


def _anchors(calls: list[Call], paired: Pairs) -> dict[Call, Call | None]:
    """Place each call by the last paired one before it."""
    anchors, last = {}, None
    for call in calls:
        last = anchors[call] = paired.get(call, last)
    return anchors


def _weights(call: Call) -> Hashable:
    # A few digits only, since builds may round an initialiser differently.
    return frozenset((w.size, *(f"{x:.2e}" for x in w.sums[:3])) for w in call.weights.values())


def _shapes(call: Call) -> Hashable:
    tensors = (*list(call.outputs.values())[:1], *call.weights.values())
    return tuple(sketch.shape for sketch in tensors)
