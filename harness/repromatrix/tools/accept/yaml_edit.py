"""Editing the `expect` lists in a matrix file's text, and keeping its comments and layout."""

import bisect
import codecs
import copy
import json
import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import yaml
from more_itertools import map_reduce

from repromatrix.model import Expectation

# Spelling an `expect` entry as YAML, in flow style or in block style.


Value = str | list[str] | dict[str, "Value"]

_WIDTH = 100
_PLAIN = re.compile(r"(?!(?:null|Null|NULL)\Z)[\w./][\w./+-]*(?: [\w./+-]+)*", re.ASCII)


def when_of(entry: Expectation) -> dict[str, Value]:
    lists = {term.name: term.values for term in entry.when} | {"test": entry.tests}
    return {name: list(texts) if texts[1:] else texts[0] for name, texts in lists.items() if texts}


def fields_of(entry: Expectation) -> dict[str, Value]:
    up_to: dict[str, Value] = {}
    for name, extent in entry.up_to:
        up_to[name] = str(extent)
    fields: dict[str, Value | None] = {"when": when_of(entry), "cause": entry.cause}
    fields |= {"match": entry.match, "up_to": up_to, "note": entry.note}
    return {name: value for name, value in fields.items() if value}


@dataclass(frozen=True)
class Speller:
    """Spells values. `indent` is always that of the lines after the first."""

    as_json: bool = False  # in a file that quotes its keys, which other tools may read as JSON

    def scalar(self, text: str) -> str:
        if _PLAIN.fullmatch(text) and not self.as_json:
            return text
        quoted = yaml.safe_dump(str(text), default_style='"', allow_unicode=True, width=math.inf)
        return quoted.strip().replace("\xa0", r"\u00a0")  # or it would be read back as a space

    def one_line(self, value: Value) -> str:
        if isinstance(value, str):
            return self.scalar(value)
        if isinstance(value, list):
            return f"[{', '.join(map(self.scalar, value))}]"
        pairs = (f"{self.scalar(key)}: {self.one_line(inner)}" for key, inner in value.items())
        return f"{{{', '.join(pairs)}}}"

    def flow(self, value: Value, indent: int) -> str:
        """Use one line, unless a list is too long for that."""
        if not self._has_long_list(value, indent):
            return self.one_line(value)
        if isinstance(value, dict):
            pairs = (f"{self.scalar(k)}: {self.flow(inner, indent)}" for k, inner in value.items())
            return f"{{{', '.join(pairs)}}}"
        items = ",".join(new_line(indent + 2, self.scalar(text)) for text in value)
        return f"[{items}{new_line(indent, ']')}"

    def block(self, fields: dict[str, Value], indent: int) -> str:
        lines = []
        for key, value in fields.items():
            if not self._has_long_list(value, indent):
                rest = f" {self.one_line(value)}"
            elif isinstance(value, dict):
                rest = new_line(indent + 2, self.block(value, indent + 2))
            else:
                rest = "".join(new_line(indent + 2, f"- {self.scalar(text)}") for text in value)
            lines.append(f"{self.scalar(key)}:{rest}")
        return new_line(indent, "").join(lines)

    def _has_long_list(self, value: Value, indent: int) -> bool:
        if isinstance(value, dict):
            return any(self._has_long_list(inner, indent) for inner in value.values())
        return isinstance(value, list) and indent + len(self.one_line(value)) > _WIDTH - 20


def new_line(indent: int, text: str) -> str:
    return f"\n{' ' * indent}{text}"


# A YAML file's text with the position of each value, for edits that leave all else as it is.


_REST_OF_LINE = re.compile(r"[^\r\n]*")
_BIG_ENDIAN_MARKS = (codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


@dataclass(frozen=True)
class Edit:
    """Replaces the text between two positions. Its own lines end in LF."""

    start: int
    end: int
    text: str = ""


class _Composer(yaml.SafeLoader):
    """Gives an alias its own position, where PyYAML gives it that of its anchor."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.originals: dict[yaml.Node, yaml.Node] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            return node
        alias: Any = copy.copy(node)
        alias.start_mark, alias.end_mark = event.start_mark, event.end_mark
        self.originals[alias] = node
        return alias  # type: ignore[no-any-return]


class Source:
    """Holds the text of a file that is known to be a valid matrix, with its nodes and tokens."""

    def __init__(self, text: str, encoding: str) -> None:
        self.text, self.encoding = text, encoding
        plain = text.replace("\xa0", " ")  # as `read_document` does
        composer = _Composer(plain)
        root = composer.get_single_node()
        assert root
        self.root: yaml.Node = root
        self._originals = composer.originals
        tokens = yaml.scan(plain, yaml.SafeLoader)
        self._tokens = [t for t in tokens if t.end_mark.index > t.start_mark.index]
        self._starts = [token.start_mark.index for token in self._tokens]

    @classmethod
    def from_bytes(cls, data: bytes) -> "Source":
        encoding = json.detect_encoding(data).removesuffix("-sig")
        if encoding in ("utf-16", "utf-32"):  # these would drop the BOM, and may swap the bytes
            encoding += "-be" if data.startswith(_BIG_ENDIAN_MARKS) else "-le"
        return cls(data.decode(encoding), encoding)

    def to_bytes(self) -> bytes:
        return self.text.encode(self.encoding)

    def edited(self, edits: Iterable[Edit]) -> "Source":
        """Apply edits that do not overlap. Insertions at one position keep their order."""
        found = re.search(r"\r\n|\r|\n", self.text)
        newline = found[0] if found else "\n"
        parts, position = [], 0
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            parts += [self.text[position : edit.start], edit.text.replace("\n", newline)]
            position = max(position, edit.end)
        return Source("".join([*parts, self.text[position:]]), self.encoding) if parts else self

    def original(self, node: yaml.Node) -> yaml.Node:
        """Return what an alias stands for, or any other node itself."""
        return self._originals.get(node, node)

    def is_alias(self, node: yaml.Node) -> bool:
        return node in self._originals

    def holds_used_anchor(self, node: yaml.Node) -> bool:
        span = range(node.start_mark.index, self.end(node))
        return any(anchored.start_mark.index in span for anchored in self._originals.values())

    def merged(self, mapping: yaml.Node) -> Iterator[yaml.Node]:
        """Yield a mapping and then those that it merges with `<<`, in order of precedence."""
        mapping = self.original(mapping)
        yield mapping
        for key, value in mapping.value:
            if key.tag.endswith(":merge"):
                for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    yield from self.merged(other)

    def pair(self, mapping: yaml.Node, name: str) -> tuple[yaml.Node, yaml.Node] | None:
        """Find a key and its value, which may come from a merged mapping."""
        pairs = (pair for each in self.merged(mapping) for pair in each.value)
        return next(((key, value) for key, value in pairs if key.value == name), None)

    def end(self, node: yaml.Node) -> int:
        """Return where a value's last character is. Its own mark may lie past comments."""
        return self.end_before(node.end_mark.index)

    def end_before(self, position: int) -> int:
        """Return the end of the last token that starts before this position."""
        token = self.token_before(position)
        # A block scalar's token takes in the blank lines after it.
        text = self.text[token.start_mark.index : token.end_mark.index]
        return int(token.start_mark.index + len(text.rstrip()))

    def token_before(self, position: int) -> Any:
        return self._tokens[bisect.bisect_left(self._starts, position) - 1]

    def line_end(self, position: int) -> int:
        found = _REST_OF_LINE.match(self.text, position)
        assert found
        return found.end()

    def line_start(self, position: int) -> int:
        return max(self.text.rfind(newline, 0, position) for newline in "\r\n") + 1

    def indent_at(self, position: int) -> int:
        """Count the spaces that start the line of this position."""
        line = self.text[self.line_start(position) : position].lstrip("\ufeff")
        return len(line) - len(line.lstrip())

    def starts_line(self, position: int) -> bool:
        return not self.text[self.line_start(position) : position].strip()

    def ends_line(self, position: int) -> bool:
        """Whether nothing but a comment follows on this line."""
        return self.text[position : self.line_end(position)].strip()[:1] in ("", "#")

    def comments(self, start: int, end: int) -> list[str]:
        tokens = self._tokens[bisect.bisect_left(self._starts, start) :]
        found, position = [], start
        for token in tokens:
            if token.start_mark.index >= end:
                break
            found += re.findall(r"#[^\r\n]*", self.text[position : token.start_mark.index])
            position = token.end_mark.index
        return found + re.findall(r"#[^\r\n]*", self.text[position:end])


@dataclass
class ListChange:
    """Says what becomes of one `expect` list. Each key is the position of an old entry."""

    # What takes that entry's place. These differ from it only in `when`, and may be none.
    replaced: dict[int, list[Expectation]] = field(default_factory=dict)
    added: dict[int, list[Expectation]] = field(default_factory=dict)  # what goes before it

    def applied_to(self, entries: Sequence[Expectation]) -> tuple[Expectation, ...]:
        result = []
        for position, entry in enumerate(entries):
            result += [*self.added.get(position, ()), *self.replaced.get(position, [entry])]
        return (*result, *self.added.get(len(entries), ()))


def sharing_a_list(
    source: Source, names: Sequence[str], edited: Collection[str]
) -> list[list[str]]:
    """Group the cases that aliases and merge keys give one list. Each group's owner is first."""
    cases = {name: source.original(_case(source, name)) for name in names}
    to_edit = {cases[name] for name in edited}

    def home(name: str) -> yaml.Node:
        if found := source.pair(cases[name], "expect"):
            return source.original(found[1])
        # A list that is added to one case is inherited by those that merge it.
        merged = [mapping for mapping in source.merged(cases[name]) if mapping in to_edit]
        return merged[-1] if merged else cases[name]

    return [
        sorted(group, key=lambda name: cases[name] is not node)
        for node, group in map_reduce(names, home).items()
        if any(name in edited for name in group)
    ]


def anchored_entries(source: Source, case: str) -> set[int]:
    """Find the entries that other places refer to, so that a change would reach those too."""
    found = source.pair(_case(source, case), "expect")
    value = found and source.original(found[1])
    if not isinstance(value, yaml.SequenceNode):
        return set()
    return {position for position, item in enumerate(value.value) if source.holds_used_anchor(item)}


def change_lists(source: Source, changes: Mapping[str, ListChange]) -> Source:
    """`changes` is keyed by the case that owns each list."""
    source = source.edited(edit for case in changes for edit in _make_list(source, case))
    editors = [_ListEditor(source, case, change) for case, change in changes.items()]
    return source.edited(edit for editor in editors for edit in editor.edits())


def _case(source: Source, name: str) -> yaml.Node:
    cases = source.pair(source.root, "cases")
    found = cases and source.pair(cases[1], name)
    assert found
    return found[1]


def _is_flow(node: Any) -> bool:
    return bool(node.flow_style)


def _speller(mapping: yaml.Node) -> Speller:
    return Speller(as_json=_is_flow(mapping) and mapping.value[0][0].style == '"')


def _make_list(source: Source, case: str) -> Iterator[Edit]:
    """Make `expect` a list, or in block style a key with no value, whatever it is now."""
    mapping = source.original(_case(source, case))
    found = source.pair(mapping, "expect")
    if found is None:
        last_key, last_value = mapping.value[-1]
        end, column = source.end(last_value), last_key.start_mark.column
        if _is_flow(mapping):
            space = new_line(column, "") if source.starts_line(last_key.start_mark.index) else " "
            yield Edit(end, end, f",{space}{_speller(mapping).scalar('expect')}: []")
        else:
            yield Edit(source.line_end(end), source.line_end(end), new_line(column, "expect:"))
        return
    key, value = found[0], source.original(found[1])
    end = source.end(value)
    if isinstance(value, yaml.ScalarNode):  # null
        owner = next(m for m in source.merged(mapping) if any(k is key for k, _ in m.value))
        if value.value or _is_flow(owner):
            yield Edit(end - len(value.value), end, "[]" if value.value else " []")
    elif isinstance(value, yaml.MappingNode):  # a single entry, written without its list
        first = value.value[0][0].start_mark
        if _is_flow(value):
            opening = source.token_before(first.index).start_mark.index
            yield from (Edit(opening, opening, "["), Edit(end, end, "]"))
        else:
            yield Edit(first.index, first.index, "- ")
            for line in re.compile(r"[\r\n](?=[^\r\n])").finditer(source.text, first.index, end):
                yield Edit(line.end(), line.end(), "  ")


class _ListEditor:
    """Turns the change to one list into edits, in the style that the list already has."""

    def __init__(self, source: Source, case: str, change: ListChange) -> None:
        mapping = source.original(_case(source, case))
        found = source.pair(mapping, "expect")
        assert found
        self._source, self._speller = source, _speller(mapping)
        self._key, self._list = found[0], source.original(found[1])
        self._items: list[yaml.Node] = self._list.value or []
        self._replaced = change.replaced
        # An entry's first replacement is written over it, and any others after it.
        self._before = [
            [*change.replaced.get(position - 1, [])[1:], *change.added.get(position, ())]
            for position in range(len(self._items) + 1)
        ]

    def edits(self) -> Iterator[Edit]:
        for position, entries in self._replaced.items():
            if entries:
                yield from self._rewrite(self._items[position], entries[0])
        if isinstance(self._list, yaml.SequenceNode) and _is_flow(self._list):
            yield from self._in_flow_list()
        else:
            yield from self._in_block_list()

    def _is_removed(self, position: int) -> bool:
        return self._replaced.get(position) == []

    def _in_block_list(self) -> Iterator[Edit]:
        source, items = self._source, self._items
        dashes = [source.token_before(item.start_mark.index).start_mark for item in items]
        column = dashes[0].column if items else self._key.start_mark.column + 2
        # Entries go at the end of a line, so the comments above an old entry stay with it.
        opening = source.end_before(dashes[0].index) if items else source.end(self._list)
        ends = [source.line_end(end) for end in (opening, *map(source.end, items))]
        for position, entries in enumerate(self._before):
            for fields in map(fields_of, entries):
                spell = self._speller.flow if items and _is_flow(items[-1]) else self._speller.block
                text = new_line(column, f"- {spell(fields, column + 2)}")
                yield Edit(ends[position], ends[position], text)
        removed = list(filter(self._is_removed, range(len(items))))
        for position in removed:
            yield self._remove_lines(dashes[position].index, ends[position + 1])
        if len(removed) == len(items) and not any(self._before):
            yield Edit(opening, opening, " []")

    def _in_flow_list(self) -> Iterator[Edit]:
        source, items = self._source, self._items
        closing = source.end(self._list) - 1
        starts = [*(item.start_mark.index for item in items), closing]
        has_own_lines = bool(items) and source.starts_line(starts[-2])
        indent = source.indent_at(starts[-2] if items else closing) + 2 * (not has_own_lines)
        left = len(items) - sum(map(self._is_removed, range(len(items))))
        left += sum(map(len, self._before))
        is_one_line = left == 1 and source.line_end(self._list.start_mark.index) >= closing
        space = "" if is_one_line else new_line(indent, "")
        ends_in_comma = isinstance(source.token_before(closing), yaml.FlowEntryToken)

        for position, entries in enumerate(self._before):
            at = source.end_before(starts[position])
            at = source.line_end(at) if source.ends_line(at) else at
            for fields in map(fields_of, entries):
                left -= 1
                comma = "," * (left > 0 or ends_in_comma)
                yield Edit(at, at, f"{space}{self._speller.flow(fields, indent)}{comma}")
            if position == len(items):
                break
            end, following = source.end(items[position]), source.end_before(starts[position + 1])
            if self._is_removed(position):
                yield self._remove(starts[position], following)
                continue
            left -= 1
            has_comma = following > end
            if left and not has_comma:
                yield Edit(end, end, ",")
            elif has_comma and not (left or ends_in_comma):
                yield Edit(following - 1, following)

    def _remove(self, start: int, end: int) -> Edit:
        source = self._source
        if source.starts_line(start) and source.ends_line(end):
            return self._remove_lines(start, source.line_end(end))
        end += source.text[end] == " " and not source.ends_line(end)
        return Edit(start, end, self._comments_before(start, end))

    def _remove_lines(self, start: int, end: int) -> Edit:
        """Remove whole lines, all but their comments."""
        source = self._source
        comments = (new_line(source.indent_at(start), c) for c in source.comments(start, end))
        newline = source.line_start(start) - 1
        newline -= source.text.startswith("\r\n", newline - 1)
        return Edit(newline, end, "".join(comments))

    def _comments_before(self, start: int, end: int) -> str:
        """Spell the comments of a span so that they can stand before what replaces it."""
        indent = new_line(start - self._source.line_start(start), "")
        space = "" if self._source.text[start - 1].isspace() else " "
        return "".join(space + comment + indent for comment in self._source.comments(start, end))

    def _rewrite(self, item: yaml.Node, entry: Expectation) -> Iterator[Edit]:
        """Give an entry another `when`, and leave its other keys as they were typed."""
        source, speller = self._source, self._speller
        indent = source.indent_at(item.start_mark.index) + 2
        start, end = item.start_mark.index, source.end(item)
        # Neither an alias nor the lone pair of `[cause: nan]` has braces to add a key to.
        if source.is_alias(item) or (_is_flow(item) and source.text[end - 1] != "}"):
            yield Edit(start, end, speller.flow(fields_of(entry), indent))
            return
        own = next((pair for pair in item.value if pair[0].value == "when"), None)
        mark = (own or item.value[0])[0].start_mark
        if _is_flow(item):
            text, gap = f"{speller.scalar('when')}: {speller.flow(when_of(entry), indent)}", ", "
        else:
            text = speller.block({"when": when_of(entry)}, mark.column)
            gap = new_line(mark.column, "")
        if own:
            end = source.end(own[1])
            yield Edit(mark.index, end, self._comments_before(mark.index, end) + text)
        else:
            yield Edit(mark.index, mark.index, text + gap)
