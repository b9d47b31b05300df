"""Work that fails beside the main thread fails the cell, unless the script deals with it."""

import json
import subprocess
import sys

import pytest

from support.project import HERE, Project, outcome
from support.side_work import FAILING, LIBRARY, PASSING, START

STACKS = {
    "here": f"interpreter: {json.dumps(sys.executable)}",
    "3.6": "python: 3.6",
    "3.14": "python: 3.14",
}


@pytest.fixture(
    scope="module",
    params=["here", *(pytest.param(v, marks=pytest.mark.slow) for v in ("3.6", "3.14"))],
)
def cells(request, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("work"))
    project.scripts(start=START)
    project.write("site-packages/lib.py", LIBRARY)
    scripts = {f"fails_{name}": script for name, (script, _, _) in FAILING.items()} | PASSING
    project.scripts(**{f"the_{name}": script for name, script in scripts.items()})
    cases = ", ".join(f"{name}: {{run: [start.py, the_{name}.py]}}" for name in scripts)
    stack = f"{STACKS[request.param]}, env: {{PYTHONPATH: site-packages}}"
    project.matrix(f"stacks: {{s: {{{stack}}}}}\ncases: {{{cases}}}")
    return project.by_case(status=1)


@pytest.mark.parametrize("name", FAILING)
def test_failed_work_fails_the_cell_with_its_own_cause(cells, name):
    _, cause, evidence = FAILING[name]
    cell = cells[f"fails_{name}"]
    assert cell["status"] == "fail"
    assert cell["evidence"].endswith(evidence)
    assert cause in (None, cell["cause"])


@pytest.mark.parametrize("name", PASSING)
def test_a_failure_that_the_script_deals_with_passes(cells, name):
    assert outcome(cells[name]) == "pass", cells[name]["evidence"]


def test_a_suite_may_fail_things_on_purpose_but_not_an_assertion_in_a_thread(project):
    project.scripts(
        test_x="""
            import subprocess, threading
            def thread(target): t = threading.Thread(target=target); t.start(); t.join()
            def test_on_purpose(): thread(lambda: 1 / 0); subprocess.run(["false"])
            def test_asserts():
                def check(): assert 1 == 2
                thread(check)
        """,
        own="import pytest, sys; sys.exit(pytest.main(['test_x.py::test_on_purpose']))",
    )
    project.matrix(
        HERE,
        """
        cases:
          on_purpose: {pytest: "test_x.py::test_on_purpose"}
          own: {run: own.py}
          asserts: {pytest: test_x.py}
          dropped: {run: [-c, "import pytest; pytest.main(['no_such_file.py'])"]}
        """,
    )
    assert [cell["evidence"] for cell in project.run(status=1)] == [
        None,
        None,
        "a thread of test_x.py::test_asserts raised AssertionError: assert 1 == 2",
        "pytest.main() exited with status 4",
    ]


def test_watching_imports_nothing_that_the_script_does_not(project):
    ours = "('repromatrix', 'sitecustomize', 'faulthandler', 'atexit')"
    loaded = f"sorted(name for name in sys.modules if not name.startswith({ours}))"
    project.scripts(c=f"import subprocess, sys; subprocess.run(['true']); print({loaded})")
    project.matrix(HERE, "cases: {c: {run: c.py}}")
    (cell,) = project.run()
    # Without our own variables, through which coverage.py would load itself.
    plain = subprocess.check_output([sys.executable, project.folder / "c.py"], env={"HOME": "/"})
    assert project.log(cell) == plain.decode()


@pytest.mark.slow
def test_an_operation_of_mxnet_that_nobody_waits_for(project):
    start = "import mxnet as mx\nx = mx.nd.random.normal(0, -1, (2, 2))\n"
    project.scripts(lost=start, handled=start + "try: x.asnumpy()\nexcept mx.MXNetError: pass")
    project.matrix(
        "stacks: {s: {python: 3.7, as_of: 2022-06-01, packages: {mxnet: [1.8.0, 1.9.1]}}}\n",
        "cases: {lost: {run: lost.py}, handled: {run: handled.py}}",
    )
    cells = project.run(status=1)
    assert [cell["status"] for cell in cells] == ["fail", "fail", "pass", "pass"]
    assert "has to be positive" in cells[1]["evidence"]
