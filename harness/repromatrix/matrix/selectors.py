"""Selectors such as `{numpy: ">=2"}`: what their keys refer to, and which cells they match."""

import operator
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from packaging.utils import canonicalize_name

from repromatrix.errors import suggest
from repromatrix.hardware import gpus
from repromatrix.matrix import values
from repromatrix.model import Cell, KeyKind, Observed, Plan, Selector, Target, Term, Variant
from repromatrix.packages.frameworks import plain_name
from repromatrix.util.versions import (
    is_specifier,
    python_satisfies,
    satisfies,
    split_python,
    to_specifier,
)

Key = tuple[KeyKind, str]
Facts = dict[Key, tuple[str, ...]]

_VERSIONED = ("python", "cuda", "driver")
_COMPARISONS: dict[str, Callable[[Any, Any], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<=": operator.le,
    ">=": operator.ge,
    "<": operator.lt,
    ">": operator.gt,
}
_MEANINGS = {"builtin": "a built-in key", "package": "a package", "variable": "a variable"}


@dataclass
class SelectorKeys:
    """Knows the selector keys of one file, and the names of its cases, stacks and targets."""

    names: Mapping[str, Sequence[str]]
    keys: Collection[Key]

    def key(self, spelled: str, *, resolved: bool = False) -> Key:
        """Look up a key. With `resolved`, python, cuda and driver count even if never set."""
        candidates: list[Key] = [
            ("builtin", spelled),
            ("package", canonicalize_name(spelled)),
            ("variable", spelled),
            ("param", spelled),
        ]
        always = {("builtin", name) for name in _VERSIONED if resolved}
        found = [key for key in candidates if key in self.keys or key in always]
        if len(found) > 1:
            meanings = " and ".join(_MEANINGS.get(kind, "a param") for kind, _ in found)
            raise ValueError(f"'{spelled}' is both {meanings}. Rename the param or variable.")
        if not found:
            advice = suggest(spelled, (name for _, name in self.keys))
            raise ValueError(f"no stack, target or case has '{spelled}'. {advice}")
        return found[0]

    def term(self, spelled: str, wanted: Sequence[str], *, resolved: bool = False) -> Term:
        kind, name = self.key(spelled, resolved=resolved)
        for value in wanted:
            self._check_value(kind, name, value)
        return Term(kind=kind, name=name, values=tuple(wanted))

    def _check_value(self, kind: KeyKind, name: str, value: str) -> None:
        if kind == "builtin" and name in self.names and value not in self.names[name]:
            raise ValueError(f"there is no {name} '{value}'. {suggest(value, self.names[name])}")
        if kind == "package":
            values.wanted(value)
        elif kind == "builtin" and name in _VERSIONED and value != "none":
            to_specifier(split_python(value)[0] if name == "python" else value)
        elif (kind, name) == ("builtin", "prereleases"):
            values.boolean(value)
        elif (kind, name) == ("builtin", "resolution") and value not in values.RESOLUTIONS:
            raise ValueError(f"'{value}' is not known. {suggest(value, values.RESOLUTIONS)}")
        elif (kind, name) == ("builtin", "as_of") and is_specifier(value):
            for _, day in _clauses(value):
                values.day(day)


def variant_facts(variant: Variant) -> Facts:
    facts: Facts = {key: (text,) for key, text in variant.keys.items()}
    return facts | {("builtin", "stack"): (variant.stack,)}


def target_facts(target: Target) -> Facts:
    texts = {"target": target.name, "gpu": target.gpu or "none", "driver": target.driver}
    return {("builtin", name): (text,) for name, text in texts.items() if text}


def typed_facts(plan: Plan, cell: Cell) -> Facts:
    """Return a cell's values as the file has them. `exclude` and `--where` match these."""
    facts = variant_facts(plan.variants[cell.variant]) | target_facts(plan.targets[cell.target])
    facts["builtin", "case"] = (cell.case,)
    for name, param in cell.params.items():
        facts["param", name] = (param.text,)
    return facts


def resolved_facts(plan: Plan, cell: Cell, observed: Observed) -> Facts:
    """Return the versions and hardware that a cell really ran with. `when` matches these."""
    facts = typed_facts(plan, cell)
    installed = {plain_name(name): version for name, version in observed.packages.items()}
    for name, version in (installed | observed.packages).items():
        typed = facts.get(("package", name), ())
        sources = (text for text in typed if values.is_path(text) or values.is_git(text))
        facts["package", name] = (version, *sources)
    for name, default in (("cuda", "none"), ("resolution", "highest"), ("prereleases", "false")):
        facts.setdefault(("builtin", name), (default,))
    for name in _VERSIONED:
        if (seen := getattr(observed, name)) is not None:
            facts["builtin", name] = (seen,)
    if observed.python and split_python(plan.variants[cell.variant].python or "")[1]:
        facts["builtin", "python"] = (f"{observed.python}t",)
    if observed.gpu:
        capability = (f"sm_{observed.capability}",) if observed.capability else ()
        facts["builtin", "gpu"] = (observed.gpu, *capability)
    return facts


def matches(selector: Selector, facts: Facts) -> bool:
    return all(
        any(
            value_matches(term.kind, term.name, actual, wanted)
            for actual in facts.get((term.kind, term.name), ())
            for wanted in term.values
        )
        for term in selector
    )


@lru_cache(maxsize=1 << 16)
def value_matches(kind: KeyKind, name: str, actual: str, wanted: str) -> bool:
    if actual == wanted:
        return True
    if kind == "package":
        return wanted == "any" or satisfies(actual, wanted)
    if kind != "builtin":
        return _plain_value_matches(actual, wanted)
    if name == "gpu":
        return gpus.matches(wanted, None if actual == "none" else actual)
    if name == "as_of" and is_specifier(wanted):
        return all(compare(actual, values.day(day)) for compare, day in _clauses(wanted))
    if name == "python":
        return python_satisfies(actual, wanted)
    if name == "prereleases":
        return actual == values.boolean_text(wanted)
    return name in _VERSIONED and satisfies(actual, wanted)


def _plain_value_matches(actual: str, wanted: str) -> bool:
    if actual.lower() in ("true", "false"):
        return actual.lower() == wanted.lower()
    if (number := values.number(actual)) is None:
        return False
    return all(
        (limit := values.number(bound)) is not None and compare(number, limit)
        for compare, bound in _clauses(wanted)
    )


def _clauses(specifier: str) -> list[tuple[Callable[[Any, Any], bool], str]]:
    clauses = []
    for clause in specifier.split(","):
        found = re.fullmatch(r"\s*(==|!=|<=|>=|<|>)?\s*(.*?)\s*", clause, re.DOTALL)
        assert found
        clauses.append((_COMPARISONS[found[1] or "=="], found[2]))
    return clauses
