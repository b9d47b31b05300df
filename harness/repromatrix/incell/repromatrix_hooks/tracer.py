"""Tracing every call of a torch module, and its gradients. docs/trace.md has the method.

It wraps the method that calls a module. Hooks would not do: old releases hide keyword arguments
from them, and a hook on a module turns torch's fused paths off, which changes the result.
"""

import atexit
import functools
import os
import sys
import threading
import traceback
import weakref
from typing import Any, Callable, Dict, List, NamedTuple, Optional, Set, Tuple

import torch

from . import append
from .trace_file import GRADIENT_SUMS, OUTPUT_SUMS, WEIGHT_SUMS, TraceFile
from .trace_modules import ModulePaths, Tensors, arguments_of, results_of, weights_of

_MOST_NODES = 200  # a module that keeps state would otherwise lead back through the whole graph
# Subclasses and modes must not see, count or record our operations.
_GUARDS = ("DisableTorchFunction", "_DisableTorchDispatch")

_tracer: Optional["Tracer"] = None
# Both are replaced once torch.compile's machinery is imported.
_is_compiling: Callable[[], bool] = bool
_set_compiler: Any = None


def start() -> None:
    module = torch.nn.Module
    # Up to torch 2.0, `__call__` is `_call_impl` under a second name.
    name = "_call_impl" if hasattr(module, "_wrapped_call_impl") else "__call__"
    setattr(module, name, _traced(getattr(module, name)))
    append("torch-loaded", "")


def stay_out_of_compiled_code() -> None:
    """Have torch.compile make the graphs that it would make without us."""
    global _is_compiling, _set_compiler
    dynamo = sys.modules["torch._dynamo"]
    dynamo.eval_frame.skip_code(_traced(bool).__code__)
    compiler = getattr(torch, "compiler", None)
    _is_compiling = getattr(compiler, "is_compiling", None) or dynamo.is_compiling
    _set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    @atexit.register
    def say_if_used() -> None:
        if dynamo.utils.counters["stats"]["unique_graphs"]:
            _this_process().file.unseen("compiled")


def _traced(call: Any) -> Any:
    """This is one function, and not `wrap`, since torch.compile must skip all that it runs."""

    @functools.wraps(call)
    def traced_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_compiling():
            return call(self, *args, **kwargs)
        if _set_compiler:
            # Inside compiled code, any function of ours would be compiled too.
            compiler = _set_compiler(None)
            _set_compiler(compiler)
            if compiler is not None:
                return call(self, *args, **kwargs)
        tracer, result = _this_process(), None
        if not tracer.wants_call():
            return call(self, *args, **kwargs)
        tracer.guarded(tracer.enter, self, args, kwargs)
        try:
            result = call(self, *args, **kwargs)
            return result
        finally:
            tracer.guarded(tracer.leave, result)

    return traced_call


def _this_process() -> "Tracer":
    global _tracer
    if _tracer is None or _tracer.pid != os.getpid():
        _tracer = Tracer()
    return _tracer


class OpenCall(NamedTuple):
    """A call of a module that has not returned yet."""

    module: Any
    entry: Dict[str, Any]
    edges: Dict[Any, str]  # where each input joins the autograd graph, with its name
    called: Set[int]  # the ids of the modules that ran inside it


_NO_CALLER = OpenCall(None, {"call": None, "path": ""}, {}, set())


class Tracer:
    """Writes an entry for each module call of one process, up to a bound."""

    def __init__(self) -> None:
        self.pid, self._thread = os.getpid(), threading.get_ident()
        self.file, self._paths = TraceFile(os.environ["REPROMATRIX_OUTPUT"]), ModulePaths()
        self._most_calls = int(os.environ["REPROMATRIX_TRACE"])
        self._calls = self._gradients = 0  # how many have been traced
        self._open: List[OpenCall] = []
        self._hooked_outputs: Set[int] = set()  # the numbers of their sketches
        self._hooked_weights: Dict[int, Tuple[Any, List[Any]]] = {}
        self._generators: List[Any] = []
        # A loader's workers take batches in no fixed order.
        self._is_on = torch.utils.data.get_worker_info() is None

    def wants_call(self) -> bool:
        if not self._is_on or _in_backward():  # a checkpoint repeats calls that were traced
            return False
        if threading.get_ident() != self._thread:
            self.file.unseen("threads")
        elif torch._C._get_tracing_state() or _is_capturing():
            self.file.unseen("compiled")
        elif self._calls >= self._most_calls * (2 if self._open else 1):  # finish a forward pass
            self._stop("bound")
        else:
            return True
        return False

    def guarded(self, step: Any, *arguments: Any) -> None:
        """Take a step that torch does not see. A fault of ours ends the trace, never the case."""
        if not self._is_on:
            return
        # An old guard is no context manager, and acts for as long as it exists.
        guards = [getattr(torch._C, name)() for name in _GUARDS if hasattr(torch._C, name)]
        entered = [guard for guard in guards if hasattr(guard, "__enter__")]
        for guard in entered:
            guard.__enter__()
        try:
            step(*arguments)
        except Exception as error:
            print(f"[repromatrix stopped tracing: {error!r}]", file=sys.stderr)
            self._stop("error")
        finally:
            for guard in reversed(entered):
                guard.__exit__(None, None, None)
            del guards[:]

    def enter(self, module: Any, args: Any, kwargs: Any) -> None:
        self._note_random_draws()
        inner = module
        if "_orig_mod" in module._modules:  # torch.compile's wrapper
            inner = module._orig_mod
        inputs = arguments_of(inner, args, kwargs)
        caller = self._open[-1] if self._open else _NO_CALLER
        entry = {
            "call": self._calls,
            "caller": caller.entry["call"],
            "path": self._paths.of(module, caller.module, caller.entry["path"]),
            "class": type(inner).__name__,
            "inputs": self._sketches(inputs, OUTPUT_SUMS),
            "weights": self._sketches(inner._buffers, WEIGHT_SUMS, self._gradients),
        }
        if isinstance(module, torch.jit.ScriptModule):
            self.file.unseen("compiled")
        edges = {}  # noted before the module changes an input in place
        for name, tensor in inputs.items():
            if tensor.grad_fn is not None:
                edges[tensor.grad_fn, tensor.output_nr] = name
        self._calls += 1
        self._open.append(OpenCall(module, entry, edges, set()))

    def leave(self, result: Any) -> None:
        self._note_random_draws()
        module, entry, edges, called = self._open.pop()
        outputs = results_of(result, is_outermost=not self._open)
        weights = dict(weights_of(module, called))
        if self._open:
            self._open[-1].called.update(called, [id(module)])
        entry["outputs"] = self._sketches(outputs, OUTPUT_SUMS)
        entry["weights"] = {
            **self._sketches(weights, WEIGHT_SUMS, self._gradients),
            **entry["weights"],
        }
        autocast = _autocast_dtype()
        if autocast:
            entry["autocast"] = str(autocast).replace("torch.", "")
        self.file.add(entry)

        # No hook adds a node to the autograd graph, or replaces a gradient.
        for name, sketch in entry["outputs"].items():
            if outputs[name].grad_fn is not None and sketch not in self._hooked_outputs:
                self._hooked_outputs.add(sketch)
                self._watch_output([entry["call"], "output", name], outputs[name])
        for name, weight in weights.items():
            if name in entry["weights"]:
                self._watch_weight([entry["call"], "weight", name], weight)
        if edges and not called:
            self._watch_inputs(entry["call"], edges, outputs)

    def _stop(self, reason: str) -> None:
        self._is_on = False
        self.file.unseen(reason)

    def _sketches(self, tensors: Tensors, size: int, age: object = None) -> Dict[str, int]:
        numbers = {}
        for name, tensor in tensors.items():
            number = None if tensor is None else self.file.tensor(tensor, size, age)
            if number is not None:
                numbers[name] = number
        return numbers

    def _note_random_draws(self) -> None:
        # The seed, the position and the first words of the state: every draw changes one of them.
        before, self._generators = self._generators, [torch.get_rng_state()[:40].tolist()]
        if torch.cuda.is_initialized():
            self._generators.append(torch.cuda.get_rng_state().tolist())
        if self._open and before != self._generators[: len(before)]:
            self._open[-1].entry["random"] = True

    def _watch_output(self, place: List[Any], tensor: Any) -> None:
        had_hooks = tensor._backward_hooks is not None
        tensor.register_hook(self._gradient_hook(place, GRADIENT_SUMS))
        # Before torch 2, a hook added after a change in place would join ours, on the old node.
        if not had_hooks:
            tensor._backward_hooks = None

    def _watch_weight(self, place: List[Any], weight: Any) -> None:
        """A weight has one hook, and its gradient goes to the latest call that used it."""
        known = self._hooked_weights.get(id(weight))
        if known and known[0]() is weight:
            known[1][:] = place
        elif weight.requires_grad and weight.is_leaf:
            self._hooked_weights[id(weight)] = weakref.ref(weight), place
            weight.register_hook(self._gradient_hook(place, WEIGHT_SUMS))

    def _watch_inputs(self, call: int, edges: Dict[Any, str], outputs: Tensors) -> None:
        """Hook this call's own share of each input's gradient, which other users add to."""
        visited = {node for node, _ in edges} | {None}
        waiting = [tensor.grad_fn for tensor in outputs.values()]
        users = []
        while waiting:
            node = waiting.pop()
            if node in visited:
                continue
            visited.add(node)
            if len(visited) > _MOST_NODES:
                return  # a part of the gradient would look like a wrong one
            for position, edge in enumerate(node.next_functions):
                if edge in edges:
                    users.append((node, position, edges[edge]))
                waiting.append(edge[0])
        for node, position, name in users:
            hook = self._gradient_hook([call, "input", name], GRADIENT_SUMS)
            node.register_hook(lambda passed, _, at=position, hook=hook: hook(passed[at]))

    def _gradient_hook(self, place: List[Any], size: int) -> Any:
        """`place` has the call, the kind of gradient, and the tensor's name."""

        def write(gradient: Any) -> None:
            self._gradients += 1
            number = self.file.tensor(gradient, size, self._gradients)
            if number is not None:
                self.file.add({"gradient": number, "of": place})

        def hook(gradient: Any) -> None:
            if gradient is not None:
                self.guarded(write, gradient)

        hook.__dict__["__torch_unserializable__"] = True  # or saving the tensor would warn
        return hook


def _in_backward() -> bool:
    if hasattr(torch._C, "_current_graph_task_id"):
        return bool(torch._C._current_graph_task_id() != -1)
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "backward" and "ctx" in frame.f_code.co_varnames:
            return True
    return False


def _is_capturing() -> Any:
    """A copy to the host would break the CUDA graph that is being captured."""
    cuda = torch.cuda
    return cuda.is_initialized() and getattr(cuda, "is_current_stream_capturing", bool)()


def _autocast_dtype() -> Any:
    """Under autocast, a module may compute in a coarser type than it takes or returns."""
    if hasattr(torch, "get_autocast_dtype"):
        for device in ("cuda", "cpu"):
            if torch.is_autocast_enabled(device):
                return torch.get_autocast_dtype(device)
    elif getattr(torch, "is_autocast_cpu_enabled", bool)():
        return torch.get_autocast_cpu_dtype()
    elif getattr(torch, "is_autocast_enabled", bool)():
        return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()
    return None
