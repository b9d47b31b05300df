"""`--where KEY=VALUE`: picking cells from the command line."""

import re
from collections.abc import Collection, Sequence

from repromatrix.errors import UsageError, suggest
from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import matches, typed_facts
from repromatrix.model import Cell
from repromatrix.util.text import list_some
from repromatrix.util.versions import is_specifier

# KEY=VALUE, where the `=` may be left out before a specifier, as in numpy<2.
_OPTION = re.compile(r"\s*([^=<>!~\s]+)\s*(?:=(?!=[^=])|(?=[<>]|[=!~]=))\s*(.+)")


def select(matrix: Matrix, where: Sequence[str]) -> list[Cell]:
    """Return the cells that match every key. Of several values for a key, any may match."""
    wanted: dict[str, list[str]] = {}
    for option in where:
        found = _OPTION.fullmatch(option)
        if not found:
            raise UsageError(f"--where {option}: write it as KEY=VALUE, as in --where case=bug.")
        key, value = found.groups()
        is_one = is_specifier(value) or value.startswith(("[", "{"))
        wanted.setdefault(key, []).extend([value] if is_one else map(str.strip, value.split(",")))

    cells = list(matrix.plan.cells)
    ids = {cell.id for cell in cells}
    # If the file has its own key called `id`, only a complete cell id is read as a cell id.
    has_own_id = any(name == "id" for _, name in matrix.selector_keys.keys)
    if "id" in wanted and (not has_own_id or ids.issuperset(wanted["id"])):
        chosen = {find_id(prefix, ids) for prefix in wanted.pop("id")}
        cells = [cell for cell in cells if cell.id in chosen]
    for key, values in wanted.items():
        cells = _narrow(matrix, cells, key, values)
    return cells


def _narrow(matrix: Matrix, cells: list[Cell], key: str, values: list[str]) -> list[Cell]:
    option = f"--where {key}={','.join(values)}"
    try:
        term = matrix.selector_keys.term(key, values)
    except ValueError as error:
        raise UsageError(f"{option}: {error}") from None
    kept = []
    seen: list[str] = []
    for cell in cells:
        facts = typed_facts(matrix.plan, cell)
        seen += facts.get((term.kind, term.name), ())
        if matches((term,), facts):
            kept.append(cell)
    if not kept:
        listed = ", ".join(dict.fromkeys(seen))
        others = f"Its values are: {listed}." if seen else "None of them has that key."
        raise UsageError(f"{option} matches none of the {len(cells)} cells. {others}")
    return kept


def named_cell(matrix: Matrix, prefix: str) -> Cell:
    cells = {cell.id: cell for cell in matrix.plan.cells}
    return cells[find_id(prefix, cells)]


def find_id(prefix: str, ids: Collection[str]) -> str:
    """Return the one cell id that starts with `prefix`, or raise a UsageError."""
    if prefix in ids:
        return prefix
    found = sorted(name for name in ids if name.startswith(prefix))
    if not found:
        raise UsageError(f"There is no cell '{prefix}'. {suggest(prefix, sorted(ids))}")
    if len(found) > 1:
        raise UsageError(f"'{prefix}' matches {len(found)} cell ids: {list_some(found, 8)}.")
    return found[0]


def cells_of_case(matrix: Matrix, case: str, where: Sequence[str]) -> list[Cell]:
    """Return the cells of one case that `--where` leaves, which must be some."""
    cells = [cell for cell in select(matrix, where) if cell.case == case]
    if not cells:
        raise UsageError(f"No cell of {case} is left. See `repromatrix plan`.")
    return cells
