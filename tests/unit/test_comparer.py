"""Judging cells by their repeats and their control runs, and choosing those runs."""

import itertools

import pytest

from repromatrix.compare.comparer import FAST, GENTLE, PLAIN, Comparer
from repromatrix.model import Case, Cell, Control, Mount, Observed, Plan, Result
from repromatrix.store.series import append_text


class Run:
    """Made-up results of one case, whose reference is the cell `ref`."""

    def __init__(self, root):
        self.root, self.results, self.case = root, {}, {"seed": 0}
        self._numbers = itertools.count()

    def add(self, cell, *repeats, controls=(), **fields):
        """Each repeat is what it printed. A control is a speed and a text, which may be None."""
        runs = [Control(speed=speed, records=self._store(text)) for speed, text in controls]
        self.results[cell] = Result(
            cell=cell,
            records=[self._store(text) for text in repeats],
            repeat=len(repeats) or 1,
            controls=runs,
            **{"status": "pass", **fields},
        )

    def _store(self, text):
        if text is None:
            return None
        name = str(next(self._numbers))
        with (self.root / name).open("wb") as file:
            append_text(file, "stdout", "stdout", "printed", text)
        return name

    def _cell(self, name):
        return Cell(id=name, case="c", variant="v", target="cpu", reference="ref")

    def comparer(self):
        case = Case(name="c", command=["c.py"], outputs=["stdout"], **self.case)
        cells = [self._cell(name) for name in self.results]
        plan = Plan(cases={"c": case}, variants={}, targets={}, cells=cells)
        return Comparer(self.root, plan, self.results)

    def compare(self, cell):
        return self.comparer().compare(self._cell(cell))

    def outcome(self, cell):
        result, divergence, _ = self.compare(cell)
        return result.status, divergence.verdict

    def wanted(self, *runnable):
        return self.comparer().wanted_controls(runnable or self.results)


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


@pytest.mark.parametrize(("speed", "status"), [(PLAIN, "flaky"), (2, "pass"), (FAST, "pass")])
def test_a_control_run_may_fail_only_with_a_wrong_clock(run, speed, status):
    run.add("ref", "0.5", controls=[(speed, None)])
    run.add("cell", "0.7", controls=[(speed, None)])
    assert run.outcome("ref") == (status, "reference")
    assert run.outcome("cell") == (status, "diverged")


@pytest.mark.parametrize(
    ("seed", "repeats", "outcome"),
    [
        (0, ["0.5", "0.5", "0.5"], ("pass", "identical")),
        (0, ["0.5", "0.5", "0.9"], ("pass", "incomparable")),
        (0, ["0.7", "0.9"], ("pass", "diverged")),
        (None, ["0.5", "0.9"], ("flaky", "diverged")),
    ],
)
def test_repeats_that_the_reference_lacks_are_not_taken_on_trust(run, seed, repeats, outcome):
    run.case["seed"] = seed
    run.add("ref", "0.5")
    run.add("cell", *repeats)
    assert run.outcome("cell") == outcome


def test_each_repeat_meets_the_references_repeat_of_its_seed(run):
    run.add("ref", "0.5", "0.9")
    assert run.outcome("ref") == ("flaky", "reference")
    assert run.wanted() == {"ref": FAST}
    run.add("steady", "0.5", "0.5")
    run.add("odd", "0.5", "0.7")
    assert run.outcome("steady") == ("pass", "identical")
    assert run.outcome("odd") == ("flaky", "diverged")
    assert run.outcome("ref") == ("flaky", "reference")
    run.add("alike", "0.5", "0.9")
    assert run.outcome("alike") == ("pass", "identical")
    assert run.outcome("ref") == ("pass", "reference")


@pytest.mark.parametrize(
    ("repeats", "status"), [(["loss nan", "loss nan"], "fail"), (["loss 1", "loss nan"], "flaky")]
)
def test_a_logged_nan_fails_a_cell(run, repeats, status):
    run.add("ref", *repeats)
    result, _, _ = run.compare("ref")
    assert (result.status, result.cause) == (status, "nan")


def test_without_their_reference_cells_must_agree_with_each_other(run):
    run.add("ref", status="fail")
    for cell, printed in {"first": "0.5", "alike": "0.5", "other": "0.7"}.items():
        run.add(cell, printed)
    assert [run.compare(cell)[2] for cell in ("first", "alike", "other")] == [None, None, "first"]
    assert run.outcome("other") == ("pass", "no-reference")


def test_a_lost_file_is_damage_and_no_agreement(run):
    run.add("ref", "0.5")
    run.add("cell", "0.5")
    (run.root / run.results["ref"].records[0]).unlink()
    assert run.outcome("cell") == ("pass", "no-reference")
    assert list(run.comparer().damaged) == list(run.results["ref"].records)


@pytest.mark.parametrize(
    ("controls", "wanted"),
    [
        ([], {"ref": FAST}),
        ([(FAST, "0.500")], {}),
        ([(FAST, None)], {"ref": GENTLE}),
        ([(FAST, None), (GENTLE, None)], {"ref": PLAIN}),
        ([(FAST, "0.510")], {"ref": PLAIN}),
        ([(FAST, "0.510"), (PLAIN, "0.500")], {"ref": 2}),
        ([(FAST, "0.510"), (PLAIN, "0.500"), (2, "0.500")], {}),
        ([(FAST, "0.510"), (PLAIN, "0.510"), (2, "0.500")], {"ref": PLAIN}),
    ],
)
def test_the_reference_runs_again_until_its_noise_is_known(run, controls, wanted):
    run.add("ref", "0.500", controls=controls)
    run.add("cell", "0.900")
    assert run.wanted() == wanted


@pytest.mark.parametrize(
    ("printed", "gpu", "wanted"),
    [("0.900", None, {}), ("0.900", "T4", {"cell": FAST}), ("0.50400", None, {"cell": FAST})],
)
def test_a_cell_runs_again_if_it_may_wobble_by_itself(run, printed, gpu, wanted):
    run.add("ref", "0.50000", controls=[(FAST, "0.50000")])
    run.add("cell", printed, observed=Observed(gpu=gpu))
    assert run.wanted() == wanted


def test_a_cell_runs_again_if_its_reference_cannot(run):
    run.add("cell", "0.9")
    assert run.wanted() == {"cell": FAST}
    run.add("ref", "0.5")
    assert run.wanted("cell") == {"cell": FAST}


def test_a_writable_mount_gets_a_last_run_with_the_real_clock(run):
    run.add("ref", "0.5", controls=[(FAST, "0.5")])
    assert run.wanted() == {}
    run.case["mounts"] = [Mount(path="/data", writable=True)]
    assert run.wanted() == {"ref": PLAIN}
