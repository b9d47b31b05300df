"""Linking an environment together, finding what none needs, and one recipe for its export."""

import errno
import json
import os
import subprocess
from pathlib import Path

import pytest

from repromatrix.disk.files import own_dir
from repromatrix.environments import build, cache, contents, resolve
from repromatrix.environments.export import Export
from repromatrix.environments.lock import CondaPackage, LockedEnvironment
from repromatrix.environments.request import request_of
from repromatrix.environments.sources import SourcePackage
from repromatrix.model import Variant

OLD, NEW = "0123456789abcdef", "fedcba9876543210"
SITE = "lib/python3.11/site-packages"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def from_conda(name, **fields):
    file = f"{name}-1-0.conda"
    return CondaPackage(
        name=name, version="1", build="0", subdir="noarch", file=file, sha256="", **fields
    )


@pytest.mark.parametrize("can_link", [True, False])
def test_linking_never_writes_to_what_is_shared(tmp_path, monkeypatch, can_link):
    base = write(tmp_path / "envs" / OLD, {"bin/tool": f"#!/envs/{OLD}/bin/python", "a": "base"})
    write(base, {cache.COMPLETE: ""})
    (base / "link").symlink_to("a")
    wheel, prefix = write(tmp_path / "wheel", {"a": "wheel"}), tmp_path / "envs" / NEW
    build._link_tree(base, prefix, {f"{base}/bin/tool"})

    def refuse(*_, **__):
        raise OSError(errno.EXDEV, "another disk")

    if not can_link:
        monkeypatch.setattr(os, "link", refuse)
    build._link_tree(wheel, prefix, ())
    assert [(f / "link").read_text() for f in (base, prefix)] == ["base", "wheel"]
    assert [(f / "bin/tool").read_text()[8:24] for f in (base, prefix)] == [OLD, NEW]
    assert (prefix / "a").samefile(wheel / "a") == can_link
    assert not (prefix / cache.COMPLETE).exists()


def test_a_wheel_goes_with_the_last_environment_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path))
    unpacked = write(own_dir() / cache.FROM_INDEXES / "archive-v0/x", {"lib.py": "x = 1"})
    installed = write(own_dir() / cache.INSTALLED / "x", {f"{SITE}/lib-1.dist-info/RECORD": "."})
    os.link(unpacked / "lib.py", installed / SITE / "lib.py")
    both = [tmp_path / "envs" / OLD, tmp_path / "envs" / NEW]
    for prefix in both:
        build._link_tree(installed, prefix, ())
    assert (cache.unneeded_downloads(both[:1]), cache.bytes_freed(both)) == ([], 0)
    assert cache.unneeded_downloads(both) == [installed, unpacked]
    assert cache.bytes_freed([*both, installed, unpacked]) > 0


def test_an_exported_image_has_a_cells_libraries_variables_and_compilers(tmp_path):
    cuda = (from_conda("cudnn", for_cuda=True), from_conda("cuda-cudart-dev", for_cuda=True))
    locked = LockedEnvironment(conda=(from_conda("zlib"), *cuda), compilers=(from_conda("gxx"),))
    owned = {
        "zlib": ["lib/libz.so"],
        "cudnn": ["lib/libcudnn.so.9", "lib/libcudnn.a", "lib/stubs/libcuda.so"],
        "cuda-cudart-dev": ["targets/x86_64-linux/include/cuda.h"],
    }
    cell, image = tmp_path / "cell", tmp_path / "image"
    for prefix in (cell, image):
        for name, files in owned.items():
            record = json.dumps({"name": name, "files": files})
            write(prefix, dict.fromkeys(files, "") | {f"conda-meta/{name}-1-0.json": record})
    contents.link_cuda_libraries(cell, locked)
    request = request_of(Variant(stack="s"), tmp_path, False).changed(machine="x86_64")
    text = Export(request, locked, {}).dockerfile("debian").replace("\\\n", "")

    (step,) = (line for line in text.splitlines() if "ln -s" in line)
    subprocess.run(step[4:].replace("/opt/env", str(image)), shell=True, check=True)
    for prefix in (cell, image):
        links = (prefix / contents.CUDA_LINKS).iterdir()
        assert [link.resolve() for link in links] == [prefix / "lib/libcudnn.so.9"]
    for name, value in contents.prefix_variables(cell, "$PATH:/opt/compilers/bin").items():
        assert f"ENV {name}={value.replace(str(cell), '/opt/env')}\n" in text
    assert ("gxx-1-0.conda" in text, "g++" in text) == (True, False)


def test_a_projects_requirements_are_read_with_its_extras_and_for_its_python(tmp_path):
    pyproject = """
        [project]
        name = "My.Lib"
        dependencies = ["a>=1", "old; python_version < '3.9'"]
        optional-dependencies = {All = ["my-lib[more,all]"], more = ["b"], unused = ["c"]}
    """
    write(tmp_path, {"mine/pyproject.toml": pyproject})
    source = SourcePackage(location="mine", extras=("all",), folder=tmp_path)
    found = resolve._declared_by(source, None, None, tmp_path / "scratch", "3.11.2")
    assert set(map(str, found)) == {"a>=1", "b"}


@pytest.mark.parametrize(
    ("location", "line"),
    [
        ("git+https://host/a.git", "git+https://host/a.git@c0ffee"),
        ("git+ssh://git@host/a@v1#subdirectory=b", "git+ssh://git@host/a@c0ffee#subdirectory=b"),
        ("git+file:///a@main", "git+file:///a@c0ffee"),
    ],
)
def test_a_locked_commit_replaces_the_revision(location, line):
    source = SourcePackage(location=location, folder=Path())
    assert source.requirement(Path(), {source.key: "c0ffee"}) == line
    assert source.requirement(Path(), {}) == location
