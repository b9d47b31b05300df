"""Judging requirements, or an installed environment, as one: conflicts first, then the GPU."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from repromatrix.environments.uv import Resolution
from repromatrix.errors import HarnessError, ReproMatrixError, UnavailableError, UsageError
from repromatrix.packages.frameworks import framework_of
from repromatrix.packages.releases import Release
from repromatrix.predict.cells import FAILURES
from repromatrix.predict.rules import WORST_FIRST, Hardware, architecture_sets, predict_wheel
from repromatrix.tools.check.checker import (
    CheckResult,
    OnRead,
    SetVerdict,
    WheelPrediction,
    newest_compatible,
    own_index,
)
from repromatrix.tools.check.conflicts import (
    Conflict,
    binary_conflicts,
    declared_conflicts,
    extension_host,
    versions_of,
)
from repromatrix.tools.check.members import Members, is_cuda_library, read_installed
from repromatrix.tools.check.resolver import SetResolver, has_wheel
from repromatrix.util.text import count
from repromatrix.util.versions import major_minor, name_of

_NO_GPU = (*FAILURES, "cpu-only")
_CONFLICTS_SHOWN = 5
_RELEASES_TRIED = 3  # of a package whose every release must be downloaded
# An extension for a framework's release comes out at about the same time.
_EARLY = timedelta(days=14)
# uv's words for a release that the index, the Python or the platform lacks. It gives no code.
_NOT_A_CONFLICT = re.compile(r"no wheels with|no version of|not found in|depends? on Python")

Changes = dict[str, str]  # the version to change each package to


@dataclass(frozen=True)
class SetJudge:
    """Judges sets of packages for some GPUs."""

    hardware: Sequence[Hardware]
    any_gpu: bool  # no GPU was named, so one of `hardware` is enough
    on_read: OnRead

    def judge_installed(self, python: str) -> CheckResult:
        version, machine, members = read_installed(python, self.on_read)
        resolver = SetResolver(version, machine, self.on_read)
        judge = replace(self, hardware=[replace(h, arch=machine) for h in self.hardware])
        declared = list(declared_conflicts(members, resolver.markers))
        return CheckResult(judge._predict(members), judge.verdict(members, declared, resolver))

    def judge_request(
        self, arguments: Sequence[str], files: Sequence[Path], python: str | None
    ) -> CheckResult:
        machine, *others = {hardware.machine for hardware in self.hardware}
        if others:
            raise UsageError("These GPUs' hosts differ, and a set is for one. Give --arch.")
        resolver = SetResolver(python or "", machine, self.on_read)
        requirements, unread = resolver.read_request(arguments, files)
        try:
            named = resolver.each(requirements)
        except UnavailableError as error:
            raise UsageError(f"For Python {resolver.python} on {machine}: {error}") from None
        unread += sorted(resolver.without_wheel)
        try:
            resolution = resolver.resolve(requirements)
        except UnavailableError as error:
            members = resolver.members(named)
            verdict = _unresolved(str(error), requirements, members, resolver)
            return CheckResult(self._predict(members), verdict)
        members = resolver.members(resolution)
        # A bound such as `numpy<2` can fix a package that nobody named. A file, though, says all
        # that is installed.
        bounds = set()
        for conflict in binary_conflicts(members):
            if conflict.wanted and conflict.culprit not in named.packages and not files:
                bounds.add(conflict.culprit + conflict.wanted)
        note = ""
        if bounds:
            with contextlib.suppress(UnavailableError):
                members = resolver.members(resolver.resolve([*requirements, *sorted(bounds)]))
                quoted = " and ".join(map(repr, sorted(bounds)))
                note = f" Install {quoted} with them, which none declares."
        verdict = self.verdict(members, [], resolver)
        verdict.reason += note
        _note_unread(verdict, unread, resolver)
        return CheckResult(self._predict(members), verdict)

    def verdict(
        self, members: Members, declared: list[Conflict], resolver: SetResolver
    ) -> SetVerdict:
        binary = list(binary_conflicts(members))
        if binary or declared:
            return _in_conflict(declared, binary, members, resolver)
        verdict = self._gpu_verdict(members, resolver)
        opening = f"No conflict was found in its {count(len(members), 'package')}."
        verdict.reason = f"{opening} {verdict.reason}"
        return verdict

    def _predict(self, members: Members) -> list[WheelPrediction]:
        """Predict the frameworks, and the other members that have GPU code."""
        host = extension_host(members)
        compilers = [members[name] for name in members if name.startswith("nvidia-cuda-nvrtc")]
        cuda = host.cuda if host else None
        if compilers and not host:
            cuda = major_minor(compilers[0].version)
        predictions = []
        for member in members.values():
            framework = framework_of(member.name)
            # If a framework has a plugin, then that has the code.
            if architecture_sets(member) or (framework and not framework.gpu_plugin):
                for hardware in self.hardware:
                    prediction = predict_wheel(member, hardware, cuda)
                    predictions.append(WheelPrediction(member, hardware, prediction))
        return predictions

    def _gpu_verdict(self, members: Members, resolver: SetResolver) -> SetVerdict:
        predictions, versions = self._predict(members), versions_of(members)
        if not predictions:
            if any(is_cuda_library(name) or member.cuda for name, member in members.items()):
                return SetVerdict(
                    "unknown", "They use CUDA, but have no kernels to read.", versions
                )
            return SetVerdict("cpu-only", "None of them has GPU code.", versions)
        trouble = [found for found in predictions if found.outcome != "compatible"]
        troubled = {found.hardware for found in trouble}
        served = [hardware.gpu for hardware in self.hardware if hardware not in troubled]
        if not trouble or (self.any_gpu and served):
            cards = ", ".join(dict.fromkeys(served))
            return SetVerdict("compatible", f"Their GPU code loads on {cards}.", versions)
        if self.any_gpu:  # speak of the GPU with the least trouble, and of the newest among those
            failures = Counter(found.hardware for found in trouble if found.outcome in FAILURES)
            easiest = min(reversed(self.hardware), key=lambda hardware: failures[hardware])
            trouble = [found for found in trouble if found.hardware == easiest]
        # A framework fails before its extensions do.
        first = [f for f in trouble if framework_of(f.wheel.name) and f.outcome in _NO_GPU]
        worst = min(first or trouble, key=lambda found: WORST_FIRST.index(found.outcome))
        name, version = worst.wheel.name, worst.wheel.version
        reason = f"{name} {version} on {worst.hardware.gpu}: {worst.prediction.reason}"
        verdict = SetVerdict(worst.outcome, reason, {name: version})
        if not self.any_gpu and worst.outcome in _NO_GPU:
            with contextlib.suppress(ReproMatrixError):  # the verdict stands without advice
                if better := _release_that_loads(name, worst.hardware, resolver):
                    verdict.reason += (
                        f" Change {name} to {better}, with any packages that are built for it."
                    )
                    verdict.changes[name] = better
        return verdict


def _release_that_loads(name: str, hardware: Hardware, resolver: SetResolver) -> str | None:
    releases = [r for r in resolver.releases.all(name) if not r.version.is_prerelease]
    framework = framework_of(name)
    if not (framework and framework.architectures_file):
        releases = releases[-_RELEASES_TRIED:]
    wanted = f"{name}>={releases[0].version}" if releases else name
    found = newest_compatible(wanted, hardware, resolver.python)
    return found.wheel.version if found else None


def _note_unread(verdict: SetVerdict, unread: list[str], resolver: SetResolver) -> None:
    """Say what has no wheel. Only a dependency that has never had a compiled one does no harm."""
    indirect = sorted(resolver.without_wheel.difference(unread))
    if not (unread or indirect):
        return
    verdict.reason += (
        f" Not read, for want of a wheel: {', '.join(unread + indirect)}. "
        "To judge all, install the set and use --env."
    )
    if verdict.outcome not in ("compatible", "jit", "cpu-only"):
        return
    for name in unread + indirect:
        if name in unread or any(r.is_compiled for r in resolver.releases.all_or_none(name)):
            verdict.outcome = "unknown"
            return


def _unresolved(
    message: str, requirements: list[str], members: Members, resolver: SetResolver
) -> SetVerdict:
    """Explain why uv found no solution, from its message."""
    facts = re.findall(r"[Bb]ecause (.*?),? we can conclude", message)
    reason = f"{'; '.join(facts)}." if facts else message
    blamed = {name: member.version for name, member in members.items() if _mentions(reason, name)}
    if _NOT_A_CONFLICT.search(reason):
        reason = f"It does not resolve for Python {resolver.python}. {reason}"
        return SetVerdict("unknown", reason, blamed)
    ways = _ways_to_resolve(requirements, resolver)
    advice = _advice(ways, members) if ways else "No other releases were found that go together."
    return SetVerdict("dependency-conflict", f"{reason} {advice}", blamed, ways[0] if ways else {})


def _in_conflict(
    declared: list[Conflict], binary: list[Conflict], members: Members, resolver: SetResolver
) -> SetVerdict:
    # What breaks a framework comes before the loose ends that most environments have.
    conflicts = sorted(declared + binary, key=lambda c: not any(map(framework_of, c.names)))
    shown, hidden = conflicts[:_CONFLICTS_SHOWN], conflicts[_CONFLICTS_SHOWN:]
    try:
        ways = _ways_to_fix(declared, [c for c in binary if c in shown], members, resolver)
    except HarnessError:  # with no index, the advice names no release
        ways = []
    changes = ways[0] if ways else {}
    sentences = [conflict.reason for conflict in shown]
    if hidden:
        sentences.append(f"There are {len(hidden)} more conflicts.")
    if ways:
        sentences.append(_advice(ways, members))
    for conflict in shown:
        if changes.keys().isdisjoint(conflict.names) and conflict.advice not in sentences:
            sentences.append(conflict.advice)
    at_fault: dict[str, str] = {}
    for conflict in conflicts:
        at_fault |= {name: members[name].version for name in conflict.names if name in members}
    return SetVerdict("dependency-conflict", " ".join(sentences), at_fault, changes)


def _advice(ways: list[Changes], members: Members) -> str:
    host = extension_host(members)
    index = own_index(Requirement(f"{host.name}=={host.version}")) if host else None
    each, source = [], ""
    for changes in ways:
        each.append(", ".join(f"{name} to {version}" for name, version in changes.items()))
        if index and changes.keys() & index.names:
            source = f", from {index.settings.title} for {index.label}"
    return f"Change {'; or else '.join(each)}{source}."


def _ways_to_fix(
    declared: list[Conflict], binary: list[Conflict], members: Members, resolver: SetResolver
) -> list[Changes]:
    # Pin the installed releases that the conflicts name, and those that depend on them.
    involved: set[str] = set()
    for conflict in declared:
        if conflict.culprit in members:
            involved.update(conflict.names)
    pins = []
    for name, member in members.items():
        if name in involved or involved & member.required_names(resolver.markers):
            pin = f"=={member.version.partition('+')[0]}"
            if has_wheel(resolver.pinned_releases(name, pin), resolver.python):
                pins.append(name + pin)
    ways = _ways_to_resolve(pins, resolver) if pins else []
    changes = ways[0] if ways else {}
    for conflict in binary:
        is_open = changes.keys().isdisjoint(conflict.names)
        if is_open and (version := _replacement(conflict, members, resolver)):
            changes[conflict.culprit] = version
            ways = [changes]  # the other ways lack this change
    return ways


def _ways_to_resolve(requirements: list[str], resolver: SetResolver) -> list[Changes]:
    """Return ways to make requirements resolve: keeping the frameworks, and then moving them."""
    ways = []
    for keeps_frameworks in (True, False):
        resolution = _loosen(requirements, keeps_frameworks, resolver)
        packages, changes = resolution.packages, {}
        for line in requirements:
            name, wanted = name_of(line), Requirement(line).specifier
            if name in packages and not wanted.contains(packages[name].version, prereleases=True):
                changes[name] = packages[name].version
        if not changes or changes in ways:
            continue
        # Check the new releases' libraries, since an old one may declare no bound at all.
        to_read = {
            name: packages[name] for name in packages if name in changes or framework_of(name)
        }
        members = resolver.members(Resolution(to_read, locations=resolution.locations))
        if not any(conflict.culprit in changes for conflict in binary_conflicts(members)):
            ways.append(changes)
    return ways


def _loosen(requirements: list[str], keeps_frameworks: bool, resolver: SetResolver) -> Resolution:
    """Drop the versions of those that uv's message names, one at a time, until it resolves.

    The resolution is empty if it never does.
    """
    wanted = [Requirement(line) for line in requirements]
    while True:
        try:
            return resolver.resolve([str(requirement) for requirement in wanted])
        except UnavailableError as error:
            message = str(error)
        blamed = [r for r in wanted if r.specifier and _mentions(message, name_of(r))]
        if keeps_frameworks:
            blamed = [r for r in blamed if not framework_of(name_of(r))]
        if not blamed:
            return Resolution()
        # A dependency gives way to the package that needs it.
        dependency = max(blamed, key=lambda r: _mentions(message, f"depends on {name_of(r)}"))
        dependency.specifier = SpecifierSet()


def _mentions(message: str, words: str) -> bool:
    return bool(re.search(rf"(?<![\w.-]){re.escape(words)}(?![\w-])", message))


def _replacement(conflict: Conflict, members: Members, resolver: SetResolver) -> str | None:
    """Return a release of the culprit whose libraries go with the rest of the set."""
    name, host = conflict.culprit, extension_host(members)
    for release in _candidates(conflict, members, resolver):
        file = next(link.file for link in release.wheels if link.fits(resolver.python))
        candidate = resolver.read(file.url, file.filename, file.digests.get("sha256"))
        changed = members | {name: candidate}
        left = [found for found in binary_conflicts(changed) if name in found.names]
        for found in declared_conflicts(changed, resolver.markers):
            # An installer brings the candidate's other requirements, but the framework is to stay.
            if found.culprit == name or (host and found.names == (name, host.name)):
                left.append(found)
        if not left:
            return candidate.version
    return None


def _candidates(conflict: Conflict, members: Members, resolver: SetResolver) -> list[Release]:
    """List the newest release, then the first few from the day of the framework's release."""
    if conflict.wanted is None:
        return []
    usable = []
    for release in resolver.releases.final(conflict.culprit):
        if release.version in SpecifierSet(conflict.wanted) and release.has_wheel_for(
            resolver.python
        ):
            usable.append(release)
    host = extension_host(members)
    of_host = resolver.pinned_releases(host.name, f"=={host.version}") if host else []
    if not (of_host and of_host[0].day):
        return usable[-1:]
    since = str(date.fromisoformat(of_host[0].day) - _EARLY)
    soon_after = [release for release in usable[:-1] if (release.day or "") >= since]
    return usable[-1:] + soon_after[:_RELEASES_TRIED]
