"""`build`: making cells' environments ready without running them, to be pushed or bundled."""

import contextlib
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from repromatrix.backends.base import base_image
from repromatrix.disk.files import cache_dir
from repromatrix.environments.build import EnvironmentSpec, built_prefix, conda_prefix
from repromatrix.environments.bundle_writer import BundleWriter, writing_bundle
from repromatrix.environments.cache import make_room
from repromatrix.environments.image_layers import tag_of
from repromatrix.environments.lock import LockFile
from repromatrix.environments.provider import environment_spec, remember_unavailable
from repromatrix.environments.request import (
    EnvironmentRequest,
    describe,
    requests_of,
    snapshot_sources,
)
from repromatrix.errors import BuildFailedError, HarnessError, UnavailableError
from repromatrix.matrix.load import Matrix
from repromatrix.model import Cell
from repromatrix.predict.wheels import known
from repromatrix.run.gpu_wheels import read_gpu_wheels
from repromatrix.run.scheduler import BUILDERS
from repromatrix.run.spec import CellSpec, SpecFactory
from repromatrix.run.worker import Worker
from repromatrix.util.progress import Progress


class Builder:
    """Builds the environments of some cells, and keeps them from eviction until it is closed."""

    def __init__(
        self,
        matrix: Matrix,
        lock: LockFile,
        worker: Worker,
        progress: Progress,
        repository: str | None,
        for_bundle: bool,
    ) -> None:
        self._matrix, self._lock = matrix, lock
        self._worker, self._progress = worker, progress
        self._repository, self._for_bundle = repository, for_bundle
        self.pushed: set[tuple[str, str]] = set()  # titles, and the names of their images
        self._held = contextlib.ExitStack()
        self._built: dict[str, EnvironmentSpec] = {}
        self._unavailable: dict[str, str] = {}
        self._images: dict[str, str] = {}  # the backend of each

    def close(self) -> None:
        self._held.close()

    def build(
        self, cells: Sequence[Cell], backend: str, results: Path
    ) -> dict[str, Exception | None]:
        """Return, by variant, what kept it from being built."""
        plan = self._matrix.plan
        first = {cell.variant: cell for cell in reversed(cells)}
        requests = requests_of(plan, self._matrix.folder, set(first))
        requests, _ = snapshot_sources(requests, self._worker.scratch / "sources")
        specs = SpecFactory(self._matrix, first.values(), results)

        def problem_with(key: str) -> Exception | None:
            request = requests.get(key)
            try:
                chosen = self._worker.backends.choose(backend, plan.variants[key])
                if request and self._repository:
                    self._worker.backends["docker"].lock_base(self._lock)
                elif request:
                    self._worker.backends[chosen].require_ready()
                    self._worker.backends[chosen].lock_base(self._lock)
                environment = environment_spec(self._lock, request, self._progress)
                if self._repository and environment:
                    self._push(environment, f"{self._repository}:{tag_of(environment)}")
                elif self._repository:
                    self._progress.say(
                        f"Not pushed, since it is not built: {describe(plan.variants[key])}"
                    )
                if self._for_bundle or not self._repository:
                    self._prepare(specs.make(first[key], environment, chosen))
            except (HarnessError, UnavailableError) as error:
                self._remember(request, error)
                return error
            self._remember(request, None)
            return None

        keys = [key for key in plan.variants if key in first]
        pool = ThreadPoolExecutor(BUILDERS)  # not a `with`, which would wait after Ctrl-C
        problems = dict(zip(keys, pool.map(problem_with, keys), strict=True))
        self._lock.update(releases=plan.releases)
        built = [cell for cell in cells if not problems[cell.variant]]
        read_gpu_wheels(self._matrix, built, self._lock, self._progress)  # for offline predictions
        return problems

    def _push(self, built: EnvironmentSpec, name: str) -> None:
        docker, title = self._worker.backends["docker"], built.request.title
        with self._progress.task(name, f"pushing {title}"), docker.image_of(built) as image:
            docker.push_image(image, name)
        self.pushed.add((title, name))

    def _prepare(self, spec: CellSpec) -> None:
        if built := spec.environment:
            # Another host may make the image again, and may lack the compiler that this one has.
            self._held.enter_context(built_prefix(built, make_room))
            if built.locked.compilers:
                self._held.enter_context(conda_prefix(built.request, built.locked.compilers))
            self._built[built.request.key] = built
        prepared = self._held.enter_context(self._worker.prepared(spec))
        names = [base_image(), base_image(built.bases)] if built else [prepared.runtime.image]
        if prepared.backend.runs_images:
            self._images |= dict.fromkeys(filter(None, names), prepared.backend.name)

    def _remember(self, request: EnvironmentRequest | None, error: Exception | None) -> None:
        """Keep which variants the index cannot give, for a run that cannot ask it."""
        if request and not isinstance(error, HarnessError | BuildFailedError):
            remember_unavailable(request, str(error) if error else None)
            if error:
                self._unavailable[request.key] = str(error)

    def write_bundle(self, path: Path) -> None:
        with writing_bundle(path) as writer:
            writer.contents.releases.update(self._matrix.plan.releases)
            writer.contents.unavailable.update(self._unavailable)
            for key, built in self._built.items():
                with self._progress.task(key, f"bundling {built.request.title}"):
                    writer.add_environment(built)
                    _add_scans(writer, built)
            for name, backend in self._images.items():
                with tempfile.TemporaryFile(dir=cache_dir()) as file:
                    self._worker.backends[backend].save_image(name, file)
                    writer.contents.images[name] = writer.add_file("image.tar", file)


def _add_scans(writer: BundleWriter, built: EnvironmentSpec) -> None:
    for package in built.locked.packages:
        for filename, sha256 in package.files.items():
            if wheel := known(sha256, filename):
                writer.contents.scans[sha256] = wheel
