"""`probe.count_gpu_bytes`. It runs inside cells, in their own torch, on Python 3.6 and newer.

What fills a GPU in training is the tensors that autograd saves for the backward pass, and which
those are changes between torch releases. So they are counted as the real forward pass saves them.
"""

import contextlib
import copy
import functools
from typing import Any, Callable, Dict, List, NamedTuple, Tuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

# A larger batch is extrapolated from this and the one below it. That must not be 1: batch norm
# rejects it, and reshapes that copy at larger batches do not copy there.
SMALL_BATCH = 3


class GpuBytes(NamedTuple):
    """The bytes that a training step needs, in all and by kind."""

    needed: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    after: List[Tuple[str, int]]  # the activations held as each module returns, in order


def count(
    model: Any, loss_at: Callable[[int], Any], batch: int, optimizer: Any, accumulates: bool
) -> GpuBytes:
    if not hasattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks"):
        raise RuntimeError(f"count_gpu_bytes needs torch 1.10 or newer, not {torch.__version__}")
    if batch <= SMALL_BATCH:
        activations, after = _forward(model, loss_at, batch)
    else:
        low, low_after = _forward(model, loss_at, SMALL_BATCH - 1)
        high, high_after = _forward(model, loss_at, SMALL_BATCH)
        further = batch - SMALL_BATCH
        activations = high + (high - low) * further
        after = [(name, b + (b - a) * further) for (_, a), (name, b) in zip(low_after, high_after)]
    weights = _total(_weights_of(model))
    gradients = sum(p.numel() * p.element_size() for p in model.parameters() if p.requires_grad)
    state = _optimizer_state(optimizer) if optimizer else 0
    # From torch 2, zero_grad() frees the gradients, so they do not peak with the activations.
    together = accumulates or torch.__version__.startswith("1.")
    changing = activations + gradients if together else max(activations, gradients)
    return GpuBytes(weights + state + changing, weights, gradients, state, activations, after)


def _weights_of(model: Any) -> List[Any]:
    return [*model.parameters(), *model.buffers()]


def _storages(tensors: List[Any]) -> Dict[int, Tuple[Any, int]]:
    """Map the address of each storage to a weak reference, which keeps it unique, and its bytes."""
    found = {}
    for tensor in tensors:
        if torch.is_tensor(tensor) and tensor.layout == torch.strided:
            storage = getattr(tensor, "untyped_storage", tensor.storage)()
            reference = StorageWeakRef(storage)
            found[reference.cdata] = reference, storage.size() * storage.element_size()
    return found


def _total(tensors: List[Any]) -> int:
    return sum(size for _, size in _storages(tensors).values())


class _ByteCounter:
    """Counts the bytes that the graph would hold, without weights, and each storage once."""

    def __init__(self, model: Any) -> None:
        self.weights = _storages(_weights_of(model))
        self.holders: Dict[int, int] = {}  # by storage: how many saved tensors use it
        self.held = self.peak = 0

    def change(self, storages: Dict[int, Tuple[Any, int]], step: int) -> None:
        """`step` is 1 when a tensor is saved, and -1 when it is freed."""
        for address, (_, size) in storages.items():
            before = self.holders.get(address, 0)
            self.holders[address] = before + step
            is_first_or_last = 0 in (before, before + step)
            if is_first_or_last and address not in self.weights:
                self.held += size * step
        self.peak = max(self.peak, self.held)


class _Saved:
    """Replaces a saved tensor in the autograd graph, so that counting takes little memory."""

    def __init__(self, counter: _ByteCounter, tensor: Any) -> None:
        self.counter, self.storages = counter, _storages([tensor])
        counter.change(self.storages, 1)

    def __del__(self) -> None:
        self.counter.change(self.storages, -1)


def _no_backward(saved: _Saved) -> None:
    raise RuntimeError("count_gpu_bytes: `loss_at` must return the loss, and take no gradient")


def _forward(
    model: Any, loss_at: Callable[[int], Any], batch: int
) -> Tuple[int, List[Tuple[str, int]]]:
    counter, after = _ByteCounter(model), []

    def noting(name: str) -> Callable[..., None]:
        return lambda *_: after.append((name, counter.held))

    with contextlib.ExitStack() as undo:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                undo.callback(module.register_forward_hook(noting(name)).remove)
        for buffer in model.buffers():  # batch norm's statistics
            undo.callback(buffer.data.copy_, buffer.clone())
        undo.enter_context(torch.random.fork_rng(devices=[]))
        undo.enter_context(torch.enable_grad())
        # These save what CUDA's fused kernels do. A CPU saves more.
        functional = torch.nn.functional
        for name, fused in (("dropout", _dropout), ("scaled_dot_product_attention", _attention)):
            if hasattr(functional, name):
                real = getattr(functional, name)
                undo.callback(setattr, functional, name, real)
                setattr(functional, name, functools.partial(fused, real))
        hooks = torch.autograd.graph.saved_tensors_hooks
        undo.enter_context(hooks(lambda tensor: _Saved(counter, tensor), _no_backward))
        loss_at(batch)
    return counter.peak, after


class _Fused(torch.autograd.Function):  # type: ignore[misc]
    """Computes a function of some tensors as one operation, which saves what `saves` names."""

    @staticmethod
    def forward(context: Any, compute: Any, saves: Any, *tensors: Any) -> Any:
        output = compute()
        context.save_for_backward(*saves(output))
        return output


def _dropout(
    real: Any, input: Any, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if inplace or not (training and 0 < p < 1):
        return real(input, p, training, inplace)
    mask = torch.empty_like(input, dtype=torch.bool)
    return _Fused.apply(input.clone, lambda _: [mask], input)


def _attention(real: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
    compute = functools.partial(real, query, key, value, *args, **kwargs)
    return _Fused.apply(compute, lambda output: [query, key, value, output], query, key, value)


def _optimizer_state(optimizer: Any) -> int:
    """Count the optimizer's state, by stepping a copy of it one tensor at a time."""
    if optimizer.state:
        return _state_bytes(optimizer)
    every = []
    for group in optimizer.param_groups:
        every += group["params"]
    stand_ins = {id(weights): weights.new_empty(0).requires_grad_() for weights in every}
    trial, total = copy.deepcopy(optimizer, dict(stand_ins)), 0
    for weights in every:
        if not weights.requires_grad:
            continue
        stand_in = stand_ins[id(weights)]
        stand_in.data = torch.zeros_like(weights)
        stand_in.grad = torch.zeros_like(weights)
        trial.step(lambda: 0.0)
        total += _state_bytes(trial)
        trial.state.clear()
        stand_in.grad, stand_in.data = None, weights.new_empty(0)
    return total


def _state_bytes(optimizer: Any) -> int:
    tensors = []
    for state in optimizer.state.values():
        tensors += state.values()
    return _total(tensors)
