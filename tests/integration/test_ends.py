"""A pass needs evidence that the case ran to its end."""

import json

import pytest

from support.project import HERE, Project, outcome

KNOWN = "def test_known(): raise ValueError('known bug')\n"
EXPECT = "expect: [{when: {test: test_known}, cause: unknown, match: known bug}]"
WHOLE = "expect: [{cause: unknown, match: known bug}]"
SUITES = {
    "os_exit": "import os\ndef test_a(): pass\ndef test_b(): os._exit(0)\ndef test_c(): pass",
    "exit_call": "import pytest\ndef test_a(): pass\ndef test_b(): pytest.exit('enough', 0)",
    "teardown": """
        import os, pytest
        @pytest.fixture
        def thing():
            yield
            os._exit(0)
        def test_a(thing): pass
    """,
    "first_fails": KNOWN + "def test_b(): pass",
    "last_fails": "def test_a(): pass\n" + KNOWN,
    "subtests": """
        import unittest
        class T(unittest.TestCase):
            def test_known(self):
                with self.subTest(i=0): raise ValueError("known bug")
                with self.subTest(i=1): raise KeyError("new")
    """,
    "bad_teardown": """
        import pytest
        @pytest.fixture
        def thing():
            yield
            raise OSError("new")
        def test_known(thing): raise ValueError("known bug")
    """,
    "segfault": "import ctypes\ndef test_a(): assert 0\ndef test_b(): ctypes.string_at(0)",
    "worker": "import os\ndef test_a(): os._exit(0)\ndef test_b(): pass\ndef test_c(): pass",
    "late_error": KNOWN + "def pytest_terminal_summary(): raise OSError('new')",
    "low_coverage": KNOWN + "def test_b(request): request.session.testsfailed += 1",
    "no_import": "raise ValueError('known bug')",
    "kinds": """
        import os, pytest
        def test_passes(): pass
        @pytest.mark.xfail
        def test_xfail(): assert 0
        @pytest.mark.xfail
        def test_xpass(): pass
        @pytest.mark.skip
        def test_skip(): pass
        def test_error(no_such_fixture): pass
        def test_raises():
            with pytest.raises(MemoryError): pass
        def test_looks(): assert "CUDA out of memory" in "all fine"
        def test_says(): assert 0, "CUDA out of memory was not reported"
        def test_oom(): raise RuntimeError("CUDA out of memory")
        def test_other_oom():
            with pytest.raises(RuntimeError, match="shape"):
                raise RuntimeError("CUDA out of memory")
        def test_name(): raise ValueError(os.fsdecode(b"caf\\xe9"))
    """,
}
SCRIPTS = {
    "stop": "import ctypes; ctypes.CDLL(None).exit(0); assert 0",
    "all_skipped": """
        import unittest
        class T(unittest.TestCase):
            def test_a(self): self.skipTest("no GPU")
        unittest.main()
    """,
    "own_end": "import os; os._exit(0)",
    "becomes": "import os; os.execlp('true', 'true')",
    "forks": "import os; os.wait() if os.fork() else os._exit(0)",
    "asserts": "assert 0, 'CUDA out of memory was expected'",
}
CASES = {
    "os_exit": ("pytest: test_os_exit.py", "fail no-data", False),
    "os_exit_as_command": ("run: [-m, pytest, test_os_exit.py]", "fail no-data", False),
    "os_exit_any_no_data": (
        "pytest: test_os_exit.py, expect: [{cause: no-data}]",
        "fail no-data",
        False,
    ),
    "exit_call": ("pytest: test_exit_call.py", "fail no-data", False),
    "teardown": ("pytest: test_teardown.py", "fail no-data", False),
    "x": (f"pytest: [test_first_fails.py, -x], {EXPECT}", "fail unknown", False),
    "maxfail": (f"pytest: [test_first_fails.py, --maxfail=1], {WHOLE}", "fail unknown", False),
    "x_at_the_end": (f"pytest: [test_last_fails.py, -x], {EXPECT}", "fail unknown", True),
    "whole": (f"pytest: test_first_fails.py, {EXPECT}", "fail unknown", True),
    "late_error": (
        f"pytest: [test_late_error.py, -p, test_late_error], {EXPECT}",
        "fail unknown",
        False,
    ),
    "low_coverage": (f"pytest: test_low_coverage.py, {EXPECT}", "fail unknown", False),
    "all_skipped": ("run: all_skipped.py", "fail no-data", False),
    "subtests": (f"pytest: test_subtests.py, {EXPECT}", "fail unknown", False),
    "bad_teardown": (f"pytest: test_bad_teardown.py, {EXPECT}", "fail unknown", False),
    "before_a_crash": ("pytest: test_segfault.py, expect: [{cause: crash}]", "fail crash", False),
    "known_crash": (
        "pytest: 'test_segfault.py::test_b', expect: [{cause: crash}]",
        "fail crash",
        True,
    ),
    "worker": ("pytest: [test_worker.py, -n, '1']", "fail crash", False),
    "last_worker": (
        "pytest: [test_worker.py, -n, '1', --max-worker-restart=0], expect: [{cause: crash}]",
        "fail crash",
        False,
    ),
    "broken_suite": (f"pytest: test_no_import.py, {WHOLE}", "fail unknown", True),
    "broken_module": (
        "pytest: [test_no_import.py, test_os_exit.py], "
        "expect: [{when: {test: test_no_import.py}, cause: unknown, match: known bug}]",
        "fail unknown",
        False,
    ),
    "only_collects": ("pytest: [test_kinds.py, --collect-only]", "fail no-data", False),
    "kinds": ("pytest: test_kinds.py", "fail unknown", False),
    "no_unit_tests": ("run: [-m, unittest, discover, -p, none.py]", None, False),
    "stop": ("run: stop.py", "fail no-data", False),
    "own_end": ("run: own_end.py", "pass", True),
    "becomes": ("run: becomes.py", "pass", True),
    "forks": ("run: forks.py", "pass", True),
    "asserts": ("run: asserts.py", "fail unknown", False),
}


@pytest.fixture(scope="module")
def cells(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ends"))
    project.scripts(**{f"test_{name}": text for name, text in SUITES.items()}, **SCRIPTS)
    cases = ", ".join(f"{name}: {{{settings}}}" for name, (settings, _, _) in CASES.items())
    project.matrix(HERE, f"cases: {{{cases}}}")
    return project.by_case(status=1)


@pytest.mark.parametrize("case", CASES)
def test_an_early_end_hides_behind_no_pass_and_no_expectation(cells, case):
    _, wanted, expected = CASES[case]
    assert cells[case]["expected"] is expected, cells[case]["evidence"]
    assert wanted in (None, outcome(cells[case]))


def test_tests_that_did_not_run_are_listed(cells):
    assert [t["outcome"] for t in cells["os_exit"]["tests"]] == ["passed", "not-run", "not-run"]


def test_each_test_has_its_outcome_and_an_assertion_is_no_oom(cells):
    tests = {test["id"].partition("::test_")[2]: test for test in cells["kinds"]["tests"]}
    assert {name: (test["outcome"], test["cause"]) for name, test in tests.items()} == {
        "passes": ("passed", None),
        "xfail": ("xfailed", None),
        "xpass": ("xpassed", None),
        "skip": ("skipped", None),
        "error": ("error", "unknown"),
        "raises": ("failed", "unknown"),
        "looks": ("failed", "unknown"),
        "says": ("failed", "unknown"),
        "oom": ("failed", "gpu-oom"),
        "other_oom": ("failed", "gpu-oom"),
        "name": ("failed", "unknown"),
    }
    assert "was not reported" in tests["says"]["message"]
    assert tests["name"]["message"] == r"ValueError: caf\udce9"


def test_a_file_of_tests_is_refused_as_a_script_and_init_makes_it_a_suite(project):
    project.scripts(test_x="def test_x():\n    assert 0")
    project.matrix(HERE, "cases: {c: {run: [python, -u, test_x.py]}}")
    assert "Write 'pytest: test_x.py' instead" in project.cli("run", status=2).stderr
    (project.folder / "matrix.yaml").unlink()
    project.cli("init", "test_x.py")
    (cell,) = project.run(status=1)
    assert [test["outcome"] for test in cell["tests"]] == ["failed"]


@pytest.fixture
def notebook(project):
    def write(name, *sources):
        cells = [{"cell_type": "code", "source": [text], "metadata": {}} for text in sources]
        text = {"cell_type": "markdown", "source": "# Title"}
        project.write(f"books/{name}.ipynb", json.dumps({"cells": [text, *cells], "nbformat": 4}))

    return write


def test_an_error_that_ipython_only_shows_fails_its_cell(project, notebook):
    project.write("books/bad.py", "raise ValueError('bad')")
    project.write("books/good.py", "X = 1\nraise SystemExit(0)")
    task = "import asyncio\nawait asyncio.sleep(0)\ntask = asyncio.create_task(asyncio.sleep(0.1))"
    notebook("fine", "%run good.py", "%%capture\nassert X", task, "await task", "exit()")
    failing = {"a": "%%capture\nimport bad", "b": "%run bad.py", "c": "%run -m bad"}
    for name, source in failing.items():
        notebook(name, source, "print('late')")
    cases = ", ".join(f"{name}: {{run: books/{name}.ipynb}}" for name in ("fine", *failing))
    project.matrix(f"stacks: {{s: {{packages: {{ipython: any}}}}}}\ncases: {{{cases}}}")
    evidence = [cell["evidence"] for cell in project.run(status=1)]
    assert evidence == [None, *["cell 2: ValueError: bad"] * 3]


def test_a_notebooks_cells_run_in_order_and_a_failure_names_its_cell(project, notebook, backend):
    project.write("books/beside.py", "X = 2")
    notebook(
        "fine", "%matplotlib inline\nfrom beside import X", "X + 40", "X + 50;", "assert X == 2"
    )
    notebook("fails", "x = 1", "raise RuntimeError(f'CUDA out of memory {x}')", "print('late')")
    notebook("leaves", "raise SystemExit", "assert 0")
    notebook("magic", "!ls")
    notebook("empty")
    names = ("fine", "fails", "leaves", "magic", "empty")
    cases = ", ".join(f"{name}: {{run: books/{name}.ipynb}}" for name in names)
    project.matrix(f"stacks: {{s: {{}}}}\ncases: {{{cases}}}")
    cells = project.with_engine().by_case("--backend", backend, status=1)
    assert [name for name in names if cells[name]["status"] == "pass"] == ["fine"]
    assert cells["fails"]["evidence"] == "cell 3: RuntimeError: CUDA out of memory 1"
    assert [word for word in project.log(cells["fine"]).split() if word.isdigit()] == ["42"]
    assert "Add ipython" in cells["magic"]["evidence"]


@pytest.mark.parametrize("stack", ["packages: {mylib: ./lib}", "requirements: requirements.txt"])
@pytest.mark.parametrize("step", ["prepare_metadata_for_build_wheel", "build_wheel"])
def test_the_users_own_package_failing_to_build_is_a_failure(project, stack, step):
    project.local_package("lib", "mylib", fails_in=step)
    project.write("requirements.txt", "./lib")
    project.matrix(f"stacks: {{s: {{{stack}}}, other: {{}}}}\ncases: {{c: {{run: [-V]}}}}")
    broken, other = project.run(status=1)
    assert (outcome(broken), outcome(other)) == ("fail build-failure", "pass")
    assert broken["evidence"].endswith("does not build: AssertionError: it does not compile")
    assert "backend.py" in project.log(broken)


def test_every_repeat_is_judged(project):
    project.write("state/.keep", "")
    project.scripts(
        c="""
            import os, sys
            from repromatrix import probe
            kind = sys.argv[1]
            with open(f"state/{kind}{os.environ['V']}", "a") as count:
                count.write("x")
                odd = count.tell() == 3 and os.environ["V"] == ("a" if kind == "reference" else "b")
            if kind == "error":
                raise ValueError("new" if odd else "known")
            if not (odd and kind == "none"):
                probe.record("x", 500.5 if odd and kind in ("value", "reference") else 1.5)
            if odd and kind == "steps":
                probe.record("x", 1.5)
        """
    )
    kinds = ("value", "steps", "none", "reference", "steady")
    cases = [f"{kind}: {{run: [c.py, {kind}], mounts: 'state:rw'}}" for kind in kinds]
    known = "expect: [{cause: unknown, match: known}]"
    cases.append(f"error: {{run: [c.py, error], mounts: 'state:rw', {known}}}")
    project.matrix(HERE.replace("}}", ", env: {V: [a, b]}}}"), f"cases: {{{', '.join(cases)}}}")
    cells = project.run("--repeat", 3, status=1)
    assert [(c["case"], c["axes"]["V"], c["status"]) for c in cells if not c["expected"]] == [
        ("value", "b", "flaky"),
        ("steps", "b", "flaky"),
        ("none", "b", "flaky"),
        ("reference", "a", "flaky"),
        ("error", "b", "fail"),
    ]
