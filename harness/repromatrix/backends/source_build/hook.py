"""One call of a build backend, which PEP 517 names a hook."""

import os
from dataclasses import dataclass
from pathlib import Path

from repromatrix import offline
from repromatrix.backends import SYSTEM_PATH
from repromatrix.hosts.processes import OWNER_VARIABLE, user_name


@dataclass(frozen=True)
class Hook:
    """Describes one call of a build backend."""

    script: str  # uv's code, which makes the call and writes down its result
    tree: Path  # the package's source
    venv: Path  # holds the package's build requirements
    python: Path  # the real one, in the environment's prefix
    scratch: Path
    projects: dict[str, str]  # the local projects, by the name of the folder that has the copy

    @property
    def command(self) -> list[str]:
        return [str(self.venv / "bin" / "python"), "-c", self.script]

    @property
    def variables(self) -> dict[str, str]:
        """Like a cell, a build gets none of the user's."""
        variables = {
            "PATH": f"{self.venv / 'bin'}:{self.python.parent}:{SYSTEM_PATH}",
            "VIRTUAL_ENV": str(self.venv),
            "LANG": "C.UTF-8",
            "USER": user_name(),
            "HOME": str(self.scratch / "home"),
            "TMPDIR": str(self.scratch / "tmp"),
            OWNER_VARIABLE: os.environ.get(OWNER_VARIABLE, self.scratch.name),
        }
        if offline.enabled:
            variables["PIP_NO_INDEX"] = "1"  # an old setup.py may start pip itself
        return variables
