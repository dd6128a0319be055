"""Tallies of floats in host memory by NumPy 2, whose calls and passes cost less than torch's."""

import contextvars
import ctypes
import functools
import math
import sys
import threading
from typing import Any

import numpy as np
import torch
from numpy import vecdot
from torch import Tensor

from ..schema import FINGERPRINT_PERIOD as PERIOD
from .fingerprints import cosines
from .tally import LARGEST, Tally, combined, of_zeros

# Stays in cache from the first pass to the last, and is too small for BLAS to start threads.
_BLOCK = 1 << 18
# One longer float32 sum would lose its fifth digit.
_ROW = 1 << 14
# With more threads than this, torch's parallel passes over a large tensor are the faster.
_FEW_THREADS = 2
_DTYPES = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8")}
_BITS = {4: (np.dtype("u4"), np.dtype("i4")), 8: (np.dtype("u8"), np.dtype("i8"))}
_WIDE, _BOOL = np.dtype("f8"), np.dtype("?")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# `Tensor.numpy` would forbid the program to resize the storage ever after.
_memory_at = (ctypes.c_char * (sys.maxsize // 2)).from_address
# The program may have asked NumPy to warn or raise. Running in a context costs less than `errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
_scratch = threading.local()


def elements_of(tensor: Tensor) -> Any:
    """A flat array on the memory of a contiguous tensor, valid while the tensor is. None where torch must read it."""
    dtype = _DTYPES.get(tensor.dtype) if type(tensor) in _PLAIN_TYPES else None
    if dtype is None or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
        return None
    try:
        if not tensor.is_contiguous():
            return None
        storage, count, start = tensor.untyped_storage(), tensor.numel(), tensor.storage_offset() * dtype.itemsize
        address = storage.data_ptr()
    except RuntimeError:  # Sparse and transformed tensors have no storage.
        return None
    if not (address and count) or start + count * dtype.itemsize > storage.nbytes():
        return None
    if count > _BLOCK and torch.get_num_threads() > _FEW_THREADS:
        return None
    return np.frombuffer(_memory_at(address + start), dtype, count)


def tally(elements: Any) -> Tally | None:
    """None unless all are finite and of a moderate size. Up to one period of them are summed in float64."""
    if len(elements) <= _BLOCK:
        return _quiet.copy().run(_of_block, elements, 0)
    starts = range(0, len(elements), _BLOCK)
    return combined(_quiet.copy().run(_of_block, elements[start : start + _BLOCK], start) for start in starts)


def fingerprint(elements: Any) -> float:
    starts = range(0, len(elements), _BLOCK)
    return sum(_quiet.copy().run(_weighed, elements[start : start + _BLOCK], start)[1] for start in starts)


def _of_block(block: Any, offset: int) -> Tally | None:
    count, low, high = len(block), block.item(block.argmin()), block.item(block.argmax())
    if not -LARGEST < low <= high < LARGEST:
        return None
    if low > 0 or high < 0:
        zeros, absmin = 0, low if low > 0 else -high
    elif low == high:
        return of_zeros(count)
    else:
        zeros, absmin = _near_zero(block, low, high)
    if count <= PERIOD:
        block = block.astype(_WIDE)
        ones, waves = _weights(offset % PERIOD, count, _WIDE)
        return low, high, absmin, zeros, float(block.dot(ones)), float(block.dot(block)), float(block.dot(waves))
    total, fingerprint = _weighed(block, offset)
    return low, high, absmin, zeros, total, _sum_of_squares(block), fingerprint


def _near_zero(block: Any, low: float, high: float) -> tuple[int, float]:
    """How many elements are zero, and the smallest magnitude of the others."""
    unsigned, signed = _BITS[block.itemsize]
    bits = block.view(unsigned)
    if low and high:
        # As unsigned integers the least of some floats is the smallest positive one; as signed, the smallest negative.
        positive = block.item(bits.argmin())
        if positive and (negative := block.item(block.view(signed).argmin())):
            return 0, min(positive, -negative)
    zeros = int(np.count_nonzero(np.equal(block, 0, _buffer(_BOOL)[: len(block)])))
    # Times -2, the bits lose their sign, zeros stay the least, and the smallest other magnitude becomes the greatest.
    turned = np.multiply(bits, (1 << 8 * block.itemsize) - 2, _buffer(unsigned)[: len(block)])
    return zeros, abs(block.item(turned.argmax()))


def _weighed(block: Any, offset: int) -> tuple[float, float]:
    """The sum and the fingerprint. The weights repeat, so one pass that folds the block serves both."""
    height, rest = divmod(len(block), PERIOD)
    if height:
        rows = block[: height * PERIOD].reshape(height, PERIOD)
        folded = _weights(0, height, block.dtype)[0].dot(rows)
        if rest:
            folded[:rest] += block[-rest:]
        block = folded
    ones, waves = _weights(offset % PERIOD, len(block), block.dtype)
    return float(block.dot(ones)), float(block.dot(waves))


def _sum_of_squares(block: Any) -> float:
    rest = len(block) % _ROW
    if rest == len(block):
        return float(block.dot(block))
    rows = block[: len(block) - rest].reshape(-1, _ROW)
    return math.fsum(vecdot(rows, rows).tolist()) + (_sum_of_squares(block[-rest:]) if rest else 0)


@functools.lru_cache(maxsize=1024)
def _weights(start: int, count: int, dtype: Any) -> tuple[Any, Any]:
    """Ones for a sum, and cosines for a fingerprint."""
    ones, waves = _all_weights(dtype)
    return ones[:count], waves[start : start + count]


@functools.cache
def _all_weights(dtype: Any) -> tuple[Any, Any]:
    return np.ones(PERIOD, dtype), np.array(cosines() * 2, dtype)


def _buffer(dtype: Any) -> Any:
    buffers: dict[Any, Any] = _scratch.__dict__
    if dtype not in buffers:
        buffers[dtype] = np.empty(_BLOCK, dtype)
    return buffers[dtype]
