"""Telling whether a package is to blame for a change, where other packages moved with it."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from repromatrix.frameworks import plain_name
from repromatrix.model import Cell
from repromatrix.search.algorithms import Side, smallest_set
from repromatrix.search.between import LockedCell, PackageSwapper
from repromatrix.search.frames import last_traceback, without_paths
from repromatrix.search.sides import SideClassifier
from repromatrix.search.trials import CellTrials, Trial
from repromatrix.table.comparison import Differences, differing


@dataclass(frozen=True)
class Blame:
    """Holds the packages that cause a change, and a sentence on how that is known."""

    packages: list[str]  # empty if it could not be told
    note: str = ""
    is_the_searched: bool = True  # or something that the searched release requires


def find_blame(trials: CellTrials, cell: Cell, name: str, old: Trial, new: Trial) -> Blame:
    """Run the old side with the new side's other packages, and if need be the reverse."""
    before, after = _locked(cell, old), _locked(cell, new)
    differences = differing(before.contents(), after.contents())
    others = [n for n, (_, version) in differences.items() if version and n != plain_name(name)]
    added = [other for other in others if differences[other][0] is None]
    if others == added and plain_name(name) in differences:
        return Blame([name])
    swapper = PackageSwapper(trials, before, after)
    for package in differences:
        swapper.fetch(package)
    sides = SideClassifier(trials, old, trials.matrix.plan.cases[cell.case])

    def side_with(taken: Collection[str]) -> Side:
        trial = swapper.trial(taken)
        side = sides.towards(new, trial)
        # A mixture may fail with the same cause merely because its packages do not go together.
        return "skip" if side == "changed" and _failure(trial) != _failure(new) else side

    side = side_with(others)
    if side == "same":
        note = (
            f"Confirmed: {old.label} keeps the old outcome with the other packages of {new.label}."
        )
        return Blame([name], note)
    if side == "changed":
        culprits = smallest_set(others, lambda taken: side_with(taken) == "changed")
        moves = _moves({culprit: differences[culprit] for culprit in culprits})
        if plain_name(name) in differences and _requires(trials, after, before, culprits):
            return Blame(culprits, f"The change is in {moves}, which {new.label} requires.")
        return Blame(culprits, f"With {moves}, {old.label} has the new outcome too.", False)
    if plain_name(name) in differences and side_with([plain_name(name), *added]) == "changed":
        note = f"Confirmed: {new.label} has the new outcome with the other packages of {old.label}."
        return Blame([name], note)
    moves = _moves({other: differences[other] for other in others})
    return Blame([], f"Not confirmed: {moves} moved too, and no mixture of the two sides tells.")


def _locked(cell: Cell, trial: Trial) -> LockedCell:
    assert trial.spec
    assert trial.lock
    return LockedCell(cell, trial.spec.variant, trial.lock)


def _requires(trials: CellTrials, new: LockedCell, old: LockedCell, names: list[str]) -> bool:
    """Whether the new release moves one of these even when the old versions are preferred."""
    kept = LockedCell(new.cell, new.variant, trials.lock(new.cell, new.variant, old.lock))
    return any(kept.contents().get(name) != old.contents().get(name) for name in names)


def _failure(trial: Trial) -> tuple[str, list[int]] | None:
    """Return what a failure says, and at which lines of the user's code."""
    if trial.result.status != "fail":
        return None
    lines = [frame.line for frame in last_traceback(trial.log) if frame.is_users]
    return re.sub(r"\d+", "", without_paths(trial.result.evidence or "")), lines


def _moves(differences: Differences) -> str:
    return ", ".join(
        f"{name} {new} (not {old or 'absent'})" for name, (old, new) in differences.items()
    )
