"""Reading a saved table or JSON file, however it is spaced or quoted."""

import pytest

from repromatrix.run.outputs import read_output


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "epoch,loss\n1,0.5\n"),
        ("t.csv", 'epoch , "loss"\r\n"1",  "0.5"\r\n   \r\n'),
        ("t.csv", "\ufeffepoch;loss\n1;0,5\n"),
        ("t.tsv", "loss\tepoch\n0.5\t1"),
        ("t.json", '{\n  "loss" : "0.5",\n  "epoch": 1\n}'),
    ],
)
def test_each_spelling_gives_the_same_columns(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    columns = {key: values.split() for key, _, values in read_output(tmp_path / name, str)}
    assert columns == {"epoch": ["1"], "loss": ["0.5"]}
