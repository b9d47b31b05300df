"""Reading a case's settings, expanding it into cells, and choosing each cell's reference."""

import itertools
from collections.abc import Collection, Iterator

from more_itertools import map_reduce

from repromatrix.disk.files import digest
from repromatrix.errors import suggest
from repromatrix.matrix import values
from repromatrix.matrix.document import MatrixError
from repromatrix.matrix.schema import CaseSpec
from repromatrix.matrix.scripts import is_python
from repromatrix.matrix.selectors import (
    Facts,
    Key,
    SelectorKeys,
    cell_facts,
    matches,
    value_matches,
)
from repromatrix.model import (
    COMPARISON_CAUSES,
    Case,
    Cell,
    Expectation,
    Mount,
    Selector,
    Target,
    Variant,
)

_STACK: Key = ("builtin", "stack")
_CUDA: Key = ("builtin", "cuda")
_TARGET: Key = ("builtin", "target")
_GPU: Key = ("builtin", "gpu")
_HARDWARE: set[Key] = {_TARGET, _GPU, ("builtin", "driver")}


def read_case(name: str, spec: CaseSpec, keys: SelectorKeys) -> Case:
    mounts = []
    for text in spec.mounts:
        path = text.removesuffix(":rw").removesuffix(":ro")
        mounts.append(Mount(path=path, writable=text.endswith(":rw")))
    return Case(
        name=name,
        command=command_of(spec),
        is_pytest=bool(spec.pytest),
        names_reference=bool(spec.reference),
        expect=tuple(_expectations(name, spec, keys)),
        mounts=tuple(mounts),
        **spec.model_dump(include=Case.model_fields.keys() - {"expect", "mounts"}),
    )


def command_of(spec: CaseSpec) -> tuple[str, ...]:
    """Return the argument list. A leading `python` is later replaced by the cell's own Python."""
    if spec.pytest:
        return ("python", "-m", "pytest", *values.one_or_more(spec.pytest))
    program, *arguments = values.one_or_more(spec.run)
    if isinstance(spec.run, str) or is_python(program) or program.startswith("-"):
        return ("python", program, *arguments)
    return ("python" if program == "python3" else program, *arguments)


def _expectations(name: str, spec: CaseSpec, keys: SelectorKeys) -> Iterator[Expectation]:
    for index, rule in enumerate(spec.expect):
        place = ("cases", name, "expect", index, "when")
        when = dict(rule.when)
        tests = [] if "test" in spec.params else when.pop("test", [])
        if tests and not spec.pytest:
            raise MatrixError("only a 'pytest' case has tests. Remove it.", *place, "test")
        if tests and rule.cause in COMPARISON_CAUSES:
            raise MatrixError(
                f"'{rule.cause}' applies to a whole cell. Remove 'test'.", *place, "test"
            )
        yield Expectation(
            when=keys.selector(when, place, resolved=True),
            tests=tuple(tests),
            cause=rule.cause,
            match=rule.match,
            up_to=tuple(rule.up_to.items()),
            note=rule.note.strip() if rule.note else rule.note,
        )


def expand_case(
    name: str,
    spec: CaseSpec,
    keys: SelectorKeys,
    variants: dict[str, Variant],
    targets: dict[str, Target],
) -> list[Cell]:
    stacks = _chosen(name, "stacks", spec.stacks, keys.names["stack"])
    target_names = _chosen(name, "targets", spec.targets, targets)
    exclusions = []
    for index, typed in enumerate(spec.exclude):
        exclusions.append(keys.selector(typed, ("cases", name, "exclude", index)))

    cells, facts = {}, {}  # both by cell id
    variant_keys = [key for key, variant in variants.items() if variant.stack in stacks]
    settings = itertools.product(*spec.params.values())
    for key, given, target in itertools.product(variant_keys, settings, target_names):
        cuda, is_cpu = variants[key].cuda, targets[target].gpu is None
        if cuda and (cuda == "none") != is_cpu:
            continue
        params = dict(zip(spec.params, given, strict=True))
        texts = {param: [value.text, value.value] for param, value in params.items()}
        cell_id = f"{name}-{digest([key, target, texts], 10)}"
        cell = Cell(id=cell_id, case=name, variant=key, target=target, params=params)
        its_facts = cell_facts(cell, variants[key], targets[target])
        if not any(matches(selector, its_facts) for selector in exclusions):
            cells[cell_id], facts[cell_id] = cell, its_facts

    if spec.reference:
        place = ("cases", name, "reference")
        selector = keys.selector({key: [text] for key, text in spec.reference.items()}, place)
        candidates = [cell_id for cell_id in facts if matches(selector, facts[cell_id])]
        if cells and not candidates:
            raise MatrixError("no cell of this case has those values. Name one that does.", *place)
        references = _named_references(selector, candidates, facts)
    else:
        references = _default_references(cells.values(), variants)
    return [cell.model_copy(update={"reference": references[cell.id]}) for cell in cells.values()]


def _chosen(case: str, key: str, names: list[str], known: Collection[str]) -> list[str]:
    """Check and return a case's `stacks` or `targets`, in file order. The default is all."""
    for index, name in enumerate(names):
        if name not in known:
            problem = f"there is no {key.removesuffix('s')} '{name}'. {suggest(name, known)}"
            raise MatrixError(problem, "cases", case, key, index)
    return [name for name in known if name in names or not names]


def _default_references(
    cells: Collection[Cell], variants: dict[str, Variant]
) -> dict[str, str | None]:
    """Give each cell the first of its stack that has the same params."""
    references: dict[str, str | None] = {}
    by_params = map_reduce(cells, lambda cell: tuple(p.text for p in cell.params.values()))
    for alike in by_params.values():
        stacks = list(map_reduce(alike, lambda cell: variants[cell.variant].stack).values())
        for stack in stacks:
            for cell in stack:
                references[cell.id] = stack[0].id
            # A stack with one variant has no versions of its own to compare, so it is there to
            # be compared with the other stacks.
            if _has_one_variant(stack) or _has_one_variant(stacks[0]):
                references[stack[0].id] = stacks[0][0].id
    return references


def _has_one_variant(cells: list[Cell]) -> bool:
    return len({cell.variant for cell in cells}) == 1


def _named_references(
    selector: Selector, candidates: list[str], facts: dict[str, Facts]
) -> dict[str, str | None]:
    """Give each cell the candidate that differs from it only in the keys that `reference` names."""
    changes = {(term.kind, term.name): term.values for term in selector}
    may_differ = set(changes)
    if may_differ & _HARDWARE or changes.get(_CUDA) == ("none",):
        may_differ |= _HARDWARE
    # A reference on the CPU uses the CPU build.
    names_target = _TARGET in changes or _GPU in changes
    if names_target and all(facts[cell_id][_GPU] == ("none",) for cell_id in candidates):
        may_differ.add(_CUDA)

    # An exact match comes before a prefix match, so `2.1` prefers 2.1 to 2.1.3.
    exact = [cell_id for cell_id in candidates if changes.items() <= facts[cell_id].items()]
    candidates = list(dict.fromkeys(exact + candidates))
    kept = {}  # what each cell's reference should share with it
    for cell_id, known in facts.items():
        kept[cell_id] = frozenset(item for item in known.items() if item[0] not in may_differ)
    if _STACK in changes:
        return {cell_id: _nearest(dict(kept[cell_id]), candidates, facts) for cell_id in facts}
    by_kept = {kept[cell_id]: cell_id for cell_id in reversed(candidates)}  # the first wins
    return {cell_id: by_kept.get(kept[cell_id]) for cell_id in facts}


def _nearest(wanted: Facts, candidates: list[str], facts: dict[str, Facts]) -> str | None:
    """Pick the candidate with the most values in common, since stacks may have different keys."""
    required = {key for key in wanted if key[0] == "param" or key in _HARDWARE}
    scores = {}
    for cell_id in candidates:
        shared = set()
        for key, texts in facts[cell_id].items():
            if key in wanted and value_matches(*key, texts[0], wanted[key][0]):
                shared.add(key)
        if shared >= required:
            scores[cell_id] = len(shared)
    return max(scores, key=scores.__getitem__, default=None)
