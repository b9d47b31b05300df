"""`init --from REPORT`: writing the reporter's matrix, and their script if the user has none."""

import ast
import itertools
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

from repromatrix.causes.lines import clean_lines
from repromatrix.disk.files import write_durably
from repromatrix.errors import UsageError
from repromatrix.hardware import drivers, gpus
from repromatrix.tools.explain.environment import ReportedEnvironment
from repromatrix.tools.explain.explanation import Explanation, explain, read_pasted_text
from repromatrix.tools.init.drafts import (
    NO_OUTPUTS,
    DraftStack,
    DraftValue,
    comment_lines,
    guess,
    package_lines,
    yaml_line,
    yaml_text,
)
from repromatrix.tools.init.reported_pins import is_vouched_for, needs_of
from repromatrix.tools.init.reported_script import ReportedScript, find_script
from repromatrix.tools.init.reported_stacks import draft_stacks
from repromatrix.tools.init.script import declared_by, imported_modules, modules_in, parse_script
from repromatrix.tools.init.write import Written, case_of, check_request

# Writing the text of a matrix file for `init --from REPORT`.


_HEADING = """\
# Drawn from a bug report. What the report does not say is marked "guess": check those lines.
# `repromatrix run` runs the CPU cells anywhere, and a GPU cell on a host that has its GPU.
version: 1
"""
_UNTRUSTED = "untrusted: true  # a stranger's code: it needs a container, or --backend local\n"
_GPU_TARGET = "reported-gpu"


def render_matrix(
    explanation: Explanation, stacks: list[DraftStack], case: str, run: str, is_untrusted: bool
) -> str:
    environment = explanation.environment
    on_gpu = any(value.text != "none" for stack in stacks for value in stack.cuda)
    any_device = any(not stack.cuda and not stack.cpu_only for stack in stacks)
    has_gpu = on_gpu or bool(environment.gpu or environment.driver)
    lines = [
        _HEADING + _UNTRUSTED if is_untrusted else _HEADING,
        "stacks:",
        *comment_lines(1, *explanation.notes),
    ]
    for stack in stacks:
        lines += [*_stack(stack), ""]
    lines += ["targets:", "  cpu: {}"]
    if has_gpu:
        lines += _gpu_target(environment)
    if has_gpu and not (on_gpu or any_device):
        why = "The report shows no CUDA build, so no cell runs here. Add a version to `cuda`."
        lines += comment_lines(2, why)
    lines += ["", "cases:", f"  {case}:", f"    {run}"]
    lines.append(f"    {NO_OUTPUTS}")
    baseline = next(s for s in stacks if not s.cuda or any(v.text == "none" for v in s.cuda))
    if len(stacks) > 1:
        about = "whose numbers the others are compared with"
        lines.append(f"    reference: {{stack: {baseline.name}, target: cpu}}  # {about}")
    if has_gpu and (cpu_only := [stack.name for stack in stacks if stack.cpu_only]):
        lines.append(f"    exclude: [{{stack: [{', '.join(cpu_only)}], target: {_GPU_TARGET}}}]")
    return "\n".join([*lines, *_expectation(explanation), ""])


def _stack(stack: DraftStack) -> Iterator[str]:
    yield yaml_line(1, stack.name, note=stack.about)
    yield from comment_lines(2, *stack.remarks)
    yield yaml_line(2, "python", *stack.python)
    if stack.cuda:
        texts = ", ".join(value.text for value in stack.cuda)
        yield yaml_line(2, "cuda", f"[{texts}]" if "," in texts else texts, stack.cuda[-1].note)
    if stack.as_of:
        yield yaml_line(2, "as_of", *stack.as_of)
    if stack.conda:
        yield yaml_line(2, "conda", note="conda-forge's CPU build, a fraction of the usual size")
        yield from (yaml_line(3, name, *value) for name, value in stack.conda.items())
    yield from package_lines(stack.packages)
    if stack.override:
        why = "as the reporter had them, whatever other packages ask for"
        yield yaml_line(2, "override", f"[{', '.join(stack.override)}]", why)


def _gpu_target(environment: ReportedEnvironment) -> Iterator[str]:
    yield f"  {_GPU_TARGET}:"
    gpu = _gpu(environment.gpu)
    yield yaml_line(2, "gpu", *gpu)
    if not environment.driver:
        return
    driver = _driver(environment.driver)
    capability = gpus.capability_of(environment.gpu or "any")
    if impossible := drivers.conflict(gpu.text, capability, driver.text.strip('"')):
        yield from comment_lines(2, f"The report's driver is left out, since {impossible}.")
    else:
        yield yaml_line(2, "driver", *driver)


def _driver(version: str) -> DraftValue:
    number = int(version.partition(".")[0])
    # Since 430, branches count in fives, and only Windows numbers its drivers in between.
    branch = number - number % 5 if number > 430 else number
    text = str(branch) if branch == number else f'">={branch},<{branch + 5}"'
    return DraftValue(text, f"the branch of the reporter's {version}")


def _gpu(name: str | None) -> DraftValue:
    if name is None:
        return guess("any", "the report names no GPU")
    if not name.endswith("..."):
        return DraftValue(yaml_text(name))
    whole_words = re.sub(r"[ -]?\w*\.\.\.$", "", name)
    known = gpus.capability_of(whole_words) is not None
    return guess(yaml_text(whole_words) if known else "any", f"the report has only '{name}'")


def _expectation(explanation: Explanation) -> Iterator[str]:
    if explanation.evidence:
        seen = textwrap.shorten(explanation.evidence, 240, placeholder=" ...")
        yield from comment_lines(2, f"The report shows {explanation.cause}: {seen}")
    if explanation.cause != "unknown":
        yield from comment_lines(2, "Once a cell fails that way, this makes it a known failure:")
        yield f"    # expect: [{{when: {{stack: reported}}, cause: {explanation.cause}}}]"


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
