"""`build`, `run --bundle` and `run --offline`, for hosts that reach no index."""

import json
import os
import shutil
import subprocess
import zipfile

import pytest

from repromatrix.environments.sources import SourcePackage
from support.index import Index
from support.project import HERE, Project, outcome

MATRIX = """
    stacks:
      s:
        python: 3.11
        packages: {lib: {every: release}, old: any, mine: ./mine, theirs: "git+file://%s"}
        include: [{packages: {lib: 9}}]
    cases: {c: {run: c.py}}
"""
CASE = """
    import lib, mine, old, theirs
    from repromatrix import probe
    probe.metric("mine", getattr(mine, "WORD", "plain"))
"""


@pytest.fixture(scope="module")
def login(tmp_path_factory):
    """A project that has been built and bundled, and whose index and git remote are then gone."""
    project, index = Project(tmp_path_factory.mktemp("login")), Index()
    project.env |= index.env
    project.own_cache(tmp_path_factory.mktemp("cache"))
    for name in ("lib", "tool"):
        index.add(name, "1.0")
    index.add("old", "1.0", built_with=["tool"])
    project.local_package("mine", "mine")
    system = project.folder / "mine/pyproject.toml"
    system.write_text(system.read_text().replace("requires = []", "requires = ['tool']"))
    remote = Project(tmp_path_factory.mktemp("remote"))
    remote.local_package(".", "theirs")
    git = "git init -q && git add . && git -c user.name=a -c user.email=a@example.org commit -qm a"
    subprocess.run(git, shell=True, check=True, cwd=remote.folder)
    project.matrix(MATRIX % remote.folder)
    project.scripts(c=CASE)
    project.bundle = tmp_path_factory.mktemp("bundle") / "envs.zip"
    said = project.cli("build", "--bundle", project.bundle).stdout
    assert "1 of 2 variants built" in said
    assert not (project.folder / "results").exists()
    shutil.rmtree(remote.folder)
    index.status, index.requests = 503, 0
    yield project
    index.close()
    assert index.requests == 0


@pytest.fixture
def node(project, login, tmp_path):
    """The same files at another path, with no lock and an empty cache."""
    ignore = shutil.ignore_patterns("matrix.lock", "results")
    shutil.copytree(login.folder, project.folder, dirs_exist_ok=True, ignore=ignore)
    project.env |= login.env | {"REPROMATRIX_CACHE": str(tmp_path / "cache")}
    return project


def test_a_bundle_runs_with_no_network_also_after_an_edit(node, login, unshare):
    node.command = [*unshare, "--net", *node.command]
    built, absent = node.run("--bundle", login.bundle)
    assert (outcome(built), outcome(absent)) == ("pass", "unavailable")
    cached, absent = login.run("--offline")
    assert (cached["observed"]["packages"], outcome(absent)) == (
        built["observed"]["packages"],
        "unavailable",
    )

    node.write("mine/mine.py", "WORD = 'edited'")
    assert node.run("--resume")[0]["metrics"]["mine"] == "edited"
    node.write("mine/needs.in", "lib>=2\n")
    (cell, _) = node.run("--bundle", login.bundle, status=3)
    assert "envs.zip lacks what the local packages" in cell["evidence"]


def test_a_bundle_and_a_jobs_log_in_the_project_change_nothing(node, login):
    node.run("--bundle", login.bundle)
    package = SourcePackage(location="./mine", folder=node.folder)
    before = package.contents_digest()
    shutil.copy(login.bundle, node.folder / "envs.zip")
    node.write("slurm-12.out", "running")
    assert node.run("--bundle", "envs.zip", "--changed")[0]["reused_from"]
    shutil.copy(login.bundle, node.folder / "mine/envs.zip")
    node.write("mine/slurm-13_2.out", "running")
    assert package.contents_digest() == before


def test_a_jobs_log_in_a_subfolder_is_data_that_a_case_sees(project):
    project.write("data/slurm-1.out", "a fixture")
    project.matrix(HERE, "cases: {c: {run: [cat, data/slurm-1.out]}}")
    assert outcome(project.run()[0]) == "pass"


def test_offline_forgets_that_a_variant_was_unavailable_once_it_is_locked(project, index):
    project.matrix("stacks: {s: {packages: {late: any}}}\ncases: {c: {run: [-V]}}")
    project.cli("build", status=3)
    index.add("late", "1.0")
    project.cli("lock")
    assert outcome(project.run("--offline", status=3)[0]) == "error"


def test_offline_names_what_it_lacks(node, login):
    assert "lacks the list of lib's releases" in node.cli("run", "--offline", status=3).stderr
    shutil.copy(login.folder / "matrix.lock", node.folder)
    locked, unlocked = node.run("--offline", status=3)
    assert "from conda-forge, and this run is offline" in locked["evidence"]
    assert "lib 9" in unlocked["evidence"]


def test_a_bundle_does_not_stand_in_for_another_lock(node, login):
    lock = json.loads((login.folder / "matrix.lock").read_text())
    (entry,) = lock["environments"].values()
    entry["packages"][0]["files"] = dict.fromkeys(entry["packages"][0]["files"], "0" * 64)
    node.write("matrix.lock", json.dumps(lock))
    assert (
        "lacks the versions that are locked"
        in node.run("--bundle", login.bundle, status=3)[0]["evidence"]
    )


def rewritten(data, old, new):
    assert old in data
    return data.replace(old, new)


@pytest.mark.parametrize("damage", ["cut", "flipped", "swapped", "member", "file", "conda"])
def test_a_damaged_bundle_is_refused_before_anything_is_written(node, login, tmp_path, damage):
    path, data = tmp_path / "bad.zip", bytearray(login.bundle.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data if damage == "flipped" else data[: len(data) // 3])
    if damage not in ("cut", "flipped"):
        with zipfile.ZipFile(login.bundle) as good, zipfile.ZipFile(path, "w") as bad:
            members = {name: good.read(name) for name in good.namelist()}
            contents = members["bundle.json"]
            members |= {
                "swapped": lambda: {next(iter(members)): b"other"},
                "member": lambda: {"../outside": b""},
                "file": lambda: {
                    "bundle.json": rewritten(contents, b':"lib-1.0', b':"../../../outside')
                },
                "conda": lambda: {
                    "bundle.json": rewritten(
                        contents, b'"name":"python"', b'"name":"../../../outside"'
                    )
                },
            }[damage]()
            for name, content in members.items():
                bad.writestr(name, content)
    assert "bad.zip: is damaged" in node.cli("run", "--bundle", path, status=2).stderr
    assert os.listdir(tmp_path) == ["bad.zip"]
    assert not (node.folder / "results").exists()


def test_build_makes_gpu_environments_on_a_host_with_no_gpu(project, index):
    index.add("torch", "1.13.0")
    project.matrix("stacks: {s: {cuda: 11.7, packages: {torch: any}}}\ncases: {c: {run: [-V]}}")
    assert project.json("plan", status=None)["cells"] == []
    assert "1 of 1 variant built" in project.cli("build", "--where", "cuda=11.7").stdout


@pytest.mark.docker
def test_a_bundle_carries_the_base_image(project, engine, throwaway_cache):
    container = engine.create_container(os.environ["REPROMATRIX_BASE_IMAGE"], "true")
    project.with_engine().env["REPROMATRIX_BASE_IMAGE"] = name = f"bundled:{os.getpid()}"
    engine.commit(container, *name.split(":"))
    engine.remove_container(container)
    project.matrix("stacks: {s: {python: 3.11}}\ncases: {c: {run: [-V]}}")
    project.cli("build", "--backend", "docker", "--bundle", "envs.zip")
    project.cli("clean", "--days", "0", "--yes")
    engine.remove_image(name)
    assert (
        f"lacks the image {name}"
        in project.run("--offline", "--backend", "docker", status=3)[0]["evidence"]
    )
    (cell,) = project.run("--bundle", "envs.zip", "--backend", "docker")
    engine.remove_image(name)
    assert outcome(cell) == "pass"
