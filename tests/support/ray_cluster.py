"""A three-node Ray cluster, and the commands of `test_ray.py` against it.

Ray asks cloud metadata addresses whatever it is told, so this runs only in a network namespace
with nothing but loopback. The nodes cannot see the project's folder.
"""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

ADDRESS = "127.0.0.1:6379"
RAY = Path(sys.executable).with_name("ray")


def start_node(number, variables, project, temp):
    options = ["--block", "--num-cpus=1", "--object-store-memory=100000000"]
    options += [
        f"--min-worker-port={20000 + number * 1000}",
        f"--max-worker-port={20900 + number * 1000}",
    ]
    options += (
        [f"--address={ADDRESS}"]
        if number
        else ["--head", "--include-dashboard=false", f"--temp-dir={temp}"]
    )
    hide = 'mount -t tmpfs none "$0" && exec "$@"'
    command = [
        "unshare",
        "--mount",
        "sh",
        "-c",
        hide,
        project,
        RAY,
        "start",
        "--node-ip-address=127.0.0.1",
        *options,
    ]
    env = {name: value for name, value in (os.environ | variables).items() if value is not None}
    node = subprocess.Popen(
        command, env=env, cwd="/", stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    said = ""
    while "Ray runtime started" not in said:
        said += node.stdout.readline() or sys.exit(said)
    return psutil.Process(node.pid), node


def kill(node):
    for process in [node, *node.children(recursive=True)]:
        if process.is_running():
            process.kill()


def run(*arguments, meanwhile=lambda: None):
    command = [sys.executable, "-m", "repromatrix", "run", "--json", "--ray", ADDRESS, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        meanwhile()
        return json.loads(process.communicate(timeout=300)[0]) | {"status": process.returncode}


def start_cluster(nodes_variables, temp):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_AUTH_MODE="disabled")
    os.environ.update(RAY_health_check_period_ms="1000", RAY_health_check_initial_delay_ms="0")
    return [
        start_node(n, variables, os.getcwd(), temp) for n, variables in enumerate(nodes_variables)
    ]


def main(nodes_variables, temp):
    started = start_cluster(nodes_variables, temp)

    def kill_the_workers():
        marks = [Path(variables["LD_LIBRARY_PATH"], "running") for variables in nodes_variables]
        give_up = time.monotonic() + 120
        while not all(mark.exists() for mark in marks) and time.monotonic() < give_up:
            time.sleep(0.1)
        Path(temp, "killed").touch()
        for node, _ in started[1:]:
            kill(node)

    spread = run("--where", "case=spread")
    print(json.dumps([spread, run("--where", "case=lost", meanwhile=kill_the_workers)]))


if __name__ == "__main__":
    if sys.argv[3:]:  # the options of one run
        nodes = start_cluster(json.loads(sys.argv[1]), sys.argv[2])
        print(json.dumps(run(*sys.argv[3:])))
    else:
        main(json.loads(sys.argv[1]), sys.argv[2])
