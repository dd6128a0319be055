"""NumPy's view of floats in host memory. Its calls and passes cost less than torch's.

Importing this fails where the program's interpreter has no NumPy 2.
"""

import contextvars
import ctypes
import functools
import sys
import threading
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .chunks import is_dense
from .values import PLAIN_TYPES

if np.__version__.startswith("1."):
    raise ImportError("NumPy 1 keeps its error settings by thread, so ours would replace the program's")

#: So many elements stay in cache from one pass to the next, and are too few for BLAS to start threads on a matrix.
BLOCK = 1 << 18
#: By an element's size. A longer dot product would lose its fifth digit in float32, and start threads in float64.
LONGEST_PRODUCT = {4: 1 << 16, 8: 1 << 13}
#: The program may have asked NumPy to warn or raise. Running in a copy of this costs less than `errstate`.
QUIET = contextvars.Context()
QUIET.run(np.seterr, all="ignore")

# With more threads than this, torch's parallel passes over a large tensor are the faster.
_FEW_THREADS = 2
_DTYPES: dict[torch.dtype, Any] = {torch.float32: np.dtype("f4"), torch.float64: np.dtype("f8")}
# `Tensor.numpy` would forbid the program to resize the storage ever after.
_memory_at: Any = (ctypes.c_char * (sys.maxsize // 2)).from_address
_scratch = threading.local()


def elements_of(tensor: Tensor, may_be_permuted: bool = False) -> Any:
    """A flat array on the memory of a contiguous tensor, valid while the tensor is. None where torch must read it."""
    dtype = _DTYPES.get(tensor.dtype) if type(tensor) in PLAIN_TYPES else None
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
    if count > BLOCK and torch.get_num_threads() > _FEW_THREADS:
        return None
    return np.frombuffer(_memory_at(address + start), dtype, count)


def buffer(dtype: Any, count: int) -> Any:
    """Up to a block of this thread's memory, which is used again: a fresh one costs more than a pass to fill it."""
    buffers: dict[Any, Any] = _scratch.__dict__
    if dtype not in buffers:
        buffers[dtype] = np.empty(BLOCK, dtype)
    return buffers[dtype][:count]


def total_sizes(before: Tensor, after: Tensor) -> tuple[float, float] | None:
    """The sums of `|after - before|` and of `|before|`, or None where torch must find them."""
    old, new = elements_of(before), elements_of(after)
    if old is None or new is None or (before.shape, before.dtype) != (after.shape, after.dtype):
        return None
    return QUIET.copy().run(_total_sizes, old, new)


def _total_sizes(old: Any, new: Any) -> tuple[float, float]:
    moved = size = 0.0
    ones = _ones(old.dtype)
    for start in range(0, len(old), len(ones)):
        before, after = old[start : start + len(ones)], new[start : start + len(ones)]
        scratch, weights = buffer(old.dtype, len(before)), ones[: len(before)]
        moved += float(np.abs(np.subtract(after, before, scratch), scratch).dot(weights))
        size += float(np.abs(before, scratch).dot(weights))
    return moved, size


@functools.cache
def _ones(dtype: Any) -> Any:
    """A product with these is several times faster than a sum."""
    return np.ones(LONGEST_PRODUCT[dtype.itemsize], dtype)
