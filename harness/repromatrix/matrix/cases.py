"""Reading a case's settings, and expanding the case into its cells."""

import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from more_itertools import map_reduce

from repromatrix.disk.files import digest
from repromatrix.errors import suggest
from repromatrix.matrix.context import MatrixContext
from repromatrix.matrix.document import Place
from repromatrix.matrix.schema import CaseSpec
from repromatrix.matrix.scripts import is_python, script_position, unrun_tests
from repromatrix.matrix.selectors import (
    Facts,
    Key,
    matches,
    target_facts,
    value_matches,
    variant_facts,
)
from repromatrix.model import Case, Cell, Expectation, Mount, Param, Target, Variant

_TARGET_KEYS: tuple[Key, ...] = (("builtin", "target"), ("builtin", "gpu"), ("builtin", "driver"))
_STACK: Key = ("builtin", "stack")
_CUDA: Key = ("builtin", "cuda")


def read_case(context: MatrixContext, name: str, spec: CaseSpec) -> Case:
    place: Place = ("cases", name)
    command = _command(context, place, spec)
    if context.check_paths and (position := script_position(command)):
        _require_tests_run(context, (*place, "run"), *command[position - 1 : position + 1])
    return Case(
        name=name,
        command=command,
        is_pytest=spec.pytest is not None,
        names_reference=bool(spec.reference),
        expect=tuple(_expectations(context, place, spec)),
        mounts=tuple(
            Mount(path=text.removesuffix(":rw").removesuffix(":ro"), writable=text.endswith(":rw"))
            for text in spec.mounts
        ),
        **spec.model_dump(include=Case.model_fields.keys() - {"expect", "mounts"}),
    )


def _command(context: MatrixContext, place: Place, spec: CaseSpec) -> tuple[str, ...]:
    """Return the argument list. A leading `python` is later replaced by the cell's own Python."""
    if isinstance(spec.pytest, str):
        context.require_path(
            (*place, "pytest"), spec.pytest.partition("::")[0], _list_hint(spec.pytest)
        )
        return ("python", "-m", "pytest", spec.pytest)
    if spec.pytest is not None:
        return ("python", "-m", "pytest", *spec.pytest)
    if isinstance(spec.run, str):
        context.require_path((*place, "run"), spec.run, _list_hint(spec.run))
        return ("python", spec.run)
    assert spec.run
    program, *arguments = spec.run
    if is_python(program):
        context.require_path((*place, "run"), program)
    if is_python(program) or program.startswith("-"):
        return ("python", program, *arguments)
    return ("python" if program == "python3" else program, *arguments)


def _require_tests_run(context: MatrixContext, place: Place, before: str, script: str) -> None:
    script = f"{script.replace('.', '/')}.py" if before == "-m" else script
    path = context.document.path.parent / os.path.expanduser(script)
    if script.lower().endswith(".py") and (problem := unrun_tests(path)):
        raise context.error(place, f"{script} {problem}. Write 'pytest: {script}' instead.")


def _list_hint(command: str) -> str | None:
    words = command.split()
    return f"For arguments, write a list: [{', '.join(words)}]." if len(words) > 1 else None


def _expectations(context: MatrixContext, place: Place, spec: CaseSpec) -> Iterator[Expectation]:
    for index, rule in enumerate(spec.expect):
        at = (*place, "expect", index, "when")
        when = dict(rule.when)
        tests = when.pop("test", []) if "test" not in spec.params else []
        if tests and spec.pytest is None:
            raise context.error((*at, "test"), "only a 'pytest' case has tests. Remove it.")
        if tests and rule.cause == "diverged":
            raise context.error((*at, "test"), "'diverged' applies to a whole cell. Remove 'test'.")
        yield Expectation(
            when=context.selector(at, when, resolved=True),
            tests=tuple(tests),
            cause=rule.cause,
            match=rule.match,
            up_to=tuple(rule.up_to.items()),
            note=rule.note and rule.note.strip(),
        )


def chosen_names(context: MatrixContext, name: str, key: str, names: list[str]) -> list[str]:
    """Check and return a case's `stacks` or `targets`, in file order. The default is all."""
    known = context.selector_keys.names[key.removesuffix("s")]
    for index, wanted in enumerate(names):
        if wanted not in known:
            raise context.error(
                ("cases", name, key, index),
                f"there is no {key.removesuffix('s')} '{wanted}'. {suggest(wanted, known)}",
            )
    return [candidate for candidate in known if candidate in names or not names]


@dataclass
class _CellDraft:
    """Holds a cell whose reference is not chosen yet."""

    id: str
    variant: str
    target: str
    params: dict[str, Param]
    facts: Facts


def expand_case(
    context: MatrixContext,
    name: str,
    spec: CaseSpec,
    variants: Mapping[str, Variant],
    targets: Mapping[str, Target],
) -> list[Cell]:
    excluded = [
        context.selector(("cases", name, "exclude", index), selector)
        for index, selector in enumerate(spec.exclude)
    ]
    settings = [
        dict(zip(spec.params, params, strict=True))
        for params in itertools.product(*spec.params.values())
    ]
    drafts: dict[str, _CellDraft] = {}
    for (key, variant), params in itertools.product(variants.items(), settings):
        known = variant_facts(variant)
        known["builtin", "case"] = (name,)
        known |= {("param", param): (given.text,) for param, given in params.items()}
        texts = {param: [given.text, given.value] for param, given in params.items()}
        for target in targets.values():
            if variant.cuda is not None and (variant.cuda == "none") != (target.gpu is None):
                continue
            facts = known | target_facts(target)
            if not any(matches(selector, facts) for selector in excluded):
                cell_id = f"{name}-{digest([key, target.name, texts], 10)}"
                drafts[cell_id] = _CellDraft(cell_id, key, target.name, params, facts)
    references = _references(context, name, spec, list(drafts.values()), targets)
    return [
        Cell(id=d.id, case=name, variant=d.variant, target=d.target, params=d.params, reference=ref)
        for d, ref in zip(drafts.values(), references, strict=True)
    ]


def _references(
    context: MatrixContext,
    name: str,
    spec: CaseSpec,
    drafts: list[_CellDraft],
    targets: Mapping[str, Target],
) -> list[str | None]:
    if not spec.reference:
        references = _default_references(drafts)
        return [references[draft.id] for draft in drafts]

    place: Place = ("cases", name, "reference")
    terms = context.selector(place, {key: [text] for key, text in spec.reference.items()})
    changes: dict[Key, str] = {(term.kind, term.name): term.values[0] for term in terms}
    target = targets.get(changes.get(("builtin", "target"), ""))
    to_cpu = (target and target.gpu is None) or changes.get(("builtin", "gpu")) == "none"
    may_differ = set(changes)
    if to_cpu or changes.get(_CUDA) == "none" or may_differ.intersection(_TARGET_KEYS):
        may_differ.update(_TARGET_KEYS)
    if to_cpu:
        may_differ.add(_CUDA)

    # An exact match comes before a prefix match, so `2.1` prefers 2.1 to 2.1.3.
    candidates = sorted(
        (draft for draft in drafts if matches(terms, draft.facts)),
        key=lambda draft: any(draft.facts[key] != (text,) for key, text in changes.items()),
    )
    if drafts and not candidates:
        raise context.error(place, "no cell of this case has those values. Name one that does.")
    if _STACK in changes:
        return [_nearest(draft, candidates, may_differ) for draft in drafts]
    by_other_facts: dict[frozenset[tuple[Key, tuple[str, ...]]], str] = {}
    for candidate in candidates:
        by_other_facts.setdefault(_other_facts(candidate, may_differ), candidate.id)
    return [by_other_facts.get(_other_facts(draft, may_differ)) for draft in drafts]


def _default_references(drafts: list[_CellDraft]) -> dict[str, str]:
    """Give each cell the first of its stack that has the same params."""
    references = {}
    for alike in map_reduce(drafts, lambda d: tuple(p.text for p in d.params.values())).values():
        stacks = list(map_reduce(alike, lambda draft: draft.facts[_STACK]).values())
        for cells in stacks:
            for cell in cells:
                references[cell.id] = cells[0].id
            # A stack with one variant has no versions of its own to compare, so it is there to
            # be compared with the other stacks.
            if _has_one_variant(cells) or _has_one_variant(stacks[0]):
                references[cells[0].id] = stacks[0][0].id
    return references


def _has_one_variant(cells: list[_CellDraft]) -> bool:
    return len({cell.variant for cell in cells}) == 1


def _other_facts(draft: _CellDraft, may_differ: set[Key]) -> frozenset[tuple[Key, tuple[str, ...]]]:
    return frozenset(item for item in draft.facts.items() if item[0] not in may_differ)


def _nearest(draft: _CellDraft, candidates: list[_CellDraft], may_differ: set[Key]) -> str | None:
    """Pick the candidate with the most values in common, since stacks may have different keys."""

    def agrees(candidate: _CellDraft, key: Key) -> bool:
        return key in candidate.facts and value_matches(
            *key, candidate.facts[key][0], draft.facts[key][0]
        )

    kept = [key for key in draft.facts if key not in may_differ]
    fixed = [key for key in kept if key[0] == "param" or key in _TARGET_KEYS]
    possible = [c for c in candidates if all(agrees(c, key) for key in fixed)]
    best = max(possible, key=lambda c: sum(agrees(c, key) for key in kept), default=None)
    return best.id if best else None
