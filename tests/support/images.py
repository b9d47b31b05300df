"""Images with a Python in them, made with no registry."""

import io
import os
import tarfile
from pathlib import Path

PYTHON = "/opt/env/bin/python"


def image_with_python(project, engine, name, changes=()):
    """Commit the base image with a built environment in it. This replaces the project's matrix."""
    project.write(
        "where.py", "import sys; from repromatrix import probe; probe.metric('p', sys.prefix)"
    )
    project.matrix("stacks: {py: {python: 3.11}}\ncases: {c: {run: where.py}}")
    prefix = Path(project.with_engine().run("--backend", "local")[0]["metrics"]["p"])
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w") as archive:
        for path in ("bin/python", "bin/python3.11", "lib/python3.11"):
            archive.add(prefix / path, f"opt/env/{path}", filter=_without_bytecode)
    container = engine.create_container(os.environ["REPROMATRIX_BASE_IMAGE"], "true")
    engine.put_archive(container, "/", data.getvalue())
    engine.commit(container, *name.split(":"), changes=list(changes))
    engine.remove_container(container)


def _without_bytecode(entry):
    return None if "__pycache__" in entry.name else entry
