"""Writing the page, with its JSON and that JSON's schema beside it."""

from pathlib import Path

from repromatrix.disk.files import write_durably
from repromatrix.report import as_json
from repromatrix.results.table import Table
from repromatrix.store.runs import PAGE, files_of

CHECK_PAGE = "check.html"
_GENERATOR_TAG = b'<meta name="generator" content="repromatrix">'


def is_free(page: Path) -> bool:
    """Whether publishing there would replace nothing but an earlier page of ours."""
    if not page.exists():
        return not any(path.exists() for path in files_of(page))
    with page.open("rb") as file:
        return _GENERATOR_TAG in file.read(1024)


def publish(table: Table, where: Path) -> Path:
    """Write the page to `where`, which is a file or a folder, and return its path."""
    from repromatrix.report.page.render import render

    page, data, its_schema = files_of(
        where if where.suffix and not where.is_dir() else where / PAGE
    )
    write_durably(data, as_json.render(table).encode())
    write_durably(its_schema, as_json.render_schema().encode())
    links = {"json": data.name, "schema": its_schema.name}
    if (page.parent / CHECK_PAGE).exists():
        links["check"] = CHECK_PAGE
    write_durably(page, render(table, links).encode(errors="replace"))
    return page
