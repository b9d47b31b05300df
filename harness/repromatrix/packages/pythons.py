"""The releases of Python that cells can use, and which of them was usual on a given day."""

import datetime
import sys

_RELEASE_DAYS = {
    "3.6": "2016-12-23",
    "3.7": "2018-06-27",
    "3.8": "2019-10-14",
    "3.9": "2020-10-05",
    "3.10": "2021-10-04",
    "3.11": "2022-10-24",
    "3.12": "2023-10-02",
    "3.13": "2024-10-07",
    "3.14": "2025-10-07",
    "3.15": "2026-10-01",
}
PYTHONS = tuple(_RELEASE_DAYS)  # oldest first
OUR_PYTHON = f"3.{sys.version_info.minor}"  # the one that runs repromatrix
# PyTorch and TensorFlow have mostly had wheels for a new Python within eight months.
_WAIT_FOR_WHEELS = datetime.timedelta(days=240)


def python_of(day: str | None = None) -> str:
    """Return the newest Python that most packages had wheels for on that day, or today."""
    return pythons_of(day)[0]


def pythons_of(day: str | None = None) -> list[str]:
    """List the Pythons that most packages had wheels for by that day, newest first.

    The oldest is always listed, since a cell can use none before it.
    """
    day = day or str(datetime.date.today())
    newer = [python for python in PYTHONS[1:] if wheels_day(python) <= day]
    return [*reversed(newer), PYTHONS[0]]


def wheels_day(python: str) -> str:
    """Return the day from which most packages had wheels for a Python such as `3.10`."""
    if python not in _RELEASE_DAYS:
        return str(datetime.date.max)
    return str(datetime.date.fromisoformat(_RELEASE_DAYS[python]) + _WAIT_FOR_WHEELS)
