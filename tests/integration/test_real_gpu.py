"""The GPU path on real hardware. It needs no index and no engine: `pytest -m gpu`."""

import importlib.util
import os

import pytest

from repromatrix.hardware.inventory import inventory
from support.gpu_host import ALLOCATE
from support.project import HERE, outcome

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not inventory().gpus, reason="needs a real NVIDIA GPU"),
]
TARGETS = "targets: {cpu: {}, gpu: {gpu: any}}\n"


@pytest.fixture(autouse=True)
def _real_gpus(project):
    project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    project.scripts(allocate=ALLOCATE, idle="")


def test_use_and_peak_memory_are_seen(project):
    project.matrix(HERE, TARGETS, "cases: {c: {run: allocate.py, params: {seconds: 2}}}")
    _, cell = project.run()
    assert cell["observed"]["gpu"] in inventory().models()
    assert cell["observed"]["gpu_used"] is True
    assert cell["metrics"]["variable"].isdigit()
    assert cell["metrics"]["visible"] in [gpu.uuid for gpu in inventory().gpus]
    assert 1 << 30 <= cell["metrics"]["peak_gpu_bytes"] < 3 << 30


def test_a_cell_that_never_uses_its_gpu_fails(project):
    project.matrix(HERE, TARGETS, "cases: {c: {run: idle.py}}")
    assert [outcome(cell) for cell in project.run(status=1)] == ["pass", "fail no-gpu"]


def test_a_context_alone_is_no_use_of_the_gpu(project):
    project.write("context.py", ALLOCATE.replace("if cuda.cuMemAlloc", "if 0 and cuda.cuMemAlloc"))
    project.matrix(HERE, TARGETS, "cases: {c: {run: context.py}}")
    assert [outcome(cell) for cell in project.run(status=1)] == ["pass", "fail no-gpu"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch in this Python")
def test_asking_torch_about_the_gpu_is_no_use_of_it(project):
    project.scripts(asks="import torch; torch.cuda.mem_get_info(); torch.ones(4).sum()")
    project.matrix(HERE, TARGETS, "cases: {c: {run: asks.py, targets: gpu}}")
    assert outcome(project.run(status=1)[0]) == "fail no-gpu"


def test_gpu_memory_holds_the_surplus_back(project):
    case = "{run: allocate.py, targets: gpu, gpu_memory: 2GiB, params: {mib: [256, 2560]}}"
    project.matrix(HERE, TARGETS, f"cases: {{c: {case}}}")
    assert [outcome(cell) for cell in project.run(status=1)] == ["pass", "fail gpu-oom"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch in this Python")
def test_torch_on_the_gpu_is_compared_with_the_cpu(project):
    project.scripts(
        product="""
            import torch
            from repromatrix import probe

            assert torch.cuda.is_available() == (probe.device == "cuda")
            matrix = torch.linspace(0, 1, 4096).reshape(64, 64).to(probe.device)
            probe.record("product", matrix @ matrix)
        """
    )
    project.matrix(HERE, TARGETS, "cases: {c: {run: product.py, tolerance: 1e-3}}")
    _, cell = project.run()
    assert cell["divergence"]["verdict"] in ("identical", "within")
    assert cell["observed"]["cuda"]


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch in this Python")
def test_a_traced_convolution_differs_from_the_cpu_by_tf32_alone(project):
    project.scripts(
        convolve="""
            import torch
            from repromatrix import probe

            torch.manual_seed(0)
            torch.backends.cudnn.allow_tf32 = probe.param("tf32")
            model = torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.Tanh())
            model.to(probe.device)(torch.randn(8, 64, 32, 32).to(probe.device)).sum().backward()
        """
    )
    case = "{run: convolve.py, trace: true, params: {tf32: [true, false]}}"
    project.matrix(HERE, TARGETS, f"cases: {{c: {case}}}")
    for cell in (cell for cell in project.run(status=None) if cell["target"] == "gpu"):
        found = cell["divergence"]
        if cell["axes"]["tf32"] == "true" and cell["observed"]["capability"] >= 80:
            assert found["layer"]["module"] == "0"
            assert found["detail"].startswith("this is TF32's rounding")
        else:
            assert found["verdict"] in ("identical", "within")
