"""The former place of these names."""

from repromatrix.compare.comparer import PLAIN, compare_records, next_control

__all__ = ["PLAIN", "compare_records", "next_control"]
