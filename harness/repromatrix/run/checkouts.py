"""Making a cell run its local packages as they are installed, and not from their checkout.

A checkout lacks what the build adds, such as extensions and a version file, and it has what the
wheel forgot. In the cell, `repromatrix_installed` imports the installed package. Here, the cell's
copy of the checkout gets links to the installed files, for tools that open them by their path.
"""

import csv
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from repromatrix.incell.repromatrix_installed import TEST_FOLDERS
from repromatrix.run.snapshot import make_private
from repromatrix.run.spec import CellSpec

# Wheels ship these by mistake, and projects have their own.
_COMMON_NAMES = {"benchmarks", "conftest", "docs", "examples", "scripts", "setup", "test", "tests"}
_PYTEST_SETTINGS = ("pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "tox.ini")


class _Package(NamedTuple):
    """An installed package or module whose source is also in the user's project."""

    checkout: Path
    installed: Path
    files: list[Path]  # the installed ones, from the folder that holds the package


def link_installed_packages(spec: CellSpec, work: Path) -> str:
    """Link the cell's folder to the installed files. Return lines for `repromatrix_installed`."""
    lines = []
    for name, package in _checked_out_packages(spec).items():
        place = package.checkout
        if place.is_relative_to(spec.files.folder):
            place = work / place.relative_to(spec.files.folder)
            _link_files(spec, package, place, work)
        lines.append(f"{name}\t{place.parent}\t{package.installed.parent}")
    return "\n".join(lines)


def shadow_notes(spec: CellSpec, modules: Sequence[str]) -> Iterator[str]:
    """Warn of a checkout that hides an installed package, so that every version runs its code."""
    program, first, *_ = *spec.case.command, ""
    if program != "python":
        return
    # Python looks first beside its script; with -m or -c, in the working folder.
    folder = "" if first.startswith("-") else os.path.dirname(os.path.normpath(first))
    for name in modules:
        for ending in (".py", "/__init__.py"):
            path = os.path.join(folder, name + ending)
            if name in _COMMON_NAMES or not os.path.isfile(f"{spec.files.folder}/{path}"):
                continue
            linked = [package.checkout for package in _checked_out_packages(spec).values()]
            if spec.files.folder / path.removesuffix("/__init__.py") not in linked:
                yield (
                    f"{path} in the matrix folder is imported in place of the installed {name}. "
                    "Move it, or the case, so that the stack's version is the one tested."
                )


def _checked_out_packages(spec: CellSpec) -> dict[str, _Package]:
    """Find the packages that the stack installs from a folder, or names a release of."""
    found: dict[str, _Package] = {}
    for site, project, installed in _projects(spec):
        for path, files in _by_package(installed).items():
            if checkout := _find_checkout(project, path, site, files):
                name = ".".join(path.with_suffix("").parts)
                inside = [file.relative_to(path.parent) for file in files]
                found.setdefault(name, _Package(checkout, site / path, inside))
    return found


def _projects(spec: CellSpec) -> Iterator[tuple[Path, Path, set[Path]]]:
    """Yield site-packages, a folder that may hold the source of some files there, and those."""
    environment, folder = spec.environment, spec.files.folder
    if not environment:
        return
    # `lib/python3.1` is a link to the real folder in some builds.
    sites = environment.prefix.glob("lib/python3*/site-packages")
    site = max(site for site in sites if not site.parent.is_symlink())  # 3.13t, rather than 3.13
    for source in environment.request.sources:
        project = (folder / os.path.expanduser(source.location)).resolve()
        if source.is_git or not project.is_dir():
            continue
        files = set()
        for origin in site.glob("*.dist-info/direct_url.json"):
            # `-e .` gives no name, so it may be any package that did not come from an index.
            if not source.name or _name_of(origin.parent) == canonicalize_name(source.name):
                files |= _files_of(origin.parent)
        yield site, project, files

    # A checkout would hide the release that the row names. Most folders hold none.
    checkouts = set()
    for name in os.listdir(site):
        for root in (folder, f"{folder}/src"):
            marker = f"{name}/__init__.py"
            if os.path.isfile(f"{root}/{marker}") and os.path.isfile(site / marker):
                checkouts.add(name)
    if not checkouts:
        return
    for info in site.glob("*.dist-info"):
        if _name_of(info) in (*spec.variant.packages, *spec.variant.conda):
            yield site, folder, {file for file in _files_of(info) if file.parts[0] in checkouts}


def _name_of(info: Path) -> str:
    return canonicalize_name(info.name.partition("-")[0])


def _files_of(info: Path) -> set[Path]:
    record = info / "RECORD"
    if not record.is_file():
        return set()
    rows = csv.reader(record.read_text("utf-8").splitlines())
    return {Path(row[0]) for row in rows if row and "__pycache__" not in row[0]}


def _by_package(installed: set[Path]) -> dict[Path, list[Path]]:
    """Group files by their outermost package, which in a namespace is not a top-level folder."""
    packages: dict[Path, list[Path]] = {}
    for file in sorted(installed):
        if file.parts[0].removesuffix(".py") in (*_COMMON_NAMES, ".."):
            continue
        outermost = file
        for folder in file.parents[:-1]:
            if folder / "__init__.py" in installed:
                outermost = folder
        packages.setdefault(outermost, []).append(file)
    return packages


def _find_checkout(project: Path, path: Path, site: Path, files: list[Path]) -> Path | None:
    """Look at the top of the project, and then in `src` or whatever holds the same code."""
    code = [file for file in files if file.suffix == ".py"]
    if not code:
        return None
    for root in (project, project / "src"):
        if any(os.path.isfile(root / file) for file in code):
            return root / path
    largest = max(code, key=lambda file: (site / file).stat().st_size)
    for root in sorted(project.iterdir()):
        is_candidate = root.name not in _COMMON_NAMES and os.path.isfile(root / largest)
        if is_candidate and (root / largest).read_bytes() == (site / largest).read_bytes():
            return root / path
    return None


def _link_files(spec: CellSpec, package: _Package, place: Path, work: Path) -> None:
    links = {place.parent / file: package.installed.parent / file for file in package.files}
    real_files = []
    if not spec.runs_pytest:
        # Python looks for a script's helpers beside the file that a link leads to.
        real_files += [work / word for word in spec.case.command]
    settings = b"".join(spec.files.contents.get(name, b"") for name in _PYTEST_SETTINGS)
    if "--pyargs" not in spec.case.command and b"--pyargs" not in settings:
        # Tests must find the data beside them, even by their resolved path.
        real_files += [link for link in links if {*TEST_FOLDERS} & {*link.relative_to(place).parts}]
    for path in filter(os.path.exists, real_files):
        links.pop(path, None)
    others = [path for path in place.rglob("*") if path not in links and not path.is_dir()]
    if links and not others:
        links = {place: package.installed}  # so that `--cov=FOLDER` measures what runs
    for link, target in links.items():
        make_private(link.parent, work)
        if link.is_dir() and not link.is_symlink():
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        link.symlink_to(target)
