"""A cell's prediction: whether it fits in memory, and whether a result agrees."""

import pytest

from repromatrix.model import GpuCode, Observed, Result, VariantWheels, Wheel
from repromatrix.predict.cells import Predictor
from support.matrices import load

MATRIX = """
    version: 1
    stacks:
      counted: {cuda: none, packages: {torch: 2.5.1}}
      predicted: {cuda: 12.4, packages: {torch: 2.5, setuptools: any}}
    targets: {cpu: {}, t4: {gpu: T4}}
    cases: {c: {run: c.py}}
"""
ON_T4, ON_A100 = (GpuCode(sass=(arch,)) for arch in ("75", "80"))


def predict(folder, code, *, gib=None, counted_with="2.5.1+cpu", status="not-run", **fields):
    """Predict the cell on the T4, after the one on the CPU has counted its memory."""
    plan = load(folder, MATRIX).plan
    cells = {cell.target: cell for cell in plan.cells}
    wheel = Wheel(file="", name="torch", version="2.5.1", declared=code)
    build = VariantWheels(packages={"torch": "2.5.1", "setuptools": "80"}, wheels=(wheel,))
    counted = Result(
        cell=cells["cpu"].id,
        status="pass",
        metrics={"gpu_bytes_needed": gib << 30} if gib else {},
        observed=Observed(packages={"torch": counted_with}),
    )
    predictor = Predictor(plan, {cells["t4"].variant: build}, {counted.cell: counted}, [])
    assert predictor.predict(cells["cpu"], counted) is None
    return predictor.predict(cells["t4"], Result(cell=cells["t4"].id, status=status, **fields))


@pytest.mark.parametrize(
    ("code", "gib", "counted_with", "outcome"),
    [
        (ON_T4, 20, "2.5.1+cpu", "gpu-oom"),
        (ON_T4, 10, "2.5.1+cpu", "compatible"),
        (ON_T4, 20, "2.4.0", "compatible"),
        (ON_A100, 20, "2.5.1+cpu", "kernel-mismatch"),
    ],
)
def test_a_count_holds_for_another_build_of_its_release(tmp_path, code, gib, counted_with, outcome):
    assert predict(tmp_path, code, gib=gib, counted_with=counted_with).outcome == outcome


@pytest.mark.parametrize(
    ("code", "gib", "status", "cause", "agrees"),
    [
        (ON_T4, None, "not-run", None, None),
        (ON_T4, None, "pass", None, True),
        (ON_A100, None, "pass", None, False),
        (ON_A100, None, "fail", "kernel-mismatch", True),
        (ON_A100, None, "fail", "unknown", None),
        (ON_T4, None, "fail", "gpu-oom", None),
        (ON_T4, 10, "fail", "gpu-oom", False),
        (ON_T4, 20, "fail", "gpu-oom", True),
    ],
)
def test_a_result_agrees_only_on_what_was_predicted(tmp_path, code, gib, status, cause, agrees):
    assert predict(tmp_path, code, gib=gib, status=status, cause=cause).agrees is agrees


@pytest.mark.parametrize(("used", "agrees"), [(None, None), (False, True), (True, False)])
def test_a_cpu_build_should_leave_the_gpu_unused(tmp_path, used, agrees):
    found = predict(tmp_path, None, status="pass", observed=Observed(gpu_used=used))
    assert (found.outcome, found.agrees) == ("cpu-only", agrees)
