"""Which result counts for a cell, where several commands and hosts have stored some."""

import pytest

from repromatrix.model import Case, Cell, Plan, Result, Shard, Simulation, Target, Variant
from repromatrix.results.merge import merge, runs_differently, what_changed
from repromatrix.store.runs import FORMAT, StoredRun

CASE = Case(name="c", command=("python", "c.py"), seed=0, outputs=None)
SIMULATION = Simulation(outcome="runs", evidence="", hardware="T4")
NO_GPU = {"a": "no GPU"}


def edited(**changes):
    return CASE.model_copy(update=changes)


def shard(started, selected="ab", cells="ab", case=CASE, **fields):
    """Each letter is a cell."""
    plan = Plan(
        cases={"c": case},
        variants={"v": Variant(stack="s")},
        targets={"t": Target(name="t")},
        cells=[Cell(id=cell, case="c", variant="v", target="t") for cell in cells],
    )
    return Shard(format=FORMAT, started=started, plan=plan, selected=tuple(selected), **fields)


def result(cell, started, status="pass", **fields):
    return Result(cell=cell, status=status, shard=started, **{"finished": started} | fields)


def simulation(started):
    return result("a", started, "not-run", simulation=SIMULATION)


def statuses(merged):
    return {cell: found.status for cell, found in merged.results.items()}


def test_hosts_each_supply_their_own_cells():
    shards = [shard("1", not_run={"b": "no GPU"}), shard("2", not_run=NO_GPU)]
    merged = merge([StoredRun(shards, [result("a", "1"), result("b", "2", "fail")])])
    assert (statuses(merged), merged.unfinished) == ({"a": "pass", "b": "fail"}, set())


def test_a_cell_that_no_host_can_run_is_not_unfinished_and_one_not_selected_has_no_result():
    merged = merge([StoredRun([shard("1", "a", not_run=NO_GPU)])])
    assert (statuses(merged), merged.unfinished) == ({"a": "not-run"}, set())
    assert merged.results["a"].evidence == "no GPU"


@pytest.mark.parametrize(("damaged", "word"), [([], "ended"), (["x.json"], "damaged")])
def test_an_earlier_result_does_not_stand_in_for_a_command_that_was_cut_short(damaged, word):
    results = [result("a", "1"), result("b", "1")]
    merged = merge([StoredRun([shard("1"), shard("2", "a")], results, damaged=damaged)])
    assert (statuses(merged), merged.unfinished) == ({"a": "not-run", "b": "pass"}, {"a"})
    assert word in merged.results["a"].evidence


def test_the_newer_file_of_one_command_counts():
    results = [result("a", "1", "fail", finished="3"), result("a", "1", finished="2")]
    assert statuses(merge([StoredRun([shard("1", "a")], results)])) == {"a": "fail"}


def test_the_calling_command_outranks_a_host_whose_clock_is_ahead():
    run = StoredRun(
        [shard("1", "a"), shard("9", "a")], [result("a", "1", "fail"), result("a", "9")]
    )
    assert statuses(merge([run])) == {"a": "pass"}
    assert statuses(merge([run], own=["1"])) == {"a": "fail"}


def test_of_several_runs_the_newest_result_counts_and_fills_a_gap():
    old = StoredRun([shard("1")], [result("a", "1"), result("b", "1")])
    new = StoredRun([shard("2")], [result("a", "2", "fail")])
    for runs in ([old, new], [new, old]):
        merged = merge(runs)
        assert (statuses(merged), merged.unfinished) == ({"a": "fail", "b": "pass"}, set())


def test_a_result_whose_plan_is_torn_still_counts():
    merged = merge([StoredRun([shard("2", "b")], [result("a", "1"), result("b", "2")])])
    assert statuses(merged) == {"a": "pass", "b": "pass"}


@pytest.mark.parametrize(("dropped", "cells"), [((), "abc"), (("a",), "bc")])
def test_a_cell_leaves_the_plan_only_when_a_command_drops_it(dropped, cells):
    shards = [shard("1"), shard("2", "c", "bc", dropped=dropped)]
    merged = merge([StoredRun(shards, [result("a", "1"), result("b", "1"), result("c", "2")])])
    assert [cell.id for cell in merged.plan.cells] == sorted(merged.results) == list(cells)


def test_a_result_from_before_an_edit_must_run_again():
    shards = [shard("1", "a", files={"c.py": "old"}), shard("2", "b", files={"c.py": "new"})]
    merged = merge([StoredRun(shards, [result("a", "1"), result("b", "2")])])
    assert (statuses(merged), merged.unfinished) == ({"a": "not-run", "b": "pass"}, {"a"})
    assert "c.py" in merged.results["a"].evidence


@pytest.mark.parametrize(("real", "simulated"), ["12", "21"])
def test_a_simulation_never_replaces_a_measurement(real, simulated):
    shards = [shard(real, "a"), shard(simulated, "a", not_run=NO_GPU, simulated=("a",))]
    merged = merge([StoredRun(shards, [result("a", real, "fail"), simulation(simulated)])])
    assert (statuses(merged), merged.simulated) == ({"a": "fail"}, set())


@pytest.mark.parametrize(
    ("blind", "simulated", "not_run", "status"),
    [("1", "2", NO_GPU, "not-run"), ("2", "1", NO_GPU, "error"), ("1", "2", {}, "error")],
)
def test_only_a_failure_to_look_for_the_card_gives_way_to_a_later_simulation(
    blind, simulated, not_run, status
):
    simulating = shard(simulated, "a", not_run=NO_GPU, simulated=("a",))
    results = [result("a", blind, "error"), simulation(simulated)]
    merged = merge([StoredRun([shard(blind, "a", not_run=not_run), simulating], results)])
    assert statuses(merged) == {"a": status}


def test_a_simulation_that_was_cut_short_is_unfinished_until_a_later_command_forgoes_it():
    shards = [shard("1", "a", not_run=NO_GPU, simulated=("a",))]
    assert merge([StoredRun(shards)]).unfinished == {"a"}
    assert merge([StoredRun([*shards, shard("2", "a", not_run=NO_GPU)])]).unfinished == set()


@pytest.mark.parametrize(
    ("changes", "differs"),
    [
        ({"command": ("python", "d.py")}, True),
        ({"seed": None}, True),
        ({"outputs": ()}, True),
        ({"threads": 2}, True),
        ({"timeout": 1, "memory": 1, "trace": True}, False),
        ({"tolerance": 1.0, "ignore": ("x",), "title": "t", "names_reference": True}, False),
    ],
)
def test_which_edits_of_a_case_change_its_results(changes, differs):
    assert runs_differently(CASE, edited(**changes)) is differs


@pytest.mark.parametrize(
    ("changes", "differs"), [({}, False), ({"outputs": ()}, False), ({"outputs": ("a",)}, True)]
)
def test_a_default_that_an_older_release_lacked_is_no_edit(changes, differs):
    assert runs_differently(Case(name="c", command=CASE.command), edited(**changes)) is differs


@pytest.mark.parametrize(
    ("name", "before", "after", "fields", "matters"),
    [
        ("c.py", "1", "2", {}, True),
        ("c.py", "1", None, {}, False),
        ("helper.py", "1", "2", {}, True),
        ("helper.py", None, "2", {}, False),
        ("helper.py", None, "2", {"named_files": {"c": ("helper.py",)}}, True),
        ("other.py", "1", "2", {"unshared_scripts": ("other.py",)}, False),
        ("notes.md", "1", "2", {}, False),
        ("tests/test_new.py", None, "2", {}, True),
        (".old/test_new.py", None, "2", {}, False),
    ],
)
def test_which_files_could_move_a_suite(name, before, after, fields, matters):
    def with_file(started, digest):
        files = {"same": "0", name: digest} if digest else {"same": "0"}
        return shard(started, case=edited(is_pytest=True), files=files, **fields)

    found = what_changed(with_file("1", before), with_file("2", after), "c")
    assert found == (name if matters else None)
