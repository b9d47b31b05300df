"""The program that runs one call of a source package's build backend, in uv's stead.

`environments/launcher.py` starts it. It imports little, since a build calls it several times.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from repromatrix import offline
from repromatrix.backends.source_build.hook import Hook
from repromatrix.errors import ReproMatrixError
from repromatrix.files import remove_tree, write_durably


def _run(hook: Hook, backend: str) -> int:
    if backend != "local":
        from repromatrix.backends.source_build.isolated import isolating_backend, run_isolated

        if isolating := isolating_backend(backend, hook):
            return run_isolated(isolating, hook)
    return subprocess.call(hook.command, cwd=hook.tree, env=hook.variables)


@contextlib.contextmanager
def _with_real_python(hook: Hook) -> Iterator[None]:
    """The build's own processes start the real Python. uv's next call must come here again."""
    link = hook.venv / "bin" / "python"
    launcher = link.readlink()
    settings = f"home = {hook.python.parent}\ninclude-system-site-packages = false\n"
    write_durably(hook.venv / "pyvenv.cfg", os.fsencode(settings))
    link.unlink()
    link.symlink_to(hook.python)
    try:
        yield
    finally:
        link.unlink()
        link.symlink_to(launcher)


def _main(venv_python: str, tree: str, script: str) -> int:
    settings = json.loads(os.environ["REPROMATRIX_BUILD"])
    offline.enabled = settings["offline"]
    # Beside the error file, so that it goes when uv has ended, however this process did.
    error_file = Path(settings["error"])
    scratch = Path(tempfile.mkdtemp(prefix="build-", dir=error_file.parent)).resolve()
    venv, python = Path(venv_python).parents[1], Path(settings["python"])
    hook = Hook(script, Path(tree), venv, python, scratch, settings["projects"])
    try:
        for name in ("home", "tmp"):
            (scratch / name).mkdir()
        with _with_real_python(hook):
            return _run(hook, settings["backend"])
    except KeyboardInterrupt:
        return 130
    except (ReproMatrixError, OSError) as error:
        error_file.write_text(f"A source package could not be built: {error}", "utf-8")
        return 1
    finally:
        remove_tree(scratch)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
