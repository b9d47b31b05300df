"""No cell changes the user's files or its environment, or sees another cell's writes."""

import os
import subprocess
import sys

import pytest

from support.project import HERE, outcome, with_settings

NO_NAMESPACES = with_settings(backends__local__can_make_read_only="lambda: False")
WRITES = """
    import os
    assert not os.path.exists("data/cache") and os.path.getsize("large.bin") == 9 << 20
    open("data/cache", "w").close()
    open("large.bin", "ab").write(b"more")
"""


def require_private_writes(project, *options):
    project.write("large.bin", "x" * (9 << 20))
    for number in range(600):
        project.write(f"data/{number}", "")
    project.matrix("stacks: {s: {env: {V: [a, b]}}}\ncases: {c: {run: c.py}}")
    assert [outcome(cell) for cell in project.run("-j", "1", *options)] == ["pass", "pass"]
    assert not (project.folder / "data/cache").exists()
    assert (project.folder / "large.bin").stat().st_size == 9 << 20


def test_writes_to_large_files_and_folders_are_private(project, backend):
    project.with_engine().scripts(c=WRITES)
    require_private_writes(project, "--backend", backend)


@pytest.mark.parametrize("namespaces", [True, False])
def test_writes_through_a_link_are_private_with_or_without_namespaces(
    project, tmp_path, namespaces
):
    (project.folder / "data").symlink_to(tmp_path)
    project.scripts(c=WRITES)
    project.command = project.command if namespaces else NO_NAMESPACES
    require_private_writes(project)


@pytest.mark.parametrize("namespaces", [True, False])
def test_a_case_cannot_silently_change_an_interpreter(project, tmp_path, unshare, namespaces):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    project.scripts(c="import site; open(site.getsitepackages()[0] + '/planted.py', 'w')")
    project.matrix(
        f"stacks: {{s: {{interpreter: '{tmp_path}/bin/python'}}}}\n", "cases: {c: {run: c.py}}"
    )
    project.command = project.command if namespaces else NO_NAMESPACES
    (cell,) = project.run(status=1 if namespaces else 3)
    assert ("Read-only" if namespaces else "changed during the run") in cell["evidence"]
    assert bool(list(tmp_path.rglob("planted.py"))) is not namespaces


def test_a_suite_that_writes_to_a_large_file_gets_a_copy_too(project, unshare):
    project.write("large.bin", "x" * (9 << 20))
    project.scripts(test_c="def test_it():\n    open('large.bin', 'ab').write(b'more')")
    project.matrix(HERE, "cases: {c: {pytest: [test_c.py, --tb=no, -rN]}}")
    assert "ran again with copies of large.bin" in project.log(project.run()[0])
    assert (project.folder / "large.bin").stat().st_size == 9 << 20


SEES_ONLY_ITS_OWN = """
    import glob, os
    assert len(glob.glob("*.jpg")) == 600 and open("599.jpg").read() == "picture"
    open("599.jpg", "a").write("more")
    open("clips/new", "w").close()
    data = glob.glob("*.wav") + glob.glob("clips/*")
    copies = [name for name in data if not os.path.islink(name)]
    assert copies == ["clips/new"], copies
    if os.environ["SANDBOX"] == "docker":
        original = os.path.dirname(os.path.realpath("0.wav"))
        assert open(original + "/.env").read() == "" and os.listdir(original + "/.git") == []
        os.symlink(original + "/.env", "out.txt")
    open("out2.txt", "w").write("1")
"""


def require_shared_data(project, backend):
    for number in range(600):
        project.write(f"{number}.jpg", "picture")
    for name in ("0.wav", "1.wav", "clips/0.wav", "clips/1.wav"):
        os.truncate(project.write(name), 8 << 20)
    project.write(".env", "TOKEN=sekret")
    project.write(".git/config", "sekret")
    project.scripts(c=SEES_ONLY_ITS_OWN)
    project.matrix(
        f"stacks: {{s: {{env: {{SANDBOX: {backend}}}}}}}\n",
        "cases: {c: {run: c.py, outputs: out*.txt}}",
    )
    project.run("--backend", backend)
    assert (project.folder / "599.jpg").read_text() == "picture"
    assert not (project.folder / "clips/new").exists()
    stored = [path for path in (project.folder / "results").rglob("*") if path.is_file()]
    assert not any(b"sekret" in path.read_bytes() for path in stored)


def test_of_many_files_only_those_that_the_case_writes_are_copied(project, backend):
    require_shared_data(project.with_engine(), backend)


def test_without_namespaces_the_cells_share_one_copy(project):
    project.command = NO_NAMESPACES
    require_shared_data(project, "local")


def test_a_second_try_with_copies_hides_no_other_failure(project, tmp_path):
    project.write("large.bin", "x" * (9 << 20))
    project.scripts(
        c=f"""
        import os
        if not os.path.exists("{tmp_path}/tried"):
            open("{tmp_path}/tried", "w").close()
            raise SystemExit("could not open a connection")
    """
    )
    project.matrix(HERE, "cases: {c: {run: c.py}}")
    assert project.run(status=1)[0]["status"] == "fail"


@pytest.mark.parametrize("namespaces", [True, False])
def test_a_link_inside_a_copied_folder_does_not_lead_back(project, namespaces):
    original = project.write("data/large.bin", "x" * (9 << 20))
    (project.folder / "data/latest").symlink_to(original)
    project.scripts(
        c="""
        for name in ("data/large.bin", "data/latest"):
            with open(name, "ab") as file:
                file.write(b"more")
            assert open("data/latest", "rb").read() == open("data/large.bin", "rb").read()
    """
    )
    project.matrix(HERE, "cases: {c: {run: c.py}}")
    project.command = project.command if namespaces else NO_NAMESPACES
    project.run()
    assert original.stat().st_size == 9 << 20


def test_a_link_to_a_folder_above_is_read_only_and_never_reused(project, unshare):
    library = project.write("library.py", "")
    project.write("ci/matrix.yaml", HERE, "cases: {c: {run: c.py}}")
    project.write("ci/c.py", "exec(open('repo/library.py').read())")
    (project.folder / "ci/repo").symlink_to("..")
    project.run("-f", "ci/matrix.yaml")
    library.write_text("open('repo/planted', 'w')")
    (cell,) = project.run("-f", "ci/matrix.yaml", "--changed", status=3)
    assert f"Add {project.folder}:rw to the case's 'mounts'" in cell["evidence"]
    assert not (project.folder / "planted").exists()


def test_a_link_that_a_container_cannot_follow_is_not_the_cases_failure(project, tmp_path, engine):
    (tmp_path / "rows.csv").touch()
    (project.folder / "data").symlink_to(tmp_path)
    project.with_engine().scripts(c="open('data/rows.csv')")
    project.matrix("stacks: {s: {}}\ncases: {c: {run: c.py}}")
    (cell,) = project.run("--backend", "docker", status=3)
    assert f"Add {tmp_path} to the case's 'mounts'" in cell["evidence"]
    project.matrix(f"stacks: {{s: {{}}}}\ncases: {{c: {{run: c.py, mounts: '{tmp_path}'}}}}")
    project.run("--backend", "docker")


def test_root_cannot_make_a_built_environment_writable(project, unshare):
    if os.geteuid():
        pytest.skip("only root's cells get a mount namespace for a built environment")
    project.scripts(c="import os, site; os.chmod(site.getsitepackages()[0], 0o755)")
    project.matrix("stacks: {s: {}}\ncases: {c: {run: c.py}}")
    assert "Read-only" in project.run("--backend", "local", status=1)[0]["evidence"]
