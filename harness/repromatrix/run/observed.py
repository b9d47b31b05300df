"""The software and hardware that were really there when a cell ran."""

import gzip
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any

from repromatrix.backends.base import InstalledPython, Runtime
from repromatrix.causes.facts import Setup
from repromatrix.compare.trace.errors import first_nan
from repromatrix.hardware.inventory import cpu_model, inventory
from repromatrix.model import Gpu, Observed, Setting
from repromatrix.packages.frameworks import cuda_in_name, cuda_runtimes
from repromatrix.run.cell_output import read_entries
from repromatrix.run.outcome import Outcome
from repromatrix.run.redaction import Redactor
from repromatrix.run.spec import CellSpec
from repromatrix.store.traces import BLIND_SPOTS, read_trace
from repromatrix.util.versions import satisfies

# Gathering what a cell's Pythons traced into one file, and reading their settings.


def keep_trace(output: Path, destination: Path, redact: Redactor) -> Path:
    """Write a file even where nothing was traced, since it then says why."""
    hide = cache(redact)
    with gzip.open(destination, "wt", compresslevel=1) as file:
        for entry in _entries(output):
            if "call" in entry:
                entry |= {key: hide(entry[key]) for key in ("path", "class")}
                for group in ("inputs", "outputs", "weights"):
                    entry[group] = {hide(name): number for name, number in entry[group].items()}
            elif "gradient" in entry:
                entry["of"][2] = hide(entry["of"][2])
            file.write(json.dumps(entry, separators=(",", ":")) + "\n")
    return destination


def _entries(output: Path) -> Iterator[dict[str, Any]]:
    if not (output / "torch-loaded").exists():
        yield {"unseen": "error" if (output / "settings").exists() else "no-torch"}
    for path in sorted(output.glob("trace-*")):
        with path.open("rb") as lines:
            try:
                yield from map(json.loads, lines)
            except ValueError:
                yield {"unseen": "torn"}


def trace_notes(case: str, traces: Sequence[Path]) -> Iterator[str]:
    """Say what the first repeat's trace leaves open, and where it first has a NaN."""
    for trace in map(read_trace, traces[:1]):
        blind = (text for name, text in BLIND_SPOTS.items() if name in trace.unseen)
        for text in filter(None, (trace.gap, *blind, first_nan(trace))):
            yield f"in a traced cell of {case}, {text}."


def read_settings(output: Path) -> dict[str, Setting]:
    """Take those of the first Python to exit, since a launcher outlives its workers."""
    return next(read_entries(output / "settings"), {})


def setup_of(spec: CellSpec, runtime: Runtime, gpus: Sequence[Gpu]) -> Setup:
    installed = runtime.installed
    cuda = _cuda(spec, installed)
    cards = spec.simulated.cards if spec.simulated else gpus
    host = spec.simulated or (inventory() if gpus else None)
    return Setup(
        python=installed.python,
        packages=dict(sorted(installed.packages.items())),
        cuda=None if cuda == "none" else cuda,
        gpu=cards[0].name if cards else None,
        capability=cards[0].capability if cards else None,
        driver=host.driver if host else None,
    )


def observe(
    spec: CellSpec,
    runtime: Runtime,
    backend: str,
    gpus: Sequence[Gpu],
    repeats: list[Outcome],
    started: str,
) -> Observed:
    setup = setup_of(spec, runtime, gpus)
    used = {repeat.seen.gpu_used for repeat in repeats}
    return Observed(
        **asdict(setup),
        gpu_used=used.pop() if len(used) == 1 else None,
        gpu_evidence=repeats[0].seen.gpu_evidence,
        cpu=cpu_model(),
        backend=backend,
        image=runtime.image,
        time=f"{started[:19]}Z",
        settings=read_settings(repeats[0].seen.output),
    )


def _cuda(spec: CellSpec, installed: InstalledPython) -> str | None:
    """Return the CUDA of the framework's build, or else that of the runtime that is installed."""
    if stated := installed.cuda or next(filter(None, map(cuda_in_name, installed.packages)), None):
        return stated
    asked = spec.variant.cuda
    wheels = sorted(cuda_runtimes(installed.packages).values())
    if asked == "none" or asked in wheels:
        return asked
    from_conda = cuda_runtimes(spec.environment.locked.versions()) if spec.environment else {}
    return next(iter([*wheels, *from_conda.values()]), None)


def driver_notes(runtime: Runtime) -> tuple[str, ...]:
    """The Container Toolkit prefers an image's own driver library if it is of a later branch."""
    own, branch = runtime.installed.compat_driver, (inventory().driver or "0").partition(".")[0]
    if not (runtime.image and own and satisfies(own, f">={int(branch) + 1}")):
        return ()
    return (
        f"{runtime.image} has its own CUDA driver library, {own}, which the Container Toolkit may "
        f"have used in place of the host's {inventory().driver}.",
    )
