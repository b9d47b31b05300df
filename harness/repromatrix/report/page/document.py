"""Putting a template, its styles, its scripts and its data into one file that loads nothing."""

import base64
import contextlib
import hashlib
import json
import re
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import jinja2

from repromatrix.disk.files import own_dir, write_durably
from repromatrix.util.text import one_line

_HERE = Path(__file__).parent
_NOTHING_ELSE = "default-src 'none'; img-src data:"

T = TypeVar("T", bound=Hashable)


def render_document(
    template: str, *, styles: Sequence[str], scripts: Sequence[str], data: object, **values: Any
) -> str:
    """Render a template that extends `base.html`.

    A browser loads no module from a file, so the scripts are joined in order and share one scope.
    """
    style = _joined("styles/{}.css", ["base", "marks", *styles])
    script = _joined("scripts/{}.js", ["dom", "link", *scripts])
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE / "templates"),
        bytecode_cache=_CompiledTemplates(),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["line"] = one_line
    templates.tests["link"] = is_link
    return templates.get_template(template).render(
        # With no `<` left, no text can end the script element.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=style,
        script=script,
        policy=f"{_NOTHING_ELSE}; style-src {_sha(style)}; script-src {_sha(script)}",
        **values,
    )


class _CompiledTemplates(jinja2.BytecodeCache):
    """Compiling takes longer than rendering. Jinja notices when a template has changed."""

    def load_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        bucket.bytecode_from_string(read_cached(bucket.key))

    def dump_bytecode(self, bucket: jinja2.bccache.Bucket) -> None:
        write_cached(bucket.key, bucket.bytecode_to_string())


def read_cached(key: str) -> bytes:
    """Return a part that is the same for every page, or nothing if it is not in the cache."""
    with contextlib.suppress(OSError):
        return (own_dir() / "page" / key).read_bytes()
    return b""


def write_cached(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):  # a full or read-only cache must not cost the page
        write_durably(own_dir() / "page" / key, data)


def is_link(text: str | None) -> bool:
    return bool(re.fullmatch(r"https?://\S+", text or ""))


def _joined(pattern: str, names: Sequence[str]) -> str:
    return "\n".join((_HERE / pattern.format(name)).read_text("utf-8") for name in names)


def _sha(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


class Interned(Generic[T]):
    """Keeps the page's data small: each value is stored once, and named by its position."""

    def __init__(self) -> None:
        self._positions: dict[T, int] = {}

    def index(self, value: T) -> int:
        return self._positions.setdefault(value, len(self._positions))

    def values(self) -> list[T]:
        return list(self._positions)
