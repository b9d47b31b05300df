"""Walking two aligned traces in order, to find the first error that rounding cannot explain."""

import math
from dataclasses import dataclass, field, replace

from repromatrix.compare.trace import errors
from repromatrix.compare.trace.alignment import Pairs
from repromatrix.store.traces import Call, Process, Sketch

JUMP = 16  # times the worst error before it
# A backward pass subtracts nearly equal numbers, and Adam magnifies what is left of them.
_GRADIENT_NOISE, _TRAINED_NOISE = 1e-5, 1e-5
_UNDONE = 1000  # times smaller at the output of a module around it


@dataclass(frozen=True)
class Point:
    """Holds the error of one call's outputs, or of one kind of its gradients."""

    call: Call
    what: str  # `forward`, or the kind of gradient
    error: float  # infinite where values are not finite in one trace alone
    noise: float  # the error that would be no surprise there


@dataclass
class Walk:
    """Holds every error between two processes, and the first that jumps."""

    points: list[Point] = field(default_factory=list)
    jump: Point | None = None
    reshaped: Call | None = None  # began the run of outputs in other shapes that led to the jump
    undone: Call | None = None  # differs, though a module around it does not
    trimmed: Call | None = None  # returns another shape, though its next call does not
    update: tuple[str, float] | None = None  # a weight and its update's error, if that is the jump
    mismatch: Point | None = None  # the first with other ids or another shape, even after the jump


class JumpFinder:
    """Tracks how much error rounding has built up, and stops trusting it at the first jump."""

    def __init__(self, pairs: Pairs, least_noise: float) -> None:
        self._pairs, self._walk = pairs, Walk()
        self._roots = {(c.path, c.class_name, c.number): c for c in pairs if not c.caller}
        self._noise = self._gradient_noise = least_noise
        self._largest_gradient = 0.0
        self._trained: dict[str, Call] = {}  # each module's last call with a weight's gradient
        self._noisy_weights: set[str] = set()  # modules with a gradient that is all rounding

    def walk(self, process: Process) -> Walk:
        for call, what in process.events:
            if other := self._pairs.get(call):
                if what == "forward":
                    self._forward(call, other)
                elif what in other.gradients:
                    self._backward(call, other, what)
        return self._walk

    def _forward(self, call: Call, other: Call) -> None:
        walk, found = self._walk, errors.errors(call.outputs, other.outputs)
        noise = max(self._noise, errors.rounding((call, other)))
        is_reshaped = bool(call.outputs and other.outputs) and next(iter(call.outputs)) not in found
        if is_reshaped and not walk.jump:
            walk.reshaped = walk.reshaped or call
        if _is_result(call) and errors.other_shapes(call.outputs, other.outputs):
            if not self._is_trimmed(call):
                self._mismatch(Point(call, "forward", math.inf, noise))
                return
            if not walk.jump:
                walk.reshaped = None
                walk.trimmed = walk.trimmed or call
        if not found:
            return
        point = Point(call, "forward", max(found.values()), noise)
        if errors.other_ids(call.outputs, other.outputs):
            if not self._is_undone(replace(point, error=math.inf)):
                self._mismatch(point)
            elif not walk.jump:
                walk.undone = walk.undone or call
            return
        walk.points.append(point)
        if walk.jump:
            return
        limits = {name: JUMP * noise * errors.chance_factor(call.outputs[name]) for name in found}
        jumps = any(found[name] > limits[name] for name in found)
        if not jumps or (call.path in self._noisy_weights and point.error < 0.1):
            self._noise = max(self._noise, point.error)
            walk.reshaped = walk.reshaped if is_reshaped else None
            if before := self._trained.pop(call.path, None):
                walk.update = errors.wrong_update((before, self._pairs[before]), (call, other))
                walk.jump = point if walk.update else None
        elif self._is_undone(point):
            walk.undone = walk.undone or call
        else:
            walk.jump = point

    def _mismatch(self, point: Point) -> None:
        self._walk.points.append(point)
        self._walk.mismatch = self._walk.mismatch or point
        self._walk.jump = self._walk.jump or point

    def _is_trimmed(self, root: Call) -> bool:
        """Text generation may keep only the last scores of its prompt, and then go on alike."""
        other = self._pairs[root]
        following = self._roots.get((root.path, root.class_name, root.number + 1))
        if following is None or errors.is_reshaped(root.inputs, other.inputs):
            return False
        if not all(
            _is_cut_to_one(*pair) for pair in errors.other_shapes(root.outputs, other.outputs)
        ):
            return False
        is_next_token = bool(errors.other_shapes(following.inputs, root.inputs))
        theirs = self._pairs[following]
        return is_next_token and not errors.other_shapes(following.outputs, theirs.outputs)

    def _is_undone(self, point: Point) -> bool:
        """A refactor may move a step from one module to the next, and change nothing."""
        for caller in point.call.callers():
            if (other := self._pairs.get(caller)) and caller.outputs:
                found = errors.errors(caller.outputs, other.outputs)
                name, first = next(iter(caller.outputs.items()))
                # Labels can agree though the scores behind them do not.
                if name in found and "float" in first.dtype:
                    noise = point.noise or errors.rounding((caller, other))  # ids have none
                    limit = min(JUMP * noise, point.error / _UNDONE)
                    if max(found.values()) < limit and point.error > _UNDONE * point.noise:
                        return True
        return False

    def _backward(self, call: Call, other: Call, what: str) -> None:
        walk, ours, theirs = self._walk, call.gradients[what], other.gradients[what]
        error = errors.joint_error(ours, theirs)
        size = max(map(errors.norm, (*ours.values(), *theirs.values())))
        self._largest_gradient = max(self._largest_gradient, size)
        if error is None:
            return
        if what == "weight":
            self._trained[call.path] = call
        if what == "weight" and (errors.worst(ours, theirs) or 0) > max(0.01, JUMP * error):
            self._noisy_weights.add(call.path)
        if size < 1e-7 * self._largest_gradient and math.isfinite(error):
            return  # zero, but for rounding
        noise = max(self._noise, self._gradient_noise, errors.rounding((call, other)))
        point = Point(call, what, error, max(noise, _GRADIENT_NOISE))
        walk.points.append(point)
        if walk.jump:
            return
        # Rounding can tip a value over a ReLU's kink, or change which one a pool picks.
        is_flip = math.isfinite(error) and errors.is_in_few_elements(ours, theirs)
        if error > JUMP * point.noise and not is_flip:
            walk.jump = point
        else:
            self._gradient_noise = max(self._gradient_noise, error)
            self._noise = max(self._noise, _TRAINED_NOISE, error if what == "weight" else 0)


def _is_result(call: Call) -> bool:
    """Inside a model, releases lay the same values out in other shapes. What leaves it counts."""
    caller = call.caller
    if caller is None:
        return True
    return not caller.outputs and call is caller.children[-1] and _is_result(caller)


def _is_cut_to_one(ours: Sketch, theirs: Sketch) -> bool:
    if len(ours.shape) != len(theirs.shape):
        return False
    lengths = [pair for pair in zip(ours.shape, theirs.shape, strict=True) if pair[0] != pair[1]]
    return len(lengths) == 1 and 1 in lengths[0]
