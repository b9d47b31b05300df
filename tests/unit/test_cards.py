"""A result belongs to the card and driver that it ran on."""

import json

import pytest
import yaml

from repromatrix.model import Observed
from support.stored_runs import StoredRun, fails

MATRIX = "stacks: {s: {}}\ntargets: {here: {gpu: any}}\ncases:\n  c:\n    run: c.py\n"
K80, T4, NEWER_T4 = ("Tesla K80", "470.57.02"), ("Tesla T4", "550.54.15"), ("Tesla T4", "580.1")
PASS, FAIL = {}, fails("RuntimeError: no kernel image is available", "kernel-mismatch")


def run_on(folder, card, outcome, matrix=MATRIX, **options):
    seen = Observed(gpu=card[0], driver=card[1])
    return StoredRun(folder, matrix, lambda _: outcome | {"observed": seen}, **options)


def cells(run, *arguments, status):
    return json.loads(run.report("--json", *arguments, status=status))["cells"]


@pytest.mark.parametrize("ids", [("night", "night"), ("first", "second")])
@pytest.mark.parametrize("other", [K80, NEWER_T4])
def test_two_hosts_stand_side_by_side_in_every_format(tmp_path, ids, other):
    run_on(tmp_path, other, FAIL, run=ids[0])
    run = run_on(tmp_path, T4, PASS, run=ids[1])
    both = [f"--run={name}" for name in dict.fromkeys(ids)]
    failed, passed = cells(run, *both, "--require=here", status=1)
    assert (failed["status"], failed["observed"]["driver"]) == ("fail", other[1])
    assert (passed["status"], passed["observed"]["driver"]) == ("pass", T4[1])
    assert failed["id"].startswith(f"{passed['id']}@")
    assert (failed["target"], failed["reproduce"]) == ("here", passed["reproduce"])
    for format in ("terminal", "markdown", "junit", "html"):
        text = run.report(*both, "--format", format, status=1)
        assert all(f"here ({name}, {driver})" in text for name, driver in (other, T4))
    assert run.report(*both, "--format=csv", status=1).count(",here,") == 2


def test_the_same_card_replaces_its_own_result(tmp_path):
    for card, outcome in [(K80, FAIL), (T4, PASS), (K80, PASS)]:
        run = run_on(tmp_path, card, outcome, run="night")
    assert [cell["status"] for cell in cells(run, status=0)] == ["pass", "pass"]


def test_a_pass_does_not_hide_that_another_card_was_cut_short(tmp_path):
    first = run_on(tmp_path, K80, PASS, run="night")
    (shard,), (stored,) = first.store.shards("night"), tmp_path.glob("results/runs/*/cells/*")
    stored.unlink()
    first.store.add_shard("night", shard.model_copy(update={"cards": {shard.selected[0]: K80}}))
    run = run_on(tmp_path, T4, PASS, run="night")
    assert [cell["status"] for cell in cells(run, status=3)] == ["not-run", "pass"]


@pytest.mark.parametrize("other", [K80, NEWER_T4])
def test_each_card_and_driver_has_its_own_history(tmp_path, other):
    run_on(tmp_path, other, FAIL)
    assert cells(run_on(tmp_path, T4, PASS), status=0)[0]["change"] is None
    assert cells(run_on(tmp_path, other, PASS), status=0)[0]["change"]["kind"] == "fixed"


def test_a_target_that_names_its_card_and_drivers_shows_what_an_update_broke(tmp_path):
    matrix = MATRIX.replace("gpu: any", "gpu: T4, driver: '>=550'")
    run_on(tmp_path, T4, PASS, matrix)
    (cell,) = cells(run_on(tmp_path, NEWER_T4, FAIL, matrix), status=1)
    assert cell["change"]["changed"] == ["driver 550.54.15 → 580.1"]


def expected_when(run):
    return [entry["when"] for entry in yaml.safe_load(run.text)["cases"]["c"]["expect"]]


@pytest.mark.parametrize("with_t4", [False, True])
def test_accept_names_the_card_and_driver(tmp_path, with_t4):
    run = run_on(tmp_path, K80, FAIL, run="night")
    if with_t4:
        run_on(tmp_path, T4, PASS, run="night")
    run.accept()
    assert expected_when(run) == [{"gpu": "K80", "driver": 470}]
    run.report()
    assert "Nothing to accept" in run_on(tmp_path, T4, PASS, run.text).accept()


def test_accept_keeps_an_entry_for_the_cards_that_did_not_run(tmp_path):
    matrix = MATRIX + "    expect:\n      - {when: {gpu: [K80, T4]}, cause: kernel-mismatch}\n"
    run = run_on(tmp_path, T4, PASS, matrix)
    run.accept()
    assert expected_when(run) == [{"gpu": "K80"}]
