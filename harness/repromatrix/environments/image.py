"""An OCI image as a value. Its layers are streams, so no tar is ever kept on disk."""

import hashlib
import json
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from repromatrix.disk.files import own_dir, remove_tree
from repromatrix.environments.cache import LAYERS
from repromatrix.errors import HarnessError, UsageError
from repromatrix.util.credentials import without_credentials

TIME = 946_684_800  # of every file: the year 2000, since zip refuses what is older than 1980
BLOCK = 1 << 20
OCI = "application/vnd.oci.image"
Stream = Iterable[bytes]
_NAME = re.compile(
    r"(?P<repository>([\w.\[\]:-]+/)?[a-z\d][a-z\d._-]*(/[a-z\d][a-z\d._-]*)*)"
    r"(:(?P<tag>\w[\w.-]{0,127}))?(@(?P<digest>sha256:[\da-f]{64}))?"
)


@dataclass(frozen=True)
class Layer:
    """An uncompressed tar. That of a base image is in a file, fetched when first needed."""

    digest: str
    size: Callable[[], int]
    stream: Callable[[], Stream]
    file: Callable[[], Path] | None = None

    @classmethod
    def in_file(cls, digest: str, file: Callable[[], Path]) -> "Layer":
        return cls(digest, lambda: file().stat().st_size, lambda: read_blocks(file()), file)

    @classmethod
    def of(cls, stream: Callable[[], Stream]) -> "Layer":
        sha, size = hashlib.sha256(), 0
        for block in stream():
            sha.update(block)
            size += len(block)
        return cls(f"sha256:{sha.hexdigest()}", lambda: size, stream)

    def read(self) -> Iterator[bytes]:
        """Yield its bytes, and raise at the end if they are not those of its digest."""
        sha = hashlib.sha256()
        for block in self.stream():
            sha.update(block)
            yield block
        if f"sha256:{sha.hexdigest()}" != self.digest:
            remove_tree(own_dir() / LAYERS)  # the digests that were remembered
            raise HarnessError(f"The layer {self.digest[:19]} has changed. Run again.")


@dataclass(frozen=True)
class Image:
    architecture: str
    layers: tuple[Layer, ...]
    settings: Mapping[str, Any]  # what OCI calls `config`: Env, Cmd, Labels and so on

    @property
    def variables(self) -> dict[str, str]:
        return variables_in(self.settings)

    @property
    def config(self) -> bytes:
        return _json(
            architecture=self.architecture,
            os="linux",
            created="2000-01-01T00:00:00Z",
            config=self.settings,
            rootfs={"type": "layers", "diff_ids": [layer.digest for layer in self.layers]},
        )

    @property
    def id(self) -> str:
        return digest_of(self.config)

    def with_settings(self, variables: Mapping[str, str] = {}, **settings: object) -> "Image":
        lines = [f"{name}={value}" for name, value in {**self.variables, **variables}.items()]
        return replace(self, settings={**self.settings, **settings, "Env": lines})

    def with_files(self, files: Mapping[str, bytes | Path | None]) -> "Image":
        """Add a layer that any user may change. None stands for an empty folder."""
        return replace(self, layers=(*self.layers, Layer.of(partial(_tar_of, files))))

    def manifest(self, blobs: Sequence[tuple[str, int]], compression: str = "") -> bytes:
        """`blobs` has the digest and the size of each layer as it is stored."""
        return _json(
            schemaVersion=2,
            mediaType=f"{OCI}.manifest.v1+json",
            config=_descriptor("config.v1+json", self.id, len(self.config)),
            layers=[_descriptor(f"layer.v1.tar{compression}", *blob) for blob in blobs],
        )

    def archive(self, name: str, present: int = 0) -> Iterator[bytes]:
        """Yield one tar that is an OCI archive, and that `docker load` reads too.

        For an engine that has the first `present` layers, those are empty, and it is only Docker's.
        """
        name = ":".join(split_name(name))
        layers = [_blob(layer.digest) for layer in self.layers]
        listing = {"Config": _blob(self.id), "RepoTags": [name], "Layers": layers}
        files = {"manifest.json": json.dumps([listing]).encode(), _blob(self.id): self.config}
        if not present:
            manifest = self.manifest([(layer.digest, layer.size()) for layer in self.layers])
            entry = _descriptor("manifest.v1+json", digest_of(manifest), len(manifest))
            keys = ("org.opencontainers.image.ref.name", "io.containerd.image.name")
            entry["annotations"] = dict.fromkeys(keys, name)
            files[_blob(digest_of(manifest))] = manifest
            files["index.json"] = _json(schemaVersion=2, manifests=[entry])
            files["oci-layout"] = _json(imageLayoutVersion="1.0.0")
        for path, data in files.items():
            yield from tar_file(path, 0o644, len(data), [data])
        wanted = {_blob(layer.digest): layer for layer in self.layers[present:]}
        for path in dict.fromkeys(layers):
            if layer := wanted.get(path):
                yield from tar_file(path, 0o644, layer.size(), layer.read())
            else:
                yield tar_header(path, 0o644)
        yield TAR_END


def split_name(name: str) -> tuple[str, str]:
    """Return an image's repository, and its digest or else its tag."""
    if not (found := _NAME.fullmatch(name)):
        raise UsageError(
            f"'{without_credentials(name).rpartition('@')[2]}' is not the name of an image. Write "
            "it in lower case, with no scheme and no login, as in registry.example.com/team/images."
        )
    return found["repository"], found["digest"] or found["tag"] or "latest"


def variables_in(settings: Mapping[str, Any] | None) -> dict[str, str]:
    variables = {}
    for line in (settings or {}).get("Env") or ():
        name, _, value = line.partition("=")
        variables[name] = value
    return variables


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _json(**fields: object) -> bytes:
    return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()


def _descriptor(kind: str, digest: str, size: int) -> dict[str, object]:
    return {"mediaType": f"{OCI}.{kind}", "digest": digest, "size": size}


def _blob(digest: str) -> str:
    return f"blobs/{digest.replace(':', '/')}"


TAR_END = bytes(2 * tarfile.BLOCKSIZE)


def tar_header(
    name: str, mode: int, size: int = 0, kind: bytes = tarfile.REGTYPE, target: str = ""
) -> bytes:
    """Return a header that has nothing of this host: no owner, and a fixed time."""
    entry = tarfile.TarInfo(name.lstrip("/"))
    entry.mode, entry.size, entry.type, entry.linkname, entry.mtime = mode, size, kind, target, TIME
    return entry.tobuf(tarfile.GNU_FORMAT, "utf-8")


def tar_file(name: str, mode: int, size: int, data: Stream) -> Iterator[bytes]:
    yield tar_header(name, mode, size)
    yield from data
    yield bytes(-size % tarfile.BLOCKSIZE)


def read_blocks(path: Path | str) -> Iterator[bytes]:
    with open(path, "rb") as file:
        while block := file.read(BLOCK):
            yield block


def _tar_of(files: Mapping[str, bytes | Path | None]) -> Iterator[bytes]:
    names = set(files)
    for name in files:
        names.update(map(str, PurePosixPath(name).parents[:-1]))
    for name in sorted(names):
        data = files.get(name)
        if data is None:
            yield tar_header(name, 0o777, kind=tarfile.DIRTYPE)
        elif isinstance(data, Path):
            yield from tar_file(name, 0o777, data.stat().st_size, read_blocks(data))
        else:
            yield from tar_file(name, 0o777, len(data), [data])
    yield TAR_END
