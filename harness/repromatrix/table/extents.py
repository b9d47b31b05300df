"""An `expect` entry's `up_to`: which results may diverge, and how far."""

import math
from collections.abc import Mapping

from repromatrix.model import Divergence, Extent

_MARGIN = 1.1  # the same divergence comes out a little larger on another host


def extents_of(divergence: Divergence) -> dict[str, Extent]:
    """Name every result that is past tolerance, and the traced module that is at fault."""
    extents = dict(divergence.past_tolerance)
    if layer := divergence.layer:
        name = f"module {layer.module or layer.class_name}"
        extents[name] = layer.rel_l2 or layer.kind
    return extents


def to_accept(divergence: Divergence) -> tuple[tuple[str, Extent], ...]:
    """Return what was seen, with each error rounded up to two digits."""
    accepted = []
    for name, extent in extents_of(divergence).items():
        if isinstance(extent, float) and extent > 0:
            limit = _MARGIN * extent + (divergence.noise or 0)
            unit = 10 ** (math.floor(math.log10(limit)) - 1)
            extent = float(f"{math.ceil(limit / unit) * unit:.2g}")
        accepted.append((name, extent))
    return tuple(accepted)


def beyond(up_to: Mapping[str, Extent], divergence: Divergence) -> str | None:
    """Say in what way a divergence goes beyond an entry's limits, if it does."""
    for name, extent in extents_of(divergence).items():
        limit = _limit_for(name, up_to)
        if limit is None:
            return f"'{name}' to agree with the reference"
        if isinstance(limit, float) and isinstance(extent, float):
            if extent > limit:
                return f"'{name}' to be off by {limit:g} at most, and not by {extent:.2g}"
        elif limit != extent:
            return f"'{name}' to differ as it did when it was accepted"
    return None


def _limit_for(name: str, up_to: Mapping[str, Extent]) -> Extent | None:
    """A name that ends in * stands for all that start like it."""
    if name in up_to:
        return up_to[name]
    for pattern, limit in up_to.items():
        if pattern.endswith("*") and name.startswith(pattern[:-1]):
            return limit
    return None
