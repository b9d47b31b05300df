"""A script from a bug report, and its packages, stay off the host unless the user asks."""

import pytest

from support.project import HERE, outcome

REPORT = "Python version: 3.11.4\nwidget==1.0\n```python\nimport widget\nopen({!r}, 'w')\n```"


@pytest.fixture
def ran(project, index, tmp_path):
    """Start from a report, and return the file that its script makes if it can reach the host."""
    index.add("widget", "1.0")
    project.write("report.md", REPORT.format(str(tmp_path / "ran")))
    project.cli("init", "--from", "report.md")
    return tmp_path / "ran"


def refused(project, *command):
    said = " ".join(project.cli(*command, status=2).stderr.split())
    return "Start Docker" in said and "--backend local" in said


def test_with_no_engine_each_command_refuses_before_it_asks_for_a_package(project, index, ran):
    requests = index.requests
    for command in (
        "run",
        "build",
        "lock",
        "export reproducer-",
        "shell reproducer-",
        "bisect reproducer --package widget",
        "bisect --between reproducer- reproducer-",
        "find reproducer",
        "find reproducer.py",
    ):
        assert refused(project, *command.split()), command
    assert index.requests == requests
    assert not ran.exists()
    project.run("--backend", "local")
    assert ran.exists()
    project.run("--resume")
    assert refused(project, "run")


def test_the_matrix_and_the_script_each_suffice(project, ran):
    project.write("other.yaml", HERE, "cases: {c: {run: [sh, -c, python reproducer.py]}}")
    said = project.cli("run", "-f", "other.yaml", "--backend", "docker", status=2).stderr
    assert "reproducer.py is from a bug report" in said
    project.write("reproducer.py", "import widget")
    assert refused(project, "run")


def test_what_auto_chose_is_no_consent_for_a_resumed_run(project, ran):
    stacks = "stacks: {s: {python: 3.11}}\n"
    project.write("other.yaml", stacks, "cases: {c: {run: [-V]}}")
    project.run("-f", "other.yaml")
    project.write("other.yaml", stacks, "cases: {c: {run: [-V]}, d: {run: reproducer.py}}")
    assert refused(project, "run", "--resume")


@pytest.mark.docker
def test_with_an_engine_it_runs_in_a_container(project, ran, engine):
    (cell,) = project.with_engine().run(status=1)
    assert (outcome(cell), cell["observed"]["backend"]) == ("fail unknown", "docker")
    assert not ran.exists()
