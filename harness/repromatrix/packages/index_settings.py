"""Which indexes the user has chosen, in any of the places where uv or pip would look.

Neither tool can be asked for its settings, and we list releases without them.
"""

import configparser
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import tomli

INDEX_OPTION = re.compile(r"(-i|--index-url|--extra-index-url)[\s=]*(\S+)")
_NAMED_URL = re.compile(r"(?:([\w.-]+)=(?=\w+://))?(\S+)")  # URL, or uv's form NAME=URL


@dataclass(frozen=True)
class Indexes:
    """The addresses of the indexes in use, with their credentials."""

    default: str | None  # None is the public index
    first: list[str]  # uv's kind: one that has a package hides all later ones
    extra: list[str]  # pip's kind: its releases are added to those of the default

    def all(self) -> list[str]:
        return [url for url in (*self.first, self.default, *self.extra) if url]


def chosen_indexes(options: Sequence[str] = ()) -> Indexes:
    """`options` are the lines of a requirements file, which beat pip's settings as in pip."""
    in_file: list[str] = []
    extra = []
    for line in options:
        found = INDEX_OPTION.fullmatch(line)
        if found and found[1] == "--extra-index-url":
            extra.append(os.path.expandvars(found[2]))
        elif found:
            in_file = [os.path.expandvars(found[2])]

    settings = uv_settings()
    first = _in_variable("UV_INDEX") + _in_variable("UV_EXTRA_INDEX_URL")
    in_uv_toml = []
    for index in settings.get("index", []):
        if index.get("explicit") or "format" in index:
            continue
        url = _with_credentials(index["url"], index.get("name", ""))
        if index.get("default"):
            in_uv_toml.append(url)
        else:
            first.append(url)
    first += settings.get("extra-index-url", [])
    in_uv_toml += settings.get("index-url", "").split()

    in_uv_variables = _in_variable("UV_DEFAULT_INDEX") + _in_variable("UV_INDEX_URL")
    pip = _pip_settings()
    defaults = in_uv_variables + in_file + _in_variable("PIP_INDEX_URL") + in_uv_toml
    defaults += pip.get("index-url", [])
    # Someone who has told uv where to look does not expect pip.conf to add to that.
    if first or in_uv_variables or in_uv_toml:
        pip.clear()
    extra += _in_variable("PIP_EXTRA_INDEX_URL") or pip.get("extra-index-url", [])
    return Indexes(defaults[0] if defaults else None, first, extra)


def uv_settings() -> dict[str, Any]:
    """Read the user's and the system's `uv.toml`, with the table `pip` laid over the rest."""
    chosen = os.getenv("UV_CONFIG_FILE")
    paths = [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), _user_folder() / "uv/uv.toml"]
    merged: dict[str, Any] = {}
    for path in paths:
        try:
            settings = tomli.loads(path.read_text("utf-8"))
        except (OSError, ValueError):
            continue
        indexes = [index for index in settings.get("index", []) if "url" in index]
        merged |= settings | settings.get("pip", {}) | {"index": indexes + merged.get("index", [])}
    return merged


def _pip_settings() -> dict[str, list[str]]:
    chosen = os.getenv("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return {}
    usual = ["/etc/pip.conf", f"{Path.home()}/.pip/pip.conf", f"{_user_folder()}/pip/pip.conf"]
    parser = configparser.RawConfigParser()
    try:
        parser.read([*usual, chosen], "utf-8")
    except (configparser.Error, ValueError):
        return {}
    settings = {}
    for section in ("global", "install"):
        if section in parser:
            for key, text in parser.items(section):
                settings[key.replace("_", "-")] = text.split()
    return settings


def _user_folder() -> Path:
    return Path(os.getenv("XDG_CONFIG_HOME") or Path.home() / ".config")


def _in_variable(variable: str) -> list[str]:
    listed = _NAMED_URL.findall(os.getenv(variable, ""))
    return [_with_credentials(url, name) for name, url in listed]


def _with_credentials(url: str, name: str) -> str:
    """Add the credentials that uv's variables hold for an index of that name."""
    name = re.sub("[^A-Z0-9]", "_", name.upper())
    user = quote(os.getenv(f"UV_INDEX_{name}_USERNAME", ""), safe="")
    password = quote(os.getenv(f"UV_INDEX_{name}_PASSWORD", ""), safe="")
    if not (user or password):
        return url
    return re.sub(r"://([^/]*@)?", f"://{user}:{password}@", url, count=1)
