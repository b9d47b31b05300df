"""Putting a template, its styles, its scripts and its data into one file that loads nothing."""

import base64
import hashlib
import json
import re
from collections.abc import Hashable, Iterable, Sequence
from importlib import resources
from typing import Any, Generic, TypeVar

import jinja2
from markupsafe import Markup

from repromatrix.util.text import one_line

_PACKAGE = "repromatrix.report.page"
_NOTHING_ELSE = "default-src 'none'; img-src data:"


def render_document(
    template: str, *, styles: Sequence[str], scripts: Sequence[str], data: object, **values: Any
) -> str:
    """Render a template that extends `base.html`.

    A browser loads no module from a file, so the scripts are joined in order and share one scope.
    """
    style = _joined(f"styles/{name}.css" for name in ("base", "marks", *styles))
    script = _joined(f"scripts/{name}.js" for name in ("dom", "link", *scripts))
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(_PACKAGE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["line"] = one_line
    templates.tests["link"] = is_link
    return templates.get_template(template).render(
        # With no `<` left, no text can end the script element.
        data=Markup(json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")),
        style=Markup(style),
        script=Markup(script),
        policy=f"{_NOTHING_ELSE}; style-src {_sha(style)}; script-src {_sha(script)}",
        **values,
    )


def is_link(text: str | None) -> bool:
    return bool(re.fullmatch(r"https?://\S+", text or ""))


def _joined(paths: Iterable[str]) -> str:
    return "\n".join((resources.files(_PACKAGE) / path).read_text("utf-8") for path in paths)


def _sha(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


# Keeping the page's data small.


T = TypeVar("T", bound=Hashable)


class Interned(Generic[T]):
    """Keeps each value that many cells share once, and names it by its position."""

    def __init__(self) -> None:
        self._positions: dict[T, int] = {}

    def index(self, value: T) -> int:
        return self._positions.setdefault(value, len(self._positions))

    def values(self) -> list[T]:
        return list(self._positions)
