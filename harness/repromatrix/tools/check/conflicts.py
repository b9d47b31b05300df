"""The ways in which the packages of one environment fail to go together."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from repromatrix.packages.frameworks import cuda_runtimes, framework_of, plain_name
from repromatrix.predict.rules import builds_by_cuda, builds_loaded_with, has_quirk
from repromatrix.tools.check.members import Member, Members
from repromatrix.util.text import count
from repromatrix.util.versions import major_minor, satisfies


@dataclass(frozen=True)
class Conflict:
    """Why two packages do not go together, and which of them to change."""

    reason: str
    culprit: str
    other: str
    advice: str  # for when no release of the culprit is found that fixes it
    wanted: str | None = ""  # a specifier for such a release; None if no release would help

    @property
    def names(self) -> tuple[str, str]:
        return self.other, self.culprit


def extension_host(members: Members) -> Member | None:
    """Return the framework that compiled extensions link against."""
    return next((member for member in members.values() if member.hosts_extensions), None)


def versions_of(members: Members) -> dict[str, str]:
    return {name: member.version for name, member in members.items()}


def declared_conflicts(members: Members, markers: Mapping[str, str]) -> Iterator[Conflict]:
    for member in members.values():
        for requirement in member.requirements(markers):
            name, wanted = requirement.name, requirement.specifier
            present = members.get(name)
            if present and satisfies(present.version, str(wanted) or "any"):
                continue
            has = present.version if present else "none"
            reason = f"{member.title} requires {name}{wanted}, and the environment has {has}."
            yield Conflict(reason, name, member.name, f"Install '{name}{wanted}'.")


def binary_conflicts(members: Members) -> Iterator[Conflict]:
    """Yield what no declared requirement shows, at most once for each package."""
    host = extension_host(members)
    for member in members.values():
        conflict = None
        if host and member is not host:
            conflict = _against_host(member, host, members)
        if conflict := conflict or _other_cuda(member, members) or _other_numpy(member, members):
            yield conflict
    yield from _two_builds(members)


def _against_host(member: Member, host: Member, members: Members) -> Conflict | None:
    build = f"CUDA {host.cuda}" if host.cuda else "the CPU"

    def conflict(reason: str, flag: str = "") -> Conflict:
        advice = f"Install a build of {member.name} for {host.title} and {build}{flag}"
        if member.imports:
            advice += ", or build it from source beside that"
        return Conflict(f"{member.title} {reason}.", member.name, host.name, f"{advice}.")

    if builds := builds_by_cuda(member):
        if not host.cuda or builds_loaded_with(builds, host.cuda):
            return None
        cudas = ", ".join(builds)
        return conflict(f"has libraries for CUDA {cudas}, and {host.title} is built for {build}")
    if not member.imports:
        return None
    # An extension may also be linked against the other extensions that it requires.
    missing, required = member.imports, member.required_names({})
    for other in members.values():
        if other.hosts_extensions or other.name in required:
            missing -= other.exports
    if member.cuda and (_refuses_hosts_cuda(member, host) or (missing and not host.cuda)):
        return conflict(f"is built for CUDA {member.cuda}, and {host.title} for {build}")
    if not missing:
        return None
    shortest = min(sorted(missing), key=len)
    lacks = f"it needs {count(len(missing), 'symbol')} that {host.title} lacks, such as {shortest}"
    hosts_abi = _cxx11_abi(host.exports)
    if {_cxx11_abi(member.imports), hosts_abi} == {0, 1}:
        flag = f" with _GLIBCXX_USE_CXX11_ABI={hosts_abi}"
        return conflict(f"is built for the other C++ ABI: {lacks}", flag)
    return conflict(f"is built for another {host.name}: {lacks}")


def _refuses_hosts_cuda(member: Member, host: Member) -> bool:
    """A framework's companions compare their CUDA with its own when they are imported."""
    framework = framework_of(host.name)
    if not (framework and member.name in framework.companions and member.cuda and host.cuda):
        return False
    exact = has_quirk("needs_same_cuda_minor", member)
    return not satisfies(host.cuda, major_minor(member.cuda) if exact else _major(member.cuda))


def _cxx11_abi(symbols: Collection[str]) -> int | None:
    """Tell the C++ ABI, 0 or 1, by how `const std::string&` is spelled. None if it is not used."""
    new = sum("NSt7__cxx1112basic_string" in symbol for symbol in symbols)
    old = sum("RKSs" in symbol for symbol in symbols)
    return int(new > old) if new or old else None


def _other_cuda(member: Member, members: Members) -> Conflict | None:
    """Find a CUDA library of which it needs another major version than the set brings."""
    if member.hosts_extensions or not member.code:
        return None
    for library, majors in sorted(member.cuda_libraries.items()):
        kind = "cuDNN" if library == "cudnn" else "CUDA"
        brought = _brought(kind, members)
        if not brought or majors.intersection(brought):
            continue
        major, needs = max(brought), max(majors, key=int)
        reason = (
            f"{member.title} needs lib{library}.so.{needs}, and {brought[major].title} brings "
            f"{kind} {major}, so it works only on a system that has {kind} {needs} too."
        )
        advice = f"Install a build of {member.name} for {kind} {major}."
        framework = framework_of(member.name)
        builds = framework.builds(member.name, major) if framework and kind == "CUDA" else []
        if builds and builds[0].name != member.name:
            advice = f"Install {builds[0].name} in place of {member.name}."
        return Conflict(reason, member.name, brought[major].name, advice)
    return None


def _brought(kind: str, members: Members) -> dict[str, Member]:
    """By major version of CUDA or cuDNN, return the member that brings it."""
    brought = {}
    runtimes = cuda_runtimes(versions_of(members))
    for name, member in members.items():
        is_cudnn = re.fullmatch(r"nvidia-cudnn(-cu\d+)?", name)
        if (kind == "cuDNN" and is_cudnn) or (kind == "CUDA" and name in runtimes):
            brought[_major(member.version)] = member
    host = extension_host(members)
    if kind == "CUDA" and host and host.cuda:
        brought[_major(host.cuda)] = host
    return brought


def _major(version: str) -> str:
    return version.partition(".")[0]


def _other_numpy(member: Member, members: Members) -> Conflict | None:
    numpy = members.get("numpy")
    if not (member.built_for_numpy_1 and numpy and satisfies(numpy.version, ">=2")):
        return None
    reason = f"{member.title} is built for NumPy 1, and cannot use {numpy.title}."
    advice = f"Install 'numpy<2', or a newer {member.name}."
    return Conflict(reason, "numpy", member.name, advice, wanted="<2")


def _two_builds(members: Members) -> Iterator[Conflict]:
    """Builds of one framework under two names write to the same folder."""
    first_builds: Members = {}
    for name, member in members.items():
        if not framework_of(name):
            continue
        first = first_builds.setdefault(plain_name(name), member)
        if first.cuda != member.cuda:
            reason = f"{first.title} and {member.title} overwrite each other's files."
            advice = "Uninstall both, and install one of them."
            yield Conflict(reason, name, first.name, advice, wanted=None)
