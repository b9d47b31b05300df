"""`outputs`: comparing what an unedited script prints and saves."""

import json
import sys

import pytest

from support.project import HERE, Project, outcome

THREE = HERE.replace("}}", ", env: {V: [first, noisy, wrong]}}}")
SAVES = """
    import csv, json, os, pickle, sys, time
    import numpy as np, safetensors.numpy
    kind, how = sys.argv[1], os.environ["V"]
    x = np.random.RandomState(0).normal(size=50).astype("float32")
    if how == "noisy" and kind != "pkl":
        x = np.nextafter(x, np.float32(9))
    x[7] += how == "wrong"
    xs, took = x.tolist(), time.process_time()
    os.makedirs("out", exist_ok=True)
    with open(f"out/x.{kind}", "w") as file:
        if kind == "npy": np.save(file.name, x)
        if kind == "npz": np.savez(file.name, labels=["cat"], x=x)
        if kind == "safetensors": safetensors.numpy.save_file({"x": x}, file.name)
        if kind == "two.npy": np.save(file.buffer, [1]), np.save(file.buffer, x)
        if kind == "txt.gz": np.savetxt(file.name, x)
        if kind == "txt": np.savetxt(file, x)
        if kind == "pkl": pickle.dump(x, file.buffer)
        if kind == "json": json.dump({"train_runtime": took, "a": {"x": xs}}, file)
        if kind == "jsonl": file.writelines(json.dumps({"x": v}) + "\\n" for v in xs)
        if kind == "csv":
            csv.writer(file).writerows([("x", "fit_time"), *((v, took) for v in x)])
"""
FIRST = {"npy": "", "npz": ":x", "safetensors": ":x", "txt": "", "pkl": "", "json": ":a.x"}
FIRST |= {"jsonl": ":x", "csv": ":x", "two.npy": ":1", "txt.gz": ""}
STACKS = {"old": 0.9, "new": 0.1, "other": 0.9}
PRINTS = """
    import os, sys, tempfile, time
    print(time.ctime(), "Python", sys.version.split()[0], "pid", os.getpid(), object())
    print("in", os.getcwd(), tempfile.mkdtemp(), f"after {time.perf_counter():.4f}s")
    print("a warning that only", os.environ["V"], "has", file=sys.stderr)
    print("accuracy", {"first": 0.69, "noisy": 0.6900000001, "wrong": 0.743}[os.environ["V"]])
"""


def verdicts(cells):
    return [cell["divergence"] and cell["divergence"]["verdict"] for cell in cells]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("saved"))
    project.scripts(saves=SAVES)
    cases = (
        f"{kind.replace('.', '_')}: {{run: [saves.py, {kind}], outputs: 'out/*'}}" for kind in FIRST
    )
    project.matrix(THREE, f"cases: {{{', '.join(cases)}}}")
    return project.run(status=1)


@pytest.mark.parametrize("kind", FIRST)
def test_a_saved_file_is_compared_like_a_record(saved, kind):
    cells = [cell for cell in saved if cell["case"] == kind.replace(".", "_")]
    assert verdicts(cells) == ["reference", "identical" if kind == "pkl" else "within", "diverged"]
    assert cells[2]["divergence"]["first"] == f"out/x.{kind}{FIRST[kind]}"


def test_stdout_alone_is_compared_and_the_report_shows_the_line(project, backend):
    project.with_engine().scripts(prints=PRINTS)
    stack = "stacks: {s: {env: {V: [first, noisy, wrong]}}}\n"
    project.matrix(stack, "cases: {c: {run: prints.py, outputs: stdout}}")
    first, _, wrong = cells = project.run("--backend", backend, status=1)
    assert verdicts(cells) == ["reference", "within", "diverged"]
    line = {"line": 3, "reference": "accuracy 0.69", "cell": "accuracy 0.743"}
    assert wrong["divergence"]["lines"] == [line]
    assert "a warning" in project.log(wrong)
    for command in (["report"], ["compare", first["id"], wrong["id"]]):
        said = " ".join(project.cli(*command, status=None).stdout.split())
        assert all(part in said for part in ("'accuracy 0.743'", "Ignored in outputs: "))
    project.matrix(stack, "cases: {c: {run: prints.py, outputs: stdout, tolerance: {'std*': 0.1}}}")
    project.cli("report")


def test_an_output_that_is_missing_left_over_or_pickled_is_no_data(project, tmp_path):
    project.write("old.txt", "from an earlier run by hand")
    project.write("secret.txt", "")
    scripts = {
        "missing": ("pass", "new.txt"),
        "left_over": ("pass", "'*.txt'"),
        "silent": ("pass", "stdout"),
        "pickled": ("import numpy; numpy.save('x.npy', numpy.array([{}]))", "x.npy"),
        "blank": ("open('x.json', 'w')", "x.json"),
        "leads_out": (f"import os; os.symlink('{project.folder}/secret.txt', 'x')", "x"),
        "rewritten": ("text = open('old.txt').read(); open('old.txt', 'w').write(text)", "old.txt"),
    }
    project.scripts(**{name: code for name, (code, _) in scripts.items()})
    cases = (f"{name}: {{run: {name}.py, outputs: {o}}}" for name, (_, o) in scripts.items())
    project.matrix(HERE, f"cases: {{{', '.join(cases)}}}")
    cells = project.by_case(status=1)
    assert [outcome(cell) for cell in cells.values()] == ["fail no-data"] * 6 + ["pass"]
    assert "left over" in cells["left_over"]["evidence"]
    assert "never loaded" in cells["pickled"]["evidence"]


def test_bytes_that_are_no_numbers_differ_by_an_unknown_amount(saved):
    divergence = [cell for cell in saved if cell["case"] == "pkl"][2]["divergence"]
    assert (divergence["rel_l2"], divergence["max_abs"], divergence["lines"]) == (None, None, [])
    assert "size of the change unknown" in divergence["detail"]


def test_standard_error_can_be_named_and_its_warnings_are_still_no_results(project):
    project.scripts(
        c="""
            import os, sys, warnings
            warnings.warn(os.environ["V"])
            print("dog" if os.environ["V"] == "wrong" else "cat", file=sys.stderr)
        """
    )
    project.matrix(THREE, "cases: {c: {run: c.py, outputs: stderr}}")
    assert verdicts(project.run(status=1)) == ["reference", "identical", "diverged"]


def test_a_pass_says_what_its_outputs_leave_uncompared(project):
    project.write("out/old.txt", "1")
    scripts = {
        "shortened": ("import numpy; print(numpy.arange(9999))", "stdout", "shortens an array"),
        "empty": ("open('x.txt', 'w')", "x.txt", "x.txt is empty"),
        "left_over": ("open('out/new.txt', 'w').write('1')", "out", "such as old.txt"),
    }
    project.scripts(**{name: code for name, (code, *_) in scripts.items()})
    cases = (f"{name}: {{run: {name}.py, outputs: {o}}}" for name, (_, o, _) in scripts.items())
    project.matrix(HERE, f"cases: {{{', '.join(cases)}}}")
    said = " ".join(project.cli("run").stdout.split())
    assert [note for *_, note in scripts.values() if note not in said] == []


def test_records_take_globs_and_no_secret_is_kept_in_a_text(project):
    project.env["TOKEN"] = "canary-12345"
    project.scripts(
        c="""
            import os
            from repromatrix import probe
            print(os.environ["TOKEN"], os.environ["V"])
            probe.record("layer.0", {"said": os.environ["TOKEN"]})
        """
    )
    case = "run: c.py, pass_env: TOKEN, outputs: stdout"
    project.matrix(
        THREE, f"cases: {{a: {{{case}, records: 'layer.*'}}, b: {{{case}, records: 'x*'}}}}"
    )
    cells = project.run(status=1)
    assert [outcome(cell) for cell in cells] == ["pass"] * 3 + ["fail no-data"] * 3
    assert cells[1]["divergence"]["lines"][0]["cell"] == "[redacted TOKEN] noisy"
    stored = (path for path in project.folder.glob("results/**/*") if path.is_file())
    assert not [path for path in stored if b"canary" in path.read_bytes()]


def test_a_run_that_compared_nothing_says_so_and_init_drafts_outputs(project):
    project.scripts(c="import numpy as np\nnp.save('x.npy', [1])\nprint('saved')")
    project.matrix(THREE, "cases: {c: {run: c.py}}")
    assert "add `outputs: [stdout]`" in " ".join(project.cli("run").stdout.split())
    project.cli("init", "c.py", "-f", "draft.yaml")
    assert "\n    outputs: [x.npy, stdout]" in (project.folder / "draft.yaml").read_text()


def test_stacks_of_one_variant_are_compared_with_each_other(project):
    project.scripts(c="import os; print('accuracy', os.environ['V'])")
    here = json.dumps(sys.executable)
    stacks = [f"{name}: {{interpreter: {here}, env: {{V: {v}}}}}" for name, v in STACKS.items()]
    project.matrix(f"stacks: {{{', '.join(stacks)}}}\n", "cases: {c: {run: c.py}}")
    assert verdicts(project.run(status=1)) == ["reference", "diverged", "identical"]


def test_bisect_follows_the_output_that_differs_between_its_ends(project, index):
    for minor in range(6):
        values = {"passing": 0 < minor < 4, "lasting": minor == 5}
        index.add("lib", f"1.{minor}", files={"lib.py": f"VALUES = {values}"})
    project.scripts(c="import json, lib; json.dump(lib.VALUES, open('x.json', 'w'))")
    stack = "stacks: {s: {packages: {lib: [1.0, 1.5]}}}\n"
    project.matrix(stack, "cases: {c: {run: c.py, outputs: x.json}}")
    ends = "--from", "1.0", "--to", "1.5"
    assert project.json("bisect", "c", "--package", "lib", *ends)["first_new"] == "1.5"


def test_bisect_finds_the_release_that_changed_what_is_printed(project, index):
    for minor in range(6):
        files = {"lib.py": f"V, SCORE = 1.{minor}, {0.69 if minor < 4 else 0.743}"}
        index.add("lib", f"1.{minor}", files=files)
    project.scripts(c="import lib, time; print(time.ctime(), 'lib', lib.V, 'accuracy', lib.SCORE)")
    stack = "stacks: {s: {packages: {lib: [1.0, 1.5]}}}\n"
    project.matrix(stack, "cases: {c: {run: c.py, outputs: stdout}}")
    assert project.json("bisect", "c", "--package", "lib")["first_new"] == "1.4"
