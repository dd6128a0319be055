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
from torch import Tensor

from ..schema import FINGERPRINT_PERIOD as PERIOD
from .fingerprints import cosines, is_dense, permuted_weights
from .tally import LARGEST, Tally, combined, of_zeros

if np.__version__.startswith("1."):
    raise ImportError("NumPy 1 keeps its error settings by thread, so ours would replace the program's")

# Stays in cache from the first pass to the last, and is too small for BLAS to start threads.
_BLOCK = 1 << 18
# By an element's size. A longer product would lose its fifth digit in float32, and start threads in float64.
_ROWS = {4: 1 << 16, 8: 1 << 13}
# With more threads than this, torch's parallel passes over a large tensor are the faster.
_FEW_THREADS = 2
_DTYPES = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8")}
_BITS = {4: (np.dtype("i4"), np.dtype("u4")), 8: (np.dtype("i8"), np.dtype("u8"))}
_WIDE, _BOOL = np.dtype("f8"), np.dtype("?")
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# `Tensor.numpy` would forbid the program to resize the storage ever after.
_memory_at = (ctypes.c_char * (sys.maxsize // 2)).from_address
# The program may have asked NumPy to warn or raise. Running in a context costs less than `errstate`.
_quiet = contextvars.Context()
_quiet.run(np.seterr, all="ignore")
_scratch = threading.local()


def elements_of(tensor: Tensor, may_be_permuted: bool = False) -> Any:
    """A flat array on the memory of a contiguous tensor, valid while the tensor is. None where torch must read it."""
    dtype = _DTYPES.get(tensor.dtype) if type(tensor) in _PLAIN_TYPES else None
    if dtype is None or not tensor.is_cpu or tensor.is_nested or tensor.is_neg():
        return None
    try:
        if not (tensor.is_contiguous() or (may_be_permuted and is_dense(tensor))):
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


def tally(elements: Any, offset: int = 0) -> Tally | None:
    """Of elements that begin at index `offset`. None unless all are finite and of a moderate size."""
    count = len(elements)
    if count <= _BLOCK:
        return _quiet.copy().run(_of_few if count <= PERIOD else _of_block, elements, offset)
    return combined([tally(elements[start : start + _BLOCK], offset + start) for start in range(0, count, _BLOCK)])


def fingerprint(elements: Any) -> float:
    total = 0.0
    for start in range(0, len(elements), _BLOCK):  # Not `sum`, which may round otherwise than a tally does.
        total += _quiet.copy().run(_weighed, elements[start : start + _BLOCK], start)[1]
    return total


def tally_of_permuted(tensor: Tensor) -> Tally | None:
    """Of a dense tensor whose memory is in another order than its indices. None where torch must read it."""
    elements = elements_of(tensor, may_be_permuted=True)
    if elements is None or len(elements) <= PERIOD:
        return None
    weights = _permuted_weights(tensor.shape, tensor.stride(), elements.dtype)
    found = weights and tally(elements)
    return found and (*found[:-1], _quiet.copy().run(_weighed_as_matrix, elements, *weights))


def _of_few(elements: Any, offset: int) -> Tally | None:
    """The cost is in the calls, not in the passes, so the work is done in float64."""
    wide = elements.astype(_WIDE)
    low, high = wide.item(wide.argmin()), wide.item(wide.argmax())
    if not -LARGEST < low <= high < LARGEST:
        return None
    total, fingerprint = _weights(offset % PERIOD, len(wide), _WIDE).dot(wide).tolist()
    zeros, absmin = 0, low
    if low <= 0:
        sizes = abs(wide)
        absmin = sizes.item(sizes.argmin())
        if not absmin:
            sizes = sizes[sizes.nonzero()]
            zeros, absmin = len(wide) - len(sizes), sizes.item(sizes.argmin()) if len(sizes) else math.inf
    return low, high, absmin, zeros, total, float(wide.dot(wide)), fingerprint


def _of_block(block: Any, offset: int) -> Tally | None:
    """Floats are compared by their bits, which is faster.

    As signed integers they run from -0 down to -Inf, and then from +0 up. As unsigned ones the positive come first.
    """
    as_signed, as_unsigned = _BITS[block.itemsize]
    signed, unsigned = block.view(as_signed), block.view(as_unsigned)
    if not (signed.item(0) or signed.item(-1) or unsigned.item(unsigned.argmax())):
        return of_zeros(len(block))
    total, fingerprint = _weighed(block, offset)
    squares, length = 0.0, _ROWS[block.itemsize]
    for start in range(0, len(block), length):
        row = block[start : start + length]
        squares += float(row.dot(row))
    first, last = signed.argmin(), signed.argmax()
    absmin = low = block.item(first)
    high = block.item(last)
    if signed.item(first) < 0:
        first, last = unsigned.argmin(), unsigned.argmax()
        least, low = block.item(first), block.item(last)
        absmin, high = min(-absmin, abs(least)), max(high, least)
    if not (-LARGEST < low <= high < LARGEST and squares < math.inf):
        return None
    zeros, absmin = (0, absmin) if absmin else _near_zero(block, unsigned)
    return low, high, absmin, zeros, total, squares, fingerprint


def _near_zero(block: Any, unsigned: Any) -> tuple[int, float]:
    """How many elements are zero, and the smallest magnitude of the others."""
    zeros = int(np.count_nonzero(np.equal(block, 0, _buffer(_BOOL)[: len(block)])))
    # Times -2, the bits lose their sign, zeros stay the least, and the smallest other magnitude becomes the greatest.
    turned = np.multiply(unsigned, (1 << 8 * block.itemsize) - 2, _buffer(unsigned.dtype)[: len(block)])
    return zeros, abs(block.item(turned.argmax())) or math.inf


def _weighed(block: Any, offset: int) -> tuple[float, float]:
    """The sum and the fingerprint. The weights repeat, so one pass that folds the block serves both."""
    height, rest = divmod(len(block), PERIOD)
    dtype, start, total, fingerprint = block.dtype, offset % PERIOD, 0.0, 0.0
    if height:
        folded = _weights(0, height, dtype)[0].dot(block[: height * PERIOD].reshape(height, PERIOD))
        total, fingerprint = _weights(start, PERIOD, dtype).dot(folded).tolist()
    if rest:
        more = _weights(start, rest, dtype).dot(block[-rest:]).tolist()
        return total + more[0], fingerprint + more[1]
    return total, fingerprint


def _weighed_as_matrix(elements: Any, rows: Any, columns: Any) -> float:
    matrix = elements.reshape(rows.shape[1], columns.shape[1])
    height, fingerprint = _BLOCK // columns.shape[1], 0.0
    for start in range(0, len(matrix), height):
        for part in (0, 1):
            fingerprint += float(rows[part, start : start + height].dot(matrix[start : start + height]).dot(columns[part]))
    return fingerprint


@functools.lru_cache(maxsize=64)
def _permuted_weights(shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> Any:
    weights = permuted_weights(shape, strides, torch.float64, torch.device("cpu"))
    return weights and tuple(np.array(each.tolist(), dtype).reshape(2, -1) for each in weights)


@functools.lru_cache(maxsize=64)
def _weights(start: int, count: int, dtype: Any) -> Any:
    """A row of ones for the sum, and one of cosines for the fingerprint."""
    return _all_weights()[:, start : start + count].astype(dtype)


@functools.cache
def _all_weights() -> Any:
    return np.array([[1.0] * 2 * PERIOD, cosines() * 2])


def _buffer(dtype: Any) -> Any:
    buffers: dict[Any, Any] = _scratch.__dict__
    if dtype not in buffers:
        buffers[dtype] = np.empty(_BLOCK, dtype)
    return buffers[dtype]
