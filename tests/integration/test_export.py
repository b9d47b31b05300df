"""`export`: each format is installed by its own tool, and gives the cell's versions."""

import io
import os
import re
import shutil
import ssl
import subprocess
import sys
import tarfile

import pytest
import requests

from repromatrix.environments import conda

SHOW = "import lib, mine, os, sys; print(*sys.version_info[:2], lib.__version__, os.getenv('MODE'))"
MODE = 'a "$b" \\c'
BUG = f"{SHOW}\nfrom repromatrix import probe\nassert probe.param('batch', 6) < 10, 'the bug'"


@pytest.fixture
def export(project, index):
    index.add("app", "1.0", ["lib<2", "heavy"])
    for version in ("1.0", "2.0", "3.0"):
        index.add("lib", version)
    project.local_package("mine", "mine")
    project.write("r.txt", f"-i {index.root.replace('://', '://me:secret@')}/simple\napp")
    project.env["UV_DEFAULT_INDEX"] = None
    project.matrix(
        "stacks: {s: {python: 3.11, requirements: r.txt, override: lib, without: heavy, ",
        f"packages: {{lib: 2.0, mine: ./mine}}, env: {{MODE: '{MODE}'}}}}}}\n",
        "cases: {c: {run: bug.py, params: {batch: [12]}}}",
    )
    project.scripts(bug=BUG)
    project.write("mine/.env", "TOKEN=secret")

    def write(form, name):
        project.cli("export", "c-", "--format", form, "-o", name)
        assert "secret" not in (project.folder / name).read_text()
        return name

    return write


def run(project, *command, **variables):
    done = subprocess.run(
        command, cwd=project.folder, env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_requirements_install_with_pip(project, export, tmp_path):
    run(project, sys.executable, "-m", "venv", tmp_path)
    run(
        project,
        tmp_path / "bin/pip",
        "install",
        "--no-deps",
        "-r",
        export("requirements", "out.txt"),
    )
    assert run(project, tmp_path / "bin/python", "-c", SHOW).split()[2] == "2.0"


def test_a_conda_file_installs_with_micromamba(project, export, tmp_path):
    with tarfile.open(fileobj=io.BytesIO(requests.get(conda.installer_url()).content)) as archive:
        (tmp_path / "micromamba").write_bytes(archive.extractfile("bin/micromamba").read())
    (tmp_path / "micromamba").chmod(0o755)
    mamba = [tmp_path / "micromamba", "--root-prefix", tmp_path / "root"]
    run(
        project,
        *mamba,
        "create",
        "-y",
        "-n",
        "e",
        "-f",
        export("conda", "out.yml"),
        PIP_NO_DEPS="1",
    )
    then = re.search(r"Then, .*: pip (.*)", (project.folder / "out.yml").read_text())[1]
    run(project, tmp_path / "root/envs/e/bin/pip", *then.split())
    assert run(project, tmp_path / "root/envs/e/bin/python", "-c", SHOW).split()[:3] == [
        "3",
        "11",
        "2.0",
    ]


@pytest.mark.docker
@pytest.mark.slow
def test_a_dockerfile_builds_and_runs_its_cell(project, export, engine):
    # The base must trust what this host trusts, since an index may be behind a proxy.
    shutil.copy(ssl.get_default_verify_paths().cafile, project.folder / "trusted.pem")
    names = ("SSL_CERT_FILE", "MAMBA_SSL_VERIFY")
    label = f"repromatrix-test={os.getpid()}"  # which every stage inherits
    steps = f"FROM {os.environ['REPROMATRIX_BASE_IMAGE']}\nLABEL {label}\nCOPY trusted.pem /\n"
    project.write("base", steps, *(f"ENV {name}=/trusted.pem\n" for name in names))
    build = ["docker", "build", "--quiet", "--network", "host"]
    base = run(project, *build, "-f", "base", ".").strip()
    image = run(
        project, *build, "--build-arg", f"BASE={base}", "-f", export("dockerfile", "out"), "."
    ).strip()
    start = ["docker", "run", "--rm", "--network", "none", "--user", "12345", image]
    try:
        done = subprocess.run(start, capture_output=True, text=True)
        by_hand = run(project, *start, "python", "-c", SHOW)
        files = run(project, *start, "sh", "-c", "find /case /opt/env/conda-meta /src || true")
    finally:
        engine.prune_images({"label": label})
    assert (done.returncode, done.stdout) == (1, f"3 11 2.0 {MODE}\n"), done.stderr
    assert "AssertionError: the bug" in done.stderr
    assert by_hand == done.stdout
    assert "/case/bug.py" in files
    assert not re.search(r"\.env|r\.txt|conda-meta|/src", files)


def test_what_cannot_be_exported_is_said(project, index):
    project.matrix("stacks: {s: {interpreter: python3}}\ncases: {c: {run: [-V]}}")
    assert "pip freeze" in project.cli("export", "c-", status=2).stderr
    project.matrix("stacks: {s: {python: 3.11, conda: {six: 1.17}}}\ncases: {c: {run: [-V]}}")
    assert "pip cannot install them: six 1.17.0" in project.cli("export", "c-").stderr
