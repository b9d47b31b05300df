"""The ways in which the packages of one environment fail to go together."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from more_itertools import map_reduce

from repromatrix.packages.frameworks import cuda_runtimes, framework_of, plain_name
from repromatrix.predict.builds import builds_by_cuda, builds_loaded_with, has_habit
from repromatrix.tools.check.members import Member
from repromatrix.util.versions import major_minor, satisfies

Members = Mapping[str, Member]


@dataclass(frozen=True)
class Conflict:
    """Says why two packages do not go together, and which of them to change."""

    reason: str
    culprit: str
    other: str
    advice: str  # for when no release of the culprit is found that mends it
    wanted: str | None = ""  # a specifier for such a release; None if no release would help


def extension_host(members: Members) -> Member | None:
    return next((member for member in members.values() if member.hosts_extensions), None)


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
    host, brought = extension_host(members), _cuda_libraries_in(members)
    for member in members.values():
        found = (
            *(_against_host(member, host, members) if host and member is not host else ()),
            *_other_cuda_libraries(member, brought),
            *_other_numpy(member, members),
        )
        yield from found[:1]
    yield from _two_builds(members)


def _against_host(member: Member, host: Member, members: Members) -> Iterator[Conflict]:
    ours, theirs = member.wheel.cuda, host.wheel.cuda
    build = f"CUDA {theirs}" if theirs else "the CPU"
    advice = f"Install a build of {member.name} for {host.title} and {build}"

    def conflict(reason: str, also: str = "") -> Conflict:
        rebuild = ", or build it from source beside that" if member.linkage.imports else ""
        return Conflict(reason, member.name, host.name, f"{advice}{also}{rebuild}.")

    if builds := builds_by_cuda(member.wheel):
        if theirs and not builds_loaded_with(member.wheel, theirs):
            yield conflict(
                f"{member.title} has libraries for CUDA {', '.join(builds)}, and {host.title} "
                f"is built for {build}."
            )
        return
    if not member.linkage.imports:
        return
    missing = member.linkage.imports.difference(
        *(m.linkage.exports for m in _providers(member, members))
    )
    if ours and (_cuda_disagrees(member, host) or (missing and not theirs)):
        yield conflict(f"{member.title} is built for CUDA {ours}, and {host.title} for {build}.")
    if not missing:
        return
    own_abi, hosts_abi = _cxx11_abi(member.linkage.imports), _cxx11_abi(host.linkage.exports)
    lacks = (
        f"it needs {len(missing)} symbol{'s' * (len(missing) > 1)} that {host.title} lacks, "
        f"such as {min(missing, key=lambda symbol: (len(symbol), symbol))}"
    )
    if None not in (own_abi, hosts_abi) and own_abi != hosts_abi:
        yield conflict(
            f"{member.title} is built for the other C++ ABI: {lacks}.",
            f" with _GLIBCXX_USE_CXX11_ABI={int(bool(hosts_abi))}",
        )
    else:
        yield conflict(f"{member.title} is built for another {host.name}: {lacks}.")


def _providers(member: Member, members: Members) -> list[Member]:
    """Return the framework, and the other extensions that this one may be linked against."""
    required = {requirement.name for requirement in member.requirements({})}
    return [other for other in members.values() if other.hosts_extensions or other.name in required]


def _cuda_disagrees(member: Member, host: Member) -> bool:
    """Check for a difference that a framework's companions refuse when they are imported."""
    framework, ours, theirs = framework_of(host.name), member.wheel.cuda, host.wheel.cuda
    if not (framework and member.name in framework.companions and ours and theirs):
        return False
    exact = has_habit("needs_same_cuda_minor", member.wheel)
    return not satisfies(theirs, major_minor(ours) if exact else ours.partition(".")[0])


def _cxx11_abi(symbols: Collection[str]) -> bool | None:
    """Tell the C++ ABI by how `const std::string&` is spelled. None if no symbol has one."""
    new = sum("NSt7__cxx1112basic_string" in symbol for symbol in symbols)
    old = sum("RKSs" in symbol for symbol in symbols)
    return new > old if new or old else None


def _cuda_libraries_in(members: Members) -> dict[str, dict[str, Member]]:
    """By library and major version, return the member that brings it."""
    versions = {name: member.version for name, member in members.items()}
    runtimes = {cuda: members[name] for name, cuda in cuda_runtimes(versions).items()}
    if (host := extension_host(members)) and host.wheel.cuda:
        runtimes = {**runtimes, host.wheel.cuda: host}
    cuda = {version.partition(".")[0]: member for version, member in runtimes.items()}
    cudnn = {
        member.version.partition(".")[0]: member
        for name, member in members.items()
        if re.fullmatch(r"nvidia-cudnn(-cu\d+)?", name)
    }
    return {"cudart": cuda, "cublas": cuda, "cudnn": cudnn}


def _other_cuda_libraries(
    member: Member, brought: Mapping[str, Mapping[str, Member]]
) -> Iterator[Conflict]:
    if member.hosts_extensions or not member.wheel.code:
        return
    for library, majors in sorted(member.linkage.cuda_libraries.items()):
        if brought[library] and majors.isdisjoint(brought[library]):
            kind = "cuDNN" if library == "cudnn" else "CUDA"
            major, bringer = max(brought[library].items())
            needs = max(majors, key=int)
            yield Conflict(
                f"{member.title} needs lib{library}.so.{needs}, and {bringer.title} brings {kind} "
                f"{major}, so it works only on a system that has {kind} {needs} too.",
                member.name,
                bringer.name,
                f"Install {_build_for(member, kind, major)}.",
            )


def _build_for(member: Member, kind: str, major: str) -> str:
    framework = framework_of(member.name)
    builds = framework.builds(member.name, major) if framework and kind == "CUDA" else []
    if builds and builds[0].name != member.name:
        return f"{builds[0].name} in place of {member.name}"
    return f"a build of {member.name} for {kind} {major}"


def _other_numpy(member: Member, members: Members) -> Iterator[Conflict]:
    numpy = members.get("numpy")
    if numpy and satisfies(numpy.version, ">=2") and member.linkage.built_for_numpy_1:
        yield Conflict(
            f"{member.title} is built for NumPy 1, and cannot use {numpy.title}.",
            numpy.name,
            member.name,
            f"Install 'numpy<2', or a newer {member.name}.",
            "<2",
        )


def _two_builds(members: Members) -> Iterator[Conflict]:
    """Builds of one framework under two names write to the same folder."""
    builds = [member for member in members.values() if framework_of(member.name)]
    for first, *others in map_reduce(builds, lambda member: plain_name(member.name)).values():
        for other in (other for other in others if other.wheel.cuda != first.wheel.cuda):
            yield Conflict(
                f"{first.title} and {other.title} overwrite each other's files.",
                other.name,
                first.name,
                "Uninstall both, and install one of them.",
                None,
            )
