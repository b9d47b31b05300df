"""A cell's fingerprint changes with all that decides its outcome, and with nothing else."""

import pickle
import shutil

import pytest

from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.environments.request import requests_of
from repromatrix.run.spec import SpecFactory
from support.matrices import load

MATRIX = """
stacks: {s: {python: 3.11, packages: {lib: any}, env: {MODE: a}}}
targets: {t: {gpu: T4}}
cases: {c: {run: c.py, params: {n: 1}, pass_env: TOKEN, timeout: 1m, tolerance: 0.1, title: one}}
"""


def spec_of(folder, text=MATRIX, version="1.0", backend="local", repeat=1):
    matrix = load(folder, text)
    (cell,) = matrix.plan.cells
    (request,) = requests_of(matrix.plan, folder, {cell.variant}).values()
    locked = LockedEnvironment(conda=(), packages=(IndexPackage(name="lib", version=version),))
    factory = SpecFactory(matrix, [cell], folder / "results", repeat)
    return factory.make(cell, EnvironmentSpec.of(request, locked), backend)


@pytest.mark.parametrize(
    "change",
    [
        {"text": MATRIX.replace("MODE: a", "MODE: b")},
        {"text": MATRIX.replace("n: 1}", "n: 2}")},
        {"text": MATRIX.replace("T4", "A100")},
        {"text": MATRIX.replace("1m", "2m")},
        {"text": MATRIX.replace("run: c.py", "run: [c.py, --fast]")},
        {"version": "2.0"},
        {"backend": "docker"},
        {"repeat": 2},
    ],
)
def test_it_changes_with_the_matrix_the_lock_and_the_options(tmp_path, change):
    assert spec_of(tmp_path, **change).fingerprint != spec_of(tmp_path).fingerprint


def test_it_changes_with_a_file_and_with_a_passed_variable(tmp_path, monkeypatch):
    seen = {spec_of(tmp_path).fingerprint}
    (tmp_path / "helper.py").write_text("X = 1")
    seen.add(spec_of(tmp_path).fingerprint)
    monkeypatch.setenv("TOKEN", "other")
    seen.add(spec_of(tmp_path).fingerprint)
    assert len(seen) == 3


def test_any_edit_of_a_large_file_that_the_case_names_shows_in_the_stored_hashes(tmp_path):
    matrix, hashes = load(tmp_path, MATRIX), set()
    (tmp_path / "c.py").write_text("open('train.bin')")
    for byte in (b"a", b"b"):
        (tmp_path / "train.bin").write_bytes(bytes(1 << 20) + byte + bytes(8 << 20))
        hashes.add(SpecFactory(matrix, matrix.plan.cells, tmp_path / "results").hashes["train.bin"])
    assert len(hashes) == 2


def test_it_ignores_how_results_are_judged_and_where_the_folder_is(tmp_path):
    (tmp_path / "a").mkdir()
    first = spec_of(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    second = spec_of(tmp_path / "b", MATRIX.replace("0.1, title: one", "0.5, title: two"))
    assert first.fingerprint == second.fingerprint


def test_a_spec_travels_whole_and_holds_the_files_as_they_were(tmp_path):
    (tmp_path / "helper.py").write_text("X = 1")
    spec = spec_of(tmp_path)
    (tmp_path / "helper.py").write_text("X = 2")
    arrived = pickle.loads(pickle.dumps(spec)).moved_to(tmp_path / "node")
    arrived.files.populate(tmp_path / "work", [])
    assert (tmp_path / "work" / "helper.py").read_text() == "X = 1"
    assert arrived.fingerprint == spec.fingerprint


@pytest.mark.parametrize("case", ["{run: ../tests/test_a.py}", "{pytest: ../tests}"])
def test_it_changes_with_a_script_outside_the_folder(tmp_path, case):
    script, folder = tmp_path / "tests" / "test_a.py", tmp_path / "matrix"
    script.parent.mkdir()
    folder.mkdir()
    seen = set()
    for code in ("X = 1", "X = 22"):
        script.write_text(code)
        seen.add(spec_of(folder, f"stacks: {{s: {{}}}}\ncases: {{c: {case}}}").fingerprint)
    assert len(seen) == 2
