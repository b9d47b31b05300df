"""A result belongs to the card and driver that it ran on.

Where a target was measured on several, each gets a column, and a cell in it for each result. The
last command's results keep the matrix's ids, so one host's run is as it was planned.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from repromatrix.hardware import gpus
from repromatrix.model import CardAndDriver, Cell, Plan, Result, Shard
from repromatrix.store.runs import StoredRun


def id_on(cell: str, card: CardAndDriver) -> str:
    return f"{cell}@{gpus.slug(card.name)}-{card.driver}"


def column_name(target: str, card: CardAndDriver) -> str:
    return f"{target} ({card.name}, {card.driver})"


class Cards:
    """Knows on which card and driver each command ran each GPU cell."""

    def __init__(self, runs: Sequence[StoredRun], ranked: Sequence[Shard]) -> None:
        self._by_command: dict[str | None, dict[str, CardAndDriver]] = defaultdict(dict)
        self.filled: dict[str, str] = {}  # as in a shard
        for shard in ranked:
            self._by_command[shard.started] |= shard.cards
            self.filled |= shard.filled
        for run in runs:
            for result in run.results:
                if card := result.observed.card:
                    self._by_command[result.shard][result.cell] = card

        self.of_cell: dict[str, CardAndDriver] = {}
        for shard in ranked:
            self.of_cell |= self._by_command[shard.started]
        self._new_ids: dict[str | None, dict[str, str]] = defaultdict(dict)  # by command
        self.other_ids: dict[str, set[str]] = defaultdict(set)  # by the id in the matrix
        for started, cards in self._by_command.items():
            for cell, card in cards.items():
                if self.of_cell.setdefault(cell, card) != card:
                    new = self._new_ids[started][cell] = id_on(cell, card)
                    self.other_ids[cell].add(new)
                    self.of_cell[new] = card

    def kept_apart(self, run: StoredRun) -> StoredRun:
        """Give other cards' cells their own ids, so that merging replaces none of them."""
        shards, results = [], []
        for shard in run.shards:
            selected = [self._new_ids[shard.started].get(cell, cell) for cell in shard.selected]
            shards.append(shard.model_copy(update={"selected": selected}))
        for result in run.results:
            new = self._new_ids[result.shard].get(result.cell)
            results.append(result.model_copy(update={"cell": new}) if new else result)
        return replace(run, shards=shards, results=results)

    def with_other_cells(self, plan: Plan) -> Plan:
        cells = []
        for cell in plan.cells:
            for other in sorted(self.other_ids.get(cell.id, ())):
                cells.append(cell.model_copy(update={"id": other}))
            cells.append(cell)
        return plan.model_copy(update={"cells": tuple(cells)})

    def in_columns(self, plan: Plan, results: dict[str, Result]) -> Plan:
        """Put each cell in its card's column, and give it the reference that fits that card."""
        if not self.of_cell:
            return plan
        by_id = {cell.id: cell for cell in plan.cells}
        cards: dict[str, set[CardAndDriver]] = defaultdict(set)  # by target
        for cell in plan.cells:
            if cell.id in self.of_cell:
                cards[cell.target].add(self.of_cell[cell.id])
        targets = {}
        for name, target in plan.targets.items():
            for its_card in sorted(cards[name]) if len(cards[name]) > 1 else ():
                targets[column_name(name, its_card)] = target
            targets[name] = target

        cells = []
        for cell in plan.cells:
            changes = {"reference": self._reference(cell, by_id, results)}
            if cell.id in self.of_cell and len(cards[cell.target]) > 1:
                changes["target"] = column_name(cell.target, self.of_cell[cell.id])
            cells.append(cell.model_copy(update=changes))
        return plan.model_copy(update={"targets": targets, "cells": tuple(cells)})

    def _reference(
        self, cell: Cell, by_id: dict[str, Cell], results: dict[str, Result]
    ) -> str | None:
        if cell.reference not in by_id:
            return cell.reference
        named, card = cell.reference, self.of_cell.get(cell.id)
        candidates = [named, self.filled[named]] if named in self.filled else [named]
        if card:
            for candidate in (*candidates, *(id_on(each, card) for each in candidates)):
                if self.of_cell.get(candidate) == card:
                    return candidate
        found = next((candidate for candidate in candidates if candidate in results), named)
        if card and found in self.of_cell and by_id[named].target == cell.target:
            # Another card's numbers would be blamed on a version. Only Ray, which chose both
            # cards for one command, is trusted to have taken them for equals.
            ours, theirs = results.get(cell.id), results.get(found)
            if not (ours and theirs and ours.shard == theirs.shard):
                return id_on(named, card)
        return found
