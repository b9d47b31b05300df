"""Running one cell in environments that the matrix does not list."""

import contextlib
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from repromatrix.causes.classify import TAIL_CHARACTERS
from repromatrix.disk.files import digest, own_dir, write_durably
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.lock import LockedEnvironment, LockFile
from repromatrix.environments.request import EnvironmentRequest, request_of, variants_with_pytest
from repromatrix.errors import HarnessError, ReproMatrixError
from repromatrix.matrix.load import Matrix
from repromatrix.model import Cell, Result, Variant
from repromatrix.results.side_by_side import Differences, differing
from repromatrix.results.table import cause_or_exception
from repromatrix.run.spec import CellSpec, SpecFactory
from repromatrix.run.worker import Worker
from repromatrix.util.progress import Progress


class FlakyError(ReproMatrixError):
    """One environment gave two outcomes, so no search can be trusted."""

    exit_status = 1


@dataclass(frozen=True)
class Trial:
    """Holds the result of running the case in one environment."""

    label: str
    result: Result
    lock: LockedEnvironment | None = None
    spec: CellSpec | None = None
    log: str = ""
    overridden: bool = False  # installed although another package's requirements exclude it
    implied: bool = False  # not run, because the trials on both sides have the same packages


def unavailable(label: str, why: object) -> Trial:
    return Trial(label, Result(cell="", status="unavailable", evidence=str(why)))


def outcome_of(result: Result) -> str:
    return f"fail {cause_or_exception(result)}" if result.status == "fail" else result.outcome


def variant_with(variant: Variant, **changes: Any) -> Variant:
    # Not `model_copy`, which would carry the cached selector keys over.
    return Variant.model_validate(variant.model_dump() | changes)


def lock_differences(old: LockedEnvironment, new: LockedEnvironment) -> Differences:
    """Compare conda and index packages separately, since names such as `tzdata` clash."""
    conda = differing(*({p.name: p.version for p in lock.conda} for lock in (old, new)))
    index = differing(*({p.name: p.version for p in lock.packages} for lock in (old, new)))
    return dict(sorted((conda | index).items()))


@dataclass
class TrialRunner:
    """Runs the steps of one search. An environment runs once, however many steps resolve to it."""

    worker: Worker
    logs: Path
    progress: Progress
    # The result and the log of each environment that was tried.
    results: dict[str, tuple[Result, str]] = field(default_factory=dict, init=False)
    _numbers: Iterator[int] = field(default_factory=lambda: itertools.count(1), init=False)

    def lock_request(
        self, request: EnvironmentRequest, seed: LockedEnvironment | None, *, fresh: bool = False
    ) -> LockedEnvironment:
        """Resolve a request. Unless `fresh`, cache it, so a second search gets the same lock."""
        from repromatrix.environments.resolve import resolve

        key = digest([str(request.folder), request.key, seed and seed.key])
        kept = own_dir() / "bisect" / f"{key}.json"
        if not fresh:
            with contextlib.suppress(OSError, ValueError):
                return LockedEnvironment.model_validate_json(kept.read_bytes())
        with self.progress.task(key, f"locking {request.title}"):
            locked = resolve(request, seed)
        if not fresh:
            write_durably(kept, locked.model_dump_json().encode())
        return locked

    def run_spec(self, label: str, spec: CellSpec, environment: EnvironmentSpec) -> Trial:
        """Raises on an `error` and on a `flaky`, since either could mislead the search."""
        spec = replace(spec, label=label, environment=environment)
        key = f"{spec.cell_id} {environment.key}"
        if key not in self.results:
            self.results[key] = self._measure(spec)
        result, log = self.results[key]
        return _require_usable(Trial(label, result, environment.locked, spec, log))

    def again(self, trial: Trial) -> Trial:
        assert trial.spec
        return _require_usable(replace(trial, result=self._measure(trial.spec)[0]))

    def control(self, trial: Trial, speed: int) -> Result:
        """Run a trial once more, with its clock at this speed."""
        assert trial.spec
        spec = trial.spec.as_control(speed, trial.result.seconds or 0)
        return _require_usable(replace(trial, result=self._measure(spec)[0])).result

    def _measure(self, spec: CellSpec) -> tuple[Result, str]:
        output = self.worker.run(spec)
        if output.log is not None:
            name = f"{next(self._numbers):02}-{re.sub(r'[^A-Za-z0-9.]+', '-', spec.label)[:60]}"
            write_durably(self.logs / f"{name}.log", output.log)
        self.progress.say(f"{spec.label}: {outcome_of(output.result)}")
        files = {"records": output.records, "traces": output.traces}
        result = output.result.model_copy(update={k: tuple(map(str, v)) for k, v in files.items()})
        return result, (output.log or b"")[-TAIL_CHARACTERS:].decode(errors="replace")


@dataclass
class CellTrials(TrialRunner):
    """Runs a matrix's cells with other variants."""

    matrix: Matrix
    lock_file: LockFile  # read, and never written
    specs: SpecFactory
    backend: str

    def request(self, cell: Cell, variant: Variant) -> EnvironmentRequest:
        with_pytest = cell.variant in variants_with_pytest(self.matrix.plan)
        return request_of(variant, self.matrix.folder, with_pytest)

    def stored_lock(self, cell: Cell) -> LockedEnvironment | None:
        variant = self.matrix.plan.variants[cell.variant]
        return self.lock_file.contents.environments.get(self.request(cell, variant).key)

    def own_lock(self, cell: Cell) -> LockedEnvironment:
        """Return the lock that `run` would use for the cell now."""
        variant = self.matrix.plan.variants[cell.variant]
        return self.stored_lock(cell) or self.lock(cell, variant, None, fresh=True)

    def lock(
        self, cell: Cell, variant: Variant, seed: LockedEnvironment | None, *, fresh: bool = False
    ) -> LockedEnvironment:
        return self.lock_request(self.request(cell, variant), seed, fresh=fresh)

    def run(self, label: str, cell: Cell, variant: Variant, lock: LockedEnvironment) -> Trial:
        spec = replace(self.specs.make(cell, None, self.backend), variant=variant)
        return self.run_spec(label, spec, EnvironmentSpec.of(self.request(cell, variant), lock))


def _require_usable(trial: Trial) -> Trial:
    if trial.result.status == "flaky":
        raise FlakyError(f"{trial.label} is flaky: {trial.result.evidence}")
    if trial.result.status == "error":
        raise HarnessError(f"{trial.label} could not be run: {trial.result.evidence}")
    return trial
