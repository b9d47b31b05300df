"""Loading a matrix file: checking the paths that it names, and getting its plan of cells."""

import difflib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from repromatrix.errors import UsageError
from repromatrix.hardware import gpus
from repromatrix.matrix import values
from repromatrix.matrix.document import Document, MatrixError, Place
from repromatrix.matrix.expand import ListReleases, ReleaseAxes, command_of, expand, parts_of
from repromatrix.matrix.schema import CaseSpec, MatrixSpec, validate
from repromatrix.matrix.scripts import is_python, script_position, unrun_tests
from repromatrix.matrix.selectors import SelectorKeys
from repromatrix.model import STACK_SETTINGS, Key, Plan, Target


@dataclass(frozen=True)
class Matrix:
    path: Path
    plan: Plan
    selector_keys: SelectorKeys
    names_targets: bool  # if not, its targets are those of this host
    is_untrusted: bool

    @property
    def folder(self) -> Path:
        return self.path.parent.resolve()


def load_matrix(
    path: Path,
    *,
    host_gpus: Callable[[], list[str]],
    list_releases: ListReleases,
    known_releases: Mapping[str, tuple[str, ...]],
    check_paths: bool = True,
) -> Matrix:
    """Read and expand a file. GPUs and releases are looked up only if the file needs them."""
    document = Document(path)
    spec = validate(document)
    targets = _targets(spec, host_gpus)
    keys = _selector_keys(spec, targets)
    try:
        if check_paths:
            _check_stack_paths(spec, path.parent)
            for name, case in spec.cases.items():
                _check_script(name, case, path.parent)
        plan = expand(spec, targets, keys, ReleaseAxes(list_releases, known_releases))
    except MatrixError as error:
        raise UsageError(document.describe(error.place, error)) from None
    return Matrix(path, plan, keys, bool(spec.targets), spec.untrusted)


def _targets(spec: MatrixSpec, host_gpus: Callable[[], list[str]]) -> dict[str, Target]:
    if spec.targets:
        return {name: Target(name=name, **dict(target)) for name, target in spec.targets.items()}
    targets = {"cpu": Target(name="cpu")}
    for model in host_gpus():
        name = gpus.slug(model)
        targets[name] = Target(name=name, gpu=model)
    return targets


def _selector_keys(spec: MatrixSpec, targets: dict[str, Target]) -> SelectorKeys:
    names = {"case": list(spec.cases), "stack": list(spec.stacks), "target": list(targets)}
    keys: list[Key] = [("builtin", name) for name in (*names, "gpu")]
    if any(target.driver for target in targets.values()):
        keys.append(("builtin", "driver"))
    for stack in spec.stacks.values():
        for part in (stack, *stack.include):
            keys += [("builtin", name) for name in STACK_SETTINGS if getattr(part, name)]
            for key in part.packages | part.conda:
                keys.append(("package", values.package_name(key)))
            keys += [("variable", name) for name in part.env]
    for case in spec.cases.values():
        keys += [("param", name) for name in case.params]
    return SelectorKeys(names, keys)


def _check_stack_paths(spec: MatrixSpec, folder: Path) -> None:
    for name, stack in spec.stacks.items():
        for place, part in parts_of(name, stack):
            for index, path in enumerate(part.requirements):
                _require_path(folder, path, (*place, "requirements", index))
            for package, versions in part.packages.items():
                for index, wanted in enumerate(versions):
                    if isinstance(wanted, str) and values.is_path(wanted):
                        _require_path(folder, wanted, (*place, "packages", package, index))


def _check_script(name: str, case: CaseSpec, folder: Path) -> None:
    """The script must exist, and must not pass without running the tests that it defines."""
    place = ("cases", name, "pytest" if case.pytest else "run")
    typed = case.pytest or case.run
    if isinstance(typed, str):
        words = typed.split()
        hint = f"For arguments, write a list: [{', '.join(words)}]." if len(words) > 1 else ""
        _require_path(folder, typed.partition("::")[0] if case.pytest else typed, place, hint)
    elif case.run and is_python(case.run[0]):
        _require_path(folder, case.run[0], place)

    command = command_of(case)
    if position := script_position(command):
        script = command[position]
        if command[position - 1] == "-m":
            script = script.replace(".", "/") + ".py"
        path = folder / os.path.expanduser(script)
        if script.lower().endswith(".py") and (problem := unrun_tests(path)):
            raise MatrixError(f"{script} {problem}. Write 'pytest: {script}' instead.", *place)


def _require_path(folder: Path, text: str, place: Place, hint: str = "") -> None:
    path = folder / os.path.expanduser(text)
    if os.path.exists(path):
        return
    advice = "Paths are relative to the matrix file."
    if os.path.isdir(path.parent):
        by_lower = {name.lower(): name for name in os.listdir(path.parent)}
        if close := difflib.get_close_matches(path.name.lower(), by_lower):
            advice = f"Did you mean '{by_lower[close[0]]}'?"
    raise MatrixError(f"'{text}' does not exist. {hint or advice}", *place)
