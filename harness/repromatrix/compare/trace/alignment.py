"""Pairing the calls of two traces, across releases that rename, add, share or skip modules."""

from collections.abc import Callable, Hashable

from more_itertools import map_reduce

from repromatrix.store.traces import Call, TracedProcess
from repromatrix.util.text import count

Pairs = dict[Call, Call]  # from the cell's call to the reference's


def align(our_process: TracedProcess, their_process: TracedProcess) -> tuple[Pairs, str | None]:
    """Return the calls that two processes have in common, and what keeps the rest apart."""
    ours, theirs = our_process.roots, their_process.roots
    our_calls, their_calls = map_reduce(ours, _module), map_reduce(theirs, _module)
    roots = Pairs()
    for module, calls in our_calls.items():
        roots.update(zip(calls, their_calls.get(module, ()), strict=False))
    if len(ours) == len(theirs):  # a class may have been renamed
        taken = set(roots.values())
        for root, other in zip(ours, theirs, strict=True):
            if other not in taken:
                roots.setdefault(root, other)
    pairs = Pairs()
    for root, other in roots.items():
        pairs |= _pair_within(root, other)

    taken = {*roots, *roots.values()}
    for root in ours + theirs:
        module = _module(root)
        # A step may be a module in one release and a function in the next. What it did then shows
        # in the next module's input, or for a loss in the gradients.
        is_last = root in ours[-1:] + theirs[-1:] and not root.is_loss
        both_call_it = module in our_calls and module in their_calls
        if root not in taken and (root.weights or root.children or is_last or both_call_it):
            return pairs, (
                f"the modules cannot be aligned: this cell calls {root.class_name} "
                f"{count(len(our_calls.get(module, ())), 'time')}, and the reference "
                f"{count(len(their_calls.get(module, ())), 'time')}"
            )
    return pairs, None


def _pair_within(root: Call, other: Call) -> Pairs:
    """Pair by ever weaker evidence, and only where both sides have as many calls that fit it."""
    ours, theirs = root.inside_out()[:-1], other.inside_out()[:-1]
    pairs = {root: other}
    if list(map(_module, ours)) == list(map(_module, theirs)):
        return pairs | dict(zip(ours, theirs, strict=True))

    def pair_by(key: Callable[[Call], Hashable], needs_weights: bool = False) -> None:
        taken = {*pairs, *pairs.values()}
        groups = []
        for side in (ours, theirs):
            left = [c for c in side if c not in taken and (c.weights or not needs_weights)]
            groups.append(map_reduce(left, key))
        for shared, calls in groups[0].items():
            if len(calls) == len(groups[1].get(shared, ())):
                pairs.update(zip(calls, groups[1][shared], strict=True))

    # Weights tell a module apart whatever it is called, even where a Sequential's numbers shift.
    pair_by(lambda call: (call.path, _weights(call)), needs_weights=True)
    pair_by(_weights, needs_weights=True)
    pair_by(_module, needs_weights=True)
    # Each other call is placed by the last pair before it, which our call of that pair names.
    names = Pairs()
    for mine, partner in pairs.items():
        names[mine] = names[partner] = mine
    after = {}
    for side in (ours, theirs):
        last = None
        for call in side:
            last = after[call] = names.get(call, last)
    pair_by(lambda call: (after[call], _module(call)))
    pair_by(lambda call: (after[call], call.class_name, _shapes(call)))
    pair_by(_module)
    pair_by(lambda call: (after[call], call.path))

    # A renamed block is known by its parts.
    taken = set(pairs.values())
    for call in ours:
        callers = {pairs[child].caller for child in call.children if child in pairs}
        caller = callers.pop() if len(callers) == 1 else None
        if call not in pairs and caller and caller not in taken:
            pairs[call] = caller
            taken.add(caller)
    return pairs


def _module(call: Call) -> tuple[str, str]:
    return call.path, call.class_name


def _weights(call: Call) -> Hashable:
    found = set()
    for weight in call.weights.values():
        # A few digits only, since builds may round an initialiser differently.
        digits = [f"{number:.2e}" for number in weight.sums[:3]]
        found.add((weight.size, *digits))
    return frozenset(found)


def _shapes(call: Call) -> Hashable:
    tensors = (*list(call.outputs.values())[:1], *call.weights.values())
    return tuple(sketch.shape for sketch in tensors)
