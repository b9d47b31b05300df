"""The page of `check`. Every answer is worked out here, and its script only looks them up."""

import datetime
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from more_itertools import map_reduce, unique_everseen
from packaging.version import Version

from repromatrix.disk.files import load_data
from repromatrix.errors import ReproMatrixError, UsageError
from repromatrix.model import FrozenModel, PredictedOutcome, Prediction, Wheel
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.releases import WheelLink, list_releases
from repromatrix.predict.rules import Hardware, predict_wheel
from repromatrix.predict.wheels import wheel_behind
from repromatrix.report.page.document import Interned, render_document
from repromatrix.tools.check.wheels import is_wheel_path, own_index, parse_requirement
from repromatrix.util.text import one_line

# The builds that the page of `check` chooses from; see `data/catalog.yaml`.


class Source(FrozenModel):
    """Names a distribution on one index, as a row of `data/catalog.yaml` does."""

    read: str
    install: str | None = None
    index: str | None = None

    @property
    def label(self) -> str:
        return f"{self.read} for {self.index}" if self.index else self.read


@dataclass(eq=False)
class Build:
    """Stands for one release of a source, on one kind of CPU. Its wheel is read when needed."""

    source: Source
    links: list[WheelLink]  # for each Python; they have the same GPU code
    on_read: Callable[[str], None]
    _predicted: dict[Hardware, Prediction] = field(default_factory=dict)  # each Python asks again

    @property
    def version(self) -> Version:
        return self.links[0].version

    @property
    def command(self) -> str:
        words = ["pip", "install", f"{self.name}=={self.version}"]
        if self.source.index:
            words += ["--index-url", BuildIndex(self.source.index).public_url()]
        return shlex.join(words)

    @property
    def name(self) -> str:
        return self.source.install or parse_requirement(self.source.read).name

    def fits(self, python: str) -> bool:
        return any(link.fits(python) for link in self.links)

    def predict(self, hardware: Hardware) -> Prediction:
        if isinstance(self._wheel, str):
            return Prediction(outcome="unknown", reason=f"It could not be read. {self._wheel}")
        if hardware not in self._predicted:
            self._predicted[hardware] = predict_wheel(self._wheel, hardware)
        return self._predicted[hardware]

    @cached_property
    def _wheel(self) -> Wheel | str:
        """The wheel, or why it could not be read."""
        ours = f"3.{sys.version_info.minor}"  # the one that a plain `check` may have cached
        link = max(self.links, key=lambda link: (link.fits(ours), link.file.filename))
        self.on_read(link.file.filename)
        try:
            return wheel_behind(link)
        except ReproMatrixError as error:
            return str(error)


@dataclass
class Shelf:
    """Holds one framework's builds for each kind of CPU, newest first."""

    title: str
    sources: Sequence[Source]
    note: str | None = None
    builds: dict[str, list[Build]] = field(default_factory=dict)
    unread: dict[Source, ReproMatrixError] = field(default_factory=dict)

    def list_builds(self, machines: Sequence[str], on_read: Callable[[str], None]) -> None:
        for machine in machines:
            found: list[Build] = []
            for source in (source for source in self.sources if source not in self.unread):
                try:
                    found += [Build(source, links, on_read) for links in _releases(source, machine)]
                except ReproMatrixError as error:
                    self.unread[source] = error
            self.builds[machine] = sorted(found, key=_public_version, reverse=True)


def shelves_for(requirements: Sequence[str]) -> list[Shelf]:
    """Return a shelf for each distribution that is asked for, or else for each framework."""
    if not requirements:
        catalog = load_data("catalog.yaml")
        return [
            Shelf(title, [Source(**row) for row in rows], catalog["notes"].get(title))
            for title, rows in catalog["frameworks"].items()
        ]
    by_name = map_reduce(map(_source, requirements), lambda s: parse_requirement(s.read).name)
    return [Shelf(name, sources) for name, sources in by_name.items()]


def usual_drivers() -> list[str]:
    return list(map(str, load_data("catalog.yaml")["drivers"]))


def _source(asked: str) -> Source:
    if is_wheel_path(asked):
        raise UsageError(
            f"{asked}: the page offers what its readers can install from an index. "
            'Give a requirement such as "torch>=2", or another --format.'
        )
    requirement = parse_requirement(asked)
    index, extras = own_index(requirement), ",".join(sorted(requirement.extras))
    install = f"{requirement.name}[{extras}]" if extras else None
    return Source(read=asked, install=install, index=index.label if index else None)


def _releases(source: Source, machine: str) -> list[list[WheelLink]]:
    """Return the wheels of each release in the source's range, newest first."""
    requirement = parse_requirement(source.read)
    index = BuildIndex(source.index) if source.index else None
    releases = list_releases(requirement.name, index, machine=machine)
    links = (link for release in releases for link in release.wheels if not link.file.is_yanked)
    by_version = map_reduce(links, lambda link: link.version)
    return [by_version[v] for v in sorted(requirement.specifier.filter(by_version), reverse=True)]


def _public_version(build: Build) -> Version:
    return Version(build.version.public)


def last_patches(builds: Sequence[Build]) -> list[Build]:
    """Keep the newest of each source's minor versions."""
    return list(unique_everseen(builds, lambda build: (build.source, build.version.release[:2])))


# Choosing a framework's newest build that should load, for a GPU, a driver and a Python.


_BEST_FIRST: tuple[PredictedOutcome, ...] = ("compatible", "jit", "unknown")


@dataclass(frozen=True)
class Candidate:
    """Holds a build with its prediction, which is None if it has no wheel for the Python."""

    build: Build
    prediction: Prediction | None
    outgrew_gpu: bool = False  # it needs a newer driver than the GPU can have


@dataclass(frozen=True)
class Choice:
    """Holds the build to install, if any is not ruled out, and those that were passed over."""

    chosen: Candidate | None
    passed_over: tuple[Candidate, ...]


class Chooser:
    """Chooses among one framework's builds, which are listed newest first."""

    def __init__(self, builds: Sequence[Build], python: str) -> None:
        fitting = last_patches([build for build in builds if build.fits(python)])
        shown = {*fitting, *last_patches(builds)}
        self._builds = {build: build in fitting for build in builds if build in shown}

    def choose(self, hardware: Hardware) -> Choice:
        tried: list[Candidate] = []
        for build, fits in self._builds.items():
            tried.append(_candidate(build, hardware) if fits else Candidate(build, None))
            if tried[-1].prediction and tried[-1].prediction.outcome == "compatible":
                break
        for outcome in _BEST_FIRST:
            for position, candidate in enumerate(tried):
                if candidate.prediction and candidate.prediction.outcome == outcome:
                    return Choice(candidate, tuple(tried[:position]))
        return Choice(None, tuple(tried))


def _candidate(build: Build, hardware: Hardware) -> Candidate:
    """Blame the driver only where a newer one would help."""
    prediction = build.predict(hardware)
    if prediction.outcome == "driver-mismatch":
        upgraded = build.predict(replace(hardware, driver=None))
        if upgraded.outcome in ("kernel-mismatch", "driver-mismatch"):
            return Candidate(build, upgraded, upgraded.outcome == "driver-mismatch")
    return Candidate(build, prediction)


_USUAL_PYTHON = "3.12"


class _Answers:
    """Packs choices for the page. A step is some builds that share an outcome and a reason."""

    def __init__(self) -> None:
        self.texts = Interned[str]()
        self.steps = Interned[tuple[int, ...]]()  # the texts of its builds, outcome and reason
        # The step that is chosen, the text of its command, and the steps that were passed over.
        self.answers = Interned[tuple[int | None, int | None, tuple[int, ...]]]()

    def add(self, choice: Choice, python: str) -> int:
        alike = map_reduce(choice.passed_over, lambda candidate: candidate.prediction)
        passed_over = tuple(self._step(candidates, python) for candidates in alike.values())
        if choice.chosen is None:
            return self.answers.index((None, None, passed_over))
        command = self.texts.index(choice.chosen.build.command)
        return self.answers.index((self._step([choice.chosen], python), command, passed_over))

    def _step(self, candidates: Sequence[Candidate], python: str) -> int:
        prediction = candidates[0].prediction
        outcome: str = prediction.outcome if prediction else "no-wheel"
        if candidates[0].outgrew_gpu:
            outcome = "outgrew-gpu"
        reason = prediction.reason if prediction else f"It has no wheel for Python {python}."
        by_name = map_reduce(candidates, lambda c: c.build.name, lambda c: str(c.build.version))
        builds = "; ".join(f"{name} {', '.join(versions)}" for name, versions in by_name.items())
        texts = (self.texts.index(one_line(text)) for text in (builds, outcome, reason))
        return self.steps.index(tuple(texts))


def render(
    shelves: Sequence[Shelf],
    cards: Sequence[Hardware],
    drivers: Sequence[str],
    pythons: Sequence[str],
) -> str:
    # Cards of one capability on one kind of host have the same answers.
    kinds = map_reduce(cards, lambda card: (card.capability, card.machine))
    answers, hosts = _Answers(), []
    choosers = {
        (machine, python): [Chooser(shelf.builds[machine], python) for shelf in shelves]
        for machine in {card.machine for card in cards}
        for python in pythons
    }
    for capability, machine in kinds:
        by_driver: dict[str, Any] = {}
        for driver in (None, *drivers):
            hardware = Hardware("this GPU", capability, driver, machine)
            by_driver[driver or ""] = hardware.conflict or {
                python: [answers.add(c.choose(hardware), python) for c in choosers[machine, python]]
                for python in pythons
            }
        hosts.append({"capability": capability, "machine": machine, "drivers": by_driver})
    data = {
        "frameworks": list(map(_about, shelves)),
        "cards": {card.gpu: n for n, alike in enumerate(kinds.values()) for card in alike},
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
        cards=map_reduce(sorted(cards, key=_by_name), _group, lambda card: card.gpu),
        drivers=drivers,
        pythons=pythons,
        usual_python=_USUAL_PYTHON if _USUAL_PYTHON in pythons else pythons[-1],
        shelves=shelves,
        today=datetime.datetime.now(datetime.timezone.utc).date(),
    )


def _about(shelf: Shelf) -> dict[str, Any]:
    read = [source.label for source in shelf.sources if source not in shelf.unread]
    unread = [
        f"the index {source.index}" if source.index else source.read for source in shelf.unread
    ]
    return {"title": shelf.title, "note": shelf.note, "read": read, "unread": unread}


def _group(card: Hardware) -> str:
    """Most visitors know their card by its name, and not by its generation."""
    if re.match(r"GTX? |RTX [2-9]0[5-9]0|TITAN|MX", card.gpu):
        return "GeForce"
    if re.match(r"RTX |Quadro|T\d{3}", card.gpu):
        return "Workstation"
    return "Data centre and others"


def _by_name(card: Hardware) -> tuple[str, str]:
    return _group(card), re.sub(r"\d+", lambda digits: digits[0].zfill(5), card.gpu)
