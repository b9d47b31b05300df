"""Tracing every call of a torch module. Loaded as soon as a traced cell has imported torch.

It wraps the method that calls a module. Hooks would not do: old releases hide keyword arguments
from them, and a hook on a module turns torch's fused paths off, which changes the result.
"""

import atexit
import functools
import os
import sys
import threading
import traceback
from typing import Any, Callable, Dict, List, Optional, Set, Tuple

import torch

from .file import TraceFile, unobserved
from .gradients import Edges, GradientWatcher, edges_of
from .modules import ModulePaths, arguments_of, results_of, weights_of
from .sketch import OUTPUT_SUMS, WEIGHT_SUMS


class OpenCall:
    """Holds a call of a module that has not returned yet."""

    def __init__(self, module: Any, entry: Dict[str, Any]) -> None:
        self.module, self.entry = module, entry
        self.edges: Edges = {}
        self.called: Set[int] = set()  # the modules that ran inside it


class Tracer:
    """Writes an entry for each module call of one process, up to a bound."""

    def __init__(self, output: str, most_calls: int) -> None:
        self.pid, self.file = os.getpid(), TraceFile(output)
        self._gradients, self._paths = GradientWatcher(self.file), ModulePaths()
        self._most_calls, self._calls = most_calls, 0
        self._thread = threading.get_ident()
        self._open: List[OpenCall] = []
        self._hooked: Set[int] = set()
        self._generators: List[Any] = []
        # A loader's workers take batches in no fixed order.
        self.is_on = torch.utils.data.get_worker_info() is None

    def wants_call(self) -> bool:
        if not self.is_on or _in_backward():  # a checkpoint repeats calls that were traced
            return False
        if threading.get_ident() != self._thread:
            self.file.unseen("threads")
        elif torch._C._get_tracing_state() or _is_capturing():
            self.file.unseen("compiled")
        elif self._calls >= self._most_calls * (2 if self._open else 1):  # finish a forward pass
            self.stop("bound")
        else:
            return True
        return False

    def stop(self, reason: str) -> None:
        self.is_on = self._gradients.is_on = False
        self.file.unseen(reason)

    def guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        """A fault of ours ends the trace, and never the case."""
        try:
            if self.is_on:
                unobserved(step, *arguments)
        except Exception as error:
            print(f"[repromatrix stopped tracing: {error!r}]", file=sys.stderr)
            self.stop("error")

    def enter(self, module: Any, args: Tuple[Any, ...], kwargs: Dict[str, Any]) -> None:
        self._note_random_draws()
        caller = self._open[-1] if self._open else None
        inner = (
            module._modules.get("_orig_mod", module) if "_orig_mod" in module._modules else module
        )
        inputs = arguments_of(inner, args, kwargs)
        place = (caller.module, caller.entry["path"]) if caller else (None, "")
        entry = {
            "call": self._calls,
            "caller": caller and caller.entry["call"],
            "path": self._paths.of(module, *place),
            "class": type(inner).__name__,
            "inputs": self._sketches(inputs, OUTPUT_SUMS),
            "weights": self._weight_sketches(inner._buffers),
        }
        if isinstance(module, torch.jit.ScriptModule):
            self.file.unseen("compiled")
        self._calls += 1
        self._open.append(OpenCall(module, entry))
        self._open[-1].edges = edges_of(inputs)

    def leave(self, result: Any) -> None:
        self._note_random_draws()
        call = self._open.pop()
        outputs = results_of(result, is_outermost=not self._open)
        number, weights = call.entry["call"], dict(weights_of(call.module, call.called))
        if self._open:
            self._open[-1].called |= {id(call.module), *call.called}
        call.entry["outputs"] = self._sketches(outputs, OUTPUT_SUMS)
        call.entry["weights"] = {**self._weight_sketches(weights), **call.entry["weights"]}
        self.file.add(dict(call.entry, **_autocast()))
        for name, sketch in call.entry["outputs"].items():
            if outputs[name].grad_fn is not None and sketch not in self._hooked:
                self._hooked.add(sketch)
                self._gradients.watch_output(number, name, outputs[name])
        for name, weight in weights.items():
            if name in call.entry["weights"]:
                self._gradients.watch_weight(number, name, weight)
        if call.edges and not call.called:
            self._gradients.watch_inputs(number, call.edges, outputs)

    def _sketches(self, tensors: Dict[str, Any], size: int, age: object = None) -> Dict[str, int]:
        numbers = {name: self.file.tensor(tensor, size, age) for name, tensor in tensors.items()}
        return {name: number for name, number in numbers.items() if number is not None}

    def _weight_sketches(self, weights: Dict[str, Any]) -> Dict[str, int]:
        present = {name: weight for name, weight in weights.items() if weight is not None}
        return self._sketches(present, WEIGHT_SUMS, self._gradients.seen)

    def _note_random_draws(self) -> None:
        # The seed, the position and the first words of the state: every draw changes one of them.
        before, self._generators = self._generators, [torch.get_rng_state()[:40].tolist()]
        if torch.cuda.is_initialized():
            self._generators.append(torch.cuda.get_rng_state().tolist())
        if self._open and before != self._generators[: len(before)]:
            self._open[-1].entry["random"] = True


def _in_backward() -> bool:
    if hasattr(torch._C, "_current_graph_task_id"):
        return bool(torch._C._current_graph_task_id() != -1)
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(f.f_code.co_name == "backward" and "ctx" in f.f_code.co_varnames for f in frames)


def _is_capturing() -> bool:
    """A copy to the host would break the CUDA graph that is being captured."""
    asks = getattr(torch.cuda, "is_current_stream_capturing", bool)
    return bool(torch.cuda.is_initialized() and asks())


def _autocast() -> Dict[str, str]:
    """Under autocast, a module may compute in a coarser type than it takes or returns."""
    if hasattr(torch, "get_autocast_dtype"):
        types = [
            torch.get_autocast_dtype(d) for d in ("cpu", "cuda") if torch.is_autocast_enabled(d)
        ]
    elif getattr(torch, "is_autocast_cpu_enabled", bool)():
        types = [torch.get_autocast_cpu_dtype()]
    elif getattr(torch, "is_autocast_enabled", bool)():
        types = [getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()]
    else:
        types = []
    return {"autocast": str(types[-1]).replace("torch.", "")} if types else {}


_tracer: Optional[Tracer] = None
# Both are replaced once torch.compile's machinery is imported.
_is_compiling: Callable[[], bool] = bool
_set_compiler: Any = None


def _this_process() -> Tracer:
    global _tracer
    if _tracer is None or _tracer.pid != os.getpid():
        _tracer = Tracer(os.environ["REPROMATRIX_OUTPUT"], int(os.environ["REPROMATRIX_TRACE"]))
    return _tracer


def _traced(call: Callable[..., Any]) -> Callable[..., Any]:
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


def start() -> None:
    module = torch.nn.Module
    # Up to torch 2.0, `__call__` is `_call_impl` under a second name.
    name = "_call_impl" if hasattr(module, "_wrapped_call_impl") else "__call__"
    setattr(module, name, _traced(getattr(module, name)))
    with open(os.path.join(os.environ["REPROMATRIX_OUTPUT"], "torch-loaded"), "w"):
        pass


def stay_out_of_compiled_code() -> None:
    """Have torch.compile make the graphs that it would make without us."""
    global _is_compiling, _set_compiler
    dynamo = sys.modules["torch._dynamo"]
    dynamo.eval_frame.skip_code(_traced(bool).__code__)
    _is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or (
        dynamo.is_compiling
    )
    _set_compiler = torch._C._dynamo.eval_frame.set_eval_frame

    @atexit.register
    def say_if_used() -> None:
        if dynamo.utils.counters["stats"]["unique_graphs"]:
            _this_process().file.unseen("compiled")
