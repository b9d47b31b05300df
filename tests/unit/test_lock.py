"""Locks that disagree with their matrix, mistakes in a stack's files, and exports of a lock."""

import pytest

from repromatrix.environments.export import Export
from repromatrix.environments.lock import (
    CondaPackage,
    IndexPackage,
    LockedEnvironment,
    LockFile,
    disagreement,
)
from repromatrix.environments.request import request_of
from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError
from repromatrix.model import Variant

PYTHON = CondaPackage(name="python", version="3.11.2", build="0", subdir="x", file="p", sha256="")
LOCKED = LockedEnvironment(
    conda=(PYTHON,),
    packages=(
        IndexPackage(name="lib", version="1.0", files={"lib-1.0-py3-none-any.whl": "0"}),
        IndexPackage(name="torch", version="2.5.1+cpu"),
    ),
)


@pytest.fixture
def asking(tmp_path):
    return request_of(Variant(stack="s", python="3.11"), tmp_path, False).changed


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"requirements": ["lib<2", "gone; os_name == 'nt'"], "constraints": ["other<1"]}, None),
        ({"cuda": "none"}, None),
        ({"python": "3.12"}, "it has python 3.11.2, not 3.12"),
        ({"python": "3.11t"}, "its Python is not free-threaded"),
        ({"conda_specs": {"six": "six"}}, "it lacks six"),
        ({"requirements": ["other"]}, "it lacks other"),
        ({"constraints": ["lib>1"]}, "it has lib 1.0, not >1"),
        ({"cuda": "11.8"}, "it has torch 2.5.1+cpu, which is not for CUDA 11.8"),
    ],
)
def test_disagreement(asking, fields, problem):
    assert disagreement(asking(**fields), LOCKED) == problem


def test_an_update_keeps_another_runs_entries_unless_told_which_to_keep(tmp_path):
    first, second = LockFile(tmp_path / "m.yaml"), LockFile(tmp_path / "m.yaml")
    first.update({"a": LOCKED}, {"old": ("1",)})
    second.update({"b": LOCKED})
    assert list(second.contents.environments) == ["a", "b"]
    second.update(keep_only={"b"})
    contents = LockFile(tmp_path / "m.yaml").contents
    assert (contents.environments, contents.releases) == ({"b": LOCKED}, {})
    first.path.write_text("{")
    with pytest.raises(UsageError):
        LockFile(tmp_path / "m.yaml")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("r.txt", "lib\n-r gone.txt", "r.txt:2: 'gone.txt' does not exist"),
        ("r.txt", "./gone", "'./gone' does not exist"),
        ("r.txt", "--user", "--user is not supported"),
        ("r.txt", "lib = 1", "is not a requirement"),
        ("r.txt", "lib @ https://host/lib.whl", "must start with git"),
        ("e.yml", "a: [", "is not valid YAML"),
        ("e.yml", "name: a", "needs a list of 'dependencies'"),
        ("e.yml", "dependencies: [a]\nvariables: {A: b}", "e.yml:2: 'variables'"),
        ("e.yml", "dependencies: [[a]]", "neither a package"),
        ("e.yml", "dependencies: [pip: a]", "needs a list with one name"),
        ("e.yml", "dependencies: [pip: [[a]]]", "needs a list with one name"),
    ],
)
def test_a_mistake_in_a_stacks_file_is_named(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        request_of(Variant(stack="s", requirements=name), tmp_path, False)


def test_a_dockerfile_dates_only_what_is_not_pinned_and_uses_the_frameworks_index(
    asking, monkeypatch
):
    monkeypatch.setenv("REPROMATRIX_TORCH_INDEX", "https://mirror.invalid/whl")
    locked = LOCKED.model_copy(update={"torch_build": "cpu"})
    text = Export(asking(as_of="2024-01-01", requirements=["lib==1.0"]), locked, {}).dockerfile("b")
    assert "--exclude-newer=2024-01-01T23:59:59Z --exclude-newer-package=lib=false\n" in text
    assert "--find-links https://mirror.invalid/whl/cpu/torch/" in text


def test_what_a_dockerfile_cannot_hold_is_refused(asking):
    with pytest.raises(UsageError, match="outside the matrix folder"):
        Export(
            asking(sources=[SourcePackage(location="../a", folder=asking().folder)]), LOCKED, {}
        ).dockerfile("b")
