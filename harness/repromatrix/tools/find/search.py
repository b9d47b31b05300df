"""The search of `find`: back in time to a day that works, and then forward as far as it can go."""

import itertools
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from packaging.version import Version

from repromatrix.causes.tracebacks import without_paths
from repromatrix.environments.export import Export, cut_notice
from repromatrix.tools.find.attempts import Attempt, AttemptRunner, GpuBuilds
from repromatrix.tools.find.calendar import PYTHON, Held, spread
from repromatrix.util.text import one_line

# The answer of `find`, as JSON and as a requirements file.


_WHY_NONE = {
    "needs-data": "It needs a file that is not there. Provide that, and search again.",
    "needs-arguments": "It needs arguments or input. Give its arguments after --.",
    "needs-network": "It needs a network. Make it a case with `network: true`, and search on that.",
    "needs-gpu": "It needs a GPU. Search on a host that has one, with --gpu.",
    "needs-python-2": "It was written for Python 2, and cells need 3.6 or newer.",
    "unknown-module": (
        "It imports a module whose package is not known, and a guessed name is never installed. "
        "Name the package in a file, and give that as --requirements."
    ),
    "timeout": "It did not end in time. Raise --timeout, or make the script shorter.",
    "out-of-memory": "It runs out of memory. Search on a larger host, or make the script smaller.",
    "fails-everywhere": "It fails on old and new versions alike, so the fault may be its own.",
    "gave-up": "It fails in many ways. Pin what you know with --requirements, and search again.",
}


@dataclass(frozen=True)
class Blocker:
    """Says what keeps the script from running on anything newer, or from running at all."""

    reason: str
    evidence: str
    package: str | None = None
    works: str | None = None
    fails: str | None = None  # a version, or without a package a day

    @property
    def text(self) -> str:
        if self.reason in _WHY_NONE:
            return _WHY_NONE[self.reason]
        if self.package is None:
            return (
                f"Some packages may be able to move further. With all as of {self.fails}, it fails:"
            )
        verb = "is predicted not to load" if self.reason == "does-not-load" else "fails"
        return f"{self.package} stays at {self.works}. With {self.fails}, it {verb}:"


@dataclass
class FindResult:
    """Holds the attempt that passed, or else the one that got furthest."""

    attempt: Attempt
    blockers: list[Blocker]
    notes: list[str] = field(default_factory=list)

    @classmethod
    def found(
        cls,
        best: Attempt,
        broken_by: Mapping[str, Attempt],
        *,
        last_failure: Attempt | None = None,
    ) -> "FindResult":
        """`last_failure` is that of a later day, for which no package could be blamed."""
        works = best.versions()
        blockers = [
            Blocker(
                "newer-fails", _evidence(failing), name, works.get(name), failing.versions()[name]
            )
            for name, failing in broken_by.items()
        ]
        if last_failure:
            blockers.append(Blocker("newer-fails", _evidence(last_failure), fails=last_failure.day))
        return cls(best, blockers)

    @classmethod
    def none_found(cls, furthest: Attempt, reason: str) -> "FindResult":
        return cls(furthest, [Blocker(reason, _evidence(furthest))])

    def add_predictions(self, builds: GpuBuilds) -> None:
        """Say which builds the GPU ruled out, and what is only predicted of those that passed."""
        trial, versions = self.attempt.trial, self.attempt.versions()
        if not (builds.hardware and self.attempt.passed and trial.lock):
            return
        held_back = {blocker.package for blocker in self.blockers}
        self.blockers += [
            Blocker("does-not-load", why, name, versions[name], version)
            for name, (version, why) in builds.ruled_out.items()
            if name in versions.keys() - held_back
        ]
        if not trial.result.observed.gpu:
            self.notes.append(
                f"It ran on the CPU, and not on {builds.hardware.gpu}. Predicted there:"
            )
            self.notes += [
                f"{name} {versions[name]}: {prediction.outcome}. {prediction.reason}"
                for name, prediction in builds.predictions(trial.lock).items()
            ] or ["nothing, for it has no GPU framework."]

    def export(self) -> Export | None:
        """Return the environment that passed, with its indexes and its git and local packages."""
        spec = self.attempt.trial.spec
        if not (self.attempt.passed and spec and spec.environment):
            return None
        request = spec.environment.request
        # The search adds these for itself. With every version pinned, they change nothing.
        options = [line for line in request.options if not line.startswith("--only-binary")]
        return Export(request.changed(options=options), spec.environment.locked, {})

    def document(self, runs: int) -> dict[str, Any]:
        found, lock = self.attempt.passed, self.attempt.trial.lock
        export = self.export()
        return {
            "found": found,
            "python": self.attempt.versions()[PYTHON] if found else None,
            "as_of": self.attempt.day if found else None,
            "packages": {p.name: p.version for p in lock.packages} if found and lock else {},
            "sources": export.source_lines() if export else [],
            "runs": runs,
            "blockers": [asdict(blocker) for blocker in self.blockers],
        }


def render(result: FindResult, name: str, facts: Sequence[str]) -> str:
    """Write a requirements file. It has only comments, unless something passed."""
    lines = [f"# {line}".rstrip() for line in _comments(result, one_line(name), facts)]
    if export := result.export():
        installed = export.pip_lines()
        notices = [*export.left_out_of_requirements(), cut_notice("\n".join(installed))]
        lines += [*(f"# {notice}" for notice in notices if notice), *installed]
    return "\n".join(lines) + "\n"


def _comments(result: FindResult, name: str, facts: Sequence[str]) -> Iterator[str]:
    attempt = result.attempt
    if attempt.passed:
        python = attempt.versions()[PYTHON]
        yield f"{name} passes on Python {python}, with these packages as of {attempt.day}."
    else:
        yield f"No versions were found on which {name} passes."
    for blocker in result.blockers:
        yield from _wrapped(blocker.text)
        yield from _wrapped(blocker.evidence, "    ")
    if not attempt.passed and attempt.trial.lock:
        yield from _wrapped(f"It got that far as of {attempt.trial.label}.")
    for note in result.notes:
        yield from _wrapped(note)
    yield from map(one_line, facts)


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(
        one_line(text), 98, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False
    )


def _evidence(attempt: Attempt) -> str:
    evidence = attempt.trial.result.evidence or attempt.trial.result.outcome
    return without_paths(evidence)


USUAL_RUNS = 12  # after this many environments, nothing newer is looked for
MOST_RUNS = 20  # after this many, a search that has found nothing gives up
_STEPS_BACK = 3  # so a plain bug costs four environments, with today's


class Finder:
    """Searches the days, guided by how far the script gets and by what its failures name."""

    def __init__(self, attempts: AttemptRunner) -> None:
        self._attempts, self._calendar = attempts, attempts.calendar
        self._cleared: set[str] = set()  # suspects that turned out not to be at fault

    def run(self) -> FindResult:
        for attempt in self._going_back():
            if attempt.passed:
                return self._going_forward(attempt)
            if attempt.diagnosis.dead_end:
                return FindResult.none_found(attempt, attempt.diagnosis.dead_end)
            if len(self._attempts.made) >= MOST_RUNS:
                return FindResult.none_found(self._furthest(), "gave-up")
        return FindResult.none_found(self._furthest(), "fails-everywhere")

    def _going_back(self) -> Iterator[Attempt]:
        newest = self._attempts.attempt(self._calendar.today, {})
        yield newest
        for day in self._steps_back(newest):
            yield self._attempts.attempt(day, {})
        while not self._is_a_plain_bug() and (between := self._next_day()):
            yield self._attempts.attempt(between, {})
        # Its author may have had one package much older than the others.
        for older, newer in [] if self._is_a_plain_bug() else self._gaps()[:2]:
            old = older.versions()
            if held := {n: f"<={old[n]}" for n in _bounds(newer.diagnosis.suspects, older, newer)}:
                yield self._attempts.attempt(newer.day, held)

    def _steps_back(self, newest: Attempt) -> list[str]:
        """Spread a few days over the life of the packages that the failure names."""
        first, today = self._calendar.first_day(self._attempts.asked), self._calendar.today
        days: list[str] = []
        for names, patches in itertools.product(self._circles([newest]), (False, True)):
            if len(days) < _STEPS_BACK:
                days = sorted(
                    {*days, *self._calendar.eves(names, first, today, patches=patches, held={})}
                )
        return spread(days, _STEPS_BACK, today)

    def _is_a_plain_bug(self) -> bool:
        """Whether the failure that got furthest looks like one that no version has a part in."""
        furthest = self._furthest().diagnosis
        alike = [a for a in self._attempts.made if a.diagnosis.signature == furthest.signature]
        return furthest.may_be_a_bug and (furthest.is_raised_by_user or len(alike) > 1)

    def _furthest(self) -> Attempt:
        return max(self._attempts.made, key=lambda a: (a.diagnosis.progress, a.day))

    def _gaps(self) -> list[tuple[Attempt, Attempt]]:
        """List neighbours that fail in two ways, for it may pass between them, likeliest first."""
        by_day = sorted((a for a in self._attempts.made if not a.held), key=lambda a: a.day)
        gaps = [
            (older, newer)
            for older, newer in itertools.pairwise(by_day)
            if older.diagnosis.signature != newer.diagnosis.signature
        ]
        return sorted(gaps, key=_promise, reverse=True)

    def _next_day(self) -> str | None:
        for older, newer in self._gaps():
            names = self._circles([older, newer])[0]
            if days := self._calendar.eves(names, older.day, newer.day, patches=False, held={}):
                return days[len(days) // 2]
        return None

    def _going_forward(self, best: Attempt) -> FindResult:
        """Find what breaks it next, hold that back, and let all else be as new as it can."""
        made, today, held = self._attempts.made, self._calendar.today, best.held
        later = [attempt for attempt in made if attempt.day > best.day and attempt.held == held]
        failing = min(later, key=lambda attempt: attempt.day, default=None)
        same_day = next(attempt for attempt in made if attempt.day == best.day)
        broken_by = dict.fromkeys(held, same_day)  # for each held package, the failure it caused
        if failing is None and best.day != today:
            failing = self._attempts.attempt(today, held)
            best = failing if failing.passed else best
        while failing and not failing.passed:
            best, failing = self._narrow(best, failing, held)
            moved = (_bounds(names, best, failing) for names in self._circles([failing]))
            bounds = next(filter(None, moved), None)
            if bounds is None or self._attempts.runs >= USUAL_RUNS:
                return FindResult.found(best, broken_by, last_failure=failing)
            newest = self._attempts.attempt(today, {**held, **bounds})
            if not newest.passed and newest.diagnosis.signature == failing.diagnosis.signature:
                self._cleared |= bounds.keys()  # holding them back changed nothing
                continue
            broken_by |= dict.fromkeys(bounds, failing)
            held, failing = newest.held, newest
            best = newest if newest.passed else best
        return FindResult.found(best, broken_by)

    def _narrow(self, passing: Attempt, failing: Attempt, held: Held) -> tuple[Attempt, Attempt]:
        # The last run is kept for today's packages, with the blamed ones held back.
        while self._attempts.runs < USUAL_RUNS - 1:
            rose = (list(_bounds(names, passing, failing)) for names in self._circles([failing]))
            names = next(filter(None, rose), self._circles([failing])[0])
            ends = passing.day, failing.day
            if days := self._calendar.eves(names, *ends, patches=False, held=held):
                day = days[len(days) // 2]
            elif days := self._calendar.eves(names, *ends, patches=True, held=held):
                day = days[0]  # most breaks come with a series' first release
            else:
                break
            attempt = self._attempts.attempt(day, held)
            passing, failing = (attempt, failing) if attempt.passed else (passing, attempt)
        return passing, failing

    def _circles(self, failures: Sequence[Attempt]) -> list[list[str]]:
        """List whom to suspect: those that the failures name, then all that was asked for."""
        named = [name for attempt in failures for name in attempt.diagnosis.suspects]
        asked = [*self._attempts.asked, *self._attempts.added]
        fixed = self._attempts.pinned | self._cleared
        circles = (
            [name for name in names if name not in fixed] for names in (named, asked, [PYTHON])
        )
        return list(filter(None, circles)) or [[]]


def _promise(gap: tuple[Attempt, Attempt]) -> tuple[list[tuple[int, ...]], str]:
    """Rank a gap by how far the script gets at its ends, and then by how recent it is."""
    return sorted((end.diagnosis.progress for end in gap), reverse=True), gap[1].day


def _bounds(names: Iterable[str], older: Attempt, newer: Attempt) -> dict[str, str]:
    """Bound each of these that rose between two attempts, to keep it below the newer's version.

    A pin would miss an old series' later release, such as TensorFlow 1.15, which came after 2.0.
    """
    old, new = older.versions(), newer.versions()
    both = (name for name in names if name in old and name in new)
    return {name: f"<{new[name]}" for name in both if Version(old[name]) < Version(new[name])}
