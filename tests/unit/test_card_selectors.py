"""Choosing cells by their card's architecture and size."""

import json

import pytest
import yaml

from repromatrix.errors import UsageError
from repromatrix.hardware import gpus
from repromatrix.matrix.where import select
from repromatrix.model import Observed
from repromatrix.report.page.document import Interned
from repromatrix.report.page.hardware import HardwareAnswers
from repromatrix.results.table import load_table
from support.matrices import load
from support.stored_runs import StoredRun, fails, simulated

STACK = "stacks: {s: {interpreter: python3}}\n"
CARDS = ("T4", "P100", "V100", "RTX 3060", "L4", "A100", "H100", "B200", "B300", "RTX 5090", "any")
TARGETS = f"targets: {json.dumps({'cpu': {}} | {gpus.slug(c): {'gpu': c} for c in CARDS})}\n"
OOM, NO_KERNEL = fails("out of memory", "gpu-oom"), fails("no kernel image", "kernel-mismatch")


def matrix(case="", targets=TARGETS):
    return f"{STACK}{targets}cases: {{c: {{run: c.py, {case}}}}}\n"


def expecting(when, more=""):
    return matrix(f"expect: [{{when: {when}, cause: gpu-oom}}], {more}")


def on_card(mib):
    return {"observed": Observed(gpu="Some Card", capability=89, gpu_memory=mib << 20)}


@pytest.mark.parametrize(
    ("where", "targets"),
    [
        ("gpu>=sm_100", "b200 b300 rtx-5090"),
        ("gpu>=8.0,<sm_90", "rtx-3060 l4 a100"),
        ("gpu<sm_75", "p100 v100"),
        ("gpu_memory<20GiB", "t4 p100 rtx-3060"),  # a V100 may have 32
        ("gpu_memory>20GiB,<90GiB", "l4 a100 rtx-5090"),
        ("gpu_memory=16GiB", "t4"),
    ],
)
def test_a_target_has_the_architecture_and_sizes_of_its_model(tmp_path, where, targets):
    assert [cell.target for cell in select(load(tmp_path, matrix()), [where])] == targets.split()


def test_a_range_takes_a_card_that_no_table_has():
    assert gpus.matches(">=sm_100", "NVIDIA Next", capability=130)
    assert not gpus.matches("<=sm_75", "NVIDIA Next", capability=130)
    assert not gpus.matches("!=sm_75", "NVIDIA Next")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (expecting('{gpu: ">=A100"}'), "not a range of architectures"),
        (expecting('{gpu_memory: "<20"}'), "Write it as 512MiB"),
        (expecting('{gpu_memry: "<20GiB"}'), "gpu_memory"),
        (matrix(targets='targets: {t: {gpu: "<=75"}}\n'), "not a range of architectures"),
        (matrix().replace("python3", "python3, exclude: [{gpu_memory: 1GiB}]"), "a case's"),
    ],
)
def test_mistakes(tmp_path, text, complaint):
    with pytest.raises(UsageError, match=complaint):
        load(tmp_path, text)


def test_a_param_of_that_name_keeps_its_meaning(tmp_path):
    text = matrix("params: {gpu_memory: [1, 2]}, exclude: [{gpu_memory: 1}]")
    assert {c.params["gpu_memory"].text for c in load(tmp_path, text).plan.cells} == {"2"}


def test_a_reference_on_the_cpu_serves_cards_of_every_size(tmp_path):
    cells = load(tmp_path, matrix("reference: {target: cpu}")).plan.cells
    assert {cell.reference for cell in cells} == {cells[0].id}


@pytest.mark.parametrize(
    ("result", "more", "is_unexpected"),
    [
        (OOM | on_card(12288), "", False),
        (OOM | on_card(23034), "", True),
        (on_card(12288), "", True),
        (OOM | on_card(23034), "gpu_memory: 8GiB", False),
        (OOM | {"observed": Observed(gpu="Tesla T4")}, "", False),  # stored by an older release
        (simulated(OOM | on_card(12288)), "", False),
        (simulated(OOM | on_card(23034)), "", True),
    ],
)
def test_when_sees_the_size_of_the_card_that_ran(tmp_path, result, more, is_unexpected):
    text = expecting('{gpu_memory: "<20GiB"}', more)
    run = StoredRun(tmp_path, text, lambda keys: {"any": result}.get(keys["target"]))
    (row,) = load_table(run.store, ["run0"]).rows
    assert row.is_unexpected == is_unexpected


def test_accept_narrows_an_entry_and_keeps_its_size(tmp_path):
    results = {"t4": OOM, "rtx-3060": OOM, "p100": {}, "l4": {}}
    run = StoredRun(
        tmp_path, expecting('{gpu_memory: "<20GiB"}'), lambda k: results.get(k["target"])
    )
    run.report(status=1)
    run.accept()
    run.report()
    (entry,) = yaml.safe_load(run.text)["cases"]["c"]["expect"]
    assert entry["when"]["gpu_memory"] == "<20GiB"
    assert {"v100", "any"} <= set(entry["when"]["target"])  # they may yet turn out to be small


@pytest.mark.parametrize(
    ("failure", "failing", "words"),
    [
        (NO_KERNEL, "h100 b200 b300 rtx-5090", "the GPU is sm_90 or newer"),
        (OOM, "t4 p100 v100 rtx-3060", "the GPU's memory is 16.00 GiB or less"),
    ],
)
def test_a_summary_gives_a_range_where_names_would_be_many(tmp_path, failure, failing, words):
    def result_of(keys):
        card = next((card for card in CARDS[:-1] if gpus.slug(card) == keys["target"]), None)
        if card:
            size = 16 << 30 if card in ("P100", "V100") else gpus.memory_sizes(card)[0]
            fields = failure if keys["target"] in failing.split() else {}
            return fields | {"observed": Observed(gpu=card, gpu_memory=size)}
        return None

    report = StoredRun(tmp_path, matrix(), result_of).report("--format", "json", status=1)
    assert words in json.loads(report)["summaries"][0]["text"]


def test_the_page_knows_which_cards_an_entry_is_about(tmp_path):
    run = StoredRun(tmp_path, expecting('{gpu: ">=sm_70", gpu_memory: "<20GiB"}'), lambda keys: {})
    data = HardwareAnswers(load_table(run.store, ["run0"]), Interned()).data()
    ((_, [(cards, _)]),) = data["entries"]
    assert [card for card in CARDS if card in cards] == ["T4", "V100", "RTX 3060"]
