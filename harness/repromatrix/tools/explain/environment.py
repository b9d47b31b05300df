"""Reading the reporter's environment from a bug report. What it does not state stays None."""

import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence

from pydantic import Field

from repromatrix.hardware import gpus
from repromatrix.model import FrozenModel
from repromatrix.packages.frameworks import cuda_in_name, framework_of, frameworks, plain_name
from repromatrix.tools.explain.statements import Statement, failing_setup_first, statements
from repromatrix.tools.explain.versions import (
    ListedPackage,
    fuller,
    library_called,
    listed_packages,
    mentioned_versions,
    stated_versions,
)

# Finding the GPU, the driver and the installed CUDA versions in a bug report.


def _compile_all(*patterns: str) -> list[re.Pattern[str]]:
    return [re.compile(pattern, re.MULTILINE) for pattern in patterns]


# A GPU's name as its driver gives it.
_BRANDED = r"(?:NVIDIA|Tesla|GeForce|Quadro|GRID|TITAN|[RG]TX|[AHV]100)[\w -]*"
_PRINTED_GPU = _compile_all(
    # collect_env and nvidia-smi -L
    r"(?:^|configuration *: *)GPU \d+: (?!\d|Could)([A-Z][\w -]*?)(?: \(UUID.*| MIG .*)?$",
    r"GPU models and configuration *: *((?!Could|No )[A-Z][\w -]*?)(?: \(.*)?$",
    # nvidia-smi's table
    r"^\| +\d+ +(\w[\w .()/-]*?) +(?:On|Off|WDDM|TCC|MCDM) *\| *[\dA-Fa-f]+:",
    # nvidia-smi -q; the `env` commands; CuPy, TensorFlow, JAX, MMEngine, Detectron2, Lightning
    r"(?:Product Name|GPU type|Device \d+ Name|\bname|^GPU [\d,]+|[Aa]ccelerator(?:\(s\))?"
    rf"|CUDA device\(s\)|device info|- GPU)\s*[:= ]\s*(?:- )?'?({_BRANDED}?)"
    r"(?:-\d,| *$|[,']| major| computeCap| \(arch)",
    rf"CUDA:\d \(({_BRANDED}),",  # Ultralytics
    rf"Device: cuda:\d ({_BRANDED}?) :",  # ComfyUI
    rf"Device \d+: ({_BRANDED}), compute capability",  # llama.cpp
    rf"({_BRANDED}?)\. (?:Num GPUs|Max memory)",  # Unsloth
    rf"({_BRANDED}) with CUDA capability sm_|Found GPU ?\d ({_BRANDED}) which",  # torch's warnings
)
# A GPU's name as people type it.
_TYPED_GPU = re.compile(
    r"""(?<![\w./-])(?:\d+\ ?[x*]\ ?)?(?P<name>
        (?P<brand>(?:(?:NVIDIA|Tesla|GeForce|Quadro|Jetson)[ -]?)*)
        (?: [RG]TX[ -]?(?:PRO\ ?)?A?\d{3,4}[DM]? | (?P<number>(?:[1-5]0[5-9]|16[56])0D?)
          | TITAN[ -]?(?:RTX|Xp?|V) | (?:AGX\ )?(?:Orin|Xavier)(?:\ N(?:ano|X))?
          | (?:G[HB]|MX|[ABCHKLMPTV])\d{1,4}[GSM]? )
        (?P<edition>(?:[ -]?(?:Ti|Super|Ada|Laptop(?:\ GPU)?|Mobile))*)
        (?:-(?:SXM\d?|PCIE|NVL|\d\dGB?))*
    )(?:s|[x*]\d+)?(?![\w/]|[.-]\d)""",
    re.IGNORECASE | re.VERBOSE | re.ASCII,
)
_ABOUT_A_GPU = re.compile(r"(?i)gpu|graphics?\b|\bcard|device|hardware|accelerator|vram|显卡")
_BEFORE_A_NUMBER = re.compile(r"(?i)(?:\b(?:an?|my|on|the|two|dual|single|with|using)|\d ?[x*]) ?$")
_AWS_INSTANCE = re.compile(r"\b(?:ml\.)?[gp]\d[\w-]*\.\d*x?large\b")

_DRIVER_VERSION = r"([3-9]\d\d\.\d{1,3}(?:\.\d{1,2})?)(?!\.?\d)"
_PRINTED_DRIVER = _compile_all(
    rf"(?i)^\W*(?:nvidia.smi [\d.]+ +|nvidia )?driver[ _]version *: *{_DRIVER_VERSION}",
    rf"(?:Kernel Module(?: for \w+)?|kernel reported version is:) +{_DRIVER_VERSION}",
)
_TYPED_DRIVER = re.compile(
    r"(?i)(?:\bdrivers?|nvidia-smi|驱动)(?:[ _]?(?:version|版本))?(?: is| to|[\s:=(-])*[vr]?"
    r"([3-9]\d\d(?:\.\d{1,3}){0,2})(?![.]?\d)"
    r"|\b(?:nvidia )?([3-9]\d\d(?:\.\d{1,3}){0,2}) (?:nvidia )?drivers?\b"
)
NVCC_CUDA = _compile_all(
    r"Cuda compilation tools, release (\d+\.\d+)",
    r"^CUDA runtime version *: *(\d+\.\d+)",  # collect_env asks nvcc for this
    r"(?i)^\W*nvcc(?: version| -V| --version)?[ :]+V?(\d+\.\d+)",
)
DRIVER_CUDA = _compile_all(r"Driver Version *: *[\d.]+\s+CUDA Version *: *(\d+\.\d+)")
_ANY_CUDA = re.compile(
    r"(?i)(?<![\w/.+-])cuda(?: ?/ ?cudnn)?(?: toolkit)?(?: version)?(?: is|[\s:=-])*v?"
    r"((?:[89]|1\d)\.\d)(?!\d)"
)


def first_match(patterns: list[re.Pattern[str]], text: str) -> str | None:
    return next(_find_all(patterns, text), None)


def read_gpu(text: str, said: Sequence[Statement]) -> str | None:
    """Return the first GPU. nvidia-smi cuts long names short, so a whole name is preferred."""
    printed = min(_find_all(_PRINTED_GPU, text), key=lambda n: n.endswith("..."), default=None)
    if printed and not printed.endswith("..."):
        return printed
    typed = _typed_gpu(said)
    is_another_card = (
        typed and printed and gpus.capability_of(printed) not in (None, gpus.capability_of(typed))
    )
    return printed if is_another_card else typed or printed


def read_driver(text: str, said: Sequence[Statement]) -> str | None:
    typed = ["".join(groups) for part in said for groups in _TYPED_DRIVER.findall(part.text)]
    is_one_branch = len({version.partition(".")[0] for version in typed}) == 1
    return first_match(_PRINTED_DRIVER, text) or (max(typed, key=len) if is_one_branch else None)


def read_mentioned_cuda(said: Sequence[Statement]) -> str | None:
    own = (part.text for part in said if "Driver Version" not in part.text)
    versions = {version for text in own for version in _ANY_CUDA.findall(text)}
    return versions.pop() if len(versions) == 1 else None


def _find_all(patterns: list[re.Pattern[str]], text: str) -> Iterator[str]:
    found = (pattern.search(text) for pattern in patterns)
    return (next(filter(None, match.groups())).strip() for match in found if match)


def _typed_gpu(said: Sequence[Statement]) -> str | None:
    """Return the card in a form's entry for it, or else the only one that the report names."""
    for part in said:
        label, _, value = part.text.partition(":")
        is_for_the_gpu = part.is_entry and value and _ABOUT_A_GPU.search(label)
        if is_for_the_gpu and (cards := list(_cards_in(part.text))):
            return cards[0]
    names = [name for part in said for name in _cards_in(part.text)]
    if len({gpus.model_of(name) for name in names}) == 1:
        return max(names, key=len)
    instances = {gpus.aws_gpu(found) for part in said for found in _AWS_INSTANCE.findall(part.text)}
    return instances.pop() if len(instances) == 1 and not names else None


def _cards_in(text: str) -> Iterator[str]:
    for found in _TYPED_GPU.finditer(text):
        name = found["name"]
        is_marked = found["brand"] or found["edition"] or _ABOUT_A_GPU.search(text)
        if found["number"]:  # 2080 may be any number
            counts_things = re.match(r" \w{3,}s\b", text[found.end() :])
            before = text[: found.start("name")]
            is_card = is_marked or (_BEFORE_A_NUMBER.search(before) and not counts_things)
        else:  # and L2 or p4 any variable
            is_card = is_marked or len(name) > 2 or name in ("T4", "L4")
        spaced = re.sub(r"(?i)(?<=nvidia|eforce)(?=\w)", " ", name)
        if re.search(r"(?i)tesla|quadro|[rg]tx", name) or (is_card and gpus.capability_of(spaced)):
            yield spaced


# Taking the markup out of a report, so that a form's or a table's entry reads `name: value`.


_COMMENT = re.compile(r"<!--(?:(?!<!--).){0,2000}?-->", re.DOTALL)
_DECORATION = re.compile(
    r"```\w*$|`|\*\*|\\(?=[_*])|[✅❌🤗]"
    r"|</?(?:details|summary|code|pre|b|strong|p|br|li|ul) ?/?>"
)
_LOG_PREFIX = re.compile(r"^(?:- )?(?:[\w.]+ - )?INFO - |^\[INFO[^]]*\]:? |^INFO:[\w.]+:")
_LINK = re.compile(r"\[([^][]{1,80})\]\(http[^()\s]*\)")
_EXAMPLE = re.compile(r"[(\[](?:e\.?g\b|for example|ex\b)[^()\[\]]*[)\]]", re.IGNORECASE)
_LEADER = re.compile(r" \.{4,} ")  # ds_report joins a name to its value with dots
_RULE = re.compile(r"[|: -]{3,}")
_SUBJECT = r"version|\bGPUs?\b|graphics? card|driver|python|torch|tensorflow|cuda"
_QUESTION = re.compile(rf"(?=.*(?:{_SUBJECT}))(?:#+ |[-*] )?([^\d:=]{{3,90}}?) *[:?]?", re.I)
_ANSWER = re.compile(r"(?:[-*] )?(['\"]?v?\d.{0,150})|((?:NVIDIA|Tesla|GeForce|[RG]TX)\b.*)", re.I)
_PRINTED = re.compile(r"(?:>>>|In \[\d+\]:|\$ python3? -c .*;) *(?:print\()?([\w.]+)\)?['\"]?")
_OUTPUT = re.compile(r"(?:Out\[\d+\]: *)?'?(\d[\w.+-]*)'?")


def plain_lines(lines: Sequence[str]) -> list[str]:
    text = _COMMENT.sub("", unicodedata.normalize("NFKC", "\n".join(lines)))
    plain = (_plain(line) for line in text.split("\n"))
    kept = _without_removed([line for line in plain if line])
    return list(_answers_joined(list(_tables_as_fields(kept))))


def _without_removed(lines: list[str]) -> list[str]:
    """Drop `- torch==2.1` where `+ torch==2.2` follows, as in uv's output or a diff."""
    added = {line[1:].partition("==")[0] for line in lines if line.startswith("+")}
    return [line for line in lines if line[0] != "-" or line[1:].partition("==")[0] not in added]


def _plain(line: str) -> str:
    line = _DECORATION.sub("", _LINK.sub(r"\1", _LOG_PREFIX.sub("", line.strip())))
    return _LEADER.sub(": ", _EXAMPLE.sub("", line)).strip()


def _tables_as_fields(lines: list[str]) -> Iterator[str]:
    for has_bars, run in itertools.groupby(lines, key=lambda line: "|" in line):
        block = list(run)
        if not has_bars or len(block) < 3 or not _RULE.fullmatch(block[1]):
            yield from block
            continue
        header, _, *rows = ([cell.strip() for cell in row.strip("|").split("|")] for row in block)
        if any(library_called(cell) or cell.lower() == "python" for cell in header):
            # With several rows, it compares setups, and none is the reporter's own.
            only = rows[0] if len(rows) == 1 else []
            yield from (f"{name}: {value}" for name, value in zip(header, only, strict=False))
        else:
            yield from (f"{row[0]}: {row[1]}" for row in rows if _has_one_value(row))


def _has_one_value(row: list[str]) -> bool:
    versions = {cell for cell in row[1:] if re.match(r"v?\d+\.\d", cell)}
    return len(row) > 1 and len(versions) < 2


def _answers_joined(lines: list[str]) -> Iterator[str]:
    """Join a question to the answer below it, as an issue form or a Python prompt has them."""
    answered = False
    for line, below in itertools.pairwise([*lines, ""]):
        if answered:
            answered = False
        elif field := _field(line, below):
            answered = True
            yield field
        else:
            yield line


def _field(line: str, below: str) -> str | None:
    if (asked := _PRINTED.fullmatch(line)) and (output := _OUTPUT.fullmatch(below)):
        return f"{asked[1]}: {output[1]}"
    if library_called(line.strip("#-* :")) and _OUTPUT.fullmatch(below):
        return f"{line.rstrip(':')}: {below}"
    if (answer := _ANSWER.fullmatch(below)) and (question := _QUESTION.fullmatch(line)):
        subject = re.sub(r" (?:are|do) you .*", "", question[1])
        return f"{subject}: {answer[1] or answer[2]}"
    return None


# Words that locate an environment dump in the middle of a long log.
LANDMARKS = (
    *("pytorch version", "python info", "python version", "nvidia-smi", "driver version"),
    *("cuda compilation tools", "`transformers` version", "# name ", "numpy==", "\nnumpy "),
)
# Other tools' words for the CUDA of torch's build; collect_env's are in frameworks.yaml.
_TORCH_CUDA = re.compile(
    r"torch\.version\.cuda\W+(\d+\.\d)|torch cuda version: (\d+\.\d)"  # ds_report
    r"|^- CUDA Runtime (\d+\.\d)"  # torch.__config__.show()
    r"|- available: +True\n- version: +(\d+\.\d)"  # Lightning
    r"|Torch: \S+ CUDA: \S+ CUDA Toolkit: (\d+\.\d)"  # Unsloth
    r"|torch(?: version)?[: ]+\d\S+ \((?:with )?CUDA (\d+\.\d)\)"
    r"|\bpytorch/pytorch:[\d.]+-cuda(\d+\.\d)",
    re.MULTILINE | re.IGNORECASE,
)


class ReportedBuild(FrozenModel):
    """Describes one build of a framework that a report says is installed."""

    distribution: str
    version: str  # without its local label
    local: str | None = None
    cuda: str | None = None  # "none" for a CPU build, and None if the report does not say


class ReportedEnvironment(FrozenModel):
    """Holds the software and the hardware that a report names."""

    python: str | None = None
    packages: dict[str, str] = {}
    cuda: str | None = None  # what the framework was built for
    driver: str | None = None
    gpu: str | None = None
    nvcc_cuda: str | None = None  # the toolkit that happens to be installed
    driver_cuda: str | None = None  # the newest that the driver supports, as nvidia-smi prints it
    builds: tuple[ReportedBuild, ...] = ()  # those named outside a package list come first
    # A bare "CUDA 12.1", which may be the build's, the toolkit's or the driver's.
    mentioned_cuda: str | None = Field(None, exclude=True)


def read_environment(lines: Sequence[str]) -> ReportedEnvironment:
    plain = failing_setup_first(plain_lines(lines))
    text, listed = "\n".join(plain), listed_packages(plain)
    rows = {package.line for package in listed}
    all_said = list(statements([line for line in plain if line not in rows]))
    said = [part for part in all_said if not part.is_wish]
    stated = stated_versions(text, said)
    packages = _merged(listed, stated, mentioned_versions(text, said))
    preferred = {framework.name for framework in frameworks() if framework.preferred}
    builds = sorted(
        (_build(name, packages[name], listed, text) for name in packages if framework_of(name)),
        key=lambda build: (
            plain_name(build.distribution) not in stated,
            plain_name(build.distribution) not in preferred,
            build.distribution,
        ),
    )
    return ReportedEnvironment(
        python=packages.get("python"),
        packages={name: packages[name] for name in sorted(packages) if name != "python"},
        cuda=_agreed([b for b in builds if plain_name(b.distribution) in stated])
        or _agreed(builds),
        gpu=read_gpu(text, said) or read_gpu("", all_said),
        builds=tuple(builds),
        driver=read_driver(text, said) or read_driver("", all_said),
        nvcc_cuda=first_match(NVCC_CUDA, text),
        driver_cuda=first_match(DRIVER_CUDA, text),
        mentioned_cuda=read_mentioned_cuda(said),
    )


def _merged(
    listed: list[ListedPackage], stated: dict[str, str], mentioned: dict[str, str]
) -> dict[str, str]:
    """Trust what the program printed over a list, and a list over a sentence."""
    packages = {package.name: package.version for package in reversed(listed)}
    for name, version in (mentioned | stated).items():
        if name in packages:
            surer = stated.get(name, packages[name])
            packages[name] = fuller(fuller(surer, packages[name]), mentioned.get(name))
        # A module's version does not say which distribution it came from; a list does.
        elif not any(_provides(other, name) for other in packages):
            packages[name] = fuller(version, mentioned.get(name))
    return packages


def _provides(distribution: str, module: str) -> bool:
    return plain_name(distribution) == module or distribution in (f"{module}-gpu", f"{module}-cpu")


def _build(name: str, version: str, listed: list[ListedPackage], text: str) -> ReportedBuild:
    public, _, local = version.partition("+")
    rows = (row for row in listed if (row.name, row.version) == (name, public))
    conda_build = next((row.conda_build for row in rows if row.conda_build), "")
    cuda = cuda_in_name(name) or _cuda_in_label(local) or _cuda_in_label(conda_build)
    if name == "torch" and not cuda and (printed := _TORCH_CUDA.search(text)):
        cuda = "".join(printed.groups(""))
    framework = framework_of(name)
    if framework and framework.built_for and (found := re.search(framework.built_for, text)):
        cuda = ".".join(found.groups()).lower()
    return ReportedBuild(distribution=name, version=public, local=local or None, cuda=cuda)


def _cuda_in_label(label: str) -> str | None:
    """Read the CUDA version from `cu118`, or from a conda build like `py3.8_cuda11.1_0`."""
    if found := re.search(r"cuda(\d+\.\d+)", label):
        return found[1]
    if found := re.search(r"(?<![a-z])cu(?:da)?(\d\d?)(\d)(?!\d)", label):
        return f"{found[1]}.{found[2]}"
    return "none" if "cpu" in label else None


def _agreed(builds: list[ReportedBuild]) -> str | None:
    versions = {build.cuda for build in builds} - {None, "none"}
    return versions.pop() if len(versions) == 1 else None
