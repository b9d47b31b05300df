"""What each build does on a visitor's card and driver, worked out here for every choice.

An answer for each combination would be too large, so the script gets three tables to look in:
whether a build loads, by capability and driver; whether a case fits in memory, by card; and the
cards and drivers that each `expect` entry is about.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from more_itertools import map_reduce, partition

from repromatrix.hardware import drivers, gpus
from repromatrix.matrix.selectors import matches
from repromatrix.model import Expectation, Prediction, Selector, Term, VariantWheels
from repromatrix.predict.cells import Predictor, will_load
from repromatrix.predict.rules import Hardware
from repromatrix.report.grid import spell
from repromatrix.report.page import marks
from repromatrix.report.page.document import Interned
from repromatrix.report.page.marks import Mark, Rank
from repromatrix.report.plain_words import selector_text
from repromatrix.results.table import Row, Table
from repromatrix.util.versions import is_specifier

# The cards and drivers that a visitor can choose, and which a cell or an entry is about.


CPU, ANY_DRIVER = "CPU", ""

Hosts = tuple[tuple[str, ...], tuple[str, ...]]  # each of these cards, with each of these drivers


def is_about_hardware(term: Term) -> bool:
    return term.kind == "builtin" and term.name in ("gpu", "driver", "target")


class Choices:
    """Lists every known card and driver branch, and those that only this table names."""

    def __init__(self, table: Table) -> None:
        self._targets = table.plan.targets
        places = dict.fromkeys(map(self.place, table.rows))
        self.own_cards = list(dict.fromkeys(card for card, _ in places if card and card != CPU))
        names = (*self.own_cards, *gpus.known_models())
        self.cards = {name: gpus.capability_of(name) for name in names}
        seen = (row.result.observed for row in table.rows)
        self.cards |= {gpus.model_of(o.gpu): o.capability for o in seen if o.gpu and o.capability}
        branches = {*drivers.known_branches(), *(driver for _, driver in places if driver)}
        self.drivers = [ANY_DRIVER, *sorted(branches, reverse=True)]

    def place(self, row: Row) -> tuple[str | None, str | None]:
        """The card and the driver under which a cell is found. None is one that is not named."""
        target, seen = self._targets[row.cell.target], row.result.observed
        gpu, driver = seen.gpu or target.gpu, seen.driver or target.driver
        if row.simulated_result:
            driver = row.simulated_result.observed.driver or driver
        card = CPU if gpu is None else None if gpu.lower() == "any" else gpus.model_of(gpu)
        return card, _branch(driver) if driver and driver != "any" else None

    def matching(self, when: Selector) -> Iterator[Hosts]:
        """Yield the hardware that a selector is about. A target stands for the hardware it asks."""
        wanted = {
            name: [term.values for term in when if (term.kind, term.name) == ("builtin", name)]
            for name in ("gpu", "driver", "target")
        }
        if not wanted["target"]:
            yield self._hosts(wanted["gpu"], wanted["driver"])
            return
        for target in self._targets.values():
            if target.gpu and all(target.name in names for names in wanted["target"]):
                its_driver = [(target.driver,)] if target.driver not in (None, "any") else []
                yield self._hosts([*wanted["gpu"], (target.gpu,)], [*wanted["driver"], *its_driver])

    def _hosts(self, cards: Sequence[tuple[str, ...]], wanted: Sequence[tuple[str, ...]]) -> Hosts:
        """A choice counts if any size of that card, or any release of that branch, could match."""
        branches = [(*values, *map(_branch, values)) for values in wanted]
        return (
            tuple(card for card in self.cards if _fits("gpu", self._spellings(card), cards)),
            tuple(
                driver
                for driver in self.drivers
                if driver == ANY_DRIVER or _fits("driver", (driver, f"{driver}.9999"), branches)
            ),
        )

    def _spellings(self, card: str) -> tuple[str, ...]:
        sizes = (f"{card} {size >> 30}GB" for size in gpus.memory_sizes(card))
        return card, *sizes, *([f"sm_{self.cards[card]}"] if self.cards[card] else [])


def _branch(driver: str) -> str:
    return driver if is_specifier(driver) else driver.partition(".")[0]


def _fits(name: str, spellings: tuple[str, ...], wanted: Sequence[tuple[str, ...]]) -> bool:
    selector = tuple(Term(kind="builtin", name=name, values=values) for values in wanted)
    return matches(selector, {("builtin", name): spellings})


MOST_WHEEL_SETS = 100  # each takes some hundreds of predictions

_NOT_READ = VariantWheels(problem="Its wheels were not read in this run.")
_TOO_MANY = VariantWheels(problem="The page has no room for it: ask `repromatrix check`.")
_NO_PREDICTION = Prediction(outcome="unknown", reason="")
_MAY_NOT_FIT = Mark(Rank.PREDICTED_FAILURE, "warn", "predicted", "May not fit", "predicted")


class HardwareAnswers:
    """Tabulates the rules of `predict`, and the `expect` entries, for every card and driver."""

    def __init__(self, table: Table, choices: Choices, shared_marks: Interned[Mark]) -> None:
        self._table, self._choices, self._mark = table, choices, shared_marks.index
        self._hosts = {
            str(capability): [Hardware("this GPU", capability, d or None) for d in choices.drivers]
            for capability in dict.fromkeys(choices.cards.values())
        }
        results = {row.cell.id: row.result for row in table.rows}
        self._predictor = Predictor(table.plan, table.builds, results, seen_gpus=())
        stacks = map_reduce(table.plan.variants.values(), lambda variant: variant.stack)
        self._shared = {
            stack: set.intersection(*(set(variant.keys.items()) for variant in variants))
            for stack, variants in stacks.items()
        }
        self._wheel_sets: dict[object, int] = {}  # positions in `_loads`
        self._loads: list[dict[str, list[int | None]]] = []
        self._memory: Interned[tuple[int | None, ...]] = Interned()
        self._entries: Interned[tuple[int, Hosts]] = Interned()
        self._positions_of: dict[Expectation, list[int]] = {}  # in `_entries`

    def data(self) -> dict[str, Any]:
        by_variant = map_reduce(self._table.rows, lambda row: row.cell.variant)
        builds = [self._build(key, rows) for key, rows in by_variant.items()]
        return {
            "cards": [(name, str(capability)) for name, capability in self._choices.cards.items()],
            "drivers": self._choices.drivers,
            "conflicts": {key: [h.conflict for h in hosts] for key, hosts in self._hosts.items()},
            "builds": builds,
            "loads": self._loads,
            "memory": self._memory.values(),
            "entries": self._entries.values(),
        }

    def _is_on_gpu(self, row: Row) -> bool:
        return self._choices.place(row)[0] != CPU

    def _build(self, key: str, rows: list[Row]) -> dict[str, Any]:
        variant = self._table.plan.variants[key]
        workloads = map_reduce(rows, lambda row: (row.cell.case, repr(row.cell.params)))
        # What tells it from the stack's other builds stands out. A date seldom does that alone.
        shared, own = partition(
            lambda pair: pair[0][1] != "as_of" and pair not in self._shared[variant.stack],
            variant.keys.items(),
        )
        return {
            "stack": variant.stack,
            "own": spell((name, text) for (_, name), text in own),
            "shared": spell((name, text) for (_, name), text in shared),
            "loads": self._load_table(key) if any(map(self._is_on_gpu, rows)) else None,
            "workloads": list(map(self._workload, workloads.values())),
        }

    def _load_table(self, key: str) -> int:
        """Return the position of a variant's table. Variants with the same wheels share one."""
        cuda, build = self._table.plan.variants[key].cuda, self._table.builds.get(key, _NOT_READ)
        wheel_set: object = cuda, build.problem, *(wheel.file for wheel in build.wheels)
        if wheel_set not in self._wheel_sets and len(self._loads) >= MOST_WHEEL_SETS:
            wheel_set, build = cuda, _TOO_MANY
        if wheel_set not in self._wheel_sets:

            def on(host: Hardware) -> int | None:
                if host.conflict:
                    return None
                return self._mark(marks.predicted(will_load(build, cuda, host)))

            self._wheel_sets[wheel_set] = len(self._loads)
            self._loads.append({c: list(map(on, hosts)) for c, hosts in self._hosts.items()})
        return self._wheel_sets[wheel_set]

    def _workload(self, rows: list[Row]) -> dict[str, Any]:
        """`rows` are the cells of one case, with one set of params, on one variant."""
        cell = rows[0].cell
        found: dict[str, Any] = {
            "case": cell.case,
            "params": spell((name, param.text) for name, param in cell.params.items()),
            "cells": [self._cell(r) for r in rows if r.result.status != "not-run" or r.simulation],
        }
        if on_gpu := list(filter(self._is_on_gpu, rows)):
            found["entries"] = list(self._entries_for(on_gpu[0]))
            if twin := next((row.on_cpu for row in on_gpu if row.on_cpu), None):
                found["cpu"] = self._mark(marks.measured_elsewhere(twin, "on a CPU")), twin.cell.id
            if self._predictor.needed_bytes(cell):
                by_card = tuple(self._misfit(on_gpu[0], card) for card in self._choices.cards)
                found["memory"] = self._memory.index(by_card)
        return found

    def _cell(self, row: Row) -> tuple[str, str | None, str | None, int | None]:
        """Its id, its card and driver, and what it says to someone with another driver."""
        card, driver = self._choices.place(row)
        if not driver:
            return row.cell.id, card, driver, None
        mark_of = marks.measured_elsewhere if row.is_measured else marks.simulated_elsewhere
        elsewhere = mark_of(row, f"with driver {driver}")
        return row.cell.id, card, driver, self._mark(elsewhere) if elsewhere else None

    def _misfit(self, row: Row, card: str) -> int | None:
        found, fits = self._predictor.with_memory(_NO_PREDICTION, row.cell, card)
        if found.outcome == "gpu-oom":
            return self._mark(marks.predicted(found))
        if found.reason and not fits:  # the card is sold in several sizes
            return self._mark(replace(_MAY_NOT_FIT, why=found.reason.strip()))
        return None

    def _entries_for(self, row: Row) -> Iterator[int]:
        """The entries that match a cell but for its hardware, in the order that they count."""
        expect = self._table.plan.cases[row.cell.case].expect
        for entry in sorted(expect, key=lambda entry: bool(entry.tests)):
            software = tuple(term for term in entry.when if not is_about_hardware(term))
            if matches(software, row.facts):
                if entry not in self._positions_of:
                    self._positions_of[entry] = self._tabulate(entry)
                yield from self._positions_of[entry]

    def _tabulate(self, entry: Expectation) -> list[int]:
        mark = marks.expected(entry)
        # It may be about only one size of the card, or some releases of the driver.
        if terms := [t for t in entry.when if is_about_hardware(t) and t.values != ("any",)]:
            scope = f"Expected when {selector_text(tuple(terms))}."
            mark = replace(mark, why=f"{scope} {mark.why or ''}".strip())
        return [
            self._entries.index((self._mark(mark), hosts))
            for hosts in self._choices.matching(entry.when)
        ]
