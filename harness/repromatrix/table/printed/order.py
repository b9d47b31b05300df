"""Putting lines in a fixed order, where workers print them in whatever order they finish."""

from more_itertools import map_reduce

from repromatrix.table.printed.text import SLOT, Text

Keys = dict[str, int]  # by wording: which value of the line says what it is about
_MOST_COLUMNS = 12


def racing_lines(first: Text, second: Text) -> Keys:
    """Find the wordings for which two runs have the same values in a column, in another order."""
    keys = {}
    others = _lines_by_wording(second)
    for wording, lines in _lines_by_wording(first).items():
        if len(lines) < 2 or len(lines) != len(others.get(wording, ())):
            continue
        most_values = 1
        for column in range(min(wording.count(SLOT), _MOST_COLUMNS)):
            ours = first.slots[first.starts[lines] + column].tolist()
            theirs = second.slots[second.starts[others[wording]] + column].tolist()
            # A few values that repeat may be a result that wobbles, and not an id.
            is_id = len(set(ours)) > max(most_values, len(ours) / 2)
            if is_id and ours != theirs and sorted(ours) == sorted(theirs):
                keys[wording], most_values = column, len(set(ours))
    return keys


def shuffled_lines(ours: Text, theirs: Text) -> Keys:
    """Find the lines that two cells have alike but for their order, and that name their subject."""
    if ours.lines == theirs.lines or sorted(ours.lines) != sorted(theirs.lines):
        return {}
    keys = {}
    for wording, column in racing_lines(ours, theirs).items():
        if wording.count(SLOT) > 1 and any(map(str.isalpha, wording)):
            keys[wording] = column
    return keys


def in_order(text: Text, keys: Keys) -> Text:
    """Sort the lines of each of these wordings among themselves."""
    if not keys:
        return text
    order = list(range(len(text.lines)))
    for wording, lines in _lines_by_wording(text).items():
        if wording in keys:
            values = text.slots[text.starts[lines] + keys[wording]]
            for place, (_, line) in zip(
                lines, sorted(zip(values, lines, strict=True)), strict=True
            ):
                order[place] = line
    return text.keeping(order)


def _lines_by_wording(text: Text) -> dict[str, list[int]]:
    return map_reduce(range(len(text.lines)), text.wordings.__getitem__)
