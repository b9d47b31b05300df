"""Writing one process's trace: lines of JSON, with a sketch of each tensor (docs/formats.md).

A sketch folds a tensor into a few signed sums, whose distance estimates that of two whole tensors.
The signs are fixed, so every build and device agrees and no random generator is touched. Nothing
here multiplies matrices, which autocast and TF32 would round.
"""

import array
import base64
import contextlib
import functools
import hashlib
import itertools
import json
import math
import os
import time
import weakref
from typing import Any, Dict, List, Optional, Set, Tuple

import torch

from . import process_rank

OUTPUT_SUMS, GRADIENT_SUMS, WEIGHT_SUMS = 128, 64, 32
_DIRECT = 1 << 13  # the most values that get a sign each
_PART = 1 << 16  # values that a checksum takes at once
_HUGE = 1e30  # past this a value is a mask or an overflow, and would drown the others
_LEAST_MASK = 9900  # -1e4, as bfloat16 rounds it


class TraceFile:
    """Appends entries to a trace, and sketches each tensor once for as long as it is unchanged."""

    def __init__(self, output: str) -> None:
        # Processes are paired by rank, and then in the order in which they came to use torch.
        self._path = f"{output}/trace-{time.time():.6f}-{os.getpid()}"
        self._numbers = itertools.count()
        self._known: Dict[int, Tuple[Any, object, int]] = {}
        self._said: Set[str] = set()
        self._lines = [json.dumps({"process": process_rank() or 0})]
        self._is_broken = False
        self._descriptor: Optional[int] = None

    def add(self, entry: Dict[str, Any]) -> None:
        """Write at once, so that a process that dies leaves all that it did."""
        lines, self._lines = [*self._lines, json.dumps(entry), ""], []
        if self._is_broken:
            return
        try:
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o644)
            data = "\n".join(lines).encode()
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError:
            self._is_broken = True
            with contextlib.suppress(OSError):  # with a hole in it, it could pass for whole
                os.truncate(self._path, 1)

    def unseen(self, reason: str) -> None:
        if reason not in self._said:
            self._said.add(reason)
            self.add({"unseen": reason})

    def tensor(self, tensor: Any, size: int, age: object) -> Optional[int]:
        """Return the number of the tensor's sketch. A new `age` has it sketched again."""
        try:
            sample = _sample(tensor) if size == WEIGHT_SUMS else None
            stamp = _version(tensor), size, age, sample
            if id(tensor) in self._known:
                reference, old_stamp, number = self._known[id(tensor)]
                if reference() is tensor and old_stamp == stamp:
                    return number
            entry = _sketch(tensor, size)
        except Exception:  # meta, fake, sharded and batched tensors have no values to read
            self.unseen("tensors")
            return None
        number = next(self._numbers)
        self._lines.append(json.dumps(dict(entry, tensor=number)))
        self._known[id(tensor)] = weakref.ref(tensor), stamp, number
        return number


def _version(tensor: Any) -> object:
    if getattr(tensor, "is_inference", bool)():  # such a tensor does not count its changes
        return object() if getattr(tensor, "is_nested", False) else tensor.sum().item()
    return tensor._version


def _sample(weight: Any) -> object:
    """A write through `.data`, or by a batch norm, does not count as a new version."""
    if weight.layout != torch.strided or weight.is_quantized:
        return None
    return weight.detach().reshape(-1)[:: weight.numel() // 16 | 1].tolist()


def _sketch(tensor: Any, size: int) -> Dict[str, Any]:
    """Describe a tensor by `size` sums. Values that are not finite are counted instead."""
    values = _dense(tensor.detach())
    entry: Dict[str, Any] = {"dtype": str(tensor.dtype).replace("torch.", "")}
    entry["shape"] = list(values.shape)
    if size == OUTPUT_SUMS and not values.is_floating_point():
        entry["checksum"] = _checksum(values)
    is_double = not values.is_floating_point() or values.dtype == torch.float64
    values = values.reshape(-1).to(torch.float64 if is_double else torch.float32)
    sums = _fold(values, size)
    left_out = {}
    if not sum(map(abs, sums)) < _HUGE:
        left_out = {"nan": values != values, "inf": values > _HUGE, "masked": values < -_HUGE}
    elif max(map(abs, sums), default=0) > _LEAST_MASK / 2 and tensor.is_floating_point():
        left_out = _mask_in(values)
    for name, where in left_out.items():
        entry[name] = int(where.sum())
        values = values.masked_fill(where, 0)
    if left_out:
        sums = _fold(values, size)
    layout = "d" if is_double else "f"
    return dict(entry, layout=layout, sums=base64.b64encode(array.array(layout, sums)).decode())


def _checksum(values: Any) -> int:
    """Ids must match exactly, but two changes can cancel in a sum, and a large id is rounded."""
    total = 0
    for part in values.reshape(-1).split(_PART):
        weighted = part.long() * _multipliers(part.device)[: part.numel()]  # which wraps around
        total = (total * 1_000_003 + int(weighted.sum())) % 2**63
    return total


@functools.lru_cache(maxsize=None)
def _multipliers(device: Any) -> Any:
    numbers = array.array("q", hashlib.shake_128(b"checksum").digest(8 * _PART))
    return torch.tensor([number | 1 for number in numbers], dtype=torch.int64, device=device)


def _mask_in(values: Any) -> Dict[str, Any]:
    """Find scores that were set to a round value such as -1e9, far below all the others."""
    depth = -float(values.min())
    if depth < _LEAST_MASK or (depth != 65504 and abs(float(f"{depth:.0e}") / depth - 1) > 0.005):
        return {}
    masked = values < -0.99 * depth
    largest_other = float(values.masked_fill(masked, 0).abs().max())
    return {"masked": masked} if 0 < largest_other < depth / 100 else {}


def _dense(tensor: Any) -> Any:
    if getattr(tensor, "is_nested", False):
        return tensor.to_padded_tensor(0.0)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.stack([tensor.real, tensor.imag], -1) if tensor.is_complex() else tensor


def _fold(values: Any, size: int) -> List[float]:
    while values.numel() > _DIRECT:
        values = _add_slices(values)
    values = values.cpu().double()
    if values.numel() > size:
        values = torch.constant_pad_nd(values, (0, -values.numel() % size)).view(-1, size)
        values = (values * _signs()[: values.numel()].view_as(values)).sum(0)
    return list(values.tolist())


def _add_slices(values: Any) -> Any:
    """Shorten a vector four times. Plain additions in a fixed order round alike everywhere."""
    # A prime length keeps the slices out of step with the tensor's own rows.
    first, second, third, last = values.split(_prime_from(math.ceil(values.numel() / 4)))
    # The signs add up to the root of four, so an error that all slices share keeps its size.
    total = (first - second).add_(third)
    total[: last.numel()].add_(last)
    return total


@functools.lru_cache(maxsize=None)
def _prime_from(number: int) -> int:
    while any(number % factor == 0 for factor in range(2, int(math.sqrt(number)) + 1)):
        number += 1
    return number


@functools.lru_cache(maxsize=None)
def _signs() -> Any:
    signs = [byte % 2 * 2 - 1 for byte in hashlib.shake_128(b"repromatrix").digest(_DIRECT)]
    return torch.tensor(signs, dtype=torch.float64, device="cpu")
