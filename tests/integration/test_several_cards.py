"""Hosts with different cards run one matrix, on the stand-in driver."""

import textwrap

import pytest

from support.gpu_host import ALLOCATE, K80, T4
from support.project import HERE

TWO_VARIANTS = HERE.replace("}}", ", env: {V: [a, b]}}}")
CASE = "cases: {c: {run: card.py, pass_env: [CARD], outputs: []}}\n"


@pytest.fixture(autouse=True)
def _script(project):
    script = textwrap.dedent(ALLOCATE).replace("42", "float(os.environ.get('CARD', 0))")
    project.scripts(card=script.replace("0.4", "0.1"))


def verdicts(cells):
    return [(cell["observed"]["gpu"], cell["divergence"]["verdict"]) for cell in cells]


def test_a_card_is_compared_with_itself_and_resumes_only_its_own_results(project, gpu_host):
    project.matrix(TWO_VARIANTS, "targets: {any: {gpu: any}}\n", CASE)

    def on(card, *arguments):
        gpu_host(card, driver="470.57.02")
        project.env["CARD"] = str(card[0])  # so that each card has other numbers
        return project.run(*arguments)

    first = on(K80, "--run-id=night")
    assert verdicts(on(T4, "--run-id=night", "--where=V=b")) == [
        ("Tesla K80", "reference"),
        ("Tesla K80", "identical"),
        ("Tesla T4", "no-reference"),
    ]
    merged = on(T4, "--run-id=night", "--where=V=a")
    assert [verdict for _, verdict in verdicts(merged)] == ["reference"] * 2 + ["identical"] * 2
    a_on_k80, a_on_t4 = merged[0]["id"], merged[1]["id"]
    assert "Tesla K80" in project.cli("compare", a_on_k80, a_on_t4).stdout
    again = on(K80, "--changed")
    assert [(c["id"], c["metrics"]) for c in again] == [(c["id"], c["metrics"]) for c in first]


def test_a_resume_on_another_card_reuses_nothing(project, gpu_host):
    project.matrix("stacks: {s: {}}\ntargets: {any: {gpu: any}}\n", CASE.replace("card", "plain"))
    project.scripts(plain=textwrap.dedent(ALLOCATE).replace('probe.record("answer", 42)', ""))
    gpu_host(K80)
    project.run()
    gpu_host(T4)
    assert [cell["observed"]["gpu"] for cell in project.run("--resume")] == [K80[3], T4[3]]


def test_a_card_that_a_named_target_describes_runs_once(project, gpu_host):
    project.matrix(TWO_VARIANTS, "targets: {any: {gpu: any}, t4: {gpu: T4, driver: 535}}\n", CASE)
    gpu_host(T4)
    assert "this host can run 2." in project.cli("plan").stdout
    for arguments in ([], ["--where=target=any", "--require=any", "--require=t4"]):
        cells = project.run(*arguments)
        assert [cell["target"] for cell in cells] == ["t4", "t4"]
        assert verdicts(cells) == [("Tesla T4", "reference"), ("Tesla T4", "identical")]
    gpu_host(T4, driver="580.65.06")
    assert [c["target"] for c in project.run() if c["status"] == "pass"] == ["any", "any"]
