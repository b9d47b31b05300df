"""Acting when the case itself imports a module, so that we import nothing that it does not."""

import sys

TYPE_CHECKING = False  # importing typing would slow every cell
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


class ImportWatcher:
    """Is an import finder that leaves loading to the others, and acts once they have done it."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in self.waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec:
                self._watch(name, spec)
                return spec
        return None

    def _watch(self, name: str, spec: "Any") -> None:
        # The loader of built-in modules is a class, which all of them share.
        if isinstance(spec.loader, type) or not spec.origin:
            return
        if not hasattr(spec.loader, "exec_module"):
            return
        load = spec.loader.exec_module

        def load_and_act(module: "Any") -> None:
            load(module)
            if module.__name__ == name:
                for act in self.waiting.pop(name, ()):
                    act(module)

        spec.loader.exec_module = load_and_act


_WATCHER = ImportWatcher()


def after_import(name: str, act: "Callable[[Any], None]") -> None:
    """Call `act` with the module once it has been imported, or at once if it already is."""
    if name in sys.modules:
        act(sys.modules[name])
        return
    if _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)
    _WATCHER.waiting.setdefault(name, []).append(act)
