"""Choosing a cell's next control run: a run in which nothing has changed but the clock.

docs/outputs.md says what each kind of run shows.
"""

from repromatrix.model import MOST_PLAIN_SPEED, Case, Divergence, Result
from repromatrix.store.records import Records

PLAIN = 1
# Primes, so that no timing comes out as the same digits in another unit. The first makes even a
# rounded `0.0 s` move. The second is for a script that fails when its time runs out so fast.
FAST, GENTLE = 1777, 31
_FOR_WOBBLE = 4  # plain runs, which with the other two give six samples
_FOR_A_DOUBT = 2


def compare_records(case: Case, ours: Records, theirs: Records) -> Divergence:
    from repromatrix.compare.records import compare  # NumPy is slow to import

    return compare(ours, theirs, case.tolerance, case.ignore)


def next_control(
    case: Case, result: Result, records: Records, is_close: bool = False
) -> int | None:
    """Return the speed of the clock for one more run of a cell, or None if its noise is known.

    `is_close` says that a difference is small enough to be a wobble that has not shown yet.
    """
    speeds, controls = [control.speed for control in result.controls], records.controls
    if not speeds:
        return FAST
    if not controls.fast and speeds == [FAST]:
        return GENTLE
    steady = records.without_wobble()
    fast = [run for _, run in controls.fast]
    if any(compare_records(case, run, steady).differs for run in controls.plain):
        wanted = _FOR_WOBBLE
    elif is_close or not fast or any(compare_records(case, run, steady).differs for run in fast):
        wanted = _FOR_A_DOUBT
    else:
        wanted = 0
    done = sum(speed <= MOST_PLAIN_SPEED for speed in speeds)
    if done >= wanted:
        return None
    # The second has a clock of twice the speed, which shows whether a deadline is near.
    return MOST_PLAIN_SPEED if done == 1 else PLAIN


def must_end_plainly(case: Case, result: Result) -> bool:
    """What stays in the user's writable mounts must not come from a run with a wrong clock."""
    is_disturbed = bool(result.controls) and result.controls[-1].speed != PLAIN
    return is_disturbed and any(mount.writable for mount in case.mounts)
