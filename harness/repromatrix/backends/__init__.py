"""Where a cell's command runs. `BACKENDS` is the only place that lists the backends."""

from typing import NamedTuple


class BackendEntry(NamedTuple):
    """Describes a backend without importing it, since Docker's SDK is slow to import."""

    implementation: str  # MODULE:CLASS
    stack_key: str = ""  # the key, if any, that names something for it to use as it is
    caveat: str = ""


# `auto` takes the first that works.
BACKENDS = {
    "docker": BackendEntry("repromatrix.backends.docker.backend:DockerBackend", "image"),
    "local": BackendEntry(
        "repromatrix.backends.local:LocalBackend", "interpreter", ", which is no sandbox"
    ),
}
AUTO = "auto"
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
