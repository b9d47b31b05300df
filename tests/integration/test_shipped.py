"""The repository's own matrix, cases and lock."""

import pytest

from repromatrix.environments.provider import open_matrix
from repromatrix.environments.request import requests_of
from support.project import REPOSITORY, outcome


def test_the_lock_covers_the_matrix_and_nothing_else():
    matrix, lock = open_matrix(REPOSITORY / "matrix.yaml")
    requests = requests_of(matrix.plan, matrix.folder, set(matrix.plan.variants))
    assert {request.key for request in requests.values()} == set(lock.contents.environments)


@pytest.mark.docker
def test_a_shipped_case_runs_in_a_container(shipped, engine, throwaway_cache):
    where = ["--where", "case=sockeye_gpu_lock", "--where", "sockeye=2.3.17", "--where", "gpu=none"]
    hangs, control = shipped.with_engine().run("--backend", "docker", *where)
    assert (outcome(hangs), outcome(control)) == ("fail hang", "pass")
    assert "acquire_gpus" in hangs["evidence"]
    assert hangs["observed"]["backend"] == "docker"


def test_gpu_cells_are_predicted_with_no_index(shipped, index):
    index.status = 503
    cells = shipped.run("--where", "gpu=any", status=3)
    unknown = {cell["target"] for cell in cells if cell["prediction"]["outcome"] == "unknown"}
    assert unknown == {"here", "here-cuda10", "here-cuda12"}
    assert {
        cell["target"]: cell["prediction"]["outcome"]
        for cell in cells
        if (cell["case"], cell["axes"]["cuda"]) == ("cu110_kernel_mismatch", "11.0")
    } == {
        "k80-r460": "kernel-mismatch",
        "t4-r535": "compatible",
        "a100-r550": "compatible",
        "h100-r580": "kernel-mismatch",
        "here": "unknown",
    }
