"""What `plan` and `run` say before anything is built."""

import json
import random

from repromatrix.environments.lock import LockFile

MATRIX = "stacks: {s: {python: 3.11, packages: {%s}}}\ncases: {c: {run: c.py, timeout: 90m}}"


def test_only_what_the_cache_lacks_is_announced(project, index):
    for name, mib in (("large", 5), ("small", 2)):
        index.add(name, "1.0", files={f"{name}.bin": random.Random(0).randbytes(mib << 20)})
    project.scripts(c="")
    project.matrix(MATRIX % "large: any")
    first = project.cli("run").stderr
    assert first.startswith("To lock and build: 1 environment, of a size not known yet.\n")
    assert "To run: 1 cell not timed here, whose timeouts allow 1h30m." in first
    assert "To " not in project.cli("plan").stdout + project.cli("run").stderr

    project.matrix(
        "stacks: {s: {python: 3.11, packages: {large: any}, include: {packages: {small: any}}}}\n",
        "cases: {c: {run: c.py, timeout: 90m}}",
    )
    project.cli("lock")
    index.status = 503
    *_, build, run = project.cli("plan").stdout.splitlines()
    assert build.startswith("To build: 1 environment. To download: up to 2 MiB (")
    assert build.endswith("for small 1.0.")
    assert run.startswith("To run: 1 cell that last took ")

    # As an older release wrote it. Its environments are the same ones.
    with_sizes = LockFile(project.folder / "matrix.yaml")
    assert all(p.size for e in with_sizes.contents.environments.values() for p in e.conda)
    with_sizes.path.write_text(json.dumps(with_sizes.contents.model_dump()))
    wanted = "To build: 1 environment. The lock has no size for 1 package to download."
    assert wanted in project.cli("plan").stdout
