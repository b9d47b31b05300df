"""A locked environment as a file for pip, conda or Docker, for someone who lacks repromatrix."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import yaml

from repromatrix.environments import conda
from repromatrix.environments.lock import LockedEnvironment
from repromatrix.environments.request import PRE, EnvironmentRequest
from repromatrix.environments.sources import SourcePackage
from repromatrix.errors import UsageError
from repromatrix.packages.frameworks import plain_name
from repromatrix.util.credentials import CUT, without_credentials
from repromatrix.util.text import list_some

_PREFIX = "/opt/env"
_TARGETS = {"x86_64": "x86_64-linux", "aarch64": "sbsa-linux", "ppc64le": "ppc64le-linux"}


@dataclass(frozen=True)
class Export:
    """Writes one environment in other tools' formats. Its paths start at the matrix folder."""

    request: EnvironmentRequest
    locked: LockedEnvironment
    variables: Mapping[str, str]

    def requirements(self) -> str:
        python = next(package for package in self.locked.conda if package.name == "python")
        kind = ", free-threaded" if python.build.endswith("t") else ""
        header = [
            f"With Python {python.version}{kind}: pip install --no-deps -r THIS_FILE",
            *(f"Set {name}={shlex.quote(value)}" for name, value in self._variables().items()),
            *self.left_out_of_requirements(),
        ]
        return self._file(header, "".join(f"{line}\n" for line in self.pip_lines()))

    def left_out_of_requirements(self) -> list[str]:
        asked = self.request.conda_names() - {"python", "pip"}
        named = (p for p in self.locked.conda if p.name in asked or p.for_cuda)
        found = [f"{package.name} {package.version}" for package in named]
        return [f"Left out, since pip cannot install them: {list_some(found)}."] if found else []

    def conda(self) -> str:
        request, lines = self.request, self.pip_lines()
        create, later = "conda env create -n NAME -f THIS_FILE", []
        is_swapped = any(plain_name(p.name) != p.name for p in self.locked.packages)
        if request.override or request.without or is_swapped:
            # That variable also reaches the tools that build a package, and breaks them.
            create = f"PIP_NO_DEPS=1 {create}"
            later = [f"{p.name}=={p.version}" for p in self.locked.packages if not p.has_wheel]
            later += self.source_lines()
        header = [f"On Linux {request.machine}: {create}"]
        if later:
            header.append(f"Then, in that environment: pip install --no-deps {shlex.join(later)}")
        dependencies: list[object] = [f"{p.name}={p.version}={p.build}" for p in self.locked.conda]
        if lines and not any(package.name == "pip" for package in self.locked.conda):
            dependencies.append("pip")
        if now := [line for line in lines if line not in later]:
            dependencies.append({"pip": now})
        document = {"channels": ["conda-forge", "nodefaults"], "dependencies": dependencies}
        variables = {"variables": self._variables()} if self.variables else {}
        text = yaml.safe_dump(document | variables, sort_keys=False, allow_unicode=True, width=1000)
        return self._file(header, text)

    def dockerfile(self, base: str) -> str:
        local = [source for source in self.request.sources if not source.is_git]
        folders = [link for link in self.request.find_links if "://" not in link]
        copied = [*(source.location for source in local), *folders]
        paths = [
            os.path.relpath(self.request.folder / os.path.expanduser(p), self.request.folder)
            for p in copied
        ]
        for path in (path for path in paths if path.startswith("..")):
            raise UsageError(
                f"A Dockerfile cannot copy {path}, which is outside the matrix folder. "
                "Move it in, or use --format conda."
            )
        lines = [
            f"ARG BASE={base}",
            "FROM ${BASE}",
            *self._conda_steps(),
            "WORKDIR /src",
            *(f"COPY {json.dumps([path, path])}" for path in paths),
            *self._pip_steps(),
            *self._variable_steps(),
        ]
        how = "In the matrix folder: docker build -f THIS_FILE ."
        return self._file([how], "\n".join(lines) + "\n")

    def _conda_steps(self) -> Iterator[str]:
        builds = self.request.sources or not all(p.has_wheel for p in self.locked.packages)
        tools = [
            "bzip2",
            "ca-certificates",
            *(["g++", "git"] if builds or self.locked.compilers else ()),
        ]
        yield f"RUN apt-get update && apt-get install -y --no-install-recommends {' '.join(tools)}"
        yield f"ADD {_in_channel(conda.installer_url())} /tmp/micromamba.tar.bz2"
        yield "RUN tar -xjf /tmp/micromamba.tar.bz2 -C /usr/local bin/micromamba"
        urls = [f"{_in_channel(conda.url_of(p))}#sha256:{p.sha256}" for p in self.locked.conda]
        yield _written(["@EXPLICIT", *urls], "/tmp/conda.txt")
        yield f"RUN micromamba create -y -p {_PREFIX} -f /tmp/conda.txt && micromamba clean -ay"

    def _pip_steps(self) -> Iterator[str]:
        if not (lines := self.pip_lines(with_hashes=True)):
            return
        yield _written(lines, "/tmp/requirements.txt")
        channel = shlex.quote(without_credentials(conda.channel_url()))
        yield f"RUN micromamba create -y -p /opt/uv -c {channel} uv && micromamba clean -ay"
        flags = ["--no-deps", "--no-cache", "--system-certs", "--index-strategy=unsafe-best-match"]
        if day := self.request.as_of:  # for the tools that build what has no wheel
            flags.append(f"--exclude-newer={day}T23:59:59Z")
            flags += (f"--exclude-newer-package={name}=false" for name in self._newer_than_day())
        command = f"/opt/uv/bin/uv pip install --python {_PREFIX} -r /tmp/requirements.txt"
        yield f"RUN {command} {' '.join(flags)}"

    def _newer_than_day(self) -> list[str]:
        """Name what may be newer than `as_of`, or come from an index that gives no dates."""
        pinned = {plain_name(name) for name in self.request.pinned_names()}
        return [
            package.name
            for package in self.locked.packages
            if plain_name(package.name) in pinned or self.request.cuda
        ]

    def _variable_steps(self) -> Iterator[str]:
        yield f"ENV PATH={_PREFIX}/bin:$PATH"
        if any(package.for_cuda for package in self.locked.conda):
            has_targets = any(package.name == "cuda-cudart" for package in self.locked.conda)
            toolkit = (
                f"{_PREFIX}/targets/{_TARGETS.get(self.request.machine)}"
                if has_targets
                else _PREFIX
            )
            yield f"ENV LD_LIBRARY_PATH={_PREFIX}/lib CUDA_PATH={toolkit}"
        for name, value in self._variables().items():
            if "\n" in value:
                raise UsageError(f"A Dockerfile cannot set {name}, whose value has several lines.")
            escaped = re.sub(r'["$\\]', r"\\\g<0>", value)
            yield f'ENV {name}="{escaped}"'

    def pip_lines(self, *, with_hashes: bool = False) -> list[str]:
        options = [line for line in self.request.options if line != PRE]
        options += [f"--find-links {link}" for link in self.request.find_links]
        if index := self.locked.build_index:
            own = (p.name for p in self.locked.packages if index.serves(p.name, p.version))
            options += [f"--find-links {index.url()}{name}/" for name in own]
        options = [without_credentials(line) for line in options]
        if any(CUT in line for line in options):
            # pip passes over an index that does not answer, and would take the public namesakes.
            options.append("--no-index")
        pins = (p.line if with_hashes else f"{p.name}=={p.version}" for p in self.locked.packages)
        return [*options, *pins, *self.source_lines()]

    def source_lines(self) -> list[str]:
        return [self._source_line(source) for source in self.request.sources]

    def _source_line(self, source: SourcePackage) -> str:
        folder = self.request.folder
        if source.is_git:
            return without_credentials(
                source.requirement(folder, folder, self.locked.commits.get(source.key))
            )
        path = os.path.relpath(folder / os.path.expanduser(source.location), folder)
        return path if path.startswith(".") else f"./{path}"

    def _variables(self) -> dict[str, str]:
        return {name: without_credentials(value) for name, value in self.variables.items()}

    def _file(self, header: list[str], body: str) -> str:
        comments = "\n".join([self.request.title, *header])
        if notice := cut_notice(comments + body):
            comments += f"\n{notice}"
        return "".join(f"# {line}\n" for line in comments.splitlines()) + body


def cut_notice(text: str) -> str | None:
    """Say what the reader of an export must do, if one of its addresses has been cut short."""
    if not re.search(rf"://\S*{re.escape(CUT)}", text):
        return None
    then = ", and then remove --no-index" if "--no-index" in text else ""
    return f"'{CUT}' stands for a part of an address that may be a credential. Fill it in{then}."


def _in_channel(url: str) -> str:
    """Keep the file's own name, which would be cut off with the channel's path."""
    channel = conda.channel_url()
    return without_credentials(channel) + url.removeprefix(channel)


def _written(lines: list[str], path: str) -> str:
    """Return the step that writes a file, in a form that every version of Docker reads."""
    quoted = " \\\n    ".join(map(shlex.quote, lines))
    return f"RUN printf '%s\\n' \\\n    {quoted} \\\n    > {path}"
