"""Judging requirements, or an installed environment, as one: conflicts first, then the GPU."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from repromatrix.environments.pylock import Resolution
from repromatrix.errors import HarnessError, ReproMatrixError, UnavailableError, UsageError
from repromatrix.packages.frameworks import framework_of
from repromatrix.packages.releases import Release
from repromatrix.predict.builds import architecture_sets
from repromatrix.predict.cells import FAILURES
from repromatrix.predict.rules import Hardware, predict_wheel, worst
from repromatrix.tools.check.conflicts import (
    Conflict,
    Members,
    binary_conflicts,
    declared_conflicts,
    extension_host,
)
from repromatrix.tools.check.members import Member, is_cuda_library, read_installed
from repromatrix.tools.check.resolver import SetRequest, SetResolver
from repromatrix.tools.check.wheels import (
    CheckResult,
    SetVerdict,
    WheelPrediction,
    newest_compatible,
    own_index,
)
from repromatrix.util.text import count
from repromatrix.util.versions import major_minor, name_of, parse_version

# Finding the releases that mend a conflict.


Changes = dict[str, str]  # the version to change each package to

# An extension for a framework's release comes out at about the same time.
_EARLY, _RELEASES_TRIED = timedelta(days=14), 3


def loosened(resolver: SetResolver, requirements: Sequence[str]) -> list[Changes]:
    """Return ways to make requirements resolve: keeping the frameworks, and then moving them."""
    ways: list[Changes] = []
    for keeps_frameworks in (True, False):
        resolution = _loosen(resolver, requirements, keeps_frameworks)
        if resolution is None:
            continue
        versions = {name: package.version for name, package in resolution.packages.items()}
        changes = {
            name: versions[name]
            for line in requirements
            if (name := name_of(line)) in versions
            and not Requirement(line).specifier.contains(versions[name], prereleases=True)
        }
        if changes and changes not in ways and _links(resolver, resolution, changes):
            ways.append(changes)
    return ways


def _loosen(
    resolver: SetResolver, requirements: Sequence[str], keeps_frameworks: bool
) -> Resolution | None:
    """Drop the versions of those that uv's message names, one at a time, until it resolves."""
    lines = list(requirements)
    while True:
        try:
            return resolver.resolve(lines)
        except UnavailableError as error:
            message = str(error)
        blamed = [line for line in lines if Requirement(line).specifier and names(message, line)]
        if keeps_frameworks:
            blamed = [line for line in blamed if not framework_of(name_of(line))]
        if not blamed:
            return None
        # A dependency gives way to the package that needs it.
        line = max(blamed, key=lambda line: names(message, line, after="depends on "))
        free = Requirement(line)
        free.specifier = SpecifierSet()
        lines[lines.index(line)] = str(free)


def names(message: str, requirement: str, after: str = "") -> bool:
    return bool(
        re.search(rf"(?<![\w.-]){after}{re.escape(name_of(requirement))}(?![\w-])", message)
    )


def _links(resolver: SetResolver, resolution: Resolution, changes: Changes) -> bool:
    """Check the new releases' libraries, since an old one may declare no bound at all."""
    packages = {n: p for n, p in resolution.packages.items() if n in changes or framework_of(n)}
    read = resolver.members(Resolution(packages, locations=resolution.locations))
    return not any(conflict.culprit in changes for conflict in binary_conflicts(read))


def replacement(resolver: SetResolver, conflict: Conflict, members: Members) -> str | None:
    """Return a release of the culprit whose libraries go with the rest of the set."""
    name, host = conflict.culprit, extension_host(members)
    for release in _candidates(resolver, conflict, members):
        file = next(link.file for link in release.wheels if link.fits(resolver.python))
        candidate = resolver.read(file.url, file.filename, file.digests.get("sha256"))
        changed = {**members, name: candidate}
        found = [c for c in binary_conflicts(changed) if name in (c.culprit, c.other)]
        # An installer brings the candidate's other requirements, but the framework is to stay.
        found += [
            c
            for c in declared_conflicts(changed, resolver.markers)
            if c.culprit == name or (host and (c.culprit, c.other) == (host.name, name))
        ]
        if not found:
            return candidate.version
    return None


def _candidates(resolver: SetResolver, conflict: Conflict, members: Members) -> Iterator[Release]:
    """Yield the newest release, then the first few from the day of the framework's release."""
    if conflict.wanted is None:
        return
    usable = [
        release
        for release in resolver.releases(conflict.culprit)
        if release.has_wheel_for(resolver.python)
        and not release.yanked
        and SpecifierSet(conflict.wanted).contains(release.version, prereleases=False)
    ]
    yield from usable[-1:]
    host = extension_host(members)
    version = host and parse_version(host.version.partition("+")[0])
    days = (r.day for r in resolver.releases(host.name) if r.version == version) if host else ()
    if day := next(iter(days), None):
        since = str(date.fromisoformat(day) - _EARLY)
        yield from [release for release in usable[:-1] if (release.day or "") >= since][
            :_RELEASES_TRIED
        ]


# Whether a set of packages that go together also loads on the GPU.


_NO_GPU = (*FAILURES, "cpu-only")
_SEARCHED_RELEASES = 3  # of a package whose every release must be downloaded


def predict_members(members: Members, hardware: Sequence[Hardware]) -> list[CheckResult]:
    """Predict the frameworks, and the other members that have GPU code."""
    host = extension_host(members)
    compilers = (m.version for name, m in members.items() if name.startswith("nvidia-cuda-nvrtc"))
    cuda = host.wheel.cuda if host else next(map(major_minor, compilers), None)
    return [
        CheckResult(
            member.title,
            [
                WheelPrediction(member.wheel, h, predict_wheel(member.wheel, h, cuda))
                for h in hardware
            ],
        )
        for member in members.values()
        if architecture_sets(member.wheel) or _is_compiled_framework(member)
    ]


def _is_compiled_framework(member: Member) -> bool:
    framework = framework_of(member.name)
    return bool(framework and not framework.gpu_plugin)  # else the plugin has the code


def gpu_verdict(
    results: Sequence[CheckResult], members: Members, resolver: SetResolver, any_gpu: bool
) -> SetVerdict:
    """The set must load on every GPU, or with `any_gpu` on one of them."""
    checked = [found for result in results for found in result.predictions]
    versions = {name: member.version for name, member in members.items()}
    if not checked:
        if any(is_cuda_library(name) or member.wheel.cuda for name, member in members.items()):
            return SetVerdict("unknown", "They use CUDA, but have no kernels to read.", versions)
        return SetVerdict("cpu-only", "None of them has GPU code.", versions)
    hardware = list(dict.fromkeys(found.hardware for found in checked))
    trouble = [found for found in checked if found.prediction.outcome != "compatible"]
    served = [h for h in hardware if all(found.hardware != h for found in trouble)]
    if served == hardware or (any_gpu and served):
        cards = ", ".join(dict.fromkeys(h.gpu for h in served))
        return SetVerdict("compatible", f"Their GPU code loads on {cards}.", versions)
    if any_gpu:  # speak of the GPU with the least trouble, and of the newest among those
        counts = Counter(
            found.hardware for found in trouble if found.prediction.outcome in FAILURES
        )
        easiest = min(reversed(hardware), key=counts.__getitem__)
        trouble = [found for found in trouble if found.hardware == easiest]
    # A framework fails before its extensions do.
    in_frameworks = [found for found in trouble if framework_of(found.wheel.name)]
    serious = [f for f in in_frameworks if f.prediction.outcome in _NO_GPU]
    candidates = serious or trouble
    prediction = worst(found.prediction for found in candidates)
    found = next(found for found in candidates if found.prediction is prediction)
    name, version = found.wheel.name, found.wheel.version
    reason = f"{name} {version} on {found.hardware.gpu}: {prediction.reason}"
    verdict = SetVerdict(prediction.outcome, reason, {name: version})
    if not any_gpu and prediction.outcome in _NO_GPU and (better := _that_loads(found, resolver)):
        advice = f"Change {name} to {better}, with any packages that are built for it."
        return replace(verdict, reason=f"{reason} {advice}", changes={name: better})
    return verdict


def _that_loads(failed: WheelPrediction, resolver: SetResolver) -> str | None:
    name, framework = failed.wheel.name, framework_of(failed.wheel.name)
    try:
        releases = [r for r in resolver.releases(name) if not r.version.is_prerelease]
        if not (framework and framework.architectures_file):
            releases = releases[-_SEARCHED_RELEASES:]
        wanted = f"{name}>={releases[0].version}" if releases else name
        found = newest_compatible(wanted, failed.hardware, resolver.python)
    except ReproMatrixError:  # the verdict stands without advice
        return None
    return found.wheel.version if found else None


# uv's words for a release that the index, the Python or the platform lacks.
_NOT_A_CONFLICT = re.compile(r"no wheels with|no version of|not found in|depends? on Python")
_CONFLICTS_SHOWN = 5


@dataclass(frozen=True)
class SetJudge:
    """Judges sets of packages for some GPUs."""

    hardware: Sequence[Hardware]
    any_gpu: bool  # no GPU was named, so one of `hardware` is enough
    on_read: Callable[[str], None]

    def judge_installed(self, python: str) -> tuple[list[CheckResult], SetVerdict]:
        installed = read_installed(python, self.on_read)
        resolver = SetResolver(installed.python, installed.machine, self.on_read)
        judge = replace(self, hardware=[replace(h, arch=installed.machine) for h in self.hardware])
        declared = list(declared_conflicts(installed.members, resolver.markers))
        return judge._judge_members(installed.members, declared, resolver)

    def judge_request(
        self, request: SetRequest, python: str | None
    ) -> tuple[list[CheckResult], SetVerdict]:
        machines = {hardware.machine for hardware in self.hardware}
        if len(machines) > 1:
            raise UsageError("These GPUs' hosts differ, and a set is for one. Give --arch.")
        resolver = request.resolver(python, machines.pop(), self.on_read)
        try:
            named = resolver.each(request.requirements)
        except UnavailableError as error:
            raise UsageError(
                f"For Python {resolver.python} on {resolver.machine}: {error}"
            ) from None
        unread = [*request.sources, *sorted(resolver.sourced)]
        try:
            resolution = resolver.resolve(request.requirements)
        except UnavailableError as error:
            members = resolver.members(named)
            verdict = _unresolved(str(error), request.requirements, members, resolver)
            return predict_members(members, self.hardware), verdict
        members = resolver.members(resolution)
        bounds = [] if request.is_complete else _undeclared_bounds(members, named.packages)
        if bounds:
            try:
                members = resolver.members(resolver.resolve([*request.requirements, *bounds]))
            except UnavailableError:
                bounds = []
        results, verdict = self._judge_members(members, [], resolver)
        if bounds:
            also = f"Install {' and '.join(map(repr, bounds))} with them, which none declares."
            verdict = replace(verdict, reason=f"{verdict.reason} {also}")
        return results, _with_unread(verdict, unread, resolver)

    def _judge_members(
        self, members: Members, declared: list[Conflict], resolver: SetResolver
    ) -> tuple[list[CheckResult], SetVerdict]:
        results = predict_members(members, self.hardware)
        binary = list(binary_conflicts(members))
        if binary or declared:
            return results, _in_conflict(declared, binary, members, resolver)
        verdict = gpu_verdict(results, members, resolver, self.any_gpu)
        opening = f"No conflict was found in its {count(len(members), 'package')}."
        return results, replace(verdict, reason=f"{opening} {verdict.reason}")


def _undeclared_bounds(members: Members, named: Collection[str]) -> list[str]:
    """Return the bounds, such as `numpy<2`, that would mend packages which nobody asked for."""
    conflicts = (c for c in binary_conflicts(members) if c.wanted and c.culprit not in named)
    return sorted({f"{conflict.culprit}{conflict.wanted}" for conflict in conflicts})


def _unresolved(
    message: str, requirements: Sequence[str], members: Members, resolver: SetResolver
) -> SetVerdict:
    facts = re.findall(r"[Bb]ecause (.*?),? we can conclude", message)
    reason = f"{'; '.join(facts)}." if facts else message
    blamed = {name: member.version for name, member in members.items() if names(reason, name)}
    if _NOT_A_CONFLICT.search(reason):
        return SetVerdict(
            "unknown", f"It does not resolve for Python {resolver.python}. {reason}", blamed
        )
    ways = loosened(resolver, requirements)
    advice = _change(ways, members) if ways else "No other releases were found that go together."
    return SetVerdict("dependency-conflict", f"{reason} {advice}", blamed, ways[0] if ways else {})


def _in_conflict(
    declared: list[Conflict], binary: list[Conflict], members: Members, resolver: SetResolver
) -> SetVerdict:
    # What breaks a framework comes before the loose ends that most environments have.
    conflicts = sorted(
        [*declared, *binary],
        key=lambda conflict: not (framework_of(conflict.culprit) or framework_of(conflict.other)),
    )
    shown = conflicts[:_CONFLICTS_SHOWN]
    ways: list[Changes] = []
    with contextlib.suppress(HarnessError):  # with no index, the advice names no release
        ways = _mend(declared, [c for c in binary if c in shown], members, resolver)
    changes = ways[0] if ways else {}
    sentences = [conflict.reason for conflict in shown]
    if len(conflicts) > len(shown):
        sentences.append(f"There are {len(conflicts) - len(shown)} more conflicts.")
    sentences += [_change(ways, members)] if ways else []
    unmended = (c for c in shown if changes.keys().isdisjoint({c.culprit, c.other}))
    sentences += dict.fromkeys(conflict.advice for conflict in unmended)
    at_fault = (name for c in conflicts for name in (c.other, c.culprit) if name in members)
    versions = {name: members[name].version for name in at_fault}
    return SetVerdict("dependency-conflict", " ".join(sentences), versions, changes)


def _mend(
    declared: list[Conflict], binary: list[Conflict], members: Members, resolver: SetResolver
) -> list[Changes]:
    pins = _pins_around(declared, members, resolver)
    ways = loosened(resolver, pins) if pins else []
    changes = dict(ways[0]) if ways else {}
    for conflict in binary:
        is_open = changes.keys().isdisjoint({conflict.culprit, conflict.other})
        if is_open and (version := replacement(resolver, conflict, members)):
            changes[conflict.culprit] = version
    if ways and changes == ways[0]:
        return ways
    return [changes] if changes else []


def _pins_around(declared: list[Conflict], members: Members, resolver: SetResolver) -> list[str]:
    """Pin the installed releases that the conflicts name, and those that depend on them."""
    involved = {name for c in declared if c.culprit in members for name in (c.culprit, c.other)}
    pins = []
    for name, member in members.items():
        needs = {requirement.name for requirement in member.requirements(resolver.markers)}
        if (name in involved or needs & involved) and resolver.has_wheel(name, member.version):
            pins.append(f"{name}=={member.version.partition('+')[0]}")
    return pins


def _change(ways: Sequence[Changes], members: Members) -> str:
    each = (", ".join(f"{name} to {version}" for name, version in way.items()) for way in ways)
    host = extension_host(members)
    index = host and own_index(Requirement(f"{host.name}=={host.version}"))
    source = ""
    if index and any(name in index.names for way in ways for name in way):
        source = f", from {index.settings.title} for {index.label}"
    return f"Change {'; or else '.join(each)}{source}."


def _with_unread(verdict: SetVerdict, unread: list[str], resolver: SetResolver) -> SetVerdict:
    """Say what has no wheel. Only a dependency that has never had a compiled one does no harm."""
    indirect = sorted(resolver.sourced.difference(unread))
    if not (unread or indirect):
        return verdict
    note = (
        f"Not read, for want of a wheel: {', '.join([*unread, *indirect])}. "
        "To judge all, install the set and use --env."
    )
    compiled = (r.is_compiled for name in indirect for r in resolver.releases(name))
    is_open = verdict.outcome in ("compatible", "jit", "cpu-only") and (unread or any(compiled))
    outcome = "unknown" if is_open else verdict.outcome
    return replace(verdict, outcome=outcome, reason=f"{verdict.reason} {note}")
