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
from repromatrix.model import Cell, Variant, VariantWheels
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.predict.wheels import known, wheel_at, wheel_behind
from repromatrix.util.progress import Progress

if TYPE_CHECKING:
    from repromatrix.packages.releases import WheelLink


def read_gpu_wheels(
    matrix: Matrix, cells: Sequence[Cell], lock: LockFile, progress: Progress
) -> dict[str, VariantWheels]:
    """By variant. What goes wrong here makes a prediction `unknown`, and touches no status."""
    plan, variants = matrix.plan, gpu_variants(matrix, cells)
    requests = requests_of(plan, matrix.folder, variants)
    pool = ThreadPoolExecutor(2)  # not a `with`, which would wait for downloads after Ctrl-C
    reads = {}  # one for each environment
    for key, request in requests.items():
        if request.key not in reads:
            reads[request.key] = pool.submit(_read, plan.variants[key], request, lock, progress)
    existing = VariantWheels(problem="An existing interpreter or image has no wheels to read.")
    wheels = dict.fromkeys(variants, existing)
    for key, request in requests.items():
        wheels[key] = reads[request.key].result()
    return wheels


def gpu_variants(matrix: Matrix, cells: Sequence[Cell]) -> set[str]:
    return {cell.variant for cell in cells if matrix.plan.targets[cell.target].gpu}


def _read(
    variant: Variant, request: EnvironmentRequest, lock: LockFile, progress: Progress
) -> VariantWheels:
    if any(framework_of(plain_name(name)) for name in request.conda_names()):
        return VariantWheels(problem="Its framework is conda-forge's build, which is not a wheel.")
    versions, wheels, problem = {}, [], None
    bundle = current_bundle()
    bundled = bundle.contents.scans if bundle else {}
    try:
        locked = ensure_locked(lock, request, progress)
        versions = {package.name: package.version for package in locked.packages}
        for package, filename in worth_reading(variant, locked):
            sha256 = package.files[filename]
            wheel = known(sha256, filename) or bundled.get(sha256)
            if wheel is None:
                progress.working(request.key, f"reading {filename}")
                wheel = wheel_behind(link_to(package, filename, locked, request.options))
            wheels.append(wheel)
        for source in request.sources:
            if source.location.endswith(".whl"):
                wheels.append(wheel_at(source.path))
    except (ReproMatrixError, OSError) as error:
        problem = f"Its wheels could not be read: {error}"
    progress.done(request.key)
    return VariantWheels(packages=versions, wheels=tuple(wheels), problem=problem)


def worth_reading(
    variant: Variant, locked: LockedEnvironment
) -> Iterator[tuple[IndexPackage, str]]:
    """Yield the wheels of the frameworks, and of the compiled packages that the stack names.

    A requirements file names everything, so only its frameworks count.
    """
    for package in locked.packages:
        filename = next((name for name in package.files if name.endswith(".whl")), "")
        is_named = package.name in variant.packages and "-any." not in filename
        if filename and (is_named or framework_of(package.name)):
            yield package, filename


def link_to(
    package: IndexPackage, filename: str, locked: LockedEnvironment, options: tuple[str, ...] = ()
) -> "WheelLink":
    from repromatrix.packages.releases import Releases  # slow to import

    index = locked.build_index
    if index and not index.serves(package.name, package.version):
        index = None
    for release in Releases(options, index=index).all(package.name):
        for link in release.wheels:
            listed_hash = link.file.digests.get("sha256")
            if link.file.filename == filename and listed_hash in (None, package.files[filename]):
                return link
    raise HarnessError(f"The index does not list {filename}.")
