"""Which build of a framework a stack's `cuda` gets, from indexes in memory."""

from dataclasses import dataclass
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from repromatrix.environments.cuda_builds import library_specs, resolve_for_cuda
from repromatrix.environments.lock import CondaPackage, IndexPackage, LockedEnvironment
from repromatrix.environments.uv import Resolution, ResolverInput, Uv
from repromatrix.errors import HarnessError, UnavailableError

MIRROR = "https://mirror.invalid"
# By index, each release and what it requires.
INDEXES = {
    "usual": {
        "trainer 1.0": ["mxnet>=1.7,<1.9"],
        **{f"mxnet {version}": [] for version in ("1.7.0.post2", "1.8.0", "1.9.1")},
        "mxnet-cu101 1.7.0": [],
        "mxnet-cu110 1.8.0.post0": [],
        "mxnet-cu110 1.9.1": [],
        "cupy-cuda11x 13.0.0": [],
        "cupy-cuda112 10.6.0": [],
        "tensorflow 2.10.1": [],
        "tensorflow 2.19.0": [],
        "jax 0.6.2": ["jax-cuda12-plugin; extra == 'cuda12'"],
        "jax-cuda12-plugin 0.6.2": ["nvidia-cuda-runtime-cu12>=12.1"],
        **{f"nvidia-cuda-runtime-cu12 12.{minor}.5": [] for minor in (0, 1, 9)},
        "torch 2.5.1": [],
        "torchvision 0.20": ["torch"],
        "xformers 1.0": ["torch"],
        "vllm 0.7": ["torch"],
    },
    "cpu": {"torch 2.5.1+cpu": []},
    "cu118": {"torch 2.5.1+cu118": [], "torchvision 0.20": ["torch"], "xformers 1.0+cu118": []},
    "cu111": {"torch 2.6.0+cu111": []},
}


@dataclass(frozen=True)
class GreedyUv(Uv):
    """Takes the newest release that fits, and never goes back on a choice."""

    def resolve(self, problem, *flags):
        wanted = [Requirement(line) for line in problem.requirements]
        limits = [Requirement(line) for line in problem.constraints]
        packages = {}
        for asked in wanted:
            if asked.name in packages or asked.name in problem.excludes:
                continue
            version, needs, index = self._newest(asked.name, wanted + limits)
            packages[asked.name] = IndexPackage(name=asked.name, version=version, files={index: ""})
            for need in map(Requirement, [] if flags else needs):
                extra = next(iter(asked.extras), "")
                if not need.marker or need.marker.evaluate({"extra": extra}):
                    wanted.append(need)
        return Resolution(packages)

    def _newest(self, name, limits):
        own = [entry["url"] for entry in self.settings.get("index", ())]
        pages = [line.removesuffix(f"{name}/") for line in self.options if f"/{name}/" in line]
        labels = [url.split("/")[-2] for url in own + pages]
        found = []
        for label in labels if own else ["usual", *labels]:
            for release, needs in INDEXES.get(label, {}).items():
                if release.startswith(f"{name} "):
                    found.append((release.split()[1], needs, label))
        if not found:
            raise UnavailableError(f"{name} was not found in the package registry")
        fitting = [f for f in found if all(f[0] in r.specifier for r in limits if r.name == name)]
        if not fitting:
            raise UnavailableError("No solution found")
        return max(fitting, key=lambda release: Version(release[0]))


@pytest.fixture(autouse=True)
def _mirror(monkeypatch):
    monkeypatch.setenv("REPROMATRIX_TORCH_INDEX", MIRROR)


def choose(cuda, lines, machine="x86_64"):
    uv = GreedyUv(Path("python"), machine)
    return resolve_for_cuda(uv, uv.resolve, ResolverInput(lines.split()), cuda)


@pytest.mark.parametrize(
    ("cuda", "asked", "chosen"),
    [
        ("none", "trainer", "mxnet==1.8.0 trainer==1.0"),
        ("11.0", "trainer", "mxnet-cu110==1.8.0.post0 trainer==1.0"),
        ("10.1", "trainer", "mxnet-cu101==1.7.0 trainer==1.0"),
        ("11.0", "mxnet-cu110", "mxnet-cu110==1.9.1"),
        ("11.2", "cupy", "cupy-cuda11x==13.0.0"),
        ("11.2", "cupy<11", "cupy-cuda112==10.6.0"),
        ("11.2", "tensorflow", "tensorflow==2.10.1"),
        ("12.4", "tensorflow", "tensorflow==2.19.0"),
        ("none", "jax", "jax==0.6.2"),
        ("12.1", "jax", "jax-cuda12-plugin==0.6.2 jax==0.6.2 nvidia-cuda-runtime-cu12==12.1.5"),
        ("12.4", "torch", "torch==2.5.1"),
        ("none", "torch", "torch==2.5.1+cpu"),
        ("11.8", "xformers", "torch==2.5.1+cu118 xformers==1.0+cu118"),
    ],
)
def test_the_build_that_is_chosen(cuda, asked, chosen):
    assert sorted(choose(cuda, asked)[0].pins().values()) == chosen.split()


def test_a_companion_with_no_label_still_comes_from_the_frameworks_index():
    resolution, index = choose("11.8", "torchvision")
    assert (index.label, list(resolution.packages["torchvision"].files)) == ("cu118", ["cu118"])


def test_the_usual_index_has_the_default_build_for_x86_64_alone():
    assert choose("12.4", "torch")[1] is None
    with pytest.raises(UnavailableError, match=r"no builds for CUDA 12\.4"):
        choose("12.4", "torch", "aarch64")


@pytest.mark.parametrize(
    ("cuda", "asked", "reason"),
    [
        ("none", "cupy", "no CPU build"),
        ("11.2", "cupy<9", "No solution"),
        ("11.8", "jax", "knows no build"),
        ("11.8", "mxnet", "mxnet-cu118 was not found"),
        ("12.0", "jax", "bring CUDA 12.9, and cannot have 12.0"),
        ("13.0", "jax", "no build for CUDA 13.0"),
        ("12.4", "tensorflow<2.11", "It is built for CUDA 11.2"),
        ("10.2", "torch", "no builds for CUDA 10.2"),
        ("11.1", "torch", "cu111 has no such build"),
        ("11.8", "vllm", "built for CUDA 12.4, not 11.8"),
    ],
)
def test_no_other_cuda_is_taken_in_its_place(cuda, asked, reason):
    with pytest.raises(UnavailableError, match=reason):
        choose(cuda, asked)


def test_an_index_without_even_cpu_builds_is_an_outage(monkeypatch):
    monkeypatch.delitem(INDEXES, "cpu")
    with pytest.raises(HarnessError):
        choose("10.2", "torch")


@pytest.mark.parametrize(
    ("cuda", "package", "specs"),
    [
        ("11.8", "numpy 2.0", ["cudatoolkit 11.8.*", "cudnn"]),
        ("12.4", "numpy 2.0", ["cuda-libraries", "cudnn"]),
        ("12.4", "torch 2.5.1", []),
        ("10.1", "mxnet-cu101 1.7.0", ["cudatoolkit 10.1.*"]),
        ("11.0", "mxnet-cu110 1.8.0", ["cudatoolkit 11.0.*", "cudnn 8.0.*", "nccl"]),
    ],
)
def test_the_libraries_that_conda_forge_adds(cuda, package, specs):
    name, version = package.split()
    locked = LockedEnvironment(conda=(), packages=(IndexPackage(name=name, version=version),))
    assert library_specs(locked, cuda) == specs


def test_a_framework_from_conda_forge_brings_its_own_libraries():
    torch = CondaPackage(name="pytorch", version="2.5", build="", subdir="", file="", sha256="")
    assert library_specs(LockedEnvironment(conda=(torch,)), "12.4") == []
