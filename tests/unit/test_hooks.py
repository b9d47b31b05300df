"""The parts of the hooks inside cells that need no cell."""

import pytest

from repromatrix.incell.repromatrix_hooks import process_rank, seed
from repromatrix.incell.repromatrix_hooks.processes import is_harmless


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ({"RANK": "3"}, None),
        ({"RANK": "3", "WORLD_SIZE": "4"}, 3),
        ({"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}, 0),
        ({"SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, 1),
    ],
)
def test_a_rank_comes_with_the_size_of_its_job(monkeypatch, variables, rank):
    monkeypatch.setattr("os.environ", variables)
    assert process_rank() == rank


def test_seeds_do_not_depend_on_the_order_in_which_ranks_start(monkeypatch, tmp_path):
    monkeypatch.setattr(seed, "OUTPUT", str(tmp_path))
    numbers = []
    for rank in (None, 1, 0, 1, None):
        monkeypatch.setattr(seed, "process_rank", lambda rank=rank: rank)
        numbers.append(seed._process_number())
    assert numbers == [0, 1001, 1000, 2001, 1]


@pytest.mark.parametrize(
    ("line", "status", "harmless"),
    [
        ("nvidia-smi -L", 127, True),
        ("sudo /usr/bin/nvcc --version", 127, True),
        ("python train.py; rm 'a;b'", 1, True),
        ("pip list | grep torch", 1, True),
        ("pip list | grep torch", 2, False),
        ("nvidia-smi && python train.py", 127, False),
        ("cat data.csv", 1, False),
    ],
)
def test_a_command_that_only_asks_or_tidies_may_fail(line, status, harmless):
    assert is_harmless(line, status) == harmless
