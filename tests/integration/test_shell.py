"""`shell`, on both backends, through pipes and on a terminal."""

import contextlib
import fcntl
import os
import pty
import select
import signal
import struct
import termios

import psutil
import pytest

from repromatrix.backends.docker.engine import OWNER_LABEL
from repromatrix.hardware.inventory import LEASES
from support.gpu_host import T4
from support.project import HERE, wait_until


@pytest.fixture
def shell(project, backend):
    """The arguments that open a built cell's shell."""
    project.scripts(c="from repromatrix import probe\nprobe.record('size', probe.param('size'))")
    project.matrix(
        "stacks: {s: {python: 3.11, env: {MODE: fast}}}\n",
        "cases: {c: {run: c.py, params: {size: 7}}}",
    )
    project.env["SECRET"] = "not for cells"
    if backend == "docker":
        project.with_engine()
    return "shell", "c-", "--backend", backend


def leftovers(owner, backend, request):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            found += [process] * (process.environ().get("REPROMATRIX_OWNER") == owner)
    if backend == "docker":
        label = {"label": f"{OWNER_LABEL}={owner}"}
        found += request.getfixturevalue("engine").containers(all=True, filters=label)
    return found


def test_piped_commands_run_as_the_case_would_and_nothing_outlives_them(
    project, shell, backend, request
):
    commands = """
        echo $REPROMATRIX_OWNER; echo "$MODE-$SECRET"; echo aside >&2
        python -c 'import sys; print(sys.version[:4])'; python c.py; echo changed > c.py
        setsid sleep 600 >/dev/null 2>&1 &
        (exit 7)
    """
    done = project.cli(*shell, input=commands, status=7)
    owner, *lines = done.stdout.splitlines()
    assert lines == ["fast-", "3.11", "[record] size = 7"]
    assert "python c.py\naside" in done.stderr
    assert "changed" not in (project.folder / "c.py").read_text()
    assert not leftovers(owner, backend, request)


def test_pip_and_python_are_the_cells(project, index, shell):
    index.add("lib", "1.0")
    project.matrix("stacks: {s: {python: 3.11, packages: {lib: any}}}\ncases: {c: {run: c.py}}")
    commands = "pip3 freeze; python -c 'import lib; print(lib.__version__)'"
    listed = project.cli(*shell, input=commands).stdout.split()
    assert listed == ["lib==1.0", "1.0"]


def test_a_killed_harness_takes_its_shell_along(project, shell, backend, request):
    with project.start(*shell) as process:
        print("echo $REPROMATRIX_OWNER; sleep 600", file=process.stdin, flush=True)
        owner = process.stdout.readline().strip()
        assert leftovers(owner, backend, request)
        process.send_signal(signal.SIGKILL)
        wait_until(lambda: not leftovers(owner, backend, request))


def test_on_a_terminal_it_has_a_prompt_a_size_and_ctrl_c(project, shell):
    ours, theirs = pty.openpty()
    modes, screen = termios.tcgetattr(ours), bytearray()

    def resize(lines, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def answers(keys, text):
        os.write(ours, keys)
        while text not in screen:
            assert select.select([ours], [], [], 300)[0], screen
            screen.extend(os.read(ours, 4096))
        del screen[: screen.index(text) + len(text)]

    def take_terminal():
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY)

    resize(31, 101)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    with project.start(*shell, preexec_fn=take_terminal, **streams) as process:
        try:
            answers(b"", b") $ ")
            answers(b"stty size\n", b"31 101")
            resize(42, 77)
            answers(b"until [ \"$(stty size)\" != '31 101' ]; do :; done; stty size\n", b"42 77")
            # Short sleeps, since Python misses a signal that comes just before a blocking call.
            waits = b"import time; print(111 * 3); [time.sleep(0.01) for _ in iter(int, 1)]"
            answers(b"python -c '" + waits + b"'\n", b"333")
            answers(b"\x03", b") $ ")
            answers(b"exit 5\n", b"exit")
            assert process.wait(120) == 5
            assert termios.tcgetattr(ours) == modes
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_a_gpu_cell_holds_its_gpu_while_the_shell_is_open(project, gpu_host):
    (uuid,) = gpu_host(T4).uuids
    project.matrix(HERE, "targets: {t4: {gpu: T4}}\ncases: {c: {run: [-c, pass]}}")
    commands = f"echo $CUDA_VISIBLE_DEVICES; flock -n {LEASES / uuid} true || echo held"
    assert project.cli("shell", "c", input=commands).stdout.split() == ["0", "held"]


def test_a_cell_that_cannot_be_opened_says_why(project):
    project.matrix(HERE, "targets: {t4: {gpu: T4}}\ncases: {c: {run: [-c, pass]}}")
    assert "cannot run here" in project.cli("shell", "c", status=3).stderr
    assert "There is no cell 'x'" in project.cli("shell", "x", status=2).stderr
