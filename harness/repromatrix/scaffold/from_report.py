"""`init --from REPORT`: writing the reporter's matrix, and their script if the user has none."""

import ast
import itertools
import os
import sys
from pathlib import Path

from repromatrix.causes.lines import clean_lines
from repromatrix.errors import UsageError
from repromatrix.explain.explanation import explain, read_pasted_text
from repromatrix.files import write_durably
from repromatrix.scaffold.imports import imported_modules, modules_in, parse_script
from repromatrix.scaffold.reported_matrix import render_matrix
from repromatrix.scaffold.reported_needs import needs_of
from repromatrix.scaffold.reported_pins import is_vouched_for
from repromatrix.scaffold.reported_script import ReportedScript, find_script
from repromatrix.scaffold.reported_stacks import draft_stacks
from repromatrix.scaffold.script_needs import declared_by
from repromatrix.scaffold.write import Written, case_of, check_request


def write_from_report(
    path: Path, given: Path | None, as_of: str | None, report: Path
) -> tuple[Written, ReportedScript | None]:
    """Return the files written, and the script if it is the report's. Nothing is overwritten."""
    day = check_request(path, as_of)
    text = read_pasted_text(report)
    script = None if given else find_script(text)
    if script:
        tree = script.tree
        modules = modules_in(ast.walk(tree)) - sys.stdlib_module_names - {"repromatrix"}
    elif given and not given.is_dir():
        tree, modules = parse_script(given), imported_modules(given)
        _require_usual_index(given)
    else:
        problem = f"{given} is a folder" if given else f"{report} holds no Python with an import"
        raise UsageError(
            f"{problem}. Name the reproducer too: repromatrix init SCRIPT --from {report}"
        )
    lines = clean_lines(text)
    explanation = explain(lines)
    found = explanation.environment
    if not (found.python or found.packages or found.gpu or found.driver):
        raise UsageError(
            f"{report}: names no Python, package or GPU. Add the output of `pip freeze` or "
            "`python -m torch.utils.collect_env` to it, or leave out --from."
        )
    needs = needs_of(modules, ast.unparse(tree), found, lines)
    stacks = draft_stacks(found, lines, needs, day)
    # A traceback or a list can name any package, and installing one may run its code.
    asked_for = {*needs.required, *needs.optional}
    is_strangers = not all(name in asked_for or is_vouched_for(name) for name in stacks[0].packages)
    reproducer = given or _unused_name(path.parent)
    if script:
        write_durably(reproducer, script.file_text.encode())
    matrix = render_matrix(
        explanation, stacks, *case_of(reproducer, path.parent), bool(script) or is_strangers
    )
    write_durably(path, matrix.encode())
    return Written([path, reproducer] if script else [path], stacks[0].left_out), script


def _require_usual_index(script: Path) -> None:
    """The reporter's versions are looked up on the index, and would replace its sources."""
    requirements, origins = declared_by(script)
    if origins.lines or any(requirement.url for requirement in requirements):
        raise UsageError(
            f"{script} names a URL, a path or an index for its packages, which --from would not "
            f"use. Run `repromatrix init {script}`, and put in the versions that `explain` prints."
        )


def _unused_name(folder: Path) -> Path:
    numbered = (f"reproducer_{number}.py" for number in itertools.count(2))
    paths = (folder / name for name in itertools.chain(["reproducer.py"], numbered))
    return next(path for path in paths if not os.path.lexists(path))
