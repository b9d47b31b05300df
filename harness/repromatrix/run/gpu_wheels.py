"""Reading the wheels of the variants that have GPU cells, so that each cell can be predicted."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from repromatrix.environments.bundle import current_bundle
from repromatrix.environments.lock import IndexPackage, LockedEnvironment, LockFile
from repromatrix.environments.provider import ensure_locked
from repromatrix.environments.request import EnvironmentRequest, requests_of
from repromatrix.errors import HarnessError, ReproMatrixError
from repromatrix.matrix.load import Matrix
from repromatrix.model import Cell, Variant, VariantWheels, Wheel
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.predict.wheels import known, wheel_at, wheel_behind
from repromatrix.util.progress import Progress

if TYPE_CHECKING:
    from repromatrix.packages.releases import WheelLink


def gpu_variants(matrix: Matrix, cells: Sequence[Cell]) -> set[str]:
    return {cell.variant for cell in cells if matrix.plan.targets[cell.target].gpu}


def read_gpu_wheels(
    matrix: Matrix, cells: Sequence[Cell], lock: LockFile, progress: Progress
) -> dict[str, VariantWheels]:
    """By variant. What goes wrong here makes a prediction `unknown`, and touches no status."""
    variants = gpu_variants(matrix, cells)
    requests = requests_of(matrix.plan, matrix.folder, variants)
    unique = {request.key: (matrix.plan.variants[k], request) for k, request in requests.items()}
    # Not a `with`, which would wait for downloads after Ctrl-C.
    found = ThreadPoolExecutor(2).map(
        lambda p: _wheels_of(p[0], p[1], lock, progress), unique.values()
    )
    builds = dict(zip(unique, found, strict=True))
    existing = VariantWheels(problem="An existing interpreter or image has no wheels to read.")
    return {key: builds[requests[key].key] if key in requests else existing for key in variants}


def _wheels_of(
    variant: Variant, request: EnvironmentRequest, lock: LockFile, progress: Progress
) -> VariantWheels:
    if any(framework_of(plain_name(name)) for name in request.conda_names()):
        return VariantWheels(problem="Its framework is conda-forge's build, which is not a wheel.")
    packages: dict[str, str] = {}
    wheels: list[Wheel] = []
    bundle = current_bundle()
    try:
        locked = ensure_locked(lock, request, progress)
        packages = {package.name: package.version for package in locked.packages}
        for package, filename in worth_reading(variant, locked):
            sha256 = package.files[filename]
            wheel = known(sha256, filename) or (
                bundle.contents.scans.get(sha256) if bundle else None
            )
            if wheel is None:
                progress.working(request.key, f"reading {filename}")
                wheel = wheel_behind(link_to(package, filename, locked, request.options))
            wheels.append(wheel)
        for source in request.sources:
            if source.location.endswith(".whl"):
                wheels.append(wheel_at(source.path(request.folder)))
    except (ReproMatrixError, OSError) as error:
        problem = f"Its wheels could not be read: {error}"
        return VariantWheels(packages=packages, wheels=tuple(wheels), problem=problem)
    finally:
        progress.done(request.key)
    return VariantWheels(packages=packages, wheels=tuple(wheels))


def worth_reading(
    variant: Variant, locked: LockedEnvironment
) -> Iterator[tuple[IndexPackage, str]]:
    """The frameworks, and the compiled packages that the stack itself names.

    A requirements file names everything, so only its frameworks count.
    """
    for package in locked.packages:
        framework = framework_of(package.name)
        wheels = (name for name in package.files if name.endswith(".whl"))
        filename = next(wheels, None)
        if filename and (
            framework or (package.name in variant.packages and "-any." not in filename)
        ):
            yield package, filename


def link_to(
    package: IndexPackage, filename: str, locked: LockedEnvironment, options: Sequence[str] = ()
) -> "WheelLink":
    from repromatrix.packages.releases import list_releases

    index = locked.build_index
    is_own = index and index.serves(package.name, package.version)
    releases = list_releases(package.name, index if is_own else None, options)
    for link in (link for release in releases for link in release.wheels):
        listed_hash = link.file.digests.get("sha256")
        if link.file.filename == filename and listed_hash in (None, package.files[filename]):
            return link
    raise HarnessError(f"The index does not list {filename}.")
