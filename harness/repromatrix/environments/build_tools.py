"""Compilers and other programs that a build may call, for an image that lacks them."""

import contextlib
import platform
import shlex
from pathlib import Path

from repromatrix.disk.files import digest, own_dir, write_durably
from repromatrix.environments.build import conda_prefix
from repromatrix.environments.lock import COMPILERS, CondaPackage
from repromatrix.environments.request import request_of
from repromatrix.errors import HarnessError
from repromatrix.model import Variant
from repromatrix.packages import offline

_FROM_CONDA = {
    **dict.fromkeys(("cc", "gcc", "c++", "g++", "ar"), (*COMPILERS, "libxcrypt")),
    "gfortran": ("gfortran 13.*",),
    "make": ("make",),
    "git": ("git",),
}


class MissingTools:
    """Keeps a folder of stand-ins for the end of a build's PATH, which tell what it needs.

    Most builds need no tool, and a compiler is a large download.
    """

    def __init__(self, scratch: Path) -> None:
        self.folder, self.calls = scratch / "stand-ins", scratch / "calls"
        self.folder.mkdir()
        self.calls.mkdir()
        for name in _FROM_CONDA:
            # It waits to be ended. If it failed, the build might just skip its compiled parts.
            call = shlex.quote(str(self.calls / name))
            (self.folder / name).write_text(f"#!/bin/sh\n: >{call}\nexec sleep 3600\n", "utf-8")
            (self.folder / name).chmod(0o755)

    def called(self) -> str | None:
        for stand_in in self.folder.iterdir():
            if (self.calls / stand_in.name).exists():
                return stand_in.name
        return None

    def fetch_called(self) -> contextlib.AbstractContextManager[Path]:
        """Yield a prefix that has the tool that was called, whose stand-in then goes."""
        name = self.called()
        assert name
        specs = _FROM_CONDA[name]
        for other, its_specs in _FROM_CONDA.items():
            if its_specs == specs:
                (self.folder / other).unlink()
        request = request_of(Variant(stack=name), Path(), with_pytest=False)
        return conda_prefix(request, _solved(name, specs))


def variables_for(prefix: Path) -> dict[str, str]:
    """Python 3.7 and older look for crypt.h and the C library where a plain image has neither."""
    sysroot = next(prefix.glob("*/sysroot"), None)
    if not (sysroot and (prefix / "include" / "crypt.h").exists()):
        return {}
    return {"CPATH": str(prefix / "include"), "LDFLAGS": shlex.quote(f"-Wl,--sysroot={sysroot}")}


def _solved(name: str, specs: tuple[str, ...]) -> tuple[CondaPackage, ...]:
    """The answer is kept, so that later builds get the same tool at once, also offline."""
    from repromatrix.environments import conda  # slow to import

    kept = own_dir() / "build-tools" / f"{digest([specs, platform.machine()])}.json"
    if not kept.exists():
        if offline.enabled:
            raise HarnessError(
                f"it calls {name}, which the base image lacks, and this run is offline. Set "
                "REPROMATRIX_BASE_IMAGE to an image that has it, or use --backend local."
            )
        write_durably(kept, conda.CONDA_PACKAGES.dump_json(conda.solve(specs, None)))
    return conda.CONDA_PACKAGES.validate_json(kept.read_bytes())
