"""The rules that decide whether a wheel loads on a GPU and a driver, and give the reason."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from packaging.version import Version

from repromatrix.hardware import drivers, gpus
from repromatrix.model import GpuCode, PredictedOutcome, Prediction, Wheel
from repromatrix.predict.builds import (
    architecture_sets,
    builds_by_cuda,
    builds_loaded_with,
    has_habit,
    number_of,
    sets_by_library,
)
from repromatrix.util.versions import satisfies

_WORST_FIRST: tuple[PredictedOutcome, ...] = (
    "driver-mismatch",
    "kernel-mismatch",
    "unknown",
    "jit",
    "compatible",
    "cpu-only",
)
# A wheel that uses NVRTC, and has no more containers than this, compiles most of its kernels.
_FEW_CONTAINERS = 10
# The second most common set of architectures counts if it is this frequent, relative to the first.
_RUNNER_UP_SHARE = 2 / 3
_LOADS: tuple[PredictedOutcome, ...] = ("compatible", "jit")


@dataclass(frozen=True)
class Hardware:
    """Names the GPU and the driver that a prediction is for."""

    gpu: str
    capability: int | None
    driver: str | None = None  # a version, a branch or a specifier; None for any
    arch: str | None = None  # the host's CPU; None for the GPU's usual one

    @property
    def machine(self) -> str:
        return self.arch or gpus.usual_host(self.gpu)

    @property
    def conflict(self) -> str | None:
        return drivers.conflict(self.gpu, self.capability, self.driver)

    def has_driver(self, needed: str) -> bool:
        newest = drivers.newest_driver(self.driver, self.capability)
        return newest is None or newest >= Version(needed)


def worst(predictions: Iterable[Prediction]) -> Prediction:
    return min(predictions, key=_rank)


def _rank(prediction: Prediction) -> int:
    return _WORST_FIRST.index(prediction.outcome)


def predict_wheel(wheel: Wheel, hardware: Hardware, cuda: str | None = None) -> Prediction:
    """`cuda` is the environment's, which picks among its libraries and compiles at run time."""
    builds = builds_by_cuda(wheel)
    if not builds:
        return _predict_build(wheel, hardware, cuda)
    loaded = builds_loaded_with(wheel, cuda) if cuda else builds
    if not loaded:
        return _outcome("unknown", f"it has libraries for CUDA {', '.join(builds)}, and not {cuda}")
    each = {own: _predict_for_one_cuda(build, hardware) for own, build in loaded.items()}
    best = max(reversed(each.values()), key=_rank)
    alike = [own for own in each if each[own].outcome == best.outcome]
    if best.outcome in _LOADS and not cuda:
        span = alike[0] if len(alike) == 1 else f"{alike[0]} to {alike[-1]}"
        which = f"Use it with a framework built for CUDA {span}"
    else:
        which = f"That is its library for CUDA {alike[-1]}"
    reason = f"{best.reason} {which}: it has one library for each CUDA."
    return Prediction(outcome=best.outcome, reason=reason)


def _predict_for_one_cuda(build: Wheel, hardware: Hardware) -> Prediction:
    """Several libraries for one CUDA are alternatives, and the package's own code picks one."""
    prediction = _predict_build(build, hardware)
    useless = prediction.outcome in _LOADS and _libraries_without_code(build, hardware)
    if useless:
        return _outcome(
            "unknown", f"it fails if it picks {useless[0]}, which has no code for this GPU"
        )
    return prediction


def _predict_build(wheel: Wheel, hardware: Hardware, cuda: str | None = None) -> Prediction:
    sets = architecture_sets(wheel)
    if not sets and not wheel.unreadable:
        on_arm = "its build for aarch64" if "aarch64" in wheel.file else "it"
        return _outcome("cpu-only", f"{on_arm} has no CUDA code")
    if impossible := hardware.conflict:
        return _outcome("driver-mismatch", impossible)
    outcome, reason = _by_code(wheel, sets, hardware)
    if too_old := driver_too_old(wheel.cuda, hardware):
        # A driver that is too old fails before any kernel is loaded.
        also = f"; besides, {reason}" if outcome == "kernel-mismatch" else ""
        return _outcome("driver-mismatch", too_old + also)
    if outcome not in _LOADS:
        return _outcome(outcome, reason)
    for worse, why in (
        *_other_kernels(wheel, sets[0], hardware),
        *_at_run_time(wheel, hardware, cuda),
    ):
        return _outcome(worse, why)
    if minimum := wheel.cuda and drivers.driver_for_cuda(wheel.cuda):
        reason += f", and CUDA {wheel.cuda} runs on drivers from {minimum}"
    elif wheel.cuda:
        return _outcome("unknown", f"{reason}, but the driver for CUDA {wheel.cuda} is not known")
    elif hardware.driver:
        reason += "; the wheel does not state its CUDA, so that was not held against the driver"
    if useless := _libraries_without_code(wheel, hardware):
        reason += f"; but nothing in {' or '.join(useless[:3])} runs on this GPU"
    return _outcome(outcome, reason)


def _other_kernels(
    wheel: Wheel, main: GpuCode, hardware: Hardware
) -> Iterator[tuple[PredictedOutcome, str]]:
    """Yield what may still fail where the main kernels load, the surest first."""
    if wheel.embedded:
        outcome, reason = _on_gpu(wheel.embedded, wheel.cuda, hardware)
        if outcome not in _LOADS:
            yield (
                outcome,
                f"for {wheel.embedded.containers} kernels that it loads by itself, {reason}",
            )
    if (newest := _stranded(main, hardware)) and not has_habit("guards_newer_gpus", wheel):
        yield (
            "kernel-mismatch",
            f"it has no machine code for sm_{hardware.capability}, and its newest kernels are for "
            f"sm_{newest} alone, with no PTX, so they fail where it picks them for a newer GPU",
        )
    for library, (most_common, *_) in sets_by_library(wheel).items():
        outcome, reason = _on_gpu(most_common, wheel.cuda, hardware)
        if outcome == "driver-mismatch":
            name = _inside_package(library)
            yield "unknown", f"its main kernels load, but whatever uses {name} fails: {reason}"


def _at_run_time(
    wheel: Wheel, hardware: Hardware, cuda: str | None
) -> Iterator[tuple[PredictedOutcome, str]]:
    """Yield what fails for a wheel that compiles most of its kernels with the installed NVRTC."""
    containers = sum(code.containers for code in wheel.code)
    if not (wheel.cuda and wheel.uses_nvrtc and 0 < containers <= _FEW_CONTAINERS):
        return
    compiles = "it compiles most kernels at run time"
    own = cuda if cuda and satisfies(cuda, wheel.cuda) else wheel.cuda
    first = drivers.first_cuda_for(hardware.capability or 0)
    # Before CUDA 11, NVRTC writes PTX, which later GPUs run too.
    if first and Version("11") <= Version(own) < Version(first):
        needs = f"{compiles}, which takes CUDA {first} or newer on this GPU"
        if satisfies(first, own):  # only the major version is known
            yield "unknown", f"{needs}, so it depends on the CUDA {own} that is installed"
        else:
            yield "kernel-mismatch", f"{needs}, and it has CUDA {own}"
    needed = drivers.driver_for_ptx("", wheel.cuda)
    if needed and not hardware.has_driver(needed):
        too_new = f"PTX from CUDA {wheel.cuda} is too new for drivers before {needed}"
        yield "unknown", f"{compiles}, and {too_new}; {_driver_of(hardware)}"


def _stranded(code: GpuCode, hardware: Hardware) -> str | None:
    """Return the newest architecture, if the GPU is past it and no PTX stands in for its code."""
    newest = code.sass[-1] if code.sass else ""
    if not newest.endswith("a") or number_of(newest) >= (hardware.capability or 0):
        return None
    return None if any(number_of(arch) >= number_of(newest) for arch in code.ptx) else newest


def driver_too_old(cuda: str | None, hardware: Hardware) -> str | None:
    minimum = cuda and drivers.driver_for_cuda(cuda)
    if not minimum or hardware.has_driver(minimum):
        return None
    return f"CUDA {cuda} needs driver {minimum} or newer, and {_driver_of(hardware)}"


def _driver_of(hardware: Hardware) -> str:
    newest = drivers.newest_driver(hardware.driver, hardware.capability)
    assert newest
    driver = hardware.driver
    return f"the driver is {driver}" if driver else f"{hardware.gpu} ends at {newest.major}"


def _outcome(outcome: PredictedOutcome, reason: str) -> Prediction:
    return Prediction(outcome=outcome, reason=f"{reason[0].upper()}{reason[1:]}.")


def _by_code(wheel: Wheel, sets: list[GpuCode], hardware: Hardware) -> tuple[PredictedOutcome, str]:
    if not sets:
        return "unknown", f"the wheel has no kernels to read: {wheel.unreadable}"
    if hardware.capability is None:
        any_gpu = hardware.gpu.lower() == "any"
        return "unknown", "no GPU is named" if any_gpu else f"{hardware.gpu} is not a known GPU"
    outcome, reason = _on_gpu(sets[0], wheel.cuda, hardware)
    if len(sets) > 1 and sets[1].containers >= _RUNNER_UP_SHARE * sets[0].containers:
        runner_up, its_reason = _on_gpu(sets[1], wheel.cuda, hardware)
        if runner_up != outcome:
            both = (
                f"its two most common sets of architectures disagree: in {sets[0].containers} "
                f"of its containers {reason}, and in {sets[1].containers} {its_reason}"
            )
            return "jit" if {outcome, runner_up} == set(_LOADS) else "unknown", both
    return outcome, reason


def _on_gpu(code: GpuCode, cuda: str | None, hardware: Hardware) -> tuple[PredictedOutcome, str]:
    assert hardware.capability is not None
    capability, gpu = hardware.capability, f"sm_{hardware.capability}"
    if runs := [arch for arch in code.sass if _machine_code_runs(arch, capability)]:
        which = "" if runs[-1].rstrip("af") == str(capability) else f", which runs on {gpu}"
        return "compatible", f"it has machine code for sm_{runs[-1]}{which}"
    if usable := [arch for arch in code.ptx if _ptx_runs(arch, capability)]:
        return _by_ptx(code, usable, cuda, hardware)
    if code.other_kinds:
        return "unknown", f"it has no machine code or PTX for {gpu}, but has code of another kind"
    if drivers.is_tegra(capability):
        return "unknown", f"it has no machine code for {gpu}, and Tegra stands outside the rules"
    has = f"only for sm_{', '.join(code.sass)}" if code.sass else "or any other"
    only = " alone" if code.ptx and not any(map(str.isdigit, code.ptx)) else ""
    ptx = f"its PTX is for sm_{', '.join(code.ptx)}{only}" if code.ptx else "no PTX"
    return "kernel-mismatch", f"it has no machine code for {gpu} ({has}), and {ptx}"


def _by_ptx(
    code: GpuCode, usable: list[str], cuda: str | None, hardware: Hardware
) -> tuple[PredictedOutcome, str]:
    lacks = f"it has no machine code for sm_{hardware.capability}"
    needs = {arch: drivers.driver_for_ptx(code.ptx[arch], cuda) for arch in reversed(usable)}
    for arch, needed in needs.items():
        if needed and hardware.has_driver(needed):
            slow = "which can take many minutes and may still fail"
            return "jit", f"{lacks}, so a driver from {needed} compiles its sm_{arch} PTX, {slow}"
    if None in needs.values():
        return "unknown", f"{lacks}, and the driver that its PTX needs is not known"
    oldest = min(filter(None, needs.values()), key=Version)
    return "driver-mismatch", f"{lacks}; its PTX needs driver {oldest}, and {_driver_of(hardware)}"


def _machine_code_runs(arch: str, capability: int) -> bool:
    number = number_of(arch)
    if arch.endswith("a") or drivers.is_tegra(number) or drivers.is_tegra(capability):
        return number == capability
    return number // 10 == capability // 10 and number <= capability


def _ptx_runs(arch: str, capability: int) -> bool:
    return int(arch) <= capability if arch.isdigit() else _machine_code_runs(arch, capability)


def _inside_package(library: str) -> str:
    return library.split("/", 1)[-1]


def _libraries_without_code(wheel: Wheel, hardware: Hardware) -> list[str]:
    served: Counter[str] = Counter()
    for code in wheel.code:
        served[code.library] += _on_gpu(code, wheel.cuda, hardware)[0] != "kernel-mismatch"
    return [_inside_package(library) for library, sets in served.items() if not sets]
