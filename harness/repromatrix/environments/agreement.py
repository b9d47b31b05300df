"""Whether a lock still says what the matrix asks for. A bad merge can leave it saying otherwise."""

from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.environments.request import EnvironmentRequest
from repromatrix.files import file_digest
from repromatrix.frameworks import Framework, framework_of, plain_name
from repromatrix.index.build_index import BuildIndex
from repromatrix.versions import parse_version, satisfies, split_python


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
