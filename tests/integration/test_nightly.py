"""The workflows of `init --ci github` at work, and results from several hosts."""

import itertools
import json
import os
import shutil
import subprocess
import sys

import pytest
import yaml

from repromatrix.environments import conda
from support.act import FORGE, GitHub
from support.framework_index import add_frameworks
from support.gpu_host import A100, ALLOCATE, T4
from support.project import HERE, REPOSITORY

TARGETS = """
    targets:
      cpu: {}
      t4: {gpu: T4, runner: [self-hosted, t4]}
      a100: {gpu: A100, runner: [self-hosted, a100]}
"""
CASES = "cases: {c: {run: drift.py, params: {seconds: 0.1}, tolerance: 1e-3}}"
DRIFT = "probe.record('x', 1.0 if probe.device == 'cpu' else 1.0001)\n"


def test_actionlint_and_zizmor_pass_our_workflows_and_a_users(project, tmp_path):
    """Between them, they take every branch of the templates."""
    conda.install(conda.solve(["actionlint", "shellcheck", "zizmor"], None), tmp_path)
    project.write("pyproject.toml", "[tool.setuptools_scm]")
    project.write("drift.py", "")
    project.write(".gitmodules", "")
    project.write(".github/workflows/docs.yml", "# mkdocs gh-deploy")
    project.matrix(
        "stacks: {s: {packages: {lib: .}}}\ntargets: {t4: {gpu: T4, runner: t4}}\n", CASES
    )
    subprocess.run(["git", "init", "-q", project.folder], check=True)
    project.cli("init", "--ci", "github", "--install-from", f"git+{FORGE}/tools/repromatrix@v1")
    theirs = sorted(project.folder.glob(".github/workflows/repromatrix-*"))
    for line in ("setup-python", "fetch-depth: 0", "submodules: recursive", "--simulate"):
        assert line in theirs[0].read_text()

    workflows = [*theirs, *REPOSITORY.glob(".github/workflows/*")]
    assert len(workflows) == 6
    path = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
    for linter in (["actionlint"], ["zizmor", "--offline", "--strict-collection", "--no-config"]):
        done = subprocess.run([*linter, *workflows], env=path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_a_pull_request_and_two_nights_of_which_one_lacks_a_runner(
    project, gpu_host, unshare, tmp_path
):
    github = GitHub(tmp_path)
    shutil.copytree(REPOSITORY / "harness", tmp_path / "source/harness")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path / "source")
    github.push(tmp_path / "source", "tools/repromatrix")
    install = ["install", "-q", "--no-deps", "--target", tmp_path / "installed"]
    source = f"git+{FORGE}/tools/repromatrix"
    subprocess.run([github.pip, *install, source], env=os.environ | github.env, check=True)

    project.write("my checks/drift.py", ALLOCATE, DRIFT)
    project.write("my checks/gpu.yaml", HERE, TARGETS, CASES)
    no_gpu = dict(project.env)
    gpu_host(T4, A100)
    host = dict(project.env)
    theirs = ["-f", "my checks/gpu.yaml", "--results", tmp_path / "ada"]
    project.run(*theirs)
    project.cli("share", *theirs, "--by", "Ada", "-o", "my checks/results/shared/ada.json")
    project.env["PYTHONPATH"] = str(tmp_path / "installed")
    project.cli("init", "--ci", "github", "-f", "my checks/gpu.yaml")
    github.push(project.folder, "user/lib")

    check = github.run(unshare, "user/lib", "pull_request", no_gpu)
    assert check.jobs == {"check": "success"}
    assert "# Compatibility table" in check.summary

    first = github.run(unshare, "user/lib", "schedule", host)
    assert list(first.jobs.values()) == ["success"] * 5
    assert published(first)["a100"]["divergence"]["verdict"] == "within"
    assert published(first, shared_by="Ada")["t4"]["status"] == "pass"

    project.write("my checks/drift.py", ALLOCATE, DRIFT.replace("1.0001", "1.1"))
    github.push(project.folder, "user/lib")
    runners = {"cpu": "ubuntu-24.04", "a100": "self-hosted a100"}
    second = github.run(unshare, "user/lib", "schedule", host, runners, missing="t4")
    assert sorted(second.jobs.values()) == ["failure", "success", "success", "success"]
    assert second.jobs["publish"] == "failure"
    cells = published(second)
    assert (cells["t4"]["status"], cells["cpu"]["status"]) == ("not-run", "pass")
    assert cells["a100"]["change"]["kind"] == "newly-diverged"
    assert "the required target t4 has 1 cell not run" in second.summary

    forge, branch = tmp_path / "forge/user/lib", "repromatrix-my-checks-gpu-history"
    assert github.git(forge, "ls-tree", "--name-only", branch).split() == ["nightly-2", "nightly-3"]
    assert github.git(forge, "rev-list", "--count", branch) == "1\n"


def published(night, shared_by=None):
    cells = json.loads((night.site / "index.json").read_text())["cells"]
    return {cell["target"]: cell for cell in cells if cell["shared_by"] == shared_by}


def test_our_nightly_puts_the_check_page_beside_the_table(project, index, tmp_path):
    nightly = yaml.safe_load((REPOSITORY / ".github/workflows/repromatrix-nightly.yml").read_text())
    scripts = [step.get("run", "") for step in nightly["jobs"]["publish"]["steps"]]
    project.scripts(drift="")
    project.matrix(HERE, TARGETS, CASES)
    project.run("--run-id", "night")
    env = os.environ | project.env | add_frameworks(index)
    env |= {"MATRIX": "matrix.yaml", "RUN_ID": "night", "TARGETS": '[{"name": "cpu"}]'}
    env |= {"RUNNER_TEMP": tmp_path, "GITHUB_STEP_SUMMARY": tmp_path / "summary"}
    env["PATH"] = f"{os.path.dirname(sys.executable)}:{env['PATH']}"
    for script in scripts:
        if "--format html" in script:
            subprocess.run(["bash", "-ec", script], cwd=project.folder, env=env, check=True)
    assert "pip install torch==2.12.0" in (tmp_path / "site/check.html").read_text("utf-8")
    assert 'href="./check.html"' in (tmp_path / "site/index.html").read_text("utf-8")


@pytest.fixture
def hosts(project, gpu_host):
    project.write("drift.py", ALLOCATE, DRIFT)
    plain = dict(project.env)
    return {
        "ubuntu-24.04": plain,
        "t4": plain | gpu_host(T4).env,
        "a100": plain | gpu_host(A100).env,
    }


def test_three_hosts_merge_in_any_order_into_what_one_host_makes(project, hosts, gpu_host):
    def essentials(cells):
        return [
            (c["id"], c["status"], c["expected"], c["divergence"], c["prediction"]) for c in cells
        ]

    project.matrix(HERE, TARGETS, CASES)
    for label, env in hosts.items():
        project.env = dict(env)
        project.run("--run-id", "night", "--results", f"results-{label}")
    gpu_host(T4, A100)
    alone = essentials(project.run("--results", "results-alone"))
    required = ["--require", "t4", "--require", "a100"]
    for number, order in enumerate(itertools.permutations(hosts)):
        merged = project.folder / f"merged-{number}"
        for label in order:
            if label == order[-1] != "ubuntu-24.04":
                project.cli("report", "--results", merged, *required, status=3)
            shutil.copytree(project.folder / f"results-{label}", merged, dirs_exist_ok=True)
        assert essentials(project.json("report", "--results", merged, *required)["cells"]) == alone
