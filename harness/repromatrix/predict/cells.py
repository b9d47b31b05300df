"""Predicting a GPU cell's outcome from its wheels, and from the GPU memory that it needs."""

from collections.abc import Iterable, Mapping

from repromatrix.hardware import gpus
from repromatrix.model import (
    Cell,
    Gpu,
    Observed,
    Plan,
    PredictedOutcome,
    Prediction,
    Result,
    Variant,
    VariantWheels,
)
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.predict.rules import Hardware, driver_too_old, predict_wheel, worst
from repromatrix.util.units import format_size
from repromatrix.util.versions import parse_version

FAILURES: tuple[PredictedOutcome, ...] = ("driver-mismatch", "kernel-mismatch", "gpu-oom")
_NOT_READ = VariantWheels(problem="Its wheels were not read in this run.")


class Predictor:
    """Predicts the outcome of each GPU cell of one run."""

    def __init__(
        self,
        plan: Plan,
        builds: Mapping[str, VariantWheels],
        results: Mapping[str, Result],
        seen_gpus: Iterable[Gpu],
    ) -> None:
        self._plan, self._builds = plan, builds
        self._memory = {gpu.name: gpu.memory for gpu in seen_gpus}
        self._load_predictions: dict[tuple[str, Hardware], Prediction] = {}
        self._byte_counts: dict[tuple[str, str], list[tuple[Cell, Result, float]]] = {}
        self._needed_bytes: dict[tuple[str, str, str], float | None] = {}
        for cell in plan.cells:
            result = results.get(cell.id)
            needed = result.metrics.get("gpu_bytes_needed") if result else None
            if result and isinstance(needed, (int, float)):
                self._byte_counts.setdefault(_workload(cell), []).append((cell, result, needed))

    def predict(self, cell: Cell, result: Result) -> Prediction | None:
        prediction, fits = self._predict(cell, result.observed)
        if prediction is None:
            return None
        agrees = _agrees(prediction.outcome, result, fits)
        return prediction if agrees is None else prediction.model_copy(update={"agrees": agrees})

    def disagrees_with_simulation(self, cell: Cell, result: Result) -> bool:
        if not (result.simulation and result.simulation.result):
            return False
        prediction, fits = self._predict(cell, result.observed)
        agrees = prediction and _agrees(prediction.outcome, result.simulation.result, fits)
        return agrees is False

    def _predict(self, cell: Cell, seen: Observed) -> tuple[Prediction | None, bool]:
        """Also return whether the cell is known to fit in memory."""
        target = self._plan.targets[cell.target]
        if target.gpu is None:
            return None, False
        gpu = seen.gpu or target.gpu
        capability = seen.capability or gpus.capability_of(gpu)
        hardware = Hardware(gpu, capability, seen.driver or target.driver)
        if (cell.variant, hardware) not in self._load_predictions:
            build = self._builds.get(cell.variant, _NOT_READ)
            cuda = self._plan.variants[cell.variant].cuda
            self._load_predictions[cell.variant, hardware] = will_load(build, cuda, hardware)
        prediction = self._load_predictions[cell.variant, hardware]
        if prediction.outcome in FAILURES:
            return prediction, False
        return self.with_memory(prediction, cell, gpu)

    def with_memory(self, loads: Prediction, cell: Cell, gpu: str) -> tuple[Prediction, bool]:
        """Add the memory count to a prediction. Also return whether it is known to fit."""
        sizes = (self._memory[gpu],) if gpu in self._memory else gpus.memory_sizes(gpu)
        has = f"the {gpu} has{' at most' if len(sizes) > 1 else ''}"
        limit = self._plan.cases[cell.case].gpu_memory
        if limit and limit < max(sizes, default=limit + 1):
            sizes, has = (min([limit, *sizes]), limit), "gpu_memory leaves"
        needed = self.needed_bytes(cell)
        if needed is None or not sizes:
            return loads, False
        needs = f"It needs at least {format_size(needed)} by its own count"
        if needed > sizes[-1]:
            reason = f"{needs}, and {has} {format_size(sizes[-1])}."
            return Prediction(outcome="gpu-oom", reason=reason), False
        fits = needed <= sizes[0]
        least = format_size(sizes[0])
        room = f"within the {least} that it gets" if fits else f"too much for the {least} model"
        return loads.model_copy(update={"reason": f"{loads.reason} {needs}, {room}."}), fits

    def needed_bytes(self, cell: Cell) -> float | None:
        key = (*_workload(cell), cell.variant)
        if key not in self._needed_bytes:
            variant, build = self._plan.variants[cell.variant], self._builds.get(cell.variant)
            counts = (
                needed
                for other, result, needed in self._byte_counts.get(_workload(cell), ())
                if _same_packages(variant, build, self._plan.variants[other.variant], result)
            )
            self._needed_bytes[key] = min(counts, default=None)
        return self._needed_bytes[key]


def _workload(cell: Cell) -> tuple[str, str]:
    return cell.case, repr(cell.params)


def will_load(build: VariantWheels, cuda: str | None, hardware: Hardware) -> Prediction:
    predictions = []
    for wheel in build.wheels:
        found = predict_wheel(wheel, hardware, None if cuda == "none" else cuda)
        reason = f"{wheel.name} {wheel.version}: {found.reason}"
        predictions.append(Prediction(outcome=found.outcome, reason=reason))
    if build.problem or not predictions:
        reason = build.problem or "The stack names no framework and no compiled package."
        predictions.append(Prediction(outcome="unknown", reason=reason))
        if too_old := driver_too_old(cuda, hardware):
            predictions.append(Prediction(outcome="driver-mismatch", reason=f"{too_old}."))
    return worst(predictions)


def _same_packages(
    variant: Variant, build: VariantWheels | None, other: Variant, counted: Result
) -> bool:
    """Check that both variants have the same releases of frameworks and listed packages.

    Other packages are ignored, because a CPU build and a GPU build have different dependencies.
    """
    if variant == other:
        return True
    if variant.env != other.env or not (variant.is_built and other.is_built):
        return False
    other_build = {"stack": other.stack, "cuda": other.cuda}
    twins = variant.model_copy(update=other_build) == other  # they differ only in build
    if not (build and build.packages):
        return twins
    ours = {plain_name(name): version for name, version in build.packages.items()}
    theirs = {plain_name(name): version for name, version in counted.observed.packages.items()}
    named = {plain_name(name) for each in (variant, other) for name in each.packages | each.conda}
    names = (named | set(filter(framework_of, ours | theirs))) & (ours.keys() | theirs.keys())
    names -= {"setuptools"}  # an old wheel imports it undeclared, and it takes no GPU memory
    if twins:  # a path or a git URL has no version in the lock, and is the same in both
        names &= ours.keys() & theirs.keys()
    same = all(_release(ours.get(name)) == _release(theirs.get(name)) for name in names)
    return same and (twins or bool(names))


def _release(version: str | None) -> object:
    parsed = parse_version(version or "")
    return parsed.release if parsed else version


def _agrees(outcome: PredictedOutcome, result: Result, fits: bool) -> bool | None:
    """Compare a prediction with the result. None if, say, an unrelated failure came first."""
    if result.status not in ("pass", "fail") or outcome == "unknown":
        return None
    if outcome == "cpu-only":
        return not result.observed.gpu_used if result.observed.gpu_used is not None else None
    if result.status == "pass":
        return outcome not in FAILURES
    if result.cause not in FAILURES:
        return None
    if result.cause == "gpu-oom" and outcome not in FAILURES and not fits:
        return None  # the prediction made no claim about memory
    return result.cause == outcome
