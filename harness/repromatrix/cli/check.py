"""`check`: predict whether a wheel loads on a GPU and a driver."""

import io
import os
import platform
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer

from repromatrix.cli.console import console_for, showing_progress
from repromatrix.cli.options import JsonOption
from repromatrix.errors import UnavailableError, UsageError, suggest
from repromatrix.hardware import gpus
from repromatrix.hardware.inventory import inventory
from repromatrix.predict.rules import Hardware
from repromatrix.tools.check import output as checks
from repromatrix.tools.check import page as check_page
from repromatrix.tools.check.page import Shelf, shelves_for, usual_drivers
from repromatrix.tools.check.wheels import Checker, CheckResult, SetVerdict
from repromatrix.util.versions import to_specifier


def command(
    builds: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="WHEEL|REQUIREMENT...", help='A wheel, torch==2.5.1, or a range: "torch>=2".'
        ),
    ] = None,
    gpu: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="A model (T4), a capability (sm_75) or an AWS instance type. May be repeated. "
            "[default: this host's GPUs, or common ones if it has none]",
        ),
    ] = None,
    driver: Annotated[
        list[str] | None,
        typer.Option(metavar="VERSION", help="A driver branch or version. May be repeated."),
    ] = None,
    python: Annotated[
        str | None, typer.Option(metavar="3.N", help="Consider only wheels for this Python.")
    ] = None,
    arch: Annotated[
        Literal["x86_64", "aarch64"] | None,
        typer.Option(help="The host's CPU. [default: that of the GPU's usual host]"),
    ] = None,
    together: Annotated[
        bool, typer.Option("--together", help="Judge the arguments as one environment.")
    ] = False,
    requirements: Annotated[
        list[Path] | None,
        typer.Option(
            "--requirements",
            "-r",
            metavar="FILE",
            help="Judge a requirements file, and the arguments, as one environment.",
        ),
    ] = None,
    env: Annotated[
        str | None,
        typer.Option(
            metavar="PYTHON", help="Judge the packages that this Python has, without running any."
        ),
    ] = None,
    deep: Annotated[
        bool,
        typer.Option(
            "--deep",
            help="Download and scan the whole wheel, instead of reading the architectures "
            "that the framework declares.",
        ),
    ] = False,
    every: Annotated[
        Literal["minor", "release"] | None,
        typer.Option(
            help="For a range, check every minor version or every release, instead of "
            "stopping at the newest that is compatible."
        ),
    ] = None,
    format: Literal["terminal", "markdown", "json", "html"] = "terminal",
    as_json: JsonOption = False,
) -> None:
    """Predict from a wheel whether it will load on a GPU and a driver. Needs no GPU."""
    hardware_list = hardware_for(gpu or [], driver or [], arch)
    if python is not None and not re.fullmatch(r"3\.\d+(\.\d+)?", python):
        raise UsageError(f"--python {python}: write it as 3.11.")
    as_set, as_page = bool(together or requirements or env), format == "html" and not as_json
    if as_set and (every or deep or as_page):
        raise UsageError("--every, --deep and --format html are for single packages, not a set.")
    if as_page:
        cards = dict.fromkeys((h.gpu, h.capability) for h in hardware_list) if gpu else {}
        write_page(builds or [], list(cards), list(map(_driver, driver or [])), python, arch)
        return
    if env and (builds or requirements or python or arch):
        raise UsageError(
            "--env judges what is installed, so it takes no packages, -r, --python or --arch."
        )
    if not (builds or requirements or env):
        raise UsageError("Name a wheel or a requirement, or give -r FILE or --env PYTHON.")
    with showing_progress() as progress:

        def on_read(name: str) -> None:
            if progress.is_live:
                progress.working("check", f"reading {os.path.basename(name)}")

        if as_set:
            from repromatrix.tools.check.package_set import SetJudge
            from repromatrix.tools.check.resolver import read_request

            judge = SetJudge(hardware_list, not (gpu or inventory().gpus), on_read)
            if env:
                results, verdict = judge.judge_installed(env)
            else:
                request = read_request(builds or [], requirements or [])
                results, verdict = judge.judge_request(request, python)
        else:
            checker = Checker(hardware_list, python, deep, every, on_read)
            results, verdict = [checker.check(build) for build in builds or ()], None
    _write(results, verdict, "json" if as_json else format)
    if verdict:
        raise typer.Exit(int(verdict.outcome != "compatible"))
    outcomes = [{p.prediction.outcome for p in result.predictions} for result in results]
    raise typer.Exit(int(any("compatible" not in found for found in outcomes)))


def _write(results: Sequence[CheckResult], verdict: SetVerdict | None, format: str) -> None:
    if format == "json":
        sys.stdout.write(checks.as_json(results, verdict))
    elif format == "markdown":
        command_line = shlex.join(["repromatrix", *sys.argv[1:]])
        sys.stdout.write(checks.as_markdown(results, verdict, command_line))
    else:
        checks.show(results, verdict, console_for(sys.stdout))


def hardware_for(
    gpu_options: Sequence[str], driver_options: Sequence[str], arch: str | None = None
) -> list[Hardware]:
    """Pair each GPU with each driver. The default is this host's GPUs, or common ones."""
    versions: list[str | None] = [_driver(text) for text in driver_options]
    cards: list[tuple[str, int | None]]
    if gpu_options:
        cards = [(n.strip(), _capability(n.strip())) for n in ",".join(gpu_options).split(",")]
    elif own := inventory().gpus:
        cards = [(gpu.name, gpu.capability or gpus.capability_of(gpu.name)) for gpu in own]
        versions = versions or [inventory().driver]
        arch = arch or platform.machine()
    else:
        grid = hardware_for(gpus.common_models(), driver_options, arch)
        return [hardware for hardware in grid if not hardware.conflict] or grid
    return list(
        dict.fromkeys(Hardware(*card, d, arch) for d in versions or [None] for card in cards)
    )


def _capability(name: str) -> int:
    capability = gpus.capability_of(name) or gpus.capability_of(gpus.aws_gpu(name) or "")
    if capability is None:
        raise UsageError(
            f"--gpu {name}: not a known GPU or AWS instance type. "
            f"{suggest(name, gpus.known_models())} Or give its capability, as in sm_86."
        )
    return capability


def _driver(text: str) -> str:
    spelled = text.strip().lower().removeprefix("r")
    try:
        to_specifier(spelled)
    except ValueError:
        spelled = ""
    if not re.fullmatch(r"(\W*\d{3}(\.[\d*]+)*)+", spelled):
        raise UsageError(
            f"--driver {text}: not a driver's version. Write a branch or a version, "
            "as in 535 or 535.104.05: nvidia-smi prints it as 'Driver Version'."
        )
    return spelled


# `check --format html`: the page that says which build to install.


_OLDEST_PYTHON = 9


def write_page(
    builds: Sequence[str],
    cards: Sequence[tuple[str, int | None]],
    drivers: Sequence[str],
    python: str | None,
    arch: str | None,
) -> None:
    """What is left out stands for all: each framework, card, driver and Python."""
    cards = cards or [(model, gpus.capability_of(model)) for model in gpus.known_models()]
    hardware = [Hardware(name, capability, arch=arch) for name, capability in cards]
    shelves = shelves_for(builds)
    with showing_progress() as progress:
        for shelf in shelves:
            shelf.list_builds(
                sorted({card.machine for card in hardware}),
                lambda filename: progress.working("check", f"reading {filename}"),
            )
        _report_unread(shelves, must_be_whole=bool(builds))
        pythons = [python] if python else _pythons_of(shelves)
        page = check_page.render(shelves, hardware, drivers or usual_drivers(), pythons)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # the encoding it declares
    sys.stdout.write(page)


def _report_unread(shelves: Sequence[Shelf], *, must_be_whole: bool) -> None:
    """An index that is down leaves a gap, which the page names. With no build there is no page."""
    errors = {source: error for shelf in shelves for source, error in shelf.unread.items()}
    empty = [shelf for shelf in shelves if not any(shelf.builds.values())]
    if len(empty) == len(shelves) or (must_be_whole and (errors or empty)):
        for error in errors.values():
            if isinstance(error, UnavailableError):
                raise UsageError(f"{error} Check the name.")
            raise error
        raise UsageError(f"{empty[0].sources[0].read} matches no wheel for Linux. Widen the range.")
    for source, error in errors.items():
        print(f"Not read: {source.label}. {error}", file=sys.stderr)


def _pythons_of(shelves: Sequence[Shelf]) -> list[str]:
    """Offer every Python up to 3.14, or up to a newer one that some wheel names."""
    every = (build for shelf in shelves for builds in shelf.builds.values() for build in builds)
    names = " ".join(link.file.filename for build in every for link in build.links)
    minors = [int(minor) for minor in re.findall(r"-cp3(\d+)-", names)]
    newest = max([*minors, 14])
    return [f"3.{minor}" for minor in range(_OLDEST_PYTHON, newest + 1)]
