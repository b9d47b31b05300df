"""Values that `init` and `accept` write into a matrix file are read back unchanged."""

from pathlib import Path

import pytest

from repromatrix.matrix.document import Document, yaml_text

PLAIN = ["3.10", "./my lib", "2.1.0+cu118", "größe.py", "no"]
QUOTED = [">=1,<2", "null", "NULL", "~", "", " a", "a: b", "a #b", "-x", "<<", "[a]", 'a"b\\']
HIDDEN = ["a\xa0b", "a\nb", "a\tb", "\x1b[0m", "a\x85b", "a\u2028b", "\ufeff", "a b " * 60]


@pytest.mark.parametrize("text", PLAIN + QUOTED + HIDDEN)
def test_text_is_read_back_in_a_block_and_in_a_list(tmp_path: Path, text: str) -> None:
    path = tmp_path / "matrix.yaml"
    path.write_text(f"one: {yaml_text(text)}\nmany: [{yaml_text(text)}]\n", encoding="utf-8")
    assert Document(path).data == {"one": text, "many": [text]}


@pytest.mark.parametrize("text", PLAIN)
def test_plain_text_gets_no_quotes(text: str) -> None:
    assert yaml_text(text) == text
