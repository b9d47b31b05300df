"""Which of a wheel's GPU code speaks for it: its build for one CUDA, and its main library."""

import re
from collections.abc import Iterable, Sequence

from more_itertools import map_reduce
from packaging.version import Version

from repromatrix.disk.files import load_data
from repromatrix.model import GpuCode, Wheel
from repromatrix.util.versions import satisfies

_FOR_ONE_CUDA = re.compile(r"[_-]cu(?:da)?(1\d|9)(\d)(?!\d)[^/]*$")
_NVIDIA_LIBRARY = re.compile(
    r"(^|/)lib(cublas|cudnn|cufft|curand|cusolver|cusparse|nccl|npp|nvjpeg|nvshmem)[^/]*$"
)
# A library with a smaller share of the largest one's containers is a helper.
_MAIN_LIBRARY_SHARE = 1 / 20


def has_habit(habit: str, wheel: Wheel) -> bool:
    """Check whether `data/habits.yaml` lists this release under `habit`."""
    releases = load_data("habits.yaml")[habit].get(wheel.name)
    return releases is not None and satisfies(wheel.version, releases)


def number_of(architecture: str) -> int:
    return int(architecture.rstrip("af"))


def in_order(architectures: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(architectures), key=lambda arch: (number_of(arch), arch)))


def builds_by_cuda(wheel: Wheel) -> dict[str, Wheel]:
    """Split a wheel that has one library for each CUDA, oldest first. Empty for other wheels."""
    by_cuda = map_reduce(wheel.code, _cuda_of_library)
    shared = by_cuda.pop("", [])
    if len(by_cuda) < 2:
        return {}
    return {
        cuda: wheel.model_copy(update={"cuda": cuda, "code": (*by_cuda[cuda], *shared)})
        for cuda in sorted(by_cuda, key=Version)
    }


def builds_loaded_with(wheel: Wheel, cuda: str) -> dict[str, Wheel]:
    """Keep those of `builds_by_cuda` that the wheel loads beside a framework for this CUDA."""
    builds = builds_by_cuda(wheel)
    chosen = [own for own in builds if satisfies(own, cuda)]
    if not chosen and has_habit("takes_nearest_cuda", wheel):
        same_major = [own for own in builds if satisfies(own, cuda.partition(".")[0])]
        older = [own for own in same_major if Version(own) < Version(cuda)]
        chosen = older[-1:] or same_major[:1]
    return {own: builds[own] for own in chosen}


def _cuda_of_library(code: GpuCode) -> str:
    found = _FOR_ONE_CUDA.search(code.library)
    return ".".join(found.groups()) if found else ""


def sets_by_library(wheel: Wheel) -> dict[str, list[GpuCode]]:
    """Return the sets of architectures of each of the wheel's own libraries, most common first."""
    own = [code for code in wheel.code if not _NVIDIA_LIBRARY.search(code.library)]
    by_library = map_reduce(own or wheel.code, lambda code: code.library)
    return {library: _most_common_first(sets) for library, sets in by_library.items()}


def architecture_sets(wheel: Wheel) -> list[GpuCode]:
    """Return the sets of architectures of the wheel's main library, most common first.

    Their union would mislead, because libraries link in NVIDIA's, which cover more GPUs.
    NVIDIA's own wheels do get the union, since they have one container for each architecture.
    """
    if not wheel.code:
        return [wheel.declared] if wheel.declared else []
    if wheel.name.startswith("nvidia-"):
        return [_union(wheel.code)]
    newest_build = [wheel, *builds_by_cuda(wheel).values()][-1]
    libraries = sets_by_library(newest_build).values()
    largest = max(map(_count, libraries))
    sizeable = [sets for sets in libraries if _count(sets) >= _MAIN_LIBRARY_SHARE * largest]
    # Optional kernels, such as FlashAttention 3, can outnumber the rest but serve fewer GPUs.
    return max(sizeable, key=lambda sets: (len(sets[0].sass), _count(sets)))


def main_architectures(wheel: Wheel) -> GpuCode:
    return next(iter(architecture_sets(wheel)), GpuCode())


def _most_common_first(sets: Sequence[GpuCode]) -> list[GpuCode]:
    # Kernels for one generation alone (sm_90a) are extras, if the library has others.
    general = [code for code in sets if code.ptx or any(map(str.isdigit, code.sass))]
    alike = map_reduce(general or sets, lambda code: (code.sass, tuple(code.ptx)))
    return sorted(map(_union, alike.values()), key=lambda code: -code.containers)


def _count(sets: Sequence[GpuCode]) -> int:
    return sum(code.containers for code in sets)


def _union(sets: Sequence[GpuCode]) -> GpuCode:
    by_rarity = sorted(sets, key=lambda code: code.containers)
    ptx = {arch: isa for code in by_rarity for arch, isa in code.ptx.items()}
    return GpuCode(
        containers=_count(sets),
        sass=in_order(arch for code in sets for arch in code.sass),
        ptx={arch: ptx[arch] for arch in in_order(ptx)},
        other_kinds=any(code.other_kinds for code in sets),
    )
