"""A cell's records, with those of its control runs. Importing this does not import NumPy."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from repromatrix.model import MOST_PLAIN_SPEED, Result

if TYPE_CHECKING:
    from repromatrix.store.series import Series


@dataclass(frozen=True)
class Controls:
    """The records of a cell's control runs, and of the repeat whose seed they had."""

    first: "Records | None" = None
    fast: tuple[tuple[int, "Records"], ...] = ()  # each with the speed of its clock
    plain: tuple["Records", ...] = ()
    excuse_wobble: bool = True
    known_noise: dict[object, Any] = field(default_factory=dict)  # so that it is measured once

    def __len__(self) -> int:
        return len(self.fast) + len(self.plain)


@dataclass(frozen=True)
class Records:
    """A cell's series by label, in the order of their first steps."""

    series: dict[str, "Series"] = field(default_factory=dict)
    whole: bool = True  # false if the end of the file is torn
    controls: Controls = field(default_factory=Controls)

    def without_wobble(self) -> "Records":
        """Let the control runs show only what follows the clock."""
        return replace(self, controls=replace(self.controls, excuse_wobble=False))

    def named(self) -> "Records":
        """Leave out the streams that are compared only because the case names nothing else."""
        kept = {}
        for label, series in self.series.items():
            if not series.header().is_numbers_only:
                kept[label] = series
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
    size = result.record_bytes[repeat] if result.record_bytes else 0
    records = _read_sized(root / result.records[repeat], size)
    if not result.controls:
        return records
    first = read_stored(root, result.model_copy(update={"controls": ()})) if repeat else records
    whole, fast, plain = records.whole, [], []
    for control in result.controls:
        if control.records:
            run = _read_sized(root / control.records, control.record_bytes)
            whole &= run.whole
            if control.speed > MOST_PLAIN_SPEED:
                fast.append((control.speed, run))
            else:
                plain.append(run)
    return Records(records.series, whole, Controls(first, tuple(fast), tuple(plain)))


def _read_sized(path: Path, size: int) -> Records:
    """`size` is what the file had when it was stored, or 0 if that is not known."""
    try:
        records = read_records(path)
        if records.series and size in (0, path.stat().st_size):
            return records
    except OSError:
        pass
    return Records(whole=False)
