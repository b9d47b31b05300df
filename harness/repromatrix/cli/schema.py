"""`schema`: print the matrix file's JSON Schema."""

from repromatrix.matrix.schema import render


def command() -> None:
    """Print the matrix file's JSON Schema, which lets an editor check and complete the file."""
    print(render(), end="")
