"""`init`: writing a first matrix file."""
