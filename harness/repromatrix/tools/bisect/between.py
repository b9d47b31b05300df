"""`bisect --between`: finding which of the packages that differ changes the outcome."""

from collections.abc import Collection
from dataclasses import dataclass

from repromatrix.environments.lock import IndexPackage, LockedEnvironment
from repromatrix.errors import UnavailableError, UsageError
from repromatrix.matrix.values import is_git, is_path
from repromatrix.model import Cell, Package, Variant
from repromatrix.packages.frameworks import plain_name
from repromatrix.results.side_by_side import differing
from repromatrix.tools.bisect.algorithms import smallest_set
from repromatrix.tools.bisect.result import SearchResult, SearchStep
from repromatrix.tools.bisect.sides import SideClassifier
from repromatrix.tools.bisect.trials import CellTrials, Trial, unavailable, variant_with
from repromatrix.util.credentials import without_credentials
from repromatrix.util.text import count
from repromatrix.util.versions import major_minor


@dataclass(frozen=True)
class LockedCell:
    """Holds a cell with one variant and its lock."""

    cell: Cell
    variant: Variant
    lock: LockedEnvironment

    @property
    def python(self) -> str:
        return major_minor(self.lock.versions()["python"])

    def sources(self) -> dict[str, Package]:
        listed = self.variant.packages.items()
        return {name: p for name, p in listed if is_git(p.wanted) or is_path(p.wanted)}

    def conda(self) -> dict[str, Package]:
        """Return the stack's conda packages, pinned to their locked versions."""
        return {
            p.name: Package(name=p.name, wanted=f"=={p.version}")
            for p in self.lock.conda
            if p.name in self.variant.conda
        }

    def contents(self) -> dict[str, str]:
        """Map each package to its version or source. A framework's builds count as one package."""
        versions = {name: p.wanted.removeprefix("==") for name, p in self.conda().items()}
        versions |= {p.name: p.version for p in self.lock.packages}
        versions |= {name: without_credentials(p.wanted) for name, p in self.sources().items()}
        grouped: dict[str, list[str]] = {}
        for name, version in versions.items():
            text = version if name == plain_name(name) else f"{name} {version}"
            grouped.setdefault(plain_name(name), []).append(text)
        return {name: " and ".join(texts) for name, texts in grouped.items()}


def narrow_packages(trials: CellTrials, first: Cell, second: Cell, result: SearchResult) -> None:
    """Swap the second cell's packages into the first, and write the answer to `result`."""
    if first.case != second.case:
        raise UsageError(f"--between needs cells of one case, not {first.case} and {second.case}.")
    plan = trials.matrix.plan
    old, new = (
        LockedCell(c, plan.variants[c.variant], trials.own_lock(c)) for c in (first, second)
    )
    start = _confirm(trials, old)
    sides = SideClassifier(trials, start, plan.cases[first.case])
    result.steps[0] = sides.step(first.id, start)
    end = _confirm(trials, new)
    result.steps[1] = sides.step(second.id, end)
    if result.steps[1].side == "same":
        result.headline = f"No change to find: `{first.id}` and `{second.id}` give one outcome."
        result.problem = end.result.evidence
        return

    differences = differing(old.contents(), new.contents())
    others = _other_differences(trials, old, new)
    swapper = PackageSwapper(trials, old, new)
    names = []
    for name in differences:
        try:
            swapper.fetch(name)
            names.append(name)
        except UnavailableError as error:
            result.steps[len(result.steps)] = SearchStep(name, unavailable(name, error), "skip")

    # If only packages differ, swapping all of them gives the second cell, which has already run.
    tried = {} if others else {frozenset(differences): result.steps[1]}

    def changes(taken: frozenset[str]) -> bool:
        if taken not in tried:
            step = sides.step(", ".join(sorted(taken)), swapper.trial(taken), end)
            tried[taken] = result.steps[len(result.steps)] = step
        return tried[taken].side == "changed"

    if not (names and changes(frozenset(names))):
        result.headline = (
            f"Packages alone do not explain why `{first.id}` and `{second.id}` differ."
        )
        result.problem = f"They also differ in: {'; '.join(others)}." if others else None
        return
    needed = smallest_set(names, changes)
    result.change, result.exit_status = (result.steps[0], result.steps[1]), 0
    result.packages, result.blamed = {name: differences[name] for name in needed}, needed
    result.headline = (
        f"Of the {count(len(differences), 'package')} in which the two cells differ, "
        f"**{' with '.join(needed)}** is enough to change the outcome of `{first.case}`."
    )
    if len(needed) > 1 and any(step.side == "skip" for step in tried.values()):
        result.headline += " A skipped step may hide a smaller set."
    result.notes.append("A step named `with NAME` is the first cell with the second's NAME.")


def _confirm(trials: CellTrials, end: LockedCell) -> Trial:
    trial = trials.run(end.cell.id, end.cell, end.variant, end.lock)
    if trial.result.status == "unavailable":
        raise UnavailableError(f"{end.cell.id} cannot be installed: {trial.result.evidence}")
    return trial


def _other_differences(trials: CellTrials, old: LockedCell, new: LockedCell) -> list[str]:
    """List the differences other than packages. `as_of` only affects packages."""

    def settings(end: LockedCell) -> dict[str, str]:
        keys = trials.matrix.plan.keys(end.cell).items()
        typed = {name: text for (kind, name), text in keys if kind != "package" and name != "as_of"}
        return typed | {"target": end.cell.target, "python": end.lock.versions()["python"]}

    found = differing(settings(old), settings(new))
    others = [f"{name} ({a or 'unset'} -> {b or 'unset'})" for name, (a, b) in found.items()]
    if not others and old.conda() == new.conda() and old.lock.conda != new.lock.conda:
        others.append("libraries from conda-forge")
    return others


class PackageSwapper:
    """Runs the first cell with some packages of the second, ignoring their requirements."""

    def __init__(self, trials: CellTrials, old: LockedCell, new: LockedCell) -> None:
        self._trials, self._old, self._new = trials, old, new
        self._theirs: dict[str, tuple[IndexPackage, ...]] = {}

    def fetch(self, name: str) -> None:
        """Find the second cell's files of a package, for the first cell's Python."""
        old, new = self._old, self._new
        packages = tuple(p for p in new.lock.packages if plain_name(p.name) == name)
        if packages and old.python != new.python:
            from repromatrix.environments.resolve import relock

            request = self._trials.request(new.cell, new.variant)
            packages = relock(packages, old.lock, request, new.lock.build_index)
        self._theirs[name] = packages

    def trial(self, taken: Collection[str]) -> Trial:
        old, new = self._old, self._new
        label = f"with {', '.join(sorted(taken))}"

        def mixed(ours: dict[str, Package], theirs: dict[str, Package]) -> dict[str, Package]:
            kept = {name: p for name, p in ours.items() if plain_name(name) not in taken}
            return kept | {name: p for name, p in theirs.items() if plain_name(name) in taken}

        # `as_of` selects the build tools for source packages, so use the day that they came with.
        builder = new if any(plain_name(name) in taken for name in new.sources()) else old
        variant = variant_with(
            old.variant,
            as_of=builder.variant.as_of,
            packages=mixed(old.variant.packages, new.variant.packages),
            conda=mixed(old.conda(), new.conda()),
        )
        conda = old.lock.conda
        if variant.conda != old.conda():
            below = variant_with(variant, packages={}, requirements=None, override=())
            try:
                conda = self._trials.lock(old.cell, below, old.lock).conda
            except UnavailableError as error:
                return unavailable(label, error)
        packages = [p for p in old.lock.packages if plain_name(p.name) not in taken]
        packages += [p for name in taken for p in self._theirs[name]]
        sources = {source.key for source in self._trials.request(old.cell, variant).sources}
        commits = new.lock.commits | old.lock.commits
        index = new.lock.build_index or old.lock.build_index
        lock = LockedEnvironment(title=f"{old.cell.id} {label}", conda=conda).with_packages(
            sorted(packages, key=lambda package: package.name),
            {key: commit for key, commit in commits.items() if key in sources},
            (new if index and index.framework.name in taken else old).lock.build_index,
        )
        return self._trials.run(label, old.cell, variant, lock)
