"""Where the page may be written."""

from pathlib import Path

from repromatrix.store.runs import files_of

_GENERATOR_TAG = b'<meta name="generator" content="repromatrix">'


def is_free(page: Path) -> bool:
    """Whether publishing there would replace nothing but an earlier page of ours."""
    if not page.exists():
        return not any(path.exists() for path in files_of(page))
    with page.open("rb") as file:
        return _GENERATOR_TAG in file.read(1024)
