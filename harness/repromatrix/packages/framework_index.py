"""A framework's own package indexes, one for each CUDA, such as those of PyTorch."""

import os
import re
import sys
from dataclasses import dataclass
from functools import cache

from uv import find_uv_bin

from repromatrix.errors import HarnessError
from repromatrix.packages.frameworks import Framework, OwnIndex, frameworks
from repromatrix.util.verbose import run_command


@dataclass(frozen=True)
class BuildIndex:
    """Stands for the index of one build of a framework, labelled `cpu` or like `cu118`."""

    label: str

    @classmethod
    def for_cuda(cls, cuda: str) -> "BuildIndex":
        return cls("cpu" if cuda == "none" else f"cu{cuda.replace('.', '')}")

    @property
    def framework(self) -> Framework:
        """Only one framework can have its own indexes, because a lock stores just the label."""
        (framework,) = (framework for framework in frameworks() if framework.own_index)
        return framework

    @property
    def settings(self) -> OwnIndex:
        assert self.framework.own_index
        return self.framework.own_index

    @property
    def advice(self) -> str:
        return (
            f"This build is on {self.settings.title}. Set {self.settings.mirror_variable} to a "
            "mirror, or take it from conda-forge with "
            f"'conda: {{{self.framework.conda}: VERSION}}'."
        )

    @property
    def names(self) -> tuple[str, ...]:
        """The packages that may be taken from it. It serves more, but only old releases of them."""
        return (self.framework.name, *self.framework.companions, *self.settings.also_serves)

    def serves(self, name: str, version: str) -> bool:
        """Whether a locked release is one that came from this index."""
        return name in self.names and ("+" in version or name not in self.settings.also_serves)

    def url(self) -> str:
        mirror = os.environ.get(self.settings.mirror_variable)
        return f"{mirror.rstrip('/')}/{self.label}/" if mirror else self.public_url()

    def public_url(self) -> str:
        return f"{_public_root(self.settings.uv_option, self.framework.name)}/{self.label}/"


@cache
def _public_root(option: str, project: str) -> str:
    """Ask uv where the indexes are. It says so in its log even when it is offline."""
    command = [find_uv_bin(), "pip", "compile", "-", "--offline", "--no-config", "--no-cache", "-v"]
    command += ["--python", sys.executable, option, "cpu"]
    said = run_command(command, input=project, env={}).stderr
    if found := re.search(rf"(https://\S+)/cpu/{project}/", said):
        return found[1]
    raise HarnessError(f"uv does not say where {project}'s own indexes are: {said[-200:]}")
