"""A real registry on loopback, with a login, and Podman in namespaces of its own."""

import base64
import contextlib
import json
import os
import socket
import subprocess

import docker
import requests

from repromatrix.environments import conda
from support.project import wait_until

LOGIN = ("ann", "open-sesame")
_HASHED = "$2b$04$bUcE61BmupafNIocx20jI.zrw8W5.86NuAMvhW7GBMvSMHN.VjPTi"
# Podman reaches only its own loopback, where a second process serves the registry's folder.
# That one has TLS, without which Podman pulls nothing for Docker's API.
_PODMAN = """
    ip link set lo up
    for folder in /run /var/lib /dev/shm; do mount -t tmpfs none $folder; done
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=tests \
        -addext subjectAltName=IP:127.0.0.1 -keyout "$0/key" -out "$0/certificate"
    export SSL_CERT_FILE="$0/certificate" REGISTRY_HTTP_TLS_CERTIFICATE="$0/certificate"
    REGISTRY_HTTP_TLS_KEY="$0/key" docker-registry serve "$1" &
    podman --root "$0/root" --runroot /run/podman --cgroup-manager cgroupfs \
        --events-backend none system service --time 0 "unix://$0/socket"
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command, log, **options):
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file, **options) as p:
        try:
            yield p
        finally:
            p.kill()


class Registry:
    """Its own settings, since Debian's listen on every address."""

    def __init__(self, folder):
        self.folder, self.host = folder, f"127.0.0.1:{free_port()}"
        self.settings = folder / "settings.json"
        (folder / "users").write_text(f"{LOGIN[0]}:{_HASHED}\n")
        settings = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder / "data")}},
            "http": {"addr": self.host},
            "auth": {"htpasswd": {"realm": "tests", "path": str(folder / "users")}},
        }
        self.settings.write_text(json.dumps(settings))
        self.env = self.login(LOGIN[1])

    def login(self, password, host=None):
        """Return the variables of a user who has run `docker login`."""
        host = host or self.host
        folder = self.folder / f"{host}-{password}"
        folder.mkdir(exist_ok=True)
        stored = base64.b64encode(f"{LOGIN[0]}:{password}".encode()).decode()
        (folder / "config.json").write_text(json.dumps({"auths": {host: {"auth": stored}}}))
        return {"DOCKER_CONFIG": str(folder)}

    def request(self, path, method="GET", **options):
        return requests.request(method, f"http://{self.host}/v2/{path}", auth=LOGIN, **options)

    def tags(self, repository):
        return self.request(f"{repository}/tags/list").json().get("tags") or []

    def manifest(self, repository, tag):
        kind = {"Accept": "application/vnd.oci.image.manifest.v1+json"}
        return self.request(f"{repository}/manifests/{tag}", headers=kind).json()

    @contextlib.contextmanager
    def running(self):
        log = self.folder / "log"
        with _running(["docker-registry", "serve", self.settings], log):
            wait_until(lambda: "listening on" in log.read_text())
            yield self


@contextlib.contextmanager
def running_podman(folder, unshare, registry):
    """Yield its API. `DOCKER_HOST` for it is `api.address`."""
    conda.install(conda.solve(["podman"], None), folder / "program")
    settings = folder / ".config/containers"
    settings.mkdir(parents=True)
    (settings / "policy.json").write_text('{"default": [{"type": "insecureAcceptAnything"}]}')
    variables = {"PATH": f"{folder}/program/bin:{os.environ['PATH']}", "HOME": str(folder)}
    alone = [*unshare, "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    command = [*alone, "sh", "-ec", _PODMAN, folder, registry.settings]
    log = folder / "log"
    with _running(command, log, env=variables) as podman:
        wait_until(lambda: (folder / "socket").exists() or podman.poll() is not None)
        assert podman.poll() is None, log.read_text()
        with docker.APIClient(f"unix://{folder}/socket", timeout=300) as api:
            api.address = f"unix://{folder}/socket"
            yield api
