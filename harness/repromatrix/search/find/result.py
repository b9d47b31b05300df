"""The answer of `find`, as JSON and as a requirements file."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from repromatrix.environments.export import Export, cut_notice
from repromatrix.report.grid import one_line
from repromatrix.search.find.attempts import Attempt
from repromatrix.search.find.calendar import PYTHON
from repromatrix.search.find.gpu_builds import GpuBuilds
from repromatrix.search.frames import without_paths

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
