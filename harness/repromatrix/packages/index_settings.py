"""Which indexes the user has chosen, in any of the places where uv or pip would look."""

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


@dataclass(frozen=True)
class Indexes:
    """Holds the addresses of the indexes in use, with their credentials."""

    default: str | None  # None is the public index
    first: tuple[str, ...]  # uv's kind: one that has a package hides all later ones
    extra: tuple[str, ...]  # pip's kind: its releases are added to those of the default

    def all(self) -> list[str]:
        return [*self.first, *filter(None, [self.default]), *self.extra]


def chosen_indexes(options: Sequence[str] = ()) -> Indexes:
    """`options` are the lines of a requirements file, which beat pip's settings as in pip."""
    found = filter(None, map(INDEX_OPTION.fullmatch, options))
    in_file = [(match[1] == "--extra-index-url", os.path.expandvars(match[2])) for match in found]
    settings = uv_settings()
    listed = [i for i in settings.get("index", []) if not (i.get("explicit") or "format" in i)]
    first = [*_variable("UV_INDEX"), *_variable("UV_EXTRA_INDEX_URL")]
    first += [_address(i["url"], i.get("name")) for i in listed if not i.get("default")]
    first += settings.get("extra-index-url", [])
    by_variable = [*_variable("UV_DEFAULT_INDEX"), *_variable("UV_INDEX_URL")]
    by_uv = [_address(i["url"], i.get("name")) for i in listed if i.get("default")]
    by_uv += filter(None, [settings.get("index-url")])
    pip_default, pip_extra = _pip_settings()
    defaults = [*by_variable, *(url for is_extra, url in reversed(in_file) if not is_extra)]
    defaults += [*_variable("PIP_INDEX_URL"), *by_uv, *pip_default]
    extra = [url for is_extra, url in in_file if is_extra]
    # Someone who has told uv where to look does not expect pip.conf to add to that.
    extra += _variable("PIP_EXTRA_INDEX_URL") or (
        [] if first or by_variable or by_uv else pip_extra
    )
    return Indexes(next(iter(defaults), None), tuple(first), tuple(extra))


def uv_settings() -> dict[str, Any]:
    """Read the user's and the system's `uv.toml`, with the table `pip` laid over the rest."""
    chosen = os.environ.get("UV_CONFIG_FILE")
    paths = [Path(chosen)] if chosen else [Path("/etc/uv/uv.toml"), _user_folder() / "uv/uv.toml"]
    merged: dict[str, Any] = {}
    for path in paths:
        try:
            settings = tomli.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            continue
        indexes = [index for index in settings.get("index", []) if "url" in index]
        merged |= settings | settings.get("pip", {}) | {"index": indexes + merged.get("index", [])}
    return merged


def _pip_settings() -> tuple[list[str], list[str]]:
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    files = ["/etc/pip.conf", Path.home() / ".pip/pip.conf", _user_folder() / "pip/pip.conf"]
    pip = configparser.RawConfigParser()
    try:
        pip.read([] if chosen == os.devnull else [*map(str, files), chosen], encoding="utf-8")
    except (configparser.Error, ValueError):
        return [], []
    sections = (pip[name].items() for name in ("global", "install") if name in pip)
    values = {key.replace("_", "-"): text.split() for items in sections for key, text in items}
    return values.get("index-url", []), values.get("extra-index-url", [])


def _user_folder() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def _variable(name: str) -> list[str]:
    """Read a variable's addresses, each of which may be in uv's form NAME=URL."""
    words = (
        re.split(r"(?<=[\w.-])=(?=\w+://)", w, maxsplit=1) for w in os.getenv(name, "").split()
    )
    return [_address(*reversed(word)) for word in words]


def _address(url: str, name: str | None = None) -> str:
    """Add the credentials that uv's variables hold for an index of that name."""
    start = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', (name or '').upper())}_"
    user, password = (
        quote(os.getenv(start + end, ""), safe="") for end in ("USERNAME", "PASSWORD")
    )
    if not (user or password):
        return url
    return re.sub(r"://([^/]*@)?", f"://{user}:{password}@", url, count=1)
