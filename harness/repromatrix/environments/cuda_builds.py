"""Swapping each framework in a resolution for its build for the stack's `cuda`."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.version import Version

from repromatrix.environments import conda
from repromatrix.environments.lock import CondaPackage, LockedEnvironment
from repromatrix.environments.pylock import Resolution
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import BuildFailedError, HarnessError, UnavailableError
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.frameworks import (
    Framework,
    GpuBuild,
    cuda_runtimes,
    framework_of,
    frameworks,
    plain_name,
)
from repromatrix.util.versions import name_of, satisfies, to_specifier

# Giving an environment the CUDA libraries of its label, as wheels or from conda-forge.


# NVIDIA's own list of the wheels that make up one release. Its compiler and linker are left out:
# frameworks ask for newer ones, which work with an older runtime.
_TOOLKIT = "cuda-toolkit[cublas,cufft,cupti,curand,cusolver,cusparse,nvrtc]"


def with_runtime(uv: Uv, problem: ResolverInput, resolution: Resolution, cuda: str) -> Resolution:
    """Where packages take CUDA as wheels of any minor version, hold those at the one asked for."""
    runtimes = cuda_runtimes({name: p.version for name, p in resolution.packages.items()})
    major = cuda.partition(".")[0]
    wrong = [name for name, found in runtimes.items() if satisfies(found, major) and found != cuda]
    if not wrong:
        return resolution
    pins = {name: f"{name}=={cuda}.*" for name in wrong}
    with contextlib.suppress(UnavailableError):  # a mirror may not have that list
        pins |= replace(uv, preferred={}).resolve(ResolverInput([f"{_TOOLKIT}=={cuda}.*"])).pins()
    kept = [line for line in problem.constraints if not re.match(r"(nvidia|cuda)-.*==", line)]
    undated = [*problem.undated, *pins]
    try:
        return uv.resolve(replace(problem, constraints=[*kept, *pins.values()], undated=undated))
    except UnavailableError as error:
        raise UnavailableError(
            f"These packages bring CUDA {runtimes[wrong[0]]}, and cannot have {cuda}: {error}"
        ) from None


def _library_specs(locked: LockedEnvironment, cuda: str) -> list[str]:
    """List what conda-forge must add: nothing, if the frameworks bring their own libraries."""
    found = [(f, p.version) for p in locked.packages if (f := framework_of(p.name))]
    needs = [framework.libraries_for(version, cuda) for framework, version in found]
    has_framework = bool(found) or any(framework_of(plain_name(p.name)) for p in locked.conda)
    if has_framework and all(need is None for need in needs):
        return []
    toolkit = conda.spec("cudatoolkit", cuda) if satisfies(cuda, "<12") else "cuda-libraries"
    return (
        [toolkit, *(spec for need in needs for spec in need or ())] if found else [toolkit, "cudnn"]
    )


def with_libraries(
    locked: LockedEnvironment, cuda: str, seed: LockedEnvironment
) -> tuple[CondaPackage, ...]:
    if not (specs := _library_specs(locked, cuda)):
        return locked.conda
    before = {package.name for package in locked.conda}
    return tuple(
        package.model_copy(update={"for_cuda": package.name not in before})
        for package in conda.solve(specs, cuda, keep=locked.conda, prefer=seed.conda)
    )


Resolve = Callable[[ResolverInput], Resolution]


@dataclass(frozen=True)
class _Swap:
    """Replaces a framework's distributions with its build for one CUDA."""

    members: list[str]  # the framework's distributions in the plain resolution
    chosen: str  # the one that the stack asked for, or else the first
    name: str
    extras: tuple[str, ...]
    version: str
    index: BuildIndex | None

    @property
    def pin(self) -> str:
        # `===` keeps out builds such as 2.5.1+cu118, which a requirements file's index may add.
        return f"{self.name}[{','.join(self.extras)}]==={self.version}".replace("[]", "")


def resolve_for_cuda(
    uv: Uv, resolve: Resolve, problem: ResolverInput, cuda: str
) -> tuple[Resolution, BuildIndex | None]:
    """Return the resolution, and the framework's own index if it needs one.

    The plain names are resolved first, so that what other packages ask of a framework still
    counts, and a CPU variant and its GPU twin differ in the framework's build alone.
    """
    failures = []
    for renamed in _with_wheels(problem, cuda):
        try:
            plain = resolve(renamed)
        except UnavailableError as error:
            failures.append(error)
        else:
            return _swap_all(uv, resolve, renamed, plain, cuda)
    raise failures[0]


def _swap_all(
    uv: Uv, resolve: Resolve, problem: ResolverInput, plain: Resolution, cuda: str
) -> tuple[Resolution, BuildIndex | None]:
    for name, package in plain.packages.items():
        framework = framework_of(name)
        if framework and not _fitting(framework, name, package.version, cuda):
            wanted = to_specifier(_builds(framework, name, cuda)[0].version)
            narrowed = problem.constrained(f"{name}{wanted}")
            with _explaining(_no_build(framework, package.version, cuda)):
                return _swap_all(uv, resolve, narrowed, resolve(narrowed), cuda)
    swaps = [swap for each in frameworks() if (swap := _swap(uv, problem, plain, each, cuda))]
    for swap in swaps:
        if Version(swap.version).release != Version(plain.packages[swap.chosen].version).release:
            # That release has no build for this CUDA, so resolve again with an older one.
            older = problem.constrained(f"{swap.chosen}=={Version(swap.version).base_version}.*")
            return _swap_all(uv, resolve, older, resolve(older), cuda)

    index = next((swap.index for swap in swaps if swap.index), None)
    companions = dict(_companions(uv, plain, index) if index else _unlabelled(plain, swaps))
    uv = uv.using(index, [index.framework.name, *companions] if index else [])
    final = _final_input(problem, plain, swaps, companions, index)
    resolution = with_runtime(uv, final, uv.resolve(final) if swaps else plain, cuda)
    versions = {name: package.version for name, package in resolution.packages.items()}
    if index and cuda != "none":
        _require_extensions_fit(index.framework, versions, cuda)
    for name, version in versions.items():
        if index and index.serves(name, version) and "+" not in version:
            # The package index has a file of the same name, which is built for another CUDA.
            resolution.packages[name] = uv.alone(f"{name}=={version}", index)
    for name, version in versions.items():
        if (framework := framework_of(name)) and framework.lacks_plugin(versions, cuda):
            raise UnavailableError(_no_build(framework, version, cuda))
    return replace(resolution, notes=plain.notes), index


def _require_extensions_fit(framework: Framework, versions: dict[str, str], cuda: str) -> None:
    built_for = framework.default_cuda_of(Version(versions[framework.name]).public)
    for name in versions.keys() & set(framework.extensions):
        if (
            built_for
            and "+" not in versions[name]
            and not satisfies(built_for, cuda.partition(".")[0])
        ):
            raise UnavailableError(
                f"{name} {versions[name]} on the index is built for CUDA {built_for}, not {cuda}. "
                "Name a wheel of it for that CUDA by its path."
            )


def _final_input(
    problem: ResolverInput,
    plain: Resolution,
    swaps: list[_Swap],
    companions: dict[str, str],
    index: BuildIndex | None,
) -> ResolverInput:
    """Ask for the swapped builds, with everything else held where the plain resolution put it."""
    members = {member for swap in swaps for member in swap.members}
    overridden = set(map(_name, problem.overrides))
    swapped = [(framework, swap) for swap in swaps if (framework := framework_of(swap.name))]
    moving = {*members, *companions, *(framework.core for framework, _ in swapped)}
    held = [
        pin
        for name, pin in plain.pins().items()
        if name not in moving and not (index and name.startswith(index.settings.brings))
    ]
    limits = [
        limit
        for framework, swap in swapped
        for releases, limit in framework.wheel_limits.items()
        if satisfies(swap.version, releases)
    ]
    return ResolverInput(
        requirements=[
            *(line for line in problem.requirements if _name(line) not in members),
            *(swap.pin for swap in swaps),
            *(f"{name}==={version}" for name, version in companions.items()),
        ],
        constraints=[*held, *limits],
        overrides=[
            *(line for line in problem.overrides if _name(line) not in members),
            *(swap.pin for swap in swaps if swap.chosen in overridden),
        ],
        excludes=[*problem.excludes, *(members - {swap.name for swap in swaps})],
        # A framework's own index has no upload times; the constraints carry the date over.
        as_of=None if index else problem.as_of,
        undated=[*plain.packages, *(swap.name for swap in swaps)],
    )


def _swap(
    uv: Uv, problem: ResolverInput, plain: Resolution, framework: Framework, cuda: str
) -> _Swap | None:
    members = sorted(name for name in plain.packages if framework_of(name) is framework)
    if not members:
        return None
    asked = {
        _name(line): Requirement(line) for line in problem.requirements if _name(line) in members
    }
    chosen = next(iter(asked), members[0])
    version = Version(plain.packages[chosen].version)
    builds = _fitting(framework, chosen, str(version), cuda)
    build = next((build for build in builds if build.name == chosen), builds[0])
    wanted = asked.get(chosen, Requirement(chosen))
    index, label = None, version.local
    if framework.own_index:
        is_default = (uv.machine, cuda) == ("x86_64", framework.default_cuda_of(str(version)))
        if label == BuildIndex.for_cuda(cuda).label:
            label = None  # a requirements file has led to this very build
        elif "+" in str(wanted.specifier):
            raise UnavailableError(
                f"{wanted} names another build than 'cuda'. Remove its +{label}."
            )
        elif not is_default:
            index = BuildIndex.for_cuda(cuda)
        elif label:
            version = Version(version.public)
    if members == [build.name] and not (build.extra or index or (framework.own_index and label)):
        return None
    if build.name != chosen or index:
        # Post-releases differ between builds, so any of this release will do, or an older one.
        limit = wanted.specifier & f"<{version.base_version}.0.0.1"
        version = Version(_version_on(uv, index, f"{build.name}{limit}", cuda))
    extras = (*filter(None, [build.extra]), *sorted(wanted.extras))
    return _Swap(members, chosen, build.name, extras, str(version), index)


def _version_on(uv: Uv, index: BuildIndex | None, requirement: str, cuda: str) -> str:
    try:
        return uv.alone(requirement, index).version
    except UnavailableError as error:
        if index is None:
            raise
        name, title = index.framework.name, index.settings.title
        if "not found in the package registry" not in str(error):
            raise UnavailableError(
                f"{title} for {index.label} has no such build: {error}"
            ) from None
    # An index that is down looks just like one that has no such CUDA, so ask for its CPU builds.
    try:
        uv.alone(name, BuildIndex("cpu"))
    except UnavailableError:
        raise HarnessError(f"{title} lists no {name}, so it is down or misnamed.") from None
    raise UnavailableError(f"{title} has no builds for CUDA {cuda}.")


def _companions(uv: Uv, plain: Resolution, index: BuildIndex) -> Iterator[tuple[str, str]]:
    """Yield each package that is built against the framework, with its version on that index."""
    for name, package in plain.packages.items():
        # Some builds there have no label such as +cu118, so the index is asked.
        release = f"{name}=={Version(package.version).public}"
        if name in index.framework.companions:
            yield name, uv.alone(release, index).version
        elif name in index.settings.also_serves and not name.startswith(index.settings.brings):
            with contextlib.suppress(UnavailableError):
                if "+" in (version := uv.alone(release, index).version):
                    yield name, version


def _unlabelled(plain: Resolution, swaps: list[_Swap]) -> Iterator[tuple[str, str]]:
    """Yield the companions' default builds, where a framework has gone back to its own."""
    for framework in filter(None, (framework_of(swap.name) for swap in swaps)):
        for name in plain.packages.keys() & set(framework.companions):
            yield name, Version(plain.packages[name].version).public


def _builds(framework: Framework, member: str, cuda: str) -> list[GpuBuild]:
    if builds := framework.builds(member, cuda):
        return builds
    if cuda == "none":
        raise UnavailableError(f"{framework.name} has no CPU build.")
    raise UnavailableError(f"repromatrix knows no build of {framework.name} for CUDA {cuda}.")


def _fitting(framework: Framework, member: str, version: str, cuda: str) -> list[GpuBuild]:
    release = Version(version).base_version
    return [b for b in _builds(framework, member, cuda) if satisfies(release, b.version)]


def _no_build(framework: Framework, version: str, cuda: str) -> str:
    own = framework.default_cuda_of(version)
    advice = f"It is built for CUDA {own}." if own else "Try a newer release, or another CUDA."
    return f"{framework.name} {version} has no build for CUDA {cuda} on the index. {advice}"


@contextlib.contextmanager
def _explaining(reason: str) -> Iterator[None]:
    """uv would blame a constraint that the user never wrote."""
    try:
        yield
    except BuildFailedError:
        raise
    except UnavailableError:
        raise UnavailableError(reason) from None


def _with_wheels(problem: ResolverInput, cuda: str) -> Iterator[ResolverInput]:
    """Yield the problem under each name that a framework without wheels of its own has."""
    for name in map(_name, problem.requirements):
        if (framework := framework_of(name)) and framework.source_only:
            for build in _builds(framework, name, cuda):
                lines = [_renamed(line, name, build.name) for line in problem.requirements]
                undated = [_renamed(line, name, build.name) for line in problem.undated]
                yield replace(problem, requirements=lines, undated=undated)
            return
    yield problem


def _renamed(line: str, old: str, new: str) -> str:
    if _name(line) != old:
        return line
    requirement = Requirement(line)
    requirement.name = new
    return str(requirement)


def _name(line: str) -> str:
    """Return a requirement's name, or "" for a path or a URL, which is never swapped."""
    return "" if "://" in line else name_of(line)
