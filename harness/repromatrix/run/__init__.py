"""Running cells. The scheduler gives a `CellSpec` to an executor, whose `Worker` runs it."""
