"""Finding the wheels for an argument of `check`: a file, a pinned release or a range."""

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal

from more_itertools import map_reduce, unique_justseen
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from repromatrix.errors import UnavailableError, UsageError
from repromatrix.model import PredictedOutcome, Prediction, Wheel
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.releases import WheelLink, list_releases
from repromatrix.predict.builds import main_architectures, number_of
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import wheel_at, wheel_behind

# A search gives up on a GPU after this many releases in a row with no code as new as the GPU.
GIVE_UP_AFTER = 3


@dataclass(frozen=True)
class WheelPrediction:
    """Holds the prediction for one wheel on one GPU and driver."""

    wheel: Wheel
    hardware: Hardware
    prediction: Prediction


@dataclass
class CheckResult:
    """Holds the predictions for one argument of `check`."""

    asked: str
    predictions: list[WheelPrediction] = field(default_factory=list)  # newest release first
    searched: bool = False  # a range was searched, up to each GPU's first compatible release
    given_up: list[Hardware] = field(default_factory=list)


@dataclass(frozen=True)
class SetVerdict:
    """Holds the prediction for a set of packages as one environment."""

    outcome: PredictedOutcome | Literal["dependency-conflict"]
    reason: str
    packages: dict[str, str]  # the versions of those at fault, or else of all
    changes: dict[str, str] = field(default_factory=dict)  # versions that mend it


class NoWheelError(UsageError):
    """The index has the project, but no wheel of it that fits."""


@dataclass(frozen=True)
class Checker:
    """Finds the wheels that an argument of `check` stands for, and predicts each."""

    hardware: Sequence[Hardware]
    python: str | None = None
    deep: bool = False
    every: str | None = None
    on_read: Callable[[str], None] = lambda _: None

    def check(self, asked: str) -> CheckResult:
        if is_wheel_path(asked):
            self.on_read(asked)
            wheel = wheel_at(Path(asked).expanduser(), deep=self.deep)
            return CheckResult(asked, [self._predict_file(wheel, h) for h in self.hardware])
        requirement = parse_requirement(asked)
        pinned = is_pinned(requirement.specifier)
        result = CheckResult(asked, searched=not (pinned or self.every))
        by_machine = map_reduce(self.hardware, lambda hardware: hardware.machine)
        for machine, hosts in by_machine.items():
            try:
                links = links_for(requirement, self.python, machine)
            except NoWheelError:
                if not self._has_wheel(requirement, "aarch64" if machine == "x86_64" else "x86_64"):
                    raise
                result.predictions += [_without_wheel(requirement, host) for host in hosts]
                continue
            if self.every == "minor":
                links = list(unique_justseen(links, lambda link: link.version.release[:2]))
            if result.searched:
                self._search(result, links, hosts)
            else:
                wheels = self._wheels(links[:1] if pinned else links)
                result.predictions += [self._predict(w, host) for w in wheels for host in hosts]
        return result

    def _predict(self, wheel: Wheel, hardware: Hardware) -> WheelPrediction:
        """An extension also needs the framework that it pins, whose default build pip takes."""
        prediction = predict_wheel(wheel, hardware)
        if wheel.pins and "+" not in wheel.version and prediction.outcome == "compatible":
            pinned = _default_build(wheel.pins, self.python, hardware.machine)
            other = pinned and predict_wheel(pinned, hardware)
            if other and other.outcome != "compatible":
                reason = (
                    f"Its own kernels load, but it works only with another build of {wheel.pins} "
                    f"than the index's, which is {other.outcome}: {other.reason}"
                )
                prediction = Prediction(outcome="unknown", reason=reason)
        return WheelPrediction(wheel, hardware, prediction)

    def _predict_file(self, wheel: Wheel, hardware: Hardware) -> WheelPrediction:
        """A file for Arm implies an Arm host, which any card fits, unless --arch says otherwise."""
        built_for = re.search(r"linux\w*_(x86_64|aarch64)", wheel.file)
        host_is_known = hardware.arch or hardware.machine == "aarch64"
        if built_for and host_is_known and built_for[1] != hardware.machine:
            reason = f"It is for {built_for[1]}, and does not install on {hardware.machine}."
            return WheelPrediction(wheel, hardware, Prediction(outcome="unknown", reason=reason))
        return WheelPrediction(wheel, hardware, predict_wheel(wheel, hardware))

    def _has_wheel(self, requirement: Requirement, machine: str) -> bool:
        try:
            return bool(links_for(requirement, self.python, machine))
        except NoWheelError:
            return False

    def _wheels(self, links: list[WheelLink]) -> Iterator[Wheel]:
        for link in links:
            self.on_read(link.file.filename)
            yield wheel_behind(link, deep=self.deep)

    def _search(self, result: CheckResult, links: list[WheelLink], hosts: list[Hardware]) -> None:
        misses = dict.fromkeys(hosts, 0)  # releases in a row that predate each GPU
        for wheel in self._wheels(links):
            for hardware in list(misses):
                checked = self._predict(wheel, hardware)
                result.predictions.append(checked)
                misses[hardware] = misses[hardware] + 1 if _predates_gpu(wheel, hardware) else 0
                if checked.prediction.outcome == "compatible" or hardware.conflict:
                    del misses[hardware]
                elif misses[hardware] == GIVE_UP_AFTER and wheel.file != links[-1].file.filename:
                    result.given_up.append(hardware)
                    del misses[hardware]
            if not misses:
                break


def predict_release(pin: str, hardware: Hardware, python: str | None = None) -> WheelPrediction:
    """Predict a release such as `torch==2.5.1`, or a wheel's path."""
    return Checker([hardware], python).check(pin).predictions[0]


def newest_compatible(
    requirement: str, hardware: Hardware, python: str | None = None
) -> WheelPrediction | None:
    predictions = Checker([hardware], python).check(requirement).predictions
    return next((found for found in predictions if found.prediction.outcome == "compatible"), None)


def links_for(requirement: Requirement, python: str | None, machine: str) -> list[WheelLink]:
    """Return one wheel for each release that the requirement accepts, newest first."""
    wanted = requirement.specifier
    try:
        releases = list_releases(requirement.name, own_index(requirement), machine=machine)
    except UnavailableError as error:
        raise UsageError(f"{error} Check the name, or give a wheel's path.") from None
    pinned = is_pinned(wanted)
    usable = [
        link
        for release in releases
        for link in release.wheels
        if (pinned or not link.file.is_yanked) and (not python or link.fits(python))
    ]
    by_version = {link.version: link for link in sorted(usable, key=_preference)}
    versions = list(wanted.filter(by_version))
    if pinned and not versions:  # some builds exist only as post-releases
        versions = [v for v in by_version if wanted.contains(v.base_version) and v.post is not None]
    if not versions:
        near = ", ".join(map(str, sorted(by_version)[-8:])) or "none"
        for_python = f" and Python {python}" if python else ""
        raise NoWheelError(
            f"{requirement} matches no wheel for Linux{for_python}. The newest there are: {near}."
        )
    return [by_version[version] for version in sorted(versions, reverse=True)]


def own_index(requirement: Requirement) -> BuildIndex | None:
    """Return the framework's own index that a pin such as `torch==2.5.1+cu118` points to."""
    label = re.search(r"\+(cu\d+|cpu)\b", str(requirement.specifier))
    index = BuildIndex(label[1]) if label else None
    return index if index and requirement.name in index.names else None


def is_wheel_path(asked: str) -> bool:
    return asked.endswith(".whl") or "/" in asked or Path(asked).is_file()


@cache
def _default_build(pin: str, python: str | None, machine: str) -> Wheel | None:
    try:
        return wheel_behind(links_for(Requirement(pin), python, machine)[0])
    except UsageError:  # the index lacks it, so the user has it from elsewhere
        return None


def _without_wheel(requirement: Requirement, hardware: Hardware) -> WheelPrediction:
    version = str(requirement.specifier).removeprefix("==")
    reason = (
        f"It has no wheel for {hardware.machine}, so it must be built from source there. "
        "If the host has another kind of CPU, give --arch."
    )
    absent = Wheel(file="", name=requirement.name, version=version)
    return WheelPrediction(absent, hardware, Prediction(outcome="unknown", reason=reason))


def parse_requirement(asked: str) -> Requirement:
    try:
        requirement = Requirement(asked)
    except InvalidRequirement:
        raise UsageError(
            f"'{asked}' is neither a wheel's path nor a requirement. "
            'Write it as torch==2.5.1, or "torch>=2,<2.6".'
        ) from None
    requirement.name = requirement.name.lower()
    return requirement


def is_pinned(wanted: SpecifierSet) -> bool:
    return any(clause.operator in ("==", "===") and "*" not in clause.version for clause in wanted)


def _preference(link: WheelLink) -> tuple[bool, bool, str]:
    """Rank a release's wheels. All have the same GPU code, so prefer this Python's."""
    ours = link.fits(f"{sys.version_info.major}.{sys.version_info.minor}")
    return ours, "-any." not in link.file.filename, link.file.filename


def _predates_gpu(wheel: Wheel, hardware: Hardware) -> bool:
    """Check whether this release has no machine code as new as the GPU's generation."""
    majors = [number_of(arch) // 10 for arch in main_architectures(wheel).sass]
    return max(majors, default=0) < (hardware.capability or 10) // 10
