"""The Python that uv is given, which stands between uv and the code of a source package.

uv stays on this host, where it has the indexes, their credentials and the cache. It builds in a
virtual environment whose `python` is this launcher, so each call of a build backend, for metadata
or for a wheel, goes to `backends/source_build`.
"""

import json
import os
import platform
import shlex
import sys
from pathlib import Path

from uv import find_uv_bin

from repromatrix.disk.files import cache_dir, digest, own_dir, write_durably
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.packages import offline

# `--backend`, for the builds of source packages, which any resolution or install may start.


backend_name = "auto"


_SCRIPT = """\
#!/bin/sh
if [ "$1" = -I ]; then
    # uv asks about the Python, and makes virtual environments from its "base executable".
    # The answer is kept, so that the Python need not start once it holds a stranger's packages.
    answer={launcher}.json
    if [ ! -s "$answer" ]; then
        claim='import sys; sys._base_executable = sys.argv.pop()'
        {python} -I -S -B -c "$claim; $4" {launcher} >"$answer.$$" || exit
        mv "$answer.$$" "$answer"
    fi
    exec cat "$answer"
fi
# The working folder and the start of the PATH are the package's, so ours must not look there.
tree=$(pwd -P) && cd / || exit
export PATH="${{PATH#*:}}" PYTHONPATH="$REPROMATRIX_MODULES"
exec "$REPROMATRIX_PYTHON" -m repromatrix.backends.source_build "$0" "$tree" "$2"
"""


def launcher_for(python: Path) -> Path:
    # The answer that is kept depends on the host and on uv too.
    uv_changed = os.stat(find_uv_bin()).st_mtime
    key = digest([_SCRIPT, str(python), platform.release(), platform.libc_ver(), uv_changed])
    launcher = own_dir() / "launchers" / key / "python"
    if not launcher.exists():
        paths = {"python": shlex.quote(str(python)), "launcher": shlex.quote(str(launcher))}
        write_durably(launcher, os.fsencode(_SCRIPT.format(**paths)))
    if not os.access(launcher, os.X_OK):
        launcher.chmod(0o755)
    return launcher


def launcher_variables(python: Path, request: EnvironmentRequest, error: Path) -> dict[str, str]:
    """Return what the launcher needs from uv's variables. If our side fails, `error` says why."""
    projects = {}
    for source in request.sources:
        if source.is_project(request.folder):
            projects[source.key] = str(source.path(request.folder))
    settings = {
        "backend": backend_name,
        "python": str(python),
        "projects": projects,
        "offline": offline.enabled,
        "error": str(error),
    }
    return {
        "PATH": os.environ.get("PATH") or os.defpath,  # to which uv adds the package's own
        "REPROMATRIX_BUILD": json.dumps(settings),
        "REPROMATRIX_CACHE": str(cache_dir()),
        "REPROMATRIX_PYTHON": sys.executable,
        "REPROMATRIX_MODULES": os.pathsep.join(map(os.path.abspath, sys.path)),
    }
