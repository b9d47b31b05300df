"""Comparing two traces, to name the first module at fault. docs/trace.md has the method."""
