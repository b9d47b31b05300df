"""Making a cell run its local packages as they are installed, and not from their checkout.

A checkout lacks what the build adds, such as extensions and a version file, and it has what the
wheel forgot. In the cell, `repromatrix_installed` imports the installed package. Here, the cell's
copy of the checkout gets links to the installed files, for tools that open them by their path.
"""

import csv
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from more_itertools import map_reduce
from packaging.utils import canonicalize_name

from repromatrix.environments.sources import SourcePackage
from repromatrix.incell.repromatrix_installed import TEST_FOLDERS
from repromatrix.run.snapshot import make_private
from repromatrix.run.spec import CellSpec

# Wheels ship these by mistake, and projects have their own.
COMMONPLACE = {"benchmarks", "conftest", "docs", "examples", "scripts", "setup", "test", "tests"}
_PYTEST_SETTINGS = ("pyproject.toml", "pytest.ini", "pytest.toml", "setup.cfg", "tox.ini")


@dataclass(frozen=True)
class CheckedOutPackage:
    """Describes an installed package or module whose source is also in the user's project."""

    name: str  # as it is imported
    checkout: Path
    installed: Path
    files: tuple[Path, ...]  # the installed ones, from the folder that holds the package


def checked_out_packages(spec: CellSpec) -> list[CheckedOutPackage]:
    """List the packages that the stack installs from a folder, or names a release of."""
    if not spec.environment:
        return []
    prefix = spec.environment.prefix
    # `lib/python3.1` is a link to the real folder in some builds.
    sites = [s for s in prefix.glob("lib/python3*/site-packages") if not s.parent.is_symlink()]
    found: dict[str, CheckedOutPackage] = {}
    for site in sites:
        for project, installed in _projects(spec, site):
            for path, files in _by_package(installed).items():
                if checkout := _find_checkout(project, path, site, files):
                    name = ".".join(path.with_suffix("").parts)
                    inside = tuple(file.relative_to(path.parent) for file in files)
                    found.setdefault(name, CheckedOutPackage(name, checkout, site / path, inside))
    return list(found.values())


def _projects(spec: CellSpec, site: Path) -> Iterator[tuple[Path, Iterable[Path]]]:
    """Yield each folder that may hold the source of some installed files, with those files."""
    folder = spec.files.folder
    for source in spec.environment.request.sources if spec.environment else ():
        project = (folder / os.path.expanduser(source.location)).resolve()
        if not source.is_git and project.is_dir():
            yield project, _installed_files(source, site)
    # A checkout would hide the release that the row names. Most folders hold none.
    checkouts = set()
    for package in site.glob("*/__init__.py"):
        inside = package.relative_to(site)
        if os.path.isfile(folder / inside) or os.path.isfile(folder / "src" / inside):
            checkouts.add(package.parent.name)
    if not checkouts:
        return
    for info in site.glob("*.dist-info"):
        if _name_of(info) in (*spec.variant.packages, *spec.variant.conda):
            yield folder, [file for file in _files_of(info) if file.parts[0] in checkouts]


def _installed_files(source: SourcePackage, site: Path) -> Iterator[Path]:
    for origin in site.glob("*.dist-info/direct_url.json"):
        name = _name_of(origin.parent)
        # `-e .` gives no name, so it may be any package that did not come from an index.
        if name == canonicalize_name(source.name or name):
            yield from _files_of(origin.parent)


def _name_of(info: Path) -> str:
    return canonicalize_name(info.name.partition("-")[0])


def _files_of(info: Path) -> list[Path]:
    record = info / "RECORD"
    rows = csv.reader(record.read_text("utf-8").splitlines() if record.is_file() else ())
    return [Path(row[0]) for row in rows if row and "__pycache__" not in row[0]]


def _by_package(installed: Iterable[Path]) -> dict[Path, list[Path]]:
    """Group files by their outermost package, which in a namespace is not a top-level folder."""
    files = set(installed)

    def outermost(file: Path) -> Path:
        folders = reversed(file.parents[:-1])
        return next((folder for folder in folders if folder / "__init__.py" in files), file)

    return {
        path: inside
        for path, inside in map_reduce(sorted(files), outermost).items()
        if path.parts[0].removesuffix(".py") not in (*COMMONPLACE, "..")
        and any(file.suffix == ".py" for file in inside)
    }


def _find_checkout(project: Path, path: Path, site: Path, files: list[Path]) -> Path | None:
    """Look at the top of the project, and then in `src` or whatever holds the same code."""
    code = [file for file in files if file.suffix == ".py"]
    for root in (project, project / "src"):
        if any(os.path.isfile(root / file) for file in code):
            return root / path
    largest = max(code, key=lambda file: (site / file).stat().st_size)
    for root in sorted(project.iterdir()):
        is_candidate = root.name not in COMMONPLACE and os.path.isfile(root / largest)
        if is_candidate and (root / largest).read_bytes() == (site / largest).read_bytes():
            return root / path
    return None


def use_installed(spec: CellSpec, work: Path) -> dict[str, str]:
    """Link the cell's folder `work` to the installed files, and return the cell's variables."""
    lines = []
    # Python looks for a script's helpers beside the file that a link leads to.
    scripts = () if spec.runs_pytest else [work / word for word in spec.case.command]
    for package in checked_out_packages(spec):
        place = package.checkout
        if place.is_relative_to(spec.files.folder):
            place = work / place.relative_to(spec.files.folder)
            _link_files(package, place, work, scripts, _collects_installed_tests(spec))
        lines.append(f"{package.name}\t{place.parent}\t{package.installed.parent}")
    return {"REPROMATRIX_INSTALLED": "\n".join(lines)} if lines else {}


def _collects_installed_tests(spec: CellSpec) -> bool:
    settings = (spec.files.contents.get(name, (b"", 0))[0] for name in _PYTEST_SETTINGS)
    return "--pyargs" in spec.case.command or any(b"--pyargs" in text for text in settings)


def _link_files(
    package: CheckedOutPackage, place: Path, work: Path, scripts: Collection[Path], tests_too: bool
) -> None:
    links = {place.parent / file: package.installed.parent / file for file in package.files}
    tests = [link for link in links if set(link.relative_to(place).parts) & set(TEST_FOLDERS)]
    # Tests stay real files, so that they find the data beside them even by their resolved path.
    kept = {link for link in (*scripts, *(() if tests_too else tests)) if os.path.exists(link)}
    present = {Path(folder, name) for folder, _, names in os.walk(place) for name in names}
    if present <= links.keys() - kept:
        links = {place: package.installed}  # so that `--cov=FOLDER` measures what runs
    for link in links.keys() - kept:
        make_private(link.parent, work)
        if link.is_dir() and not link.is_symlink():
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        link.symlink_to(links[link])
