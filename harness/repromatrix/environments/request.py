"""Everything that decides a variant's resolution. Variants that ask the same share one."""

import os
import platform
import sys
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from repromatrix.disk.files import digest, is_yaml
from repromatrix.environments.requirements import HashedLine, RequirementsFile
from repromatrix.environments.sources import SourcePackage
from repromatrix.matrix.values import is_git, is_path
from repromatrix.model import FrozenModel, Package, Plan, Variant
from repromatrix.packages.frameworks import plain_name
from repromatrix.util.credentials import identity_of
from repromatrix.util.versions import major_minor, name_of, to_specifier

PRE = "--pre"
CUDA_PACKAGES = ("cuda-version", "cudatoolkit")  # on conda-forge, these fix the CUDA of the rest
_OUR_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_MACHINES = ("x86_64", "aarch64", "ppc64le")


class EnvironmentRequest(FrozenModel):
    """Holds what a variant asks to have installed, before any version is chosen."""

    folder: Path
    title: str
    machine: str
    python: str
    cuda: str | None
    as_of: str | None
    conda: tuple[Package, ...]
    requirements: tuple[str, ...]
    constraints: tuple[str, ...]
    sources: tuple[SourcePackage, ...]
    options: tuple[str, ...]
    find_links: tuple[str, ...]
    override: tuple[str, ...]
    without: tuple[str, ...]
    conda_specs: dict[str, str] = {}  # from an environment.yml, by name
    resolution: str = "highest"
    hashed: tuple[HashedLine, ...] = ()

    @cached_property
    def key(self) -> str:
        """The same on every host that would resolve the same, whatever its credentials."""
        return self._key_with(self._metadata())

    def _metadata(self) -> list[str]:
        return [source.metadata_digest(self.folder) for source in self.sources]

    def _key_with(self, metadata: list[str]) -> str:
        asked = self.model_dump_json(exclude={"folder", "title"}, exclude_defaults=True)
        return digest([identity_of(asked), metadata])

    def changed(self, **fields: object) -> "EnvironmentRequest":
        """Return another request, with a key of its own."""
        kept = {name: getattr(self, name) for name in EnvironmentRequest.model_fields}
        return EnvironmentRequest.model_validate(kept | fields)

    def twin(self) -> "EnvironmentRequest":
        """Return what the stack asked for before it had a pytest case, or while it had one."""
        others = [line for line in self.requirements if line != "pytest"]
        toggled = others if "pytest" in self.requirements else sorted([*others, "pytest"])
        return self.changed(requirements=toggled)

    def keys_elsewhere(self, names_python: bool) -> set[str]:
        """Return its keys on other CPUs, and under the other Pythons that may be the default."""
        pythons = [self.python, *(() if names_python else (f"3.{n}" for n in range(10, 21)))]
        others = (self.changed(machine=m, python=p) for m in _MACHINES for p in pythons)
        metadata = self._metadata()  # read once, since a source may be a large wheel
        return {other._key_with(metadata) for other in others}

    def conda_names(self) -> set[str]:
        return {*(package.name for package in self.conda), *self.conda_specs}

    def source_names(self) -> set[str]:
        return {canonicalize_name(source.name) for source in self.sources if source.name}

    def addresses(self) -> list[str]:
        """List the settings that may have a URL, and so credentials, in them."""
        return [*self.options, *self.find_links, *(source.location for source in self.sources)]

    def with_snapshots(self, copies: Mapping[str, Path]) -> "EnvironmentRequest":
        sources = (s.model_copy(update={"snapshot": copies.get(s.key)}) for s in self.sources)
        return self.model_copy(update={"sources": tuple(sources), "key": self.key})

    def moved_to(self, folder: Path) -> "EnvironmentRequest":
        return self.with_snapshots({}).model_copy(update={"folder": folder})

    def option_lines(self) -> list[str]:
        links = (
            link if "://" in link else (self.folder / link).as_uri() for link in self.find_links
        )
        return [*self.options, *(f"--find-links {link}" for link in links)]

    def hashed_lines(self, python: str) -> list[HashedLine]:
        """List the lines with hashes that hold for this exact Python."""
        markers = {"python_version": major_minor(python), "python_full_version": python}
        lines = []
        for line in self.hashed:
            # A search may have dropped the requirement.
            is_asked = line.requirement in (*self.requirements, *self.constraints)
            marker = Requirement(line.requirement).marker
            applies = not marker or marker.evaluate(markers)
            if is_asked and applies and line.name not in self.without:
                lines.append(line)
        return lines

    def pinned_names(self) -> list[str]:
        return [
            name_of(line)
            for line in (*self.requirements, *self.constraints)
            if any(clause.operator in ("==", "===") for clause in Requirement(line).specifier)
        ]


def requests_of(plan: Plan, folder: Path, variants: set[str]) -> dict[str, EnvironmentRequest]:
    """The request of each of those variants that is built."""
    with_pytest = variants_with_pytest(plan)
    return {
        key: request_of(variant, folder, key in with_pytest)
        for key, variant in plan.variants.items()
        if key in variants and variant.is_built
    }


def snapshot_sources(
    requests: dict[str, EnvironmentRequest], scratch: Path
) -> tuple[dict[str, EnvironmentRequest], dict[str, str]]:
    """Copy the local packages, so that an edit during the run reaches none of its builds.

    Return the requests that use the copies, and a hash of each file by its path.
    """
    local = {s.key: (s, r.folder) for r in requests.values() for s in r.sources if not s.is_git}
    copies, hashes = {}, {}
    for key, (source, folder) in local.items():
        copies[key] = source.copy_into(scratch, folder)
        for name, sha in source.file_digests(folder).items():
            hashes[os.path.normpath(os.path.join(source.location, name))] = sha[:12]
    return {key: request.with_snapshots(copies) for key, request in requests.items()}, hashes


def variants_with_pytest(plan: Plan) -> set[str]:
    return {cell.variant for cell in plan.cells if plan.cases[cell.case].is_pytest}


def request_of(variant: Variant, folder: Path, with_pytest: bool) -> EnvironmentRequest:
    # An axis in the stack replaces the files' line for that package, or nothing would vary.
    own = variant.packages.keys() | variant.conda.keys()
    listed = _read_files(variant, folder, own)
    requirements = [line for line in listed.requirements if name_of(line) not in own]
    for name, package in variant.packages.items():
        if not _is_source(package):
            extras = f"[{','.join(package.extras)}]" if package.extras else ""
            requirements.append(f"{name}{extras}{to_specifier(package.wanted)}")
    if with_pytest and "pytest" not in {*own, *map(name_of, requirements), *listed.conda}:
        requirements.append("pytest")
    options = [line for line in listed.options if not (variant.prereleases and line == PRE)]
    replaced = {
        *map(plain_name, (*own, *variant.without)),
        *(CUDA_PACKAGES if variant.cuda else ()),
    }
    replaced |= {"python"} if variant.python else set()
    hashed = [line for line in listed.hashed if line.name not in own]
    return EnvironmentRequest(
        folder=folder,
        title=describe(variant),
        machine=platform.machine(),
        python=variant.python or (">=3.6" if listed.conda else _OUR_PYTHON),
        cuda=variant.cuda,
        as_of=variant.as_of,
        conda=tuple(package for _, package in sorted(variant.conda.items())),
        conda_specs={
            n: s for n, s in sorted(listed.conda.items()) if plain_name(n) not in replaced
        },
        requirements=tuple(sorted(requirements)),
        constraints=tuple(sorted(line for line in listed.constraints if name_of(line) not in own)),
        sources=tuple(sorted(listed.sources, key=lambda source: source.key)),
        options=(*options, PRE) if variant.prereleases == "true" else tuple(options),
        find_links=tuple(listed.find_links),
        override=variant.override,
        without=variant.without,
        resolution=variant.resolution or "highest",
        hashed=tuple(sorted(hashed, key=lambda line: (line.requirement, line.hashes))),
    )


def _read_files(variant: Variant, folder: Path, own: Collection[str]) -> RequirementsFile:
    """Read the stack's requirements file and groups. Its own local packages join the sources."""
    listed = RequirementsFile(folder)
    path = folder / os.path.expanduser(variant.requirements or "")
    if variant.requirements and is_yaml(path):
        from repromatrix.environments.requirements import read_conda_file

        read_conda_file(listed, path)
    elif variant.requirements:
        listed.read(path)
    ours = [
        SourcePackage(location=package.wanted, name=name, extras=package.extras)
        for name, package in variant.packages.items()
        if _is_source(package)
    ]
    listed.sources = [s for s in listed.sources if canonicalize_name(s.name or "") not in own]
    listed.sources += ours
    if variant.groups:
        from repromatrix.environments.requirements import add_groups

        add_groups(listed, variant.groups)
    return listed


def _is_source(package: Package) -> bool:
    return is_git(package.wanted) or is_path(package.wanted)


def describe(variant: Variant) -> str:
    """A variant in a line, with no URL in it."""
    axes = ", ".join(
        f"{name} {'from git' if is_git(text) else text}"
        for (kind, name), text in variant.keys.items()
        if kind != "variable"
    )
    return f"{variant.stack}: {axes}" if axes else variant.stack
