import contextlib
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import docker
import pytest
from hypothesis import settings

from repromatrix.disk.files import remove_tree
from repromatrix.hardware.inventory import LEASES
from repromatrix.packages.index_settings import chosen_indexes
from support import caches
from support.engines import Registry, running_podman
from support.gpu_host import GpuHost
from support.index import Index
from support.project import REPOSITORY, Project

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Real CUDA wheels go first, while the disk is empty. Then the modules with the most tests."""
    sizes = Counter(item.path for item in items)
    items.sort(key=lambda i: (i.path.stem != "test_simulate_wheels", -sizes[i.path], i.path))


def missing(part):
    """CI must have every part but a GPU; elsewhere a test without its part is skipped."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {part}")


@pytest.fixture(scope="session", autouse=True)
def _workers_cache(tmp_path_factory):
    """The caches are new, so that nothing passes on an earlier run's builds."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TESTS_COMMON_CACHE", str(root / "common-cache"))
        folder = caches.workers_cache(tmp_path_factory.mktemp("cache"))
        patch.setenv("REPROMATRIX_CACHE", str(folder))
        # Only this host's own index is kept, so that no further one in pip.conf moves a result.
        if index := chosen_indexes().default:
            patch.setenv("PIP_INDEX_URL", index)
        patch.setenv("PIP_CONFIG_FILE", os.devnull)
        for name in ("REPROMATRIX_RUN_COMMAND", "COLUMNS", "FORCE_COLOR", "SLURM_JOB_ID"):
            patch.delenv(name, raising=False)
        yield folder


@contextlib.contextmanager
def _emptying_new_folders(request, tmp_path_factory):
    """Empty the temporary folders that were made in the block, unless a test in it failed."""
    root, failures = tmp_path_factory.getbasetemp(), request.session.testsfailed
    before = set(os.listdir(root))
    yield
    if request.session.testsfailed > failures:
        return
    for name in set(os.listdir(root)) - before:
        if not (root / name).is_symlink():
            remove_tree(root / name)
            # It stays so that pytest does not use its path again, which is in some caches' keys.
            (root / name).mkdir(exist_ok=True)


@pytest.fixture(scope="module", autouse=True)
def _tidy_module(request, tmp_path_factory):
    with _emptying_new_folders(request, tmp_path_factory):
        yield


@pytest.fixture(autouse=True)
def _tidy_test(request, tmp_path_factory, _workers_cache):
    with _emptying_new_folders(request, tmp_path_factory):
        if request.node.get_closest_marker("slow"):
            request.getfixturevalue("throwaway_cache")
        yield
    caches.trim(_workers_cache)


@pytest.fixture
def throwaway_cache(tmp_path_factory):
    """For a test that runs `clean`, or that downloads much which no other test needs."""
    with caches.throwaway_cache(tmp_path_factory.mktemp("cache")) as folder:
        yield folder


@pytest.fixture
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("project"))


@pytest.fixture
def shipped(project):
    shutil.copytree(REPOSITORY / "cases", project.folder / "cases")
    for name in ("matrix.yaml", "matrix.lock"):
        shutil.copy(REPOSITORY / name, project.folder)
    return project


@pytest.fixture
def index(project):
    with contextlib.closing(Index()) as served:
        project.env |= served.env
        yield served


@pytest.fixture
def gpu_host(project, tmp_path_factory):
    """Call it with GPUs from `support.gpu_host` to put them in the project's host."""
    if not shutil.which("cc"):
        missing("a C compiler, for the stand-in driver")
    hosts = []

    def install(*gpus, **options):
        hosts.append(GpuHost(tmp_path_factory.mktemp("driver"), gpus, **options))
        project.env |= hosts[-1].env
        return hosts[-1]

    yield install
    for uuid in (uuid for host in hosts for uuid in host.uuids):
        shutil.rmtree(LEASES / uuid, ignore_errors=True)


@pytest.fixture(scope="session")
def unshare():
    """The start of a command that runs in namespaces of its own, as their root."""
    command = ["unshare", *([] if os.geteuid() == 0 else ["--map-root-user"]), "--mount"]
    tried = shutil.which("unshare") and subprocess.run([*command, "--net", "true"])
    if not tried or tried.returncode or not shutil.which("ip"):
        missing("`unshare` and `ip`, and leave to make namespaces")
    return command


@pytest.fixture(scope="session")
def slurm(unshare):
    """The start of a command that runs a script with a Slurm of its own, and no network."""
    if not (shutil.which("slurmctld") and shutil.which("munged")):
        missing("Debian's slurm-wlm and munge")
    if os.geteuid() != 0:
        pytest.skip("needs root, as Slurm's daemons do")
    alone = [*unshare, "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    return [*alone, "bash", REPOSITORY / "tests/support/slurm.sh"]


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = next(found, None) or missing("Chromium")
    with sync_playwright() as driver, driver.chromium.launch(executable_path=path) as chromium:
        yield chromium


@pytest.fixture(scope="session")
def engine():
    """The real Docker engine's API."""
    base = os.environ.get("REPROMATRIX_BASE_IMAGE")
    if not base:
        missing("REPROMATRIX_BASE_IMAGE, naming a Debian or Ubuntu image that the engine has")
    try:
        api = docker.from_env(timeout=300).api
        api.inspect_image(base)
    except docker.errors.DockerException as error:
        missing(f"a Docker engine that has {base}: {error}")
    with api:
        yield api
        caches.remove_images(api)


@pytest.fixture(scope="module")
def registry(tmp_path_factory):
    """A real one, on loopback. Its `env` holds a stored login."""
    if not shutil.which("docker-registry"):
        missing("Debian's docker-registry")
    with Registry(tmp_path_factory.mktemp("registry")).running() as running:
        yield running


@pytest.fixture(scope="module")
def podman(unshare, registry):
    """The API of a second engine, which is empty, and reaches nothing but `registry`."""
    if not shutil.which("catatonit"):
        missing("Debian's catatonit")
    if os.geteuid() != 0:
        pytest.skip("needs root, to run Podman in namespaces")
    folder = Path(tempfile.mkdtemp(dir="/tmp"))  # short, for its socket
    try:
        with running_podman(folder, unshare, registry) as api:
            yield api
    finally:
        remove_tree(folder)


@pytest.fixture(scope="session", params=["local", pytest.param("docker", marks=pytest.mark.docker)])
def backend(request):
    if request.param == "docker":
        request.getfixturevalue("engine")
    return request.param
