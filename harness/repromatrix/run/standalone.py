"""What an environment's image needs to run one cell by itself: the case, and our code for cells.

The cell is laid out as if to be launched here, and this host's paths become the image's.
"""

import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from repromatrix.causes.classify import EXIT_HANDLER
from repromatrix.disk.files import is_test_file
from repromatrix.disk.project_files import is_private, is_tool_folder
from repromatrix.environments.contents import IMAGE_PREFIX, files_from_uv
from repromatrix.environments.export import CaseLayer, cut_notice, without_folders
from repromatrix.environments.request import describe
from repromatrix.errors import UsageError
from repromatrix.incell.repromatrix_standalone import CASE, SCRATCH
from repromatrix.incell.sitecustomize import STACK_SIGNAL
from repromatrix.run.launch import Software, lay_out, own_programs, write_incell
from repromatrix.run.outcome import RAN_NO_TESTS
from repromatrix.run.snapshot import COPY_BYTES, walk
from repromatrix.run.spec import CellSpec, resolve_mounts
from repromatrix.util.credentials import identity_of, without_credentials
from repromatrix.util.text import list_some

_OURS, _SCRIPTS = "/repromatrix", "/scripts"
_SIGNS = {EXIT_HANDLER.pattern: "an exit handler raised", RAN_NO_TESTS.pattern: "no test ran"}


def case_layer(
    spec: CellSpec, python: str, variables: Mapping[str, str], output: Path | None
) -> CaseLayer:
    """`python` and `variables` are the image's. The `output` file is no part of the case."""
    with tempfile.TemporaryDirectory(prefix="repromatrix-") as folder:
        return _Exporter(spec, Path(folder).resolve(), output).layer(python, variables)


def may_shadow_packages(spec: CellSpec) -> bool:
    """Whether only a built environment can tell which files the cell takes from its checkout."""
    folder = spec.files.folder
    has_package = any([*folder.glob("*/__init__.py"), *folder.glob("src/*/__init__.py")])
    return bool(spec.environment and (spec.environment.request.sources or has_package))


def docker_run(spec: CellSpec, image: str) -> str:
    case, words = spec.case, ["docker", "run", "--rm", "--shm-size=2g"]
    if not case.network:
        words.append("--network=none")
    if spec.needs_gpu:
        words.append("--gpus=all")
    if case.memory:
        words += [f"--memory={case.memory}", f"--memory-swap={case.memory}"]
    for name in case.pass_env:
        words += ["-e", name]
    for mount, place in zip(case.mounts, _mount_places(spec).values(), strict=True):
        words += ["-v", f"FOLDER:{place}{'' if mount.writable else ':ro'}"]
    return shlex.join([*words, image])


def _mount_places(spec: CellSpec) -> dict[str, str]:
    """One outside the matrix folder keeps its path, since the case can know it by no other."""
    places, folder = {}, spec.files.folder
    for mount in resolve_mounts(spec.case, folder):
        path = Path(mount.path)
        is_inside = folder in path.parents
        places[mount.path] = f"{CASE}/{path.relative_to(folder)}" if is_inside else mount.path
    return places


class _Exporter:
    """Gathers one cell's layer, with no secret in it."""

    def __init__(self, spec: CellSpec, temporary: Path, output: Path | None) -> None:
        self._spec, self._folder, self._redact = spec, spec.files.folder, spec.redact
        self._incell, self._scratch = temporary / "incell", temporary / "cell"
        self._skipped = {*spec.files.ignored, str(output and output.resolve())}
        self._mounts = _mount_places(spec)
        self._places = {str(self._incell): _OURS, str(self._scratch): SCRATCH}
        self._places |= {str(self._folder): CASE} | self._mounts
        self._places[str(IMAGE_PREFIX)] = str(IMAGE_PREFIX)
        self._names: list[str] = []
        self._links: dict[str, str] = {}
        self._with_secrets: list[str] = []
        self._outward: list[str] = []

    def layer(self, python: str, own_variables: Mapping[str, str]) -> CaseLayer:
        spec = self._spec
        write_incell(self._incell)
        command, variables, scripts = self._lay_out(python, own_variables)
        for path in sorted((self._scratch / "work").iterdir()):
            self._add(path.name, path)
        files = self._outside_files(scripts)
        self._require_no_secret()

        # The image holds those that also serve in a shell, where they can be seen and changed.
        public = {"REPROMATRIX_TIMEOUT": f"{spec.case.timeout:g}"}
        at_start: dict[str, str] = {}
        for name, value in variables.items():
            if value != own_variables.get(name):
                value = self._in_image(value)
                (at_start if SCRATCH in value or "\n" in value else public)[name] = value
        notices = list(self._notices(variables))
        files[f"{_OURS}/cell.json"] = self._description(at_start, notices)
        for file in sorted(self._incell.rglob("*")):
            if file.is_file():
                files[self._in_image(str(file))] = file.read_bytes()
        # These options keep our hooks out of the Python that watches the cell.
        start = [python, "-EsSB", f"{_OURS}/repromatrix_standalone.py"]
        start += map(self._in_image, command)
        return CaseLayer(self._folder, self._names, files, public, start, notices)

    def _lay_out(
        self, python: str, own: Mapping[str, str]
    ) -> tuple[list[str], dict[str, str], list[str]]:
        spec, env = self._spec, {}
        for name, value in spec.variant.env.items():
            value = without_credentials(value)
            if self._has_secret(value):
                self._with_secrets.append(f"${name}")
            else:
                env[name] = value
        variant = spec.variant.model_copy(update={"env": env})
        environment = spec.environment if may_shadow_packages(spec) else None
        spec = replace(spec, variant=variant, environment=environment, passed_variables={})
        own = {**own, "PATH": f"{own_programs(python, self._incell)}:{own['PATH']}"}
        gpus = {"CUDA_VISIBLE_DEVICES": "", "NVIDIA_VISIBLE_DEVICES": "void"}
        if spec.needs_gpu:
            gpus = {
                "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(spec.case.gpus))),
                "NVIDIA_VISIBLE_DEVICES": "all",
            }
            own.setdefault("NVIDIA_DRIVER_CAPABILITIES", "compute,utility")
        records = spec.environment.prefix if spec.environment else None
        software = Software(python, own, self._incell, gpus, IMAGE_PREFIX, records)
        command, variables, scripts = lay_out(spec, software, self._scratch)
        return command, variables | dict.fromkeys(("USER", "LOGNAME"), "user"), scripts

    def _add(self, name: str, path: Path) -> None:
        """Take what the cell has under this name: a copy, a link to the original, or a link."""
        original = self._folder / name
        if str(original) in self._mounts:
            self._links[name] = self._mounts[str(original)]
        elif str(original) in self._skipped:
            return
        elif path.is_symlink() and path.readlink() == original != path:
            self._add(name, original)
        elif path.is_symlink():
            self._add_link(name, os.path.normpath(original.parent / path.readlink()))
        elif path.is_dir() and not is_tool_folder(path):
            self._names.append(name)
            for child in sorted(path.iterdir()):
                self._add(f"{name}/{child.name}", child)
        elif path.is_file():
            (self._with_secrets if self._holds_secret(path) else self._names).append(name)

    def _add_link(self, name: str, target: str) -> None:
        if any(map(Path(target).is_relative_to, self._places)):
            self._links[name] = re.sub(f"^{CASE}", f"{SCRATCH}/work", self._in_image(target))
        else:
            self._outward.append(name)

    def _outside_files(self, scripts: list[str]) -> dict[str, bytes]:
        """Return the scripts and tests that the command names outside the matrix folder."""
        files = {}
        for script in scripts:
            self._places[script] = f"{_SCRIPTS}/{os.path.basename(script)}"
            for name, _ in walk([script], self._skipped):
                if is_private(Path(name)) or self._holds_secret(Path(name)):
                    self._with_secrets.append(os.path.relpath(name, self._folder))
                else:
                    files[self._in_image(name)] = Path(name).read_bytes()
        return files

    def _require_no_secret(self) -> None:
        """Look at all that cannot be left out."""
        spec, found = self._spec, []
        for word in spec.case.command:
            name = os.path.normpath(word.partition("::")[0])
            if name in self._with_secrets or self._has_secret(word):
                found.append(self._redact(word))
        if spec.runs_pytest:  # which would pass, and miss nothing
            found += filter(self._pytest_may_load, self._with_secrets)
        for name, param in spec.params.items():
            if self._has_secret(param.text):
                found.append(f"The param {name}")
        if (built := spec.environment) and built.request.projects():
            from_indexes = {package.name for package in built.locked.packages}
            for package, paths in files_from_uv(built.prefix).items():
                if package not in from_indexes:
                    found += filter(self._installs_secret, paths)
        if found:
            raise UsageError(
                f"{found[0]} holds a token, a password or a value of 'pass_env', so the cell is "
                "not exported. Take that out, or unset a variable that is no secret."
            )

    def _pytest_may_load(self, name: str) -> bool:
        path = self._folder / name
        named = [self._folder / word.partition("::")[0] for word in self._spec.case.command]
        folders = list(filter(os.path.isdir, named))
        if not any(word.suffix == ".py" for word in named):  # a folder may be an option's value
            folders.append(self._folder)
        is_reached = path.name == "conftest.py" or any(map(path.is_relative_to, folders))
        return is_reached and is_test_file(path.name)

    def _installs_secret(self, path: str) -> bool:
        assert self._spec.environment
        text = (self._spec.environment.prefix / path).read_text("utf-8", "replace")
        return self._has_secret(identity_of(text))  # libraries show made-up logins in their help

    def _in_image(self, text: str) -> str:
        paths = "|".join(map(re.escape, sorted(self._places, key=len, reverse=True)))
        return re.sub(rf"(?<![\w./-])({paths})(?![\w.-])", lambda m: self._places[m[0]], text)

    def _has_secret(self, text: str) -> bool:
        return self._redact(text) != text

    def _holds_secret(self, path: Path) -> bool:
        with path.open(encoding="utf-8", errors="replace") as file:
            return any(map(self._has_secret, iter(lambda: file.read(COPY_BYTES), "")))

    def _notices(self, variables: Mapping[str, str]) -> Iterator[str]:
        if self._with_secrets:
            yield f"Left out, since they hold a secret: {list_some(self._with_secrets)}."
        if self._outward:
            yield f"Left out, since they link out of the matrix folder: {list_some(self._outward)}."
        if cut := cut_notice(" ".join(variables.values())):
            yield cut

    def _description(self, variables: Mapping[str, str], notices: list[str]) -> bytes:
        spec, case, target = self._spec, self._spec.case, self._spec.target
        about = [f"{spec.cell_id}: {without_folders(describe(spec.variant))}"]
        if target.gpu:
            about.append(f"Its target: GPU {target.gpu}, driver {target.driver or 'any'}")
        description = {
            **case.model_dump(include={"records", "memory", "gpu_memory"}),
            "about": about + notices,
            "variables": variables,
            "links": self._links,
            "mounts": list(self._mounts.values()),
            "outputs": case.outputs or (),
            "gpus": case.gpus if target.gpu else 0,
            "signs": _SIGNS,
            "stack_signal": STACK_SIGNAL,
        }
        return json.dumps(description, indent=1).encode()
