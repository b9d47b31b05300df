"""What each build does on a visitor's card and driver, worked out here for every choice.

An answer for each combination would be too large, so findings.js gets three tables to look in:
whether a build loads, by capability and driver; whether a case fits in memory, by card; and the
cards and drivers that each `expect` entry is about.
"""

from collections.abc import Sequence
from typing import Any

from more_itertools import map_reduce

from repromatrix.hardware import drivers, gpus
from repromatrix.matrix.selectors import matches
from repromatrix.model import Cell, Expectation, Prediction, Selector, Term, Variant, VariantWheels
from repromatrix.predict.cells import Predictor, will_load
from repromatrix.predict.rules import Hardware
from repromatrix.report.cell_view import (
    Mark,
    Rank,
    expected_mark,
    mark_elsewhere,
    predicted_mark,
    simulated_failure,
)
from repromatrix.report.grid import shared_pairs, spell
from repromatrix.report.page.document import Interned
from repromatrix.report.words import selector_text, sentences
from repromatrix.results.table import Row, Table
from repromatrix.util.versions import is_specifier

_CPU, _ANY_DRIVER = "CPU", ""
_MOST_WHEEL_SETS = 100  # each takes some hundreds of predictions
NOT_READ = VariantWheels(problem="Its wheels were not read in this run.")
_TOO_MANY = VariantWheels(problem="The page has no room for it: ask `repromatrix check`.")
_NO_PREDICTION = Prediction(outcome="unknown", reason="")
_MAY_NOT_FIT = Mark(Rank.PREDICTED_FAILURE, "predicted", "May not fit", "predicted", tone="warn")

Hosts = tuple[list[str], list[str]]  # each of these cards, with each of these drivers


class Choices:
    """Lists every known card and driver branch, and those that only this table names."""

    def __init__(self, table: Table) -> None:
        self._targets = table.plan.targets
        self.own_cards: list[str] = []
        branches, measured = set(drivers.known_branches()), {}
        for row in table.rows:
            card, driver = self.place(row)
            if card and card != _CPU and card not in self.own_cards:
                self.own_cards.append(card)
            if driver:
                branches.add(driver)
            if card and row.result.observed.capability:
                measured[card] = row.result.observed.capability
        names = [*self.own_cards, *gpus.known_models()]
        self.cards = {name: measured.get(name) or gpus.capability_of(name) for name in names}
        self.drivers = [_ANY_DRIVER, *sorted(branches, reverse=True)]

    def place(self, row: Row) -> tuple[str | None, str | None]:
        """The card and the driver under which a cell is found. None is one that is not named."""
        target = self._targets[row.cell.target]
        driver = (row.simulated_result or row.result).observed.driver or target.driver
        branch = _branch(driver) if driver and driver != "any" else None
        gpu = row.result.observed.gpu or target.gpu
        if gpu is None:
            return _CPU, branch
        return None if gpu.lower() == "any" else gpus.model_of(gpu), branch

    def matching(self, when: Selector) -> list[Hosts]:
        """List the hardware that a selector is about. A target stands for the hardware it asks."""
        if not any(term.name == "target" for term in when):
            return [self._hosts(when)]
        found = []
        for target in self._targets.values():
            if target.gpu and _fits(when, "target", [target.name]):
                terms = [*when, Term(kind="builtin", name="gpu", values=(target.gpu,))]
                if target.driver and target.driver != "any":
                    terms.append(Term(kind="builtin", name="driver", values=(target.driver,)))
                found.append(self._hosts(terms))
        return found

    def _hosts(self, when: Sequence[Term]) -> Hosts:
        """A choice counts if any size of that card, or any release of that branch, could match."""
        cards = []
        for card, capability in self.cards.items():
            spellings = [card, *(f"{card} {size >> 30}GB" for size in gpus.memory_sizes(card))]
            if capability:
                spellings.append(f"sm_{capability}")
            if _fits(when, "gpu", spellings):
                cards.append(card)
        widened = []
        for term in when:
            values = (*term.values, *map(_branch, term.values))
            widened.append(term.model_copy(update={"values": values}))
        branches = [d for d in self.drivers[1:] if _fits(widened, "driver", [d, f"{d}.9999"])]
        return cards, [_ANY_DRIVER, *branches]


def _branch(driver: str) -> str:
    return driver if is_specifier(driver) else driver.partition(".")[0]


def _fits(when: Sequence[Term], key: str, spellings: list[str]) -> bool:
    """Whether some spelling of one key's value matches all that a selector says of that key."""
    terms = tuple(term for term in when if term.name == key)
    return matches(terms, {("builtin", key): tuple(spellings)})


def _is_about_hardware(term: Term) -> bool:
    return term.kind == "builtin" and term.name in ("gpu", "driver", "target")


class HardwareAnswers:
    """Tabulates the rules of `predict`, and the `expect` entries, for every card and driver."""

    def __init__(self, table: Table, choices: Choices, marks: Interned[Mark]) -> None:
        self._table, self._choices, self._mark = table, choices, marks.index
        self._hosts = {}  # by capability, and then by driver
        for capability in choices.cards.values():
            hosts = [Hardware("this GPU", capability, driver or None) for driver in choices.drivers]
            self._hosts[str(capability)] = hosts
        results = {row.cell.id: row.result for row in table.rows}
        self._predictor = Predictor(table.plan, table.builds, results, seen_gpus=())
        self._loads: dict[object, dict[str, list[int | None]]] = {}  # by set of wheels
        self._memory: Interned[tuple[int | None, ...]] = Interned()
        self._entries: Interned[Expectation] = Interned()

    def data(self) -> dict[str, Any]:
        variants = self._table.plan.variants
        stacks = map_reduce(variants.values(), lambda variant: variant.stack, _named_keys)
        shared_in = {stack: shared_pairs(keys) for stack, keys in stacks.items()}
        builds = []
        for key, rows in map_reduce(self._table.rows, lambda row: row.cell.variant).items():
            variant = variants[key]
            # What tells it from the stack's other builds stands out. A date seldom does that alone.
            shared = shared_in[variant.stack] | {("as_of", variant.as_of or "")}
            keys = _named_keys(variant)
            workloads = map_reduce(rows, lambda row: (row.cell.case, repr(row.cell.params)))
            build = {
                "stack": variant.stack,
                "own": spell(keys, without=shared),
                "shared": spell(pair for pair in keys if pair in shared),
                "loads": self._load_table(key) if self._on_gpu(rows) else None,
                "workloads": list(map(self._workload, workloads.values())),
            }
            builds.append(build)
        conflicts = {}
        for capability, hosts in self._hosts.items():
            conflicts[capability] = [host.conflict for host in hosts]
        return {
            "cards": [(name, str(capability)) for name, capability in self._choices.cards.items()],
            "drivers": self._choices.drivers,
            "conflicts": conflicts,
            "builds": builds,
            "loads": list(self._loads.values()),
            "memory": self._memory.values(),
            "entries": list(map(self._entry, self._entries.values())),
        }

    def _on_gpu(self, rows: list[Row]) -> list[Row]:
        return [row for row in rows if self._choices.place(row)[0] != _CPU]

    def _load_table(self, key: str) -> int:
        """Return the position of a variant's table. Variants with the same wheels share one."""
        cuda, build = self._table.plan.variants[key].cuda, self._table.builds.get(key, NOT_READ)
        wheel_set: object = cuda, build.problem, *(wheel.file for wheel in build.wheels)
        if wheel_set not in self._loads and len(self._loads) >= _MOST_WHEEL_SETS:
            wheel_set, build = cuda, _TOO_MANY
        if wheel_set not in self._loads:
            self._loads[wheel_set] = table = {}
            for capability, hosts in self._hosts.items():
                table[capability] = [self._load_mark(build, cuda, host) for host in hosts]
        return list(self._loads).index(wheel_set)

    def _load_mark(self, build: VariantWheels, cuda: str | None, host: Hardware) -> int | None:
        return None if host.conflict else self._mark(predicted_mark(will_load(build, cuda, host)))

    def _workload(self, rows: list[Row]) -> dict[str, Any]:
        """`rows` are the cells of one case, with one set of params, on one variant."""
        cell = rows[0].cell
        found: dict[str, Any] = {
            "case": cell.case,
            "params": spell((name, param.text) for name, param in cell.params.items()),
            "cells": [self._cell(r) for r in rows if r.result.status != "not-run" or r.simulation],
        }
        if not (on_gpu := self._on_gpu(rows)):
            return found
        found["entries"] = []  # those that match but for the hardware, in the order that they count
        for entry in sorted(self._table.plan.cases[cell.case].expect, key=lambda e: bool(e.tests)):
            software = tuple(term for term in entry.when if not _is_about_hardware(term))
            if matches(software, on_gpu[0].facts):
                found["entries"].append(self._entries.index(entry))
        if twins := [row.on_cpu for row in on_gpu if row.on_cpu]:
            found["cpu"] = self._mark(mark_elsewhere(twins[0], "on a CPU")), twins[0].cell.id
        if self._predictor.needed_bytes(cell):
            by_card = tuple(self._memory_mark(cell, card) for card in self._choices.cards)
            found["memory"] = self._memory.index(by_card)
        return found

    def _cell(self, row: Row) -> tuple[str, str | None, str | None, int | None]:
        """Its id, its card and driver, and what it says to someone with another driver."""
        card, driver = self._choices.place(row)
        elsewhere = None
        # That a simulation runs with another driver says too little.
        if driver and (row.is_measured or simulated_failure(row)):
            elsewhere = self._mark(mark_elsewhere(row, f"with driver {driver}"))
        return row.cell.id, card, driver, elsewhere

    def _memory_mark(self, cell: Cell, card: str) -> int | None:
        found, fits = self._predictor.with_memory(_NO_PREDICTION, cell, card)
        if found.outcome == "gpu-oom":
            return self._mark(predicted_mark(found))
        if found.reason and not fits:  # the card is sold in several sizes
            return self._mark(_MAY_NOT_FIT._replace(why=found.reason.strip()))
        return None

    def _entry(self, entry: Expectation) -> tuple[int, list[Hosts]]:
        mark = expected_mark(entry)
        when = tuple(filter(_is_about_hardware, entry.when))
        # It may be about only one size of the card, or some releases of the driver.
        if terms := [term for term in when if term.values != ("any",)]:
            mark = mark._replace(why=sentences(f"Expected when {selector_text(terms)}.", mark.why))
        return self._mark(mark), self._choices.matching(when)


def _named_keys(variant: Variant) -> list[tuple[str, str]]:
    return [(name, text) for (_, name), text in variant.keys.items()]
