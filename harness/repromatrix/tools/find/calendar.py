"""The days worth trying: each is the last before a new release of some package, or of Python."""

import datetime
from collections.abc import Iterable, Mapping, Sequence

from more_itertools import unique_everseen
from packaging.specifiers import SpecifierSet

from repromatrix.packages.releases import Release, dated_releases

PYTHON = "python"
# Packages, and perhaps Python, with an upper bound such as `<2.0` that holds on every day.
Held = Mapping[str, str]
# Cells need Python 3.6, and by this day NumPy, SciPy and TensorFlow had wheels for it.
EARLIEST = "2017-02-01"
_OLDEST_MINOR = 6


def pythons_of(day: str) -> list[str]:
    """List the Pythons that were established by that day, newest first."""
    minor = _OLDEST_MINOR
    while _established(minor + 1) <= day:
        minor += 1
    return [f"3.{n}" for n in range(minor, _OLDEST_MINOR - 1, -1)]


def _established(minor: int) -> str:
    """Since 3.8 each has come out in October, and most wheels follow within nine months."""
    return "2019-04-01" if minor == 7 else f"{2012 + minor}-07-01"


def spread(days: Sequence[str], number: int, today: str) -> list[str]:
    """Pick the first of these days and others at even distances up to today, newest first."""
    left = {day: datetime.date.fromisoformat(day).toordinal() for day in days}
    first, last = min(left.values(), default=0), datetime.date.fromisoformat(today).toordinal()
    picked = []
    for step in range(min(number, len(left))):
        aim = first + (last - first) * step / number
        picked.append(min((abs(ordinal - aim), day) for day, ordinal in left.items())[1])
        del left[picked[-1]]
    return sorted(picked, reverse=True)


class Calendar:
    """Knows when the releases of packages came out."""

    def __init__(self, options: tuple[str, ...], today: str) -> None:
        self._options, self.today = options, today

    def releases(self, name: str, day: str | None = None) -> list[Release]:
        """List the releases made by that day, oldest version first."""
        listed = dated_releases(name, self._options)
        return [r for r in listed if not r.yanked and str(r.day) <= (day or self.today)]

    def first_day(self, names: Iterable[str]) -> str:
        """Return the first day on which all of these existed."""
        firsts = (min((str(r.day) for r in self.releases(name)), default="") for name in names)
        return max([EARLIEST, *firsts])

    def eves(
        self, names: Iterable[str], after: str, before: str, *, patches: bool, held: Held
    ) -> list[str]:
        """List the eves of new minor releases, or of all releases, strictly between two days."""
        days = {
            _eve(day)
            for name in names
            for day in self._release_days(name, SpecifierSet(held.get(name, "")), patches)
        }
        return sorted(day for day in days if after < day < before)

    def _release_days(self, name: str, bound: SpecifierSet, patches: bool) -> list[str]:
        if name == PYTHON:
            return [_established(int(p[2:])) for p in bound.filter(pythons_of(self.today)[:-1])]
        releases = [release for release in self.releases(name) if release.version in bound]
        series = unique_everseen(releases, lambda release: release.version.release[:2])
        return [str(release.day) for release in (releases if patches else series)][1:]


def _eve(day: str) -> str:
    return str(datetime.date.fromisoformat(day) - datetime.timedelta(days=1))
