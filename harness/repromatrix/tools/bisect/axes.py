"""The list of a package's releases that `bisect --package` searches."""

import contextlib
import datetime
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from packaging.version import Version

from repromatrix.causes.tracebacks import missing_module
from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.environments.provider import list_versions
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import UnavailableError, UsageError, suggest
from repromatrix.matrix import values
from repromatrix.matrix.values import is_git, is_path
from repromatrix.model import Cell, Package, Variant
from repromatrix.packages.frameworks import framework_of, plain_name
from repromatrix.packages.modules import providers_of
from repromatrix.packages.releases import Release, dated_releases, first_wheel_day, list_releases
from repromatrix.store.runs import now
from repromatrix.tools.bisect.result import SearchStep
from repromatrix.tools.bisect.trials import (
    CellTrials,
    Trial,
    TrialRunner,
    lock_differences,
    unavailable,
    variant_with,
)
from repromatrix.util.text import list_some
from repromatrix.util.versions import major_minor, name_of, parse_version, satisfies, to_specifier

# The dependencies that a release had on the day that it came out.


def dependencies_of_day(
    trials: TrialRunner,
    request: EnvironmentRequest,
    lock: LockedEnvironment,
    name: str,
    day: str,
    undeclared: Collection[str],
) -> list[IndexPackage]:
    """Resolve the release in `lock` by itself, as of `day`. Return nothing if that fails."""
    own = {name, *undeclared}
    alone = request.changed(
        requirements=[line for line in request.requirements if name_of(line) in own],
        constraints=(),
        sources=(),
        override=(),
        resolution="highest",
        title=f"{name} and its dependencies",
    )
    try:
        needed = trials.lock_request(alone, lock) if _others(lock, name) else lock
    except UnavailableError:
        return []
    return _others_as_of(trials, alone, needed, name, day)


def indirect_of_day(
    trials: TrialRunner, request: EnvironmentRequest, lock: LockedEnvironment, name: str, day: str
) -> list[IndexPackage]:
    """Resolve what the stack's other packages need, as of `day` or else of their own release."""
    listed = {*map(name_of, request.requirements)} - {name}
    kept = [package for package in lock.packages if package.name in listed]
    if not kept or len(kept) == len(_others(lock, name)):
        return []
    days = (
        str(release.day)
        for package in kept
        for release in dated_releases(package.name, request.options)
        if release.version == Version(package.version)
    )
    pins = [f"{package.name}=={package.version}" for package in kept]
    pinned = request.changed(constraints=(*request.constraints, *pins))
    return _others_as_of(trials, pinned, lock, name, max([day, *days]))


def _others_as_of(
    trials: TrialRunner, request: EnvironmentRequest, lock: LockedEnvironment, name: str, day: str
) -> list[IndexPackage]:
    """Resolve the request, whose present answer is `lock`, as of a day."""
    compiled = {package.name for package in _others(lock, name) if package.is_compiled}
    if not _others(lock, name):
        return []
    # This Python may be younger than the release, and its wheels of NumPy then are too.
    python = major_minor(lock.versions()["python"])
    firsts = (first_wheel_day(other, python, request.options) for other in compiled)
    dated = request.changed(as_of=max([day, *filter(None, firsts)]))
    try:
        resolved = trials.lock_request(
            dated, LockedEnvironment(conda=lock.conda, commits=lock.commits)
        )
    except UnavailableError:
        return []
    return [p for p in _others(resolved, name) if p.has_wheel or p.name not in compiled]


def preferring(
    seed: LockedEnvironment, packages: list[IndexPackage], *, only_older: bool
) -> LockedEnvironment:
    """Return a seed that has these packages in place of its own."""
    chosen = {package.name: package for package in seed.packages}
    for package in packages:
        own = chosen.get(package.name)
        if not (only_older and own and Version(own.version) < Version(package.version)):
            chosen[package.name] = package
    return seed.model_copy(update={"packages": tuple(chosen.values())})


def _others(lock: LockedEnvironment, name: str) -> list[IndexPackage]:
    return [package for package in lock.packages if plain_name(package.name) != plain_name(name)]


class ReleaseAxis:
    """Runs a cell with any release of one package."""

    unit = "release"

    def __init__(
        self, trials: CellTrials, cells: Sequence[Cell], name: str, ends: Sequence[str | None]
    ) -> None:
        """`cells` differ only in this package. What it does not need follows the first's lock."""
        self._trials, self.name = trials, name
        self._require_on_an_index(cells)
        self.cell, self._seed = self._first_lockable(cells)
        self._variant = trials.matrix.plan.variants[self.cell.variant]
        self._section = "conda" if name in self._variant.conda else "packages"
        self._python = major_minor(self._seed.versions()["python"])
        self._undeclared: list[str] = []
        known = self._list()
        self._named = [
            None if end is None else self._pick(known, option, end)
            for option, end in zip(("--from", "--to"), ends, strict=True)
        ]
        self._cells = {release.version: c for c in cells if (release := self._of_cell(c, known))}
        self._own = [release for release in known if release.version in self._cells]
        self._releases = [
            release
            for release in known
            if release in (*self._named, *self._own)
            or not (release.yanked or release.version.is_prerelease)
        ]
        self.names = [str(release.version) for release in self._releases]
        self.ends = [self._releases.index(end) if end else None for end in self._named]
        self.own = sorted({self._releases.index(release) for release in self._own})

    def trial(self, position: int) -> Trial:
        release = self._releases[position]
        label = f"{self.name} {release.version}"
        if self._needs_compiling(release) and release not in (*self._named, *self._own):
            return unavailable(label, f"it has no wheel for Python {self._python}")
        variant = self._pinned(release)
        try:
            lock, overridden = self._lock(self.cell, variant, self._seed)
        except UnavailableError as error:
            return unavailable(label, error)
        trial = self._run_on_its_day(label, release, variant, lock)
        trial = trial or self._trials.run(label, self.cell, variant, lock)
        if forgotten := self._forgotten(release, trial):
            self._undeclared.append(forgotten)
            return self.trial(position)
        return replace(trial, overridden=overridden)

    def _run_on_its_day(
        self, label: str, release: Release, variant: Variant, lock: LockedEnvironment
    ) -> Trial | None:
        """Return None if that day's packages are the same, or can no longer be built."""
        seed = self._seed_of_day(release, variant, lock)
        if seed == self._seed:
            return None
        try:
            dated, _ = self._lock(self.cell, variant, seed)
        except UnavailableError:
            return None
        trial = self._trials.run(label, self.cell, variant, dated)
        return None if trial.result.status == "unavailable" else trial

    def _forgotten(self, release: Release, trial: Trial) -> str | None:
        """Name a package that the cell has, and that an older release needs but did not declare."""
        if trial.lock is None or not any(release.version < own for own in self._cells):
            return None
        # Every environment once had setuptools, so few declared it.
        expected = {"setuptools", *(package.name for package in self._seed.packages)}
        dropped = expected - trial.lock.versions().keys()
        module = missing_module(trial.result.evidence or "") or ""
        names = (*providers_of(module), module)
        return next((n for n in names if n in dropped and n not in self._undeclared), None)

    def as_locked(self, position: int, of_its_day: Trial) -> Trial | None:
        """Run one of the matrix's own releases with its cell's lock, if that has other versions."""
        cell = self._cells[self._releases[position].version]
        variant = self._trials.matrix.plan.variants[cell.variant]
        lock = self._seed if cell == self.cell else self._trials.stored_lock(cell)
        if lock is None or not of_its_day.lock or lock.packages == of_its_day.lock.packages:
            return None
        return self._trials.run(f"{of_its_day.label}, as locked", self.cell, variant, lock)

    def _seed_of_day(
        self, release: Release, variant: Variant, lock: LockedEnvironment
    ) -> LockedEnvironment:
        if self._section == "conda" or not release.day:
            return self._seed
        request = self._trials.request(self.cell, variant)
        question = self._trials, request, lock, self.name, release.day
        seed = preferring(self._seed, indirect_of_day(*question), only_older=True)
        # A lock that is older than a release that it holds was meant to be.
        is_covered = any(release.version <= version for version in self._cells)
        return preferring(
            seed, dependencies_of_day(*question, self._undeclared), only_older=is_covered
        )

    def notes(self, steps: Sequence[SearchStep], change: Sequence[SearchStep]) -> Iterator[str]:
        if forced := [step.name for step in steps if step.trial.overridden]:
            yield (
                f"Another package's requirements rule out {self.name} {', '.join(forced)}. "
                f"They were ignored, as `override: [{self.name}]` would."
            )
        if self._undeclared:
            yield f"Added, since an old release does not declare it: {', '.join(self._undeclared)}."
        for step in change:
            assert step.trial.lock
            moved = [
                f"{name} {new} (not {old})"
                for name, (old, new) in lock_differences(self._seed, step.trial.lock).items()
                if old and new and plain_name(name) != plain_name(self.name)
            ]
            if moved:
                yield f"{step.trial.label} ran with {list_some(moved)}."

    def _first_lockable(self, cells: Sequence[Cell]) -> tuple[Cell, LockedEnvironment]:
        problems = []
        for cell in cells:
            variant = self._trials.matrix.plan.variants[cell.variant]
            try:
                return cell, self._trials.stored_lock(cell) or self._lock(cell, variant, None)[0]
            except UnavailableError as error:
                problems.append(f"{cell.id} cannot be installed: {error}")
        raise UnavailableError(problems[0])

    def _lock(
        self, cell: Cell, variant: Variant, seed: LockedEnvironment | None
    ) -> tuple[LockedEnvironment, bool]:
        """Resolve, moving other packages if needed, or else overriding them. Say if it overrode."""
        try:
            return self._trials.lock(cell, variant, seed, fresh=seed is None), False
        except UnavailableError:
            if self.name in variant.override or self.name not in variant.packages:
                raise
        forced = variant_with(variant, override=(*variant.override, self.name))
        return self._trials.lock(cell, forced, seed, fresh=seed is None), True

    def _pinned(self, release: Release) -> Variant:
        listed: dict[str, Package] = getattr(self._variant, self._section)
        extras = listed[self.name].extras if self.name in listed else ()
        wanted = f"=={release.version}"
        if self._variant.cuda and framework_of(self.name):
            wanted = release.version.base_version  # post-release numbers differ between builds
        pin = Package(name=self.name, wanted=wanted, extras=extras)
        # A release may need packages newer than `as_of`. The seed lock keeps the rest unchanged.
        as_of = self._variant.as_of and max(self._variant.as_of, release.day or "")
        variant = variant_with(
            self._variant, as_of=as_of, **{self._section: listed | {self.name: pin}}
        )
        undeclared = {name: Package(name=name, wanted="any") for name in self._undeclared}
        return variant_with(variant, packages=undeclared | variant.packages)

    def _of_cell(self, cell: Cell, known: Sequence[Release]) -> Release | None:
        variant = self._trials.matrix.plan.variants[cell.variant]
        wanted = variant.keys.get(("package", self.name))
        if wanted and (is_git(wanted) or is_path(wanted)):
            return None
        lock = self._seed if cell == self.cell else self._trials.stored_lock(cell)
        spellings = [wanted]
        if lock and (version := parse_version(self._version_in(lock) or "")):
            spellings[:0] = [f"=={version.public}", version.base_version]
        for spelled in filter(None, spellings):
            with contextlib.suppress(UsageError):
                return self._pick(known, "", spelled)
        return None

    def _version_in(self, lock: LockedEnvironment) -> str | None:
        versions = lock.versions()
        builds = (v for name, v in versions.items() if plain_name(name) == plain_name(self.name))
        return versions.get(self.name) or next(builds, None)

    def _require_on_an_index(self, cells: Sequence[Cell]) -> None:
        """The index's package of that name may be anybody's, unless a cell takes it from there."""
        variants = self._trials.matrix.plan.variants
        requests = [self._trials.request(cell, variants[cell.variant]) for cell in cells]
        if all(self.name in request.source_names() for request in requests):
            raise UsageError(
                f"--package {self.name}: {cells[0].id} takes it from a path or from git, and not "
                "from an index. To search the index's releases, add one of them to the stack."
            )

    def _list(self) -> list[Release]:
        if self.name == "python":
            raise UsageError("--package python: list the Pythons in the stack's 'python' instead.")
        if ("package", self.name) not in self._variant.keys and not self._version_in(self._seed):
            advice = suggest(
                self.name, [*self._variant.packages, *(p.name for p in self._seed.packages)]
            )
            raise UsageError(f"--package {self.name}: {self.cell.id} does not have it. {advice}")
        if self._section == "conda":
            return [Release(Version(text)) for text in list_versions(self.name, "conda")]
        request = self._trials.request(self.cell, self._variant)
        try:
            return list_releases(self.name, options=request.options)
        except UnavailableError as error:
            raise UsageError(f"--package {self.name}: {error}") from None

    def _needs_compiling(self, release: Release) -> bool:
        """Whether it has wheels only for other Pythons. Compiling is slow, and often fails."""
        return release.is_compiled and not release.has_wheel_for(self._python)

    def _pick(self, known: Sequence[Release], option: str, wanted: str) -> Release:
        """Pick the newest release that `wanted` accepts, preferring final ones with a wheel."""
        try:
            to_specifier(wanted)
        except ValueError as error:
            raise UsageError(f"{option}: {error}") from None
        fitting = [release for release in known if satisfies(str(release.version), wanted)]
        if not fitting:
            advice = suggest(wanted, [str(release.version) for release in reversed(known)])
            raise UsageError(f"{option} {wanted}: {self.name} has no such release. {advice}")
        return max(
            fitting,
            key=lambda r: (
                not r.version.is_prerelease,
                not r.yanked,
                not self._needs_compiling(r),
                r.version,
            ),
        )


# The range of `as_of` days that `bisect --date` searches.


_EARLIEST = "2012-01-01"  # before wheels, and before any release that knew Python 3.6


class DayAxis:
    """Runs a cell with its packages resolved as of any day."""

    unit = "day"

    def __init__(
        self, trials: CellTrials, cells: Sequence[Cell], ends: Sequence[str | None]
    ) -> None:
        """`cells` must differ only in `as_of`."""
        self._trials, self.cell, self._today = trials, cells[0], now()[:10]
        variants = [trials.matrix.plan.variants[cell.variant] for cell in cells]
        self._variant = variants[0]
        named = [
            None if end is None else self._day(option, end)
            for option, end in zip(("--from", "--to"), ends, strict=True)
        ]
        own = {min(variant.as_of or self._today, self._today) for variant in variants}
        first, last = (
            datetime.date.fromisoformat(day).toordinal()
            for day in (min(_EARLIEST, *own, *filter(None, named)), self._today)
        )
        self.names = [datetime.date.fromordinal(n).isoformat() for n in range(first, last + 1)]
        self.ends = [None if day is None else self.names.index(day) for day in named]
        self.own = sorted(map(self.names.index, own))
        # `as_of` does not apply to conda-forge or git, so those keep their locked versions.
        stored = trials.stored_lock(self.cell)
        self._seed = stored and LockedEnvironment(conda=stored.conda, commits=stored.commits)
        self._resolved: dict[int, Trial] = {}

    def _day(self, option: str, text: str) -> str:
        try:
            day = values.day(text)
        except ValueError as error:
            raise UsageError(f"{option}: {error}") from None
        if day > self._today:
            raise UsageError(
                f"{option} {day}: that day is in the future. Today is {self._today} (UTC)."
            )
        return day

    def trial(self, position: int) -> Trial:
        day = self.names[position]
        before = max((known for known in self._resolved if known < position), default=None)
        after = min((known for known in self._resolved if known > position), default=None)
        if before is not None and after is not None:
            earlier, later = self._resolved[before], self._resolved[after]
            first, last = (trial.lock and trial.lock.packages for trial in (earlier, later))
            if first == last:  # so nothing was released between those two days
                return replace(later, label=day, implied=True)
        variant = variant_with(self._variant, as_of=day)
        try:
            lock = self._trials.lock(self.cell, variant, self._seed, fresh=day == self._today)
        except UnavailableError as error:
            self._resolved[position] = unavailable(day, error)
        else:
            self._resolved[position] = self._trials.run(day, self.cell, variant, lock)
        return self._resolved[position]

    def notes(self, steps: Sequence[SearchStep], change: Sequence[SearchStep]) -> Iterator[str]:
        if pinned := self._trials.request(self.cell, self._variant).pinned_names():
            yield f"Pinned, and so the same on every day: {', '.join(pinned)}."
