"""The facts that advice may quote. `data/causes.yaml` lists them."""

import re
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from packaging.utils import canonicalize_name

from repromatrix.causes.finder import Finding
from repromatrix.causes.tracebacks import packages_in
from repromatrix.disk.files import load_data
from repromatrix.hardware import drivers, gpus
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.packages.modules import package_of, providers_of
from repromatrix.util.versions import major_minor, parse_version, satisfies

# The facts about the packages and libraries that an error involves.


Facts = Iterator[tuple[str, str | None]]

MAX_NAMED = 4  # packages of one stack

_MODULE = re.compile(
    r"(?:No module named|cannot import name \S+ from|module(?= \W)) \W?(?!object)([A-Za-z_]\w*)"
)
_LIBRARY = re.compile(r"\b(lib[\w+.-]+?\.so)(\.\d+)?[.\d]*(?=: cannot open|\W* (?:is )?not found)")


def about_the_module(finding: Finding, error: str, versions: Mapping[str, str]) -> Facts:
    module = _module(finding)
    if module is None:
        return
    yield "module", module
    yield "package", package_of(module)
    if module in sys.stdlib_module_names:
        yield "standard", "yes"
        yield "provider", "Python"
    elif (
        package_of(module) or canonicalize_name(module) in versions or module in packages_in(error)
    ):
        yield "provider", _with_version(module, versions)


def about_the_stack(finding: Finding, error: str, versions: Mapping[str, str]) -> Facts:
    names = [name for name in packages_in(error) if name != _module(finding)]
    callers = [_with_version(name, versions) for name in names]
    yield from zip(("caller", "outer_caller"), callers, strict=False)
    yield "callers", ", ".join(callers[:MAX_NAMED])
    extensions = (_with_version(name, versions) for name in names if name != "torch")
    yield "extension", next(extensions, None)
    if finding.fatal and finding.fatal[0].is_in_a_package:
        yield "in_package", "yes"
        yield "on_import", "yes" if finding.fatal[0].is_on_import else None


def about_the_library(finding: Finding) -> Facts:
    found = _LIBRARY.search(finding.line or "")
    if found is None:
        return
    name, major = found.groups("")
    yield "library", found[0]
    for manager, table in load_data("causes/shared-libraries.yaml").items():
        yield f"{manager}_package", table.get(name + major) or table.get(name)


def about_torchs_companions(versions: Mapping[str, str]) -> Facts:
    """Name the releases that go with this torch. Their numbers have kept step since torch 1.7."""
    torch = parse_version(versions.get("torch", ""))
    if torch and torch.major == 1 and torch.minor >= 7:
        yield "its_torchvision", f"0.{torch.minor + 1}"
        yield "its_torchaudio", f"0.{torch.minor}"
    elif torch and torch.major == 2:
        yield "its_torchvision", f"0.{torch.minor + 15}"
        yield "its_torchaudio", f"2.{torch.minor}" if torch.minor <= 11 else None


def _module(finding: Finding) -> str | None:
    named = _MODULE.search(finding.line or "")
    return named[1] if named else None


def _with_version(module: str, versions: Mapping[str, str]) -> str:
    """Name an installed module's package, with its version if that is known."""
    packages = providers_of(module)
    for name in (*packages, canonicalize_name(module)):
        if name in versions:
            return f"{name} {versions[name]}"
    return packages[0] if len(packages) == 1 else module


# Errors often state the card's capability, the CUDA that a build needs, or the driver's CUDA.
_CAPABILITY = re.compile(
    r"(?:with CUDA capability sm_|Value '(?:sm|compute)_|gpu architecture\W+(?:sm|compute)_"
    r"|current GPU is |support \.target sm_|'sm_(?=\w+' is not a recog))(\d\d\d?)"
    r"|(?i:(?:is of|your GPU has|GPU has|device has|Current|with) (?:cuda |compute )*capability)"
    r":? \(?(\d\d?)[.,] ?(\d)\b(?! or | and )"
)
_NEEDED_CUDA = re.compile(r"condition: cuda ?>= ?(\d+\.\d)")
_DRIVER_CUDA = re.compile(r"too old \(found version (\d\d?)0(\d)0\)")


@dataclass(frozen=True)
class Setup:
    """Holds what is known of the software and the hardware on which a program failed."""

    python: str | None = None
    packages: Mapping[str, str] = field(default_factory=dict)
    cuda: str | None = None  # what the framework was built for
    gpu: str | None = None
    capability: int | None = None
    driver: str | None = None


UNKNOWN_SETUP = Setup()


def facts_about(finding: Finding, error: str, log: str, setup: Setup) -> dict[str, str]:
    """Return the facts that are known, by name. A package's name gives its version."""
    versions = {plain_name(name): version for name, version in setup.packages.items()}
    cuda = _stated(_NEEDED_CUDA, log) or setup.cuda or _default_cuda(versions)
    facts = [
        *versions.items(),
        ("python", setup.python and major_minor(setup.python)),
        ("cuda", cuda),
        ("other_framework", _other_framework(versions)),
        *_about_the_card(setup, cuda, log),
        *_about_the_driver(setup, cuda, log),
        *about_the_module(finding, error, versions),
        *about_the_stack(finding, error, versions),
        *about_the_library(finding),
        *about_torchs_companions(versions),
    ]
    return {name: value for name, value in facts if value}


def _stated(pattern: re.Pattern[str], log: str) -> str | None:
    found = pattern.search(log)
    return ".".join(filter(None, found.groups())) if found else None


def _default_cuda(versions: Mapping[str, str]) -> str | None:
    torch, version = framework_of("torch"), versions.get("torch", "")
    return torch.default_cuda_of(version) if torch and "+" not in version else None


def _other_framework(versions: Mapping[str, str]) -> str | None:
    return None if "torch" in versions else next(filter(framework_of, versions), None)


def _about_the_card(setup: Setup, cuda: str | None, log: str) -> Facts:
    stated = _stated(_CAPABILITY, log)
    capability = (
        setup.capability
        or (stated and int(stated.replace(".", "")))
        or (setup.gpu and gpus.capability_of(setup.gpu))
    )
    name = f"the {setup.gpu}" if setup.gpu else "this GPU"
    yield "card", f"{name} (sm_{capability})" if capability else name
    if not capability:
        return
    yield "sm", str(capability)
    yield "arch", f"{capability // 10}.{capability % 10}"
    rows = load_data("causes/builds.yaml")["cards"]
    row = rows.get(capability) or rows[max(c for c in rows if c <= capability)]
    yield from ((name, text) for name, text in row.items() if name != "covered_by")
    if cuda and satisfies(cuda, row["covered_by"]):
        yield "cuda_knows_card", "yes"


def _about_the_driver(setup: Setup, cuda: str | None, log: str) -> Facts:
    yield "driver", setup.driver
    if cuda in load_data("cuda.yaml")["toolkits"]:
        yield "least_driver", drivers.driver_for_cuda(cuda)
        yield "full_driver", drivers.driver_for_ptx("", cuda)
    known = parse_version(setup.driver or "")
    newest = (known and drivers.cuda_of_driver(known)) or _stated(_DRIVER_CUDA, log)
    if newest:
        yield "driver_cuda", newest
        labels = load_data("causes/builds.yaml")["torch_for_driver"].items()
        yield "torch_for_driver", next((t for c, t in labels if satisfies(newest, f">={c}")), None)
