"""From a real pytest's outcomes, through `accept`, to a second run that is as expected."""

import json
import sys

import pytest

from support.project import HERE

SUITE = """
    import os, pytest
    NEW = os.environ["V"] == "new"
    @pytest.mark.xfail(reason="bug 7")
    def test_xfail(): assert 0
    @pytest.mark.skipif(NEW, reason="needs the old one")
    def test_skip(): pass
    @pytest.mark.xfail(NEW, reason="bug 8", strict=True)
    def test_strict(): pass
    @pytest.mark.parametrize("text", ["a*", "a: 'b'", "ab"])
    def test_param(text): assert not NEW or text == "ab", "the dtype broke"
    def test_address():
        if NEW: raise TypeError(f"cannot use {object()} here")
    def test_path(tmp_path):
        if NEW: (tmp_path / "missing").read_text()
"""
CASES = """
    cases:
      suite: {pytest: test_suite.py}
      broken: {pytest: [test_import.py, test_import_too.py, test_crash.py]}
      crash: {pytest: test_crash.py}
      numbers: {run: numbers_.py}
      prints: {run: prints.py, outputs: stdout}
"""
IS_NEW = "import os\nNEW = os.environ['V'] == 'new'\n"


def test_what_was_accepted_holds_in_the_next_run(project):
    project.scripts(
        test_suite=SUITE,
        test_import=IS_NEW + "if NEW: import no_such_module",
        test_import_too=IS_NEW + "if NEW: from os import nothing",
        test_crash=IS_NEW + "def test_a(): NEW and os.kill(os.getpid(), 9)\ndef test_b(): pass",
        numbers_=IS_NEW + "from repromatrix import probe\nprobe.record('loss', 1.5 + NEW)",
        prints=IS_NEW + "print('label', 'cat' if NEW else 'dog')",
    )
    project.matrix(HERE.replace("}}", ", env: {V: [old, new]}}}"), CASES)
    tests = project.by_case(status=1)["suite"]["tests"]
    assert [(test["outcome"], test["message"]) for test in tests[:3]] == [
        ("xfailed", "bug 7"),
        ("skipped", "needs the old one"),
        ("failed", "[XPASS(strict)] bug 8"),
    ]
    said = project.cli("accept").stdout
    assert "Accepted 5 cells" in said
    assert '"stdout: line 1": "text: label cat"' in said
    assert "killed by SIGKILL, before test_crash.py::test_a ended" in said
    assert """{when: {V: new}, cause: diverged, up_to: {loss: 0.74}}""" in said
    assert all(cell["expected"] for cell in project.run("--where", "case=suite,numbers,prints"))


MOVES = """
    import json, os, time
    from repromatrix import probe
    moved = json.load(open("moved.json")) if os.environ["V"] == "new" else {}
    for name in ("loss", "accuracy"):
        value = 0.500123 + moved.get(name, 0)
        if probe.param("how") == "record":
            probe.record(name, value)
        else:
            print(name, value, "took", time.process_time())
"""


@pytest.mark.parametrize("how", ["record", "print"])
def test_an_accepted_divergence_covers_neither_a_larger_one_nor_another_result(project, how):
    project.scripts(c=MOVES)
    stack = HERE.replace("}}", ", env: {V: [old, new]}}}")
    project.matrix(stack, f"cases: {{c: {{run: c.py, params: {{how: {how}}}}}}}")

    def is_expected(**moved):
        project.write("moved.json", json.dumps(moved))
        return project.run(status=None)[1]["expected"]

    assert not is_expected(loss=0.1)
    project.cli("accept")
    assert is_expected(loss=0.09)
    assert not is_expected(loss=0.1, accuracy=0.001)
    assert not is_expected(loss=0.15)
    project.cli("accept")
    project.cli("report")
    assert (project.folder / "matrix.yaml").read_text().count("up_to") == 1


MESSAGES = """
    '''
    >>> 1 + 1
    3
    '''
    import numpy
    def test_plain(): assert [1] == [2]
    def test_lines(): assert [1] == [2], "the lists differ\\nin one place"
    def test_numpy(): numpy.testing.assert_allclose(1, 2, rtol=0.1)
    def test_chained():
        try: assert 0, "an earlier one"
        except AssertionError: assert 1 == 2
"""


def test_each_kind_of_assertion_keeps_its_message(project):
    project.scripts(test_it=MESSAGES)
    project.matrix(HERE, "cases: {c: {pytest: [test_it.py, --doctest-modules]}}")
    assert [test["message"] for test in project.run(status=1)[0]["tests"]] == [
        "DocTestFailure: Expected: 3 Got: 2",
        "AssertionError: assert [1] == [2]",
        "AssertionError: the lists differ",
        "AssertionError: Not equal to tolerance rtol=0.1, atol=0",
        "AssertionError: assert 1 == 2",
    ]


@pytest.mark.parametrize(("command", "status"), [("doctor", 0), ("run", 2), ("lock", 2)])
def test_a_system_without_fcntl_gets_advice(project, command, status):
    start = "import sys; sys.modules['fcntl'] = None; from repromatrix.cli import main; main()"
    project.command = [sys.executable, "-c", start]
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    done = project.cli(command, status=status)
    assert "Use a Linux host" in done.stdout + done.stderr
