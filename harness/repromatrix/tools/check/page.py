"""The page of `check`: each framework's newest build that should load, by GPU, driver and Python.

Every answer is worked out here, and the page's script only looks them up.
"""

import datetime
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, NamedTuple

from more_itertools import map_reduce, unique_everseen
from packaging.version import Version

from repromatrix.disk.files import load_data
from repromatrix.errors import ReproMatrixError, UnavailableError, UsageError
from repromatrix.model import Wheel
from repromatrix.packages.frameworks import BuildIndex
from repromatrix.packages.pythons import python_of
from repromatrix.packages.releases import WheelLink
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import wheel_behind
from repromatrix.report.page.document import Interned, render_document
from repromatrix.tools.check.checker import (
    NoWheelError,
    OnRead,
    is_wheel_path,
    matching_wheels,
    own_index,
    parse_requirement,
)
from repromatrix.util.text import one_line

_OLDEST_MINOR = 9
_USUAL_PYTHON = "3.12"
_BEST_FIRST = ("compatible", "jit", "unknown")


@dataclass(frozen=True)
class CatalogRow:
    """A distribution on one index. `data/catalog.yaml` explains the fields."""

    read: str
    install: str | None = None
    index: str | None = None

    @property
    def label(self) -> str:
        return f"{self.read} for {self.index}" if self.index else self.read


class Verdict(NamedTuple):
    outcome: str  # a key of OUTCOMES in `check.js`
    reason: str


@dataclass(eq=False)
class Build:
    """One release of a row, on one kind of CPU. Its wheel is read only when it is needed."""

    row: CatalogRow
    name: str  # what to install
    machine: str
    links: list[WheelLink]  # for each Python
    on_read: OnRead

    @property
    def version(self) -> Version:
        return self.links[0].version

    @property
    def command(self) -> str:
        words = ["pip", "install", f"{self.name}=={self.version}"]
        if self.row.index:
            words += ["--index-url", BuildIndex(self.row.index).public_url()]
        return shlex.join(words)

    @cached_property
    def wheel(self) -> Wheel | ReproMatrixError:
        self.on_read(self.links[0].file.filename)
        try:
            return wheel_behind(self.links[0])
        except ReproMatrixError as error:
            return error

    def fits(self, python: str) -> bool:
        return any(link.fits(python) for link in self.links)


@dataclass(eq=False)
class FrameworkBuilds:
    title: str
    rows: list[CatalogRow]
    note: str | None = None
    builds: list[Build] = field(default_factory=list)  # newest first
    unread: dict[CatalogRow, ReproMatrixError] = field(default_factory=dict)

    def list_builds(self, machines: set[str], on_read: OnRead) -> None:
        for row in self.rows:
            requirement = parse_requirement(row.read)
            name = row.install or requirement.name
            index = BuildIndex(row.index) if row.index else None
            for machine in machines:
                try:
                    for links in matching_wheels(requirement, machine, index=index):
                        self.builds.append(Build(row, name, machine, links, on_read))
                except NoWheelError:
                    continue
                except ReproMatrixError as error:
                    self.unread[row] = error
                    break
        self.builds.sort(key=lambda build: Version(build.version.public), reverse=True)

    def about(self) -> dict[str, Any]:
        read = [row.label for row in self.rows if row not in self.unread]
        unread = [f"the index {row.index}" if row.index else row.read for row in self.unread]
        return {"title": self.title, "note": self.note, "read": read, "unread": unread}


def render(
    requirements: Sequence[str],
    cards: Sequence[Hardware],
    drivers: Sequence[str],
    python: str | None,
    on_read: OnRead,
) -> str:
    """With no requirement, driver or Python, the page offers all."""
    frameworks = _frameworks_for(requirements)
    for framework in frameworks:
        framework.list_builds({card.machine for card in cards}, on_read)
    _report_unread(frameworks, must_be_whole=bool(requirements))
    pythons = [python] if python else _pythons_offered(frameworks)
    drivers = drivers or [str(driver) for driver in load_data("catalog.yaml")["drivers"]]

    answers, host_of_card = _Answers(), {}
    hosts: list[dict[str, Any]] = []
    # Cards of one capability on one kind of host have the same answers.
    kinds = map_reduce(cards, lambda card: (card.capability, card.machine))
    for (capability, machine), alike in kinds.items():
        for card in alike:
            host_of_card[card.gpu] = len(hosts)
        by_driver = {}
        for driver in ("", *drivers):
            hardware = Hardware("this GPU", capability, driver or None, machine)
            by_driver[driver] = hardware.conflict or {
                python: answers.add(frameworks, python, hardware) for python in pythons
            }
        hosts.append({"capability": capability, "machine": machine, "drivers": by_driver})
    data = {
        "frameworks": [framework.about() for framework in frameworks],
        "cards": host_of_card,
        "hosts": hosts,
        "texts": answers.texts.values(),
        "steps": answers.steps.values(),
        "answers": answers.answers.values(),
    }
    return render_document(
        "check.html",
        styles=["check"],
        scripts=["check"],
        data=data,
        cards=map_reduce(sorted(host_of_card, key=_menu_order), _menu_group),
        drivers=drivers,
        pythons=pythons,
        usual_python=_USUAL_PYTHON if _USUAL_PYTHON in pythons else pythons[-1],
        frameworks=frameworks,
        today=datetime.datetime.now(datetime.timezone.utc).date(),
    )


def _frameworks_for(requirements: Sequence[str]) -> list[FrameworkBuilds]:
    """Return one for each distribution that is asked for, or else those of the catalog."""
    catalog = load_data("catalog.yaml")
    frameworks: dict[str, FrameworkBuilds] = {}
    for asked in requirements:
        if is_wheel_path(asked):
            raise UsageError(
                f"{asked}: the page offers what its readers can install from an index. "
                'Give a requirement such as "torch>=2", or another --format.'
            )
        requirement = parse_requirement(asked)
        name, index = requirement.name, own_index(requirement)
        extras = ",".join(sorted(requirement.extras))
        row = CatalogRow(
            asked, f"{name}[{extras}]" if extras else name, index.label if index else None
        )
        frameworks.setdefault(name, FrameworkBuilds(name, [])).rows.append(row)
    if not requirements:
        for title, listed in catalog["frameworks"].items():
            rows = [CatalogRow(**fields) for fields in listed]
            frameworks[title] = FrameworkBuilds(title, rows, catalog["notes"].get(title))
    return list(frameworks.values())


def _report_unread(frameworks: list[FrameworkBuilds], *, must_be_whole: bool) -> None:
    """An index that is down leaves a gap, which the page names. With no build there is no page."""
    errors: dict[CatalogRow, ReproMatrixError] = {}
    for framework in frameworks:
        errors |= framework.unread
    empty = [framework for framework in frameworks if not framework.builds]
    if empty == frameworks or (must_be_whole and (errors or empty)):
        if not errors:
            asked = empty[0].rows[0].read
            raise UsageError(f"{asked} matches no wheel for Linux. Widen the range.")
        error, *_ = errors.values()
        if isinstance(error, UnavailableError):
            raise UsageError(f"{error} Check the name.")
        raise error
    for row, error in errors.items():
        print(f"Not read: {row.label}. {error}", file=sys.stderr)


def _pythons_offered(frameworks: list[FrameworkBuilds]) -> list[str]:
    """Offer every Python up to today's usual one, or up to a newer one that some wheel names."""
    minors = [Version(python_of()).minor]
    for framework in frameworks:
        for build in framework.builds:
            filenames = " ".join(link.file.filename for link in build.links)
            minors += map(int, re.findall(r"-cp3(\d+)-", filenames))
    return [f"3.{minor}" for minor in range(_OLDEST_MINOR, max(minors) + 1)]


class _Answers:
    """Chooses builds, and packs the choices. A step is some builds that share a verdict."""

    def __init__(self) -> None:
        self.texts = Interned[str]()
        self.steps = Interned[tuple[int, ...]]()  # the texts of its builds, outcome and reason
        # The step that is chosen, the text of its command, and the steps that were passed over.
        self.answers = Interned[tuple[int | None, int | None, tuple[int, ...]]]()

    def add(self, frameworks: list[FrameworkBuilds], python: str, hardware: Hardware) -> list[int]:
        """Return the position of each framework's answer."""
        return [self._answer(_try_builds(each, python, hardware)) for each in frameworks]

    def _answer(self, tried: dict[Build, Verdict]) -> int:
        possible = [build for build in tried if tried[build].outcome in _BEST_FIRST]
        chosen = min(possible, key=lambda b: _BEST_FIRST.index(tried[b].outcome), default=None)
        newer = defaultdict(list)
        for build, verdict in tried.items():
            if build is chosen:
                break
            newer[verdict].append(build)
        passed_over = tuple(self._step(builds, verdict) for verdict, builds in newer.items())
        if chosen is None:
            return self.answers.index((None, None, passed_over))
        command = self.texts.index(chosen.command)
        return self.answers.index((self._step([chosen], tried[chosen]), command, passed_over))

    def _step(self, builds: list[Build], verdict: Verdict) -> int:
        by_name = map_reduce(builds, lambda build: build.name, lambda build: str(build.version))
        names = "; ".join(f"{name} {', '.join(versions)}" for name, versions in by_name.items())
        texts = [self.texts.index(one_line(text)) for text in (names, *verdict)]
        return self.steps.index(tuple(texts))


def _try_builds(
    framework: FrameworkBuilds, python: str, hardware: Hardware
) -> dict[Build, Verdict]:
    """Go from the newest build backwards, up to the first that is compatible."""
    tried = {}
    for build, fits in _shortlist(framework, hardware.machine, python).items():
        if fits:
            tried[build] = _verdict(build, hardware)
        else:
            tried[build] = Verdict("no-wheel", f"It has no wheel for Python {python}.")
        if tried[build].outcome == "compatible":
            break
    return tried


@cache
def _shortlist(framework: FrameworkBuilds, machine: str, python: str) -> dict[Build, bool]:
    """Keep each minor version's last patch, and its last for this Python. Say which fit it."""
    builds = [build for build in framework.builds if build.machine == machine]
    fitting = _last_patches([build for build in builds if build.fits(python)])
    shown = fitting | _last_patches(builds)
    return {build: build in fitting for build in builds if build in shown}


def _last_patches(builds: list[Build]) -> set[Build]:
    return set(unique_everseen(builds, lambda build: (build.row, build.version.release[:2])))


@cache
def _verdict(build: Build, hardware: Hardware) -> Verdict:
    if not isinstance(build.wheel, Wheel):
        return Verdict("unknown", f"It could not be read. {build.wheel}")
    prediction = predict_wheel(build.wheel, hardware)
    # Blame the driver only where a newer one would help.
    if prediction.outcome == "driver-mismatch":
        upgraded = predict_wheel(build.wheel, replace(hardware, driver=None))
        if upgraded.outcome == "driver-mismatch":
            return Verdict("outgrew-gpu", upgraded.reason)
        if upgraded.outcome == "kernel-mismatch":
            prediction = upgraded
    return Verdict(prediction.outcome, prediction.reason)


def _menu_group(card: str) -> str:
    """Most visitors know their card by its name, and not by its generation."""
    if re.match(r"GTX? |RTX [2-9]0[5-9]0|TITAN|MX", card):
        return "GeForce"
    if re.match(r"RTX |Quadro|T\d{3}", card):
        return "Workstation"
    return "Data centre and others"


def _menu_order(card: str) -> tuple[str, str]:
    return _menu_group(card), re.sub(r"\d+", lambda digits: digits[0].zfill(5), card)
