"""The search algorithms behind `bisect`. They run nothing themselves, but call a function.

They may call it twice with the same argument, so the caller should cache its results.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Literal, TypeVar

Side = Literal["same", "changed", "skip"]
T = TypeVar("T")


def narrow(same: int, changed: int, side_of: Callable[[int], Side]) -> tuple[int, int]:
    """Bisect between two positions, in either order, until only skipped ones lie between them."""
    direction = 1 if changed > same else -1
    # A skip splits its gap in two. Taking gaps in turn steps over a long run of skips.
    gaps = deque([(same, changed)])
    while gaps:
        near, far = gaps.popleft()
        if abs(far - near) < 2:
            continue
        middle = (near + far) // 2
        gaps += [(near, middle), (middle, far)]
        side = side_of(middle)
        if side == "same":
            same, gaps = middle, deque(g for g in gaps if (g[0] - middle) * direction >= 0)
        elif side == "changed":
            changed, gaps = middle, deque(g for g in gaps if (g[1] - middle) * direction <= 0)
    return same, changed


def outward(
    start: int, size: int, directions: Sequence[int], side_of: Callable[[int], Side]
) -> tuple[int, int] | None:
    """Find the change nearest to `start` in `range(size)`, by doubling strides, then `narrow`."""
    reached = dict.fromkeys(directions, start)
    stride = 1
    while reached:
        found = []
        for direction in list(reached):
            edge = size - 1 if direction > 0 else 0
            point = min(max(start + direction * stride, 0), size - 1)
            side = side_of(point)
            if side == "same":
                reached[direction] = point
            if side == "changed":
                found.append(narrow(reached[direction], point, side_of))
            elif point == edge:
                # The last strides may have been skips, with a change hidden among them.
                same, changed = narrow(reached.pop(direction), edge + direction, side_of)
                found += [(same, changed)] if changed != edge + direction else []
        if found:
            return min(found, key=lambda pair: abs(pair[1] - start))
        stride *= 2
    return None


def smallest_set(items: Sequence[T], changes: Callable[[frozenset[T]], bool]) -> list[T]:
    """Find a subset for which `changes` is true, and false if any one member is removed.

    `changes` must be true for all of `items` together, and false for the empty set.
    """
    needed: frozenset[T] = frozenset()
    rest = list(items)

    def side_of(length: int) -> Side:
        return "changed" if changes(needed.union(rest[:length])) else "same"

    while not (needed and changes(needed)):
        # Find the shortest prefix that changes the outcome. Its last item is needed.
        length = narrow(0, len(rest), side_of)[1]
        needed, rest = needed | {rest[length - 1]}, rest[: length - 1]
    # A mixture that failed for an unrelated reason may have added an item that is not needed.
    while spare := [i for i in items if i in needed and len(needed) > 1 and changes(needed - {i})]:
        needed -= {spare[0]}
    return [item for item in items if item in needed]
