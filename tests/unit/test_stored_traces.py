"""Reading a trace file: the tree of calls, and what the trace cannot show."""

import base64
import gzip
import json
from array import array

import pytest

from repromatrix.compare.judge import TraceJudge
from repromatrix.model import Divergence, Result
from repromatrix.store.traces import read_trace

START = {"process": 0}
SUMS = base64.b64encode(array("d", [1.0, 2.0]).tobytes()).decode()
TENSOR = {"tensor": 0, "dtype": "float32", "shape": [2], "layout": "d", "sums": SUMS}


def call(number, path="", caller=None, class_name="Net", outputs=("y",)):
    tensors = {"inputs": {}, "weights": {}, "outputs": dict.fromkeys(outputs, 0)}
    return {"call": number, "caller": caller, "path": path, "class": class_name, **tensors}


@pytest.fixture
def read(tmp_path):
    def write_and_read(*entries, size=None):
        lines = "\n".join(json.dumps(entry) for entry in (START, TENSOR, *entries))
        (tmp_path / "trace.gz").write_bytes(gzip.compress(lines.encode()))
        return read_trace(tmp_path / "trace.gz", size)

    return write_and_read


def test_calls_form_a_tree_and_are_numbered_by_module(read):
    trace = read(call(1, "layer", caller=0), call(2, "layer", caller=0), call(0))
    (root,) = trace.processes[0].roots
    assert [(c.path, c.number) for c in root.inside_out()] == [("layer", 0), ("layer", 1), ("", 0)]
    assert (root.children[0].callers(), trace.unseen) == ([root], set())


def test_gradients_that_arrive_in_parts_add_up(read):
    part = {"gradient": 0, "of": [0, "weight", "w"]}
    (root,) = read(call(0), part, part).processes[0].roots
    assert list(root.gradients["weight"]["w"].sums) == [2.0, 4.0]


def test_calls_whose_caller_never_returned_share_a_root(read):
    trace = read(call(1, "a", caller=0), call(3, "b.c", caller=2))
    (root,) = trace.processes[0].roots
    assert ([child.path for child in root.children], trace.unseen) == (["a", "b.c"], {"torn"})


@pytest.mark.parametrize(
    ("entries", "unseen"),
    [
        ([], {"no-calls"}),
        ([{"unseen": "no-torch"}], {"no-torch"}),
        ([call(1, "a", caller=0), {"unseen": "bound"}], {"bound"}),
        ([call(0, "encoder")], {"parts"}),
        ([call(0, outputs=())], {"no-result"}),
        ([call(0), call(1, "loss", class_name="MSELoss")], set()),
        ([{"call": 0}], {"damaged"}),
    ],
)
def test_what_was_not_seen_is_named(read, entries, unseen):
    assert read(*entries).unseen == unseen


def test_a_file_of_another_size_than_was_stored_is_damaged(read):
    assert read(call(0), size=1).unseen == {"damaged"}


def traced(folder, cell, **tensor):
    """Store the trace of one call, and return a result that names it."""
    lines = "\n".join(json.dumps(entry) for entry in (START, TENSOR | tensor, call(0)))
    size = (folder / cell).write_bytes(gzip.compress(lines.encode()))
    return Result(cell=cell, status="pass", traces=(cell,), trace_bytes=(size,))


def test_a_failed_cell_has_a_verdict_only_if_a_module_went_wrong(tmp_path):
    judge, reference = TraceJudge(tmp_path), traced(tmp_path, "reference")
    assert judge.judge_failure(traced(tmp_path, "same"), reference) is None
    found = judge.judge_failure(traced(tmp_path, "nan", nan=1), reference)
    assert (found.verdict, found.layer.kind, found.reference) == ("diverged", "nan", "reference")


def test_a_trace_that_was_cut_short_is_noted_and_compares_with_nothing(tmp_path):
    judge, cut = TraceJudge(tmp_path), traced(tmp_path, "cut")
    (tmp_path / "cut").write_bytes(b"")
    found = judge.judge(Divergence(verdict="identical"), cut, traced(tmp_path, "reference"), None)
    assert (found.verdict, list(judge.damaged)) == ("incomparable", ["cut"])
