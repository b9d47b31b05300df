"""Running one cell in environments that the matrix does not list."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from repromatrix.causes.classify import TAIL_CHARACTERS
from repromatrix.disk.files import digest, own_dir, write_durably
from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.lock import LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest, request_of
from repromatrix.environments.resolve import resolve
from repromatrix.errors import HarnessError, ReproMatrixError
from repromatrix.model import Result, Variant
from repromatrix.results.checks import cause_or_exception
from repromatrix.run.spec import CellSpec
from repromatrix.run.worker import Worker
from repromatrix.util.progress import Progress

_NO_LOCK = LockedEnvironment(conda=())


class FlakyError(ReproMatrixError):
    """One environment gave two outcomes, so no search can be trusted."""

    exit_status = 1


@dataclass(frozen=True)
class Trial:
    """The result of running the case in one environment. The result's paths are absolute."""

    label: str
    result: Result
    lock: LockedEnvironment = _NO_LOCK
    spec: CellSpec | None = None  # None if nothing could be locked
    log: str = ""
    lacks_wheel: bool = False  # not tried, since it would have to be compiled
    implied: bool = False  # not run, since the trials on both sides have the same packages

    @classmethod
    def unavailable(cls, label: str, why: object, lacks_wheel: bool = False) -> "Trial":
        result = Result(cell="", status="unavailable", evidence=str(why))
        return cls(label, result, lacks_wheel=lacks_wheel)

    @property
    def variant(self) -> Variant:
        assert self.spec
        return self.spec.variant

    @property
    def passed(self) -> bool:
        return self.result.status == "pass"

    @property
    def evidence(self) -> str:
        return self.result.evidence or ""

    @property
    def outcome(self) -> str:
        """The status, with a failure's cause, or else its exception's class."""
        if self.result.status == "fail":
            return f"fail {cause_or_exception(self.result)}"
        return self.result.outcome


class TrialRunner:
    """Runs the steps of one search. An environment runs once, however many steps resolve to it."""

    def __init__(self, worker: Worker, logs: Path, progress: Progress) -> None:
        self._worker, self.logs, self.progress = worker, logs, progress
        self.tried: dict[str, Trial] = {}  # by cell and environment
        self._log_numbers = itertools.count(1)

    def lock(
        self, request: EnvironmentRequest, seed: LockedEnvironment | None, fresh: bool = False
    ) -> LockedEnvironment:
        """Resolve a request. Unless `fresh`, cache it, so a second search gets the same lock."""
        key = digest([str(request.folder), request.key, seed.key if seed else None])
        cached = own_dir() / "bisect" / f"{key}.json"
        if not fresh:
            with contextlib.suppress(OSError, ValueError):
                return LockedEnvironment.model_validate_json(cached.read_bytes())
        with self.progress.task(key, f"locking {request.title}"):
            locked = resolve(request, seed)
        if not fresh:
            write_durably(cached, locked.model_dump_json().encode())
        return locked

    def run(self, spec: CellSpec, again: bool = False) -> Trial:
        """Raises on an `error` and on a `flaky`, since either could mislead the search."""
        assert spec.environment
        key = f"{spec.cell_id} {spec.environment.key}"
        trial = self.tried.get(key)
        if again or trial is None:
            trial = self._measure(spec)
            self.tried.setdefault(key, trial)
        if trial.result.status == "flaky":
            raise FlakyError(f"{spec.label} is flaky: {trial.evidence}")
        if trial.result.status == "error":
            raise HarnessError(f"{spec.label} could not be run: {trial.evidence}")
        return replace(trial, label=spec.label, lock=spec.environment.locked, spec=spec)

    def _measure(self, spec: CellSpec) -> Trial:
        output, log = self._worker.run(spec), ""
        if output.log is not None:
            name = re.sub("[^A-Za-z0-9.]+", "-", spec.label)[:60]
            write_durably(self.logs / f"{next(self._log_numbers):02}-{name}.log", output.log)
            log = output.log[-TAIL_CHARACTERS:].decode(errors="replace")
        files = {
            "records": tuple(map(str, output.records)),
            "traces": tuple(map(str, output.traces)),
        }
        trial = Trial(spec.label, output.result.model_copy(update=files), log=log)
        self.progress.say(f"{spec.label}: {trial.outcome}")
        return trial


@dataclass(frozen=True)
class CellRunner:
    """Locks and runs one cell with other variants than its own."""

    trials: TrialRunner
    spec: CellSpec
    with_pytest: bool
    matrix_locks: Mapping[str, LockedEnvironment]  # by request

    @property
    def stored_lock(self) -> LockedEnvironment | None:
        return self.matrix_locks.get(self.request(self.spec.variant).key)

    def request(self, variant: Variant) -> EnvironmentRequest:
        return request_of(variant, self.spec.files.folder, self.with_pytest)

    def lock(
        self, variant: Variant, seed: LockedEnvironment | None, fresh: bool = False
    ) -> LockedEnvironment:
        return self.trials.lock(self.request(variant), seed, fresh)

    def run(self, label: str, variant: Variant, lock: LockedEnvironment) -> Trial:
        environment = EnvironmentSpec.of(self.request(variant), lock)
        return self.trials.run(
            replace(self.spec, label=label, variant=variant, environment=environment)
        )


def variant_with(variant: Variant, **changes: Any) -> Variant:
    # Not `model_copy`, which would carry the cached selector keys over.
    return Variant.model_validate(variant.model_dump() | changes)
