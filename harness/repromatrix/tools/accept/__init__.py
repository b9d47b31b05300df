"""Working out the `expect` entries that would make the outcomes of a run the expected ones."""
