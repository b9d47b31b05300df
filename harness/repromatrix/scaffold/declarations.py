"""Reading script headers, INI and requirements as projects write them."""

import configparser
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from repromatrix.errors import UsageError
from repromatrix.files import read_text
from repromatrix.toml import parse_toml

_SCRIPT_HEADER = re.compile(r"(?m)^# /// script[ \t]*\n((?:#(?: .*)?\n)*?)# ///[ \t]*$")


def read_script_header(script: Path) -> dict[str, Any] | None:
    """Return a script's inline metadata (PEP 723), if it has any."""
    # Python has accepted the file's encoding, which need not be UTF-8.
    text = script.read_text("utf-8-sig", errors="replace")
    if found := _SCRIPT_HEADER.search(text):
        lines_before = "\n" * text.count("\n", 0, found.start(1))  # so that errors name the line
        return parse_toml(lines_before + re.sub(r"(?m)^# ?", "", found[1]), script)
    if re.search(r"(?m)^# /// script\s*$", text):
        raise UsageError(f"{script}: its '# /// script' header never ends. End it with '# ///'.")
    return None


def read_ini(path: Path) -> dict[str, dict[str, str]]:
    return parse_ini(read_text(path), path) if path.is_file() else {}


def parse_ini(text: str, path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_string(text, str(path))
    except configparser.Error as error:
        raise UsageError(f"{path}: {' '.join(error.message.split())}. Correct it.") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def lines_of(value: Any) -> list[str]:
    """Return the entries of a list, or the lines of a text, without comments and blanks."""
    entries = value if isinstance(value, list) else str(value or "").splitlines()
    texts = (re.sub(r"(^|\s)#.*", "", entry).strip() for entry in entries if isinstance(entry, str))
    return list(filter(None, texts))


def parse_requirement(text: str) -> Requirement | None:
    try:
        return Requirement(text)
    except InvalidRequirement:
        return None


def requirements_in(lines: Iterable[str], path: Path) -> list[Requirement]:
    requirements = []
    for line in lines:
        if not (requirement := parse_requirement(line)):
            raise UsageError(f"{path}: '{line}' is not a requirement. Write it as numpy>=1.26.")
        requirements.append(requirement)
    return requirements


def python_range(text: Any, path: Path) -> SpecifierSet:
    try:
        # Old projects write >=3.6.*, which installers read as >=3.6.
        return SpecifierSet(re.sub(r"([<>]=? *[\d.]+)\.\*", r"\1", str(text or "")))
    except InvalidSpecifier:
        raise UsageError(
            f"{path}: '{text}' is not a range of Python versions. Write it as >=3.10."
        ) from None


def name_of(requirement: Requirement) -> str:
    return canonicalize_name(requirement.name)
