"""Writing a first matrix file, for the user's project or script, or for an example."""

import ast
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from repromatrix.disk.files import PROJECT_FILES, read_text, table, write_durably
from repromatrix.errors import UsageError
from repromatrix.matrix import values
from repromatrix.matrix.scripts import unrun_tests
from repromatrix.tools.init.declarations import python_range, read_script_header
from repromatrix.tools.init.drafts import (
    NO_OUTPUTS,
    case_name,
    package_lines,
    python_for,
    supported_pythons,
    yaml_line,
    yaml_text,
)
from repromatrix.tools.init.origins import Origins, package_entries, requirements_file, stack_lines
from repromatrix.tools.init.project_matrix import project_matrix
from repromatrix.tools.init.script import (
    declared_by,
    imported_modules,
    packages_for,
    parse_script,
    unknown_remark,
)
from repromatrix.util.versions import name_of

_OUTPUT_CALL = re.compile(
    r"print\((?!\)|.*file=)"
    r"|[\w.]+\.(?:save|savez|savetxt|to_csv|to_json)\('(\w[\w/-]*\.(?:np[yz]|csv|txt|json))'"
)
_EXAMPLE_SCRIPT = '''\
"""Any script is a case: exit 0 passes. What it records is compared across the matrix."""

import numpy as np

from repromatrix import probe

random = np.random.RandomState(0)
state = random.normal(size=(64, 64)).astype("float32")
for _ in range(5):
    state = np.tanh(state / 2) + np.exp(-state * state)
    probe.record("state", state)
'''
_EXAMPLE_AXIS = "      numpy: [1.26.4, 2.2.6]"

_MATRIX = """\
# `repromatrix plan` lists the cells, and `repromatrix run` runs them.
version: 1

stacks:  # the software to try: every combination of the listed values is run
  main:
{stack}
    # cuda: [none, 12.4]  # picks the framework's build; none is its CPU build

# Without `targets`, cells run on the CPU and on each GPU model of this host.
# targets:
#   cpu: {{}}
#   t4: {{gpu: T4, driver: 535}}

cases:
  {case}:
    {run}
    {outputs}
    # expect: [{{when: {{gpu: any}}, cause: gpu-oom, note: why this is known}}]
"""


class Written(NamedTuple):
    """Lists the files that `init` wrote, and what it had to leave to the user."""

    files: list[Path]
    remarks: Sequence[str]


def write_matrix(path: Path, given: Path | None, as_of: str | None) -> Written:
    """Nothing that exists is overwritten."""
    day = check_request(path, as_of)
    written, home, origins = [path], path.parent, Origins()
    if given is None:
        script = home / "example.py"
        if not script.exists():
            write_durably(script, _EXAMPLE_SCRIPT.encode())
            written.append(script)
        elif read_text(script) != _EXAMPLE_SCRIPT:
            raise UsageError(f"{script} already exists. Use it with `repromatrix init {script}`.")
        text = _script_matrix(script, home, day, "3.12", ["    packages:", _EXAMPLE_AXIS])
    elif folder := _project_of(given, home):
        text, origins = project_matrix(folder, None if folder.samefile(given) else given, path, day)
    else:
        day, python = _day_and_python(given, day)
        packages, origins = _script_packages(given, python, home)
        text = _script_matrix(given, home, day, python, [*stack_lines(origins, path), *packages])
    for file, lines in requirements_file(origins, path).items():
        write_durably(file, lines.encode())
        written.append(file)
    write_durably(path, text.encode())
    return Written(written, origins.remarks)


def check_request(path: Path, as_of: str | None) -> str | None:
    """Refuse a matrix file that exists, and return the day that `--as-of` names."""
    if os.path.lexists(path):
        raise UsageError(f"{path} already exists. Edit it, or name a new file with -f.")
    try:
        return as_of and values.day(as_of)
    except ValueError as error:
        raise UsageError(f"--as-of: {error}") from None


def _project_of(given: Path, home: Path) -> Path | None:
    """Return the project that a folder is, or that the given tests belong to."""
    if not given.is_dir() and (not unrun_tests(given) or read_script_header(given) is not None):
        return None
    start, home = given.resolve(), home.resolve()
    above = [folder for folder in start.parents if folder.is_relative_to(home)]
    for folder in (start, *above):
        if any((folder / name).is_file() for name in PROJECT_FILES):
            return Path(os.path.relpath(folder))
    # Tests often have a requirements.txt of their own, so the outermost is the project's.
    for folder in (*reversed(above), start) if given.is_dir() else ():
        if (folder / "requirements.txt").is_file():
            return Path(os.path.relpath(folder))
    return (Path(os.path.relpath(home)) if above else given) if given.is_dir() else None


def case_of(script: Path, home: Path) -> tuple[str, str]:
    """Return the case's name, and the line that runs it."""
    key = "pytest" if unrun_tests(script) else "run"
    return case_name(script), f"{key}: {yaml_text(os.path.relpath(script, home))}"


def _script_matrix(
    script: Path, home: Path, day: str | None, python: str, packages: list[str]
) -> str:
    stack = [yaml_line(2, "python", python)]
    if day:
        note = "unpinned packages use only releases made by this day"
        stack.append(yaml_line(2, "as_of", day, note))
    case, run = case_of(script, home)
    return _MATRIX.format(
        stack="\n".join([*stack, *packages]), case=case, run=run, outputs=_outputs(script)
    )


def _day_and_python(script: Path, day: str | None) -> tuple[str | None, str]:
    parse_script(script)  # which names a file that cannot be read
    header = read_script_header(script)
    if cutoff := re.match(
        r"\d{4}-\d\d-\d\d", str(table(header, "tool", "uv").get("exclude-newer"))
    ):
        day = day or cutoff[0]
    python = python_for(day)
    allowed = python_range(table(header).get("requires-python"), script)
    if not allowed.contains(f"{python}.99"):
        pythons = supported_pythons(allowed, (), None, str(script))
        python = pythons[0] if Version(pythons[0]) >= Version(python) else pythons[-1]
    return day, python


def _script_packages(script: Path, python: str, home: Path) -> tuple[list[str], Origins]:
    """Return the stack's `packages`, and what else the script says of where they come from."""
    requirements, origins = declared_by(script)
    about = "from the script's header"
    if "dependencies" not in table(read_script_header(script)):
        named = {*map(name_of, requirements), *origins.names(script)}
        added, unknown = packages_for(imported_modules(script), named)
        requirements += map(Requirement, sorted(added))
        about = "guessed from the imports"
        if unknown:
            origins.remarks.append(unknown_remark(unknown))
    entries = package_entries(((r, "") for r in requirements), python, home)
    lines = package_lines(entries, f"{about}; to compare versions, list them, as in [1.26, 2.2]")
    return lines or ["    # packages: {numpy: [1.26, 2.2]}"], origins


def _outputs(script: Path) -> str:
    """Name the files that the script is sure to save. An output that is missing fails a cell."""
    pending = parse_script(script).body if not unrun_tests(script) else []
    found = []
    while pending:
        node = pending.pop(0)
        if isinstance(node, (ast.FunctionDef, ast.For, ast.With)) or "__main__" in ast.unparse(
            getattr(node, "test", ast.Pass())
        ):
            called = not isinstance(node, ast.FunctionDef) or node.name == "main"
            pending += getattr(node, "body", []) if called else []
        elif isinstance(node, ast.Expr) and (call := _OUTPUT_CALL.match(ast.unparse(node))):
            found.append(call[1] or "stdout")
    if not set(found) - {"stdout"}:
        return NO_OUTPUTS
    names = ", ".join(map(yaml_text, dict.fromkeys(found)))
    return f"outputs: [{names}]  # what to compare across cells"
