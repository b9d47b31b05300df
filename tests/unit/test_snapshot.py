"""What a snapshot holds in memory does not grow with the data in the folder."""

import os

import pytest

from repromatrix.run.snapshot import COPY_BYTES, COPY_FILES, FileSnapshot


@pytest.mark.parametrize(
    ("pattern", "number", "size"),
    [
        ("{}.wav", 20, 3 << 20),
        ("speaker{}/a.wav", 20, 3 << 20),
        ("checkout/{}.wav", 20, 3 << 20),
        ("{}.jpg", 1500, 1),
        ("class{}/a.jpg", 700, 1),
    ],
)
def test_data_is_linked_and_code_is_copied(project, tmp_path, pattern, number, size):
    data = [pattern.format(n) for n in range(number)]
    for name in data:
        os.truncate(project.write(name), size)
    project.write("checkout/.git/config")
    project.write("zz/helper.py", "#" * 1000)
    project.write("zz.py", "#" * 1000)
    files = FileSnapshot.take(project.folder, set(), set())
    held = [content for name, (content, _) in files.contents.items() if name in data]
    assert len(held) <= COPY_FILES
    assert sum(map(len, held)) <= COPY_BYTES
    assert {"zz.py", "zz/helper.py"} <= files.contents.keys()
    files.populate(work := tmp_path / "work", [])
    assert {(work / name).stat().st_size for name in data} == {size}
    assert not (work / "checkout/.git").exists()
