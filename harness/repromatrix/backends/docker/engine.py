"""A Docker engine and its images. Each of its failures is ours, and not a case's."""

import contextlib
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import docker
import docker.errors
import urllib3.exceptions

from repromatrix.environments.bundle import current_bundle
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.packages import offline
from repromatrix.util.verbose import announced

DEADLINE = 120
ANSWERS_IN = 20  # for a question that takes the engine no work
_FAILURES = (docker.errors.DockerException, OSError, urllib3.exceptions.HTTPError)


@contextlib.contextmanager
def engine_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except docker.errors.APIError as error:
        raise HarnessError(f"Docker could not {doing}: {error.explanation or error}") from None
    except _FAILURES as error:
        raise HarnessError(f"Docker could not {doing}: {_root_cause(error)}") from None


def _root_cause(error: BaseException) -> BaseException:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return error


def connect() -> docker.APIClient:
    """The engine that DOCKER_HOST names, or else that of Docker's current context."""
    try:
        api = docker.from_env(timeout=ANSWERS_IN, max_pool_size=256).api
    except _FAILURES as error:
        where = os.environ.get("DOCKER_HOST") or "the current context's address"
        raise HarnessError(f"no Docker engine answers at {where}: {_root_cause(error)}") from None
    api.timeout = DEADLINE
    return api


class Engine:
    """The connection to an engine, which knows whether it still answers."""

    def __init__(self) -> None:
        self.api = connect()
        with engine_errors("describe itself"):
            self.about = self.api.info()
            parts = self.api.version().get("Components") or ()
        self.podman = next((p["Version"] for p in parts if p["Name"] == "Podman Engine"), None)
        self.rootless = "rootless" in str(self.about.get("SecurityOptions"))
        # A rootless engine maps its own root to the caller.
        self.user = "0:0" if self.rootless else f"{os.getuid()}:{os.getgid()}"
        self.groups = [] if self.rootless else [str(group) for group in os.getgroups()]
        self.disks = {Path(self.about.get("DockerRootDir") or "/"): "move Docker's data-root"}
        # From Docker 29, new installs leave images to containerd, which does not say where.
        if "io.containerd.snapshotter" in str(self.about.get("DriverStatus")):
            self.disks[Path("/var/lib/containerd")] = "move containerd's root"
        self._outage: tuple[float, str] | None = None

    def require_answer(self) -> None:
        """Ask on a new connection, since an engine that is going down still serves its old ones."""
        self.require_no_outage()
        try:
            connect().close()
        except HarnessError as error:
            self._outage = time.monotonic(), f"During the run, {error}"
            self.require_no_outage()

    def require_no_outage(self) -> None:
        """Fail at once after an outage, so that the following cells do not each wait for it."""
        if self._outage and time.monotonic() < self._outage[0] + DEADLINE:
            raise HarnessError(self._outage[1])


def fetch_image(api: docker.APIClient, name: str) -> dict[str, Any]:
    """An image that is already here is used as it is; otherwise it is pulled."""
    with engine_errors(f"look up the image {name}"):
        with contextlib.suppress(docker.errors.ImageNotFound):
            return dict(api.inspect_image(name))
        if offline.enabled:
            _load(api, name)
        else:
            _pull(api, name)
        return dict(api.inspect_image(name))


def _pull(api: docker.APIClient, name: str) -> None:
    with announced(["docker", "pull", name]), engine_errors(f"pull {name}"):
        try:
            for event in api.pull(name, stream=True, decode=True):
                _require_success(event, f"pull {name}")
        except docker.errors.NotFound as error:
            # "Access denied" may be a missing image or a missing login, so it stays our failure.
            if re.search(r"manifest|: not found$", str(error.explanation)):
                raise UnavailableError(f"The registry has no image {name}.") from None
            raise


def _load(api: docker.APIClient, name: str) -> None:
    bundle = current_bundle()
    if not bundle or name not in bundle.contents.images:
        raise offline.lacking(f"the image {name}")
    path = bundle.unpacked(bundle.contents.images[name], name)
    with (
        announced(["docker", "load", name]),
        engine_errors(f"load {name}"),
        path.open("rb") as file,
    ):
        for event in api.load_image(file):
            _require_success(event, f"load {name}")


def _require_success(event: dict[str, Any], doing: str) -> None:
    if failure := (event.get("errorDetail") or {}).get("message") or event.get("error"):
        raise HarnessError(f"Docker could not {doing}: {failure}")
