"""Running the script with the Python and the wheels of one day."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from repromatrix.environments.build import EnvironmentSpec
from repromatrix.environments.lock import LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest, request_of
from repromatrix.errors import UnavailableError, UsageError
from repromatrix.model import Package, Prediction, Variant
from repromatrix.packages.frameworks import framework_of
from repromatrix.packages.releases import Release
from repromatrix.predict.rules import Hardware
from repromatrix.store.runs import now
from repromatrix.tools.bisect.trials import Trial, TrialRunner, unavailable, variant_with
from repromatrix.tools.check.wheels import newest_compatible, predict_release
from repromatrix.tools.find.calendar import PYTHON, Calendar, Held, pythons_of
from repromatrix.tools.find.failures import Diagnosis, diagnose
from repromatrix.tools.find.subject import ANY, Subject
from repromatrix.util.versions import major_minor, name_of

# `find --gpu`: keeping to the builds that are predicted to load on a GPU and a driver.


# An older release may mend these. It does not help where a wheel has no GPU code, or is unreadable.
_DOES_NOT_LOAD = ("kernel-mismatch", "driver-mismatch")


class GpuBuilds:
    """Predicts each framework's build in a lock. Without hardware, it allows all."""

    def __init__(self, hardware: Hardware | None) -> None:
        self.hardware = hardware
        # For each package, the newest release that was ruled out, and why.
        self.ruled_out: dict[str, tuple[str, str]] = {}

    def predictions(self, lock: LockedEnvironment) -> dict[str, Prediction]:
        found = {}
        for package in lock.packages if self.hardware else ():
            if self.hardware and framework_of(package.name):
                pin = f"{package.name}=={package.version}"
                try:
                    found[package.name] = predict_release(pin, self.hardware).prediction
                except UsageError as error:  # it has no wheel to read
                    found[package.name] = Prediction(outcome="unknown", reason=str(error))
        return found

    def older_builds(self, lock: LockedEnvironment) -> dict[str, str]:
        """For each build that would not load, return a bound on the newest one that would."""
        older = {}
        for name, prediction in self.predictions(lock).items():
            if self.hardware and prediction.outcome in _DOES_NOT_LOAD:
                version = lock.versions()[name]
                self.ruled_out.setdefault(name, (version, prediction.reason))
                found = newest_compatible(f"{name}<{version.partition('+')[0]}", self.hardware)
                if found is None:
                    raise UnavailableError(
                        f"{name} {version} would not load on {self.hardware.gpu}, nor would an "
                        f"older release. {prediction.reason}"
                    )
                older[name] = f"<={found.wheel.version}"
        return older


_MOST_CONFLICTS = 3
_MOST_NAMED = 4


@dataclass(frozen=True)
class Attempt:
    """Holds one day's trial, and what its failure shows."""

    day: str
    held: Held
    trial: Trial
    diagnosis: Diagnosis

    @property
    def passed(self) -> bool:
        return self.trial.result.status == "pass"

    def versions(self) -> dict[str, str]:
        """Return the index's packages, and Python, without a build's label."""
        lock = self.trial.lock
        if lock is None:
            return {}
        packages = {package.name: package.version.partition("+")[0] for package in lock.packages}
        return packages | {PYTHON: major_minor(lock.versions()[PYTHON])}


class AttemptRunner:
    """Makes and remembers the attempts of one search."""

    def __init__(self, subject: Subject, trials: TrialRunner, builds: GpuBuilds) -> None:
        self._subject, self._trials, self.builds = subject, trials, builds
        self._variant = subject.spec.variant
        request = self._request(self._variant)
        self.calendar = Calendar(request.options, now()[:10])
        self.asked = sorted({name_of(line) for line in request.requirements})
        self.pinned = set(request.pinned_names())
        self._sources = request.source_names()  # which the index's namesakes must not replace
        self._listed = [Requirement(line) for line in request.requirements]
        self.added: list[str] = []  # packages that a failure showed to be missing
        self.made: list[Attempt] = []
        self._compiled = set(self.asked)  # names that may have compiled wheels

    @property
    def runs(self) -> int:
        return len(self._trials.results)

    def attempt(self, day: str, held: Held) -> Attempt:
        """Run the script, and again for as long as it lacks a known package."""
        while True:
            trial = self._trial(day, held)
            attempt = Attempt(day, held, trial, diagnose(trial, self._subject.spec.files.folder))
            missing = attempt.diagnosis.missing
            if not missing or missing in (*self.asked, *self.added, *self._sources):
                self.made.append(attempt)
                return attempt
            self.added.append(missing)

    def _trial(self, day: str, held: Held) -> Trial:
        try:
            variant, request, lock = self._lock(day, held)
            while older := self.builds.older_builds(lock):
                held = {**held, **older}
                variant, request, lock = self._lock(day, held)
        except UnavailableError as error:
            self._trials.progress.say(f"{day}: unavailable")
            return unavailable(day, error)
        versions = lock.versions()
        named = [
            name
            for name in (*held, *self.asked, *self.added)
            if name != PYTHON and name in versions
        ]
        parts = [f"{name} {versions[name]}" for name in dict.fromkeys(named)][:_MOST_NAMED]
        label = ", ".join([f"{day}: Python {variant.python}", *parts])
        spec = replace(self._subject.spec, variant=variant)
        return self._trials.run_spec(label, spec, EnvironmentSpec.of(request, lock).for_one_run())

    def _lock(self, day: str, held: Held) -> tuple[Variant, EnvironmentRequest, LockedEnvironment]:
        """Lock the day's packages for the newest Python that they have wheels for."""
        variant = self._variant_of(day, held)
        allowed = (p for p in pythons_of(day) if self._subject.pythons.contains(f"{p}.99"))
        pythons = list(SpecifierSet(held.get(PYTHON, "")).filter(allowed))
        wanted = list(self._newest_releases(self._request(variant), day))
        problems: list[str] = []
        for position, python in enumerate(pythons):
            older = pythons[position + 1 :]
            if _need_an_older_python(wanted, python, older):
                continue
            variant = variant_with(variant, python=python)
            try:
                request, lock = self._lock_with_wheels(variant, day)
            except UnavailableError as error:
                problems.append(str(error))
                # An old setup.py may well build with an older Python. A conflict seldom goes.
                if sum("Failed to" not in problem for problem in problems) == _MOST_CONFLICTS:
                    break
                continue
            wanted += self._to_be_built(lock)
            if not _need_an_older_python(wanted, python, older):
                return variant, request, lock
        raise UnavailableError(problems[0] if problems else f"No Python of {day} is allowed.")

    def _variant_of(self, day: str, held: Held) -> Variant:
        packages = {name: Package(name=name, wanted=ANY) for name in self.added}
        packages |= self._variant.packages
        # A package that did not exist yet may well be optional. If not, the script will say so.
        for name in [name for name, package in packages.items() if package.wanted == ANY]:
            if self.calendar.releases(name) and not self.calendar.releases(name, day):
                del packages[name]
        for name in held.keys() - {PYTHON}:
            package = packages.get(name) or self._as_listed(name)
            wanted = ",".join(part for part in (package.wanted, held[name]) if part != ANY)
            packages[name] = package.model_copy(update={"wanted": wanted})
        as_of = None if day == self.calendar.today else day
        return variant_with(self._variant, packages=packages, as_of=as_of)

    def _as_listed(self, name: str) -> Package:
        """An entry in `packages` replaces a file's line, so it must keep its bounds and extras."""
        same = [r for r in self._listed if name_of(r.name) == name]
        bounds = [str(r.specifier) for r in same if r.specifier and not r.marker]
        extras = sorted({extra for r in same for extra in r.extras})
        return Package(name=name, wanted=",".join(bounds) or ANY, extras=tuple(extras))

    def _lock_with_wheels(
        self, variant: Variant, day: str
    ) -> tuple[EnvironmentRequest, LockedEnvironment]:
        """Take an older wheel over a newer source distribution, which may compile for an hour."""
        plain, python = self._request(variant), str(variant.python)
        # uv gives the first lines their newest versions, and NumPy's would hold TensorFlow back.
        in_order = sorted(plain.requirements, key=lambda line: not framework_of(name_of(line)))
        while True:
            names = self._compiled - set(plain.pinned_names())
            options = [
                f"--only-binary {name}"
                for name in sorted(names)
                if any(
                    r.is_compiled and r.has_wheel_for(python)
                    for r in self.calendar.releases(name, day)
                )
            ]
            request = plain.changed(options=(*plain.options, *options), requirements=in_order)
            lock = self._trials.lock_request(request, None, fresh=variant.as_of is None)
            known = set(self._compiled)
            self._compiled |= {p.name for p in lock.packages if p.is_compiled or not p.has_wheel}
            if all(package.has_wheel or package.name in known for package in lock.packages):
                return request, lock

    def _newest_releases(self, request: EnvironmentRequest, day: str) -> Iterator[Release]:
        pinned = request.pinned_names()
        for line in request.requirements:
            name, specifier = name_of(line), Requirement(line).specifier
            releases = self.calendar.releases(name, None if name in pinned else day)
            yield from [release for release in releases if release.version in specifier][-1:]

    def _to_be_built(self, lock: LockedEnvironment) -> Iterator[Release]:
        for package in lock.packages:
            if not package.has_wheel:
                releases = self.calendar.releases(package.name)
                yield from (r for r in releases if str(r.version) == package.version)

    def _request(self, variant: Variant) -> EnvironmentRequest:
        spec = self._subject.spec
        return request_of(variant, spec.files.folder, spec.case.is_pytest)


def _need_an_older_python(releases: Sequence[Release], python: str, older: Sequence[str]) -> bool:
    lacking = (release for release in releases if not release.has_wheel_for(python))
    return any(release.has_wheel_for(other) for release in lacking for other in older)
