"""The packages that a bug report takes from somewhere else than the usual index."""

import re
from collections.abc import Sequence

from packaging.utils import canonicalize_name

from repromatrix.environments.project_sources import cuda_of_index, is_public
from repromatrix.scaffold.origins import egg_name

PIP_INSTALL = re.compile(r"\bpip3? install (.*)")
_NAMED = re.compile(r"(?<![\w.-])([A-Za-z0-9][\w.-]*)(?:\[[\w, -]*\])? ?@ ?(\w[\w+]*:/\S+)")
_REPOSITORY = re.compile(r"git\+\w+://[^\s'\"`]+")
_EDITABLE_ROW = re.compile(r"([A-Za-z][\w.-]*) +\d\S* +(?:[/~]|[A-Z]:\\)\S*")  # of `pip list`
_UV_SOURCE = re.compile(r"(?:# )?([\w.-]+) ?= ?\{ ?(git|path|url|index) ?=.*")
_INDEX = re.compile(r"(?:^|\s)(?:-i|-f|--(?:extra-)?index(?:-url)?|--find-links)[ =]+(\S+)")
# conda's builds of the usual releases show in `pip freeze` with the folder that they were built in.
_CONDA_BUILD = re.compile(r"file:.*(/work\b|conda|croot)")
ANOTHER_INDEX, _A_PATH = "another index", "a path or a URL"


def sources_in(lines: Sequence[str]) -> dict[str, str]:
    """Map each such package to the kind of place. The addresses are a stranger's, and stay out."""
    found: dict[str, str] = {}
    for line in map(str.strip, lines):
        if command := PIP_INSTALL.search(line):
            found = _installed_by(command[1]) | found
        if command or line.startswith(("-e ", "git+")):
            for url in _REPOSITORY.findall(line):
                found[egg_name(url) or _last_name(url)] = "git"
        for name, url in _NAMED.findall(line):
            # A wheel's name has the release, which is then taken like any other version.
            if ".whl" in url:
                found.setdefault(name, ANOTHER_INDEX)
            elif not _CONDA_BUILD.match(url):
                found[name] = "git" if url.startswith("git+") else _A_PATH
        if source := _UV_SOURCE.fullmatch(line):
            found[source[1]] = {"git": "git", "index": ANOTHER_INDEX}.get(source[2], _A_PATH)
        if (row := _EDITABLE_ROW.fullmatch(line)) and "-packages" not in line:
            found[row[1]] = _A_PATH
    return {canonicalize_name(name): kind for name, kind in found.items()}


def lists_another_index(lines: Sequence[str]) -> bool:
    """Whether it quotes a requirements file whose packages may all be from an index of its own."""
    return any(_has_own_index(line) for line in lines if line.lstrip().startswith("-"))


def _has_own_index(arguments: str) -> bool:
    urls = [url.strip("'\"`") for url in _INDEX.findall(arguments) if "://" in url]
    return not all(is_public(url) or cuda_of_index(url) for url in urls)


def _installed_by(arguments: str) -> dict[str, str]:
    has_own_index = _has_own_index(arguments)
    found = {}
    for word in _INDEX.sub(" ", arguments).split():
        word = word.strip("'\"`")
        if word.endswith(".whl"):
            found[_last_name(word)] = ANOTHER_INDEX
        elif "/" in word:
            found[_last_name(word)] = _A_PATH
        elif has_own_index and (name := re.match(r"\w[\w.-]*", word)):
            found[name[0]] = ANOTHER_INDEX
    return found


def _last_name(location: str) -> str:
    """Return the name of the repository, folder or archive, which is usually the package's."""
    path = re.sub(r"^\S*?://[^/]*|[#?@\[].*|/archive/.*", "", location)
    return re.sub(r"-\d.*|\.(git|zip|tar\.gz)$", "", path.rstrip("/").rpartition("/")[2])
