"""What `find` is to run: a script, or a case of the matrix with its versions set free."""

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet

from repromatrix.disk.files import digest, is_yaml, own_dir, write_durably
from repromatrix.environments.request import request_of
from repromatrix.errors import HarnessError, UsageError, suggest
from repromatrix.hardware.inventory import refusal
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.scripts import script_position, unrun_tests
from repromatrix.matrix.values import is_git, is_path
from repromatrix.matrix.where import cells_of_case
from repromatrix.model import Case, Package, Target, Variant
from repromatrix.packages.frameworks import plain_name
from repromatrix.packages.modules import also_needed_by
from repromatrix.packages.pythons import OUR_PYTHON
from repromatrix.run.sandbox import backend_for_cells, backend_for_script
from repromatrix.run.snapshot import FileSnapshot
from repromatrix.run.spec import CellSpec, SpecFactory, harness_files
from repromatrix.tools.bisect.trials import variant_with
from repromatrix.tools.init.drafts import case_name
from repromatrix.tools.init.requirements import applies, python_range
from repromatrix.tools.init.script import (
    declared_by,
    imported_modules,
    packages_for,
    parse_script,
    read_script_header,
)
from repromatrix.util.versions import name_of

ANY = "any"


@dataclass(frozen=True)
class Subject:
    """The cell to run. Its variant names packages, but no Python and no day."""

    spec: CellSpec
    pythons: SpecifierSet
    remarks: Sequence[str] = ()


def script_subject(
    script: Path,
    requirements: Path | None,
    target: Target,
    results: Path,
    backend: str,
) -> Subject:
    """Run the script from the current folder, if it lies there, as its user would."""
    parse_script(script)
    here, path = Path.cwd(), Path(os.path.abspath(script))
    folder = here if path.is_relative_to(here) else path.parent
    is_suite = bool(unrun_tests(script))
    program = ("python", "-m", "pytest") if is_suite else ("python",)
    command = (*program, os.path.relpath(path, folder))
    case = Case(name=case_name(script), command=command, is_pytest=is_suite)

    header = read_script_header(script) or {}
    declared, origins = declared_by(script)
    # A git or local package loses its marker when read, so apply that now, with our own Python.
    lines = [str(r) for r in declared if not r.url or applies(r, OUR_PYTHON)] + origins.lines
    # Before 3.0, Matplotlib fails where there is no display.
    variant = Variant(stack="find", cuda=_cuda(origins.cudas, target), env={"MPLBACKEND": "Agg"})
    variant = _with_requirements(variant, folder, lines, requirements)
    spec = CellSpec(
        cell_id=case.name,
        label=case.name,
        case=case,
        params={},
        variant=_with_imports(variant, folder, imported_modules(script)),
        target=target,
        environment=None,
        files=FileSnapshot.take(folder, harness_files(results), set()),
        passed_variables={},
        backend=backend_for_script(backend, script),
    )
    return Subject(spec, python_range(header.get("requires-python"), script), origins.remarks)


def case_subject(
    matrix: Matrix,
    name: str,
    where: Sequence[str],
    requirements: Path | None,
    results: Path,
    backend: str,
) -> Subject:
    """Take the first cell of the case that this host can run."""
    if name not in matrix.plan.cases:
        advice = suggest(name, matrix.plan.cases)
        raise UsageError(f"There is no script and no case '{name}'. {advice}")
    cells = cells_of_case(matrix, name, where)
    runnable = [cell for cell in cells if not refusal(matrix.plan, cell)]
    if not runnable:
        raise HarnessError(f"No cell of {name} can run here: {refusal(matrix.plan, cells[0])}")
    cell = runnable[0]
    backend = backend_for_cells(backend, matrix, [cell])
    spec = SpecFactory(matrix, [cell], results).make(cell, None, backend)

    freed = dict(spec.variant.packages)
    for key, package in freed.items():
        if not (is_git(package.wanted) or is_path(package.wanted)):
            freed[key] = package.model_copy(update={"wanted": ANY})
    unset = dict.fromkeys(("python", "as_of", "resolution", "interpreter", "image"))
    variant = variant_with(spec.variant, packages=freed, **unset)
    modules: set[str] = set()
    if not spec.variant.is_built and (position := script_position(spec.case.command)):
        script = matrix.folder / spec.case.command[position]
        if script.is_file():
            modules = imported_modules(script)
    variant = _with_requirements(variant, matrix.folder, [], requirements)
    variant = _with_imports(variant, matrix.folder, modules)
    return Subject(replace(spec, variant=variant), SpecifierSet())


def _cuda(named: Collection[str], target: Target) -> str | None:
    """Choose among the framework's own indexes that the script names."""
    suited = [cuda for cuda in named if (cuda == "none") == (target.gpu is None)]
    return max(suited or named, default=None)


def _with_requirements(
    variant: Variant, folder: Path, lines: list[str], given: Path | None
) -> Variant:
    """Join the stack's requirements file, these lines and `--requirements`, so that all hold."""
    if given and not given.is_file():
        raise UsageError(f"--requirements {given}: there is no such file.")
    files = [folder / os.path.expanduser(variant.requirements)] if variant.requirements else []
    if given:
        files.append(Path(os.path.abspath(given)))
    if not lines and len(files) < 2:
        name = os.path.relpath(files[0], folder) if files else None
        return variant_with(variant, requirements=name)
    if conda_files := [file for file in files if is_yaml(file)]:
        raise UsageError(
            f"{os.path.relpath(conda_files[0])}: a conda file cannot be joined with other "
            "requirements. Put them all in its 'pip:' part."
        )
    text = "\n".join([*lines, *(f"-r {file}" for file in files)])
    joined = own_dir() / "bisect" / f"{digest(text)}.txt"
    write_durably(joined, text.encode())
    joined.chmod(0o600)  # an address may have a password
    return variant_with(variant, requirements=str(joined))


def _with_imports(variant: Variant, folder: Path, modules: Iterable[str]) -> Variant:
    """Add a package for each known module that nothing provides."""
    request = request_of(variant, folder, with_pytest=False)
    named = {*map(name_of, request.requirements), *request.conda_names(), *request.source_names()}
    named |= set(map(plain_name, named))
    added, _ = packages_for(modules, named)
    for name in list(added):
        added += [other for other in also_needed_by(name) if other not in named]
    packages = {name: Package(name=name, wanted=ANY) for name in added}
    return variant_with(variant, packages=packages | variant.packages)
