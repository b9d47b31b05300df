"""Searching one axis of releases or days, past the changes that are not the one being sought."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from repromatrix.causes.tracebacks import last_traceback, without_paths
from repromatrix.errors import UnavailableError, UsageError
from repromatrix.model import Cell
from repromatrix.packages.frameworks import plain_name
from repromatrix.results.side_by_side import Differences, differing
from repromatrix.tools.bisect.algorithms import Side, narrow, outward, smallest_set
from repromatrix.tools.bisect.axes import DayAxis, ReleaseAxis
from repromatrix.tools.bisect.between import LockedCell, PackageSwapper
from repromatrix.tools.bisect.result import SearchResult
from repromatrix.tools.bisect.sides import SideClassifier
from repromatrix.tools.bisect.trials import CellTrials, Trial, lock_differences, outcome_of
from repromatrix.util.text import count

# Telling whether a package is to blame for a change, where other packages moved with it.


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


# Both list their positions oldest first, and can run the case at any of them.
SearchAxis = ReleaseAxis | DayAxis
_INSTALLATION = ("missing-package", "missing-library", "platform-mismatch", "build-failure")
_VERBS = {
    ("pass", "pass"): "gives other numbers",
    ("pass", "fail"): "fails",
    ("fail", "pass"): "passes",
    ("fail", "fail"): "fails in another way",
}


class AxisSearch:
    """Searches one axis, and writes what it finds into a SearchResult."""

    def __init__(self, axis: SearchAxis, trials: CellTrials, result: SearchResult) -> None:
        self._axis, self._trials, self._result = axis, trials, result
        self._case = trials.matrix.plan.cases[axis.cell.case]
        self._judged: set[int] = set()  # the steps that were compared with the present start

    def run(self) -> None:
        axis = self._axis
        first, last = axis.ends
        if first is None and last is None and len(axis.own) > 1:
            first, last = axis.own[0], axis.own[-1]
        if first is not None and last is not None:
            first, last = sorted((first, last))
            self._start_at(first)
            if self._is_as_in_the_table(last):
                self._inward(first, last)
        elif first is not None:
            self._outward(first, [1])
        elif last is not None or axis.own:
            start = axis.own[0] if last is None else last
            if self._is_as_in_the_table(start):
                self._outward(start, [1, -1] if last is None else [-1])
        else:
            raise UsageError(f"{axis.cell.id} has no release to start at. Give --from or --to.")
        self._result.notes += axis.notes(self._result.ordered(), self._result.change or ())

    def _is_as_in_the_table(self, position: int) -> bool:
        """The user asks about a cell's outcome, which its release may lack on its own day."""
        axis, result = self._axis, self._result
        if not isinstance(axis, ReleaseAxis) or position not in axis.own:
            return True
        sides = self._start_at(position)
        locked = axis.as_locked(position, sides.start)
        if locked is None or sides.any_change(locked) != "changed":
            return True
        blame = find_blame(self._trials, axis.cell, axis.name, sides.start, locked)
        result.steps[position + 0.5] = sides.step(axis.names[position], locked)
        result.headline = (
            f"{axis.name} is not to blame: with the dependencies of its own day, "
            f"{sides.start.label} gives another outcome of `{self._case.name}` than in the matrix."
        )
        self._blame_others(blame.packages, blame.note)
        return False

    def _inward(self, first: int, last: int) -> None:
        sides = self._start_at(first)
        end = self._end(last)
        if self._record(sides, last, end) == "same":
            self._result.headline = self._result.headline or (
                f"No change to find: `{self._case.name}` gives the same outcome at "
                f"{sides.start.label} and {end.label}. Move an end, or give only one."
            )
            self._result.problem = self._result.problem or end.result.evidence
            return
        older, newer = narrow(first, last, partial(self._side_at, sides, end))
        later = end if self._sides_from(newer).any_change(end) == "changed" else None
        if not self._concludes(older, newer, is_known=first in self._axis.own, later=later):
            self._inward(newer, last)

    def _outward(self, start: int, directions: list[int]) -> None:
        sides = self._start_at(start)
        side_of = partial(self._side_at, sides, None)
        found = outward(start, len(self._axis.names), directions, side_of)
        if found is None:
            way = " or ".join("after" if direction > 0 else "before" for direction in directions)
            self._result.headline = self._result.headline or (
                f"No change found: every {self._axis.unit} that was tried {way} "
                f"{sides.start.label} gives the same outcome of `{self._case.name}`."
            )
            self._result.problem = self._result.problem or sides.start.result.evidence
            return
        near, far = found
        is_known = far > near and start in self._axis.own
        if self._concludes(min(found), max(found), is_known=is_known, later=None):
            return
        if far > near:
            self._outward(far, [1])
        elif directions != [-1] and self._result.steps[far].trial.result.status == "fail":
            self._outward(start, [1])
        elif self._result.steps[far].trial.result.status == "pass":
            self._outward(far, [-1])

    def _concludes(self, older: int, newer: int, *, is_known: bool, later: Trial | None) -> bool:
        """Name this change, unless it is not the one that is sought.

        `is_known` says that the user has seen the old side's outcome in the matrix. `later` is
        the search's end, if the outcome changes again before it.
        """
        axis, result = self._axis, self._result
        old, new = result.steps[older], result.steps[newer]
        if not is_known and _is_broken(old.trial, new.trial, later):
            self._report_broken(old.trial, new.trial)
            return False
        if isinstance(axis, ReleaseAxis):
            blame = find_blame(self._trials, axis.cell, axis.name, old.trial, new.trial)
            if not blame.is_the_searched:
                result.headline = (
                    f"{axis.name} is not to blame for the change of `{self._case.name}` between "
                    f"{old.name} and {new.name}."
                )
                self._blame_others(blame.packages, blame.note)
                return False
            blamed, result.confirmation = blame.packages, blame.note
        else:
            blamed = []
        if result.headline:  # it is about a change that was passed over
            result.notes += [" ".join(filter(None, (result.headline, result.problem)))]
        assert old.trial.lock
        assert new.trial.lock
        result.change, result.exit_status, result.problem = (old, new), 0, None
        result.packages, result.blamed = lock_differences(old.trial.lock, new.trial.lock), blamed
        verb = _VERBS[old.trial.result.status, new.trial.result.status]
        result.headline = (
            f"`{self._case.name}` {verb} from **{new.trial.label}**. "
            f"The last {axis.unit} with the old outcome is {old.name}."
        )
        if hidden := newer - older - 1:
            result.headline += (
                f" The change may lie in the {count(hidden, f'skipped {axis.unit}')} between."
            )
        if later:
            result.notes.append(f"The outcome changes again after {new.trial.label}.")
        return True

    def _report_broken(self, old: Trial, new: Trial) -> None:
        self._result.headline = (
            f"{old.label} is broken for another reason, so `{self._case.name}` can only be judged "
            f"from {new.label} on. To search further back, pin its "
            "dependencies or an older Python. If this failure is the one you are after, put that "
            f"{self._axis.unit} in the matrix."
        )
        self._result.problem = (
            f"{outcome_of(old.result)}: {without_paths(old.result.evidence or '')}"
        )

    def _blame_others(self, names: list[str], note: str) -> None:
        advice = "".join(f" Search it with --package {name}, or pin it." for name in names[:1])
        self._result.blamed, self._result.problem = names, note + advice

    def _sides_from(self, position: int) -> SideClassifier:
        return SideClassifier(self._trials, self._end(position), self._case)

    def _start_at(self, position: int) -> SideClassifier:
        sides = self._sides_from(position)
        self._judged.clear()
        self._record(sides, position, sides.start)
        return sides

    def _end(self, position: int) -> Trial:
        known = self._result.steps.get(position)
        trial = known.trial if known else self._axis.trial(position)
        if trial.result.status == "unavailable":
            raise UnavailableError(
                f"{trial.label} cannot be installed, so choose another end: {trial.result.evidence}"
            )
        return trial

    def _side_at(self, sides: SideClassifier, end: Trial | None, position: int) -> Side:
        if position in self._judged:
            return self._result.steps[position].side
        trial = self._axis.trial(position)
        if trial.implied and trial.lock is None:  # years of such days would swamp the report
            return "skip"
        return self._record(sides, position, trial, end)

    def _record(
        self, sides: SideClassifier, position: int, trial: Trial, end: Trial | None = None
    ) -> Side:
        step = self._result.steps[position] = sides.step(self._axis.names[position], trial, end)
        self._judged.add(position)
        return step.side


def _is_broken(old: Trial, new: Trial, end: Trial | None) -> bool:
    """Whether the old side fails before it can show what the case is about."""
    if old.result.status != "fail":
        return False
    frames = last_traceback(old.log)
    own = [frame for frame in frames if frame.is_users]
    cannot_import = bool(own) and own[-1].is_import and not frames[-1].is_users
    if cannot_import or old.result.cause in _INSTALLATION:
        return True
    if end and end.result.status == "fail" and new.result.status == "pass":
        return True  # both ends fail, and the search is for the newer one's failure
    # An API that did not exist yet is a change worth naming only if there is no other.
    return old.result.cause == "dependency-conflict" and (
        end is not None or new.result.status == "fail"
    )
