"""Judging a set of packages, or an installed environment, as one."""
