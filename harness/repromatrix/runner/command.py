"""Reading a case's command: whether it is pytest, and which scripts outside the folder it runs."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from repromatrix.matrix.scripts import is_notebook, script_position
from repromatrix.model import Case, Mount

_SCRIPTS = (".py", ".ipynb", ".sh")


def pytest_position(command: Sequence[str]) -> int | None:
    """Return where pytest's own arguments start, if the command is pytest."""
    if os.path.basename(command[0]) in ("pytest", "py.test"):
        return 1
    position = script_position(command)
    is_module = position and list(command[position - 1 : position + 1]) == ["-m", "pytest"]
    return position + 1 if position and is_module else None


def case_command(case: Case, folder: Path) -> tuple[list[str], list[Mount]]:
    """Return the case's arguments, and the scripts outside the matrix folder that they name."""
    command, outside = list(case.command), []
    for index, name, path in _named_paths(case, folder):
        if path.is_relative_to(folder):
            spelled = os.path.join("." if index == 0 else "", path.relative_to(folder))
        else:
            spelled = str(path)
            outside.append(Mount(path=spelled))
        command[index] = spelled + command[index].removeprefix(name)
    position = script_position(command)
    if position and is_notebook(command[position]):
        command[position:position] = ["-m", "repromatrix_notebook"]
    return command, outside


def outside_scripts(case: Case, folder: Path) -> list[str]:
    """List the files outside the matrix folder that the command runs, as paths from that folder."""
    found, is_suite = [], pytest_position(case.command) is not None
    for _, name, path in _named_paths(case, folder):
        if not path.is_relative_to(folder):
            # Other arguments may name what the case writes, such as a report.
            is_script = path.is_file() and (
                path.suffix.lower() in _SCRIPTS or os.access(path, os.X_OK)
            )
            for file in [path] if is_script else path.rglob("test_*.py") if is_suite else ():
                found.append(os.path.relpath(file, folder) if name[0] == "." else str(file))
    return found


def _named_paths(case: Case, folder: Path) -> Iterator[tuple[int, str, Path]]:
    """Yield each script or test that is named by a path that may leave the matrix folder."""
    first_test = pytest_position(case.command) or len(case.command)
    for index, argument in enumerate(case.command):
        name = argument.partition("::")[0]
        is_script = index in (1, script_position(case.command)) or index >= first_test
        # A program with an absolute path may be one of an image.
        if name.startswith(("..", "~", "/") if is_script else ("..", "~") if index == 0 else ()):
            path = Path(os.path.normpath(folder / os.path.expanduser(name)))
            if os.path.exists(path):
                yield index, name, path
