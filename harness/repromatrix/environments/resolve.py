"""Resolving an environment request into a lock."""

import contextlib
import datetime
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from repromatrix.environments import conda
from repromatrix.environments.build import EnvironmentSpec, built_prefix
from repromatrix.environments.build_tools import COMPILERS
from repromatrix.environments.contents import conda_distributions
from repromatrix.environments.cuda_builds import resolve_for_cuda, with_libraries
from repromatrix.environments.lock import CondaPackage, IndexPackage, LockedEnvironment
from repromatrix.environments.pylock import OfferedFile, Resolution, most_portable
from repromatrix.environments.request import CUDA_PACKAGES, EnvironmentRequest
from repromatrix.environments.requirements import HashedLine, hashes_of
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.packages import offline
from repromatrix.packages.download import download
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.frameworks import framework_of, frameworks, plain_name
from repromatrix.packages.releases import Release, dated_releases
from repromatrix.util.credentials import identity_of
from repromatrix.util.text import list_some
from repromatrix.util.versions import name_of, satisfies

# `resolution: lowest` and `lowest-direct`: holding packages at the oldest versions allowed.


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


# Holding a lock to the files that the `--hash` options of a requirements file allow.


def check_sources_first(uv: Uv, lines: Sequence[HashedLine]) -> None:
    """Refuse a source package with a wrong hash before a resolution runs its setup.py."""
    if not lines:
        return
    try:
        found = uv.each([line.requirement for line in lines])
    except UnavailableError:
        return  # the resolution says why, or finds it on a framework's own index
    for package in found.packages.values():
        if not package.has_wheel:
            _allowed_files(uv, package, found.offered[package.name], lines)


def with_allowed_files(
    uv: Uv, package: IndexPackage, lines: Sequence[HashedLine], index: BuildIndex | None
) -> IndexPackage:
    """Return the release with only files that have a listed hash. Installing checks the lock's."""
    lines = [line for line in lines if line.name == package.name]
    allowed = {}
    for name, sha256 in package.files.items():
        if all(f"sha256:{sha256}" in line.hashes for line in lines):
            allowed[name] = sha256
    if lines and not allowed:
        # As pip does, take another of the release's files if that one is listed.
        if index and index.serves(package.name, package.version):
            uv = uv.only(index)
        offered = uv.each([f"{package.name}==={package.version}"]).offered[package.name]
        allowed = _allowed_files(uv, package, offered, lines)
    return package.model_copy(update={"files": allowed})


def _allowed_files(
    uv: Uv, package: IndexPackage, offered: Sequence[OfferedFile], lines: Sequence[HashedLine]
) -> dict[str, str]:
    """Return the SHA-256 of each file to lock, by its name."""
    lines = [line for line in lines if line.name == package.name]
    algorithms = {"sha256"}.union(*(line.algorithms for line in lines))
    hashes = {file.name: _hashes(uv, file, algorithms) for file in offered}
    names = list(hashes)
    for line in lines:
        listed = [name for name in names if line.allows(hashes[name])]
        if not listed:
            raise HarnessError(
                f"{line.place}: no --hash there fits {package.name} {package.version}, whose "
                f"{names[0]} has sha256:{hashes[names[0]]['sha256']}. It may have been tampered "
                "with. If you trust it, add that hash to the line."
            )
        names = listed
    wheels = [name for name in names if name.endswith(".whl")]
    return {name: hashes[name]["sha256"] for name in most_portable(wheels or names)}


def _hashes(uv: Uv, file: OfferedFile, algorithms: set[str]) -> dict[str, str]:
    if algorithms <= file.hashes.keys():
        return file.hashes
    with download(file.location, file.hashes.get("sha256"), uv.addresses()) as contents:
        return hashes_of(contents, algorithms)


# Wheels expect these of the system (libgomp, libstdc++, libquadmath), and slim images lack them.
_RUNTIME_LIBRARIES = ("libgcc-ng", "libstdcxx-ng", "libgomp")


def resolve(
    request: EnvironmentRequest, seed: LockedEnvironment | None = None
) -> LockedEnvironment:
    """Resolve a request. Packages in `seed` keep their versions unless the request conflicts."""
    seed = seed or LockedEnvironment(conda=())
    gpu = None if request.cuda == "none" else request.cuda
    specs = [conda.python_spec(request.python), *_RUNTIME_LIBRARIES, *request.conda_specs.values()]
    specs += [conda.spec(package.name, package.wanted) for package in request.conda]
    locked = LockedEnvironment(title=request.title, conda=_solve(request, specs, seed))
    if request.requirements or request.sources:
        # Markers and source builds need the exact Python, so it is installed before resolving.
        with _base_prefix(request, locked) as prefix:
            locked = _add_packages(request, locked, seed, prefix)
    if gpu:
        locked = locked.model_copy(update={"conda": with_libraries(locked, gpu, seed)})
    needs_compiler = _needs_compiler(locked)
    compilers = conda.solve(COMPILERS, None, prefer=seed.compilers) if needs_compiler else ()
    notes = (*locked.notes, *_conda_notes(request, locked))
    return locked.model_copy(update={"compilers": compilers, "notes": notes})


def is_current(request: EnvironmentRequest, locked: LockedEnvironment) -> bool:
    """Whether resolving again, preferring the locked versions, gives just those versions."""
    base = LockedEnvironment(conda=tuple(p for p in locked.conda if not p.for_cuda))
    with _base_prefix(request, base) as prefix:
        again = _add_packages(request, base, locked, prefix)
    return {p.name: p.version for p in again.packages} == {
        p.name: p.version for p in locked.packages
    }


def _solve(
    request: EnvironmentRequest, specs: list[str], seed: LockedEnvironment
) -> tuple[CondaPackage, ...]:
    cuda = request.cuda or _cuda_in_file(request)
    # A framework from conda-forge must be its CPU or its CUDA build, as asked.
    named = (f.conda for f in frameworks() if cuda and f.conda in request.conda_names())
    builds = [conda.spec(n, "any", "cpu*" if cuda == "none" else "cuda*") for n in named if n]
    try:
        return conda.solve([*specs, *builds], None if cuda == "none" else cuda, prefer=seed.conda)
    except UnavailableError as error:
        if not request.conda_specs:
            raise
        raise UnavailableError(
            f"{error} Only conda-forge is searched, whatever the file's channels are. To replace "
            "a line, name that package in 'conda' or 'packages'; to drop it, in 'without'."
        ) from None


def _conda_notes(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    """Say where a stack's key does not reach its conda packages."""
    asked = sorted(request.conda_names() - {"python", "pip"})
    if asked and request.resolution != "highest":
        yield f"Not taken at an old version, since they are from conda-forge: {list_some(asked)}."
    if kept := [package.name for package in locked.conda if package.name in request.without]:
        yield f"Installed despite 'without', since conda packages require them: {list_some(kept)}."


def _cuda_in_file(request: EnvironmentRequest) -> str | None:
    """conda-forge offers CUDA builds only to a solver that is told of a CUDA."""
    specs = " ".join(request.conda_specs.get(name, "") for name in CUDA_PACKAGES)
    found = re.search(r" ={0,2}(\d+\.\d+)", specs)
    return found[1] if found else None


def _needs_compiler(locked: LockedEnvironment) -> bool:
    found = ((framework_of(plain_name(name)), v) for name, v in locked.versions().items())
    return any(f and f.needs_compiler and satisfies(v, f.needs_compiler) for f, v in found)


def _add_packages(
    request: EnvironmentRequest, base: LockedEnvironment, seed: LockedEnvironment, prefix: Path
) -> LockedEnvironment:
    provided = conda_distributions(prefix)
    own = {*map(name_of, request.requirements), *(source.name for source in request.sources)}
    # As with conda itself, the `pip:` part of an environment.yml may replace a package above it.
    asked_of_conda = request.conda_names() - (own & request.conda_specs.keys())
    fixed = [name for name, (owner, _) in provided.items() if owner in asked_of_conda]
    preferred = {
        name: version
        for name, (_, version) in provided.items()
        if name not in fixed and name not in own
    }
    uv = replace(Uv.of(request, prefix), preferred=_versions(seed))
    hashed = request.hashed_lines(base.python)
    check_sources_first(uv, hashed)
    with tempfile.TemporaryDirectory(prefix="repromatrix-sources-") as scratch:
        sources = [
            (s.name, s.requirement(request.folder, Path(scratch), seed.commits.get(s.key)))
            for s in request.sources
        ]
        lines = [*((name_of(line), line) for line in request.requirements), *sources]
        problem = ResolverInput(
            requirements=[line for _, line in lines],
            constraints=request.constraints,
            overrides=[line for name, line in lines if name in request.override],
            excludes=[*request.without, *fixed],
            as_of=request.as_of,
            undated=request.pinned_names(),
            resolution=request.resolution,
        )
        projects = {
            source.copy_into(Path(scratch), request.folder): source.extras
            for source in request.sources
            if source.is_project(request.folder)
        }
        # Keep the versions that conda installed as dependencies, unless that cannot be resolved.
        keeping = replace(
            problem,
            constraints=[*problem.constraints, *(f"{n}=={v}" for n, v in preferred.items())],
            undated=[*problem.undated, *preferred],
        )
        try:
            resolution, index = _resolve_packages(uv, keeping, projects, request.cuda)
        except UnavailableError:
            if not preferred:
                raise
            resolution, index = _resolve_packages(uv, problem, projects, request.cuda)
    packages = [p for name, p in resolution.packages.items() if preferred.get(name) != p.version]
    packages = [with_allowed_files(uv, package, hashed, index) for package in packages]
    locked = base.with_packages(packages, _commits(request, resolution), index)
    return locked.model_copy(update={"notes": resolution.notes})


def _resolve_packages(
    uv: Uv, problem: ResolverInput, projects: Projects, cuda: str | None
) -> tuple[Resolution, BuildIndex | None]:
    def plainly(problem: ResolverInput) -> Resolution:
        if problem.resolution != "highest":
            return resolve_lowest(uv, problem, projects)
        if problem.as_of and not (offline.enabled or "--no-index" in uv.options):
            return restore_yanked(uv, problem, uv.resolve(problem))
        return uv.resolve(problem)

    return resolve_for_cuda(uv, plainly, problem, cuda) if cuda else (plainly(problem), None)


def _base_prefix(
    request: EnvironmentRequest, locked: LockedEnvironment
) -> AbstractContextManager[Path]:
    return built_prefix(EnvironmentSpec.of_conda(request, locked.conda))


def _versions(seed: LockedEnvironment) -> dict[str, str]:
    """Return the seed's versions. A build such as `mxnet-cu110` also counts for `mxnet`."""
    plain = {plain_name(p.name): p.version.partition("+")[0] for p in seed.packages}
    return plain | {p.name: p.version.partition("+")[0] for p in seed.packages}


def relock(
    packages: Sequence[IndexPackage],
    base: LockedEnvironment,
    request: EnvironmentRequest,
    index: BuildIndex | None,
) -> tuple[IndexPackage, ...]:
    """Return the same releases, with their files for the Python of `base`."""
    with _base_prefix(request, base) as prefix:
        uv, hashed = Uv.of(request, prefix), request.hashed_lines(base.python)
        relocked = []
        for package in packages:
            own = index if index and index.serves(package.name, package.version) else None
            found = uv.alone(f"{package.name}=={package.version}", own)
            relocked.append(with_allowed_files(uv, found, hashed, index))
        return tuple(relocked)


def _commits(request: EnvironmentRequest, resolution: Resolution) -> dict[str, str]:
    if len(resolution.direct) > len(request.sources):
        unlisted = set(resolution.direct) - {source.name for source in request.sources}
        raise UnavailableError(
            f"A package requires {', '.join(sorted(unlisted))} from a URL, which a lock cannot "
            "hold. List it in 'packages' with its git+ URL or its path."
        )
    commits = {}
    for source in request.sources:
        url = identity_of(source.repository()).removeprefix("git+") if source.is_git else ""
        if commit := resolution.commits.get(source.name or url) if url else None:
            commits[source.key] = commit
    return commits


# `as_of` and releases that were yanked later, which an install on that day would have taken.


# An index does not say when a release was yanked. It is taken to have stood until the next one,
# if that came this soon.
_STOOD_AT_MOST = datetime.timedelta(days=31)
_OUTAGE = re.compile(r"Server Error|429 Client Error|timed out|Connection (aborted|broken)")


def restore_yanked(uv: Uv, problem: ResolverInput, resolution: Resolution) -> Resolution:
    """Move each package up to a release that was its newest on that day, if all else can stay."""
    day, options = problem.as_of, tuple(uv.options)
    assert day
    names = [name for name in resolution.packages if name not in problem.undated]
    try:
        with ThreadPoolExecutor(4) as pool:
            listed = list(pool.map(lambda name: dated_releases(name, options), names))
    except HarnessError as error:
        if _OUTAGE.search(str(error)):  # which must not decide the versions in a lock
            raise
        # uv has ways into an index, such as a keyring, that we lack.
        return replace(
            resolution, notes=(f"The index did not say which releases of {day} were yanked.",)
        )
    found = [_newest_if_yanked(releases, day) for releases in listed]
    for name, version in zip(names, found, strict=True):
        chosen = resolution.packages.get(name)
        if version and chosen and version > Version(chosen.version):
            pins = resolution.pins() | {name: f"{name}=={version}"}
            note = f"{name} {version} was the newest on {day}, and has been yanked since."
            with contextlib.suppress(UnavailableError):
                notes = (*resolution.notes, note)
                resolution = uv.resolve(problem.constrained(*pins.values()))
                resolution.notes = notes
    return resolution


def _newest_if_yanked(releases: list[Release], day: str) -> Version | None:
    newest = next((r for r in reversed(releases) if str(r.day) <= day), None)
    if not (newest and newest.yanked):
        return None
    limit = str(datetime.date.fromisoformat(str(newest.day)) + _STOOD_AT_MOST)
    replaced = any(r.version > newest.version and str(r.day) <= limit for r in releases)
    return newest.version if replaced else None
