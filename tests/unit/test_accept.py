"""Which entries `accept` writes, and which outcomes it refuses."""

import pytest
import yaml

from repromatrix.model import Observed
from repromatrix.tools.accept.entries import match_for
from support.stored_runs import StoredRun, fails, suite

BUG = "ValueError: a known bug"
AXES = "stacks: {s: {python: [3.10, 3.11], packages: {numpy: [1.26, 2.0, 2.2]}}}\n"
SCRIPT, SUITE = "cases: {c: {run: c.py}}", "cases: {c: {pytest: c.py}}"


def with_entries(case, entries):
    return case.replace("}}", f", expect: [{entries}]}}}}")


def accepted(folder, matrix, result_of, gpus=()):
    """Return the entries, once `report` has passed and a second `accept` has changed nothing."""
    run = StoredRun(folder, matrix, result_of, gpus)
    run.report(status=1)
    run.accept()
    run.report()
    text = run.text
    assert "Nothing to accept" in run.accept()
    assert run.text == text
    return yaml.load(text, yaml.BaseLoader)["cases"]["c"]["expect"]


def whens(entries):
    return [entry.get("when") for entry in entries]


@pytest.mark.parametrize(
    ("failing", "selectors"),
    [
        (lambda python, numpy: True, [None]),
        (lambda python, numpy: python == "3.10", [{"python": "3.10"}]),
        (lambda python, numpy: numpy >= "2", [{"numpy": ["2.0", "2.2"]}]),
        (lambda *both: both == ("3.10", "2.0"), [{"numpy": "2.0", "python": "3.10"}]),
        (
            lambda python, numpy: python == "3.10" or numpy == "2.2",
            [{"python": "3.10"}, {"numpy": "2.2"}],
        ),
    ],
)
def test_selectors_are_short_and_cover_just_the_failing_cells(tmp_path, failing, selectors):
    def result_of(cell):
        return fails(BUG) if failing(cell["python"], cell["numpy"]) else {}

    assert whens(accepted(tmp_path, AXES + SCRIPT, result_of)) == selectors


@pytest.mark.parametrize(
    ("stack", "fails_with", "selectors"),
    [
        ("{env: {A: [0, 1, 2, 3, 4]}}", lambda c: c["A"] != "2", [{"A": ["0", "1", "3", "4"]}]),
        (
            "{env: {A: [0, 1], B: [0, 1], C: [0, 1], D: [0, 1], E: [0, 1]}}",
            lambda c: c["A"] + c["B"] + c["C"] + c["E"] == "1111",
            [dict.fromkeys("ABCE", "1")],
        ),
        (
            "{env: {A: [0, 1, 2, 3], B: [0, 1, 2, 3]}}",
            lambda c: c["A"] == c["B"],
            [{"A": value, "B": value} for value in "0123"],
        ),
    ],
)
def test_selectors_take_as_many_values_keys_and_entries_as_they_need(
    tmp_path, stack, fails_with, selectors
):
    matrix = f"stacks: {{s: {stack}}}\n{SCRIPT}"
    entries = accepted(tmp_path, matrix, lambda cell: fails(BUG) if fails_with(cell) else {})
    assert whens(entries) == selectors


def test_a_selector_need_not_avoid_a_cell_that_cannot_be_installed(tmp_path):
    def result_of(cell):
        newest = fails(BUG) if cell["python"] == "3.11" else {"status": "unavailable"}
        return newest if cell["numpy"] == "2.2" else {}

    assert whens(accepted(tmp_path, AXES + SCRIPT, result_of)) == [{"numpy": "2.2"}]


def test_a_value_that_covers_other_cells_gives_way_to_the_installed_version(tmp_path):
    def result_of(cell):
        version = {"any": "2.3.1", "2": "2.3.1", "2.0": "2.0.2"}[cell["numpy"]]
        seen = {"observed": Observed(packages={"numpy": version})}
        return seen | (fails(BUG) if version == "2.3.1" else {})

    matrix = "stacks: {s: {packages: {numpy: [any, 2, 2.0]}}}\n" + SCRIPT
    assert whens(accepted(tmp_path, matrix, result_of)) == [{"numpy": "2.3.1"}]


def test_a_cell_that_did_not_run_gets_no_entry_and_no_hosts_own_target_is_named(tmp_path):
    def result_of(cell):
        return fails(BUG) if cell["target"] == "cpu" else None

    entries = accepted(tmp_path, AXES + SCRIPT, result_of, gpus=["Tesla T4"])
    assert whens(entries) == [{"gpu": "none"}]


def test_tests_are_named_one_by_one_and_no_other_failure_is_excused(tmp_path):
    ids = ["c.py::t[a*]", "c.py::t[?]", "c.py::t[\"x\": 'y' #z]", "c.py::t[a::b]", "c.py::t[\xa0é]"]
    others = {"c.py::t[ab]": "passed", "c.py::t[b]": "passed"}
    before = suite(dict.fromkeys(ids, BUG) | others)
    assert accepted(tmp_path, AXES + SUITE, lambda _: before) == [
        {"when": {"test": ids}, "cause": "unknown", "match": BUG}
    ]
    matrix = (tmp_path / "matrix.yaml").read_bytes()
    for change in ({"c.py::t[ab]": BUG}, {ids[0]: "ValueError: another bug"}, {ids[1]: "passed"}):
        after = suite(dict.fromkeys(ids, BUG) | others | change)
        said = StoredRun(tmp_path, matrix, lambda _, after=after: after).report(status=1)
        assert f"in {next(iter(change))}" in " ".join(said.split())


@pytest.mark.parametrize(
    ("entry", "failing", "selectors"),
    [
        ('when: {numpy: ">=2"}, ', lambda c: False, []),
        ('when: {numpy: ">=2"}, ', lambda c: c["numpy"] == "2.0", [{"numpy": "2.0"}]),
        (
            'when: {numpy: ">=2"}, ',
            lambda c: c["numpy"] >= "2" and c["python"] == "3.11",
            [{"numpy": ">=2", "python": "3.11"}],
        ),
        ("", lambda c: c["python"] == "3.11", [{"python": "3.11"}]),
    ],
)
def test_an_entry_is_taken_from_the_cells_that_now_pass(tmp_path, entry, failing, selectors):
    matrix = AXES + with_entries(SCRIPT, f"{{{entry}cause: nan, note: see bug 7}}")
    entries = accepted(tmp_path, matrix, lambda c: fails("NaN", "nan") if failing(c) else {})
    assert entries == [{"when": w, "cause": "nan", "note": "see bug 7"} for w in selectors]


def test_an_entry_stays_for_the_cells_that_did_not_run(tmp_path):
    matrix = AXES + "targets: {cpu: {}, t4: {gpu: T4}}\n"
    matrix += with_entries(SCRIPT, '{when: {numpy: ">=2.0.1"}, cause: nan}')

    def result_of(cell):
        seen = Observed(packages={"numpy": cell["numpy"] + ".4"})
        return {"observed": seen} if cell["target"] == "cpu" else None

    assert whens(accepted(tmp_path, matrix, result_of)) == [{"numpy": ">=2.0.1", "target": "t4"}]


def test_a_changed_cause_replaces_the_old_one_only_where_it_changed(tmp_path):
    def result_of(cell):
        return fails("killed by SIGSEGV", "crash") if cell["numpy"] == "2.2" else fails("", "nan")

    assert accepted(tmp_path, AXES + with_entries(SCRIPT, "{cause: nan}"), result_of) == [
        {"when": {"numpy": ["1.26", "2.0"]}, "cause": "nan"},
        {"when": {"numpy": "2.2"}, "cause": "crash", "match": "killed by SIGSEGV"},
    ]


def test_a_name_for_many_tests_keeps_those_that_still_fail(tmp_path):
    def result_of(cell):
        return suite({"c.py::t[1]": BUG, "c.py::t[2]": "passed" if cell["numpy"] == "2.2" else BUG})

    matrix = AXES + with_entries(SUITE, "{when: {test: t}, cause: unknown, match: known}")
    assert whens(accepted(tmp_path, matrix, result_of)) == [
        {"numpy": "2.2", "test": "c.py::t[1]"},
        {"numpy": ["1.26", "2.0"], "test": "t"},
    ]


def test_a_new_test_goes_before_the_entry_for_its_whole_cell(tmp_path):
    outcomes = suite({"c.py::a": BUG, "c.py::b": "KeyError: 'something else'"})
    matrix = AXES + with_entries(SUITE, "{cause: unknown, match: known}")
    assert whens(accepted(tmp_path, matrix, lambda _: outcomes)) == [{"test": "c.py::b"}, None]


def test_where_leaves_the_other_cells_unexpected(tmp_path):
    run = StoredRun(tmp_path, AXES + SCRIPT, lambda _: fails(BUG))
    run.accept("--where", "numpy=2.0")
    assert "when: {numpy: 2.0}" in run.text
    assert "Not as expected: 4 of the 6" in run.report(status=1)


@pytest.mark.parametrize(
    ("result", "status", "words"),
    [
        ({"status": "error", "evidence": "the disk is full"}, 3, "the disk is full"),
        ({"status": "flaky", "cause": "nan"}, 1, "repeats disagree"),
        (suite({"c.py::a": BUG}) | {"stopped_early": "2 tests did not run"}, 1, "--maxfail"),
        (fails(""), 1, "no message"),
        (fails(BUG) | {"also": [{"cause": "unknown", "evidence": "KeyError: 1"}]}, 1, "no entry"),
    ],
)
def test_what_cannot_be_accepted_is_named_and_the_rest_is_written(tmp_path, result, status, words):
    results = {"1.26": {}, "2.0": fails(BUG), "2.2": result}
    run = StoredRun(tmp_path, AXES + SUITE, lambda cell: results[cell["numpy"]])
    said = run.accept(status=status)
    assert (said.count("Not accepted"), words in said) == (2, True)
    assert whens(yaml.safe_load(run.text)["cases"]["c"]["expect"]) == [{"numpy": 2.0}]
    run.report(status=status)


def test_a_cell_that_no_selector_singles_out_is_refused(tmp_path):
    matrix = "stacks: {s: {include: [{env: {FIX: 1}}]}}\n" + SCRIPT
    run = StoredRun(tmp_path, matrix, lambda cell: {} if "FIX" in cell else fails(BUG))
    assert "no selector tells it" in run.accept(status=1)
    assert run.text == matrix


@pytest.mark.parametrize(
    ("old", "new", "status", "words"),
    [
        ("run: c.py", "run: [c.py, --fast]", 1, "its case has changed"),
        ("2.0,", "2.1,", 1, "no longer has this cell"),
        ("{c:", "{d:", 1, "no longer has this cell"),
        ("cases:", "cases", 2, "matrix.yaml:2"),
    ],
)
def test_results_are_not_accepted_into_another_matrix(tmp_path, old, new, status, words):
    run = StoredRun(tmp_path, AXES + SCRIPT, lambda c: fails(BUG) if c["numpy"] == "2.0" else {})
    run.path.write_text(edited := run.text.replace(old, new))
    assert words in run.accept(status=status)
    assert run.text == edited


def test_a_value_added_since_the_run_is_not_covered(tmp_path):
    run = StoredRun(tmp_path, AXES + SCRIPT, lambda _: fails(BUG))
    run.path.write_text(run.text.replace("3.11", "3.11, 3.12"))
    run.accept()
    assert "when: {python: [3.10, 3.11]}" in run.text


def test_a_link_stays_a_link_and_the_file_keeps_its_mode(tmp_path):
    run = StoredRun(tmp_path, AXES + SCRIPT, lambda _: fails(BUG))
    real = run.path.rename(tmp_path / "real.yaml")
    real.chmod(0o640)
    run.path.symlink_to(real)
    run.accept()
    assert (run.path.is_symlink(), real.stat().st_mode & 0o777) == (True, 0o640)
    assert BUG in real.read_text()
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize(
    ("evidence", "match"),
    [
        ("AssertionError: assert 1 == 2", None),
        ("AssertionError", None),
        ("KeyError: 0x7f3a2b10", None),
        ("TypeError: <Box object at 0x7f3a2b10> is no int", "TypeError: <Box object at"),
        ("OSError: cannot open '/tmp/pytest-3/x0/a.txt'", "OSError: cannot open '"),
        ("OSError: /tmp/x1/a.so: undefined symbol: f", "a.so: undefined symbol: f"),
        ("CUDA out of memory. Tried 72.00 MiB (GPU 0)", "CUDA out of memory. Tried"),
        ("worker 'gw3' crashed while running 'a.py::t'", "' crashed while running 'a.py::t'"),
        ("the stack stood in wait (hangs.py:31)", "the stack stood in wait (hangs.py"),
    ],
)
def test_a_match_leaves_out_what_varies_between_runs(evidence, match):
    assert match_for([evidence]) == (match or evidence)
