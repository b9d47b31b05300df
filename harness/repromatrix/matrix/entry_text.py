"""Spelling an `expect` entry as YAML, in flow style or in block style."""

import math
import re
from dataclasses import dataclass

import yaml

from repromatrix.model import Expectation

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
