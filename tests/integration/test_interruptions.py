"""Signals at any moment, torn files, and two runs at once."""

import json
import os
import random
import secrets
import signal
import time

import psutil
import pytest

from support.gpu_host import ALLOCATE, T4
from support.project import HERE, outcome, wait_until

# Its detached grandchild keeps the output open, and has shed the harness's variables.
STUBBORN = """
    import os, subprocess, sys, time
    from repromatrix import probe

    if probe.param("n") and os.path.exists("state/hold"):
        sleep = [sys.executable, "-c", "import time; time.sleep(600)", open("state/hold").read()]
        subprocess.Popen(sleep, env={}, start_new_session=True)
        time.sleep(600)
"""


def marked(token):
    return [p for p in psutil.process_iter(["cmdline"]) if token in (p.info["cmdline"] or ())]


def stored(project):
    return sorted(project.folder.glob("results/runs/*/cells/*.json"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind_and_loses_nothing(project, backend, number, request):
    token = secrets.token_hex(8)
    project.scripts(stubborn=STUBBORN)
    project.write("state/hold", token)
    case = "{run: stubborn.py, params: {n: [0, 1]}, mounts: state}"
    project.matrix(f"stacks: {{s: {{}}}}\ncases: {{c: {case}}}")
    options = ["--backend", backend, "-j", "1"]
    project.command = ["sh", "-c", 'trap "" INT; exec "$@"', "sh", *project.command]  # as with &
    with project.with_engine().start("run", *options) as run:
        wait_until(lambda: marked(token), 300)
        if number == signal.SIGKILL:  # the first result is synced while the second cell starts
            wait_until(lambda: stored(project))
        run.send_signal(number)
        run.communicate()
    wait_until(lambda: not marked(token))
    if backend == "docker":
        engine = request.getfixturevalue("engine")
        ours = str(project.folder.name)
        wait_until(lambda: not any(ours in str(c) for c in engine.containers(all=True)))
    (finished,) = stored(project)
    assert [outcome(c) for c in project.json("report", status=3)["cells"]] == ["pass", "not-run"]
    (project.folder / "state/hold").unlink()
    assert [outcome(cell) for cell in project.run("--resume", *options)] == ["pass", "pass"]
    assert len(stored(project)) == 2
    assert finished.exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_a_build_leaves_no_half_of_it(project, tmp_path, number):
    token = secrets.token_hex(8)
    backend = f"""
        import os, sys
        def prepare_metadata_for_build_wheel(folder, config_settings=None):
            os.mkdir(folder + "/slow-1.0.dist-info")
            with open(folder + "/slow-1.0.dist-info/METADATA", "w") as file:
                file.write("Metadata-Version: 2.1\\nName: slow\\nVersion: 1.0\\n")
            return "slow-1.0.dist-info"
        def build_wheel(*arguments, **options):
            os.execv(sys.executable, ["python", "-c", "import time; time.sleep(600)", "{token}"])
    """
    project.write("slow/backend.py", backend)
    system = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
    project.write("slow/pyproject.toml", system)
    project.matrix("stacks: {s: {packages: {slow: ./slow}}}\ncases: {c: {run: [-V]}}")
    cache = project.own_cache(tmp_path)

    def half_built():
        return [prefix for prefix in cache.glob("envs/*") if not (prefix / ".complete").exists()]

    with project.start("run") as run:
        wait_until(lambda: marked(token), 300)
        assert half_built()
        run.send_signal(number)
        run.communicate()
    wait_until(lambda: not marked(token) and not half_built())


def test_kills_at_random_moments_add_up_to_one_whole_run(project, gpu_host):
    gpu_host(T4)
    project.scripts(allocate=ALLOCATE)
    project.matrix(
        HERE, f"cases: {{c: {{run: allocate.py, params: {{n: {list(range(10))}, seconds: 0.1}}}}}}"
    )
    chance, again = random.Random(0), []
    for number in [signal.SIGKILL, signal.SIGINT, signal.SIGTERM, signal.SIGKILL]:
        before = len(stored(project))
        with project.start("run", "--run-id", "one", *again) as run:
            wait_until(lambda: len(stored(project)) > before or run.poll() is not None)  # noqa: B023
            time.sleep(chance.random() / 5)
            run.send_signal(number)
            assert "Traceback" not in run.communicate()[1]
        again = ["--resume"]
    assert [outcome(cell) for cell in project.run("--resume")] == ["pass"] * 20
    assert len(stored(project)) == 20


@pytest.mark.parametrize("kind", ["cells", "records"])
def test_resume_mends_what_is_torn(project, kind):
    project.scripts(records="from repromatrix import probe; probe.record('x', [1.0] * 99)")
    project.matrix(HERE.replace("}}", ", env: {N: [1, 2, 3]}}}"), "cases: {c: {run: records.py}}")
    victim = project.run()[1]["id"]
    (path,) = project.folder.glob(f"results/runs/*/{kind}/{victim}*")
    os.truncate(path, 150)
    said = project.cli("report", status=3).stdout
    assert path.name in said.replace("\n", "")
    assert "Not as expected" not in said
    assert project.run("--resume")[1]["divergence"]["verdict"] == "identical"
    assert len(stored(project)) == 4


def test_two_runs_share_the_cache_the_lock_and_the_results(project, index):
    version = f"1.{secrets.randbelow(10**9)}"  # so that neither finds it built
    index.add("lib", version)
    project.scripts(uses="import lib")
    project.matrix(
        "stacks: {s: {packages: {lib: any}}}\ncases: {c: {run: uses.py, params: {n: [1, 2]}}}"
    )
    with project.start("run", "--json") as first, project.start("run", "--json") as second:
        documents = [json.loads(run.communicate()[0]) for run in (first, second)]
    assert [outcome(cell) for document in documents for cell in document["cells"]] == ["pass"] * 4
    assert documents[0]["run"] != documents[1]["run"]
    assert version in (project.folder / "matrix.lock").read_text()
