"""The environments of one matrix: locked when first needed, and never upgraded unasked."""

from pathlib import Path

from repromatrix.disk.files import digest, own_dir, read_text, remove_tree, write_durably
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.bundle import BundleContents, current_bundle
from repromatrix.environments.cache import SOLVED, is_built
from repromatrix.environments.lock import LockedEnvironment, LockFile, disagreement
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import FrozenLockError, HarnessError, UnavailableError
from repromatrix.hardware.inventory import inventory
from repromatrix.matrix.load import Matrix, load_matrix
from repromatrix.packages import offline
from repromatrix.store.runs import FORMAT
from repromatrix.util.progress import Progress
from repromatrix.util.versions import major_minor


def open_matrix(
    path: Path, *, upgrade: bool = False, for_any_host: bool = False
) -> tuple[Matrix, LockFile]:
    """With `for_any_host`, a file without `targets` has GPU cells even if this host has no GPU."""
    lock = LockFile(path)
    if upgrade:
        remove_tree(own_dir() / SOLVED)
    stand_in = ["any"] if for_any_host else []
    matrix = load_matrix(
        path,
        host_gpus=lambda: inventory().models() or stand_in,
        list_releases=list_versions,
        known_releases={} if upgrade else _bundled().releases | lock.contents.releases,
    )
    return matrix, lock


def _bundled() -> BundleContents:
    bundle = current_bundle()
    return bundle.contents if bundle else BundleContents(format=FORMAT)


def stored_lock(lock: LockFile, request: EnvironmentRequest) -> LockedEnvironment | None:
    locked = lock.contents.environments.get(request.key) or _bundled().environments.get(request.key)
    if locked and (problem := disagreement(request, locked)):
        raise HarnessError(
            f"{lock.path} disagrees with the matrix about {request.title}: {problem}. "
            "Run `repromatrix lock` to mend it."
        )
    return locked


def ensure_locked(
    lock: LockFile, request: EnvironmentRequest, progress: Progress, *, upgrade: bool = False
) -> LockedEnvironment:
    """Return its lock, resolving if needed. A failure is not saved, since it may be an outage."""
    stored = None if upgrade else stored_lock(lock, request)
    if offline.enabled:
        _require_offline_answer(request, stored)
    # A local package can take its requirements from any of its files, so each edit is checked.
    if stored and (not request.projects() or offline.bundle or _checked(request, stored).exists()):
        return stored
    from repromatrix.environments.resolve import is_current, resolve  # slow to import

    seed = stored
    if not (stored or upgrade):
        # Adding or removing a pytest case must not move the versions of the stack's other cases.
        seed = lock.contents.environments.get(request.with_pytest_toggled().key)
    with progress.task(request.key, f"locking {request.title}"):
        locked = stored if stored and is_current(request, stored) else resolve(request, seed)
    if locked != stored:
        if lock.is_frozen:
            raise FrozenLockError(
                f"{lock.path} would have to change for {request.title}. Run `repromatrix lock`."
            )
        lock.update({request.key: locked})
        remember_unavailable(request, None)
        warn_of_sources(request, locked, progress)
    if request.projects():
        write_durably(_checked(request, locked), b"")
    return locked


def warn_of_sources(
    request: EnvironmentRequest, locked: LockedEnvironment, progress: Progress
) -> None:
    for package in locked.without_wheels:
        if package.files:  # else it is a wheel with no hash
            progress.say(
                f"warning: {request.title}: {package.name} {package.version} is locked as a source "
                f"package, with no wheel for Python {major_minor(locked.python)}, so it must be "
                "compiled. That can be slow, or fail. Another version or Python may have a wheel."
            )


def _require_offline_answer(request: EnvironmentRequest, stored: LockedEnvironment | None) -> None:
    """Raise what `build` found for this request, or that it never saw it."""
    if stored and is_built(EnvironmentSpec.of(request, stored).prefix):
        return
    if reason := _bundled().unavailable.get(request.key):
        raise UnavailableError(reason)
    if _unavailable_file(request).exists() and not offline.bundle:
        raise UnavailableError(read_text(_unavailable_file(request)))
    if not stored:
        raise offline.lacking(f"{request.title}, which is not locked")


def remember_unavailable(request: EnvironmentRequest, reason: str | None) -> None:
    """Keep what `build` found, for an offline run, which cannot ask the index again."""
    if reason:
        write_durably(_unavailable_file(request), reason.encode())
    else:
        _unavailable_file(request).unlink(missing_ok=True)


def _unavailable_file(request: EnvironmentRequest) -> Path:
    return own_dir() / "unavailable" / request.key


def _checked(request: EnvironmentRequest, locked: LockedEnvironment) -> Path:
    """Return the file that says that this lock fits the local packages as they are now."""
    return own_dir() / "checked" / digest([request.key, EnvironmentSpec.of(request, locked).key])


def environment_spec(
    lock: LockFile,
    request: EnvironmentRequest | None,
    progress: Progress,
    repository: str | None = None,
) -> EnvironmentSpec | None:
    """An existing interpreter or image has no request, and so no spec."""
    if not request:
        return None
    # An image's tag covers its local packages, so no index need say that the lock still fits them.
    stored = stored_lock(lock, request) if repository else None
    spec = EnvironmentSpec.of(request, stored or ensure_locked(lock, request, progress))
    changes = {"in_image": True, "bases": lock.contents.bases, "repository": repository}
    return spec.model_copy(update=changes)


def list_versions(name: str, section: str) -> list[str]:
    """List the versions that an `every` axis may take, from conda-forge or from the index."""
    if section == "conda":
        from repromatrix.environments import conda

        return conda.list_versions(name)
    from repromatrix.packages.releases import Releases

    return [str(release.version) for release in Releases().all(name) if not release.yanked]
