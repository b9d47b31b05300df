"""`init`: drafting a first matrix file for a script, a project or a bug report."""
