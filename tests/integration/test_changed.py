"""`--changed` reuses a result only if nothing that could move it has changed."""

import os
import shutil
import subprocess
import sys

import pytest

from support import images
from support.gpu_host import A100, ALLOCATE, T4
from support.index import wheel
from support.project import HERE

RECORDS = "import helper; from repromatrix import probe; probe.record('x', helper.X); print('said')"


def reused(project, *options, status=0):
    return [bool(cell["reused_from"]) for cell in project.run("--changed", *options, status=status)]


def test_a_reused_result_is_whole_dated_and_outlives_its_run(project):
    project.scripts(case=RECORDS, helper="X = 1")
    project.matrix(HERE.replace("}}", ", env: {N: [1, 2]}}}"), "cases: {c: {run: case.py}}")
    first = project.json("run")
    assert reused(project) == [True, True]
    shutil.rmtree(project.folder / "results" / "runs" / first["run"])
    _, cell = project.run("--changed")
    assert (cell["reused_from"], cell["observed"]) == (first["run"], first["cells"][1]["observed"])
    assert (cell["divergence"]["verdict"], project.log(cell)) == ("identical", "said\n")
    assert f"from {cell['observed']['time'][:10]}" in project.cli("report").stdout
    project.matrix(
        HERE.replace("}}", ", env: {N: [1, 2, 3]}}}"), "cases: {c: {run: case.py, tolerance: 1}}"
    )
    assert reused(project) == [True, True, False]


def test_each_change_to_the_case_runs_it_again(project, tmp_path):
    def same_size_and_time():
        before = (project.folder / "helper.py").stat()
        os.utime(project.write("helper.py", "X = 2"), ns=(before.st_atime_ns, before.st_mtime_ns))

    project.scripts(case=RECORDS, helper="X = 1")
    (tmp_path / "outside").write_text("1")
    (project.folder / "link").symlink_to(tmp_path)
    large = project.write("large.bin", "x" * (9 << 20))
    project.matrix(HERE, "cases: {c: {run: case.py, pass_env: TOKEN}}")
    project.run()
    for change in (
        same_size_and_time,
        lambda: project.write("data/new.txt", ""),
        lambda: large.write_text("y" * (9 << 20)),
        lambda: (tmp_path / "outside").write_text("22"),
        lambda: project.env.update(TOKEN="new"),
        lambda: project.matrix(HERE, "cases: {c: {run: case.py, pass_env: TOKEN, threads: 2}}"),
    ):
        change()
        assert reused(project) == [False]
    assert reused(project) == [True]
    assert reused(project, "--repeat", "2") == [False]


def test_a_case_that_reaches_outside_always_runs(project, tmp_path):
    reaching = f"a: {{run: [-V], network: true}}, b: {{run: [-V], mounts: '{tmp_path}'}}"
    project.matrix(HERE, f"cases: {{{reaching}, c: {{run: [-V]}}}}")
    project.run()
    assert reused(project) == [False, False, True]


def test_a_cell_whose_repeats_have_other_numbers_always_runs(project):
    by_chance = "import os; from repromatrix import probe; probe.record('x', os.getpid())"
    project.scripts(flaky=by_chance, steady=RECORDS, helper="X = 1")
    project.matrix(HERE, "cases: {flaky: {run: flaky.py}, steady: {run: steady.py}}")
    assert [cell["status"] for cell in project.run("--repeat", "2", status=1)] == ["flaky", "pass"]
    assert reused(project, "--repeat", "2", status=1) == [False, True]


def test_a_file_edited_while_the_cell_ran(project):
    original = project.write("helper.py", "X = 1")
    project.scripts(case=f"open('{original}', 'w').write('X = 2')")
    project.matrix(HERE, "cases: {c: {run: case.py}}")
    project.run()
    assert reused(project) == [False]


def test_a_new_lock_or_local_package(project, index, tmp_path):
    def write_local(text):
        name, data = wheel("local", "1.0", files={"local.py": text})
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    index.add("lib", "1.0")
    packages = f"{{lib: any, local: '{write_local('X = 1')}'}}"
    project.matrix(f"stacks: {{s: {{packages: {packages}}}}}\ncases: {{c: {{run: [-V]}}}}")
    project.run()
    index.add("lib", "2.0")
    assert reused(project) == [True]
    project.cli("lock", "--upgrade")
    assert reused(project) == [False]
    write_local("X = 2")
    assert reused(project) == [False]


def test_a_package_edited_in_an_interpreter(project, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (site,) = tmp_path.glob("lib/*/site-packages")
    project.matrix(
        f"stacks: {{s: {{interpreter: '{tmp_path}/bin/python'}}}}\ncases: {{c: {{run: [-V]}}}}"
    )
    project.run()
    assert reused(project) == [True]
    (site / "lib.py").touch()
    assert reused(project) == [False]


def test_another_gpu_or_driver(project, gpu_host):
    project.scripts(allocate=ALLOCATE)
    project.matrix(HERE, "targets: {g: {gpu: any}}\ncases: {c: {run: allocate.py}}")
    for gpu, driver, same in [
        (T4, "535.1", False),
        (T4, "535.1", True),
        (T4, "535.2", False),
        (A100, "535.2", False),
    ]:
        gpu_host(gpu, driver=driver)
        assert reused(project) == [same]


@pytest.mark.docker
def test_an_image_that_has_moved_or_another_backend(project, engine):
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    project.with_engine().run("--backend", "docker")
    assert reused(project, "--backend", "local") == [False]
    images.image_with_python(project, engine, "moving:tag")
    first = engine.inspect_image("moving:tag")["Id"]
    stack = f"{{image: 'moving:tag', interpreter: '{images.PYTHON}'}}"
    project.matrix(f"stacks: {{s: {stack}}}\ncases: {{c: {{run: [-V]}}}}")
    assert reused(project) + reused(project) == [False, True]
    container = engine.create_container(first, "true")
    engine.commit(container, "moving", "tag")
    engine.remove_container(container)
    try:
        assert reused(project) == [False]
    finally:
        engine.remove_image("moving:tag")
