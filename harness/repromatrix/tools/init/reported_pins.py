"""Choosing which of a bug report's packages to pin, and to which releases."""

import re

from packaging.utils import canonicalize_name

from repromatrix.causes.tracebacks import packages_in
from repromatrix.environments.requirements import cuda_of_index, is_public
from repromatrix.errors import HarnessError
from repromatrix.packages.frameworks import framework_of, frameworks, plain_name
from repromatrix.packages.modules import also_needed_by, is_known
from repromatrix.packages.releases import Release, Releases
from repromatrix.tools.explain.environment import ReportedBuild, ReportedEnvironment
from repromatrix.tools.explain.versions import Library, libraries, needed_by_words
from repromatrix.tools.init.drafts import DraftValue, guess
from repromatrix.tools.init.requirements import egg_name
from repromatrix.tools.init.script import package_for, unknown_remarks
from repromatrix.util.text import list_some
from repromatrix.util.versions import parse_version

_LACKS_AN_ATTRIBUTE = re.compile(r"module '(\w+)[\w.]*' has no")
# Tracebacks pass through these, but they are not what to pin.
_TOOLS = {"pip", "pkg_resources", "IPython", "ipykernel", "wheel", "ComfyUI"}

_PIP_INSTALL = re.compile(r"\bpip3? install (.*)")
_NAME_AT_URL = re.compile(r"(?<![\w.-])([A-Za-z0-9][\w.-]*)(?:\[[\w, -]*\])? ?@ ?(\w[\w+]*:/\S+)")
_REPOSITORY = re.compile(r"git\+\w+://[^\s'\"`]+")
_EDITABLE_ROW = re.compile(r"([A-Za-z][\w.-]*) +\d\S* +(?:[/~]|[A-Z]:\\)\S*")  # of `pip list`
_UV_SOURCE = re.compile(r"(?:# )?([\w.-]+) ?= ?\{ ?(git|path|url|index) ?=.*")
_INDEX = re.compile(r"(?:^|\s)(?:-i|-f|--(?:extra-)?index(?:-url)?|--find-links)[ =]+(\S+)")
# conda's builds of the usual releases show in `pip freeze` with the folder that they were built in.
_CONDA_BUILD = re.compile(r"file:.*(/work\b|conda|croot)")
# The kinds of place that a package can be from, besides the usual index, each with its words.
_PLACES = {"git": "git", "index": "another index", "path": "a path or a URL"}


class Needs:
    """The packages that a reproducer needs. Each name is from our tables, or from the report."""

    def __init__(
        self, modules: set[str], code: str, environment: ReportedEnvironment, text: str
    ) -> None:
        # From plain names to the report's distributions, as `mxnet` to `mxnet-cu110`.
        longest_first = sorted(environment.packages, key=len, reverse=True)
        self.reported = {_plain(name): name for name in longest_first}
        self.imported: list[str] = []
        self.in_traceback: list[str] = []
        self.unknown: list[str] = []  # modules for which no package is known
        in_frames = {*packages_in(text), *_LACKS_AN_ATTRIBUTE.findall(text)} - _TOOLS
        named = {*self.reported, *environment.packages}
        for module in sorted(modules | in_frames):
            name = package_for(module, named) or package_for(module, libraries())
            if name and _plain(name) in self.reported:
                name = _plain(name)
            if name and module in in_frames:
                self.in_traceback.append(name)
            if name and module in modules:
                self.imported.append(name)
            elif module in modules:
                self.unknown.append(module)

        # The imports and what they cannot run without, each with the reason.
        self.required = dict.fromkeys(self.imported, "the script imports it")
        for name in needed_by_words(code):
            self.required.setdefault(name, "the script's options need it")
        self.optional = self._add_dependencies()

    def _add_dependencies(self) -> list[str]:
        """Require what the libraries need. Return what they load only if it is installed."""
        named_by_the_script = set(self.required)
        found = list(self.required)
        for name in found:  # which grows
            library = libraries().get(name, Library())
            if named_by_the_script.intersection(library.unless):
                continue
            needed = [*library.needs, *also_needed_by(name)]
            for other in needed:
                self.required.setdefault(other, f"{name} needs it")
            used = [other for other in library.uses if other in self.reported]
            for other in needed + used:
                if other not in found:
                    found.append(other)
        return [name for name in found if name not in self.required]


def _plain(distribution: str) -> str:
    return re.sub(r"-(gpu|cpu|headless)$", "", plain_name(distribution))


def is_vouched_for(name: str) -> bool:
    """Whether one of our tables says that the index's package of this name is the real one."""
    return is_known(name) or name in libraries() or bool(framework_of(name))


class Pins:
    """The packages to take from a report, with their versions."""

    def __init__(self, environment: ReportedEnvironment, text: str, needs: Needs) -> None:
        self.packages: dict[str, DraftValue] = {}
        self.releases: list[Release] = []  # of those packages, as far as the index says
        self.required: list[str] = []  # the framework, and what the script needs
        self.optional: list[str] = []  # what those load if it is installed
        self.left_out: list[str] = []  # remarks on what the script will lack
        self.is_index_down = False
        self.build = _main_build(environment, needs)  # the framework that `cuda` is about

        unused = dict(needs.reported)
        required = needs.required
        if self.build:
            family = plain_name(self.build.distribution)
            unused[family] = self.build.distribution
            required = {family: "the report is about it"} | required
        names = [*required, *needs.optional]
        # NumPy is always pinned, because its releases break other packages most often.
        for name in sorted({*needs.in_traceback, "numpy"}):
            if name in unused and not framework_of(name):
                names.append(name)

        sources, usual_source = _sources_in(text)
        for name in dict.fromkeys(names):
            distribution = unused.pop(name, name)
            key = name if framework_of(name) else distribution
            version = environment.packages.get(distribution)
            source = sources.get(distribution, usual_source)
            pin = self._pin(key, distribution, version, source)
            if pin is None:
                continue
            self.packages[key] = pin if version else _without_a_version(key, required[name], text)
            if name in required:
                self.required.append(key)
            elif name in needs.optional:
                self.optional.append(key)
        self.left_out += unknown_remarks(needs.unknown)
        self.unused = sorted(f"{name} {environment.packages[name]}" for name in unused.values())

    def remarks(self) -> list[str]:
        remarks = list(self.left_out)
        if names := ", ".join(name for name in self.packages if not is_vouched_for(name)):
            remarks.append(f"Only the report says what these are, so check them first: {names}.")
        if self.unused:
            about = "Also in the report, and worth a pin if the failure does not show"
            remarks.append(f"{about}: {list_some(self.unused, 30)}.")
        if self.is_index_down:
            remarks.append("The index did not answer, so no release here was checked.")
        return remarks

    def listed(self, project: str) -> list[Release]:
        """Return the project's final releases, oldest first, or none once the index has failed."""
        if not self.is_index_down:
            try:
                return Releases().final(project)
            except HarnessError:
                self.is_index_down = True
        return []

    def _pin(
        self, key: str, distribution: str, version: str | None, source: str | None
    ) -> DraftValue | None:
        """Choose the version for `packages`, or leave the package out and say why."""
        # A known project is safe from another index, or from a checkout that names its version.
        if source and not (is_vouched_for(key) and (version or source == "index")):
            self.left_out.append(
                f"{key} is left out, since it was installed from {_PLACES[source]}, and the "
                "index's may be another package. Add it by its path or git+ URL, or by its version."
            )
            return None
        framework = framework_of(key)
        project = distribution if framework and framework.source_only else key
        if not self.listed(project) and not self.is_index_down:
            found = f"{distribution} {version}" if version else distribution
            self.left_out.append(f"{found} is not on the index. Add it by its path or git+ URL.")
            return None
        pin = self._nearest_release(project, version) if version else DraftValue("any")
        if source in ("git", "path"):
            return guess(
                pin.value, f"the index's release; the reporter's is from {_PLACES[source]}"
            )
        return pin

    def _nearest_release(self, project: str, reported: str) -> DraftValue:
        version = parse_version(reported.partition("+")[0])
        if version is None:
            return guess("any", f"the report's {reported} names no release")
        text, is_exact = version.base_version, not version.is_prerelease
        if listed := self.listed(project):
            newest = Releases().newest
            release = newest(project, f"=={text}") or newest(project, text)
            if release is None:
                release = newest(project, f"<{text}") or listed[0]
                text, is_exact = release.version.base_version, False
            self.releases.append(release)
        if is_exact:
            return DraftValue(text)
        return guess(text, f"the nearest release to the report's {reported}")


def _without_a_version(name: str, why: str, text: str) -> DraftValue:
    commands = " ".join(_PIP_INSTALL.findall(text))
    asked = re.findall(rf"(?i)(?<![\w-]){name.replace('-', '[-_]')}==(\d+(?:\.\d+)+)", commands)
    if len(set(asked)) == 1:
        return guess(asked[0], "from a `pip install` in the report")
    return guess("any", f"{why}, and the report has no version")


def _main_build(environment: ReportedEnvironment, needs: Needs) -> ReportedBuild | None:
    """Pick the framework build that the report is about, preferring a CUDA build."""
    preferred = {framework.name for framework in frameworks() if framework.preferred}

    def rank(build: ReportedBuild) -> tuple[bool, bool]:
        return build.cuda in (None, "none"), build.distribution not in preferred

    by_family: dict[str, ReportedBuild] = {}
    for build in sorted(environment.builds, key=rank):
        by_family.setdefault(plain_name(build.distribution), build)
    needed = [name for name in (*needs.required, *needs.optional) if framework_of(name)]
    for name in needed or needs.in_traceback:
        if name in by_family:
            return by_family[name]
    if not needed:
        # A notebook service's list has every framework, and says nothing of which one is in use.
        return by_family.popitem()[1] if len(by_family) == 1 else None
    # Whatever its version, a framework with no default CUDA build needs `cuda` to use a GPU.
    framework = framework_of(needed[0])
    if framework and not framework.default_cuda:
        return ReportedBuild(distribution=framework.name, version="any")
    return None


def _sources_in(text: str) -> tuple[dict[str, str], str | None]:
    """Return the kind of place that some packages are from, and that of all others.

    The addresses are a stranger's, and stay out of the matrix.
    """
    found: dict[str, str] = {}
    of_others = None
    for line in map(str.strip, text.split("\n")):
        if line.startswith("-") and _has_own_index(line):  # in a requirements file
            of_others = "index"
        if command := _PIP_INSTALL.search(line):
            found = _installed_by(command[1]) | found
        if command or line.startswith(("-e ", "git+")):
            for url in _REPOSITORY.findall(line):
                found[egg_name(url) or _last_name(url)] = "git"
        for name, url in _NAME_AT_URL.findall(line):
            # A wheel's name has the release, which is then taken like any other version.
            if ".whl" in url:
                found.setdefault(name, "index")
            elif not _CONDA_BUILD.match(url):
                found[name] = "git" if url.startswith("git+") else "path"
        if source := _UV_SOURCE.fullmatch(line):
            found[source[1]] = source[2].replace("url", "path")
        if (row := _EDITABLE_ROW.fullmatch(line)) and "-packages" not in line:
            found[row[1]] = "path"
    return {canonicalize_name(name): kind for name, kind in found.items()}, of_others


def _has_own_index(arguments: str) -> bool:
    urls = [url.strip("'\"`") for url in _INDEX.findall(arguments) if "://" in url]
    return not all(is_public(url) or cuda_of_index(url) for url in urls)


def _installed_by(arguments: str) -> dict[str, str]:
    has_own_index = _has_own_index(arguments)
    found = {}
    for word in _INDEX.sub(" ", arguments).split():
        word = word.strip("'\"`")
        if word.endswith(".whl"):
            found[_last_name(word)] = "index"
        elif "/" in word:
            found[_last_name(word)] = "path"
        elif has_own_index and (name := re.match(r"\w[\w.-]*", word)):
            found[name[0]] = "index"
    return found


def _last_name(location: str) -> str:
    """Return the name of the repository, folder or archive, which is usually the package's."""
    path = re.sub(r"^\S*?://[^/]*|[#?@\[].*|/archive/.*", "", location)
    return re.sub(r"-\d.*|\.(git|zip|tar\.gz)$", "", path.rstrip("/").rpartition("/")[2])
