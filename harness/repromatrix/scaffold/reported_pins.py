"""Choosing which of a bug report's packages to pin, and to which releases."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.explain.environment import ReportedBuild, ReportedEnvironment
from repromatrix.explain.libraries import libraries
from repromatrix.frameworks import framework_of, frameworks, plain_name
from repromatrix.index.releases import Release, list_releases
from repromatrix.packages import is_known
from repromatrix.scaffold.drafts import DraftValue, guess
from repromatrix.scaffold.imports import unknown_remark
from repromatrix.scaffold.reported_needs import Needs, by_plain_name
from repromatrix.scaffold.reported_sources import (
    ANOTHER_INDEX,
    PIP_INSTALL,
    lists_another_index,
    sources_in,
)
from repromatrix.versions import parse_version, satisfies

_LISTED = 30


class ReleaseLookup:
    """Caches each project's releases. `outage` holds the error if the index failed."""

    def __init__(self) -> None:
        self.outage: str | None = None
        self._known: dict[str, list[Release] | None] = {}

    def releases(self, project: str) -> list[Release] | None:
        """Return the final releases for Linux, oldest first, or None if the index failed."""
        if project not in self._known and not self.outage:
            try:
                every = list_releases(project)
                self._known[project] = [
                    r for r in every if not (r.yanked or r.version.is_prerelease)
                ]
            except UnavailableError:
                self._known[project] = []
            except HarnessError as error:
                self.outage = str(error)
        return self._known.get(project)

    def release(self, project: str, wanted: str) -> Release | None:
        """Return the newest release that `wanted` accepts."""
        newest_first = reversed(self.releases(project) or [])
        return next((r for r in newest_first if satisfies(str(r.version), wanted)), None)


@dataclass(frozen=True)
class Pins:
    """Holds the packages that were chosen from a report, with their versions."""

    build: ReportedBuild | None  # the framework that `cuda` is about
    packages: dict[str, DraftValue] = field(default_factory=dict)
    releases: dict[str, Release] = field(default_factory=dict)  # as far as the index says
    wanted: list[str] = field(default_factory=list)  # the framework, and what the script needs
    optional: list[str] = field(default_factory=list)  # what those load if it is installed
    remarks: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # remarks on what the script lacks


def choose_pins(
    environment: ReportedEnvironment, lines: Sequence[str], needs: Needs, lookup: ReleaseLookup
) -> Pins:
    reported = by_plain_name(environment)
    build = _main_build(environment, needs)
    if build:
        reported[plain_name(build.distribution)] = build.distribution
    wanted = dict.fromkeys([plain_name(build.distribution)] if build else []) | needs.required
    # NumPy is always pinned, because its releases break other packages most often.
    also = [name for name in sorted({*needs.in_traceback, "numpy"}) if not framework_of(name)]
    pins, sources = Pins(build), sources_in(lines)
    usual = ANOTHER_INDEX if lists_another_index(lines) else None
    for name in dict.fromkeys([*wanted, *needs.optional, *(n for n in also if n in reported)]):
        distribution = reported.pop(name, name)
        key = name if framework_of(name) else distribution
        version, source = environment.packages.get(distribution), sources.get(distribution, usual)
        if _may_be_another_package(key, version, source):
            pins.left_out.append(
                f"{key} is left out, since it was installed from {source}, and the index's may be "
                "another package. Add it by its path or git+ URL, or by its version."
            )
            continue
        _add(pins, key, distribution, version, lookup)
        if key not in pins.packages:
            continue
        if distribution not in environment.packages:
            pins.packages[key] = _without_a_version(key, wanted[name], lines)
        elif source not in (None, ANOTHER_INDEX):
            why = f"the index's release; the reporter's is from {source}"
            pins.packages[key] = guess(pins.packages[key].text, why)
        if name in wanted:
            pins.wanted.append(key)
        elif name in needs.optional:
            pins.optional.append(key)
    if unvouched := [name for name in needs.unvouched if name in pins.packages]:
        names = ", ".join(unvouched)
        pins.remarks.append(f"Only the report says what these are, so check them first: {names}.")
    if needs.unknown:
        pins.left_out.append(unknown_remark(needs.unknown))
    if reported:
        rest = sorted(f"{name} {environment.packages[name]}" for name in reported.values())
        more = f" and {len(rest) - _LISTED} more" if len(rest) > _LISTED else ""
        about = "Also in the report, and worth a pin if the failure does not show"
        pins.remarks.append(f"{about}: {', '.join(rest[:_LISTED])}{more}.")
    return pins


def is_vouched_for(name: str) -> bool:
    """Whether one of our tables says that the index's package of this name is the real one."""
    return is_known(name) or name in libraries() or bool(framework_of(name))


def _may_be_another_package(name: str, version: str | None, source: str | None) -> bool:
    if source is None or not is_vouched_for(name):
        return source is not None
    # A checkout of a known project is near the release that its version names.
    return source != ANOTHER_INDEX and version is None


def _add(
    pins: Pins, key: str, distribution: str, version: str | None, lookup: ReleaseLookup
) -> None:
    framework = framework_of(key)
    project = distribution if framework and framework.source_only else key
    if lookup.releases(project) == []:
        found = f"{distribution} {version}" if version else distribution
        pins.left_out.append(f"{found} is not on the index. Add it by its path or git+ URL.")
    elif version is None:
        pins.packages[key] = DraftValue("any")
    else:
        pins.packages[key], release = _pin(project, version, lookup)
        if release:
            pins.releases[key] = release


def _without_a_version(name: str, why: str | None, lines: Sequence[str]) -> DraftValue:
    pin = re.compile(rf"(?i)(?<![\w-]){name.replace('-', '[-_]')}==(\d+(?:\.\d+)+)")
    commands = (found[1] for found in map(PIP_INSTALL.search, lines) if found)
    asked = {version for command in commands for version in pin.findall(command)}
    if len(asked) == 1:
        return guess(asked.pop(), "from a `pip install` in the report")
    return guess("any", f"{why}, and the report has no version")


def _main_build(environment: ReportedEnvironment, needs: Needs) -> ReportedBuild | None:
    """Pick the framework build that the report is about, preferring a CUDA build."""
    preferred = {framework.name for framework in frameworks() if framework.preferred}
    builds = sorted(
        environment.builds,
        key=lambda build: (build.cuda in (None, "none"), build.distribution not in preferred),
    )
    families = [plain_name(build.distribution) for build in builds]
    needed = [name for name in (*needs.required, *needs.optional) if framework_of(name)]
    candidates = [name for name in needed or needs.in_traceback if name in families]
    # A notebook service's list has every framework, and says nothing of which one is in use.
    if len(set(families)) == 1 and not needed:
        candidates += families
    if candidates:
        return builds[families.index(candidates[0])]
    # Whatever its version, a framework with no default CUDA build needs `cuda` to use a GPU.
    framework = framework_of(needed[0]) if needed else None
    if framework and not framework.default_cuda:
        return ReportedBuild(distribution=framework.name, version="any")
    return None


def _pin(project: str, reported: str, lookup: ReleaseLookup) -> tuple[DraftValue, Release | None]:
    version = parse_version(reported.partition("+")[0])
    if version is None:
        return guess("any", f"the report's {reported} names no release"), None
    text = version.base_version
    release = lookup.release(project, f"=={text}") or lookup.release(project, text)
    if release is None and (releases := lookup.releases(project)):
        release = lookup.release(project, f"<{text}") or releases[0]
        text = release.version.base_version
    elif not version.is_prerelease:
        return DraftValue(text), release
    return guess(text, f"the nearest release to the report's {reported}"), release
