"""`[tool.uv.sources]`: the repository, folder or index from which a project takes a package."""

import copy
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from repromatrix.disk.files import read_toml, table, tables
from repromatrix.errors import UsageError
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.index_settings import chosen_indexes
from repromatrix.util.credentials import identity_of, without_credentials

# Cells run on Linux, whichever system reads the project.
CELL_PLATFORM = {
    "os_name": "posix",
    "platform_system": "Linux",
    "sys_platform": "linux",
    "extra": "",
}


def sources_of(name: str, document: Any, path: Path) -> list[dict[str, Any]]:
    """List the package's sources that hold on Linux. `document` is the TOML at `path`."""
    for key, value in table(document, "tool", "uv", "sources").items():
        if canonicalize_name(key) == canonicalize_name(name):
            try:
                return [source for source in tables(value) if _holds(source)]
            except InvalidMarker:
                raise UsageError(f"{path}: the source of {name} has an invalid marker.") from None
    return []


def _holds(source: dict[str, Any]) -> bool:
    return "marker" not in source or Marker(str(source["marker"])).evaluate(CELL_PLATFORM)


def located(requirement: Requirement, document: Any, path: Path) -> Requirement:
    """Return the requirement with the URL of its source, if that is not an index."""
    for source in sources_of(requirement.name, document, path)[:1]:
        if source.get("workspace"):
            source = {"path": str(_workspace_member(requirement.name, path))}
        if url := url_of(source):
            return with_url(requirement, url)
    return requirement


def with_url(requirement: Requirement, url: str) -> Requirement:
    changed = copy.copy(requirement)
    changed.url, changed.specifier = url, SpecifierSet()
    return changed


def url_of(source: dict[str, Any]) -> str | None:
    """uv and Poetry use the same keys. A path stays relative to the file that has it."""
    if path := source.get("path") or source.get("file"):
        return f"file://{quote(str(path))}"
    if "git" not in source:
        return str(source["url"]) if "url" in source else None
    url = re.sub(r"^([\w.-]+@[\w.-]+):", r"ssh://\1/", str(source["git"]).removeprefix("git+"))
    if revision := source.get("rev") or source.get("tag") or source.get("branch"):
        url += f"@{revision}"
    if "subdirectory" in source:
        url += f"#subdirectory={source['subdirectory']}"
    return f"git+{url}"


def _workspace_member(name: str, path: Path) -> Path:
    for root in path.resolve().parents:
        workspace = table(read_toml(root / "pyproject.toml"), "tool", "uv", "workspace")
        folders = [root]
        for pattern in map(os.path.normpath, workspace.get("members", [])):
            folders += sorted(root.glob(pattern)) if "*" in pattern else [root / pattern]
        for folder in folders:
            found = table(read_toml(folder / "pyproject.toml"), "project").get("name", "")
            if canonicalize_name(str(found)) == canonicalize_name(name):
                return folder
    raise UsageError(f"{path}: no member of the workspace is called {name}. Give its 'path'.")


def pinned_indexes(name: str, document: Any, path: Path) -> list[str]:
    """List the addresses of the indexes that the package is tied to."""
    indexes = tables(table(document, "tool", "uv").get("index"))
    urls = {index.get("name"): index.get("url") for index in indexes}
    found = []
    for source in sources_of(name, document, path):
        if "index" in source and not urls.get(source["index"]):
            raise UsageError(f"{path}: there is no index '{source['index']}'. Add it, with a url.")
        if "index" in source:
            found.append(str(urls[source["index"]]))
    return found


def cuda_of_index(url: str) -> str | None:
    """Return the stack's `cuda` that stands for this index, if it is one of a framework's own."""
    found = re.search(r"/(cpu|cu(\d+)(\d))/?$", url)
    if not found:
        return None
    index = BuildIndex(found[1])
    if _plain(url) not in (_plain(index.url()), _plain(index.public_url())):
        return None
    return f"{found[2]}.{found[3]}" if found[2] else "none"


def is_public(url: str) -> bool:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT  # which is slow to import

    return _plain(url) == _plain(PYPI_SIMPLE_ENDPOINT)


def require_searched_first(url: str, path: Path, options: Sequence[str] = ()) -> None:
    """No stack can give an index priority. Without it, a public namesake would be installed."""
    indexes = chosen_indexes(options)
    first = [*indexes.first, *filter(None, [indexes.default])]
    if _plain(url) not in map(_plain, first) and not is_public(url) and not cuda_of_index(url):
        raise UsageError(
            f"{os.path.relpath(path)}: takes packages from {without_credentials(url)} before any "
            "other index, and a matrix cannot say so. Put that address in UV_INDEX, or in an "
            "[[index]] of your own uv.toml, and run this again."
        )


def _plain(url: str) -> str:
    return identity_of(url).rstrip("/")
