"""Expanding a stack into variants, one for each combination of its values."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement

from repromatrix.disk.files import digest
from repromatrix.errors import UnavailableError, suggest
from repromatrix.matrix import values
from repromatrix.matrix.context import MatrixContext
from repromatrix.matrix.document import Place
from repromatrix.matrix.schema import Every, StackSpec, VariantSpec
from repromatrix.matrix.selectors import Key, matches, variant_facts
from repromatrix.model import STACK_SETTINGS, Package, Selector, Variant
from repromatrix.util.versions import parse_version, to_specifier

# Lists a project's releases, oldest first, given its name and "packages" or "conda".
ListReleases = Callable[[str, str], list[str]]
# Each axis's values. Its key is like ("python", "") or ("packages", "numpy").
Axes = dict[tuple[str, str], list[Any]]
Point = dict[tuple[str, str], Any]


def keys_of(stack: StackSpec) -> Iterator[Key]:
    for spec in (stack, *stack.include):
        yield from (("builtin", name) for name in STACK_SETTINGS if getattr(spec, name))
        yield from (("package", values.package_name(key)) for key in spec.packages | spec.conda)
        yield from (("variable", name) for name in spec.env)


@dataclass
class StackExpander:
    """Multiplies a stack's axes out into variants."""

    context: MatrixContext
    list_releases: ListReleases
    known_releases: dict[str, tuple[str, ...]]
    releases: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def size(self, name: str, stack: StackSpec) -> int:
        """Count the variants before `exclude`, without creating them."""
        return sum(math.prod(map(len, axes.values())) for _, axes in self._parts(name, stack))

    def variants(self, name: str, stack: StackSpec) -> dict[str, Variant]:
        place: Place = ("stacks", name)
        (_, axes), *includes = self._parts(name, stack)
        excluded = [
            self._exclusion((*place, "exclude", index), selector)
            for index, selector in enumerate(stack.exclude)
        ]
        points = [(point, self._variant(name, place, stack, point)) for point in _points(axes)]
        kept = [
            (point, variant)
            for point, variant in points
            if not any(matches(selector, variant_facts(variant)) for selector in excluded)
        ]
        variants = [variant for _, variant in kept]
        first = (kept or points)[0][0]
        for index, (include, changes) in enumerate(includes):
            lists = include.model_dump(
                include={"groups", "override", "without"}, exclude_unset=True
            )
            spec = stack.model_copy(update=lists)
            for point in _points(changes):
                merged = _merge(first, point)
                variants.append(self._variant(name, (*place, "include", index), spec, merged))
        if not variants:
            raise self.context.error((*place, "exclude"), "drops every variant. Narrow it.")
        self._check_overrides(place, variants)
        return {digest(v.model_dump(exclude_defaults=True), 12): v for v in variants}

    def _parts(self, name: str, stack: StackSpec) -> Iterator[tuple[VariantSpec, Axes]]:
        yield stack, self._axes(("stacks", name), stack)
        for index, include in enumerate(stack.include):
            yield include, self._axes(("stacks", name, "include", index), include)

    def _axes(self, place: Place, spec: VariantSpec) -> Axes:
        axes: Axes = {}
        for key in STACK_SETTINGS:
            if getattr(spec, key):
                axes[key, ""] = getattr(spec, key)
        for index, path in enumerate(spec.requirements):
            self.context.require_path((*place, "requirements", index), path)
        for section in ("packages", "conda"):
            for key, wanted in getattr(spec, section).items():
                at = (*place, section, key)
                name = values.package_name(key)
                if ("packages", name) in axes or ("conda", name) in axes:
                    raise self.context.error(at, f"'{name}' is listed twice. Keep one.")
                axes[section, name] = list(self._packages(at, section, Requirement(key), wanted))
        for name, texts in spec.env.items():
            axes["env", name] = texts
        return axes

    def _packages(
        self, place: Place, section: str, key: Requirement, wanted: list[str | Every]
    ) -> Iterator[Package]:
        name = key.name.lower() if section == "conda" else values.package_name(key.name)
        for index, value in enumerate(wanted):
            at = (*place, index)
            texts = self._every(at, section, name, value) if isinstance(value, Every) else [value]
            for text in texts:
                if section == "conda" and (values.is_path(text) or values.is_git(text)):
                    raise self.context.error(at, "a path or URL belongs under 'packages'.")
                if values.is_path(text):
                    self.context.require_path(at, text)
                yield Package(name=name, wanted=text, extras=tuple(sorted(key.extras)))

    def _every(self, place: Place, section: str, name: str, axis: Every) -> tuple[str, ...]:
        key = f"{section} {name} every {axis.every} in {axis.within}"
        if key not in self.known_releases:
            try:
                releases = to_specifier(axis.within).filter(self.list_releases(name, section))
            except UnavailableError as error:
                raise self.context.error(place, f"{error} Check the name.") from None
            # A bare version is a prefix, so `1.6.0` stands for its newest post-release.
            newest: dict[tuple[int, ...], str] = {}
            for release in releases:
                if (version := parse_version(release)) and not version.is_prerelease:
                    series = version.release[:2] if axis.every == "minor" else version.release
                    newest[series] = version.base_version
            texts = list(newest.values())
            self.known_releases[key] = tuple(
                f"=={text}" if any(other.startswith(f"{text}.") for other in texts) else text
                for text in texts
            )
        if not self.known_releases[key]:
            raise self.context.error(place, f"no release is in '{axis.within}'. Widen it.")
        self.releases[key] = self.known_releases[key]
        return self.releases[key]

    def _exclusion(self, place: Place, selector: dict[str, list[str]]) -> Selector:
        terms = self.context.selector(place, selector)
        for term in terms:
            if term.kind == "param" or term.name in ("case", "target", "gpu", "driver"):
                raise self.context.error(
                    (*place, term.name), "is not a key of a stack. Move it to a case's 'exclude'."
                )
        return terms

    def _variant(self, name: str, place: Place, spec: VariantSpec, point: Point) -> Variant:
        fields: dict[str, Any] = {"packages": {}, "conda": {}, "env": {}}
        for (key, inner), value in point.items():
            if inner:
                fields[key][inner] = value
            else:
                fields[key] = value
        for package in set(spec.without) & set(fields["packages"]):
            raise self.context.error(
                (*place, "without"), f"'{package}' is also in 'packages'. Keep one."
            )
        return Variant(
            stack=name,
            groups=tuple(sorted(set(spec.groups))),
            override=tuple(sorted(set(spec.override))),
            without=tuple(sorted(set(spec.without))),
            **fields,
        )

    def _check_overrides(self, place: Place, variants: list[Variant]) -> None:
        pinned = {name for variant in variants for name in variant.packages}
        for name in {name for variant in variants for name in variant.override} - pinned:
            raise self.context.error(
                (*place, "override"),
                f"'{name}' has no pin in 'packages'. {suggest(name, sorted(pinned))}",
            )


def _points(axes: Axes) -> Iterator[Point]:
    return (dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values()))


def _merge(first: Point, changes: Point) -> Point:
    """Apply `changes` to `first`. A package may move between `packages` and `conda`."""
    other = {"packages": "conda", "conda": "packages"}
    kept = {key: v for key, v in first.items() if (other.get(key[0]), key[1]) not in changes}
    return kept | changes
