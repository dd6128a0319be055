"""A tensor's statistics and fingerprint, in as few passes over it as will do.

Healthy tensors take a short path of reductions that allocate nothing. Any other is left to `Statistics`, which
defines what the numbers mean.
"""

import functools
import math
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from ..tensors.chunks import without_repeats
from ..tensors.statistics import Statistics
from ..tensors.values import last_offset, readable
from .schema import FINGERPRINT_PERIOD, FINGERPRINT_STAND_INS, FINGERPRINT_TURNS, Measures

_CHUNK = 1 << 19
_ROW = 1024
_WIDE = (torch.float64, torch.int64, torch.int32)
_PLAIN = (*_WIDE, torch.float32, torch.float16, torch.bfloat16, torch.int16, torch.int8, torch.uint8, torch.bool)
# Between these, squares neither overflow nor vanish in float32.
_SMALLEST, _LARGEST = 1e-15, 1e15
# Below this share of the mean square, a variance taken from sums has lost too many digits.
_CANCELLATION = 0.02
# A permuted tensor is copied instead when its weights would be longer than this.
_LONGEST_WEIGHTS = 1 << 14
_MOST_REPEATED = 1 << 24

_scratch = threading.local()


def measure(tensor: Tensor) -> Measures | None:
    """None for a tensor with no values, such as a meta tensor, or with too many to read."""
    values = readable(tensor)
    if values is None or (_is_vast(values) and _is_vast(without_repeats(values))):
        return None
    if tensor.layout is not torch.strided or values.numel() == 0 or values.dtype not in _PLAIN or _is_vast(values):
        return _measure_any(values, Statistics(tensor))
    if values.numel() == 1:
        return _measure_one(values)
    if values.is_contiguous():
        return _measure_finite(values, None) or _measure_any(values)
    stored = _in_memory_order(values)
    if stored is None:
        return _measure_finite(values, None) or _measure_any(values)
    return _measure_finite(stored, _fingerprint(values)) or _measure_any(values)


def rearranged(known: Measures, tensor: Tensor) -> Measures | None:
    """The measures of a tensor that holds the same elements as a measured one, in another order."""
    values = readable(tensor)
    is_finite = not (known.nan_count or known.posinf_count or known.neginf_count) and known.norm < _LARGEST
    if (
        values is None
        or not is_finite
        or values.dtype not in _PLAIN
        or values.numel() != tensor.numel()
        or _is_vast(values)
    ):
        return measure(tensor)
    return known._replace(fingerprint=_fingerprint(values))


def _is_vast(values: Tensor) -> bool:
    """A view that repeats elements, as from `expand` or `unfold`, can have more than could ever be walked."""
    return values.numel() > _MOST_REPEATED and values.numel() > last_offset(values) + 1


def _fingerprint(values: Tensor) -> float:
    """Of a finite tensor. A cosine of a sum splits into products, so a permuted tensor needs no copy."""
    if values.dtype == torch.float32 and not values.is_contiguous():
        plan = _permuted_weights(values.shape, values.stride(), values.device)
        if plan is not None:
            rows, columns = plan
            width = len(columns) // 2
            matrix = values.as_strided((rows.shape[1], width), (width, 1))
            # With `out`, autocast leaves the product alone.
            return torch.mm(rows, matrix, out=rows.new_empty(0)).view(-1).dot(columns).item()
    return sum(_weigh(chunk, offset) for offset, chunk in _chunks(values, _working_type(values)))


def _measure_one(values: Tensor) -> Measures:
    value = float(values.item())
    if not (_SMALLEST < abs(value) < _LARGEST or value == 0):
        return _measure_any(values)
    size, checksum = abs(value), _checksum(values.reshape(1).to(_working_type(values)))
    return Measures(0, 0, 0, value, value, size or math.nan, value, math.nan, size, size, not size, value, checksum)


def _measure_finite(values: Tensor, known_fingerprint: float | None) -> Measures | None:
    """None unless every element is finite and of a moderate size."""
    count, dtype = values.numel(), _working_type(values)
    low, high, absmin = math.inf, -math.inf, math.inf
    total = squares = weighed = 0.0
    zeros = checksum = 0
    for offset, chunk in _chunks(values, dtype):
        least, most = (bound.item() for bound in torch.aminmax(chunk))
        if not -_LARGEST < least <= most < _LARGEST:
            return None
        low, high = min(low, least), max(high, most)
        total += chunk.sum().item()
        squares += _sum_of_squares(chunk)
        checksum += _checksum(chunk)
        if known_fingerprint is None:
            weighed += _weigh(chunk, offset)
        chunk_zeros, chunk_absmin = _near_zero(chunk, least, most)
        zeros, absmin = zeros + chunk_zeros, min(absmin, chunk_absmin)
    if 0 < max(-low, high) < _SMALLEST:
        return None
    mean = low if low == high else total / count
    deviations = 0.0 if low == high else squares - total * mean
    if low != high and deviations < _CANCELLATION * squares:
        deviations = _squared_deviations(values, dtype, mean)
    return Measures(
        *(0, 0, 0, low, high, absmin if zeros < count else math.nan),
        *(mean, math.sqrt(deviations / (count - 1)), math.sqrt(squares / count), math.sqrt(squares)),
        *(zeros / count, weighed if known_fingerprint is None else known_fingerprint, _wrap(checksum)),
    )


def _measure_any(values: Tensor, statistics: Statistics | None = None) -> Measures:
    statistics = statistics or Statistics(values)
    values = without_repeats(values) if _is_vast(values) else values
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    weighed, checksum = 0.0, 0
    for offset, chunk in _chunks(real, _working_type(real)):
        finite = chunk.nan_to_num(*FINGERPRINT_STAND_INS)
        checksum += _checksum(finite)
        weighed += _weigh(finite.cpu().double(), offset)
    named = (getattr(statistics, name) for name in Measures._fields[:-2])
    return Measures._make((*named, weighed, _wrap(checksum)))


def _near_zero(chunk: Tensor, least: float, most: float) -> tuple[int, float]:
    """How many elements are zero, and the smallest magnitude of the others."""
    if least > 0 or most < 0:
        return 0, min(abs(least), abs(most))
    if least == most:
        return chunk.numel(), math.inf
    sizes = torch.abs(chunk, out=_buffer("sizes", chunk))
    if least < 0 < most and (smallest := sizes.amin().item()) > 0:
        return 0, smallest
    # Counting is many times faster on integers.
    nonzero = int(sizes.view(torch.int32 if sizes.dtype == torch.float32 else torch.int64).count_nonzero())
    return chunk.numel() - nonzero, torch.threshold_(sizes, 0, math.inf).amin().item()


def _squared_deviations(values: Tensor, dtype: torch.dtype, mean: float) -> float:
    total = squares = 0.0
    for _, chunk in _chunks(values, dtype):
        # Dividing first keeps the squares of tiny deviations from vanishing.
        shifted = torch.sub(chunk, mean, out=_buffer("sizes", chunk)).div_(mean)
        total += shifted.sum().item()
        squares += _sum_of_squares(shifted)
    return max(0.0, squares - total * total / values.numel()) * mean * mean


def _sum_of_squares(chunk: Tensor) -> float:
    """Row by row, since one long float32 sum loses its fourth digit."""
    whole = chunk.numel() - chunk.numel() % _ROW
    if whole <= 2 * _ROW:
        return chunk.dot(chunk).item()
    norms = torch.linalg.vector_norm(chunk.as_strided((whole // _ROW, _ROW), (_ROW, 1)), dim=1)
    return float(norms.square_().sum()) + (_sum_of_squares(chunk[whole:]) if whole < chunk.numel() else 0)


def _checksum(chunk: Tensor) -> int:
    return int(chunk.as_strided(chunk.shape, (1,)).view(torch.int32).sum(dtype=torch.int32))


def _wrap(checksum: int) -> int:
    return (checksum + 2**31) % 2**32 - 2**31


def _weigh(chunk: Tensor, offset: int) -> float:
    return chunk.dot(_weights(offset % FINGERPRINT_PERIOD, chunk.numel(), chunk.dtype, chunk.device)).item()


def _working_type(values: Tensor) -> torch.dtype:
    return torch.float64 if values.dtype in _WIDE and not values.is_mps else torch.float32


def _chunks(values: Tensor, dtype: torch.dtype, offset: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Flat pieces in index order, each with the index of its first element. A piece is valid until the next."""
    count = values.numel()
    if count > _CHUNK:
        rows = values.view(-1) if values.is_contiguous() else values
        for piece in rows[0:1] if len(rows) == 1 else rows.split(max(1, _CHUNK * len(rows) // count)):
            yield from _chunks(piece, dtype, offset)
            offset += piece.numel()
    elif values.dtype == dtype and values.is_contiguous():
        yield offset, values if values.ndim == 1 else values.view(-1)
    elif count:
        flat = _buffer("copy", values, dtype)
        flat.view(values.shape).copy_(values)
        yield offset, flat


def _buffer(purpose: str, like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Memory that is used again, since a fresh block costs more than the pass that fills it."""
    key = (purpose, dtype or like.dtype, like.device)
    buffers: dict[object, Tensor] = _scratch.__dict__.setdefault("buffers", {})
    if key not in buffers:
        with torch.inference_mode(False):
            buffers[key] = torch.empty(_CHUNK, dtype=key[1], device=like.device)
    return buffers[key][: like.numel()]


def _angles(indices: Tensor) -> Tensor:
    turns = indices % FINGERPRINT_PERIOD * FINGERPRINT_TURNS % FINGERPRINT_PERIOD
    return turns.double() * (2 * math.pi / FINGERPRINT_PERIOD)


@functools.cache
def _cosines(dtype: torch.dtype, device: torch.device) -> Tensor:
    return _angles(torch.arange(FINGERPRINT_PERIOD + _CHUNK, device="cpu")).cos_().to(device, dtype)


@functools.lru_cache(maxsize=1024)
def _weights(start: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _cosines(dtype, device)[start : start + count]


@functools.lru_cache(maxsize=1024)
def _memory_order(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...] | None:
    """The dimensions longer than 1, outermost in memory first. None when elements overlap or leave gaps."""
    order = sorted((dim for dim, size in enumerate(shape) if size != 1), key=lambda dim: -strides[dim])
    expected = 1
    for dim in reversed(order):
        if strides[dim] != expected:
            return None
        expected *= shape[dim]
    return tuple(order)


def _in_memory_order(values: Tensor) -> Tensor | None:
    return values.as_strided((values.numel(),), (1,)) if _memory_order(values.shape, values.stride()) else None


@functools.lru_cache(maxsize=128)
def _permuted_weights(
    shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device
) -> tuple[Tensor, Tensor] | None:
    """See the memory as a matrix: the cosines and sines of its rows' indices, and those of its columns'."""
    order = _memory_order(shape, strides)
    if order is None:
        return None

    def length(cut: int) -> int:
        return math.prod(shape[dim] for dim in order[:cut]) + math.prod(shape[dim] for dim in order[cut:])

    def angles(dims: tuple[int, ...]) -> Tensor:
        indices = torch.zeros(1, dtype=torch.int64, device="cpu")
        for dim in dims:
            along = torch.arange(shape[dim], device="cpu") * math.prod(shape[dim + 1 :])
            indices = (indices[:, None] + along).view(-1)
        return _angles(indices)

    cut = min(range(len(order) + 1), key=length)
    if length(cut) > _LONGEST_WEIGHTS:
        return None
    rows, columns = angles(order[:cut]), angles(order[cut:])
    return (
        torch.stack([rows.cos(), rows.sin()]).to(device, torch.float32),
        torch.cat([columns.cos(), -columns.sin()]).to(device, torch.float32),
    )
