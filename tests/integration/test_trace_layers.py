"""Which module a trace blames, for small programs with one change each, in real torch."""

import pytest

from repromatrix.compare.judge import uses_tf32
from repromatrix.compare.trace.blame import compare_traces, with_trace
from repromatrix.compare.trace.errors import first_nan
from repromatrix.model import Observed
from repromatrix.run.cell_output import keep_trace
from repromatrix.run.redaction import Redactor
from repromatrix.store.traces import read_trace
from support.caches import throwaway_cache
from support.project import REPOSITORY, Project

STACKS = {
    "2.5": "{python: 3.10, cuda: none, conda: {pytorch: 2.5.1, nomkl: any}}",
    "1.10": "{python: 3.8, cuda: none, conda: {pytorch: 1.10.2}}",
    "newest": "{python: 3.12, cuda: none, conda: {pytorch: any}}",
}


@pytest.fixture(
    scope="module",
    params=["2.5", *(pytest.param(v, marks=pytest.mark.slow) for v in ("1.10", "newest"))],
)
def traces(request, tmp_path_factory):
    """Call it with a program's name, for the traces of its changed run and of its reference."""
    project, output = Project(tmp_path_factory.mktemp("project")), tmp_path_factory.mktemp("traces")
    project.write("programs.py", (REPOSITORY / "tests/support/traced_programs.py").read_text())
    project.matrix(
        f"stacks: {{torch: {STACKS[request.param]}}}\n",
        f"cases: {{c: {{run: [programs.py, {output}], mounts: ['{output}:rw'], trace: true}}}}",
    )
    if request.param == "2.5":
        project.with_common_cache().run()
    else:
        with throwaway_cache(tmp_path_factory.mktemp("cache")):
            project.run()

    def read(name):
        if name.startswith("compiled") and request.param == "1.10":
            pytest.skip("torch 1.10 has no torch.compile")
        sides = (output / name / side for side in "10")
        return [read_trace(keep_trace(side, Redactor(()))) for side in sides]

    return read


def judged(ours, theirs, tolerance=None):
    return with_trace(None, compare_traces(ours, theirs, set(), set()), tolerance)


@pytest.mark.parametrize(
    ("program", "module", "kind", "call"),
    [
        ("activation", "second.act", "output", 0),
        ("own_code", "second", "output", 0),
        ("weights", "second.down", "weights", 0),
        ("weights_loaded_later", "second.down", "weights", 1),
        ("running_statistics", "second.norm", "weights", 1),
        ("optimizer", "first.up", "weights", 1),
        ("small_steps", "first.up", "weights", 1),
        ("beside_a_mask", "scores", "output", 0),
        ("returns_a_number", "score", "output", 0),
        ("second_result", "", "output", 0),
        ("preprocessing", "", "input", 0),
        ("dropout", "second.act", "random", 0),
        ("nan", "second.act", "nan", 0),
        ("nan_gradient", "second.act", "nan", 0),
        ("gradient", "second.act", "gradient", 0),
        ("frozen", "head", "gradient", 0),
        ("later_call", "second.act", "output", 2),
        ("in_place", "second.act", "output", 0),
        ("inference_mode", "second.act", "output", 0),
        ("shared", "second.act", "output", 0),
        ("called_by_forward", "second.act", "output", 0),
        ("called_in_parts", "second.act", "output", 0),
        ("renamed", "body.b.act", "output", 0),
        ("shape", "pool", "output", 0),
        ("autocast", "second.act", "output", 0),
        ("compiled_part", "second", "output", 0),
        ("caught_exception", "second.act", "output", 0),
    ],
)
def test_the_module_at_fault_is_named(traces, program, module, kind, call):
    found = judged(*traces(program))
    assert found.verdict == "diverged", found.detail
    assert (found.layer.module, found.layer.kind, found.layer.call) == (module, kind, call)


@pytest.mark.parametrize(
    "program",
    [
        "renamed_only",
        "fused",
        "checkpointed",
        "autocast_on_one_side",
        "adam_on_rounding_noise",
        "last_scores_only",
        "inner_layout",
        "many_nodes",
        "in_place_on_one_side",
    ],
)
def test_a_harmless_change_raises_no_alarm(traces, program):
    found = judged(*traces(program))
    assert found.verdict in ("identical", "within"), found.detail


@pytest.mark.parametrize(
    ("program", "reason"),
    [
        ("another_model", "cannot be aligned"),
        ("one_more_call", "this cell calls Sequential 3 times, and the reference 2 times"),
        ("one_more_last_step", "this cell calls Softmax 1 time"),
        ("one_more_result", "the result '1' of"),
        ("thread", "other threads"),
        ("killed", "ends in the middle of a call"),
        ("no_module", "called no torch module"),
        ("long_run", "stops at the bound"),
        ("late_nan", "stops at the bound"),
    ],
)
def test_what_cannot_be_compared_is_neither_agreement_nor_a_guess(traces, program, reason):
    found = judged(*traces(program))
    assert found.verdict in ("diverged", "incomparable")
    assert found.layer is None
    assert reason in found.detail


def test_the_size_is_the_relative_error_of_the_output(traces):
    assert judged(*traces("activation")).layer.rel_l2 == pytest.approx(1e-4, rel=0.05)


def test_a_tolerance_accepts_a_small_jump(traces):
    assert judged(*traces("activation"), tolerance=1e-2).verdict == "within"
    assert judged(*traces("activation"), tolerance=1e-6).verdict == "diverged"


@pytest.mark.parametrize("tolerance", [None, 0.5])
@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("one_id", "decode (Apply, call 0): its output is off by 1"),
        ("large_id", "must match exactly"),
        ("id_after_a_small_jump", "(Apply, call 0)"),
        ("returns_text", "must match exactly"),
        ("returns_a_list_of_ids", "must match exactly"),
        ("given_another_id", "its input 'x'"),
        ("transposed_shape", "[32, 16] against the reference's [16, 32]"),
        ("one_more_axis", "another shape"),
        ("first_batch_cut", "another shape"),
        ("frozen", "has a gradient only in the reference"),
    ],
)
def test_ids_and_shapes_are_within_no_tolerance(traces, program, said, tolerance):
    found = judged(*traces(program), tolerance=tolerance)
    assert found.verdict == "diverged"
    assert said in found.detail


def test_the_first_nan_needs_no_reference(traces):
    changed, reference = traces("nan")
    assert first_nan(changed) == "a NaN first appears in second.act (Apply, call 0)"
    assert first_nan(reference) is None
    assert "the gradient of the input of second.act" in first_nan(traces("nan_gradient")[0])


@pytest.mark.parametrize(
    ("program", "unseen"),
    [
        ("thread", {"threads"}),
        ("called_by_forward", {"parts"}),
        ("returns_nothing", {"no-result"}),
        ("optimizer", set()),
    ],
)
def test_what_was_not_seen_is_said(traces, program, unseen):
    assert traces(program)[0].unseen == unseen


def test_a_long_run_has_a_bounded_trace(traces):
    fifty_steps, ten_steps = (trace.processes[0].events for trace in traces("long_run"))
    assert len(fifty_steps) == len(ten_steps)


def test_tf32_is_named_only_where_it_explains_the_jump(traces):
    cpu = Observed(settings={"cudnn_tf32": True})
    gpu = cpu.model_copy(update={"gpu": "A100", "capability": 80})
    switches = uses_tf32(gpu), uses_tf32(cpu)
    healthy = compare_traces(*traces("tf32"), *switches)
    assert (healthy.fault.layer.module, healthy.is_tf32) == ("conv", True)
    broken = compare_traces(*traces("tf32_and_a_fault"), *switches)
    assert (broken.fault.layer.module, broken.is_tf32) == ("act", False)
