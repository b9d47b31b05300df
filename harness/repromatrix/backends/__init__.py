"""Where a cell's command runs. `BACKENDS` is the only place that lists the backends."""

import contextlib
import os
from pathlib import Path
from typing import IO, NamedTuple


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


class Reaper(NamedTuple):
    """The process of `reaper.py`. It ends all that is marked with `owner`, and `scratch`."""

    owner: str
    scratch: Path
    pipe: IO[bytes] | None = None

    def tell(self, word: str) -> None:
        """Send the name of a backend that may need cleaning up, or `finished`."""
        if self.pipe:
            with contextlib.suppress(OSError):
                os.write(self.pipe.fileno(), f"{word}\n".encode())
