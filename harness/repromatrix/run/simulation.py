"""Running a cell on simulated cards, and deciding what that does and does not show."""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from repromatrix.backends.base import Launch
from repromatrix.causes.advice import Setup
from repromatrix.causes.classify import classify
from repromatrix.hardware import drivers, gpus
from repromatrix.model import Failure, Observed, Result, Simulation
from repromatrix.run.attempt import Attempt
from repromatrix.run.cell_output import CellOutput, combine, whole_log
from repromatrix.run.outcome import Outcome
from repromatrix.run.spec import CellSpec
from repromatrix.simulator.host import LIBRARY, Activity, SimulatedHost, context_for, read_activity
from repromatrix.util.units import format_size

# Threads allocate in any order, which moves a pool's peak. A size from a made-up count is larger.
_PEAK_NOISE = 640 << 20
_GPU_CAUSES = ("gpu-oom", "kernel-mismatch", "driver-mismatch", "no-gpu")
_NAMES_CUDA = re.compile(
    r"(?i:cuda[ _]?(runtime |driver )?(error|fail)|cudaSuccess|\bCUDA: |lib(cuda|nvidia-ml)\.so"
    r"|cudnn|cublas|cufft|curand|cusolver|cusparse|nccl|nvml|nvidia-smi|triton)|\bcu[A-Z]"
)
_NAMES_DRIVER = re.compile(r"libcuda\.so|libnvidia|\bcu[A-Z]|nvml")
_OLD_DRIVER = "CUDA driver version is insufficient for CUDA runtime version"
# With no argument, its output is nearly always only shown.
_NVIDIA_SMI = """\
#!/bin/sh
if [ $# = 0 ]; then
    echo "made-up the output of nvidia-smi" >> "${0%/*}/events"
    echo "The GPUs are simulated by repromatrix."
else
    echo "not-covered nvidia-smi's queries are not simulated" >> "${0%/*}/events"
    exit 1
fi
"""


class Simulator:
    """Simulates one cell. Where a guess may have decided the outcome, it runs it with another."""

    def __init__(
        self, spec: CellSpec, setup: Setup, attempt: Callable[[CellSpec], Outcome]
    ) -> None:
        assert spec.simulated
        self._spec, self._setup, self._attempt = spec, setup, attempt
        self._card = spec.simulated.cards[0]
        self._context = context_for(setup.cuda, self._card.capability)
        self._host = replace(spec.simulated, cuda=setup.cuda, context_bytes=self._context.mib << 20)
        self._outcome = attempt(replace(spec, simulated=self._host))
        self._activity = _activity(self._outcome.seen, self._host)

    def output(self) -> CellOutput:
        redact, peaks, hardware = self._spec.redact, self._activity.peaks, self._host.describe()
        result = None
        if doubt := self._doubt():
            evidence = redact(doubt)
        else:
            result = self._own_result()
            evidence = result.evidence or "It ran to its end."
            if not evidence.endswith((".", "!", "?")):
                evidence += "."
            evidence = " ".join([evidence, *self._caveats()])
        simulation = Simulation(
            outcome=(result.cause or "runs") if result else "not-covered",
            evidence=evidence,
            hardware=hardware,
            peak_gpu_bytes_by_card=peaks if any(peaks) else (),
            read_computed_values=self._activity.saw("read"),
            result=result,
        )
        heading = f"[repromatrix simulated this on {hardware}. Nothing was computed.]\n"
        log = heading.encode() + whole_log([self._outcome], redact)
        return _output(self._spec.cell_id, simulation, log)

    def _own_result(self) -> Result:
        """Keep what `expect` needs, and none of the figures of a measurement."""
        failure, too_old = self._outcome.failure, self._activity.detail("driver-mismatch")
        if failure and too_old and failure.cause != "driver-mismatch" and _is_about_cuda(failure):
            # Frameworks often say only that there is no GPU. An `expect` entry may name either.
            self._outcome.failure = Failure(
                cause="driver-mismatch",
                evidence=f"{too_old}: {failure.evidence}",
                advice=classify(_OLD_DRIVER, self._setup).advice,
            )
        result, observed = combine(self._spec, [self._outcome]), Observed(**vars(self._setup))
        return result.model_copy(update={"observed": observed, "seconds": None, "metrics": {}})

    def _doubt(self) -> str | None:
        """Say why a real card might do otherwise, if it might."""
        failure = self._outcome.failure
        if reason := self._activity.detail("not-covered"):
            return f"The simulation stopped: {reason}."
        if f"'{LIBRARY}' from LD_PRELOAD cannot be preloaded" in self._outcome.seen.log:
            return "A process changed LD_LIBRARY_PATH, and so did not get the simulated cards."
        if failure is None:
            return self._doubt_pass()
        if reason := self._doubt_failure(failure):
            return f"{reason} In the simulation: {failure.evidence}"
        return None

    def _doubt_failure(self, failure: Failure) -> str | None:
        activity, cause = self._activity, failure.cause
        # A suite's first failure may come before the read, and its others after.
        has_others = sum(test.status == "fail" for test in self._outcome.tests) > 1
        if activity.read_before(cause) or (has_others and activity.saw("read")):
            return "It failed after reading a value that a kernel would have computed."
        if cause == "unknown" and (made_up := activity.detail("made-up")):
            return f"It failed after asking for {made_up}, which is made up."
        if cause in ("gpu-oom", "unknown") and (guess := self._guessed_size(cause)):
            return guess
        if cause == "hang" and activity.idle_seconds < 1 + self._spec.case.timeout / 4:
            return "It was still launching kernels at its timeout, and time is not simulated."
        if cause == "crash" and activity.saw("started"):
            return "It crashed, as NVIDIA's libraries do in a routine that is not simulated."
        if cause == "host-oom" and activity.saw("started"):
            return "It ran out of host memory, of which a simulation takes another amount."
        if _is_about_cuda(failure) and not self._is_explained(failure):
            return "It failed in a part of CUDA that the simulator does not answer for."
        return None

    def _guessed_size(self, cause: str) -> str | None:
        name = self._card.name
        if self._activity.saw("started") and not gpus.memory_sizes(name):
            return f"The size of a {name} is not known. Add it to the target, as in `{name} 12GB`."
        if cause == "gpu-oom" and (estimate := self._activity.detail("estimate")):
            return f"It ran out of memory, but {estimate} is only an upper estimate."
        return None

    def _is_explained(self, failure: Failure) -> bool:
        """Whether a failure that is about CUDA would be the same on the real card."""
        activity = self._activity
        if failure.cause == "gpu-oom":
            return activity.saw("gpu-oom")
        # Frameworks have many words for these, so the cause need not have the same name.
        if activity.saw("kernel-mismatch", "driver-mismatch", "no-gpu", "refused"):
            return True
        if "invalid value for --gpu-architecture" in failure.evidence:  # NVRTC is the real one
            return True
        if failure.cause == "no-gpu":
            is_cpu_build, chose_cpu = self._setup.cuda is None, self._outcome.seen.status == 0
            # Another framework may have tried the driver's own API, and given up without a word.
            return (is_cpu_build or chose_cpu) and not activity.saw("driver-api")
        return failure.cause == "missing-library" and not _NAMES_DRIVER.search(failure.evidence)

    def _doubt_pass(self) -> str | None:
        activity, cuda, card = self._activity, self._setup.cuda, self._card
        if refusal := activity.detail("kernel-mismatch") or activity.detail("driver-mismatch"):
            return f"It exited 0, though {refusal}."
        if activity.saw("gpu-oom") and (guess := self._guessed_size("gpu-oom")):
            return guess
        if activity.saw("library") and cuda and not drivers.cuda_supports(cuda, card.capability):
            return (
                f"It used cuBLAS or cuDNN, whose kernels are not checked, and CUDA {cuda} does "
                f"not support sm_{card.capability}."
            )
        if activity.saw("read") and self._depends_on_values():
            return (
                "It ran to its end, but its work on the GPU depends on values that kernels would "
                "have computed: with other values it did more, or failed on the way."
            )
        return None

    def _depends_on_values(self) -> bool:
        """Run it again with other values in place of those that kernels would have computed."""
        case, first = self._spec.case, self._outcome.seen
        # A huge count may become a loop or an array, so this run has limits of its own.
        spec = self._spec.with_case(
            timeout=min(case.timeout, 3 * first.seconds + 30),
            memory=case.memory or 2 * first.peak_host + (1 << 30),
        )
        second = self._attempt(replace(spec, simulated=replace(self._host, has_other_values=True)))
        before, after = self._activity, _activity(second.seen, self._host)
        if after.saw("not-covered") or (after.saw("gpu-oom") and not before.saw("gpu-oom")):
            return True
        if after.launches > before.launches or max(after.peaks) > max(before.peaks) + _PEAK_NOISE:
            return True
        if second.failure is None:
            return False
        # A check or a look-up of the final result may reject it. Other errors may hide GPU work.
        is_rejection = second.failure.exception in ("AssertionError", "IndexError", "KeyError")
        return not is_rejection or after.launches != before.launches

    def _caveats(self) -> Iterator[str]:
        """Yield the assumptions that the outcome depends on."""
        activity, failure = self._activity, self._outcome.failure
        host, context = self._host, self._context
        if failure and failure.cause != "gpu-oom":
            return
        peak = max(activity.peaks)
        assumption = (
            f"This depends on the size of a CUDA context, taken as {context.mib} MiB "
            f"({context.seen}, {context.source})"
        )
        if failure:
            without = self._attempt(replace(self._spec, simulated=replace(host, context_bytes=0)))
            if without.failure and without.failure.cause == "gpu-oom":
                yield "It also runs out with no memory taken by the CUDA context."
            else:
                yield f"{assumption}: with none it gets further."
        else:
            if activity.saw("gpu-oom"):
                yield "Memory ran out on the way, and the framework or the script carried on."
            if activity.saw("jit"):
                yield "A real driver would first compile its PTX, which can take minutes."
            if estimate := activity.detail("estimate"):
                yield f"Its peak has an upper estimate of {estimate}."
            left = self._card.memory - host.held_back - peak
            if left < host.context_bytes:
                yield f"{assumption}: only {format_size(left)} was left."
        sizes = gpus.memory_sizes(self._spec.target.gpu or "")
        if len(sizes) > 1 and (failure or peak > sizes[0]):
            sold = " and ".join(f"{size >> 30}GB" for size in sizes)
            yield f"The model is sold with {sold}; the target's `gpu` may name either."


def on_simulated_cards(launch: Launch, host: SimulatedHost, library: Path) -> Launch:
    """Give a command the host's cards."""
    folder = launch.folder.with_name("cards")
    host.install(folder, library)
    (folder / "nvidia-smi").write_text(_NVIDIA_SMI)
    (folder / "nvidia-smi").chmod(0o755)
    variables = dict(launch.variables)
    for name, first in (("LD_PRELOAD", LIBRARY), ("LD_LIBRARY_PATH", folder), ("PATH", folder)):
        variables[name] = f"{first}:{variables[name]}" if name in variables else str(first)
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(len(host.cards))))
    variables["REPROMATRIX_DEVICE"] = "cuda"
    variables["REPROMATRIX_SIMULATED"] = "1"
    return replace(launch, variables=variables)


def note_gpu_use(seen: Attempt, host: SimulatedHost) -> None:
    activity = _activity(seen, host)
    seen.gpu_used = activity.launches > 0 or activity.saw("allocated")
    seen.gpu_evidence = None if seen.gpu_used else "it never used its simulated GPU"


def _activity(seen: Attempt, host: SimulatedHost) -> Activity:
    return read_activity(seen.output.with_name("cards"), len(host.cards))


def as_simulated(host: SimulatedHost, output: CellOutput) -> CellOutput:
    """A package that fails to build fails the cell, but that is no measurement on its GPU."""
    if output.result.status != "fail":
        return output
    simulation = Simulation(
        outcome="build-failure",
        evidence=output.result.evidence or "",
        hardware=host.describe(),
        result=output.result,
    )
    return _output(output.result.cell, simulation, output.log)


def _output(cell: str, simulation: Simulation, log: bytes | None) -> CellOutput:
    return CellOutput(Result(cell=cell, status="not-run", simulation=simulation), log)


def _is_about_cuda(failure: Failure) -> bool:
    return failure.cause in _GPU_CAUSES or bool(_NAMES_CUDA.search(failure.evidence))
