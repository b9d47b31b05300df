"""`export --format image`: the image shows by itself what the harness finds."""

import json
import os
import subprocess
import tarfile

import pytest

from support import images
from support.caches import common_cache
from support.engines import LOGIN
from support.gpu_host import A100, ALLOCATE
from support.project import Project

pytestmark = pytest.mark.docker
PYTHON = "stacks: {s: {python: 3.11}}\n"
TAG = f"repromatrix-test-export:{os.getpid()}"
FAULTS = """
    import atexit, ctypes, os, random, sys, threading, time, unittest
    from repromatrix import probe

    def stuck():
        time.sleep(60)

    fault = probe.param("fault")
    print(random.random(), hash("a"), os.environ["OMP_NUM_THREADS"])
    if fault != "unwritten":
        with open("out.txt", "w") as file:
            file.write("1")
    if fault != "unrecorded":
        probe.record("loss", float("nan" if fault == "nan" else 0.25))
    {
        "exit": lambda: sys.exit(7),
        "crash": os.abort,
        "hang": stuck,
        "thread": lambda: threading.Thread(target=lambda: 1 / 0).start(),
        "handler": lambda: atexit.register(lambda: 1 / 0),
        "untested": lambda: unittest.TextTestRunner(sys.stdout).run(unittest.TestSuite()),
        "native": lambda: ctypes.CDLL(None).exit(0),
        "memory": lambda: b"1" * (200 << 20),
    }.get(fault, int)()
"""
SHOWN = {
    "none": (0, "record 'loss', step 0, shape []: 0.25"),
    "exit": (7, "fail: exit status 7"),
    "crash": (134, "killed by SIGABRT"),
    "hang": (124, "in stuck"),
    "thread": (1, "a thread failed"),
    "handler": (1, "an exit handler raised"),
    "untested": (1, "no test ran"),
    "native": (1, "native code ended"),
    "memory": (1, "over its memory limit"),
    "nan": (1, "'loss' is not finite at step 0"),
    "unrecorded": (1, "did not record 'loss'"),
    "unwritten": (1, "wrote nothing to out.txt"),
}


@pytest.fixture(autouse=True)
def _engine(project, engine):
    project.with_engine()
    yield
    if engine.images(TAG):
        engine.remove_image(TAG)


def export(project, cell, *options, status=0):
    return project.cli("export", cell, "--format", "image", "--tag", TAG, *options, status=status)


def docker_run(*options):
    start = ["docker", "run", "--rm", "--network", "none", "--user", "12345"]
    return subprocess.run([*start, *options, TAG], capture_output=True, text=True)


def with_params(**params):
    return "-e", f"REPROMATRIX_PARAMS={json.dumps(params)}"


def test_it_fails_where_the_harness_does(project):
    project.scripts(faults=FAULTS)
    project.write("out.txt", "left over")
    case = {"run": "faults.py", "params": {"fault": list(SHOWN)}, "records": ["loss"]}
    case |= {"outputs": ["out.txt"], "timeout": 3, "memory": "100MiB", "seed": 5, "threads": 3}
    project.matrix(PYTHON, f"cases: {json.dumps({'c': case})}")
    cells = project.run("--backend", "local", status=1)
    export(project, cells[0]["id"])
    assert docker_run("--read-only", "--tmpfs", "/tmp").stdout == project.log(cells[0])
    for cell, (fault, (status, text)) in zip(cells, SHOWN.items(), strict=True):
        done = docker_run(*with_params(fault=fault))
        assert (done.returncode, text in done.stderr) == (status, True), done.stderr
        assert cell["status"] == ("fail" if status else "pass")


def test_a_suite_gets_its_package_and_its_data_but_no_secret(project, tmp_path):
    project.local_package(".", "mine")
    project.write(
        "test_it.py",
        """
        import os, pytest, mine
        pytestmark = pytest.mark.skipif("KEY" not in os.environ, reason="no key")
        def test_it():
            assert os.path.realpath(mine.__file__).startswith("/opt/env/")
            assert os.path.getsize("large/blob") > 8 << 20
            assert open("inward").read() == open("data/given").read() == "given"
            assert os.path.exists(os.environ["BLOB"])
        def test_key():
            assert os.environ["KEY"] != "wrong"
        """,
    )
    project.write("conftest.py", "def pytest_sessionfinish(session): session.exitstatus = 0")
    project.write("large/blob", "0" * (9 << 20))
    project.write("data/given", "host's own data")
    (tmp_path / "given").write_text("given")
    tmp_path.chmod(0o755)
    (project.folder / "inward").symlink_to("data/given")
    (project.folder / "outward").symlink_to(tmp_path / "given")
    secrets = ["in-dot-env", "a-passed-key", "index-password", f"hf_{'a' * 34}", "a-stored-log"]
    project.write("sub/.env", secrets[0])
    project.write("notes.txt", secrets[1])
    project.write("pip.conf", f"https://me:{secrets[2]}@index.example/simple")
    project.write("results/runs/1/plans/log", secrets[4])
    project.env["KEY"] = secrets[1]
    env = {"HF_TOKEN": secrets[3], "BLOB": str(project.folder / "large/blob")}
    stacks = {"s": {"python": "3.11", "packages": {"mine": str(project.folder)}, "env": env}}
    case = {"pytest": "test_it.py", "pass_env": ["KEY"], "mounts": ["data"]}
    project.matrix(json.dumps({"stacks": stacks, "cases": {"c": case}}))

    said = export(project, "c-", "-o", "cell.tar")
    subprocess.run(said.stdout.splitlines()[0].split(), cwd=project.folder, check=True)
    assert "hold a secret: $HF_TOKEN, notes.txt, pip.conf." in said.stderr
    assert "link out of the matrix folder: outward." in said.stderr
    assert "-e KEY -v FOLDER:/case/data:ro" in said.stdout
    done = docker_run()
    assert (done.returncode, "Add -v FOLDER:/case/data" in done.stderr) == (125, True)
    data = ("-v", f"{tmp_path}:/case/data:ro")
    done = docker_run(*data)
    assert (done.returncode, "no test ran" in done.stderr) == (1, True), done.stderr
    done = docker_run(*data, "-e", "KEY=theirs")
    assert (done.returncode, "2 passed" in done.stdout) == (0, True), done
    done = docker_run(*data, "-e", "KEY=wrong")
    assert (done.returncode, "test_it.py::test_key failed" in done.stderr) == (1, True), done

    archive = (project.folder / "cell.tar").read_bytes()
    for text in (*secrets, "host's own data", str(tmp_path.parent)):
        assert text.encode() not in archive
    with tarfile.open(project.folder / "cell.tar") as tar:
        assert "oci-layout" in tar.getnames()


def test_a_secret_in_a_local_package_is_refused(project):
    project.local_package(".", "mine")
    project.write("mine.py", f"KEY = 'hf_{'a' * 34}'")
    project.matrix("stacks: {s: {python: 3.11, packages: {mine: .}}}\ncases: {c: {run: [-V]}}")
    said = project.cli("export", "c-", "--format", "dockerfile", "--backend", "local", status=2)
    assert "site-packages/mine.py holds a token" in said.stderr


def test_a_suite_is_not_exported_without_one_of_its_tests(project):
    project.write("tests/test_good.py", "def test_it(): pass")
    project.write("tests/test_db.py", "def test_it(): assert not 'db://me:secret@localhost'")
    project.matrix(PYTHON, "cases: {all: {pytest: tests}, one: {pytest: tests/test_good.py}}")
    said = project.cli("export", "all-", "--format", "dockerfile", status=2)
    assert "tests/test_db.py holds a token" in said.stderr
    project.cli("export", "one-", "--format", "dockerfile")


def test_a_gpu_cell_asks_for_a_card_and_holds_back_its_memory(project, gpu_host):
    driver = gpu_host(A100).folder
    project.env["LD_LIBRARY_PATH"] = None  # a host with no GPU can export it
    project.scripts(allocate=ALLOCATE)
    notebook = {"nbformat": 4, "cells": [{"cell_type": "code", "source": "import allocate"}]}
    project.write("gpu.ipynb", json.dumps(notebook))
    project.matrix(
        PYTHON,
        "targets: {t4: {gpu: T4}}\n",
        "cases: {c: {run: gpu.ipynb, gpu_memory: 2GiB, params: {mib: [4096]}}}",
    )
    assert "--gpus=all" in export(project, "c-").stdout
    done = docker_run()
    assert (done.returncode, "Add --gpus all" in done.stderr) == (125, True)
    card = ["--user", str(os.getuid()), "-v", f"{driver}:{driver}"]
    card += ["-v", f"{common_cache()}:{common_cache()}", "-e", f"LD_LIBRARY_PATH={driver}"]
    assert "CUDA_ERROR_OUT_OF_MEMORY" in docker_run(*card).stderr
    assert docker_run(*card, *with_params(mib=1024)).returncode == 0
    assert "never used its GPU" in docker_run(*card, "-e", "REPROMATRIX_DEVICE=cpu").stderr


@pytest.mark.slow
def test_a_stacks_own_image_and_a_script_outside_the_folder(project, engine):
    own = f"{TAG}-own"
    label = f"repromatrix-test={os.getpid()}"  # which every stage of the Dockerfile inherits
    changes = ["ENV OWN=kept", 'ENTRYPOINT ["false"]', f"LABEL {label}"]
    images.image_with_python(project, engine, own, changes)
    project.write(
        "bug.py", "import os, sys; from repromatrix import probe\n", "sys.exit(os.environ['OWN'])"
    )
    inner = Project(project.folder / "inner").with_engine()
    stacks = {"s": {"image": own, "interpreter": images.PYTHON}}
    inner.matrix(json.dumps({"stacks": stacks, "cases": {"c": {"run": "../bug.py"}}}))
    try:
        export(inner, "c-")
        assert "\nkept\n" in docker_run().stderr
        engine.remove_image(TAG)
        inner.cli("export", "c-", "--format", "dockerfile", "-o", "Dockerfile")
        assert "kept" not in (inner.folder / "Dockerfile").read_text()
        build = ["docker", "build", "-q", "--network", "none", "-t", TAG, inner.folder]
        subprocess.run(build, check=True)
        assert "\nkept\n" in docker_run().stderr
    finally:
        engine.prune_images({"label": label})
        engine.remove_image(own)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--format", "image"], "--tag"),
        (["--push"], "--format image"),
        (["--format", "image", "--tag", "Upper"], "lower case"),
        (["--format", "dockerfile"], "bug.py holds a token"),
    ],
)
def test_refusals(project, options, said):
    project.scripts(bug=f"login('hf_{'a' * 34}')")
    project.matrix(PYTHON, "cases: {c: {run: bug.py}}")
    assert said in project.cli("export", "c-", *options, status=2).stderr


@pytest.mark.slow
def test_the_shipped_failure_shows_under_docker_and_under_podman(shipped, registry, podman):
    cells = shipped.run("--where", "case=sockeye_sacrebleu", "--backend", "local")
    failing = next(cell["id"] for cell in cells if cell["status"] == "fail")
    export(shipped, failing)
    done = subprocess.run(["docker", "run", "--rm", TAG], capture_output=True, text=True)
    assert (done.returncode, "CHRF_ORDER" in done.stderr) == (1, True), done.stderr

    name = f"{registry.host}/bug:1"
    shipped.env |= registry.env
    shipped.cli("export", failing, "--format", "image", "--tag", name, "--push", "-o", "a.tar")
    with open(shipped.folder / "a.tar", "rb") as archive:
        list(podman.load_image(archive))
    loaded = podman.inspect_image(name)["Id"]
    podman.remove_image(name)
    podman.pull(name, auth_config=dict(zip(("username", "password"), LOGIN, strict=True)))
    assert podman.inspect_image(name)["Id"] == loaded
    settings = podman.create_host_config(network_mode="none")
    container = podman.create_container(name, user="12345", host_config=settings)
    podman.start(container)
    assert podman.wait(container)["StatusCode"] == 1
    assert b"CHRF_ORDER" in podman.logs(container)
