"""`clean`, and eviction when the disk is short."""

import os
import signal

import pytest

from support.index import wheel
from support.project import HERE, outcome, wait_until, with_settings

SHORT_DISK = with_settings(environments__cache__RESERVE=1 << 60, environments__cache__SHARE=1)
MATRIX = "stacks: {s: {packages: {lib: [1.0, 2.0]}}}\ncases: {c: {run: case.py, mounts: '%s:rw'}}"
CASE = """
    import lib, os, time
    while lib.__version__ == "2.0" and os.path.exists("{0}/hold"):
        open("{0}/began", "w").close()
        time.sleep(0.05)
"""


@pytest.fixture
def versions(project, index, tmp_path):
    """Call it for the versions of `lib` that have an environment or an image."""
    cache, signs = project.own_cache(tmp_path / "cache"), project.folder / "signs"
    signs.mkdir()
    for version in ("1.0", "2.0"):
        index.add("lib", version)
    project.scripts(case=CASE.format(signs))
    project.matrix(MATRIX % signs)
    found = "*/lib/python3.*/site-packages/lib-*.dist-info"
    places = (cache / "envs", cache / "made-by-repromatrix/images")
    return lambda: sorted({path.name[4:7] for place in places for path in place.glob(found)})


def runs(project):
    return sorted(os.listdir(project.folder / "results" / "runs"))


def test_clean_lists_first_and_spares_what_a_running_cell_uses(project, versions, backend):
    options = ["--backend", backend]
    project.with_engine().json("run", *options, "--run-id", "old")
    assert "Nothing to remove" in project.cli("clean").stdout
    project.write("signs/hold", "")
    with project.start("run", *options, "--where", "lib=2.0", "--run-id", "running") as run:
        wait_until((project.folder / "signs" / "began").exists)
        listed = project.cli("clean", "--keep", "0", "--days", "0").stdout
        assert all(words in listed for words in ("runs/old", "environment", "Nothing was removed"))
        assert (versions(), runs(project)) == (["1.0", "2.0"], ["old", "running"])
        project.cli("clean", "--keep", "0", "--days", "0", "--yes")
        assert (versions(), runs(project)) == (["2.0"], ["running"])
        (project.folder / "signs" / "hold").unlink()
        run.communicate()
    assert run.returncode == 0
    assert outcome(project.run("--where", "lib=1.0", "--backend", "local")[0]) == "pass"


def test_a_short_disk_evicts_what_is_unused_as_the_run_goes(project, versions):
    project.run("--where", "lib=1.0")
    project.command = SHORT_DISK
    assert outcome(project.run("--where", "lib=2.0")[0]) == "pass"
    assert versions() == ["2.0"]
    assert [outcome(cell) for cell in project.run()] == ["pass", "pass"]


def test_eviction_frees_the_wheels_and_uv_can_install_them_again(project, index, tmp_path):
    cache = project.own_cache(tmp_path / "cache")
    index.add("served", "1.0", files={"served.bin": "data"})
    index.add("other", "1.0")
    name, data = wheel("local", "1.0", files={"local.bin": "data"})
    (project.folder / name).write_bytes(data)
    project.matrix(
        f"""
        stacks:
          first: {{packages: {{served: 1.0, local: ./{name}}}}}
          second: {{packages: {{other: 1.0}}}}
        cases: {{c: {{run: [-V]}}}}
        """
    )

    def links_to_their_files():
        return [*cache.rglob("served.bin"), *cache.rglob("local.bin")]

    project.run("--where", "stack=first")
    assert links_to_their_files()
    launchers = list(cache.glob("*/launchers/*/*/*/python"))
    assert launchers
    project.command = SHORT_DISK
    project.run("--where", "stack=second")
    assert links_to_their_files() == []
    assert outcome(project.run("--where", "stack=first")[0]) == "pass"
    project.cli("clean", "--days", "0", "--yes")
    assert not any(launcher.exists() for launcher in launchers)


# A user's files, in folders that are named like ours.
USERS_FILES = """
    envs/thesis/notes.txt envs/done/.complete envs/0123456789abcdef/notes.txt
    envs/fedcba9876543210/.complete envs/a-file locks/thesis.lock locks/done.use
    history/0123456789abcdef.json history/old/notes.txt bisect/0123456789abcdef.json
    checked/0123456789abcdef bundled/data/notes.txt conda/packages/mine-1.0-0/info/index.json
    uv/archive-v0/abc/lib-1.0.dist-info/METADATA uv/notes/a.txt elsewhere/.complete
"""


def plant(folder, names):
    """Write old files, and return a function that lists those that are gone or changed."""
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("precious")
        os.utime(folder / name, (1, 1))

    def is_whole(path):
        return path.exists() and path.read_text() == "precious"

    return lambda: [name for name in names.split() if not is_whole(folder / name)]


def test_nothing_of_the_users_is_removed_from_the_cache(project, versions, tmp_path):
    cache, signs = tmp_path / "cache", project.folder / "signs"
    lost = plant(cache, USERS_FILES)
    link = cache / "envs" / "aaaaaaaaaaaaaaaa"
    link.symlink_to(cache / "elsewhere")
    (cache / "locks" / f"{link.name}.lock").touch()
    project.run("--where", "lib=1.0")

    project.command = SHORT_DISK
    project.write("signs/hold", "")
    with project.start("run", "--where", "lib=2.0") as run:
        wait_until((signs / "began").exists)
        assert (versions(), lost()) == (["2.0"], [])
        run.send_signal(signal.SIGINT)
        run.communicate()
    assert lost() == []

    assert "thesis" not in project.cli("clean", "--keep", "0", "--days", "0", "--yes").stdout
    assert (versions(), lost()) == ([], [])
    assert link.is_symlink()
    assert list(cache.rglob("lib-[12].0.dist-info/RECORD")) == []


def test_the_users_own_uv_cache_is_used_and_never_pruned(project, versions, tmp_path):
    project.run("--where", "lib=1.0")  # so that our own has something to prune
    project.env["UV_CACHE_DIR"] = str(theirs := tmp_path / "cache" / "uv")
    project.run("--where", "lib=2.0")
    project.cli("clean", "--days", "0", "--yes")
    (left,) = (tmp_path / "cache").rglob("lib-*.dist-info")
    assert (left.name, left.is_relative_to(theirs)) == ("lib-2.0.dist-info", True)


def test_a_build_never_replaces_a_folder_of_the_users(project, tmp_path):
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    first = project.own_cache(tmp_path / "first")
    project.run()
    (prefix,) = first.glob("envs/*")
    lost = plant(project.own_cache(tmp_path / "second"), f"envs/{prefix.name}/notes.txt")
    assert "no record of making" in project.run(status=3)[0]["evidence"]
    project.cli("clean", "--days", "0", "--yes")
    assert lost() == []


def test_clean_does_not_say_that_it_removed_what_it_could_not(project, versions, tmp_path, unshare):
    project.run("--where", "lib=1.0")
    held = next(tmp_path.glob("cache/envs/*/lib/python3.*/site-packages/lib"))
    mount = 'mount -t tmpfs none "$0" && exec "$@"'  # not even root can remove a mount point
    project.command = [*unshare, "sh", "-c", mount, held, *project.command]
    done = project.cli("clean", "--days", "0", "--yes", status=3)
    assert "Removed." not in done.stdout
    assert f"Could not remove {held.parents[3]}" in done.stderr


def test_nothing_of_the_users_is_removed_from_the_results(project, tmp_path):
    project.own_cache(tmp_path / "cache")
    project.matrix(HERE, "cases: {c: {run: [-V]}}")
    for name in ("plain", "annotated", "archived"):
        project.run("--run-id", name)
    folder = project.folder / "results" / "runs"
    (folder / "archived").symlink_to((folder / "archived").rename(tmp_path / "archived"))
    project.write("results/runs/bisect/20200101-000000-abcd/logs/01-lib-1.0.log", "ours")
    lost = plant(
        folder,
        """
        annotated/notes.txt annotated/logs/train.log mine/plans/1.json
        bisect/2024-notes/logs/01-first.log bisect/2024.txt
        """,
    )
    project.cli("clean", "--keep", "0", "--days", "0", "--yes")
    assert lost() == []
    assert runs(project) == ["annotated", "archived", "bisect", "mine"]
    assert sorted(os.listdir(folder / "annotated")) == ["logs", "notes.txt"]
    assert sorted(os.listdir(folder / "bisect")) == ["2024-notes", "2024.txt"]
    assert project.json("report", "--run", "archived")["cells"][0]["status"] == "pass"
