"""What uv's messages mean, and when the conda solver is asked again."""

import os

import pytest

from repromatrix.disk.files import own_dir
from repromatrix.environments import conda, uv
from repromatrix.environments.cache import SOLVED
from repromatrix.environments.provider import open_matrix
from repromatrix.errors import BuildFailedError, HarnessError, UnavailableError


@pytest.mark.parametrize(
    ("output", "kind"),
    [
        ("error: No solution found", UnavailableError),
        ("error: No solution found\n hint: 401 Unauthorized", HarnessError),
        ("error: something new", HarnessError),
        ("error: Failed to build `old==1.0`", UnavailableError),
        ("error: Failed to build `mine @ file:///a`", BuildFailedError),
        ("error: Failed to build `mine @ file:///a`\n No space left", HarnessError),
        (
            "error: Failed to build `a @ git+x`\n Git operation failed\n failed to find tag",
            UnavailableError,
        ),
        ("a_b-1.whl is missing an upload date\nerror: No solution found for c", UnavailableError),
        (
            "a_b-1.whl is missing an upload date\nerror: No solution found: no versions of a-b",
            HarnessError,
        ),
    ],
)
def test_whose_failure_it_was(output, kind):
    assert type(uv._error_in(output)) is kind


def test_a_compilers_first_error_is_the_reason_that_a_build_failed():
    lines = ["error: Failed to build `mine @ file:///a`", "a.c:1: error: one", "a.c:2: error: two"]
    error = uv._error_in("\n  ".join([*lines, "RuntimeError: gcc failed"]))
    assert str(error) == "mine does not build: a.c:1: error: one"


def test_the_solvers_answer_is_kept_until_it_is_old_or_an_upgrade_is_asked(tmp_path, monkeypatch):
    asked = []
    monkeypatch.setenv("REPROMATRIX_CACHE", str(tmp_path))
    monkeypatch.setattr(conda, "_solve", lambda specs, *_: asked.append(specs[0]) or ())
    for name in ("a", "a", "b"):
        conda.solve([name], None)
    for answer in (own_dir() / SOLVED).iterdir():
        os.utime(answer, (1, 1))
    conda.solve(["a"], None)
    (tmp_path / "matrix.yaml").write_text("stacks: {s: {}}\ncases: {c: {run: [-V]}}")
    open_matrix(tmp_path / "matrix.yaml", upgrade=True)
    conda.solve(["a"], None)
    assert asked == ["a", "b", "a", "a"]
