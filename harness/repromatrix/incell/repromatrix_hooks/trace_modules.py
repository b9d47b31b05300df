"""Finding a module's path, its weights, and the tensors in its arguments and results."""

import contextlib
import functools
import inspect
import itertools
import sys
import traceback
import weakref
from typing import Any, Container, Dict, Iterator, List, Optional, Tuple

import torch

_MOST_ITEMS, _DEEPEST = 64, 3

Tensors = Dict[str, Any]  # by name


class ModulePaths:
    """Names modules as `named_modules()` does, but a shared one by the way that it was reached."""

    def __init__(self) -> None:
        self._paths: Dict[int, Tuple[Any, str]] = {}

    def of(self, module: Any, caller: Any, callers_path: str) -> str:
        if caller is not None:
            for name, child in caller._modules.items():
                if child is module:
                    return _join(callers_path, name)
        if self._known(module) is None:
            owner = _owner(module) if caller is None else caller
            for name, inner in owner.named_modules():
                if self._known(inner) is None or caller is None:
                    self._paths[id(inner)] = weakref.ref(inner), _join(callers_path, name)
        path = self._known(module)
        # One that is made on the spot, as a loss often is, is in no `named_modules()`.
        return _join(callers_path, f"<{type(module).__name__}>") if path is None else path

    def _known(self, module: Any) -> Optional[str]:
        known = self._paths.get(id(module))
        return known[1] if known and known[0]() is module else None


def _owner(module: Any) -> Any:
    """Find the model that this is a part of, as in `model.encoder(x)` or `model.forward(x)`."""
    frame = user = sys._getframe()
    while user.f_back and user.f_globals.get("__package__") in (__package__, "torch.nn.modules"):
        user = user.f_back
    nearby = [*user.f_locals.values(), *user.f_globals.values()]
    for outer, _ in traceback.walk_stack(frame):
        if outer.f_code.co_varnames[:1] == ("self",):
            nearby.append(outer.f_locals.get("self"))
    for found in nearby:
        is_module = issubclass(type(found), torch.nn.Module) and "_modules" in vars(found)
        if is_module and any(inner is module for inner in found.modules()):
            module = found
    return module


def _join(path: str, name: str) -> str:
    # torch.compile's wrapper is left out, so that compiled and eager cells have the same paths.
    return ".".join(part for part in f"{path}.{name}".split(".") if part not in ("", "_orig_mod"))


def weights_of(module: Any, called: Container[int], path: str = "") -> Iterator[Tuple[str, Any]]:
    """Yield its own parameters, and the weights of the parts that it did not call."""
    tensors = list(module._parameters.items())
    # Training writes to buffers, so afterwards they show the call's effect, and not its cause.
    if path and not module.training:
        tensors += module._buffers.items()
    for name, tensor in tensors:
        if tensor is not None:
            yield _join(path, name), tensor
    for name, child in module._modules.items():
        if child is not None and id(child) not in called:
            yield from weights_of(child, called, _join(path, name))


def arguments_of(module: Any, args: Any, kwargs: Any) -> Tensors:
    """Name tensors by `forward`'s parameters, since releases move from positions to keywords."""
    names = _parameters(module.__class__)
    positions = map(str, itertools.count(len(names)))  # name what `*args` takes
    given = dict(zip(itertools.chain(names, positions), args), **kwargs)
    in_order = {name: given[name] for name in names if name in given}
    return _tensors_in({**in_order, **given})


@functools.lru_cache(maxsize=1024)
def _parameters(kind: Any) -> Tuple[str, ...]:
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    return code.co_varnames[1 : code.co_argcount] if code else ()


def results_of(result: Any, is_outermost: bool) -> Tensors:
    """A module that has no tensor to return may return an array, a number, or a plain object."""
    found = _tensors_in(result)
    if callable(result):
        return found
    if not found and (isinstance(result, (int, float)) or type(result).__module__ == "numpy"):
        with contextlib.suppress(TypeError, RuntimeError):  # text, or a NumPy that torch cannot use
            return {"0": torch.tensor(result, device="cpu")}
    found = found or _tensors_in(getattr(result, "__dict__", None))
    if is_outermost:  # inside a model, releases pass flags and sizes around as they like
        ids: List[int] = []
        scores: List[float] = []
        _gather(result, ids, scores)
        if scores and not found:
            found["(numbers)"] = torch.tensor(scores, dtype=torch.float32, device="cpu")
        if ids:
            found["(labels)"] = torch.tensor(ids, dtype=torch.int64, device="cpu")
    return found


def _gather(value: Any, ids: List[int], scores: List[float], depth: int = 0) -> None:
    """Collect the plain values in a result, such as a decoder's ids. Text is taken byte by byte."""
    if isinstance(value, str):
        ids.extend([*value.encode(errors="replace"), -1])
    elif isinstance(value, int):
        ids.append(value % 2**63)
    elif isinstance(value, float):
        scores.append(value)
    elif isinstance(value, (tuple, list, dict)) and depth <= _DEEPEST:
        items = value.values() if isinstance(value, dict) else value
        for item in items:
            _gather(item, ids, scores, depth + 1)


def _tensors_in(value: Any, name: str = "", depth: int = 0) -> Tensors:
    if isinstance(value, torch.Tensor):
        return {name or "0": value}
    found = {}
    if depth < _DEEPEST:
        for key, item in itertools.islice(_items(value), _MOST_ITEMS):
            found.update(_tensors_in(item, f"{name}.{key}" if name else str(key), depth + 1))
    return found


def _items(value: Any) -> Any:
    kind = type(value)
    if isinstance(value, dict) or kind.__name__ in ("BatchEncoding", "BatchFeature", "UserDict"):
        return value.items()
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(getattr(kind, "__dataclass_fields__", None), dict):
        return [(field, getattr(value, field, None)) for field in value.__dataclass_fields__]
    if isinstance(value, torch.distributions.Distribution):
        return [(key, item) for key, item in vars(value).items() if key in value.arg_constraints]
    return ()
