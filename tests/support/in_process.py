"""The command line, for a process that was forked with the harness already imported."""

import os
import sys

from repromatrix.cli import main, report, run  # noqa: F401
from repromatrix.report.page import render  # noqa: F401


def repromatrix(folder, state, arguments):
    os.chdir(folder)
    os.environ.update(CUDA_VISIBLE_DEVICES="", REPROMATRIX_CACHE=str(state / "cache"))
    (state / "pid").write_text(str(os.getpid()))
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(state / name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    sys.argv = ["repromatrix", *arguments, "--json"]
    main()
