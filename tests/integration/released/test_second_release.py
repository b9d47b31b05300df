"""The matrix, lock and results that commit da6d29e wrote open whole, with the same cell ids."""

import json

import pytest


@pytest.fixture
def stored(user):
    user.copy("da6d29e")
    return user


def test_cell_ids_are_the_same(stored, offline, released):
    released.is_within(stored.json("plan"), released.json("da6d29e/plan.json"))


def test_the_lock_needs_no_index_and_keeps_every_entry(stored, offline, x86_64, released):
    then = json.loads(stored.read("matrix.lock"))
    stored.cli("lock")
    now = json.loads(stored.read("matrix.lock"))
    assert now["environments"].keys() == then["environments"].keys()
    released.is_within(now, then, free={"format", "title"})


@pytest.mark.parametrize("run", ["first", "second"])
def test_results_mean_what_they_meant(stored, released, run):
    now = stored.json("report", "--run", run, status=1)
    released.is_within(now, released.json(f"da6d29e/report-{run}.json"), free={"summary"})


def test_results_open_without_their_matrix(user, released):
    user.copy("da6d29e/results", "elsewhere")
    now = user.json("report", "--results", "elsewhere", status=1)
    released.is_within(now, released.json("da6d29e/report-second.json"), free={"summary"})


@pytest.mark.parametrize("format", ["terminal", "markdown", "csv", "junit"])
def test_every_format_names_the_unexpected_cells(stored, released, format):
    text = stored.cli("report", "--format", format, status=1)
    cells = released.json("da6d29e/report-second.json")["cells"]
    unexpected = [cell["id"] for cell in cells if cell["expected"] is False]
    assert len(unexpected) == 3
    assert [cell for cell in unexpected if cell not in text] == []


def test_a_new_run_has_the_old_ones_as_its_history(stored, x86_64):
    stored.env["MOOD"] = "calm"
    cells = stored.json("run", "--where", "case=moody", "--backend", "local")["cells"]
    changes = [cell["change"] and cell["change"]["kind"] for cell in cells]
    assert changes == [None, "fixed"]
