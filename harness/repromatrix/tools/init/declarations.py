"""Reading script headers, INI and requirements as projects write them."""

import configparser
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from repromatrix.disk.files import parse_toml, read_text, table, tables
from repromatrix.environments.project_sources import cuda_of_index, url_of
from repromatrix.errors import UsageError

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


# Translating Poetry's dependency tables into standard requirements.


def requirement_lines(dependencies: dict[str, Any]) -> Iterator[str]:
    for name, value in dependencies.items():
        for entry in value if isinstance(value, list) else [value]:
            entry = entry if isinstance(entry, dict) else {"version": entry}
            if name != "python" and not entry.get("optional"):
                yield _line(name, entry)


def _line(name: str, entry: dict[str, Any]) -> str:
    line = name + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if url := url_of(entry):
        line += f" @ {url}"
    else:
        line += specifier(str(entry.get("version", "*")))
    clauses = re.findall(r"([<>=!~]+)([^,]+)", specifier(str(entry.get("python", "*"))))
    markers = [f"python_version {operator} '{version}'" for operator, version in clauses]
    markers += [f"sys_platform == '{entry['platform']}'"] if "platform" in entry else []
    markers += [f"({entry['markers']})"] if "markers" in entry else []
    return f"{line} ; {' and '.join(markers)}" if markers else line


def url_of_dependency(tool: dict[str, Any], name: str) -> str | None:
    """Find the URL of a package that an extra, or `[project]`, lists by its name alone."""
    for key, entry in table(tool, "dependencies").items():
        if canonicalize_name(key) == name and isinstance(entry, dict):
            return url_of(entry)
    return None


def indexes(tool: dict[str, Any], names: Collection[str]) -> tuple[str | None, list[str]]:
    """Return the index that replaces the usual one, and others that these packages may be on."""
    lists = [table(tool, "dependencies"), table(tool, "dev-dependencies")]
    lists += [table(group, "dependencies") for group in table(tool, "group").values()]
    pinned = set()
    for dependencies in lists:
        for name, entries in dependencies.items():
            if canonicalize_name(name) in names:
                pinned |= {entry.get("source") for entry in tables(entries)}
    primary, others = [], []
    for source in tables(tool.get("source")):
        url = source.get("url")  # the usual index has none
        priority = source.get("priority", "secondary" if source.get("secondary") else "primary")
        if priority in ("primary", "default"):
            primary.append(url)
        elif priority != "explicit" or source.get("name") in pinned:
            others.append(url)
    if len(primary) == 1 and primary[0] and not cuda_of_index(primary[0]):
        return primary[0], list(filter(None, others))
    return None, list(filter(None, [*primary, *others]))


def specifier(constraint: str) -> str:
    """Standard specifiers have no "or", so of `~2.7 || ^3.6` the last alternative is taken."""
    clauses = re.findall(r"([<>=!~^]*) *(\d[\w.*+!]*)", constraint.rpartition("|")[2])
    return ",".join(_clause(operator, version) for operator, version in clauses)


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = [int(number) for number in re.findall(r"(?:^|\.)(\d+)", version)]
    if operator == "~":
        fixed = min(1, len(numbers) - 1)
    else:
        fixed = next((index for index, number in enumerate(numbers) if number), len(numbers) - 1)
    below = ".".join(map(str, [*numbers[:fixed], numbers[fixed] + 1]))
    return f">={version.removesuffix('.*')},<{below}"
