"""`doctor`: show what this host can run, what is missing, and how to fix it."""

import contextlib
import dataclasses
import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table
from rich.text import Text

from repromatrix.backends.base import Diagnosis
from repromatrix.backends.reaper import reaping
from repromatrix.backends.registry import Backends
from repromatrix.cli.console import console_for
from repromatrix.cli.options import JsonOption, ResultsOption, existing_matrix, open_store
from repromatrix.disk.filelock import has_locks
from repromatrix.disk.files import cache_dir
from repromatrix.environments.provider import open_matrix
from repromatrix.hardware.inventory import inventory, refusal
from repromatrix.model import Plan, Target
from repromatrix.util.text import count, one_line
from repromatrix.util.units import format_size

ENOUGH_DISK = 20 << 30  # three CUDA environments may be built at once, of up to 6 GB each
_MARKS = {True: ("ok", "green"), False: ("lacks", "bold yellow"), None: ("untried", "dim")}


def command(
    file: Annotated[
        Path | None,
        typer.Option("-f", "--file", metavar="MATRIX", help="Also check this matrix's targets."),
    ] = None,
    results: ResultsOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what this host can run, what it lacks, and how to get it."""
    matrix_path = existing_matrix(file)
    plan = open_matrix(matrix_path)[0].plan if matrix_path else None
    diagnoses = list(_examine(plan, results or open_store(file, None).root))
    if as_json:
        print(json.dumps({"findings": list(map(dataclasses.asdict, diagnoses))}, indent=1))
        return
    grid = Table.grid(padding=(0, 2))
    for diagnosis in diagnoses:
        detail = Text(one_line(diagnosis.detail), overflow="fold")
        if diagnosis.fix:
            detail.append(f"\nFix: {one_line(diagnosis.fix)}", "cyan")
        grid.add_row(Text(diagnosis.topic, "bold"), Text(*_MARKS[diagnosis.ok]), detail)
    console_for(sys.stdout).print(grid)
    if not matrix_path:
        print("There is no matrix file here, so no targets were tried. Name one with -f.")


def _examine(plan: Plan | None, results: Path) -> Iterator[Diagnosis]:
    if sys.platform != "linux" or not has_locks():
        fix = "Use a Linux host, a container or WSL. `report`, `explain` and `check` work here."
        yield Diagnosis("system", False, "Running cells needs Linux", fix)
        return
    yield from _gpus()
    places = {cache_dir(): "set REPROMATRIX_CACHE", results: "name one with --results"}
    with reaping() as reaper:
        for backend in Backends(reaper):
            yield from backend.diagnose()
            places |= backend.disks()
    yield from _disks(places)
    if plan:
        yield from _targets(plan)


def _gpus() -> Iterator[Diagnosis]:
    found = inventory()
    if found.driver:
        yield Diagnosis("driver", True, found.driver)
    if found.fault:
        yield Diagnosis("driver", False, found.fault, "Run nvidia-smi; if it fails too, reboot.")
    alike = Counter((gpu.name, gpu.capability, gpu.memory) for gpu in found.gpus)
    for (name, capability, memory), number in alike.items():
        architecture = f"sm_{capability}, " if capability else ""
        yield Diagnosis("gpu", True, f"{number} x {name} ({architecture}{format_size(memory)})")
    if not found.gpus and not found.fault:
        yield Diagnosis("gpu", False, found.absence.reason, found.absence.fix)


def _disks(places: dict[Path, str]) -> Iterator[Diagnosis]:
    devices = set()
    for path, move in places.items():
        with contextlib.suppress(OSError):  # we may not be allowed to read Docker's folder
            existing = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
            if (device := existing.stat().st_dev) not in devices:
                devices.add(device)
                free = shutil.disk_usage(existing).free
                fix = None if free >= ENOUGH_DISK else f"Free some, or for a larger disk {move}."
                yield Diagnosis("disk", not fix, f"{format_size(free)} free at {path}", fix)


def _targets(plan: Plan) -> Iterator[Diagnosis]:
    for name, target in plan.targets.items():
        reasons = Counter(refusal(plan, cell) for cell in plan.cells if cell.target == name)
        topic, cells = f"target {name}", count(reasons.total(), "cell")
        if why := next(filter(None, reasons), None):
            yield Diagnosis(
                topic, False, f"serves {reasons[None]} of {cells}: {why}", _fix_for(target)
            )
        elif reasons:
            yield Diagnosis(topic, True, f"serves its {cells}")


def _fix_for(target: Target) -> str:
    assert target.gpu
    if inventory().matching(target.gpu):
        if inventory().has_driver(target.driver):
            return "Run those cells on a host with more GPUs of one model."
        return f"Install driver {target.driver}, or change the target. A container cannot."
    driver = f" and driver {target.driver}" if target.driver else ""
    return f"Run it on a host with {'a GPU' if target.gpu == 'any' else target.gpu}{driver}."
