"""What the worker marks in a cell's text, since only it knows that it is no result."""

from types import SimpleNamespace

import pytest

from repromatrix.run.outputs import Portable


@pytest.mark.parametrize(
    "marked",
    [
        "worker pid <pid 7> did epoch 7 of 77",
        "10:11:12,345 - INFO - <pid 7> - loss 0.7, step 7",
        "[10:11:07] [<pid 7>] label 7",
        "started <pid 4711> at 4711.5, after 47111",
    ],
)
def test_a_process_id_is_marked_and_a_count_of_the_same_size_is_not(tmp_path, marked):
    for pid in (7, 4711):
        (tmp_path / f"stack-{pid}").touch()
    installed = SimpleNamespace(python="3.11.9", packages={})
    runtime = SimpleNamespace(python="python", installed=installed)
    portable = Portable(SimpleNamespace(folder=tmp_path / "work"), runtime, ())
    assert portable.stream(marked.replace("<pid ", "").replace(">", ""), tmp_path) == marked
