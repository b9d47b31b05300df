"""A matrix file's YAML. Every scalar is text (so `3.10` is never 3.1), and has a line number."""

import math
import re
from pathlib import Path
from typing import Any

import yaml

from repromatrix.disk.files import read_text
from repromatrix.errors import UsageError

MAX_DEPTH = 32
MAX_NODES = 200_000
_TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels, with any aliases expanded. Flatten it."

# The keys and list positions that lead to a value, such as ("stacks", "main", "python", 0).
Place = tuple[str | int, ...]
_Entries = dict[str, tuple[yaml.Node, yaml.Node]]


class MatrixError(ValueError):
    """A mistake at a place in the file. `Document.describe` adds its line."""

    def __init__(self, message: str, *place: str | int) -> None:
        super().__init__(message)
        self.place = place


class Quoted(str):
    """A value that was in quotes. As a param it stays text, even if it is a number."""


class Document:
    """A YAML file's `data`, as lists, dicts and text, within the limits on size and depth."""

    def __init__(self, path: Path) -> None:
        if not path.exists():
            raise UsageError(
                f"{path}: no such file. Write one with `repromatrix init`, or name yours with -f."
            )
        self.path = path
        self._lines: dict[Place, int] = {}
        self._nodes = 0
        text = read_text(path).replace("\xa0", " ")  # no-break spaces come with text from web pages
        try:
            loader = yaml.SafeLoader(text)
            root = loader.get_single_node()
        except RecursionError:
            raise UsageError(f"{path}:{loader.line + 1}: {_TOO_DEEP}") from None
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(path, text, error) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise UsageError(f"{path}:{line}: has a control character. Delete it.") from None
        self.data = self._read(root, ()) if root else None

    def describe(self, place: Place, message: object) -> str:
        """Put the file, the line and the keys of `place` before the message."""
        written: Place = ()
        for key in place:
            # A single value may be written for a list of one. Its index then has no line.
            if (*written, key) in self._lines:
                written += (key,)
        if keys := ".".join(key for key in written if isinstance(key, str)):
            message = f"{keys}: {message}"
        return f"{self.path}:{self._lines.get(written, 1)}: {message}"

    def _error(self, node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{self.path}:{_line_of(node)}: {message}")

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._nodes += 1
        if self._nodes > MAX_NODES:
            raise self._error(node, f"over {MAX_NODES:,} values with aliases expanded. Split it.")
        if depth > MAX_DEPTH:
            raise self._error(node, _TOO_DEEP)

    def _read(self, node: yaml.Node, place: Place) -> Any:
        self._count(node, len(place))
        self._lines.setdefault(place, _line_of(node))
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise self._error(node, f"'{node.tag}' reads as a YAML tag. Put it in quotes.")
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":null"):
                return None
            return Quoted(node.value) if node.style else node.value
        if isinstance(node, yaml.SequenceNode):
            return [self._read(item, (*place, index)) for index, item in enumerate(node.value)]
        mapping = {}
        for name, (key, value) in self._entries(node, len(place)).items():
            inner = (*place, name)
            self._lines[inner] = _line_of(key)
            mapping[name] = self._read(value, inner)
        return mapping

    def _entries(self, node: yaml.Node, depth: int) -> _Entries:
        """Return a mapping's keys and values, with YAML's `<<` merges applied."""
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "'<<' merges mappings only. Point it at one.")
        merged: _Entries = {}
        own: _Entries = {}
        for key, value in node.value:
            self._count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a key must be a name. Put it in quotes.")
            if key.tag.endswith(":merge"):
                sources = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for source in sources:
                    for name, entry in self._entries(source, depth + 1).items():
                        merged.setdefault(name, entry)
            elif key.value in own:
                first = _line_of(own[key.value][0])
                raise self._error(key, f"'{key.value}' is already on line {first}. Keep one.")
            else:
                own[key.value] = key, value
        return merged | own


def _line_of(node: yaml.Node) -> int:
    return node.start_mark.line + 1


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    problem = error.problem or "not valid YAML"
    if "'\\t'" in problem:
        problem, fix = "has a tab", "Indent and separate with spaces."
    elif "another document" in problem:
        problem, fix = "starts a second document", "Remove the '---'."
    elif re.search("[><*!]", lines[number]) and "alias" not in problem:
        fix = 'Put a specifier in quotes, as in ">=1.24".'
    elif error.context_mark and re.search("flow|quoted", str(error.context)):
        opened = error.context_mark.line + 1
        fix = f"Close the bracket or quote on line {opened}, or quote the value."
    else:
        fix = "Check the indentation, colons and anchors on this line and the one before."
    return UsageError(f"{path}:{number + 1}: {problem}. {fix}")


def yaml_text(value: Any) -> str:
    """Spell text, or lists and dicts of it, on one line that `Document` reads back unchanged."""
    if isinstance(value, list):
        return f"[{', '.join(map(yaml_text, value))}]"
    if isinstance(value, dict):
        pairs = [f"{yaml_text(key)}: {yaml_text(item)}" for key, item in value.items()]
        return f"{{{', '.join(pairs)}}}"
    if re.fullmatch(r"[\w./][\w./+-]*( [\w./+-]+)*", value) and value.lower() != "null":
        return str(value)
    quoted = yaml.safe_dump(str(value), default_style='"', allow_unicode=True, width=math.inf)
    return quoted.strip().replace("\xa0", r"\u00a0")  # or it would be read back as a space
