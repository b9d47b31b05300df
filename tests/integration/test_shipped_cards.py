"""A first run of the repository's own matrix, on a host with one of the cards that people have."""

import re

import pytest

from repromatrix.environments.provider import open_matrix
from repromatrix.hardware import gpus
from repromatrix.hardware.inventory import Inventory
from repromatrix.matrix.selectors import resolved_facts
from repromatrix.model import Gpu, Observed
from repromatrix.predict.cells import will_load
from repromatrix.predict.rules import Hardware
from repromatrix.results.expectations import matching_entries
from repromatrix.run.gpu_wheels import read_gpu_wheels
from repromatrix.util.progress import Progress
from support.gpu_host import T4, GpuHost
from support.project import REPOSITORY

CARDS = ("T4", "P100 16GB", "L4", "RTX 3060 12GB", "RTX 4090", "RTX 5090", "A100", "H100")
HEADLINE = {"mqcnn_nan", "sockeye_oom", "cu110_kernel_mismatch", "bert_oom"}
DRIVER = "580.65.06"
# By torch and batch, in GiB: what the CPU cells count, and for 2.14.1 the peak on a simulated T4.
BERT_NEEDS = {
    ("1.10.2", "12"): 19.64,
    ("1.10.2", "6"): 10.64,
    ("2.5.1", "12"): 15.86,
    ("2.5.1", "6"): 8.54,
    ("2.14.1", "12"): 8.5,
    ("2.14.1", "6"): 5.3,
}


def host_with(card, driver=DRIVER):
    gpu = Gpu(uuid="", name=card, capability=gpus.capability_of(card), memory=size_of(card))
    return Inventory((gpu,), driver)


def size_of(card):
    return gpus.memory_sizes(card)[0]


@pytest.fixture(scope="module")
def plan_and_wheels():
    matrix, lock = open_matrix(REPOSITORY / "matrix.yaml")
    return matrix.plan, read_gpu_wheels(matrix, matrix.plan.cells, lock, Progress())


@pytest.mark.parametrize(
    ("card", "driver"),
    [
        *((card, DRIVER) for card in (*CARDS, "V100", "RTX 4060", "RTX 2080 Ti", "B200", "B300")),
        *((card, "550.54.14") for card in ("T4", "RTX 4060", "RTX 4080", "H100")),
    ],
)
def test_every_case_has_cells_whose_expectations_fit_the_card(plan_and_wheels, card, driver):
    plan, wheels = plan_and_wheels
    host, hardware = host_with(card, driver), Hardware(card, gpus.capability_of(card), driver)
    cases, passing = set(), set()
    for cell in plan.cells:
        case, build, axes = plan.cases[cell.case], wheels.get(cell.variant), plan.axes(cell)
        if not host.serve(plan.targets[cell.target], case.gpus)[0]:
            continue
        seen = Observed(packages=build.packages, gpu=card, gpu_memory=size_of(card), driver=driver)
        entry = matching_entries(case, resolved_facts(plan, cell, seen)).for_cell
        cause, loads = entry and entry.cause, will_load(build, axes["cuda"], hardware).outcome
        if loads != "compatible":
            assert cause == loads, axes
        elif cell.case == "bert_oom":
            needs = BERT_NEEDS[axes["torch"], axes["batch"]] + 0.5  # with a CUDA context
            assert cause == ("gpu-oom" if needs > size_of(card) >> 30 else None), axes
        elif cause == "kernel-mismatch":  # MXNet's fusion, which no wheel shows
            assert (axes["cuda"], hardware.capability > 80) == ("11.0", True), axes
        cases.add(cell.case)
        passing |= set() if cause else {cell.case}
    assert cases == plan.cases.keys() - {"dinov2_positions", "sockeye_oom_three_gpus"}
    assert "bert_oom" in passing or (card, driver) == ("RTX 4060", "550.54.14")
    assert "sockeye_oom" in passing or driver != DRIVER


def test_plan_on_the_free_t4(shipped, tmp_path_factory):
    shipped.env |= GpuHost(tmp_path_factory.mktemp("host") / "t4", [T4], DRIVER).env
    cells = shipped.json("plan", "--where", "gpu=any")["cells"]
    assert {cell["case"] for cell in cells if cell["runnable"]} >= HEADLINE


def simulate_first_run(shipped, card):
    """Simulate the cells that such a host would take, by naming its card in their targets."""
    text, taken = (REPOSITORY / "matrix.yaml").read_text(), []
    for name, target in open_matrix(REPOSITORY / "matrix.yaml")[0].plan.targets.items():
        if host_with(card).serve(target, 1)[0] and not gpus.names_a_card(target.gpu):
            text = re.sub(f"(?m)^  {name}: .*", f"  {name}: {{gpu: {card}, driver: 580}}", text)
            taken.append(name)
    shipped.matrix(text)
    return shipped.run("--simulate", "-j1", "--where", f"target={','.join(taken)}")


@pytest.mark.slow
def test_a_first_run_is_green_on_each_card_in_simulation(shipped):
    for card in CARDS:  # in one test, so that the builds are downloaded once
        check_simulations(simulate_first_run(shipped, card))


def check_simulations(cells):
    outcomes = {(cell["case"], cell["simulation"]["outcome"]) for cell in cells}
    assert {case for case, _ in outcomes} >= HEADLINE
    assert outcomes >= {("bert_oom", "runs"), ("sockeye_oom", "runs")}
    # These two act on computed values.
    uncovered = {case for case, outcome in outcomes if outcome == "not-covered"}
    assert uncovered <= {"sockeye_sacrebleu", "debugger_no_data"}
