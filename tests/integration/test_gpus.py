"""The GPU path, through the real NVML binding, on a stand-in driver."""

import itertools
import json
import os

import pytest

from support.gpu_host import A100, ALLOCATE, DRIVER_NOT_LOADED, H100, T4, VERSION_MISMATCH
from support.project import HERE, outcome, wait_until

TARGETS = """
    targets:
      cpu: {}
      t4: {gpu: T4, driver: 535}
      t4-old: {gpu: T4, driver: "<500"}
      ampere: {gpu: sm_80}
      h100: {gpu: H100}
      any: {gpu: any}
"""
ONE_T4 = "targets: {t4: {gpu: T4}}\n"


@pytest.fixture(autouse=True)
def _scripts(project):
    project.scripts(allocate=ALLOCATE, idle="")


def by_target(project, *arguments, status=0):
    project.matrix(HERE, TARGETS, "cases: {c: {run: allocate.py}}")
    return {cell["target"]: cell for cell in project.run(*arguments, status=status)}


@pytest.mark.parametrize("options", [{}, {"init_error": DRIVER_NOT_LOADED}])
def test_without_a_gpu_its_cells_do_not_run_and_the_summary_says_so(project, gpu_host, options):
    gpu_host(**options)
    cells = by_target(project)
    assert [cell["status"] for cell in cells.values()] == ["pass"] + ["not-run"] * 5
    assert cells["t4"]["expected"] is None
    assert "No GPU cell ran: this host has no NVIDIA" in project.cli("report").stdout
    assert "t4 has 1 cell not run" in project.cli("report", "--require", "t4", status=3).stdout
    assert "no cell ran" in project.cli("run", "--where", "gpu=any", status=3).stdout


def test_a_broken_driver_is_our_error(project, gpu_host):
    gpu_host(T4, init_error=VERSION_MISMATCH)
    cells = by_target(project, status=3)
    assert [cell["status"] for cell in cells.values()] == ["pass"] + ["error"] * 5
    assert "driver is broken" in cells["t4"]["evidence"]


def test_targets_match_by_model_capability_and_driver(project, gpu_host):
    t4, a100 = gpu_host(T4, A100).uuids
    cells = by_target(project)
    assert {name: cell["metrics"].get("visible") for name, cell in cells.items()} == {
        "cpu": None,
        "t4": t4,
        "t4-old": None,
        "ampere": a100,
        "h100": None,
    }  # and `any` ran as `t4`
    assert [cells[name]["metrics"]["variable"] for name in ("cpu", "t4", "ampere")] == [
        "",
        "0",
        "1",
    ]
    assert cells["t4-old"]["evidence"] == "this host's driver is 535.104.05, not <500"
    assert cells["h100"]["status"] == "not-run"
    seen = cells["ampere"]["observed"]
    assert (seen["gpu"], seen["driver"], seen["gpu_used"]) == (A100[3], "535.104.05", True)
    assert cells["t4"]["metrics"]["peak_gpu_bytes"] == (1024 + 300) << 20
    assert cells["t4"]["divergence"]["verdict"] == "identical"
    planned = project.json("plan")["targets"]
    assert [t["name"] for t in planned if t["runnable"]] == ["cpu", "t4", "ampere"]


def test_without_targets_each_model_gets_one(project, gpu_host):
    gpu_host(T4, H100, T4)
    project.matrix(HERE, "cases: {c: {run: allocate.py}}")
    assert [t["name"] for t in project.json("plan")["targets"]] == ["cpu", "t4", "h100-80gb-hbm3"]


def test_visible_devices_are_counted_as_cuda_counts_them(project, gpu_host):
    t4, _ = gpu_host(T4, H100).uuids
    project.matrix(HERE, "cases: {c: {run: allocate.py}}")
    for setting, expected in (("0", ["h100-80gb-hbm3"]), (t4, ["t4"]), ("-1", [])):
        project.env["CUDA_VISIBLE_DEVICES"] = setting
        assert [t["name"] for t in project.json("plan")["targets"]] == ["cpu", *expected]
    project.env |= {"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_ID": "7"}  # which counts by PCI bus
    assert [t["name"] for t in project.json("plan")["targets"]] == ["cpu", "t4"]


def test_one_cell_to_a_gpu_across_two_runs(project, gpu_host):
    uuids = gpu_host(T4, T4).uuids
    project.matrix(HERE, ONE_T4, "cases: {c: {run: allocate.py, params: {n: [1, 2, 3, 4]}}}")
    runs = [project.start("run", "--json") for _ in range(2)]
    used = [c["metrics"] for run in runs for c in json.loads(run.communicate()[0])["cells"]]
    assert len(used) == 8
    assert {metrics["visible"] for metrics in used} == set(uuids)
    for a, b in itertools.combinations(used, 2):
        assert a["visible"] != b["visible"] or a["ended"] < b["began"] or b["ended"] < a["began"]


def test_several_gpus_for_one_cell_are_of_one_model(project, gpu_host):
    first, _, second = gpu_host(T4, A100, T4).uuids
    project.matrix(
        HERE,
        "targets: {any: {gpu: any}}\n",
        "cases: {two: {run: allocate.py, gpus: 2}, three: {run: allocate.py, gpus: 3}}",
    )
    cells = project.by_case(status=0)
    assert cells["two"]["metrics"]["visible"] == f"{first},{second}"
    assert cells["two"]["metrics"]["devices"] == 2
    assert cells["three"]["evidence"] == "the case needs 3 GPUs, and this host has 2 alike"


@pytest.mark.parametrize("process_list", [True, False])
def test_a_gpu_cell_must_use_its_gpu(project, gpu_host, process_list):
    gpu_host(T4, process_list=process_list)
    project.matrix(
        HERE,
        ONE_T4,
        """
        cases:
          idle: {run: idle.py}
          brief: {run: allocate.py, params: {seconds: 0}}
          long: {run: allocate.py, params: {seconds: 1}}
          not_python: {run: ["true"]}
          only_a_context: {run: allocate.py, params: {mib: 0}}
        """,
    )
    cells = project.by_case(status=1)
    assert {name: (outcome(c), c["observed"]["gpu_used"]) for name, c in cells.items()} == {
        "idle": ("fail no-gpu", False),
        "brief": ("pass", True),
        "long": ("pass", True),
        "not_python": ("pass", None),
        "only_a_context": ("fail no-gpu", False),
    }
    assert "empty context" in cells["only_a_context"]["evidence"]
    assert "1.00 GiB more" in cells["brief"]["observed"]["gpu_evidence"]
    assert "not known whether" in cells["not_python"]["notes"][0]
    assert cells["long"]["metrics"]["peak_gpu_bytes"] == (1024 + 300) << 20


def test_gpu_memory_makes_a_large_card_stand_in_for_a_small_one(project, gpu_host):
    gpu_host(H100)
    project.matrix(
        HERE, "cases: {c: {run: allocate.py, gpu_memory: 2GiB, params: {mib: [1, 2000]}}}"
    )
    assert [(outcome(cell), cell["emulated"]) for cell in project.run(status=1)] == [
        ("pass", False),
        ("pass", True),
        ("pass", False),
        ("fail gpu-oom", True),
    ]
    assert "fail gpu-oom emulated" in project.cli("report", status=1).stdout


def test_gpu_memory_leaves_the_small_card_itself_alone(project, gpu_host):
    gpu_host(T4)
    case = "{run: allocate.py, gpu_memory: 14.76GiB, params: {mib: 14600}}"
    project.matrix(HERE, ONE_T4, f"cases: {{c: {case}}}")
    assert [(outcome(cell), cell["emulated"]) for cell in project.run()] == [("pass", False)]


def test_a_neighbours_memory_is_not_the_cells_on_an_old_driver(project, gpu_host):
    host = gpu_host(T4, driver="470.256.02")
    project.matrix(HERE, ONE_T4, "cases: {c: {run: allocate.py, params: {seconds: 2}}}")
    with project.start("run", "--json") as run:
        wait_until(lambda: list(host.folder.glob("GPU-*")))
        host.occupy(0, 500)
        (cell,) = json.loads(run.communicate()[0])["cells"]
    assert cell["metrics"]["peak_gpu_bytes"] == (1024 + 300) << 20


def test_what_the_driver_reserves_does_not_make_a_gpu_occupied(project, gpu_host):
    gpu_host(T4).occupy(0, 1400)  # under a tenth, but not with the reserve
    project.matrix(HERE, ONE_T4, "cases: {c: {run: allocate.py}}")
    assert outcome(project.run()[0]) == "pass"


@pytest.mark.parametrize(("process_list", "peak"), [(True, (1024 + 300) << 20), (False, None)])
def test_a_gpu_that_shares_the_hosts_memory(project, gpu_host, process_list, peak):
    gpu_host((12, 1, 16000, "NVIDIA GB10"), process_list=process_list).mark(0, "unified")
    project.matrix(HERE, "cases: {c: {run: allocate.py}}")
    _, cell = project.run()
    assert (outcome(cell), cell["metrics"].get("peak_gpu_bytes")) == ("pass", peak)


def test_a_gpu_in_mig_mode_takes_no_cell_and_shifts_no_number(project, gpu_host):
    host = gpu_host(A100, A100)
    host.mark(0, "sliced")
    project.env["CUDA_VISIBLE_DEVICES"] = "1"
    assert by_target(project)["ampere"]["metrics"]["visible"] == host.uuids[1]
    host.mark(1, "sliced")
    assert "MIG mode" in by_target(project)["ampere"]["evidence"]


def test_a_gpu_that_vanishes_is_our_error(project, gpu_host):
    host = gpu_host(T4)
    project.matrix(HERE, ONE_T4, "cases: {c: {run: allocate.py, params: {seconds: 60}}}")
    with project.start("run", "--json") as run:
        wait_until(lambda: list(host.folder.glob("GPU-*")))
        host.mark(0, "lost")
        (cell,) = json.loads(run.communicate()[0])["cells"]
    assert (run.returncode, cell["status"]) == (3, "error")
    assert "GPU is lost" in cell["evidence"]


def test_a_warning_at_start_up_is_not_taken_for_a_helpers_reply(project, gpu_host, tmp_path):
    gpu_host(A100)
    (tmp_path / "sitecustomize.py").write_text("import wrapt_which_is_missing")
    # The first makes Python warn, and the second the loader.
    project.env |= {"PYTHONPATH": str(tmp_path), "LD_PRELOAD": str(tmp_path / "missing.so")}
    project.matrix(
        HERE,
        """
        targets: {a100: {gpu: A100}}
        cases:
          small: {run: allocate.py, gpu_memory: 2GiB, params: {mib: 4096}}
          only_a_context: {run: allocate.py, params: {mib: 0}}
        """,
    )
    assert list(map(outcome, project.run(status=1))) == ["fail gpu-oom", "fail no-gpu"]


def test_a_cell_gets_nvidia_smi_from_the_users_path_and_nothing_else(project, gpu_host, tmp_path):
    gpu_host(T4)
    for name in ("nvidia-smi", "neighbour"):
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)
    project.env["PATH"] = f"{os.environ['PATH']}:{tmp_path}"
    script = "nvidia-smi && ! command -v neighbour && python allocate.py"
    project.matrix(HERE, ONE_T4, f"cases: {{c: {{run: [sh, -c, '{script}']}}}}")
    assert outcome(project.run()[0]) == "pass"


def test_compiled_kernels_are_kept_and_no_cell_can_spoil_them(project, gpu_host):
    gpu_host(T4)
    jit = """
        import os, pathlib, time, allocate
        from repromatrix import probe
        cache, step = pathlib.Path(os.environ["CUDA_CACHE_PATH"]), probe.param("step", "look")
        probe.metric("found", str({p.name: p.read_text() for p in cache.rglob("*") if p.is_file()}))
        if step == "compile":
            for _ in range(10):  # for longer than the timeout
                (cache / "kernel").write_text("good")
                time.sleep(0.5)
        elif step == "spoil":
            (cache / "kernel").write_text("bad")
            (cache / "link").symlink_to(os.path.abspath(__file__))
        elif step == "hang":
            (cache / "torn").write_text("go")
            time.sleep(60)
    """
    project.scripts(jit=jit, other=jit)
    project.matrix(
        HERE,
        ONE_T4,
        """
        cases:
          jit: {run: jit.py, timeout: 4, params: {step: [compile, spoil, hang, look]}}
          other: {run: other.py}
        """,
    )
    cells = project.run(status=1)
    assert list(map(outcome, cells)) == ["pass", "pass", "fail hang", "pass", "pass"]
    good = str({"kernel": "good"})
    assert [cell["metrics"]["found"] for cell in cells] == ["{}", good, good, good, "{}"]

    def found(stacks=HERE):
        project.matrix(stacks, ONE_T4, "cases: {jit: {run: jit.py}}")
        return project.run()[0]["metrics"]["found"]

    # The same command in the same place may be a stranger's, as after checking out their branch.
    assert found() == good
    assert found(HERE.replace("interpreter:", "env: {PRELOAD: theirs}, interpreter:")) == "{}"
    project.write("allocate.py", ALLOCATE, "# theirs")
    assert found() == "{}"
