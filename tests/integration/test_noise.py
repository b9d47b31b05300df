"""Telling a changed number from noise, with no key in the matrix file."""

import json
import shutil

import pytest

from support.project import HERE, Project, outcome

TWO = HERE.replace("}}", ", env: {V: [old, new]}}}")
# The second cell is slower. `wobble` is beyond the reach of any seed.
PRELUDE = """
import datetime, logging, os, random, sys, tempfile, time, warnings
NEW = os.environ["V"] == "new"
def work(seconds=0.003):
    start = time.perf_counter()
    time.sleep(seconds * (9 if NEW else 1))
    return time.perf_counter() - start
def wobble(size):
    return size * random.SystemRandom().uniform(-1, 1)
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
"""
# Each prints X beside its noise. X is the same in both cells, and then 1% apart.
NOISY = {
    "bare_timing": "print(work()); print(X)",
    "rounded_timing": "print('cost %.1f, score' % work(0.02), X)",
    "rate": "print(f'{20 / work():,.1f} rows/s', X)",
    "units": """
        t = work(0.02)
        short = f"{t:.2f}s" if t > 0.1 else f"{t * 1e3:.0f}ms"
        print(f"{t // 3:.0f}min {t % 3:.1f}s" if t > 9 else short, X)
    """,
    "dates": """
        time.sleep(1.1 * NEW)
        print(time.ctime(), X, int(time.time()), datetime.datetime.now().microsecond > 0)
        print(time.strftime("%d %b %Y, %H:%M"), datetime.timedelta(seconds=work()))
    """,
    "logged": "logging.info('step 1 took %.4f, loss %.5f', work(), X)",
    "ids": "print(object(), tempfile.mkdtemp(), os.getpid(), sys.version, X)",
    "warning": """
        warnings.warn(f"the gap is {1.5 + NEW},\\nafter {3 + NEW} tries")
        NEW and logging.info("a new release says that it uses 4 threads")
        logging.info("loss %f", X)
    """,
    "bar": """
        for n in range(1 + NEW * 2, 6):
            meter = f"{n * 20:3}%|##  | {n}/5 [00:0{NEW:d}<00:00, {1 / work():.2f}it/s"
            sys.stderr.write(f"\\r{meter}, loss={X * 5 / n}]")
    """,
    "periodic": """
        last = time.time()
        for step in range(20):
            work(0.001)
            if time.time() - last > 0.015:
                last = time.time()
                print("step", step, "loss", 1 / (step + 1))
        print("final", X)
    """,
    "deadline": """
        start = time.time()
        for epoch in range(1, 9):
            print("epoch", epoch, "loss", X / epoch, "took", work())
            if time.time() - start > 10:
                break
    """,
    "time_budget": """
        start, step = time.time(), 0
        while time.time() - start < 0.2:
            step += 1
            print("step", step, "loss", X / step, "took", work(0.01))
    """,
    "fails_when_slow": "t = work(); assert t < 3; print(t, X)",
    "wobble": "for step in range(30): print('loss', X * (1 + wobble(1e-4)), work(0))",
    "racing": """
        for worker in random.SystemRandom().sample(range(9), 9):
            print("worker", worker, "gave", X * (worker + 1))
    """,
    "unseeded": """
        import numpy as np
        print(X + random.random() + random.Random().random() + np.random.rand())
        print(np.random.default_rng().random(2), [ord(c) for c in set("abcdefgh")])
    """,
}
FILES = {
    "t.csv": """
        open("t.csv", "w").write(f'epoch , "duration", wall\\r\\n1, "{X}",  {work()}\\r\\n')
    """,
    "long.csv": """open("long.csv", "w").write(f"name,value\\nwall,{work()}\\ntime,{X}\\n")""",
    "t.json": """
        import json
        found = {"time": [X], "fit": [work(), work()], "at": str(datetime.datetime.now())}
        json.dump(found, open("t.json", "w"), indent=2 if NEW else None)
    """,
    "t.npz": """
        import numpy as np
        np.savez("t.npz", wall=work(), x=[X * (1 + wobble(1e-4)) for _ in range(50)])
    """,
}
WORDS = ("units", "dates", "ids")


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    project, cases = Project(tmp_path_factory.mktemp("noise")), {}
    for name, code in (NOISY | FILES).items():
        project.write(
            f"case_{name}.py",
            PRELUDE,
            "X = 0.8125 * (1 + 0.01 * (os.environ['V'] == 'wrong'))\n",
            code,
        )
        cases[name] = {"run": f"case_{name}.py"} | ({"outputs": name} if name in FILES else {})
    for name in WORDS:
        cases[f"{name}_words"] = cases[name] | {"outputs": "stdout"}
    project.matrix(TWO.replace("new]", "new, wrong]"), f"cases: {json.dumps(cases)}")
    cells = project.run(status=1)
    return {name: [cell for cell in cells if cell["case"] == name] for name in cases}


@pytest.mark.parametrize("name", [*NOISY, *FILES, *(f"{name}_words" for name in WORDS)])
def test_noise_raises_no_alarm_and_hides_no_change(judged, name):
    _, slower, wrong = (cell["divergence"] for cell in judged[name])
    assert slower["verdict"] in ("identical", "within"), slower
    assert wrong["verdict"] == "diverged"
    assert wrong["rel_l2"] < 0.011, wrong


def test_a_cell_lists_what_was_left_out_and_shows_its_wobble(judged):
    assert judged["rounded_timing"][1]["divergence"]["ignored"] == {
        "timings after 'cost' in stdout": 1
    }
    assert judged["t.csv"][1]["divergence"]["ignored"] == {"timings in t.csv:wall": 1}
    assert 1e-5 < judged["wobble"][1]["divergence"]["noise"] < 1e-3


def counted(project, tmp_path, code, case=""):
    """Write a case that notes each of its runs, and return a function that lists them."""
    runs = tmp_path / "runs"
    project.write("c.py", PRELUDE, f"print(os.environ['V'], file=open('{runs}', 'a'))\n", code)
    project.matrix(TWO, f"cases: {{c: {{run: c.py, {case}}}}}")
    return lambda: sorted(runs.read_text().split())


@pytest.mark.parametrize(
    ("code", "status", "controls"),
    [
        ("print('loss 0.25 on', 'cuda:0' if NEW else 'cpu', object())", 0, [0]),
        ("print(0.251 + NEW)", 1, [1]),
        ("print(work(), 0.25)", 0, [1, 2]),  # the second if a busy machine stretched the timing
    ],
)
def test_only_a_difference_costs_a_run_of_the_reference(project, tmp_path, code, status, controls):
    seen = counted(project, tmp_path, code)
    found = project.run(status=status)[1]["divergence"]["control_runs"]
    assert found in controls
    project.cli("report", status=status)
    project.run("--resume", status=status)
    assert seen() == ["new"] + ["old"] * (1 + found)


def test_control_runs_are_reused_with_their_cell_and_a_lost_one_is_no_pass(project):
    project.write("c.py", PRELUDE, "print(work(), 0.25)")
    project.matrix(TWO, "cases: {c: {run: c.py}}")
    project.run("--run-id", "first")
    project.run("--changed", "--run-id", "second")
    shutil.rmtree(project.folder / "results/runs/first")
    assert project.json("report")["cells"][1]["divergence"]["control_runs"] >= 1
    for path in project.folder.glob("results/runs/second/records/*"):
        if float(path.read_bytes().split(b"\n")[1].split()[0]) > 1:
            path.unlink()
    project.cli("report", status=3)
    project.run("--resume")


@pytest.mark.parametrize("change", [0, 0.01])
def test_hosts_that_never_meet_can_be_merged(project, change):
    loop = f"for _ in range(20): print(work(), 0.5 + {change} * NEW + wobble(1e-5))"
    project.write("c.py", PRELUDE, loop)
    project.matrix(TWO, "cases: {c: {run: c.py}}")
    for value in ("old", "new"):
        project.run(
            "--where",
            f"V={value}",
            "--run-id",
            "night",
            "--results",
            f"../{project.folder.name}-{value}",
        )
        shutil.copytree(
            f"{project.folder}-{value}",
            project.folder.parent / f"{project.folder.name}-all",
            dirs_exist_ok=True,
        )
    cells = project.json("report", "--results", f"{project.folder}-all", status=int(change > 0))[
        "cells"
    ]
    assert cells[1]["divergence"]["verdict"] == ("diverged" if change else "within")


def test_a_cell_may_wobble_a_little_where_its_reference_does_not(project):
    project.write(
        "c.py", PRELUDE, "for _ in range(20): print(0.5 + NEW * wobble(float(sys.argv[1])))"
    )
    project.matrix(TWO, "cases: {little: {run: [c.py, 1e-4]}, much: {run: [c.py, 0.3]}}")
    cells = project.run(status=1)
    assert [cell["divergence"]["verdict"] for cell in cells[1::2]] == ["within", "diverged"]


def test_timings_in_named_outputs_make_no_repeat_flaky(project):
    project.write("c.py", PRELUDE, "import numpy\nnumpy.save('t.npy', work())\nprint(work(), 0.5)")
    stack = TWO.replace("[old, new]", "old")
    project.matrix(stack, "cases: {c: {run: c.py, outputs: [stdout, t.npy]}}")
    assert outcome(project.run("--repeat", "2")[0]) == "pass"


def test_a_writable_mount_is_last_written_with_the_real_clock(project, tmp_path):
    (tmp_path / "out").mkdir()
    code = f"print(work()); print(time.time(), file=open('{tmp_path}/out/when', 'w'))"
    project.write("c.py", PRELUDE, code)
    project.matrix(TWO, f"cases: {{c: {{run: c.py, mounts: '{tmp_path}/out:rw'}}}}")
    project.run()
    when = tmp_path / "out/when"
    assert abs(float(when.read_text()) - when.stat().st_mtime) < 60


def test_ignore_and_empty_outputs_need_no_new_run(project):
    project.write("c.py", PRELUDE, "print('peak memory', 100 + NEW); print('loss 0.5')")
    project.matrix(TWO, "cases: {c: {run: c.py}, off: {run: c.py, outputs: []}}")
    assert [cell["expected"] for cell in project.run(status=1)] == [True, False, True, True]
    project.matrix(
        TWO, "cases: {c: {run: c.py, ignore: '^peak mem'}, off: {run: c.py, outputs: []}}"
    )
    assert project.json("report")["cells"][1]["divergence"]["verdict"] == "identical"


def test_a_nan_fails_where_it_is_a_loss_or_stands_for_a_number(project):
    lines = {
        "loss": "logging.info('val_loss: nan')",
        "turned": "print('score', float('nan') if NEW else 0.5)",
        "table": "print('F-statistic: nan', [1.0, float('nan')], 'loss=missing')",
    }
    for name, code in lines.items():
        project.write(f"{name}.py", PRELUDE, code)
    project.matrix(TWO, f"cases: {json.dumps({name: {'run': f'{name}.py'} for name in lines})}")
    found = list(map(outcome, project.run(status=1)))
    assert found == ["fail nan", "fail nan", "pass", "fail nan", "pass", "pass"]


def test_bisect_is_not_misled_by_timings_or_wobble(project, index):
    for minor in range(6):
        index.add("lib", f"1.{minor}", files={"lib.py": f"SCORE = {0.69 if minor < 4 else 0.7}"})
    loop = "import lib\nfor _ in range(20): print(work(0), lib.SCORE + wobble(1e-5))"
    project.write("c.py", PRELUDE, loop)
    stack = "stacks: {s: {packages: {lib: [1.0, 1.5]}, env: {V: old}}}\n"
    project.matrix(stack, "cases: {c: {run: c.py}}")
    assert project.json("bisect", "c", "--package", "lib")["first_new"] == "1.4"


def test_a_case_that_fails_when_it_is_simply_run_again_is_flaky(project, tmp_path):
    code = f"assert NEW or open('{tmp_path}/runs').read().count('old') == 1\nprint(0.25 + NEW)"
    counted(project, tmp_path, code)
    cells = project.run(status=1)
    assert [cell["status"] for cell in cells] == ["flaky", "pass"]
    assert "AssertionError" in project.log(cells[0])
    again = project.run("--changed", status=1)
    assert [bool(cell["reused_from"]) for cell in again] == [False, True]
