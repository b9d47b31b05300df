"""Walking two aligned traces in order, to find the first error that rounding cannot explain."""

import math
from typing import NamedTuple

from repromatrix.compare.trace import errors
from repromatrix.compare.trace.alignment import Pairs
from repromatrix.store.traces import Call, Sketch, TracedProcess

JUMP = 16  # times the worst error before it
# A backward pass subtracts nearly equal numbers, and Adam magnifies what is left of them.
_TRAINING_NOISE = 1e-5
_UNDONE = 1000  # times smaller at the output of a module around it
_FEW = 16  # values; the relative error of fewer is often large by chance


class Point(NamedTuple):
    """The error of one call's outputs, or of one kind of its gradients."""

    call: Call
    what: str  # `forward`, or the kind of gradient
    error: float  # infinite where values are not finite in one trace alone
    noise: float  # the error that would be no surprise there


class Walk:
    """Lists every error between two processes, and finds the first that jumps.

    Up to that jump, it tracks how much error rounding has built up.
    """

    def __init__(self, process: TracedProcess, pairs: Pairs, least_noise: float) -> None:
        self.pairs = pairs
        self.points: list[Point] = []
        self.jump: Point | None = None
        self.mismatch: Point | None = None  # the first with other ids or another shape
        self.update: tuple[str, float] | None = None  # if the jump is a wrong optimizer update
        self.reshaped: Call | None = None  # began the outputs in other shapes that led to the jump
        self.undone: Call | None = None  # differs, though a module around it does not
        self.trimmed: Call | None = None  # returns another shape, though its next call does not
        self._roots = {(c.path, c.class_name, c.number): c for c in pairs if not c.caller}
        self._noise = self._gradient_noise = least_noise
        self._largest_gradient = 0.0
        self._trained: dict[str, Call] = {}  # each module's last call with a weight's gradient
        self._noisy_weights: set[str] = set()  # modules with a gradient that is all rounding
        for call, what in process.events:
            if other := pairs.get(call):
                if what == "forward":
                    self._forward(call, other)
                elif what in other.gradients:
                    self._backward(call, other, what)

    def _forward(self, call: Call, other: Call) -> None:
        found = errors.by_name(call.outputs, other.outputs)
        noise = max(self._noise, errors.rounding(call, other))
        is_reshaped = bool(call.outputs and other.outputs) and next(iter(call.outputs)) not in found
        if is_reshaped and not self.jump:
            self.reshaped = self.reshaped or call
        if _is_result(call) and errors.other_shapes(call.outputs, other.outputs):
            if not self._is_trimmed(call, other):
                self._add_mismatch(Point(call, "forward", math.inf, noise))
                return
            if not self.jump:
                self.reshaped = None
                self.trimmed = self.trimmed or call
        if not found:
            return
        point = Point(call, "forward", max(found.values()), noise)
        if errors.other_ids(call.outputs, other.outputs):
            if not self._is_undone(call, math.inf, noise):
                self._add_mismatch(point)
            elif not self.jump:
                self.undone = self.undone or call
            return
        self.points.append(point)
        if self.jump:
            return
        jumps = any(found[name] > _limit(call.outputs[name], noise) for name in found)
        if not jumps or (call.path in self._noisy_weights and point.error < 0.1):
            self._noise = max(self._noise, point.error)
            if not is_reshaped:
                self.reshaped = None
            if before := self._trained.pop(call.path, None):
                self.update = errors.wrong_update((before, self.pairs[before]), (call, other))
                self.jump = point if self.update else None
        elif self._is_undone(call, point.error, noise):
            self.undone = self.undone or call
        else:
            self.jump = point

    def _add_mismatch(self, point: Point) -> None:
        self.points.append(point)
        self.mismatch = self.mismatch or point
        self.jump = self.jump or point

    def _is_trimmed(self, root: Call, other: Call) -> bool:
        """Whether one side keeps only the last token's logits, and its next call agrees again."""
        following = self._roots.get((root.path, root.class_name, root.number + 1))
        if following is None or errors.is_reshaped(root.inputs, other.inputs):
            return False
        reshaped = errors.other_shapes(root.outputs, other.outputs)
        is_next_token = bool(errors.other_shapes(following.inputs, root.inputs))
        goes_on_alike = not errors.other_shapes(following.outputs, self.pairs[following].outputs)
        return is_next_token and goes_on_alike and all(_is_cut_to_one(*pair) for pair in reshaped)

    def _is_undone(self, call: Call, error: float, noise: float) -> bool:
        """Whether a module around it agrees, as when a refactor moves a step between modules."""
        if error <= _UNDONE * noise:
            return False
        for caller in call.callers():
            if (other := self.pairs.get(caller)) and caller.outputs:
                found = errors.by_name(caller.outputs, other.outputs)
                name, first = next(iter(caller.outputs.items()))
                # Labels can agree though the scores behind them do not.
                if name in found and "float" in first.dtype:
                    expected = noise or errors.rounding(caller, other)  # ids have no noise
                    if max(found.values()) < min(JUMP * expected, error / _UNDONE):
                        return True
        return False

    def _backward(self, call: Call, other: Call, what: str) -> None:
        ours, theirs = call.gradients[what], other.gradients[what]
        error = errors.joint_error(ours, theirs)
        size = max(map(errors.norm, (*ours.values(), *theirs.values())))
        self._largest_gradient = max(self._largest_gradient, size)
        if error is None:
            return
        if what == "weight":
            self._trained[call.path] = call
            if (errors.worst(ours, theirs) or 0) > max(0.01, JUMP * error):
                self._noisy_weights.add(call.path)
        if size < 1e-7 * self._largest_gradient and math.isfinite(error):
            return  # zero, but for rounding
        built_up = max(self._noise, self._gradient_noise, _TRAINING_NOISE)
        point = Point(call, what, error, max(built_up, errors.rounding(call, other)))
        self.points.append(point)
        if self.jump:
            return
        # Rounding can tip a value over a ReLU's kink, or change which one a pool picks.
        is_flip = math.isfinite(error) and errors.is_in_few_elements(ours, theirs)
        if error > JUMP * point.noise and not is_flip:
            self.jump = point
        else:
            self._gradient_noise = max(self._gradient_noise, error)
            self._noise = max(self._noise, _TRAINING_NOISE, error if what == "weight" else 0)


def _limit(output: Sketch, noise: float) -> float:
    return JUMP * noise * (8 if output.size < _FEW else 1)


def _is_result(call: Call) -> bool:
    """Whether its output leaves the model. Only there must shapes match between releases."""
    caller = call.caller
    if caller is None:
        return True
    return not caller.outputs and call is caller.children[-1] and _is_result(caller)


def _is_cut_to_one(ours: Sketch, theirs: Sketch) -> bool:
    if len(ours.shape) != len(theirs.shape):
        return False
    differing = [(a, b) for a, b in zip(ours.shape, theirs.shape, strict=True) if a != b]
    return len(differing) == 1 and 1 in differing[0]
