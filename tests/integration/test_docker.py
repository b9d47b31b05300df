"""The Docker backend, on a real engine."""

import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path

import docker
import psutil
import pytest

from repromatrix.backends.base import Launch
from repromatrix.backends.docker.engine import OWNER_LABEL, Engine, create_container, gpu_request
from repromatrix.errors import HarnessError
from support import images
from support.engines import running_podman
from support.gpu_host import ALLOCATE, T4
from support.project import outcome, wait_until

PYTHON = "stacks: {py: {python: 3.11}}\n"


def containers_of(engine, marker):
    """What the engine records of the containers whose command has `marker` in it."""
    found = []
    for container in engine.containers(all=True, filters={"label": OWNER_LABEL}):
        if marker in container["Command"]:
            with contextlib.suppress(docker.errors.NotFound):
                found.append(engine.inspect_container(container["Id"]))
    return found


def test_without_an_engine_auto_says_why_it_is_local_and_docker_is_an_error(project):
    project.matrix(PYTHON, "cases: {c: {run: [-c, pass]}}")
    assert "backend: local, which is no sandbox, because no Docker" in project.cli("run").stderr
    (cell,) = project.run("--backend", "docker", status=3)
    assert cell["status"] == "error"
    project.matrix("stacks: {s: {image: mine}}\ncases: {c: {run: [-c, pass]}}")
    assert project.run(status=3)[0]["status"] == "error"


@pytest.mark.docker
def test_a_container_is_closed_in_and_ends_even_if_the_harness_is_killed(project, engine):
    project.with_engine().scripts(waits_to_be_inspected="import time; time.sleep(600)")
    project.matrix(PYTHON, "cases: {c: {run: waits_to_be_inspected.py}}")
    with project.start("run") as run:
        (container,) = wait_until(lambda: containers_of(engine, "waits_to_be_inspected"), 300)
        run.send_signal(signal.SIGKILL)
        assert any("backend: docker" in line for line in run.stderr)
    host = container["HostConfig"]
    assert container["Config"]["User"] == f"{os.getuid()}:{os.getgid()}"
    assert (host["NetworkMode"], host["Init"], host["DeviceRequests"]) == ("none", True, None)
    assert host["ShmSize"] >= 1 << 30
    wait_until(lambda: not containers_of(engine, "waits_to_be_inspected"))


@pytest.mark.docker
@pytest.mark.parametrize("killed", ["with its children", "with its reaper"])
def test_a_container_does_not_outlast_a_harness_killed(project, engine, killed):
    marker = killed.replace(" ", "_")
    project.with_engine().scripts(**{marker: "import time; time.sleep(600)"})
    project.matrix(PYTHON, f"cases: {{c: {{run: {marker}.py}}, next: {{run: [-V]}}}}")
    with project.start("run", "--where", "case=c") as run:
        (container,) = wait_until(lambda: containers_of(engine, marker), 300)
        project.run("--where", "case=next")
        assert containers_of(engine, marker), "a living harness keeps its containers"
        others = psutil.Process(run.pid).children(recursive=True)
        if killed == "with its reaper":
            owner = container["Config"]["Labels"][OWNER_LABEL].partition("-")[0]
            others = [
                p for p in psutil.process_iter(["cmdline"]) if owner in (p.info["cmdline"] or ())
            ]
        for process in (*others, run):
            process.kill()
    if killed == "with its reaper":
        project.run("--where", "case=next")
    wait_until(lambda: not containers_of(engine, marker))


@pytest.mark.docker
def test_mounts_are_read_only_unless_asked(project, engine, tmp_path):
    for name in ("in", "out"):
        (tmp_path / name).mkdir()
    project.with_engine().scripts(
        c=f"""
        import os
        open("{tmp_path}/out/made", "w").close()
        assert os.path.isdir("{tmp_path}/in") and not os.access("{tmp_path}/in", os.W_OK)
        assert not os.path.exists("{project.folder}/matrix.yaml")
        """
    )
    project.matrix(
        PYTHON, f"cases: {{c: {{run: c.py, mounts: [{tmp_path}/in, '{tmp_path}/out:rw']}}}}"
    )
    assert outcome(project.run("--backend", "docker")[0]) == "pass"
    assert (tmp_path / "out" / "made").stat().st_uid == os.getuid()


@pytest.mark.docker
def test_the_engine_is_asked_for_the_leased_gpus_by_uuid(project, engine, gpu_host):
    # The engine's own record of the request, from a container that is created and not started.
    ours, parts = Engine(), "NVIDIA_DRIVER_CAPABILITIES"
    for asked, given in (({}, "compute,utility"), ({parts: "all"}, "all")):
        launch = Launch(["true"], project.folder, asked, "test", gpus=["GPU-1", "GPU-2"])
        with ours.api:
            created = create_container(ours, os.environ["REPROMATRIX_BASE_IMAGE"], launch)
        record = engine.inspect_container(created)
        engine.remove_container(created)
        (request,) = record["HostConfig"]["DeviceRequests"]
        assert (request["DeviceIDs"], request["Count"]) == (["GPU-1", "GPU-2"], 0)
        assert request["Capabilities"] == [["gpu"]]
        assert f"{parts}={given}" in record["Config"]["Env"]

    # And a whole run reaches the engine with it. No runtime can supply a made-up GPU.
    gpu_host(T4)
    project.with_engine().matrix(PYTHON, "cases: {c: {run: [-c, pass]}}")
    cpu, gpu = project.run("--backend", "docker", status=3)
    assert (cpu["status"], gpu["status"]) == ("pass", "error")
    assert "Docker could not start the container" in gpu["evidence"]


@pytest.mark.docker
def test_an_image_is_used_as_it_is(project, engine):
    project.with_engine().scripts(
        d="import os; assert (os.environ['OWN'], os.environ['ADDED']) == ('kept', 'too')",
    )
    name = f"repromatrix:own-{os.getpid()}"
    images.image_with_python(project, engine, name, ["ENV OWN=kept", 'ENTRYPOINT ["false"]'])
    stacks = {
        "named": {
            "image": name,
            "interpreter": images.PYTHON,
            "env": {"ADDED": "too"},
        },
        "bare": {"image": name, "interpreter": "/no/python"},
    }
    project.matrix(json.dumps({"stacks": stacks, "cases": {"d": {"run": "d.py"}}}))
    try:
        named, bare = project.run(status=3)
    finally:
        engine.remove_image(name)
    assert (outcome(named), named["observed"]["image"]) == ("pass", name)
    assert outcome(bare) == "unavailable"


@pytest.mark.docker
def test_podman_is_asked_in_its_own_way_or_refused(engine):
    ours = Engine()
    with ours.api:
        ours.podman = "5.6.1"
        request = gpu_request(ours, ["GPU-1"])
        assert (request.driver, request.device_ids) == ("cdi", ["nvidia.com/gpu=GPU-1"])
        ours.podman = "4.9.4-rhel"
        with pytest.raises(HarnessError, match=r"Podman 5\.4 or newer"):
            gpu_request(ours, ["GPU-1"])


@pytest.mark.docker
def test_auto_passes_over_an_engine_that_gives_no_gpu(project, engine, gpu_host):
    gpu_host(T4)
    project.scripts(c=ALLOCATE)
    project.with_engine().matrix(PYTHON, "cases: {c: {run: c.py}}")
    done = project.cli("run", "--json")
    assert "local, which is no sandbox, because Docker's containers get no GPU" in done.stderr
    cpu, gpu = json.loads(done.stdout)["cells"]
    assert (cpu["observed"]["backend"], gpu["observed"]["gpu_used"]) == ("local", True)
    assert "backend: local" in project.cli("shell", gpu["id"], input="").stderr
    assert project.run("--where", "target=cpu")[0]["observed"]["backend"] == "docker"
    project.matrix(PYTHON, "targets: {cpu: {}, other: {gpu: H100}}\n", "cases: {c: {run: c.py}}")
    assert project.run()[0]["observed"]["backend"] == "docker"

    project.matrix("untrusted: true\n", PYTHON, "cases: {c: {run: c.py}}")
    cpu, gpu = project.run(status=3)
    assert (cpu["observed"]["backend"], gpu["status"]) == ("docker", "error")


@pytest.mark.docker
@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to run Podman in namespaces")
def test_podman_without_catatonit_says_what_to_install(project, engine, registry, unshare):
    hide = 'mount -t tmpfs none /usr/libexec; mount --bind /dev/null "$(command -v catatonit)"'
    without = [*unshare, "sh", "-c", f'{hide}; exec "$@"', "sh", *unshare]
    project.matrix(PYTHON, "cases: {c: {run: [-c, pass]}}")
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        running_podman(Path(folder), without, registry) as podman,
    ):
        list(podman.load_image(engine.get_image(os.environ["REPROMATRIX_BASE_IMAGE"])))
        project.env["DOCKER_HOST"] = podman.address
        advice = "Install the package catatonit"
        assert advice in project.run("--backend", "docker", status=3)[0]["evidence"]
        assert advice in project.cli("run").stderr
        (finding,) = (f for f in project.json("doctor")["findings"] if advice in f["detail"])
        assert "BASE_IMAGE" not in str(finding["fix"])
