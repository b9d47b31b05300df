"""Helpers that know nothing of matrices or cells."""
