"""Comparing each cell of a run with its reference, in every one of its repeats."""

from collections.abc import Collection
from functools import lru_cache
from pathlib import Path

from repromatrix.causes.rules import general_advice
from repromatrix.compare.controls import PLAIN, compare_records, must_end_plainly, next_control
from repromatrix.compare.judge import TraceJudge
from repromatrix.model import Case, Cell, Divergence, Plan, Result
from repromatrix.store.records import Records, read_stored

_BEST_FIRST = ("identical", "within", "diverged", "incomparable")
_MOST_OWN_WOBBLE = 1e-2  # that a cell may have where its reference, on like hardware, has none


class Comparer:
    """Compares each cell's records with its reference's, and notes the files that are damaged."""

    def __init__(self, root: Path, plan: Plan, results: dict[str, Result]) -> None:
        self._root, self._plan, self._results = root, plan, dict(results)
        self.damaged: dict[str, None] = {}
        self._traces = TraceJudge(root)
        self._traces.damaged = self.damaged
        self._read = lru_cache(maxsize=16)(self._read_file)
        self._cells = {cell.id: cell for cell in plan.cells if cell.id in results}
        # The cells that passed, by their reference.
        self._sharing: dict[str | None, list[Cell]] = {}
        for cell in self._cells.values():
            self._fail_on_logged_nan(cell)
            if self._passed(cell.id):
                self._sharing.setdefault(cell.reference, []).append(cell)

    def _read_file(self, cell_id: str, repeat: int) -> Records:
        records = read_stored(self._root, self._results[cell_id], repeat)
        if not records.whole:
            self.damaged[self._results[cell_id].records[repeat]] = None
        return records

    def _passed(self, cell_id: str | None) -> Result | None:
        result = self._results.get(cell_id or "")
        return result if result and result.status == "pass" else None

    def _fail_on_logged_nan(self, cell: Cell) -> None:
        result, case = self._passed(cell.id), self._plan.cases[cell.case]
        if not (result and result.records) or case.outputs == ():
            return
        from repromatrix.compare.printed.records import logged_nan  # NumPy is slow to import

        lines = [logged_nan(self._read(cell.id, n), case.ignore) for n in _repeats(result)]
        if line := next(filter(None, lines), None):
            self._results[cell.id] = _with_nan(result, line, in_every_repeat=all(lines))

    def compare(self, cell: Cell) -> tuple[Result, Divergence | None, str | None]:
        """Return the cell's result, which is `flaky` if only some repeats differ, and its verdict.

        The third value names a cell with other numbers, where their reference did not pass.
        """
        result, reference = self._results[cell.id], self._passed(cell.reference)
        if result.status == "fail" and result.traces and reference and reference.traces:
            return result, self._traces.judge_failure(result, reference), None
        has_numbers = any(r and (r.records or r.traces) for r in (result, reference))
        if result.status != "pass" or not has_numbers:
            return result, None, None
        if not (self._is_whole(result) and self._is_whole(reference)):
            detail = "the stored records are damaged"
            damaged = Divergence(verdict="no-reference", reference=cell.reference, detail=detail)
            return result, damaged, None
        if result.traces:
            self._traces.read(result)  # which notices damage, even in a cell that is not compared

        own = self._between_repeats(cell)
        if reference and reference.cell != cell.id:
            each = self._against(cell, reference)
            found = _worst(each)
            result = _flaky_if_mixed(result, each)
            if found.nan_line and result.status == "pass":
                result = _with_nan(result, found.nan_line)
        else:
            found = Divergence(verdict="reference") if reference else self._no_reference(cell)
            if any(d.differs for d in own) and not self._is_reproduced(cell):
                result = _flaky_if_mixed(result, [Divergence(verdict="identical"), *own])
        noises = [d.rel_l2 for d in own if d.rel_l2 is not None] + [found.noise]
        noise = max((noise for noise in noises if noise is not None), default=None)
        found = found.model_copy(update={"reference": cell.reference, "noise": noise})

        stand_in = None if reference else self._counterpart(cell)
        if stand_in and (other := _worst(self._against(cell, stand_in))).differs:
            moved = {"past_tolerance": other.past_tolerance, "layer": other.layer}
            return result, found.model_copy(update=moved), stand_in.cell
        return result, found, None

    def _is_whole(self, result: Result | None) -> bool:
        return result is None or all(self._read(result.cell, n).whole for n in _repeats(result))

    def _no_reference(self, cell: Cell) -> Divergence:
        reference = self._results.get(cell.reference or "")
        state = f"is {reference.status}" if reference else "is not in this run"
        detail = f"the reference {state}" if cell.reference else "the matrix has no such cell"
        return Divergence(verdict="no-reference", detail=detail)

    def _counterpart(self, cell: Cell) -> Result | None:
        """Without their default reference, the cells that share it must agree with the first."""
        other = self._passed(cell.reference)
        if not other and cell.reference and not self._plan.cases[cell.case].names_reference:
            other = self._results[self._sharing[cell.reference][0].id]
        return other if other and other.cell != cell.id else None

    def _against(self, cell: Cell, other: Result, with_traces: bool = True) -> list[Divergence]:
        """Compare each repeat with the other cell's repeat of the same seed."""
        case, result, each = self._plan.cases[cell.case], self._results[cell.id], []

        def between(ours: int, theirs: int) -> Divergence:
            found = compare_records(case, self._read(cell.id, ours), self._read(other.cell, theirs))
            if not with_traces:
                return found
            return self._traces.judge(found, result, other, case.tolerance, ours, theirs)

        for repeat in _repeats(result):
            if repeat < other.repeat:
                found = between(repeat, repeat)
                # If the other cell has one odd repeat, this one is not to blame for it.
                if repeat and found.differs and not (with_first := between(repeat, 0)).differs:
                    found = with_first
                each.append(found)
            elif case.seed is None:
                each.append(between(repeat, 0))
        return each

    def _between_repeats(self, cell: Cell) -> list[Divergence]:
        """What a case names must be repeatable, so no wobble excuses a difference here."""
        case, result, each = self._plan.cases[cell.case], self._results[cell.id], []
        for repeat in _repeats(result)[1:]:
            sides = (self._read(cell.id, n).named().without_wobble() for n in (repeat, 0))
            found = compare_records(case, *sides)
            each.append(self._traces.judge(found, result, result, case.tolerance, repeat))
        return each

    def _is_reproduced(self, cell: Cell) -> bool:
        """If another cell has the same numbers in each repeat, they differ only by their seeds."""
        case, result = self._plan.cases[cell.case], self._results[cell.id]
        for other in self._sharing[cell.reference] if case.seed is not None else ():
            theirs = self._results[other.id]
            if other.id == cell.id or theirs.repeat != result.repeat:
                continue
            for repeat in _repeats(result):
                sides = (self._read(c.id, repeat).without_wobble() for c in (other, cell))
                found = compare_records(case, *sides)
                if self._traces.judge(
                    found, theirs, result, case.tolerance, repeat, repeat
                ).differs:
                    break
            else:
                return True
        return False

    def wanted_controls(self, runnable: Collection[str]) -> dict[str, int]:
        """Choose the cells to run once more, each with the speed of its clock."""
        wanted: dict[str, int] = {}
        for cells in self._sharing.values():
            for cell in cells:
                if cell.id in runnable and self._is_whole(self._results[cell.id]):
                    wanted |= self._control_for(cell, runnable)
        for cell_id in self._cells.keys() & runnable - wanted.keys():
            if must_end_plainly(self._case_of(cell_id), self._results[cell_id]):
                wanted[cell_id] = PLAIN
        return wanted

    def _control_for(self, cell: Cell, runnable: Collection[str]) -> dict[str, int]:
        result, other = self._results[cell.id], self._counterpart(cell)
        reference = self._results.get(cell.reference or "")
        if cell.reference and (reference is None or reference.status == "not-run"):
            # Its results will meet the reference's elsewhere, where nothing can be run again.
            return self._next_control(cell.id)
        if other is None:
            is_steady = not any(d.differs for d in self._between_repeats(cell))
            return {} if is_steady or self._is_reproduced(cell) else self._next_control(cell.id)
        if not ((result.records or other.records) and self._is_whole(other)):
            return {}
        found = _worst(self._against(cell, other, with_traces=False))
        if found.verdict != "diverged" or found.nan_line:
            return {}
        if other.cell not in runnable:
            return self._next_control(cell.id, found.is_close)
        if wanted := self._next_control(other.cell, found.is_close):
            return wanted
        # The cell may wobble where its reference does not, as a GPU does beside a CPU.
        is_unlike = result.observed.gpu not in (None, other.observed.gpu)
        if is_unlike or (found.rel_l2 is not None and found.rel_l2 < _MOST_OWN_WOBBLE):
            return self._next_control(cell.id)
        return {}

    def _next_control(self, cell_id: str, is_close: bool = False) -> dict[str, int]:
        case, result = self._case_of(cell_id), self._results[cell_id]
        speed = result.records and next_control(case, result, self._read(cell_id, 0), is_close)
        return {cell_id: speed} if speed else {}

    def _case_of(self, cell_id: str) -> Case:
        return self._plan.cases[self._cells[cell_id].case]


def _repeats(result: Result) -> range:
    return range(len(result.records or result.traces) or 1)


def _worst(each: list[Divergence]) -> Divergence:
    return max(each, key=lambda d: (_BEST_FIRST.index(d.verdict), d.rel_l2 or 0))


def _flaky_if_mixed(result: Result, each: list[Divergence]) -> Result:
    found = _worst(each)
    if not found.differs or all(d.differs for d in each):
        return result
    evidence = f"{len(each)} repeats disagree: in repeat {each.index(found) + 1}, {found.detail}"
    return result.model_copy(update={"status": "flaky", "evidence": evidence})


def _with_nan(result: Result, line: str, in_every_repeat: bool = True) -> Result:
    evidence = f"exited 0, but printed a NaN: {line}"
    if not in_every_repeat:
        evidence = f"{result.repeat} repeats disagree: one {evidence}"
    failure = {"cause": "nan", "evidence": evidence, "advice": general_advice()["nan"]}
    return result.model_copy(update={"status": "fail" if in_every_repeat else "flaky", **failure})
