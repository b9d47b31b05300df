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

# `--backend`. It is global because any resolution or install, in any command, may start a build.
backend_name = "auto"

_SCRIPT = """\
#!/bin/sh
if [ "$1" = -I ]; then
    # uv asks about the Python, and makes virtual environments from its "base executable".
    # The base's Python answers, once for all, since another may hold a stranger's packages.
    answer={folder}/answer.json
    if [ ! -s "$answer" ]; then
        claim='import sys; sys._base_executable = sys.argv.pop()'
        {python} -I -S -B -c "$claim; $4" {folder}/{base}/python >"$answer.$$" || exit
        mv "$answer.$$" "$answer"
    fi
    exec sed s/{base}/{prefix}/g "$answer"
fi
# The working folder and the start of the PATH are the package's, so ours must not look there.
tree=$(pwd -P) && cd / || exit
export PATH="${{PATH#*:}}" PYTHONPATH="$REPROMATRIX_MODULES"
exec "$REPROMATRIX_PYTHON" -m repromatrix.backends.source_build "$0" "$tree" "$2"
"""


def launcher_for(prefix: Path, base: Path) -> Path:
    # The answer that is kept depends on the host and on uv too.
    uv_changed = os.stat(find_uv_bin()).st_mtime
    key = digest([_SCRIPT, str(base), platform.release(), platform.libc_ver(), uv_changed])
    folder = own_dir() / "launchers" / key
    launcher = folder / prefix.name / "python"
    if not launcher.exists():
        script = _SCRIPT.format(
            folder=shlex.quote(str(folder)),
            python=shlex.quote(f"{base}/bin/python"),
            base=base.name,
            prefix=prefix.name,
        )
        write_durably(launcher, os.fsencode(script))
    if not os.access(launcher, os.X_OK):
        launcher.chmod(0o755)
    return launcher


def launcher_variables(python: Path, request: EnvironmentRequest, error: Path) -> dict[str, str]:
    """Return what the launcher needs from uv's variables. If our side fails, `error` says why."""
    settings = {
        "backend": backend_name,
        "python": str(python),
        "projects": {s.key: str(s.path(request.folder)) for s in request.projects()},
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
