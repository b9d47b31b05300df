"""The probe's record files: for each value, a line of JSON and then the array's bytes."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repromatrix.model import MOST_PLAIN_SPEED, Result

if TYPE_CHECKING:
    from repromatrix.store.series import Series


@dataclass(frozen=True)
class Controls:
    """Holds the records of a cell's control runs, and of the repeat whose seed they had."""

    first: "Records | None" = None
    fast: tuple[tuple[int, "Records"], ...] = ()  # each with the speed of its clock
    plain: tuple["Records", ...] = ()
    excuse_wobble: bool = True
    known_noise: dict[object, Any] = field(default_factory=dict)  # so that it is measured once

    def __len__(self) -> int:
        return len(self.fast) + len(self.plain)


@dataclass(frozen=True)
class Records:
    """Holds a cell's series by label, in the order of their first steps."""

    series: dict[str, "Series"] = field(default_factory=dict)
    whole: bool = True  # false if the end of the file is torn
    controls: Controls = field(default_factory=Controls)

    def without_wobble(self) -> "Records":
        """Let the control runs show only what follows the clock."""
        return replace(self, controls=replace(self.controls, excuse_wobble=False))

    def named(self) -> "Records":
        """Leave out the streams that are compared only because the case names nothing else."""
        kept = {label: s for label, s in self.series.items() if not s.header().is_numbers_only}
        return replace(self, series=kept)


def read_records(path: Path) -> Records:
    """Index a file. One that is missing or empty has no records."""
    if not path.is_file() or not path.stat().st_size:
        return Records()
    from repromatrix.store.series import index_series  # NumPy is slow to import

    return Records(*index_series(path))


def read_stored(root: Path, result: Result, repeat: int = 0) -> Records:
    """Read one repeat's file from the store, where a missing or shortened one means damage."""
    if repeat >= len(result.records):
        return Records()
    sizes = result.record_bytes or (0,) * len(result.records)
    records = _read_sized(root / result.records[repeat], sizes[repeat])
    if not result.controls:
        return records
    runs = []
    for control in result.controls:
        if control.records:
            runs.append((control.speed, _read_sized(root / control.records, control.record_bytes)))
    controls = Controls(
        first=_read_sized(root / result.records[0], sizes[0]) if repeat else records,
        fast=tuple((speed, run) for speed, run in runs if speed > MOST_PLAIN_SPEED),
        plain=tuple(run for speed, run in runs if speed <= MOST_PLAIN_SPEED),
    )
    return Records(records.series, records.whole and all(run.whole for _, run in runs), controls)


def _read_sized(path: Path, size: int) -> Records:
    """`size` is what the file had when it was stored, or 0 if that is not known."""
    try:
        records = read_records(path)
        shortened = size and path.stat().st_size != size
    except OSError:
        return Records(whole=False)
    return records if records.series and not shortened else Records(whole=False)
