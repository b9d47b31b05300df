"""`init`: write a first matrix file."""

import shlex
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from repromatrix.cli.options import DEFAULT_MATRIX, MatrixOption, repeat_options
from repromatrix.tools.init.write import write_matrix


def command(
    path: Annotated[
        Path | None,
        typer.Argument(
            help="A script, a notebook, a file or folder of tests, or a project's folder."
        ),
    ] = None,
    file: MatrixOption = DEFAULT_MATRIX,
    from_report: Annotated[
        Path | None,
        typer.Option(
            "--from",
            metavar="REPORT",
            help="Take the versions and the GPU from a bug report, and without PATH its script.",
        ),
    ] = None,
    as_of: Annotated[
        str | None, typer.Option(metavar="DAY", help="Use only packages released by this day.")
    ] = None,
) -> None:
    """Write a working matrix file, for your script or project, or with an example."""
    options: dict[str, object] = {"-f": file}
    if from_report is None:
        written = write_matrix(file, path, as_of)
    else:
        # It asks the index and conda-forge, whose clients are slow to import.
        from repromatrix.tools.init.from_report import write_from_report

        written, script = write_from_report(file, path, as_of, from_report)
        if script:
            print("The report holds this script, which has not been run:", end="\n\n")
            print(textwrap.indent(script.code, "  | ", lambda _: True), end="\n\n")
            if undefined := script.undefined_names():
                print(f"It is incomplete: it never defines {', '.join(undefined)}.")
            print("Read it first. It runs only in a container, unless you give --backend local.")
            options["--backend"] = "docker"
    for remark in written.remarks:
        print(textwrap.fill(remark, 100, break_on_hyphens=False, break_long_words=False))
    then = shlex.join(["repromatrix", "run", *repeat_options(options)])
    print(f"Wrote {' and '.join(map(str, written.files))}. Next: {then}")
