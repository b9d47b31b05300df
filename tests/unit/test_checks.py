"""A row's checks, and that a new kind of check needs no code but its own class."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from repromatrix.model import Divergence, Expectation, Layer, Result, Shard
from repromatrix.results import checks
from repromatrix.results.expectations import Entries, judge
from repromatrix.results.history import with_history
from repromatrix.results.table import load_table
from repromatrix.store.runs import FORMAT, Store, now
from repromatrix.tools.accept.entries import ListPlanner, needs_of
from support.matrices import load

LAYER = Layer(module="head", call=0, rel_l2=0.5, kind="output", **{"class": "Linear"})
MOVED = Divergence(verdict="diverged", past_tolerance={"loss": 0.25}, detail="'loss' is off")
DIVERGED, NAN = Expectation(cause="diverged"), Expectation(cause="nan")
SLOWER = Expectation(cause="slower", up_to=(("time", 3.0),))


class TimeCheck(checks.Check):
    name, cause, change = "time", "slower", "newly-diverged"

    def make(self):
        if self.result.seconds:
            self.passed = self.result.seconds < 2
            self.extents = {} if self.passed else {"time": self.result.seconds}


@pytest.fixture
def with_time(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "CHECKS", [*checks.CHECKS, TimeCheck])
    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("fields", "divergence", "problems"),
    [
        ({}, None, {}),
        ({}, Divergence(verdict="within"), {}),
        ({}, Divergence(verdict="no-reference"), {}),
        ({}, MOVED, {"numbers": "diverged"}),
        ({}, Divergence(verdict="incomparable"), {"numbers": "diverged"}),
        ({}, Divergence(verdict="diverged", layer=LAYER), {"trace": "diverged"}),
        (
            {},
            MOVED.model_copy(update={"layer": LAYER}),
            {"numbers": "diverged", "trace": "diverged"},
        ),
        ({"status": "error"}, None, {}),
        ({"status": "flaky", "cause": "nan"}, None, {"outcome": "flaky"}),
        ({"status": "fail", "cause": "unknown", "exception": "E"}, None, {"outcome": "E"}),
    ],
)
def test_each_check_names_its_own_problem(fields, divergence, problems):
    result = Result(**{"cell": "c", "status": "pass"} | fields)
    found = checks.failed(checks.checks_of(result, divergence))
    assert {check.name: check.problem for check in found} == problems


@pytest.mark.parametrize(
    ("entries", "divergence", "seconds", "expected"),
    [
        ([], None, 1, True),
        ([], None, 2.5, False),
        ([SLOWER], None, 2.5, True),
        ([SLOWER], None, 3.5, False),
        ([SLOWER], None, 1, False),
        ([SLOWER], None, None, True),
        ([SLOWER], MOVED, 2.5, False),
        ([DIVERGED], MOVED, 2.5, False),
        ([DIVERGED, NAN, SLOWER], MOVED, 2.5, True),
        ([NAN, DIVERGED], MOVED, 1, False),
        ([DIVERGED], Divergence(verdict="incomparable"), 1, False),
        ([DIVERGED], Divergence(verdict="identical"), 1, False),
    ],
)
def test_each_comparison_needs_an_entry_of_its_own(
    with_time, entries, divergence, seconds, expected
):
    result = Result(cell="c", status="pass", seconds=seconds)
    judgement = judge(Entries(entries), result, checks.checks_of(result, divergence))
    assert judgement.expected is expected


def test_a_new_check_reaches_the_exit_status_history_and_accept(with_time, tmp_path):
    store = Store(tmp_path / "results")
    matrix = load(tmp_path, "stacks: {s: {env: {V: [a, b]}}}\ncases: {c: {run: c.py}}")

    def night(run, seconds, entries=()):
        case = matrix.plan.cases["c"].model_copy(update={"expect": entries})
        plan = matrix.plan.model_copy(update={"cases": {"c": case}})
        ids = [cell.id for cell in plan.cells]
        shard = Shard(format=FORMAT, started=now(), plan=plan, selected=ids)
        store.add_shard(run, shard)
        for cell, took in zip(ids, (1, seconds), strict=True):
            store.add_result(
                run, Result(cell=cell, status="pass", seconds=took, shard=shard.started)
            )
        return with_history(load_table(store, [run]), store, [run])

    def accept(table):
        planner = ListPlanner(table, replace(matrix, plan=table.plan), ["c"], ())
        change = planner.plan([row for row in table.rows if row.is_unexpected])
        return change.applied_to(table.plan.cases["c"].expect)

    assert night("first", 1).exit_status == 0
    slow = night("second", 4)
    assert (slow.exit_status, [row.failure for row in slow.rows]) == (1, [None, "slower"])
    change = slow.rows[1].change
    assert (change.kind, change.before, change.after) == (TimeCheck.change, "pass", "slower")

    (entry,) = accept(slow)
    assert (entry.when[0].values, entry.cause) == (("b",), "slower")
    assert 4.4 <= dict(entry.up_to)["time"] <= 4.5
    assert night("third", 4.2, (entry,)).exit_status == 0
    assert night("fourth", 5, (entry,)).exit_status == 1

    fast = night("fifth", 1, (entry,))
    assert (fast.exit_status, fast.rows[1].change.after) == (1, "pass")
    assert accept(fast) == ()


@pytest.mark.parametrize("entries", [[DIVERGED, SLOWER], [SLOWER, DIVERGED]])
def test_accept_keeps_the_entry_of_a_comparison_that_still_fails(with_time, entries):
    """Writing it anew would lose its note."""
    result = Result(cell="c", status="pass", seconds=1)
    found = checks.checks_of(result, MOVED)
    row = SimpleNamespace(result=result, checks=found, failed_checks=checks.failed(found))
    needs = needs_of(row, dict(enumerate(entries)), by_test=False)
    assert (needs.stale, needs.new) == ({entries.index(SLOWER)}, [])


@pytest.mark.parametrize(
    ("up_to", "expected"),
    [
        ({"loss": 0.3, "module head": 0.6}, True),
        ({"lo*": 0.3, "*": 0.6}, True),
        ({"loss": 0.2, "module head": 0.6}, False),
        ({"loss": 0.3}, False),
        ({"loss": "NaN", "module head": 0.6}, False),
    ],
)
def test_one_entry_limits_both_the_numbers_and_the_trace(up_to, expected):
    result, both = Result(cell="c", status="pass"), MOVED.model_copy(update={"layer": LAYER})
    entry = Expectation(cause="diverged", up_to=tuple(up_to.items()))
    assert judge(Entries([entry]), result, checks.checks_of(result, both)).expected is expected


@pytest.mark.parametrize("extents", [{}, {"loss": 0.25}])
def test_cells_that_differ_without_a_reference_have_diverged(extents):
    result = Result(cell="c", status="pass")
    divergence = Divergence(verdict="no-reference", past_tolerance=extents)
    (numbers,) = checks.failed(checks.checks_of(result, divergence, differs_from="other"))
    assert "other" in judge(Entries([]), result, [numbers]).surprise
    assert judge(Entries([DIVERGED]), result, [numbers]).expected
    assert (numbers.unacceptable is None) == bool(extents)
