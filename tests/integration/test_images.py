"""A variant's image: made from its lock, run, pushed, pulled and removed, with real parts."""

import json
import os
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import pytest

from repromatrix.backends import Reaper
from repromatrix.backends.docker.backend import DockerBackend
from repromatrix.environments.image import Image, Layer
from repromatrix.errors import HarnessError
from support import caches
from support.engines import LOGIN, free_port
from support.index import Index
from support.project import REPOSITORY, Project, outcome, with_settings
from support.token_proxy import token_proxy

pytestmark = pytest.mark.docker
# Python 3.8 writes a set with None in a random order, and its binaries hold the prefix.
MATRIX = """
    stacks: {s: {python: 3.8, packages: {torch: 1.0, lib: [1.0, 2.0], mine: ./mine}}}
    cases: {c: {run: mine/case.py, outputs: []}}
"""
CASE = """
    import lib, mine, os, subprocess, sys, sysconfig, torch
    assert mine.__file__.startswith(sys.prefix), "the checkout hides what is installed"
    assert subprocess.check_output("where").decode().strip() == sys.prefix == "/opt/env"
    assert sysconfig.get_config_var("LIBDIR") == "/opt/env/lib"
    assert torch.is_one(None) and not torch.is_one("z")
    print(lib.__version__)
"""
TORCH = {
    "torch/__init__.py": (
        "def where(): import sys; print(sys.prefix)\n"
        "def is_one(x): return x in {None, (None, 1), (None, 2), (None, 3), 'a', 'b', 'c'}"
    ),
    "torch-1.0.dist-info/entry_points.txt": "[console_scripts]\nwhere = torch:where",
}
SHORT_DISK = with_settings(environments__cache__RESERVE=1 << 60, environments__cache__SHARE=1)


@pytest.fixture(scope="module")
def made(tmp_path_factory, engine, registry):
    """A matrix that has run on Docker, on a base from the registry, and whose images are pushed."""
    project = Project(tmp_path_factory.mktemp("project")).with_engine()
    cache = project.own_cache(tmp_path_factory.mktemp("cache"))
    base = f"{registry.host}/bases/plain:1"
    engine.tag(os.environ["REPROMATRIX_BASE_IMAGE"], base)
    engine.push(base, auth_config=dict(zip(("username", "password"), LOGIN, strict=True)))
    index = Index()
    index.add("torch", "1.0", files=TORCH)
    for version in ("1.0", "2.0"):
        index.add("lib", version)
    project.env |= index.env | registry.env | {"REPROMATRIX_BASE_IMAGE": base}
    project.local_package("mine", "mine")
    project.write("mine/case.py", CASE)
    project.matrix(MATRIX)
    repository = f"{registry.host}/team/images"
    try:
        cells = project.run("--backend", "docker")
        ids = [cell["observed"]["image"] for cell in cells]
        # From another cache, whose path a script's first line cannot hold, and with no engine.
        builder = elsewhere(project, tmp_path_factory.mktemp("with a space"))
        builder.env["DOCKER_HOST"] = f"unix://{project.folder}/no-engine"
        said = builder.cli("build", "--push", repository).stdout
        names = [line.split()[0] for line in said.splitlines()[:2]]
        yield SimpleNamespace(**locals())
    finally:
        index.close()
        engine.remove_image(base)


def elsewhere(project, cache):
    """The same folder, on a host with an empty cache."""
    other = Project(project.folder)
    other.env = dict(project.env)
    other.own_cache(cache)
    return other


def with_no_index(project):
    closed = f"http://127.0.0.1:{free_port()}"
    project.env |= dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), f"{closed}/simple")
    project.env |= {
        "REPROMATRIX_CONDA_CHANNEL": closed,
        "REPROMATRIX_BASE_IMAGE": f"{closed[7:]}/plain:1",
    }
    return project


def images_of(project, engine):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPROMATRIX_CACHE", project.env["REPROMATRIX_CACHE"])
        return caches.own_images(engine)


def changed_image(engine, image, command):
    container = engine.create_container(image, command)
    engine.start(container)
    engine.wait(container)
    changed = engine.commit(container)["Id"]
    engine.remove_container(container)
    return changed


def docker_run(*arguments):
    command = ["docker", "run", "--rm", "--network=none", "--user=4321", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_a_cells_image_runs_by_itself_and_its_bytecode_is_used(made):
    assert [outcome(cell) for cell in made.cells] == ["pass", "pass"]
    done = docker_run(made.ids[1], "python", "-v", "-c", "import lib; print(lib.__version__)")
    assert done.stdout == "2.0\n"
    assert "lib/__pycache__/__init__.cpython-38.pyc matches" in done.stderr
    assert "stale" not in done.stderr


def test_an_image_holds_no_path_of_this_host_and_no_address_of_an_index(made):
    patterns = [
        made.cache,
        "repromatrix-sources-",
        made.index.env["UV_DEFAULT_INDEX"].split("/")[2],
    ]
    search = 'ls /opt/env/conda-meta; grep -rlF -e "$0" -e "$1" -e "$2" /opt; grep -rl ^torch /opt/env/lib/*/site*'  # noqa: E501
    found = docker_run(made.ids[0], "sh", "-c", search, *map(str, patterns)).stdout.split()
    assert [path.rpartition("/")[2] for path in found] == ["RECORD"]


def test_variants_share_the_base_python_and_the_framework(made, engine):
    first, second = (engine.inspect_image(image)["RootFS"]["Layers"] for image in made.ids)
    assert first[:1] == engine.inspect_image(made.base)["RootFS"]["Layers"]
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, True, True, False, True]


def test_another_cache_with_no_engine_makes_the_same_images(made, registry):
    pushed = [registry.manifest("team/images", name.rpartition(":")[2]) for name in made.names]
    assert [manifest["config"]["digest"] for manifest in pushed] == made.ids


def test_the_lock_has_the_bases_digest_and_no_host_and_a_local_base_leaves_it(made, engine):
    path = made.project.folder / "matrix.lock"
    before, pulled = path.read_text(), engine.inspect_image(made.base)["RepoDigests"]
    assert f"{made.base[:-2]}@{json.loads(before)['bases']['plain:1']}" in pulled
    assert "127.0.0.1" not in before
    local = Project(made.project.folder)
    local.env = made.project.env | {"REPROMATRIX_BASE_IMAGE": os.environ["REPROMATRIX_BASE_IMAGE"]}
    local.run("--backend", "docker", "--where", "lib=1.0")
    assert path.read_text() == before


@pytest.mark.slow
def test_podman_with_an_empty_cache_and_no_index_runs_from_the_registry(made, podman, tmp_path):
    project = with_no_index(elsewhere(made.project, tmp_path))
    project.env["DOCKER_HOST"] = podman.address
    cells = project.run("--images", made.repository, "--locked")
    assert [(outcome(c), c["observed"]["image"]) for c in cells] == [("pass", i) for i in made.ids]
    assert [project.log(cell) for cell in cells] == ["1.0\n", "2.0\n"]
    assert not (tmp_path / "envs").exists()
    project.cli("clean", "--days", "0", "--yes")
    assert podman.images() == []


@pytest.mark.slow
def test_podman_runs_the_images_that_are_made_for_it(made, podman):
    project = Project(made.project.folder)
    project.env = made.project.env | {"DOCKER_HOST": podman.address}
    done = project.cli("--verbose", "run", "--backend", "docker", "--json")
    assert [cell["observed"]["image"] for cell in json.loads(done.stdout)["cells"]] == made.ids
    assert done.stderr.count("$ docker load") == 2, "it took each without the layers that it had"
    for image in podman.images(quiet=True):
        podman.remove_image(image, force=True)


@pytest.mark.slow
def test_rays_nodes_pull_the_images(made, unshare, tmp_path):
    """The cluster has no network, and no index. Its engine reaches the registry."""
    project = with_no_index(elsewhere(made.project, tmp_path))
    alone = [*unshare, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    with tempfile.TemporaryDirectory(dir="/tmp") as temp:  # short, for Ray's sockets
        script = [sys.executable, REPOSITORY / "tests/support/ray_cluster.py", "[{}]", temp]
        project.command, project.env["TMPDIR"] = [*alone, *script], temp
        cells = json.loads(project.cli("--images", made.repository).stdout)["cells"]
    assert [(outcome(c), c["observed"]["image"]) for c in cells] == [("pass", i) for i in made.ids]


@pytest.mark.slow
def test_a_bundle_carries_a_base_that_the_lock_names_by_its_digest(made, podman, tmp_path):
    made.project.cli("build", "--backend", "docker", "--bundle", tmp_path / "envs.zip")
    project = with_no_index(elsewhere(made.project, tmp_path / "cache"))
    project.env |= {"DOCKER_HOST": podman.address, "REPROMATRIX_BASE_IMAGE": made.base}
    cells = project.run("--backend", "docker", "--bundle", tmp_path / "envs.zip")
    assert [outcome(cell) for cell in cells] == ["pass", "pass"]
    for image in podman.images(quiet=True):
        podman.remove_image(image, force=True)


@pytest.mark.slow
def test_an_image_has_no_compiler_of_ours_if_its_base_has_one(project, index, engine):
    index.add("torch", "2.1.0")
    project.with_engine().matrix("stacks: {s: {packages: {torch: any}}}\ncases: {c: {run: [-V]}}")
    stand_ins = "sh -c 'ln -s false /usr/bin/gcc; ln -s false /usr/bin/g++'"
    base = changed_image(engine, os.environ["REPROMATRIX_BASE_IMAGE"], stand_ins)
    project.env["REPROMATRIX_BASE_IMAGE"] = base
    (cell,) = project.run("--backend", "docker")
    assert '"compilers"' in (project.folder / "matrix.lock").read_text()
    assert docker_run(cell["observed"]["image"], "ls", "/opt").stdout == "env\n"
    project.cli("clean", "--days", "0", "--yes")
    engine.remove_image(base)


def test_a_pulled_image_that_is_not_the_locks_is_refused(made, engine, registry, tmp_path):
    (first, second), auth = made.names, dict(zip(("username", "password"), LOGIN, strict=True))
    edited = changed_image(engine, made.ids[1], "sh -c 'rm -r /opt/env/lib/*/site*/lib-*'")
    for image, name in ((made.ids[1], first), (edited, second)):
        name = name.replace("team/images", "team/wrong")
        engine.tag(image, name)
        engine.push(name, auth_config=auth)
        engine.remove_image(name)
    project = elsewhere(made.project, tmp_path)
    moved, changed = project.run("--images", f"{registry.host}/team/wrong", status=3)
    assert (outcome(moved), outcome(changed)) == ("error", "error")
    assert "it was made from another" in moved["evidence"]
    assert "its lib is missing, not 2.0" in changed["evidence"]
    assert images_of(project, engine) == []


def test_an_image_on_another_base_than_the_locks_is_refused(made, project, tmp_path):
    subprocess.run(["cp", "-a", f"{made.project.folder}/.", project.folder], check=True)
    lock = json.loads((project.folder / "matrix.lock").read_text())
    project.write("matrix.lock", json.dumps(lock | {"bases": {"plain:1": f"sha256:{'0' * 64}"}}))
    project.env = elsewhere(made.project, tmp_path).env
    (cell,) = project.run("--images", made.repository, "--where", "lib=1.0", status=3)
    assert "its base is not sha256:0000" in cell["evidence"]


def test_a_missing_image_or_a_refused_login_is_an_error(made, registry, tmp_path):
    project, one = elsewhere(made.project, tmp_path), ["--where", "lib=1.0"]
    (cell,) = project.run("--images", f"{registry.host}/team/none", *one, status=3)
    assert (outcome(cell), "build --push" in cell["evidence"]) == ("error", True)
    project.env |= registry.login("wrong")
    (cell,) = project.run("--images", made.repository, *one, status=3)
    assert (outcome(cell), "docker login" in cell["evidence"]) == ("error", True)

    project.env = made.project.env | registry.login("wrong")
    said = project.cli("build", "--push", f"{registry.host}/team/refused", *one, status=3).stdout
    assert f"docker login {registry.host}" in said
    assert registry.tags("team/refused") == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("build --push https://ann:s3cret@127.0.0.1/team", "with no scheme and no login"),
        ("build --push 127.0.0.1/team:latest", "Write 127.0.0.1/team."),
        ("run --images 127.0.0.1/Team", "in lower case"),
        ("run --images 127.0.0.1/team --backend local", "needs the docker backend"),
    ],
)
def test_a_wrong_repository_or_backend_is_refused(project, arguments, words):
    project.matrix("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    said = project.cli(*arguments.split(), status=2).stderr
    assert (words in said, "s3cret" in said) == (True, False)


@pytest.fixture
def small(tmp_path):
    """An image that is quick to push, and the backend that pushes it."""
    image = Image("amd64", (), {})
    for name in "abc":
        image = image.with_files({f"/{name}": os.urandom(9)})
    return image, DockerBackend(Reaper("test", tmp_path))


def test_a_broken_push_leaves_no_tag_and_the_next_sends_the_rest(registry, small, monkeypatch):
    image, backend = small
    with token_proxy(registry) as proxy:
        monkeypatch.setenv("DOCKER_CONFIG", registry.login(LOGIN[1], proxy.host)["DOCKER_CONFIG"])
        proxy.breaks_after = 2
        with pytest.raises(HarnessError, match="Could not push"):
            backend.push_image(image, f"{proxy.host}/broken:1")
        assert registry.tags("broken") == []
        proxy.breaks_after = None
        backend.push_image(image, f"{proxy.host}/broken:1")
    assert (registry.tags("broken"), proxy.uploads) == (["1"], 4)  # three layers and the config
    assert registry.manifest("broken", "1")["config"]["digest"] == image.id


def test_a_layer_that_changes_while_it_is_pushed_gets_no_tag(registry, small, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", registry.env["DOCKER_CONFIG"])
    image = Image("amd64", (Layer.of(lambda: [os.urandom(9)]),), {})
    with pytest.raises(HarnessError, match="has changed"):
        small[1].push_image(image, f"{registry.host}/changed:1")
    assert registry.tags("changed") == []


def test_the_engine_is_sent_only_the_layers_that_it_lacks(engine, small):
    (image, backend), name, reads = small, f"localhost/sparse-{os.getpid()}", []
    first = image.layers[0]
    counted = Layer(first.digest, first.size, lambda: reads.append(1) or first.stream())
    with backend.engine.api:
        backend.load_image(Image("amd64", (counted,), {}), f"{name}:1")
        backend.load_image(Image("amd64", (counted, *image.layers[1:]), {}), f"{name}:2")
    assert engine.inspect_image(f"{name}:2")["Id"] == image.id
    for tag in "12":
        engine.remove_image(f"{name}:{tag}")
    assert len(reads) == 1


def test_clean_and_eviction_remove_only_this_caches_images(made, engine, tmp_path):
    project, pull = with_no_index(elsewhere(made.project, tmp_path)), ["--images", made.repository]
    others = images_of(made.project, engine)
    project.run(*pull, "--where", "lib=1.0")
    (first,) = images_of(project, engine)
    assert "Nothing to remove" in project.cli("clean").stdout
    project.command = SHORT_DISK
    project.run(*pull, "--where", "lib=2.0")
    (second,) = images_of(project, engine)
    assert first != second
    assert second.partition(":")[2] in project.cli("clean", "--days", "0", "--yes").stdout
    assert (images_of(project, engine), images_of(made.project, engine)) == ([], others)
    assert not any(engine.images(name) for name in made.names)
    engine.inspect_image(made.base)
