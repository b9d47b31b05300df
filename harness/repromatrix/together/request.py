"""The set of packages that the arguments and requirements files of `check` ask for."""

import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import Requirement

from repromatrix.credentials import without_credentials
from repromatrix.environments.request import PRE
from repromatrix.environments.requirements import RequirementsFile
from repromatrix.errors import UsageError
from repromatrix.index.settings import INDEX_OPTION
from repromatrix.predict.check import is_wheel_path, own_index, parse_requirement
from repromatrix.predict.wheels import wheel_at
from repromatrix.together.resolver import SetResolver, name_of


@dataclass(frozen=True)
class SetRequest:
    """Holds the requirements of one set."""

    requirements: list[str]  # a wheel's path is written as `name @ file://...`
    constraints: list[str]
    options: list[str]
    sources: list[str]  # folders and git URLs, which would have to be built
    is_complete: bool  # it is from a file, which says all that is installed

    def resolver(
        self, python: str | None, machine: str, on_read: Callable[[str], None]
    ) -> SetResolver:
        parsed = [Requirement(line) for line in self.requirements]
        index = next(filter(None, map(own_index, parsed)), None)
        of_files = re.findall(r"-cp3(\d+)-cp3\w+-\S+\.whl", " ".join(self.requirements))
        python = python or next((f"3.{minor}" for minor in of_files), None)
        ours = f"3.{sys.version_info.minor}"
        files = {name_of(str(r)): r.url for r in parsed if r.url}
        resolver = SetResolver(
            python or ours, machine, on_read, self.options, self.constraints, index, files
        )
        return resolver if python else resolver.with_best_python(parsed)


def read_request(arguments: Sequence[str], files: Sequence[Path]) -> SetRequest:
    listed = RequirementsFile(Path.cwd())
    for path in files:
        listed.read(path)
    wheels = [asked for asked in arguments if is_wheel_path(asked)]
    wheels += [s.location for s in listed.sources if s.location.endswith(".whl")]
    sources = [s for s in listed.sources if not s.location.endswith(".whl")]
    requirements = [str(parse_requirement(asked)) for asked in arguments if asked not in wheels]
    requirements += [*listed.requirements, *map(_wheel_requirement, wheels)]
    if not requirements:
        raise UsageError(f"{files[0]}: it names no package on an index, and no wheel.")
    options = [
        line for line in listed.options if line in (PRE, "--no-index") or INDEX_OPTION.match(line)
    ]
    links = (link if "://" in link else Path(link).resolve().as_uri() for link in listed.find_links)
    options += [f"--find-links {link}" for link in links]
    unread = [source.name or without_credentials(source.location) for source in sources]
    return SetRequest(requirements, listed.constraints, options, unread, bool(files))


def _wheel_requirement(location: str) -> str:
    path = Path(location).expanduser()
    return f"{wheel_at(path).name} @ {path.resolve().as_uri()}"
