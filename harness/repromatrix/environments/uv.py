"""Resolving and installing with uv."""

import os
import re
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import tomli_w
from packaging.utils import canonicalize_name
from uv import find_uv_bin

from repromatrix.disk.files import PROJECT_FILES, own_dir
from repromatrix.environments.cache import FROM_INDEXES
from repromatrix.environments.launcher import launcher_for, launcher_variables
from repromatrix.environments.lock import IndexPackage
from repromatrix.environments.pylock import (
    Resolution,
    read_pylock,
    resolving_platform,
    write_pylock,
)
from repromatrix.environments.request import PRE, EnvironmentRequest
from repromatrix.errors import BuildFailedError, HarnessError, UnavailableError
from repromatrix.packages import offline
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.index_settings import INDEX_OPTION, chosen_indexes, uv_settings
from repromatrix.util.credentials import without_credentials
from repromatrix.util.verbose import run_command

# Telling from uv's messages whether there is no such build, or the index or this host failed.


_OUR_FAILURE = re.compile(
    r"Failed to fetch|error sending request|Request failed|HTTP status|Hash mismatch"
    r"|40[13] (Unauthorized|Forbidden)|could not be queried|No space left"
    r"|network (was|connectivity)|Permission denied \(os|Failed to (extract|write)"
    r"|Git operation failed"
)
# uv names a package from a path or from git by its URL, and one with no name not at all.
_OWN_BUILD = re.compile(
    r"Failed to (download and )?build `([^`]* @ )?(file:|git\+)"
    r"|(?m:^error: (The build backend|Failed to parse metadata|.* does not appear to be a Python))"
)
_NO_SUCH_BUILD = re.compile(
    r"No solution found|Failed to (download and )?build|does not match given name"
    r"|does not appear to be a Python project|not compatible with|incompatible with"
    r"|failed to find (branch|tag|commit)|couldn't find remote ref|Requested extras? not found"
)
_NOT_AT_HAND = re.compile(
    r"(?:Because|Failed to download(?: and build)?) `?([\w.-]+)[^\n]*"
    r"(?:was not found in the (?:cache|provided)|needs to be downloaded|\n.*(?:Network|Remote Git))"
)


def failure(output: str) -> HarnessError | UnavailableError:
    text = " ".join(without_credentials(output[max(output.find("error:"), 0) :]).split())
    text = re.sub(r"^error: | when resolving dependencies", "", text).replace(" cause:", ":")
    text = text if len(text) <= 700 else f"{text[:350]} ... {text[-350:]}"
    if offline.enabled and (absent := _NOT_AT_HAND.search(output)):
        return offline.lacking(f"the package {absent[1]}")
    undated = re.findall(r"([\w.]+)-\S+ is missing an upload date", output)
    # A mirror may lack the dates of a few files only, and the failure then has another cause.
    nothing_left = re.findall(r"no versions? of ([\w.-]+)|([\w.-]+)\S* ha(?:s|ve) no publish", text)
    emptied = {one or other for one, other in nothing_left}
    if blamed := [name for name in undated if name.replace("_", "-").lower() in emptied]:
        return HarnessError(
            f"The index gives no upload times for {blamed[0]}, so 'as_of' cannot choose among its "
            "releases. Pin its version, use an index that gives them, or remove 'as_of'."
        )
    unknown_revision = re.search(r"failed to find|couldn't find remote ref", output)
    is_ours = _OUR_FAILURE.search(output) and not unknown_revision
    if _OWN_BUILD.search(output) and not (is_ours or unknown_revision):
        return _build_failure(output, text)
    if is_ours or not _NO_SUCH_BUILD.search(output):
        return HarnessError(f"uv failed: {text}")
    return UnavailableError(text)


def _build_failure(output: str, text: str) -> BuildFailedError:
    name = re.search(r"build `([^` ]+) @", output)
    # A compiler's first error says more than the exception that it leads to.
    compiling = re.findall(r"(?m)^ +(\S.* error: .*)", output)[:1]
    raised = re.findall(r"(?m)^ +([\w.]*Error: .*|error: .*)", output)[-1:]
    reason = next(iter(compiling + raised), text)
    subject = name[1] if name else "The local package"
    return BuildFailedError(f"{subject} does not build: {reason[:700]}", output)


# uv's settings. The user's say where the indexes are, and never which versions to take.


_KEPT_SETTINGS = re.compile(
    r"find-links|no-index|index-strategy|native-tls|system-certs|keyring-provider"
    r"|allow-insecure-host|(https?|no)-proxy|concurrent-.*"
)
_KEPT_VARIABLES = re.compile(
    r"UV_(CACHE_DIR|FIND_LINKS|INDEX_STRATEGY|NATIVE_TLS|SYSTEM_CERTS|KEYRING_PROVIDER"
    r"|INSECURE_HOST|CREDENTIALS_DIR|GIT_LFS|OFFLINE|CONCURRENT_\w+|HTTP_\w+|\w+_TIMEOUT"
    r"|INDEX_\w+_(USERNAME|PASSWORD))"
)
_DROPPED_VARIABLES = re.compile(r"UV_\w+|VIRTUAL_ENV|CONDA_PREFIX|PYTHON(PATH|HOME)")


def index_settings(options: Sequence[str]) -> dict[str, Any]:
    """Return a `uv.toml` for the user's indexes, and those in a requirements file's `options`."""
    theirs, indexes = uv_settings(), chosen_indexes(options)
    settings = {key: value for key, value in theirs.items() if _KEPT_SETTINGS.fullmatch(key)}
    urls = [*indexes.first, *filter(None, [indexes.default])]
    if indexes.extra:
        from repromatrix.packages.releases import endpoint

        # pip takes the best version from all its indexes. uv's own kind still hides later ones.
        strategy = "unsafe-first-match" if indexes.first else "unsafe-best-match"
        settings.setdefault("index-strategy", strategy)
        urls = [*indexes.first, endpoint(options), *indexes.extra]
    entries: list[dict[str, Any]] = [{"url": url} for url in dict.fromkeys(urls)]
    if indexes.default or indexes.extra:
        entries[-1]["default"] = True  # so that the public index is not added
    flat = [index for index in theirs.get("index", []) if "format" in index]
    return settings | {"index": flat + entries}


def uv_variables() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if _KEPT_VARIABLES.fullmatch(name) or not _DROPPED_VARIABLES.fullmatch(name)
    }
    # Keep uv's cache beside the environments, so that files are hard-linked and not copied.
    kept.setdefault("UV_CACHE_DIR", str(own_dir() / FROM_INDEXES))
    if offline.enabled:
        kept["UV_OFFLINE"] = "1"
    return kept | {"UV_PYTHON_DOWNLOADS": "never", "GIT_TERMINAL_PROMPT": "0"}


DEADLINE = 3600
# uv builds a setup.py with setuptools 40.8 or newer, which came out on this day.
_FIRST_BUILD_DAY = "2019-02-05"
# These require `pytz>=2011k`, which is no version, so uv would pass them all over.
_OLD_PANDAS = (
    "0.19.2 0.20.1 0.20.2 0.20.3 0.21.0 0.21.1 0.22.0 "
    "0.23.0 0.23.1 0.23.2 0.23.3 0.23.4 0.24.0 0.24.1 0.24.2"
)
_MENDED_METADATA = {
    "dependency-metadata": [
        {"name": "pandas", "version": v, "requires-dist": ["numpy", "python-dateutil>=2", "pytz"]}
        for v in _OLD_PANDAS.split()
    ]
}


@dataclass(frozen=True)
class ResolverInput:
    """Holds what uv is asked to resolve."""

    requirements: Sequence[str]
    constraints: Sequence[str] = ()
    overrides: Sequence[str] = ()
    excludes: Sequence[str] = ()
    as_of: str | None = None
    undated: Sequence[str] = ()  # the names to which `as_of` does not apply
    resolution: str = "highest"
    only_wheels: Sequence[str] = ()

    def constrained(self, *lines: str) -> "ResolverInput":
        return replace(self, constraints=[*self.constraints, *lines])


@dataclass(frozen=True)
class Uv:
    """Runs uv for one Python."""

    python: Path
    machine: str
    options: Sequence[str] = ()  # lines for the top of a requirements file
    preferred: Mapping[str, str] = field(default_factory=dict)  # versions to keep where they fit
    settings: Mapping[str, Any] = field(default_factory=dict)  # laid over those for the indexes
    advice: str = ""  # what to try if its index fails
    request: EnvironmentRequest | None = None  # without one, it builds no source package

    @classmethod
    def of(cls, request: EnvironmentRequest, prefix: Path) -> "Uv":
        python = prefix / "bin" / "python"
        return cls(python, request.machine, request.option_lines(), request=request)

    def using(self, index: BuildIndex | None, names: Sequence[str]) -> "Uv":
        """Also offer the builds of these packages, and no others, from a framework's own index."""
        pages = [f"--find-links {index.url()}{name}/" for name in names] if index else []
        return replace(self, options=[*self.options, *pages])

    def only(self, index: BuildIndex) -> "Uv":
        """Use a framework's own index, and no other."""
        # PyTorch's index answers 403 for a name or a CUDA that it lacks.
        entry = {"url": index.url(), "default": True, "ignore-error-codes": [403]}
        options = [line for line in self.options if line == PRE]
        return replace(self, options=options, settings={"index": [entry]}, advice=index.advice)

    def addresses(self) -> list[str]:
        """List the indexes and pages in use, whose credentials a download may need."""
        own = [entry["url"] for entry in self.settings.get("index", ())]
        named = re.findall(r"https?://\S+", " ".join(self.options))
        return [*own, *chosen_indexes(self.options).all(), *named]

    def resolve(self, problem: ResolverInput) -> Resolution:
        return read_pylock(self._compile(problem).stdout)

    def each(self, requirements: Sequence[str]) -> Resolution:
        """Resolve the newest version of each distribution, without what it requires."""
        return read_pylock(self._compile(ResolverInput(requirements), "--no-deps").stdout)

    def alone(self, requirement: str, index: BuildIndex | None = None) -> IndexPackage:
        (package,) = (self.only(index) if index else self).each([requirement]).packages.values()
        return package

    def requirements_of(
        self, project: Path, extras: Sequence[str], overrides: Sequence[str]
    ) -> list[tuple[str, str]]:
        """List a local project's own requirements, each as a name and uv's range of versions."""
        file = next(filter(Path.exists, (project / name for name in PROJECT_FILES)))
        flags = [str(file), "--no-deps", "--verbose", *(f"--extra={extra}" for extra in extras)]
        log = self._compile(ResolverInput([], overrides=overrides), *flags).stderr
        found = re.findall(r"Adding direct dependency: ([\w.-]+)(?:\[.*?\])?(?:\{.*?\})?(.*)", log)
        return [(canonicalize_name(name), versions) for name, versions in found]

    def install(
        self,
        lines: Sequence[str],
        *flags: str,
        as_of: str | None = None,
        built: Sequence[str] = (),
    ) -> None:
        """Install exactly these. The tools that build the packages in `built` are of `as_of`."""
        # uv would reuse a wheel that it built on another date, unless the date is in its key.
        keys = {name: {"REPROMATRIX_AS_OF": as_of} for name in built if as_of}
        uv = replace(self, settings={**self.settings, "extra-build-variables": keys})
        flags += ("--no-deps", "--link-mode", "hardlink", *_dates(as_of, built))
        try:
            uv._run("install", flags, {"--requirements": lines})
        except UnavailableError as error:
            if "No solution found" in str(error) and "Failed to" not in str(error):
                advice = "The index no longer serves what is locked; try `lock --upgrade`."
                raise HarnessError(f"{advice} {error}") from None
            raise

    def _compile(self, problem: ResolverInput, *more: str) -> "subprocess.CompletedProcess[str]":
        flags = [*more, *_dates(problem.as_of, problem.undated), "--resolution", problem.resolution]
        flags += ["--format", "pylock.toml", "--no-header"]
        flags += ["--python-platform", resolving_platform(self.machine)]
        flags += [f"--only-binary={name}" for name in problem.only_wheels]
        files = {
            "": problem.requirements,
            "--constraints": problem.constraints,
            "--overrides": problem.overrides,
            "--excludes": problem.excludes,
        }
        return self._run("compile", flags, files)

    def _run(
        self, verb: str, flags: Sequence[str], files: dict[str, Sequence[str]]
    ) -> "subprocess.CompletedProcess[str]":
        command = [find_uv_bin(), "pip", verb, "--color", "never", "--config-file", "uv.toml"]
        if self.request:
            command += ["--python", str(launcher_for(self.python))]
        else:
            command += ["--python", str(self.python), "--no-build"]
        # uv ignores --pre in a file, and its indexes are among the settings.
        command += ["--prerelease", "allow"] if PRE in self.options else []
        options = [line for line in self.options if not (line == PRE or INDEX_OPTION.match(line))]
        settings = index_settings(self.options) | _MENDED_METADATA | dict(self.settings)
        written = {"uv.toml": tomli_w.dumps(settings)}
        for number, (flag, lines) in enumerate(files.items()):
            if lines or not number:
                written[f"{number}.txt"] = "\n".join(lines if number else [*options, *lines])
                command += filter(None, (flag, f"{number}.txt"))
        if verb == "compile" and self.preferred:
            # uv keeps the versions that it finds in the file that it is about to write.
            written["pylock.toml"] = write_pylock(self.preferred)
            command += ["--output-file", "pylock.toml"]
        with tempfile.TemporaryDirectory(prefix="repromatrix-uv-") as folder:
            for name, text in written.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            variables, our_error = uv_variables(), Path(folder, "error")
            if self.request:
                variables |= launcher_variables(self.python, self.request, our_error)
            try:
                done = run_command([*command, *flags], cwd=folder, env=variables, timeout=DEADLINE)
            except subprocess.TimeoutExpired:
                raise HarnessError(f"uv did not finish in {DEADLINE} s.") from None
            if our_error.exists():
                raise HarnessError(our_error.read_text("utf-8"))
        if done.returncode:
            raise self._failure(re.sub(r"(?m)^DEBUG .*\n", "", done.stderr))
        return done

    def _failure(self, output: str) -> Exception:
        error = failure(output)
        # uv says "not found" both for a name that an index lacks and for a broken index.
        is_absent = isinstance(error, UnavailableError) and "not found in the package reg" in output
        if is_absent and "index" not in self.settings:
            from repromatrix.packages.releases import endpoint, require_answer

            require_answer(endpoint(self.options))
        if self.advice and isinstance(error, HarnessError) and not offline.enabled:
            return HarnessError(f"{error} ({self.advice})")
        return error


def remove_from_cache(wheels: Sequence[Path]) -> None:
    """Have uv remove these unpacked wheels, since it keeps records that point at them.

    uv removes by name, so their other versions go too. Environments keep their own hard links.
    """
    names = set()
    for wheel in wheels:
        for metadata in wheel.glob("*.dist-info"):
            names.add(metadata.name.partition("-")[0])
    # `prune` takes the wheels that no record points at. With no name, `clean` would take all.
    steps = [["clean", *sorted(names)], ["prune"]] if names else [["prune"]]
    # Named here, because a UV_CACHE_DIR of the user's is not ours to prune.
    options = ["--cache-dir", str(own_dir() / FROM_INDEXES), "--no-config", "--color", "never"]
    for step in steps:
        done = run_command([find_uv_bin(), "cache", *step, *options], env=uv_variables())
        if done.returncode:
            raise HarnessError(f"uv could not prune its cache: {' '.join(done.stderr.split())}")


def _dates(as_of: str | None, undated: Sequence[str]) -> list[str]:
    if as_of is None:
        return []
    days = {"setuptools": f"{_FIRST_BUILD_DAY}T23:59:59.999Z"} if as_of < _FIRST_BUILD_DAY else {}
    days |= dict.fromkeys(sorted(undated), "false")
    exempt = (f"--exclude-newer-package={name}={day}" for name, day in days.items())
    return [f"--exclude-newer={as_of}T23:59:59.999Z", *exempt]
