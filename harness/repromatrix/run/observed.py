"""`keep_trace` has moved to `cell_output`."""

from repromatrix.run.cell_output import keep_trace

__all__ = ["keep_trace"]
