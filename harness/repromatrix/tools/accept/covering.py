"""Finding the shortest `when` selectors that match some cells, and no others."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from more_itertools import powerset

from repromatrix.matrix.load import Matrix
from repromatrix.matrix.selectors import Facts, Key, matches, value_matches
from repromatrix.model import Selector, Term
from repromatrix.util.versions import is_specifier, parse_version

Cells = frozenset[str]

# Of two selectors that are equally short, the one with the earlier key says more to a reader.
_BUILTIN_ORDER = ("case", "python", "cuda", "stack", "target", "gpu", "driver")
_MOST_TRIALS = 256  # sets of keys, which are all of them for up to eight keys
_SEEN_ONLY_IN_A_RUN = ("python", "cuda", "driver", "gpu")


@dataclass(frozen=True)
class CellFacts:
    """Holds a cell's values as the file has them, and as `when` sees them."""

    typed: Facts
    resolved: Facts
    is_measured: bool


class SelectorFinder:
    """Finds selectors among the cells that one `expect` list applies to."""

    def __init__(self, matrix: Matrix, cells: Mapping[str, CellFacts]) -> None:
        self._matrix, self._cells = matrix, cells
        self.everything = frozenset(cells)
        self._reached: dict[tuple[Key, str], Cells] = {}
        self._found: dict[tuple[Cells, Cells], tuple[list[Selector], Cells]] = {}
        keys = dict.fromkeys(key for cell in cells.values() for key in cell.typed)
        values = {key: self._values_of(key) for key in sorted(keys, key=_rank)}
        self._values = {
            key: by_cell
            for key, by_cell in values.items()
            if any(self._reach(key, value) != self.everything for value in by_cell.values())
        }

    def cover(self, wanted: Cells, avoided: Cells) -> tuple[list[Selector], Cells]:
        """Return selectors for the wanted cells, and those cells that none can single out."""
        if (wanted, avoided) not in self._found:
            selectors, rest = [], wanted
            while rest:
                selector, covered = self._best(rest, avoided)
                if not covered:
                    break
                selectors.append(selector)
                rest -= covered
            self._found[wanted, avoided] = selectors, rest
        return self._found[wanted, avoided]

    def narrow(self, when: Selector, wanted: Cells) -> tuple[list[Selector], Cells]:
        """Like `cover`, but keep the terms of `when` wherever that is possible."""
        selectors, rest = self.cover(wanted, self.matched_by(when) - wanted)
        if any(_keys(when) & _keys(selector) for selector in selectors):
            # A term will be replaced, so the cells that it kept out must be avoided too.
            selectors, rest = self.cover(wanted, self.everything - wanted)
        merged = ({(t.kind, t.name): t for t in (*when, *selector)} for selector in selectors)
        return [tuple(terms.values()) for terms in merged], rest

    def matched_by(self, when: Selector) -> Cells:
        """Return the cells that match, with those that did not run but might match if they did."""
        return frozenset(
            name
            for name, cell in self._cells.items()
            if matches(when, cell.resolved)
            or (not cell.is_measured and all(_might_match(term, cell.typed) for term in when))
        )

    def _best(self, wanted: Cells, avoided: Cells) -> tuple[Selector, Cells]:
        """Pick the selector that covers the most cells, and of those the shortest."""
        best: tuple[Selector, Cells] = (), frozenset()
        best_score = (0, -math.inf, -math.inf)
        trials = itertools.islice(powerset(self._values), _MOST_TRIALS)
        in_order = [cell for cell in self._cells if cell in wanted]
        for keys in (*trials, tuple(self._values)):
            if best[1] == wanted and len(keys) > len(best[0]):
                break
            values = self._grow(keys, in_order, avoided)
            if values is None:
                continue
            covered = self._reach_all(values) & wanted
            score = (len(covered), -len(values), -sum(map(len, values.values())))
            if score > best_score:
                terms = (Term(kind=k, name=n, values=tuple(v)) for (k, n), v in values.items())
                best, best_score = (tuple(terms), covered), score
        return best

    def _grow(
        self, keys: Sequence[Key], wanted: Iterable[str], avoided: Cells
    ) -> dict[Key, list[str]] | None:
        """Add each wanted cell's values of these keys, unless an avoided cell would then match."""
        grown: dict[Key, list[str]] | None = None
        points = (tuple(self._values[key].get(cell) for key in keys) for cell in wanted)
        for point in dict.fromkeys(points):
            own = {key: value for key, value in zip(keys, point, strict=True) if value is not None}
            if grown is None:
                trial = {key: [value] for key, value in own.items()}
            elif grown.keys() <= own.keys():
                trial = {key: list(dict.fromkeys([*grown[key], own[key]])) for key in grown}
            else:
                continue
            if trial != grown and not self._reach_all(trial) & avoided:
                grown = trial
        return grown

    def _reach_all(self, values: Mapping[Key, list[str]]) -> Cells:
        cells = self.everything
        for key, texts in values.items():
            cells &= frozenset().union(*(self._reach(key, text) for text in texts))
        return cells

    def _reach(self, key: Key, value: str) -> Cells:
        if (key, value) not in self._reached:
            self._reached[key, value] = frozenset(
                name
                for name, cell in self._cells.items()
                if any(value_matches(*key, actual, value) for actual in cell.resolved.get(key, ()))
            )
        return self._reached[key, value]

    def _values_of(self, key: Key) -> dict[str, str]:
        """Spell each cell's value as typed, or as installed where `any` or `2` is too wide."""
        chosen: dict[tuple[object, object], str | None] = {}
        values = {}
        for name, cell in self._cells.items():
            typed, resolved = cell.typed.get(key, ()), cell.resolved.get(key, ())
            if (typed, resolved) not in chosen:
                alike = {n for n, other in self._cells.items() if other.typed.get(key) == typed}
                usable = [
                    text
                    for text in (*typed, *resolved)
                    if self._is_valid(key, text) and name in self._reach(key, text)
                ]
                exact = (text for text in usable if self._reach(key, text) <= alike)
                chosen[typed, resolved] = next(exact, usable[-1] if usable else None)
            if (value := chosen[typed, resolved]) is not None:
                values[name] = value
        return values

    def _is_valid(self, key: Key, value: str) -> bool:
        # Without `targets`, their names come from this host's GPUs, and other hosts refuse them.
        if key[1] == "test" or (key == ("builtin", "target") and not self._matrix.names_targets):
            return False
        try:
            return self._matrix.selector_keys.term(key[1], [value], resolved=True).kind == key[0]
        except ValueError:
            return False


def _rank(key: Key) -> int:
    kind, name = key
    if kind != "builtin":
        return -1
    return _BUILTIN_ORDER.index(name) if name in _BUILTIN_ORDER else len(_BUILTIN_ORDER)


def _keys(selector: Selector) -> set[Key]:
    return {(term.kind, term.name) for term in selector}


def _might_match(term: Term, typed: Facts) -> bool:
    """Whether a cell that has only these typed values could match, once it is installed and run."""
    if matches((term,), typed):
        return True
    if term.kind != "package" and not (term.kind == "builtin" and term.name in _SEEN_ONLY_IN_A_RUN):
        return False
    (text,) = typed.get((term.kind, term.name), ("any",))
    if term.name in ("cuda", "driver") and typed["builtin", "gpu"] == ("none",):
        return text == "any" and "none" in term.values
    if text == "any" or is_specifier(text) or (term.name == "gpu" and text.startswith("sm")):
        return True
    if parse_version(text) is None:
        return term.kind == "package"  # a path or a repository may hold any version
    # `1.24` may turn out to be its newest release, or one that the term spells out.
    named = re.findall(r"\d+(?:\.\d+)*", " ".join(term.values))
    return any(
        value_matches(term.kind, term.name, version, text)
        and matches((term,), {(term.kind, term.name): (version,)})
        for version in (f"{text}.9999", *named)
    )
