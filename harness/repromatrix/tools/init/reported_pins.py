"""Choosing which of a bug report's packages to pin, and to which releases."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from packaging.utils import canonicalize_name

from repromatrix.environments.project_sources import cuda_of_index, is_public
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.packages.frameworks import framework_of, frameworks, plain_name
from repromatrix.packages.modules import also_needed_by, is_known, providers_of
from repromatrix.packages.releases import Release, list_releases
from repromatrix.tools.explain.environment import ReportedBuild, ReportedEnvironment
from repromatrix.tools.explain.versions import Library, libraries, needed_by_words
from repromatrix.tools.init.drafts import DraftValue, guess
from repromatrix.tools.init.origins import egg_name
from repromatrix.tools.init.script import unknown_remark
from repromatrix.util.versions import parse_version, satisfies

# The packages that a reproducer needs: its imports, and what those load at run time.


_IN_A_TRACEBACK = re.compile(r"(?:site|dist)-packages[/\\]+(\w+)|module '(\w+)[\w.]*' has no")
_OTHER_BUILD = re.compile(r"-(?:gpu|cpu|headless)$")
# Tracebacks pass through these, but no report is about them.
_TOOLS = {"pip", "pkg_resources", "IPython", "ipykernel", "wheel"}


@dataclass(frozen=True)
class Needs:
    """Lists a reproducer's packages. Each name is from a table, or from the report's own list."""

    imported: list[str]
    required: dict[str, str]  # the imports and what they cannot run without, each with the reason
    optional: list[str]  # what these load if it is installed, as far as the report has it
    in_traceback: list[str]
    unvouched: list[str]  # the names that are in no table
    unknown: list[str]  # modules for which no package is known


def needs_of(
    modules: Collection[str], code: str, environment: ReportedEnvironment, lines: Sequence[str]
) -> Needs:
    reported = by_plain_name(environment)
    in_frames = {"".join(groups) for line in lines for groups in _IN_A_TRACEBACK.findall(line)}
    in_frames -= _TOOLS
    packages = {module: _package(module, reported) for module in sorted({*modules, *in_frames})}
    imported = [name for module, name in packages.items() if name and module in modules]
    required = dict.fromkeys(imported, "the script imports it")
    for name in needed_by_words(code):
        required.setdefault(name, "the script's options need it")
    optional = _add_dependencies(required, reported)
    return Needs(
        imported,
        required,
        optional,
        in_traceback=[name for m, name in packages.items() if name and m in in_frames],
        unvouched=[name for m, name in packages.items() if name and not _from_a_table(m)],
        unknown=[module for module in sorted(modules) if not packages[module]],
    )


def by_plain_name(environment: ReportedEnvironment) -> dict[str, str]:
    """Map plain names to the report's distributions: `mxnet` to `mxnet-cu110`."""
    names = sorted(environment.packages, key=len, reverse=True)
    return {_plain(name): name for name in names}


def _plain(distribution: str) -> str:
    return _OTHER_BUILD.sub("", plain_name(distribution))


def _from_a_table(module: str) -> list[str]:
    name = canonicalize_name(module)
    return providers_of(module) or ([name] if name in libraries() else [])


def _package(module: str, reported: Collection[str]) -> str | None:
    known = _from_a_table(module)
    names = map(_plain, known or [canonicalize_name(module)])
    return next((name for name in names if name in reported), known[0] if known else None)


def _add_dependencies(required: dict[str, str], reported: Collection[str]) -> list[str]:
    """Add to `required` what its libraries need, and return what they only use."""
    named_by_the_script = set(required)
    found = list(required)
    for name in found:  # which grows
        library = libraries().get(name, Library())
        if named_by_the_script & set(library.unless):
            continue
        needed = [*library.needs, *also_needed_by(name)]
        for other in needed:
            required.setdefault(other, f"{name} needs it")
        used = (other for other in library.uses if other in reported)
        found += [other for other in dict.fromkeys([*needed, *used]) if other not in found]
    return [name for name in found if name not in required]


# The packages that a bug report takes from somewhere else than the usual index.


PIP_INSTALL = re.compile(r"\bpip3? install (.*)")
_NAMED = re.compile(r"(?<![\w.-])([A-Za-z0-9][\w.-]*)(?:\[[\w, -]*\])? ?@ ?(\w[\w+]*:/\S+)")
_REPOSITORY = re.compile(r"git\+\w+://[^\s'\"`]+")
_EDITABLE_ROW = re.compile(r"([A-Za-z][\w.-]*) +\d\S* +(?:[/~]|[A-Z]:\\)\S*")  # of `pip list`
_UV_SOURCE = re.compile(r"(?:# )?([\w.-]+) ?= ?\{ ?(git|path|url|index) ?=.*")
_INDEX = re.compile(r"(?:^|\s)(?:-i|-f|--(?:extra-)?index(?:-url)?|--find-links)[ =]+(\S+)")
# conda's builds of the usual releases show in `pip freeze` with the folder that they were built in.
_CONDA_BUILD = re.compile(r"file:.*(/work\b|conda|croot)")
ANOTHER_INDEX, _A_PATH = "another index", "a path or a URL"


def sources_in(lines: Sequence[str]) -> dict[str, str]:
    """Map each such package to the kind of place. The addresses are a stranger's, and stay out."""
    found: dict[str, str] = {}
    for line in map(str.strip, lines):
        if command := PIP_INSTALL.search(line):
            found = _installed_by(command[1]) | found
        if command or line.startswith(("-e ", "git+")):
            for url in _REPOSITORY.findall(line):
                found[egg_name(url) or _last_name(url)] = "git"
        for name, url in _NAMED.findall(line):
            # A wheel's name has the release, which is then taken like any other version.
            if ".whl" in url:
                found.setdefault(name, ANOTHER_INDEX)
            elif not _CONDA_BUILD.match(url):
                found[name] = "git" if url.startswith("git+") else _A_PATH
        if source := _UV_SOURCE.fullmatch(line):
            found[source[1]] = {"git": "git", "index": ANOTHER_INDEX}.get(source[2], _A_PATH)
        if (row := _EDITABLE_ROW.fullmatch(line)) and "-packages" not in line:
            found[row[1]] = _A_PATH
    return {canonicalize_name(name): kind for name, kind in found.items()}


def lists_another_index(lines: Sequence[str]) -> bool:
    """Whether it quotes a requirements file whose packages may all be from an index of its own."""
    return any(_has_own_index(line) for line in lines if line.lstrip().startswith("-"))


def _has_own_index(arguments: str) -> bool:
    urls = [url.strip("'\"`") for url in _INDEX.findall(arguments) if "://" in url]
    return not all(is_public(url) or cuda_of_index(url) for url in urls)


def _installed_by(arguments: str) -> dict[str, str]:
    has_own_index = _has_own_index(arguments)
    found = {}
    for word in _INDEX.sub(" ", arguments).split():
        word = word.strip("'\"`")
        if word.endswith(".whl"):
            found[_last_name(word)] = ANOTHER_INDEX
        elif "/" in word:
            found[_last_name(word)] = _A_PATH
        elif has_own_index and (name := re.match(r"\w[\w.-]*", word)):
            found[name[0]] = ANOTHER_INDEX
    return found


def _last_name(location: str) -> str:
    """Return the name of the repository, folder or archive, which is usually the package's."""
    path = re.sub(r"^\S*?://[^/]*|[#?@\[].*|/archive/.*", "", location)
    return re.sub(r"-\d.*|\.(git|zip|tar\.gz)$", "", path.rstrip("/").rpartition("/")[2])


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
