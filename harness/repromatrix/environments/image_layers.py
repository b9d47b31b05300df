"""The image of a built environment: its prefix, moved to a fixed path and cut into layers.

Nothing of this host goes in, so one lock and one base give the same image from any cache.
"""

import contextlib
import json
import mmap
import os
import re
import stat
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from more_itertools import map_reduce

from repromatrix.disk.filelock import wait_for_lock
from repromatrix.disk.files import cache_dir, digest, own_dir, write_durably
from repromatrix.environments import bytecode, cache, contents
from repromatrix.environments.build import EnvironmentSpec, built_prefix, conda_prefix
from repromatrix.environments.contents import IMAGE_COMPILERS, IMAGE_PREFIX
from repromatrix.environments.image import (
    BLOCK,
    TAR_END,
    TIME,
    Image,
    Layer,
    read_blocks,
    tar_file,
    tar_header,
)
from repromatrix.environments.lock import IndexPackage
from repromatrix.packages.frameworks import framework_of

_FORMAT = 2  # raise it when the same prefix would give another image
# An engine shares a layer only if all below it are the same, so those that vary least go first.
_LAYERS = ("conda", "cuda", "framework", "compiled", "pure", "rest")
LOCK_LABEL, BASE_LABEL = "repromatrix.lock", "repromatrix.base"
# conda's records hold the channel's address, and uv's the time and the place of a build.
_LEFT_OUT = re.compile(r"conda-meta/.*|\.complete|\.lock|.*\.dist-info/uv_\w+\.json")
_VARYING_RECORDS = re.compile(rb"(?m)^((?:\.\./)+bin/.*?|.*/direct_url\.json),[^,\n]*,\d*")
_LEFT_OUT_RECORDS = re.compile(rb"(?m)^.*\.dist-info/uv_\w+\.json,.*\n")
_CHANGED = (".pyc", "/RECORD")
_NO_ORIGIN = b'{"url": "file:///", "dir_info": {}}'
# uv and rattler start a script through the shell if the prefix is long, or has a space in it.
_THROUGH_SHELL = re.compile(
    rb"""\A#!/bin/sh\n'''exec' ['"]?(/opt/[^\s'"]+)['"]?(.*?) "\$0" "\$@"(?:\n' '''| #''')"""
)
_THROUGH_ENV = re.compile(rb"\A#!/usr/bin/env (\S+)")  # or, for some of conda's, like this


def tag_of(spec: EnvironmentSpec) -> str:
    """Name its image by the lock alone, so that a host with nothing else can ask for it."""
    return digest([_FORMAT, spec.key])


@contextlib.contextmanager
def environment_image(spec: EnvironmentSpec, base: Image, base_digest: str) -> Iterator[Image]:
    """Build the environment if need be, and yield its image, which can be read within the block."""
    locked, layers = spec.locked, list(base.layers)
    with contextlib.ExitStack() as held:
        prefix = held.enter_context(built_prefix(spec, cache.make_room))
        variables = {"LANG": base.variables.get("LANG", "C.UTF-8")}
        for name, value in contents.prefix_variables(prefix, base.variables["PATH"]).items():
            variables[name] = value.replace(str(prefix), str(IMAGE_PREFIX))
        if locked.compilers and not _has_compiler(base):
            compilers = held.enter_context(conda_prefix(spec.request, locked.compilers))
            layers.append(_layer(compilers, IMAGE_COMPILERS, _paths(compilers), compilers.name))
            variables["PATH"] += f":{IMAGE_COMPILERS}/bin"
        for paths, origin in _split(spec):
            layers.append(_layer(prefix, IMAGE_PREFIX, paths, origin))
        labels = {LOCK_LABEL: tag_of(spec), BASE_LABEL: base_digest}
        image = Image(base.architecture, tuple(layers), {"Cmd": ["python"], "Labels": labels})
        yield image.with_settings(base.variables | variables)


def _has_compiler(base: Image) -> bool:
    answer = own_dir() / cache.LAYERS / digest(base.id)
    if not answer.exists():
        folders, programs = base.variables["PATH"].split(":"), set()
        for layer in base.layers:
            assert layer.file
            with tarfile.open(layer.file()) as tar:
                for entry in tar:
                    folder, name = os.path.split(os.path.normpath(f"/{entry.name}"))
                    if folder in folders:
                        programs.add(name)
        write_durably(answer, json.dumps({"gcc", "g++"} <= programs).encode())
    return bool(json.loads(answer.read_bytes()))


def _paths(prefix: Path) -> list[str]:
    """List its files, its links and its empty folders, as paths from the prefix."""
    paths = ["conda-meta"]  # by which programs know a conda environment
    for parent, folders, files in os.walk(prefix):
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        found = [f"{parent}/{name}" for name in files + links]
        if parent.endswith("/__pycache__"):
            found = list(filter(bytecode.is_current, found))
        elif not (files or folders):
            found = [parent]
        for path in found:
            name = path.removeprefix(f"{prefix}/")
            if not _LEFT_OUT.fullmatch(name):
                paths.append(name)
    return sorted(paths)


def _split(spec: EnvironmentSpec) -> Iterator[tuple[list[str], object]]:
    """Yield each layer's paths, and the packages that give them: None if those have no hash."""
    locked = spec.locked
    layer_of = dict.fromkeys(["conda-meta", *contents.conda_files(spec.prefix)], "conda")
    origins: dict[str, list[str]] = {"conda": [package.sha256 for package in locked.conda]}
    wheels = {package.name: package for package in locked.packages if package.has_wheel}
    for name, paths in sorted(contents.files_from_uv(spec.prefix).items()):
        layer = _layer_for(wheels[name]) if name in wheels else "rest"
        if layer != "rest":
            origins.setdefault(layer, [locked.python, locked.python_build]).append(
                wheels[name].line
            )
        for path in paths:
            # If two packages own a file, the stack decides whose copy is there.
            layer_of[path] = "rest" if path in layer_of else layer

    layers = map_reduce(_paths(spec.prefix), lambda p: layer_of.get(bytecode.source_of(p), "rest"))
    for layer in sorted(layers, key=_LAYERS.index):
        yield layers[layer], origins.get(layer)


def _layer_for(wheel: IndexPackage) -> str:
    if wheel.name.startswith("nvidia-"):
        return "cuda"
    if framework_of(wheel.name):
        return "framework"
    return "compiled" if wheel.is_compiled else "pure"


def _layer(prefix: Path, place: Path, paths: Sequence[str], origin: object) -> Layer:
    """A layer of a known origin is read only once for its digest, by the first variant."""
    stream = partial(_tar, prefix, place, paths)
    if not origin:
        return Layer.of(stream)
    memo = own_dir() / cache.LAYERS / digest([_FORMAT, origin, str(place), paths])
    with wait_for_lock(f"{memo.name}.layer"):
        if not memo.exists():
            layer = Layer.of(stream)
            write_durably(memo, json.dumps([layer.digest, layer.size()]).encode())
    sha256, size = json.loads(memo.read_bytes())
    return Layer(sha256, lambda: size, stream)


def _tar(prefix: Path, place: Path, paths: Sequence[str]) -> Iterator[bytes]:
    """Yield large blocks, since each costs a call to the engine or the registry."""
    block = bytearray()
    for part in _entries(prefix, place, paths):
        block += part
        if len(block) >= BLOCK:
            yield bytes(block)
            block.clear()
    yield bytes(block) + TAR_END


def _entries(prefix: Path, place: Path, paths: Sequence[str]) -> Iterator[bytes]:
    start = os.fsencode(f"{cache_dir()}/envs/")
    any_prefix = re.compile(re.escape(start) + rb"[0-9a-f]{16}")
    folders, rewritten = {"/"}, contents.files_that_name_prefix(prefix)

    def parents(name: str) -> Iterator[bytes]:
        folder = os.path.dirname(name)
        if folder not in folders:
            yield from parents(folder)
            folders.add(folder)
            yield tar_header(folder, 0o755 if folder == "/opt" else 0o555, kind=tarfile.DIRTYPE)

    for path in paths:
        file, name = f"{prefix}/{path}", f"{place}/{path}"
        yield from parents(name)
        found = os.lstat(file)
        mode = 0o555 if found.st_mode & 0o100 else 0o444
        if stat.S_ISLNK(found.st_mode):
            target = any_prefix.sub(bytes(place), os.readlink(os.fsencode(file)))
            yield tar_header(name, 0o777, kind=tarfile.SYMTYPE, target=os.fsdecode(target))
        elif stat.S_ISDIR(found.st_mode):
            yield tar_header(name, mode, kind=tarfile.DIRTYPE)
        elif found.st_size > BLOCK and not (path.endswith(_CHANGED) or _has(file, start)):
            yield from tar_file(name, mode, found.st_size, read_blocks(file))
        else:
            with open(file, "rb") as opened:
                data = _portable(path, opened.read())
            program = _THROUGH_ENV.match(data) if file in rewritten else None
            if program and os.path.exists(b"%s/bin/%s" % (prefix, program[1])):
                data = b"#!%s/bin/%s" % (prefix, data[program.start(1) :])
            if start in data:
                data = _moved(data, any_prefix, bytes(place))
            yield from tar_file(name, mode, len(data), [data])


def _has(file: str, text: bytes) -> bool:
    with open(file, "rb") as opened, mmap.mmap(opened.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(text) >= 0


def _portable(path: str, data: bytes) -> bytes:
    """Take out of a file the times, the addresses and the hashes that differ between hosts."""
    if "/__pycache__/" in path:
        return bytecode.with_source_time(data, TIME)
    if path.endswith(".dist-info/RECORD"):
        return _VARYING_RECORDS.sub(rb"\1,,", _LEFT_OUT_RECORDS.sub(b"", data))
    return _NO_ORIGIN if path.endswith(".dist-info/direct_url.json") else data


def _moved(data: bytes, any_prefix: re.Pattern[bytes], place: bytes) -> bytes:
    """In a binary, each string is padded to its old length, as conda does it."""
    if b"\0" not in data:
        return _THROUGH_SHELL.sub(rb"#!\1\2", any_prefix.sub(place, data))

    def padded(string: re.Match[bytes]) -> bytes:
        return any_prefix.sub(place, string[0]).ljust(len(string[0]), b"\0")

    return re.sub(any_prefix.pattern + rb"[^\0]*", padded, data)
