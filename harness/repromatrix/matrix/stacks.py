"""Expanding a stack into variants, one for each combination of its values."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from packaging.requirements import Requirement

from repromatrix.disk.files import digest
from repromatrix.errors import UnavailableError, suggest
from repromatrix.matrix import values
from repromatrix.matrix.document import MatrixError, Place
from repromatrix.matrix.schema import Every, StackSpec, VariantSpec
from repromatrix.matrix.selectors import Key, SelectorKeys, matches, variant_facts
from repromatrix.model import STACK_SETTINGS, Package, Selector, Variant
from repromatrix.util.versions import parse_version, to_specifier

# Lists a project's releases, oldest first, given its name and "packages" or "conda".
ListReleases = Callable[[str, str], list[str]]
# An axis is named like ("python", "") or ("packages", "numpy"). A point has one value of each.
Axes = dict[tuple[str, str], list[Any]]
Point = dict[tuple[str, str], Any]

_NAME_LISTS = ("groups", "override", "without")  # lists that are one value, and no axis
_OTHER_SECTION = {"packages": "conda", "conda": "packages"}


def parts_of(name: str, stack: StackSpec) -> Iterator[tuple[Place, VariantSpec]]:
    """Yield the stack itself, and then each entry of its `include`."""
    yield ("stacks", name), stack
    for index, include in enumerate(stack.include):
        yield ("stacks", name, "include", index), include


def keys_of(stack: StackSpec) -> Iterator[Key]:
    for spec in (stack, *stack.include):
        for name in STACK_SETTINGS:
            if getattr(spec, name):
                yield "builtin", name
        for key in spec.packages | spec.conda:
            yield "package", values.package_name(key)
        for name in spec.env:
            yield "variable", name


@dataclass
class ReleaseAxes:
    """Turns `{every, in}` into versions: those in the lock, or else those on the index."""

    list_releases: ListReleases
    known: Mapping[str, tuple[str, ...]]
    used: dict[str, tuple[str, ...]] = field(default_factory=dict)

    def versions(self, section: str, name: str, axis: Every, place: Place) -> tuple[str, ...]:
        key = f"{section} {name} every {axis.every} in {axis.within}"
        versions = self.used.get(key) or self.known.get(key)
        if versions is None:
            try:
                versions = _pick_releases(self.list_releases(name, section), axis)
            except UnavailableError as error:
                raise MatrixError(f"{error} Check the name.", *place) from None
        if not versions:
            raise MatrixError(f"no release is in '{axis.within}'. Widen it.", *place)
        self.used[key] = versions
        return versions


def _pick_releases(releases: list[str], axis: Every) -> tuple[str, ...]:
    newest = {}
    for release in to_specifier(axis.within).filter(releases):
        version = parse_version(release)
        if version and not version.is_prerelease:
            series = version.release[:2] if axis.every == "minor" else version.release
            newest[series] = version.base_version
    # A bare version is a prefix: `1.6.0` takes its newest post-release, but `2.0` would take 2.0.1.
    picked = []
    for text in newest.values():
        is_prefix = any(other.startswith(f"{text}.") for other in newest.values())
        picked.append(f"=={text}" if is_prefix else text)
    return tuple(picked)


class Stack:
    """A stack's axes, and those of its `include` entries."""

    def __init__(self, name: str, spec: StackSpec, releases: ReleaseAxes) -> None:
        self.name, self.spec = name, spec
        self.place = ("stacks", name)
        self.parts = {place: _axes(place, part, releases) for place, part in parts_of(name, spec)}

    def size(self) -> int:
        """Count the variants before `exclude`, without creating them."""
        return sum(math.prod(map(len, axes.values())) for axes in self.parts.values())

    def variants(self, keys: SelectorKeys) -> dict[str, Variant]:
        """Return the variants by their key, from which the ids of cells are made."""
        (_, own_axes), *includes = self.parts.items()
        exclusions = self._exclusions(keys)
        points = list(_points(own_axes))
        kept, variants = [], []
        for point in points:
            variant = self._variant(point, self.place)
            if not any(matches(selector, variant_facts(variant)) for selector in exclusions):
                kept.append(point)
                variants.append(variant)
        first = (kept or points)[0]
        for place, axes in includes:
            for changes in _points(axes):
                point = first | changes
                # A package may move between `packages` and `conda`.
                for section, name in changes:
                    point.pop((_OTHER_SECTION.get(section, ""), name), None)
                variants.append(self._variant(point, place))
        if not variants:
            raise MatrixError("drops every variant. Narrow it.", *self.place, "exclude")
        self._check_overrides(variants)
        return {digest(v.model_dump(exclude_defaults=True), 12): v for v in variants}

    def _exclusions(self, keys: SelectorKeys) -> list[Selector]:
        exclusions = []
        for index, typed in enumerate(self.spec.exclude):
            place = (*self.place, "exclude", index)
            selector = keys.selector(typed, place)
            for term in selector:
                if term.kind == "param" or term.name in ("case", "target", "gpu", "driver"):
                    problem = "is not a key of a stack. Move it to a case's 'exclude'."
                    raise MatrixError(problem, *place, term.name)
            exclusions.append(selector)
        return exclusions

    def _variant(self, point: Point, place: Place) -> Variant:
        fields: dict[str, Any] = {}
        for (key, name), value in point.items():
            if name:
                fields.setdefault(key, {})[name] = value
            else:
                fields[key] = value
        variant = Variant(stack=self.name, **fields)
        for name in variant.without:
            if name in variant.packages:
                raise MatrixError(f"'{name}' is also in 'packages'. Keep one.", *place, "without")
        return variant

    def _check_overrides(self, variants: list[Variant]) -> None:
        pinned: set[str] = set()
        overridden: set[str] = set()
        for variant in variants:
            pinned.update(variant.packages)
            overridden.update(variant.override)
        if unpinned := overridden - pinned:
            name = min(unpinned)
            problem = f"'{name}' has no pin in 'packages'. {suggest(name, sorted(pinned))}"
            raise MatrixError(problem, *self.place, "override")


def _axes(place: Place, spec: VariantSpec, releases: ReleaseAxes) -> Axes:
    axes: Axes = {}
    for key in STACK_SETTINGS:
        if getattr(spec, key):
            axes[key, ""] = getattr(spec, key)
    for key in _NAME_LISTS:
        if key in spec.model_fields_set:
            axes[key, ""] = [sorted(set(getattr(spec, key)))]
    for section in ("packages", "conda"):
        for key, wanted in getattr(spec, section).items():
            at = (*place, section, key)
            name = values.package_name(key)
            if ("packages", name) in axes or ("conda", name) in axes:
                raise MatrixError(f"'{name}' is listed twice. Keep one.", *at)
            axes[section, name] = list(_packages(at, section, Requirement(key), wanted, releases))
    for name, texts in spec.env.items():
        axes["env", name] = texts
    return axes


def _packages(
    place: Place, section: str, key: Requirement, wanted: list[str | Every], releases: ReleaseAxes
) -> Iterator[Package]:
    # conda tells `_` from `-`.
    name = key.name.lower() if section == "conda" else values.package_name(key.name)
    for index, value in enumerate(wanted):
        if isinstance(value, Every):
            texts = releases.versions(section, name, value, (*place, index))
        elif section == "conda" and (values.is_path(value) or values.is_git(value)):
            raise MatrixError("a path or URL belongs under 'packages'.", *place, index)
        else:
            texts = (value,)
        for text in texts:
            yield Package(name=name, wanted=text, extras=tuple(sorted(key.extras)))


def _points(axes: Axes) -> Iterator[Point]:
    for combination in itertools.product(*axes.values()):
        yield dict(zip(axes, combination, strict=True))
