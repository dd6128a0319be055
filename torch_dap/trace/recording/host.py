"""Tallies of host memory by NumPy, whose calls and passes cost less than torch's."""

import ctypes
import functools
import math
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..schema import FINGERPRINT_PERIOD as PERIOD
from .fingerprints import cosines
from .tally import LARGEST, Tally

#: Stays in a core's cache from the first pass to the last, and is too small for BLAS to start threads.
BLOCK = 32 * PERIOD
_NAMES = ("float64", "float32", "int64", "int32", "int16", "int8", "uint8", "bool")
DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES}
_BITS = {4: (np.dtype("u4"), np.dtype("i4")), 8: (np.dtype("u8"), np.dtype("i8"))}

# `Tensor.numpy` would forbid the program to resize the storage ever after.
_memory_at = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
# Nothing is written, but `argmin` copies an array that is read-only.
_WRITABLE = 0x200
_scratch = threading.local()


@np.errstate(all="ignore")  # The program may have asked NumPy to warn or raise.
def tally(values: Tensor, offset: int, dtype: torch.dtype) -> Tally | None:
    """Of contiguous values that begin at index `offset`, summed in `dtype`. None unless all are moderate."""
    flat = np.frombuffer(_memory_at(values.data_ptr(), values.nbytes, _WRITABLE), DTYPES[values.dtype])
    working, weights = DTYPES[dtype], _weights(offset % PERIOD, dtype)
    if len(flat) <= PERIOD:
        return _of_block(flat.astype(working, copy=False), weights)
    found = []
    for start in range(0, len(flat), BLOCK):
        block = flat[start : start + BLOCK]
        if block.dtype != working:
            block, narrow = _buffer("copy", working, len(block)), block
            block[:] = narrow
        if (piece := _of_block(block, weights)) is None:
            return None
        found.append(piece)
    return Tally.of_all(found)


def _of_block(block: Any, weights: Any) -> Tally | None:
    count, low, high = len(block), block.item(block.argmin()), block.item(block.argmax())
    if not -LARGEST < low <= high < LARGEST:
        return None
    if low == high == 0:
        return Tally.of_zeros(count)
    zeros, absmin = 0, low if low > 0 else -high
    if absmin <= 0:
        zeros, absmin = _near_zero(block, low, high)
    if count <= PERIOD:
        total, fingerprint = weights[:, :count].dot(block).tolist()
        return Tally(low, high, absmin, zeros, total, float(block.dot(block)), fingerprint)
    # By rows, since one long float32 sum loses its fourth digit. The weights repeat, so folding serves two sums.
    height = count // PERIOD
    rows, rest = block[: height * PERIOD].reshape(height, 1, PERIOD), block[height * PERIOD :]
    squares = sum(np.matmul(rows, rows.swapaxes(1, 2)).ravel().tolist())
    folded = weights[0, :height].dot(rows[:, 0])
    if len(rest):
        squares += float(rest.dot(rest))
        folded[: len(rest)] += rest
    total, fingerprint = weights.dot(folded).tolist()
    return Tally(low, high, absmin, zeros, total, squares, fingerprint)


def _near_zero(block: Any, low: float, high: float) -> tuple[int, float]:
    """How many elements are zero, and the smallest magnitude of the others.

    Read as unsigned integers, the least of some floats is the smallest positive one, and read as signed the smallest
    negative one. Taking 1 from the bits first sends both zeros to the far end.
    """
    unsigned, signed = _BITS[block.itemsize]
    bits = block.view(unsigned)
    if low < 0 < high:
        absmin = min(block.item(bits.argmin()), -block.item(bits.view(signed).argmin()))
        if absmin:
            return 0, absmin
    zeros = int(np.count_nonzero(np.equal(block, 0, out=_buffer("zeros", DTYPES[torch.bool], len(block)))))
    bits = np.subtract(bits, 1, out=_buffer("bits", unsigned, len(block)))
    positive = block.item(bits.argmin()) if high > 0 else math.inf
    return zeros, min(positive, -block.item(bits.view(signed).argmin()) if low < 0 else math.inf)


@functools.lru_cache(maxsize=64)
def _weights(start: int, dtype: torch.dtype) -> Any:
    """A row of ones for the sum, and one of cosines for the fingerprint."""
    waves = cosines(torch.float64, torch.device("cpu"))[start : start + PERIOD].tolist()
    return np.array([[1.0] * PERIOD, waves], DTYPES[dtype])


def _buffer(purpose: str, dtype: Any, count: int) -> Any:
    buffers: dict[Any, Any] = _scratch.__dict__
    if (purpose, dtype) not in buffers:
        buffers[purpose, dtype] = np.empty(BLOCK, dtype)
    return buffers[purpose, dtype][:count]
