"""Which package provides a module, by the table in `data/packages.yaml`."""

from functools import cache

from packaging.utils import canonicalize_name

from repromatrix.disk.files import load_data


def package_of(module: str) -> str | None:
    """Return None for a module that the table lacks: on an index, its name may be anybody's."""
    return next(iter(providers_of(module)), None)


def providers_of(module: str) -> list[str]:
    """List the packages that provide a module such as `google.protobuf.x`, the usual one first."""
    while module and module not in _providers():
        module = module.rpartition(".")[0]
    return _providers().get(module, [])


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
    providers: dict[str, list[str]] = {}
    for module in table["same_name"].split():
        providers[module] = [canonicalize_name(module)]
    for module, packages in table["other_name"].items():
        providers[module] = packages.split()
    return providers
