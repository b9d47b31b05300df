"""`matrix.lock`: names, versions and hashes, and no URL, so that it works behind any mirror."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.filelock import wait_for_lock
from repromatrix.disk.files import digest, file_digest, read_text, write_durably
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.errors import HarnessError, UsageError
from repromatrix.model import FrozenModel
from repromatrix.packages.framework_index import BuildIndex
from repromatrix.packages.frameworks import Framework, framework_of, plain_name
from repromatrix.store.runs import FORMAT, StoredFile, parse_stored
from repromatrix.util.versions import parse_version, satisfies, split_python


class CondaPackage(FrozenModel):
    """Pins one file from conda-forge."""

    name: str
    version: str
    build: str
    subdir: str
    file: str
    sha256: str
    noarch: str | None = None
    site_packages: str | None = None
    for_cuda: bool = False


class IndexPackage(FrozenModel):
    """Pins one release from the package index, with the hashes of its files."""

    name: str
    version: str
    files: dict[str, str] = {}  # file name to SHA-256

    @property
    def has_wheel(self) -> bool:
        return any(file.endswith(".whl") for file in self.files)

    @property
    def is_compiled(self) -> bool:
        return self.has_wheel and not any(file.endswith("-any.whl") for file in self.files)

    @property
    def line(self) -> str:
        """The line of a requirements file that installs these very files."""
        hashes = (f"--hash=sha256:{sha}" for sha in self.files.values())
        return " ".join([f"{self.name}=={self.version}", *hashes])


class LockedEnvironment(FrozenModel):
    """Pins every package of one environment."""

    title: str = ""
    conda: tuple[CondaPackage, ...]
    packages: tuple[IndexPackage, ...] = ()
    commits: dict[str, str] = {}  # by a hash of the git URL
    torch_build: str | None = None  # the label of `build_index`, under its name in format 1
    compilers: tuple[CondaPackage, ...] = ()  # installed apart, where a cell would have none
    notes: tuple[str, ...] = ()  # what readers of its cells should know about these versions

    @property
    def build_index(self) -> BuildIndex | None:
        return BuildIndex(self.torch_build) if self.torch_build else None

    @property
    def python(self) -> str:
        return next((package.version for package in self.conda if package.name == "python"), "")

    def with_packages(
        self, packages: Iterable[IndexPackage], commits: dict[str, str], index: BuildIndex | None
    ) -> "LockedEnvironment":
        changes = {"packages": tuple(packages), "commits": commits}
        return self.model_copy(update=changes | {"torch_build": index and index.label})

    @property
    def key(self) -> str:
        return digest(self.model_dump(exclude={"title", "compilers", "notes"}))

    def versions(self) -> dict[str, str]:
        return {p.name: p.version for p in self.conda} | {p.name: p.version for p in self.packages}


class LockContents(StoredFile):
    """Holds a whole lock file. Environments are keyed by the request that they answer."""

    releases: dict[str, tuple[str, ...]] = {}
    environments: dict[str, LockedEnvironment] = {}


class LockFile:
    """Reads and updates the lock file beside a matrix file."""

    def __init__(self, matrix_path: Path) -> None:
        self.path = matrix_path.with_suffix(".lock")
        self.contents = self._read()

    def _read(self) -> LockContents:
        if not self.path.exists():
            return LockContents(format=FORMAT)
        try:
            return parse_stored(self.path, read_text(self.path, 1 << 28), LockContents)
        except ValueError:
            raise UsageError(
                f"{self.path}: is not a whole lock file. Restore it from version control, "
                "or delete it to resolve afresh."
            ) from None

    def update(
        self,
        environments: Mapping[str, LockedEnvironment] | None = None,
        releases: Mapping[str, tuple[str, ...]] | None = None,
        keep_only: Collection[str] | None = None,
    ) -> None:
        """Merge entries into the file as it is now, since another run may have added its own."""
        try:
            with wait_for_lock(f"{digest(str(self.path.resolve()))}.lock"):
                before = self._read()
                kept = {
                    section: {
                        key: entry
                        for key, entry in {**getattr(before, section), **(added or {})}.items()
                        if keep_only is None or key in keep_only
                    }
                    for section, added in (("environments", environments), ("releases", releases))
                }
                self.contents = LockContents(format=FORMAT, **kept)
                if self.contents != before:
                    write_durably(self.path, _layout(self.contents).encode())
        except OSError as error:
            raise HarnessError(f"{self.path} could not be written: {error}") from None


def _layout(contents: LockContents) -> str:
    """JSON with a line for each package, so that a diff shows which ones changed."""
    data = contents.model_dump(mode="json", exclude_defaults=True)
    by_title = sorted(data.pop("environments", {}).items(), key=lambda e: (e[1].get("title"), e[0]))
    return _indent(data | {"environments": dict(by_title)}, 0) + "\n"


def _indent(value: object, depth: int) -> str:
    if isinstance(value, dict) and value and depth < 3:
        items = [f"{json.dumps(key)}: {_indent(item, depth + 1)}" for key, item in value.items()]
        brackets = "{}"
    elif isinstance(value, list) and value and depth == 3:
        items, brackets = [json.dumps(item) for item in value], "[]"
    else:
        return json.dumps(value)
    inside = ",\n".join(f"{' ' * (depth + 1)}{item}" for item in items)
    return f"{brackets[0]}\n{inside}\n{' ' * depth}{brackets[1]}"


# Whether a lock still says what the matrix asks for. A bad merge can leave it saying otherwise.


def disagreement(request: EnvironmentRequest, locked: LockedEnvironment) -> str | None:
    problems = (
        *_of_conda(request, locked),
        *_of_index(request, locked),
        *_of_cuda(request, locked),
        *_of_folders(request, locked),
        *_of_hashes(request, locked),
    )
    return next(iter(problems), None)


def _of_conda(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    versions = {package.name: package.version for package in locked.conda}
    python, is_free_threaded = split_python(request.python)
    builds = (package.build for package in locked.conda if package.name == "python")
    if is_free_threaded and not next(builds, "").endswith("t"):
        yield "its Python is not free-threaded"
    asked = dict.fromkeys(request.conda_specs, "any") | {p.name: p.wanted for p in request.conda}
    for name, wanted in (asked | {"python": python}).items():
        if name not in versions:
            yield f"it lacks {name}"
        # conda-forge has versions, such as 1.1.1w, that Python's rules cannot compare.
        elif parse_version(versions[name]) and not satisfies(versions[name], wanted):
            yield f"it has {name} {versions[name]}, not {wanted}"


def _of_index(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    versions = {plain_name(package.name): package.version for package in locked.packages}
    for line in (*request.requirements, *request.constraints):
        wanted = Requirement(line)
        name = canonicalize_name(wanted.name)
        version = versions.get(plain_name(name))
        is_constraint = line not in request.requirements
        # A marker may rule a line out, and a framework's builds number their releases apart.
        if wanted.marker or name in request.without or (is_constraint and framework_of(name)):
            continue
        if version is None and not (is_constraint or request.conda_names()):
            yield f"it lacks {name}"
        elif version and not satisfies(version, str(wanted.specifier) or "any"):
            yield f"it has {name} {version}, not {wanted.specifier}"
    for package in locked.packages:
        for file in (file for file in package.files if file.endswith(".whl")):
            if parse_version(file.split("-")[1]) not in (None, parse_version(package.version)):
                yield f"it has {file} for {package.name} {package.version}"


def _of_folders(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    """A wheel in a folder of the user's may have been built again under the same name."""
    for folder in (link for link in request.find_links if "://" not in link):
        for file, sha256 in (item for package in locked.packages for item in package.files.items()):
            path = request.folder / folder / file
            if path.is_file() and file_digest(path) != sha256:
                yield f"{folder}/{file} has changed since it was locked"


def _of_hashes(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    files = {package.name: package.files for package in locked.packages}
    for line in request.hashed_lines(locked.python) if locked.python else ():
        if line.algorithms != {"sha256"}:
            continue  # a lock has no other kind
        for file, sha256 in files.get(line.name, {}).items():
            if not line.allows({"sha256": sha256}):
                yield f"it has {file} with a hash that {line.place} does not list"


def _of_cuda(request: EnvironmentRequest, locked: LockedEnvironment) -> Iterator[str]:
    cuda = request.cuda
    for package in locked.packages:
        if cuda and (framework := framework_of(package.name)):
            if not _is_for(cuda, framework, package, locked):
                yield f"it has {package.name} {package.version}, which is not for CUDA {cuda}"
            wanted = framework.libraries_for(package.version, cuda) if cuda != "none" else None
            for name, _, versions in (spec.partition(" ") for spec in wanted or ()):
                found = locked.versions().get(name)
                if found and versions and not satisfies(found, versions):
                    yield f"it has {name} {found}, and {package.name} needs {versions}"


def _is_for(
    cuda: str, framework: Framework, package: IndexPackage, locked: LockedEnvironment
) -> bool:
    release, _, label = package.version.partition("+")
    if framework.own_index:
        if label := locked.torch_build or label:
            return label == BuildIndex.for_cuda(cuda).label
        return framework.default_cuda_of(release) in (None, cuda)
    builds = framework.builds(package.name, cuda)
    fits = any(build.name == package.name and satisfies(release, build.version) for build in builds)
    return fits and not framework.lacks_plugin(locked.versions(), cuda)
