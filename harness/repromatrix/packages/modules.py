"""Which package provides a module, by the table in `data/packages.yaml`."""

from functools import cache

from packaging.utils import canonicalize_name

from repromatrix.disk.files import load_data


def package_of(module: str) -> str | None:
    """Return None for a module that the table lacks: on an index, its name may be anybody's."""
    return next(iter(providers_of(module)), None)


def providers_of(module: str) -> list[str]:
    """List the packages that provide a module such as `google.protobuf.x`, the usual one first."""
    parts = module.split(".")
    prefixes = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((_providers()[name] for name in prefixes if name in _providers()), [])


def is_known(package: str) -> bool:
    return any(package in providers for providers in _providers().values())


def also_needed_by(package: str) -> list[str]:
    """List what a package cannot be imported without, and does not declare."""
    return list(load_data("packages.yaml")["undeclared"].get(package, ()))


def is_from_python_2(name: str) -> bool:
    return name in load_data("packages.yaml")["python_2"].split()


def was_in_python_3(module: str) -> bool:
    return module in load_data("packages.yaml")["removed_from_python_3"].split()


@cache
def _providers() -> dict[str, list[str]]:
    table = load_data("packages.yaml")
    alike = {module: [str(canonicalize_name(module))] for module in table["same_name"].split()}
    return alike | {module: names.split() for module, names in table["other_name"].items()}
