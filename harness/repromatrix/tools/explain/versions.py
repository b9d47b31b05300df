"""The versions of Python and of libraries that a report states outside a package list."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from packaging.utils import canonicalize_name

from repromatrix.disk.files import load_data
from repromatrix.model import FrozenModel
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.packages.modules import package_of
from repromatrix.tools.explain.statements import Statement

# The rows of `data/libraries.yaml`, which explains each field.


class Library(FrozenModel):
    """Holds a well-known library's other names, and what it loads at run time."""

    called: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()


@cache
def libraries() -> dict[str, Library]:
    return {name: Library(**row) for name, row in load_data("libraries.yaml")["libraries"].items()}


@cache
def _spellings() -> dict[str, str]:
    return {said: name for name, row in libraries().items() for said in (name, *row.called)}


def name_pattern() -> str:
    """Return a pattern for any library's name, however its words are joined."""
    longest_first = sorted(_spellings(), key=len, reverse=True)
    return "|".join(spelling.replace("-", "[-_ ]?") for spelling in longest_first)


@cache
def _by_letters() -> dict[str, str]:
    return {said.replace("-", ""): name for said, name in _spellings().items()}


def library_called(text: str) -> str | None:
    """Return `huggingface-hub` for `HF Hub`, and None for a name that is not in the table."""
    return _by_letters().get(re.sub("[-_ ]", "", text.lower()))


def is_package(name: str) -> bool:
    """Whether a table knows this name, in lower case, as that of a package."""
    return name in libraries() or package_of(name.replace("-", "_")) == name or name in _renamed()


@cache
def _renamed() -> set[str]:
    """Return the packages whose modules have other names, such as pyyaml."""
    return set(" ".join(load_data("packages.yaml")["other_name"].values()).split())


def needed_by_words(code: str) -> list[str]:
    """List the packages that this code's options call for, such as `device_map` for accelerate."""
    words: dict[str, str] = load_data("libraries.yaml")["needed_by_words"]
    return [name for name, pattern in words.items() if re.search(pattern, code)]


# The packages in pasted output of pip and conda.


WELL_KNOWN = frozenset(libraries())

_NAME = r"(?P<name>[A-Za-z_][\w.-]*)"
_VERSION = r"(?P<version>\d[\w.!+]*)"
_BUILD = r"(?P<build>[\w.+]*[\d_][\w.+]*|mkl|openblas|cuda|cpu|<pip>|<develop>)"
_FREEZE = re.compile(
    rf"(?:\[pip3?\] +|[-+*] +)?{_NAME}===?(?=\d+\.|\d{{3}}){_VERSION}(?:(?: +#| *;).*)?"
)
_WHEEL = re.compile(rf"(?:\[pip3?\] +)?{_NAME} @ \S*/\w+-(?P<version>\d[\w.+%]*)-\S+\.whl\S*")
_WHEEL_FILE = re.compile(rf"(?P<name>[A-Za-z]\w*)-{_VERSION}-\S+\.whl")
_EXPORT = re.compile(rf"(?:- +)?{_NAME}=(?=\d+\.){_VERSION}={_BUILD}")
_SATISFIED = re.compile(rf"Requirement already satisfied: {_NAME}.* in .*\({_VERSION}\)")
_CHECKED = re.compile(rf"{_NAME} +{_VERSION}(?<!!)(?:[<>]|[!~=]=)\S.*")  # `yolo checks`
_CONDA_ROW = re.compile(rf"(?:\[conda\] +)?{_NAME}\s+{_VERSION}\s+{_BUILD}(?:\s+\S+)?")
_PIP_ROW = re.compile(
    rf"(?:\[(?:pip3?|conda)\] +)?{_NAME}\s+\(?{_VERSION}\)?(?:\s+(?:[/~]|[A-Z]:\\)\S*)?"
)
# SGLang, Lightning and `show_versions` print `name: version`.
_COLON_ROW = re.compile(rf"(?:- +)?{_NAME} *: +(?=\d+\.\d){_VERSION}")
_HEADER = re.compile(r"(?:Package\s+Version|# Name\s+Version|-+ -+)(?:\s.*)?")
# People write these among their packages, and they are none.
NOT_A_PACKAGE = re.compile(
    r"cuda|cudnn|nccl|nvcc|rocm|gcc|g|clang|glibc|os|ubuntu|debian|centos|windows|macos|linux|kernel"
    r"|docker|bazel|conda|(?:nvidia-|gpu-)?drivers?|nvidia-smi|gpu|(?:.*-)?ver(?:sion)?(?:-.*)?|platform|release|[rg]tx"
)
_TYPED_BY_HAND = 12
_SHOWN = re.compile(rf"Name: {_NAME}\nVersion: {_VERSION}")


@dataclass(frozen=True)
class ListedPackage:
    """Holds one row of a pasted pip or conda list."""

    name: str
    version: str
    conda_build: str | None
    line: str


def listed_packages(lines: Sequence[str]) -> list[ListedPackage]:
    """Return every row. pip's rows come before conda's, whose versions they replace."""
    rows = [*_one_line_entries(lines), *_rows(lines), *_colon_rows(lines)]
    rows.sort(key=lambda package: bool(package.conda_build))
    rows += [_listed(shown) for shown in _SHOWN.finditer("\n".join(lines))]
    packages = [
        row
        for row in rows
        if not NOT_A_PACKAGE.fullmatch(row.name) or row.line.startswith("docker==")
    ]
    if len(packages) > _TYPED_BY_HAND:  # in pip's own list, `tf` is not TensorFlow
        return packages
    return [replace(row, name=library_called(row.name) or row.name) for row in packages]


def _one_line_entries(lines: Sequence[str]) -> Iterator[ListedPackage]:
    for line in lines:
        forms = (_FREEZE, _WHEEL, _WHEEL_FILE, _EXPORT, _SATISFIED, _CHECKED)
        if found := next(filter(None, (form.fullmatch(line) for form in forms)), None):
            yield _listed(found)
        elif line.startswith("Successfully installed "):
            pins = (re.fullmatch(f"{_NAME}-{_VERSION}", word) for word in line.split()[2:])
            yield from map(_listed, filter(None, pins))


def _rows(lines: Sequence[str]) -> Iterator[ListedPackage]:
    """Read table rows. `loss 0.25` looks like one, so the block must look like a package list."""
    parsed = (
        _HEADER.fullmatch(line) or _PIP_ROW.fullmatch(line) or _CONDA_ROW.fullmatch(line)
        for line in lines
    )
    for _, run in itertools.groupby(parsed, key=bool):
        matches = list(filter(None, run))
        rows = [_listed(match) for match in matches if match.re is not _HEADER]
        marked = any(match[0].startswith(("Package", "# Name", "[")) for match in matches)
        if marked or _all_versions(rows):
            yield from rows
        elif any(map(_is_known, rows)):
            yield from (row for row in rows if "." in row.version)


def _colon_rows(lines: Sequence[str]) -> Iterator[ListedPackage]:
    """Read `name: version` rows, in a block that has several well-known libraries."""
    for _, run in itertools.groupby(lines, key=lambda line: ":" in line):
        rows = [_listed(found) for found in map(_COLON_ROW.fullmatch, run) if found]
        if sum(map(_is_known, rows)) >= 3:
            yield from (row for row in rows if row.version.count(".") > 1 or is_package(row.name))


def _is_known(row: ListedPackage) -> bool:
    return "." in row.version and (row.name in WELL_KNOWN or bool(framework_of(row.name)))


def _all_versions(rows: list[ListedPackage]) -> bool:
    return sum(row.version.count(".") == 2 for row in rows) >= max(4, len(rows) / 2)


def _listed(found: re.Match[str]) -> ListedPackage:
    name = canonicalize_name(found["name"])
    build = found.groupdict().get("build")
    return ListedPackage(
        "torch" if name == "pytorch" else name,
        found["version"].replace("%2B", "+").rstrip("."),
        None if build in ("pypi_0", "<pip>") else build,
        found.string,
    )


_NUMBER = r"\d+\.\d+(?:\.\d+)*"
_STATED_VERSION = rf"{_NUMBER}(?:[.-]?(?:a|b|rc|dev|post)\d*(?![a-z]))*(?:\+\w+(?:\.\w+)*)?"
_LIBRARY = rf"(?:{name_pattern()}|c?python3?(?![.\d])|python|py(?=3\.))"
# What may stand between a name and its version: `torch (GPU) version is v2.1`.
_BETWEEN = (
    r"(?:[ _.]*(?:package |library )?(?:versions?_*|ver\b\.?|版本)(?: or commit(?: id)?)?| info)?"
    r"(?: ?\([^()\d]*\))?"
    r"(?: is| was| of| to| at| nightl(?:y|ies)| stable|\s*[:=@(是为-]){0,5}\s*['\"]?v?"
)
_NOT_A_RANGE = r"(?![\w+]|\.[\w*]|[/\\]|-(?:cp|py)\d| ?(?:[GM]i?B|%|or\b|~|- ?\d+\.\d))"
_MENTION = re.compile(
    rf"(?<![\w./\\-])(?P<name>{_LIBRARY}){_BETWEEN}(?P<version>{_STATED_VERSION}){_NOT_A_RANGE}"
    r"(?:[ +(-]+(?P<build>cu\d{2,3}|cpu)\b(?<! cpu)(?<!\(cpu))?",
    re.IGNORECASE | re.ASCII,
)
# Any other name needs a version of three parts, and `==` unless it is known to be a package.
_OTHER_MENTION = re.compile(
    r"(?<![\w./\\-])(?P<name>[a-z][\w-]*[a-z\d])(?:(?P<pin> ?== ?|=)|(?: version)?(?::| =)? +v?)"
    rf"(?=\d+\.\d+\.\d)(?P<version>{_STATED_VERSION}){_NOT_A_RANGE}",
    re.IGNORECASE | re.ASCII,
)
_ANY_NAME = re.compile(f"{name_pattern().replace('[-_ ]?', '')}|python|py3")
_VERSION_FIRST = re.compile(rf"(?i)\b(?:version |v)({_STATED_VERSION}) of (?:the )?({_LIBRARY})\b")
_VERSION_OF = re.compile(rf"(?i)\bversion of ({_LIBRARY})\b")
# `jax/jaxlib version: 0.4.2/0.4.1`
_PAIR = re.compile(
    rf"(?i)\b({_LIBRARY})(?: ?/ ?| and )({_LIBRARY})(?: are|{_BETWEEN})[: ]*({_STATED_VERSION})"
    rf"(?:(?: ?[/,] ?| and )v?({_STATED_VERSION}))?"
)
# TensorFlow's form asks for `GIT_VERSION, VERSION`, and the first may be of an earlier tag.
_GIT_DESCRIPTION = re.compile(r"(?:v[\w.-]+-g[\da-f]{7,}|unknown)['\", ]+(?=\d+\.\d)")

# Tools' own wordings, which hold even in a warning or an error.
_BANNERS = [
    ("python", r"^-+Python Info-+\nVersion *: *(\d\.\d+\.\d+)"),
    ("python", r"^Python +3[\d.]+ \(you have (3[\d.]+)\)"),  # xFormers
    ("python", r"^platform \w+ -- Python (3[\d.]+)"),  # pytest
    ("python", r"^Python (3\.\d+\.\d+) [(|]"),
    ("python", r"^python version *: *(3\.\d+\.\d+) [(|]"),
    ("python", r"^sys\.version\W+(3\.\d+\.\d+)"),
    ("python", r"^Using (?:C?Python) (3\.\d+\.\d+) (?:environment|interpreter)"),  # uv
    ("torch", rf"^PyTorch \S+ with CUDA \w+ \(you have ({_STATED_VERSION})\)"),
    ("vllm", r"(?:LLM engine \(v|vLLM API server version )(\d[\w.+]+)"),
    ("deepspeed", r"DeepSpeed info: version=(\d[\w.+]+)"),
    ("ultralytics", rf"Ultralytics (?:YOLOv)?({_NUMBER}) .{{0,4}}Python-"),
    ("numpy", rf"cannot be run in\s+NumPy ({_NUMBER}) as it may crash"),
    *((framework.name, framework.banner) for framework in frameworks() if framework.banner),
]
# pip's and transformers' complaints about what is installed
_FOUND = re.compile(rf"\bbut (?:you have|found) (?!version)([\w-]+)(?: |==)({_STATED_VERSION})")
_IN_CONFLICT = re.compile(
    rf"(?<![\w-])([\w-]+) ({_STATED_VERSION}) requires \S[^()\n]{{0,120}}, but you"
)
_IMAGES = {
    "torch": rf"\bpytorch/pytorch:({_NUMBER})-",
    "tensorflow": rf"\btensorflow/tensorflow:({_NUMBER})",
    "vllm": rf"\bvllm/vllm-openai:v({_STATED_VERSION})",
    "sglang": rf"\blmsysorg/sglang:v({_STATED_VERSION})",
}


def stated_versions(text: str, said: Sequence[Statement]) -> dict[str, str]:
    """Read what tools printed, and the entries of forms. The first of each name counts."""
    versions: dict[str, str] = {}
    banners = ((name, re.search(pattern, text, re.MULTILINE)) for name, pattern in _BANNERS)
    printed = [(name, found[1]) for name, found in banners if found]
    entries = [pin for part in said if part.is_entry for pin in _mentions(part.text)]
    complaints = (*_FOUND.findall(text), *_IN_CONFLICT.findall(text))
    installed = [(canonicalize_name(name), version) for name, version in complaints]
    for name, version in (*printed, *entries, *installed):
        versions[name] = fuller(versions.get(name, version), version)
    return versions


def mentioned_versions(text: str, said: Sequence[Statement]) -> dict[str, str]:
    """Read sentences and images' tags. A name with two different versions is left out."""
    mentions: dict[str, list[str]] = defaultdict(list)
    for name, version in (pin for part in said for pin in _mentions(part.text)):
        mentions[name].append(version)
    for name, pattern in _IMAGES.items():
        for version in re.findall(pattern, "\n".join(_image_lines(text, said))):
            mentions[name].append(version)
    longest = {name: max(versions, key=len) for name, versions in mentions.items()}
    return {
        name: version
        for name, version in longest.items()
        if all(fuller(other, version) == version for other in mentions[name])
    }


def fuller(version: str, other: str | None) -> str:
    """Keep `version`, unless the other is a longer form of it, as 2.1.0+cu118 is of 2.1."""
    return other if other and re.match(rf"{re.escape(version)}\D", other) else version


def _image_lines(text: str, said: Sequence[Statement]) -> list[str]:
    commands = re.findall(r"(?m)^(?:FROM |.*\bdocker run |\W*image: ).*|^\S+ ?\\?$", text)
    return [*commands, *(part.text for part in said)]


def _mentions(text: str) -> Iterator[tuple[str, str]]:
    yield from _well_known_mentions(text)
    for found in _OTHER_MENTION.finditer(text):
        name = canonicalize_name(found["name"])
        is_covered = library_called(name) or NOT_A_PACKAGE.fullmatch(name) or name == "python"
        if (found["pin"] or is_package(name)) and not is_covered:
            yield name, found["version"]


def _well_known_mentions(text: str) -> Iterator[tuple[str, str]]:
    if not _ANY_NAME.search(re.sub("[-_ ]", "", text.lower())):
        return  # most lines of a log, for which the patterns below would be slow
    text = _GIT_DESCRIPTION.sub("", text)
    text = _VERSION_OF.sub(r"\1", _VERSION_FIRST.sub(r"\2 \1", text))
    text = _PAIR.sub(_unpaired, text)
    for found in _MENTION.finditer(text):
        if library_called(text[: found.start()].removesuffix(" ").rpartition(" ")[2]):
            continue  # "TensorFlow Keras" is neither of the two
        name, version = _library(found["name"]), found["version"].replace("-", ".")
        if found["build"] and name.startswith("torch") and "+" not in version:
            version += f"+{found['build'].lower()}"
        if name != "python":
            yield name, version
        elif python := re.match(r"(?:2\.7|3\.\d\d?)\b(?:\.\d+)?", version):
            yield name, python[0]


def _unpaired(found: re.Match[str]) -> str:
    first, second, version, other = found.groups()
    if other or _library(second) == "jaxlib":
        return f"{first} {version}, {second} {other or version}"
    return "" if "/" in found[0] else found[0]


def _library(name: str) -> str:
    return library_called(name) or "python"
