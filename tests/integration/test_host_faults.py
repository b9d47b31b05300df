"""A disk, an engine or a GPU that fails is our error, and never the case's failure."""

import contextlib
import json
import os
import signal
import socket
import socketserver
import threading

import pytest

from support.gpu_host import ALLOCATE, T4
from support.project import HERE, outcome, wait_until, with_settings

GPU_CASES = "targets: {g: {gpu: T4}}\ncases: {c: {run: allocate.py, params: {%s}}}"


def on_small_disk(project, unshare, folder, size):
    folder.mkdir(exist_ok=True)
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    project.command = [*unshare, "sh", "-c", mount, folder, *project.command]


def test_a_case_that_meets_a_full_disk(project, unshare, tmp_path):
    on_small_disk(project, unshare, tmp_path, "20m")
    project.env["TMPDIR"] = str(tmp_path)
    project.scripts(
        fills="open('big', 'wb').write(bytes(30 << 20))",
        fills_and_tidies="import tempfile; tempfile.TemporaryFile().write(bytes(30 << 20))",
        fails="raise ValueError",
    )
    cases = "{a: {run: fills.py}, b: {run: fills_and_tidies.py}, c: {run: fails.py}}"
    project.matrix(HERE, f"cases: {cases}")
    cells = project.run("-j", "1", status=3)
    assert [outcome(cell) for cell in cells] == ["error", "error", "fail unknown"]
    assert "set TMPDIR" in cells[0]["evidence"]


def test_a_full_results_disk_costs_the_cell_that_does_not_fit(project, unshare):
    on_small_disk(project, unshare, project.folder / "results", "2m")
    project.scripts(talks="print('x' * (3 << 20))", quiet="")
    project.matrix(HERE, "cases: {a: {run: talks.py}, b: {run: quiet.py}}")
    first, second = project.run("-j", "1", status=3)
    assert (outcome(first), outcome(second)) == ("error", "pass")
    assert "No space left" in first["evidence"]


def test_a_full_mount(project, unshare, tmp_path):
    on_small_disk(project, unshare, tmp_path, "2m")
    project.scripts(fills=f"open('{tmp_path}/big', 'wb').write(bytes(3 << 20))")
    project.matrix(HERE, f"cases: {{c: {{run: fills.py, mounts: '{tmp_path}:rw'}}}}")
    assert f"the mount {tmp_path} was full" in project.run(status=3)[0]["evidence"]


def test_records_that_do_not_fit_leave_the_room_to_the_next_cell(project, unshare):
    on_small_disk(project, unshare, project.folder / "results", "2m")
    project.scripts(large="from repromatrix import probe; probe.record('x', range(1 << 19))")
    project.matrix(HERE, "cases: {a: {run: large.py}, b: {run: [-V]}}")
    assert [outcome(cell) for cell in project.run("-j", "1", status=3)] == ["error", "pass"]


def test_a_mount_of_another_owner_works_or_is_our_error(project, backend, tmp_path):
    is_root = os.geteuid() == 0
    os.chown(tmp_path, 1001, 1001) if is_root else tmp_path.chmod(0o500)
    project.with_engine().scripts(writes=f"open('{tmp_path}/made', 'w')")
    project.matrix(
        f"stacks: {{s: {{}}}}\ncases: {{c: {{run: writes.py, mounts: '{tmp_path}:rw'}}}}"
    )
    (cell,) = project.run("--backend", backend, status=0 if is_root else 3)
    assert outcome(cell) == ("pass" if is_root else "error")


def test_reading_a_mapped_file_is_no_lack_of_memory(project, backend):
    with (project.folder / "large.bin").open("wb") as file:
        file.truncate(400 << 20)
    project.with_engine().scripts(
        maps="""
            import mmap, time
            file = open("large.bin")
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            sum(data[n] for n in range(0, len(data), 4096))
            time.sleep(0.3)
        """
    )
    project.matrix("stacks: {s: {}}\ncases: {c: {run: maps.py, memory: 200MiB}}")
    assert outcome(project.run("--backend", backend)[0]) == "pass"


def test_a_full_cache_is_not_remembered(project, unshare, tmp_path):
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    roomy = project.command, dict(project.env)
    on_small_disk(project, unshare, tmp_path, "5m")
    project.env["REPROMATRIX_CACHE"] = str(tmp_path)
    assert outcome(project.run(status=3)[0]) == "error"
    project.command, project.env = roomy
    assert outcome(project.run("--resume")[0]) == "pass"


class Relay(socketserver.ThreadingUnixStreamServer):
    """A socket before the real engine, which can then die or stall for one test alone."""

    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), None)
        self.flowing, self.connections, self.swap = threading.Event(), [], (b"", b"")
        self.flowing.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def finish_request(self, client, address):
        with socket.socket(socket.AF_UNIX) as engine:
            engine.connect(os.environ.get("DOCKER_HOST", "/var/run/docker.sock").split("://")[-1])
            self.connections += [client, engine]
            threading.Thread(target=self._copy, args=(client, engine), daemon=True).start()
            self._copy(engine, client)

    def _copy(self, source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                self.flowing.wait()
                destination.sendall(data.replace(*self.swap))
            destination.shutdown(socket.SHUT_WR)

    def die(self):
        self.shutdown()
        self.socket.close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


@pytest.mark.docker
@pytest.mark.parametrize("fault", ["dies", "stalls"])
def test_an_engine_that_fails_during_a_cell(project, engine, tmp_path, fault):
    relay = Relay(tmp_path / "s")
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/s"
    project.command = with_settings(backends__docker__engine__ANSWERS_IN=5)
    project.scripts(waits=f"import time; open('{tmp_path}/began', 'w'); time.sleep(600)")
    case = f"{{run: waits.py, params: {{n: [1, 2, 3]}}, mounts: '{tmp_path}:rw'}}"
    project.matrix(f"stacks: {{s: {{}}}}\ncases: {{c: {case}}}")
    with project.start("run", "--backend", "docker", "-j", "1", "--json") as run:
        wait_until((tmp_path / "began").exists, 300)
        # The engine lists a container as running a moment after its process has begun.
        (ours,) = wait_until(
            lambda: [c["Id"] for c in engine.containers() if str(tmp_path) in str(c["Mounts"])]
        )
        relay.die() if fault == "dies" else relay.flowing.clear()
        cells = json.loads(run.communicate()[0])["cells"]
    relay.die()
    wait_until(lambda: ours not in [container["Id"] for container in engine.containers()])
    assert (run.returncode, [outcome(cell) for cell in cells]) == (3, ["error"] * 3)
    assert all("no Docker engine answers" in cell["evidence"] for cell in cells)
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    project.with_engine().run()
    wait_until(lambda: ours not in [container["Id"] for container in engine.containers(all=True)])


@pytest.mark.docker
def test_an_image_that_the_container_toolkit_refuses_is_a_result(
    project, engine, gpu_host, tmp_path
):
    gpu_host(T4)
    relay = Relay(tmp_path / "s")
    relay.swap = b"could not select device driver", b"unsatisfied condition: cuda>=9"  # as long
    project.env["DOCKER_HOST"] = f"unix://{tmp_path}/s"
    project.matrix("stacks: {s: {}}\ntargets: {g: {gpu: T4}}\ncases: {c: {run: [-V]}}")
    (cell,) = project.run("--backend", "docker", status=1)
    relay.die()
    assert outcome(cell) == "fail driver-mismatch"


@pytest.mark.parametrize("how", ["lost", "hung"])
def test_a_sick_gpu_costs_one_cell_and_takes_no_more(project, gpu_host, how):
    host = gpu_host(T4, T4)
    project.command = with_settings(hardware__nvml__DEADLINE=3)
    project.scripts(allocate=ALLOCATE)
    project.matrix(HERE, GPU_CASES % "n: [1, 2, 3, 4], seconds: 1.5")
    with project.start("run", "--json") as run:
        wait_until(lambda: list(host.folder.glob(f"{host.uuids[0]}.[0-9]*")))
        host.mark(0, how)
        cells = json.loads(run.communicate()[0])["cells"]
    assert sorted(map(outcome, cells)) == ["error", "pass", "pass", "pass"]
    assert {cell["metrics"].get("visible") for cell in cells} == {None, host.uuids[1]}


def test_nvml_that_hangs_from_the_start(project, gpu_host):
    gpu_host(T4).mark(0, "hung")
    project.command = with_settings(hardware__nvml__DEADLINE=1)
    project.scripts(allocate=ALLOCATE)
    project.matrix(HERE, GPU_CASES % "")
    assert "NVML gave no answer" in project.run(status=3)[0]["evidence"]


def test_an_occupied_gpu_is_passed_over_and_else_an_error(project, gpu_host):
    host = gpu_host(T4, T4)
    host.occupy(0, 14_000)
    host.occupy(1, 500)  # a desktop
    project.command = with_settings(hardware__nvml__GRACE=0.5)
    project.scripts(allocate=ALLOCATE)
    project.matrix(HERE, GPU_CASES % "n: [1, 2], mib: 4096")
    assert [cell["metrics"]["visible"] for cell in project.run()] == [host.uuids[1]] * 2
    host.occupy(1, 14_000)
    cells = project.run(status=3)
    assert [outcome(cell) for cell in cells] == ["error", "error"]
    assert "occupied" in cells[0]["evidence"]


def test_a_gpu_taken_during_a_cell_is_not_the_cases_oom(project, gpu_host):
    host = gpu_host(T4)
    project.command = with_settings(hardware__nvml__GRACE=0.5)
    taken = host.folder / f"{host.uuids[0]}.{os.getpid()}"
    project.write(
        "allocate.py", f"with open('{taken}', 'w') as f: f.write('{14 << 30}')\n", ALLOCATE
    )
    project.matrix(HERE, GPU_CASES % "mib: 4096")
    assert "occupied" in project.run(status=3)[0]["evidence"]


def test_a_lease_has_a_deadline_and_ends_with_a_killed_harness(project, gpu_host):
    host = gpu_host(T4)
    project.scripts(allocate=ALLOCATE)
    project.matrix(HERE, GPU_CASES % "seconds: [0, 600]")
    with project.start("run", "--where", "seconds=600") as holder:
        wait_until(lambda: list(host.folder.glob(f"{host.uuids[0]}.[0-9]*")))
        project.command = with_settings(hardware__inventory__DEADLINE=1)
        assert (
            "Other runs have held" in project.run("--where", "seconds=0", status=3)[0]["evidence"]
        )
        holder.send_signal(signal.SIGKILL)
        holder.communicate()
    assert outcome(project.run("--where", "seconds=0")[0]) == "pass"
