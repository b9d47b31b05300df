"""How far a cell's records are from its reference's. docs/divergence.md gives the reasons."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial

import numpy as np

from repromatrix.compare.arrays import (
    ELEMENT_FACTOR,
    WOBBLE_FACTOR,
    Precision,
    largest_so_far,
    measure,
)
from repromatrix.compare.printed.compare import TextError, TextRules, compare_exactly
from repromatrix.compare.printed.numbers import PRINTED
from repromatrix.compare.printed.records import compare_text
from repromatrix.disk.files import digest
from repromatrix.model import STREAMS, Divergence, Extent
from repromatrix.store.records import Controls, Header, Numbers, Records, Series, group_positions

Tolerance = float | dict[str, float] | None

_PRECISION = {
    "float64": Precision(1e-10, 1e-12, 1e-47),
    "float32": Precision(5e-6, 2.5e-7, 1e-21),
    "float16": Precision(2e-3, 6.2e-5),
    "bfloat16": Precision(2e-2, 1e-4, 1e-21),
}
_SAME_AS = {"complex64": "float32", "complex128": "float64", "float128": "float64"}
_ELEMENT_LIMIT = 0.5  # by default, no element may be off by half its size
_FIELDS = [
    ("step", "i8"),
    ("offset", "i8"),  # in the cell's file, which orders the steps of all its series
    ("rel_l2", "f8"),
    ("max_abs", "f8"),
    ("tolerance", "f8"),
    ("differs", "?"),
    ("past", "?"),  # whether it is past tolerance
    ("wrong_element", "i8"),
]


@dataclass
class SeriesError:
    """Says how far each step of one series is from the reference's."""

    label: str
    steps: Numbers  # a structured array of _FIELDS
    retyped: tuple[str, str] | None  # the cell's type and the reference's, if they differ
    texts: dict[int, TextError]  # by step, for a series of texts
    ignored: dict[str, int] = field(default_factory=dict)
    wobble: float = 0  # the largest that excused a difference
    nan_line: str | None = None


def compare(
    cell: Records, reference: Records, tolerance: Tolerance, ignore: Sequence[str] = ()
) -> Divergence:
    if obstacle := _mismatch(cell.named(), reference.named()):
        return Divergence(verdict="incomparable", detail=obstacle)
    errors = list(series_errors(cell, reference, tolerance, ignore))
    rel_l2, max_abs = (
        max((float(error.steps[column].max()) for error in errors), default=0.0)
        for column in ("rel_l2", "max_abs")
    )
    details = [f"'{e.label}' is {e.retyped[0]}, not {e.retyped[1]}" for e in errors if e.retyped]
    identical = not details and not any(error.steps["differs"].any() for error in errors)
    past = [(row, e) for e in errors for row in e.steps[e.steps["past"]][:1]]
    texts = [text for error in errors for text in error.texts.values()]
    found = Divergence(
        verdict="diverged" if past else "identical" if identical else "within",
        rel_l2=rel_l2 if math.isfinite(rel_l2) else None,
        max_abs=max_abs if math.isfinite(max_abs) else None,
        noise=max((error.wobble for error in errors), default=0) or None,
        detail=next(iter(details), None),
        past_tolerance={name: size for e in errors for name, size in _extents(e, cell).items()},
        ignored={name: count for e in errors for name, count in e.ignored.items()},
        control_runs=len(cell.controls) + len(reference.controls),
        is_close=any(text.is_close for text in texts),
        nan_line=next((e.nan_line for e in errors if e.nan_line), None),
    )
    if not past:
        return found
    row, error = min(past, key=lambda pair: int(pair[0]["offset"]))
    label, step = error.label, int(row["step"])
    header = (cell.series.get(label) or reference.series[label]).header(step)
    lines = tuple(error.texts[step].lines) if step in error.texts else ()
    if lines:
        place = f" at step {step}" if len(error.steps) > 1 else ""
        ours, theirs = (repr(t) if t else "nothing" for t in (lines[0].cell, lines[0].reference))
        how = f"{place} has {ours} in line {lines[0].line}, and the reference has {theirs}"
    elif header.dtype == "sha256":
        how = ": bytes differ, size of the change unknown. To measure it, save .npz or .safetensors"
    else:
        how = f" at step {step} is {_how_far(row, header.shape)}"
    if header.is_printed and not found.control_runs:
        details = ["no control run shows whether that is noise"]
    detail = "; ".join([f"'{label}'{how}", *details[:1]])
    return found.model_copy(update={"first": label, "step": step, "detail": detail, "lines": lines})


def _extents(error: SeriesError, cell: Records) -> dict[str, Extent]:
    """Name each result of a series that is past tolerance, with how far it is."""
    past = error.steps[error.steps["past"]]
    if not len(past):
        return {}
    first = int(past["step"][0])
    if first not in error.texts:
        size = float(past["rel_l2"].max())
        return {error.label: size if math.isfinite(size) else f"not finite from step {first}"}
    extents: dict[str, Extent] = {}
    for name, extent in error.texts[first].past.items():
        extents[f"{error.label}: {name}"] = extent
    if extents:
        return extents
    # Text that is compared exactly has no size, so a hash stands for what the cell had.
    texts = [cell.series[error.label].text(step) for step in past["step"].tolist()]
    return {error.label: f"hash {digest(texts, 12)}"}


def _how_far(row: Numbers, shape: tuple[int, ...]) -> str:
    if not math.isfinite(row["rel_l2"]):
        return "not finite in the same places"
    if row["rel_l2"] > row["tolerance"] or row["wrong_element"] < 0:
        return f"off by {row['rel_l2']:.1e}, past its tolerance of {row['tolerance']:g}"
    index = list(map(int, np.unravel_index(row["wrong_element"], shape)))
    return f"far off at element {index}, though within its tolerance as a whole"


def _mismatch(cell: Records, reference: Records) -> str | None:
    """Say why the two cannot be compared step by step, if they cannot."""
    for label in reference.series | cell.series:
        ours, theirs = cell.series.get(label), reference.series.get(label)
        if ours is None or theirs is None:
            return f"only {'this cell' if ours else 'the reference'} recorded '{label}'"
        if len(ours) != len(theirs):
            return f"'{label}' has {len(ours)} steps, and the reference's has {len(theirs)}"
    for label, ours in cell.series.items():
        theirs = reference.series[label]
        for steps, their_steps in _aligned(ours, theirs):
            shapes = _form(ours.header(steps[0])), _form(theirs.header(their_steps[0]))
            if shapes[0] != shapes[1]:
                return (
                    f"'{label}' at step {steps[0]} has {shapes[0]}, "
                    f"and the reference's has {shapes[1]}"
                )
    return None


def series_errors(
    cell: Records, reference: Records, tolerance: Tolerance, ignore: Sequence[str] = ()
) -> Iterator[SeriesError]:
    """Yield the errors of the steps that both have in one shape, though others may not match."""
    for label, series in (cell.series | reference.series).items():
        header = series.header()
        ours, theirs = cell.series.get(label), reference.series.get(label)
        if header.is_numbers_only or (ours and theirs and header.is_printed):
            yield _printed_error(cell, reference, ours or series, tolerance, ignore)
        elif ours and theirs and (error := _step_errors(ours, theirs, tolerance)):
            if error.steps["past"].any() and not header.is_text:
                for side in (reference, cell):
                    _excuse_noise(error, side.controls, tolerance)
            yield error


def _printed_error(
    cell: Records, reference: Records, series: Series, tolerance: Tolerance, ignore: Sequence[str]
) -> SeriesError:
    header = series.header()
    allowed = _tolerance_for(header, tolerance)
    rules = TextRules(
        tolerance=PRINTED.tolerance if allowed is None else allowed,
        tolerates_whole_numbers=_is_named(header, tolerance),
        compares_words=not header.is_numbers_only,
        tolerates_wobble=cell.controls.excuse_wobble and reference.controls.excuse_wobble,
        is_log=header.is_numbers_only and header.name == "stderr",
    )
    text = compare_text((cell, reference), header, rules, ignore)
    steps = _text_row(0, series, text, rules.tolerance, bool(text.lines))
    ignored = {f"{kind} in {header.label}": count for kind, count in text.ignored.items()}
    nan_line = text.nan_line if header.name in STREAMS else None
    return SeriesError(header.label, steps, None, {0: text}, ignored, text.wobble, nan_line)


def _text_row(step: int, series: Series, text: TextError, limit: float, past: bool) -> Numbers:
    figures = text.rel_l2, text.max_abs, limit, text.differs, past
    return np.array([(step, series.offsets[step], *figures, -1)], _FIELDS)


def _step_errors(ours: Series, theirs: Series, tolerance: Tolerance) -> SeriesError | None:
    is_double = _needs_double(ours, theirs)
    parts, retyped, texts = [], None, {}
    for steps, their_steps in _aligned(ours, theirs):
        headers = ours.header(steps[0]), theirs.header(their_steps[0])
        if headers[0].is_text and headers[1].is_text:
            for step, other in zip(steps.tolist(), their_steps.tolist(), strict=True):
                texts[step] = text = compare_exactly(ours.text(step), theirs.text(other))
                parts.append(_text_row(step, ours, text, 0, text.differs))
                if headers[0].dtype == "sha256":
                    text.lines = []  # two hashes tell a reader nothing
        elif _form(headers[0]) == _form(headers[1]):
            if headers[0].dtype != headers[1].dtype:
                retyped = retyped or (headers[0].dtype, headers[1].dtype)
            precision = max(_precision(header.dtype, is_double) for header in headers)
            allowed = _tolerance_for(headers[0], tolerance)
            if not (precision.tolerance or _is_named(headers[0], tolerance)):
                allowed = 0  # integers are ids and labels, unless the case says otherwise
            for batches in zip(ours.batches(steps), theirs.batches(their_steps), strict=True):
                parts.append(_batch_errors(ours, theirs, *batches, precision, allowed))
    if not parts:
        return None
    steps = np.concatenate(parts)
    return SeriesError(ours.header().label, steps[np.argsort(steps["step"])], retyped, texts)


def _excuse_noise(error: SeriesError, controls: Controls, tolerance: Tolerance) -> None:
    """Take `past` off the steps that are no further off than one side's own runs are apart."""
    label, steps = error.label, error.steps

    def between(first: Records | None, second: Records | None) -> Numbers | None:
        ours, theirs = (side and side.series.get(label) for side in (first, second))
        found = ours and theirs and _step_errors(ours, theirs, tolerance)
        return found.steps if found and len(found.steps) == len(steps) else None

    runs = itertools.combinations([controls.first, *controls.plain], 2)
    distances = [found for pair in runs if (found := between(*pair)) is not None]
    if not distances:
        return
    # A timing differs in every run. A loss that a deadline cut short does so only in the fast one.
    for speed, run in controls.fast:
        moved = between(run, controls.first)
        if moved is None or not distances[0]["differs"].all():
            continue
        if speed / 10 < np.median(moved["rel_l2"]) < speed * 10:
            error.ignored[f"timings in {label}"] = len(steps)
            steps[["rel_l2", "max_abs", "differs", "past"]] = 0, 0, False, False
    if not controls.excuse_wobble:
        return
    excused, wobbles = steps["past"].copy(), {}
    for column in ("rel_l2", "max_abs"):
        widest = np.max([distance[column] for distance in distances], axis=0)
        wobbles[column] = largest_so_far(np.nan_to_num(widest, posinf=0))
        excused &= steps[column] <= WOBBLE_FACTOR * wobbles[column]
    if excused.any():
        steps["past"] &= ~excused
        error.wobble = max(error.wobble, float(wobbles["rel_l2"][excused].max()))


def _is_named(header: Header, tolerance: Tolerance) -> bool:
    return isinstance(tolerance, dict) and header.name in tolerance


def _form(header: Header) -> str:
    return "text" if header.is_text else f"shape {header.shape}"


def _tolerance_for(header: Header, tolerance: Tolerance) -> float | None:
    """What names this part alone comes before what names the whole, and a name before a glob."""
    if not isinstance(tolerance, dict):
        return tolerance
    globs = list(filter(header.matches, tolerance))
    own = (glob for glob in globs if not fnmatchcase(header.root, glob))
    names = [header.name, *own, header.root, *globs]
    return next((tolerance[name] for name in names if name in tolerance), None)


def _batch_errors(
    ours: Series,
    theirs: Series,
    steps: Numbers,
    their_steps: Numbers,
    precision: Precision,
    allowed: float | None,
) -> Numbers:
    tolerance = precision.tolerance if allowed is None else allowed
    limit = ELEMENT_FACTOR * tolerance
    if not (tolerance and precision.tolerance):  # exact, or integers, which differ by whole steps
        precision, limit = Precision(), math.inf
    elif allowed is None:
        limit = min(limit, _ELEMENT_LIMIT)
    pieces = partial(_both_pieces, ours, theirs, steps, their_steps)
    distance = measure(pieces, len(steps), ours.header(steps[0]).size, precision, limit)
    rows = np.zeros(len(steps), _FIELDS)
    rows["step"], rows["offset"] = steps, ours.offsets[steps]
    for column, values in distance._asdict().items():
        rows[column] = values
    rows["tolerance"] = tolerance
    too_far = (distance.rel_l2 > tolerance) | (distance.wrong_element >= 0)
    rows["past"] = too_far if tolerance else distance.differs
    return rows


def _both_pieces(
    ours: Series, theirs: Series, steps: Numbers, their_steps: Numbers
) -> Iterator[tuple[Numbers, Numbers]]:
    return zip(ours.pieces(steps), theirs.pieces(their_steps), strict=True)


def _aligned(ours: Series, theirs: Series) -> list[tuple[Numbers, Numbers]]:
    """Pair the steps of two series, in groups that have one header on each side."""
    shared = min(len(ours), len(theirs))
    steps = their_steps = np.arange(shared)
    # A pool's workers record in whatever order they finish, so their steps are paired by value.
    if any(len({header.writer for header in side.headers}) > 1 for side in (ours, theirs)):
        ordered = [_main_steps(side) for side in (ours, theirs)]
        if len(ordered[0]) != len(ordered[1]):  # the main thread is one of the workers
            ordered = [steps[:0], steps[:0]]
        steps, their_steps = (
            np.concatenate([first, rest[~np.isin(rest, first)]])[:shared]
            for first, rest in zip(ordered, map(_by_value, (ours, theirs)), strict=True)
        )
    groups = group_positions(ours.kinds[steps] * len(theirs.headers) + theirs.kinds[their_steps])
    return [(steps[group], their_steps[group]) for group in sorted(groups, key=lambda g: g[0])]


def _main_steps(series: Series) -> Numbers:
    """Return the steps that the script's main thread recorded, whose order is meant."""
    writers = np.array([header.writer for header in series.headers])
    main = {writer for writer in writers if writer.endswith(".main")}
    return np.flatnonzero((writers == (main.pop() if len(main) == 1 else ""))[series.kinds])


def _by_value(series: Series) -> Numbers:
    """Order steps by shape, and then by a weighted sum, which rounding noise barely moves."""
    shapes = sorted({header.shape for header in series.headers})
    shape_numbers, sums, not_finite = np.zeros((3, len(series)))
    for header, steps in series.by_header():
        shape_numbers[steps] = shapes.index(header.shape)
        for values in series.pieces(steps):
            # Uneven weights, since normalised arrays all have the same plain sum.
            weights = np.sin(np.arange(values.shape[1]) ** 2.0 + 1)
            with np.errstate(all="ignore"):  # arcsinh keeps a huge mask from drowning the rest
                parts = np.arcsinh(values.real.astype(float) + 0.7 * values.imag) * weights
            sums[steps] += np.where(np.isfinite(parts), parts, 0).sum(axis=1)
            not_finite[steps] += (~np.isfinite(parts) * weights).sum(axis=1)
    return np.lexsort((sums, not_finite, shape_numbers))


def _needs_double(*sides: Series) -> bool:
    """`loss.item()` is a float64 that holds a float32, and a whole series gives that away.

    Whole numbers fit a float32 wherever they come from, so they say nothing.
    """
    all_whole = True
    for series in sides:
        for header, steps in series.by_header():
            for values in series.pieces(steps) if header.dtype == "float64" else ():
                with np.errstate(all="ignore"):
                    if not np.array_equal(values.astype(np.float32), values, equal_nan=True):
                        return True
                    all_whole &= not (values % 1 > 0).any() and np.abs(values).max() < 1 << 23
    return all_whole


def _precision(dtype: str, is_double: bool) -> Precision:
    if dtype == "float64" and not is_double:
        dtype = "float32"
    elif dtype.startswith("float8"):
        dtype = "bfloat16"
    return _PRECISION.get(_SAME_AS.get(dtype, dtype), Precision())
