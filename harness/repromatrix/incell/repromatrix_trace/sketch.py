"""Folding a tensor into a few signed sums, whose distance estimates that of two whole tensors.

The signs are fixed, so every build and device agrees and no random generator is touched. Nothing
here multiplies matrices, which autocast and TF32 would round.
"""

import array
import base64
import functools
import hashlib
import math
from typing import Any, Dict, List

import torch

OUTPUT_SUMS, GRADIENT_SUMS, WEIGHT_SUMS = 128, 64, 32
_DIRECT = 1 << 13  # the most values that get a sign each
_PART = 1 << 16  # values that a checksum takes at once
_HUGE = 1e30  # past this a value is a mask or an overflow, and would drown the others
_LEAST_MASK = 9900  # -1e4, as bfloat16 rounds it


def sketch(tensor: Any, size: int) -> Dict[str, Any]:
    """Describe a tensor by `size` sums. Values that are not finite are counted instead."""
    values = _dense(tensor.detach())
    entry: Dict[str, Any] = {"dtype": str(tensor.dtype).replace("torch.", "")}
    entry["shape"] = list(values.shape)
    if size == OUTPUT_SUMS and not values.is_floating_point():
        entry["checksum"] = _checksum(values)
    is_double = not values.is_floating_point() or values.dtype == torch.float64
    values = values.reshape(-1).to(torch.float64 if is_double else torch.float32)
    sums = _fold(values, size)
    counts = {}
    if not sum(map(abs, sums)) < _HUGE:
        found = {"nan": values != values, "inf": values > _HUGE, "masked": values < -_HUGE}
        counts = {name: int(where.sum()) for name, where in found.items()}
        sums = _fold(values.masked_fill(found["nan"] | found["inf"] | found["masked"], 0), size)
    elif max(map(abs, sums), default=0) > _LEAST_MASK / 2 and tensor.is_floating_point():
        masked = _mask_in(values)
        if masked is not None:
            counts, sums = {"masked": int(masked.sum())}, _fold(values.masked_fill(masked, 0), size)
    layout = "d" if is_double else "f"
    packed = base64.b64encode(array.array(layout, sums).tobytes()).decode()
    return dict(entry, layout=layout, sums=packed, **counts)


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


def _mask_in(values: Any) -> Any:
    """Find scores that were set to a round value such as -1e9, far below all the others."""
    depth = -float(values.min())
    if depth < _LEAST_MASK or (depth != 65504 and abs(float(f"{depth:.0e}") / depth - 1) > 0.005):
        return None
    masked = values < -0.99 * depth
    return masked if 0 < float(values.masked_fill(masked, 0).abs().max()) < depth / 100 else None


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
    count = values.numel()
    if count > size:
        values = torch.constant_pad_nd(values, (0, -count % size)).view(-1, size)
        values = (values * _signs()[: values.numel()].view_as(values)).sum(0)
    sums: List[float] = values.tolist()
    return sums


def _add_slices(values: Any) -> Any:
    """Shorten a vector four times. Plain additions in a fixed order round alike everywhere."""
    # A prime length keeps the slices out of step with the tensor's own rows.
    first, second, third, last = values.split(_prime_from(-(-values.numel() // 4)))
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
