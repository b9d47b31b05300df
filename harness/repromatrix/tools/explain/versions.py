"""The versions that a report gives: in pip's and conda's lists, in tools' output, and in prose."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from packaging.utils import canonicalize_name

from repromatrix.disk.files import load_data
from repromatrix.model import FrozenModel
from repromatrix.packages.frameworks import framework_of, frameworks
from repromatrix.packages.modules import package_of


class Library(FrozenModel):
    """A well-known library. `data/libraries.yaml` explains each field."""

    called: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    uses: tuple[str, ...] = ()
    unless: tuple[str, ...] = ()


@cache
def libraries() -> dict[str, Library]:
    return {name: Library(**row) for name, row in load_data("libraries.yaml")["libraries"].items()}


def _spellings() -> dict[str, str]:
    spellings: dict[str, str] = {}
    for name, library in libraries().items():
        spellings |= dict.fromkeys((name, *library.called), name)
    return spellings


_BY_LETTERS = {spelling.replace("-", ""): name for spelling, name in _spellings().items()}
# Any library's name, however its words are joined.
_NAMES = "|".join(sorted(_spellings(), key=len, reverse=True)).replace("-", "[-_ ]?")
# The packages whose modules have other names, such as pyyaml.
_OTHER_NAMES = " ".join(load_data("packages.yaml")["other_name"].values()).split()

# The rows of package lists.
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
_NOT_A_PACKAGE = re.compile(
    r"cuda|cudnn|nccl|nvcc|rocm|gcc|g|clang|glibc|os|ubuntu|debian|centos|windows|macos|linux|kernel"
    r"|docker|bazel|conda|(?:nvidia-|gpu-)?drivers?|nvidia-smi|gpu|(?:.*-)?ver(?:sion)?(?:-.*)?|platform|release|[rg]tx"
)
_MOST_TYPED_BY_HAND = 12  # rows
_SHOWN = re.compile(rf"Name: {_NAME}\nVersion: {_VERSION}")

# Versions in prose.
_NUMBER = r"\d+\.\d+(?:\.\d+)*"
_STATED_VERSION = rf"{_NUMBER}(?:[.-]?(?:a|b|rc|dev|post)\d*(?![a-z]))*(?:\+\w+(?:\.\w+)*)?"
_LIBRARY = rf"(?:{_NAMES}|c?python3?(?![.\d])|python|py(?=3\.))"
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
_ANY_NAME = re.compile(f"{_NAMES.replace('[-_ ]?', '')}|python|py3")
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
    *[(framework.name, framework.banner) for framework in frameworks() if framework.banner],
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


def library_called(text: str) -> str | None:
    """Return `huggingface-hub` for `HF Hub`, and None for a name that is not in the table."""
    return _BY_LETTERS.get(re.sub("[-_ ]", "", text.lower()))


def _is_package(name: str) -> bool:
    """Whether a table knows this name, in lower case, as that of a package."""
    return name in libraries() or package_of(name.replace("-", "_")) == name or name in _OTHER_NAMES


def needed_by_words(code: str) -> list[str]:
    """List the packages that this code's options call for, such as `device_map` for accelerate."""
    words: dict[str, str] = load_data("libraries.yaml")["needed_by_words"]
    return [name for name, pattern in words.items() if re.search(pattern, code)]


@dataclass
class ListedPackage:
    """One row of a pasted pip or conda list."""

    name: str
    version: str
    conda_build: str  # empty in pip's rows
    line: str


def listed_packages(lines: Sequence[str]) -> list[ListedPackage]:
    """Return every row. pip's rows come before conda's, whose versions they replace."""
    rows = [*_one_line_entries(lines), *_table_rows(lines), *_colon_rows(lines)]
    rows.sort(key=lambda row: bool(row.conda_build))
    rows += map(_listed, _SHOWN.finditer("\n".join(lines)))
    packages = []
    for row in rows:
        if not _NOT_A_PACKAGE.fullmatch(row.name) or row.line.startswith("docker=="):
            packages.append(row)
    if len(packages) <= _MOST_TYPED_BY_HAND:  # in pip's own list, `tf` is not TensorFlow
        for row in packages:
            row.name = library_called(row.name) or row.name
    return packages


def _one_line_entries(lines: Sequence[str]) -> Iterator[ListedPackage]:
    for line in lines:
        if found := _match_any(line, _FREEZE, _WHEEL, _WHEEL_FILE, _EXPORT, _SATISFIED, _CHECKED):
            yield _listed(found)
        elif line.startswith("Successfully installed "):
            for word in line.split()[2:]:
                if found := re.fullmatch(f"{_NAME}-{_VERSION}", word):
                    yield _listed(found)


def _table_rows(lines: Sequence[str]) -> Iterator[ListedPackage]:
    """`loss 0.25` looks like a row too, so the whole block must look like a package list."""
    rows: list[ListedPackage] = []
    is_list = False
    for line in [*lines, ""]:
        if found := _match_any(line, _HEADER, _PIP_ROW, _CONDA_ROW):
            is_list = is_list or line.startswith(("Package", "# Name", "["))
            if found.re is not _HEADER:
                rows.append(_listed(found))
            continue
        with_three_parts = sum(row.version.count(".") == 2 for row in rows)
        if is_list or with_three_parts >= max(4, len(rows) / 2):
            yield from rows
        elif any(map(_is_well_known, rows)):
            yield from [row for row in rows if "." in row.version]
        rows, is_list = [], False


def _colon_rows(lines: Sequence[str]) -> Iterator[ListedPackage]:
    """Read `name: version` rows, in a block that has several well-known libraries."""
    for _, block in itertools.groupby(lines, key=lambda line: ":" in line):
        rows = [_listed(found) for found in map(_COLON_ROW.fullmatch, block) if found]
        if sum(map(_is_well_known, rows)) >= 3:
            for row in rows:
                if row.version.count(".") > 1 or _is_package(row.name):
                    yield row


def _match_any(line: str, *patterns: re.Pattern[str]) -> re.Match[str] | None:
    for pattern in patterns:
        if found := pattern.fullmatch(line):
            return found
    return None


def _is_well_known(row: ListedPackage) -> bool:
    return "." in row.version and (row.name in libraries() or bool(framework_of(row.name)))


def _listed(found: re.Match[str]) -> ListedPackage:
    name = canonicalize_name(found["name"])
    build = found.groupdict().get("build", "")
    return ListedPackage(
        "torch" if name == "pytorch" else name,
        found["version"].replace("%2B", "+").rstrip("."),
        "" if build in ("pypi_0", "<pip>") else build,
        found.string,
    )


def stated_versions(text: str, form_entries: Sequence[str]) -> dict[str, str]:
    """Read what tools printed, and the entries of forms. The first of each name counts."""
    stated = []
    for name, pattern in _BANNERS:
        if found := re.search(pattern, text, re.MULTILINE):
            stated.append((name, found[1]))
    for entry in form_entries:
        stated += _mentions(entry)
    for name, version in _FOUND.findall(text) + _IN_CONFLICT.findall(text):
        stated.append((canonicalize_name(name), version))
    versions: dict[str, str] = {}
    for name, version in stated:
        versions[name] = more_exact(versions.get(name, version), version)
    return versions


def mentioned_versions(text: str, sentences: Sequence[str]) -> dict[str, str]:
    """Read sentences and images' tags. A name with two different versions is left out."""
    mentions = defaultdict(list)
    for sentence in sentences:
        for name, version in _mentions(sentence):
            mentions[name].append(version)
    commands = re.findall(r"(?m)^(?:FROM |.*\bdocker run |\W*image: ).*|^\S+ ?\\?$", text)
    for name, pattern in _IMAGES.items():
        for version in re.findall(pattern, "\n".join([*commands, *sentences])):
            mentions[name].append(version)
    agreed = {}
    for name, versions in mentions.items():
        longest = max(versions, key=len)
        if all(more_exact(version, longest) == longest for version in versions):
            agreed[name] = longest
    return agreed


def more_exact(version: str, other: str | None) -> str:
    """Keep `version`, unless the other is a longer form of it, as 2.1.0+cu118 is of 2.1."""
    return other if other and re.match(rf"{re.escape(version)}\D", other) else version


def _mentions(text: str) -> Iterator[tuple[str, str]]:
    yield from _well_known_mentions(text)
    for found in _OTHER_MENTION.finditer(text):
        name = canonicalize_name(found["name"])
        is_covered = library_called(name) or _NOT_A_PACKAGE.fullmatch(name) or name == "python"
        if (found["pin"] or _is_package(name)) and not is_covered:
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
