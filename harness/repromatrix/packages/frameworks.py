"""The rows of `data/frameworks.yaml`, which explains each field."""

import re
from collections.abc import Mapping
from functools import cache

from repromatrix.disk.files import load_data
from repromatrix.model import FrozenModel
from repromatrix.util.versions import major_minor, satisfies


class GpuBuild(FrozenModel):
    """Names a framework's distribution for a range of CUDA versions."""

    cuda: str
    name: str
    extra: str | None = None
    version: str = "any"  # the framework's releases that have this build


class Libraries(FrozenModel):
    """Lists the conda-forge libraries that some builds of a framework need."""

    version: str = "any"
    cuda: str = "any"
    conda: tuple[str, ...]


class OwnIndex(FrozenModel):
    """Says how to reach a framework's own package indexes."""

    title: str
    uv_option: str
    mirror_variable: str
    brings: tuple[str, ...]
    also_serves: tuple[str, ...]


class Framework(FrozenModel):
    """Holds all that is particular to one framework."""

    name: str
    family: str
    cpu: str | None
    gpu: tuple[GpuBuild, ...]
    libraries: tuple[Libraries, ...] = ()
    source_only: bool = False
    gpu_plugin: str | None = None
    core: str | None = None
    wheel_limits: dict[str, str] = {}
    extensions: tuple[str, ...] = ()
    needs_compiler: str | None = None
    conda: str | None = None
    conda_renames: dict[str, str] = {}
    companions: tuple[str, ...] = ()
    default_cuda: dict[str, str] = {}
    own_index: OwnIndex | None = None
    preferred: bool = False
    checked_in_reports: bool = True
    banner: str | None = None
    built_for: str | None = None
    cuda_file: str | None = None
    architectures_file: str | None = None
    symbols: str | None = None

    def builds(self, member: str, cuda: str) -> list[GpuBuild]:
        """List what can be installed instead of `member` for `cuda`, the newest kind first."""
        mkl = "mkl" if member.endswith("mkl") else ""
        fields = {
            "same": member,
            "tag": cuda.replace(".", ""),
            "major": cuda.partition(".")[0],
            "mkl": mkl,
            "-mkl": mkl and "-mkl",
        }
        on_cpu = [GpuBuild(cuda="none", name=self.cpu)] if self.cpu else []
        return [
            GpuBuild(
                cuda=cuda,
                name=build.name.format_map(fields),
                extra=build.extra and build.extra.format_map(fields),
                version=build.version,
            )
            for build in (*on_cpu, *self.gpu)
            if satisfies(cuda, build.cuda)
        ]

    def lacks_plugin(self, versions: Mapping[str, str], cuda: str) -> bool:
        """Whether these packages would run it on the CPU, though `cuda` was asked for."""
        if not self.gpu_plugin or cuda == "none":
            return False
        major = cuda.partition(".")[0]
        is_built_in = any(f"+cuda{major}" in version for version in versions.values())
        return not is_built_in and self.gpu_plugin.format(major=major) not in versions

    def libraries_for(self, version: str, cuda: str) -> tuple[str, ...] | None:
        """Return the conda packages it needs besides the CUDA toolkit; None if no toolkit."""
        for entry in self.libraries:
            if satisfies(version, entry.version) and satisfies(cuda, entry.cuda):
                return entry.conda
        return None

    def default_cuda_of(self, version: str) -> str | None:
        found = (cuda for wanted, cuda in self.default_cuda.items() if satisfies(version, wanted))
        return next(found, None)


@cache
def frameworks() -> tuple[Framework, ...]:
    return tuple(Framework(name=name, **row) for name, row in load_data("frameworks.yaml").items())


@cache
def framework_of(distribution: str) -> Framework | None:
    return next((f for f in frameworks() if re.fullmatch(f.family, distribution)), None)


def cuda_in_name(distribution: str) -> str | None:
    """Return the CUDA version in a distribution's name: `11.0` for `mxnet-cu110`."""
    found = framework_of(distribution) and re.search(
        r"-cu(?:da)?(\d+)(\d)(?!x)(?:mkl)?$", distribution
    )
    return f"{found[1]}.{found[2]}" if found else None


def cuda_runtimes(versions: Mapping[str, str]) -> dict[str, str]:
    """Pick the packages that hold the CUDA runtime, and return the major.minor of each."""
    names = r"nvidia-cuda-runtime(-cu\d+)?|cuda-cudart|cudatoolkit"
    return {n: major_minor(version) for n, version in versions.items() if re.fullmatch(names, n)}


@cache
def plain_name(name: str) -> str:
    """Return a build's framework: `mxnet` for `mxnet-cu110`, `torch` for conda's `pytorch`."""
    framework = framework_of(name) or next((f for f in frameworks() if f.conda == name), None)
    return framework.name if framework else name
