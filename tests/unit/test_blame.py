"""Which module two made-up traces blame. test_trace_layers.py does the same with real torch."""

from array import array

import pytest

from repromatrix.compare.trace.alignment import align
from repromatrix.compare.trace.blame import compare_traces, with_trace
from repromatrix.compare.trace.errors import first_nan
from repromatrix.store.traces import Call, Sketch, Trace, TracedProcess


def tensor(value=1.0, shape=(4, 8), dtype="float32", **counts):
    return Sketch(dtype, shape, array("d", [value] * 32), **counts)


ONE = tensor()


def call(path, output=ONE, given=ONE, weight=None, children=(), kind="Layer"):
    made = Call(path, kind, {"x": given}, {"0": output}, {"w": weight} if weight else {})
    made.children = list(children)
    for child in children:
        child.caller = made
    return made


def trace(*roots, rank=0):
    process = TracedProcess(rank)
    for root in roots:
        for each in root.inside_out():
            process.events[each, "forward"] = None
        for each in reversed(root.inside_out()):
            for what in each.gradients:
                process.events[each, what] = None
    return Trace([process])


def model(first=ONE, between=None, last=None, weight=ONE, given=ONE):
    """Two layers. Unless it is given, each later tensor is the one before it."""
    between = between or first
    last = last or between
    layers = [call("a", first, given, weight), call("b", last, between)]
    return call("", last, given, children=layers)


def judged(ours, theirs, tolerance=None):
    return with_trace(None, compare_traces(ours, theirs, set(), set()), tolerance)


def blamed(ours, theirs):
    layer = judged(ours, theirs).layer
    return layer.module, layer.kind


OFF = tensor(1.01)


@pytest.mark.parametrize(
    ("changes", "blame"),
    [
        ({"first": OFF}, ("a", "output")),
        ({"first": OFF, "weight": OFF}, ("a", "weights")),
        ({"first": OFF, "given": OFF}, ("", "input")),
        ({"between": OFF}, ("", "output")),
        ({"last": OFF}, ("b", "output")),
        ({"first": tensor(nan=1)}, ("a", "nan")),
        ({"first": tensor(shape=(2, 8))}, ("a", "output")),
    ],
)
def test_the_first_jump_is_followed_to_its_cause(changes, blame):
    assert blamed(trace(model(**changes)), trace(model())) == blame


def test_rounding_and_a_change_that_is_undone_are_within_tolerance():
    for ours in (model(tensor(1 + 1e-6)), model(OFF, last=ONE)):
        assert judged(trace(ours), trace(model())).verdict in ("identical", "within")


def test_no_tolerance_accepts_other_ids():
    ids = [trace(call("", tensor(value, dtype="int64"))) for value in (1000, 1001)]
    assert judged(*ids, tolerance=0.1).verdict == "diverged"
    assert judged(trace(model(OFF)), trace(model()), tolerance=0.1).verdict == "within"


def test_an_error_that_grows_without_a_jump_diverges_with_no_layer():
    steps = [call("", tensor(1 + 10.0**power)) for power in range(-6, 0)]
    found = judged(trace(*steps), trace(*(call("") for _ in steps)))
    assert (found.verdict, found.layer) == ("diverged", None)


def trained(gradient=ONE, step=0.0):
    before = call("", weight=ONE)
    if gradient:
        before.gradients["weight"] = {"w": gradient}
    return trace(before, call("", weight=tensor(1 + step)))


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"gradient": OFF}, "gradient"),
        ({"gradient": None}, "gradient"),
        ({"gradient": tensor(nan=1)}, "nan"),
        ({"step": 1e-3}, "weights"),
    ],
)
def test_training_can_be_at_fault_while_the_outputs_agree(changes, kind):
    assert blamed(trained(**changes), trained()) == ("", kind)


def test_renamed_modules_are_paired_by_their_weights_and_their_parts():
    def net(block, names):
        layers = [call(name, weight=tensor(n + 1)) for n, name in enumerate(names)]
        return trace(call("", children=[call(block, children=layers, kind=block)])).processes[0]

    pairs, obstacle = align(net("new", "xy"), net("old", "abc"))
    paths = {ours.path: theirs.path for ours, theirs in pairs.items()}
    assert (paths, obstacle) == ({"": "", "new": "old", "x": "a", "y": "b"}, None)


@pytest.mark.parametrize(
    "ours",
    [trace(model(), model()), trace(model(), rank=1), Trace(trace(model()).processes, {"torn"})],
)
def test_what_cannot_be_aligned_is_no_agreement(ours):
    assert judged(ours, trace(model())).verdict == "incomparable"


def test_the_first_nan_is_followed_outward():
    nan = tensor(nan=1)
    assert first_nan(trace(model())) is None
    assert "the weights of a " in first_nan(trace(model(nan, weight=nan)))
    assert "the input of the top module" in first_nan(trace(model(nan, given=nan)))


def test_a_wrong_gradient_of_an_output_is_put_down_to_the_code_that_used_it():
    sides = [model(tensor(2), last=ONE) for _ in range(2)]
    for root, gradient in zip(sides, (OFF, ONE), strict=True):
        root.children[0].gradients["output"] = {"0": gradient}
    assert blamed(*map(trace, sides)) == ("", "gradient")


def test_generation_may_keep_only_the_last_scores_of_its_prompt():
    def generated(positions):
        token = call("", given=tensor(shape=(1, 8)))
        token.number = 1
        return trace(call("", tensor(shape=(positions, 8))), token)

    assert judged(generated(1), generated(4)).verdict == "identical"
    assert judged(generated(2), generated(4)).verdict == "diverged"


@pytest.mark.parametrize(
    ("kind", "value", "is_tf32"),
    [("Conv2d", 1.0003, True), ("Linear", 1.0003, False), ("Conv2d", 1.1, False)],
)
def test_tf32_explains_only_a_small_jump_in_a_layer_that_uses_it(kind, value, is_tf32):
    sides = trace(call("", tensor(value), kind=kind)), trace(call("", kind=kind))
    found = compare_traces(*sides, {"cudnn_tf32"}, set())
    assert (found.fault.layer.class_name, found.is_tf32) == (kind, is_tf32)
