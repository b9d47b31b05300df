"""`resolution: lowest` and `lowest-direct`: holding packages at the oldest versions allowed."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement

from repromatrix.environments.pylock import Resolution
from repromatrix.environments.request import name_of
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import UnavailableError
from repromatrix.versions import satisfies

Projects = Mapping[Path, Sequence[str]]  # the folders of local projects, with their extras
# An old pytest does not start on a new Python, which says nothing about the code under test.
_TEST_RUNNER = re.compile(r"pytest(-.*)?")
_USABLE_PYTEST = ">=7"


def resolve_lowest(uv: Uv, problem: ResolverInput, projects: Projects) -> Resolution:
    """Hold the packages that have a lower bound at it, and give the others their newest version.

    uv alone would take a release from 2012 for a name with no bound, and try to compile releases
    that are older than the Python.
    """
    unseeded, highest = replace(uv, preferred={}), replace(problem, resolution="highest")
    newest = unseeded.resolve(highest)
    direct = _direct(unseeded, problem, projects)
    unbounded = [name for name, has_bound in direct.items() if not has_bound]
    free = {
        *filter(_TEST_RUNNER.fullmatch, direct),
        *(unbounded if problem.resolution != "lowest" else ()),
    }
    free &= newest.packages.keys()
    compiled = [
        name
        for name, package in newest.packages.items()
        if package.is_compiled
        or (not package.has_wheel and _has_older_wheel(unseeded, highest, name))
    ]
    problem = replace(problem, only_wheels=compiled)
    lowest = unseeded.resolve(replace(problem, excludes=[*problem.excludes, *sorted(free)]))
    held = [name for name in lowest.packages if problem.resolution == "lowest" or name in direct]
    oldest = lowest.pins()
    pins = [oldest[name] for name in held]
    if "pytest" in free and satisfies(newest.packages["pytest"].version, _USABLE_PYTEST):
        pins.append(f"pytest{_USABLE_PYTEST}")
    try:
        resolution = uv.resolve(highest.constrained(*pins))
    except UnavailableError:  # the free packages need more than some bound, which must then rise
        resolution = unseeded.resolve(problem.constrained(*(newest.pins()[name] for name in free)))

    chosen = resolution.pins()
    raised = [
        oldest[name].replace("==", " ")
        for name in held
        if chosen.get(name) not in (None, oldest[name])
    ]
    untested = sorted(name for name in free if not _TEST_RUNNER.fullmatch(name))
    notes = {
        "Not taken at an old version, for want of a lower bound": untested,
        "Other packages keep these above their lower bounds": raised,
    }
    resolution.notes = tuple(
        f"{text}: {', '.join(names)}." for text, names in notes.items() if names
    )
    return resolution


def _has_older_wheel(uv: Uv, problem: ResolverInput, name: str) -> bool:
    """The newest release may have dropped a kind of Python, as many did with 3.13t."""
    try:
        return name in uv.resolve(replace(problem, only_wheels=[name])).packages
    except UnavailableError:
        return False


def _direct(uv: Uv, problem: ResolverInput, projects: Projects) -> dict[str, bool]:
    """Map each direct requirement to whether something gives it a lower bound."""
    asked = [_read(line) for line in problem.requirements if "://" not in line]
    sources = [line for line in problem.overrides if "://" in line]  # the copy lacks its neighbours
    for folder, extras in projects.items():
        ranges = uv.requirements_of(folder, extras, sources)
        asked += [(name, versions.startswith((">", "=="))) for name, versions in ranges]
    bounded = {name for name, has_bound in (*asked, *map(_read, problem.constraints)) if has_bound}
    return {name: name in bounded for name, _ in asked}


def _read(line: str) -> tuple[str, bool]:
    operators = {clause.operator for clause in Requirement(line).specifier}
    return name_of(line), bool(operators - {"<", "<=", "!="})
