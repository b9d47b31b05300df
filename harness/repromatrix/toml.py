"""Reading a user's TOML, with an error that names the file."""

from pathlib import Path
from typing import Any

import tomli

from repromatrix.errors import UsageError
from repromatrix.files import read_text


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path), path) if path.is_file() else {}


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise UsageError(f"{path}: {error}. Correct its TOML.") from None


def table(document: Any, *keys: str) -> dict[str, Any]:
    """Return the nested table at `keys`, or an empty one."""
    for key in keys:
        document = document.get(key) if isinstance(document, dict) else None
    return document if isinstance(document, dict) else {}


def tables(value: Any) -> list[dict[str, Any]]:
    """Return the tables of an array, for which a single table may stand."""
    entries = value if isinstance(value, list) else [value]
    return [entry for entry in entries if isinstance(entry, dict)]
