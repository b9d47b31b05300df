"""Images in an engine: those that we build on, and the variants' own, which belong to one cache."""

import contextlib
import gzip
import json
import shutil
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import docker.errors
from more_itertools import ilen, longest_common_prefix

from repromatrix.backends import SYSTEM_PATH
from repromatrix.backends.docker.engine import Engine, engine_errors, load, pull
from repromatrix.backends.docker.remote import Remote
from repromatrix.disk.filelock import wait_for_lock
from repromatrix.disk.files import cache_dir, digest, remove_tree
from repromatrix.environments import cache
from repromatrix.environments.image import Image, Layer, split_name, variables_in
from repromatrix.errors import HarnessError, UnavailableError

Inspected = dict[str, Any]  # what an engine says of an image


def variables_of(image: Inspected) -> dict[str, str]:
    return {"PATH": SYSTEM_PATH} | variables_in(image.get("Config"))


def inspect(engine: Engine, name: str) -> Inspected | None:
    with engine_errors(f"look up the image {name}"):
        try:
            return dict(engine.api.inspect_image(name))
        except docker.errors.NotFound:
            return None


class StoredLayers:
    """The layers of an image that we did not make. Each is fetched once, and only if it is read."""

    def __init__(self, scratch: Path) -> None:
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        self._guard = threading.Lock()

    def in_engine(self, engine: Engine, image: Inspected) -> Image:
        def save(_: int) -> None:
            with engine_errors("save the base"), tempfile.TemporaryFile(dir=cache_dir()) as file:
                file.writelines(engine.api.get_image(image["Id"]))
                file.seek(0)
                with tarfile.open(fileobj=file) as tar:
                    member: Callable[[str], Any] = tar.extractfile
                    for number, path in enumerate(json.load(member("manifest.json"))[0]["Layers"]):
                        self._keep(number, member(path))

        return self._image(image["Architecture"], image["Config"], image["RootFS"]["Layers"], save)

    def in_registry(self, name: str) -> Image:
        config, downloads = Remote(name).image()

        def download(number: int) -> None:
            with tempfile.TemporaryFile(dir=cache_dir()) as file:
                file.writelines(downloads[number]())
                self._keep(number, file)

        digests = config["rootfs"]["diff_ids"]
        return self._image(config["architecture"], config.get("config"), digests, download)

    def _image(
        self,
        architecture: str,
        settings: Mapping[str, Any] | None,
        digests: Sequence[str],
        fetch: Callable[[int], None],
    ) -> Image:
        def file(number: int) -> Path:
            with self._guard:
                if not (self._folder / str(number)).exists():
                    fetch(number)
            return self._folder / str(number)

        layers = [Layer.in_file(sha256, partial(file, n)) for n, sha256 in enumerate(digests)]
        # Only its variables are kept, since engines and registries spell the rest differently.
        variables = variables_of({"Config": settings})
        return Image(architecture, tuple(layers), {}).with_settings(variables)

    def _keep(self, number: int, file: IO[bytes]) -> None:
        file.seek(0)
        start = file.read(4)
        file.seek(0)
        if start == b"\x28\xb5\x2f\xfd":
            raise HarnessError("The base image is compressed with zstd. Name one that uses gzip.")
        try:
            with (self._folder / "partial").open("wb") as plain:
                is_gzip = start.startswith(b"\x1f\x8b")
                shutil.copyfileobj(gzip.GzipFile(fileobj=file) if is_gzip else file, plain)
        except (OSError, EOFError, zlib.error) as error:
            raise HarnessError(f"A layer of the base image could not be read: {error}") from None
        (self._folder / "partial").rename(self._folder / str(number))


def send(engine: Engine, image: Image, name: str) -> None:
    """Load the image, without the layers that the engine has."""
    # One at a time, or variants that share a layer would each send it.
    with wait_for_lock("images.lock"):
        # containerd wants a file for every layer, even for one that it has unpacked.
        if not engine.has_containerd_store and (present := _layers_present(engine, image)):
            with contextlib.suppress(HarnessError):  # they may have been removed since
                load(engine.api, name, image.archive(name, present))
                return
        load(engine.api, name, image.archive(name))


def _layers_present(engine: Engine, image: Image) -> int:
    digests, most = [layer.digest for layer in image.layers], 0
    with engine_errors("list its images"):
        ids = engine.api.images(quiet=True)
    for other in ids:
        if other not in engine.layers and (found := inspect(engine, other)):
            engine.layers[other] = found["RootFS"].get("Layers") or []
        most = max(most, ilen(longest_common_prefix([digests, engine.layers.get(other, [])])))
    return most


def own_name(tag: str = "") -> str:
    """This name is the proof that an image is ours to remove. No registry has its host."""
    return f"localhost/repromatrix-{digest(str(cache_dir()), 8)}:{tag}"


def pull_as_own(engine: Engine, name: str, tag: str) -> None:
    was_there = inspect(engine, name)
    try:
        pull(engine.api, name)
    except UnavailableError as error:
        raise HarnessError(f"{error} Run `repromatrix build --push` with this lock.") from None
    with engine_errors(f"tag {name}"):
        engine.api.tag(name, *split_name(own_name(tag)))
        if not was_there:
            with contextlib.suppress(docker.errors.APIError):  # another run has done so
                engine.api.remove_image(name)


def own_tags(engine: Engine) -> list[str]:
    """List this cache's images, the least recently used first."""
    tags, start = [], own_name()
    with engine_errors("list its images"):
        for image in engine.api.images():
            for name in image["RepoTags"] or ():
                if name.startswith(start):
                    tags.append(name.removeprefix(start))
    return sorted(tags, key=lambda tag: cache.last_used(cache.records_of(tag)))


def remove_own(engine: Engine, tag: str) -> None:
    """Remove our name for it. The image goes too, unless it has another."""
    with wait_for_lock("images.lock"), engine_errors(f"remove {own_name(tag)}"):
        remove_tree(cache.records_of(tag))
        with contextlib.suppress(docker.errors.NotFound):
            engine.api.remove_image(own_name(tag))


def remove_if_unused(engine: Engine, tag: str) -> bool:
    with cache.if_unused(tag) as unused:
        if unused:
            remove_own(engine, tag)
        return unused


def make_room(engine: Engine) -> None:
    """Evict the images unused for longest, until the engine's disk has room or none is left."""
    if any(map(cache.is_short_of_space, engine.disks)):
        for tag in own_tags(engine):
            with contextlib.suppress(HarnessError):  # a container of the user's may hold it
                remove_if_unused(engine, tag)
                cache.remove_downloads()
            if not any(map(cache.is_short_of_space, engine.disks)):
                return
