"""`as_of` and releases that were yanked later, which an install on that day would have taken."""

import contextlib
import datetime
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from packaging.version import Version

from repromatrix.environments.pylock import Resolution
from repromatrix.environments.release_days import dated_releases
from repromatrix.environments.uv import ResolverInput, Uv
from repromatrix.errors import HarnessError, UnavailableError
from repromatrix.index.releases import Release

# An index does not say when a release was yanked. It is taken to have stood until the next one,
# if that came this soon.
_STOOD_AT_MOST = datetime.timedelta(days=31)
_OUTAGE = re.compile(r"Server Error|429 Client Error|timed out|Connection (aborted|broken)")


def restore_yanked(uv: Uv, problem: ResolverInput, resolution: Resolution) -> Resolution:
    """Move each package up to a release that was its newest on that day, if all else can stay."""
    day, options = problem.as_of, tuple(uv.options)
    assert day
    names = [name for name in resolution.packages if name not in problem.undated]
    try:
        with ThreadPoolExecutor(4) as pool:
            listed = list(pool.map(lambda name: dated_releases(name, options), names))
    except HarnessError as error:
        if _OUTAGE.search(str(error)):  # which must not decide the versions in a lock
            raise
        # uv has ways into an index, such as a keyring, that we lack.
        return replace(
            resolution, notes=(f"The index did not say which releases of {day} were yanked.",)
        )
    found = [_newest_if_yanked(releases, day) for releases in listed]
    for name, version in zip(names, found, strict=True):
        chosen = resolution.packages.get(name)
        if version and chosen and version > Version(chosen.version):
            pins = resolution.pins() | {name: f"{name}=={version}"}
            note = f"{name} {version} was the newest on {day}, and has been yanked since."
            with contextlib.suppress(UnavailableError):
                notes = (*resolution.notes, note)
                resolution = uv.resolve(problem.constrained(*pins.values()))
                resolution.notes = notes
    return resolution


def _newest_if_yanked(releases: list[Release], day: str) -> Version | None:
    newest = next((r for r in reversed(releases) if str(r.day) <= day), None)
    if not (newest and newest.yanked):
        return None
    limit = str(datetime.date.fromisoformat(str(newest.day)) + _STOOD_AT_MOST)
    replaced = any(r.version > newest.version and str(r.day) <= limit for r in releases)
    return newest.version if replaced else None
