"""Which drivers support a GPU, a CUDA version or a PTX version; see `data/cuda.yaml`."""

import re
from functools import cache
from typing import Any

from packaging.version import Version

from repromatrix.disk.files import load_data
from repromatrix.util.versions import is_specifier, parse_version, satisfies

_NEWEST = 9999  # a branch such as 535 is compared as 535.9999, its newest release


def _table(name: str) -> Any:
    return load_data("cuda.yaml")[name]


def is_tegra(capability: int) -> bool:
    return capability in _table("tegra")


def first_cuda_for(capability: int) -> str | None:
    """Return the first CUDA that compiles for this GPU's generation; None for an old one."""
    first: dict[int, str] = _table("first_cuda")
    return first.get(capability // 10)


def known_branches() -> list[str]:
    """List the driver branches that came with a CUDA, oldest first."""
    toolkits = _table("toolkits").values()
    return list(dict.fromkeys(driver.partition(".")[0] for driver, _ in toolkits))


def _generation(capability: int | None) -> dict[str, Any]:
    known = _table("generations")
    if capability is None or is_tegra(capability):
        return {}
    return dict(known.get(max((c for c in known if c <= capability), default=0), {}))


@cache
def newest_driver(wanted: str | None, capability: int | None) -> Version | None:
    """Return the newest driver that matches `wanted` and supports the GPU, or None."""
    wanted, generation = wanted or "any", _generation(capability)
    first, last = generation.get("first", 0), generation.get("last", 999)
    if not is_specifier(wanted) and (version := parse_version(wanted)):
        named = [version if len(version.release) > 1 else Version(f"{version}.{_NEWEST}")]
    else:
        # Also try the versions in the specifier, which may cover only part of a branch.
        tried = re.findall(r"\d+(?:\.\d+)*", wanted)
        for branch in range(last, first - 1, -1):
            if satisfies(f"{branch}.{_NEWEST}", wanted):
                tried.append(f"{branch}.{_NEWEST}")
                break
        named = [Version(text) for text in tried if satisfies(text, wanted)]
    return max((version for version in named if first <= version.major <= last), default=None)


def known_driver(wanted: str | None, capability: int) -> str | None:
    """Return the version of a driver that matches `wanted` and supports the GPU, or None."""
    known = [driver for driver, _ in _table("toolkits").values()] + [*_table("majors").values()]
    for driver in sorted(known, key=Version, reverse=True):
        if satisfies(driver, wanted or "any") and newest_driver(driver, capability):
            return str(driver)
    newest = newest_driver(wanted, capability)
    if newest and wanted and newest == parse_version(wanted):
        return wanted  # with its leading zeros
    return str(newest).replace(str(_NEWEST), "99") if newest else None


def cuda_of_driver(driver: Version) -> str | None:
    """Return the CUDA that this driver's branch came with, or None if it is older than all."""
    newest = None
    for cuda, (its_driver, _) in _table("toolkits").items():
        if Version(its_driver).major <= driver.major:
            newest = cuda
    return newest


def newest_toolkit(driver: str) -> tuple[str, str]:
    """Return the driver's CUDA, or else the oldest that is known, and its PTX version."""
    toolkits = _table("toolkits")
    cuda = cuda_of_driver(Version(driver)) or next(iter(toolkits))
    return cuda, toolkits[cuda][1]


def newest_runtime(driver: str) -> str:
    """Return the newest CUDA whose runtime starts on this driver. `12.99` is any CUDA 12."""
    newest = newest_toolkit(driver)[0]
    for major, least in _table("majors").items():
        if Version(least) <= Version(driver):
            newest = f"{major}.99"
    return newest


def cuda_supports(cuda: str, capability: int) -> bool:
    """Whether this CUDA's own libraries have kernels for the GPU."""
    first, last = first_cuda_for(capability), _generation(capability).get("last_cuda")
    return Version(first or "0") <= Version(cuda) <= Version(last or cuda)


def conflict(gpu: str, capability: int | None, driver: str | None) -> str | None:
    """Explain why this driver does not support this GPU. Return None if it does."""
    generation = _generation(capability)
    if not generation or newest_driver(driver, capability):
        return None
    first, last = generation.get("first"), generation.get("last")
    if first and last:
        span = f"{first} to {last}"
    else:
        span = f"from {first}" if first else f"up to {last}"
    return f"no host has {gpu} with driver {driver}: {generation['name']} takes drivers {span}"


@cache
def driver_for_cuda(cuda: str) -> str | None:
    """Return the oldest driver that runs code built with this CUDA, or None if unknown."""
    major = cuda.partition(".")[0]
    own = _table("toolkits").get(cuda if "." in cuda else f"{major}.0", [None])[0]
    return min(filter(None, (own, _table("majors").get(major))), key=Version, default=None)


@cache
def cuda_of_isa(isa: str) -> str | None:
    """Return the first CUDA that supports this PTX version, or None if it is too new."""
    for cuda, (_, its_isa) in _table("toolkits").items():
        if Version(its_isa) >= Version(isa):
            return str(cuda)
    return None


def driver_for_ptx(isa: str, cuda: str | None) -> str | None:
    """Return the oldest driver that compiles this PTX version (if empty, this CUDA's PTX)."""
    toolkit = _table("toolkits").get(cuda_of_isa(isa) if isa else cuda)
    return str(toolkit[0]) if toolkit else None
