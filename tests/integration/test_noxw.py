"""`noxw` on a host that has no nox."""

import shutil
import subprocess
import sys

from support.project import REPOSITORY

SESSION = "import nox\n@nox.session(python=False)\ndef hello(session): print('started')"


def test_it_starts_without_using_ensurepip(project):
    subprocess.run([sys.executable, "-m", "venv", project.folder / "host"], check=True)
    shutil.copy(REPOSITORY / "noxw", project.folder)
    project.write("noxfile.py", SESSION)
    project.command = [project.folder / "host/bin/python", "noxw"]
    project.env["PATH"] = "/nowhere"
    assert project.cli("-s", "hello").stdout == "started\n"
    assert not (project.folder / ".noxw/bin/pip").exists()  # which ensurepip would have put there
    assert not (project.folder / "host/bin/nox").exists()
