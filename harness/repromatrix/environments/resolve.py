"""Resolving an environment request into a lock."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from repromatrix import offline
from repromatrix.credentials import identity_of
from repromatrix.environments import conda
from repromatrix.environments.build import EnvironmentSpec, built_prefix
from repromatrix.environments.build_tools import COMPILERS
from repromatrix.environments.contents import conda_distributions
from repromatrix.environments.cuda_builds import resolve_for_cuda
from repromatrix.environments.cuda_runtime import with_libraries
from repromatrix.environments.hashes import check_sources_first, with_allowed_files
from repromatrix.environments.lock import CondaPackage, IndexPackage, LockedEnvironment
from repromatrix.environments.lower_bounds import Projects, resolve_lowest
from repromatrix.environments.pylock import Resolution
from repromatrix.environments.request import CUDA_PACKAGES, EnvironmentRequest, name_of
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import UnavailableError
from repromatrix.frameworks import framework_of, frameworks, plain_name
from repromatrix.index.build_index import BuildIndex
from repromatrix.units import list_some
from repromatrix.versions import satisfies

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
            from repromatrix.environments.yanked import restore_yanked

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
