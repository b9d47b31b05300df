"""Cells and package builds agree on which files are the project's."""

from pathlib import Path

import pytest

from repromatrix.disk.project_files import source_files
from repromatrix.run.snapshot import survey


def write(folder: Path, *names: str) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("stacks:\ncases:\n")


@pytest.mark.parametrize(
    "name",
    [
        ".env",
        ".env.local",
        "app/.ENV.production",
        ".git/config",
        ".hg/hgrc",
        "venv/pyvenv.cfg",
        "conda/conda-meta/history",
        "cache/CACHEDIR.TAG",
        ".mypy_cache/3.12/a.json",
        "app/__pycache__/a.pyc",
        "results/runs/1/plans/a.json",
        "slurm-12.out",
    ],
)
def test_neither_a_cell_nor_a_build_gets(tmp_path: Path, name: str) -> None:
    write(tmp_path, name, "app/a.py")
    assert list(source_files(tmp_path)) == [Path("app/a.py")]
    layout = survey(tmp_path, ())
    assert (layout.copies, layout.links) == (["app/a.py"], [])


def test_only_a_cell_gets_what_builds_and_matrices_leave(tmp_path: Path) -> None:
    left = ["build/a.so", "a.egg-info/PKG-INFO", ".data_cache/a", "matrix.yaml", "matrix.lock"]
    sources = ["app/build/a.py", "app/matrix.yaml", "app/slurm-1.out"]
    write(tmp_path, *left, *sources)
    assert sorted(map(str, source_files(tmp_path))) == sources
    assert sorted(survey(tmp_path, ()).copies) == sorted(left + sources)


def test_a_link_to_a_folder_above_is_not_followed(tmp_path: Path) -> None:
    write(tmp_path, "app/a.py")
    (tmp_path / "app" / "up").symlink_to("..")
    assert list(source_files(tmp_path)) == [Path("app/a.py")]
