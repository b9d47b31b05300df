"""Loading a matrix file, and expanding it into a plan of cells."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from repromatrix.hardware import gpus
from repromatrix.matrix.cases import chosen_names, expand_case, read_case
from repromatrix.matrix.context import MatrixContext
from repromatrix.matrix.document import read_document
from repromatrix.matrix.schema import MatrixSpec, validate
from repromatrix.matrix.selectors import Key, SelectorKeys
from repromatrix.matrix.stacks import ListReleases, StackExpander, keys_of
from repromatrix.model import Cell, Plan, Target

MAX_CELLS = 100_000


@dataclass(frozen=True)
class Matrix:
    """Holds a matrix file that has been read and expanded into its plan."""

    path: Path
    plan: Plan
    selector_keys: SelectorKeys
    names_targets: bool  # if not, its targets are those of this host
    is_untrusted: bool

    @property
    def folder(self) -> Path:
        return self.path.parent.resolve()


def load_matrix(
    path: Path,
    *,
    host_gpus: Callable[[], list[str]],
    list_releases: ListReleases,
    known_releases: Mapping[str, tuple[str, ...]],
    check_paths: bool = True,
) -> Matrix:
    """Read and expand a file. GPUs and releases are looked up only if the file needs them."""
    document = read_document(path)
    spec = validate(document)
    targets = _targets(spec, host_gpus)
    context = MatrixContext(document, _selector_keys(spec, targets), check_paths)
    expander = StackExpander(context, list_releases, dict(known_releases))
    stacks_of = {n: chosen_names(context, n, "stacks", c.stacks) for n, c in spec.cases.items()}
    targets_of = {n: chosen_names(context, n, "targets", c.targets) for n, c in spec.cases.items()}

    sizes = {name: expander.size(name, stack) for name, stack in spec.stacks.items()}
    total = sum(
        sum(sizes[stack] for stack in stacks_of[name])
        * len(targets_of[name])
        * math.prod(map(len, case.params.values()))
        for name, case in spec.cases.items()
    )
    if (total := max(total, sum(sizes.values()))) > MAX_CELLS:
        raise context.error(
            ("stacks", max(sizes, key=sizes.__getitem__)),
            f"the axes multiply to {total:,} cells, over the limit of {MAX_CELLS:,}. "
            "Shorten a list, or split the file.",
        )

    stacks = {name: expander.variants(name, stack) for name, stack in spec.stacks.items()}
    cases = {name: read_case(context, name, case) for name, case in spec.cases.items()}
    cells: list[Cell] = []
    for name, case in spec.cases.items():
        variants = {key: v for stack in stacks_of[name] for key, v in stacks[stack].items()}
        its_targets = {target: targets[target] for target in targets_of[name]}
        its_cells = expand_case(context, name, case, variants, its_targets)
        # Without `targets`, a GPU-only case rightly has no cell on a host that has no GPU.
        if not its_cells and spec.targets:
            raise context.error(
                ("cases", name),
                "has no cell. Check 'exclude', and that a 'cuda' version has a GPU target "
                "and 'cuda: none' a CPU target.",
            )
        cells += its_cells

    plan = Plan(
        cases=cases,
        variants={key: variant for stack in stacks.values() for key, variant in stack.items()},
        targets=targets,
        cells=tuple(cells),
        releases=expander.releases,
    )
    return Matrix(path, plan, context.selector_keys, bool(spec.targets), spec.untrusted)


def _targets(spec: MatrixSpec, host_gpus: Callable[[], list[str]]) -> dict[str, Target]:
    if not spec.targets:
        found = [Target(name=gpus.slug(model), gpu=model) for model in host_gpus()]
        return {target.name: target for target in (Target(name="cpu"), *found)}
    return {name: Target(name=name, **t.model_dump()) for name, t in spec.targets.items()}


def _selector_keys(spec: MatrixSpec, targets: dict[str, Target]) -> SelectorKeys:
    names = {"case": list(spec.cases), "stack": list(spec.stacks), "target": list(targets)}
    keys: list[Key] = [("builtin", name) for name in (*names, "gpu")]
    if any(target.driver for target in targets.values()):
        keys.append(("builtin", "driver"))
    keys += [key for stack in spec.stacks.values() for key in keys_of(stack)]
    keys += [("param", name) for case in spec.cases.values() for name in case.params]
    return SelectorKeys(names, dict.fromkeys(keys))
