"""Versions as a matrix file writes them: a bare version is a prefix, `==` is exact."""

import operator
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

_RELEASE = re.compile(r"\d+(\.\d+)*")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}


def is_specifier(text: str) -> bool:
    return text.startswith(("<", ">", "==", "!=", "~="))


def clauses(specifier: str) -> list[tuple[Callable[[Any, Any], bool], str]]:
    """Split `>=1,<2` into its comparisons and bounds."""
    pairs = []
    for clause in specifier.split(","):
        found = re.fullmatch(r"\s*(==|!=|<=|>=|<|>)?\s*(.*?)\s*", clause, re.DOTALL)
        assert found
        pairs.append((_COMPARISONS[found[1] or "=="], found[2]))
    return pairs


@lru_cache(maxsize=4096)
def parse_version(text: str) -> Version | None:
    """Parse `1.2` or `==1.2`. Return None if `text` is not a single version."""
    try:
        return Version(text.removeprefix("==").removesuffix(".*").strip())
    except InvalidVersion:
        return None


@lru_cache(maxsize=4096)
def to_specifier(text: str) -> SpecifierSet:
    if text == "any":
        return SpecifierSet()
    try:
        if is_specifier(text):
            return SpecifierSet(text)
        if _RELEASE.fullmatch(text):
            return SpecifierSet(f"=={text}.*")
        return SpecifierSet(f"=={text}")
    except InvalidSpecifier:
        raise ValueError(
            f"'{text}' is neither a version (2.1), a specifier (\">=2.1,<3\") nor 'any'."
        ) from None


def satisfies(actual: str, wanted: str) -> bool:
    """Check a version against a prefix or a specifier. Any other text must be equal."""
    if actual == wanted:
        return True
    version = parse_version(actual)
    try:
        return version is not None and to_specifier(wanted).contains(version, prereleases=True)
    except ValueError:
        return False


def major_minor(text: str) -> str:
    return ".".join(text.split(".")[:2])


def split_python(text: str) -> tuple[str, bool]:
    """Split a Python such as `3.13t` into its version, and whether it is free-threaded."""
    return (text[:-1], True) if re.search(r"\dt$", text) else (text, False)


def python_satisfies(actual: str, wanted: str) -> bool:
    """`3.13` and `3.13t` each name one build. A specifier such as `>=3.12` takes both."""
    (number, is_free_threaded), (asked, must_be) = split_python(actual), split_python(wanted)
    either_build = is_specifier(wanted) and not must_be
    return satisfies(number, asked) and (either_build or is_free_threaded == must_be)


def name_of(requirement: str | Requirement) -> str:
    """Return the normalised name of the package that a requirement asks for."""
    parsed = Requirement(requirement) if isinstance(requirement, str) else requirement
    return canonicalize_name(parsed.name)
