"""Reading YAML with every scalar as text (so `3.10` is never 3.1), and with line numbers."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from repromatrix.disk.files import read_text
from repromatrix.errors import UsageError

MAX_DEPTH = 32
MAX_NODES = 200_000

Place = tuple[str | int, ...]


class Quoted(str):
    """Marks a value that was in quotes. As a param it stays text, even if it is a number."""


@dataclass
class Document:
    """Holds a YAML file's data, and the line of each value."""

    path: Path
    data: Any = None
    lines: dict[Place, int] = field(default_factory=dict)

    def describe(self, place: Place, message: str) -> str:
        written: Place = ()
        for key in place:
            # A single value may be written for a list of one. Its index then has no line.
            if (*written, key) in self.lines:
                written = (*written, key)
        keys = ".".join(key for key in written if isinstance(key, str))
        return f"{self.path}:{self.lines.get(written, 1)}: {keys}{': ' if keys else ''}{message}"


def read_document(path: Path) -> Document:
    if not path.exists():
        raise UsageError(
            f"{path}: no such file. Write one with `repromatrix init`, or name yours with -f."
        )
    text = read_text(path).replace("\xa0", " ")  # no-break spaces come with text from web pages
    document = Document(path)
    try:
        _refuse_deep_nesting(path, text)
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UsageError(f"{path}:{line}: has a control character. Delete it.") from None
    if root is not None:
        document.data = _Reader(document).read(root, ())
    return document


def yaml_text(text: str, *, always_quote: bool = False) -> str:
    """Spell text on one line, so that `read_document` reads the same text back."""
    is_plain = re.fullmatch(r"[\w./][\w./+-]*( [\w./+-]+)*", text) and text.lower() != "null"
    if is_plain and not always_quote:
        return text
    quoted = yaml.safe_dump(str(text), default_style='"', allow_unicode=True, width=math.inf)
    return quoted.strip().replace("\xa0", r"\u00a0")  # or it would be read back as a space


def _refuse_deep_nesting(path: Path, text: str) -> None:
    depth = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent)
        depth -= isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH and event.start_mark:
            line = event.start_mark.line + 1
            raise UsageError(f"{path}:{line}: nested deeper than {MAX_DEPTH} levels. Flatten it.")


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> UsageError:
    mark = error.problem_mark or error.context_mark
    lines = text.split("\n")
    number = min(mark.line if mark else 0, len(lines) - 1)
    problem = error.problem or "not valid YAML"
    opened = error.context_mark
    if "'\\t'" in problem:
        problem, fix = "has a tab", "Indent and separate with spaces."
    elif "another document" in problem:
        problem, fix = "starts a second document", "Remove the '---'."
    elif any(char in lines[number] for char in "><*!") and "alias" not in problem:
        fix = 'Put a specifier in quotes, as in ">=1.24".'
    elif opened and ("flow" in (error.context or "") or "quoted" in (error.context or "")):
        fix = f"Close the bracket or quote on line {opened.line + 1}, or quote the value."
    else:
        fix = "Check the indentation, colons and anchors on this line and the one before."
    return UsageError(f"{path}:{number + 1}: {problem}. {fix}")


class _Reader:
    """Turns YAML nodes into lists, dicts and text, within the limits on size and depth."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.nodes = 0

    def fail(self, node: yaml.Node, message: str) -> UsageError:
        return UsageError(f"{self.document.path}:{node.start_mark.line + 1}: {message}")

    def count(self, node: yaml.Node, depth: int) -> None:
        self.nodes += 1
        if self.nodes > MAX_NODES:
            raise self.fail(node, f"over {MAX_NODES:,} values with aliases expanded. Split it.")
        if depth > MAX_DEPTH:
            raise self.fail(node, f"aliases nest deeper than {MAX_DEPTH} levels. Flatten them.")

    def read(self, node: yaml.Node, place: Place) -> Any:
        self.count(node, len(place))
        self.document.lines.setdefault(place, node.start_mark.line + 1)
        if not node.tag.startswith("tag:yaml.org,2002:"):
            raise self.fail(node, f"'{node.tag}' reads as a YAML tag. Put it in quotes.")
        if isinstance(node, yaml.SequenceNode):
            return [self.read(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for name, (key, value) in self.entries(node, len(place)).items():
                inner = (*place, name)
                self.document.lines[inner] = key.start_mark.line + 1
                mapping[name] = self.read(value, inner)
            return mapping
        if node.tag.endswith(":null"):
            return None
        assert isinstance(node, yaml.ScalarNode)
        return Quoted(node.value) if node.style else str(node.value)

    def entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Return a mapping's keys and values, with YAML's `<<` merges applied."""
        if not isinstance(node, yaml.MappingNode):
            raise self.fail(node, "'<<' merges mappings only. Point it at one.")
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            self.count(key, depth)
            if not isinstance(key, yaml.ScalarNode):
                raise self.fail(key, "a key must be a name. Put it in quotes.")
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    for name, entry in self.entries(source, depth + 1).items():
                        merged.setdefault(name, entry)
            elif key.value in own:
                first = own[key.value][0].start_mark.line + 1
                raise self.fail(key, f"'{key.value}' is already on line {first}. Keep one.")
            else:
                own[key.value] = key, value
        return merged | own
